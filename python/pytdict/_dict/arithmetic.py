"""Arithmetic on the leaves, done by NumPy."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, Protocol, Self, TypeVar

import numpy as np

from pytdict._dict.combining import Operation, is_narrow_float, is_operand
from pytdict._dict.reductions import Reducing

T = TypeVar("T", bound="Arithmetic")
_ORDERINGS = (operator.lt, operator.le, operator.gt, operator.ge)


class _Method(Protocol):
    def __get__(self, td: T, owner: Any = None) -> Callable[..., T]: ...


def _elementwise(operation: Operation) -> _Method:
    def method(self: T, *others: Any, default: Any = None) -> T:
        return self._locked_alike(self._combine(operation, others, default))

    return method


def _in_place(operation: Operation) -> _Method:
    def method(self: T, *others: Any) -> T:
        return self._combine_(operation, others)

    return method


def _onto_leaf(call: Operation) -> Operation:
    return lambda leaf, *others: call(leaf, *others, out=leaf)


def _with_in_place(call: Operation) -> tuple[_Method, _Method]:
    """The methods for a function that takes `out`."""
    return _elementwise(call), _in_place(_onto_leaf(call))


def _operator(operation: Operation, swapped: bool = False) -> _Method:
    def method(self: T, other: Any) -> T:
        if not is_operand(other):
            return NotImplemented  # type: ignore[no-any-return]
        result = self._combine((lambda a, b: operation(b, a)) if swapped else operation, (other,))
        return result if operation in _ORDERINGS else self._locked_alike(result)

    return method


def _conversion(dtype: str) -> _Method:
    def method(self: T) -> T:
        return self._as_type(dtype)

    return method


def _fused(formula: Operation, *constants: Any, inexact: bool = False) -> Operation:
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


def _add(leaf: Any, other: Any, alpha: Any, out: Any) -> Any:
    return np.add(leaf, alpha * other, out=out)


def _sub(leaf: Any, other: Any, alpha: Any, out: Any) -> Any:
    return np.subtract(leaf, alpha * other, out=out)


def _addcmul(leaf: Any, a: Any, b: Any, value: Any, out: Any) -> Any:
    return np.add(leaf, value * a * b, out=out)


def _addcdiv(leaf: Any, a: Any, b: Any, value: Any, out: Any) -> Any:
    return np.add(leaf, value * a / b, out=out)


def _lerp(start: Any, end: Any, weight: Any, out: Any) -> Any:
    """From the nearer end, so that the weights 0 and 1 give the ends exactly."""
    near_start = abs(weight) < 0.5
    if weight.ndim:
        base, weight = np.where(near_start, start, end), np.where(near_start, weight, weight - 1)
    else:
        base, weight = (start, weight) if near_start else (end, weight - 1)
    return np.add(base, weight * (end - start), out=out)


def _clamp(leaf: Any, low: Any, high: Any) -> Any:
    if is_narrow_float(leaf.dtype):  # clip() would make bfloat16 float32
        return np.minimum(np.maximum(leaf, low), high)
    return np.clip(leaf, low, high)


def _clamp_min(leaf: Any, low: Any, out: Any = None) -> Any:
    return np.clip(leaf, low, None, out=out)


def _clamp_max(leaf: Any, high: Any, out: Any = None) -> Any:
    return np.clip(leaf, None, high, out=out)


class Arithmetic(Reducing):
    # Makes `array + td` come here.
    __array_ufunc__ = None

    def add(self, other: Any, *, alpha: Any = None, default: Any = None) -> Self:
        operation = operator.add if alpha is None else _fused(_add, alpha)
        return self._locked_alike(self._combine(operation, (other,), default))

    def sub(self, other: Any, *, alpha: Any = None, default: Any = None) -> Self:
        operation = operator.sub if alpha is None else _fused(_sub, alpha)
        return self._locked_alike(self._combine(operation, (other,), default))

    def add_(self, other: Any, *, alpha: Any = None) -> Self:
        operation = operator.iadd if alpha is None else _onto_leaf(_fused(_add, alpha))
        return self._combine_(operation, (other,))

    def sub_(self, other: Any, alpha: Any = None) -> Self:
        operation = operator.isub if alpha is None else _onto_leaf(_fused(_sub, alpha))
        return self._combine_(operation, (other,))

    def addcmul(self, other1: Any, other2: Any, *, value: Any = 1) -> Self:
        return self._combine(_fused(_addcmul, value), (other1, other2))

    def addcdiv(self, other1: Any, other2: Any, value: Any = 1) -> Self:
        return self._combine(_fused(_addcdiv, value, inexact=True), (other1, other2))

    def addcmul_(self, other1: Any, other2: Any, *, value: Any = 1) -> Self:
        return self._combine_(_onto_leaf(_fused(_addcmul, value)), (other1, other2))

    def addcdiv_(self, other1: Any, other2: Any, *, value: Any = 1) -> Self:
        return self._combine_(_onto_leaf(_fused(_addcdiv, value, inexact=True)), (other1, other2))

    def clamp(self, min: Any = None, max: Any = None) -> Self:
        if min is None and max is None:
            raise RuntimeError("clamp() needs a min or a max")
        if min is None or max is None:
            return self.clamp_max(max) if min is None else self.clamp_min(min)
        return self._locked_alike(self._combine(_clamp, (min, max)))

    def pow_(self, other: Any) -> Self:
        if any("int" in str(name) for name in self._dtype_names()):
            self._combine(operator.pow, (other,))  # NumPy refuses a negative power only on the way
        return self._combine_(operator.ipow, (other,))

    mul, mul_ = _elementwise(operator.mul), _in_place(operator.imul)
    div, div_ = _elementwise(operator.truediv), _in_place(operator.itruediv)
    pow = _elementwise(operator.pow)
    lerp, lerp_ = _with_in_place(_fused(_lerp, inexact=True))
    mod = _elementwise(operator.mod)
    bitwise_and, logical_and = _elementwise(operator.and_), _elementwise(np.logical_and)
    isnan, isfinite = _elementwise(np.isnan), _elementwise(np.isfinite)

    maximum, maximum_ = _with_in_place(np.maximum)
    minimum, minimum_ = _with_in_place(np.minimum)
    clamp_min, clamp_min_ = _with_in_place(_clamp_min)
    clamp_max, clamp_max_ = _with_in_place(_clamp_max)
    abs, abs_ = _with_in_place(np.abs)
    neg, neg_ = _with_in_place(np.negative)
    sign, sign_ = _with_in_place(np.sign)
    reciprocal, reciprocal_ = _with_in_place(np.reciprocal)
    sqrt, sqrt_ = _with_in_place(np.sqrt)
    exp, exp_ = _with_in_place(np.exp)
    expm1, expm1_ = _with_in_place(np.expm1)
    log, log_ = _with_in_place(np.log)
    log2, log2_ = _with_in_place(np.log2)
    log10, log10_ = _with_in_place(np.log10)
    log1p, log1p_ = _with_in_place(np.log1p)
    ceil, ceil_ = _with_in_place(np.ceil)
    floor, floor_ = _with_in_place(np.floor)
    round, round_ = _with_in_place(np.round)
    trunc, trunc_ = _with_in_place(np.trunc)
    sin, sin_ = _with_in_place(np.sin)
    cos, cos_ = _with_in_place(np.cos)
    tan, tan_ = _with_in_place(np.tan)
    asin, asin_ = _with_in_place(np.asin)
    acos, acos_ = _with_in_place(np.acos)
    atan, atan_ = _with_in_place(np.atan)
    sinh, sinh_ = _with_in_place(np.sinh)
    cosh, cosh_ = _with_in_place(np.cosh)
    tanh, tanh_ = _with_in_place(np.tanh)

    __lt__, __le__ = _operator(operator.lt), _operator(operator.le)
    __gt__, __ge__ = _operator(operator.gt), _operator(operator.ge)
    __add__, __radd__ = _operator(operator.add), _operator(operator.add, True)
    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, True)
    __mul__, __rmul__ = _operator(operator.mul), _operator(operator.mul, True)
    __truediv__, __rtruediv__ = _operator(operator.truediv), _operator(operator.truediv, True)
    __pow__, __rpow__ = _operator(operator.pow), _operator(operator.pow, True)
    __and__, __rand__ = _operator(operator.and_), _operator(operator.and_, True)
    __or__, __ror__ = _operator(operator.or_), _operator(operator.or_, True)
    __xor__, __rxor__ = _operator(operator.xor), _operator(operator.xor, True)
    __mod__, __floordiv__ = _operator(operator.mod), _operator(operator.floordiv)
    __iadd__, __isub__ = _in_place(operator.iadd), _in_place(operator.isub)
    __imul__, __itruediv__, __ipow__ = mul_, div_, pow_
    __neg__, __abs__, __invert__ = neg, abs, _elementwise(operator.invert)

    # Last, since they hide the built-in names.
    float, double, half = _conversion("float32"), _conversion("float64"), _conversion("float16")
    bfloat16, int, bool = _conversion("bfloat16"), _conversion("int32"), _conversion("bool")
    int64, uint8 = _conversion("int64"), _conversion("uint8")
    float16, float32, float64, int32 = half, float, double, int

    def type(self, dst_type: Any) -> Self:
        return self.to(dtype=dst_type)
