"""What pools and boards say of themselves."""

import os
import signal
import time
from multiprocessing.reduction import ForkingPickler

import pytest
from processes import PATIENCE, numbered, unique_name
from pytdict import Board, Pool, WorkerError


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def linger(task):
    while task.command and not task.cancelled:
        time.sleep(0.001)


def test_a_board_shows_its_name_and_version():
    name = unique_name()
    board = Board(numbered(), name=name)
    board.publish(numbered())
    sent = ForkingPickler.loads(ForkingPickler.dumps(board))
    for it in board, Board.attach(name), sent:
        assert repr(it) == f"Board(name='{name}', version=2)"
    assert repr(Board(numbered())) == "Board(version=1)"


def test_a_pool_without_a_name_shows_no_time():
    with Pool(linger, workers=2) as pool:
        pool.run()
        assert repr(pool) == "Pool(workers=2, alive=2, busy=0, tasks=2, restarts=0)"
        assert pool.describe() == [("idle", pid, 1, None, 0) for pid in pool.pids]
    assert (repr(pool), pool.describe()) == ("Pool(workers=2, closed=True)", [])


def test_a_named_pool_shows_its_work_deaths_and_restarts():
    name = unique_name()
    with Pool(linger, workers=2, name=name) as pool:
        pool.run()
        pool.send(1, worker=1)
        until(lambda: ", alive=2, busy=1, tasks=2, " in repr(pool))
        until(lambda: pool.describe()[1].busy_seconds > 0.01)
        os.kill(pool.pids[1], signal.SIGKILL)
        with pytest.raises(WorkerError):
            pool.wait(PATIENCE)
        assert pool.describe()[1][:3] == ("dead", None, 1)
        assert ", alive=1, busy=0, " in repr(pool)
        pool.restart(1)
        seconds = sum(worker.busy_seconds for worker in pool.describe())
        figures = f"alive=2, busy=0, tasks=2, busy_seconds={seconds:.3f}, restarts=1"
        assert seconds > 0.01 and repr(pool) == f"Pool(name='{name}', workers=2, {figures})"
    assert repr(pool) == f"Pool(name='{name}', workers=2, closed=True)"
