"""Pass items from one process to another: a Queue beside multiprocessing's and faster-fifo's.

The producer puts the same plain dict of arrays again and again, and the consumer reads a number
from each. A figure is the time for one item, and a peer counts in its fastest form.
"""

from __future__ import annotations

import multiprocessing
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import faster_fifo
import numpy as np
from pytdict import Queue
from results import Result, Settings
from timing import OURS, Times, medians, result_of, tdbench

FORK = multiprocessing.get_context("fork")
STANDARD, FASTER_FIFO = "multiprocessing.Queue", "faster-fifo"
WARM_UP_SECONDS, ROUND_SECONDS = 0.1, 0.5
PATIENCE = 60.0

Item = dict[str, Any]


@dataclass(frozen=True)
class Load:
    item: Item
    capacity: int
    target: float  # times the speed of multiprocessing.Queue
    in_c: str  # the case of tdbench


LOADS = {
    "small rows": Load(
        {"obs": np.ones(17, np.float32), "action": np.ones(6, np.float32), "reward": 1.0},
        1024,
        5,
        "queue_rows",
    ),
    "0.9 MB batches": Load(
        {
            "obs": np.ones((32, 4, 84, 84), np.uint8),
            "action": np.ones(32, np.int64),
            "reward": np.ones(32, np.float32),
        },
        8,
        10,
        "queue_batches",
    ),
}


def time_stream(put: Callable[[int], object], get: Callable[[], list[Any]]) -> float:
    """`put` sends the item with a number, and `get` gives the numbers of one or more."""

    def produce() -> None:
        for number in range(sys.maxsize):
            put(number)

    def consume_for(seconds: float, expected: int) -> int:
        deadline = time.perf_counter() + seconds
        while time.perf_counter() < deadline:
            for number in get():
                if number != expected:
                    sys.exit(f"item {number} came in place of {expected}")
                expected += 1
        return expected

    producer = FORK.Process(target=produce)
    producer.start()
    try:
        first = consume_for(WARM_UP_SECONDS, 0)
        start = time.perf_counter()
        count = consume_for(ROUND_SECONDS, first) - first
        return (time.perf_counter() - start) / count
    finally:
        producer.kill()
        producer.join()


def time_copying(queue: Any, item: Item, many: bool = False) -> float:
    def get() -> list[Any]:
        items = queue.get_many(timeout=PATIENCE) if many else [queue.get(timeout=PATIENCE)]
        return [int(it["number"]) for it in items]

    return time_stream(lambda number: queue.put(item | {"number": number}, timeout=PATIENCE), get)


def new_queue(load: Load) -> Queue:
    return Queue(load.item | {"number": 0}, load.capacity)


def time_in_place(load: Load) -> float:
    """Only the number is written, so this is the cost of handing a slot over."""
    queue = new_queue(load)

    def put(number: int) -> None:
        with queue.reserve() as item:
            item["number"][...] = number

    def get() -> list[Any]:
        with queue.acquire() as item:
            return [int(item["number"])]

    return time_stream(put, get)


def time_peers(load: Load) -> Times:
    room = load.capacity * (sum(np.asarray(it).nbytes for it in load.item.values()) + 1024)
    return {
        STANDARD: time_copying(FORK.Queue(load.capacity), load.item),
        FASTER_FIFO: min(
            time_copying(faster_fifo.Queue(room), load.item, many) for many in (False, True)
        ),
    }


def time_round(load: Load) -> Times:
    return time_peers(load) | {
        "from Python": time_copying(new_queue(load), load.item),
        "from Python, in place": time_in_place(load),
        "from C": tdbench(load.in_c, "shm")[OURS],
    }


def queues(settings: Settings) -> Iterator[Result]:
    peers = [STANDARD, FASTER_FIFO]
    for case, load in LOADS.items():
        if not settings.wants(case):
            continue
        times = medians(settings.rounds, partial(time_round, load))
        theirs = {peer: times.pop(peer) for peer in peers}
        for variant, ours in times.items():
            targets = {STANDARD: load.target} if variant == "from Python" else {}
            yield result_of(case, variant, theirs | {OURS: ours}, peers, targets)
