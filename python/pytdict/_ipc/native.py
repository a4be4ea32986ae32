"""Callbacks that are compiled code, and which a worker calls without Python."""

from __future__ import annotations

import ctypes
from typing import Any

from pytdict import _core

_FUNCTION: Any = ctypes._CFuncPtr  # type: ignore[attr-defined]
_REFERENCE = type(ctypes.byref(ctypes.c_int()))
_POINTERS: Any = (ctypes.c_void_p, ctypes.c_char_p, ctypes._Pointer, _FUNCTION, _REFERENCE)


def is_native(callback: object) -> bool:
    return isinstance(callback, _FUNCTION) or type(callback).__name__ == "PyCapsule"


def as_address(value: Any) -> int:
    """What a pointer or capsule points to, or where a buffer's memory is. None is NULL."""
    if value is None:
        return 0
    if isinstance(value, _POINTERS):
        return ctypes.cast(value, ctypes.c_void_p).value or 0
    try:
        return _core.address_in(value)
    except TypeError:
        raise TypeError(
            "a native callback's context must be a ctypes pointer, a capsule or a buffer, "
            f"not {type(value).__name__}"
        ) from None
