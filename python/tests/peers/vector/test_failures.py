"""Exceptions, deaths, hangs and Ctrl-C in a VectorEnv, and restarting or closing it."""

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
from gymnasium.vector import SyncVectorEnv
from pytdict import WorkerError
from pytdict.vector import VectorEnv

from .environments import (
    ENVS,
    ZEROS,
    Echo,
    Scripted,
    assert_same,
    both_ways,
    cart_pole,
    only,
    throw,
)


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
