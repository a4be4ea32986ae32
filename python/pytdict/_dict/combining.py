"""Lining up the leaves of dicts, arrays and numbers, and calling an operation on each set."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np

from pytdict import _core
from pytdict._backend.arrays import is_array
from pytdict._dict.entries import is_foreign
from pytdict._dict.walking import Applying, Walk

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


class Combining(Applying):
    def _line_up(
        self, operation: Operation, others: tuple[Any, ...], default: Any
    ) -> tuple[Self, list[Self], Callable[..., Any]]:
        """This dict and the other dicts at one batch size, and the call for each set of leaves."""
        operands = [self._operand(other) for other in others]
        shapes = {tuple(it.shape) for it in operands if hasattr(it, "shape")} - {(), self._shape}
        if not self._shape:
            shapes = {it._shape for it in operands if isinstance(it, _core.Dict)} - {()}
        td = self._expand(_broadcast(self._shape, *shapes)) if shapes else self
        dicts = []
        for position, operand in enumerate(operands):
            if is_array(operand) and operand.ndim and td._shape:
                operands[position] = operand = td._spread(operand)
            if isinstance(operand, Combining):
                if default is None:
                    td._check_same_keys(operand)
                as_it_is = operand._shape in ((), td._shape)
                dicts.append(operand if as_it_is else operand._expand(td._shape))

        def with_constants(_: Any, leaf: Any, *theirs: Any) -> Any:
            rest = iter(theirs)
            return operation(
                leaf, *(next(rest) if isinstance(it, _core.Dict) else it for it in operands)
            )

        return td, dicts, with_constants  # type: ignore[return-value]

    def _operand(self, value: Any) -> Any:
        if not is_operand(value):
            raise TypeError(f"cannot combine a tensordict with {type(value).__name__}")
        if is_array(value):
            return self._leaves.as_leaf(value)
        return (
            value if isinstance(value, int | float | complex | np.generic) else self._as_dict(value)
        )

    def _spread(self, array: Any) -> Self:
        """A dict like this one whose leaves are `array`, laid along the batch dims."""
        array = np.broadcast_to(array, self._shape)
        if self._kind == _core.LAZY_STACK:
            slices = np.moveaxis(array, self._stack_dim, 0)
            members = zip(self._members(), slices, strict=True)
            return self._restacked(member._spread(part[...]) for member, part in members)
        spread = self._new(self._shape)
        for key in self._keys():
            kind, _, shape, _ = self._describe(key)
            padded = array.reshape(self._shape + (1,) * (len(shape) - self.dim()))
            if kind != _core.NON_TENSOR:
                spread._put(key, self._get(key)._spread(padded) if kind == _core.NESTED else padded)
        return spread

    def _check_same_keys(self, other: Combining) -> None:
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
        if not isinstance(other, Combining):
            return self._combine(operation, (other,))
        absent = object()
        only_shared = isinstance(default, str) and default == "intersection"

        def of_mine(_: Any, mine: Any, theirs: Any) -> Any:
            if theirs is absent:
                return None if only_shared else operation(mine, default)
            return operation(mine, theirs)

        def of_theirs(_: Any, theirs: Any, mine: Any) -> Any:
            return operation(default, theirs) if mine is absent else None

        result: Self = Walk(of_mine, absent).over(self, [other])
        if (
            not only_shared
            and (rest := Walk(of_theirs, absent, True).over(other, [self], None)) is not None
        ):
            rest._bind_all(result)  # so that our non-tensor entries win
            result._bind_all(self._brought_here(rest))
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
        empty = np.empty((0, *shapes[0]), leaves[0].dtype)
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
