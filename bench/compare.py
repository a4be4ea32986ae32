#!/usr/bin/env python3
"""Time pytorch/tensordict on tdbench's cases, and print ours, the peer and the floor side by side.

Run it through bench/compare, which installs the newest tensordict. Each case is timed by tdbench
and then by the peer, back to back, and each figure is the median over the rounds.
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
from pathlib import Path

import peer_cases
import tensordict
import torch

TDBENCH = Path(__file__).resolve().parent.parent / "build/examples/tdbench"
BACKENDS = ["shm", "memmap"]
SAMPLE_SECONDS = 2e-3
CASE_SECONDS = 0.5
MIN_SAMPLES = 5


@dataclass(frozen=True)
class Target:
    """At least `speedup` times the peer's speed, and at most `of_floor` times the floor's time."""

    speedup: float
    of_floor: float | None = None

    def __str__(self) -> str:
        return f"{self.speedup:g}x" + (f", {self.of_floor:g}x floor" if self.of_floor else "")


TARGETS = {
    "view_row": Target(200),
    "zero_row": Target(100),
    "stack_copy": Target(300),
    "serial_update_at": Target(200),
    "clone_large": Target(4),
    "update_large": Target(1.3, of_floor=1.1),
    "zero_large": Target(2, of_floor=1.1),
    "gather_small": Target(12),
    "gather_frames": Target(5),
    "share_many": Target(100),
    "open_many": Target(10),
    "open_many_native": Target(300),
}


@dataclass(frozen=True)
class Timing:
    ours_ns: float
    peer_ns: float
    floor_ns: float | None


def time_peer(case: str, backend: str) -> float:
    where = "/dev/shm" if backend == "shm" else "/var/tmp"
    with tempfile.TemporaryDirectory(dir=where, prefix="tdict-compare-") as scratch:
        work = peer_cases.CASES[case](peer_cases.Backing(backend, Path(scratch)))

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
        if not work.is_right():
            sys.exit(f"tensordict's result for {case} on {backend} is wrong")
        return statistics.median(samples) * 1e9


def time_both(case: str, backend: str, threads: int) -> Timing:
    options = ["--json", "--case", case, "--backend", backend, "--threads", str(threads)]
    (ours,) = json.loads(subprocess.check_output([TDBENCH, *options]))
    return Timing(ours["median_ns"], time_peer(case, backend), ours["floor_ns"])


def duration(ns: float | None) -> str:
    if ns is None:
        return "-"
    scale, unit = (1e6, "ms") if ns >= 1e6 else (1e3, "µs") if ns >= 1e3 else (1, "ns")
    return f"{ns / scale:.3g} {unit}"


def table_row(case: str, backend: str, rounds: list[Timing]) -> list[str]:
    ours = statistics.median(timing.ours_ns for timing in rounds)
    peer = statistics.median(timing.peer_ns for timing in rounds)
    floors = [timing.floor_ns for timing in rounds if timing.floor_ns]
    floor = statistics.median(floors) if floors else None
    target = TARGETS[case]
    met = peer / ours >= target.speedup
    if target.of_floor and floor:
        met &= ours / floor <= target.of_floor
    return [
        case,
        backend,
        duration(ours),
        duration(peer),
        duration(floor),
        f"{peer / ours:.1f}x",
        f"{ours / floor:.2f}x" if floor else "-",
        str(target),
        "met" if met else "MISSED",
    ]


def print_row(cells: list[str]) -> None:
    widths = [16, 7, 9, 10, 9, 8, 8, 16, 6]
    padded = [
        cell.ljust(width) if column < 2 else cell.rjust(width)
        for column, (cell, width) in enumerate(zip(cells, widths, strict=True))
    ]
    print("| " + " | ".join(padded) + " |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", action="append", choices=list(TARGETS), help="repeatable")
    parser.add_argument("--backend", action="append", choices=BACKENDS, help="repeatable")
    parser.add_argument("--rounds", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads(), help="for both")
    args = parser.parse_args()
    if args.rounds < 1 or args.threads < 1:
        parser.error("--rounds and --threads must be at least 1")
    torch.set_num_threads(args.threads)

    print(f"tensordict {tensordict.__version__}, torch {torch.__version__}, ", end="")
    print(f"{args.threads} threads, median of {args.rounds} rounds\n")
    heads = ["case", "backend", "libtdict", "tensordict", "floor", "speed-up", "vs floor", "target"]
    print_row([*heads, ""])
    print_row([":--"] * 2 + ["--:"] * 7)
    for case in args.case or TARGETS:
        for backend in args.backend or BACKENDS:
            rounds = [time_both(case, backend, args.threads) for _ in range(args.rounds)]
            print_row(table_row(case, backend, rounds))


if __name__ == "__main__":
    main()
