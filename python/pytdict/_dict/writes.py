"""Setting and updating, by binding or in place."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Self

from pytdict import _core
from pytdict._backend.arrays import is_array, on_host, to_number
from pytdict._dict.entries import Key, is_foreign, parts_of
from pytdict._dict.placement import Placement
from pytdict._errors import retyped


class Writes(Placement):
    def _source(
        self, source: Any, keywords: dict[str, Any], keys: Iterable[Key] | None, shape: Any = ()
    ) -> Self:
        td = self._as_dict({} if source is None else source, shape)
        if keywords:
            td = td._shallow_copy()
            td._bind_all(self._as_dict(keywords, td._shape))
        if isinstance(keys, str):
            raise TypeError(f"keys_to_update is a list of keys, such as {[keys]}")
        return td if keys is None else td._select(tuple(keys), _core.SKIP_MISSING)

    def _one_entry(self, key: Key, value: Any, shape: tuple[int, ...]) -> Self:
        self._describe(key)  # it must exist
        return self._as_dict({key: value}, shape)

    def _is_leaf_write(self, key: Key, value: Any) -> bool:
        return is_array(value) or self._kind_at(key) == _core.LEAF

    def _fills(self, key: Key, value: Any) -> bool:
        """A Python number has no dtype to wrap around from, so it must fit, as in fill_()."""
        return type(value) in (int, float) and self._kind_at(key) == _core.LEAF

    def set(
        self, key: Key, item: Any, inplace: bool = False, *, non_blocking: bool = False
    ) -> Self:
        """Bind `key` to `item`, with no copy; or with `inplace`, write it if the key exists.

        If this dict is on a device and `item` is not, it is copied there.
        """
        if inplace and self._kind_at(key):
            if self._kind_at(key) == _core.NESTED:
                self._get(key).update(item, inplace=True)
                return self
            return self.set_(key, item)
        try:
            if self._is_on_device():
                item = self._entry_here(key, item, non_blocking)
            self._put(key, item)
        except FileExistsError as error:
            raise retyped(error, RuntimeError) from None
        return self

    def _entry_here(self, key: Key, item: Any, non_blocking: bool) -> Any:
        """`item`, or a copy of it on this dict's device."""
        if isinstance(item, _core.Dict):
            return self._brought_here(self._as_dict(item), non_blocking)
        shape = self._shape_at(key)
        holder = self._new(() if is_array(item) or -1 in shape else shape)
        holder._put("item", item)
        kind = holder._kind_at("item")
        if kind == _core.NON_TENSOR:
            return item
        holder = self._brought_here(holder, non_blocking)
        return holder._get_tensor("item") if kind == _core.LEAF else holder._get("item")

    def create_nested(self, key: Key) -> Self:
        return self.set(key, {})

    def setdefault(self, key: Key, default: Any, inplace: bool = False) -> Any:
        if not self._kind_at(key):
            self.set(key, default)
        return self._get(key)

    def set_(self, key: Key, item: Any, *, non_blocking: bool = False) -> Self:
        if not self._shape and self._fills(key, item):
            self._fill(key, item)
        elif self._is_leaf_write(key, item):
            self._write(key, self._leaves.numbers(item))
        else:
            self._write_all_at(self._one_entry(key, item, self._shape), (), False)
        return self

    def set_at_(self, key: Key, value: Any, index: Any, *, non_blocking: bool = False) -> Self:
        if type(value) in (int, float) and (rows := self._sub(index))._fills(key, value):
            rows._fill(key, value)
        elif self._is_leaf_write(key, value):
            self._write_at(key, self._leaves.numbers(value), index)
        else:
            self._write_all_at(self._one_entry(key, value, self._sub(index)._shape), index, False)
        return self

    def __setitem__(self, index: Any, value: Any) -> None:
        if _core.is_key(index):
            self.set(index, value, self._kind == _core.SUB_DICT)
        elif isinstance(value, _core.Dict):
            self._write_all_at(value, index, True)
        elif isinstance(value, Mapping) or is_foreign(value):
            self._write_all_at(self._rows_from(value, index), index, True)
        elif is_array(value) and value.ndim:
            every_leaf = dict.fromkeys(self._leaf_keys(), value)
            self._write_all_at(self._as_dict(every_leaf), index, False)
        else:
            self._sub(index)._fill(None, to_number(value))

    def _rows_from(self, source: Any, index: Any) -> Self:
        """A plain dict has the batch size of the rows, unless it is to be broadcast over them."""
        shape = self._sub(index)._shape
        try:
            return self._as_dict(source, shape)
        except RuntimeError:
            return self._as_dict(source)

    def update(
        self,
        input_dict_or_td: Any = None,
        clone: bool = False,
        inplace: bool = False,
        *,
        non_blocking: bool = False,
        keys_to_update: Iterable[Key] | None = None,
        is_leaf: None = None,
        update_batch_size: bool = False,
        ignore_lock: bool = False,
        **kwargs: Any,
    ) -> Self:
        """Bind the source's entries. With `inplace`, those that exist here are written instead."""
        if is_leaf or update_batch_size or ignore_lock:  # named, or they would become entries
            raise NotImplementedError("update() has no is_leaf, update_batch_size or ignore_lock")
        if input_dict_or_td is self and not kwargs:
            return self
        shape = () if -1 in self._shape else self._shape
        source = self._source(input_dict_or_td, kwargs, keys_to_update, shape)
        if clone:
            source = source._clone(None)
        if inplace or self._kind == _core.SUB_DICT:
            self._write_and_bind(source)
        else:
            self._check_unlocked()
            self._bind_all(self._brought_here(source, non_blocking))
        return self

    def _write_and_bind(self, source: Self) -> None:
        if any(-1 != a != b != -1 for a, b in zip(self._shape, source._shape, strict=False)):
            raise RuntimeError(f"batch size {list(source._shape)} is not {list(self._shape)}")
        self._write_or_bind(source)

    def replace(self, *args: Any, **kwargs: Any) -> Self:
        return self._shallow_copy().update(*args, **kwargs)

    def update_(
        self,
        input_dict_or_td: Any = None,
        clone: bool = False,
        *,
        non_blocking: bool = False,
        keys_to_update: Iterable[Key] | None = None,
        **kwargs: Any,
    ) -> Self:
        """Copy into the present storage. Keys that are not here are skipped, unless all are."""
        source = input_dict_or_td
        if kwargs or keys_to_update is not None or not isinstance(source, _core.Dict):
            source = self._source(source, kwargs, keys_to_update)
            for key in () if keys_to_update is None else source._leaf_keys():
                self._describe(key)  # one that was asked for must be here
        if non_blocking and (self._gpu() or source._gpu()):
            self._start_write(source)
        else:
            self._write_all(source)
        return self

    def _start_write(self, source: Self) -> None:
        try:
            self.copy_async_(source)
        except KeyError:
            every_key = source._keys(_core.INCLUDE_NESTED)
            known = source._exclude(tuple(key for key in every_key if not self._kind_at(key)))
            if source._has_leaves() and not known._has_leaves():
                raise
            self.copy_async_(known)

    def copy_(self, tensordict: Any, non_blocking: bool = False) -> Self:
        return self.update_(tensordict, non_blocking=non_blocking)

    def update_at_(
        self,
        input_dict_or_td: Any,
        idx: Any,
        clone: bool = False,
        *,
        non_blocking: bool = False,
        keys_to_update: Iterable[Key] | None = None,
    ) -> Self:
        source = input_dict_or_td
        if keys_to_update is not None or not isinstance(source, _core.Dict):
            source = self._source(source, {}, keys_to_update)
        self._write_all_at(source, idx, False)
        return self

    def copy_at_(
        self, tensordict: Any, idx: Any, non_blocking: bool = False, *, fast: bool = True
    ) -> Self:
        return self.update_at_(tensordict, idx)

    def fill_(self, key: Key, value: Any) -> Self:
        self._fill(key, to_number(value))
        return self

    def zero_(self) -> Self:
        self._zero()
        return self

    def masked_fill_(self, mask: Any, value: Any) -> Self:
        try:
            self._masked_fill(on_host(self._leaves.numbers(mask)), to_number(value))
        except IndexError as error:
            raise retyped(error, RuntimeError) from None
        return self

    def masked_fill(self, mask: Any, value: Any) -> Self:
        return self._clone(None).masked_fill_(mask, value)

    # Growing

    def append_(self, key: Key, rows: Any) -> Self:
        """Grow one leaf along dim 0, in amortised linear time. Its dict has no batch dims."""
        self._grow_leaf(key, self._leaves.numbers(rows))
        return self

    def extend_(self, rows: Any) -> Self:
        """Grow along batch dim 0, in amortised linear time, by rows with the same keys."""
        source = self._as_dict(rows)
        if isinstance(rows, Mapping) and not is_foreign(rows) and (keys := source._leaf_keys()):
            source = self._as_dict(rows, source._describe(keys[0])[2][:1] + self._shape[1:])
        self._grow(source)
        return self
