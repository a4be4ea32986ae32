"""Opening or making the table of an EmbeddingBag."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pytdict import _core
from pytdict._backend.mappings import Mappings
from pytdict._backend.read_only import ReadOnlyTensor
from pytdict._backend.tensors import TORCH
from pytdict._device.places import PathLike
from pytdict._dict.base import is_foreign, is_tensordict
from pytdict._dict.classes import TensorDict
from pytdict._interop import convert
from pytdict._train.cache import RowCache


def open_table(given: Any) -> Any:
    """A dict of the library's over the same memory, with the rows under "weight"."""
    may_rename, mapped_from = not isinstance(given, RowCache), None
    if isinstance(given, RowCache):
        given._follow()
        given = given._view(False)
    elif isinstance(given, str | os.PathLike):
        mapped_from = os.path.realpath(given)
        given = TensorDict.open(given, "r+")
    elif hasattr(given, "dtype") and not hasattr(given, "batch_size"):
        given = {"weight": given}
    elif is_foreign(given):
        mapped_from = convert.torch_layer().mapped_from(given)
    table = convert.lasting_source(given, TORCH)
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
        raise TypeError(f"the table is float32, not {TORCH.dtype(weight.dtype)}")
    return TensorDict(entries, weight.shape[:1])._borrowed_from(mapped_from or table._mapped_from)


def rows_tensor(table: Any, given: Any) -> Any:
    """A tensor of the table's rows. Where `given` has one, the two share a version counter."""
    rows = leaf_of(table)
    values = given.values() if isinstance(given, Mapping) else [given]
    tensors = [it for it in values if isinstance(it, torch.Tensor) and it.shape == rows.shape]
    same = (torch.Tensor.detach(it) for it in tensors if it.data_ptr() == rows.data_ptr())
    return next(same, rows)


def is_in_file(table: Any) -> bool:
    """Whether writes to its rows reach one."""
    weight = table._get_tensor("weight")
    return bool(table._mapped_from or (weight.backing == _core.FILE and weight.shared))


def _writes_to_file(rows: Any) -> bool:
    """It goes by the address, since NumPy or PyTorch may have mapped the file."""
    if rows.is_cpu and rows.untyped_storage().filename and not isinstance(rows, ReadOnlyTensor):
        return True
    return bool(rows.is_cpu and Mappings().writes_to_any_file(rows))


def apart_from_file(pretrained: Any) -> Any:
    """A path is mapped copy-on-write, and what would write to a file is copied."""
    if isinstance(pretrained, str | os.PathLike):
        return TensorDict.open(pretrained, "c")
    if isinstance(pretrained, torch.Tensor):
        mapping = convert.torch_layer().mapping_of(pretrained)
        is_ours = mapping and mapping.backing == _core.FILE and mapping.shared
        return pretrained.detach().clone() if is_ours or _writes_to_file(pretrained) else pretrained
    table = open_table(pretrained)
    if not (is_in_file(table) or _writes_to_file(leaf_of(table))):
        return pretrained
    if isinstance(pretrained, RowCache):
        raise ValueError('the cache writes to a file; open that with mode "c", or give table=')
    return table.clone()


class RowsAddress:
    """Where the caller's dict had the rows. Optimizers hold their tensor, which cannot follow."""

    def __init__(self, td: Any, table: Any) -> None:
        self._td, keys = td, list(td.keys())
        self._key = "weight" if "weight" in keys else keys[0]
        self._place = leaf_of(table).data_ptr(), leaf_of(table).shape

    def check(self) -> None:
        rows = self._td.get(self._key) if is_foreign(self._td) else leaf_of(self._td, self._key)
        if rows is None or (rows.data_ptr(), rows.shape) != self._place:
            raise RuntimeError(
                "the dict that is this module's table has been given other memory, as by sharing, "
                "mapping, pinning or growing it; do that first, and then make the module"
            )


def address_in(given: Any, table: Any) -> RowsAddress | None:
    td = given._table.td if isinstance(given, RowCache) else given
    if isinstance(td, np.ndarray):  # which may be the leaf of a dict
        return RowsAddress(table, table)
    return RowsAddress(td, table) if is_tensordict(td) else None


def leaf_of(table: Any, key: str = "weight") -> Any:
    return TORCH.to_leaf(table._get_tensor(key), is_marked=True)


def _zeros(module: Any) -> Any:
    """A table that takes no memory, as a model for one that does."""
    zero = torch.zeros((), dtype=torch.float32, device="cpu")
    leaves = {"weight": zero.expand(module.num_embeddings, module.embedding_dim)}
    if module.rule == "adagrad":
        leaves["sum"] = zero.expand(module.num_embeddings)
    return TensorDict(leaves, [module.num_embeddings])


def _randomised(table: Any, padding_idx: int | None) -> Any:
    weight = leaf_of(table).normal_()
    if padding_idx is not None:
        weight[padding_idx] = 0
    return table


def new_table(module: Any, device: str, pinned: bool) -> Any:
    table = _zeros(module).new_zeros(module.num_embeddings, device=device, pin_memory=pinned)
    return _randomised(table, module.padding_idx)


def given_table(module: Any, given: Any) -> Any:
    if isinstance(given, str | os.PathLike) and not os.path.exists(given):
        _make_file(given, module)
    table = open_table(given)
    shape = list(table._get_tensor("weight").shape)
    if shape != (expected := [module.num_embeddings, module.embedding_dim]):
        raise ValueError(f"the table's shape is {shape}, not {expected}")
    if module.rule == "adagrad" and "sum" not in table.keys():  # noqa: SIM118
        if isinstance(given, RowCache) or is_in_file(table):
            raise KeyError(
                "Adagrad keeps its sums in the table, so a file or a cache's table needs a "
                "leaf 'sum' of float32 zeros, one for each row"
            )
        rows = leaf_of(table)
        sums = torch.zeros(shape[0], dtype=torch.float32, device=rows.device)
        table["sum"] = sums.share_memory_() if rows.is_shared() else sums
    return table


def _make_file(path: PathLike, module: Any) -> None:
    """It gets its name when it is whole, or a later run would take it for a finished table."""
    partial = Path(path).with_name(f".{os.getpid()}.{Path(path).name}")
    if partial.suffix != ".tdict":
        raise FileNotFoundError(f"there is no table at {path}; a new one's name ends in .tdict")
    try:
        _randomised(_zeros(module).memmap_like(partial), module.padding_idx).flush()
        os.link(partial, path)
    except FileExistsError:
        pass  # another process was quicker
    finally:
        partial.unlink(missing_ok=True)
