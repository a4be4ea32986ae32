"""The NumPy backend: the library's memory as arrays, and back, without copies."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from pytdict import _core
from pytdict._backend.from_torch import from_torch, is_torch_tensor, refuse_grad
from pytdict._device.places import place_on

_NUMBERS = (bool, int, float, complex)
_DLPACK_CUDA = 2
_DEEPEST_LIST = 1000
# Not even ml_dtypes has two values in a byte, so it is a record of one raw byte.
_FLOAT4_NAME = "float4_e2m1fn_x2"
_FLOAT4 = np.dtype([(_FLOAT4_NAME, "V1")])


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or is_torch_tensor(value)


def owner_of(array: np.ndarray[Any, Any]) -> Any:
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return owner.obj if isinstance(owner, memoryview) else owner


def _from_numpy(array: np.ndarray[Any, Any]) -> _core.Tensor | None:
    owner, dtype = owner_of(array), array.dtype
    if dtype.kind in "USO":
        return None
    if isinstance(array, np.ma.MaskedArray):
        raise TypeError("a leaf cannot have a mask; pass array.filled()")
    if dtype.isbuiltin == 2:  # one of ml_dtypes
        return _core.from_buffer(array.view(f"u{dtype.itemsize}"), owner, dtype.name)
    if dtype.kind not in "biufc" or not dtype.isnative:
        if dtype == _FLOAT4:
            return _core.from_buffer(array.view(np.uint8), owner, _FLOAT4_NAME)
        raise TypeError(f"a leaf cannot have dtype {dtype}; convert it with astype()")
    return _core.from_buffer(array, owner)


def _from_dlpack(value: Any) -> _core.Tensor | None:
    if isinstance(value, _core.Tensor):
        return value
    if hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] == _DLPACK_CUDA:
        return _core.from_dlpack(value.__dlpack__())
    return _from_numpy(np.from_dlpack(value))


def on_host(tensor: _core.Tensor) -> _core.Tensor:
    """The tensor or a copy of it on the host, as indices and masks must be to be checked."""
    return tensor.clone(place_on("cpu")) if tensor.on_gpu else tensor


def first_item(items: Any) -> Any:
    for _ in range(_DEEPEST_LIST):
        if not isinstance(items, list | tuple) or not items:
            return items
        items = items[0]
    raise ValueError(f"the list contains itself, or is nested over {_DEEPEST_LIST} deep")


def _has_strings(items: Any) -> bool:
    """Checked first, since np.array() would give every item the room of the longest string."""
    while items and isinstance(items[0], list | tuple):
        items = [item for inner in items if isinstance(inner, list | tuple) for item in inner]
    return any(issubclass(kind, str | bytes) for kind in set(map(type, items)))


class Backend:
    """Converts single leaves. This class does it for NumPy, and a subclass for PyTorch."""

    xp: Any = np
    size: Any = tuple
    is_torch = False

    def device(self, name: str) -> Any:
        return name

    def versioned_leaves(self, td: Any) -> list[Any]:
        """The leaves of `td` that have a version counter, which a write must bump."""
        return []

    def to_leaf(self, tensor: _core.Tensor) -> Any:
        array = np.asarray(tensor)
        return array if tensor.has_format else array.view(self.dtype(tensor.dtype))

    def to_tensor(self, value: Any, to_keep: bool = True) -> _core.Tensor | None:
        """The library's tensor over a value, or None if the value is not numbers."""
        if isinstance(value, np.ndarray):
            return _from_numpy(value)
        if is_torch_tensor(value):
            return from_torch(value, to_keep)
        if isinstance(value, np.generic):
            return _from_numpy(np.array(value))
        if isinstance(value, (*_NUMBERS, list, tuple, range)):
            return self._from_literal(value)
        if hasattr(value, "__dlpack__"):
            return _from_dlpack(value)
        if isinstance(value, memoryview) or hasattr(value, "__array__"):
            return _from_numpy(np.asarray(value))
        return None

    def _from_literal(self, value: Any) -> _core.Tensor | None:
        first = first_item(value)
        if is_array(first):
            items = [self.as_leaf(item) for item in value]
            return self.to_tensor(self.xp.stack(items))
        if isinstance(value, list | tuple) and _has_strings(value):
            return None
        try:
            array = np.array(value)
        except ValueError:  # lists of unequal lengths
            return None
        return _from_numpy(array if isinstance(first, np.generic) else self._as_literal(array))

    def _as_literal(self, array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        return array

    def numbers(self, value: Any) -> _core.Tensor:
        """A tensor to copy from during one call. Python's numbers keep all their digits."""
        tensor = self.to_tensor(np.array(value) if isinstance(value, _NUMBERS) else value, False)
        if tensor is None:
            raise TypeError(f"expected numbers, not {type(value).__name__}")
        return tensor

    def to_keep(self, value: Any) -> _core.Tensor:
        if (tensor := self.to_tensor(value)) is None:
            raise TypeError(f"expected numbers, not {type(value).__name__}")
        return tensor

    def as_leaf(self, value: Any) -> Any:
        return self.to_leaf(self.numbers(value))

    def to_index(self, term: Any) -> int | _core.Tensor:
        if isinstance(term, list | tuple | range):
            tensor = self.to_tensor(term if len(term) else np.empty(0, np.int64))
        elif is_array(term):
            tensor = self.to_tensor(term, False)
        elif hasattr(term, "__index__") and term is not False:
            return operator.index(term)
        else:
            tensor = None
        if tensor is None:
            raise IndexError(
                "an index is made of integers, slices, ..., None, and arrays of integers or "
                f"bools, not {term!r}"
            )
        if not tensor.shape and "int" in tensor.dtype:
            return operator.index(term)
        return on_host(tensor)

    def dtype(self, name: str) -> Any:
        try:
            return np.dtype(name)
        except TypeError:
            if name == _FLOAT4_NAME:
                return _FLOAT4
        try:
            import ml_dtypes

            return np.dtype(getattr(ml_dtypes, name))
        except (ImportError, AttributeError):
            raise TypeError(
                f"NumPy has no {name}; use pytdict.torch, or install ml_dtypes"
            ) from None

    def dtype_name(self, dtype: Any) -> str:
        name = str(dtype)
        if _FLOAT4_NAME in name:
            return _FLOAT4_NAME
        return name.removeprefix("torch.") if name.startswith("torch.") else np.dtype(dtype).name

    def cast(self, leaf: Any, dtype: Any) -> Any:
        target = self.dtype(self.dtype_name(dtype))
        if (leaf.dtype == _FLOAT4) != (target == _FLOAT4):
            raise TypeError(f"{_FLOAT4_NAME} is storage only, and is never converted")
        return leaf.astype(target, copy=False)

    def from_numpy(self, array: np.ndarray[Any, Any]) -> Any:
        return array

    def plain(self, leaf: Any) -> np.ndarray[Any, Any]:
        """A leaf as a NumPy array."""
        return np.asarray(leaf)


def to_number(value: Any) -> bool | int | float | complex:
    refuse_grad(value)
    if hasattr(value, "item"):
        value = value.item()
    if not isinstance(value, _NUMBERS):
        raise TypeError(f"expected a number, not {type(value).__name__}")
    return value


NUMPY = Backend()
