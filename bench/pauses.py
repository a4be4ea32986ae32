"""A round of a pool after a pause, as in a loop with a policy, beside the same round over pipes."""

from __future__ import annotations

import os
from collections.abc import Iterator
from functools import partial

from results import FLOOR, Result, Settings
from timing import OURS, Times, medians, result_of, tdbench

PAUSES_US = (150, 1000)
PIPES = "pipes in C"


def time_round(workers: int, pause: int) -> Times:
    cases = {OURS: "paused_round", PIPES: "paused_pipes"}
    return {it: tdbench(cases[it], "shm", workers=workers, pause=pause)[OURS] for it in cases}


def pauses_all_cores(settings: Settings) -> Iterator[Result]:
    cores = len(os.sched_getaffinity(0))
    counts = sorted({max(cores // 4, 1), max(cores // 2, 1), cores})
    for workers in counts if settings.wants("paused_round") else ():
        for pause in PAUSES_US:
            times = medians(settings.rounds, partial(time_round, workers, pause))
            variant = f"workers={workers}, {pause:,} µs"
            yield result_of("paused_round", variant, times, [PIPES], {PIPES: 5})
    for workers in counts[-2:] if settings.wants("learner_loop") else ():
        times = medians(settings.rounds, partial(tdbench, "learner_loop", "shm", workers=workers))
        yield result_of("learner_loop", f"workers={workers}", times, [], {FLOOR: 1 / 1.1})


def pauses(settings: Settings) -> Iterator[Result]:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    return pauses_all_cores(settings)
