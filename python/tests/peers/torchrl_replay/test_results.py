"""The same calls give what TorchRL's buffers give."""

from functools import partial

import numpy as np
import pytdict.torchrl
import pytest
import torch
import torchrl.data
from tensordict import lazy_stack, tensorclass
from torchrl.data import (
    LazyMemmapStorage,
    LazyTensorStorage,
    ListStorage,
    PrioritizedSampler,
    PrioritizedSliceSampler,
    RandomSampler,
    SamplerWithoutReplacement,
    SliceSampler,
    SliceSamplerWithoutReplacement,
    TensorDictMaxValueWriter,
    TensorStorage,
)
from torchrl.data.replay_buffers.scheduler import LinearScheduler
from torchrl.envs import RenameTransform

from .buffers import (
    PACKAGES,
    assert_same,
    assert_same_state,
    is_in_ring,
    masses,
    prioritized,
    steps,
    uniform,
)

pytestmark = pytest.mark.filterwarnings("ignore")

SAMPLERS = {
    "uniform": RandomSampler,
    "without replacement": SamplerWithoutReplacement,
    "slices": partial(SliceSampler, slice_len=3),
    "slices by done": partial(SliceSampler, num_slices=2, end_key=("next", "done")),
    "slices by time": partial(SliceSampler, slice_len=3, output_layout="batch_time"),
    "slices once": partial(SliceSamplerWithoutReplacement, slice_len=3, strict_length=False),
    "prioritized slices": partial(PrioritizedSliceSampler, 20, 0.7, 0.5, slice_len=3),
    "highest within": partial(PrioritizedSampler, 20, 0.7, 0.5, max_priority_within_buffer=True),
}


def seeded(call):
    torch.manual_seed(0)
    np.random.seed(0)
    return call()


def both(make, *args, **options):
    return [make(package, *args, **options) for package in PACKAGES]


@pytest.mark.parametrize("storage", [LazyTensorStorage, LazyMemmapStorage])
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_seed_gives_torchrls_very_batches(storage, sampler):
    ours, theirs = both(uniform, 20, storage, sampler=SAMPLERS[sampler], batch_size=6)
    for start in range(0, 48, 12):
        assert torch.equal(ours.extend(steps(start, 11)), theirs.extend(steps(start, 11)))
        assert ours.add(steps(start + 11, 1)[0]) == theirs.add(steps(start + 11, 1)[0])
        for _ in range(3):
            assert_same(seeded(ours.sample), seeded(theirs.sample))
    assert_same_state(ours, theirs)
    assert ours.stats() == theirs.stats() and is_in_ring(ours)


@pytest.mark.parametrize("prefetch", [None, 2])
def test_an_epoch_ends(prefetch):
    pair = both(uniform, sampler=SamplerWithoutReplacement, batch_size=6, prefetch=prefetch)
    for buffer in pair:
        buffer.extend(steps(0, 14))
    ours, theirs = (seeded(lambda it=it: [batch["n"].tolist() for batch in it]) for it in pair)
    assert sorted(sum(ours, [])) == list(range(14))
    assert prefetch or ours == theirs


def test_rows_with_a_time_dim_keep_it():
    ours, theirs = both(uniform, batch_size=4)
    for buffer in (ours, theirs):
        buffer.extend(steps(0, 15).view(5, 3).refine_names(None, "time"))
        buffer.add(steps(15, 3).refine_names("time"))
    assert_same(seeded(ours.sample), seeded(theirs.sample))
    assert_same_state(ours, theirs)
    assert is_in_ring(ours)


@pytest.mark.parametrize(
    "index",
    [3, -1, slice(2, 9, 2), [4, 1], torch.tensor([[0, 2]]), np.arange(3), "n", ("next", "obs")],
    ids=str,
)
def test_indexing(index):
    ours, theirs = both(uniform)
    for buffer in (ours, theirs):
        buffer.extend(steps(0, 12))
    assert (ours[index] == theirs[index]).all() and ours[index].shape == theirs[index].shape


EDITS = {
    "a row": lambda it: it.__setitem__(2, steps(90, 1)[0]),
    "some keys": lambda it: it.__setitem__(torch.tensor([1, 5]), steps(90, 2).select("obs")),
    "through a view": lambda it: it[3:6]["obs"].zero_(),
    "set_": lambda it: it.set_("n", -torch.arange(20)),
    "update_": lambda it: it.update_({"obs": torch.ones(20, 3)}),
    "more than fit": lambda it: it.extend(steps(100, 47)),
    "a lazy stack": lambda it: it.extend(lazy_stack(list(steps(50, 3)))),
    "strided leaves": lambda it: it.extend(steps(50, 8)[::2]),
    "another dtype": lambda it: it.add(steps(50, 1)[0].set("n", torch.tensor(2.5))),
    "emptied": lambda it: (it.empty(), it.extend(steps(7, 4))),
    "emptied, still counting": lambda it: (it.empty(False), it.extend(steps(7, 4))),
}
BEYOND_A_RING = {
    "an entry replaced": lambda it: it.__setitem__("obs", torch.ones(20, 3)),
    "an entry added": lambda it: it.__setitem__("extra", torch.ones(20)),
    "an entry renamed": lambda it: it[:].rename_key_("index", "place").set("index", it["place"]),
    "replaced, then locked": lambda it: it[:].set("obs", torch.ones(20, 3)).lock_(),
    "a new key": lambda it: it.extend(steps(50, 3).set("extra", torch.ones(3))),
    "a second writer": lambda it: torchrl.data.TensorDictReplayBuffer(storage=it.storage).extend(
        steps(50, 3)
    ),
    "another writer": lambda it: (
        it.set_writer(torchrl.data.TensorDictRoundRobinWriter()),
        it.extend(steps(50, 3)),
    ),
}


@pytest.mark.parametrize("make", [uniform, prioritized])
@pytest.mark.parametrize("edit", EDITS | BEYOND_A_RING)
def test_edits_reach_the_samples(make, edit):
    ours, theirs = both(make)
    for buffer in (ours, theirs):
        buffer.extend(steps(0, 20))
        buffer.extend(steps(20, 3))
        buffer.update_priority(torch.arange(20), torch.arange(20) + 0.5)
        (EDITS | BEYOND_A_RING)[edit](buffer)
    batch = ours.sample(50)
    expected = theirs[:][batch["index"]]
    assert_same(batch.exclude("priority_weight", "index"), expected.exclude("index"))
    assert_same_state(ours, theirs)
    assert is_in_ring(ours) == (edit in EDITS)


@pytest.mark.parametrize("options", [{"storage": LazyMemmapStorage}, {"shared": True}])
def test_a_read_through_a_transform_leaves_a_full_storage_alone(options):
    buffer = uniform(pytdict.torchrl, 4, transform=lambda td: td.set("n", -td["n"]), **options)
    buffer.extend(steps(0, 4))
    assert buffer["n"].tolist() == [0, -1, -2, -3]
    buffer.extend(steps(100, 4))
    assert buffer[:2]["n"].tolist() == [-100, -101] and buffer.sample(9)["n"].le(-100).all()


def test_a_subclass_has_its_overrides_called():
    def subclass(package):
        class Buffer(package.TensorDictPrioritizedReplayBuffer):
            def mark_update(self, index):
                self.update_priority(index, 5.0)

            def _get_priority_vector(self, tensordict):
                return super()._get_priority_vector(tensordict) + 100

        buffer = Buffer(alpha=1.0, beta=1.0, storage=LazyTensorStorage(20))
        buffer.extend(steps(0, 4))
        buffer.update_tensordict_priority(buffer[:1].set("td_error", torch.ones(1)))
        return buffer

    assert_same_state(*both(subclass))


def test_the_callers_rows_are_left_alone():
    buffer, rows = uniform(pytdict.torchrl), steps(0, 4)
    buffer.extend(rows)
    buffer.add(row := rows[0])
    buffer.sample(4).zero_()
    assert "index" not in rows and "index" not in row and buffer["n"].tolist() == [0, 1, 2, 3, 0]


def test_transforms_run_both_ways():
    def rename():
        return RenameTransform(["kept"], ["obs"], ["kept"], ["obs"])

    ours, theirs = both(uniform, transform_factory=rename, batch_size=5)
    for buffer in (ours, theirs):
        buffer.extend(steps(0, 9))
        buffer.append_transform(lambda td: td.set("twice", td["obs"] * 2))
    assert_same(seeded(ours.sample), seeded(theirs.sample))
    assert is_in_ring(ours) and "kept" in ours.storage[:]


@tensorclass
class Step:
    n: torch.Tensor


THEIRS_ALONE = {
    "text": ({}, lambda: steps(0, 6).set("note", "hello")),
    "complex numbers": ({}, lambda: steps(0, 6).set("z", torch.ones(6, dtype=torch.cfloat))),
    "gradients": ({}, lambda: steps(0, 6).set("x", torch.ones(6, requires_grad=True))),
    "two dims": ({"storage": partial(LazyTensorStorage, ndim=2)}, lambda: steps(0, 6).view(2, 3)),
    "a list": ({"storage": ListStorage}, lambda: steps(0, 6)),
    "given rows": ({"storage": lambda n: TensorStorage(steps(0, n))}, lambda: steps(40, 6)),
    "consumed rows": ({"consume_after_n_samples": 1, "shared": True}, lambda: steps(0, 6)),
    "the best rows": ({"writer": partial(TensorDictMaxValueWriter, "n")}, lambda: steps(0, 6)),
}


@pytest.mark.parametrize("case", THEIRS_ALONE)
def test_what_a_ring_cannot_hold_is_left_to_torchrl(case):
    options, rows = THEIRS_ALONE[case]
    ours, theirs = both(uniform, batch_size=4, **options)
    for buffer in (ours, theirs):
        buffer.extend(rows())
    mine, expected = seeded(ours.sample), seeded(theirs.sample)
    assert (mine == expected).all() and mine.requires_grad == expected.requires_grad
    assert type(ours.storage) is type(theirs.storage)


def test_a_tensorclass_comes_back_as_one():
    other = uniform(pytdict.torchrl)
    with pytest.raises(AttributeError, match="index"):  # as in TorchRL
        other.add(Step(torch.tensor(4)))
    assert type(other.sample(2)) is Step


def test_a_kept_scratch_dir_has_tensordicts_files(tmp_path):
    buffer = prioritized(pytdict.torchrl, storage=partial(LazyMemmapStorage, scratch_dir=tmp_path))
    buffer.extend(steps(0, 6))
    assert type(steps(0, 1)).load_memmap(tmp_path)["n"][:6].tolist() == list(range(6))
    batch = buffer.sample(30)
    assert torch.equal(batch["n"], batch["index"]) and batch["n"].max() < 6


@pytest.mark.parametrize("storage", [LazyTensorStorage, ListStorage])
def test_rows_are_drawn_and_weighted_by_priority(storage):
    ours, theirs = both(prioritized, 8, storage)
    for buffer in (ours, theirs):
        buffer.extend(steps(0, 6).set("td_error", torch.arange(6.0) + 1))
        buffer.update_priority(5, 0.25)
        buffer.extend(
            steps(6, 3).set("td_error", torch.tensor([1.0, 1.0, 0.5])), update_priority=False
        )
    torch.testing.assert_close(masses(ours), masses(theirs))
    batch, expected = seeded(lambda: ours.sample(4000)), masses(theirs)
    shares = batch["index"].bincount(minlength=8) / 4000
    torch.testing.assert_close(shares, expected / expected.sum(), atol=0.03, rtol=0)
    weights = (expected / expected.min())[batch["index"]] ** -0.5
    torch.testing.assert_close(batch["priority_weight"], weights)
    assert torch.equal(batch["n"] % 8, batch["index"])


@pytest.mark.parametrize("shape", [(5,), (5, 1), (5, 3)])
def test_a_batch_sets_its_priorities(shape):
    ours, theirs = both(prioritized, reduction="mean")
    errors = torch.rand(shape, dtype=torch.float32, requires_grad=True) * 9
    for buffer in (ours, theirs):
        buffer.extend(steps(0, 20))
        buffer.extend(steps(20, 7))
        buffer.update_tensordict_priority(buffer[3:13:2].set("td_error", errors))
        buffer.add(steps(27, 1)[0])
    assert_same_state(ours, theirs)


def test_the_given_sampler_and_storage_stay_the_real_ones():
    pairs = []
    for package in PACKAGES:
        storage, sampler = LazyTensorStorage(20), PrioritizedSampler(20, 0.7, 0.4)
        buffer = package.TensorDictReplayBuffer(storage=storage, sampler=sampler)
        buffer.extend(steps(0, 6).set("td_error", torch.arange(6.0) + 1))
        for name, final in ("alpha", 0.2), ("beta", 1.0):
            LinearScheduler(sampler, name, final, 1).step()
        assert len(storage) == 6 and storage[2]["n"] == 2
        pairs.append(buffer)
    assert_same_state(*pairs)
    batch = pairs[0].sample(20)
    torch.testing.assert_close(batch["priority_weight"], (batch["n"] + 1.0) ** -0.2)


def test_two_buffers_have_their_own_priorities_over_one_storage():
    first = prioritized(pytdict.torchrl)
    second = prioritized(pytdict.torchrl, storage=lambda _: first.storage)
    first.extend(steps(0, 4))
    first.update_priority(torch.arange(4), torch.tensor([1e9, 0, 0, 0]))
    second.update_priority(torch.arange(4), torch.tensor([0, 0, 0, 1e9]))
    assert first.sample(9)["n"].eq(0).all() and second.sample(9)["n"].eq(3).all()


@pytest.mark.parametrize("generator", [lambda: None, lambda: torch.Generator().manual_seed(3)])
def test_prioritized_draws_repeat(generator):
    def draws():
        buffer = prioritized(pytdict.torchrl, generator=generator())
        buffer.extend(steps(0, 20))
        return [buffer.sample(8)["n"].tolist() for _ in range(2)]

    first, second = seeded(draws)
    assert [first, second] == seeded(draws) and first != second


@pytest.mark.parametrize("bad", [-1.0, float("nan"), float("inf")])
def test_a_bad_priority_is_refused(bad):
    buffer = prioritized(pytdict.torchrl)
    buffer.extend(steps(0, 3))
    with pytest.raises(ValueError, match=f"priority is {bad}"):
        buffer.update_priority(torch.arange(2), torch.tensor([5, bad]))
    assert masses(buffer).eq(1).all() and buffer.sampler.default_priority == 1


@pytest.mark.parametrize("make", [uniform, prioritized])
def test_refused_calls_change_nothing(make):
    buffer = make(pytdict.torchrl)
    with pytest.raises(RuntimeError, match="empty storage"):
        buffer.sample(2)
    buffer.extend(steps(0, 3))
    with pytest.raises(RuntimeError, match="size"):
        buffer.extend(steps(3, 3).set("obs", torch.zeros(3, 7)))
    assert buffer["n"].tolist() == [0, 1, 2] and buffer.write_count == 3


def test_isinstance_holds_for_torchrls_own_buffers():
    assert isinstance(prioritized(torchrl.data), pytdict.torchrl.TensorDictReplayBuffer)
    assert not isinstance(uniform(torchrl.data), pytdict.torchrl.TensorDictPrioritizedReplayBuffer)
