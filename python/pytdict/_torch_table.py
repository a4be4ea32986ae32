"""The table of an EmbeddingBag: finding or making it, and lending it out to be written."""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from pytdict import _core, _handles
from pytdict._bag import Bag
from pytdict._cache import RowCache
from pytdict._classes import TensorDict
from pytdict._devices import PathLike
from pytdict._entries import is_foreign
from pytdict._torch.leaves import LEAVES


def open_table(given: Any, writable: bool) -> Any:
    """A dict of the library's over the same memory, with the rows under "weight"."""
    may_rename, mapped_from = not isinstance(given, RowCache), None
    if isinstance(given, RowCache):
        given = given._view(False)
    elif isinstance(given, str | os.PathLike):
        mapped_from = os.path.realpath(given) if writable else None
        given = TensorDict.open(given, "r+" if writable else "r")
    elif hasattr(given, "dtype") and not hasattr(given, "batch_size"):
        given = {"weight": given}
    elif is_foreign(given):
        mapped_from = _handles.torch_handles().mapped_from(given)
    table = _handles.kept(given, LEAVES)
    if table._kind != _core.DENSE:
        raise TypeError("a lazy stack or sub-dict would have to be copied; pass a dense table")
    keys = table._keys()
    entries = {
        k: table._get_tensor(k) if table._kind_at(k) == _core.LEAF else table[k] for k in keys
    }
    if len(entries) == 1 and may_rename:
        entries = {"weight": entries.popitem()[1]}
    if not isinstance(weight := entries.get("weight"), _core.Tensor):
        raise KeyError(f"the table has no leaf 'weight' among {list(entries)}")
    if len(weight.shape) != 2:
        raise ValueError(f"the table's shape is [rows, dim], not {list(weight.shape)}")
    if weight.dtype != "float32":
        raise TypeError(f"the table is float32, not {LEAVES.dtype(weight.dtype)}")
    return TensorDict(entries, weight.shape[:1])._borrowed_from(mapped_from or table._mapped_from)


def callers_tensor(given: Any, table: Any) -> Any:
    """The tensor in `given` that is the table's rows, or None."""
    values = given.values() if isinstance(given, Mapping) else [given]
    tensors = [it for it in values if isinstance(it, torch.Tensor)]
    return next((it.detach() for it in tensors if it.data_ptr() == leaf_of(table).data_ptr()), None)


def leaf_of(table: Any, key: str = "weight") -> Any:
    return LEAVES.to_leaf(table._get_tensor(key), is_marked=True)


def randomise(weight: Any, padding_idx: int | None) -> None:
    weight.normal_()
    if padding_idx is not None:
        weight[padding_idx] = 0


def make_file(path: PathLike, zeros: Any, padding_idx: int | None) -> None:
    """It gets its name when it is whole, or a later run would take it for a finished table."""
    partial = Path(path).with_name(f".{os.getpid()}.{Path(path).name}")
    if partial.suffix != ".tdict":
        raise FileNotFoundError(f"there is no table at {path}; a new one's name ends in .tdict")
    try:
        table = zeros.memmap_like(partial)
        randomise(leaf_of(table), padding_idx)
        table.flush()
        os.link(partial, path)
    except FileExistsError:
        pass  # another process was quicker
    finally:
        partial.unlink(missing_ok=True)


class _Watched:
    """A tensor over a leaf of the table, and what it was like when it was last looked at."""

    def __init__(self, table: Any, key: str) -> None:
        with torch.inference_mode(False):  # or it would have no version
            self.tensor = leaf_of(table, key)
        self.storage, self.address = self.tensor.untyped_storage(), self.tensor.data_ptr()
        self.version, self.layout = self.tensor._version, self.present_layout()
        self.own_references = self.references()

    def references(self) -> tuple[int, int]:
        """To the tensor, and from all views of it."""
        return sys.getrefcount(self.tensor), torch._C._storage_Use_Count(self.storage._cdata)

    def present_layout(self) -> Any:
        return self.tensor.shape, self.tensor.stride(), self.tensor.requires_grad


class Loan:
    """Makes writes to what a module hands out count, or else raises. One serves a whole cache.

    A cache that has lent its table reads the resident rows again before it next uses any, so until
    then every kind of write counts. A later one misses those rows, and shows in a tensor's version.
    Each method is given the cache, if any: a reference would be a cycle, and delay its write-back.
    """

    def __init__(self, table: Any, reorder: tuple[Any, float] | None) -> None:
        self._table, self._reorder = table, reorder
        self._watched: dict[str, _Watched] = {}
        self._is_open = self.is_tied = False
        self.needs_attention = reorder is not None
        self.bags: weakref.WeakSet[Bag] = weakref.WeakSet()

    def abandon_lookups(self) -> None:
        for bag in list(self.bags):
            bag._core.abandon()

    def lend(self, cache: RowCache | None) -> None:
        self.check(cache)
        self._open(cache)

    def leaf(self, key: str) -> Any:
        """After lend()."""
        watched = self._watched.get(key)
        if watched is None or watched.layout != watched.present_layout():
            watched = self._watched[key] = _Watched(self._table, key)
        self.needs_attention = True
        return watched.tensor

    def _open(self, cache: RowCache | None) -> None:
        if cache is not None and self._is_read_only():
            cache.write_back()
        elif cache is not None:
            cache._core.lend(self._close)
            self._is_open = True

    def _close(self) -> None:
        self._is_open = False
        for watched in self._watched.values():
            watched.version = watched.tensor._version

    def _is_read_only(self) -> bool:
        return bool(self._table._get_tensor("weight").read_only)

    def before_lookup(self, cache: RowCache | None) -> None:
        self.check(cache)
        # Not until now, as the table is often filled or moved before its first lookup.
        if self._reorder:
            if cache is not None and cache.info().free_slots == cache._slot_count:
                cache.reorder(*self._reorder)
            self._reorder = None
        # What nobody else has cannot be written, and later lookups need not pay to look at it.
        for key, watched in tuple(self._watched.items()):
            if watched.references() == watched.own_references:
                self._watched.pop(key, None)
        self.needs_attention = bool(self._watched)

    def check(self, cache: RowCache | None) -> None:
        for key, watched in tuple(self._watched.items()):
            tensor = watched.tensor
            is_late = tensor._version != watched.version and cache is not None and not self._is_open
            if is_late or tensor.data_ptr() != watched.address or type(tensor) is not torch.Tensor:
                self._stop_watching(key, cache, is_late)

    def take_assigned_data(self, cache: RowCache) -> None:
        for key, watched in tuple(self._watched.items()):
            if watched.tensor.data_ptr() != watched.address:
                self._stop_watching(key, cache, False)

    def _stop_watching(self, key: str, cache: RowCache | None, is_late: bool) -> None:
        """Also for a read-only tensor, which is slow to look at, and one that was moved to shm."""
        watched = self._watched[key]
        tensor, leaf = watched.tensor, leaf_of(self._table, key)
        if tensor.untyped_storage() is not watched.storage:
            del self._watched[key]
            if tensor.shape != leaf.shape:
                raise RuntimeError(
                    f"{key}.data was given shape {list(tensor.shape)}, not {list(leaf.shape)}"
                )
            self._open(cache)
            leaf.copy_(tensor.detach())
            tensor.data = leaf
        elif is_late:
            watched.version = tensor._version
            raise RuntimeError(
                f"{key!r} was written through a tensor from before the last lookup, which misses "
                "the rows in the cache; take it from the module again, and repeat the write"
            )
        else:
            del self._watched[key]
