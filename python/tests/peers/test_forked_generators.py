"""Forked environments do not share the stream of a generator that their module made."""

import importlib
import sys

import pytest
from pytdict import sb3, torchrl
from torchrl.envs import GymWrapper

SOURCE = """
import random
import gymnasium
import numpy as np

generator = {}

class Noise(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 1), gymnasium.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        return np.array([generator.random()], np.float32), {{}}

    def step(self, action):
        return self.reset()[0], 0.0, False, False, {{}}
"""

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def module_with(tmp_path, monkeypatch):
    def make(generator):
        (tmp_path / "noise.py").write_text(SOURCE.format(generator))
        monkeypatch.syspath_prepend(tmp_path)
        return importlib.import_module("noise")

    yield make
    del sys.modules["noise"]


def from_sb3(make):
    envs = sb3.SubprocVecEnv([make] * 2)
    try:
        return envs.reset()
    finally:
        envs.close()


def from_torchrl(make):
    env = torchrl.ParallelEnv(2, lambda: GymWrapper(make()), processes=2)
    try:
        return env.reset()["observation"]
    finally:
        env.close()


@pytest.mark.parametrize("observations", [from_sb3, from_torchrl])
@pytest.mark.parametrize("kind", ["default_rng", "RandomState"])
@pytest.mark.parametrize("seed", [None, 7])
def test_workers_draw_alike_only_from_a_seeded_generator(observations, kind, seed, module_with):
    first, second = observations(module_with(f"np.random.{kind}({seed})").Noise)
    assert bool(first == second) == (seed is not None)


def test_a_generator_that_may_be_unseeded_prevents_the_fork(module_with):
    noise = module_with("random.Random()").Noise
    with pytest.raises(ValueError, match="noise has a random.Random"):
        torchrl.ParallelEnv(2, lambda: GymWrapper(noise()), processes=1).reset()
