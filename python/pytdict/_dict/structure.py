"""Changing the keys or the batch size, and the checks that come first."""

from __future__ import annotations

import contextlib

from pytdict import _core
from pytdict._dict.base import D
from pytdict._dict.keys import Key, leaf_keys, parts_of
from pytdict._dict.lazy_stacks import members_of, restacked
from pytdict._errors import retyped


def check_not_borrowed(td: object) -> None:
    """Before the keys or the memory of a dict change. It serves torch dicts too."""
    if getattr(td, "_is_borrowed", False):
        raise RuntimeError(
            "the dict belongs to a cache or module, so its keys and memory are fixed; "
            "to restore values, use the module's table.update_(), or the cache's load_()"
        )


def become(td: D, other: D, in_place: bool) -> D:
    """Return `other`, or in place give `td` its entries. Call check_can_replace_keys() first."""
    if not in_place:
        return other
    if td._kind == _core.LAZY_STACK:
        for mine, theirs in zip(members_of(td), members_of(other), strict=True):
            become(mine, theirs, True)
        return td
    for key in td._keys():
        td._delete(key)
    td._bind_all(other)
    return td


def check_can_replace_keys(td: _core.Dict) -> None:
    check_unlocked(td)
    if td._kind == _core.SUB_DICT:
        raise RuntimeError("a sub-dict cannot do this in place; do it to the parent")
    for member in members_of(td) if td._kind == _core.LAZY_STACK else ():
        check_can_replace_keys(member)


def check_unlocked(td: _core.Dict) -> None:
    if td._locked:
        raise RuntimeError("the dict is locked; write in place with set_(), or unlock_() it")
    for member in members_of(td) if td._kind == _core.LAZY_STACK else ():
        check_unlocked(member)
    if (parent := td._parent()) is not None:  # a stack, with only some members locked
        check_unlocked(parent)


def locked_alike(td: D, result: D) -> D:
    if td._locked and result is not td:
        result._set_locked(True)
    return result


def delete_wherever(td: _core.Dict, key: Key) -> None:
    if td._kind == _core.LAZY_STACK:
        for member in members_of(td):
            delete_wherever(member, key)
    elif td._kind_at(key):
        td._delete(key)
    elif len(parts := parts_of(key)) > 1 and td._kind_at(parts[0]) == _core.NESTED:
        delete_wherever(td._get(parts[0]), parts[1:])


def flatten_keys(td: D, separator: str = ".", inplace: bool = False) -> D:
    """The same leaves, except that those of nested lazy stacks are copied."""
    if inplace:
        check_can_replace_keys(td)
    if td._kind == _core.LAZY_STACK:
        members = (
            flatten_keys(member._shallow_copy(), separator, inplace) for member in members_of(td)
        )
        return become(td, restacked(td, members), inplace)
    try:
        flat = _flattened(td, separator)
    except FileExistsError as error:
        raise retyped(error, KeyError) from None
    if inplace:  # the keys that stay keep their places
        staying_first = sorted(flat._keys(), key=lambda key: not td._kind_at(key))
        flat = flat._select(tuple(staying_first), 0)
    return become(td, flat, inplace)


def _flattened(td: D, separator: str) -> D:
    if td._kind == _core.SUB_DICT:
        with contextlib.suppress(RuntimeError):  # it has a nested stack
            return td._flatten_keys(separator)
    return _without_stacks(td)._flatten_keys(separator)


def _without_stacks(td: D) -> D:
    if td._kind != _core.DENSE:
        return td._contiguous(None)
    result = td._shallow_copy()
    for key in td._keys():
        if td._kind_at(key) == _core.NESTED:
            result._bind(key, _without_stacks(td._get(key)))
    return result


def unflatten_keys(td: D, separator: str = ".", inplace: bool = False) -> D:
    if inplace:
        check_can_replace_keys(td)
    if td._kind == _core.LAZY_STACK:
        members = (unflatten_keys(member, separator) for member in members_of(td))
        return become(td, restacked(td, members), inplace)
    ordered = td
    if td._kind == _core.DENSE:  # the keys that stay keep their places
        ordered = td._select(tuple(sorted(td._keys(), key=lambda key: separator in key)), 0)
    try:
        return become(td, ordered._unflatten_keys(separator), inplace)
    except FileExistsError as error:
        raise retyped(error, KeyError) from None


def find_batch_size(td: D, batch_dims: int | None = None) -> D:
    """Take the longest batch size that every entry starts with."""
    shapes = []
    for key in td._keys():
        kind, _, shape, _ = td._describe(key)
        if kind == _core.NESTED and (child := td._get(key))._kind == _core.DENSE:
            shape = find_batch_size(child, batch_dims)._shape
            kind = kind if leaf_keys(child) else _core.NON_TENSOR
        if kind != _core.NON_TENSOR:
            shapes.append(shape)
    common: list[int] = []
    for lengths in zip(*shapes, strict=False):
        if len(set(lengths)) > 1 or len(common) == batch_dims:
            break
        common.append(lengths[0])
    if shapes:
        td._set_shape(common)
    return td
