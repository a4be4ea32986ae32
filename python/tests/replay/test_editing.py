"""Priorities with rows, limits on sampling, rows by id, clearing, restoring and pickling."""

import copy
import multiprocessing
import pickle
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from pytdict import FrameStack, ReplayBuffer, TensorDict, Window


def rows(first, end):
    x = np.arange(first, end)
    return TensorDict({"x": x, "more": {"y": x * 0.5}, "done": x % 5 == 4}, [end - first])


def filled(count, capacity=8, **options):
    buffer = ReplayBuffer(rows(0, 1), capacity, **{"seed": 1} | options)
    buffer.extend(rows(0, count))
    return buffer


def shares(buffer, size):
    return np.bincount(buffer.sample(40000)["x"], minlength=size) / 40000


def test_priorities_come_with_the_rows():
    buffer = filled(0, alpha=1)
    buffer.extend(rows(0, 2), priorities=[1, 3])
    buffer.add(rows(2, 3)[0], priority=8)
    buffer.add(rows(3, 4)[0])
    assert np.allclose(shares(buffer, 4), [0.05, 0.15, 0.4, 0.4], atol=0.01)
    for priorities, message in [([1, -1], "not negative"), ([1, 2, 3], "3 priorities for 2")]:
        with pytest.raises(ValueError, match=message):
            buffer.extend(rows(0, 2), priorities=priorities)
    with pytest.raises(RuntimeError, match="no priorities"):
        filled(0).extend(rows(0, 2), priorities=1)
    assert buffer.cursor == 4


def test_the_ratio_holds_back_whichever_side_is_ahead():
    buffer = filled(3, 100, min_size=4, samples_per_insert=2, tolerance=3)
    with pytest.raises(TimeoutError, match="enough to draw"):
        buffer.sample(1, timeout=0)
    buffer.extend(rows(3, 4))
    buffer.sample(4, timeout=0)
    with pytest.raises(TimeoutError, match="rows that samples_per_insert"):
        buffer.sample(1, timeout=0)
    buffer.extend(rows(4, 8), timeout=0)
    with pytest.raises(TimeoutError, match="samples that samples_per_insert"):
        buffer.extend(rows(8, 9), timeout=0)
    buffer.sample(1, timeout=0)
    buffer.extend(rows(8, 9), timeout=0)
    assert repr(buffer) == "ReplayBuffer(rows=9/100, added=9, sampled=5)"
    assert (buffer.added, buffer.sampled) == (9, 5)


@pytest.mark.parametrize("options", [{}, {"min_size": 40}, {"sampler": "episodes"}])
def test_writers_and_samplers_never_wait_for_each_other(options):
    buffer = filled(0, 50, done_key="done", samples_per_insert=0.7)
    stop = threading.Event()

    def write():
        while not stop.is_set():
            try:
                buffer.extend(rows(buffer.cursor, buffer.cursor + 3), timeout=0.1)
            except TimeoutError:
                continue

    writer = threading.Thread(target=write)
    writer.start()
    try:
        drawn = sum(buffer.sample(7, timeout=60, **options).numel() for _ in range(60))
    finally:
        stop.set()
        writer.join()
    assert abs(buffer.cursor * 0.7 - drawn) <= 35 + 3


def test_rows_are_read_and_written_by_id():
    buffer = filled(11, alpha=1, done_key="done")
    assert buffer.holds([[2, 3], [10, -1]]).tolist() == [[False, True], [True, False]]
    assert buffer.read([[10], [3]])["x"].tolist() == [[10], [3]]
    assert buffer.read(7)["x"] == 7
    with pytest.raises(IndexError, match="id 2 is not in the buffer"):
        buffer.read([3, 2])
    with pytest.raises(IndexError, match="no row has had id 11"):
        buffer.write([3, 11], {"x": [0, 0]})
    buffer.set_priorities(np.arange(3, 11), [0] * 7 + [1])
    assert buffer.write([2, 10, 4, 10], {"x": [20, 30, 40, 50]}) == 3
    assert buffer["x"].tolist() == [8, 9, 50, 3, 40, 5, 6, 7]
    assert set(buffer.sample(100)["x"]) == {50}


def test_rows_are_written_by_position():
    buffer = filled(4, done_key="done")
    buffer[-1] = rows(13, 14)[0]
    buffer[:2] = buffer.data[1:3]
    buffer[buffer["x"] == 13] = {"x": [7]}
    buffer["more", "y"] = np.arange(4)
    for index, value, message in [
        (0, {"done": True}, "marks episodes"),
        (0, {"x": 0.5}, "0.5"),
        (0, {"z": 1}, "'z'"),
        (4, {"x": 1}, "out of range"),
        (slice(3), rows(0, 1), "batch size"),
    ]:
        with pytest.raises(Exception, match=message):
            buffer[index] = value
    assert buffer["x"].tolist() == [1, 2, 2, 7]
    assert buffer["more", "y"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("count", [3, 8, 10])
def test_a_cleared_buffer_is_as_a_new_one_but_for_its_ids(count, tmp_path):
    buffer = filled(count, alpha=1, done_key="done")
    buffer.set_priorities([count - 1], [100])
    buffer.sample(2, sampler="without_replacement")
    buffer.clear()
    assert repr(buffer) == "ReplayBuffer(rows=0/8, added=0, sampled=0)"
    with pytest.raises(TimeoutError):
        buffer.sample(1, timeout=0)
    ids = buffer.extend(rows(0, 3))
    assert ids.min() >= count
    assert not buffer.holds(np.arange(count)).any()
    buffer.set_priorities(ids[:1], [2])
    buffer.save(tmp_path / "saved")
    for it in (buffer, ReplayBuffer.load(tmp_path / "saved")):
        assert it["x"].tolist() == [0, 1, 2]
        assert np.allclose(shares(it, 3), [0.5, 0.25, 0.25], atol=0.01)
        batch = it.sample(8, sampler="without_replacement", windows={"x": Window(-1, 2)})
        first = [] if count % 5 else [[0, 0]]  # an episode that was cut has a history
        assert sorted(batch["x"].tolist()) == [*first, [0, 1], [1, 2]]


def test_a_checkpoint_is_as_large_as_its_rows(tmp_path):
    for capacity in (10**3, 10**6):
        filled(10, capacity, alpha=1, done_key="done").save(tmp_path / "saved")
        assert (tmp_path / "saved").stat().st_size < 4096
    opened = ReplayBuffer.open(tmp_path / "saved")
    opened.extend(rows(10, 20))
    assert ReplayBuffer.open(tmp_path / "saved")["x"].tolist() == list(range(20))
    assert opened.capacity == 10**6


def add_to_file(path, start, number):
    start.wait()
    ReplayBuffer.open(path).extend(rows(number, number + 1))


def test_processes_that_open_a_checkpoint_at_once_share_one_file(tmp_path):
    filled(10, 10**5).save(tmp_path / "saved")
    context = multiprocessing.get_context("fork")
    start = context.Barrier(4)
    children = [
        context.Process(target=add_to_file, args=(tmp_path / "saved", start, number))
        for number in range(10, 14)
    ]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert sorted(ReplayBuffer.load(tmp_path / "saved")["x"]) == list(range(14))


@pytest.mark.parametrize("used", [0, 21])
def test_a_checkpoint_is_restored_for_every_handle(used, tmp_path):
    original = filled(10, alpha=1, done_key="done")
    original.set_priorities([4, 9], [5, 7])
    original.sample(3)
    original.save(tmp_path / "saved")
    buffer = filled(used, alpha=1, done_key="done", seed=2, path=tmp_path / "live")
    other = ReplayBuffer.open(tmp_path / "live")
    buffer.restore(tmp_path / "saved")
    assert other.cursor == (34 if used else 10)
    assert not other.holds(np.arange(used)).any()
    for it in (original, other):
        it.extend(rows(15, 17))
    windows = {"x": Window(-1, 3)}
    assert (other.sample(99, windows=windows) == original.sample(99, windows=windows)).all()


def test_a_checkpoint_that_does_not_fit_changes_nothing(tmp_path):
    buffer = filled(3)
    for other, message in [
        (filled(1, 9), "capacity is 9"),
        (filled(1, alpha=1), "alpha"),
        (ReplayBuffer(rows(0, 1).exclude("more"), 8), "'more'"),
        (ReplayBuffer({"x": [1, 2]}, 8, frames=FrameStack("x")), "frame stacks"),
    ]:
        other.save(tmp_path / "saved")
        with pytest.raises(Exception, match=message):
            buffer.restore(tmp_path / "saved")
    assert buffer["x"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_a_pickle_is_a_copy(duplicate):
    buffer = filled(5, 10**6, alpha=1)
    assert len(pickle.dumps(buffer)) < 4096
    buffer.beta = 0.4
    other = duplicate(buffer)
    assert other.beta == 0.4
    assert (other.sample(20) == buffer.sample(20)).all()
    other.clear()
    assert len(buffer) == 5


def test_the_first_pickle_of_a_buffer_loads():
    stored = Path(__file__).parents[1] / "data" / "replay_buffer_v1.pickle"
    buffer = pickle.loads(stored.read_bytes())
    assert (buffer.capacity, buffer["x"].tolist()) == (8, [0, 1, 2])


def test_a_priority_that_is_set_during_a_rewrite_is_kept():
    wide = TensorDict({"x": np.arange(8), "image": np.zeros((8, 1 << 21), np.uint8)}, [8])
    buffer = ReplayBuffer(wide, 8, alpha=1, seed=1)
    buffer.extend(wide)
    ids = np.arange(8)

    def rewrite(begun, over):
        while not over.is_set():
            buffer.write(ids, wide)
            begun.set()

    for favoured in list(range(8)) * 10:
        begun, over = threading.Event(), threading.Event()
        writer = threading.Thread(target=rewrite, args=(begun, over), daemon=True)
        writer.start()
        assert begun.wait(60)
        time.sleep(0.001)
        buffer.set_priorities(ids, (ids == favoured) * 1e9)
        over.set()
        writer.join()
        assert set(buffer.sample(8)["x"].tolist()) == {favoured}
