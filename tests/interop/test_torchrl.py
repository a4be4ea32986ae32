"""What TorchRL's ReplayBuffer.dumps() writes, through tdict_replay_load()."""

import ctypes
import os
from contextlib import contextmanager
from ctypes import POINTER, byref, c_char_p, c_double, c_int, c_int64, c_uint32, c_uint64, c_void_p
from pathlib import Path

import numpy as np
import pytest
import torch
from peers import noise, ours, theirs
from tensordict import TensorDict
from torchrl.data import (
    LazyMemmapStorage,
    LazyTensorStorage,
    PrioritizedSampler,
    ReplayBuffer,
    SamplerWithoutReplacement,
    TensorDictReplayBuffer,
)

CAPACITY, PRIORITIZED, SLICES = 10, 2, 3
SHM, SKIP_MISSING = 1, 1


class Place(ctypes.Structure):
    _fields_ = [
        ("struct_size", c_uint32),
        ("backing", c_int),
        ("name", c_char_p),
        ("mode", c_uint32),
        ("flags", c_uint32),
        ("non_tensor_bytes", c_uint64),
        ("device", c_int * 2),
    ]


class Shape(ctypes.Structure):
    _fields_ = [("rank", c_int), ("dims", POINTER(c_int64))]


class SampleOpts(ctypes.Structure):
    _fields_ = [
        *((name, c_uint32) for name in ("struct_size", "sampler", "flags")),
        ("min_size", c_int64),
        ("seed", c_uint64),
        ("beta", c_double),
        *((name, c_void_p) for name in ("ids", "weights", "count", "epoch")),
    ]


lib = ctypes.CDLL(os.path.abspath(os.environ.get("TDICT_LIBRARY", "lib/.libs/libtdict.so")))
lib.tdict_last_error.restype = c_char_p
lib.tdict_replay_data.restype = c_void_p
for counter in lib.tdict_replay_capacity, lib.tdict_replay_size, lib.tdict_replay_cursor:
    counter.restype = c_int64


def ok(status):
    assert status == 0, lib.tdict_last_error()


def data_of(replay):
    return c_void_p(lib.tdict_replay_data(replay))


def dumped(buffer):
    buffer.dumps("checkpoint")
    return "checkpoint"


@contextmanager
def loaded(path, place=None):
    replay = c_void_p()
    ok(lib.tdict_replay_load(path.encode(), place, byref(replay)))
    yield replay
    lib.tdict_replay_release(replay)


def check(buffer, rows, capacity, cursor):
    """`rows` are those in use, by position."""
    with loaded(dumped(buffer)) as replay:
        assert lib.tdict_replay_capacity(replay) == capacity
        assert lib.tdict_replay_size(replay) == len(rows)
        assert lib.tdict_replay_cursor(replay) == cursor
        ok(lib.tdict_save(data_of(replay), b"rows", None))
    assert ours("rows", "--rows", f":{len(rows)}") == theirs(rows)


def sample(replay, sampler, *shape):
    """The ids and weights of a sample, of none of the keys."""
    ids, weights, out = np.zeros(shape, np.int64), np.zeros(shape, np.float32), c_void_p()
    opts = SampleOpts(ctypes.sizeof(SampleOpts), sampler, flags=SKIP_MISSING, seed=1)
    opts.beta = sampler == PRIORITIZED
    opts.ids, opts.weights = ids.ctypes.data, weights.ctypes.data
    ok(lib.tdict_new(Shape(len(shape), (c_int64 * len(shape))(*shape)), byref(out)))
    ok(lib.tdict_replay_sample(replay, out, byref(opts), c_double(0)))
    lib.tdict_release(out)
    return ids, weights


def steps(*batch):
    return TensorDict({"obs": noise(*batch, 3), "next": {"reward": noise(*batch, 1)}}, batch)


def filled(rows, storage=LazyMemmapStorage, kind=ReplayBuffer, **options):
    buffer = kind(storage=storage(CAPACITY), **options)
    for some in rows.split(4):
        buffer.extend(some)
    return buffer


@pytest.mark.parametrize("storage", [LazyMemmapStorage, LazyTensorStorage])
@pytest.mark.parametrize("kind", [ReplayBuffer, TensorDictReplayBuffer])
@pytest.mark.parametrize("added", [1, 7, 10, 13, 20, 37])
def test_rows_keep_their_positions_and_the_cursor_its_count(storage, kind, added):
    buffer = filled(steps(added), storage, kind)
    check(buffer, buffer.storage[:], CAPACITY, added)


def test_the_state_of_another_sampler_is_passed_over():
    buffer = filled(steps(7), sampler=SamplerWithoutReplacement())
    buffer.sample(2)
    check(buffer, buffer.storage[:], CAPACITY, 7)


def test_a_storage_that_lives_in_the_checkpoint_loads():
    buffer = filled(
        steps(13), lambda size: LazyMemmapStorage(size, scratch_dir="checkpoint/storage")
    )
    check(buffer, buffer.storage[:], CAPACITY, 13)


def test_strings_load_with_their_rows():
    rows = torch.stack([TensorDict(obs=noise(2), task=f"task {i}") for i in range(7)])
    check(filled(rows, LazyTensorStorage), rows, CAPACITY, 7)


@pytest.mark.parametrize("storage", [LazyMemmapStorage, LazyTensorStorage])
@pytest.mark.parametrize("is_tree", [False, True])
def test_keys_keep_their_dots(storage, is_tree):
    tree = {
        key: noise(7, 2) for key in ("cam.rgb", ".hidden", "end.", "a..b", "x.memmap", "cam.x.y")
    }
    tree |= {"cam": {"depth.0": noise(7), "v1.2": {"z": noise(7)}}, "arm.left": {"q": noise(7)}}
    rows = TensorDict(tree, [7])
    buffer = ReplayBuffer(storage=storage(CAPACITY))
    buffer.extend(tree if is_tree else rows)
    check(buffer, rows, CAPACITY, 7)


def test_a_lone_tensor_is_called_data():
    rows = noise(7, 2)
    check(filled(rows), TensorDict({"data": rows}, [7]), CAPACITY, 7)


def test_a_pytree_becomes_nested_dicts():
    a, b, c = noise(7, 2), noise(7, dtype=torch.int16), noise(7, 1)
    buffer = ReplayBuffer(storage=LazyMemmapStorage(CAPACITY))
    buffer.extend({"a": a, "n": {"pair": (b, c)}})
    check(buffer, TensorDict({"a": a, "n": {"pair": {"0": b, "1": c}}}, [7]), CAPACITY, 7)


# TorchRL itself fails when a lone tensor of two dims wraps around.
@pytest.mark.parametrize(
    ("added", "lone"), [*((n, False) for n in (1, 2, 4, 6, 7, 14)), *((n, True) for n in (1, 2, 6))]
)
def test_a_storage_of_two_dims_has_a_row_for_each_time_step(added, lone):
    buffer = ReplayBuffer(storage=LazyMemmapStorage(18, ndim=2))
    for _ in range(added):
        buffer.extend(noise(3, 1, 2) if lone else steps(3, 1))
    rows = TensorDict({"data": buffer.storage[:]}, [min(added, 6)]) if lone else buffer.storage[:]
    check(buffer, rows, 6, added)


def test_a_storage_of_two_dims_loads_without_a_write_count():
    buffer = ReplayBuffer(storage=LazyMemmapStorage(18, ndim=2))
    buffer.extend(steps(3, 4))
    buffer.dumps("checkpoint")
    Path("checkpoint/writer/metadata.json").write_text('{"cursor": 4}')
    with loaded("checkpoint") as replay:
        assert (lib.tdict_replay_size(replay), lib.tdict_replay_cursor(replay)) == (4, 4)


def test_the_tool_reads_a_live_buffer_and_the_latest_version_on_a_board():
    name, board = f"tdict-interop-{os.getpid()}", c_void_p()
    ring_place, board_place = (
        Place(ctypes.sizeof(Place), SHM, f"{name}-{role}".encode()) for role in ("ring", "board")
    )
    rows = steps(CAPACITY)
    with loaded(dumped(filled(steps(CAPACITY)))) as replay:
        ok(lib.tdict_board_new(data_of(replay), byref(board_place), byref(board)))
    with loaded(dumped(filled(rows)), byref(ring_place)) as replay:
        ok(lib.tdict_board_publish(board, data_of(replay)))
        assert ours(f"shm:{name}-board") == theirs(rows)
        assert ours(f"shm:{name}-ring", "data/obs")["data", "obs"] == theirs(rows)["obs",]
    lib.tdict_board_release(board)


@pytest.mark.parametrize("added", [7, 13])
def test_priorities_give_the_same_weights(added):
    buffer = filled(steps(added), sampler=PrioritizedSampler(CAPACITY, alpha=0.7, beta=1, eps=0.01))
    buffer.update_priority(torch.arange(len(buffer)), torch.arange(len(buffer)) / 2 + 1)
    _, info = buffer.sample(1000, return_info=True)
    expected = dict(zip(info["index"].tolist(), info["priority_weight"].tolist(), strict=True))
    with loaded(dumped(buffer)) as replay:
        ids, weights = sample(replay, PRIORITIZED, 1000)
    assert set(ids) == set(range(added - len(buffer), added))
    assert weights == pytest.approx([expected[it % CAPACITY] for it in ids], rel=1e-5)


@pytest.mark.parametrize("key", [("collector", "traj_ids"), "episode", ("next", "done")], ids=str)
def test_slices_stay_within_episodes_and_cross_the_end_of_the_ring(key):
    episodes = torch.tensor([0] * 5 + [1] * 3 + [2] * 4 + [3] * 2)
    rows = steps(14)
    rows[key] = (episodes != episodes.roll(-1))[:, None] if "done" in key else episodes
    with loaded(dumped(filled(rows))) as replay:
        ids, _ = sample(replay, SLICES, 200, 3)
    assert set(map(tuple, ids)) == {(5, 6, 7), (8, 9, 10), (9, 10, 11)}
