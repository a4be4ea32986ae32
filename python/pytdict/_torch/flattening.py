"""Where environments meet in a flattened [envs, time], so that a replay buffer can cut there."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling

from pytdict._torch.private_api.access import tensors_in


def noting_run(reshape: Callable[..., Any]) -> Callable[..., Any]:
    """The rule is that of run_in() in lib/dict/reshape.c."""

    @functools.wraps(reshape)
    def method(td: Any, *args: Any, **kwargs: Any) -> Any:
        flat = reshape(td, *args, **kwargs)
        if not is_dynamo_compiling() and len(old := td.batch_size) > 1 == len(flat.batch_size):
            if td.names[0] == "time":
                flat._run = int(old[-1] > 1)
            else:
                flat._run = 0 if old[-1] in (1, old.numel()) else old[-1]
        return flat

    return method


def _run_of_view(leaf: Any, rows: int) -> int:
    base = leaf._base
    if base is None or base.ndim <= leaf.ndim or base.shape[2:] != leaf.shape[1:]:
        return 0
    if not (leaf.numel() and base.shape[1] > 1 and leaf.is_contiguous() and base.is_contiguous()):
        return 0
    first = (leaf.storage_offset() - base.storage_offset()) // leaf[0].numel()
    steps: int = base.shape[1]
    return math.gcd(steps, first, rows) if first % steps + rows > steps else 0


def run_in(td: Any) -> int:
    """How many rows at a time are sure to be of one environment; 0 if nothing tells.

    A part of a flattened dict, or one of tensordict's own, shows it only in its views.
    """
    run: int | None = getattr(td, "_run", None)
    if run is not None and len(td) % (run or 1) == 0:
        return run
    return math.gcd(*(_run_of_view(leaf, len(td)) for leaf in tensors_in(td)))
