"""Whether a ledger is the last holder of a payload that came from NumPy or PyTorch.

The library counts the references to its own memory, but for an array's it has to ask the owner.
Each borrowed payload holds one reference to that owner, so any further one is the caller's.
"""

from __future__ import annotations

import gc
import sys
import weakref
from collections import Counter
from typing import Any

import numpy as np

from pytdict import _core
from pytdict._backend.arrays import Backend
from pytdict._backend.from_torch import is_torch_tensor, refuse_grad

# By the address of a payload: the array or torch storage that owns its memory.
_owners: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def borrow(payload: Any, backend: Backend) -> _core.Tensor:
    """The payload as the library's tensor, which holds a new view and not the caller's object."""
    if is_torch_tensor(payload):
        refuse_grad(payload)
        tensor = backend.to_keep(payload.data)
        _owners[payload.data_ptr()] = payload.untyped_storage()
        return tensor
    if type(payload) is np.ndarray:
        view = payload.view()
        if isinstance(view.base, np.ndarray) and view.base.base is None:
            _owners[view.ctypes.data] = view.base
        return backend.to_keep(view)
    tensor = backend.to_keep(payload)
    is_literal = isinstance(payload, list | tuple | range | int | float | complex | np.generic)
    return tensor.clone(None) if is_literal else tensor


def _references(address: int) -> int:
    if isinstance(_owners[address], np.ndarray):
        return sys.getrefcount(_owners[address]) - 1  # the argument is one
    count: int = sys.modules["torch"]._C._storage_Use_Count(_owners[address]._cdata)
    return count - 1  # the storage's Python object is one


def _are_unreachable(moving: dict[int, int], ledger: _core.Ledger) -> bool:
    if not all(address in _owners for address in moving.values()):
        return False
    if not (shared := [address for address in moving.values() if _references(address) > 1]):
        return True
    ours = Counter(id(_owners.get(address)) for address in ledger.borrowed(False).values())
    return all(_references(address) <= ours[id(_owners[address])] for address in shared)


def check_unreachable(moving: dict[int, int], ledger: _core.Ledger) -> None:
    """Refuse to move borrowed payloads whose memory the caller can still reach."""
    if not moving or _are_unreachable(moving, ledger):
        return
    gc.collect()
    if not _are_unreachable(moving, ledger):
        raise RuntimeError(
            "the payload cannot move, since it shares its memory with an array or tensor that "
            "would not follow; delete that, or give it its own: t.reset_payload(t.clone())"
        )
