"""The library's handle for any dict that a caller gives: ours, tensordict's, or Python's."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from pytdict._backend.arrays import Leaves
from pytdict._dict.base import is_foreign
from pytdict._dict.classes import TensorDictBase
from pytdict._dict.entries import as_dict, with_tensors


@functools.cache
def torch_handles() -> Any:
    """Imported on first use, when a tensordict has shown that PyTorch is there."""
    from pytdict._torch import dicts, handles  # noqa: F401  (dicts registers the classes)

    return handles


@functools.cache
def torch_backend() -> Leaves:
    from pytdict._backend.tensors import LEAVES

    return LEAVES


def leaves_of(value: object, default: Leaves) -> Leaves:
    """The backend that results take from `value`."""
    return getattr(type(value), "_leaves", default)


def for_caller(handle: Any, leaves: Leaves) -> Any:
    """One of the library's dicts, as the kind of dict that the backend's users expect."""
    return torch_handles().from_handle(handle) if leaves.is_torch else handle


def dict_of(arrays: Any, leaves: Leaves) -> Any:
    """A tensordict of the backend's kind, over the arrays of a Python dict."""
    return torch_handles().dict_of(arrays) if leaves.is_torch else as_dict(arrays)


def _from_tensordict(td: Any, to_keep: bool) -> Any:
    return torch_handles().entry_for(td, to_keep)


def source(value: Any, leaves: Leaves, shape: tuple[int, ...] = ()) -> Any:
    """To read during one call. A Python dict gets the batch size `shape`."""
    if isinstance(value, TensorDictBase):
        return value
    return as_dict(with_tensors(value, leaves, _from_tensordict), shape)


def kept(value: Any, leaves: Leaves) -> Any:
    """To read after this call has returned."""
    return as_dict(with_tensors(value, leaves, _from_tensordict, True))


def target(td: Any, name: str = "the target", *, to_keep: bool = False) -> Any:
    """To write to, and then note_writes(). Converting anything else might copy it."""
    if isinstance(td, TensorDictBase):
        return td
    if not is_foreign(td):
        raise TypeError(f"{name} is a tensordict, not {type(td).__name__}")
    return torch_handles().to_handle(td, to_write=True, to_keep=to_keep)


def note_writes(td: Any, handle: Any) -> None:
    if handle is not td:
        torch_handles().note_writes(td, handle)


def for_workers(td: Any, attached: int) -> Any:
    return torch_handles().for_workers(td, attached) if is_foreign(td) else td


def writable_tensors(td: Any) -> list[Any]:
    return list(torch_handles().writable_tensors(td)) if is_foreign(td) else []


def for_map(td: Any, *, to_write: bool) -> Any:
    """Workers use a whole segment or file in place."""
    if not is_foreign(td):
        return td
    handles = torch_handles()
    handle = None if handles.has_non_tensors(td) else handles.own_handle(td)
    return handles.to_handle(td, to_write=to_write) if handle is None else handle


@contextlib.contextmanager
def writing(td: Any, name: str = "the target") -> Iterator[Any]:
    handle = target(td, name)
    yield handle
    note_writes(td, handle)


TensorDictBase._torch_layer = torch_handles
