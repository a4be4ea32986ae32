"""Comparison, arithmetic and reductions over the leaves, done by NumPy or PyTorch."""

from __future__ import annotations

import builtins
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, Protocol, Self, TypeVar

import numpy as np

from pytdict import _core
from pytdict._apply import Applying, Walk
from pytdict._entries import is_foreign, shape_of
from pytdict._leaves import is_array

T = TypeVar("T", bound="Arithmetic")
# The name of a function of NumPy and PyTorch, or one that suits the arrays of both.
Operation = str | Callable[..., Any]
_ORDERINGS = (operator.lt, operator.le, operator.gt, operator.ge)


class _Method(Protocol):
    def __get__(self, td: T, owner: Any = None) -> Callable[..., T]: ...


def _is_operand(value: Any) -> bool:
    kinds = (_core.Dict, Mapping, int, float, complex, np.generic)
    return isinstance(value, kinds) or is_array(value) or is_foreign(value)


def _broadcast(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(str(list(shape)) for shape in shapes)
        raise RuntimeError(f"shapes {listed} do not broadcast together") from None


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
        if not _is_operand(other):
            return NotImplemented  # type: ignore[no-any-return]
        call = self._function(operation)
        result = self._combine((lambda a, b: call(b, a)) if swapped else call, (other,))
        return result if operation in _ORDERINGS else self._locked_alike(result)

    return method


def _conversion(dtype: str) -> _Method:
    def method(self: T) -> T:
        return self._as_type(dtype)

    return method


def _reduction(name: str, **fixed: Any) -> Callable[..., Any]:
    def method(
        self: Arithmetic,
        dim: Any = None,
        keepdim: bool = False,
        *,
        reduce: bool | None = None,
        **options: Any,
    ) -> Any:
        call = functools.partial(self._function(name), **{**fixed, **options})
        return (
            self._reduce_all(call) if reduce and dim is None else self._reduce(call, dim, keepdim)
        )

    return method


def _add_to(leaf: Any, amount: Any) -> None:
    leaf += amount


def _lerp(leaf: Any, end: Any, weight: Any) -> Any:
    return leaf + (end - leaf) * weight


def _lerp_(leaf: Any, end: Any, weight: Any) -> None:
    _add_to(leaf, (end - leaf) * weight)


class Arithmetic(Applying):
    # Makes `array + td` come here.
    __array_ufunc__ = None

    def _function(self, operation: Operation) -> Callable[..., Any]:
        if not isinstance(operation, str):
            return operation
        xp = self._leaves.xp
        call: Callable[..., Any] = getattr(xp, operation)
        if xp is np or operation not in ("maximum", "minimum"):
            return call
        return lambda leaf, other, **out: call(leaf, xp.as_tensor(other), **out)

    def _line_up(
        self, operation: Operation, others: tuple[Any, ...], default: Any
    ) -> tuple[Self, list[Self], Callable[..., Any]]:
        """This dict and the other dicts at one batch size, and the call for each set of leaves."""
        call = self._function(operation)
        operands = [self._operand(other) for other in others]
        shapes = {tuple(it.shape) for it in operands if hasattr(it, "shape")} - {(), self._shape}
        if not self._shape:
            shapes = {it._shape for it in operands if isinstance(it, _core.Dict)} - {()}
        td = self._expand(_broadcast(self._shape, *shapes)) if shapes else self
        dicts = []
        for position, operand in enumerate(operands):
            if is_array(operand) and operand.ndim and td._shape:
                operands[position] = operand = td._spread(operand)
            if isinstance(operand, Arithmetic):
                if default is None:
                    td._check_same_keys(operand)
                as_it_is = operand._shape in ((), td._shape)
                dicts.append(operand if as_it_is else operand._expand(td._shape))

        def with_constants(_: Any, leaf: Any, *theirs: Any) -> Any:
            rest = iter(theirs)
            return call(
                leaf, *(next(rest) if isinstance(it, _core.Dict) else it for it in operands)
            )

        return td, dicts, with_constants  # type: ignore[return-value]

    def _operand(self, value: Any) -> Any:
        if not _is_operand(value):
            raise TypeError(f"cannot combine a tensordict with {type(value).__name__}")
        if is_array(value):
            return self._leaves.as_leaf(value)
        return (
            value if isinstance(value, int | float | complex | np.generic) else self._as_dict(value)
        )

    def _spread(self, array: Any) -> Self:
        """A dict like this one whose leaves are `array`, laid along the batch dims."""
        array = self._leaves.xp.broadcast_to(array, self._shape)
        if self._kind == _core.LAZY_STACK:
            slices = self._leaves.xp.moveaxis(array, self._stack_dim, 0)
            members = zip(self._members(), slices, strict=True)
            return self._restacked(member._spread(part[...]) for member, part in members)
        spread = self._new(self._shape)
        for key in self._keys():
            kind, _, shape, _ = self._describe(key)
            padded = array.reshape(self._shape + (1,) * (len(shape) - self.dim()))
            if kind != _core.NON_TENSOR:
                spread._put(key, self._get(key)._spread(padded) if kind == _core.NESTED else padded)
        return spread

    def _check_same_keys(self, other: Arithmetic) -> None:
        if differing := set(self._leaf_keys()) ^ set(other._leaf_keys()):
            raise KeyError(f"only one of the tensordicts has {sorted(differing, key=str)}")

    def _combine(self, operation: Operation, others: tuple[Any, ...], default: Any = None) -> Self:
        if default is not None and len(others) == 1 and not is_array(others[0]):
            return self._combine_unlike(operation, self._operand(others[0]), default)
        td, dicts, call = self._line_up(operation, others, None)
        result: Self = Walk(call).over(td, dicts)
        return result

    def _combine_unlike(self, operation: Operation, other: Any, default: Any) -> Self:
        """`default` stands in for missing leaves; or with "intersection" those are left out."""
        if not isinstance(other, Arithmetic):
            return self._combine(operation, (other,))
        call, mine, theirs = self._function(operation), self._leaf_keys(), other._leaf_keys()
        only_shared = isinstance(default, str) and default == "intersection"
        result = self._new(self._shape, self.names)
        for key in dict.fromkeys(mine + theirs):
            if not only_shared or (key in mine and key in theirs):
                result._put(key, call(self.get(key, default), other.get(key, default)))
        return result

    def _combine_(self, operation: Operation, others: tuple[Any, ...]) -> Self:
        """`operation` works in place. It is tried on every set of leaves before it changes any."""
        if not self._has_addresses():
            self._write_all(self._clone(None)._combine_(operation, others))
            return self
        td, dicts, call = self._line_up(operation, others, None)
        if td._shape != self._shape:
            raise RuntimeError(
                f"cannot write batch size {list(td._shape)} into {list(self._shape)}"
            )
        self._check_writable()
        groups: list[tuple[Any, ...]] = []
        Walk(lambda _, *leaves: groups.append(leaves)).over(self, dicts)
        tried = set()
        for leaves in groups:
            case = tuple((leaf.dtype, leaf.shape) for leaf in leaves)
            if case not in tried:
                tried.add(case)
                self._rehearse(call, leaves)
        for leaves in groups:
            call(None, *leaves)
        return self

    def _rehearse(self, call: Callable[..., Any], leaves: tuple[Any, ...]) -> None:
        shapes = [tuple(leaf.shape) for leaf in leaves]
        if _broadcast(*shapes) != shapes[0]:
            raise RuntimeError(f"cannot write shape {list(shapes[-1])} into {list(shapes[0])}")
        # With no elements it costs nothing, and still has the dtypes and shapes checked.
        empty = self._leaves.xp.empty((0, *shapes[0]), dtype=leaves[0].dtype)
        call(None, empty, *leaves[1:])

    def _check_writable(self) -> None:
        if self._kind == _core.LAZY_STACK:
            for member in self._members():
                member._check_writable()
            return
        for key in self._keys():
            kind = self._kind_at(key)
            if kind == _core.NESTED:
                self._get(key)._check_writable()
            elif kind == _core.LEAF:
                leaf = self._get_tensor(key)
                dims = zip(leaf.shape, leaf.strides, strict=True)
                if leaf.read_only or any(n > 1 and not step for n, step in dims):
                    raise RuntimeError(f"key {key!r}: the leaf is read-only or expanded; clone it")

    # Comparison

    def _compare_to(self, operation: Callable[[Any, Any], Any], other: Any) -> Any:
        if not _is_operand(other):
            return NotImplemented
        if isinstance(other, Mapping) and not is_foreign(other):
            other = self._as_dict(other)
        result = self._combine(operation, (other,))
        if isinstance(other, Arithmetic) and operation in (operator.eq, operator.ne):
            for key in self._keys(_core.INCLUDE_NESTED):
                if self._kind_at(key) == _core.NON_TENSOR:
                    shape = result._shape_at(key)
                    values = [td._objects_at(key, shape) for td in (self, other)]
                    result._put(key, np.array(operation(*values), dtype=np.bool_))
        return result

    def _objects_at(self, key: Any, shape: tuple[int, ...]) -> np.ndarray[Any, Any]:
        _, _, own_shape, per_element = self._describe(key)
        value = self._get(key)
        objects = np.empty(own_shape if per_element else (), dtype=object)
        for at in np.ndindex(objects.shape):
            objects[at] = functools.reduce(operator.getitem, at, value)
        return np.broadcast_to(objects, shape)

    def __eq__(self, other: object) -> Any:
        return self._compare_to(operator.eq, other)

    def __ne__(self, other: object) -> Any:
        return self._compare_to(operator.ne, other)

    def equals(self, other: Any) -> builtins.bool:
        """Whether the batch size, keys, shapes and values are all the same."""
        return self._compare(self._as_dict(other, self._shape))

    def allclose(
        self,
        other: Any,
        rtol: builtins.float = 1e-5,
        atol: builtins.float = 1e-8,
        equal_nan: builtins.bool = False,
    ) -> builtins.bool:
        return self._compare(self._as_dict(other, self._shape), rtol, atol, equal_nan)

    # Reductions

    def _every_leaf(self) -> list[Any]:
        leaves: list[Any] = []
        Walk(lambda _, leaf: leaves.append(leaf)).over(self, ())
        return leaves

    def _reduce_all(self, call: Callable[..., Any]) -> Any:
        return call(self._leaves.xp.concatenate([leaf.reshape(-1) for leaf in self._every_leaf()]))

    def _reduce(self, call: Callable[..., Any], dim: Any, keepdim: builtins.bool) -> Any:
        if dim is None:
            return Walk(lambda _, leaf: call(leaf)).over(self, (), ())
        if dim == "feature":
            shape = self._shape
            return Walk(lambda _, leaf: call(leaf.reshape(*shape, -1), axis=len(shape))).over(
                self, (), shape
            )
        dims = tuple(map(self._dim, shape_of(dim)))
        axis = dims[0] if len(dims) == 1 else dims
        kept = [d for d in range(self.dim()) if keepdim or d not in dims]
        shape = tuple(1 if d in dims else self._shape[d] for d in kept)
        walk = Walk(lambda _, leaf: call(leaf, axis=axis, keepdims=keepdim), keeps_inner_dims=True)
        result = walk.over(self, (), shape)
        result.names = [self.names[d] for d in kept]
        return result

    def _truth(self, name: str, dim: builtins.int | None) -> Any:
        if dim is None:
            return getattr(builtins, name)(getattr(leaf, name)() for leaf in self._every_leaf())
        if not -self.dim() <= dim < self.dim():
            raise RuntimeError(f"dim {dim} is out of range for batch size {list(self._shape)}")
        return self._reduce(self._function(name), dim, False)

    def all(self, dim: builtins.int | None = None) -> Any:
        return self._truth("all", dim)

    def any(self, dim: builtins.int | None = None) -> Any:
        return self._truth("any", dim)

    sum = _reduction("sum")
    mean = _reduction("mean")
    prod = _reduction("prod")
    amin = _reduction("amin")
    amax = _reduction("amax")
    std = _reduction("std", correction=1)
    var = _reduction("var", correction=1)

    # Arithmetic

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
