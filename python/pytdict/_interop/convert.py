"""The library's handle for any dict that a caller gives: ours, tensordict's, or Python's."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

from pytdict._backend.arrays import Backend
from pytdict._dict.base import is_foreign
from pytdict._dict.classes import TensorDictBase
from pytdict._dict.entries import as_dict, with_tensors


@functools.cache
def torch_layer() -> Any:
    """The module that converts torch dicts. It imports PyTorch, so it is loaded on first use."""
    from pytdict._torch import dicts, handles  # noqa: F401  (dicts registers the classes)

    return handles


@functools.cache
def torch_backend() -> Backend:
    from pytdict._backend.tensors import TORCH

    return TORCH


def backend_of(value: object, default: Backend) -> Backend:
    """The backend that results take from `value`."""
    return getattr(type(value), "_backend", default)


def for_caller(handle: Any, backend: Backend) -> Any:
    """One of the library's dicts, as the kind of dict that the backend's users expect."""
    return torch_layer().from_handle(handle) if backend.is_torch else handle


def dict_of(arrays: Any, backend: Backend) -> Any:
    """A tensordict of the backend's kind, over the arrays of a Python dict."""
    return torch_layer().dict_of(arrays) if backend.is_torch else as_dict(arrays)


def _from_tensordict(td: Any, to_keep: bool) -> Any:
    return torch_layer().entry_for(td, to_keep)


def _handle_of(value: Any, backend: Backend, shape: tuple[int, ...], to_keep: bool) -> Any:
    """What is no dict stays as it is, so that the error names its type."""
    if isinstance(value, Mapping) or is_foreign(value):
        value = with_tensors(value, backend, _from_tensordict, to_keep)
    return as_dict(value, shape)


def source(value: Any, backend: Backend, shape: tuple[int, ...] = ()) -> Any:
    """A handle to read during one call. A Python dict gets the batch size `shape`."""
    if isinstance(value, TensorDictBase):
        return value
    return _handle_of(value, backend, shape, False)


def lasting_source(value: Any, backend: Backend, shape: tuple[int, ...] = ()) -> Any:
    """A handle that may still be read after this call has returned."""
    return _handle_of(value, backend, shape, True)


def target(td: Any, name: str = "the target", *, to_keep: bool = False) -> Any:
    """A handle to write to, followed by after_write(). It refuses a Python dict."""
    if isinstance(td, TensorDictBase):
        return td
    if not is_foreign(td):
        raise TypeError(f"{name} is a tensordict, not {type(td).__name__}")
    return torch_layer().to_handle(td, to_write=True, to_keep=to_keep)


def after_write(td: Any, handle: Any) -> None:
    if handle is not td:
        torch_layer().after_write(td, handle)


def for_workers(td: Any, attached: int) -> Any:
    return torch_layer().for_workers(td, attached) if is_foreign(td) else td


def writable_tensors(td: Any) -> list[Any]:
    return list(torch_layer().writable_tensors(td)) if is_foreign(td) else []


def for_map(td: Any, *, to_write: bool) -> Any:
    """The handle that a pool's map takes. Workers use a whole segment or file in place."""
    if not is_foreign(td):
        return td
    handles = torch_layer()
    handle = None if handles.has_non_tensors(td) else handles.own_handle(td)
    return handles.to_handle(td, to_write=to_write) if handle is None else handle


@contextlib.contextmanager
def writing(td: Any, name: str = "the target") -> Iterator[Any]:
    handle = target(td, name)
    yield handle
    after_write(td, handle)


TensorDictBase._torch_layer = torch_layer
