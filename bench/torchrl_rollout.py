"""A step of env.rollout() over 8 Pendulums, beside TorchRL's ParallelEnv and SerialEnv.

The floor is a step of the same environments in a bare VectorEnv, with no tensordict and no policy.
"""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import gymnasium
import numpy as np
import torch
from pytdict.torchrl import ParallelEnv
from pytdict.vector import VectorEnv
from results import FLOOR, Result, Settings
from timing import OURS, Times, medians, result_of
from torchrl import envs

CASE, TASK, ENVS, STEPS = "torchrl_rollout", "Pendulum-v1", 8, 500
PEERS = ["ParallelEnv", "SerialEnv"]


def time_rollout(env: Any) -> tuple[float, Any]:
    env.set_seed(0)
    torch.manual_seed(0)
    start = time.perf_counter()
    data = env.rollout(STEPS, break_when_any_done=False)
    return (time.perf_counter() - start) / STEPS, data


def time_bare(bare: VectorEnv) -> float:
    actions = np.random.default_rng(0).uniform(-2, 2, (STEPS, ENVS, 1)).astype(np.float32)
    start = time.perf_counter()
    bare.reset(seed=0)
    for action in actions:
        bare.step(action)
    return (time.perf_counter() - start) / STEPS


def rollout(settings: Settings) -> Iterator[Result]:
    if not settings.wants(CASE):
        return
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    # Forking saves TorchRL most of a minute at the start, and leaves its steps as they are.
    forked = partial(envs.ParallelEnv, mp_start_method="fork")
    kinds = {OURS: ParallelEnv, "ParallelEnv": forked, "SerialEnv": envs.SerialEnv}
    with contextlib.ExitStack() as stack:
        bare = VectorEnv([partial(gymnasium.make, TASK)] * ENVS)
        stack.callback(bare.close)
        sides = {name: kind(ENVS, partial(envs.GymEnv, TASK)) for name, kind in kinds.items()}
        for env in sides.values():
            env.rollout(10)
            stack.callback(env.close)

        def time_round() -> Times:
            taken = {name: time_rollout(env) for name, env in sides.items()}
            if (taken[OURS][1] != taken["SerialEnv"][1]).any():
                sys.exit("the rollout differs from SerialEnv's")
            return {name: it[0] for name, it in taken.items()} | {FLOOR: time_bare(bare)}

        times = medians(settings.rounds, time_round)
    yield result_of(CASE, f"{ENVS} Pendulums", times, PEERS, {"ParallelEnv": 5})
