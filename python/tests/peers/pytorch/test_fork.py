"""The C suite's three fork scenarios: a parent and a child work on one dict, and talk by pipe."""

import multiprocessing
import time
from contextlib import contextmanager

import pytest
import torch
from pytdict.torch import TensorDict

BACKINGS = ["shared", "memmapped"]


def hold(td, backing):
    assert td.share_memory_().is_shared() if backing == "shared" else td.memmap_().is_memmap()
    return td


def a_b_done(rows, width):
    done = torch.ones(rows, width, dtype=torch.bool)
    a, b = torch.rand(rows, 2 * width) + 1, torch.rand(rows, width) + 1
    return TensorDict({"a": a, "b": b, "done": done}, [rows])


@contextmanager
def child(body, *args):
    """Gives a function that says a word to the child, and returns its answer."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=body, args=(theirs, *args))
    process.start()
    theirs.close()

    def ask(word):
        ours.send(word)
        assert ours.poll(60)
        return ours.recv()

    try:
        yield ask
        process.join(60)
        assert process.exitcode == 0
    finally:
        process.kill()


def timed(work):
    start = time.perf_counter()
    result = work()
    return result, (time.perf_counter() - start) * 1e6


def zero_on_command(pipe, row):
    assert pipe.recv() == "zero"
    row.zero_()
    pipe.send("done")


@pytest.mark.parametrize("way", ["built from leaves", "sub-dict", "index"])
def test_a_child_zeroes_row_0_of_a_shared_dict(way):
    td = a_b_done(1000, 100).share_memory_()
    before = td.clone()
    if way == "built from leaves":
        row = TensorDict({key: leaf[0] for key, leaf in td.items()}, []).share_memory_()
    else:
        row = td._get_sub_tensordict(0) if way == "sub-dict" else td[0]
    assert row.is_shared()
    with child(zero_on_command, row) as ask:
        assert row.all()
        assert ask("zero") == "done"
    assert not row.any() and not td[0].any()
    assert (td[1:] == before[1:]).all()


def copy_on_command(pipe, td):
    rows = [row.clone().zero_() for row in td.unbind(0)]
    stack = TensorDict.lazy_stack(rows, 0)
    work = {
        "stack": lambda: td.copy_(stack),
        "serial": lambda: [td.update_at_(row, i) for i, row in enumerate(rows)],
    }
    while (command := pipe.recv()) in work:
        pipe.send(timed(work[command])[1])
    pipe.send("done")


@pytest.mark.parametrize("backing", BACKINGS)
def test_a_child_copies_a_lazy_stack_at_once_and_row_by_row(backing):
    td = hold(a_b_done(100, 1), backing)
    best = {"stack": float("inf"), "serial": float("inf")}
    with child(copy_on_command, td) as ask:
        for command in list(best) * 10:
            for key in td.keys():  # noqa: SIM118
                td.fill_(key, 1)
            assert (td == 1).all()
            best[command] = min(best[command], ask(command))
            assert (td == 0).all()
        assert ask("stop") == "done"
    print(backing, best, "WARNING: the stack was slower" * (best["stack"] > best["serial"]))


def read_then_write_ones(pipe, td, index):
    torch.set_num_threads(1)
    pipe.recv()
    copy, took = timed(td[index].clone)
    assert (copy == td[index]).all()
    for leaf in copy.values():
        leaf.fill_(1)
    pipe.send(took)
    pipe.recv()
    sub = td._get_sub_tensordict(index)
    pipe.send(timed(lambda: sub.update_(copy))[1])


@pytest.mark.parametrize("backing", BACKINGS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bool])
@pytest.mark.parametrize("index", [0, slice(200)])
def test_a_child_clones_a_view_and_updates_the_sub_dict(backing, dtype, index):
    td = TensorDict({key: torch.randint(2, (10, 3, 8, 8)).mul(2).to(dtype) for key in "abc"}, [10])
    expected = td.clone()
    with child(read_then_write_ones, hold(td, backing), index) as ask:
        read_time = ask("read")
        assert (td == expected).all()
        write_time = ask("write")
    for leaf in expected.values():
        leaf[index] = 1
    assert (td == expected).all()
    print(f"{backing} {dtype} {index}: read {read_time:.1f} us, write {write_time:.1f} us")
