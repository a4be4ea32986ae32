"""Storages whose memory the library knows of.

PyTorch moves a storage when it is shared or sent. It asks the storage's Python object first, so a
subclass can answer for one storage and leave all others alone.
"""

from __future__ import annotations

import weakref
from multiprocessing import reduction
from typing import Any, ClassVar

import torch
from torch.multiprocessing.reductions import reduce_storage

from pytdict import _core
from pytdict._base.ipc_handles import open_ipc_handle, pack_ipc_handle
from pytdict._device.streams import current_stream

_from_capsule = torch._C._from_dlpack  # the public wrapper costs as much again


class Hold:
    """While this lives, the library points into the storage, which therefore may not move."""

    alive: ClassVar[weakref.WeakSet[Hold]] = weakref.WeakSet()  # those that a storage knows of

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.storage = storage


class Storage(torch.UntypedStorage):
    """Existing storages are given this class; none is made with it."""

    tensor: _core.Tensor | None = None  # the library's memory that it is
    hold: weakref.ref[Hold] | None = None
    path: str | None = None  # of a leaf in a memmap directory
    earlier: list[torch.UntypedStorage]  # shorter ones over the same memory, from before it grew

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:  # as for clone()
        return torch.UntypedStorage(*args, **kwargs)

    @property
    def filename(self) -> str | None:
        return self.path or super().filename

    def is_shared(self) -> bool:
        return self.tensor.shared if self.tensor else bool(super().is_shared())

    def share_memory_(self) -> Storage:
        if not self.is_shared():
            super().share_memory_()
        return self

    def _share_fd_cpu_(self, *args: Any, **kwargs: Any) -> Any:
        self._leave()
        return super()._share_fd_cpu_(*args, **kwargs)

    def _share_filename_cpu_(self, *args: Any, **kwargs: Any) -> Any:
        self._leave()
        return super()._share_filename_cpu_(*args, **kwargs)

    def _share_cuda_(self, *args: Any, **kwargs: Any) -> Any:
        """PyTorch can send only its own allocations, so the library's go by value."""
        return self.clone()._share_cuda_(*args, **kwargs)

    def _leave(self) -> None:
        check_may_move(self)
        self.tensor = self.path = None


def library_tensor(storage: torch.UntypedStorage) -> _core.Tensor | None:
    return storage.tensor if type(storage) is Storage else None


def mark(storage: torch.UntypedStorage, tensor: _core.Tensor) -> None:
    storage.__class__ = Storage
    storage.tensor = tensor


def set_path(storage: torch.UntypedStorage, path: str) -> None:
    storage.__class__ = Storage
    storage.path = path


def is_held(storage: torch.UntypedStorage) -> bool:
    if type(storage) is not Storage or not storage.hold:
        return False
    _core.run_deferred_releases()  # an extension may have let go since the last call
    return storage.hold() is not None


def check_may_move(storage: torch.UntypedStorage) -> None:
    if is_held(storage):
        raise RuntimeError(
            "the tensor cannot move to shared memory, or elsewhere, while a NumPy dict, cache, "
            "bag, ledger, transfer or extension is using it; move it before that, or clone() it"
        )


def hold(tensor: torch.Tensor) -> Hold:
    """Keep a storage on the host from moving. On a GPU, nothing can stop a resize."""
    storage = tensor.untyped_storage()
    if not tensor.is_cpu or storage.is_shared():
        return Hold(storage)
    if storage.resizable():
        # numpy() is the one public call that forbids resizing.
        torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()
    storage.__class__ = Storage
    held: Hold = (storage.hold and storage.hold()) or Hold(storage)
    storage.hold = weakref.ref(held)
    Hold.alive.add(held)
    return held


def in_storage_of(owner: torch.Tensor, value: Any) -> Any:
    """`value`, which is over the array of `owner`, as a view of the owner's storage.

    A tensor over the array would keep both alive, and each round trip would lengthen that chain.
    """
    storage = owner.untyped_storage()
    if not isinstance(value, torch.Tensor) or not value.is_cpu:
        return value
    offset = value.data_ptr() - storage.data_ptr()
    if not 0 <= offset < storage.nbytes() or offset % value.itemsize:
        return value
    return value.new_empty(0).set_(storage, offset // value.itemsize, value.shape, value.stride())


def bare_storage(tensor: _core.Tensor) -> Any:
    """An unmarked storage over writable host memory."""
    return _from_capsule(tensor.__dlpack__()).untyped_storage()


def to_torch(tensor: _core.Tensor, is_marked: bool = False) -> Any:
    """A torch tensor over the same memory. BufferError if PyTorch cannot be trusted with that.

    Its storage is marked as the library's, unless that is only heap memory and not `is_marked`.
    """
    if tensor.on_gpu:
        # The current stream waits for the library's transfers. DLPack calls the default one None.
        leaf = _from_capsule(tensor.__dlpack__(stream=current_stream(tensor.device) or None))
    else:
        leaf = _from_capsule(tensor.__dlpack__())
    if is_marked or tensor.backing != _core.HEAP or tensor.read_only:
        mark(leaf.untyped_storage(), tensor)
    return leaf


def _reduce(storage: Storage) -> Any:
    """Send the library's shared memory as an IPC handle, and leave any other to PyTorch."""
    tensor = storage.tensor
    if not tensor or not (tensor.shared or tensor.read_only):
        return reduce_storage(storage)
    holder = _core.Dict()
    holder._begin_dense(())
    holder._bind("", tensor)
    return _rebuild, pack_ipc_handle(holder)


def _rebuild(ipc_handle: bytes, descriptors: list[Any]) -> Any:
    return to_torch(open_ipc_handle(ipc_handle, descriptors)._get_tensor("")).untyped_storage()


reduction.register(Storage, _reduce)
