"""Keys and entries: the first layer of the tensordict classes."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, KeysView, Mapping, Sequence
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np

from pytdict import _core
from pytdict._backend.arrays import Leaves
from pytdict._dict.non_tensors import to_json, writable
from pytdict._stored_names import keep_stored_name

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
        is_list = isinstance(size, (list, tuple)) or np.iterable(size)
        return tuple(map(operator.index, size)) if is_list else (operator.index(size),)
    except TypeError:
        raise ValueError(f"a batch size is a list of integers, not {size!r}") from None


def is_foreign(value: object) -> bool:
    """Whether it is a dict of the tensordict package, as those of pytdict.torch are."""
    package = sys.modules.get("tensordict")
    return package is not None and bool(package.is_tensor_collection(type(value)))


def _has_shape(items: Any, shape: tuple[int, ...]) -> bool:
    return not shape or (
        isinstance(items, list)
        and len(items) == shape[0]
        and all(_has_shape(item, shape[1:]) for item in items)
    )


@keep_stored_name
class Keys(KeysView[Key]):
    """A live view of a tensordict's keys."""

    def __init__(self, td: Entries, nested: bool, leaves_only: bool, sort: bool) -> None:
        self._td, self._nested, self._leaves_only, self._sort = td, nested, leaves_only, sort

    def _list(self) -> list[Key]:
        flags = self._nested * _core.INCLUDE_NESTED | self._leaves_only * _core.LEAVES_ONLY
        keys = self._td._keys(flags)
        return sorted(keys, key=lambda key: ".".join(parts_of(key))) if self._sort else keys

    def __iter__(self) -> Iterator[Key]:
        return iter(self._list())

    def __len__(self) -> int:
        count = None if self._nested or self._leaves_only else self._td._key_count()
        return len(self._list()) if count is None else count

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
    _leaves: ClassVar[Leaves] = Leaves()
    _dense_class: ClassVar[type[Any]]
    _stack_class: ClassVar[type[Any]]
    __reversed__ = None

    # Making others

    @classmethod
    def _new(cls, shape: Sequence[int], names: Names | None = None) -> Self:
        td: Self = _core.Dict.__new__(cls._dense_class)
        td._begin_dense(shape)
        if names and names.count(None) < len(names):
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
            return value  # type: ignore[return-value]
        if is_foreign(value):
            return cls._from_foreign(value)
        if not isinstance(value, Mapping):
            raise TypeError(f"expected a tensordict or a dict, not {type(value).__name__}")
        td = cls._new(shape)
        td._put_all(value)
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

    def _put_all(self, source: Any) -> None:
        """Paths go in last, as in tensordict, so they add to nested dicts given beside them."""
        paths = []
        for key, value in source.items():
            if isinstance(key, tuple) and len(key) > 1:
                paths.append((key, value))
            else:
                self._put(key, value)
        for key, value in paths:
            self._put(key, value)

    def _put(self, key: Key, value: Any) -> None:
        """Bind anything that can be an entry."""
        entry = value if isinstance(value, _core.Dict) else self._leaves.to_tensor(value)
        if entry is not None:
            self._bind(key, entry)
            if isinstance(value, np.ndarray):
                _core.watch(value, entry, False)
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
        elif _has_shape(items, shape):
            self._put_json(key, items, bool(shape))
        else:
            to_json(items)  # for its own errors first
            raise RuntimeError(
                f"key {key!r}: a list has a value for each element, nested as batch size "
                f"{list(shape)}; for one list that serves them all, use set_non_tensor()"
            )

    def _put_json(
        self, key: Key, value: Any, per_element: bool, shape: tuple[int, ...] = ()
    ) -> None:
        """Values for each element have the batch size, unless they are given a `shape`."""
        self._bind_json(key, to_json(value), per_element, shape)

    def _shape_at(self, key: Key) -> tuple[int, ...]:
        """The batch size of the dict that holds `key`, or would."""
        parts = parts_of(key) if _core.is_key(key) else ()
        while parts := parts[:-1]:
            if self._kind_at(parts) == _core.NESTED:
                return self._describe(parts)[2]
        return self._shape

    def _members(self) -> list[Self]:
        return [self._member(i) for i in range(self._shape[self._stack_dim])]

    def _for_each_member(self, other: Any) -> Sequence[Any]:
        """`other` cut along the stack dim; or whole each time, if it lacks the batch dims."""
        count = self._shape[self._stack_dim]
        if isinstance(other, Entries) and other.dim() < self.dim() and other._kind == _core.DENSE:
            other = other._shallow_copy()
            try:
                other._set_shape(self._shape)
            except RuntimeError:
                return [other] * count
        return other._unbind(self._stack_dim) if isinstance(other, Entries) else [other] * count

    def _has_exclusive_keys(self) -> bool:
        if self._kind != _core.LAZY_STACK:
            return False
        count, members = len(self._keys()), self._members()
        return any(len(it._keys()) > count or it._has_exclusive_keys() for it in members)

    def _has_uneven_stack(self) -> bool:
        """_has_exclusive_keys(), for stacks and keys at any depth."""
        if not self._has_stack():
            return False
        if self._kind != _core.LAZY_STACK:
            nested = (self._get(key) for key in self._keys() if self._kind_at(key) == _core.NESTED)
            return any(child._has_uneven_stack() for child in nested)
        common = len(self._keys(_core.INCLUDE_NESTED))
        return any(
            len(member._keys(_core.INCLUDE_NESTED)) > common or member._has_uneven_stack()
            for member in self._members()
        )

    def _restacked(self, members: Iterable[Any]) -> Self:
        return self._new_stack(members, self._stack_dim, self._get_names()[self._stack_dim])

    def _leaf_keys(self) -> list[Key]:
        return self._keys(_core.INCLUDE_NESTED | _core.LEAVES_ONLY)

    # The batch

    @property
    def batch_size(self) -> Any:
        return self._shape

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
        new = [None] * self.dim() if names is None else list(names)
        fixed = self._kind == _core.SUB_DICT or self._locked
        if not fixed or new != self._get_names():
            self._set_names(*new)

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
    def dtype(self) -> Any:
        """That of the leaves, if they all have the same; otherwise None."""
        names = self._dtype_names()
        name = names.pop() if len(names) == 1 else None
        return name and self._leaves.dtype(name)

    def _dtype_names(self) -> set[str | None]:
        if self._kind == _core.LAZY_STACK:
            return {name for member in self._members() for name in member._dtype_names()}
        return {self._describe(key)[1] for key in self._leaf_keys()}

    @property
    def depth(self) -> int:
        return max((len(parts_of(key)) - 1 for key in self._leaf_keys()), default=0)

    def bytes(self) -> int:
        return self._bytes

    # Reading

    def get(self, key: Key, default: Any = None) -> Any:
        return self._get(key, default)

    def get_at(self, key: Key, index: Any, default: Any = None) -> Any:
        if self._kind == _core.LAZY_STACK and type(index) is int:
            return self[index]._get(key, default)
        if not self._kind_at(key):
            return default
        if not self._shape:
            self._sub(index)  # for its IndexError
        return self._select((key,), 0)[index][key]

    def get_non_tensor(self, key: Key, default: Any = NOT_GIVEN) -> Any:
        return self._get(key) if default is NOT_GIVEN else self._get(key, default)

    def get_item_shape(self, key: Key) -> tuple[int, ...]:
        """With -1 where the members of a lazy stack differ."""
        return self._describe(key)[2]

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
        if self._has_dense_value():
            return False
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
        batch: Self = self[rows]
        return batch

    def _to_dict(self, convert: Callable[[Any], Any], retain_none: bool) -> dict[str, Any]:
        if self._has_exclusive_keys():
            raise RuntimeError("the members have exclusive keys; convert each of .tensordicts")
        plain = {}
        for key, value in self.items():
            if isinstance(value, Entries):
                value = value._to_dict(convert, retain_none)
            elif self._kind_at(key) == _core.LEAF:
                value = convert(value)
            else:
                value = writable(value)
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
