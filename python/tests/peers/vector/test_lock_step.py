"""VectorEnv against SyncVectorEnv, step for step, and what it refuses."""

import copy
import os
import threading
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector as wrappers
from pytdict import _core
from pytdict.vector import VectorEnv

from .environments import (
    BOX,
    ENVS,
    ZEROS,
    Echo,
    Scripted,
    Thirds,
    Words,
    assert_same,
    assert_same_run,
    both_ways,
    cart_pole,
    only,
    throw,
)


@both_ways
@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("env_fn", [cart_pole, Echo])
def test_autoreset_modes(make, env_fn, mode, isolated):
    ours = make(env_fn, autoreset_mode=mode.value, isolated=isolated)
    assert_same_run(ours, SyncVectorEnv([env_fn] * ENVS, autoreset_mode=mode), steps=60)


SPACES = {
    "scalar": spaces.Box(0, 1, (), np.float64),
    "empty": spaces.Box(0, 1, (0,)),
    "half": spaces.Box(0, 1, (2,), np.float16),
    "long double": Thirds(0, 1, (2,), np.longdouble),
    "bool": spaces.Box(0, 1, (2,), bool),
    "image": spaces.Box(0, 255, (40, 40, 3), np.uint8),
    "discrete": spaces.Discrete(4, start=-1),
    "multi": spaces.MultiDiscrete([[2, 3], [4, 5]], np.int16),
    "binary": spaces.MultiBinary(3),
    "nested": spaces.Dict(
        z=spaces.Tuple([BOX, spaces.Dict({3: spaces.Discrete(3)})]), a=spaces.MultiBinary([2, 2])
    ),
    "text": spaces.Text(5),
    "graph": spaces.Graph(BOX, spaces.Discrete(3)),
    "sequence": spaces.Sequence(BOX),
    "one of": spaces.OneOf([BOX, spaces.Discrete(2)]),
    "custom": Words(),
    "mixed": spaces.Dict(image=BOX, mission=spaces.Text(4)),
}


@both_ways
@pytest.mark.parametrize("name", SPACES)
def test_spaces(make, name, isolated):
    space = SPACES[name]
    env_fn = partial(Echo, space, BOX if name in ("image", "long double") else space)
    ours = make(env_fn, isolated=isolated, autoreset_mode="SameStep")
    assert_same_run(ours, SyncVectorEnv([env_fn] * ENVS, autoreset_mode="SameStep"), steps=6)


@both_ways
@pytest.mark.parametrize(
    ("space", "convert"),
    [
        (BOX, lambda actions: actions.astype(np.float64) / 3),
        (BOX, lambda actions: actions[:, :1]),
        (BOX, np.asfortranarray),
        (BOX, np.ndarray.tolist),
        (spaces.Discrete(3), lambda actions: actions.astype(np.int32)),
        (spaces.Discrete(3), lambda actions: actions + 0.5),
        (spaces.Dict(a=BOX, b=BOX), lambda actions: {**actions, "b": actions["b"].tolist()}),
    ],
)
def test_actions_arrive_unchanged(make, space, convert, isolated):
    env_fn = partial(Echo, BOX, space)
    assert_same_run(make(env_fn, isolated=isolated), SyncVectorEnv([env_fn] * ENVS), 4, convert)


@both_ways
@pytest.mark.parametrize("dtype", [np.int64, np.int32])
def test_actions_may_change_after_step_async(make, dtype, isolated):
    envs = make(partial(Scripted, lambda: None), isolated=isolated)
    actions = np.ones(ENVS, dtype)
    envs.step_async(actions)
    actions[:] = 0
    assert envs.step_wait()[4]["acted"].all()


@both_ways
@pytest.mark.parametrize("shared_memory", [True, False])
def test_environment_that_reuses_its_observation_and_info(make, shared_memory, isolated):
    class Thrifty(Scripted):
        def __init__(self):
            self.seen, self.info, self.on_close = np.zeros(3, np.float32), {}, None

        def reset(self, *, seed=None, options=None):
            self.info["age"] = 0
            return self.seen, self.info

        def step(self, action):
            self.seen += action
            self.info["age"] += 1
            return self.seen, 0, self.info["age"] == 3, False, self.info

    ours = make(Thrifty, shared_memory=shared_memory, isolated=isolated, autoreset_mode="SameStep")
    theirs = SyncVectorEnv([Thrifty] * ENVS, autoreset_mode="SameStep")
    assert_same_run(ours, theirs, steps=3)


@both_ways
def test_final_observation_and_info_outlast_the_reset(make, isolated):
    class Wiping(Scripted):
        def __init__(self):
            self.seen, self.log, self.on_close = np.zeros(3, np.float32), [], None

        def reset(self, *, seed=None, options=None):
            self.seen[:] = 0
            self.log.clear()
            return self.seen, {}

        def step(self, action):
            self.seen += 7
            self.log.append("stepped")
            return self.seen, 0, True, False, {"log": self.log}

    seen, *_, infos = make(Wiping, isolated=isolated, autoreset_mode="SameStep").step(ZEROS)
    assert not seen.any() and np.stack(infos["final_obs"]).tolist() == [[7] * 3] * ENVS
    assert infos["final_info"]["log"].tolist() == [["stepped"]] * ENVS


@pytest.mark.parametrize(
    "infos",
    [
        [{"a": 1, "b": 0.5, "c": True, "d": np.float32(2), "e": np.uint8(3)}] * 2,
        [{"a": 1}, {"a": 1.5}],
        [{"a": 1, "b": 2}, {"b": 3, "a": 4}],
        [{"a": np.True_}] * 2,
        [{"final_obs": 1}] * 2,
        [{"a": 1, "_a": 0}] * 2,
        [{}, {"a": 1}],
        [{"a": np.float32(0.1), "b": np.int8(-1)}, {"a": 0.1, "c": "text"}],
        [{"a": 0.5}, {"a": 2**70}],
        [{str(key): key for key in range(16)}] * 2,
        [{"long" * 300: 1}] * 2,
    ],
)
def test_infos_are_batched_as_gymnasium_does(make, infos):
    class Telling(Scripted):
        def reset(self, *, seed=None, options=None):
            return BOX.low, infos[seed]

    assert_same(make([Telling] * 2).reset(seed=0), SyncVectorEnv([Telling] * 2).reset(seed=0))


def test_reward_and_flags_of_one_element(make):
    class Boxed(Scripted):
        def step(self, action):
            return BOX.low, np.float32([1.5]), np.array([action == 1]), np.array([False]), {}

    envs = make(Boxed)
    assert_same(envs.step(only(0))[1:3], (np.full(ENVS, 1.5), only(0) == 1))
    assert envs.step(ZEROS)[1].tolist() == [0, 1.5, 1.5, 1.5, 1.5]


def test_without_copy_observations_are_the_shared_rows(make):
    envs = make(Scripted, copy=False)
    first = envs.reset()[0]
    assert envs.step(ZEROS)[0] is first
    assert first.all()


def test_seeds_options_and_masks(make):
    ours, theirs = make(Echo), SyncVectorEnv([Echo] * ENVS)
    for seed, options in [
        ([5, 4, 3, 2, 1], {"level": 2}),
        (9, {"reset_mask": only(3) > 0, "level": 3}),
        ([None, 8, None, None, None], None),
    ]:
        assert_same(*(envs.reset(seed=seed, options=copy.copy(options)) for envs in (ours, theirs)))
    assert ours.np_random_seed == theirs.np_random_seed == (5, 8, 3, 12, 1)
    assert [each.random() for each in ours.np_random] == [e.random() for e in theirs.np_random]


def test_observation_modes(make):
    env_fns = [partial(Echo, spaces.Box(0, high + 1, (2,))) for high in range(ENVS)]
    custom = spaces.Box(0, 9, (ENVS, 2)), spaces.Box(0, 9, (2,))
    for mode in "different", custom:
        ours = make(env_fns, observation_mode=mode)
        assert_same_run(ours, SyncVectorEnv(env_fns, observation_mode=mode), steps=3)
    with pytest.raises(RuntimeError, match="environment [13] .*observation_mode='different'"):
        make(env_fns)
    with pytest.raises(RuntimeError, match="environment 1 .*shape or dtype"):
        make([Echo, env_fns[0]], observation_mode="different")
    with pytest.raises(RuntimeError, match="environment 1 has the action space"):
        make([Echo, Scripted])


@both_ways
def test_call_attributes_and_render(make, isolated):
    envs = make(lambda: gym.Wrapper(Echo()), isolated=isolated)
    assert envs.call("add", 1, name=2) == (3,) * ENVS
    envs.set_attr("label", "all")
    assert envs.get_attr("label") == ("all",) * ENVS
    envs.set_attr("label", list("abcde"))
    assert (envs.render_mode, envs.render()) == ("ansi", ("<a>", "<b>", "<c>", "<d>", "<e>"))
    with pytest.raises(AttributeError, match="missing"):
        envs.get_attr("missing")


@pytest.mark.parametrize(
    ("options", "in_workers", "here"),
    [
        ({"workers": 2}, [3, 2], 0),
        ({"workers": 9}, [1] * 5, 0),
        ({"workers": 1, "isolated": False}, [3], 2),
        ({"workers": 9, "isolated": False}, [1] * 4, 1),
        ({"workers": 4, "max_concurrency": 1, "isolated": False}, [5], 0),
    ],
)
def test_who_steps_what(make, options, in_workers, here):
    envs = make(lambda: Scripted(os.getpid), **options)
    pids = envs.call("effect")
    assert [pids.count(pid) for pid in envs.pids] == in_workers
    assert pids.count(os.getpid()) == here


def test_the_default_count_of_workers_is_within_the_cpu_quota(make, monkeypatch):
    monkeypatch.setattr("pytdict._core.cpu_quota", lambda: 1)
    (pid,) = make(Echo, workers=None).pids
    assert os.sched_getaffinity(pid) == os.sched_getaffinity(0)


def test_pin_binds_workers_only_if_there_is_one_for_each_cpu(make):
    allowed = os.sched_getaffinity(0)
    if min(len(allowed), _core.cpu_quota()) < 2:
        pytest.skip("needs two CPUs")
    first, second = sorted(allowed)[:2]
    both = {first, second}
    os.sched_setaffinity(0, both)
    try:
        for options, expected in [
            ({"workers": None, "pin": True}, [{first}, {second}]),
            ({"workers": None, "pin": False}, [both] * 2),
            ({"workers": None, "pin": True, "isolated": False}, [both]),
            ({"workers": 3, "pin": True}, [both] * 3),
            ({"workers": None}, [both] * 2),
        ]:
            envs = make([partial(Scripted, partial(os.sched_getaffinity, 0))] * 3, **options)
            assert list(envs.call("effect")[: len(expected)]) == expected
    finally:
        os.sched_setaffinity(0, allowed)


def test_global_generators_differ_by_worker_and_follow_the_owners(make):
    def draws(seed):
        np.random.seed(seed)
        return make([lambda: Scripted(lambda: np.random.random())] * 2).call("effect")

    first = draws(1)
    assert first[0] != first[1]
    assert draws(1) == first != draws(2)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda envs: wrappers.NormalizeReward(wrappers.NormalizeObservation(envs)),
        lambda envs: wrappers.ClipAction(wrappers.FlattenObservation(envs)),
        lambda envs: wrappers.DictInfoToList(wrappers.ClipReward(envs, 0, 0.5)),
    ],
)
def test_wrappers(make, wrap):
    assert_same_run(wrap(make(Echo)), wrap(SyncVectorEnv([Echo] * ENVS)))


def test_episode_statistics(make):
    both = make(cart_pole), SyncVectorEnv([cart_pole] * ENVS)
    ours, theirs = map(wrappers.RecordEpisodeStatistics, both)
    for envs in ours, theirs:
        envs.reset(seed=1)
        for _ in range(30):
            envs.step(ZEROS)
    assert len(ours.return_queue) > ENVS
    assert ours.return_queue == theirs.return_queue


@pytest.mark.parametrize(
    ("options", "kind", "text"),
    [
        ({"env_fns": []}, ValueError, "empty"),
        ({"env_fns": "sim.so"}, TypeError, "from_library"),
        ({"workers": 0}, ValueError, "workers must"),
        ({"max_concurrency": 1.5}, ValueError, "max_concurrency must"),
        ({"batch_size": 0}, ValueError, "batch_size must"),
        ({"batch_size": 2}, ValueError, "at most 1"),
        ({"batch_size": 1, "isolated": False}, ValueError, "isolated"),
        ({"context": "spawn"}, ValueError, "forked"),
        ({"worker": 2}, ValueError, "`workers`"),
        ({"observation_mode": "other"}, ValueError, "observation_mode"),
        ({"observation_mode": (1, 2)}, TypeError, "two spaces"),
        ({"autoreset_mode": "other"}, ValueError, "AutoresetMode"),
        ({"env_fns": [Echo, partial(throw, OSError("no licence"))]}, OSError, "no licence"),
    ],
)
def test_bad_construction(options, kind, text):
    with pytest.raises(kind, match=text):
        VectorEnv(**{"env_fns": [Echo], **options})


def test_misuse_changes_nothing(make):
    envs = make(cart_pole)
    for kind, text, call in [
        (ValueError, "2 seeds", lambda: envs.reset(seed=[1, 2])),
        (TypeError, "NumPy array", lambda: envs.reset(options={"reset_mask": [True] * ENVS})),
        (ValueError, "shape", lambda: envs.reset(options={"reset_mask": np.ones(2, bool)})),
        (TypeError, "dtype", lambda: envs.reset(options={"reset_mask": only(0)})),
        (ValueError, "picks no", lambda: envs.reset(options={"reset_mask": ZEROS > 0})),
        (gym.error.ResetNeeded, "reset", lambda: envs.step(ZEROS)),
        (ValueError, "1 actions", lambda: envs.step(ZEROS[:1])),
        (TypeError, "iterate", lambda: envs.step(0)),
        (ValueError, "1 values", lambda: envs.set_attr("gravity", [1])),
        (TypeError, "pickle", lambda: envs.set_attr("gravity", threading.Lock())),
        (ValueError, "own step", lambda: envs.call("step", 0)),
        (NoAsyncCallError, "step_async", envs.step_wait),
        (NoAsyncCallError, "call_async", envs.call_wait),
    ]:
        with pytest.raises(kind, match=text):
            call()
    envs.reset_async()
    for call in envs.render, partial(envs.step, ZEROS), partial(envs.set_attr, "a", 1):
        with pytest.raises(AlreadyPendingCallError, match="reset_wait"):
            call()
    with pytest.raises(NoAsyncCallError):
        envs.step_wait()
    envs.reset_wait(timeout=30)
    assert_same_run(envs, SyncVectorEnv([cart_pole] * ENVS), steps=3)
    envs.close()
    for call in envs.reset, envs.render, envs.step_wait:
        with pytest.raises(ClosedEnvironmentError):
            call()


@both_ways
def test_a_reset_abandons_a_step_that_was_not_waited_for(make, isolated):
    envs = make([cart_pole] * ENVS, isolated=isolated)
    envs.reset()
    envs.step_async(ZEROS)
    assert_same_run(envs, SyncVectorEnv([cart_pole] * ENVS), steps=3)


def test_stepping_an_ended_environment_without_autoreset(make):
    envs = make(partial(cart_pole, max_episode_steps=1), autoreset_mode="Disabled")
    envs.reset()
    envs.step(ZEROS)
    with pytest.raises(AssertionError, match="environment 0 has ended"):
        envs.step(ZEROS)


@pytest.mark.parametrize("shape", [(), (1,), (1, 3), (4,)])
@pytest.mark.parametrize("actions", [only(3), only(3) + only(4)])
def test_observation_of_the_wrong_shape(make, shape, actions):
    envs = make(partial(Scripted, lambda: np.ones(shape, np.float32)))
    with pytest.raises(ValueError, match=r"environment 3 .* space has shape \(3,\)"):
        envs.step(actions)


def test_observations_are_cast_only_within_their_kind(make):
    assert_same(
        make(partial(Scripted, lambda: [0.1, 2, 3])).step(only(0))[0][0], np.float32([0.1, 2, 3])
    )
    with pytest.raises(TypeError, match="cast"):
        make(partial(Scripted, lambda: np.ones(3, complex))).step(only(0))
