"""When forked workers may stand in for those of a start method, and what they inherit."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from pytdict._vector.buffers import Array
from pytdict._vector.forking import obstacle_to_fork, reseed, unseeded_generators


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


def _set_generators(numpy_state: Any, torch_state: Array) -> None:
    np.random.set_state(numpy_state)
    torch.set_rng_state(torch.from_numpy(torch_state))


def preparation(start_method: str | None) -> Callable[[], None]:
    """What gives a worker the random states that it would have had with this start method."""
    if start_method is None:
        return partial(reseed, unseeded_generators())
    return partial(_set_generators, np.random.get_state(), torch.get_rng_state().numpy())
