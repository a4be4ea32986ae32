"""VectorEnv against SyncVectorEnv, step for step, and how it fails."""

import copy
import gc
import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector as wrappers
from pytdict import WorkerError, _core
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


class Worded(Exception):
    def __init__(self, level):
        super().__init__(f"no level {level}")
        self.level = level


def awkward_errors():
    class Local(LookupError):
        def __init__(self, left, right):
            super().__init__(f"{left} and {right}")

    return [KeyError("key"), OSError(2, "gone", "file"), TimeoutError("slow"), Local(1, 2)]


@pytest.mark.parametrize("error", [*awkward_errors(), Worded(3), ValueError(threading.Lock())])
def test_an_exception_keeps_its_type_and_traceback(make, error):
    envs = make(partial(Scripted, partial(throw, error)))
    with pytest.raises(type(error)) as caught:
        envs.step(only(0) + only(4))
    assert (type(caught.value), str(caught.value)) == (type(error), str(error))
    assert vars(caught.value) == vars(error)
    assert "in throw" in str(caught.value.__cause__)
    assert envs.step(ZEROS)[4] == {}


def test_an_exception_in_this_process_drops_the_workers_answers(make):
    def fail_here(owner=os.getpid()):  # noqa: B008
        if os.getpid() == owner:
            raise KeyError("here")

    envs = make(partial(Scripted, fail_here), isolated=False)
    with pytest.raises(KeyError, match="here"):
        envs.step(ZEROS + 1)
    assert envs.step(ZEROS)[4] == {}


def test_a_result_that_cannot_be_pickled(make):
    envs = make(partial(Scripted, threading.Lock))
    with pytest.raises(WorkerError, match="pickle"):
        envs.call("effect")
    assert envs.step(ZEROS)[1].all()


@both_ways
@pytest.mark.parametrize("while_idle", [True, False])
def test_a_killed_worker(make, while_idle, isolated):
    envs = make(partial(Scripted, lambda: os.kill(os.getpid(), signal.SIGKILL)), isolated=isolated)
    if while_idle:
        os.kill(envs.pids[0], signal.SIGKILL)
    with pytest.raises(WorkerError, match="worker 0") as caught:
        envs.step(ZEROS if while_idle else only(0))
    assert caught.value.signal == signal.SIGKILL
    assert caught.value.rows == ([0, 3, 4] if isolated else [0, 3])
    with pytest.raises(WorkerError, match="worker 0"):
        envs.reset()
    envs.close()
    assert envs.closed


@both_ways
@pytest.mark.parametrize("shared_memory", [True, False])
def test_a_restart_resets_only_what_was_lost(make, isolated, shared_memory):
    envs = make(
        partial(cart_pole, max_episode_steps=50), isolated=isolated, shared_memory=shared_memory
    )
    theirs = SyncVectorEnv([partial(cart_pole, max_episode_steps=50)] * ENVS)
    for each in envs, theirs:
        each.reset(seed=1)
        before = each.step(ZEROS)[0]
    os.kill(envs.pids[0], signal.SIGKILL)
    with pytest.raises(WorkerError) as caught:
        envs.get_attr("gravity")
    observations, infos = envs.restart()
    kept = ~infos["reset_mask"]
    assert np.flatnonzero(~kept).tolist() == caught.value.rows
    assert_same(observations[kept], before[kept])
    assert abs(observations[~kept]).max() <= 0.05
    assert_same(envs.step(ZEROS)[0][kept], theirs.step(ZEROS)[0][kept])


def test_a_restart_replaces_a_hung_worker_and_ends_the_episodes_whose_end_was_lost(make, gate):
    envs = make(
        [partial(Scripted, gate[0]), lambda: gym.wrappers.TimeLimit(Scripted(), 1), Scripted],
        workers=3,
    )
    envs.reset()
    envs.step_async(np.array([1, 0, 0]))
    with pytest.raises(IndexError, match="no worker 3"):
        envs.restart(3)
    observations, infos = envs.restart(0)
    assert infos["reset_mask"].tolist() == [True, True, False]
    assert observations[:, 0].tolist() == [0, 0, 1]


def test_a_timeout_names_the_hung_workers_and_a_restart_replaces_them(make):
    entered = multiprocessing.Semaphore(0)
    envs = make([partial(Scripted, lambda: entered.release() or time.sleep(600))] * 3, workers=3)
    envs.reset()
    envs.step_async(np.array([1, 0, 1]))
    entered.acquire(), entered.acquire()
    with pytest.raises(multiprocessing.TimeoutError, match="Worker 2 is still busy"):
        envs.step_wait(0.01)
    assert envs.restart(timeout=0.5)[1]["reset_mask"][[0, 2]].all()
    assert envs.step(ZEROS[:3])[1].all()


def test_a_restart_can_be_tried_again(make, tmp_path):
    class Flaky(Scripted):
        def reset(self, *, seed=None, options=None):
            (tmp_path / "licence").read_text()
            return super().reset()

    envs = make(Flaky)
    with pytest.raises(FileNotFoundError):
        envs.restart(0)
    (tmp_path / "licence").touch()
    assert envs.restart()[1]["reset_mask"].all()


@both_ways
@pytest.mark.parametrize("failing", [1, 3])
def test_a_restart_resets_the_other_environments_of_a_group_that_raised(make, isolated, failing):
    failing_env = partial(Scripted, partial(throw, KeyError("key")))
    envs = make([failing_env] * 4, workers=1 + isolated, isolated=isolated)
    envs.reset()
    with pytest.raises(KeyError):
        envs.step(only(failing)[:4])
    reset = np.flatnonzero(envs.restart()[1]["reset_mask"]).tolist()
    assert reset == {1: [1, 2], 3: [0, 3]}[failing]


@both_ways
@pytest.mark.parametrize("timeout", [0, 0.02])
def test_timeout(make, gate, timeout, isolated):
    envs = make(partial(Scripted, gate[0]), isolated=isolated)
    envs.step_async(only(0))
    with pytest.raises(multiprocessing.TimeoutError):
        envs.step_wait(timeout)
    gate[1]()
    assert envs.step(ZEROS)[4] == {}


@both_ways
def test_ctrl_c(make, gate, isolated):
    def interrupt(owner=os.getpid()):  # noqa: B008
        time.sleep(0.05)
        for pid in os.getpid(), owner:
            os.kill(pid, signal.SIGINT)
        gate[0]()

    envs = make(partial(Scripted, interrupt), isolated=isolated)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            envs.step(only(0))
    finally:
        signal.signal(signal.SIGINT, previous)
    gate[1]()
    assert envs.step(ZEROS)[4] == {}


def is_interrupted(call, moment):
    """Raise KeyboardInterrupt at that line, call or return of the package's code, if it comes."""
    moments = itertools.count()

    def trace(frame, event, argument):
        if not frame.f_globals["__name__"].startswith("pytdict"):
            return None
        if next(moments) == moment:
            raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    return False


@both_ways
@pytest.mark.parametrize(
    "call",
    [
        lambda envs: envs.step(ZEROS + 1),
        lambda envs: envs.step([1] * ENVS),
        lambda envs: envs.reset(seed=3),
        lambda envs: envs.get_attr("gravity"),
    ],
)
def test_ctrl_c_at_any_moment(make, call, isolated):
    envs = make(cart_pole, isolated=isolated)
    expected = envs.reset(seed=1), envs.step(ZEROS)
    gc.collect()  # or the interrupt may land in an earlier test's finalizer, and be ignored
    moment = 0
    while is_interrupted(partial(call, envs), moment):
        assert_same((envs.reset(seed=1), envs.step(ZEROS)), expected)
        moment += 1
    assert moment > 50


def assert_gone(pids):
    assert not [pid for pid in pids if Path(f"/proc/{pid}").exists()]


@both_ways
@pytest.mark.parametrize("terminate", [False, True])
def test_close_closes_each_environment_once(make, tmp_path, terminate, isolated):
    def note():
        with open(tmp_path / "closed", "a") as file:
            file.write(".")

    envs = make(partial(Scripted, on_close=note), isolated=isolated)
    pids = envs.pids
    envs.close(terminate=terminate)
    envs.close()
    # One more was made to learn the spaces.
    assert (tmp_path / "closed").read_text() == "." * (ENVS + 1)
    assert_gone(pids)


def test_close_ends_a_hung_worker(make, gate):
    envs = make(partial(Scripted, gate[0]))
    pids = envs.pids
    envs.step_async(only(0))
    with pytest.warns(UserWarning, match="step_wait"):
        envs.close(timeout=0.01)
    assert_gone(pids)


def test_workers_end_with_the_last_reference():
    envs = VectorEnv([Echo] * 2)
    pids = envs.pids
    del envs
    gc.collect()
    assert_gone(pids)


def test_gymnasium_is_imported_only_for_this_and_exit_needs_no_close():
    program = """
import sys, pytdict
assert "gymnasium" not in sys.modules
import gymnasium, pytdict.vector
envs = pytdict.vector.VectorEnv([lambda: gymnasium.make("CartPole-v1")] * 3)
print(envs.reset()[0].shape)
"""
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert (ran.returncode, ran.stdout, ran.stderr) == (0, b"(3, 4)\n", b"")
