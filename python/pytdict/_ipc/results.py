"""Checking what a map's callback or a loader's transform returns, and writing it to a dict."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from pytdict import _core
from pytdict._backend.arrays import Backend, on_host
from pytdict._dict.base import is_tensordict
from pytdict._dict.keys import leaf_keys
from pytdict._interop import convert

_NO_PLACE = TypeError, ValueError, KeyError, RuntimeError  # for a key or entry, in a tensordict


def as_rows(result: Any, batch_size: tuple[int, ...], backend: Backend) -> Any:
    """Make a Python dict a tensordict if possible, with that batch size if it fits."""
    if is_tensordict(result) or not isinstance(result, Mapping):
        return result
    kind = type(convert.dict_of({}, backend))
    with contextlib.suppress(*_NO_PLACE):
        return kind(dict(result), batch_size)
    with contextlib.suppress(*_NO_PLACE):
        return kind(dict(result), []).auto_batch_size_(len(batch_size))
    return result


def _layout(handle: Any) -> list[Any]:
    entries = [(key, handle._describe(key)) for key in handle._keys(_core.INCLUDE_NESTED)]
    return [handle._kind, handle._shape, handle._get_names(), entries]


def write_if_alike(batch: Any, result: Any, backend: Backend) -> bool:
    """Write `result` into the handle `batch`, if it can be read from there exactly as it is."""
    try:
        handle = convert.source(result, backend)
        layout = _layout(handle)
    except _NO_PLACE:
        return False
    if layout != _layout(batch) or any(it[0] == _core.NON_TENSOR for _, it in layout[-1]):
        return False
    batch.update_at_(handle, ())
    return True


def _holds(dtype: str, other: str) -> bool:
    """Whether every value of `other` is one of `dtype`, as NumPy has it."""
    return dtype == other or {dtype, other} <= np.sctypeDict.keys() and np.can_cast(other, dtype)


def _rounds(dtype: str, leaf: _core.Tensor) -> bool:
    """Whether `dtype` would round a 64-bit integer, which NumPy counts as a safe cast."""
    if leaf.dtype not in ("int64", "uint64") or leaf.dtype == dtype:
        return False
    values = np.asarray(on_host(leaf))
    with np.errstate(invalid="ignore"):
        return bool((values.astype(dtype).real.astype(leaf.dtype) != values).any())


def write_to_output(rows: Any, result: Any, backend: Backend) -> None:
    """Write a chunk's result into the handle `rows`, with nothing broadcast, rounded or lost."""
    handle = convert.source(result, backend)
    for key in leaf_keys(handle):
        if not rows._kind_at(key):
            raise KeyError(f"the callback returned the key {key!r}, which `out` lacks")
        _, dtype, shape, _ = handle._describe(key)
        _, out_dtype, out_shape, _ = rows._describe(key)
        if dtype and out_dtype and (shape != out_shape or not _holds(out_dtype, dtype)):
            raise ValueError(
                f"key {key!r}: the callback returned {dtype} of shape {shape}, which does not fit "
                f"the {out_dtype} of shape {out_shape} in `out`"
            )
        if dtype and out_dtype and _rounds(out_dtype, handle._get_tensor(key)):
            raise ValueError(f"key {key!r}: the {out_dtype} in `out` would round an integer")
    rows.update_at_(handle, ())


def joined(results: list[Any]) -> Any:
    """Chunks of rows as one dict; anything else as a list; None for nothing."""
    if results and all(is_tensordict(it) and it.ndim for it in results):
        return results[0].cat(results, 0)
    return results or None
