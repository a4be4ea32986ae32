"""Which environments are known to behave in one process as they do in a process each."""

from __future__ import annotations

import enum
import numbers
import sys
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from pytdict._vector.reachable import package_of, reachable

# The environments of the first three, and what they are built from, keep no state in globals.
_KNOWN = {
    "gymnasium", "ale_py", "torchrl", "tensordict", "torch", "numpy", "mujoco", "Box2D",
    *sys.stdlib_module_names,
} - {"ctypes", "_ctypes"}  # fmt: skip
_CONSTANTS = (
    type, ModuleType, type(None), type(...), str, bytes, numbers.Number, range, enum.Enum,
    np.dtype, np.generic, torch.dtype, torch.device,
)  # fmt: skip
# Only what these refer to can change.
_HOLDERS = tuple, frozenset, slice, FunctionType, MethodType, BuiltinFunctionType


class Sharing:
    """The environments of one worker."""

    def __init__(self) -> None:
        self._mutable: dict[int, Any] = {}

    def admits(self, env: Any) -> bool:
        """Whether all of it is known code, and it shares nothing mutable with the earlier ones."""
        parts = reachable([env], lambda it: issubclass(type(it), _CONSTANTS))
        if not _KNOWN.issuperset(map(package_of, parts.values())):
            return False
        # Such as Gymnasium's metadata, which instances refer to and do not change.
        classes = {base for it in parts.values() for base in type(it).__mro__}
        metadata = [vars(it).get("metadata") for it in classes]
        fixed = reachable(metadata, lambda it: issubclass(type(it), _CONSTANTS))
        mutable = {
            key: it
            for key, it in parts.items()
            if key not in fixed and not issubclass(type(it), _CONSTANTS + _HOLDERS)
        }
        is_apart = self._mutable.keys().isdisjoint(mutable)
        self._mutable |= mutable
        return is_apart
