"""Remembering that a dict was flattened from [envs, time], for a replay buffer to split there."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling

from pytdict._torch.private_api.access import tensors_in


def recording_env_steps(reshape: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a reshape to record the steps per environment, by the rule of the library's own."""

    @functools.wraps(reshape)
    def method(td: Any, *args: Any, **kwargs: Any) -> Any:
        flat = reshape(td, *args, **kwargs)
        if not is_dynamo_compiling() and len(old := td.batch_size) > 1 == len(flat.batch_size):
            if td.names[0] == "time":
                flat._env_steps = int(old[-1] > 1)
            else:
                flat._env_steps = 0 if old[-1] in (1, old.numel()) else old[-1]
        return flat

    return method


def _steps_in_view(leaf: Any, rows: int) -> int:
    base = leaf._base
    if base is None or base.ndim <= leaf.ndim or base.shape[2:] != leaf.shape[1:]:
        return 0
    if not (leaf.numel() and base.shape[1] > 1 and leaf.is_contiguous() and base.is_contiguous()):
        return 0
    first = (leaf.storage_offset() - base.storage_offset()) // leaf[0].numel()
    steps: int = base.shape[1]
    return math.gcd(steps, first, rows) if first % steps + rows > steps else 0


def steps_per_env(td: Any) -> int:
    """How many consecutive rows are sure to be of one environment, or 0 if nothing tells.

    A part of a flattened dict, or one of tensordict's own, shows it only in its leaves' views.
    """
    steps: int | None = getattr(td, "_env_steps", None)
    if steps is not None and len(td) % (steps or 1) == 0:
        return steps
    return math.gcd(*(_steps_in_view(leaf, len(td)) for leaf in tensors_in(td)))
