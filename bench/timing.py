"""Timing a piece of work in Python, or a case in tdbench."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from peer_cases import Backing, Work
from results import FLOOR, Result

TDBENCH = os.environ.get("TDBENCH", Path(__file__).resolve().parents[1] / "build/examples/tdbench")
BACKENDS = ["shm", "memmap"]
OURS = "ours"
SAMPLE_SECONDS = 2e-3
CASE_SECONDS = 0.5
MIN_SAMPLES = 5

Times = dict[str, float]


def time_work(work: Work) -> float:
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
    return statistics.median(samples)


def time_case(make: Callable[[Backing], Work], backend: str, **backing: Any) -> float:
    """Set the work up, time it, check its result, and take it down."""
    where = "/dev/shm" if backend == "shm" else "/var/tmp"
    with tempfile.TemporaryDirectory(dir=where, prefix="tdict-race-") as scratch:
        work = make(Backing(backend, Path(scratch), **backing))
        try:
            median = time_work(work)
            if not work.is_right():
                sys.exit(f"the result of {make} on {backend} is wrong")
        finally:
            work.stop()
        return median


def tdbench_record(case: str, backend: str, **options: int) -> Any:
    flags = [f"--{name}={value}" for name, value in options.items()]
    command = [str(TDBENCH), "--json", "--case", case, "--backend", backend, *flags]
    (result,) = json.loads(subprocess.check_output(command))
    return result


def tdbench(case: str, backend: str, **options: int) -> Times:
    """Ours, and the floor if there is one. tdbench checks its own results."""
    result = tdbench_record(case, backend, **options)
    times = {OURS: result["median_ns"], FLOOR: result["floor_ns"]}
    return {name: ns / 1e9 for name, ns in times.items() if ns}


def medians(rounds: int, time_round: Callable[[], Times]) -> Times:
    """All sides take a turn in each round, so that a slow spell of the machine hits them alike."""
    taken = [time_round() for _ in range(rounds)]
    return {name: statistics.median(times[name] for times in taken) for name in taken[0]}


def result_of(case: str, variant: str, times: Times, peers: list[str], targets: Times) -> Result:
    yardsticks = {name: it for name, it in times.items() if name not in (OURS, *peers)}
    return Result(case, variant, times[OURS], {it: times[it] for it in peers}, yardsticks, targets)
