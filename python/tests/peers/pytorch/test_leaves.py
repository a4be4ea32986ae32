"""Torch tensors in and out, read-only ones included."""

import copy
import gc
import mmap
import pickle
import warnings
import weakref
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytdict
import pytest
import torch
from pytdict.torch import Board, TensorDict

DTYPES = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
DTYPES += ["bool", "float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2"]
DTYPES += ["complex32", "complex64", "complex128"]


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", DTYPES)
def test_tensors_cross_both_ways_without_a_copy(dtype):
    given = torch.ones(4, 6, dtype=getattr(torch, dtype))[1:, ::2].T
    td = TensorDict({"a": given}, [3])
    leaf = td["a"]
    assert type(leaf) is torch.Tensor
    assert (leaf.dtype, leaf.stride(), leaf.data_ptr()) == (
        given.dtype,
        given.stride(),
        given.data_ptr(),
    )
    loaded = pickle.loads(pickle.dumps(td, 5))
    assert loaded["a"].dtype == given.dtype and loaded.equals(td)


def test_the_backends_share_leaves():
    array = np.zeros((3, 2), np.float32)
    td = TensorDict({"a": array, "n": pytdict.TensorDict({"b": array}, [3])}, [3])
    td["n", "b"][1] = 5
    assert isinstance(td["n"], TensorDict) and td["a"][1, 0] == array[1, 0] == 5
    assert np.shares_memory(pytdict.from_tensordict(td)["a"], array)
    assert np.shares_memory(td.numpy()["a"], array)


def test_bfloat16_in_numpy_goes_by_ml_dtypes():
    ml_dtypes = pytest.importorskip("ml_dtypes")
    td = pytdict.TensorDict({"a": torch.full((2,), 1.5, dtype=torch.bfloat16)})
    assert td["a"].dtype == ml_dtypes.bfloat16 and td["a"].tolist() == [1.5, 1.5]
    assert TensorDict({"a": td["a"]})["a"].dtype == torch.bfloat16


def test_storage_lives_exactly_as_long_as_it_is_used():
    array = np.arange(4.0)
    alive = weakref.ref(array)
    leaf = TensorDict({"a": torch.from_numpy(array)}, [4])[1:]["a"]
    del array
    gc.collect()
    assert alive() is not None and leaf.tolist() == [1, 2, 3]
    del leaf
    assert alive() is None


def test_a_numpy_dict_refuses_a_tensor_that_requires_grad():
    with pytest.raises(RuntimeError, match="requires grad.*detach"):
        pytdict.TensorDict({"a": torch.ones(2, requires_grad=True)})


def test_a_tensor_cannot_move_from_under_a_numpy_dict():
    tensor = torch.ones(1 << 24)  # large enough that freeing it would unmap it
    td = pytdict.TensorDict({"a": tensor})
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.resize_(1 << 25)
    for share in (tensor.share_memory_, TensorDict(a=tensor).share_memory_):
        with pytest.raises(RuntimeError, match="cannot move to shared memory"):
            share()
    assert td["a"].all()
    del td
    assert tensor.share_memory_().is_shared()


@pytest.fixture(params=["directory", "one.tdict", "one.safetensors", "one.lz4", "board"])
def read_only(request, tmp_path):
    """A function that opens the same read-only dict of ones anew."""
    td = TensorDict({"a": torch.ones(3, 2)}, [3])
    if request.param == "board":
        board = Board(td)
        return lambda: board.latest()[0]
    td.save(tmp_path / request.param)
    return lambda: TensorDict.open(tmp_path / request.param)


WRITES = [
    lambda x: x.zero_(),
    lambda x: x.__setitem__(0, 2),
    lambda x: x.__iadd__(1),
    lambda x: x[1:].T.reshape(2, 2).zero_(),
    lambda x: x.unbind(0)[0].zero_(),
    lambda x: next(iter(x)).zero_(),
    lambda x: x.data.zero_(),
    lambda x: x.detach().copy_(torch.zeros(2)),
    lambda x: torch.zeros(3, 2, out=x),
    lambda x: torch._foreach_zero_([x]),
    lambda x: torch.nn.functional.dropout(x, 1, inplace=True),
    lambda x: torch.nn.init.uniform_(x),
    lambda x: x.numpy().fill(0),
    lambda x: np.asarray(x).fill(0),
    lambda x: TensorDict({"b": x}).zero_(),
]


def test_a_read_only_leaf_refuses_writes(read_only):
    td = read_only()
    for write in WRITES:
        with pytest.raises((RuntimeError, ValueError), match="read-only"):
            write(td["a"])
    assert (td["a"] == 1).all()


def test_a_read_only_leaf_computes_like_any_other(read_only):
    leaf = read_only()["a"]
    for result in (
        leaf * 1,
        leaf.clone(),
        leaf[[0, 1, 2]],
        copy.deepcopy(leaf),
        pickle.loads(pickle.dumps(leaf)),
    ):
        assert type(result) is torch.Tensor and result.add_(1).sum() == 12
    model = torch.nn.Linear(2, 3)
    model(leaf).sum().backward()
    assert (model.weight.grad == 3).all()
    model.load_state_dict({"weight": leaf, "bias": leaf[:, 0]})
    assert model(leaf).sum() == 27
    assert "1." in repr(leaf) and f"{leaf[0, 0]:.2f}" == "1.00"
    assert (torch.zeros(3, 2).add_(leaf) == 1).all()


def test_a_parameter_is_read_only_while_it_has_such_a_leaf(read_only):
    td = read_only()
    weight = torch.nn.Parameter(torch.zeros(1))
    assert torch._has_compatible_shallow_copy_type(weight, td["a"])
    assert type(weight) is torch.nn.Parameter
    weight.data = td["a"]
    weight.sum().backward()
    step = torch.optim.SGD([weight], lr=1).step
    with pytest.raises(RuntimeError, match="read-only"):
        step()
    assert isinstance(weight, torch.nn.Parameter) and weight.data_ptr() == td["a"].data_ptr()
    assert type(copy.deepcopy(weight)) is torch.nn.Parameter
    sent = ForkingPickler.loads(ForkingPickler.dumps(weight))
    assert isinstance(sent, torch.nn.Parameter) and sent.requires_grad and sent.equal(weight)
    weight.data = td["a"].clone()
    step()
    assert type(weight) is torch.nn.Parameter and (weight == 0).all() and (td["a"] == 1).all()


def test_a_write_that_gets_past_does_no_harm(read_only):
    read_only()["a"].as_subclass(torch.Tensor).zero_()
    assert read_only().clone().all()


@pytest.mark.parametrize("path", ["directory", "one.tdict"])
def test_numpy_leaves_are_safe_in_torch_too(path, tmp_path):
    pytdict.TensorDict({"a": np.ones(3)}).save(tmp_path / path)
    with warnings.catch_warnings(action="ignore"):
        torch.from_numpy(pytdict.TensorDict.open(tmp_path / path)["a"]).zero_()
    torch.from_dlpack(pytdict.TensorDict.open(tmp_path / path)["a"]).zero_()
    assert TensorDict.open(tmp_path / path).all()


def test_an_array_over_protected_memory_is_bound_as_a_copy():
    mapped = mmap.mmap(-1, 8, prot=mmap.PROT_READ)
    assert TensorDict({"a": np.frombuffer(mapped, np.float32)}).add_(1).all()


def test_a_read_only_leaf_is_no_copy(tmp_path):
    writer = TensorDict({"a": torch.ones(3)}).memmap_(tmp_path / "d")
    leaf = TensorDict.open(tmp_path / "d")["a"]
    writer.fill_("a", 7)
    assert leaf.tolist() == [7, 7, 7]


@pytest.mark.parametrize(
    ("kind", "convert"),
    [
        (pytdict.TensorDict, torch.as_tensor),
        (pytdict.TensorDict, torch.from_dlpack),
        (pytdict.TensorDict, lambda leaf: torch.as_tensor(leaf).numpy()),
        (pytdict.TensorDict, np.from_dlpack),
        (TensorDict, lambda leaf: leaf.numpy()),
    ],
)
def test_rebinding_through_the_other_library_keeps_no_earlier_array(kind, convert):
    given = np.arange(5.0)
    td, earlier = kind({"a": given[1:]}, [4]), []
    for _ in range(20):
        leaf = td["a"]
        td["a"] = value = convert(leaf)
        earlier += [weakref.ref(leaf), weakref.ref(value)]
    gc.collect()
    assert sum(ref() is not None for ref in earlier) <= 4
    td["a"] += 1
    assert given.tolist() == [0, 2, 3, 4, 5]
