"""pytdict.sb3 beside Stable-Baselines3: a step of 8 CartPoles, and the replay buffers."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pytdict.sb3
import torch
from gymnasium import spaces
from peer_cases import Work
from results import Result, Settings
from stable_baselines3.common import buffers, vec_env
from stable_baselines3.common.env_util import make_vec_env
from timing import OURS, medians, result_of, time_work

PEER = "Stable-Baselines3"
ENVS = 8
STATE = spaces.Box(-1, 1, (17,))
FRAMES = spaces.Box(0, 255, (4, 84, 84), np.uint8)
# The observations, the capacity, and the default batch size of SAC or DQN.
BUFFERS: dict[str, tuple[spaces.Space[Any], int, int]] = {
    "small rows": (STATE, 100_000, 256),
    "dict of small rows": (spaces.Dict(state=STATE, goal=spaces.Box(-1, 1, (3,))), 100_000, 256),
    "Atari frames": (FRAMES, 5_000, 32),
}


def race(case: str, variant: str, works: dict[str, Work], peers: list[str], rounds: int) -> Result:
    times = medians(rounds, lambda: {name: time_work(work) for name, work in works.items()})
    if not all(work.is_right() for work in works.values()):
        sys.exit(f"the result of {case} with {variant} is wrong")
    return result_of(case, variant, times, peers, {peers[0]: 1})


def stepping(envs: Any) -> Work:
    actions = np.random.default_rng(0).integers(2, size=(256, ENVS))

    def last_observations(stepped: Any) -> Any:
        stepped.seed(0)
        stepped.reset()
        return [stepped.step(row)[0] for row in actions][-1]

    expected = last_observations(make_vec_env("CartPole-v1", ENVS))
    rows = itertools.cycle(actions)
    envs.reset()
    return Work(
        lambda: envs.step(next(rows)), lambda: np.array_equal(last_observations(envs), expected)
    )


def step_case(rounds: int) -> Result:
    kinds = {
        OURS: pytdict.sb3.SubprocVecEnv,
        # Forked, it starts sooner and steps as fast.
        "SubprocVecEnv": partial(vec_env.SubprocVecEnv, start_method="fork"),
        "DummyVecEnv": vec_env.DummyVecEnv,
    }
    with contextlib.ExitStack() as stack:
        works = {}
        for name, kind in kinds.items():
            envs = make_vec_env("CartPole-v1", ENVS, vec_env_cls=kind)
            works[name] = stepping(stack.enter_context(contextlib.closing(envs)))
        return race("sb3_step", f"{ENVS} CartPoles", works, list(kinds)[1:], rounds)


def transition(space: spaces.Space[Any]) -> tuple[Any, ...]:
    """The arguments of add(), for one environment."""
    obs: Any = space.sample()
    obs = {key: it[None] for key, it in obs.items()} if isinstance(obs, dict) else obs[None]
    return obs, obs, np.ones((1, 6), np.float32), np.ones(1), np.zeros(1, bool), [{}]


def full_buffer(module: Any, space: spaces.Space[Any], capacity: int, steps: list[Any]) -> Any:
    kind = module.DictReplayBuffer if isinstance(space, spaces.Dict) else module.ReplayBuffer
    buffer = kind(capacity, space, spaces.Box(-1, 1, (6,)), "cpu")
    for step in itertools.islice(itertools.cycle(steps), capacity):
        buffer.add(*step)
    return buffer


def sample_alike(pair: list[Any]) -> bool:
    batches = []
    for buffer in pair:
        np.random.seed(0)
        fields = buffer.sample(64)[:5]
        batches.append([x for it in fields for x in (it.values() if type(it) is dict else [it])])
    return all(map(torch.equal, *batches))


def buffer_cases(variant: str, settings: Settings) -> Iterator[Result]:
    space, capacity, batch_size = BUFFERS[variant]
    steps = [transition(space) for _ in range(7)]
    sides = {
        name: full_buffer(module, space, capacity, steps)
        for name, module in ((OURS, pytdict.sb3), (PEER, buffers))
    }
    pair = list(sides.values())

    def added_alike() -> bool:
        for buffer in pair:
            buffer.reset()
            for step in steps:
                buffer.add(*step)
        return sample_alike(pair)

    if settings.wants("sb3_sample"):
        works = {
            name: Work(partial(buffer.sample, batch_size), partial(sample_alike, pair))
            for name, buffer in sides.items()
        }
        yield race("sb3_sample", f"{batch_size}, {variant}", works, [PEER], settings.rounds)
    if settings.wants("sb3_add"):
        works = {name: Work(partial(it.add, *steps[0]), added_alike) for name, it in sides.items()}
        yield race("sb3_add", variant, works, [PEER], settings.rounds)


def sb3(settings: Settings) -> Iterator[Result]:
    if settings.wants("sb3_step"):
        yield step_case(settings.rounds)
    if settings.wants("sb3_sample") or settings.wants("sb3_add"):
        for variant in BUFFERS:
            yield from buffer_cases(variant, settings)
