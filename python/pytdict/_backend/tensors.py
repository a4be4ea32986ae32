"""The PyTorch backend: the library's memory as torch tensors, and back."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from pytdict import _core
from pytdict._backend.arrays import Backend
from pytdict._backend.from_torch import from_torch
from pytdict._backend.read_only import as_read_only
from pytdict._backend.storage import to_torch


class TorchBackend(Backend):
    xp = torch
    size = torch.Size
    is_torch = True

    def device(self, name: str) -> Any:
        """PyTorch has no such device as "ram"."""
        return name if name == "ram" else torch.device(name)

    def versioned_leaves(self, td: Any) -> list[Any]:
        return list(td.values(True, True))

    def to_leaf(self, tensor: _core.Tensor, is_marked: bool = False) -> Any:
        try:
            leaf = to_torch(tensor, is_marked)
        except BufferError:
            if tensor.on_gpu:
                return as_read_only(to_torch(tensor.clone(None)))
            return self._read_only_copy(tensor)
        return as_read_only(leaf) if tensor.read_only else leaf

    def to_tensor(self, value: Any, to_keep: bool = True) -> _core.Tensor | None:
        if type(value) is torch.Tensor:
            return from_torch(value, to_keep)
        return super().to_tensor(value, to_keep)

    def _read_only_copy(self, tensor: _core.Tensor) -> Any:
        """For memory that PyTorch cannot be trusted with. Writes to a copy would be lost."""
        bits = np.array(tensor, order="C")
        sealed = _core.from_buffer(bits.data.toreadonly(), None, tensor.dtype)
        try:
            leaf = to_torch(sealed)
        except BufferError:  # before Linux 5.14
            leaf = torch.from_numpy(bits).view(self.dtype(tensor.dtype))
        return as_read_only(leaf)

    def _as_literal(self, array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        if array.dtype.kind in "fc" and torch.get_default_dtype() != torch.float64:
            return array.astype(np.float32 if array.dtype.kind == "f" else np.complex64)
        return array

    def dtype(self, name: str) -> Any:
        return getattr(torch, name)

    def cast(self, leaf: Any, dtype: Any) -> Any:
        return leaf.to(self.dtype(self.dtype_name(dtype)))

    def from_numpy(self, array: np.ndarray[Any, Any]) -> Any:
        return torch.from_numpy(array)

    def plain(self, leaf: Any) -> Any:
        return leaf.numpy()


TORCH = TorchBackend()
