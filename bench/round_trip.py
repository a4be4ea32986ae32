"""A round trip to one worker with Python on both sides: a Pool beside a multiprocessing.Pipe.

The caller computes for a while before each command, as it would in a policy's forward pass.
"""

from __future__ import annotations

import multiprocessing
import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np
from pytdict import Pool, TensorDict
from timing import medians

PAUSES = (0.0, 150e-6, 1e-3)
TRIPS = 1000
ROUNDS = 5


def time_trips(trip: Callable[[], object], pause: float) -> float:
    taken = []
    for _ in range(TRIPS):
        resume = time.perf_counter() + pause
        while (start := time.perf_counter()) < resume:
            continue
        trip()
        taken.append(time.perf_counter() - start)
    return statistics.median(taken)


def time_both(pause: float) -> dict[str, float]:
    td = TensorDict({"trips": np.zeros(1, np.int64)}, [1]).share_memory_()
    trips = td["trips"]
    fork = multiprocessing.get_context("fork")
    ours, theirs = fork.Pipe()

    def count(_: object = None) -> None:
        trips[0] += 1

    def serve() -> None:
        while theirs.recv_bytes():
            count()
            theirs.send_bytes(b"1")

    def over_the_pipe() -> None:
        ours.send_bytes(b"1")
        ours.recv_bytes()

    with Pool(count, td, workers=1) as pool:
        times = {"pool": time_trips(pool.run, pause)}
    child = fork.Process(target=serve)
    child.start()
    times["pipe"] = time_trips(over_the_pipe, pause)
    ours.send_bytes(b"")
    child.join()
    if trips[0] != 2 * TRIPS:
        raise SystemExit("a worker missed a command")
    return times


def main() -> None:
    print("| Pause | `Pool.run` | `multiprocessing.Pipe` | Speed-up |\n|--:|--:|--:|--:|")
    for pause in PAUSES:
        times = medians(ROUNDS, partial(time_both, pause))
        pool, pipe = times["pool"] * 1e6, times["pipe"] * 1e6
        print(f"| {pause * 1e6:,.0f} µs | {pool:.1f} µs | {pipe:.1f} µs | {pipe / pool:.1f}× |")


if __name__ == "__main__":
    main()
