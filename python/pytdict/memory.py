"""Devices, their budgets, and what this process holds on each. It serves both backends.

A device is "cuda:0" and the like, or "ram": host memory under a budget, the fast tier without a
GPU. Where none is named it is fast_device(). The budget of "cpu" is that of pinned memory.
"""

from __future__ import annotations

from typing import Any, NamedTuple, TypeVar

from pytdict import _core
from pytdict._backend.arrays import NUMPY, is_array
from pytdict._backend.from_torch import is_torch_tensor
from pytdict._device.places import Device, device_name, place_on
from pytdict._dict.base import is_foreign
from pytdict._interop import convert
from pytdict._train.stateful import StatefulTensor

__all__ = [
    "Info",
    "Usage",
    "capacity",
    "clone",
    "cuda_count",
    "fast_device",
    "info",
    "move",
    "reset_peaks",
    "set_cache_limit",
    "set_fraction",
    "set_total",
    "trim",
    "usage",
]

T = TypeVar("T")


class Usage(NamedTuple):
    """Bytes of elements on each side, not of the storage that they lie in."""

    device: int
    host: int


class Info(NamedTuple):
    """Sizes are in bytes. A freed block is pending until the GPU is done with it, then cached."""

    capacity: int
    requested: int  # what the live blocks were asked for
    live: int
    pending: int
    cached: int
    reserved: int  # the sum of those three
    peak_requested: int
    peak_live: int
    peak_reserved: int
    allocations: int  # blocks taken from the system,
    releases: int  # and given back
    copies: int  # a GPU: copies and fills queued with the driver
    kernels: int  # a GPU: kernels launched, for strides, indices and casts
    staged: int  # a GPU: bytes that passed through staging, as they were not pinned
    pinned_in_place: int  # the CPU: segments and files, which are not blocks
    refusals: int  # the CPU: how often pages could not be locked,
    refusal: str  # and why, the last time


def cuda_count() -> int:
    """0 without a driver, or in a child that was forked after CUDA was used."""
    return _core.cuda_count()


def fast_device() -> str:
    """The first GPU, or without one "ram"."""
    return _core.fast_device()


def _named(device: Device) -> str:
    return fast_device() if device is None else device_name(device)


def info(device: Device = None) -> Info:
    return Info._make(_core.memory_info(_named(device)))


def capacity(device: Device = None) -> int:
    """The total times the fraction. An allocation that would pass it is a MemoryError."""
    return info(device).capacity


def set_fraction(fraction: float, device: Device = None) -> None:
    """Replace this process's fraction, which starts as 1 and lies in (0, 1]."""
    _core.set_fraction(_named(device), fraction)


def set_total(bytes: int, device: Device = None, *, processes: int = 1) -> None:
    """Count the total as no more than `bytes`, or with 0 as all, and divide it among processes."""
    _core.set_total(_named(device), bytes, processes)


def set_cache_limit(bytes: int, device: Device = None) -> None:
    """Keep at most this much of freed blocks for reuse."""
    _core.set_cache_limit(_named(device), bytes)


def trim(device: Device = None) -> None:
    """Give the cached blocks back to the system."""
    _core.trim(_named(device))


def reset_peaks(device: Device = None) -> None:
    _core.reset_peaks(_named(device))


def _tensor_of(array: Any) -> _core.Tensor:
    if not is_array(array):
        raise TypeError(
            f"expected a tensordict, an array or a StatefulTensor, not {type(array).__name__}"
        )
    return NUMPY.numbers(array)


def usage(value: Any) -> Usage:
    """Of a tensordict, an array or a StatefulTensor."""
    if isinstance(value, StatefulTensor):
        payload = value._core.payload()
        return Usage(0, 0) if payload is None else Usage(*_core.usage(payload))
    if is_foreign(value):
        value = convert.torch_handles().to_handle(value, leaves_only=True)
    return Usage(*_core.usage(value if isinstance(value, _core.Dict) else _tensor_of(value)))


def clone(value: Any, device: Device = None) -> Any:
    """A copy in new memory, on `device` or its own. That of a StatefulTensor is a plain array."""
    if isinstance(value, StatefulTensor):
        return value.clone(device)
    where = None if device is None else place_on(device_name(device))
    if isinstance(value, _core.Dict):
        return value._clone(where)
    if is_foreign(value):
        return convert.torch_handles().cloned(value, where)
    backend = convert.torch_backend() if is_torch_tensor(value) else NUMPY
    return backend.to_leaf(_tensor_of(value).clone(where))


def move(value: T, device: Device) -> T:
    """Move a tensordict or a StatefulTensor in place, and return it.

    An array cannot change its memory, so the result is a copy unless it is there already.
    """
    name = device_name(device)
    if isinstance(value, StatefulTensor):
        value.move_(name)
    elif isinstance(value, _core.Dict):
        if value._device != name:
            value._move(place_on(name))
    elif is_foreign(value):
        convert.torch_handles().move(value, name)
    elif _tensor_of(value).device != name:
        return clone(value, name)  # type: ignore[no-any-return]
    return value
