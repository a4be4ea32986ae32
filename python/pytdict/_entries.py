"""Keys and entries: the first layer of the tensordict classes."""

from __future__ import annotations

import json
import math
import operator
from collections.abc import Callable, Iterable, Iterator, KeysView, Mapping, Sequence
from types import TracebackType
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np

from pytdict import _core
from pytdict._errors import retyped
from pytdict._leaves import Leaves

Key: TypeAlias = "str | tuple[Key, ...]"
Size: TypeAlias = int | Sequence[int]
Names: TypeAlias = Sequence[str | None]

NOT_GIVEN: Any = type("NotGiven", (), {"__repr__": lambda _: "..."})()


def parts_of(key: Key) -> tuple[str, ...]:
    return (key,) if isinstance(key, str) else tuple(p for item in key for p in parts_of(item))


def key_of(parts: tuple[str, ...]) -> Key:
    return parts[0] if len(parts) == 1 else parts


def shape_of(size: Any) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, size)) if np.iterable(size) else (operator.index(size),)
    except TypeError:
        raise ValueError(f"a batch size is a list of integers, not {size!r}") from None


def check_device(device: Any) -> None:
    if device is not None and device is not NOT_GIVEN and str(device).split(":")[0] != "cpu":
        raise RuntimeError(f"leaves are on the CPU, and cannot go to {device}")


def is_foreign(value: object) -> bool:
    """Whether it is one of the tensordict package's own."""
    return any(kind.__module__.startswith("tensordict.") for kind in type(value).__mro__) and (
        hasattr(value, "batch_size")
    )


def _check_json(value: Any) -> None:
    if isinstance(value, list):
        for item in value:
            _check_json(item)
    elif isinstance(value, dict) and all(isinstance(key, str) for key in value):
        _check_json(list(value.values()))
    elif value is not None and not isinstance(value, str | int | float):
        raise TypeError(
            "an entry is an array, a tensordict, or a value that JSON keeps as it is, "
            f"not {type(value).__name__}"
        )


def _has_shape(items: Any, shape: tuple[int, ...]) -> bool:
    return not shape or (
        isinstance(items, list)
        and len(items) == shape[0]
        and all(_has_shape(item, shape[1:]) for item in items)
    )


class Keys(KeysView[Key]):
    """A live view of a tensordict's keys."""

    def __init__(self, td: Entries, nested: bool, leaves_only: bool, sort: bool) -> None:
        self._td, self._nested, self._leaves_only, self._sort = td, nested, leaves_only, sort

    def _list(self) -> list[Key]:
        flags = self._nested * _core.INCLUDE_NESTED | self._leaves_only * _core.LEAVES_ONLY
        keys = self._td._keys(flags)
        return sorted(keys, key=parts_of) if self._sort else keys

    def __iter__(self) -> Iterator[Key]:
        return iter(self._list())

    def __len__(self) -> int:
        return len(self._list())

    def __contains__(self, key: Any) -> bool:
        if not _core.is_key(key):
            raise TypeError(f"a key is a string or a tuple of strings, not {key!r}")
        if not self._nested and len(parts_of(key)) > 1:
            raise TypeError("to look for a nested key, ask for keys(include_nested=True)")
        kind = self._td._kind_at(key)
        return kind == _core.LEAF if self._leaves_only else bool(kind)

    def __repr__(self) -> str:
        return f"Keys({self._list()})"


class Entries(_core.Dict):
    _flavour: ClassVar[_core.Flavour]
    _leaves: ClassVar[Leaves]
    _dense_class: ClassVar[type[Any]]
    _stack_class: ClassVar[type[Any]]
    _was_locked: bool | None = None  # before the last lock_() or unlock_()
    _locks_to_restore: tuple[bool, ...] = ()

    # Making others of the same flavour

    @classmethod
    def _new(cls, shape: Sequence[int], names: Names | None = None) -> Self:
        td: Self = _core.Dict.__new__(cls._dense_class)
        td._begin_dense(shape)
        if names is not None and any(name is not None for name in names):
            td._set_names(*names)
        return td

    @classmethod
    def _new_stack(cls, members: Iterable[Any], dim: int, name: str | None = None) -> Self:
        stack: Self = cls._stack_class(*members, stack_dim=dim, stack_dim_name=name)
        return stack

    @classmethod
    def _as_dict(cls, value: Any, shape: Sequence[int] = ()) -> Self:
        """A tensordict as it is, or else one of batch size `shape` over the same leaves."""
        if isinstance(value, Entries):
            return value._in_flavour(cls._flavour)  # type: ignore[return-value]
        if is_foreign(value):
            return cls._from_foreign(value)
        if not isinstance(value, Mapping):
            raise TypeError(f"expected a tensordict or a dict, not {type(value).__name__}")
        td = cls._new(shape)
        for key, item in value.items():
            td._put(key, item)
        return td

    @classmethod
    def _from_foreign(cls, td: Any) -> Self:
        if hasattr(td, "tensordicts"):
            members = map(cls._from_foreign, td.tensordicts)
            return cls._new_stack(members, td.stack_dim, td.names[td.stack_dim])
        ours = cls._new(td.batch_size, td.names)
        for key, item in td.items():
            ours._put(key, item)
        return ours

    def _put(self, key: Key, value: Any) -> None:
        """Bind anything that can be an entry."""
        entry = value if isinstance(value, _core.Dict) else self._leaves.to_tensor(value)
        if entry is not None:
            self._bind(key, entry)
        elif type(value).__name__ in ("NonTensorData", "MetaData"):
            self._put_json(key, value.data, False)
        elif type(value).__name__ == "NonTensorStack" or isinstance(value, np.ndarray):
            self._put_list(key, value.tolist())
        elif isinstance(value, Mapping) or is_foreign(value):
            self._bind(key, self._as_dict(value, () if -1 in self._shape else self._shape))
        elif isinstance(value, list):
            self._put_list(key, value)
        else:
            self._put_json(key, value, False)

    def _put_list(self, key: Key, items: Any) -> None:
        shape = self._shape_at(key)
        if isinstance(items, list) and items and all(isinstance(i, Entries) for i in items):
            self._bind(key, self._new_stack(items, 0))
        else:
            self._put_json(key, items, bool(shape) and _has_shape(items, shape))

    def _put_json(self, key: Key, value: Any, per_element: bool) -> None:
        _check_json(value)
        self._bind_json(key, json.dumps(value, ensure_ascii=False), per_element)

    def _shape_at(self, key: Key) -> tuple[int, ...]:
        """The batch size of the dict that holds `key`, or would."""
        parts = parts_of(key) if _core.is_key(key) else ()
        while parts := parts[:-1]:
            if self._kind_at(parts) == _core.NESTED:
                return self._describe(parts)[2]
        return self._shape

    def _members(self) -> list[Self]:
        return [self._member(i) for i in range(self._shape[self._stack_dim])]

    def _restacked(self, members: Iterable[Any]) -> Self:
        return self._new_stack(members, self._stack_dim, self._get_names()[self._stack_dim])

    def _leaf_keys(self) -> list[Key]:
        return self._keys(_core.INCLUDE_NESTED | _core.LEAVES_ONLY)

    def _become(self, other: Self, in_place: bool) -> Self:
        """`other`; or else `self`, with the entries of `other`."""
        if not in_place:
            return other
        self._check_unlocked()
        if self._kind == _core.LAZY_STACK:
            for mine, theirs in zip(self._members(), other._members(), strict=True):
                mine._become(theirs, True)
            return self
        if self._kind == _core.SUB_DICT:
            raise RuntimeError("a sub-dict cannot do this in place; do it to the parent")
        self.clear()._bind_all(other)
        return self

    def _check_unlocked(self) -> None:
        if self._locked:
            raise RuntimeError("the dict is locked; write in place with set_(), or unlock_() it")

    # The batch

    @property
    def batch_size(self) -> tuple[int, ...]:
        return self._leaves.size(self._shape)  # type: ignore[no-any-return]

    @batch_size.setter
    def batch_size(self, size: Size) -> None:
        self._set_shape(shape_of(size))

    shape = batch_size

    @property
    def batch_dims(self) -> int:
        return len(self._shape)

    ndim = batch_dims

    def dim(self) -> int:
        return len(self._shape)

    ndimension = dim

    def size(self, dim: int | None = None) -> Any:
        return self.batch_size if dim is None else self._shape[dim]

    def numel(self) -> int:
        return math.prod(self._shape)

    def auto_batch_size_(self, batch_dims: int | None = None) -> Self:
        """Take the longest batch size that every entry starts with."""
        shapes = []
        for key in self._keys():
            kind, _, shape, _ = self._describe(key)
            if kind == _core.NESTED and (child := self._get(key))._kind == _core.DENSE:
                shape = child.auto_batch_size_(batch_dims)._shape
                kind = kind if child._leaf_keys() else _core.NON_TENSOR
            if kind != _core.NON_TENSOR:
                shapes.append(shape)
        common: list[int] = []
        for lengths in zip(*shapes, strict=False):
            if len(set(lengths)) > 1 or len(common) == batch_dims:
                break
            common.append(lengths[0])
        if shapes:
            self._set_shape(common)
        return self

    @property
    def names(self) -> list[str | None]:
        return self._get_names()

    @names.setter
    def names(self, names: Names | None) -> None:
        self._set_names(*([None] * self.dim() if names is None else names))

    def refine_names(self, *names: Any) -> Self:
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
        if names and rename_map:
            raise ValueError("give either all the names, or old=new pairs")
        old = self.names
        if unknown := [name for name in rename_map if name not in old]:
            raise ValueError(f"no dim is called {unknown[0]!r}; the names are {old}")
        renamed = [name and rename_map.get(name, name) for name in old]
        self.names = None if names == (None,) else names or renamed
        return self

    def rename(self, *names: str | None, **rename_map: str | None) -> Self:
        return self._shallow_copy().rename_(*names, **rename_map)

    @property
    def device(self) -> Any:
        return self._leaves.device

    @property
    def dtype(self) -> Any:
        """That of the leaves, if they all have the same; otherwise None."""
        names = {self._describe(key)[1] for key in self._leaf_keys()}
        name = names.pop() if len(names) == 1 else None
        return name and self._leaves.dtype(name)

    @property
    def depth(self) -> int:
        return max((len(parts_of(key)) - 1 for key in self._leaf_keys()), default=0)

    def bytes(self) -> int:
        return self._bytes

    # Reading

    def get(self, key: Key, default: Any = None) -> Any:
        return self._get(key, default)

    def get_at(self, key: Key, index: Any, default: Any = None) -> Any:
        if not self._kind_at(key):
            return default
        return self._select((key,), 0)[index][key]

    def get_non_tensor(self, key: Key, default: Any = NOT_GIVEN) -> Any:
        return self._get(key) if default is NOT_GIVEN else self._get(key, default)

    def get_item_shape(self, key: Key) -> tuple[int, ...]:
        """With -1 where the members of a lazy stack differ."""
        return self._leaves.size(self._describe(key)[2])  # type: ignore[no-any-return]

    def keys(
        self, include_nested: bool = False, leaves_only: bool = False, *, sort: bool = False
    ) -> Keys:
        return Keys(self, include_nested, leaves_only, sort)

    def items(
        self, include_nested: bool = False, leaves_only: bool = False, *, sort: bool = False
    ) -> list[tuple[Key, Any]]:
        if sort or leaves_only or not include_nested:
            keys = self.keys(include_nested, leaves_only, sort=sort)
            return [(key, self._get(key)) for key in keys]
        # Unlike keys(), this gives a nested dict before its contents.
        found = []
        for key, value in self.items():
            found.append((key, value))
            if isinstance(value, Entries):
                found += [(parts_of((key, inner)), item) for inner, item in value.items(True)]
        return found

    def values(
        self, include_nested: bool = False, leaves_only: bool = False, *, sort: bool = False
    ) -> list[Any]:
        return [value for _, value in self.items(include_nested, leaves_only, sort=sort)]

    @property
    def sorted_keys(self) -> list[Key]:
        return list(self.keys(sort=True))

    def is_empty(self) -> bool:
        every_key = self._keys(_core.INCLUDE_NESTED)
        return all(self._kind_at(key) == _core.NESTED for key in every_key)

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
        return self[rows]

    def _to_dict(self, convert: Callable[[Any], Any], retain_none: bool) -> dict[str, Any]:
        plain = {}
        for key, value in self.items():
            if isinstance(value, Entries):
                value = value._to_dict(convert, retain_none)
            elif self._kind_at(key) == _core.LEAF:
                value = convert(value)
            if retain_none or value is not None:
                plain[str(key)] = value
        return plain

    def to_dict(
        self, *, retain_none: bool = True, convert_tensors: bool | str = False
    ) -> dict[str, Any]:
        """Nested dicts of the leaves; or of lists, or with "numpy" of arrays."""
        if convert_tensors == "numpy":
            return self._to_dict(self._leaves.plain, retain_none)
        return self._to_dict(lambda leaf: leaf.tolist() if convert_tensors else leaf, retain_none)

    def numpy(self) -> dict[str, Any]:
        return self.to_dict(convert_tensors="numpy")

    # Changing the keys

    def set_non_tensor(self, key: Key, value: Any) -> Self:
        """Bind one value for the whole batch, even a number, list or dict."""
        self._put_json(key, value, False)
        return self

    def create_nested(self, key: Key) -> Self:
        self._put(key, {})
        return self

    def del_(self, key: Key) -> Self:
        self._delete(key)
        return self

    def __delitem__(self, key: Key) -> None:
        self._delete(key)

    def pop(self, key: Key, default: Any = NOT_GIVEN) -> Any:
        if default is not NOT_GIVEN and not self._kind_at(key):
            return default
        value = self._get(key)
        self._delete(key)
        return value

    def popitem(self) -> tuple[Key, Any]:
        if not (keys := self._keys()):
            raise KeyError("the tensordict is empty")
        return keys[-1], self.pop(keys[-1])

    def clear(self) -> Self:
        for key in self._keys():
            self._delete(key)
        return self

    def rename_key_(self, old_key: Key, new_key: Key, safe: bool = False) -> Self:
        try:
            self._rename_key(old_key, new_key, _core.NO_REPLACE if safe else 0)
        except FileExistsError as error:
            raise retyped(error, KeyError) from None
        return self

    def select(self, *keys: Key, inplace: bool = False, strict: bool = True) -> Self:
        return self._become(self._select(keys, 0 if strict else _core.SKIP_MISSING), inplace)

    def exclude(self, *keys: Key, inplace: bool = False) -> Self:
        if not inplace:
            return self._exclude(keys)
        self._check_unlocked()
        for key in keys:
            for td in self._members() if self._kind == _core.LAZY_STACK else [self]:
                td.pop(key, None)
        return self

    def flatten_keys(self, separator: str = ".", inplace: bool = False) -> Self:
        try:
            return self._become(self._flatten_keys(separator), inplace)
        except FileExistsError as error:
            raise retyped(error, KeyError) from None

    def unflatten_keys(self, separator: str = ".", inplace: bool = False) -> Self:
        try:
            return self._become(self._unflatten_keys(separator), inplace)
        except FileExistsError as error:
            raise retyped(error, KeyError) from None

    # Locking

    @property
    def is_locked(self) -> bool:
        return self._locked

    @is_locked.setter
    def is_locked(self, locked: bool) -> None:
        self._set_locked(bool(locked))

    def _lock_as(self, locked: bool) -> Self:
        was_locked = self._locked
        if self._kind != _core.SUB_DICT or was_locked != locked:
            self._set_locked(locked)
        self._was_locked = was_locked
        return self

    def lock_(self) -> Self:
        """Freeze the keys; in a `with` statement, until it ends."""
        return self._lock_as(True)

    def unlock_(self) -> Self:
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
