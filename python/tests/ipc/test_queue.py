"""A queue in one process: items, holding them in place, and waiting from threads and asyncio."""

import asyncio
import gc
import pickle
import queue
import select
import signal
import sys
import threading

import numpy as np
import pytest
from processes import PATIENCE, descriptor_count, numbered, wait_until
from pytdict import Queue, QueueClosed, QueueInfo, TensorDict


def step(number=0):
    return {"obs": np.full(3, number, np.float32), "next": {"number": number, "note": f"n{number}"}}


def number_of(item):
    number = int(item["next", "number"])
    assert item["obs"].tolist() == [number] * 3 and item["next", "note"] == f"n{number}"
    return number


def filled(capacity, *numbers):
    steps = Queue(step(), capacity)
    for number in numbers:
        steps.put(step(number))
    return steps


def test_it_can_stand_in_for_the_standard_queue():
    steps = filled(2)
    assert steps.empty() and not steps.full() and len(steps) == 0 and steps.capacity == 2
    for call in steps.get_nowait, lambda: steps.get(True, 0.001), lambda: steps.acquire(False):
        with pytest.raises(queue.Empty, match="empty"):
            call()
    steps.put_nowait(step(1))
    steps.put(TensorDict(step(2)), timeout=0)
    assert steps.full() and not steps.empty() and steps.qsize() == 2
    with pytest.raises(queue.Full, match="full"):
        steps.put_nowait(step())
    with pytest.raises(TimeoutError):
        steps.reserve(timeout=0.001)
    assert repr(steps) == "Queue(items=2/2, put=2, got=0, redelivered=0)"
    assert [number_of(steps.get()), number_of(steps.get_nowait())] == [1, 2]


def test_an_item_is_a_copy_with_the_models_whole_shape():
    batches = Queue(numbered().rename("time"), 1)
    batches.put({"x": [4, 5, 6, 7], "y": np.ones(8)[::2]})
    first = batches.get()
    batches.put(numbered())
    assert first.batch_size == (4,) and first.names == ["time"] and not first.is_locked
    assert first["x"].tolist() == [4, 5, 6, 7] and first["y"].flags.writeable
    assert batches.get(out=first, return_info=True) == (first, {"redelivered": False})
    assert first["x"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "value",
    [True, 7, 7.0, np.int8(7), np.float16(7), np.array(7), np.array(7, ">i4").astype("=i4"), [7]],
    ids=repr,
)
def test_numbers_of_any_kind_are_converted(value):
    numbers = Queue({"x": np.zeros(np.shape(value), np.int16)}, 1)
    numbers.put({"x": value})
    assert numbers.get()["x"].item() == np.asarray(value).item()


@pytest.mark.parametrize("note", ['é"\n', "a\0b", None, len, 1 << 70], ids=repr)
def test_a_plain_dict_is_taken_as_a_tensordict_of_it_would_be(note):
    def outcome(make):
        notes = Queue({"note": ""}, 1)
        try:
            notes.put(make({"note": note}))
        except Exception as error:
            return type(error)
        return notes.get()["note"]

    assert outcome(dict) == outcome(TensorDict)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"extra": 1}, KeyError, "extra"),
        ({"next": {"number": 1}}, KeyError, "note"),
        ({"obs": np.zeros(1)}, RuntimeError, "shape"),
        ({"obs": np.ma.zeros(3)}, TypeError, "mask"),
        ({"obs": np.zeros(3, ">f4")}, TypeError, "dtype"),
        ({"next": {"number": 0.5, "note": ""}}, RuntimeError, "0.5"),
        ({"next": {"number": 0, "note": "n" * 99}}, OSError, "non_tensor_bytes"),
    ],
)
@pytest.mark.parametrize("is_full", [False, True])
def test_an_item_that_does_not_fit_is_refused_at_once(change, error, words, is_full):
    steps = filled(1, *[5] * is_full)
    with pytest.raises(error, match=words):
        steps.put(step() | change)
    assert steps.describe() == QueueInfo(1, is_full, 0, 0, is_full, 0, 0, False)


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="capacity of 0"):
        Queue(step(), 0)
    with pytest.raises(ValueError, match="no effect"):
        Queue(numbered(), 1, non_tensor_bytes=100)
    with pytest.raises(TypeError, match="expected a tensordict"):
        filled(1).put(None)
    with pytest.raises(TypeError, match="multiprocessing"):
        pickle.dumps(filled(1))
    steps = filled(1, 3)
    with pytest.raises(KeyError):
        steps.get(out=TensorDict({"obs": np.zeros(3)}))
    assert steps.get(return_info=True)[1] == {"redelivered": False}


def test_put_keeps_no_reference_to_its_arrays():
    item, steps = step(), filled(2)
    before = sys.getrefcount(item["obs"])
    steps.put(item)
    with pytest.raises(KeyError):
        steps.put(item | {"extra": 1})
    after = sys.getrefcount(item["obs"])
    assert after == before


def test_reserve_and_acquire_share_the_slot_and_then_let_go_of_it():
    steps = filled(1)
    with steps.reserve() as written:
        written.update_(step(4))
        obs = written["obs"]
        assert steps.full() and steps.empty()
    with steps.acquire() as read:
        assert number_of(read) == 4 and np.shares_memory(obs, read["obs"])
        with pytest.raises(ValueError, match="read-only"):
            read["obs"][0] = 0
        kept = read.clone(), pickle.loads(pickle.dumps(read))
    steps.put(step(5))
    assert [number_of(it) for it in kept] == [4, 4]
    for stale in written, read:
        with pytest.raises(KeyError):
            stale["obs"]
        with pytest.raises(RuntimeError, match="locked"):
            stale["obs"] = np.zeros(3)


def test_an_exception_aborts_or_requeues():
    steps = filled(3, 1, 2)
    for hold in steps.reserve, steps.acquire:
        with pytest.raises(ZeroDivisionError), hold():
            raise ZeroDivisionError
    assert steps.describe() == QueueInfo(3, 2, 0, 0, 2, 1, 0, False)
    delivery = steps.acquire()
    assert delivery.redelivered and number_of(delivery.item) == 1


def test_so_does_dropping_the_hold():
    steps = filled(2, 1)
    views = steps.reserve().item, steps.acquire().item
    assert [list(view.keys()) for view in views] == [[], []] and not steps.full()
    item, info = steps.get(return_info=True)
    assert number_of(item) == 1 and info == {"redelivered": True}


def test_a_hold_ends_once():
    steps = filled(2)
    with (reservation := steps.reserve()) as item:
        item.update_(step(1))
        reservation.commit()
    with (delivery := steps.acquire()):
        delivery.requeue()
    (last := steps.acquire()).release()
    for again in reservation.commit, reservation.abort, delivery.release, last.requeue:
        with pytest.raises(RuntimeError, match="no longer held"):
            again()
    assert steps.describe() == QueueInfo(2, 0, 0, 0, 1, 1, 1, False)


def test_a_closed_queue_drains():
    steps = filled(3, 1, 2)
    with pytest.raises(QueueClosed), steps.reserve():
        steps.close()
    with pytest.raises(QueueClosed, match="closed"):
        steps.put(step())
    assert steps.closed and list(map(number_of, steps)) == [1, 2]
    with pytest.raises(QueueClosed):
        steps.get_nowait()
    assert repr(steps) == "Queue(items=0/3, put=2, got=2, redelivered=0, closed=True)"


@pytest.mark.parametrize("width", [1, 1 << 18], ids=["small", "large"])
def test_threads_get_every_item_once_and_in_order(width):
    def produce(producer):
        for number in range(50):
            rows.put({"producer": producer, "x": np.full(width, number)}, timeout=PATIENCE)

    def consume(got):
        got += ((int(it["producer"]), int(it["x"][0]), int(it["x"][-1])) for it in rows)

    rows, results = Queue({"producer": 0, "x": np.zeros(width, np.int64)}, 2), ([], [])
    producers = [threading.Thread(target=produce, args=[it]) for it in range(3)]
    consumers = [threading.Thread(target=consume, args=[it]) for it in results]
    for thread in consumers + producers:
        thread.start()
    for thread in producers:
        thread.join()
    rows.close()
    for thread in consumers:
        thread.join()
    assert sorted(results[0] + results[1]) == [(it, n, n) for it in range(3) for n in range(50)]
    assert all(sorted(got, key=lambda it: it[0]) == sorted(got) for got in results)


@pytest.mark.parametrize("call", ["put", "reserve", "get", "acquire"])
def test_a_signal_handler_can_end_a_wait(call):
    def interrupt(*_):
        raise KeyboardInterrupt

    steps = filled(1, *[1] * (call in ("put", "reserve")))
    before, previous = steps.describe(), signal.signal(signal.SIGALRM, interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            getattr(steps, call)(*[step()] * (call == "put"), timeout=PATIENCE)
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert steps.describe() == before


def test_select_sees_items_and_room():
    descriptors, steps = descriptor_count(), filled(1)
    both = [steps, steps.room_fileno()]
    assert select.select(both, [], [], 0)[0] == both[1:]
    steps.put(step())
    assert select.select(both, [], [], 0)[0] == both[:1]
    del steps, both
    gc.collect()
    wait_until(lambda: descriptor_count() == descriptors)


def test_many_tasks_share_a_queue():
    async def produce(first):
        for number in range(first, first + 10, 2):
            await steps.put_async(step(number))
            with await steps.reserve_async() as item:
                item.update_(step(number + 1))

    async def consume():
        return [number_of(item) async for item in steps]

    async def main():
        cancelled = asyncio.create_task(steps.acquire_async())
        consumers = asyncio.gather(*(consume() for _ in range(3)))
        await asyncio.sleep(0)
        cancelled.cancel()
        await asyncio.gather(*map(produce, range(0, 40, 10)))
        steps.close()
        return await consumers

    steps = filled(2)
    results = asyncio.run(asyncio.wait_for(main(), PATIENCE))
    assert sorted(number for got in results for number in got) == list(range(40))


@pytest.mark.parametrize("into", [False, True])
def test_an_interrupted_get_loses_no_item(into):
    items = Queue({"x": 0, "bulk": np.zeros(1 << 14)}, 2)
    out = TensorDict({"x": 0, "bulk": np.zeros(1 << 14)}) if into else None
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for number in range(300):
            items.put({"x": number, "bulk": np.zeros(1 << 14)})
            item = None
            try:
                signal.setitimer(signal.ITIMER_REAL, 1e-6 * (1 + number % 60))
                item = items.get(out=out)
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                pass
            assert (items.get_nowait() if item is None else item)["x"] == number
            assert items.empty()
    finally:
        signal.signal(signal.SIGALRM, previous)


def test_a_queue_that_is_always_ready_lets_other_tasks_run():
    items, turns = Queue({"x": 0}, 2), []

    async def pass_items():
        for _ in range(3):
            await items.put_async({"x": 1})
            await items.get_async()
        turns.append("queue")

    async def other():
        turns.append("other")

    async def both():
        await asyncio.gather(pass_items(), other())

    asyncio.run(both())
    assert turns == ["other", "queue"]


def test_an_entry_that_was_replaced_is_not_committed():
    items = Queue({"x": 0}, 2)
    with pytest.raises(RuntimeError, match="write in place"), items.reserve() as item:
        item.unlock_()["x"] = 1
    assert items
    assert items.empty()


def test_the_repr_shows_held_slots():
    numbers = Queue({"x": 0}, 2)
    numbers.put({"x": 1})
    with numbers.reserve(), numbers.acquire():
        assert repr(numbers).endswith(
            "items=0/2, put=1, got=1, redelivered=0, reserved=1, acquired=1)"
        )
