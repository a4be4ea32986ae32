"""Step 16 CartPole-v1 on two cores with VectorEnv and its peers.

Each figure is the median over interleaved rounds, and a peer counts in its fastest form.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from pytdict.vector import VectorEnv
from results import Result, Settings

ENVS = 16
CORES = 2
SEED = 0
WARM_UP_SECONDS, ROUND_SECONDS = 0.05, 0.3
ACTIONS = list(np.random.default_rng(SEED).integers(2, size=(1024, ENVS)))
OURS = "pytdict"
# How many times each peer's speed ours must be.
TARGETS: dict[str, float] = {
    "AsyncVectorEnv": 8,
    "SyncVectorEnv": 1,
    "TorchRL ParallelEnv": 1,
    "PufferLib": 1,
}

# Takes an action for each environment, steps them all, and returns observations.
Step = Callable[[Any], Any]


def cart_pole() -> gymnasium.Env[Any, Any]:
    return gymnasium.make("CartPole-v1")


@contextlib.contextmanager
def gymnasium_api(kind: Callable[..., Any], **options: Any) -> Iterator[Step]:
    with contextlib.closing(kind([cart_pole] * ENVS, **options)) as envs:
        envs.reset(seed=SEED)
        yield lambda actions: envs.step(actions)[0]


@contextlib.contextmanager
def torchrl(workers: int) -> Iterator[Step]:
    import torch
    from torchrl.envs import GymWrapper, ParallelEnv

    def make() -> Any:
        # Gymnasium's own loop within a worker is much faster than TorchRL's SerialEnv.
        share = [cart_pole] * (ENVS // workers)
        inner = SyncVectorEnv(share, autoreset_mode="SameStep") if len(share) > 1 else cart_pole()
        return GymWrapper(inner, categorical_action_encoding=True)

    logging.getLogger("torchrl").setLevel(logging.WARNING)
    torch.set_num_threads(1)
    with contextlib.closing(ParallelEnv(workers, make, mp_start_method="fork")) as envs:
        envs.set_seed(SEED)
        state = envs.reset()

        def step(actions: Any) -> Any:
            nonlocal state
            state["action"] = torch.from_numpy(actions).view(envs.batch_size)
            state = envs.step_and_maybe_reset(state)[1]
            return state["observation"]

        yield step


@contextlib.contextmanager
def pufferlib(workers: int, batches: int = 1) -> Iterator[Step]:
    """With several batches it runs out of lock-step, taking whichever is ready."""
    from pufferlib import emulation, vector

    envs = vector.make(
        partial(emulation.GymnasiumPufferEnv, env_creator=cart_pole),
        backend=vector.Multiprocessing,
        num_envs=ENVS,
        num_workers=workers,
        batch_size=ENVS // batches,
        overwork=True,
    )

    def step(actions: Any) -> Any:
        for batch in actions.reshape(batches, -1):
            observations = envs.step(batch)[0]
        return observations

    # Its idle workers spin, so they must be gone before anything else is timed.
    try:
        envs.reset(seed=SEED)
        yield step
    finally:
        envs.close()
        for process in envs.processes:
            process.join()


@dataclass
class Form:
    library: str
    name: str
    start: Callable[[], contextlib.AbstractContextManager[Step]]
    # The others seed and reset in their own ways.
    follows_gymnasium: bool = True
    step_times: list[float] = field(default_factory=list)
    # For each round, the number of steps taken and the last two observations.
    endings: list[tuple[int, Any, Any]] = field(default_factory=list)

    @property
    def step_time(self) -> float:
        return statistics.median(self.step_times)

    def time_round(self) -> None:
        actions, total = itertools.cycle(ACTIONS), 0
        with self.start() as step:
            for span in WARM_UP_SECONDS, ROUND_SECONDS:
                steps, started = 0, time.perf_counter()
                while (elapsed := time.perf_counter() - started) < span:
                    step(next(actions))
                    steps += 1
                total += steps
            self.step_times.append(elapsed / steps)
            before, last = (np.asarray(step(next(actions))).copy() for _ in range(2))
            self.endings.append((total + 2, before, last))


def all_forms() -> list[Form]:
    forms = [
        Form(OURS, "default", partial(gymnasium_api, VectorEnv)),
        Form(OURS, "isolated=False", partial(gymnasium_api, VectorEnv, isolated=False)),
        Form("AsyncVectorEnv", "default", partial(gymnasium_api, AsyncVectorEnv)),
        Form("AsyncVectorEnv", "copy=False", partial(gymnasium_api, AsyncVectorEnv, copy=False)),
        Form("SyncVectorEnv", "copy=False", partial(gymnasium_api, SyncVectorEnv, copy=False)),
    ]
    forms += [
        Form("TorchRL ParallelEnv", f"workers={workers}", partial(torchrl, workers), False)
        for workers in (1, CORES)
    ]
    forms += [
        Form("PufferLib", f"workers={n}, batches={k}", partial(pufferlib, n, k), False)
        for n, k in [(1, 1), (CORES, 1), (CORES, CORES)]
    ]
    return forms


def verify(forms: list[Form]) -> None:
    most = max(steps for form in forms for steps, _, _ in form.endings)
    with gymnasium_api(SyncVectorEnv) as step:
        expected = [step(actions) for actions in itertools.islice(itertools.cycle(ACTIONS), most)]
    space = cart_pole().observation_space
    for form in forms:
        for steps, before, last in form.endings:
            if form.follows_gymnasium:
                right = np.array_equal(last, expected[steps - 1])
            else:
                rows = last.reshape(-1, expected[0].shape[-1])
                right = all(row in space for row in rows) and not np.array_equal(before, last)
            if not right:
                sys.exit(f"{form.library} ({form.name}) gave wrong observations")


def vector(settings: Settings) -> Iterator[Result]:
    if not settings.wants("vector_env"):
        return
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    forms = all_forms()
    for _, form in itertools.product(range(settings.rounds), forms):
        form.time_round()
    verify(forms)
    peers = {
        library: min(form.step_time for form in forms if form.library == library)
        for library in TARGETS
    }
    for form in forms:
        if form.library == OURS:
            yield Result("vector_env", form.name, form.step_time, peers, {}, TARGETS)
