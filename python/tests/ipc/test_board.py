"""Publishing versions of a dict."""

import numpy as np
import pytest
from processes import PATIENCE, numbered, unique_name
from pytdict import Board, Pool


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
