"""Device names and places for new memory, in the form that the extension takes."""

from __future__ import annotations

import os
import sys
from typing import Any, TypeAlias

from pytdict import _core

PathLike: TypeAlias = str | os.PathLike[str]
# "cpu", "ram", "cuda", "cuda:1", a GPU's index, or a torch.device.
Device: TypeAlias = Any


def place(
    backing: int, name: PathLike | None = None, non_tensor_bytes: int = 0, flags: int = 0
) -> _core.Place:
    return backing, None if name is None else os.fsencode(name), 0, flags, non_tensor_bytes, "cpu"


def place_on(device: str) -> _core.Place:
    return _core.HEAP if device == "cpu" else _core.DEVICE, None, 0, 0, 0, device


def torch_cuda() -> Any:
    """`torch.cuda` if it is in use. Until then its device and stream are the defaults."""
    cuda = sys.modules.get("torch.cuda")
    return cuda if cuda is not None and cuda.is_initialized() else None


def device_name(device: Device) -> str:
    name = f"cuda:{device}" if isinstance(device, int) else str(device)
    if name == "cuda" and (cuda := torch_cuda()):
        return f"cuda:{cuda.current_device()}"
    try:
        return _core.device_name("cpu" if name == "cpu:0" else name)
    except ValueError:
        raise RuntimeError(f"a device is 'cpu', 'ram' or a CUDA GPU, not {device!r}") from None


def is_gpu(name: str | None) -> bool:
    return name is not None and name.startswith("cuda")
