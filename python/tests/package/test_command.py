"""The tdict command, on objects that Python made."""

import os
import subprocess

import numpy as np
import pytest
from processes import numbered, unique_name
from pytdict import Board, FrameStack, Pool, Queue, ReplayBuffer

pytestmark = pytest.mark.skipif("TDICT" not in os.environ, reason="$TDICT names no tdict command")


def tdict(*args):
    return subprocess.check_output([os.environ["TDICT"], *args], text=True).splitlines()


def test_the_command_says_what_the_reprs_do():
    name, rows = unique_name(), numbered()
    buffer = ReplayBuffer(rows[0], 10, name=f"{name}-buffer")
    queue, board = Queue(rows, 5, name=f"{name}-queue"), Board(rows, name=f"{name}-board")
    buffer.extend(rows)
    buffer.sample(3)
    queue.put(rows)
    with Pool(lambda task: None, workers=2, name=f"{name}-pool") as pool:
        pool.run()
        for word, it in {"buffer": buffer, "queue": queue, "board": board, "pool": pool}.items():
            said = tdict("ls", f"shm:{name}-{word}")
            figures = repr(it).removesuffix(")").split(f"(name='{name}-{word}'")[1]
            assert f"{word}{figures}" in said[0]


def test_a_buffer_that_stores_each_frame_once_shows_whole_stacks():
    name, stacks = unique_name(), np.arange(6)[:, None] + np.arange(3)
    rows = {"obs": stacks[:-1], "next_obs": stacks[1:]}
    buffer = ReplayBuffer(
        {key: leaf[0] for key, leaf in rows.items()},
        10,
        name=name,
        frames=FrameStack("obs", "next_obs"),
    )
    buffer.extend(rows)
    assert tdict("ls", f"shm:{name}")[1] == "complete rows: dict [5], 2 leaves, 240 B"
    shown = tdict("show", f"shm:{name}", "data/next_obs", "--rows", "3:")
    assert shown == ["data/next_obs: int64 [2, 3]", "  [0] 4 5 6", "  [1] 5 6 7"]
