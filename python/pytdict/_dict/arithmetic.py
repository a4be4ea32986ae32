"""The elementwise operations that NumPy lacks, and the dict's operators."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from pytdict._dict.base import D
from pytdict._dict.elementwise import Operation, combine, is_narrow_float, is_operand
from pytdict._dict.structure import locked_alike

_ORDERINGS = (operator.lt, operator.le, operator.gt, operator.ge)


def apply_operator(td: D, operation: Operation, other: Any) -> D:
    """`td + other` and the like. The result of an ordering, such as `<`, is never locked."""
    if not is_operand(other):
        return NotImplemented  # type: ignore[no-any-return]
    result = combine(td, operation, (other,))
    return result if operation in _ORDERINGS else locked_alike(td, result)


def swapped(operation: Operation) -> Operation:
    return lambda leaf, other: operation(other, leaf)


def onto_leaf(call: Operation) -> Operation:
    """The in-place form of a function that takes `out`."""
    return lambda leaf, *others: call(leaf, *others, out=leaf)


def fused(formula: Operation, *constants: Any, inexact: bool = False) -> Operation:
    """A function that NumPy lacks. As in PyTorch's, no step is done in a narrower dtype than the
    result's, or in less than float32."""

    def call(*given: Any, out: Any = None) -> Any:
        operands = (*given, *constants)
        numbers = [it for it in operands if not hasattr(it, "dtype")] + [1.0] * inexact
        dtype = np.result_type(*[it.dtype for it in operands if hasattr(it, "dtype")])
        stays_narrow = is_narrow_float(dtype) and complex not in map(type, numbers)
        wide = np.result_type(np.float32 if stays_narrow else dtype, *numbers)
        result = formula(*[np.asarray(it, wide) for it in operands], out)
        return result.astype(dtype, copy=False) if stays_narrow and out is None else result

    return call


def add(leaf: Any, other: Any, alpha: Any, out: Any) -> Any:
    return np.add(leaf, alpha * other, out=out)


def sub(leaf: Any, other: Any, alpha: Any, out: Any) -> Any:
    return np.subtract(leaf, alpha * other, out=out)


def addcmul(leaf: Any, a: Any, b: Any, value: Any, out: Any) -> Any:
    return np.add(leaf, value * a * b, out=out)


def addcdiv(leaf: Any, a: Any, b: Any, value: Any, out: Any) -> Any:
    return np.add(leaf, value * a / b, out=out)


def _lerp(start: Any, end: Any, weight: Any, out: Any) -> Any:
    """From the nearer end, so that the weights 0 and 1 give the ends exactly."""
    near_start = abs(weight) < 0.5
    if weight.ndim:
        base, weight = np.where(near_start, start, end), np.where(near_start, weight, weight - 1)
    else:
        base, weight = (start, weight) if near_start else (end, weight - 1)
    return np.add(base, weight * (end - start), out=out)


lerp = fused(_lerp, inexact=True)


def clamp(leaf: Any, low: Any, high: Any) -> Any:
    if is_narrow_float(leaf.dtype):  # clip() would make bfloat16 float32
        return np.minimum(np.maximum(leaf, low), high)
    return np.clip(leaf, low, high)


def clamp_min(leaf: Any, low: Any, out: Any = None) -> Any:
    return np.clip(leaf, low, None, out=out)


def clamp_max(leaf: Any, high: Any, out: Any = None) -> Any:
    return np.clip(leaf, None, high, out=out)
