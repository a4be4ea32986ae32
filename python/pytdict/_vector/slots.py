"""Slots of shared memory that workers write a batch to, and that are then lent to the caller.

The caller gets arrays over the slot, which is not free again until the last of them is gone.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import weakref

import numpy as np

from pytdict._ipc.sparse_file import SparseFile
from pytdict._vector.buffers import Array, Tree, leaves, map_tree

_mappings: weakref.WeakValueDictionary[int, _Mapping] = weakref.WeakValueDictionary()


def _pages(size: int) -> int:
    return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE


def bytes_for(model: Tree) -> int:
    """How much memory arrays_like() needs."""
    return sum(_pages(leaf.nbytes) for _, leaf in leaves(model))


def arrays_like(model: Tree, memory: Array) -> Tree:
    offset = 0

    def carve(leaf: Array) -> Array:
        nonlocal offset
        start, offset = offset, offset + _pages(leaf.nbytes)
        return np.ndarray(leaf.shape, leaf.dtype, memory, start)

    return map_tree(carve, model)


class _Mapping(mmap.mmap):
    """The caller's mapping of a slot. The arrays over it keep it alive."""

    file: SparseFile
    offset: int
    loan: weakref.ref[Array] | None = None
    is_private = False

    def is_lent(self) -> bool:
        return not self.is_private and self.loan is not None and self.loan() is not None

    def make_private(self) -> None:
        """Put a private copy at the same address."""
        pages = np.frombuffer(self, np.uint8)[:: mmap.PAGESIZE]
        map_file = ctypes.CDLL(None, use_errno=True).mmap
        map_file.restype = ctypes.c_void_p
        map_file.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
        access, fixed = mmap.PROT_READ | mmap.PROT_WRITE, 0x10
        where = pages.ctypes.data
        flags = mmap.MAP_PRIVATE | fixed
        if map_file(where, len(self), access, flags, self.file.fd, self.offset) != where:
            raise OSError(ctypes.get_errno(), "cannot copy observations for a forked child")
        pages |= 0  # a page is copied when it is written
        self.is_private = True


def _end_loans() -> None:
    """A forked child must get a snapshot of the arrays, as it would of any other."""
    for mapping in list(_mappings.values()):
        if mapping.is_lent():
            mapping.make_private()


os.register_at_fork(before=_end_loans)


class Slots:
    """Room for `count` batches of `rows` observations. A page takes memory once it is written."""

    def __init__(self, model: Tree, rows: int, count: int) -> None:
        self._model = map_tree(lambda leaf: leaf[:rows], model)
        self._bytes = bytes_for(self._model)
        self._file = SparseFile()
        os.ftruncate(self._file.fd, count * self._bytes)
        whole = np.frombuffer(mmap.mmap(self._file.fd, count * self._bytes), np.uint8)
        self.trees = [arrays_like(self._model, part) for part in whole.reshape(count, -1)]
        self.leaves = [list(leaves(tree)) for tree in self.trees]
        self._mappings: dict[int, _Mapping] = {}

    def free(self) -> list[int]:
        mappings = self._mappings
        return [
            it for it in range(len(self.trees)) if it not in mappings or not mappings[it].is_lent()
        ]

    def lend(self, slot: int) -> Tree:
        mapping = self._mappings.get(slot)
        if mapping is None or mapping.is_private:
            offset = slot * self._bytes
            mapping = self._mappings[slot] = _Mapping(self._file.fd, self._bytes, offset=offset)
            mapping.file, mapping.offset = self._file, offset
            _mappings[id(mapping)] = mapping
        memory = np.frombuffer(mapping, np.uint8)  # the base of every view of those arrays
        mapping.loan = weakref.ref(memory)
        return arrays_like(self._model, memory)
