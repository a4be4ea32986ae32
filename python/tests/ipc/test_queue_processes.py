"""A queue among processes, some of which die."""

import asyncio
import multiprocessing
import os
import signal

import numpy as np
import pytest
from processes import PATIENCE, finish, run_script, start_script, unique_name
from pytdict import Pool, Queue

FORK = multiprocessing.get_context("fork")


def run_forked(target):
    child = FORK.Process(target=target)
    child.start()
    child.join(PATIENCE)
    return child.exitcode


def test_it_is_sent_to_a_spawned_child(tmp_path):
    (tmp_path / "main.py").write_text("""
import multiprocessing
from pytdict import Queue

def produce(numbers):
    print(numbers, flush=True)
    for number in range(5):
        numbers.put({"x": number})
    numbers.close()

if __name__ == "__main__":
    numbers = Queue({"x": 0}, 2)
    child = multiprocessing.get_context("spawn").Process(target=produce, args=[numbers])
    child.start()
    print([int(item["x"]) for item in numbers])
    child.join()
""")
    main = str(tmp_path / "main.py")
    printed = run_script(f"import runpy; runpy.run_path({main!r}, run_name='__main__')")
    assert printed == "Queue(items=0/2, put=0, got=0, redelivered=0)\n[0, 1, 2, 3, 4]\n"


def test_asyncio_wakes_for_a_process_that_attached_by_name():
    async def consume(numbers):
        return [int(item["x"]) async for item in numbers]

    name = unique_name()
    numbers = Queue({"x": 0}, 2, name=name)
    script = start_script(f"""
        import asyncio, pytdict
        async def produce(numbers):
            for number in range(20):
                await numbers.put_async({{"x": number}})
            numbers.close()
        asyncio.run(produce(pytdict.Queue.attach({name!r})))
    """)
    assert asyncio.run(asyncio.wait_for(consume(numbers), PATIENCE)) == list(range(20))
    assert finish(script) == (0, "", "")
    observer = Queue.attach(name, "r")
    assert repr(observer).startswith(f"Queue(name={name!r}, items=0/2, put=20, got=20,")
    with pytest.raises(RuntimeError, match="read-only"):
        observer.get()
    del numbers
    with pytest.raises(FileNotFoundError):
        Queue.attach(name)


def test_a_dead_consumers_item_comes_again_and_a_dead_producers_never():
    def die_holding_both():
        with numbers.acquire(), numbers.reserve() as item:
            item["x"][...] = 99
            os.kill(os.getpid(), signal.SIGKILL)

    numbers = Queue({"x": 0}, 2)
    numbers.put({"x": 1})
    assert run_forked(die_holding_both) == -signal.SIGKILL
    assert len(numbers) == 1 and not numbers.full()
    numbers.put_nowait({"x": 2})
    got = [numbers.get(False, return_info=True) for _ in range(2)]
    assert [(item["x"], info["redelivered"]) for item, info in got] == [(1, True), (2, False)]
    assert numbers.empty()


def test_a_hold_stays_with_the_parent_of_a_fork():
    def leave_the_blocks():
        with reservation, delivery:
            pass
        with pytest.raises(RuntimeError, match="another process"):
            reservation.commit()

    numbers = Queue({"x": 0}, 2)
    numbers.put({"x": 1})
    reservation, delivery = numbers.reserve(), numbers.acquire()
    assert run_forked(leave_the_blocks) == 0
    assert numbers.describe()[1:4] == (0, 1, 1)
    reservation.item["x"][...] = delivery.item["x"] + 1
    reservation.commit()
    delivery.release()
    assert numbers.get_nowait()["x"] == 2


def test_an_acquired_item_is_sent_by_value():
    rows, (ours, theirs) = Queue({"x": np.zeros(4096)}, 1), FORK.Pipe()
    rows.put({"x": np.ones(4096)})
    with rows.acquire() as item:
        ours.send(item)
    rows.put({"x": np.zeros(4096)})
    assert theirs.recv()["x"].sum() == 4096


def test_workers_produce_for_their_owner():
    def produce(task):
        for number in range(100):
            numbers.put({"worker": task.worker, "x": number}, timeout=PATIENCE)

    numbers, got = Queue({"worker": 0, "x": 0}, 4), ([], [])
    with Pool(produce, workers=2) as pool:
        pool.send()
        for _ in range(200):
            item = numbers.get(timeout=PATIENCE)
            got[item["worker"]].append(item["x"])
        pool.wait()
    assert got[0] == got[1] == list(range(100))
