"""Prioritized Atari transitions: a buffer that stores each frame once, beside cpprb and TorchRL.

The steps are like those of tdbench's replay_frames. Every buffer is filled until its ring has
wrapped, and is then timed while it samples, and while it takes one step at a time.
"""

from __future__ import annotations

import ctypes
import gc
import itertools
import logging
import resource
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import cpprb
import numpy as np
import pytdict
import torch
from peer_cases import Work
from results import FLOOR, Result, Settings
from tensordict import TensorDict
from timing import OURS, Times, medians, tdbench, tdbench_record, time_work
from torchrl.data import LazyTensorStorage, PrioritizedSampler, ReplayBuffer
from torchrl.envs.transforms import MultiStepTransform

ROWS, CAPACITY, BATCH = 125_000, 100_000, 512
STACK, FRAME, SHORTEST, LONGEST = 4, (84, 84), 200, 1800
N_STEP, GAMMA, ALPHA, BETA = 3, 0.99, 0.6, 0.4
SAMPLE, ADD, BYTES = "replay_frames", "replay_add_frames", "bytes"
FROM_C, FROM_PYTHON, INTO_NEW = "from C", "from Python", "from Python, new batch"

logging.getLogger("torchrl").setLevel(logging.WARNING)

Steps = dict[str, Any]


class Recording:
    """Episodes, frame after frame. A step's action is the row of its first frame."""

    def __init__(self) -> None:
        random = np.random.default_rng(0)
        frames = random.integers(0, 256, (ROWS, *FRAME), np.uint8)
        self.steps_left = np.zeros(ROWS, np.int64)
        self.episodes: list[slice] = []
        row = 0
        while ROWS - row > SHORTEST + STACK:
            length = min(int(random.integers(SHORTEST, LONGEST)), ROWS - row - STACK)
            frames[row : row + STACK] = frames[row]
            self.steps_left[row : row + length] = np.arange(length, 0, -1)
            self.episodes.append(slice(row, row + length))
            row += length + STACK
        windows = np.lib.stride_tricks.sliding_window_view(frames, STACK, 0, writeable=True)
        stacks, rows, is_last = np.moveaxis(windows, -1, 1), np.arange(ROWS), self.steps_left == 1
        self.leaves = {
            "obs": stacks,
            "next_obs": stacks[1:],
            "action": rows,
            "reward": (rows % 3 - 1).astype(np.float32),
            "terminated": is_last & (rows % 2 == 0),
            "truncated": is_last & (rows % 2 == 1),
        }

    def __getitem__(self, rows: Any) -> Steps:
        return {key: leaf[rows] for key, leaf in self.leaves.items()}

    def has(self, batch: Steps, steps: int) -> bool:
        """Only away from the ends of episodes, where cpprb's Nstep loses the next observations."""
        rows = np.asarray(batch["action"]).ravel()
        inner = self.steps_left[rows] > N_STEP + STACK
        got = {key: np.asarray(batch[key])[inner] for key in ("obs", "next_obs", "reward")}
        rows = rows[inner]
        reward = sum(GAMMA**i * self.leaves["reward"][rows + i] for i in range(steps))
        return (
            len(inner) == BATCH
            and np.array_equal(got["obs"], self.leaves["obs"][rows])
            and np.array_equal(got["next_obs"], self.leaves["obs"][rows + steps])
            and np.allclose(got["reward"].ravel(), reward, atol=1e-5)
        )


@dataclass(frozen=True)
class Buffer:
    add: Callable[[Steps], object]  # consecutive steps of one episode
    set_priorities: Callable[[Any], object]  # of all rows
    sample: Callable[[], Steps]
    steps: int = N_STEP


def ours(recording: Recording, keeps_batch: bool) -> Buffer:
    stack, n_step = pytdict.FrameStack("obs", "next_obs"), pytdict.NStep(N_STEP, GAMMA)
    buffer = pytdict.ReplayBuffer(
        recording[0], CAPACITY, alpha=ALPHA, terminated_key="terminated", frames=stack
    )
    kept = None

    def sample() -> Any:
        nonlocal kept
        size = BATCH if kept is None else None
        batch, _ = buffer.sample(size, True, n_step=n_step, beta=BETA, out=kept)
        kept = batch if keeps_batch else None
        return batch

    def set_priorities(priorities: Any) -> None:
        buffer.set_priorities(np.arange(buffer.cursor - CAPACITY, buffer.cursor), priorities)

    return Buffer(buffer.extend, set_priorities, sample)


def in_cpprb(recording: Recording, steps: int, **compression: Any) -> Buffer:
    """It compresses along the last dim. The axes are moved in views, which copy nothing."""
    stack = {"shape": (*FRAME, STACK) if compression else (STACK, *FRAME), "dtype": np.uint8}
    fields = {"obs": stack, "action": {"dtype": np.int64}, "reward": {}, "done": {}}
    if "next_of" not in compression:
        fields["next_obs"] = stack
    n_step = {"size": steps, "gamma": GAMMA, "rew": "reward", "next": "next_obs"}
    buffer = cpprb.PrioritizedReplayBuffer(
        CAPACITY, fields, alpha=ALPHA, Nstep=n_step if steps > 1 else None, **compression
    )

    def transposed(rows: Steps, *axes: int) -> Steps:
        keys = ("obs", "next_obs") if compression else ()
        return rows | {key: rows[key].transpose(axes) for key in keys}

    def add(rows: Steps) -> None:
        rows["reward"] = rows["reward"].copy()  # its Nstep sums into the array that it is given
        buffer.add(**transposed(rows, 0, 2, 3, 1), done=rows["terminated"])
        if rows["terminated"][-1] or rows["truncated"][-1]:
            buffer.on_episode_end()

    return Buffer(
        add,
        partial(buffer.update_priorities, np.arange(CAPACITY)),
        lambda: transposed(buffer.sample(BATCH, BETA), 0, 3, 1, 2),
        steps,
    )


def in_torchrl(recording: Recording) -> Buffer:
    """It stores whole stacks, and sums the returns before it adds them.

    PyTorch indexes element by element, so the stacks are viewed as int64, which is much faster.
    """
    sampler = PrioritizedSampler(CAPACITY, ALPHA, BETA)
    buffer = ReplayBuffer(storage=LazyTensorStorage(CAPACITY), sampler=sampler, batch_size=BATCH)
    multi_step = MultiStepTransform(N_STEP, GAMMA)

    def add(rows: Steps) -> None:
        leaves = {key: torch.from_numpy(leaf) for key, leaf in rows.items()}
        leaves |= {key: leaves[key].flatten(1).view(torch.int64) for key in ("obs", "next_obs")}
        after = {key: leaves[key] for key in ("reward", "terminated")}
        after |= {"obs": leaves["next_obs"], "done": leaves["terminated"] | leaves["truncated"]}
        td = {"obs": leaves["obs"], "action": leaves["action"], "next": after}
        ready = multi_step.inv(TensorDict(td, [len(rows["action"])]))
        if ready is not None:
            unused = ("nonterminal", "steps_to_next_obs", ("next", "original_reward"))
            buffer.extend(ready.exclude(*unused))

    def sample() -> Steps:
        batch, _ = buffer.sample(return_info=True)
        words = {"obs": batch["obs"], "next_obs": batch["next", "obs"]}
        stacks = {key: it.view(torch.uint8).view(-1, STACK, *FRAME) for key, it in words.items()}
        return stacks | {"action": batch["action"], "reward": batch["next", "reward"]}

    return Buffer(add, partial(buffer.update_priority, torch.arange(CAPACITY)), sample)


Maker = Callable[[Recording], Buffer]

OWN: dict[str, Maker] = {
    FROM_PYTHON: partial(ours, keeps_batch=True),
    INTO_NEW: partial(ours, keeps_batch=False),
}
# With both Nstep and next_of, cpprb gives no next_obs. So it is timed in three other forms.
PEERS: dict[str, Maker] = {
    "cpprb": partial(in_cpprb, steps=N_STEP, stack_compress=["obs", "next_obs"]),
    "cpprb 1-step": partial(in_cpprb, steps=1, stack_compress="obs", next_of="obs"),
    "cpprb uncompressed": partial(in_cpprb, steps=N_STEP),
    "TorchRL": in_torchrl,
}
TARGETS = {FLOOR: 1 / 1.3, "cpprb": 2, "cpprb 1-step": 2}


def resident_bytes() -> int:
    gc.collect()
    pytdict.memory.trim("cpu")
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def measure(name: str, make: Maker, recording: Recording) -> Times:
    coming = itertools.cycle(np.flatnonzero(recording.steps_left).tolist())
    before = resident_bytes()
    buffer = make(recording)

    def add_step() -> int:
        row = next(coming)
        buffer.add(recording[row : row + 1])
        return row

    def finish_episode() -> None:
        while recording.steps_left[add_step()] > 1:
            pass

    def is_right() -> bool:
        return recording.has(buffer.sample(), buffer.steps)

    for episode in recording.episodes:
        buffer.add(recording[episode])
    figures = {ADD: time_work(Work(add_step, is_right))}
    finish_episode()
    buffer.set_priorities(np.random.default_rng(0).uniform(0.001, 1, CAPACITY).astype(np.float32))
    figures[BYTES] = (resident_bytes() - before) / CAPACITY
    figures[SAMPLE] = time_work(Work(buffer.sample, is_right))
    if not is_right():
        sys.exit(f"the transitions from {name} are wrong")
    return {f"{what}/{name}": figure for what, figure in figures.items()}


def measure_round(recording: Recording) -> Times:
    record = tdbench_record(SAMPLE, "shm")
    figures = {
        f"{SAMPLE}/{FROM_C}": record["median_ns"] / 1e9,
        f"{SAMPLE}/{FLOOR}": record["floor_ns"] / 1e9,
        f"{BYTES}/{FROM_C}": record["bytes_per_step"],
        f"{ADD}/{FROM_C}": tdbench(ADD, "shm")[OURS],
    }
    for name, make in (OWN | PEERS).items():
        figures |= measure(name, make, recording)
    return figures


def frames(settings: Settings) -> Iterator[Result]:
    cases = list(filter(settings.wants, (SAMPLE, ADD)))
    if not cases:
        return
    figures = medians(settings.rounds, partial(measure_round, Recording()))
    sizes = {peer: figures[f"{BYTES}/{peer}"] for peer in PEERS}
    for case in cases:
        peers = {peer: figures[f"{case}/{peer}"] for peer in PEERS}
        for variant in (FROM_C, *OWN) if case == SAMPLE else (FROM_C, FROM_PYTHON):
            result = Result(case, variant, figures[f"{case}/{variant}"], peers)
            if case == SAMPLE:
                result.yardsticks, result.targets = {FLOOR: figures[f"{case}/{FLOOR}"]}, TARGETS
            if variant != INTO_NEW:
                result.bytes_per_step = {variant: figures[f"{BYTES}/{variant}"]} | sizes
            yield result
