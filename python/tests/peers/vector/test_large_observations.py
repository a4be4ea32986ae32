"""Large observations come without a copy, and yet are the caller's own."""

import multiprocessing
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

from .environments import (
    BOX,
    ENVS,
    ZEROS,
    Echo,
    Scripted,
    assert_same_out_of_lock_step,
    assert_same_run,
    both_ways,
)

IMAGE = spaces.Box(0, 255, (200, 200), np.uint8)


class Counting(Scripted):
    observation_space = IMAGE
    count = 0

    def step(self, action):
        self.count += 1
        return np.full(IMAGE.shape, self.count, np.uint8), 0, False, False, {}


def values(array):
    return np.unique(array).tolist()


@both_ways
@pytest.mark.parametrize("mode", ["NextStep", "Disabled"])
@pytest.mark.parametrize("space", [IMAGE, spaces.Dict(a=IMAGE, b=spaces.Tuple([BOX, IMAGE]))])
def test_results_are_gymnasiums(make, space, mode, isolated):
    env_fn = partial(Echo, space)
    ours = make(env_fn, autoreset_mode=mode, isolated=isolated)
    assert_same_run(ours, SyncVectorEnv([env_fn] * ENVS, autoreset_mode=mode), steps=5)


def test_lock_step_may_come_before_and_after_the_asynchronous_calls(make):
    env_fn = partial(Echo, IMAGE)
    ours = make(env_fn, batch_size=4)
    for check in assert_same_run, assert_same_out_of_lock_step, assert_same_run:
        ours.set_attr("kept", None)
        check(ours, SyncVectorEnv([env_fn] * ENVS), steps=3)


@pytest.mark.parametrize("batch_size", [1, 2, 3, ENVS])
@pytest.mark.parametrize("workers", [2, ENVS])
def test_results_out_of_lock_step_are_gymnasiums(make, workers, batch_size):
    env_fn = partial(Echo, spaces.Dict(a=spaces.Box(0, 255, (400, 400), np.uint8), b=BOX))
    ours = make(env_fn, workers=workers, batch_size=batch_size)
    assert_same_out_of_lock_step(ours, SyncVectorEnv([env_fn] * ENVS), steps=5)


@pytest.mark.parametrize("counts", [[4], [4, 3, 1, 5, 3]])
@pytest.mark.parametrize("kept_batches", [1, 30])
def test_received_batches_keep_their_values(make, kept_batches, counts):
    envs = make(Counting, batch_size=4)
    taken, kept, lent = np.zeros(ENVS, int), [], 0
    envs.send(ZEROS)
    for count in (counts * 30)[:30]:
        observations, *_, infos = envs.recv(count)
        taken[infos["env_id"]] += 1
        kept = [(observations, taken[infos["env_id"]]), *kept][:kept_batches]
        lent += not observations.flags.owndata
        envs.send(ZEROS[:count])
        assert all((expected == seen.T).all() for seen, expected in kept)
    assert lent == (3 if kept_batches > 3 else 30 // len(counts))


def test_a_loop_goes_round_the_same_memory(make):
    envs = make(Counting)
    addresses = set()
    for count in range(1, 10):
        observations = envs.step(ZEROS)[0]
        assert values(observations) == [count] and not observations.flags.owndata
        observations[:] = 0
        addresses.add(observations.ctypes.data)
    assert len(addresses) == 2


@pytest.mark.parametrize("keep", [lambda it: it[1, ::2].T, memoryview, np.from_dlpack])
def test_any_view_keeps_its_values(make, keep):
    envs = make(Counting)
    kept = [keep(envs.step(ZEROS)[0]) for _ in range(6)]
    envs.close()
    assert [values(it) for it in kept] == [[count] for count in range(1, 7)]


def test_a_forked_child_gets_a_snapshot(make):
    envs = make(Counting)
    dropped, written = envs.step(ZEROS)[0], envs.step(ZEROS)[0]
    fork = multiprocessing.get_context("fork")
    ours, theirs = fork.Pipe()

    def report():
        theirs.recv()
        theirs.send((values(dropped), values(written)))
        written[:] = 77

    child = fork.Process(target=report)
    child.start()
    dropped = None
    written[:] = 50
    assert [values(envs.step(ZEROS)[0]) for _ in range(4)] == [[3], [4], [5], [6]]
    ours.send("go")
    assert ours.recv() == ([1], [2])
    child.join()
    assert values(written) == [50]
