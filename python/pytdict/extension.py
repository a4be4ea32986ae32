"""Passing dicts to and from a shared library, with ctypes.

    >>> library = load_library(get_library())
    >>> library.tdict_zero_.restype = check
    >>> td = TensorDict({"x": np.ones(2)}, [2])
    >>> with borrow(td) as pointer:
    ...     library.tdict_zero_(pointer)
    >>> td["x"]
    array([0., 0.])

An extension module in C, C++ or Cython uses `pytdict.h` instead; see `pytdict.get_include()`.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections.abc import Iterator
from typing import Any

from pytdict import _core
from pytdict._dict.classes import TensorDictBase
from pytdict._interop.loans import lend

__all__ = ["DictPointer", "adopt", "borrow", "check", "load_library"]


class DictPointer(ctypes.c_void_p):
    """A `tdict *`, for `argtypes`, for `restype`, and for an out-parameter with `byref()`."""


class _BorrowedPointer(DictPointer):
    pass


def load_library(path: str | os.PathLike[str]) -> ctypes.CDLL:
    """`ctypes.CDLL(path)`, or ImportError if it is linked to another copy of libtdict."""
    library = ctypes.CDLL(os.fspath(path))
    if hasattr(library, "tdict_version"):
        _core.check_library_of(ctypes.cast(library.tdict_version, ctypes.c_void_p).value or 0)
    return library


@contextlib.contextmanager
def borrow(td: Any, *, write: bool = True) -> Iterator[DictPointer]:
    """Lend any tensordict to C, as a pointer that becomes NULL at the end of the `with` block.

    C sees the same values, in a locked shallow copy of the structure. Autograd takes every leaf as
    written, unless `write=False` promises that C only reads.
    """
    handle, written = lend(td)
    copy = _core.locked_copy(handle)
    pointer = _BorrowedPointer(_core.address_of(copy))
    try:
        yield pointer
    finally:
        pointer.value = None
        if write:
            written()
        del handle, written, copy  # or a traceback would go on holding the tensors


def adopt(pointer: DictPointer) -> TensorDictBase:
    """The NumPy dict for a reference that C has handed over. `pointer` becomes NULL."""
    if isinstance(pointer, _BorrowedPointer):
        raise ValueError("the pointer is only borrowed; adopt the result of tdict_retain()")
    if not isinstance(pointer, DictPointer):
        # Without a restype, ctypes would have cut the address to 32 bits.
        raise TypeError(
            f"expected a DictPointer, not {type(pointer).__name__}; make that the restype"
        )
    address, pointer.value = pointer.value, None
    td: TensorDictBase = _core.adopt(address or 0)
    return td


def check(status: int) -> None:
    """Raise pytdict's exception for a `tdict_status` other than 0. It can serve as a `restype`."""
    _core.check_status(status)
