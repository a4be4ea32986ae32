#!/usr/bin/env python3
"""Time pytdict.torch and tensordict on the same code. Run it as bench/compare --python."""

from __future__ import annotations

import argparse
import statistics
import sys
import tempfile
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import peer_cases
import pytdict.torch
import tensordict
import torch
from compare import BACKENDS, duration, time_work
from peer_cases import Backing, Work, a_b_done, control, noise, same


def small(backing: Backing) -> Any:
    return control(backing, 64)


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
TARGETS = {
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


def time_case(make: Callable[[Backing], Work], backend: str, package: Any) -> float:
    where = "/dev/shm" if backend == "shm" else "/var/tmp"
    with tempfile.TemporaryDirectory(dir=where, prefix="tdict-compare-") as scratch:
        work = make(Backing(backend, Path(scratch), package))
        median = time_work(work)
        if not work.is_right():
            sys.exit(f"{package.__name__}'s result for {make.__name__} on {backend} is wrong")
        return median


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", action="append", choices=[*TARGETS, *EVERYDAY], help="repeatable")
    parser.add_argument("--backend", action="append", choices=BACKENDS, help="repeatable")
    parser.add_argument("--rounds", type=int, default=3, help="default: %(default)s")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    pytdict.set_threads(torch.get_num_threads())

    peers = ", ".join(f"{name} {version(name)}" for name in ("tensordict", "torch"))
    print(f"{peers}; {torch.get_num_threads()} threads, median of {args.rounds} rounds\n")
    print("| case | backend | pytdict | tensordict | speed-up | target | |")
    print("|:--|:--|--:|--:|--:|--:|--:|")
    for case in args.case or [*TARGETS, *EVERYDAY]:
        make, target = EVERYDAY.get(case) or peer_cases.CASES[case], TARGETS.get(case)
        for backend in (args.backend or BACKENDS) if target else ["heap"]:
            rounds = [
                [time_case(make, backend, package) for package in (pytdict.torch, tensordict)]
                for _ in range(args.rounds)
            ]
            ours, theirs = map(statistics.median, zip(*rounds, strict=True))
            cells = [case, backend, duration(ours), duration(theirs), f"{theirs / ours:.1f}x"]
            cells += (
                [f"{target}x", "met" if theirs >= target * ours else "MISSED"]
                if target
                else ["-", ""]
            )
            print("| " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
