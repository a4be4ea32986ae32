"""send() and recv(): the environments that are ready first come back first."""

import multiprocessing
import os
import signal
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import AlreadyPendingCallError
from gymnasium.vector import SyncVectorEnv
from pytdict import WorkerError

from .environments import (
    BOX,
    ENVS,
    ZEROS,
    Echo,
    Scripted,
    assert_same_out_of_lock_step,
    assert_same_run,
    cart_pole,
    only,
    throw,
)


def received(envs, count=None):
    return sorted(envs.recv(count, timeout=60)[4]["env_id"].tolist())


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("batch_size", range(1, ENVS + 1))
@pytest.mark.parametrize("workers", [1, 2, None])
def test_each_environment_gives_what_it_would_in_lock_step(make, workers, batch_size, mode):
    ours = make(Echo, workers=workers, batch_size=batch_size, autoreset_mode=mode)
    assert_same_out_of_lock_step(ours, SyncVectorEnv([Echo] * ENVS, autoreset_mode=mode))


@pytest.mark.parametrize("space", [spaces.Text(5), spaces.Dict(a=BOX, b=spaces.Discrete(3))])
def test_spaces(make, space):
    env_fn = partial(Echo, space, space)
    assert_same_out_of_lock_step(make(env_fn, batch_size=3), SyncVectorEnv([env_fn] * ENVS))


def test_actions_arrive_unchanged_whether_shared_or_pickled(make):
    envs = make(partial(Echo, BOX, spaces.Discrete(3)), workers=1)
    envs.reset(seed=0)
    envs.send(np.array([0]), [0])
    later = [[1]]
    envs.send(later, [1])
    later[0].append("changed")
    envs.send(np.array([2]), [2])
    assert envs.get_attr("kept") == (0, [1], 2, None, None)
    assert received(envs, 3) == [0, 1, 2]


def test_a_slow_environment_holds_up_only_its_own_worker(make, gate):
    envs = make(partial(Scripted, gate[0]), workers=ENVS, batch_size=ENVS - 1)
    envs.reset()
    envs.send(only(2))
    for _ in range(5):
        assert received(envs) == [0, 1, 3, 4]
        envs.send(ZEROS[1:])
    with pytest.raises(multiprocessing.TimeoutError):
        envs.recv(ENVS, timeout=0.02)
    gate[1]()
    assert received(envs, ENVS) == list(range(ENVS))
    assert envs.step(ZEROS)[4] == {}


def test_misuse_changes_nothing(make):
    envs = make(cart_pole, batch_size=2)
    with pytest.raises(RuntimeError, match="only 0 have been started"):
        envs.recv()
    envs.async_reset(seed=0)
    held = received(envs)
    other = min(set(range(ENVS)) - set(held))
    for kind, text, call in [
        (ValueError, f"environment {other} has a result", lambda: envs.send(ZEROS[:1], [other])),
        (ValueError, "twice", lambda: envs.send(ZEROS[:2], held[:1] * 2)),
        (IndexError, "from 0 to 4", lambda: envs.send(ZEROS[:1], [-1])),
        (TypeError, "integers", lambda: envs.send(ZEROS[:1], [0.5])),
        (ValueError, "5 actions for 2", lambda: envs.send(ZEROS)),
        (RuntimeError, "only 3", lambda: envs.recv(4)),
        (ValueError, "count must", lambda: envs.recv(0)),
        (AlreadyPendingCallError, "recv", lambda: envs.step(ZEROS)),
        (ValueError, "reset_mask", lambda: envs.async_reset(options={"reset_mask": only(0) > 0})),
        (AlreadyPendingCallError, "recv", lambda: envs.reset(options={"reset_mask": only(0) > 0})),
        (ValueError, "Disabled", make(cart_pole, autoreset_mode="Disabled").async_reset),
        (ValueError, "isolated", make(cart_pole, isolated=False).async_reset),
    ]:
        with pytest.raises(kind, match=text):
            call()
    envs.send(ZEROS[:2])
    assert received(envs, ENVS) == list(range(ENVS))


def test_a_reset_abandons_the_steps_under_way(make):
    envs = make(cart_pole, batch_size=2)
    for check in assert_same_run, assert_same_out_of_lock_step:
        envs.async_reset()
        envs.recv()
        envs.send(ZEROS[:2])
        check(envs, SyncVectorEnv([cart_pole] * ENVS), steps=3)


@pytest.mark.parametrize(
    ("effect", "kind"),
    [
        (partial(throw, KeyError("key")), KeyError),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), WorkerError),
    ],
)
def test_no_environment_drops_out_unnoticed_after_a_failure(make, effect, kind):
    envs = make(partial(Scripted, effect))
    envs.reset()
    envs.send(only(1))
    with pytest.raises(kind):
        envs.recv()
    with pytest.raises(RuntimeError, match="results have been lost"):
        envs.recv(1)
    envs.restart()
    envs.send(ZEROS)
    assert received(envs) == list(range(ENVS))


def test_close_closes_the_environments_while_steps_are_under_way(make, tmp_path):
    envs = make(partial(Scripted, on_close=lambda: (tmp_path / str(os.getpid())).touch()))
    pids = envs.pids
    envs.async_reset()
    envs.close()
    assert all((tmp_path / str(pid)).exists() for pid in pids)


def test_close_does_not_wait_again_for_a_step_that_has_timed_out(make, gate, monkeypatch):
    monkeypatch.setattr("pytdict.vector._SECONDS_TO_FINISH", None)
    envs = make(partial(Scripted, gate[0]))
    envs.send(only(0))
    with pytest.raises(multiprocessing.TimeoutError):
        envs.recv(timeout=0.2)
    envs.close()
    assert envs.closed


def test_send_waits_for_a_call_that_has_timed_out(make, gate):
    envs = make([partial(Scripted, gate[0])])
    envs.async_reset()
    envs.call_async("effect")
    with pytest.raises(multiprocessing.TimeoutError):
        envs.call_wait(0.01)
    gate[1]()
    envs.recv()
    envs.send(ZEROS[:1])
    assert envs.recv()[1].tolist() == [1]


def test_an_info_called_env_id_is_not_overwritten(make):
    class Named(Scripted):
        def reset(self, *, seed=None, options=None):
            return BOX.low, {"env_id": 7}

    envs = make(Named)
    envs.async_reset()
    with pytest.raises(ValueError, match="the key 'env_id'"):
        envs.recv()
