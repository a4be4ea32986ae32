"""Making one dict from several: stack, cat and where."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from pytdict import _core
from pytdict._backend.arrays import NUMPY, is_array, on_host, to_number
from pytdict._device.places import Device, device_name
from pytdict._dict.base import D, new_stack
from pytdict._dict.entries import as_dict
from pytdict._dict.keys import leaf_keys
from pytdict._dict.lazy_stacks import members_of, restacked
from pytdict._dict.placement import sent_to
from pytdict._dict.shapes import checked_dim
from pytdict._errors import retyped


def into(td: D, out: D | None) -> D:
    """Return `td`, or copy it into `out` and return that."""
    if out is None:
        return td
    if out._shape != td._shape:
        raise RuntimeError(f"out has batch size {list(out._shape)}, not {list(td._shape)}")
    out._write_all_at(td, (), True)
    return out


def as_dicts(parts: Iterable[Any], device: Device = None) -> tuple[_core.Dict, ...]:
    dicts = tuple(p if isinstance(p, _core.Dict) else as_dict(p) for p in parts)
    if not dicts:
        raise RuntimeError("there are no tensordicts to join")
    if device is not None:
        dicts = tuple(sent_to(part, device_name(device)) for part in dicts)
    return dicts


def stack(input: Iterable[Any], dim: int = 0, *, out: Any = None) -> Any:
    parts = as_dicts(input)
    try:
        if out is not None and len({frozenset(leaf_keys(part)) for part in parts}) == 1:
            return into(new_stack(parts, dim), out)
        if _are_like_stacks(parts):
            return into(_join_members(parts, dim, True), out)
        return into(parts[0]._join(parts, dim, True), out)
    except KeyError as error:
        raise retyped(error, RuntimeError) from None


def cat(input: Iterable[Any], dim: int = 0, *, out: Any = None) -> Any:
    parts = as_dicts(input)
    first = parts[0]
    try:
        dim = checked_dim(first, dim)
    except IndexError as error:
        raise retyped(error, RuntimeError) from None
    if dim == first._stack_dim and all(part._stack_dim == dim for part in parts):
        members = [member for part in parts for member in members_of(part)]
        return into(restacked(first, members)._clone(None), out)
    if _are_like_stacks(parts):
        return into(_join_members(parts, dim, False), out)
    return into(first._join(parts, dim, False), out)


def _join_members(stacks: Sequence[_core.Dict], dim: int, along_new_dim: bool) -> Any:
    """Lazy stacks are joined member by member, since their members may differ."""
    first = stacks[0]
    if along_new_dim:
        dim = checked_dim(first._unsqueeze(dim), dim)
    before = dim <= first._stack_dim
    join = stack if along_new_dim else cat
    groups = zip(*(members_of(it) for it in stacks), strict=True)
    members = [join(group, dim - (not before)) for group in groups]
    stack_dim = first._stack_dim + (before and along_new_dim)
    return new_stack(members, stack_dim, first._get_names()[first._stack_dim])


def where(td: D, condition: Any, other: Any, *, out: Any = None, pad: Any = None) -> D:
    """The elements of the dict where `condition` is true, and of `other` elsewhere."""
    mask = np.asarray(on_host(NUMPY.numbers(condition)))
    dims = len(td._shape)
    if mask.ndim < dims:
        mask = mask.reshape(mask.shape + (1,) * (dims - mask.ndim))
    if mask.ndim == dims and all(n in (1, m) for n, m in zip(mask.shape, td._shape, strict=True)):
        mask = np.broadcast_to(mask, td._shape)
    flags = NUMPY.numbers(mask)
    is_number = is_array(other) or isinstance(other, int | float | complex | np.generic)
    if td._kind == _core.LAZY_STACK and mask.shape == td._shape:  # members may differ
        dim, members = td._stack_dim, members_of(td)
        others = [other] * len(members) if is_number else as_dict(other, td._shape)._unbind(dim)
        groups = zip(members, np.moveaxis(mask, dim, 0), others, strict=True)
        return into(restacked(td, (where(m, c, o, pad=pad) for m, c, o in groups)), out)
    if is_number:
        return into(td._where(flags, None, to_number(other)), out)
    padding = () if pad is None else (to_number(pad),)
    return into(td._where(flags, as_dict(other, td._shape), *padding), out)


def _are_like_stacks(parts: Sequence[_core.Dict]) -> bool:
    dim = parts[0]._stack_dim
    return dim >= 0 and all(
        part._stack_dim == dim and part._shape[dim] == parts[0]._shape[dim] for part in parts
    )
