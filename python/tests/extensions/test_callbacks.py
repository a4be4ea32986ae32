"""A pool whose callbacks are compiled code."""

import ctypes
import signal
from pathlib import Path

import numpy as np
import pytest
from native import build
from pytdict import Pool, TensorDict, WorkerError
from pytdict.extension import load_library

FACTOR = ctypes.c_double(2)


@pytest.fixture(scope="module")
def native(built):
    return load_library(build(Path(__file__).with_name("callbacks.c"), built / "callbacks.so"))


@pytest.fixture
def td():
    return TensorDict({"x": np.zeros(2)}, [2]).share_memory_()


def capsule(pointer):
    kind = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
    return kind(("PyCapsule_New", ctypes.pythonapi))(pointer, None, None)


@pytest.mark.parametrize("wrap", [lambda function: function, capsule])
def test_all_three_hooks(native, td, wrap, capfd):
    hooks = {"init": wrap(native.start), "exit": wrap(native.stop)}
    with Pool(wrap(native.fill), td, workers=2, context=FACTOR, **hooks) as pool:
        assert pool.run(np.int8(10)) == [None, None]
    assert td["x"].tolist() == [20, 30]
    assert sorted(capfd.readouterr().out.splitlines()) == ["stopped with 2", "stopped with 3"]


@pytest.mark.parametrize(
    "context",
    [
        lambda: ctypes.pointer(FACTOR),
        lambda: ctypes.byref(FACTOR),
        lambda: ctypes.c_void_p(ctypes.addressof(FACTOR)),
        lambda: capsule(ctypes.addressof(FACTOR)),
        lambda: np.array([2.0]),
    ],
)
def test_contexts(native, td, context):
    with Pool(native.fill, td, workers=1, context=context()) as pool:
        pool.run(-(2**63))
    assert td["x"].tolist() == [-(2**64)] * 2


def test_a_python_callback_gets_the_context_as_it_is():
    with Pool(lambda task: task.context, workers=1, context={"level": 3}) as pool:
        assert pool.run() == [{"level": 3}]


def test_map(native):
    source, out = (TensorDict({"x": np.zeros(9)}, [9]) for _ in range(2))
    with Pool(native.fill, workers=2, context=FACTOR) as pool:
        pool.map(source, out, 4, chunk_rows=2)
    assert out["x"].tolist() == [8] * 9


def test_autograd_sees_the_writes(native):
    torch = pytest.importorskip("torch", reason="it needs PyTorch")
    from pytdict.torch import TensorDict

    td = TensorDict({"x": torch.ones(2)}, [2]).share_memory_()
    loss = (td["x"] * torch.ones(2, requires_grad=True)).sum()
    with Pool(native.fill, td, workers=2, context=FACTOR) as pool:
        pool.run(3)
    assert td["x"].tolist() == [6, 6]
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.parametrize("package", ["pytdict.torch", "tensordict"])
@pytest.mark.parametrize("mapped", [False, True])
def test_every_kind_of_torch_dict_comes_whole(native, package, mapped, tmp_path):
    torch = pytest.importorskip("torch", reason="it needs PyTorch")
    td = pytest.importorskip(package).TensorDict({"x": torch.zeros(4), "name": "text"}, [4])
    td = td.memmap_(tmp_path) if mapped else td.share_memory_()
    out = TensorDict({"x": np.zeros(2)}, [2])
    with Pool(native.fill, td, workers=2, init=native.start, context=FACTOR) as pool:
        pool.run(1)
        pool.map(out.clone(), out, 9)
    assert td["x"].tolist() == [2, 2, 3, 3] and out["x"].min() >= 18


def test_failures(native, td):
    with Pool(native.fill, td, workers=1, context=FACTOR) as pool:
        with pytest.raises(WorkerError, match="no command -2"):
            pool.run(-2)
        with pytest.raises(WorkerError) as caught:
            pool.run(-1)
        assert caught.value.signal == signal.SIGABRT
        pool.restart(0)
        for command in "text", 1.5, 2**63:
            with pytest.raises(TypeError, match="only 64-bit integers"):
                pool.run(command)
        pool.run(1)
    assert td["x"].tolist() == [2, 2]


def test_bad_construction(native):
    for kind, text, run, options in [
        (TypeError, "all native or all Python", native.fill, {"init": print}),
        (TypeError, "all native or all Python", print, {"exit": native.stop}),
        (TypeError, "context must be", native.fill, {"context": 2}),
        (ValueError, "NULL", ctypes.CFUNCTYPE(ctypes.c_int)(), {}),
        (WorkerError, "there is no factor", native.fill, {"init": native.start}),
    ]:
        with pytest.raises(kind, match=text):
            Pool(run, workers=1, **options)
