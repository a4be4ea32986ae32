"""Views and copies with another batch size or memory layout."""

from __future__ import annotations

from typing import Any

from pytdict import _core
from pytdict._device.places import Device, device_name
from pytdict._dict.base import NOT_GIVEN, D, Names, Size, is_foreign, new_dict, set_names, shape_of
from pytdict._dict.entries import as_dict, put
from pytdict._dict.keys import Key
from pytdict._dict.lazy_stacks import members_of, restacked
from pytdict._dict.placement import place_if_empty


def lengths_of(given: tuple[Any, ...], by_keyword: Size | None) -> tuple[int, ...]:
    """From either `f(2, 3)` or `f((2, 3))`."""
    if by_keyword is not None:
        return shape_of(by_keyword)
    return shape_of(given[0] if len(given) == 1 else given)


def checked_dim(td: _core.Dict, dim: int) -> int:
    if not -len(td._shape) <= dim < len(td._shape):
        raise IndexError(f"dim {dim} is out of range for batch size {list(td._shape)}")
    return dim % len(td._shape)


def unless_same(td: D, reshaped: D) -> D:
    """As in tensordict, a change of shape that changes nothing gives the dict itself."""
    return td if reshaped._shape == td._shape else reshaped


def with_dims(td: D, start: int, end: int, lengths: tuple[int, ...]) -> D:
    """Other dims in place of those from `start` to `end`; the rest keep their names."""
    shape, names = td._shape, td._get_names()
    result = td._reshape((*shape[:start], *lengths, *shape[end:]))
    new: list[str | None] = [None] * len(lengths)
    if lengths and end == start + 1:
        new[-1] = names[start]
    if any(names) and result._kind == _core.DENSE:
        set_names(result, [*names[:start], *new, *names[end:]])
    return result


def expand_as(td: D, other: Any) -> D:
    """Like an array's shape; or like a dict's batch size, and each leaf like that dict's."""
    if not isinstance(other, _core.Dict) and not is_foreign(other):
        return td._expand(other.shape)
    other = as_dict(other)
    if td._kind == _core.LAZY_STACK:
        stack = td._expand(other._shape)
        if stack._kind != _core.LAZY_STACK:
            return expand_as(stack, other)
        pairs = zip(members_of(stack), other._unbind(stack._stack_dim), strict=True)
        return restacked(stack, (expand_as(member, part) for member, part in pairs))
    result: D = new_dict(other._shape)
    for key in td._keys():
        kind = td._kind_at(key)
        if kind == _core.NON_TENSOR:
            result._bind_all(td._select((key,), 0)._expand(other._shape))
        elif kind == _core.NESTED:
            result._bind(key, expand_as(td._get(key), other._get(key)))
        else:
            result._bind(key, _expanded_leaf(td, key, other._describe(key)[2]))
    return result


def _expanded_leaf(td: _core.Dict, key: Key, shape: tuple[int, ...]) -> _core.Tensor:
    """Through a dict with no feature dims, since NumPy's own result would be read-only."""
    holder: _core.Dict = new_dict(td._describe(key)[2])
    put(holder, key, td._get_tensor(key) if td._kind == _core.DENSE else td._get(key))
    return holder._expand(shape)._get_tensor(key)


def is_contiguous(td: _core.Dict) -> bool:
    if td._kind != _core.DENSE:
        return False
    tensors = (td._get_tensor(key) for key in td._keys(_core.LEAVES_ONLY))
    return all(tensor.row_major for tensor in tensors) and all(
        is_contiguous(td._get(key)) for key in td._keys() if td._kind_at(key) == _core.NESTED
    )


def contiguous(td: D) -> D:
    """A dense dict of row-major leaves. Those that are so already are not copied."""
    if td._kind != _core.DENSE:
        return td._contiguous(None)
    result, scattered = td._shallow_copy(), []
    for key in td._keys():
        kind = td._kind_at(key)
        if kind == _core.NESTED:
            result._bind(key, contiguous(td._get(key)))
        elif kind == _core.LEAF and not td._get_tensor(key).row_major:
            scattered.append(key)
    result._bind_all(td._select(tuple(scattered), 0)._clone(None))
    return result


def empty(
    td: D,
    recurse: bool = False,
    *,
    batch_size: Size | None = None,
    device: Device = None,
    names: Names | None = NOT_GIVEN,
) -> D:
    """A dict of the same batch size with no leaves; with `recurse`, it has the nested dicts."""
    home = (td._device or "cpu") if device is None else device_name(device)
    if td._kind == _core.LAZY_STACK and batch_size is None:
        members = (empty(member, recurse) for member in members_of(td))
        stack = restacked(td, members)
        if names is not NOT_GIVEN:
            set_names(stack, names)
        return place_if_empty(stack, home)
    if names is NOT_GIVEN:
        names = td._get_names() if batch_size is None else None
    result: D = new_dict(td._shape if batch_size is None else shape_of(batch_size), names)
    for key in td._keys() if recurse else ():
        if td._kind_at(key) == _core.NESTED:
            result._bind(key, empty(td._get(key), True, batch_size=batch_size))
    return place_if_empty(result, home)
