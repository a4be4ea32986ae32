"""Growing a torch dict, or one of its leaves, along dim 0."""

from __future__ import annotations

from typing import Any

from pytdict._backend.tensors import TORCH
from pytdict._torch import handles
from pytdict._torch.devices import detached_handle
from pytdict._torch.moves.storages import following
from pytdict._torch.private_api import access
from pytdict._torch.private_api.classes import TheirDict


def _to_grow(td: Any, part: Any) -> Any:
    if td.is_locked or not isinstance(td, TheirDict):
        raise RuntimeError("only a dense dict that is not locked can grow")
    return detached_handle(part)


def append_(td: Any, key: Any, rows: Any) -> Any:
    """Add `rows` to the end of one leaf, in a dict without batch dims.

    Spare room is kept, so the time for many calls is linear in the rows added.
    """
    handle = _to_grow(td, td.select(key))
    with following(td, key):
        handle.append_(key, TORCH.numbers(rows))
        return td.set(key, TORCH.to_leaf(handle._get_tensor(key), is_marked=True))


def extend_(td: Any, rows: Any) -> Any:
    """Add rows with the same keys to the end of batch dim 0.

    Spare room is kept, so the time for many calls is linear in the rows added.
    """
    handle = _to_grow(td, td)
    with following(td):
        handle.extend_(handles.converted(rows))
        # The leaves are marked, so that the next call finds the room that this one left.
        access.take_contents(td, handles.from_handle(handle, is_marked=True))
    return td
