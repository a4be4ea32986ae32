"""The same code on pytdict.torch and on tensordict."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import peer_cases
import plain_cases
import pytdict.torch
import torch
from peer_cases import Backing, Work, a_b_done, noise, same, transitions
from results import FLOOR, Result, Settings
from timing import BACKENDS, OURS, Times, medians, result_of, tdbench, time_case


def small(backing: Backing) -> Any:
    return transitions(backing, 64)


def get_leaf(backing: Backing) -> Work:
    td = small(backing)
    return Work(lambda: td["obs"], lambda: td["obs"].shape == (64, 17))


def set_leaf(backing: Backing) -> Work:
    td, leaf = small(backing), noise(64, 3)
    return Work(lambda: td.set("new", leaf), lambda: td["new"].data_ptr() == leaf.data_ptr())


def construct(backing: Backing) -> Work:
    leaves = a_b_done(backing, 64, 4).to_dict()
    make = backing.package.TensorDict
    return Work(lambda: make(leaves, [64]), lambda: len(make(leaves, [64]).keys()) == 3)


def stack_rows(backing: Backing) -> Work:
    td = small(backing)
    rows = list(td.unbind(0))
    return Work(lambda: torch.stack(rows), lambda: same(torch.stack(rows), td))


def apply(backing: Backing) -> Work:
    td = small(backing)
    return Work(lambda: td.apply(torch.clone), lambda: same(td.apply(torch.clone), td))


def add(backing: Backing) -> Work:
    td = small(backing).exclude(("next", "done"))
    return Work(lambda: td + td, lambda: same(td + td, td * 2))


# The speed-up that each of tdbench's cases is to reach.
TARGETS: Times = {
    "view_row": 20,
    "zero_row": 20,
    "stack_copy": 20,
    "serial_update_at": 20,
    "share_many": 20,
    "clone_large": 4,
    "update_large": 1.3,
    "zero_large": 2,
    "gather_small": 12,
    "gather_frames": 5,
    "open_many": 10,
}
# These make or take a tensor object for each leaf. They are on the heap, and have no target.
EVERYDAY = {case.__name__: case for case in (get_leaf, set_leaf, construct, stack_rows, apply, add)}
HAVE_FLOORS = {"clone_large", "update_large", "zero_large", "gather_small", "gather_frames"}


def race(case: str, make: Callable[[Backing], Work], backend: str, rounds: int) -> Result:
    peers = {"tensordict": make}
    peers |= {peer: loop for (name, peer), loop in plain_cases.CASES.items() if name == case}

    def time_round() -> Times:
        times = {OURS: time_case(make, backend, package=pytdict.torch)}
        times |= {peer: time_case(rival, backend) for peer, rival in peers.items()}
        return times | ({FLOOR: tdbench(case, backend)[FLOOR]} if case in HAVE_FLOORS else {})

    targets = {"tensordict": TARGETS[case]} if case in TARGETS else {}
    return result_of(case, backend, medians(rounds, time_round), list(peers), targets)


def python(settings: Settings) -> Iterator[Result]:
    pytdict.set_threads(torch.get_num_threads())
    for case in filter(settings.wants, TARGETS):
        for backend in BACKENDS:
            yield race(case, peer_cases.CASES[case], backend, settings.rounds)
    for case in filter(settings.wants, EVERYDAY):
        yield race(case, EVERYDAY[case], "heap", settings.rounds)
