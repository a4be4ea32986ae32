"""Checkpoints are in TorchRL's formats, so each package loads the other's."""

import copy
import pickle
from functools import partial

import pytdict.torchrl
import pytest
import torch
import torchrl.data
from torchrl.data import (
    LazyMemmapStorage,
    LazyTensorStorage,
    ListStorage,
    NestedStorageCheckpointer,
)

from .buffers import (
    PACKAGES,
    assert_same,
    assert_same_state,
    is_in_ring,
    prioritized,
    stacked,
    steps,
    uniform,
)

pytestmark = pytest.mark.filterwarnings("ignore")


def filled(buffer, count, rows=steps):
    for start in range(0, count, 3):
        buffer.extend(rows(start, 3))
    buffer.update_priority(torch.arange(len(buffer)), torch.arange(len(buffer)) + 0.5)
    return buffer


def by_dumps(source, target, path):
    source.dumps(path)
    target.loads(path)


def by_state_dict(source, target, path):
    target.load_state_dict(source.state_dict())


@pytest.mark.parametrize("move", [by_dumps, by_state_dict])
@pytest.mark.parametrize("make", [uniform, prioritized])
@pytest.mark.parametrize("count", [9, 27])
@pytest.mark.parametrize("storage", [LazyTensorStorage, LazyMemmapStorage])
@pytest.mark.parametrize("saver, loader", [(0, 0), (0, 1), (1, 0)])
def test_a_run_goes_on_where_it_was(move, make, count, storage, saver, loader, tmp_path):
    source, target = (make(PACKAGES[it], 20, storage) for it in (saver, loader))
    expected = filled(make(torchrl.data), count)
    move(filled(source, count), target, tmp_path)
    for buffer in (target, expected):
        buffer.extend(steps(100, 4))
    assert_same_state(target, expected)
    assert is_in_ring(target) == (loader == 0)


@pytest.mark.parametrize("move", [by_dumps, by_state_dict])
@pytest.mark.parametrize("storage", [LazyTensorStorage, LazyMemmapStorage])
def test_a_buffer_goes_back_to_its_own_checkpoint(move, storage, tmp_path):
    buffer, kept = (
        filled(prioritized(pytdict.torchrl, 20, storage), 9),
        prioritized(pytdict.torchrl),
    )
    move(buffer, buffer, tmp_path)
    move(buffer, kept, tmp_path)
    buffer.extend(steps(50, 30))
    move(kept, buffer, tmp_path)
    assert_same_state(buffer, filled(prioritized(torchrl.data), 9))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
@pytest.mark.parametrize("frames", [None, "pixels"])
@pytest.mark.parametrize("storage", [LazyTensorStorage, LazyMemmapStorage])
def test_a_pickle_is_a_copy(duplicate, frames, storage):
    buffer = filled(prioritized(pytdict.torchrl, 20, storage, frames=frames), 27, stacked)
    other = duplicate(buffer)
    buffer.extend(stacked(50, 9))
    assert_same_state(other, filled(prioritized(torchrl.data), 27, stacked))
    assert frames is None or is_in_ring(other)


@pytest.mark.parametrize("options", [{}, {"frames": "pixels"}, {"storage": LazyMemmapStorage}])
def test_a_pickle_names_no_private_module(options):
    stored = pickle.dumps(filled(prioritized(pytdict.torchrl, **options), 9, stacked))
    assert b"pytdict.torchrl" in stored and b"pytdict._" not in stored


def test_a_storage_pickles_by_itself():
    buffer = filled(prioritized(pytdict.torchrl), 9)
    assert_same(pickle.loads(pickle.dumps(buffer.storage))[:], buffer[:])


def test_an_empty_buffer_has_a_state(tmp_path):
    target = filled(prioritized(pytdict.torchrl), 9)
    by_state_dict(prioritized(pytdict.torchrl), target, tmp_path)
    assert len(target) == target.write_count == 0


def test_hooks_are_called(tmp_path):
    source, target = uniform(pytdict.torchrl), uniform(pytdict.torchrl)
    source.register_save_hook(lambda rows, path: rows.copy().set("n", rows["n"] + 100))
    target.register_load_hook(lambda rows, out: rows.copy().set("n", rows["n"] * 2))
    by_dumps(filled(source, 3), target, tmp_path)
    assert target["n"].tolist() == [200, 202, 204] and source["n"].tolist() == [0, 1, 2]


def test_another_checkpointer_is_used(tmp_path):
    def rows(start, count):
        td = steps(start, count).exclude("n", "episode")
        flags = {name: td["next", "done"] for name in ("terminated", "truncated")}
        td["next"].update(flags | {"reward": torch.ones(count, 1)})
        return td.update(
            {name: torch.zeros(count, 1, dtype=torch.bool) for name in (*flags, "done")}
        )

    loaded = []
    for package in PACKAGES:
        make = partial(uniform, package, 15)
        source, target = (make(checkpointer=NestedStorageCheckpointer()) for _ in range(2))
        source.extend(rows(0, 15))
        by_dumps(source, target, tmp_path / package.__name__)
        loaded.append(target[:])
    assert_same(*loaded)


@pytest.mark.parametrize("move", [by_dumps, by_state_dict])
@pytest.mark.parametrize("capacity", [10, 40])
def test_a_checkpoint_of_another_capacity_changes_nothing(move, capacity, tmp_path):
    buffer = filled(prioritized(pytdict.torchrl), 3)
    with pytest.raises(ValueError, match=f"capacity {capacity}"):
        move(filled(prioritized(pytdict.torchrl, capacity), 30), buffer, tmp_path)
    assert_same_state(buffer, filled(prioritized(torchrl.data), 3))


@pytest.mark.parametrize("storage", [LazyTensorStorage, ListStorage])
def test_the_parts_load_in_any_order(storage):
    source = filled(prioritized(pytdict.torchrl, 20, storage), 9)
    target = prioritized(pytdict.torchrl, 20, storage)
    for part in ("sampler", "writer", "storage"):
        getattr(target, part).load_state_dict(getattr(source, part).state_dict())
    assert_same_state(target, source)


def test_a_cursor_beyond_the_rows_leaves_no_gap():
    """TorchRL saves such a one while its collectors write."""
    state, buffer = filled(uniform(torchrl.data), 6).state_dict(), uniform(pytdict.torchrl)
    state["_writer"]["_cursor"] = 11
    buffer.load_state_dict(state)
    buffer.extend(steps(6, 2))
    assert buffer["n"].tolist() == list(range(8))
