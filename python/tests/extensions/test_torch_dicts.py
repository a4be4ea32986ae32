"""Torch dicts cross into each kind of extension."""

import gc
import weakref

import pytest
from pytdict.extension import borrow

torch = pytest.importorskip("torch", reason="it needs PyTorch")
tensordict = pytest.importorskip("tensordict", reason="it needs tensordict")
from pytdict.torch import TensorDict  # noqa: E402


@tensordict.tensorclass
class Step:
    x: torch.Tensor


def ramp(kind=TensorDict):
    return kind(x=torch.arange(4.0), batch_size=[4])


def loss_that_saved(leaf):
    return (torch.ones_like(leaf, requires_grad=True) * leaf).sum()


@pytest.mark.parametrize("kind", [TensorDict, tensordict.TensorDict, Step])
def test_it_writes_the_tensors_and_autograd_notices(extension, kind):
    td = ramp(kind)
    leaf = td.get("x")
    loss = loss_that_saved(leaf)
    extension.scale(td[1:], 2)
    assert td.get("x") is leaf and leaf.tolist() == [0, 2, 4, 6]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_reading_leaves_autograd_alone(extension):
    td = TensorDict(x=torch.arange(4.0, requires_grad=True), batch_size=[4])
    loss = (td["x"] ** 2).sum()
    assert extension.last(td) == 3
    loss.backward()
    assert td["x"].grad.tolist() == [0, 2, 4, 6]


def test_inference_tensors_are_written(extension):
    with torch.inference_mode():
        td = ramp()
        extension.scale(td, 2)
    assert td["x"][3] == 6


def test_memory_that_c_has_kept_cannot_move(extension):
    td = ramp()
    kept = extension.keep(td)
    with pytest.raises(RuntimeError, match="cannot move"):
        td["x"].share_memory_()
    del kept
    assert extension.last(td) == 3
    extension.scale(td.share_memory_(), 2)
    assert td["x"].is_shared() and td["x"][3] == 6


def test_a_failed_call_ends_the_loan(extension):
    td = ramp()
    with pytest.raises(RuntimeError, match="locked") as failure:
        extension.add_key(td)
    td.share_memory_()
    del failure
    alive = weakref.ref(td["x"])
    del td
    gc.collect()
    assert alive() is None


def test_a_leaf_that_the_library_cannot_have_is_named(extension):
    td = ramp().set("sparse", torch.eye(4).to_sparse())
    with pytest.raises(TypeError, match="key 'sparse'"):
        extension.scale(td, 2)
    assert td["x"][3] == 3


def test_a_dict_made_in_c_becomes_a_torch_dict_without_a_copy(extension):
    made = extension.zeros(2)
    TensorDict.from_tensordict(made)["x"] += 5
    assert extension.last(made) == 5


def test_read_only_leaves_stay_so(in_pybind11, tmp_path):
    ramp().save(tmp_path / "ramp.tdict")
    td = TensorDict.open(tmp_path / "ramp.tdict", "r")
    assert in_pybind11.last(td) == 3
    with pytest.raises(RuntimeError, match="read-only"):
        in_pybind11.scale(td, 2)


def test_strings_are_copied_back(library):
    td = ramp().set("label", "old")
    with borrow(td) as pointer:
        library.relabel(pointer, b"new")
        td["added", "meanwhile"] = td["x"]
    assert td[0]["label"] == "new"


def test_autograd_notices_a_write_to_a_leaf_that_has_left_the_dict(library):
    td = ramp()
    with pytest.raises(KeyboardInterrupt), borrow(td):
        loss = loss_that_saved(td.pop("x"))
        raise KeyboardInterrupt
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_memory_may_move_as_soon_as_c_has_released_it(library):
    td = ramp()
    with borrow(td) as pointer:
        retained = library.tdict_retain(pointer)
    library.tdict_release(retained)
    assert td["x"].share_memory_().is_shared()
