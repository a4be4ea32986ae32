"""Pickling. A plain pickle holds the data, and one made by multiprocessing an IPC handle."""

from __future__ import annotations

import pickle
from typing import Any

import numpy as np

from pytdict import _core
from pytdict._backend.arrays import on_host
from pytdict._base.ipc_handles import Reduced, open_ipc_handle, pack_ipc_handle
from pytdict._device.places import place_on
from pytdict._dict.base import new_dict
from pytdict._dict.entries import put_json
from pytdict._dict.lazy_stacks import members_of
from pytdict._dict.non_tensors import writable
from pytdict._stored_names import keep_stored_name


def pack_leaf(tensor: _core.Tensor, protocol: int) -> tuple[Any, ...]:
    data = np.ascontiguousarray(on_host(tensor)).reshape(-1).view(np.uint8)
    buffer = pickle.PickleBuffer(data.data) if protocol >= 5 else bytearray(data.data)
    packed = tensor.dtype, tensor.shape, tensor.read_only, buffer
    return packed if tensor.device == "cpu" else (*packed, tensor.device)


def unpack_leaf(
    dtype: str, shape: tuple[int, ...], was_read_only: bool, buffer: Any, device: str = "cpu"
) -> Any:
    # Such a buffer came in the pickle itself, so the copy is the receiver's to write.
    if was_read_only and isinstance(buffer, bytes):
        buffer = bytearray(buffer)
    data = np.frombuffer(buffer, np.uint8)
    is_byte = dtype.startswith(("float8", "float4"))
    item = {"bfloat16": "u2", "complex32": "u4"}.get(dtype, "u1" if is_byte else dtype)
    leaf = data.view(item).reshape(shape)
    # A transport may put a buffer at any address.
    tensor = _core.from_buffer(leaf if leaf.flags.aligned else leaf.copy(), None, dtype)
    return tensor if device == "cpu" else tensor.clone(place_on(device))


def _pack_entry(td: Any, key: str, protocol: int) -> tuple[str, int, Any]:
    kind, _, shape, per_element = td._describe(key)
    if kind == _core.LEAF:
        return key, kind, pack_leaf(td._get_tensor(key), protocol)
    if kind == _core.NESTED:
        return key, kind, td._get(key)
    own_shape = (shape,) if per_element and shape != td._shape else ()
    return key, kind, (writable(td._get(key)), per_element, *own_shape)


def reduce_to_data(td: Any, protocol: int) -> Reduced:
    if td._device not in ("cpu", None):
        return load_on_device, (td._clone(place_on("cpu")), td._device, td._locked)
    if td._kind == _core.SUB_DICT:
        return reduce_to_data(td._clone(None), protocol)
    if td._kind == _core.LAZY_STACK:
        return load_stack, (type(td), members_of(td), td._stack_dim, td.names, td._locked)
    entries = [_pack_entry(td, key, protocol) for key in td._keys()]
    return load_dense, (type(td), td._shape, td.names, entries, td._locked)


# Stored pickles call these three, so their names and arguments must stay.


@keep_stored_name
def load_dense(
    cls: type[Any], shape: tuple[int, ...], names: list[Any], entries: list[Any], locked: bool
) -> Any:
    is_ours = issubclass(cls, _core.Dict)  # or it is pytdict.torch's, from version 1
    if is_ours:
        td: Any = _core.Dict.__new__(cls)
        td._begin_dense(shape)
    else:
        td = new_dict(shape)
    td.names = names
    for key, kind, value in entries:
        if kind == _core.NON_TENSOR:
            put_json(td, key, *value)
        elif kind == _core.LEAF or is_ours:
            td._bind(key, unpack_leaf(*value) if kind == _core.LEAF else value)
    if not is_ours:
        nested = {key: value if kind == _core.NESTED else None for key, kind, value in entries}
        td = cls._from_pickle(td, nested)
    if locked:
        td.is_locked = True
    return td


@keep_stored_name
def load_stack(cls: type[Any], members: list[Any], dim: int, names: list[Any], locked: bool) -> Any:
    if issubclass(cls, _core.Dict):
        stack: Any = _core.Dict.__new__(cls)
        stack._begin_stack(tuple(members), dim)
        if names[dim] is not None:
            stack.names = names
    else:
        stack = cls(*members, stack_dim=dim, stack_dim_name=names[dim])
    if locked:
        stack.is_locked = True
    return stack


@keep_stored_name
def load_on_device(td: Any, device: str, locked: bool) -> Any:
    moved: Any = td._clone(place_on(device)) if isinstance(td, _core.Dict) else td.to(device)
    moved.is_locked = locked
    return moved


def reduce_to_ipc_handle(td: Any) -> Reduced:
    if td._backing in (_core.HEAP, _core.PINNED, _core.DEVICE):
        return reduce_to_data(td, pickle.DEFAULT_PROTOCOL)
    return open_ipc_handle, (*pack_ipc_handle(td), td._saved_path)
