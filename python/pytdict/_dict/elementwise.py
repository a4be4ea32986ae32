"""Lining up the leaves of dicts, arrays and numbers, and calling an operation on each set."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from pytdict import _core
from pytdict._backend.arrays import NUMPY, is_array
from pytdict._dict.base import D, is_foreign, new_dict
from pytdict._dict.entries import as_dict, put
from pytdict._dict.keys import check_same_keys
from pytdict._dict.lazy_stacks import members_of, restacked
from pytdict._dict.placement import on_device_of
from pytdict._dict.structure import locked_alike
from pytdict._dict.walking import Walk, gives_views

Operation = Callable[..., Any]


def is_operand(value: Any) -> bool:
    kinds = (_core.Dict, Mapping, int, float, complex, np.generic)
    return isinstance(value, kinds) or is_array(value) or is_foreign(value)


def is_narrow_float(dtype: np.dtype[Any]) -> bool:
    """float16, or one of ml_dtypes. PyTorch computes with these in float32, and rounds once."""
    return bool(dtype == np.float16 or dtype.isbuiltin == 2)


def _broadcast(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(str(list(shape)) for shape in shapes)
        raise RuntimeError(f"shapes {listed} do not broadcast together") from None


def _line_up(
    td: D, operation: Operation, others: tuple[Any, ...]
) -> tuple[D, list[_core.Dict], Callable[..., Any]]:
    """The dict and the other dicts at one batch size, and the call for each set of leaves."""
    operands = [_operand(other) for other in others]
    shapes = {tuple(it.shape) for it in operands if hasattr(it, "shape")} - {(), td._shape}
    if not td._shape:
        shapes = {it._shape for it in operands if isinstance(it, _core.Dict)} - {()}
    expanded = td._expand(_broadcast(td._shape, *shapes)) if shapes else td
    dicts = []
    for position, operand in enumerate(operands):
        if is_array(operand) and operand.ndim and expanded._shape:
            operands[position] = operand = _spread(expanded, operand)
        if isinstance(operand, _core.Dict):
            check_same_keys(expanded, operand)
            as_it_is = operand._shape in ((), expanded._shape)
            dicts.append(operand if as_it_is else operand._expand(expanded._shape))

    def with_constants(_: Any, leaf: Any, *theirs: Any) -> Any:
        rest = iter(theirs)
        return operation(
            leaf, *(next(rest) if isinstance(it, _core.Dict) else it for it in operands)
        )

    return expanded, dicts, with_constants


def _operand(value: Any) -> Any:
    if not is_operand(value):
        raise TypeError(f"cannot combine a tensordict with {type(value).__name__}")
    if is_array(value):
        return NUMPY.as_leaf(value)
    return value if isinstance(value, int | float | complex | np.generic) else as_dict(value)


def _spread(td: D, array: Any) -> D:
    """A dict like `td` whose leaves are `array`, laid along the batch dims."""
    array = np.broadcast_to(array, td._shape)
    if td._kind == _core.LAZY_STACK:
        slices = np.moveaxis(array, td._stack_dim, 0)
        members = zip(members_of(td), slices, strict=True)
        return restacked(td, (_spread(member, part[...]) for member, part in members))
    spread: D = new_dict(td._shape)
    for key in td._keys():
        kind, _, shape, _ = td._describe(key)
        padded = array.reshape(td._shape + (1,) * (len(shape) - len(td._shape)))
        if kind != _core.NON_TENSOR:
            put(spread, key, _spread(td._get(key), padded) if kind == _core.NESTED else padded)
    return spread


def combine(td: D, operation: Operation, others: tuple[Any, ...], default: Any = None) -> D:
    if default is not None and len(others) == 1 and not is_array(others[0]):
        return _combine_unlike(td, operation, _operand(others[0]), default)
    expanded, dicts, call = _line_up(td, operation, others)
    result: D = Walk(call).over(expanded, dicts)
    return result


def _combine_unlike(td: D, operation: Operation, other: Any, default: Any) -> D:
    """`default` stands in for missing leaves; or with "intersection" those are left out."""
    if not isinstance(other, _core.Dict):
        return combine(td, operation, (other,))
    absent = object()
    only_shared = isinstance(default, str) and default == "intersection"

    def of_mine(_: Any, mine: Any, theirs: Any) -> Any:
        if theirs is absent:
            return None if only_shared else operation(mine, default)
        return operation(mine, theirs)

    def of_theirs(_: Any, theirs: Any, mine: Any) -> Any:
        return operation(default, theirs) if mine is absent else None

    result: D = Walk(of_mine, absent).over(td, [other])
    if (
        not only_shared
        and (rest := Walk(of_theirs, absent, True).over(other, [td], None)) is not None
    ):
        rest._bind_all(result)  # so that our non-tensor entries win
        result._bind_all(on_device_of(td, rest))
    return result


def combine_(td: D, operation: Operation, others: tuple[Any, ...]) -> D:
    """`operation` works in place. It is tried on every set of leaves before it changes any."""
    if not gives_views(td):
        td._write_all(combine_(td._clone(None), operation, others))
        return td
    expanded, dicts, call = _line_up(td, operation, others)
    if expanded._shape != td._shape:
        raise RuntimeError(
            f"cannot write batch size {list(expanded._shape)} into {list(td._shape)}"
        )
    _check_writable(td)
    groups: list[tuple[Any, ...]] = []
    Walk(lambda _, *leaves: groups.append(leaves)).over(td, dicts)
    tried = set()
    for leaves in groups:
        case = tuple((leaf.dtype, leaf.shape) for leaf in leaves)
        if case not in tried:
            tried.add(case)
            _dry_run(call, leaves)
    for leaves in groups:
        call(None, *leaves)
    return td


def _dry_run(call: Callable[..., Any], leaves: tuple[Any, ...]) -> None:
    shapes = [tuple(leaf.shape) for leaf in leaves]
    if _broadcast(*shapes) != shapes[0]:
        raise RuntimeError(f"cannot write shape {list(shapes[-1])} into {list(shapes[0])}")
    # With no elements it costs nothing, and still has the dtypes and shapes checked.
    empty = np.empty((0, *shapes[0]), leaves[0].dtype)
    call(None, empty, *leaves[1:])


def _check_writable(td: _core.Dict) -> None:
    if td._kind == _core.LAZY_STACK:
        for member in members_of(td):
            _check_writable(member)
        return
    for key in td._keys():
        kind = td._kind_at(key)
        if kind == _core.NESTED:
            _check_writable(td._get(key))
        elif kind == _core.LEAF:
            leaf = td._get_tensor(key)
            dims = zip(leaf.shape, leaf.strides, strict=True)
            if leaf.read_only or any(n > 1 and not step for n, step in dims):
                raise RuntimeError(f"key {key!r}: the leaf is read-only or expanded; clone it")


def elementwise(td: D, operation: Operation, others: tuple[Any, ...], default: Any) -> D:
    """combine(), with a result that is locked if `td` is."""
    return locked_alike(td, combine(td, operation, others, default))
