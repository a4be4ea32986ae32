"""Keeping the precision of Python's numbers, on their way into a dict whose dtypes are settled."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from pytdict import _core
from pytdict._backend.arrays import NUMPY, Backend, first_item
from pytdict._dict.base import is_tensordict
from pytdict._interop import convert

# Their buffers say all there is to know, unlike those of subclasses, dates and ml_dtypes.
_ARRAY_TYPES = frozenset[type]([np.ndarray, *(np.dtype(code).type for code in "?bBhHiIlLefdFD")])


def _is_numbers(value: Any) -> bool:
    return isinstance(first_item(value), int | float | complex)


def _in_full(value: Any) -> Any:
    if isinstance(value, Mapping) and not is_tensordict(value):
        return {key: _in_full(item) for key, item in value.items()}
    return (_is_numbers(value) and NUMPY.to_tensor(value)) or value


def exact_source(
    value: Any, backend: Backend, shape: tuple[int, ...] = (), *, to_keep: bool = False
) -> Any:
    """convert.source(), but a float keeps the digits that PyTorch's default dtype would drop."""
    if type(value) is dict and (td := _core.from_plain(value, shape, _ARRAY_TYPES)) is not None:
        return td
    source = convert.lasting_source if to_keep else convert.source
    return source(_in_full(value) if backend.is_torch else value, backend, shape)


def in_full(value: Any, backend: Backend, out: Any) -> Any:
    """Make Python's numbers 64-bit wherever the handle `out` has a leaf that wide."""
    if isinstance(value, Mapping) and not is_tensordict(value):
        value = dict(value)
        for key in filter(out._kind_at, value):
            if out._kind_at(key) == _core.NESTED:
                value[key] = in_full(value[key], backend, out[key])
            elif _is_numbers(value[key]) and out._describe(key)[1] in ("float64", "complex128"):
                value[key] = backend.from_numpy(np.array(value[key]))
    return value
