"""Taking a torch tensor's memory. PyTorch has been imported by then."""

from __future__ import annotations

import functools
import sys
from typing import Any

from pytdict import _core


def is_torch_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def refuse_grad(value: Any) -> None:
    if getattr(value, "requires_grad", False):
        raise RuntimeError("the tensor requires grad, which would be lost; pass tensor.detach()")


def bump_versions(*values: object) -> None:
    """Tell autograd that the library has written to those that are torch tensors."""
    if tensors := list(filter(is_torch_tensor, values)):
        sys.modules["torch"].autograd.graph.increment_version(tensors)


@functools.cache
def _storages() -> Any:
    from pytdict._backend import storage

    return storage


def from_torch(value: Any, to_keep: bool) -> _core.Tensor:
    """The library's tensor over the same memory: with `to_keep` for good, or else for one call."""
    torch = sys.modules["torch"]
    if type(value) is not torch.Tensor:
        refuse_grad(value)
        if value.is_nested or type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise TypeError(f"a leaf is a dense tensor of numbers, not a {type(value).__name__}")
        value = value.as_subclass(torch.Tensor)
    if value.requires_grad or not (value.is_cpu or value.is_cuda):
        refuse_grad(value)
        raise RuntimeError(f"the tensor is on {value.device}; leaves are on the CPU or CUDA")
    if value.is_conj() or value.is_neg():
        value = value.resolve_conj().resolve_neg()
    try:
        capsule = torch.utils.dlpack.to_dlpack(value)
        storage = value.untyped_storage()
    except (BufferError, RuntimeError) as error:
        raise TypeError(f"a leaf is a dense tensor of numbers: {error}") from None
    storages = _storages()
    # The storage is kept too, as its tensor may be given another, which Module.half() does.
    owner = storages.library_tensor(storage) or (storages.hold(value) if to_keep else storage)
    return _core.from_dlpack(capsule, owner)
