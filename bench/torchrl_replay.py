"""TorchRL's replay buffers beside ours, through the same calls."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import pytdict.torchrl
import torch
import torchrl.data
from peer_cases import Work
from results import Result, Settings
from tensordict import TensorDict
from timing import OURS, Times, medians, result_of, time_work
from torchrl.data import LazyMemmapStorage, LazyTensorStorage, SliceSampler

ROWS, BATCH, EPISODE = 1_000_000, 256, 1000
PEER = "TorchRL"
PACKAGES = {OURS: pytdict.torchrl, PEER: torchrl.data}


def steps(count: int) -> Any:
    """What a collector gives for HalfCheetah. The first number of each observation is its row's."""

    def state() -> dict[str, Any]:
        flags = {it: torch.zeros(count, 1).bool() for it in ("done", "terminated", "truncated")}
        return {"observation": torch.arange(count + 0.0)[:, None].repeat(1, 17), **flags}

    rows = {
        "action": torch.randn(count, 6),
        "collector": {"traj_ids": torch.arange(count) // EPISODE},
        "next": state() | {"reward": torch.randn(count, 1)},
    }
    return TensorDict(state() | rows, [count])


def uniform(package: Any, storage: Any = LazyTensorStorage, **options: Any) -> Any:
    return package.TensorDictReplayBuffer(storage=storage(ROWS), batch_size=BATCH, **options)


def prioritized(package: Any) -> Any:
    return package.TensorDictPrioritizedReplayBuffer(
        alpha=0.6, beta=0.4, storage=LazyTensorStorage(ROWS), batch_size=BATCH
    )


def sampling(buffer: Any) -> Callable[[], object]:
    return buffer.sample  # type: ignore[no-any-return]


def sampling_and_updating(buffer: Any) -> Callable[[], object]:
    errors = torch.rand(BATCH)
    return lambda: buffer.update_tensordict_priority(buffer.sample().set("td_error", errors))


def adding(buffer: Any) -> Callable[[], object]:
    row = steps(1)[0]
    return lambda: buffer.add(row)


CASES: dict[str, tuple[Callable[[Any], Any], Callable[[Any], Callable[[], object]], Times]] = {
    "prioritized_sample_and_update": (prioritized, sampling_and_updating, {PEER: 5}),
    "prioritized_add": (prioritized, adding, {}),
    "uniform_sample": (uniform, sampling, {}),
    "mapped_sample": (partial(uniform, storage=LazyMemmapStorage), sampling, {}),
    "slice_sample": (partial(uniform, sampler=partial(SliceSampler, num_slices=8)), sampling, {}),
}


def time_side(make: Any, use: Any, package: Any, rows: Any) -> float:
    (buffer := make(package)).extend(rows)
    batch = buffer.sample()
    if not torch.equal(batch["observation"][:, 0].long(), batch["index"].flatten()):
        raise SystemExit(f"{package.__name__} gave the wrong rows")
    return time_work(Work(use(buffer), lambda: True))


def time_round(make: Any, use: Any, rows: Any) -> Times:
    return {name: time_side(make, use, package, rows) for name, package in PACKAGES.items()}


def torchrl_replay(settings: Settings) -> Iterator[Result]:
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    rows = steps(ROWS)
    for case, (make, use, targets) in CASES.items():
        if settings.wants(case):
            times = medians(settings.rounds, partial(time_round, make, use, rows))
            yield result_of(case, "Python", times, [PEER], targets)
