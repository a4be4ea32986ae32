"""Global random generators for each environment of a worker, as if it had its own process."""

from __future__ import annotations

import pickle
import random
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from pytdict._vector.seeds import Seeds

_Result = TypeVar("_Result")


class _Generator(NamedTuple):
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]
    states: dict[int, Any]


class Generators:
    """Swaps in an environment's states for the length of a call.

    PyTorch's is always swapped, since set_seed() seeds it. NumPy's and Python's are slow to swap,
    so the environments draw from one common stream until one is seen to seed it or draw from it.
    """

    def __init__(self, envs: list[int], seeds: Seeds) -> None:
        of_torch = torch.default_generator
        generators = [
            _Generator(of_torch.get_state, of_torch.set_state, {}),
            _Generator(np.random.get_state, np.random.set_state, {}),
            _Generator(random.getstate, random.setstate, {}),
        ]
        for env in envs:
            seeds.apply(env)
            for get_state, _, states in generators:
                states[env] = get_state()
        if len(envs) == 1:
            generators = []
        else:
            seeds.apply(-1 - envs[0])  # the common stream is no environment's own
        always = 2 if seeds.are_copies else 1
        self._swapped, self._unused = generators[:always], generators[always:]

    def call(self, env: int, function: Callable[..., _Result], *args: Any) -> _Result:
        swapped = self._swapped
        for _, set_state, states in swapped:
            set_state(states[env])
        try:
            return function(*args)
        finally:
            for get_state, _, states in swapped:
                states[env] = get_state()

    def watch(self, env: int, function: Callable[..., _Result], *args: Any) -> _Result:
        """call(), for code that may seed a generator."""
        watched = [(generator, generator.get_state()) for generator in self._unused]
        for generator, _ in watched:
            generator.set_state(generator.states[env])
        try:
            return self.call(env, function, *args)
        finally:
            for generator, common in watched:
                state = generator.get_state()
                if pickle.dumps(state) != pickle.dumps(generator.states[env]):
                    generator.states[env] = state
                    self._unused.remove(generator)
                    self._swapped.append(generator)
                generator.set_state(common)
