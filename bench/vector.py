"""VectorEnv beside Gymnasium, EnvPool, ALE, PufferLib and TorchRL.

Each time is that of one step of every environment. It is the median over interleaved rounds, and a
peer counts in its fastest form.
"""

from __future__ import annotations

import contextlib
import importlib.util
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import ale_py
import gymnasium
import numpy as np
import vector_forms as forms
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from pytdict.vector import VectorEnv
from results import FLOOR, Result, Settings
from vector_forms import EnvMaker, Form, cores, first_ready, lock_step

OURS = "pytdict"
SLOWEST = "the slowest process"
BUILT_CARTPOLE = Path(__file__).resolve().parents[1] / "build/examples/cartpole_env.so"
CARTPOLE = os.environ.get("CARTPOLE_ENV", BUILT_CARTPOLE)


@dataclass
class Case:
    count: int
    forms: list[Form]
    # How many times each one's speed ours must be.
    targets: dict[str, float]
    choices: int = 2
    seconds: float = 0.3
    floor: list[EnvMaker] = field(default_factory=list)
    busy_processes: int = 0


def cart_pole() -> gymnasium.Env[Any, Any]:
    return gymnasium.make("CartPole-v1")


def pong() -> gymnasium.Env[Any, Any]:
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    return gymnasium.make("ALE/Pong-v5")


def slow_cart_pole() -> gymnasium.Env[Any, Any]:
    def compute(observation: Any) -> Any:
        end = time.thread_time() + 500e-6
        while time.thread_time() < end:
            continue
        return observation

    return gymnasium.wrappers.TransformObservation(cart_pole(), compute, None)


def like_gymnasium(
    library: str, name: str, kind: Any, makers: list[EnvMaker], **options: Any
) -> Form:
    return Form(library, name, partial(lock_step, kind, makers, **options), makers[0])


def in_python() -> Case:
    makers: list[EnvMaker] = [cart_pole] * 16
    entrants = [
        like_gymnasium(OURS, "default", VectorEnv, makers),
        like_gymnasium(OURS, "isolated=False", VectorEnv, makers, isolated=False),
        like_gymnasium("AsyncVectorEnv", "default", AsyncVectorEnv, makers),
        like_gymnasium("AsyncVectorEnv", "copy=False", AsyncVectorEnv, makers, copy=False),
        like_gymnasium("SyncVectorEnv", "copy=False", SyncVectorEnv, makers, copy=False),
    ]
    entrants += [
        Form(
            "PufferLib", f"{n} workers, {k} batches", partial(forms.pufferlib, cart_pole, 16, n, k)
        )
        for n, k in [(1, 1), (min(cores(), 16), 1), (min(cores(), 16), 2)]
    ]
    targets = {"AsyncVectorEnv": 8.0, "SyncVectorEnv": 1, "PufferLib": 1}
    if cores() == 2:
        entrants += [
            Form("TorchRL ParallelEnv", f"{n} workers", partial(forms.torchrl, cart_pole, 16, n))
            for n in (1, 2)
        ]
        targets["TorchRL ParallelEnv"] = 1
    return Case(16, entrants, targets)


def beside_busy(per_core: float) -> Case:
    makers: list[EnvMaker] = [cart_pole] * 16
    busy = round(per_core * cores())
    entrants = [
        like_gymnasium(OURS, f"{busy} busy", VectorEnv, makers),
        like_gymnasium("SyncVectorEnv", "default", SyncVectorEnv, makers),
    ]
    return Case(16, entrants, {"SyncVectorEnv": 0.8}, seconds=1.5, busy_processes=busy)


def uneven() -> Case:
    """A quarter of the environments, at random places, take a hundred times as long."""
    count = 8 * cores()
    places = np.random.default_rng(forms.SEED).permutation(count)
    makers: list[EnvMaker] = [cart_pole if place % 4 else slow_cart_pole for place in places]
    entrants = [
        like_gymnasium(OURS, "default", VectorEnv, makers),
        like_gymnasium(OURS, "balance=True", VectorEnv, makers, balance=True),
        like_gymnasium("AsyncVectorEnv", "copy=False", AsyncVectorEnv, makers, copy=False),
    ]
    return Case(count, entrants, {"AsyncVectorEnv": 1})


def in_c() -> Case:
    count = 1024
    in_numpy = partial(gymnasium.make_vec, "CartPole-v1", count, "vector_entry_point")
    entrants = [
        Form(OURS, "default", partial(lock_step, VectorEnv.from_library, CARTPOLE, count)),
        Form("Gymnasium's NumPy vector", "default", partial(lock_step, in_numpy)),
        Form("EnvPool", "lock-step", partial(forms.envpool, "CartPole-v1", count)),
        Form("EnvPool", "async", partial(forms.envpool, "CartPole-v1", count, count // 2)),
    ]
    targets = {"Gymnasium's NumPy vector": 4.0, "EnvPool": 4}
    if importlib.util.find_spec("pufferlib.ocean"):
        entrants += [
            Form("PufferLib", f"{n} workers", partial(forms.pufferlib_cartpole, count, n))
            for n in (0, 1, cores())
        ]
        targets["PufferLib"] = 1
    else:
        print("SKIPPED PufferLib's C environment, which pufferlib-core lacks", file=sys.stderr)
    return Case(count, entrants, targets)


def pongs(floors: list[str], entrants: list[Form]) -> Case:
    peers = [form.library for form in entrants if form.library != OURS]
    targets = dict.fromkeys(floors, 0.9) | dict.fromkeys(peers, 1.0)
    return Case(64, entrants, targets, choices=6, seconds=3, floor=[pong] * 64)


def pong_in_lock_step() -> Case:
    return pongs(
        [FLOOR, SLOWEST],
        [
            like_gymnasium(OURS, "lock-step", VectorEnv, [pong] * 64),
            like_gymnasium("AsyncVectorEnv", "copy=False", AsyncVectorEnv, [pong] * 64, copy=False),
            Form("ALE", "lock-step", partial(forms.ale_pong, 64, 64)),
            Form("EnvPool", "lock-step", partial(forms.envpool, "Pong-v5", 64)),
            Form("PufferLib", "lock-step", partial(forms.pufferlib, pong, 64, cores())),
        ],
    )


def pong_first_ready() -> Case:
    return pongs(
        [FLOOR],
        [
            Form(OURS, "first 16", partial(first_ready, VectorEnv, [pong] * 64, batch_size=16)),
            Form("ALE", "first 16", partial(forms.ale_pong, 64, 16)),
            Form("EnvPool", "first 16", partial(forms.envpool, "Pong-v5", 64, 16)),
            Form("PufferLib", "first 16", partial(forms.pufferlib, pong, 64, max(cores(), 4), 4)),
        ],
    )


CASES: list[tuple[str, Callable[[], Case]]] = [
    ("vector_env", in_python),
    *(("beside_busy", partial(beside_busy, per_core)) for per_core in (0.5, 1, 2)),
    ("uneven", uneven),
    ("cartpole_in_c", in_c),
    ("pong", pong_in_lock_step),
    ("pong_async", pong_first_ready),
]


@contextlib.contextmanager
def busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def race(name: str, case: Case, rounds: int) -> Iterator[Result]:
    actions = list(np.random.default_rng(forms.SEED).integers(case.choices, size=(256, case.count)))
    floors = []
    with contextlib.ExitStack() as others:
        for _ in range(case.busy_processes):
            others.enter_context(busy_process())
        for _ in range(rounds):
            for form in case.forms:
                form.time_round(actions, case.seconds)
            if case.floor:
                floors.append(forms.time_free_running(case.floor, actions, case.seconds))
    peers: dict[str, float] = {}
    for form in case.forms:
        if form.library != OURS:
            peers[form.library] = min(form.step_time, peers.get(form.library, np.inf))
    yardsticks = (
        dict(zip((FLOOR, SLOWEST), np.median(floors, axis=0).tolist(), strict=True))
        if floors
        else {}
    )
    for form in case.forms:
        if form.library == OURS:
            yield Result(name, form.name, form.step_time, peers, yardsticks, case.targets)


def vector_all_cores(settings: Settings) -> Iterator[Result]:
    for name, case in CASES:
        if settings.wants(name):
            yield from race(name, case(), settings.rounds)


def vector(settings: Settings) -> Iterator[Result]:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    return vector_all_cores(settings)
