"""Devices, their memory budgets, and what this process holds on each, for NumPy and PyTorch.

A device is a GPU such as "cuda:0", or "ram": host memory under a budget, which is the fast tier on
a machine without a GPU. Where none is named it is fast_device(). The budget of "cpu" is that of
pinned memory.

>>> from pytdict import memory
>>> td = memory.move(TensorDict({"x": np.zeros(100)}, [100]), "ram")
>>> memory.usage(td)
Usage(device=800, host=0)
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
    """The bytes of elements on a `device` and on the `host`, whatever storage they lie in."""

    device: int
    host: int


class Info(NamedTuple):
    """The memory counters of one device in this process. Sizes are in bytes.

    - `capacity`: the budget.
    - `requested`, `live`: what the blocks in use were asked for, and what they take.
    - `pending`, `cached`: freed blocks that the GPU may still be using, and those ready for reuse.
    - `reserved`: the sum of live, pending and cached.
    - `peak_requested`, `peak_live`, `peak_reserved`: the highest values since reset_peaks().
    - `allocations`, `releases`: how many blocks were taken from the system, and given back.
    - `copies`, `kernels`: on a GPU, the copies and fills queued, and the kernels launched.
    - `staged`: on a GPU, the bytes that passed through staging because they were not pinned.
    - `pinned_in_place`: on the CPU, the segments and files that are pinned where they are.
    - `refusals`, `refusal`: on the CPU, how often pages could not be locked, and the last reason.
    """

    capacity: int
    requested: int
    live: int
    pending: int
    cached: int
    reserved: int
    peak_requested: int
    peak_live: int
    peak_reserved: int
    allocations: int
    releases: int
    copies: int
    kernels: int
    staged: int
    pinned_in_place: int
    refusals: int
    refusal: str


def cuda_count() -> int:
    """The number of GPUs: 0 without a driver, or in a child forked after CUDA was used."""
    return _core.cuda_count()


def fast_device() -> str:
    """The name of the first GPU, or "ram" if there is none."""
    return _core.fast_device()


def _named(device: Device) -> str:
    return fast_device() if device is None else device_name(device)


def info(device: Device = None) -> Info:
    """The device's counters as they are now."""
    return Info._make(_core.memory_info(_named(device)))


def capacity(device: Device = None) -> int:
    """The budget in bytes: the total times the fraction. Going past it raises MemoryError."""
    return info(device).capacity


def set_fraction(fraction: float, device: Device = None) -> None:
    """Set the share of the device's total that this process may use: above 0, and up to 1."""
    _core.set_fraction(_named(device), fraction)


def set_total(bytes: int, device: Device = None, *, processes: int = 1) -> None:
    """Treat the device as having at most `bytes`, divided among `processes`. 0 means all of it."""
    _core.set_total(_named(device), bytes, processes)


def set_cache_limit(bytes: int, device: Device = None) -> None:
    """Keep at most `bytes` of freed blocks for reuse."""
    _core.set_cache_limit(_named(device), bytes)


def trim(device: Device = None) -> None:
    """Give the cached blocks back to the system."""
    _core.trim(_named(device))


def reset_peaks(device: Device = None) -> None:
    """Start the peak counters of info() again from the present values."""
    _core.reset_peaks(_named(device))


def _tensor_of(array: Any) -> _core.Tensor:
    if not is_array(array):
        raise TypeError(
            f"expected a tensordict, an array or a StatefulTensor, not {type(array).__name__}"
        )
    return NUMPY.numbers(array)


def usage(value: Any) -> Usage:
    """The bytes that a tensordict, an array or a StatefulTensor has on a device and on the host."""
    if isinstance(value, StatefulTensor):
        payload = value._core.payload()
        return Usage(0, 0) if payload is None else Usage(*_core.usage(payload))
    if is_foreign(value):
        value = convert.torch_layer().to_handle(value, leaves_only=True)
    return Usage(*_core.usage(value if isinstance(value, _core.Dict) else _tensor_of(value)))


def clone(value: Any, device: Device = None) -> Any:
    """A copy of a tensordict or an array in new memory, on `device` or its own.

    The copy of a StatefulTensor is a plain array.
    """
    if isinstance(value, StatefulTensor):
        return value.clone(device)
    where = None if device is None else place_on(device_name(device))
    if isinstance(value, _core.Dict):
        return value._clone(where)
    if is_foreign(value):
        return convert.torch_layer().cloned(value, where)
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
        convert.torch_layer().move(value, name)
    elif _tensor_of(value).device != name:
        return clone(value, name)  # type: ignore[no-any-return]
    return value
