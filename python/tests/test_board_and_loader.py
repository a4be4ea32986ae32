"""Publishing versions, and walking a data set."""

import os

import numpy as np
import pytest
from processes import PATIENCE, is_running, numbered, unique_name
from pytdict import Board, Loader, Pool, TensorDict, WorkerError


def test_a_version_never_changes():
    weights = numbered()
    board = Board(weights)
    first, number = board.latest()
    leaf = first["y"]
    del first
    for value in (1, 2, 3):
        board.publish(weights.fill_("y", value))
    latest, last_number = board.latest()
    assert (number, last_number, board.version) == (1, 4, 4)
    del board
    assert leaf.tolist() == [0] * 4 and latest["y"].tolist() == [3] * 4
    assert not leaf.flags.writeable


@pytest.mark.parametrize("first", [numbered(), numbered().to_dict()], ids=["tensordict", "dict"])
def test_a_plain_dict_can_be_published(first):
    board = Board(first)
    board.publish({"x": np.ones(4), "y": np.ones(4)})
    assert board.latest()[0]["x"].tolist() == [1] * 4


def test_a_refused_publication_leaves_the_last_version():
    board = Board(numbered())
    with pytest.raises(KeyError, match="y"):
        board.publish(numbered().exclude("y").zero_())
    with pytest.raises(TimeoutError):
        board.wait(2, timeout=0)
    board.wait(1, timeout=0)
    assert board.latest()[0]["x"].tolist() == [0, 1, 2, 3]


def test_attaching_to_a_board_by_name():
    name = unique_name()
    board = Board(numbered(), name=name)
    with pytest.raises(RuntimeError, match="read-only"):
        Board.attach(name).publish(numbered())
    Board.attach(name, "r+").publish(numbered())
    assert board.version == 2
    del board
    with pytest.raises(FileNotFoundError):
        Board.attach(name)


def test_workers_follow_a_board():
    def act(task):
        board.wait(task.command, timeout=PATIENCE)
        return board.latest()[0]["y"].sum()

    board = Board(numbered())
    with Pool(act, workers=2) as pool:
        pool.send(2)
        board.publish(numbered().fill_("y", 2))
        assert pool.wait() == {0: 8, 1: 8}


def epoch(loader, key="x"):
    return [batch[key].tolist() for batch in loader]


def test_batches_in_order():
    with Loader(numbered(5), 2, shuffle=False) as loader:
        assert len(loader) == 3
        assert [batch["x"].tolist() for batch in list(loader)] == [[0, 1], [2, 3], [4]]
    with Loader(numbered(5), 2, shuffle=False, drop_last=True, copy=False) as loader:
        assert epoch(loader) == epoch(loader) == [[0, 1], [2, 3]]
    with Loader(numbered(1), 2, drop_last=True) as loader:
        assert epoch(loader) == []


def test_the_order_follows_from_seed_and_epoch_and_can_be_resumed(tmp_path):
    with Loader(numbered(20), 4, seed=1) as loader:
        first, second = epoch(loader), epoch(loader)
    assert first != second
    assert sorted(np.ravel(first)) == list(range(20))
    with Loader(numbered(20).memmap_(tmp_path / "data"), 4, seed=1, workers=2) as loader:
        assert next(iter(loader))["x"].tolist() == first[0]
        assert loader.tell() == (0, 1)
        assert epoch(loader) == first[1:]
        loader.seek(1, 2)
        assert epoch(loader) == second[2:]
        loader.seek(0, 5)
        assert [epoch(loader), epoch(loader)] == [[], second]


def test_a_loop_that_stops_at_the_last_batch_has_finished_its_epoch():
    with Loader(numbered(), 2) as loader:
        for number in range(2):
            assert len(list(zip(range(2), loader, strict=False))) == 2
            assert loader.tell() == (number, 2)


def in_place(batch):
    batch["y"][:] = batch["x"] * 2


def by_assignment(batch):
    batch["y"] = batch["x"] * 2.0
    return batch


def by_assignment_alone(batch):
    batch["y"] = batch["x"] * 2.0


@pytest.mark.parametrize(
    "transform", [in_place, by_assignment, by_assignment_alone, lambda b: {"y": b["x"] * 2}]
)
def test_transforms(transform):
    data = numbered(3)
    with Loader(data, 2, shuffle=False, transform=transform) as loader:
        assert epoch(loader, "y") == [[0, 2], [4]]
    assert not data["y"].any()


@pytest.mark.parametrize(
    "transform", [lambda batch: {"new": batch["x"]}, lambda batch: batch.set("new", batch["x"])]
)
def test_a_transform_cannot_add_keys(transform):
    with Loader(numbered(), 2, transform=transform) as loader:
        with pytest.raises(WorkerError, match="new"):
            epoch(loader)
        assert loader.tell() == (0, 0)


def test_a_transform_draws_by_batch():
    def noise(batch):
        batch["y"][:] = np.random.rand()

    with Loader(numbered(), 1, transform=noise) as one:
        drawn = epoch(one, "y")
        one.seek(0, 3)
        assert epoch(one, "y") == drawn[3:]
    with Loader(numbered(), 1, transform=noise, workers=2) as two:
        assert epoch(two, "y") == drawn
    assert len(set(np.ravel(drawn))) == 4


@pytest.mark.parametrize(
    ("fail", "text"),
    [(lambda: 1 / 0, "Traceback.*ZeroDivisionError"), (lambda: os._exit(3), "code 3")],
)
def test_a_failed_batch_is_fetched_again(fail, text):
    state = numbered().share_memory_()

    def once(batch):
        if batch["x"][0] == 2 and not state["y"][0]:
            state["y"][0] = 1
            fail()

    with Loader(numbered(), 2, shuffle=False, transform=once) as loader:
        with pytest.raises(WorkerError, match=f"(?s)batch 1 of epoch 0.*{text}"):
            epoch(loader)
        assert epoch(loader) == [[2, 3]]


def test_strings_come_with_their_rows():
    data = TensorDict({"x": np.arange(3), "word": np.array(["a", "bb", "c" * 100])}, [3])
    with Loader(data, 2, shuffle=False) as loader:
        assert [batch["word"] for batch in list(loader)][0] == ["a", "bb"]
        assert list(loader)[1][0]["word"] == "c" * 100


def test_closing_a_loader():
    with Loader(numbered(), 4, transform=lambda batch: batch.fill_("x", os.getpid())) as loader:
        (batch,) = loader
    assert not is_running(batch["x"][0])
    with pytest.raises(RuntimeError, match="the loader has been closed"):
        epoch(loader)


def test_bad_loaders():
    with pytest.raises(ValueError, match="batches of 0 rows"):
        Loader(numbered(), 0)
    with pytest.raises(TypeError, match="expected a tensordict"):
        Loader([1, 2], 1)
    with Loader(numbered(), 2) as loader, pytest.raises(IndexError, match="no batch 3"):
        loader.seek(0, 3)


def test_a_transform_is_not_truncated_to_integers():
    data = TensorDict({"pixels": np.ones(2, np.uint8)}, [2])
    loader = Loader(data, 2, transform=lambda batch: {"pixels": batch["pixels"] / 255})
    with loader, pytest.raises(WorkerError, match="cannot turn uint8 into float64"):
        next(iter(loader))
