"""Workers that raise, die or hang."""

import os
import signal
import sys
import threading
import time

import pytest
from processes import is_running, numbered, run_script, until_cancelled
from pytdict import Pool, WorkerError


def obey(task):
    """The command is each worker's job, by name."""
    job = task.command[task.worker] if task.command else None
    return globals()[job](task) if job else None


def answer(task):
    return "answer"


def lose_key(task):
    raise KeyError(f"level {task.worker}")


def rant(task):
    raise ValueError("first " + "é\0" * 20_000 + " last")


class NeedsTwo(Exception):
    def __init__(self, a, b):
        super().__init__(f"{a} and {b}")


def raise_unloadable(task):
    raise NeedsTwo(1, 2)


def raise_unpicklable(task):
    raise ValueError("holds", threading.Lock())


def return_unpicklable(task):
    return threading.Lock()


def return_unloadable(task):
    return NeedsTwo(1, 2)


def call_exit(task):
    sys.exit(3)


def vanish(task):
    os._exit(3)


def be_killed(task):
    os.kill(os.getpid(), signal.SIGKILL)


def hang(task):
    time.sleep(100)


@pytest.fixture
def pool():
    with Pool(obey, numbered().share_memory_(), workers=2, grace=0.05) as pool:
        yield pool


def failure_of(call, *args):
    with pytest.raises(WorkerError) as caught:
        call(*args)
    return caught.value


def test_the_traceback_and_exception_reach_the_owner(pool):
    error = failure_of(pool.run, [None, "lose_key"])
    lines = str(error).splitlines()
    assert lines[0] == "worker 1 failed, leaving rows 2 to 3 undefined:"
    assert lines[1] == "Traceback (most recent call last):"
    assert "in obey" in lines[2] and "in lose_key" in str(error)
    assert lines[-1] == "KeyError: 'level 1'"
    assert repr(error.__cause__) == "KeyError('level 1')"
    assert (error.worker, error.alive, error.rows) == (1, True, range(2, 4))
    assert error.exit_code is error.signal is None


@pytest.mark.parametrize(
    ("job", "ending", "cause"),
    [
        ("rant", "ValueError: first " + "é\0" * 20_000 + " last", ValueError),
        ("raise_unloadable", "NeedsTwo: 1 and 2", type(None)),
        ("raise_unpicklable", "ValueError: ('holds'", type(None)),
        ("return_unpicklable", "cannot pickle '_thread.lock'", TypeError),
        ("call_exit", "SystemExit: 3", SystemExit),
    ],
    ids=lambda value: str(value)[:20].partition(" ")[0],
)
def test_awkward_exceptions(pool, job, ending, cause):
    error = failure_of(pool.run, [job, None])
    assert ending in str(error)
    assert type(error.__cause__) is cause
    assert pool.run(["answer", None]) == ["answer", None]


def test_several_failures_in_one_call_raise_once(pool):
    for _ in range(20):
        error = failure_of(pool.run, ["lose_key", "lose_key"])
        assert str(error).endswith(f"'level {error.worker}'")
        assert pool.run() == [None, None]


def test_different_failures_in_one_call_are_each_reported(pool):
    errors = failure_of(pool.run, ["lose_key", "call_exit"]), failure_of(pool.run)
    assert {type(error.__cause__) for error in errors} == {KeyError, SystemExit}
    assert pool.run() == [None, None]


def test_each_sent_task_reports_its_failure(pool):
    pool.send(["lose_key", "lose_key"])
    assert {failure_of(pool.wait).worker, failure_of(pool.wait).worker} == {0, 1}
    assert pool.wait() == {}


def test_run_reports_an_earlier_tasks_failure(pool):
    pool.send(["lose_key"], 0)
    assert failure_of(pool.run).worker == 0
    assert pool.run() == [None, None]


def test_a_result_is_never_handed_to_a_later_call(pool):
    failure_of(pool.run, ["lose_key", "answer"])
    assert pool.run() == [None, None]
    pool.send(["answer", "answer"])
    assert pool.run() == [None, None]
    with pytest.raises(TypeError, match="missing 1 required"):
        pool.run(["return_unloadable", "answer"])
    assert pool.run() == [None, None]
    pool.send(["answer", "answer"])
    pool.receive()
    pool.restart(0)
    pool.restart(1)
    assert pool.run() == [None, None]


def test_results_outlast_anothers_failure(pool):
    pool.send(["lose_key", "answer"])
    failure_of(pool.wait)
    assert pool.wait() == {1: "answer"}


@pytest.mark.parametrize(("job", "code", "number"), [("vanish", 3, None), ("be_killed", None, 9)])
def test_a_death_is_reported_without_waiting_for_the_others(pool, job, code, number):
    error = failure_of(pool.run, ["until_cancelled", job])
    assert (error.worker, error.alive, error.exit_code, error.signal) == (1, False, code, number)
    assert pool.pids[1] is None
    pool.cancel()
    assert "worker 1 is dead" in str(failure_of(pool.run))
    pool.restart(1)
    assert pool.run([None, "answer"]) == [None, "answer"]


def test_a_timeout_leaves_the_task_running(pool):
    with pytest.raises(TimeoutError, match="worker 1"):
        pool.run([None, until_cancelled.__name__], timeout=0.05)
    for call in (pool.run, pool.wait, lambda timeout: pool.receive(2, timeout=timeout)):
        with pytest.raises(TimeoutError):
            call(timeout=0)
    pool.cancel()
    assert pool.wait() == {0: None, 1: "cancelled"}


def test_a_hung_worker_is_restarted_or_killed(pool):
    pool.send(["hang", "hang"])
    pids = pool.pids
    pool.restart(0)
    pool.send(["answer"], 0)
    assert pool.receive() == {0: "answer"}
    pool.close()
    assert not any(map(is_running, pids))


def test_a_failed_map_names_its_chunk_and_leaves_a_private_output():
    def work(task):
        task.dicts[1]["y"][:] = 1 / (task.rows.start - task.command)

    out = numbered(8)
    with Pool(work, workers=2) as pool:
        error = failure_of(pool.map, numbered(8), out, 5)
        assert (error.rows, type(error.__cause__)) == (range(5, 6), ZeroDivisionError)
        assert not out["y"].any()
        pool.map(numbered(8), out, -1)
    assert out["y"][3] == 0.25


def test_a_failed_init_has_its_traceback_and_leaves_no_worker():
    pids = numbered(2).share_memory_()

    def init(task):
        pids["x"][task.worker] = os.getpid()
        return task.worker and rant(task)

    error = failure_of(lambda: Pool(obey, workers=2, init=init))
    assert str(error).startswith("worker 1 could not start")
    assert "in init" in str(error) and "ValueError: first" in str(error)
    assert (error.worker, error.alive, type(error.__cause__)) == (1, False, ValueError)
    assert not is_running(pids["x"][1])


def test_init_can_fail_in_a_restart_or_time_out():
    broken = numbered().share_memory_()
    with Pool(answer, workers=1, init=lambda task: broken["y"][0] and lose_key(task)) as pool:
        broken["y"][0] = 1
        error = failure_of(pool.restart, 0)
        assert (error.alive, type(error.__cause__)) == (False, KeyError)
        broken["y"][0] = 0
        pool.restart(0)
        assert pool.run() == ["answer"]
    with pytest.raises(TimeoutError):
        Pool(answer, workers=1, init=hang, timeout=0.02, grace=0.01)


def test_a_failing_exit_hook_is_printed(capfd):
    Pool(obey, workers=1, exit=lose_key).close()
    assert "KeyError: 'level 0'" in capfd.readouterr().err


def test_a_threads_first_error_needs_no_memory():
    assert "out of memory" in run_script("""
        import ctypes, resource, threading
        from pytdict import TensorDict

        def fail_without_memory():
            libc = ctypes.CDLL(None)
            libc.malloc.restype = ctypes.c_void_p
            td, limits = TensorDict(), resource.getrlimit(resource.RLIMIT_DATA)
            resource.setrlimit(resource.RLIMIT_DATA, (4096, limits[1]))
            while libc.malloc(2048):
                pass
            try:
                td._describe("missing")
            except Exception as error:
                resource.setrlimit(resource.RLIMIT_DATA, limits)
                print(error)

        threading.Thread(target=fail_without_memory).start()
    """)
