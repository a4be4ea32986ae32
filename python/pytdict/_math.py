"""Arithmetic on the leaves, done by NumPy or PyTorch."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, Protocol, Self, TypeVar

from pytdict._combining import Operation, is_operand
from pytdict._reductions import Reducing

T = TypeVar("T", bound="Arithmetic")
_ORDERINGS = (operator.lt, operator.le, operator.gt, operator.ge)


class _Method(Protocol):
    def __get__(self, td: T, owner: Any = None) -> Callable[..., T]: ...


def _scaled(operation: Callable[[Any, Any], Any], alpha: Any) -> Callable[[Any, Any], Any]:
    return operation if alpha is None else lambda leaf, other: operation(leaf, other * alpha)


def _elementwise(operation: Operation) -> _Method:
    def method(self: T, *others: Any, default: Any = None) -> T:
        return self._locked_alike(self._combine(operation, others, default))

    return method


def _in_place(operation: Operation) -> _Method:
    def method(self: T, *others: Any) -> T:
        return self._combine_(operation, others)

    return method


def _named(name: str) -> tuple[_Method, _Method]:
    """A function that NumPy and PyTorch both have, and its in-place form."""

    def in_place(self: T, *others: Any) -> T:
        call = self._function(name)
        return self._combine_(lambda leaf, *rest: call(leaf, *rest, out=leaf), others)

    return _elementwise(name), in_place


def _operator(operation: Operation, swapped: bool = False) -> _Method:
    def method(self: T, other: Any) -> T:
        if not is_operand(other):
            return NotImplemented  # type: ignore[no-any-return]
        call = self._function(operation)
        result = self._combine((lambda a, b: call(b, a)) if swapped else call, (other,))
        return result if operation in _ORDERINGS else self._locked_alike(result)

    return method


def _conversion(dtype: str) -> _Method:
    def method(self: T) -> T:
        return self._as_type(dtype)

    return method


def _add_to(leaf: Any, amount: Any) -> None:
    leaf += amount


def _lerp(leaf: Any, end: Any, weight: Any) -> Any:
    return leaf + (end - leaf) * weight


def _lerp_(leaf: Any, end: Any, weight: Any) -> None:
    _add_to(leaf, (end - leaf) * weight)


class Arithmetic(Reducing):
    # Makes `array + td` come here.
    __array_ufunc__ = None

    def add(self, other: Any, *, alpha: Any = None, default: Any = None) -> Self:
        return self._locked_alike(self._combine(_scaled(operator.add, alpha), (other,), default))

    def sub(self, other: Any, *, alpha: Any = None, default: Any = None) -> Self:
        return self._locked_alike(self._combine(_scaled(operator.sub, alpha), (other,), default))

    def add_(self, other: Any, *, alpha: Any = None) -> Self:
        return self._combine_(_scaled(operator.iadd, alpha), (other,))

    def sub_(self, other: Any, alpha: Any = None) -> Self:
        return self._combine_(_scaled(operator.isub, alpha), (other,))

    def addcmul(self, other1: Any, other2: Any, *, value: Any = 1) -> Self:
        return self._combine(lambda leaf, a, b: leaf + a * b * value, (other1, other2))

    def addcdiv(self, other1: Any, other2: Any, value: Any = 1) -> Self:
        return self._combine(lambda leaf, a, b: leaf + a / b * value, (other1, other2))

    def addcmul_(self, other1: Any, other2: Any, *, value: Any = 1) -> Self:
        return self._combine_(lambda leaf, a, b: _add_to(leaf, a * b * value), (other1, other2))

    def addcdiv_(self, other1: Any, other2: Any, *, value: Any = 1) -> Self:
        return self._combine_(lambda leaf, a, b: _add_to(leaf, a / b * value), (other1, other2))

    def clamp(self, min: Any = None, max: Any = None) -> Self:
        td = self if min is None else self.clamp_min(min)
        return td if max is None else td.clamp_max(max)

    mul, mul_ = _elementwise(operator.mul), _in_place(operator.imul)
    div, div_ = _elementwise(operator.truediv), _in_place(operator.itruediv)
    pow, pow_ = _elementwise(operator.pow), _in_place(operator.ipow)
    lerp, lerp_ = _elementwise(_lerp), _in_place(_lerp_)
    mod = _elementwise(operator.mod)
    bitwise_and, logical_and = _elementwise(operator.and_), _elementwise("logical_and")
    isnan, isfinite = _elementwise("isnan"), _elementwise("isfinite")

    maximum, maximum_ = _named("maximum")
    minimum, minimum_ = _named("minimum")
    clamp_min, clamp_min_ = maximum, maximum_
    clamp_max, clamp_max_ = minimum, minimum_
    abs, abs_ = _named("abs")
    neg, neg_ = _named("negative")
    sign, sign_ = _named("sign")
    reciprocal, reciprocal_ = _named("reciprocal")
    sqrt, sqrt_ = _named("sqrt")
    exp, exp_ = _named("exp")
    expm1, expm1_ = _named("expm1")
    log, log_ = _named("log")
    log2, log2_ = _named("log2")
    log10, log10_ = _named("log10")
    log1p, log1p_ = _named("log1p")
    ceil, ceil_ = _named("ceil")
    floor, floor_ = _named("floor")
    round, round_ = _named("round")
    trunc, trunc_ = _named("trunc")
    sin, sin_ = _named("sin")
    cos, cos_ = _named("cos")
    tan, tan_ = _named("tan")
    asin, asin_ = _named("asin")
    acos, acos_ = _named("acos")
    atan, atan_ = _named("atan")
    sinh, sinh_ = _named("sinh")
    cosh, cosh_ = _named("cosh")
    tanh, tanh_ = _named("tanh")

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
