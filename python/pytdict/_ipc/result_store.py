"""Passing what a map's callback or a loader's transform returns to the owner."""

from __future__ import annotations

import io
import mmap
import os
import pickle
import sys
from typing import Any

import numpy as np

from pytdict._dict.pickling import pack_leaf, unpack_leaf
from pytdict._interop import convert
from pytdict._ipc.sparse_file import SparseFile

_LENGTH_BYTES = 8


def _load_tensor(dtype: str, shape: tuple[int, ...], was_read_only: bool, *rest: Any) -> Any:
    return convert.torch_backend().to_leaf(unpack_leaf(dtype, shape, False, *rest))


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """PyTorch would send all of a tensor's storage, which for a chunk is the whole data set."""
        torch = sys.modules.get("torch")
        if not torch or type(value) is not torch.Tensor:
            return NotImplemented
        backend = convert.torch_backend()
        try:
            return _load_tensor, pack_leaf(backend.numbers(value.detach()), pickle.HIGHEST_PROTOCOL)
        except (TypeError, ValueError, RuntimeError):  # sparse, quantized, or of too many dims
            return NotImplemented


class ResultStore:
    """A list of values for each slot. Workers append, and the owner takes once they are done."""

    def __init__(self, slots: int) -> None:
        self._file = SparseFile()
        self._ends = memoryview(mmap.mmap(-1, 8 * slots)).cast("q")

    def append(self, slot: int, value: Any) -> None:
        """Arrays go out of band, so that each side copies them once."""
        file, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
        _Pickler(file, pickle.HIGHEST_PROTOCOL, buffer_callback=buffers.append).dump(value)
        parts = [buffer.raw() for buffer in buffers]
        head = pickle.dumps((file.getvalue(), [len(part) for part in parts]))
        end = self._ends[slot]
        for part in (memoryview(len(head).to_bytes(_LENGTH_BYTES) + head), *parts):
            end = self._file.write(slot, end, part)
        self._ends[slot] = end

    def take(self, slot: int) -> list[Any]:
        values, at = [], 0

        def read(size: int) -> memoryview:
            nonlocal at
            at += size
            return self._file.read(slot, at - size, size)

        while at < self._ends[slot]:
            pickled, sizes = pickle.loads(read(int.from_bytes(read(_LENGTH_BYTES))))
            values.append(pickle.loads(pickled, buffers=[read(size) for size in sizes]))
        return values

    def clear(self, slot: int) -> None:
        self._ends[slot] = 0

    def release(self) -> None:
        """Clear every slot, and give the memory back."""
        np.asarray(self._ends)[:] = 0
        os.ftruncate(self._file.fd, 0)
