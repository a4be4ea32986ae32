"""Giving a pool work, and what its workers see."""

import gc
import multiprocessing
import os
import random
import threading

import numpy as np
import pytest
from processes import (
    PATIENCE,
    descriptor_count,
    finish,
    is_running,
    numbered,
    run_script,
    start_script,
    unique_name,
    until_cancelled,
    wait_until,
)
from pytdict import Pool, TensorDict, WorkerError, lazy_stack


def echo(task):
    return task.command


def draw(task):
    return random.random(), np.random.rand()


def test_each_worker_writes_its_own_rows():
    def step(task):
        (rows,) = task.dicts
        rows["y"][:] = rows["x"] + task.command
        return task.worker, task.workers, task.rows

    td = numbered(5).share_memory_()
    with Pool(step, td, workers=2) as pool:
        assert pool.run(10) == [(0, 2, range(0, 2)), (1, 2, range(2, 5))]
        assert (len(pool), pool.rows(1)) == (2, range(2, 5))
    assert td["y"].tolist() == [10, 11, 12, 13, 14]


def test_any_object_is_a_command_and_a_result():
    edges = [0, -1, 2**63 - 1, 2**63, -(2**63), -(2**63) + 1, -(2**63) + 2]
    with Pool(echo, workers=2) as pool:
        for command in [*edges, None, True, 1.5, "reset", {"a": [1]}, b"x" * 3_000_000, None]:
            results = pool.run(command)
            assert results == [command, command]
            assert type(results[1]) is type(command)
        first, second = pool.run(numbered())
        first["x"][0] = 9
        assert second["x"].tolist() == [0, 1, 2, 3]


def test_a_shared_dict_in_a_command_reaches_every_worker():
    def mark(task):
        task.command["y"][task.rows.start if task.dicts else task.worker] += 1

    with Pool(mark, workers=3) as pool:
        td = numbered().share_memory_()
        pool.run(td)
        assert td["y"].tolist() == [1, 1, 1, 0]
        pool.map(numbered(), command=td)
        assert td["y"].tolist() == [2, 2, 2, 1]


def test_a_shared_dict_in_a_result_is_the_workers_own():
    with Pool(lambda t: t.context, workers=1, init=lambda t: numbered().share_memory_()) as pool:
        pool.run()[0]["x"][0] = 7
        assert pool.run()[0]["x"][0] == 7


def test_context_lasts_from_init_to_exit():
    def count(task):
        task.context += 1
        return task.context

    def leave(task):
        task.dicts[0]["y"][:] = task.context

    td = numbered(2).share_memory_()
    with Pool(count, td, workers=2, init=lambda task: 10 * task.worker, exit=leave) as pool:
        assert [pool.run(), pool.run()] == [[1, 11], [2, 12]]
    assert td["y"].tolist() == [2, 12]


def test_receive_gives_the_first_to_finish():
    with Pool(lambda t: t.command or until_cancelled(t), workers=3) as pool:
        pool.send(0, 0)
        pool.send("two", 2)
        assert pool.receive() == {2: "two"}
        with pytest.raises(RuntimeError, match="worker 0 has a task"):
            pool.send("overwrites nothing")
        with pytest.raises(RuntimeError, match="2 tasks when 1 are outstanding"):
            pool.receive(2)
        pool.send("one", 1)
        pool.cancel()
        assert pool.wait() == {0: "cancelled", 1: "one"}
        assert pool.wait(0) == {}
        pool.send("all")
        assert pool.receive(3) == dict.fromkeys(range(3), "all")


def double(task):
    source, out = task.dicts
    out["y"][:] = source["x"] * task.command


@pytest.mark.parametrize("kind", ["private", "locked", "shared", "own", "directory", "stack"])
def test_map_fills_the_output(kind, tmp_path):
    own = numbered(6).share_memory_()
    seen = []
    with Pool(double, own, workers=2) as pool:
        out = {
            "private": lambda: numbered(6),
            "locked": lambda: numbered(6).lock_(),
            "shared": lambda: numbered(6).share_memory_(),
            "own": lambda: own,
            "directory": lambda: numbered(6).memmap_(tmp_path / "out"),
            "stack": lambda: lazy_stack(list(numbered(6))),
        }[kind]()
        if kind == "stack":
            pool.map(out, own, 2.5, chunk_rows=4, progress=lambda *rows: seen.append(rows))
            out = own
        else:
            pool.map(numbered(6), out, 2.5, chunk_rows=4, progress=lambda *rows: seen.append(rows))
    assert out["y"].tolist() == [0, 2.5, 5, 7.5, 10, 12.5]
    assert seen[-1] == (6, 6)


def test_a_map_gives_what_its_callback_returns():
    def work(task):
        x = task.dicts[0]["x"]
        return {
            "dict": {"half": x / 2, "pair": np.stack([x, x], 1).astype(np.int8)},
            "some rows": task.dicts[0][x > 2],
            "number": int(x.sum()),
            "nothing": None,
        }[task.command]

    with Pool(work, workers=2) as pool:
        made = pool.map(numbered(5), command="dict", chunk_rows=2)
        assert made.batch_size == (5,) and made["half"].tolist() == [0, 0.5, 1, 1.5, 2]
        assert (made["pair"].dtype, made["pair"].shape) == (np.int8, (5, 2))
        assert pool.map(numbered(5), command="some rows", chunk_rows=2)["x"].tolist() == [3, 4]
        assert pool.map(numbered(5), command="number", chunk_rows=2) == [1, 5, 4]
        assert pool.map(numbered(5), command="nothing") is None


@pytest.mark.parametrize(
    ("result", "refusal"),
    [
        (lambda x: {"y": x.astype(np.float32)}, None),
        (lambda x: {"x": x / 2}, "returned float64 of shape"),
        (lambda x: {"y": x * 0 + 2**53 + 1}, "would round an integer"),
        (lambda x: {"y": x[:1]}, r"of shape \(1,\), which does not fit"),
        (lambda x: {"y": x, "z": x}, "'z', which `out` lacks"),
    ],
)
def test_a_map_writes_results_to_its_output_unless_they_would_change(result, refusal):
    out = numbered()
    with Pool(lambda task: result(task.dicts[0]["x"]), workers=2) as pool:
        if refusal:
            with pytest.raises(WorkerError, match=refusal):
                pool.map(numbered(), out, chunk_rows=2)
        else:
            assert pool.map(numbered(), out, chunk_rows=2) is None
    assert out["y"].tolist() == ([0] * 4 if refusal else [0, 1, 2, 3])


def test_the_default_seed_follows_the_programs():
    def draws(seed):
        np.random.seed(seed)
        with Pool(draw, workers=1) as one, Pool(draw, workers=1) as two:
            return one.run(), two.run()

    first, second = draws(1)
    assert draws(1) == (first, second) and second != first != draws(2)[0]


@pytest.mark.parametrize("view", [lambda td: td, lambda td: td._get_sub_tensordict(slice(4))])
@pytest.mark.parametrize("stacked", [False, True])
def test_no_task_starts_once_a_leaf_is_replaced(view, stacked):
    def make():
        return TensorDict({"in": numbered()}, [4]).share_memory_().unlock_()

    td = make()
    given = view(lazy_stack([make(), td], 1) if stacked else td)
    with Pool(lambda task: task.dicts[0].fill_(("in", "y"), 1).ndim, given, workers=1) as pool:
        td["in", "extra"] = np.zeros(4)
        pool.run()
        assert td["in", "y"].all()
        td["in", "y"] = np.zeros(4)
        for call in pool.run, pool.send:
            with pytest.raises(RuntimeError, match=r"\['in'\]\['y'\]: it was moved or replaced"):
                call()


def test_progress_can_end_a_map():
    with Pool(lambda t: t.command or until_cancelled(t), workers=1) as pool:
        with pytest.raises(InterruptedError, match="cancelled"):
            pool.map(numbered(), progress=lambda *_: pool.cancel())
        with pytest.raises(ZeroDivisionError):
            pool.map(numbered(), progress=lambda *_: 1 / 0)
        with pytest.raises(RuntimeError, match="another call is under way"):
            pool.map(numbered(), progress=lambda *_: pool.run())
        assert pool.run(1) == [1]


def test_draws_follow_from_the_seed():
    def draws(seed):
        with Pool(draw, workers=2, seed=seed) as pool:
            results = pool.run() + pool.run()
            pool.restart(0)
            return [*results, pool.run()[0]]

    first = draws(1)
    assert len(set(np.ravel(first))) == 10
    assert draws(np.int64(1)) == first
    assert draws(2) != first


@pytest.mark.parametrize("chunk_rows", [1, 4])
def test_a_map_draws_by_chunk_and_leaves_the_workers_stream(chunk_rows):
    def work(task):
        if task.dicts:
            task.dicts[1]["y"][:] = sum(draw(task))
        return draw(task)

    def mapped(pool):
        out = numbered()
        pool.map(out, out, chunk_rows=chunk_rows)
        return out["y"].tolist()

    with Pool(work, workers=1, seed=0) as one, Pool(work, workers=2, seed=0) as two:
        expected = [two.run()[0], two.run()[0]]
        before = one.run()[0]
        assert mapped(one) == mapped(one) == mapped(two)
        assert [before, one.run()[0]] == expected


def test_restart_begins_from_the_owners_memory_as_it_was():
    state = ["old"]
    with Pool(lambda task: (state[0], os.getpid()), workers=2) as pool:
        state[0] = "new"
        old = pool.pids
        pool.restart(1)
        assert pool.run() == [("old", pid) for pid in pool.pids]
        assert pool.pids[0] == old[0] and not is_running(old[1])


def test_workers_are_pinned():
    cpu = min(os.sched_getaffinity(0))
    with Pool(lambda task: os.sched_getaffinity(0), cpus=[cpu]) as pool:
        assert pool.run() == [{cpu}]


def test_workers_can_use_a_queue_that_the_owner_has_used():
    queue = multiprocessing.get_context("fork").Queue()
    queue.put("owner")
    assert queue.get(timeout=PATIENCE) == "owner"
    with Pool(lambda t: queue.put(t.worker), workers=2, exit=lambda t: queue.put(9)) as pool:
        pool.run()
    assert sorted(queue.get(timeout=PATIENCE) for _ in range(4)) == [0, 1, 9, 9]
    queue.close()
    queue.join_thread()


def test_a_worker_can_have_a_pool():
    def outer(task):
        with Pool(echo, workers=2) as inner:
            return inner.run(task.command)

    with Pool(outer, workers=1) as pool:
        assert pool.run("deep") == [["deep", "deep"]]


def test_output_appears_once_and_exit_handlers_run_only_in_the_owner():
    output = run_script("""
        import atexit, pytdict
        atexit.register(print, "atexit")
        print("before")
        say = lambda word, end: lambda task: print(word, end=end)
        with pytdict.Pool(say("run", "\\n"), workers=1, exit=say("exit", " ")) as pool:
            pool.run()
            pool.restart(0)
            pool.run()
        try:
            pytdict.Pool(print, workers=1, init=lambda task: print("init", end=" ") + 1)
        except pytdict.WorkerError:
            print("after")
    """)
    assert output.split() == ["before", "run", "run", "exit", "init", "after", "atexit"]


def test_forking_while_threads_print_and_draw():
    output = run_script("""
        import itertools, sys, threading, numpy as np, pytdict
        sys.setswitchinterval(1e-4)
        def chatter():
            for line in itertools.takewhile(lambda _: going, itertools.count()):
                sys.stdout.write(f"{line}\\n")
                sys.stdout.flush()
        def drawer():
            while going:
                np.random.rand(200_000)
        going = True
        threads = [threading.Thread(target=job, daemon=True) for job in (chatter, drawer)]
        for thread in threads:
            thread.start()
        for i in range(8):
            with pytdict.Pool(lambda t: print(f"worker{i}"), workers=1, timeout=20) as pool:
                pool.run(timeout=20)
        going = False
        for thread in threads:
            thread.join()
    """)
    lines = output.split()
    assert len(lines) == len(set(lines))
    assert output.count("worker") == 8


def test_forking_while_a_thread_holds_the_lock_of_stdout():
    output = run_script("""
        import io, os, sys, threading, pytdict
        owner, inside, may_leave = os.getpid(), threading.Event(), threading.Event()
        class Slow(io.FileIO):
            def write(self, data):
                if os.getpid() == owner:
                    inside.set()
                    may_leave.wait()
                return super().write(data)
        sys.stdout = io.TextIOWrapper(io.BufferedWriter(Slow(1, "w", closefd=False)))
        thread = threading.Thread(target=lambda: print("thread", flush=True))
        os.register_at_fork(
            before=lambda: (thread.start(), inside.wait()), after_in_parent=may_leave.set
        )
        with pytdict.Pool(lambda task: print("worker"), workers=1, timeout=20) as pool:
            thread.join()
            pool.run(timeout=20)
    """)
    assert output.split() == ["thread", "worker"]


def test_collecting_a_pool_ends_its_workers_and_frees_its_descriptors():
    class Owner:
        def __init__(self):
            self.pool = Pool(self.step, workers=2)

        def step(self, task):
            return task.command

    before = descriptor_count()
    owner = Owner()
    assert owner.pool.run("x") == ["x", "x"]
    pids = owner.pool.pids
    del owner
    gc.collect()
    assert not any(map(is_running, pids))
    assert descriptor_count() <= before


@pytest.mark.parametrize("ending", ["pass", "os._exit(0)"])
def test_no_process_outlives_the_interpreter(ending):
    output = run_script(f"""
        import os, threading, time, pytdict
        idle = pytdict.Pool(lambda task: os.getppid(), workers=1)
        busy = pytdict.Pool(lambda task: time.sleep(100), workers=1, grace=0.01)
        print(*idle.run(), *idle.pids, *busy.pids, flush=True)
        threading.Thread(target=busy.run, daemon=True).start()
        time.sleep(0.01)
        {ending}
    """)
    assert len(output.split()) == 3
    wait_until(lambda: not any(map(is_running, output.split())))


def test_a_pool_is_of_no_use_in_a_forked_child_and_survives_it():
    def meddle(task):
        with pytest.raises(RuntimeError, match="only in the process that made it"):
            first.run()
        first.close()
        return "refused"

    with Pool(echo, workers=1) as first, Pool(meddle, workers=1) as second:
        assert second.run() == ["refused"]
        assert first.run(3) == [3]


def test_an_attached_program_is_a_worker():
    name, td = unique_name(), numbered().share_memory_()
    with Pool(lambda task: "forked", td, workers=2, attached=1, name=name) as pool:
        assert pool.pids[1] is None
        program = start_script(f"""
            import pytdict
            def step(task):
                task.dicts[0]["y"][:] = task.context / task.command
                return "lost" if task.command == 3 else None
            pytdict.Pool.serve({name!r}, 1, step, init=lambda t: 6, exit=lambda t: print("bye"))
        """)
        assert pool.run(2, timeout=PATIENCE) == ["forked", None]
        assert td["y"].tolist() == [0, 0, 3, 3]
        assert pool.pids[1] == program.pid
        with pytest.raises(WorkerError, match=r"(?s)worker 1 failed.*in step.*ZeroDivisionError"):
            pool.run(0)
        with pytest.raises(WorkerError, match="cannot pass back the str"):
            pool.run(3)
        with pytest.raises(TypeError, match="only integers"):
            pool.run("text")
    assert finish(program) == (0, "bye\n", "")


def test_sys_exit_ends_a_program_that_serves():
    name, caught = unique_name(), []

    def serve():
        try:
            Pool.serve(name, 0, lambda task: exit_with(3), timeout=PATIENCE)
        except SystemExit as ending:
            caught.append(ending.code)

    def exit_with(code):
        raise SystemExit(code)

    with Pool(None, workers=1, attached=1, name=name) as pool:
        thread = threading.Thread(target=serve)
        thread.start()
        with pytest.raises(WorkerError):
            pool.run(timeout=PATIENCE)
        thread.join(PATIENCE)
        assert caught == [3]


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"workers": 0}, ValueError, "a worker or more"),
        ({"run": None}, TypeError, "callable"),
        ({"dicts": numbered()}, RuntimeError, "not shared"),
        ({"dicts": [{"x": 1}]}, TypeError, "expected a tensordict"),
        ({"dicts": TensorDict({"x": 1}).share_memory_()}, RuntimeError, "no rows"),
        ({"workers": 2, "cpus": [0]}, ValueError, "each worker"),
        ({"workers": 2, "attached": 1}, ValueError, "need a 'name'"),
    ],
)
def test_bad_arguments(arguments, error, text):
    with pytest.raises(error, match=text):
        Pool(**{"run": echo} | arguments)


def test_bad_calls_leave_the_pool_usable():
    with Pool(echo, workers=1) as pool:
        for call in (lambda: pool.send(0, 1), lambda: pool.restart(-1), lambda: pool.rows(1)):
            with pytest.raises(IndexError, match="no worker"):
                call()
        with pytest.raises(TypeError, match="pickle"):
            pool.run(threading.Lock())
        assert pool.run("fine") == ["fine"]
    pool.close()
    assert pool.pids == [None]
    for call in (pool.run, pool.send, pool.wait, pool.receive, lambda: pool.rows(0)):
        with pytest.raises(RuntimeError, match="the pool has been closed"):
            call()


@pytest.mark.parametrize("kind", ["shared", "file", "own view", "own directory"])
def test_a_map_writes_in_place_where_it_can(kind, tmp_path):
    def write_and_look(task):
        task.dicts[1]["y"][:] = 1
        assert out["y"][task.rows.start] == 1

    out = {
        "shared": lambda: numbered().share_memory_(),
        "file": lambda: numbered().memmap_(tmp_path / "out.tdict"),
        "own view": lambda: numbered(8).share_memory_()[4:],
        "own directory": lambda: numbered().memmap_(tmp_path / "out"),
    }[kind]()
    with Pool(write_and_look, out if "own" in kind else (), workers=1) as pool:
        pool.map(numbered(), out)
    assert out["y"].all()
