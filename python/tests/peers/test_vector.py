"""VectorEnv against SyncVectorEnv, step for step, and how it fails."""

import contextlib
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


@pytest.fixture
def make():
    with contextlib.ExitStack() as stack:

        def make(env_fns, **options):
            env_fns = [env_fns] * ENVS if callable(env_fns) else env_fns
            envs = VectorEnv(env_fns, **{"workers": 2, **options})
            stack.callback(envs.close, terminate=True)
            return envs

        yield make


def assert_same_run(ours, theirs, steps=25, convert=lambda actions: actions):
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
        assert_same(*pair)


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
    with pytest.raises(RuntimeError, match="environment 1 .*observation_mode='different'"):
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


def test_workers_are_pinned_only_if_there_is_one_for_each_cpu(make):
    allowed = os.sched_getaffinity(0)
    if min(len(allowed), _core.cpu_quota()) < 2:
        pytest.skip("needs two CPUs")
    first, second = sorted(allowed)[:2]
    both = {first, second}
    os.sched_setaffinity(0, both)
    try:
        for options, expected in [
            ({"workers": None}, [{first}, {second}]),
            ({"workers": None, "pin": False}, [both] * 2),
            ({"workers": None, "isolated": False}, [both]),
            ({"workers": 3}, [both] * 3),
        ]:
            assert [os.sched_getaffinity(pid) for pid in make(Echo, **options).pids] == expected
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
        ({"workers": 0}, ValueError, "workers must"),
        ({"max_concurrency": 1.5}, ValueError, "max_concurrency must"),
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
    assert caught.value.rows == range(3 if isolated else 2)
    with pytest.raises(WorkerError, match="worker 0"):
        envs.reset()
    envs.close()
    assert envs.closed


@pytest.fixture
def gate():
    """A call that blocks, and one that lets it return."""
    read, write = os.pipe()
    yield lambda: os.read(read, 1) and None, lambda: os.write(write, b".")
    os.close(read)
    os.close(write)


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
