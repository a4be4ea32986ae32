"""The tensordict classes, with NumPy leaves.

Every method is defined here, in sections by topic. Longer work is done by the functions in the
modules beside this one.
"""

from __future__ import annotations

import array
import json
import math
import operator
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from multiprocessing import reduction
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, SupportsIndex, cast

import numpy as np

from pytdict import _core
from pytdict._backend.arrays import NUMPY, Backend, is_array, on_host, to_number
from pytdict._base.ipc_handles import Reduced
from pytdict._device.places import Device, PathLike, device_name, is_gpu, place, place_on
from pytdict._device.streams import Transfer
from pytdict._dict import (
    arithmetic,
    comparison,
    files,
    joins,
    pickling,
    placement,
    printing,
    reductions,
    shapes,
    structure,
    walking,
    writes,
)
from pytdict._dict.arithmetic import fused, onto_leaf
from pytdict._dict.base import (
    NOT_GIVEN,
    Names,
    Size,
    is_foreign,
    new_stack,
    set_classes,
    set_names,
    shape_of,
)
from pytdict._dict.elementwise import combine, combine_, elementwise
from pytdict._dict.entries import (
    as_dict,
    dtype_names,
    is_empty,
    put,
    put_all,
    put_json,
    to_plain_dict,
)
from pytdict._dict.files import Format, Mode
from pytdict._dict.keys import Key, Keys, key_of, leaf_keys, parts_of
from pytdict._dict.lazy_stacks import check_can_join, members_of
from pytdict._dict.members import Members
from pytdict._dict.non_tensors import from_json, writable
from pytdict._dict.shapes import checked_dim, lengths_of
from pytdict._errors import retyped
from pytdict._stored_names import keep_stored_name

_SOURCES = (dict, _core.Dict, Mapping)


@keep_stored_name
class TensorDictBase(_core.Dict):
    """A nested set of named arrays that share their leading dims, the batch dims.

    This is the base of `TensorDict` and `LazyStackedTensorDict`. A key is a string, or a tuple of
    strings for a nested entry. An entry is an array (a leaf), a nested dict, or a JSON value (a
    non-tensor entry).

    - `td[key]` is an entry. A leaf comes as a new array object over the same memory.
    - `td[index]` indexes the batch dims of every entry. Integers and slices give views, and index
      arrays and masks give copies.
    - `td[key] = value` binds an entry, and `td[index] = other` copies into rows.
    - `len(td)` is the length of batch dim 0, and iteration gives the rows.

    Methods that end in an underscore work in place, and return the dict. Keywords that have no use
    here, such as `num_threads` and `robust_key`, are accepted for programs written for tensordict.
    """

    _backend: ClassVar[Backend] = NUMPY
    _was_locked: bool | None = None  # before the last lock_() or unlock_()
    _locks_to_restore: tuple[bool, ...] = ()
    _is_borrowed = False  # from a cache or a module, which would not follow it to other memory
    _saved_path: Path | None = None
    _mapped_from: str | None = None  # the real path that writes reach
    _consolidated = False
    # The PyTorch layer is built on this class, so pytdict._interop.convert supplies it.
    _torch_layer: ClassVar[Callable[[], Any]]

    __reversed__ = None
    __array_ufunc__ = None  # so that `array + td` calls __radd__()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        reduction.register(cls, pickling.reduce_to_ipc_handle)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Reduced:
        return pickling.reduce_to_data(self, operator.index(protocol))

    def __repr__(self) -> str:
        return printing.describe(self)

    def __array_function__(
        self, function: Callable[..., Any], types: Any, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        join = {np.stack: self.stack, np.concatenate: self.cat}.get(function)
        if join is None:
            return NotImplemented
        return join(*args, **{"dim" if name == "axis" else name: v for name, v in kwargs.items()})

    # Converting from and to other dicts

    @classmethod
    def from_dict(
        cls,
        input_dict: Mapping[Any, Any],
        *,
        auto_batch_size: bool | None = None,
        batch_size: Size | None = None,
        device: Device = None,
        batch_dims: int | None = None,
        names: Names | None = None,
    ) -> Self:
        """A tensordict over the arrays of a Python dict, which may be nested.

        Give `batch_size`, or have it found from the leaves with `auto_batch_size=True`.
        `batch_dims` also has it found, and limits its length. Otherwise there are no batch dims.

        >>> source = {"a": np.zeros((4, 3)), "b": np.zeros(4)}
        >>> TensorDict.from_dict(source, auto_batch_size=True).batch_size
        (4,)
        """
        if batch_size is not None and (batch_dims is not None or auto_batch_size):
            raise ValueError("give batch_size, or have it found, but not both")
        td = cast("Self", TensorDict(input_dict, batch_size, device))
        if auto_batch_size or (batch_dims is not None and auto_batch_size is None):
            td.auto_batch_size_(batch_dims)
        if names is not None:
            td.names = names
        return td

    @classmethod
    def fromkeys(cls, keys: Iterable[Key], value: Any = 0) -> Self:
        """A dict without batch dims that has `value` under each of `keys`."""
        td: Self = as_dict(dict.fromkeys(keys, value))
        return td

    @classmethod
    def from_tensordict(cls, td: Any) -> Self:
        """A NumPy dict over the leaves of a dict of tensordict or pytdict.torch, with no copy."""
        converted: Self = as_dict(td)
        return converted.lock_() if td.is_locked and not converted.is_locked else converted

    def as_tensordict(self) -> Any:
        """A dict of the tensordict package over the same leaves. It imports PyTorch."""
        return TensorDictBase._torch_layer().from_numpy_dict(self).as_tensordict()

    def to_dict(
        self, *, retain_none: bool = True, convert_tensors: bool | str = False
    ) -> dict[str, Any]:
        """The entries in nested Python dicts. The arrays are not copied.

        `convert_tensors=True` gives lists in place of arrays. `retain_none=False` leaves out the
        entries that are None.

        >>> TensorDict({"n": {"x": np.arange(2)}}, [2]).to_dict(convert_tensors=True)
        {'n': {'x': [0, 1]}}
        """
        if convert_tensors == "numpy":
            return to_plain_dict(self, NUMPY.plain, retain_none)
        return to_plain_dict(
            self, lambda leaf: leaf.tolist() if convert_tensors else leaf, retain_none
        )

    def numpy(self) -> dict[str, Any]:
        """The entries in nested Python dicts, as from to_dict()."""
        return self.to_dict(convert_tensors="numpy")

    # The batch

    @property
    def batch_size(self) -> Any:
        """The lengths of the batch dims, as a tuple.

        It can be set to any size that every entry's shape starts with. In a lazy stack whose
        members differ in a length, that length is -1.
        """
        return self._shape

    @batch_size.setter
    def batch_size(self, size: Size) -> None:
        self._set_shape(shape_of(size))

    shape = batch_size

    @property
    def batch_dims(self) -> int:
        """The number of batch dims."""
        return len(self._shape)

    ndim = batch_dims

    def dim(self) -> int:
        """The number of batch dims."""
        return len(self._shape)

    ndimension = dim

    def size(self, dim: int | None = None) -> Any:
        """The batch size, or the length of one batch dim."""
        return self.batch_size if dim is None else self._shape[dim]

    def numel(self) -> int:
        """The number of elements in the batch: the product of the batch size."""
        return math.prod(self._shape)

    def auto_batch_size_(self, batch_dims: int | None = None) -> Self:
        """Set the longest batch size that every leaf starts with, of at most `batch_dims` dims."""
        return structure.find_batch_size(self, batch_dims)

    @property
    def names(self) -> list[str | None]:
        """The name of each batch dim, or None for an unnamed one. It can be set."""
        return self._get_names()

    @names.setter
    def names(self, names: Names | None) -> None:
        set_names(self, names)

    def refine_names(self, *names: Any) -> Self:
        """Name unnamed batch dims, in place. A dim that has a name must be given the same one.

        One `...` stands for any number of dims that stay as they are.
        """
        old, new = self.names, list(names)
        if ... in new:
            at = new.index(...)
            new[at : at + 1] = old[at : at + len(old) - len(new) + 1]
        for had, given in zip(old, new, strict=False):
            if had is not None and had != given:
                raise RuntimeError(f"cannot refine the dim name {had!r} to {given!r}")
        self.names = new
        return self

    def rename_(self, *names: str | None, **rename_map: str | None) -> Self:
        """Rename the batch dims: give all the names, `old="new"` pairs, or None to clear them."""
        if names and rename_map:
            raise ValueError("give either all the names, or old=new pairs")
        old = self.names
        if unknown := [name for name in rename_map if name not in old]:
            raise ValueError(f"no dim is called {unknown[0]!r}; the names are {old}")
        renamed = [name and rename_map.get(name, name) for name in old]
        self.names = None if names == (None,) else names or renamed
        return self

    def rename(self, *names: str | None, **rename_map: str | None) -> Self:
        """A dict over the same leaves whose batch dims are renamed, as by rename_()."""
        return self._shallow_copy().rename_(*names, **rename_map)

    @property
    def dtype(self) -> Any:
        """The dtype of the leaves, or None if they differ or there are none."""
        names = dtype_names(self)
        name = names.pop() if len(names) == 1 else None
        return name and NUMPY.dtype(name)

    @property
    def depth(self) -> int:
        """How many levels of nested dicts lie above the deepest leaf; 0 for a flat dict."""
        return max((len(parts_of(key)) - 1 for key in leaf_keys(self)), default=0)

    def bytes(self) -> int:
        """The size of all the leaves' elements, in bytes."""
        return self._bytes

    # Reading

    def get(self, key: Key, default: Any = None) -> Any:
        """The entry at `key`, or `default` if there is none. A leaf is not copied.

        >>> td = TensorDict({"next": {"reward": np.ones(2)}}, [2])
        >>> td.get(("next", "reward")), td.get("obs")
        (array([1., 1.]), None)
        """
        return self._get(key, default)

    def get_at(self, key: Key, index: Any, default: Any = None) -> Any:
        """The rows `index` of one entry, or `default` if there is no such key."""
        if self._kind == _core.LAZY_STACK and type(index) is int:
            return self[index]._get(key, default)
        if not self._kind_at(key):
            return default
        if not self._shape:
            self._sub(index)  # for its IndexError
        return self._select((key,), 0)[index][key]

    def get_non_tensor(self, key: Key, default: Any = NOT_GIVEN) -> Any:
        """The value of a non-tensor entry. A missing key gives `default`, or raises KeyError."""
        return self._get(key) if default is NOT_GIVEN else self._get(key, default)

    def get_item_shape(self, key: Key) -> tuple[int, ...]:
        """The shape of an entry, with -1 where the members of a lazy stack differ."""
        return self._describe(key)[2]

    def keys(
        self, include_nested: bool = False, leaves_only: bool = False, *, sort: bool = False
    ) -> Keys:
        """A live view of the keys.

        `include_nested` adds the keys of nested dicts, as tuples. `leaves_only` keeps only the keys
        of arrays, and `sort` orders them alphabetically.

        >>> list(TensorDict({"a": 1, "n": {"b": 2}}).keys(include_nested=True, leaves_only=True))
        ['a', ('n', 'b')]
        """
        return Keys(self, include_nested, leaves_only, sort)

    def items(
        self, include_nested: bool = False, leaves_only: bool = False, *, sort: bool = False
    ) -> list[tuple[Key, Any]]:
        """A list of (key, entry) pairs. The options are those of keys()."""
        if sort or leaves_only or not include_nested:
            keys = self.keys(include_nested, leaves_only, sort=sort)
            return [(key, self._get(key)) for key in keys]
        # Unlike keys(), this gives a nested dict before its contents.
        found = []
        for key, value in self.items():
            found.append((key, value))
            if isinstance(value, TensorDictBase):
                found += [(parts_of((key, inner)), item) for inner, item in value.items(True)]
        return found

    def values(
        self, include_nested: bool = False, leaves_only: bool = False, *, sort: bool = False
    ) -> list[Any]:
        """A list of the entries. The options are those of keys()."""
        return [value for _, value in self.items(include_nested, leaves_only, sort=sort)]

    @property
    def sorted_keys(self) -> list[Key]:
        """The top-level keys, in alphabetical order."""
        return list(self.keys(sort=True))

    def is_empty(self) -> bool:
        """Whether it has no leaf and no non-tensor entry, at any depth."""
        return is_empty(self)

    def __contains__(self, key: Any) -> bool:
        if not _core.is_key(key):
            raise RuntimeError(f"a key is a string or a tuple of strings, not {key!r}")
        return bool(self._kind_at(key))

    def __iter__(self) -> Iterator[Self]:
        if not self._shape:
            raise TypeError("a tensordict with no batch dims has no rows; use keys() or items()")
        return map(self.__getitem__, range(len(self)))

    def __bool__(self) -> bool:
        raise RuntimeError("a tensordict is neither true nor false; use all(), any() or is_empty()")

    def __getitems__(self, rows: Sequence[int]) -> Self:
        """How a DataLoader takes a batch at once."""
        batch: Self = self[rows]
        return batch

    # Changing the keys

    def set_non_tensor(self, key: Key, value: Any) -> Self:
        """Bind one JSON value for the whole batch, even a number, a list or a dict."""
        put_json(self, key, value, False)
        return self

    def del_(self, key: Key) -> Self:
        """Remove an entry. A missing key raises KeyError."""
        self._delete(key)
        return self

    def __delitem__(self, key: Key) -> None:
        self._delete(key)

    def pop(self, key: Key, default: Any = NOT_GIVEN) -> Any:
        """Remove an entry and return it. A missing key gives `default`, or raises KeyError."""
        if default is not NOT_GIVEN and not self._kind_at(key):
            return default
        value = self._get(key)
        self._delete(key)
        return writable(value)

    def popitem(self) -> tuple[Key, Any]:
        """Remove the last entry, and return its key and value."""
        if (key := self._last_key()) is None:
            if not (keys := self._keys()):
                raise KeyError("the tensordict is empty")
            key = keys[-1]
        return key, self.pop(key)

    def clear(self) -> Self:
        """Remove every entry, and return the dict."""
        for key in self._keys():
            self._delete(key)
        return self

    def rename_key_(self, old_key: Key, new_key: Key, safe: bool = False) -> Self:
        """Move an entry to another key. If that exists it is replaced, or with `safe` refused."""
        if (
            self._kind_at(old_key)
            and _core.is_key(new_key)
            and parts_of(old_key) == parts_of(new_key)
        ):
            structure.check_unlocked(self)
            return self
        try:
            self._rename_key(old_key, new_key, _core.NO_REPLACE if safe else 0)
        except FileExistsError as error:
            raise retyped(error, KeyError) from None
        return self

    def select(self, *keys: Key, inplace: bool = False, strict: bool = True) -> Self:
        """A dict of only these entries, over the same leaves.

        A missing key raises KeyError, unless `strict` is false. With `inplace`, this dict loses its
        other entries.

        >>> list(TensorDict({"a": 1, "b": 2, "c": 3}).select("a", "c").keys())
        ['a', 'c']
        """
        if inplace:
            structure.check_can_replace_keys(self)
        selected = self._select(keys, 0 if strict else _core.SKIP_MISSING)
        return structure.become(self, selected, inplace)

    def exclude(self, *keys: Key, inplace: bool = False) -> Self:
        """A dict of all but these entries, over the same leaves. Missing keys are ignored."""
        if not inplace:
            return self._exclude(keys)
        structure.check_can_replace_keys(self)
        for key in keys:
            structure.delete_wherever(self, key)
        return self

    def flatten_keys(self, separator: str = ".", inplace: bool = False) -> Self:
        """A dict without nesting, whose keys are the paths joined by `separator`.

        It has the same leaves, except that those of nested lazy stacks are copied.

        >>> list(TensorDict({"next": {"obs": 1}}).flatten_keys().keys())
        ['next.obs']
        """
        return structure.flatten_keys(self, separator, inplace)

    def unflatten_keys(self, separator: str = ".", inplace: bool = False) -> Self:
        """Undo flatten_keys(): split the keys at `separator`, into nested dicts."""
        return structure.unflatten_keys(self, separator, inplace)

    # Locking

    @property
    def is_locked(self) -> bool:
        """Whether keys are frozen. Values can be written either way. It can be set."""
        return self._locked

    @is_locked.setter
    def is_locked(self, locked: bool) -> None:
        if not locked:
            structure.check_not_borrowed(self)
        self._set_locked(bool(locked))

    def _lock_as(self, locked: bool) -> Self:
        was_locked = self._locked
        if self._kind != _core.SUB_DICT or was_locked != locked:
            self._set_locked(locked)
        self._was_locked = was_locked
        return self

    def lock_(self) -> Self:
        """Forbid adding, removing and rebinding entries, here and in nested dicts.

        Writes in place still work. In a `with` statement the lock lasts until the end of the block.
        """
        return self._lock_as(True)

    def unlock_(self) -> Self:
        """Allow changes of keys again. In a `with` statement, that lasts until the block ends."""
        structure.check_not_borrowed(self)
        return self._lock_as(False)

    def __enter__(self) -> Self:
        if self._was_locked is None:
            raise RuntimeError("only the results of lock_() and unlock_() are context managers")
        self._locks_to_restore += (self._was_locked,)
        self._was_locked = None
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        *outer, locked = self._locks_to_restore
        self._locks_to_restore = tuple(outer)
        if locked != self._locked:
            self._set_locked(locked)

    # Writing

    def set(
        self, key: Key, item: Any, inplace: bool = False, *, non_blocking: bool = False
    ) -> Self:
        """Bind `key` to `item`, with no copy. With `inplace`, an existing entry is written instead.

        The item's shape must start with the batch size. If this dict is on a device other than the
        CPU, an item from elsewhere is copied there.

        >>> td = TensorDict({}, [2]).set(("next", "done"), np.array([False, True]))
        >>> td["next", "done"]
        array([False,  True])
        """
        if inplace and self._kind_at(key):
            if self._kind_at(key) == _core.NESTED:
                self._get(key).update(item, inplace=True)
                return self
            return self.set_(key, item)
        try:
            if self._is_on_device():
                item = placement.entry_on_device_of(self, key, item, non_blocking)
            put(self, key, item)
        except FileExistsError as error:
            raise retyped(error, RuntimeError) from None
        return self

    def create_nested(self, key: Key) -> Self:
        """Bind an empty nested dict of the same batch size to `key`."""
        return self.set(key, {})

    def setdefault(self, key: Key, default: Any, inplace: bool = False) -> Any:
        """The entry at `key`, which is first bound to `default` if it is missing."""
        if not self._kind_at(key):
            self.set(key, default)
        return self._get(key)

    def set_(self, key: Key, item: Any, *, non_blocking: bool = False) -> Self:
        """Copy `item` into an entry that exists, converting it to the entry's dtype."""
        if not self._shape and writes.is_fill(self, key, item):
            self._fill(key, item)
        elif writes.is_leaf_write(self, key, item):
            self._write(key, NUMPY.numbers(item))
        else:
            self._write_all_at(writes.one_entry(self, key, item, self._shape), (), False)
        return self

    def set_at_(self, key: Key, value: Any, index: Any, *, non_blocking: bool = False) -> Self:
        """Copy `value` into the rows `index` of an entry that exists."""
        if type(value) in (int, float) and writes.is_fill(rows := self._sub(index), key, value):
            rows._fill(key, value)
        elif writes.is_leaf_write(self, key, value):
            self._write_at(key, NUMPY.numbers(value), index)
        else:
            source = writes.one_entry(self, key, value, self._sub(index)._shape)
            self._write_all_at(source, index, False)
        return self

    def __setitem__(self, index: Any, value: Any) -> None:
        if _core.is_key(index):
            self.set(index, value, self._kind == _core.SUB_DICT)
        elif isinstance(value, _core.Dict):
            self._write_all_at(value, index, True)
        elif isinstance(value, Mapping) or is_foreign(value):
            self._write_all_at(writes.rows_from(self, value, index), index, True)
        elif is_array(value) and value.ndim:
            every_leaf = dict.fromkeys(leaf_keys(self), value)
            self._write_all_at(as_dict(every_leaf), index, False)
        else:
            self._sub(index)._fill(None, to_number(value))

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
        """Bind the entries of another dict, and those given as keywords. Nested dicts are merged.

        With `inplace`, entries that exist here are written instead, as they always are in a
        sub-dict. `clone` binds copies, and `keys_to_update` takes only those keys. `is_leaf`,
        `update_batch_size` and `ignore_lock` are not supported.
        """
        if is_leaf or update_batch_size or ignore_lock:  # named, or they would become entries
            raise NotImplementedError("update() has no is_leaf, update_batch_size or ignore_lock")
        if input_dict_or_td is self and not kwargs:
            return self
        shape = () if -1 in self._shape else self._shape
        source = writes.source_of(input_dict_or_td, kwargs, keys_to_update, shape)
        if clone:
            source = source._clone(None)
        if inplace or self._kind == _core.SUB_DICT:
            writes.write_or_bind(self, source)
        else:
            structure.check_unlocked(self)
            self._bind_all(placement.on_device_of(self, source, non_blocking))
        return self

    def replace(self, *args: Any, **kwargs: Any) -> Self:
        """A dict over the same leaves, updated with the given entries as by update()."""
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
        """Copy the values of another dict into this one's memory. A failure changes nothing.

        Keys that this dict lacks are skipped, but it is an error if it lacks them all.
        `non_blocking` queues a copy to or from a GPU on the current stream.

        >>> td = TensorDict({"x": np.zeros(2)}, [2])
        >>> td.update_({"x": np.array([1, 2])})["x"]
        array([1., 2.])
        """
        source = input_dict_or_td
        if kwargs or keys_to_update is not None or not isinstance(source, _core.Dict):
            source = writes.source_of(source, kwargs, keys_to_update)
            for key in () if keys_to_update is None else leaf_keys(source):
                self._describe(key)  # one that was asked for must be here
        if non_blocking and (placement.gpu_of(self) or placement.gpu_of(source)):
            writes.start_update(self, source)
        else:
            self._write_all(source)
        return self

    def copy_(self, tensordict: Any, non_blocking: bool = False) -> Self:
        """Copy the values of another dict into this one's memory, as update_() does."""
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
        """Copy another dict into the rows `idx`. Unlike in `td[idx] = other`, a new key raises."""
        source = input_dict_or_td
        if keys_to_update is not None or not isinstance(source, _core.Dict):
            source = writes.source_of(source, {}, keys_to_update)
        self._write_all_at(source, idx, False)
        return self

    def copy_at_(
        self, tensordict: Any, idx: Any, non_blocking: bool = False, *, fast: bool = True
    ) -> Self:
        """Copy another dict into the rows `idx`, as update_at_() does."""
        return self.update_at_(tensordict, idx)

    def fill_(self, key: Key, value: Any) -> Self:
        """Set every element of a leaf, or of all the leaves of a nested dict, to a number."""
        self._fill(key, to_number(value))
        return self

    def zero_(self) -> Self:
        """Set every element of every leaf to zero."""
        self._zero()
        return self

    def masked_fill_(self, mask: Any, value: Any) -> Self:
        """Set every leaf to a number where `mask`, which is over the batch dims, is true."""
        try:
            self._masked_fill(on_host(NUMPY.numbers(mask)), to_number(value))
        except IndexError as error:
            raise retyped(error, RuntimeError) from None
        return self

    def masked_fill(self, mask: Any, value: Any) -> Self:
        """A copy in which every leaf is `value` where `mask` is true."""
        return self._clone(None).masked_fill_(mask, value)

    # Growing

    def append_(self, key: Key, rows: Any) -> Self:
        """Add `rows` to the end of one leaf, in a dict without batch dims.

        Spare room is kept, so the time for many calls is linear in the rows added.
        """
        self._grow_leaf(key, NUMPY.numbers(rows))
        return self

    def extend_(self, rows: Any) -> Self:
        """Add rows with the same keys to the end of batch dim 0.

        Spare room is kept, so the time for many calls is linear in the rows added.

        >>> TensorDict({"x": np.arange(2)}, [2]).extend_({"x": np.array([7])})["x"]
        array([0, 1, 7])
        """
        source = as_dict(rows)
        if isinstance(rows, Mapping) and not is_foreign(rows) and (keys := leaf_keys(source)):
            source = as_dict(rows, source._describe(keys[0])[2][:1] + self._shape[1:])
        self._grow(source)
        return self

    # Views

    def _get_sub_tensordict(self, idx: Any) -> Self:
        """A sub-dict: rows of any index, whose writes and new keys reach this dict."""
        return self._sub(idx)

    def view(self, *shape: Any, size: Size | None = None) -> Self:
        """The same elements under another batch size, with no copy. One length may be -1.

        It raises RuntimeError if the layout allows no such view, where reshape() would copy.
        """
        return shapes.unless_same(self, self._view(lengths_of(shape, size)))

    def reshape(self, *args: Any, shape: Size | None = None) -> Self:
        """The same elements under another batch size: a view if possible, and else a copy.

        >>> TensorDict({"x": np.zeros((6, 5))}, [6]).reshape(2, -1)["x"].shape
        (2, 3, 5)
        """
        return shapes.unless_same(self, self._reshape(lengths_of(args, shape)))

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Self:
        """Merge the batch dims from `start_dim` to `end_dim`, inclusive. It copies if it must."""
        shape = self._shape
        if not shape:
            return self._unsqueeze(0)
        try:
            start, end = checked_dim(self, start_dim), checked_dim(self, end_dim) + 1
        except IndexError as error:
            raise retyped(error, ValueError) from None
        if start >= end:
            raise ValueError(f"start_dim {start_dim} comes after end_dim {end_dim}")
        return shapes.with_dims(self, start, end, (math.prod(shape[start:end]),))

    def unflatten(self, dim: int, unflattened_size: Size) -> Self:
        """Split one batch dim into several, one of whose lengths may be -1."""
        dim, shape = checked_dim(self, dim), self._shape
        lengths = shape_of(unflattened_size)
        if lengths.count(-1) == 1 and (others := -math.prod(lengths)) > 0:
            lengths = tuple(shape[dim] // others if n == -1 else n for n in lengths)
        if math.prod(lengths) != shape[dim]:
            raise RuntimeError(f"cannot unflatten length {shape[dim]} to {unflattened_size}")
        return shapes.with_dims(self, dim, dim + 1, lengths)

    def permute(self, *args: Any, dims: Size | None = None) -> Self:
        """A view with the batch dims in the given order."""
        order = lengths_of(args, dims)
        try:
            result = self._permute(order)
        except (IndexError, RuntimeError) as error:
            raise retyped(error, ValueError) from None
        unmoved = all(checked_dim(self, dim) == at for at, dim in enumerate(order))
        return self if unmoved and self._kind == _core.DENSE else result

    def transpose(self, dim0: int, dim1: int) -> Self:
        """A view with two batch dims swapped."""
        try:
            is_same = checked_dim(self, dim0) == checked_dim(self, dim1)
            return self if is_same else self._transpose(dim0, dim1)
        except IndexError as error:
            raise retyped(error, ValueError) from None

    swapaxes = swapdims = transpose

    def movedim(self, source: Size, destination: Size) -> Self:
        """A view with the batch dims `source` moved to the positions `destination`."""
        moved = [checked_dim(self, dim) for dim in shape_of(source)]
        order = [dim for dim in range(self.dim()) if dim not in moved]
        targets = [checked_dim(self, dim) for dim in shape_of(destination)]
        for to, dim in sorted(zip(targets, moved, strict=True)):
            order.insert(to, dim)
        return self.permute(order)

    moveaxis = movedim

    def squeeze(self, dim: int | None = None) -> Self:
        """A view without the batch dims of length 1, or without `dim` if it is one of them."""
        return shapes.unless_same(self, self._squeeze(_core.ALL_DIMS if dim is None else dim))

    def unsqueeze(self, dim: int) -> Self:
        """A view with a new batch dim of length 1 at `dim`."""
        try:
            return self._unsqueeze(dim)
        except IndexError as error:
            raise retyped(error, RuntimeError) from None

    def expand(self, *args: Any, shape: Size | None = None) -> Self:
        """A view with a larger batch size, which repeats dims of length 1 and adds leading ones."""
        return self._expand(lengths_of(args, shape))

    def broadcast_to(self, shape: Size) -> Self:
        """expand(), with the batch size as one argument."""
        return self._expand(shape_of(shape))

    def expand_as(self, other: Any) -> Self:
        """Expand to an array's shape, or to a dict's batch size and the shapes of its leaves."""
        return shapes.expand_as(self, other)

    def narrow(self, dim: int, start: int, length: int) -> Self:
        """A view of `length` positions along a batch dim, from `start` on."""
        dim = checked_dim(self, dim)
        start += self._shape[dim] if start < 0 else 0
        if not 0 <= start <= start + length <= self._shape[dim]:
            raise RuntimeError(f"{length} rows from {start} do not fit in {self._shape[dim]}")
        rows: Self = self[(slice(None),) * dim + (slice(start, start + length),)]
        return rows

    def split(self, split_size: Size, dim: int = 0) -> tuple[Self, ...]:
        """Views along a batch dim: of `split_size` rows each, or of each length in a list.

        >>> [len(part) for part in TensorDict({"x": np.arange(5)}, [5]).split(2)]
        [2, 2, 1]
        """
        if isinstance(split_size, Sequence):
            return self._split_sizes(array.array("q", split_size), dim)
        return self._split(split_size, dim)

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Self, ...]:
        """At most `chunks` views along a batch dim, of equal length but for the last."""
        if chunks < 1:
            raise ValueError(f"the number of chunks must be positive, not {chunks}")
        if not self._shape[checked_dim(self, dim)]:
            return self.split([0] * chunks, dim)
        return self._chunk(chunks, dim)

    def unbind(self, dim: int = 0) -> tuple[Self, ...]:
        """A view for each position along a batch dim, without that dim."""
        return self._unbind(dim)

    # Copies

    def clone(self, recurse: bool = True) -> Self:
        """A copy of the values in new, private memory on the same device.

        With `recurse=False` only the keys are copied, as by copy().
        """
        return self._clone(None) if recurse else self._shallow_copy()

    def copy(self) -> Self:
        """A shallow copy: an unlocked dict with keys of its own, over the same leaves."""
        return self.clone(False)

    __copy__ = copy

    def __deepcopy__(self, memo: Any) -> Self:
        return self._clone(None)

    def detach(self) -> Self:
        """A shallow copy, since NumPy has no autograd to detach from."""
        return self._shallow_copy()

    def to_tensordict(self, *, retain_none: bool | None = None) -> Self:
        """A dense copy, also of a lazy stack. For tensordict's class, see as_tensordict()."""
        return self._contiguous(None)

    def is_contiguous(self) -> bool:
        """Whether it is a dense dict whose leaves are all row-major."""
        return shapes.is_contiguous(self)

    def contiguous(self, *, canonical: bool = False) -> Self:
        """A dense dict of row-major leaves. Leaves that are so already are not copied."""
        return shapes.contiguous(self)

    def empty(
        self,
        recurse: bool = False,
        *,
        batch_size: Size | None = None,
        device: Device = None,
        names: Names | None = NOT_GIVEN,
    ) -> Self:
        """A dict without entries, by default of the same batch size, dim names and device.

        With `recurse` it has the nested dicts, which are empty too.
        """
        return shapes.empty(self, recurse, batch_size=batch_size, device=device, names=names)

    def gather(self, dim: int, index: Any, out: Any = None) -> Self:
        """A copy of the elements that `index` picks along a batch dim, as in torch.gather()."""
        try:
            return joins.into(self._gather(dim, on_host(NUMPY.numbers(index))), out)
        except IndexError as error:
            raise retyped(error, RuntimeError) from None

    def masked_select(self, mask: Any) -> Self:
        """A copy of the rows where `mask`, which is over the batch dims, is true."""
        rows: Self = self[mask]
        return rows._contiguous(None) if rows._kind == _core.SUB_DICT else rows

    def where(self, condition: Any, other: Any, *, out: Any = None, pad: Any = None) -> Self:
        """A dict with this one's elements where `condition` is true, and `other`'s elsewhere.

        `other` is a dict or a number. `pad` stands in for a leaf that only one of two dicts has.
        """
        return joins.where(self, condition, other, out=out, pad=pad)

    def new_zeros(
        self, *size: Any, dtype: Any = None, device: Device = None, pin_memory: bool = False
    ) -> Self:
        """A dict of zeros with the same keys, dtypes and feature dims, and another batch size.

        >>> TensorDict({"obs": np.ones(3)}).new_zeros(100)["obs"].shape
        (100, 3)
        """
        shape = lengths_of(size, None)
        name = (self._device or "cpu") if device is None else device_name(device)
        if pin_memory and name != "cpu":
            raise RuntimeError("only memory on the CPU can be pinned; pass device='cpu'")
        model = self
        if dtype is not None:  # converted on the host, and with no rows
            model = walking.cast(self._empty_like([0] * len(shape), place_on("cpu")), dtype)
        if pin_memory:
            return placement.warn_unless_pinned(model._empty_like(shape, place(_core.PINNED)))
        return model._empty_like(shape, place_on(name))

    new_empty = new_zeros

    def new_full(self, size: Size, fill_value: Any, **options: Any) -> Self:
        """new_zeros(), with every element set to `fill_value`."""
        result = self.new_zeros(size, **options)
        result._fill(None, to_number(fill_value))
        return result

    def new_ones(self, *size: Any, **options: Any) -> Self:
        """new_zeros(), with every element set to 1."""
        return self.new_full(lengths_of(size, None), 1, **options)

    # Joins

    @classmethod
    def lazy_stack(
        cls,
        input: Iterable[Any],
        dim: int = 0,
        *,
        out: Any = None,
        device: Device = None,
        stack_dim_name: str | None = None,
    ) -> Any:
        """Stack dicts along a new batch dim with no copy. They may differ in keys and shapes.

        The result is a `LazyStackedTensorDict`, and writes to it reach the members.
        """
        parts = joins.as_dicts(input, device)
        return joins.into(new_stack(parts, dim, stack_dim_name), out)

    @classmethod
    def stack(cls, input: Iterable[Any], dim: int = 0, *, out: Any = None) -> Self:
        """Copy dicts with the same keys and shapes into one, along a new batch dim.

        `out` is a dict to write to. `np.stack` calls this too.

        >>> TensorDict.stack([TensorDict({"x": i}) for i in range(3)])["x"]
        array([0, 1, 2])
        """
        stacked: Self = joins.stack(input, dim, out=out)
        return stacked

    @classmethod
    def maybe_dense_stack(cls, input: Iterable[Any], dim: int = 0, *, out: Any = None) -> Self:
        """stack() if the dicts have the same keys and shapes, and otherwise lazy_stack()."""
        parts = joins.as_dicts(input)
        try:
            return cls.stack(parts, dim, out=out)
        except RuntimeError:
            lazy: Self = joins.into(new_stack(parts, dim), out)
            return lazy

    @classmethod
    def cat(cls, input: Iterable[Any], dim: int = 0, *, out: Any = None) -> Self:
        """Copy dicts with the same keys into one, end to end along a batch dim.

        `out` is a dict to write to. `np.concatenate` calls this too.
        """
        joined: Self = joins.cat(input, dim, out=out)
        return joined

    # Devices and pinned memory

    def to(
        self, *args: Any, dtype: Any = None, device: Device = None, non_blocking: bool = False
    ) -> Self:
        """The dict on another device, with another dtype, or with both taken from an array.

        If nothing would change, this dict itself is returned. With `non_blocking` the copy is
        queued on the current stream, and a copy from a GPU goes to pinned memory.

        >>> TensorDict({"x": np.arange(2)}, [2]).to(np.float32)["x"]
        array([0., 1.], dtype=float32)
        """
        for given in args:
            if isinstance(given, bool):
                non_blocking = given
            elif isinstance(given, str | int) or type(given).__name__ == "device":
                device = given
            elif hasattr(given, "dtype") and not callable(given):
                dtype, device = given.dtype, getattr(given, "device", None)
            elif given is not None:
                dtype = given
        name = None if device is None else device_name(device)
        result = walking.to_device_and_dtype(self, name, dtype, non_blocking)
        return structure.locked_alike(self, result)

    def cpu(self, **options: Any) -> Self:
        """The dict on the CPU. The options are those of to()."""
        return self.to("cpu", **options)

    def cuda(self, device: Device = None, **options: Any) -> Self:
        """The dict on a GPU, by default the current one. The options are those of to()."""
        name = device_name("cuda" if device is None else device)
        if not is_gpu(name):
            raise RuntimeError(f"{name} is not a CUDA device")
        return self.to(name, **options)

    @property
    def device(self) -> Any:
        """Where the leaves are: "cpu", "ram", "cuda:0" and so on, or None if they differ."""
        return self._device

    @property
    def is_cuda(self) -> bool:
        """Whether all the leaves are on one GPU."""
        return is_gpu(self._device)

    @property
    def is_cpu(self) -> bool:
        """Whether all the leaves are on the device "cpu"."""
        return self._device == "cpu"

    def clone_async(self, device: Device = None, *, stream: Any = None) -> tuple[Self, Transfer]:
        """Start a copy to `device`, and return the new dict and its `Transfer`.

        The copy runs on `stream`, or the current one. From a GPU to the CPU, it goes to pinned
        memory.
        """
        return placement.start_clone(self, device, stream=stream)

    def copy_async_(self, source: Any, *, stream: Any = None) -> Transfer:
        """Start copying `source` into this dict, on `stream` or the current one.

        Every key of `source` must be here. The `Transfer` says when the copy is complete.
        """
        return placement.start_copy(self, source, stream=stream)

    def is_pinned(self) -> bool:
        """Whether every leaf is in pinned (page-locked) memory."""
        return self._pinned

    def pin_memory(self, num_threads: int | None = None, inplace: bool = False) -> Self:
        """The same values in pinned memory, which a GPU copies from fastest.

        Private leaves are copied, into one block. Those in a segment or shared file are pinned
        where they are, and stay shared. If the system refuses to lock the pages, there is a
        RuntimeWarning.
        """
        if self._pinned:
            return self
        if inplace or self.is_shared():
            result = self
        elif self._kind == _core.SUB_DICT and self._backing != _core.FILE and self.is_cpu:
            result = self._clone(place(_core.PINNED))
        else:
            result = self._shallow_copy()
        result._pin_here(alone=result is not self)
        return placement.warn_unless_pinned(structure.locked_alike(self, result))

    def pin_memory_(self, num_threads: int | None = None) -> Self:
        """pin_memory(), in place. Earlier views follow, and earlier arrays become read-only."""
        if not self._pinned:
            self._pin_here(alone=False)
        return placement.warn_unless_pinned(self)

    def _pin_here(self, *, alone: bool) -> None:
        if not self.is_shared() and self._mapped_from is None:  # or it is pinned where it is
            structure.check_not_borrowed(self)
        self._pin(alone)

    # Shared memory and files

    def is_shared(self) -> bool:
        """Whether every leaf is in a shared-memory segment."""
        return self._backing == _core.SHM

    def is_memmap(self) -> bool:
        """Whether every leaf is mapped from a file."""
        return self._backing == _core.FILE

    def is_consolidated(self) -> bool:
        """Whether it came from consolidate(), and is locked."""
        return self._consolidated and self._locked

    @property
    def saved_path(self) -> Path:
        """The path that the dict was mapped from. Other dicts, and views, raise AttributeError."""
        if self._saved_path is None:
            raise AttributeError("the tensordict was not mapped from a path, or is a view")
        return self._saved_path

    def _set_path(self, path: PathLike, writes_through: bool) -> None:
        self._saved_path = Path(path)
        self._mapped_from = os.path.realpath(path) if writes_through else None

    def _borrowed_from(self, mapped_from: str | None) -> Self:
        self._mapped_from, self._is_borrowed = mapped_from, True
        return self

    def _lives_at(self, path: PathLike) -> bool:
        return self._mapped_from == os.path.realpath(path) and self._backing != _core.HEAP

    def _follows_save(self, path: PathLike, format: str) -> bool:
        """Whether saving to `path` must map the dict again, so that writes still reach it."""
        if self._lives_at(path) and format == files.mappable_format(path):
            return True
        is_root = self._saved_path is not None
        return is_root and format in files.WRITABLE_FILES and self._writes_to(os.fsencode(path))

    def share_memory_(self, name: str | None = None, *, non_tensor_bytes: int = 0) -> Self:
        """Move the leaves into one shared-memory segment, and lock the dict.

        Forked children and processes that are sent the dict then use the same memory. With a
        `name`, unrelated processes can attach(). `non_tensor_bytes` gives each element room for a
        non-tensor value of its own.

        Views that were taken earlier follow the move. Arrays cannot, and become read-only.

        >>> td = TensorDict({"x": np.zeros(4)}, [4]).share_memory_()
        >>> td.is_shared(), td.is_locked
        (True, True)
        """
        if not self.is_shared():
            structure.check_not_borrowed(self)
        self._move(place(_core.SHM, name, non_tensor_bytes))
        return self

    @classmethod
    def attach(cls, name: str, mode: Mode = "r+") -> Self:
        """The dict that another process shared under `name`. `mode` is as for open()."""
        return _core.attach(os.fsencode(name), files.access_for(mode))  # type: ignore[no-any-return]

    def flush(self) -> None:
        """Wait until the values of file-backed leaves are on disk."""
        self._flush()

    def populate(self) -> Self:
        """Take the page faults of shared leaves now, so that their first use is not slow."""
        self._populate()
        return self

    @classmethod
    def open(
        cls,
        path: PathLike,
        mode: Mode = "r",
        *,
        keys: Iterable[Key] | None = None,
        rows: range | None = None,
        verify: bool = False,
        skip_pickles: bool = False,
        max_memory: int = 0,
    ) -> Self:
        """Map a saved dict of any format. The result is locked.

        - `mode`: "r" is read-only, "c" keeps writes in this process, and "r+" writes to the file.
        - `keys`, `rows`: open only those entries, or that range of batch dim 0.
        - `verify`: read all the data that has checksums now, and check them.
        - `skip_pickles`: leave out pickled entries with a warning, rather than refuse the file.
        - `max_memory`: the bytes of RAM for data that cannot be mapped, such as compressed data.
          The rest goes to a temporary file. 0 is half of the free memory.

        >>> TensorDict({"x": np.arange(6)}, [6]).save("data.tdict")
        >>> TensorDict.open("data.tdict", rows=range(2, 4))["x"]
        array([2, 3])
        """
        if rows is not None and (rows.step != 1 or not rows):
            raise ValueError(f"rows must be adjacent, and one or more, unlike {rows}")
        flags = verify * _core.VERIFY | skip_pickles * _core.SKIP_PICKLES
        return cls._open(
            path, mode, flags, () if keys is None else files.key_tuple(keys), rows, max_memory
        )

    @classmethod
    def _open(
        cls,
        path: PathLike,
        mode: Mode,
        flags: int = _core.SPARSE,
        wanted: tuple[Key, ...] = (),
        rows: range | None = None,
        max_memory: int = 0,
    ) -> Self:
        """open(), with flags. By default the holes of a sparse file stay, as in tensordict."""
        first, count = (0, 0) if rows is None else (rows.start, len(rows))
        td: Self
        td, format, _, skipped = _core.open(
            os.fsencode(path),
            files.access_for(mode),
            flags | _core.ALIGN,
            wanted,
            first,
            count,
            max_memory,
        )
        if skipped:
            warnings.warn(f"{path}: left out the pickled {', '.join(skipped)}", stacklevel=3)
        # A part must never be saved over the whole.
        is_whole = not wanted and rows is None and not skipped
        td._set_path(path, mode == "r+" and is_whole and format == files.mappable_format(path))
        return td

    @classmethod
    def read_metadata(cls, path: PathLike) -> dict[str, str]:
        """The `metadata` that a file was saved with, without reading its leaves."""
        arguments = (_core.READ_ONLY, _core.STRUCTURE_ONLY, (), 0, 0, 0)
        metadata = _core.open(os.fsencode(path), *arguments)[2]
        return dict(json.loads(metadata or "{}"))

    @classmethod
    def load_memmap(
        cls,
        prefix: PathLike,
        device: Device = None,
        non_blocking: bool = False,
        *,
        out: Any = None,
        mode: Literal["r", "r+"] | None = None,
        robust_key: bool | None = None,
        num_threads: int = 0,
    ) -> Self:
        """Map a saved dict of any format, unlocked as in tensordict.

        Writes reach a directory or .tdict file that can be written. With mode "r", and for other
        formats, they stay in this process. With `out`, the entries are bound in that dict. On a
        `device` other than the CPU, which by default is that of `out`, the result is a copy.
        """
        if out is not None:
            out._check_may_leave()
        home = "cpu" if out is None else out._device or "cpu"
        target = home if device is None else device_name(device)
        if mode not in (None, "r", "r+"):
            raise ValueError(f"mode is 'r', 'r+' or None, not {mode!r}")
        in_place = os.path.isdir(prefix) or files.format_for(prefix) == "native"
        try:
            td = cls._open(prefix, "r+" if mode == "r+" or (in_place and not mode) else "c")
        except MemoryError:  # more leaves than a process may map
            if mode:
                raise
            td = cls.open(prefix)
        except OSError:
            if mode or os.access(prefix, os.W_OK) and not files.has_protected_file(prefix):
                raise
            td = cls.open(prefix, "c")
        td = placement.sent_to(td, target, non_blocking)
        if out is not None:
            return out._take_over(td)  # type: ignore[no-any-return]
        (td if (parent := td._parent()) is None else parent)._set_locked(False)
        return td

    load = load_memmap

    def _take_over(self, opened: Self, *, is_move: bool = False) -> Self:
        """Bind the entries of a dict that was just opened. The lock stays as it is."""
        was_locked = self._locked
        self._rebind(opened.copy(), not is_move)
        if not was_locked:
            self._set_locked(False)
        self._saved_path, self._mapped_from = opened._saved_path, opened._mapped_from
        return self

    def load_memmap_(self, prefix: PathLike) -> Self:
        """load_memmap() into this dict, whose entries are bound to the saved ones."""
        return self.load_memmap(prefix, out=self)

    load_ = load_memmap_

    def save(
        self,
        prefix: PathLike,
        copy_existing: bool = False,
        *,
        format: Format | None = None,
        existsok: bool = True,
        deflate: bool = False,
        as_ragged: bool = False,
        metadata: Mapping[str, str] | None = None,
        progress: Callable[[int, int], object] | None = None,
        num_threads: int = 0,
        robust_key: bool | None = None,
    ) -> Any:
        """Write a copy of the dict. An interrupted save leaves what was at the path before.

        The format is `format`, or the one that the path's ending names, or else a memmap directory.
        A directory is mapped and returned, as in tensordict. Other formats give None.

        - `existsok`: whether to replace what is at the path.
        - `deflate`: compress the members of a .npz or .tdz archive.
        - `as_ragged`: save a lazy stack along dim 0 as one dict, with nested tensors for its
          ragged leaves.
        - `metadata`: strings to store with the dict, for read_metadata().
        - `progress`: called with the bytes written so far, and the total.
        """
        name = format or files.format_for(prefix)
        flags = deflate * _core.DEFLATE | as_ragged * _core.AS_RAGGED
        described = None if metadata is None else json.dumps(dict(metadata))
        self._write_file(prefix, name, existsok, flags, described, progress)
        return self._open_saved(prefix) if name == "memmap" else None

    @classmethod
    def _open_saved(cls, path: PathLike) -> Self:
        """Read-only if it has more leaves than a process may map, or its mount takes no writes."""
        try:
            return cls._open(path, "r+")
        except (MemoryError, OSError):
            return cls.open(path)

    dumps = save

    def _write_file(
        self,
        path: PathLike,
        format: str,
        existsok: bool,
        flags: int = 0,
        metadata: str | None = None,
        progress: Callable[[int, int], object] | None = None,
    ) -> None:
        files.make_parents(path)
        follows = existsok and not flags and self._follows_save(path, format)
        if follows and self._is_saved_at(os.fsencode(path), format, metadata):
            self._flush()
            if progress is not None:
                progress(self._bytes, self._bytes)
            return
        files.check_not_in_use(path)
        if follows:
            self._check_may_leave()
            self._check_can_rebind()
        if format == "memmap" and not existsok and os.path.isdir(path):
            existsok = not os.path.lexists(Path(path, "meta.json"))
        flags |= 0 if existsok else _core.NO_REPLACE
        try:
            self._save(os.fsencode(path), format, flags, metadata, progress, follows)
        except FileExistsError as error:
            raise (error if existsok else retyped(error, RuntimeError)) from None
        if follows:
            self._take_over(self._open(path, "r+"), is_move=True)

    def _mapped_copy(self, prefix: PathLike, existsok: bool, flags: int = 0) -> Self:
        format = files.format_for(prefix)
        if format not in ("memmap", "native", "tdz"):
            raise ValueError(f"writes could not reach {prefix}; use save()")
        self._write_file(prefix, format, existsok, flags)
        return self._open(prefix, "c" if format == "tdz" else "r+")

    def memmap(
        self,
        prefix: PathLike | None = None,
        copy_existing: bool = False,
        *,
        num_threads: int = 0,
        existsok: bool = True,
        robust_key: bool | None = None,
    ) -> Self:
        """A locked copy that is mapped from `prefix`, so that writes to it reach the disk.

        The path is a directory, or one file if it ends in .tdict. Without a path, it is a file that
        has no name.
        """
        if prefix is None:
            return self._clone(place(_core.FILE))
        return self._mapped_copy(prefix, existsok)

    def memmap_like(
        self,
        prefix: PathLike | None = None,
        copy_existing: bool = False,
        *,
        num_threads: int = 0,
        existsok: bool = True,
        robust_key: bool | None = None,
    ) -> Self:
        """memmap() with leaves of zeros, whose space is reserved but not written."""
        if prefix is not None and files.format_for(prefix) != "native":
            return self._mapped_copy(prefix, existsok, _core.STRUCTURE_ONLY)
        if prefix is not None:
            files.check_not_in_use(prefix)
            files.make_parents(prefix)
        td = self._empty_like(self._shape, place(_core.FILE, prefix, 0, existsok * _core.REPLACE))
        if prefix is not None:
            td._set_path(prefix, True)
        return td

    def memmap_(
        self,
        prefix: PathLike | None = None,
        copy_existing: bool = False,
        *,
        num_threads: int = 0,
        existsok: bool = True,
        robust_key: bool | None = None,
    ) -> Self:
        """Move the leaves to `prefix` as memmap() would copy them, and lock the dict.

        A dict that is mapped from that path already brings it up to date. Moving from one path to
        another takes `copy_existing=True`.
        """
        home = self._mapped_from if self._backing != _core.HEAP else None
        if not (home if prefix is None else self._lives_at(prefix)):
            structure.check_not_borrowed(self)
        if prefix is None and home is None:
            self._move(place(_core.FILE))
            return self
        path = prefix or home or ""
        if self._kind == _core.SUB_DICT or placement.is_shared_in_part(self):
            raise RuntimeError("a sub-dict or shared dict cannot move to a file; use memmap()")
        if home and not self._lives_at(path) and not copy_existing:
            raise RuntimeError(f"the dict is in {home}; pass copy_existing=True")
        if files.format_for(path) == "tdz":
            raise ValueError(f"writes could not reach {path}; use save()")
        self._check_can_rebind()
        if existsok and self._lives_at(path):
            self._write_file(path, files.mappable_format(path), existsok)
        else:
            self._take_over(self._mapped_copy(path, existsok), is_move=True)
        self._set_locked(True)
        return self

    def _check_may_leave(self) -> None:
        structure.check_not_borrowed(self)
        if placement.is_shared_in_part(self):
            raise RuntimeError(
                "a shared dict cannot leave the segment that others may be using; "
                "clone() it, or write with update_()"
            )

    def _check_can_rebind(self) -> None:
        """Raises if a locked dict holds this one."""
        if self._locked:
            self._set_locked(False)
            self._set_locked(True)

    def consolidate(
        self,
        filename: PathLike | None = None,
        *,
        num_threads: int = 0,
        device: Device = None,
        inplace: bool = False,
        share_memory: bool = False,
        pin_memory: bool = False,
        metadata: bool = False,
    ) -> Self:
        """A locked copy in one block of memory, or in the file `filename`.

        The file has tensordict's consolidated format. The block is on `device`, or in shared or
        pinned memory if asked. With `inplace`, this dict takes the copy's leaves.
        """
        target = None if device is None else device_name(device)
        on_host = share_memory or pin_memory or filename is not None
        if on_host and target not in (None, "cpu"):
            raise RuntimeError(f"a file, shared or pinned memory is on the CPU, not on {target}")
        if inplace:
            self._check_may_leave()
            self._check_can_rebind()
        if filename is not None:
            self._write_file(filename, "consolidated", True)
            td = self.open(filename, "r+")
        elif on_host:
            td = self._clone(place(_core.SHM if share_memory else _core.PINNED)).lock_()
        else:
            td = self._clone(None if target is None else place_on(target)).lock_()
        if pin_memory:
            td.pin_memory_()
        if inplace:
            self._rebind(td, False)
            self._saved_path, self._mapped_from = td._saved_path, td._mapped_from
            td = self
        td._consolidated = True
        return td

    @classmethod
    def from_consolidated(cls, filename: PathLike) -> Self:
        """Map a file that consolidate() wrote, unlocked. Writes stay in this process."""
        td = cls.open(filename, "c")
        td._set_locked(False)
        return td

    # Applying a function

    def apply(self, fn: Callable[..., Any], *others: Any, **options: Any) -> Any:
        """A dict of `fn(leaf, *leaves of others)` for each leaf. See named_apply() for options.

        >>> TensorDict({"x": np.arange(3)}, [3]).apply(lambda leaf: leaf * 2)["x"]
        array([0, 2, 4])
        """
        return self.named_apply(lambda _, *leaves: fn(*leaves), *others, **options)

    def apply_(self, fn: Callable[..., Any], *others: Any, **options: Any) -> Any:
        """apply(), with the results copied into this dict's leaves."""
        return self.apply(fn, *others, inplace=True, **options)

    def named_apply(
        self,
        fn: Callable[..., Any],
        *others: Any,
        nested_keys: bool = False,
        batch_size: Size | None = None,
        device: Device = None,
        names: Names | None = NOT_GIVEN,
        inplace: bool = False,
        default: Any = NOT_GIVEN,
        filter_empty: bool | None = None,
        propagate_lock: bool = False,
        call_on_nested: bool = False,
        out: Any = None,
    ) -> Any:
        """A dict of `fn(key, leaf, *leaves of others)`, without the results that are None.

        - `nested_keys`: pass the whole path as the key, rather than its last part.
        - `batch_size`, `device`, `names`: those of the result, if they are not this dict's.
        - `inplace`: copy the results into this dict. `out`: bind them in that one.
        - `default`: stands in for a leaf that one of `others` lacks.
        - `filter_empty`: True drops nested dicts without results, and False keeps them. By default
          only those that were empty already are kept.
        - `propagate_lock`: lock the result if this dict is locked.
        - `call_on_nested`: pass nested dicts to `fn` whole, rather than their leaves.
        """
        target = None if device is None else device_name(device)
        if inplace and target not in (None, self._device):
            raise ValueError(
                f"in place, the results stay where the leaves are, and not on {target}"
            )

        def call(path: tuple[str, ...], *leaves: Any) -> Any:
            return fn(key_of(path) if nested_keys else path[-1], *leaves)

        shape = None if batch_size is None else shape_of(batch_size)
        walk = walking.Walk(call, default, filter_empty, call_on_nested)
        walk.keeps_device = target is None and not inplace
        # A function may change its argument and return nothing, and some leaves are only copies.
        scattered = inplace and not walking.gives_views(self)
        source = self._clone(None) if scattered else self
        result = walk.over(source, [as_dict(other) for other in others], shape)
        if inplace:
            for written in (source,) * scattered + (result,) * (result is not None):
                if call_on_nested:  # a function that is given nested dicts may add keys to them
                    writes.write_or_bind(self, written)
                else:
                    self._write_all(written)
            return self
        if result is None:
            return None
        if target is not None:
            result = placement.sent_to(result, target)
        if names is not NOT_GIVEN:
            result.names = names
        if out is not None:
            return out.update(result)
        return result.lock_() if propagate_lock and self._locked else result

    # Comparing

    def __eq__(self, other: object) -> Any:
        return comparison.compare(self, operator.eq, other)

    def __ne__(self, other: object) -> Any:
        return comparison.compare(self, operator.ne, other)

    def equals(self, other: Any) -> bool:
        """Whether the batch size, keys, shapes and values are all the same.

        `td == other` compares element by element instead, and gives a dict.
        """
        return self._compare(as_dict(other, self._shape))

    def allclose(
        self,
        other: Any,
        rtol: float = 1e-5,
        atol: float = 1e-8,
        equal_nan: bool = False,
    ) -> bool:
        """equals(), but values may differ by `atol + rtol * abs(other)`."""
        return self._compare(as_dict(other, self._shape), rtol, atol, equal_nan)

    # Reductions

    def all(self, dim: int | None = None) -> Any:
        """Whether every element of every leaf is true. With `dim`, a dict reduced along it."""
        return reductions.truth(self, "all", dim)

    def any(self, dim: int | None = None) -> Any:
        """Whether some element of some leaf is true. With `dim`, a dict reduced along it."""
        return reductions.truth(self, "any", dim)

    def sum(
        self, dim: Any = None, keepdim: bool = False, *, reduce: bool | None = None, **options: Any
    ) -> Any:
        """A dict of each leaf's sum.

        `dim` is one or more batch dims, "feature" for all the dims after those, or None for all
        dims. `reduce=True` gives one array, summed over all the leaves. Other options go to NumPy.

        >>> TensorDict({"x": np.ones((2, 3))}, [2]).sum("feature")["x"]
        array([3., 3.])
        """
        return reductions.reduce(self, np.sum, dim, keepdim, reduce, options)

    def mean(
        self, dim: Any = None, keepdim: bool = False, *, reduce: bool | None = None, **options: Any
    ) -> Any:
        """A dict of each leaf's mean. The arguments are those of sum()."""
        return reductions.reduce(self, np.mean, dim, keepdim, reduce, options)

    def prod(
        self, dim: Any = None, keepdim: bool = False, *, reduce: bool | None = None, **options: Any
    ) -> Any:
        """A dict of each leaf's product. The arguments are those of sum()."""
        return reductions.reduce(self, np.prod, dim, keepdim, reduce, options)

    def amin(
        self, dim: Any = None, keepdim: bool = False, *, reduce: bool | None = None, **options: Any
    ) -> Any:
        """A dict of each leaf's least value. The arguments are those of sum()."""
        return reductions.reduce(self, np.amin, dim, keepdim, reduce, options)

    def amax(
        self, dim: Any = None, keepdim: bool = False, *, reduce: bool | None = None, **options: Any
    ) -> Any:
        """A dict of each leaf's greatest value. The arguments are those of sum()."""
        return reductions.reduce(self, np.amax, dim, keepdim, reduce, options)

    def std(
        self, dim: Any = None, keepdim: bool = False, *, reduce: bool | None = None, **options: Any
    ) -> Any:
        """A dict of each leaf's standard deviation, with `correction=1` by default. See sum()."""
        return reductions.reduce(self, np.std, dim, keepdim, reduce, {"correction": 1, **options})

    def var(
        self, dim: Any = None, keepdim: bool = False, *, reduce: bool | None = None, **options: Any
    ) -> Any:
        """A dict of each leaf's variance, with `correction=1` by default. See sum()."""
        return reductions.reduce(self, np.var, dim, keepdim, reduce, {"correction": 1, **options})

    # Arithmetic

    def add(self, other: Any, *, alpha: Any = None, default: Any = None) -> Self:
        """A dict of `leaf + alpha * other` for each leaf. Dtypes follow NumPy's rules.

        `other` is a number, an array that is laid along the batch dims, or a dict with the same
        keys. If the keys differ, `default` stands in for the missing leaves, or with "intersection"
        those are left out. The other arithmetic methods and operators take the same operands.

        >>> td = TensorDict({"x": np.zeros((2, 2))}, [2])
        >>> td.add(np.array([1, 2]))["x"].tolist()
        [[1.0, 1.0], [2.0, 2.0]]
        """
        operation = operator.add if alpha is None else fused(arithmetic.add, alpha)
        return elementwise(self, operation, (other,), default)

    def sub(self, other: Any, *, alpha: Any = None, default: Any = None) -> Self:
        """A dict of `leaf - alpha * other` for each leaf. Operands line up as in add()."""
        operation = operator.sub if alpha is None else fused(arithmetic.sub, alpha)
        return elementwise(self, operation, (other,), default)

    def add_(self, other: Any, *, alpha: Any = None) -> Self:
        """add(), in place. Shapes and dtypes are checked before any leaf changes."""
        operation = operator.iadd if alpha is None else onto_leaf(fused(arithmetic.add, alpha))
        return combine_(self, operation, (other,))

    def sub_(self, other: Any, alpha: Any = None) -> Self:
        """sub(), in place."""
        operation = operator.isub if alpha is None else onto_leaf(fused(arithmetic.sub, alpha))
        return combine_(self, operation, (other,))

    def addcmul(self, other1: Any, other2: Any, *, value: Any = 1) -> Self:
        """A dict of `leaf + value * other1 * other2` for each leaf."""
        return combine(self, fused(arithmetic.addcmul, value), (other1, other2))

    def addcdiv(self, other1: Any, other2: Any, value: Any = 1) -> Self:
        """A dict of `leaf + value * other1 / other2` for each leaf."""
        return combine(self, fused(arithmetic.addcdiv, value, inexact=True), (other1, other2))

    def addcmul_(self, other1: Any, other2: Any, *, value: Any = 1) -> Self:
        """addcmul(), in place."""
        operation = onto_leaf(fused(arithmetic.addcmul, value))
        return combine_(self, operation, (other1, other2))

    def addcdiv_(self, other1: Any, other2: Any, *, value: Any = 1) -> Self:
        """addcdiv(), in place."""
        operation = onto_leaf(fused(arithmetic.addcdiv, value, inexact=True))
        return combine_(self, operation, (other1, other2))

    def clamp(self, min: Any = None, max: Any = None) -> Self:
        """Limit each element to the range from `min` to `max`. One of them may be None."""
        if min is None and max is None:
            raise RuntimeError("clamp() needs a min or a max")
        if min is None or max is None:
            return self.clamp_max(max) if min is None else self.clamp_min(min)
        return elementwise(self, arithmetic.clamp, (min, max), None)

    def mul(self, other: Any, *, default: Any = None) -> Self:
        """Multiply by a dict, an array or a number. Operands line up as in add()."""
        return elementwise(self, operator.mul, (other,), default)

    def mul_(self, other: Any) -> Self:
        """mul(), in place."""
        return combine_(self, operator.imul, (other,))

    def div(self, other: Any, *, default: Any = None) -> Self:
        """Divide by a dict, an array or a number. Operands line up as in add()."""
        return elementwise(self, operator.truediv, (other,), default)

    def div_(self, other: Any) -> Self:
        """div(), in place."""
        return combine_(self, operator.itruediv, (other,))

    def pow(self, other: Any, *, default: Any = None) -> Self:
        """Raise each element to a power: a dict, an array or a number."""
        return elementwise(self, operator.pow, (other,), default)

    def pow_(self, other: Any) -> Self:
        """pow(), in place."""
        if any("int" in str(name) for name in dtype_names(self)):
            combine(self, operator.pow, (other,))  # NumPy refuses a negative power only on the way
        return combine_(self, operator.ipow, (other,))

    def mod(self, other: Any, *, default: Any = None) -> Self:
        """The remainder of a division, with the sign of the divisor."""
        return elementwise(self, operator.mod, (other,), default)

    def lerp(self, end: Any, weight: Any, *, default: Any = None) -> Self:
        """`lerp(end, weight)` is `self + weight * (end - self)`."""
        return elementwise(self, arithmetic.lerp, (end, weight), default)

    def lerp_(self, end: Any, weight: Any) -> Self:
        """lerp(), in place."""
        return combine_(self, onto_leaf(arithmetic.lerp), (end, weight))

    def bitwise_and(self, other: Any, *, default: Any = None) -> Self:
        """The bitwise AND with a dict, an array or a number."""
        return elementwise(self, operator.and_, (other,), default)

    def logical_and(self, other: Any, *, default: Any = None) -> Self:
        """True where this dict and the operand are both nonzero."""
        return elementwise(self, np.logical_and, (other,), default)

    def maximum(self, other: Any, *, default: Any = None) -> Self:
        """The larger of each element and the operand's."""
        return elementwise(self, np.maximum, (other,), default)

    def maximum_(self, other: Any) -> Self:
        """maximum(), in place."""
        return combine_(self, onto_leaf(np.maximum), (other,))

    def minimum(self, other: Any, *, default: Any = None) -> Self:
        """The smaller of each element and the operand's."""
        return elementwise(self, np.minimum, (other,), default)

    def minimum_(self, other: Any) -> Self:
        """minimum(), in place."""
        return combine_(self, onto_leaf(np.minimum), (other,))

    def clamp_min(self, other: Any, *, default: Any = None) -> Self:
        """Raise the elements that are below a bound to that bound."""
        return elementwise(self, arithmetic.clamp_min, (other,), default)

    def clamp_min_(self, other: Any) -> Self:
        """clamp_min(), in place."""
        return combine_(self, onto_leaf(arithmetic.clamp_min), (other,))

    def clamp_max(self, other: Any, *, default: Any = None) -> Self:
        """Lower the elements that are above a bound to that bound."""
        return elementwise(self, arithmetic.clamp_max, (other,), default)

    def clamp_max_(self, other: Any) -> Self:
        """clamp_max(), in place."""
        return combine_(self, onto_leaf(arithmetic.clamp_max), (other,))

    def isnan(self) -> Self:
        """True where an element is NaN."""
        return elementwise(self, np.isnan, (), None)

    def isfinite(self) -> Self:
        """True where an element is neither NaN nor infinite."""
        return elementwise(self, np.isfinite, (), None)

    def abs(self) -> Self:
        """The absolute value of each element."""
        return elementwise(self, np.abs, (), None)

    def abs_(self) -> Self:
        """abs(), in place."""
        return combine_(self, onto_leaf(np.abs), ())

    def neg(self) -> Self:
        """Each element with the opposite sign."""
        return elementwise(self, np.negative, (), None)

    def neg_(self) -> Self:
        """neg(), in place."""
        return combine_(self, onto_leaf(np.negative), ())

    def sign(self) -> Self:
        """-1, 0 or 1, by the sign of each element."""
        return elementwise(self, np.sign, (), None)

    def sign_(self) -> Self:
        """sign(), in place."""
        return combine_(self, onto_leaf(np.sign), ())

    def reciprocal(self) -> Self:
        """One over each element. Integer leaves stay integers, as in NumPy."""
        return elementwise(self, np.reciprocal, (), None)

    def reciprocal_(self) -> Self:
        """reciprocal(), in place."""
        return combine_(self, onto_leaf(np.reciprocal), ())

    def sqrt(self) -> Self:
        """The square root of each element."""
        return elementwise(self, np.sqrt, (), None)

    def sqrt_(self) -> Self:
        """sqrt(), in place."""
        return combine_(self, onto_leaf(np.sqrt), ())

    def exp(self) -> Self:
        """e to the power of each element."""
        return elementwise(self, np.exp, (), None)

    def exp_(self) -> Self:
        """exp(), in place."""
        return combine_(self, onto_leaf(np.exp), ())

    def expm1(self) -> Self:
        """exp() minus one, accurate near zero."""
        return elementwise(self, np.expm1, (), None)

    def expm1_(self) -> Self:
        """expm1(), in place."""
        return combine_(self, onto_leaf(np.expm1), ())

    def log(self) -> Self:
        """The natural logarithm of each element."""
        return elementwise(self, np.log, (), None)

    def log_(self) -> Self:
        """log(), in place."""
        return combine_(self, onto_leaf(np.log), ())

    def log2(self) -> Self:
        """The base-2 logarithm of each element."""
        return elementwise(self, np.log2, (), None)

    def log2_(self) -> Self:
        """log2(), in place."""
        return combine_(self, onto_leaf(np.log2), ())

    def log10(self) -> Self:
        """The base-10 logarithm of each element."""
        return elementwise(self, np.log10, (), None)

    def log10_(self) -> Self:
        """log10(), in place."""
        return combine_(self, onto_leaf(np.log10), ())

    def log1p(self) -> Self:
        """The natural logarithm of one plus each element, accurate near zero."""
        return elementwise(self, np.log1p, (), None)

    def log1p_(self) -> Self:
        """log1p(), in place."""
        return combine_(self, onto_leaf(np.log1p), ())

    def ceil(self) -> Self:
        """Round each element up."""
        return elementwise(self, np.ceil, (), None)

    def ceil_(self) -> Self:
        """ceil(), in place."""
        return combine_(self, onto_leaf(np.ceil), ())

    def floor(self) -> Self:
        """Round each element down."""
        return elementwise(self, np.floor, (), None)

    def floor_(self) -> Self:
        """floor(), in place."""
        return combine_(self, onto_leaf(np.floor), ())

    def round(self, decimals: int = 0) -> Self:
        """Round each element to so many decimals, and halves to the even neighbour."""
        return elementwise(self, partial(np.round, decimals=decimals), (), None)

    def round_(self, decimals: int = 0) -> Self:
        """round(), in place."""
        return combine_(self, onto_leaf(partial(np.round, decimals=decimals)), ())

    def trunc(self) -> Self:
        """Round each element toward zero."""
        return elementwise(self, np.trunc, (), None)

    def trunc_(self) -> Self:
        """trunc(), in place."""
        return combine_(self, onto_leaf(np.trunc), ())

    def sin(self) -> Self:
        """The sine of each element, which is in radians."""
        return elementwise(self, np.sin, (), None)

    def sin_(self) -> Self:
        """sin(), in place."""
        return combine_(self, onto_leaf(np.sin), ())

    def cos(self) -> Self:
        """The cosine of each element, which is in radians."""
        return elementwise(self, np.cos, (), None)

    def cos_(self) -> Self:
        """cos(), in place."""
        return combine_(self, onto_leaf(np.cos), ())

    def tan(self) -> Self:
        """The tangent of each element, which is in radians."""
        return elementwise(self, np.tan, (), None)

    def tan_(self) -> Self:
        """tan(), in place."""
        return combine_(self, onto_leaf(np.tan), ())

    def asin(self) -> Self:
        """The inverse sine of each element, in radians."""
        return elementwise(self, np.asin, (), None)

    def asin_(self) -> Self:
        """asin(), in place."""
        return combine_(self, onto_leaf(np.asin), ())

    def acos(self) -> Self:
        """The inverse cosine of each element, in radians."""
        return elementwise(self, np.acos, (), None)

    def acos_(self) -> Self:
        """acos(), in place."""
        return combine_(self, onto_leaf(np.acos), ())

    def atan(self) -> Self:
        """The inverse tangent of each element, in radians."""
        return elementwise(self, np.atan, (), None)

    def atan_(self) -> Self:
        """atan(), in place."""
        return combine_(self, onto_leaf(np.atan), ())

    def sinh(self) -> Self:
        """The hyperbolic sine of each element."""
        return elementwise(self, np.sinh, (), None)

    def sinh_(self) -> Self:
        """sinh(), in place."""
        return combine_(self, onto_leaf(np.sinh), ())

    def cosh(self) -> Self:
        """The hyperbolic cosine of each element."""
        return elementwise(self, np.cosh, (), None)

    def cosh_(self) -> Self:
        """cosh(), in place."""
        return combine_(self, onto_leaf(np.cosh), ())

    def tanh(self) -> Self:
        """The hyperbolic tangent of each element."""
        return elementwise(self, np.tanh, (), None)

    def tanh_(self) -> Self:
        """tanh(), in place."""
        return combine_(self, onto_leaf(np.tanh), ())

    # Operators

    def __lt__(self, other: Any) -> Self:
        return arithmetic.apply_operator(self, operator.lt, other)

    def __le__(self, other: Any) -> Self:
        return arithmetic.apply_operator(self, operator.le, other)

    def __gt__(self, other: Any) -> Self:
        return arithmetic.apply_operator(self, operator.gt, other)

    def __ge__(self, other: Any) -> Self:
        return arithmetic.apply_operator(self, operator.ge, other)

    def __add__(self, other: Any) -> Self:
        return arithmetic.apply_operator(self, operator.add, other)

    def __radd__(self, other: Any) -> Self:
        return arithmetic.apply_operator(self, arithmetic.swapped(operator.add), other)

    def __sub__(self, other: Any) -> Self:
        return arithmetic.apply_operator(self, operator.sub, other)

    def __rsub__(self, other: Any) -> Self:
        return arithmetic.apply_operator(self, arithmetic.swapped(operator.sub), other)

    def __mul__(self, other: Any) -> Self:
        return arithmetic.apply_operator(self, operator.mul, other)

    def __rmul__(self, other: Any) -> Self:
        return arithmetic.apply_operator(self, arithmetic.swapped(operator.mul), other)

    def __truediv__(self, other: Any) -> Self:
        return arithmetic.apply_operator(self, operator.truediv, other)

    def __rtruediv__(self, other: Any) -> Self:
        return arithmetic.apply_operator(self, arithmetic.swapped(operator.truediv), other)

    def __pow__(self, other: Any) -> Self:
        return arithmetic.apply_operator(self, operator.pow, other)

    def __rpow__(self, other: Any) -> Self:
        return arithmetic.apply_operator(self, arithmetic.swapped(operator.pow), other)

    def __and__(self, other: Any) -> Self:
        return arithmetic.apply_operator(self, operator.and_, other)

    def __rand__(self, other: Any) -> Self:
        return arithmetic.apply_operator(self, arithmetic.swapped(operator.and_), other)

    def __or__(self, other: Any) -> Self:
        return arithmetic.apply_operator(self, operator.or_, other)

    def __ror__(self, other: Any) -> Self:
        return arithmetic.apply_operator(self, arithmetic.swapped(operator.or_), other)

    def __xor__(self, other: Any) -> Self:
        return arithmetic.apply_operator(self, operator.xor, other)

    def __rxor__(self, other: Any) -> Self:
        return arithmetic.apply_operator(self, arithmetic.swapped(operator.xor), other)

    def __mod__(self, other: Any) -> Self:
        return arithmetic.apply_operator(self, operator.mod, other)

    def __floordiv__(self, other: Any) -> Self:
        return arithmetic.apply_operator(self, operator.floordiv, other)

    def __iadd__(self, other: Any) -> Self:
        return combine_(self, operator.iadd, (other,))

    def __isub__(self, other: Any) -> Self:
        return combine_(self, operator.isub, (other,))

    def __invert__(self) -> Self:
        return elementwise(self, operator.invert, (), None)

    __imul__, __itruediv__, __ipow__ = mul_, div_, pow_
    __neg__, __abs__ = neg, abs

    # Dtypes. These come last, since their names hide built-in types from later annotations.

    def float(self) -> Self:
        """The leaves as float32. Those that have that dtype already are not copied."""
        return walking.as_type(self, "float32")

    def double(self) -> Self:
        """The leaves as float64. Those that have that dtype already are not copied."""
        return walking.as_type(self, "float64")

    def half(self) -> Self:
        """The leaves as float16. Those that have that dtype already are not copied."""
        return walking.as_type(self, "float16")

    def bfloat16(self) -> Self:
        """The leaves as bfloat16, which needs the ml_dtypes package."""
        return walking.as_type(self, "bfloat16")

    def int(self) -> Self:
        """The leaves as int32. Those that have that dtype already are not copied."""
        return walking.as_type(self, "int32")

    def int64(self) -> Self:
        """The leaves as int64. Those that have that dtype already are not copied."""
        return walking.as_type(self, "int64")

    def uint8(self) -> Self:
        """The leaves as uint8. Those that have that dtype already are not copied."""
        return walking.as_type(self, "uint8")

    def bool(self) -> Self:
        """The leaves as bool. Those that have that dtype already are not copied."""
        return walking.as_type(self, "bool")

    float16, float32, float64, int32 = half, float, double, int

    def type(self, dst_type: Any) -> Self:
        """The dict with leaves of another dtype, as from to()."""
        return self.to(dtype=dst_type)


@keep_stored_name
class TensorDict(TensorDictBase):
    """A dict of NumPy arrays with common batch dims. See `TensorDictBase` for its methods.

    The entries of `source`, or the keywords, are bound with no copy, and nested Python dicts become
    nested tensordicts. Every shape must start with `batch_size`. Leaves that are not on `device`
    are copied there, `names` names the batch dims, and `lock` calls lock_().

    >>> import numpy as np
    >>> from pytdict import TensorDict
    >>> td = TensorDict({"obs": np.zeros((4, 3)), "next": {"reward": np.arange(4.0)}}, [4])
    >>> td[0] = td[3]
    >>> td[:2]["next", "reward"]
    array([3., 1.])
    """

    def __init__(
        self,
        source: Any = None,
        batch_size: Size | None = None,
        device: Device = None,
        names: Names | None = None,
        non_blocking: bool | None = None,
        lock: bool = False,
        **kwargs: Any,
    ) -> None:
        if kwargs and source is not None:
            raise ValueError("give the entries as a dict or as keywords, but not both")
        source = kwargs if source is None else source
        if not isinstance(source, _SOURCES) and not is_foreign(source):
            raise ValueError(f"the source is a dict or a tensordict, not {type(source).__name__}")
        self._begin_dense(() if batch_size is None else shape_of(batch_size))
        if names is not None:
            self.names = names
        name = None if device is None else device_name(device)
        if name:
            placement.place_if_empty(self, name)  # while it is empty, in case it gets no leaves
        put_all(self, source)
        if name and (moved := placement.sent_to(self, name, bool(non_blocking))) is not self:
            structure.become(self, moved, True)
        if lock:
            self._set_locked(True)


@keep_stored_name
class _SubTensorDict(TensorDictBase):
    """Rows of a dict, whose writes and new keys reach it. _get_sub_tensordict() makes one."""

    def __init__(self) -> None:
        raise TypeError("use _get_sub_tensordict()")


@keep_stored_name
class LazyStackedTensorDict(TensorDictBase):
    """Dicts seen as one, along a new batch dim, with no copy.

    The members may differ in keys, dtypes and shapes. Reading a leaf stacks a copy of it, and
    writes reach the members. See `TensorDictBase` for most methods.

    >>> short, long = TensorDict({"x": np.zeros(1)}), TensorDict({"x": np.zeros(3)})
    >>> LazyStackedTensorDict(short, long).get_item_shape("x")
    (2, -1)
    """

    def __init__(
        self,
        *tensordicts: Any,
        stack_dim: int = 0,
        stack_dim_name: str | None = None,
        device: Device = None,
    ) -> None:
        try:
            self._begin_stack(joins.as_dicts(tensordicts, device), stack_dim)
        except IndexError as error:
            raise retyped(error, RuntimeError) from None
        if stack_dim_name is not None:
            names = self.names
            names[self._stack_dim] = stack_dim_name
            self.names = names

    if TYPE_CHECKING:  # these may give a dense dict

        def __getitem__(self, item: Any, /) -> Any: ...
        def contiguous(self, *, canonical: bool = False) -> Any: ...
        def to_tensordict(self, *, retain_none: bool | None = None) -> Any: ...

    @property
    def stack_dim(self) -> int:
        """The batch dim along which the members lie."""
        return self._stack_dim

    @property
    def tensordicts(self) -> Members:
        """The members, as a sequence. Assigning or appending to it changes the stack."""
        return Members(self)

    def get(self, key: Key, default: Any = None, *, as_list: bool = False) -> Any:
        """The members' entries stacked, or `default` if some member lacks the key.

        Leaves are copied. `as_list` gives each member's own entry instead, whatever its shape.
        """
        if as_list and self._kind_at(key):
            return [member._get(key) for member in members_of(self)]
        return self._get(key, default)

    def append(self, tensordict: Any) -> None:
        """Add a member, which must have the batch size of the others."""
        self.extend([tensordict])

    def extend(self, tensordict: Iterable[Any]) -> None:
        """Add several members. Their batch sizes are checked before any is added."""
        added = [as_dict(member) for member in tensordict]
        check_can_join(self, added)
        for member in added:
            self._append(member)


set_classes(TensorDict, LazyStackedTensorDict)
_core.set_package(
    TensorDict,
    _SubTensorDict,
    LazyStackedTensorDict,
    NUMPY.to_leaf,
    NUMPY.to_index,
    from_json,
)
