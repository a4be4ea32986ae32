"""SubprocVecEnv gives what Stable-Baselines3's does."""

import sys
import types
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from pytdict._sb3 import forking
from pytdict.sb3 import DictReplayBuffer, ReplayBuffer, SubprocVecEnv
from stable_baselines3.common import buffers, vec_env
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor

from .support import BOX, Global, Sampled, assert_same

ENVS = 2
PLAIN = {"z": BOX, "n": spaces.Discrete(5), "m": spaces.MultiDiscrete([2, 3])}
CASES = {
    "box": {},
    "scalar": {"space": spaces.Box(0, 1, ()), "actions": spaces.Discrete(3)},
    "python int": {"space": spaces.Discrete(9), "observe": lambda x, _: int(x), "reward": int},
    "dict": {"space": spaces.Dict(PLAIN), "actions": spaces.Dict(PLAIN), "reward": np.float32},
    "tuple": {"space": spaces.Tuple([spaces.MultiBinary(3), BOX]), "reward": np.atleast_1d},
    "nested": {"space": spaces.Dict(inner=spaces.Dict(n=spaces.Discrete(5)))},
    "text": {"space": spaces.Text(5), "actions": spaces.Text(5)},
    "large": {"space": spaces.Box(0, 255, (3, 99, 99), np.uint8)},
    "other dtype": {"observe": lambda x, _: x.astype(float) / 3},
    "varying dtype": {"observe": lambda x, rng: x.astype(rng.choice(["f2", "f4"]))},
    "other shape": {"observe": lambda x, _: x[0]},
    "fortran order": {"observe": lambda x, _: np.asfortranarray(x)},
    "list": {"observe": lambda x, _: x.tolist()},
}


def rollout(envs, convert=np.array, steps=12):
    """Everything is kept to the end, so a reused buffer would show."""
    envs.seed(3)
    envs.action_space.seed(0)
    envs.set_options([{"level": 1}, {}])
    seen = [envs.reset(), envs.reset_infos]
    for _ in range(steps):
        seen.append(envs.step(convert([envs.action_space.sample() for _ in range(ENVS)])))
        seen.append(envs.reset_infos)
    return [*seen, envs.reset(), envs.reset_infos]


@pytest.mark.parametrize("case", CASES)
def test_results_are_the_same(ours, theirs, case):
    env_fns = [partial(Sampled, **CASES[case])] * ENVS
    got, expected = rollout(ours(env_fns)), rollout(theirs(env_fns))
    assert any("terminal_observation" in info for step in got[2:-2:2] for info in step[3])
    assert_same(got, expected)


def test_actions_arrive_unconverted(ours, theirs):
    pair = ours([Sampled] * ENVS), theirs([Sampled] * ENVS)
    for convert in list, partial(np.array, dtype=float), lambda each: np.array(each).tolist():
        assert_same(*(rollout(envs, convert, 3) for envs in pair))
    with pytest.raises(ValueError, match="got 3 actions for 2 environments"):
        pair[0].step(np.zeros((3, 2, 3), np.float32))


def test_each_environment_has_its_own_global_generators(ours, theirs):
    assert_same(rollout(ours([Global] * ENVS)), rollout(theirs([Global] * ENVS)))


def test_fork_passes_on_the_global_generators(ours, theirs):
    got, expected = (make([Global] * ENVS).reset()[:, :2] for make in (ours, theirs))
    assert_same(got.tolist(), expected.tolist())


def test_by_default_workers_draw_apart_and_leave_our_generators(closing, monkeypatch):
    monkeypatch.setattr(forking, "_cuda_has_started", lambda: False)
    monkeypatch.setattr(forking, "obstacle_to_fork", lambda: None)
    before = np.random.get_state(), torch.get_rng_state()
    envs = closing(SubprocVecEnv([Global] * ENVS))
    assert envs.uses_pool
    assert np.unique(envs.reset()).size == 3 * ENVS
    assert_same((np.random.get_state(), torch.get_rng_state()), before)


def test_wrappers_and_monitor(ours, theirs):
    def run(make):
        envs = make_vec_env("CartPole-v1", ENVS, vec_env_cls=make)
        steps = rollout(vec_env.VecNormalize(vec_env.VecFrameStack(envs, 2)), steps=60)[2:-2:2]
        episodes = [info["episode"] for step in steps for info in step[3] if "episode" in info]
        assert episodes and all(episode.pop("t") > 0 for episode in episodes)
        return steps

    assert_same(run(ours), run(theirs))


def calls(envs):
    envs.seed(0)
    envs.reset()
    return [
        envs.has_attr("colour"),
        envs.set_attr("colour", "red", [-1]),
        envs.has_attr("colour"),
        envs.set_attr("colour", "blue", 0),
        envs.has_attr("colour"),
        envs.get_attr("colour"),
        envs.get_attr("colour", []),
        envs.env_method("count", 10, indices=[1, 0, 1]),
        envs.env_method("count", by=2),
        envs.env_is_wrapped(Monitor),
        envs.env_is_wrapped(Monitor, 1),
        envs.get_images(),
        envs.render(),
        envs.metadata,
    ]


def test_calls_are_the_same(ours, theirs):
    plain = partial(Sampled, render_mode="rgb_array")
    env_fns = [plain, lambda: Monitor(plain())]
    assert_same(calls(ours(env_fns)), calls(theirs(env_fns)))


def test_no_images_without_the_render_mode(ours):
    with pytest.warns(UserWarning, match="render mode is None"):
        assert ours([Sampled] * ENVS).get_images() == [None] * ENVS


def test_a_call_or_reset_may_come_during_a_step(ours):
    envs, actions = ours([Sampled] * ENVS), np.ones((ENVS, 2, 3), np.float32)
    envs.seed(0)
    first, expected = envs.reset(), envs.step(actions)[:3]
    envs.step_async(actions)
    with pytest.raises(RuntimeError, match="under way"):
        envs.step_async(actions)
    envs.seed(0)
    assert_same(envs.reset(), first)
    with pytest.raises(RuntimeError, match="needs a step_async"):
        envs.step_wait()
    envs.step_async(2 * actions)
    assert_same(envs.get_attr("action"), list(2 * actions))
    assert_same(envs.step_wait()[:3], expected)


def test_environments_are_made_once_and_only_in_workers(ours):
    made = []

    def make():
        made.append(Sampled())
        made[-1].others = len(made) - 1
        return made[-1]

    assert ours([make] * 5).get_attr("others") == [0] * 5
    assert made == []


@pytest.mark.parametrize("reason", ["forkserver", "spawn", "jax", "cuda"])
def test_what_cannot_be_forked_goes_to_the_original(closing, monkeypatch, reason):
    asked, original = [], vec_env.SubprocVecEnv.__init__

    def start(self, env_fns, start_method):
        asked.append(start_method)
        original(self, env_fns, "fork")

    monkeypatch.setattr(vec_env.SubprocVecEnv, "__init__", start)
    if reason == "jax":
        monkeypatch.setitem(sys.modules, "jax", types.ModuleType("jax"))
    monkeypatch.setattr(forking, "_cuda_has_started", lambda: reason == "cuda")
    method = None if reason in ("jax", "cuda") else reason
    env_fns = [partial(Sampled, render_mode="rgb_array")] * ENVS
    handed, own = (closing(SubprocVecEnv(env_fns, it)) for it in (method, "fork"))
    assert (asked, handed.uses_pool, own.uses_pool) == ([method], False, True)
    assert_same([rollout(handed), calls(handed)], [rollout(own), calls(own)])


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="it needs CUDA")
def test_the_driver_says_that_cuda_has_started():
    if not torch.cuda.is_available():
        pytest.skip("it needs a GPU")
    torch.zeros(1, device="cuda")
    assert not forking.may_fork(None)


def test_the_originals_objects_are_instances(theirs):
    assert isinstance(theirs([Sampled]), SubprocVecEnv)
    buffer = buffers.ReplayBuffer(2, BOX, BOX, "cpu")
    assert isinstance(buffer, ReplayBuffer) and not isinstance(buffer, DictReplayBuffer)
    assert isinstance(DictReplayBuffer(2, spaces.Dict(PLAIN), BOX, "cpu"), ReplayBuffer)


def test_an_unknown_start_method_is_refused():
    with pytest.raises(ValueError, match="cannot find context"):
        SubprocVecEnv([partial(gymnasium.make, "CartPole-v1")], "thread")
