"""Global random generators for each environment of a worker, as if it had its own process."""

from __future__ import annotations

import pickle
import random
import secrets
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

_Result = TypeVar("_Result")


class _Generator(NamedTuple):
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]
    states: dict[int, Any]


class Generators:
    """Swaps in an environment's states for the length of a call.

    PyTorch's is always swapped, since set_seed() seeds it. NumPy's and Python's are slow to swap,
    so the environments draw from one unseeded stream until one is seen to seed it or draw from it.
    """

    def __init__(self, envs: list[int]) -> None:
        self._swapped: list[_Generator] = []
        self._unused: list[_Generator] = []
        if len(envs) == 1:
            return
        of_torch = torch.default_generator
        kinds: list[tuple[list[_Generator], Any, Any, Any]] = [
            (self._swapped, of_torch.manual_seed, of_torch.get_state, of_torch.set_state),
            (self._unused, np.random.seed, np.random.get_state, np.random.set_state),
            (self._unused, random.seed, random.getstate, random.setstate),
        ]
        for generators, seed, get_state, set_state in kinds:
            generators.append(_Generator(get_state, set_state, {}))
            for env in envs:
                generators[-1].states[env] = get_state()
                seed(secrets.randbits(32))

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
