"""Environments to test with, and comparing what they give."""

import copy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

ENVS = 5
ZEROS = np.zeros(ENVS, np.int64)
BOX = spaces.Box(-1, 1, (3,))
cart_pole = partial(gym.make, "CartPole-v1", max_episode_steps=12)
both_ways = pytest.mark.parametrize("isolated", [True, False])


class Words(gym.Space):
    def sample(self):
        return "word" * int(self.np_random.integers(4))

    def __eq__(self, other):
        return isinstance(other, Words)


class Thirds(spaces.Box):
    def sample(self):
        return np.full(self.shape, self.np_random.integers(3), self.dtype) / 3


class Echo(gym.Env):
    """Observes samples of its space, and reports the action before this one, which it kept."""

    metadata = {"render_modes": ["ansi"]}
    render_mode = "ansi"

    def __init__(self, observation_space=BOX, action_space=BOX):
        self.observation_space = copy.deepcopy(observation_space)
        self.action_space = action_space
        self.kept = self.label = None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1000)))
        return self.observation_space.sample(), {"options": repr(options)}

    def step(self, action):
        info = {"kept": repr(self.kept), "type": type(action).__name__}
        self.kept = action
        luck = self.np_random.random()
        if luck < 0.5:
            info |= {"nested": {"luck": np.float32(luck), "pair": np.arange(2)}, "count": 1}
        return self.observation_space.sample(), np.float32(luck), luck < 0.2, luck > 0.9, info

    def render(self):
        return f"<{self.label}>"

    def add(self, left, name=0):
        return left + name


class Scripted(gym.Env):
    """Calls `effect` on the action 1, and observes what it returns."""

    observation_space = BOX
    action_space = spaces.Discrete(2)

    def __init__(self, effect=None, on_close=None):
        self.effect, self.on_close = effect, on_close

    def reset(self, *, seed=None, options=None):
        return np.zeros(3, np.float32), {}

    def step(self, action):
        seen = self.effect() if action else None
        info = {"acted": True} if action else {}
        return np.ones(3, np.float32) if seen is None else seen, 1, False, False, info

    def close(self):
        if self.on_close:
            self.on_close()


def only(env):
    return np.eye(ENVS, dtype=np.int64)[env]


def throw(error):
    raise error


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(ours, dict):
        assert list(ours) == list(theirs)
        assert_same(list(ours.values()), list(theirs.values()))
    elif isinstance(ours, tuple | list):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    elif isinstance(ours, np.ndarray):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert_same(ours.tolist(), theirs.tolist())
    else:
        assert ours == theirs


def assert_same_run(ours, theirs, steps=25, convert=lambda actions: actions, in_order=True):
    assert ours.observation_space == theirs.observation_space
    assert ours.action_space == theirs.action_space
    assert ours.metadata == theirs.metadata
    theirs.action_space.seed(1)
    # Compared at the end, so that results which a later step overwrites are caught.
    results = [(ours.reset(seed=7), copy.deepcopy(theirs.reset(seed=7)))]
    for _ in range(steps):
        actions = convert(theirs.action_space.sample())
        results.append((ours.step(actions), copy.deepcopy(theirs.step(actions))))
        ended = results[-1][1][2] | results[-1][1][3]
        if ours.metadata["autoreset_mode"] is AutoresetMode.DISABLED and ended.any():
            results.append([envs.reset(options={"reset_mask": ended}) for envs in (ours, theirs)])
    for pair in results:
        assert_same(
            *(pair if in_order else [(*it[:-1], dict(sorted(it[-1].items()))) for it in pair])
        )


def rows_of(batch, row):
    """One environment's part of a batch of observations, or of infos with their masks."""
    if not isinstance(batch, dict):
        return batch[row]
    present = (key for key in batch if key[0] != "_" and batch.get(f"_{key}", {row: True})[row])
    return {key: rows_of(batch[key], row) for key in sorted(present) if key != "env_id"}


def assert_same_out_of_lock_step(ours, theirs, steps=20):
    """Each environment goes through the same results, in whatever order they come."""
    count = theirs.num_envs
    theirs.action_space.seed(1)
    actions = [theirs.action_space.sample() for _ in range(steps)]
    observations, infos = theirs.reset(seed=7)
    expected = [(observations, np.zeros(count), *np.zeros((2, count), bool), infos)]
    expected += [theirs.step(action) for action in actions]
    taken = np.zeros(count, int)
    ours.async_reset(seed=7)
    while left := (taken <= steps).sum():
        results = ours.recv(min(ours.batch_size, left), timeout=60)
        envs = results[4]["env_id"]
        assert len(set(envs)) == len(results[1]) == min(ours.batch_size, left)
        for row, env in enumerate(envs):
            assert_same(
                *(
                    [rows_of(it, at) for it in both]
                    for both, at in ((results, row), (expected[taken[env]], env))
                )
            )
        taken[envs] += 1
        if going := [env for env in envs if taken[env] <= steps]:
            each = [rows_of(actions[taken[env] - 1], env) for env in going]
            space = ours.single_action_space
            batch = gym.vector.utils.create_empty_array(space, len(each))
            ours.send(gym.vector.utils.concatenate(space, each, batch), going)
