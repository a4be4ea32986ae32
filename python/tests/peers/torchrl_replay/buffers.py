"""Rows, and pairs of buffers that are made alike."""

import pytdict.torchrl
import torch
import torchrl.data
from pytdict._torchrl.replay.storage import RingStorage
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage

PACKAGES = (pytdict.torchrl, torchrl.data)


def steps(start, count):
    """Every leaf of a row follows from its number, and episodes have five steps."""
    n = torch.arange(start, start + count)
    later = {"obs": (n + 1.0)[:, None].repeat(1, 3), "done": (n % 5 == 4)[:, None]}
    entries = {"n": n, "obs": (n + 0.0)[:, None].repeat(1, 3), "episode": n // 5, "next": later}
    return TensorDict(entries, [count])


def stacked(start, count, size=8):
    """Steps with stacks of four frames."""
    rows = steps(start, count)
    numbers = rows["n"][:, None] + torch.arange(5)
    frames = (numbers[..., None, None] * 7 + torch.arange(size)) % 251
    frames = frames.expand(-1, -1, size, -1).to(torch.uint8).clone()
    frames[:, :, 0, 0] = numbers // 251
    return rows.update({"pixels": frames[:, :4], ("next", "pixels"): frames[:, 1:]})


def uniform(package, capacity=20, storage=LazyTensorStorage, **options):
    return package.TensorDictReplayBuffer(storage=storage(capacity), **options)


def prioritized(package, capacity=20, storage=LazyTensorStorage, **options):
    options = {"alpha": 0.7, "beta": 0.5} | options
    return package.TensorDictPrioritizedReplayBuffer(storage=storage(capacity), **options)


def is_in_ring(buffer):
    storage = buffer.storage
    return isinstance(storage, RingStorage) and storage.initialized and storage.keep_or_release()


def masses(buffer):
    return buffer.sampler._sum_tree[torch.arange(len(buffer))]


def assert_same(ours, theirs):
    assert isinstance(ours, TensorDict)
    assert (ours.batch_size, ours.device, ours.names) == (
        theirs.batch_size,
        theirs.device,
        theirs.names,
    )
    assert set(ours.keys(True)) == set(theirs.keys(True))
    for key, leaf in theirs.items(True, True):
        assert ours[key].dtype == leaf.dtype and torch.equal(ours[key], leaf), key


def assert_same_state(ours, theirs):
    assert (len(ours), ours.write_count) == (len(theirs), theirs.write_count)
    assert ours.writer._cursor == theirs.writer._cursor
    assert_same(ours[:].cpu(), theirs[:].cpu())
    if isinstance(theirs.sampler, torchrl.data.PrioritizedSampler):
        torch.testing.assert_close(masses(ours), masses(theirs))
        assert float(ours.sampler.default_priority) == float(theirs.sampler.default_priority)
