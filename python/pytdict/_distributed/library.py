"""Loading the MPI extension, and checking that mpi4py's communicators mean the same to it."""

from __future__ import annotations

import functools
import importlib
import os
import re
import sys
from typing import Any

_HOW_TO_BUILD = (
    "install MPI's headers and pkg-config (libopenmpi-dev on Debian and Ubuntu, openmpi-devel on "
    "Fedora), and then pytdict again from its source: "
    "pip install --force-reinstall --no-cache-dir '.[mpi]'"
)
_is_child_of_rank = False


@functools.cache
def extension() -> Any:
    try:
        return importlib.import_module("pytdict._mpi")
    except ModuleNotFoundError:
        raise ImportError(f"pytdict was built without MPI; {_HOW_TO_BUILD}") from None
    except ImportError as error:
        raise ImportError(f"pytdict cannot load its MPI ({error}); {_HOW_TO_BUILD}") from None


def _mpi4py() -> Any:
    """Importing it would start MPI, and whoever has a communicator has done that."""
    return sys.modules.get("mpi4py.MPI")


def _after_fork() -> None:
    global _is_child_of_rank
    _is_child_of_rank = _mpi4py() is not None and _mpi4py().Is_initialized()


os.register_at_fork(after_in_child=_after_fork)


def _name_in(description: str) -> str:
    return " ".join(re.split(r"[,\n\0]", description)[0].split())


def fortran_handle(comm: Any) -> int:
    """The number by which the extension finds mpi4py's `comm`, once it is known to be safe."""
    mpi = _mpi4py()
    if mpi is None or not isinstance(comm, mpi.Comm):
        raise TypeError(f"expected an mpi4py communicator, not {type(comm).__name__}")
    if _is_child_of_rank:
        raise RuntimeError("a forked child cannot use MPI; leave that to its rank")
    if not mpi.Is_initialized() or mpi.Is_finalized():
        raise RuntimeError("MPI is not running: it has not been started, or has been finalised")
    world, has_started, ours = extension().library()
    if world != mpi.COMM_WORLD.handle or not has_started:
        raise RuntimeError(
            f"mpi4py runs on another MPI library ({_name_in(mpi.Get_library_version())}) than "
            f"pytdict ({_name_in(ours)}); build pytdict with MPI_MODULE set to the pkg-config "
            "name of mpi4py's, or point MPI4PY_LIBMPI at pytdict's"
        )
    if comm == mpi.COMM_NULL:
        raise ValueError("the communicator is COMM_NULL")
    return int(comm.py2f())


@functools.cache
def attribute_key() -> int:
    """Under this an mpi4py communicator keeps an object of ours, until it is freed."""
    return int(_mpi4py().Comm.Create_keyval())
