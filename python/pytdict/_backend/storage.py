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
    earlier: list[torch.UntypedStorage]  # over the start of the same memory; see moves.py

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
    return bool(type(storage) is Storage and storage.hold and storage.hold())


def check_may_move(storage: torch.UntypedStorage) -> None:
    if is_held(storage):
        raise RuntimeError(
            "the tensor cannot move to shared memory, or elsewhere, while a NumPy dict, cache, "
            "bag, ledger or transfer is using it; move it before that, or clone() it"
        )


def hold(tensor: torch.Tensor) -> Hold:
    """Nothing can stop a resize on a GPU, and sharing leaves the memory there where it is."""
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
    """A tensor over the array of `owner` keeps both alive. Over its storage, it starts no chain."""
    storage = owner.untyped_storage()
    if not isinstance(value, torch.Tensor) or not value.is_cpu:
        return value
    offset = value.data_ptr() - storage.data_ptr()
    if not 0 <= offset < storage.nbytes() or offset % value.itemsize:
        return value
    return value.new_empty(0).set_(storage, offset // value.itemsize, value.shape, value.stride())


def _reduce(storage: Storage) -> Any:
    from pytdict._dict.classes import TensorDict

    tensor = storage.tensor
    if tensor and (tensor.shared or tensor.read_only):
        from pytdict._dict.pickling import pack_handle

        return _rebuild, pack_handle(TensorDict({"": tensor}))
    return reduce_storage(storage)


def _rebuild(parcel: bytes, descriptors: list[Any]) -> Any:
    from pytdict._backend.tensors import lend
    from pytdict._dict.pickling import open_handle

    return lend(open_handle(parcel, descriptors)._get_tensor("")).untyped_storage()


reduction.register(Storage, _reduce)
