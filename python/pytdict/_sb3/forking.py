"""When forked workers may stand in for those of a start method."""

from __future__ import annotations

import ctypes
import os

from pytdict._vector.forking import obstacle_to_fork


def _cuda_has_started() -> bool:
    """The driver knows it whichever library started it, even by torch.cuda.is_available()."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)


def may_fork(start_method: str | None) -> bool:
    if start_method is not None:
        return start_method == "fork"
    return not (obstacle_to_fork() or _cuda_has_started())
