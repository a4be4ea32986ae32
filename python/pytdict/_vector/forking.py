"""What a forked worker inherits, that one from a fresh interpreter would have made for itself."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import gc
import os
import random
import stat
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from pytdict._ipc.pool import Pool
from pytdict._ipc.task import Task
from pytdict._vector.reachable import package_of, reachable

# Their threads do not survive a fork, and a child that uses them hangs.
_THREADED_RUNTIMES = "jax", "tensorflow"
# A script's variables hold their environments and models, which no worker would make on import.
_FRAMEWORKS = {"gymnasium", "stable_baselines3", "torchrl", "pytdict"}
# No environment's noise comes from their own generators, and most are too large to search.
_LIBRARIES = {
    *sys.stdlib_module_names, *_FRAMEWORKS, "numpy", "torch", "torchgen", "torchvision", "triton",
    "tensordict", "sympy", "mpmath", "scipy", "pandas", "matplotlib", "networkx", "PIL", "cv2",
    "rich", "tensorboard", "google", "setuptools", "IPython", "pytest", "_pytest", "pluggy",
    "cuda", "functorch", "mujoco", "glfw", "tqdm", "psutil",
}  # fmt: skip
# An unseeded generator of NumPy's takes 128 bits from the system, so a shorter seed was given.
_LONGEST_SEED = 100
_OMP_PAUSE_SOFT, _PF_FORKNOEXEC = 1, 0x40


def _may_be_unseeded(it: Any) -> bool:
    if type(it) is np.random.SeedSequence:
        return type(it.entropy) is int and it.entropy >> _LONGEST_SEED > 0
    is_pythons = issubclass(type(it), random.Random) and type(it) is not random.SystemRandom
    return is_pythons and it is not random._inst


def _module_with_generator() -> str | None:
    """One whose variables, classes or objects hold a generator that may be unseeded."""
    modules = {name: it for name, it in sys.modules.copy().items() if type(it) is ModuleType}
    searched = {id(vars(it)) for it in modules.values()} | {id(np.random.mtrand._rand)}

    def is_leaf(it: Any) -> bool:
        if issubclass(type(it), type | FunctionType) and package_of(it) in _LIBRARIES:
            return True
        return id(it) in searched or type(it) is FrameType

    for name, module in modules.items():
        if name.partition(".")[0] in _LIBRARIES:
            continue
        roots = [it for key, it in vars(module).copy().items() if not str(key).startswith("__")]
        if module is modules.get("__main__"):
            roots = [it for it in roots if package_of(it) not in _FRAMEWORKS or _is_space(it)]
        found = reachable(roots, is_leaf, gc.is_tracked)
        if any(map(_may_be_unseeded, found.values())):
            return name
        searched.update(found)
    return None


def _is_space(it: Any) -> bool:
    return str(type(it).__module__).startswith("gymnasium.spaces")


def obstacle_to_fork() -> str | None:
    for name in filter(sys.modules.get, _THREADED_RUNTIMES):
        return f"{name} has been imported"
    if module := _module_with_generator():
        return f"{module} has a generator that may be unseeded, which every worker would copy"
    return None


def _end_openmp_threads() -> bool:
    """A child would wait for them for ever. Here they come back on demand."""
    pause = getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None)
    flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    # If this process is itself a fork, it may be the one that would wait.
    return bool(pause and not flags & _PF_FORKNOEXEC and pause(_OMP_PAUSE_SOFT) == 0)


def _reopen(fd: int) -> None:
    """Give a read-only file an offset of its own."""
    path, flags = f"/proc/self/fd/{fd}", fcntl.fcntl(fd, fcntl.F_GETFL)
    if flags & os.O_ACCMODE != os.O_RDONLY or not stat.S_ISREG(os.fstat(fd).st_mode):
        return
    # The library's segments and leases are among these, and a lock would not follow.
    is_locked = "\nlock:" in Path(f"/proc/self/fdinfo/{fd}").read_text()
    if is_locked or os.readlink(path).startswith(("/memfd:", "/proc/")):
        return
    own = os.open(path, flags & ~os.O_NOFOLLOW)
    try:
        os.lseek(own, os.lseek(fd, 0, os.SEEK_CUR), os.SEEK_SET)
        os.dup2(own, fd, os.get_inheritable(fd))
    finally:
        os.close(own)


def _after_fork(may_use_threads: bool) -> None:
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # the listing's own descriptor has gone
            _reopen(int(fd))
    for device in "cpu", "cuda":
        torch.set_autocast_enabled(device, False)
    torch.autocast_increment_nesting()
    while torch.autocast_decrement_nesting() > 0:  # or its cache of casts would never be cleared
        pass
    torch.clear_autocast_cache()
    if not may_use_threads:
        torch.set_num_threads = lambda _: None


def forked_pool(run: Callable[[Task], Any], make: Callable[[int], Any], **options: Any) -> Pool:
    """Worker i has `make(i)` as its context, which seeds the generators and has a close()."""
    may_use_threads = _end_openmp_threads()

    def begin(task: Task) -> Any:
        _after_fork(may_use_threads)
        return make(task.worker)

    # A worker keeps the modes in which it was forked. The default seed would be drawn from ours.
    with torch.inference_mode(False), torch.enable_grad():
        return Pool(run, init=begin, exit=lambda task: task.context.close(), seed=0, **options)
