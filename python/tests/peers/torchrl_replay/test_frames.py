"""The keyword `frames`, and the memory that a buffer takes."""

import os
from functools import partial

import pytdict.torch
import pytdict.torchrl
import pytest
import torch
import torchrl.data
from pytdict.torchrl import FrameStack
from torchrl.data import LazyMemmapStorage, LazyTensorStorage, ListStorage, SliceSampler

from .buffers import assert_same, assert_same_state, prioritized, stacked, uniform

pytestmark = pytest.mark.filterwarnings("ignore")


def bytes_taken(buffer):
    return os.fstat(buffer.storage.ring._core.fileno()).st_blocks * 512


@pytest.mark.parametrize("storage", [LazyTensorStorage, LazyMemmapStorage])
def test_memory_follows_the_rows_and_not_the_capacity(storage, tmp_path):
    whole, once = (
        prioritized(pytdict.torchrl, 10**6, storage, frames=it) for it in (None, "pixels")
    )
    for buffer in (whole, once):
        buffer.extend(stacked(0, 1000, 84))
        buffer.sample(32)
        buffer.state_dict()
    assert 8 * 84 * 84 * 1000 <= bytes_taken(whole) < 2 * 8 * 84 * 84 * 1000
    assert bytes_taken(once) < bytes_taken(whole) / 2


@pytest.mark.parametrize("frames", ["pixels", [FrameStack("pixels", ("next", "pixels"))]])
@pytest.mark.parametrize("sampler", [None, partial(SliceSampler, slice_len=3)])
def test_rows_come_back_as_they_went_in(frames, sampler):
    ours = uniform(pytdict.torchrl, sampler=sampler, batch_size=6, frames=frames)
    theirs = uniform(torchrl.data, sampler=sampler, batch_size=6)
    batches = []
    for buffer in (ours, theirs):
        for start in range(0, 50, 10):
            buffer.extend(stacked(start, 9))
            buffer.add(stacked(start + 9, 1)[0])
        buffer[3]["obs"].zero_()
        buffer[5:7]["obs"] += 1
        buffer[torch.tensor([4, 7])] = stacked(0, 2).select("obs")
        buffer.set_("n", torch.arange(20))
        torch.manual_seed(0)
        batches.append(buffer.sample())
    assert_same(*batches)
    assert_same_state(ours, theirs)
    for index in (-2, [1, 5], torch.arange(20) % 3 == 0, "pixels", "n"):
        assert (ours[index] == theirs[index]).all()


def test_a_write_to_a_stack_is_refused_and_not_lost():
    buffer = uniform(pytdict.torchrl, frames="pixels")
    buffer.extend(stacked(0, 5))
    with pytest.raises(RuntimeError, match="read-only"):
        buffer[1]["pixels"].zero_()
    with pytest.raises(RuntimeError, match="share its frames"):
        buffer[1] = stacked(9, 1)[0]
    with pytest.raises(KeyError, match="extra"):
        buffer.extend(stacked(5, 1).set("extra", torch.ones(1)))
    assert torch.equal(buffer["pixels"], stacked(0, 5)["pixels"])


def test_checkpoints_go_to_and_from_torchrl(tmp_path):
    ours, theirs = prioritized(pytdict.torchrl, frames="pixels"), prioritized(torchrl.data)
    ours.extend(stacked(0, 27))
    ours.dumps(tmp_path / "ours")
    theirs.loads(tmp_path / "ours")
    theirs.extend(stacked(27, 5))
    theirs.dumps(tmp_path / "theirs")
    ours.loads(tmp_path / "theirs")
    assert_same_state(ours, theirs)
    assert sorted(ours["n"].tolist()) == list(range(12, 32))


def test_a_kept_scratch_dir_has_the_ring(tmp_path):
    storage = partial(LazyMemmapStorage, scratch_dir=tmp_path)
    uniform(pytdict.torchrl, 20, storage, frames="pixels").extend(stacked(0, 5))
    kept = pytdict.torch.ReplayBuffer.open(tmp_path / "replay.tdict")
    assert torch.equal(kept["pixels"], stacked(0, 5)["pixels"])
    with pytest.raises(FileExistsError):
        uniform(pytdict.torchrl, 20, storage, frames="pixels").extend(stacked(0, 5))
    storage = partial(storage, existsok=True, shared_init=True)
    assert len(uniform(pytdict.torchrl, 20, storage, frames="pixels")) == 0


@pytest.mark.parametrize(
    "options, rows, error, cause",
    [
        ({"storage": ListStorage}, None, ValueError, "ListStorage"),
        ({"storage": partial(LazyTensorStorage, ndim=2)}, None, ValueError, "more than one dim"),
        ({"frames": 4}, None, TypeError, "frames is a key"),
        ({"frames": "pixel"}, stacked(0, 2), KeyError, "pixel"),
        ({}, stacked(0, 4).view(2, 2), ValueError, "one step in each row"),
        ({}, stacked(0, 2).set("note", "text"), ValueError, "plain tensors"),
    ],
)
def test_frames_are_never_ignored(options, rows, error, cause):
    with pytest.raises(error, match=cause):
        uniform(pytdict.torchrl, **{"frames": "pixels"} | options).extend(rows)
