"""When forked workers may stand in for those of a start method, and what they inherit."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from pytdict._vector.buffers import Array

# Their threads do not survive a fork, and an environment that used them would hang.
_THREADED_RUNTIMES = "jax", "tensorflow"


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
    return not (any(map(sys.modules.get, _THREADED_RUNTIMES)) or _cuda_has_started())


def _set_generators(numpy_state: Any, torch_state: Array) -> None:
    np.random.set_state(numpy_state)
    torch.set_rng_state(torch.from_numpy(torch_state))


def inherited_generators() -> Callable[[], None]:
    """What gives a worker this process's random states, which a plain fork would have kept."""
    return partial(_set_generators, np.random.get_state(), torch.get_rng_state().numpy())
