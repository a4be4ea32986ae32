"""tdbench's cases with several processes, written for multiprocessing, TorchRL and cpprb."""

from __future__ import annotations

import logging
import multiprocessing
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import cpprb
import torch
from peer_cases import GATHERED_ROWS, Backing, Work, a_b_done, same, transitions, wide
from torchrl.data import (
    LazyMemmapStorage,
    LazyTensorStorage,
    PrioritizedSampler,
    RandomSampler,
    ReplayBuffer,
)

ADDED_ROWS = 32
ALPHA, BETA = 0.6, 0.4
# The peers' writers take a lock, and would starve the sampler if they ran flat out as ours does.
WRITER_PAUSE_SECONDS = 1e-3

logging.getLogger("torchrl").setLevel(logging.WARNING)
fork = multiprocessing.get_context("fork")


def in_child(work: Callable[[], None]) -> Callable[[], None]:
    """Start `work` in a forked process, and return a function that ends it."""

    def run() -> None:
        torch.set_num_threads(1)
        work()

    child = fork.Process(target=run, daemon=True)
    child.start()

    def stop() -> None:
        child.kill()
        child.join()

    return stop


def round_trip(backing: Backing) -> Work:
    td, row = wide(backing), a_b_done(backing, 1, 100)[0]
    ours, theirs = fork.Pipe()

    def serve() -> None:
        target = td[0]
        while theirs.recv_bytes():
            target.update_(row)
            theirs.send_bytes(b"1")

    def run() -> None:
        ours.send_bytes(b"1")
        ours.recv_bytes()

    return Work(run, lambda: same(td[0], row), in_child(serve))


def is_a_batch(obs: Any) -> bool:
    return tuple(obs.shape) == (GATHERED_ROWS, 17) and bool(obs.min() >= 1)


def with_writer(add: Callable[[int], object], sample: Callable[[], Any], rows: int) -> Work:
    """`add(first)` writes the data's rows from `first`; `sample()` gives a batch's `obs`."""
    added = fork.RawValue("q", 0)

    def write() -> None:
        while True:
            add(added.value % rows)
            added.value += ADDED_ROWS
            time.sleep(WRITER_PAUSE_SECONDS)

    return Work(sample, lambda: is_a_batch(sample()) and added.value > 0, in_child(write))


def priorities(rows: int) -> torch.Tensor:
    return torch.randint(1, 1001, (rows,)) / 1000


def torchrl_sample(prioritized: bool, backing: Backing) -> Work:
    data = transitions(backing)
    rows = len(data)
    if backing.name == "shm":
        storage = LazyTensorStorage(rows)
    else:
        storage = LazyMemmapStorage(rows, scratch_dir=backing.scratch / "ring")
    sampler = PrioritizedSampler(rows, ALPHA, BETA) if prioritized else RandomSampler()
    # The plain class is faster than TensorDictReplayBuffer. It cannot share priorities, so with
    # those the writer changes the rows but not the sampler's tree, and takes no lock.
    buffer = ReplayBuffer(
        storage=storage, sampler=sampler, batch_size=GATHERED_ROWS, shared=not prioritized
    )
    indices = buffer.extend(data)
    if backing.name == "shm":
        storage._storage.share_memory_()
    if prioritized:
        buffer.update_priority(indices, priorities(rows))
    return with_writer(
        lambda first: buffer.extend(data[first : first + ADDED_ROWS]),
        lambda: buffer.sample(return_info=True)[0]["obs"],
        rows,
    )


def cpprb_sample(kind: Any, backing: Backing) -> Work:
    data = {key: leaf.numpy() for key, leaf in transitions(backing).flatten_keys("_").items()}
    rows = len(data["obs"])
    fields = {key: {"shape": leaf.shape[1:], "dtype": leaf.dtype} for key, leaf in data.items()}
    if kind is cpprb.MPReplayBuffer:
        buffer = kind(rows, fields)
        buffer.add(**data)
    else:
        buffer = kind(rows, fields, alpha=ALPHA)
        buffer.add(**data, priorities=priorities(rows).numpy())

    def add(first: int) -> None:
        buffer.add(**{key: leaf[first : first + ADDED_ROWS] for key, leaf in data.items()})

    def sample() -> Any:
        return buffer.sample(GATHERED_ROWS)["obs"]

    if kind is cpprb.PrioritizedReplayBuffer:
        return Work(sample, lambda: is_a_batch(sample()))
    return with_writer(add, sample, rows)


CASES: dict[tuple[str, str], Callable[[Backing], Work]] = {
    ("round_trip", "mp.Pipe"): round_trip,
    ("replay_sample", "TorchRL"): partial(torchrl_sample, False),
    ("replay_sample", "cpprb"): partial(cpprb_sample, cpprb.MPReplayBuffer),
    ("replay_prioritized", "TorchRL"): partial(torchrl_sample, True),
    ("replay_prioritized", "cpprb"): partial(cpprb_sample, cpprb.MPPrioritizedReplayBuffer),
    # Its shared class is far slower beside a writer than its one-process class is with none.
    ("replay_prioritized", "cpprb solo"): partial(cpprb_sample, cpprb.PrioritizedReplayBuffer),
}
