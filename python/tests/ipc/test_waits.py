"""Ctrl-C, other threads, and the GIL."""

import contextlib
import os
import signal
import sys
import threading
import time

import numpy as np
import pytdict
import pytest
from processes import PATIENCE, is_running, numbered, run_script, unique_name, wait_until
from pytdict import Board, Loader, Pool, ReplayBuffer, TensorDict


@contextlib.contextmanager
def once_the_gil_is_released(action):
    """Another thread does `action`, but never takes the GIL from the block by force."""
    interval, gate = sys.getswitchinterval(), threading.Lock()
    gate.acquire()
    thread = threading.Thread(target=lambda: (gate.acquire(), action()))
    sys.setswitchinterval(1000)
    thread.start()
    gate.release()
    try:
        yield
    finally:
        sys.setswitchinterval(interval)
        thread.join()


class Waits:
    """Each gives a call that waits until open(), and can be made again."""

    def __init__(self, stack):
        self.enter = stack.enter_context
        self.flags = TensorDict({"open": np.ones(1), "held": np.zeros(1)}, [1]).share_memory_()
        self.open = lambda: self.flags["open"].fill(1)

    def hold(self, task):
        self.flags["held"].fill(1 - self.flags["open"][0])
        wait_until(lambda: self.flags["open"][0])

    def shut(self):
        self.flags["open"].fill(0)

    def has_begun(self):
        return self.flags["held"][0]

    def pool(self, init=None):
        self.workers = self.enter(Pool(self.hold, workers=1, init=init, grace=0.01))
        self.shut()
        return self.workers

    def run(self):
        return self.pool().run

    def wait(self):
        self.pool().send()
        return self.workers.wait

    def receive(self):
        self.pool().send()
        return self.workers.receive

    def map(self):
        pool, td = self.pool(), numbered()
        return lambda timeout: pool.map(td, timeout=timeout)

    def restart(self):
        pool = self.pool(self.hold)
        return lambda timeout: pool.restart(0, timeout=timeout)

    def new_pool(self):
        self.shut()
        return lambda timeout: Pool(
            self.hold, workers=1, init=self.hold, grace=0.01, timeout=timeout
        ).close()

    def serve(self):
        name = unique_name()
        pool = self.enter(Pool(None, workers=1, attached=1, name=name))
        admit = threading.Thread(target=pool.run, kwargs={"timeout": PATIENCE})
        admit.start()
        self.has_begun = lambda: not admit.is_alive()
        self.open = pool.close
        # A closed pool cannot be served again.
        names = [name]
        return lambda timeout: names and Pool.serve(names.pop(), 0, lambda _: None, timeout=timeout)

    def loader(self):
        self.shut()
        self.workers = self.enter(Loader(numbered(), 2, transform=self.hold, timeout=PATIENCE))
        return lambda timeout: next(iter(self.workers))

    def board(self):
        board = Board(numbered())
        self.has_begun, self.open = lambda: True, lambda: board.publish(numbered())
        return lambda timeout: board.wait(2, timeout=timeout)

    def sample(self):
        td = TensorDict({"x": np.arange(4), "note": "text"}, [4])
        buffer = ReplayBuffer(td, 8)
        self.has_begun, self.open = lambda: True, lambda: buffer.extend(td)
        return lambda timeout: buffer.sample(2, timeout=timeout)


EVERY_WAIT = [
    "run",
    "wait",
    "receive",
    "map",
    "restart",
    "new_pool",
    "serve",
    "loader",
    "board",
    "sample",
]


@pytest.fixture
def waits():
    # A test runner that was started in the background ignores SIGINT.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with contextlib.ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGINT, handler)
        waits = Waits(stack)
        yield waits
        waits.flags["open"].fill(1)


@pytest.mark.parametrize("name", EVERY_WAIT)
def test_ctrl_c_ends_the_wait_and_the_call_can_be_made_again(waits, name):
    def press():
        wait_until(waits.has_begun)
        time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGINT)

    call = getattr(waits, name)()
    with pytest.raises(KeyboardInterrupt) as caught, once_the_gil_is_released(press):
        call(timeout=PATIENCE)
    assert caught.value.__context__ is None
    waits.open()
    call(timeout=PATIENCE)


@pytest.mark.parametrize("name", EVERY_WAIT)
def test_another_thread_can_supply_what_is_waited_for(waits, name):
    opened = []

    def supply():
        wait_until(waits.has_begun)
        opened.append(True)
        waits.open()

    call = getattr(waits, name)()
    with once_the_gil_is_released(supply):
        call(timeout=PATIENCE)
        assert opened


def test_workers_ignore_ctrl_c():
    with Pool(lambda task: signal.raise_signal(signal.SIGINT) or "alive", workers=1) as pool:
        assert pool.run() == ["alive"]


def test_a_handler_that_returns_ends_no_wait(waits):
    call = waits.run()
    signal.signal(signal.SIGINT, lambda *_: waits.open())
    with once_the_gil_is_released(lambda: os.kill(os.getpid(), signal.SIGINT)):
        assert call(timeout=PATIENCE) == [None]


def test_another_thread_may_close_but_not_use_a_waiting_pool(waits):
    call, seen = waits.run(), []
    (pid,) = waits.workers.pids

    def close():
        wait_until(waits.has_begun)
        with pytest.raises(RuntimeError, match="one thread at a time may use a pool"):
            waits.workers.run("command")
        waits.workers.close()
        seen.append(is_running(pid))

    with pytest.raises(RuntimeError, match="the pool was closed"), once_the_gil_is_released(close):
        call(timeout=PATIENCE)
    assert seen == [False]


def test_a_signal_handler_may_close_a_waiting_pool(waits):
    def press():
        wait_until(waits.has_begun)
        os.kill(os.getpid(), signal.SIGINT)

    call = waits.run()
    (pid,) = waits.workers.pids
    signal.signal(signal.SIGINT, lambda *_: waits.workers.close())
    with pytest.raises(RuntimeError, match="the pool was closed"), once_the_gil_is_released(press):
        call(timeout=PATIENCE)
    assert not is_running(pid)


def large(rows=512):
    return TensorDict({"x": np.ones((rows, 512)), "in": {"y": np.ones(rows)}}, [rows])


def prepared(make, use):
    return lambda td: (lambda made: lambda: use(made, td))(make(td))


ORDER = np.arange(512)[::-1].copy()
LARGE_CALLS = {
    "clone": lambda td: td.clone,
    "zero_": lambda td: td.zero_,
    "gather": lambda td: lambda: td[ORDER],
    "stack": lambda td: lambda: pytdict.stack([td, td]),
    "copy_": prepared(TensorDict.clone, TensorDict.copy_),
    "scatter": prepared(TensorDict.clone, lambda out, td: out.__setitem__(ORDER, td)),
    "publish": prepared(Board, Board.publish),
    "extend": prepared(lambda td: ReplayBuffer(td, 512), ReplayBuffer.extend),
}


@pytest.mark.parametrize("name", LARGE_CALLS)
def test_large_copies_release_the_gil(name):
    call, ran = LARGE_CALLS[name](large()), []
    call()
    with once_the_gil_is_released(lambda: ran.append(True)):
        deadline = time.monotonic() + PATIENCE
        while not ran and time.monotonic() < deadline:
            call()
        assert ran


def test_keys_and_strings_may_change_during_large_copies(tmp_path):
    td = large().set("note", "")
    notes = {"n" * length for length in range(0, 4000, 100)}
    done = threading.Event()

    def meddle():
        while not done.is_set():
            for note in notes:
                td.set("note", "")
                td[3:5] = TensorDict({"note": note}, [2])
                td["x"], td["in", "extra"] = td["x"][::-1], np.ones(512)
                del td["in", "extra"]
                time.sleep(0)

    def check(copy):
        assert copy["x"].sum() == 512 * 512
        assert copy[3]["note"] in notes

    with Pool(lambda task: None, workers=1) as pool:
        thread = threading.Thread(target=meddle)
        thread.start()
        try:
            for _ in range(30):
                check(td.clone())
                check(td[np.arange(512)])
                pool.map(td, chunk_rows=512)
            td.save(tmp_path / "td.tdict")
            check(TensorDict.open(tmp_path / "td.tdict"))
        finally:
            done.set()
            thread.join()


def test_a_save_holds_up_no_other_thread_and_keeps_the_strings_that_it_began_with(tmp_path):
    td, other = large().set("note", ["before"] * 512), numbered().set("note", "other")

    def meddle():
        td[3] = TensorDict({"note": "longer " * 100})
        other.set_("note", "changed")

    def progress(done, total):
        thread = threading.Thread(target=meddle, daemon=True)
        thread.start()
        thread.join(PATIENCE)
        assert other.clone()["note"] == "changed"

    td.save(tmp_path / "td.tdict", progress=progress)
    assert TensorDict.open(tmp_path / "td.tdict")["note"] == ["before"] * 512


def test_other_threads_can_use_strings_during_a_map(waits):
    pool, td = waits.pool(), numbered().set("note", "before")

    def change():
        wait_until(waits.has_begun)
        td.set_("note", "much longer than before")
        waits.open()

    with once_the_gil_is_released(change):
        pool.map(td, timeout=PATIENCE)
    assert td["note"] == "much longer than before"


def test_a_finaliser_can_close_a_pool_in_which_a_daemon_thread_waits():
    output = run_script("""
        import os, sys, threading, time, pytdict
        from processes import until_cancelled
        class Closer:
            def __del__(self, write=os.write):
                self.pool.close()
                write(1, b"closed")
        sys.closer = Closer()
        sys.closer.pool = pytdict.Pool(until_cancelled, workers=1)
        threading.Thread(target=sys.closer.pool.run, daemon=True).start()
        time.sleep(0.01)
    """)
    assert output == "closed"
