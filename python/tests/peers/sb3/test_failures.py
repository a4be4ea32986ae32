"""Errors, deaths, Ctrl-C, and what SubprocVecEnv leaves behind."""

import importlib
import os
import signal
import sys
import threading
import time
from functools import partial

import numpy as np
import pytest
import torch
from processes import descriptor_count, is_running, wait_until
from pytdict import WorkerError
from pytdict.sb3 import SubprocVecEnv

from .support import Acting, Sampled


def started(ours, **hooks):
    envs = ours([partial(Acting, **hooks)] * 2)
    envs.reset()
    return envs, envs.env_method("pid")


def test_an_exception_keeps_its_type_and_the_workers(ours):
    envs, pids = started(ours, act=lambda action: 1 // int(action))
    with pytest.raises(ZeroDivisionError) as raised:
        envs.step(np.array([1, 0]))
    assert "environment 1" in str(raised.value.__cause__)
    with pytest.raises(AttributeError, match="colour"):
        envs.get_attr("colour")
    with pytest.raises(IndexError):
        envs.get_attr("action", [0, 2])
    envs.step(np.array([1, 1]))
    assert (envs.get_attr("action"), envs.env_method("pid")) == ([1, 1], pids)


def test_a_result_that_cannot_be_pickled_is_an_error(ours):
    envs = ours([partial(Sampled, reward=lambda _: threading.Lock())] * 2)
    envs.reset()
    with pytest.raises(WorkerError, match="cannot pickle"):
        envs.step(np.zeros((2, 2, 3), np.float32))
    assert envs.reset().shape == (2, 2, 3)


def test_a_death_is_reported_and_the_others_are_closed(ours, tmp_path):
    envs, pids = started(
        ours,
        act=lambda action: action and os.kill(os.getpid(), signal.SIGKILL),
        on_close=lambda: (tmp_path / str(os.getpid())).touch(),
    )
    with pytest.raises(WorkerError) as raised:
        envs.step(np.array([0, 1]))
    assert (raised.value.worker, raised.value.signal) == (1, signal.SIGKILL)
    with pytest.raises(WorkerError):
        envs.reset()
    envs.close()
    assert os.listdir(tmp_path) == [str(pids[0])]
    assert not any(map(is_running, pids))


@pytest.mark.parametrize("then", ["step", "close"])
def test_ctrl_c(ours, tmp_path, request, then):
    # A shell's background jobs start with it ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(partial(signal.signal, signal.SIGINT, before))
    owner, gate = os.getpid(), tmp_path / "gate"

    def interrupt(action):
        if action:
            for pid in os.getpid(), owner:
                os.kill(pid, signal.SIGINT)
            wait_until(gate.exists)

    envs, pids = started(ours, act=interrupt)
    with pytest.raises(KeyboardInterrupt):
        envs.step(np.array([1, 0]))
    if then == "step":
        gate.touch()
        assert [info["before"] for info in envs.step(np.array([0, 0]))[3]] == [1, 0]
    envs.close()
    assert not any(map(is_running, pids))


def test_close_waits_for_a_step_and_for_slow_environments(ours, tmp_path):
    def record():
        time.sleep(1.2)  # longer than the pool's grace
        (tmp_path / str(os.getpid())).touch(exist_ok=False)

    envs, pids = started(ours, act=int, on_close=record)
    envs.step_async(np.array([0, 1]))
    envs.close()
    assert envs.closed and sorted(map(int, os.listdir(tmp_path))) == sorted(pids)
    with pytest.raises(RuntimeError, match="closed"):
        envs.reset()


def test_nothing_is_left_behind():
    before = descriptor_count()
    with pytest.raises(ValueError, match="not a Gymnasium"):
        SubprocVecEnv([Sampled, object], "fork")
    with pytest.raises(AssertionError, match="render_mode"):
        SubprocVecEnv([Sampled, partial(Sampled, render_mode="ansi")], "fork")
    closed = SubprocVecEnv([Sampled] * 2, "fork")
    closed.close()
    pids = SubprocVecEnv([Sampled] * 2, "fork").env_method("pid")
    assert not any(map(is_running, pids))
    assert descriptor_count() == before


def test_an_environment_may_use_torch_after_our_threads_have_run(ours):
    torch.set_num_threads(2)
    matrix = torch.ones(512, 512)
    matrix.exp().sum()

    def reward(_):
        torch.set_num_threads(2)
        return (matrix + matrix).sum().item()

    envs = ours([partial(Sampled, reward=reward)] * 2)
    envs.reset()
    assert envs.step(np.zeros((2, 2, 3), np.float32))[1].tolist() == [2 * 512**2] * 2


def test_the_import_says_what_is_missing(monkeypatch):
    monkeypatch.delitem(sys.modules, "pytdict.sb3")
    monkeypatch.setitem(sys.modules, "stable_baselines3", None)
    with pytest.raises(ImportError, match="needs Stable-Baselines3"):
        importlib.import_module("pytdict.sb3")
