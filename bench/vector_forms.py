"""How each library steps a batch of environments, and the timing of that."""

from __future__ import annotations

import contextlib
import itertools
import logging
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import SyncVectorEnv

SEED = 0

EnvMaker = Callable[[], gymnasium.Env[Any, Any]]
# Takes an action for each environment, takes that many steps, and returns observations.
Step = Callable[[Any], Any]


def cores() -> int:
    return len(os.sched_getaffinity(0))


@contextlib.contextmanager
def lock_step(make: Callable[..., Any], *args: Any, **options: Any) -> Iterator[Step]:
    with contextlib.closing(make(*args, **options)) as envs:
        envs.reset(seed=SEED)
        yield lambda actions: envs.step(actions)[0]


@contextlib.contextmanager
def first_ready(make: Callable[..., Any], *args: Any, **options: Any) -> Iterator[Step]:
    """For ours and EnvPool, which have one interface."""
    with contextlib.closing(make(*args, **options)) as envs:

        def step(actions: Any) -> Any:
            for batch in actions.reshape(-1, options["batch_size"]):
                observations, *_, infos = envs.recv()
                envs.send(batch, infos["env_id"])
            return observations

        envs.async_reset()
        yield step


@contextlib.contextmanager
def ale_pong(count: int, batch_size: int) -> Iterator[Step]:
    from ale_py import AtariVectorEnv

    envs: Any = AtariVectorEnv("pong", count, batch_size=batch_size, num_threads=cores())

    def step(actions: Any) -> Any:
        return [envs.step(batch)[0] for batch in actions.reshape(-1, batch_size)][-1]

    with contextlib.closing(envs):
        envs.reset(seed=SEED)
        yield step


def envpool(task: str, count: int, batch_size: int | None = None) -> Any:
    from envpool import make_gymnasium

    options = {"num_envs": count, "num_threads": cores()}
    if batch_size:
        return first_ready(make_gymnasium, task, batch_size=batch_size, **options)
    return lock_step(make_gymnasium, task, **options)


@contextlib.contextmanager
def torchrl(make_env: EnvMaker, count: int, workers: int) -> Iterator[Step]:
    import torch
    from torchrl.envs import GymWrapper, ParallelEnv

    def make() -> Any:
        # Gymnasium's own loop within a worker is much faster than TorchRL's SerialEnv.
        share = SyncVectorEnv([make_env] * (count // workers), autoreset_mode="SameStep")
        return GymWrapper(share, categorical_action_encoding=True)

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
def _puffer_workers(make: Any, copies: int, workers: int, batches: int) -> Iterator[Step]:
    """With several batches it runs out of lock-step, taking whichever is ready."""
    from pufferlib import vector

    envs = vector.make(
        make,
        backend=vector.Multiprocessing,
        num_envs=copies,
        num_workers=workers,
        batch_size=copies // batches,
        overwork=True,
    )
    # Its idle workers spin, so they must be gone before anything else is timed.
    try:
        envs.reset(seed=SEED)
        yield lambda actions: [envs.step(it)[0] for it in actions.reshape(batches, -1)][-1]
    finally:
        envs.close()
        for process in envs.processes:
            process.join()


def pufferlib(make_env: EnvMaker, count: int, workers: int, batches: int = 1) -> Any:
    from pufferlib.emulation import GymnasiumPufferEnv

    return _puffer_workers(
        partial(GymnasiumPufferEnv, env_creator=make_env), count, workers, batches
    )


def pufferlib_cartpole(count: int, workers: int) -> Any:
    """Its own CartPole in C, in this process if there are no workers."""
    from pufferlib.ocean.cartpole.cartpole import Cartpole

    make = partial(Cartpole, count // max(workers, 1), report_interval=sys.maxsize)
    return _puffer_workers(make, workers, workers, 1) if workers else lock_step(make)


@dataclass
class Form:
    library: str
    name: str
    start: Callable[[], contextlib.AbstractContextManager[Step]]
    # Given the first environment alone, the same actions must lead to the same observation. Most
    # peers seed and reset in their own ways, and so have none.
    oracle: EnvMaker | None = None
    step_times: list[float] = field(default_factory=list)

    @property
    def step_time(self) -> float:
        return statistics.median(self.step_times)

    def time_round(self, actions: Sequence[Any], seconds: float) -> None:
        endless, total = itertools.cycle(actions), 0
        with self.start() as step:
            for span in seconds / 6, seconds:  # the first warms up
                steps, started = 0, time.perf_counter()
                while (elapsed := time.perf_counter() - started) < span:
                    step(next(endless))
                    steps += 1
                total += steps
            self.step_times.append(elapsed / steps)
            last = [np.asarray(step(next(endless))).copy() for _ in range(8)]
        right = np.isfinite(last).all() and not np.array_equal(last[0], last[-1])
        if self.oracle:
            with lock_step(SyncVectorEnv, [self.oracle]) as step:
                for batch in itertools.islice(itertools.cycle(actions), total + len(last)):
                    expected = step(batch[:1])
            right = np.array_equal(last[-1][0], expected[0])
        if not right:
            sys.exit(f"{self.library} ({self.name}) gave wrong observations")


def time_free_running(
    makers: Sequence[EnvMaker], actions: Sequence[Any], seconds: float
) -> tuple[float, float]:
    """A process for each core steps its share, and waits for nothing.

    Returns the floor, and the mean of each round's slowest process, which bounds lock-step.
    """
    cpus = sorted(os.sched_getaffinity(0))
    fork = multiprocessing.get_context("fork")
    results, barrier = fork.Queue(), fork.Barrier(len(cpus))

    def run(process: int) -> None:
        os.sched_setaffinity(0, [cpus[process]])
        envs = {number: makers[number]() for number in range(process, len(makers), len(cpus))}
        for number, env in envs.items():
            env.reset(seed=SEED + number)
        barrier.wait()
        clock = [time.perf_counter()]
        while clock[-1] < clock[0] + seconds:
            for number, env in envs.items():
                if any(env.step(actions[len(clock) % len(actions)][number])[2:4]):
                    env.reset()
            clock.append(time.perf_counter())
        results.put((len(envs), np.diff(clock)))

    processes = [fork.Process(target=run, args=(it,)) for it in range(len(cpus))]
    for process in processes:
        process.start()
    shares = [results.get(timeout=seconds + 120) for _ in processes]
    for process in processes:
        process.join()
    rounds = min(len(times) for _, times in shares)
    slowest = np.max([times[:rounds] for _, times in shares], axis=0)
    return len(makers) / sum(count / times.mean() for count, times in shares), slowest.mean()
