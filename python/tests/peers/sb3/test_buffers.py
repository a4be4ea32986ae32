"""The replay buffers hold and give what Stable-Baselines3's do."""

import copy
import pickle
import re
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from pytdict import sb3
from stable_baselines3.common import buffers
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from .support import BOX, Sampled, assert_same

IMAGE = spaces.Box(0, 255, (2, 8, 8), np.uint8)
DICT = spaces.Dict({"a.b": BOX, "n": spaces.Discrete(4), "image": IMAGE})
SPACES = {
    "box": (BOX, spaces.Box(-1, 1, (2, 2), np.float64)),
    "image": (IMAGE, spaces.Discrete(3)),
    "discrete": (spaces.Discrete(9), spaces.MultiDiscrete([2, 3])),
    "binary": (spaces.MultiBinary([2, 2]), spaces.MultiBinary(3)),
    "dict": (DICT, BOX),
}
DEVICES = ["cpu", "cuda" if torch.cuda.device_count() else "meta"]


def pair_of(space=BOX, actions=BOX, n_envs=3, device="cpu", **options):
    name = "DictReplayBuffer" if isinstance(space, spaces.Dict) else "ReplayBuffer"
    return [
        getattr(it, name)(20, space, actions, device, n_envs, **options) for it in (sb3, buffers)
    ]


def add(pair, count):
    envs, rng = pair[0].n_envs, np.random.default_rng(count)
    observations = batch_space(pair[0].observation_space, envs)
    actions = batch_space(pair[0].action_space, envs)
    for _ in range(count):
        dones, late = rng.random((2, envs)) < 0.5
        infos = [{"TimeLimit.truncated": True} if it else {} for it in dones & late]
        step = observations.sample(), observations.sample(), actions.sample(), rng.random(envs)
        for buffer in pair:
            buffer.add(*copy.deepcopy(step), dones, infos)


def sample(buffer, env=None):
    """With the draw that follows, and kept past another sample."""
    np.random.seed(1)
    return buffer.sample(32, env), buffer.sample(1, env), np.random.random()


def assert_alike(pair, env=None):
    assert_same(*(sample(buffer, env) for buffer in pair))
    assert_same(*(buffer.__getstate__() for buffer in pair))


@pytest.mark.parametrize("n_envs", [1, 3])
@pytest.mark.parametrize("name", SPACES)
def test_samples_and_attributes_are_the_same(name, n_envs):
    pair = pair_of(*SPACES[name], n_envs)
    assert isinstance(pair[0], type(pair[1]))
    for count in 1, 5, 14, 3:
        add(pair, count)
        assert_alike(pair)


@pytest.mark.parametrize("optimize", [False, True])
def test_options(optimize):
    pair = pair_of(optimize_memory_usage=optimize, handle_timeout_termination=False)
    for count in 3, 3, 2:
        add(pair, count)
        assert_alike(pair)


@pytest.mark.parametrize("space, keys", [(BOX, None), (DICT, ["a.b"])])
def test_normalized_samples(space, keys):
    env = VecNormalize(DummyVecEnv([partial(Sampled, space)]), norm_obs_keys=keys)
    env.reset()
    env.step([0])
    pair = pair_of(space)
    add(pair, 9)
    assert_alike(pair, env)


@pytest.mark.parametrize("device", DEVICES)
def test_samples_are_on_the_device(device):
    pair = pair_of(device=device)
    add(pair, 4)
    assert {field.device.type for field in pair[0].sample(2)[:5]} == {device}
    if device != "meta":
        assert_alike(pair)


def test_arrays_may_be_edited_and_replaced():
    pair = pair_of(DICT)
    add(pair, 9)
    assert_alike(pair)
    for buffer in pair:
        buffer.rewards *= 2
    assert_alike(pair)
    for buffer in pair:
        buffer.actions = buffer.actions.astype(float)[::-1]
        buffer.observations["n"] = buffer.observations["n"] + 1
    assert_alike(pair)
    add(pair, 2)
    assert_alike(pair)


def test_lists_with_a_leading_dim_are_taken():
    pair, row = pair_of(n_envs=1), [[BOX.sample().tolist()]]
    for buffer in pair:
        buffer.add(row, row, np.ones(6), [[2]], [[1]], [{"TimeLimit.truncated": [1]}])
    assert_alike(pair)


def test_samples_are_aligned_as_tensors_are():
    pair = pair_of()
    add(pair, 2)
    assert {field.data_ptr() % 64 for size in (1, 3, 7) for field in pair[0].sample(size)[:5]} == {
        0
    }


@pytest.mark.parametrize("space", [BOX, DICT])
def test_a_pickle_names_only_the_public_class(space):
    ours, theirs = pair = pair_of(space)
    add(pair, 4)
    ours.sample(1)
    names = re.findall(rb"pytdict.*\n\w+", pickle.dumps(ours, 2))
    assert names == [f"pytdict.sb3\n{type(theirs).__name__}".encode()]
    pair = [pickle.loads(pickle.dumps(ours)), theirs]
    add(pair, 5)
    assert_alike(pair)
