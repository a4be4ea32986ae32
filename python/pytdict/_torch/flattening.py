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


def _runs_in_view(leaf: Any, rows: int) -> tuple[int, int] | None:
    base = leaf._base
    if base is None or base.ndim <= leaf.ndim or base.shape[2:] != leaf.shape[1:]:
        return None
    if not (leaf.numel() and base.shape[1] > 1 and leaf.is_contiguous() and base.is_contiguous()):
        return None
    steps = base.shape[1]
    first = (leaf.storage_offset() - base.storage_offset()) // leaf[0].numel() % steps
    return (steps, first) if first + rows > steps else None


def runs_of(td: Any) -> tuple[int, int]:
    """How many consecutive rows are of one environment, and which of those the first row is.

    Both are 0 if nothing tells. A part of a flattened dict, or one of tensordict's own, shows it
    only in its leaves' views. If those disagree, the runs end wherever those of any leaf do.
    """
    steps: int | None = getattr(td, "_env_steps", None)
    if steps is not None and len(td) % (steps or 1) == 0:
        return steps, 0
    runs = [it for leaf in tensors_in(td) if (it := _runs_in_view(leaf, len(td)))]
    if not runs:
        return 0, 0
    first = runs[0][1]
    steps = math.gcd(*(math.gcd(length, phase - first) for length, phase in runs))
    return steps, first % steps
