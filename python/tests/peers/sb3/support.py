"""Environments for these tests, and an exact comparison."""

import copy
import os
import random

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

BOX = spaces.Box(-1, 1, (2, 3))


def assert_same(got, expected):
    """In types, dtypes, order of keys, layout and values."""
    assert type(got) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert (got.device, got.stride()) == (expected.device, expected.stride())
        assert_same(got.cpu().numpy(), expected.cpu().numpy())
    elif isinstance(expected, np.ndarray):
        assert got.flags.c_contiguous == expected.flags.c_contiguous
        assert got.flags.writeable
        np.testing.assert_array_equal(got, expected, strict=True)
    elif isinstance(expected, dict):
        assert_same(list(got.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
    else:
        assert got == expected


class Sampled(gymnasium.Env):
    """Its observations are drawn from a space, and its info is the action that it got before."""

    def __init__(self, space=BOX, actions=BOX, observe=None, reward=float, render_mode=None):
        self.observation_space, self.action_space = copy.deepcopy(space), actions
        self.observe, self.reward, self.render_mode = observe, reward, render_mode
        self.episodes, self.action = 0, None

    def observation(self):
        sample = self.observation_space.sample()
        return self.observe(sample, self.np_random) if self.observe else sample

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.episodes += 1
        return self.observation(), {"episodes": self.episodes, "options": options}

    def step(self, action):
        before, self.action = self.action, action
        terminated, truncated = (self.np_random.random(2) < 0.2).tolist()
        reward = self.reward(self.np_random.integers(9))
        return self.observation(), reward, terminated, truncated, {"before": before}

    def render(self):
        return self.np_random.integers(256, size=(4, 4, 3), dtype=np.uint8)

    def count(self, by=1):
        self.episodes += by
        return self.episodes

    def pid(self):
        return os.getpid()


class Global(Sampled):
    """It draws from the global generators, and seeds them if it is given a seed."""

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
        return super().reset(seed=seed, options=options)

    def observation(self):
        return np.array([np.random.randn(), torch.rand(()).item(), random.random()])


class Acting(Sampled):
    """A step first calls `act` with the action."""

    def __init__(self, act=None, on_close=None):
        super().__init__(actions=spaces.Discrete(2))
        self.act, self.on_close = act, on_close

    def step(self, action):
        self.act(action)
        return super().step(action)

    def close(self):
        if self.on_close:
            self.on_close()
