"""Pickling. A plain pickle holds the data, and one made by multiprocessing an IPC handle."""

from __future__ import annotations

import array
import os
import pickle
import weakref
from multiprocessing import AuthenticationError, context, reduction, resource_sharer
from typing import Any

import numpy as np

from pytdict import _core
from pytdict._backend.arrays import on_host
from pytdict._device.places import place_on
from pytdict._dict.entries import put_json
from pytdict._dict.non_tensors import writable
from pytdict._dict.stacks import members_of
from pytdict._stored_names import keep_stored_name

Reduced = tuple[Any, tuple[Any, ...]]

# A fork server takes some 250 with a new process.
_MAX_DESCRIPTORS_AT_START = 200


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


# Stored pickles name these three, so their names and arguments must stay.


@keep_stored_name
def load_dense(
    cls: type[Any], shape: tuple[int, ...], names: list[Any], entries: list[Any], locked: bool
) -> Any:
    is_ours = issubclass(cls, _core.Dict)  # or it is pytdict.torch's, from version 1
    td = _core.Dict.__new__(cls if is_ours else _handle_class())
    td._begin_dense(shape)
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


def _handle_class() -> Any:
    from pytdict._dict.classes import TensorDict

    return TensorDict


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


def send_descriptor(fd: int) -> Any:
    """What multiprocessing turns into the receiver's own descriptor."""
    starting = context.get_spawning_popen()
    if len(getattr(starting, "_fds", ())) >= _MAX_DESCRIPTORS_AT_START:
        return resource_sharer.DupFd(fd)
    if starting is not None:
        # It passes the number as it is, later, and cannot pass one number twice.
        fd = os.dup(fd)
        weakref.finalize(starting, os.close, fd)
    return reduction.DupFd(fd)


class _Descriptor:
    """Pickle sends an object once, so a message has one of these however many leaves need it."""

    def __init__(self, fd: int) -> None:
        self.fd = fd

    def __reduce__(self) -> Reduced:
        return _receive_descriptor, (send_descriptor(self.fd),)


def _receive_descriptor(ticket: Any) -> _Descriptor:
    """With -1 if its sender has gone."""
    try:
        received = _Descriptor(ticket.detach())
    except (ConnectionError, FileNotFoundError, EOFError, AuthenticationError):
        return _Descriptor(-1)
    weakref.finalize(received, os.close, received.fd).atexit = False
    return received


_being_sent: weakref.WeakValueDictionary[int, _Descriptor] = weakref.WeakValueDictionary()


def pack_handle(td: Any) -> tuple[bytes, list[_Descriptor]]:
    parcel, fds = td._parcel()
    return parcel, [_being_sent.setdefault(fd, _Descriptor(fd)) for fd in fds]


def open_handle(parcel: bytes, descriptors: list[_Descriptor], saved_path: Any = None) -> Any:
    td = _core.open_parcel(parcel, array.array("i", [it.fd for it in descriptors]))
    td._saved_path = saved_path
    return td


def reduce_to_handle(td: Any) -> Reduced:
    if td._backing in (_core.HEAP, _core.PINNED, _core.DEVICE):
        return reduce_to_data(td, pickle.DEFAULT_PROTOCOL)
    return open_handle, (*pack_handle(td), td._saved_path)


class Segment:
    """A board or replay buffer, which multiprocessing sends as its descriptor."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        reduction.register(cls, cls._reduce_to_handle)

    def _describe_segment(self) -> tuple[int, tuple[Any, ...]]:
        """The descriptor, and the other arguments of _from_descriptor()."""
        raise NotImplementedError

    def _reduce_to_handle(self) -> Reduced:
        fd, arguments = self._describe_segment()
        return _load_segment, (type(self), _Descriptor(fd), arguments)

    def __reduce__(self) -> Reduced:
        raise TypeError(
            f"a {type(self).__name__} is shared, not pickled: send it through multiprocessing"
        )


def _load_segment(cls: type[Any], descriptor: _Descriptor, arguments: tuple[Any, ...]) -> Any:
    if descriptor.fd < 0:
        raise FileNotFoundError(f"the sender of a {cls.__name__} ended before it was received")
    return cls._from_descriptor(descriptor.fd, *arguments)
