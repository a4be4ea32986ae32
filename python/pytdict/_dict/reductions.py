"""Reductions over the leaves, done by NumPy."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from pytdict import _core
from pytdict._dict.combining import is_narrow_float
from pytdict._dict.comparison import Comparing
from pytdict._dict.entries import shape_of
from pytdict._dict.walking import Walk


def _widened(function: Callable[..., Any], options: dict[str, Any]) -> Callable[..., Any]:
    """NumPy would keep a running sum in the leaf's own dtype, where bfloat16 stops at 256."""

    def call(leaf: Any, **axes: Any) -> Any:
        if is_narrow_float(leaf.dtype) and options.get("dtype") is None:
            return function(leaf.astype(np.float32), **axes, **options).astype(leaf.dtype)
        return function(leaf, **axes, **options)

    return call


def _flat_features(leaf: Any, rank: int) -> Any:
    return leaf.reshape(*leaf.shape[:rank], math.prod(leaf.shape[rank:]))


def _reduction(name: str, **fixed: Any) -> Callable[..., Any]:
    def method(
        self: Reducing,
        dim: Any = None,
        keepdim: bool = False,
        *,
        reduce: bool | None = None,
        **options: Any,
    ) -> Any:
        call = _widened(getattr(np, name), {**fixed, **options})
        if keepdim and dim == "feature":
            raise TypeError("dim='feature' leaves no dim to keep")
        return (self._reduce_all if reduce else self._reduce)(call, dim, keepdim)

    return method


class Reducing(Comparing):
    def _every_leaf(self) -> list[Any]:
        leaves: list[Any] = []
        Walk(lambda _, leaf: leaves.append(leaf)).over(self, ())
        return leaves

    def _reduce_all(self, call: Callable[..., Any], dim: Any, keepdim: bool) -> Any:
        """One array, from the leaves joined along what is reduced."""
        join = np.concatenate
        if dim is None:
            return call(join([leaf.reshape(-1) for leaf in self._every_leaf()]))
        if self._has_uneven_stack():
            raise RuntimeError("keys that only some members of a stack have cannot be joined")
        leaves = [self._get(key) for key in self._leaf_keys()]
        if dim == "feature":
            return call(join([_flat_features(leaf, self.dim()) for leaf in leaves], -1), axis=-1)
        dims = tuple(map(self._dim, shape_of(dim)))
        return call(
            join(leaves, dims[0]), axis=dims[0] if len(dims) == 1 else dims, keepdims=keepdim
        )

    def _reduce(self, call: Callable[..., Any], dim: Any, keepdim: bool) -> Any:
        if dim == "feature":
            return self._reduce_features(call)
        if dim is None and keepdim:
            ones = (1,) * self.dim()
            walk = Walk(lambda _, leaf: call(leaf).reshape((1,) * leaf.ndim))
            walk.arrange = lambda objects: objects.reshape(ones + objects.shape)
            return walk.over(self, (), ones)
        if dim is None:
            return Walk(lambda _, leaf: call(leaf)).over(self, (), ())
        dims = tuple(map(self._dim, shape_of(dim)))
        axis = dims[0] if len(dims) == 1 else dims
        kept = [d for d in range(self.dim()) if keepdim or d not in dims]
        shape = tuple(1 if d in dims else self._shape[d] for d in kept)

        def arrange(objects: Any) -> Any:
            objects = np.moveaxis(objects, sorted(dims), range(-len(dims), 0))
            return np.expand_dims(objects, dims) if keepdim else objects

        walk = Walk(lambda _, leaf: call(leaf, axis=axis, keepdims=keepdim), keeps_inner_dims=True)
        walk.arrange = arrange
        result = walk.over(self, (), shape)
        result.names = [self.names[d] for d in kept]
        return result

    def _reduce_features(self, call: Callable[..., Any]) -> Any:
        """Each dict keeps its own batch dims, of which a nested one may have more."""
        if self._kind == _core.LAZY_STACK:
            return self._restacked(member._reduce_features(call) for member in self._members())

        def of_entry(_: Any, value: Any) -> Any:
            if isinstance(value, Reducing):
                return value._reduce_features(call)
            return call(_flat_features(value, self.dim()), axis=-1)

        return Walk(of_entry, call_on_nested=True).over(self, ())

    def _truth(self, name: str, dim: int | None) -> Any:
        if dim is None:
            return getattr(builtins, name)(getattr(leaf, name)() for leaf in self._every_leaf())
        if not -self.dim() <= dim < self.dim():
            raise RuntimeError(f"dim {dim} is out of range for batch size {list(self._shape)}")
        return self._reduce(getattr(np, name), dim, False)

    def all(self, dim: int | None = None) -> Any:
        return self._truth("all", dim)

    def any(self, dim: int | None = None) -> Any:
        return self._truth("any", dim)

    sum = _reduction("sum")
    mean = _reduction("mean")
    prod = _reduction("prod")
    amin = _reduction("amin")
    amax = _reduction("amax")
    std = _reduction("std", correction=1)
    var = _reduction("var", correction=1)
