"""tdbench's cases beside their peers. Each round runs tdbench and then every peer."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator

import peer_cases
import plain_cases
import torch
from peer_cases import Backing, Work
from results import FLOOR, Result, Settings
from timing import BACKENDS, OURS, Times, medians, result_of, tdbench, time_case

Peers = dict[tuple[str, str], Callable[[Backing], Work]]

RUNTIME_PEERS: Peers = {
    (case, "tensordict"): make for case, make in peer_cases.CASES.items()
} | plain_cases.CASES
RUNTIME: dict[str, Times] = {
    "view_row": {"tensordict": 200},
    "view_row_many": {"view_row": 1 / 1.5},
    "zero_row": {"tensordict": 100},
    "stack_copy": {"tensordict": 300, "serial_update_at": 1},
    "serial_update_at": {"tensordict": 200},
    "clone_large": {"tensordict": 4},
    "update_large": {"tensordict": 1.3, FLOOR: 1 / 1.1},
    "zero_large": {"tensordict": 2, FLOOR: 1 / 1.1},
    "gather_small": {"tensordict": 12},
    "gather_frames": {"tensordict": 5},
    "share_many": {"tensordict": 100},
    "open_many": {"tensordict": 10},
    "open_many_native": {"tensordict": 300},
}
WORKERS: dict[str, Times] = {
    "round_trip": {"mp.Pipe": 100, "pipe_round_trip": 10},
    "oversubscribed": {FLOOR: 1},
    "replay_sample": {"TorchRL": 10, "cpprb": 2},
    "replay_prioritized": {"TorchRL": 10, "cpprb": 2, "cpprb solo": 2},
    "publish": {FLOOR: 1 / 1.2},
}
OWN_CASES = {"view_row", "serial_update_at", "pipe_round_trip"}
IDLE_SECONDS = 0.05  # the span of tdbench's idle_pool

# For each case whose work grows: a scale at which it has left a 32 MiB cache, or the largest that
# can still be taken ten times.
OUT_OF_CACHE = {
    "clone_large": 1,
    "update_large": 1,
    "zero_large": 1,
    "stack_copy": 1000,
    "serial_update_at": 1000,
    "share_many": 100,
    "open_many": 10,
    "open_many_native": 100,
}
CORES = [1, 2, 4, 8, 16]
THREADED = ["clone_large", "update_large", "zero_large", "gather_frames"]


def race(
    case: str, backend: str, peers: Peers, targets: Times, rounds: int, scale: int = 1
) -> Result:
    rivals = {peer: make for (name, peer), make in peers.items() if name == case}

    def time_round() -> Times:
        times = tdbench(case, backend, scale=scale, threads=torch.get_num_threads())
        times |= {own: tdbench(own, backend)[OURS] for own in OWN_CASES & targets.keys()}
        return times | {it: time_case(make, backend, scale=scale) for it, make in rivals.items()}

    return result_of(case, backend, medians(rounds, time_round), list(rivals), targets)


def race_all(cases: dict[str, Times], peers: Peers, settings: Settings) -> Iterator[Result]:
    for case in filter(settings.wants, cases):
        for backend in BACKENDS:
            yield race(case, backend, peers, cases[case], settings.rounds)


def runtime(settings: Settings) -> Iterator[Result]:
    return race_all(RUNTIME, RUNTIME_PEERS, settings)


def workers(settings: Settings) -> Iterator[Result]:
    import peer_worker_cases  # only this suite needs TorchRL and cpprb

    yield from race_all(WORKERS, peer_worker_cases.CASES, settings)
    if settings.wants("idle_pool"):
        used = medians(settings.rounds, lambda: tdbench("idle_pool", "shm"))[OURS]
        yield Result("idle_pool", "shm", used, {}, {"one CPU": IDLE_SECONDS}, {"one CPU": 100})


def tenfold(settings: Settings) -> Iterator[Result]:
    """Ten times the rows or leaves, on every side. It takes 15 GB of /dev/shm."""
    for case in filter(settings.wants, peer_cases.CASES):
        yield race(case, "shm", RUNTIME_PEERS, {}, settings.rounds, scale=10)


def grown(case: str, scale: int, rounds: int) -> Result:
    smaller = f"scale {scale}"
    scales = {smaller: scale, OURS: 10 * scale}
    times = medians(
        rounds, lambda: {it: tdbench(case, "shm", scale=n)[OURS] for it, n in scales.items()}
    )
    return result_of(case, f"scale {10 * scale}", times, [], {smaller: 1 / 12})


def growth(settings: Settings) -> Iterator[Result]:
    for case in filter(settings.wants, OUT_OF_CACHE):
        yield grown(case, OUT_OF_CACHE[case], settings.rounds)


def with_workers(case: str, count: int, rounds: int) -> Result:
    times = medians(rounds, lambda: tdbench(case, "shm", workers=count))
    return Result(case, "", times[OURS])


def cores(settings: Settings) -> Iterator[Result]:
    """Every side has as many threads as cores. A pool leaves one core to its owner, if it can."""
    import training

    allowed = sorted(os.sched_getaffinity(0))
    for count in (count for count in CORES if count <= len(allowed)):
        for thread in os.listdir("/proc/self/task"):
            os.sched_setaffinity(int(thread), allowed[:count])
        torch.set_num_threads(count)
        results = [
            race(case, "shm", RUNTIME_PEERS, {}, settings.rounds)
            for case in filter(settings.wants, THREADED)
        ]
        results += training.from_python(settings)
        results += [
            with_workers(case, max(count - 1, 1), settings.rounds)
            for case in ("round_trip", "pipe_round_trip", "pool_sample", "pool_extend")
            if settings.wants(case)
        ]
        for result in results:
            result.variant, result.targets = str(count), {}
            yield result
