"""Taking a torch tensor's memory, in either flavour. PyTorch has been imported by then."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

from pytdict import _core

_SHARING_METHODS = ("_share_fd_cpu_", "_share_filename_cpu_")


def refuse_grad(value: Any) -> None:
    if getattr(value, "requires_grad", False):
        raise RuntimeError(
            "the tensor requires grad, and pytdict has no autograd; pass tensor.detach()"
        )


def from_torch(value: Any, to_keep: bool) -> _core.Tensor:
    if value.requires_grad or not (value.is_cpu or value.is_cuda):
        refuse_grad(value)
        raise RuntimeError(f"the tensor is on {value.device}; leaves are on the CPU or CUDA")
    if value.is_conj() or value.is_neg():
        value = value.resolve_conj().resolve_neg()
    try:
        # A capsule holds the tensor, whose owner may give it other storage, as Module.half() does.
        capsule = sys.modules["torch"].utils.dlpack.to_dlpack(value.data if to_keep else value)
        storage = value.untyped_storage() if to_keep else None
    except (BufferError, RuntimeError) as error:
        raise TypeError(f"a leaf is a dense tensor of numbers: {error}") from None
    if storage is None:
        return _core.from_dlpack(capsule)
    # Nothing can stop a resize on a GPU, and sharing leaves the memory there where it is.
    if not storage.__dict__.get("_has_leaves") and value.is_cpu:
        _hold_still(value, storage)
    return _core.from_dlpack(capsule, storage.data_ptr())


def _hold_still(tensor: Any, storage: Any) -> None:
    """DLPack keeps a storage alive, but resizing or sharing that frees the memory all the same."""
    _guard_sharing()
    storage._has_leaves = True
    if storage.resizable():
        # numpy() is the one public call that forbids resizing.
        with contextlib.suppress(TypeError):
            tensor.numpy()
            return
        _bytes_of(storage).numpy()


def _bytes_of(storage: Any) -> Any:
    torch = sys.modules["torch"]
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)


def _keeping_memory(share: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(share)
    def share_and_keep(storage: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(storage, "_has_leaves", False) and storage.nbytes() and not storage.is_shared():
            # The storage is left with an alias to copy from and drop, and this owns the memory.
            keeper = sys.modules["torch"].from_dlpack(_bytes_of(storage)).untyped_storage()
            storage._swap_data_ptr_(keeper)
            storage._memory_of_leaves = keeper
        return share(storage, *args, **kwargs)

    return share_and_keep


@functools.cache
def _guard_sharing() -> None:
    """Multiprocessing shares any tensor that it sends, so this happens to unsuspecting programs."""
    storages = sys.modules["torch"].UntypedStorage
    if all(hasattr(storages, name) for name in (*_SHARING_METHODS, "_swap_data_ptr_")):
        for name in _SHARING_METHODS:
            setattr(storages, name, _keeping_memory(getattr(storages, name)))
