"""ParallelEnv's workers: their failures, their end, and when TorchRL's are used instead."""

import gc
import os
import signal
import sys
import time
from functools import partial

import gymnasium
import pytest
import torch
import torchrl
from gymnasium.wrappers import TransformReward
from processes import descriptor_count, is_running, wait_until
from pytdict import WorkerError
from pytdict.torchrl import ParallelEnv
from torchrl import envs

from .environments import ENVS, Walk, die, fail


def test_an_exception_keeps_its_type_and_the_workers(make):
    env = make(Walk)
    env.reset()
    env[2].before_next_step(fail)
    with pytest.raises(ZeroDivisionError, match="simulator broke") as raised:
        env.rand_step()
    assert "environment 2" in str(raised.value.__cause__)
    assert env.rollout(9).shape == (ENVS, 3)


def test_a_failure_to_make_an_environment(make):
    owner = os.getpid()
    env = make(lambda: Walk() if os.getpid() == owner else fail())
    with pytest.raises(ZeroDivisionError):
        env.reset()
    assert env.is_closed


def test_a_dead_worker_is_reported_until_the_next_start(make):
    env = make(Walk)
    env.reset()
    env[1].before_next_step(die)
    for call in (env.rand_step, env.reset, env.state_dict):
        with pytest.raises(WorkerError) as raised:
            call()
        assert raised.value.signal == signal.SIGKILL and 1 in raised.value.rows
    env.close()
    assert env.rollout(9).shape == (ENVS, 3)


def interrupt_and_linger(pid):
    os.kill(pid, signal.SIGINT)
    time.sleep(0.2)


def test_an_interrupted_step_ends_before_the_next_begins(make):
    env = make(Walk, processes=1)
    td = env.reset()
    env[0].before_next_step(partial(interrupt_and_linger, os.getpid()))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            env.step(td.set("action", torch.ones(ENVS, 1)))
    finally:
        signal.signal(signal.SIGINT, previous)
    assert env.step(td.set("action", torch.zeros(ENVS, 1)))["next", "position"].eq(1).all()


def test_a_hang_meets_torchrls_time_limit(make, monkeypatch):
    env = make(Walk, shutdown_timeout=0.01)
    env.reset()
    env[0].before_next_step(signal.pause)
    monkeypatch.setattr(env._pool, "_timeout", 0.05)
    with pytest.raises(RuntimeError, match="BATCHED_PIPE_TIMEOUT"):
        env.rand_step()
    pid = env._workers[0].pid
    env.close()
    assert not is_running(pid)


@pytest.mark.parametrize("by_close", [True, False])
def test_nothing_is_left_behind(make, tmp_path, by_close):
    class Recorded(Walk):
        def close(self, **options):
            (tmp_path / f"{os.getpid()}-{id(self)}").touch()

    before = descriptor_count()
    env = ParallelEnv(ENVS, Recorded, processes=2)
    env.reset()
    pids = env.pid()
    if by_close:
        env.close()
    del env
    gc.collect()
    wait_until(lambda: not any(map(is_running, pids)))
    assert sum(len(list(tmp_path.glob(f"{pid}-*"))) for pid in set(pids)) == ENVS
    assert descriptor_count() <= before


def test_workers_use_torch_after_this_process_has_used_its_threads(make):
    class Heavy(Walk):
        def __init__(self):
            super().__init__()
            torch.set_num_threads(2)
            torch.ones(1 << 20).exp()

        def _step(self, tensordict):
            weight = torch.ones(1 << 20, requires_grad=True)
            weight.exp().sum().backward()
            return super()._step(tensordict)

    env = make(Heavy)
    torch.ones(1 << 20).exp()
    with torch.inference_mode():
        env.reset()
    assert env.rollout(9).shape == (ENVS, 3)


def test_workers_do_not_keep_the_modes_of_the_first_call(make):
    class Moody(Walk):
        def modes(self):
            return torch.is_autocast_enabled("cpu"), envs.exploration_type()

    env = make(Moody)
    with torch.autocast("cpu"), envs.set_exploration_type(envs.ExplorationType.MEAN):
        env.reset()
    assert env.modes() == [(False, None)] * ENVS


def rewarded(loc):
    return envs.TransformedEnv(envs.GymEnv("CartPole-v1"), envs.RewardScaling(loc, 1))


@pytest.mark.parametrize(
    "maker, workers",
    [
        (partial(envs.GymEnv, "Pendulum-v1", device="cpu"), 1),
        (partial(rewarded, 2.0), 1),
        (partial(rewarded, torch.ones(())), ENVS),
        (Walk, ENVS),
        (
            lambda: envs.GymWrapper(TransformReward(gymnasium.make("CartPole-v1"), lambda r: r)),
            ENVS,
        ),
    ],
)
def test_only_known_environments_share_a_worker(make, monkeypatch, maker, workers):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0})
    env = make(maker, processes=None)
    env.reset()
    assert len({it.pid for it in env._workers}) == workers


def test_starting_draws_no_random_number(make):
    env = make(Walk)
    state = torch.get_rng_state()
    env.reset()
    assert torch.equal(state, torch.get_rng_state())


@pytest.fixture
def handed_over(monkeypatch):
    """Raises where TorchRL would start its own processes, which takes many seconds."""

    def start(env):
        raise NotImplementedError("TorchRL's")

    monkeypatch.setattr(torchrl.envs.ParallelEnv, "_start_workers", start)
    return partial(pytest.raises, NotImplementedError, match="TorchRL's")


@pytest.mark.parametrize(
    "options",
    [
        {"mp_start_method": "spawn"},
        {"num_sub_threads": 2},
        {"shared_memory": False},
        {"metadata_from_workers": True},
    ],
)
def test_options_that_need_torchrls_processes(make, handed_over, options):
    with handed_over():
        make(Walk, processes=None, **options).reset()
    with pytest.raises(ValueError, match="processes cannot be 2"):
        make(Walk, **options).reset()


def test_environments_that_a_fork_would_break(make, handed_over, monkeypatch):
    def on_a_gpu(owner=os.getpid()):  # noqa: B008
        if os.getpid() != owner:
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
        return Walk()

    with handed_over():
        make(on_a_gpu, processes=None).reset()
    env = make(Walk, processes=None)
    env.meta_data.device_map["position"] = torch.device("cuda")
    with handed_over():
        env.reset()
    monkeypatch.setitem(sys.modules, "tensorflow", sys)
    with handed_over():
        make(Walk, processes=None).reset()


def test_pixels_need_torchrls_processes_only_with_opengl(make, handed_over, monkeypatch, tmp_path):
    def with_pixels():
        return envs.TransformedEnv(Walk(), envs.RenameTransform(["position"], ["pixels"]))

    maps = tmp_path / "maps"
    monkeypatch.setattr("pytdict._torchrl.envs.forking._LOADED_FILES", maps)
    maps.write_text("/usr/lib/libglfw.so.3\n")
    assert "pixels" in make(with_pixels).reset()
    maps.write_text("/usr/lib/libEGL.so.1\n")
    assert "position" in make(Walk).reset()
    with handed_over():
        make(with_pixels, processes=None).reset()


def test_torchrls_processes_work_through_the_subclass(make):
    env = make(Walk, processes=None, mp_start_method="fork", metadata_from_workers=True)
    env.load_state_dict(env.state_dict())
    assert env.rollout(5, break_when_any_done=False).shape == (ENVS, 5)
    assert len(set(env.pid())) == ENVS


def test_processes():
    assert type(ParallelEnv(1, Walk, serial_for_single=True, processes=1)) is envs.SerialEnv
    with pytest.raises(ValueError, match="at least 1"):
        ParallelEnv(2, Walk, processes=0)
