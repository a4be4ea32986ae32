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
                steps = int(old[-1] > 1)
            else:
                steps = 0 if old[-1] in (1, old.numel()) else old[-1]
            flat._runs = steps, 0, old.numel()
        return flat

    return method


def record_range(td: Any, part: Any, start: int) -> None:
    """`part` has rows of the flattened `td`, from `start` on."""
    steps, first, rows = td._runs
    if td.batch_size == (rows,):
        part._runs = steps, (first + start) % (steps or 1), len(part)


def recording_pieces(split: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a method that cuts a dict into consecutive pieces."""

    @functools.wraps(split)
    def method(td: Any, *args: Any, **kwargs: Any) -> Any:
        pieces, start = split(td, *args, **kwargs), 0
        if td._runs and not is_dynamo_compiling():
            for piece in pieces:
                record_range(td, piece, start)
                start += len(piece)
        return pieces

    return method


def _place_in_base(leaf: Any) -> tuple[int, int] | None:
    """If it views rows of an [envs, time] tensor: that time, and its first row there."""
    base = leaf._base
    if base is None or base.ndim <= leaf.ndim or base.shape[2:] != leaf.shape[1:]:
        return None
    if not (leaf.numel() and base.shape[1] > 1 and leaf.is_contiguous() and base.is_contiguous()):
        return None
    return base.shape[1], (leaf.storage_offset() - base.storage_offset()) // leaf[0].numel()


def runs_of(td: Any, has_source: bool) -> tuple[int, int]:
    """How many consecutive rows are of one environment, and which of those the first row is.

    Both are 0 if nothing tells. One of tensordict's own dicts shows it only in its leaves' views.
    If those disagree, the runs end wherever those of any leaf do.
    """
    steps, first, rows = getattr(td, "_runs", None) or (0, 0, None)
    if rows == len(td):
        return steps, first
    places = {it for leaf in tensors_in(td) if (it := _place_in_base(leaf))}
    runs = [(steps, at) for steps, at in places if at % steps + len(td) > steps]
    if not runs and not has_source and len(places) == 1:
        # Rows of a later environment may well be added right after those of the one before it.
        runs = [(steps, at) for steps, at in places if at >= steps]
    if not runs:
        return 0, 0
    first = runs[0][1]
    steps = math.gcd(*(math.gcd(length, at - first) for length, at in runs))
    return steps, first % steps
