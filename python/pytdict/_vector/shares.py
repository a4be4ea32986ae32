"""Which environments each process steps. An environment cannot move once it has been made.

The last share may be the caller's, who has other work, so it is never larger than another.
"""

from __future__ import annotations

import heapq
from collections.abc import Sequence


def _digit_sum(number: int, base: int) -> int:
    return number and number % base + _digit_sum(number // base, base)


def deal(envs: int, processes: int) -> list[list[int]]:
    """Equal shares, dealt in a Thue-Morse order.

    Lists of uneven environments come in runs or in cycles. Blocks would give a whole run to one
    process, and dealing in turn would give it the same place in every cycle.
    """
    shares: list[list[int]] = [[] for _ in range(processes)]
    in_full_turns = envs - envs % processes
    for env in range(envs):
        place = _digit_sum(env, max(processes, 2)) if env < in_full_turns else env
        shares[place % processes].append(env)
    return shares


def balance(costs: Sequence[float], processes: int) -> list[list[int]]:
    """Shares of about equal cost: the costliest environment left goes to the least loaded."""
    loads: list[tuple[float, int, list[int]]] = [(0, 0, []) for _ in range(processes)]
    for env in sorted(range(len(costs)), key=costs.__getitem__, reverse=True):
        load, count, share = loads[0]
        heapq.heapreplace(loads, (load + costs[env], count + 1, [*share, env]))
    return [sorted(share) for _, _, share in sorted(loads, reverse=True)]
