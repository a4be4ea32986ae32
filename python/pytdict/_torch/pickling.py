"""Pickles. A leaf that only its dict has goes as bare bytes, which is quick.

Any other leaf is left to PyTorch, so that whatever else in the pickle has it still shares it.
"""

from __future__ import annotations

from typing import Any

import torch
from tensordict import MemoryMappedTensor

from pytdict import _core
from pytdict._backend.from_torch import from_torch
from pytdict._backend.tensors import TORCH
from pytdict._dict import pickling as numpy_pickling
from pytdict._torch.private_api import access, mapped
from pytdict._torch.private_api.classes import TheirDict

# torch.save() uses an earlier one, and must see the tensors, for map_location and weights_only.
_FIRST_PACKING_PROTOCOL = 4


# PyTorch cannot load its own plain pickles of these.
_NEWER_DTYPES = torch.storage._new_dtypes()


class _Packed:
    def __init__(self, *reduced: Any) -> None:
        self.reduced = reduced

    def __reduce__(self) -> Any:
        return self.reduced


# Stored pickles name these two, so their names and arguments must stay.


def load_entries(packed: dict[str, Any]) -> dict[str, Any]:
    return _core.torch_unpack(packed)


def load_buffer(dtype: str, shape: tuple[int, ...], was_read_only: bool, buffer: Any) -> Any:
    return TORCH.to_leaf(numpy_pickling.unpack_leaf(dtype, shape, was_read_only, buffer))


def _as_buffer(leaf: Any, protocol: int) -> Any:
    if not leaf.is_cpu or leaf.requires_grad or leaf.__dict__:
        return leaf
    try:
        tensor = from_torch(leaf, protocol >= 5)
    except (TypeError, ValueError, RuntimeError):  # sparse, quantized, or of too many dims
        return leaf
    # PyTorch keeps strides, such as channels last, but sends all of the storage.
    keeps_strides = not tensor.row_major and leaf.untyped_storage().nbytes() <= leaf.nbytes
    if keeps_strides and leaf.dtype not in _NEWER_DTYPES:
        return leaf
    return _Packed(load_buffer, numpy_pickling.pack_leaf(tensor, protocol))


def _by_value(leaf: Any, protocol: int) -> Any:
    if not mapped.is_cut_off(leaf):
        return leaf
    copy = leaf.as_subclass(torch.Tensor).clone()
    return _as_buffer(copy, protocol) if protocol >= _FIRST_PACKING_PROTOCOL else copy


def reduce(td: Any, protocol: int = _FIRST_PACKING_PROTOCOL) -> Any:
    """tensordict sends a mapped leaf as the name of its file, which may be another's by now."""
    reduced = access.reduce(td)
    found = access.entries(td) if isinstance(td, TheirDict) else {}
    if MemoryMappedTensor in map(type, found.values()):
        entries = {key: _by_value(it, protocol) for key, it in found.items()}
        access.set_pickled_entries(reduced, entries)
    return reduced


def reduce_ex(td: Any, protocol: int) -> Any:
    if protocol < _FIRST_PACKING_PROTOCOL or not isinstance(td, TheirDict):
        return reduce(td, protocol)
    reduced = access.reduce(td)
    found = access.entries(td)
    packed = (protocol < 5 and _core.torch_pack(found)) or {}
    for key in found:
        if type(packed.get(key)) is not tuple:
            packed[key] = None  # or it would not be alone
            is_alone = _core.torch_is_only_in(found, key)
            packed[key] = found[key]
            if type(found[key]) is torch.Tensor and (is_alone or found[key].dtype in _NEWER_DTYPES):
                packed[key] = _as_buffer(found[key], protocol)
            elif type(found[key]) is MemoryMappedTensor:
                packed[key] = _by_value(found[key], protocol)
    access.set_pickled_entries(reduced, _Packed(load_entries, (packed,)))
    return reduced
