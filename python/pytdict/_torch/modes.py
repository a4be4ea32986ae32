"""PyTorch's tracers and modes, which must see operations that the extension would hide."""

from __future__ import annotations

from typing import Any

import torch
from torch.compiler import is_compiling
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _disable_current_modes

# Each is true while something must see every operation.
TRACERS = (
    torch._C._len_torch_dispatch_stack,
    torch._C._are_functorch_transforms_active,
    torch._C._is_tracing,
)


def is_traced() -> bool:
    return is_compiling() or any(is_on() for is_on in TRACERS)


def function_mode_watches() -> bool:
    """torch.set_default_device() is a mode too, but changes nothing that the extension does."""
    modes = torch.overrides._get_current_function_mode_stack()
    return any(type(mode) is not DeviceContext for mode in modes)


def plain_view(leaf: Any, index: Any) -> Any:
    """A row keeps its views, so they may not depend on the mode in which it is first read."""
    if torch.is_grad_enabled() or torch.is_inference_mode_enabled() or is_traced():
        with _disable_current_modes(), torch._C._DisableFuncTorch(), torch.inference_mode(False):
            return leaf[index]
    torch._C._set_grad_enabled(True)
    try:
        return leaf[index]
    finally:
        torch._C._set_grad_enabled(False)
