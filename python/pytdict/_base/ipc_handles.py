"""Sending descriptors and IPC handles to another process, through multiprocessing."""

from __future__ import annotations

import array
import os
import weakref
from multiprocessing import AuthenticationError, context, reduction, resource_sharer
from typing import Any

from pytdict import _core

Reduced = tuple[Any, tuple[Any, ...]]

# The fork server of multiprocessing can pass only about 250 to a new process.
_MAX_DESCRIPTORS_AT_START = 200


def send_descriptor(fd: int) -> Any:
    """An object that multiprocessing turns into the receiver's own copy of `fd`."""
    starting = context.get_spawning_popen()
    if len(getattr(starting, "_fds", ())) >= _MAX_DESCRIPTORS_AT_START:
        return resource_sharer.DupFd(fd)
    if starting is not None:
        # It passes the number as it is, later, and cannot pass one number twice.
        fd = os.dup(fd)
        weakref.finalize(starting, os.close, fd)
    return reduction.DupFd(fd)


class Descriptor:
    """Pickle sends an object once, so a message has one of these however many leaves need it."""

    def __init__(self, fd: int) -> None:
        self.fd = fd

    def __reduce__(self) -> Reduced:
        return _receive_descriptor, (send_descriptor(self.fd),)


def _receive_descriptor(duplicate: Any) -> Descriptor:
    """The descriptor is -1 if its sender has ended."""
    try:
        received = Descriptor(duplicate.detach())
    except (ConnectionError, FileNotFoundError, EOFError, AuthenticationError):
        return Descriptor(-1)
    weakref.finalize(received, os.close, received.fd).atexit = False
    return received


_being_sent: weakref.WeakValueDictionary[int, Descriptor] = weakref.WeakValueDictionary()


def pack_ipc_handle(td: _core.Dict) -> tuple[bytes, list[Descriptor]]:
    ipc_handle, fds = td._ipc_handle()
    return ipc_handle, [_being_sent.setdefault(fd, Descriptor(fd)) for fd in fds]


def open_ipc_handle(
    ipc_handle: bytes, descriptors: list[Descriptor], saved_path: Any = None
) -> Any:
    td = _core.open_ipc_handle(ipc_handle, array.array("i", [it.fd for it in descriptors]))
    td._saved_path = saved_path
    return td
