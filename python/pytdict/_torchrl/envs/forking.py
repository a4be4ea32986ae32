"""Which environments can run in forked workers."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from pytdict._vector.forking import obstacle_to_fork

# A graphics context does not survive a fork, and the environment that gave the specs has made one.
_GRAPHICS_LIBRARY = re.compile(rb"/lib(EGL|GLX|OSMesa|vulkan)[._]")
_LOADED_FILES = Path("/proc/self/maps")


def obstacle_to_pool(env: Any) -> str | None:
    """Why a ParallelEnv needs TorchRL's own processes, if it does."""
    if env._mp_start_method not in (None, "fork"):
        return f"mp_start_method is {env._mp_start_method!r}"
    if env._metadata_from_workers:
        return "metadata_from_workers is set"
    if env.num_sub_threads != 1:
        return "num_sub_threads is not 1"
    if not (env._share_memory or env._memmap):
        return "shared_memory and memmap are both off"
    described = env.meta_data if isinstance(env.meta_data, list) else [env.meta_data]
    devices = {device for it in described for device in (it.device, *it.device_map.values())}
    if not env._use_buffers:
        devices.add(env.device)  # the workers get the caller's own tensors
    if any(device is not None and device.type != "cpu" for device in devices):
        return "the environments' tensors are not all on the CPU"
    renders = any("pixels" in str(key) for it in described for key in it.device_map)
    if renders and _GRAPHICS_LIBRARY.search(_LOADED_FILES.read_bytes()):
        return "the environments may render with OpenGL or Vulkan"
    return None if env._mp_start_method == "fork" else obstacle_to_fork()


def is_due_to_fork(error: Exception) -> bool:
    """PyTorch's refusal of a GPU, to an environment whose specs did not show that it uses one."""
    return isinstance(error, RuntimeError) and "forked subprocess" in str(error)
