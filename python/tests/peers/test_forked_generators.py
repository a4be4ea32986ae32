"""Forked environments share no generator and no file offset, and seeded programs repeat."""

import importlib
import itertools
import random
import sys

import numpy as np
import pytest
import torch
from pytdict import sb3, torchrl
from pytdict._vector import forking, seeds
from torchrl.envs import GymWrapper

SOURCE = """
import random
import gymnasium
import numpy as np
import torch

{}

class Noise(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 1), gymnasium.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        return np.array([{}], np.float32), {{}}

    def step(self, action):
        return self.reset()[0], 0.0, False, False, {{}}
"""

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def noise_with(tmp_path, monkeypatch):
    # Other tests have left generators in their modules, and may have started CUDA.
    others = {name.partition(".")[0] for name in sys.modules}
    monkeypatch.setattr(forking, "_LIBRARIES", forking._LIBRARIES | others)
    monkeypatch.setattr("pytdict._sb3.forking._cuda_has_started", lambda: False)

    def make(definitions, draw="0"):
        (tmp_path / "noise.py").write_text(SOURCE.format(definitions, draw))
        monkeypatch.syspath_prepend(tmp_path)
        return importlib.import_module("noise").Noise

    yield make
    del sys.modules["noise"]


def from_sb3(make):
    envs = sb3.SubprocVecEnv([make] * 2)
    try:
        return envs.reset()
    finally:
        envs.close()


def from_torchrl(make, processes=1):
    env = torchrl.ParallelEnv(2, lambda: GymWrapper(make()), processes=processes)
    try:
        return env.reset()["observation"]
    finally:
        env.close(raise_if_closed=False)


@pytest.mark.parametrize(
    "definitions",
    [
        "rng = random.Random()",
        "rng = np.random.RandomState()",
        "rng = np.random.default_rng(1 << 127)",
        "class Holder: rng = np.random.default_rng()",
        "import types; config = types.SimpleNamespace(noise=[np.random.default_rng().random])",
    ],
)
def test_a_generator_that_may_be_unseeded_prevents_the_fork(noise_with, definitions):
    noise = noise_with(definitions)
    assert "noise has a generator" in forking.obstacle_to_fork()
    with pytest.raises(ValueError, match="noise has a generator"):
        from_torchrl(noise)


def test_seeded_generators_and_the_global_ones_do_not(noise_with):
    noise_with(
        "import tempfile; from random import choice; from numpy.random import rand\n"
        "ours = np.random.default_rng(7), np.random.RandomState(7), random.SystemRandom()"
    )
    assert forking.obstacle_to_fork() is None


@pytest.mark.parametrize("observations", [from_sb3, from_torchrl])
@pytest.mark.parametrize(
    "seed, draw",
    [
        (random.seed, "random.random()"),
        (np.random.seed, "np.random.rand()"),
        (torch.manual_seed, "torch.rand(())"),
    ],
)
def test_a_seeded_program_repeats(noise_with, monkeypatch, observations, seed, draw):
    noise = noise_with("", draw)

    def program(value, batches):
        monkeypatch.setattr(seeds, "_batches", itertools.count())
        random.seed(), np.random.seed(), torch.seed()
        seed(value)
        return [it.item() for _ in range(batches) for it in observations(noise)]

    first = program(0, 2)
    assert program(0, 1) == first[:2]
    assert len({*first, *program(1, 1)}) == 6


@pytest.mark.parametrize("observations", [from_sb3, lambda make: from_torchrl(make, None)])
def test_each_worker_reads_on_from_where_an_open_file_was(noise_with, observations):
    noise = noise_with("file = open(__file__, 'rb', 0); file.seek(1)", "file.read(1)[0]")
    with sys.modules["noise"].file as file:
        first, second = observations(noise)
        assert first == second == file.read(1)[0]
