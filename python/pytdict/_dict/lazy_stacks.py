"""Working with the members of a lazy stack."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from pytdict import _core
from pytdict._dict.base import D, new_stack


def members_of(td: D) -> list[D]:
    return [td._member(i) for i in range(td._shape[td._stack_dim])]


def for_each_member(td: _core.Dict, other: Any) -> Sequence[Any]:
    """`other` cut along the stack dim; or whole each time, if it lacks the batch dims."""
    count = td._shape[td._stack_dim]
    if not isinstance(other, _core.Dict):
        return [other] * count
    if len(other._shape) < len(td._shape) and other._kind == _core.DENSE:
        other = other._shallow_copy()
        try:
            other._set_shape(td._shape)
        except RuntimeError:
            return [other] * count
    parts: Sequence[Any] = other._unbind(td._stack_dim)
    return parts


def has_exclusive_keys(td: _core.Dict) -> bool:
    if td._kind != _core.LAZY_STACK:
        return False
    count, members = len(td._keys()), members_of(td)
    return any(len(it._keys()) > count or has_exclusive_keys(it) for it in members)


def has_uneven_stack(td: _core.Dict) -> bool:
    """has_exclusive_keys(), for stacks and keys at any depth."""
    if not td._has_stack():
        return False
    if td._kind != _core.LAZY_STACK:
        nested = (td._get(key) for key in td._keys() if td._kind_at(key) == _core.NESTED)
        return any(has_uneven_stack(child) for child in nested)
    common = len(td._keys(_core.INCLUDE_NESTED))
    return any(
        len(member._keys(_core.INCLUDE_NESTED)) > common or has_uneven_stack(member)
        for member in members_of(td)
    )


def restacked(td: D, members: Iterable[Any]) -> D:
    """A stack of other members, along the same dim."""
    stack: D = new_stack(members, td._stack_dim, td._get_names()[td._stack_dim])
    return stack


def check_can_join(td: _core.Dict, members: Iterable[_core.Dict]) -> None:
    """Raise unless the stack can take all the members, before any is added."""
    dim = td._stack_dim
    ours = td._shape[:dim] + td._shape[dim + 1 :]
    for shape in (member._shape for member in members):
        pairs = zip(ours, shape, strict=False)
        if len(shape) != len(ours) or any(n not in (-1, m) for n, m in pairs):
            raise ValueError(
                f"cannot add batch size {list(shape)} to a stack of batch sizes {list(ours)}"
            )
