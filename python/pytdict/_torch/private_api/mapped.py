"""MemoryMappedTensors: our subclass, and the file that a leaf is mapped from."""

from __future__ import annotations

import pickle
from multiprocessing import reduction
from pathlib import Path
from typing import Any

import tensordict
import torch
from tensordict import MemoryMappedTensor
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from pytdict._backend.mappings import has_lost_file
from pytdict._backend.storage import set_path
from pytdict._torch.private_api.access import walk


class MappedTensor(MemoryMappedTensor):
    """A MemoryMappedTensor over the library's mapping, sent with its file and not just a name."""

    def __getitem__(self, item: Any) -> Any:
        if is_dynamo_compiling() or type(item) not in (int, slice):
            return super().__getitem__(item)
        view = Tensor.__getitem__(self, item)
        view.__class__ = MappedTensor
        view.__dict__.update(self.__dict__, _index=item, _index_chain=(self._index_chain, item))
        return view

    def _index_wrap(self, tensor: Any, item: Any, check: bool = False) -> Any:
        result = super()._index_wrap(tensor, item, check)
        if type(result) is MemoryMappedTensor:
            result.__class__ = MappedTensor
        return result

    def __reduce__(self) -> Any:
        if self._filename is None or is_cut_off(self):
            return self.clone().__reduce_ex__(2)
        rebuild, arguments = super().__reduce__()
        return getattr(MemoryMappedTensor, rebuild.__name__), arguments

    def __deepcopy__(self, memo: Any) -> Any:
        return self.clone()


MappedTensor.__name__ = MemoryMappedTensor.__name__  # as printed


def mapped_tensor(tensor: Any, filename: str | None, mode: str | None = None) -> Any:
    """Turn `tensor`, which nothing else may refer to, into a MappedTensor."""
    tensor.__class__ = MappedTensor
    if filename and mode != "r":
        set_path(tensor.untyped_storage(), filename)
    tensor.__dict__.update(_filename=filename, _mode=mode, _index=None, _parent_shape=tensor.shape)
    return tensor


def _load_mapped(tensor: Any, attributes: dict[str, Any]) -> Any:
    mapped_tensor(tensor, None).__dict__.update(attributes)
    return tensor


def _reduce_mapped(tensor: Any) -> Any:
    if tensor._mode == "r":  # as bytes, since a copy would not outlast the start of a process
        return pickle.loads, (pickle.dumps(tensor),)
    return _load_mapped, (tensor.as_subclass(torch.Tensor), tensor.__dict__)


reduction.register(MappedTensor, _reduce_mapped)


def file_of(leaf: Any) -> str | None:
    """The file that writes to a leaf reach, if it is a MemoryMappedTensor."""
    return leaf._filename if isinstance(leaf, MemoryMappedTensor) and leaf._mode != "r" else None


def is_cut_off(leaf: Any) -> bool:
    """Whether it is a MemoryMappedTensor whose file name no longer leads to its values."""
    return isinstance(leaf, MemoryMappedTensor) and has_lost_file(leaf, leaf._filename)


def in_file(leaf: Any, name: str) -> Any:
    """A MemoryMappedTensor over the same memory as this one, with another name for its file."""
    other = torch.Tensor._make_subclass(MemoryMappedTensor, leaf)
    other.__dict__.update(leaf.__dict__, _filename=name)
    return other


def is_whole_file(leaf: Any) -> bool:
    return not leaf._index_chain and leaf.shape == leaf._parent_shape


def shares_writes(leaf: Any) -> bool:
    """Whether forked children see writes to the leaf."""
    if isinstance(leaf, MemoryMappedTensor):
        return bool(leaf._mode != "r")
    return bool(leaf.is_shared())


def _moved(path: Any, old: Path, new: Path) -> Any:
    is_inside = path is not None and Path(path).absolute().is_relative_to(old)
    return new / Path(path).absolute().relative_to(old) if is_inside else path


def rename_directory(td: Any, old: Path, new: Path) -> None:
    """Tell a dict that was saved in `old` that this is now called `new`."""
    for part in walk(td):
        if isinstance(part, MemoryMappedTensor):
            if part._filename is not None:
                part._filename = str(_moved(part._filename, old, new.absolute()))
                if not part.is_nested:
                    set_path(part.untyped_storage(), part._filename)
        elif isinstance(part, tensordict.NonTensorDataBase):
            if "memmap_prefix" in (metadata := part._metadata or {}):
                metadata["memmap_prefix"] = _moved(metadata["memmap_prefix"], old, new)
            rename_directory(part._tensordict, old, new)
        elif not isinstance(part, torch.Tensor):
            for name in {"_memmap_prefix", "_path_to_memmap"} & part.__dict__.keys():
                part.__dict__[name] = _moved(part.__dict__[name], old, new)
