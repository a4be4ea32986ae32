"""Processes that share a buffer."""

import gc
import multiprocessing
import os
import time
from functools import partial

import gymnasium
import pytdict.torchrl
import pytest
import torch
from torchrl.collectors import MultiSyncCollector
from torchrl.data import LazyTensorStorage
from torchrl.envs import GymWrapper

from .buffers import is_in_ring, masses, prioritized, stacked, steps, uniform

pytestmark = pytest.mark.filterwarnings("ignore")
FORK = multiprocessing.get_context("fork")
LATE = partial(LazyTensorStorage, shared_init=True)


def in_child(work):
    def run():
        torch.set_num_threads(1)
        work()

    (child := FORK.Process(target=run, daemon=True)).start()
    return child


def finish(child):
    child.join(60)
    assert child.exitcode == 0


def wide(start):
    """Rows that take long enough to copy for a kill to find one half written."""
    rows = steps(start, 8)
    return rows.set("wide", rows["n"][:, None].repeat(1, 20_000))


@pytest.mark.parametrize("make", [uniform, prioritized])
def test_killed_writers_leave_only_whole_rows_and_hang_nobody(make, tmp_path):
    def write():
        batches = [wide(start) for start in range(0, 24, 8)]
        while True:
            for rows in batches:
                buffer.extend(rows)

    buffer = make(pytdict.torchrl, 64, shared=True)
    buffer.extend(wide(0))
    for _ in range(8):
        count, writers = buffer.write_count, [in_child(write) for _ in range(2)]
        while buffer.write_count < count + 200:
            time.sleep(0.001)
        for stop in (False, True):
            for writer in writers if stop else ():
                writer.kill()
                writer.join()
            batch = buffer.sample(32, wait=True, timeout=10)
            assert (batch["wide"] == batch["n"][:, None]).all()
            buffer.update_tensordict_priority(batch.set("td_error", torch.rand(32)))
    buffer.dumps(tmp_path)
    (loaded := make(pytdict.torchrl, 64)).loads(tmp_path)
    assert len(loaded) == 64 and (loaded["wide"] == loaded["n"][:, None]).all()


def test_racing_writers_label_their_rows_with_their_positions():
    buffer = uniform(pytdict.torchrl, 4000, shared=True)
    buffer.extend(rows := steps(0, 2))
    for child in [in_child(lambda: [buffer.extend(rows) for _ in range(900)]) for _ in range(2)]:
        finish(child)
    assert torch.equal(buffer["index"], torch.arange(3602))


def test_a_writer_gives_new_rows_the_learners_highest_priority():
    buffer = prioritized(pytdict.torchrl, shared=True, alpha=1.0)
    buffer.extend(steps(0, 2))
    child = in_child(lambda: buffer.wait_until_sampleable(1) and buffer.extend(steps(2, 1)))
    finish(child)
    finish(in_child(lambda: buffer.update_priority(0, 7.0)))
    buffer.extend(steps(3, 1))
    assert masses(buffer).tolist() == [7, 1, 1, 7]


@pytest.mark.parametrize("frames", [None, "pixels"])
def test_with_shared_init_any_process_makes_the_ring(frames):
    buffer = prioritized(pytdict.torchrl, 20, LATE, shared=True, frames=frames)
    children = [in_child(partial(buffer.extend, stacked(start, 5))) for start in (0, 5)]
    batch = buffer.sample(4, wait=True, timeout=60)
    for child in children:
        finish(child)
    assert sorted(buffer["n"].tolist()) == list(range(10)) and is_in_ring(buffer)
    assert torch.equal(batch["pixels"], stacked(0, 10)["pixels"][batch["n"]])
    directory = buffer.storage.scratch_dir
    del buffer, children, child
    gc.collect()
    assert not os.path.exists(directory)


def test_with_shared_init_other_rows_go_to_torchrls_storage():
    buffer = prioritized(pytdict.torchrl, 20, LATE, shared=True)
    rows = steps(0, 5).set("z", torch.ones(5, dtype=torch.cfloat))
    finish(in_child(lambda: buffer.extend(rows)))
    assert buffer.sample(9)["z"].eq(1).all()
    buffer.extend(rows)
    assert buffer["n"].tolist() == [*range(5), *range(5)]


def test_a_shared_buffer_keeps_its_keys():
    buffer = uniform(pytdict.torchrl, shared=True)
    buffer.extend(steps(0, 2))
    rows = steps(2, 2).set("extra", torch.ones(2))
    with pytest.raises(KeyError, match="extra"):
        buffer.extend(rows)
    finish(in_child(lambda: buffer.extend(rows)))
    assert buffer["n"].tolist() == [0, 1, 2, 3]


def test_a_forked_child_has_its_own_copy_of_a_buffer_that_is_not_shared():
    def change():
        buffer.update_priority(0, 9.0)
        buffer.set_("n", -torch.arange(3))
        assert masses(buffer).tolist() == [9, 2, 1] and buffer.sample(9)["n"].le(0).all()

    buffer = prioritized(pytdict.torchrl, alpha=1.0)
    buffer.extend(steps(0, 3))
    buffer.update_priority(1, 2.0)
    finish(in_child(change))
    assert masses(buffer).tolist() == [1, 2, 1] and buffer["n"].tolist() == [0, 1, 2]
    assert buffer.sampler.default_priority == 2


@pytest.mark.parametrize("frames", [None, "pixels"])
def test_a_checkpoint_is_of_one_moment_while_others_write(frames, tmp_path):
    def write():
        for start in range(2, 10**5):
            buffer.extend(stacked(start, 1))

    buffer = prioritized(pytdict.torchrl, 10**5, shared=True, frames=frames)
    buffer.extend(stacked(0, 2))
    writer = in_child(write)
    while len(buffer) < 10:
        time.sleep(0.001)
    state, rows = buffer.state_dict(), buffer[:]
    writer.kill()
    writer.join()
    assert state["_storage"]["_len"] == state["_writer"]["_cursor"] <= len(rows)
    buffer.load_state_dict(state)
    assert buffer["n"].tolist() == list(range(buffer.write_count))


def find_the_lock_taken(buffer):
    assert not buffer._write_lock.acquire(False)


def test_a_spawned_process_has_the_same_lock_for_torchrls_storage():
    buffer = uniform(pytdict.torchrl, 20, partial(LazyTensorStorage, ndim=2), shared=True)
    buffer.extend(steps(0, 4).view(2, 2))
    with buffer._write_lock:
        (child := multiprocessing.Process(target=find_the_lock_taken, args=[buffer])).start()
        finish(child)


def cartpole():
    return GymWrapper(gymnasium.make("CartPole-v1"))


def test_a_collectors_process_writes_to_a_prioritized_buffer():
    """TorchRL's own sampler cannot be sent to a process."""
    buffer = prioritized(pytdict.torchrl, 100)
    collector = MultiSyncCollector(
        [cartpole], None, frames_per_batch=20, total_frames=40, replay_buffer=buffer
    )
    try:
        assert list(collector) == [None, None]
    finally:
        collector.shutdown()
    assert len(buffer) == 40 and is_in_ring(buffer)
    going_on = ~buffer["next", "done"][:-1, 0]
    assert torch.equal(
        buffer["observation"][1:][going_on], buffer["next", "observation"][:-1][going_on]
    )
    assert buffer.sample(8)["priority_weight"].eq(1).all()
