"""Reductions over the leaves, done by NumPy."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from pytdict import _core
from pytdict._dict.base import set_names, shape_of
from pytdict._dict.elementwise import is_narrow_float
from pytdict._dict.keys import leaf_keys
from pytdict._dict.lazy_stacks import has_uneven_stack, members_of, restacked
from pytdict._dict.shapes import checked_dim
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


def _every_leaf(td: _core.Dict) -> list[Any]:
    leaves: list[Any] = []
    Walk(lambda _, leaf: leaves.append(leaf)).over(td, ())
    return leaves


def _reduce_all(td: _core.Dict, call: Callable[..., Any], dim: Any, keepdim: bool) -> Any:
    """One array, from the leaves joined along what is reduced."""
    join = np.concatenate
    if dim is None:
        return call(join([leaf.reshape(-1) for leaf in _every_leaf(td)]))
    if has_uneven_stack(td):
        raise RuntimeError("keys that only some members of a stack have cannot be joined")
    leaves = [td._get(key) for key in leaf_keys(td)]
    if dim == "feature":
        return call(join([_flat_features(leaf, len(td._shape)) for leaf in leaves], -1), axis=-1)
    dims = tuple(checked_dim(td, it) for it in shape_of(dim))
    return call(join(leaves, dims[0]), axis=dims[0] if len(dims) == 1 else dims, keepdims=keepdim)


def _reduce(td: _core.Dict, call: Callable[..., Any], dim: Any, keepdim: bool) -> Any:
    if dim == "feature":
        return _reduce_features(td, call)
    if dim is None and keepdim:
        ones = (1,) * len(td._shape)
        walk = Walk(lambda _, leaf: call(leaf).reshape((1,) * leaf.ndim))
        walk.arrange = lambda objects: objects.reshape(ones + objects.shape)
        return walk.over(td, (), ones)
    if dim is None:
        return Walk(lambda _, leaf: call(leaf)).over(td, (), ())
    dims = tuple(checked_dim(td, it) for it in shape_of(dim))
    axis = dims[0] if len(dims) == 1 else dims
    kept = [d for d in range(len(td._shape)) if keepdim or d not in dims]
    shape = tuple(1 if d in dims else td._shape[d] for d in kept)

    def arrange(objects: Any) -> Any:
        objects = np.moveaxis(objects, sorted(dims), range(-len(dims), 0))
        return np.expand_dims(objects, dims) if keepdim else objects

    walk = Walk(lambda _, leaf: call(leaf, axis=axis, keepdims=keepdim), keeps_inner_dims=True)
    walk.arrange = arrange
    result = walk.over(td, (), shape)
    set_names(result, [td._get_names()[d] for d in kept])
    return result


def _reduce_features(td: _core.Dict, call: Callable[..., Any]) -> Any:
    """Each dict keeps its own batch dims, of which a nested one may have more."""
    if td._kind == _core.LAZY_STACK:
        return restacked(td, (_reduce_features(member, call) for member in members_of(td)))

    def of_entry(_: Any, value: Any) -> Any:
        if isinstance(value, _core.Dict):
            return _reduce_features(value, call)
        return call(_flat_features(value, len(td._shape)), axis=-1)

    return Walk(of_entry, call_on_nested=True).over(td, ())


def truth(td: _core.Dict, name: str, dim: int | None) -> Any:
    if dim is None:
        return getattr(builtins, name)(getattr(leaf, name)() for leaf in _every_leaf(td))
    if not -len(td._shape) <= dim < len(td._shape):
        raise RuntimeError(f"dim {dim} is out of range for batch size {list(td._shape)}")
    return _reduce(td, getattr(np, name), dim, False)


def reduce(
    td: _core.Dict,
    function: Callable[..., Any],
    dim: Any,
    keepdim: bool,
    across_leaves: bool | None,
    options: dict[str, Any],
) -> Any:
    call = _widened(function, options)
    if keepdim and dim == "feature":
        raise TypeError("dim='feature' leaves no dim to keep")
    return (_reduce_all if across_leaves else _reduce)(td, call, dim, keepdim)
