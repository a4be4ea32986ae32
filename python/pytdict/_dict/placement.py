"""Which device the leaves are on, copies to another, and pinning."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from typing import Any

from pytdict import _core
from pytdict._backend.arrays import is_array
from pytdict._device.places import Device, device_name, is_gpu, place, place_on
from pytdict._device.streams import Transfer, keep_until_done, stream_address
from pytdict._dict.base import D, new_dict
from pytdict._dict.entries import as_dict, put, shape_at
from pytdict._dict.keys import Key, leaf_keys
from pytdict._dict.lazy_stacks import members_of


def has_leaves(td: _core.Dict) -> bool:
    if td._kind == _core.LAZY_STACK:
        return any(has_leaves(member) for member in members_of(td))
    return bool(td._bytes or leaf_keys(td))


def gpu_of(td: _core.Dict) -> str | None:
    """A GPU that some leaf is on."""
    if (name := td._device) is not None:
        return name if is_gpu(name) else None
    pieces = _pieces(td, lambda it: it._device is None)
    return next(filter(is_gpu, (piece._device for piece in pieces)), None)


def _pieces(td: D, is_mixed: Callable[[D], bool]) -> Iterator[D]:
    """The dict itself, or if it is mixed its members and entries, split until none is."""
    if not is_mixed(td):
        yield td
        return
    if td._kind == _core.LAZY_STACK:
        for member in members_of(td):
            yield from _pieces(member, is_mixed)
        return
    for key in td._keys():
        if td._kind_at(key) == _core.NESTED:
            yield from _pieces(td._get(key), is_mixed)
        else:
            yield td._select((key,), 0)


def place_if_empty(td: D, device: str) -> D:
    """Put a dict without leaves on a device, where those that it is given will go."""
    if device != "cpu" and not has_leaves(td):
        td._move(place_on(device))
    return td


def sent_to(td: D, device: str, non_blocking: bool = False) -> D:
    """The leaves that are elsewhere go in one copy. If there are none, this is `td`."""
    home = td._device
    if home is None and _has_dense_tree(td):
        return _with_misplaced_sent_to(td, device, non_blocking)
    if home != device:
        return _copied_to(td, device, non_blocking)
    if device == "cpu" or not td._has_unplaced_dict():
        return td
    result = td._shallow_copy()
    for key in td._keys():
        if td._kind_at(key) == _core.NESTED:
            result._bind(key, sent_to(td._get(key), device))
    return result


def _branch_ends(td: _core.Dict) -> Iterator[tuple[Key, str | None]]:
    """The key and device of each leaf, non-tensor entry, and nested dict without leaves."""
    for key in td._keys():
        if (kind := td._kind_at(key)) != _core.NESTED:
            yield key, td._get_tensor(key).device if kind == _core.LEAF else None
            continue
        child = td._get(key)
        inner = [((key, rest), device) for rest, device in _branch_ends(child)]
        yield from inner if any(device for _, device in inner) else [(key, child._device)]


def _with_misplaced_sent_to(td: D, device: str, non_blocking: bool) -> D:
    ends = dict(_branch_ends(td))
    misplaced = tuple(key for key, found in ends.items() if found not in (None, device))
    moved = _copied_to(td._select(misplaced, 0), device, non_blocking)
    # Selecting makes the inner dicts anew, so they forget any device that they were made on.
    result = td._select(tuple(ends), 0)
    for key in misplaced:
        is_leaf = moved._kind_at(key) == _core.LEAF
        result._bind(key, moved._get_tensor(key) if is_leaf else moved._get(key))
    return result


def _has_dense_tree(td: _core.Dict) -> bool:
    nested = (td._get(key) for key in td._keys() if td._kind_at(key) == _core.NESTED)
    return td._kind == _core.DENSE and all(_has_dense_tree(child) for child in nested)


def _copied_to(td: D, device: str, non_blocking: bool) -> D:
    return start_clone(td, device)[0] if non_blocking else td._clone(place_on(device))


def on_device_of(td: D, other: D, non_blocking: bool = False) -> D:
    """`other` on the dict's device. A dict on the CPU, like a mixed one, takes anything."""
    home = td._device if td._is_on_device() else None
    return other if home is None else sent_to(other, home, non_blocking)


def entry_on_device_of(td: _core.Dict, key: Key, item: Any, non_blocking: bool) -> Any:
    """`item`, or a copy of it on the dict's device."""
    if isinstance(item, _core.Dict):
        return on_device_of(td, as_dict(item), non_blocking)
    shape = shape_at(td, key)
    holder = new_dict(() if is_array(item) or -1 in shape else shape)
    put(holder, "item", item)
    kind = holder._kind_at("item")
    if kind == _core.NON_TENSOR:
        return item
    holder = on_device_of(td, holder, non_blocking)
    return holder._get_tensor("item") if kind == _core.LEAF else holder._get("item")


def start_clone(td: D, device: Device = None, *, stream: Any = None) -> tuple[D, Transfer]:
    """Start a copy on `stream`, or the current one. From a GPU to the CPU, it is pinned."""
    name = td._device if device is None else device_name(device)
    if name is None:
        raise RuntimeError("the leaves are on several devices; name one for the copy")
    gpu = name if is_gpu(name) else gpu_of(td)
    where = place(_core.PINNED) if gpu and name == "cpu" else place_on(name)
    copy, transfer = _core.clone_async(td, where, stream_address(stream, gpu))
    keep_until_done(transfer, td)
    return copy, Transfer(transfer, gpu)


def start_copy(td: _core.Dict, source: Any, *, stream: Any = None) -> Transfer:
    """Start copy_() on `stream`, or the current one. Every key of `source` must be here."""
    source = as_dict(source)
    gpu = gpu_of(td) or gpu_of(source)
    transfer = _core.copy_async(td, source, stream_address(stream, gpu))
    keep_until_done(transfer, source)
    return Transfer(transfer, gpu)


def warn_unless_pinned(td: D) -> D:
    if td._bytes and not td._pinned:
        reason = _core.memory_info("cpu")[-1]
        warnings.warn(f"the memory is usable, but not pinned: {reason}", RuntimeWarning, 3)
    return td


def is_shared_in_part(td: _core.Dict) -> bool:
    pieces = _pieces(td, lambda it: it._backing == _core.MIXED)
    return any(piece._backing == _core.SHM for piece in pieces)
