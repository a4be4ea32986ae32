"""Copies of a ring's rows for TorchRL's checkpoints, made a chunk at a time."""

from __future__ import annotations

import mmap
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import replay_buffers as theirs

from pytdict._torch.private_api.classes import THEIRS, recast
from pytdict._torchrl.replay.ring import Ring

_MAP_NORESERVE = 0x4000  # which Python names from 3.13 on
_COUNTERS = ("_len_value", "_last_cursor_index_value", "_last_cursor")


def _every_position(ring: Ring) -> Any:
    row = recast(ring.new_rows(1).zero_(), THEIRS)
    return row[0].expand(ring.capacity, *row.shape[1:])


def _fill(out: Any, ring: Ring, size: int) -> Any:
    for part in ring.chunks(0, size):
        out[part] = ring.read(np.arange(part.start, part.stop))[0]
    return out


def _unreserved_like(leaf: Any) -> Any:
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    memory = mmap.mmap(-1, leaf.nbytes + leaf.itemsize, flags)
    return torch.frombuffer(memory, dtype=leaf.dtype)[:-1].view(leaf.shape)


def in_memory(ring: Ring) -> Any:
    """Only the rows take memory, where to read the holes of a segment would fill them."""
    return _fill(_every_position(ring).apply(_unreserved_like), ring, len(ring))


def counters(capacity: int, size: int, last_cursor: int | None) -> dict[str, Any]:
    """The attributes in which TorchRL's storages keep these."""
    storage = theirs.LazyTensorStorage(capacity)
    storage._len = size
    storage._set_last_cursor(last_cursor)
    return {name: vars(storage)[name] for name in _COUNTERS}


def is_plain(checkpointer: Any) -> bool:
    is_default = type(checkpointer) is theirs.TensorStorageCheckpointer
    return is_default and not checkpointer._save_hooks and not checkpointer._load_hooks


def dump(ring: Ring, checkpointer: Any, path: Any) -> None:
    size = len(ring)
    files = _fill(_every_position(ring).memmap_like(path, existsok=True), ring, size)
    storage = theirs.TensorStorage(files)
    vars(storage).update(counters(ring.capacity, size, (ring.next_id - 1) % ring.capacity))
    checkpointer.dumps(storage, path)


def from_state_dict(state_dict: Any, capacity: int) -> Any:
    """One of TorchRL's storages, over the same tensors."""
    rows = state_dict["_storage"]
    if not state_dict["initialized"]:
        return theirs.LazyTensorStorage(capacity)
    if isinstance(rows, dict):
        rows = TensorDict().load_state_dict(rows, strict=False, assign=True)
    storage = theirs.TensorStorage(rows)
    storage._len = state_dict["_len"]
    return storage
