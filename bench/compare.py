#!/usr/bin/env python3
"""Time the peers on tdbench's cases, and print ours, the peer and the floor side by side.

Run it through bench/compare, which installs the newest peers. Each case is timed by tdbench and
then by the peer, back to back, and each figure is the median over the rounds.
"""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import peer_cases
import peer_worker_cases
import torch

TDBENCH = Path(__file__).resolve().parent.parent / "build/examples/tdbench"
PACKAGES = ["tensordict", "torch", "torchrl", "cpprb"]
BACKENDS = ["shm", "memmap"]
SAMPLE_SECONDS = 2e-3
CASE_SECONDS = 0.5
MIN_SAMPLES = 5


@dataclass(frozen=True)
class Target:
    """At least `speedup` times the peer's speed, and at most `of_floor` times the floor's time."""

    case: str
    speedup: float | None = None
    of_floor: float | None = None
    peer: str = "tensordict"

    def __str__(self) -> str:
        parts = [(self.speedup, "x"), (self.of_floor, "x floor")]
        return ", ".join(f"{bound:g}{unit}" for bound, unit in parts if bound)


TARGETS = [
    Target("view_row", 200),
    Target("zero_row", 100),
    Target("stack_copy", 300),
    Target("serial_update_at", 200),
    Target("clone_large", 4),
    Target("update_large", 1.3, of_floor=1.1),
    Target("zero_large", 2, of_floor=1.1),
    Target("gather_small", 12),
    Target("gather_frames", 5),
    Target("share_many", 100),
    Target("open_many", 10),
    Target("open_many_native", 300),
    Target("round_trip", 100, peer="mp.Pipe"),
    Target("round_trip", 10, peer="C pipes"),
    Target("oversubscribed", of_floor=1, peer="-"),
    Target("replay_sample", 10, peer="TorchRL"),
    Target("replay_sample", 2, peer="cpprb"),
    Target("replay_prioritized", 10, peer="TorchRL"),
    Target("replay_prioritized", 2, peer="cpprb"),
    Target("replay_prioritized", 2, peer="cpprb solo"),
    Target("publish", of_floor=1.2, peer="-"),
]
PYTHON_CASES = {
    **{(case, "tensordict"): make for case, make in peer_cases.CASES.items()},
    **peer_worker_cases.CASES,
}


@dataclass(frozen=True)
class Timing:
    ours_ns: float
    peer_ns: float | None
    floor_ns: float | None


def time_work(work: peer_cases.Work) -> float:
    def sample(repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            work.run()
        return (time.perf_counter() - start) / repeats

    sample(1)
    repeats = max(1, round(SAMPLE_SECONDS / sample(1)))
    samples: list[float] = []
    deadline = time.perf_counter() + CASE_SECONDS
    while len(samples) < MIN_SAMPLES or time.perf_counter() < deadline:
        samples.append(sample(repeats))
    return statistics.median(samples) * 1e9


def time_python_peer(target: Target, backend: str) -> float:
    where = "/dev/shm" if backend == "shm" else "/var/tmp"
    with tempfile.TemporaryDirectory(dir=where, prefix="tdict-compare-") as scratch:
        work = PYTHON_CASES[target.case, target.peer](peer_cases.Backing(backend, Path(scratch)))
        try:
            median = time_work(work)
            if not work.is_right():
                sys.exit(f"{target.peer}'s result for {target.case} on {backend} is wrong")
        finally:
            work.stop()
        return median


def run_tdbench(case: str, backend: str, threads: int) -> tuple[float, float | None]:
    options = ["--json", "--case", case, "--backend", backend, "--threads", str(threads)]
    (result,) = json.loads(subprocess.check_output([TDBENCH, *options]))
    return result["median_ns"], result["floor_ns"]


def time_both(target: Target, backend: str, threads: int) -> Timing:
    ours, floor = run_tdbench(target.case, backend, threads)
    if target.peer == "C pipes":
        return Timing(ours, run_tdbench("pipe_round_trip", backend, threads)[0], floor)
    return Timing(ours, time_python_peer(target, backend) if target.speedup else None, floor)


def median_of(values: list[float | None]) -> float | None:
    known = [value for value in values if value]
    return statistics.median(known) if known else None


def duration(ns: float | None) -> str:
    if ns is None:
        return "-"
    scale, unit = (1e6, "ms") if ns >= 1e6 else (1e3, "µs") if ns >= 1e3 else (1, "ns")
    return f"{ns / scale:.3g} {unit}"


def table_row(target: Target, backend: str, rounds: list[Timing]) -> list[str]:
    ours = statistics.median(timing.ours_ns for timing in rounds)
    peer = median_of([timing.peer_ns for timing in rounds])
    floor = median_of([timing.floor_ns for timing in rounds])
    met = True
    if target.speedup:
        met &= peer is not None and peer / ours >= target.speedup
    if target.of_floor:
        met &= floor is not None and ours / floor <= target.of_floor
    return [
        target.case,
        backend,
        target.peer,
        duration(ours),
        duration(peer),
        duration(floor),
        f"{peer / ours:.1f}x" if peer else "-",
        f"{ours / floor:.2f}x" if floor else "-",
        str(target),
        "met" if met else "MISSED",
    ]


def print_row(cells: list[str]) -> None:
    widths = [18, 7, 10, 8, 8, 8, 8, 8, 16, 6]
    padded = [
        cell.ljust(width) if column < 3 else cell.rjust(width)
        for column, (cell, width) in enumerate(zip(cells, widths, strict=True))
    ]
    print("| " + " | ".join(padded) + " |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    cases = list(dict.fromkeys(target.case for target in TARGETS))
    parser.add_argument("--case", action="append", choices=cases, help="repeatable")
    parser.add_argument("--backend", action="append", choices=BACKENDS, help="repeatable")
    parser.add_argument("--rounds", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads(), help="for both")
    args = parser.parse_args()
    if args.rounds < 1 or args.threads < 1:
        parser.error("--rounds and --threads must be at least 1")
    torch.set_num_threads(args.threads)

    peers = ", ".join(f"{name} {version(name)}" for name in PACKAGES)
    print(f"{peers}; {args.threads} threads, median of {args.rounds} rounds\n")
    heads = ["case", "backend", "peer", "libtdict", "its time", "floor", "speed-up", "vs floor"]
    print_row([*heads, "target", ""])
    print_row([":--"] * 3 + ["--:"] * 7)
    for target in TARGETS:
        for backend in args.backend or BACKENDS:
            if target.case in (args.case or cases):
                rounds = [time_both(target, backend, args.threads) for _ in range(args.rounds)]
                print_row(table_row(target, backend, rounds))


if __name__ == "__main__":
    main()
