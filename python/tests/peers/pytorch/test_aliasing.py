"""Tensors alias one another, here and in other processes, as they do in PyTorch."""

import multiprocessing
import os
from pathlib import Path

import pytdict
import pytest
import tensordict
import torch
from processes import PATIENCE, descriptor_count, unique_name
from pytdict._torch.moves import sharing
from pytdict.torch import TensorDict, lazy_stack
from torch.fx.experimental.proxy_tensor import make_fx


@pytest.fixture(params=["swapping", "as in torch 2.11"])
def either_way(request, monkeypatch):
    if request.param == "as in torch 2.11":
        monkeypatch.setattr(sharing, "CAN_SWAP", False)
    elif not sharing.CAN_SWAP:
        pytest.skip("this PyTorch cannot give a storage other memory")


def in_forked_child(work):
    if (pid := os.fork()) == 0:
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(pid, 0)[1] == 0


def add_to_each(connection):
    while (value := connection.recv()) is not None:
        with torch.no_grad():
            value.add_(1)
        connection.send(type(value).__name__)


@pytest.fixture(scope="module")
def add_elsewhere():
    """Sends a value to a process that has nothing of this one's, which adds 1 in place."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=add_to_each, args=(theirs,))
    process.start()
    theirs.close()

    def send(value):
        ours.send(value)
        assert ours.poll(4 * PATIENCE) and ours.recv() == type(value).__name__

    yield send
    ours.send(None)
    process.join()


def test_a_leaf_is_the_tensor_that_was_bound():
    tensor = torch.zeros(2)
    td = TensorDict(a=tensor, batch_size=[2])
    td["b", "c"] = tensor
    assert td["a"] is td["b", "c"] is td.get("a") is td.to_dict()["a"] is tensor
    assert td.share_memory_()["a"] is tensor


def test_everything_over_a_storage_follows_it_into_shared_memory(either_way):
    model, whole = torch.nn.Linear(2, 2), torch.zeros(3, 4)
    td = TensorDict.from_module(model).update({"a": whole, "tied": whole, "part": whole[1:, ::2]})
    td["alone"] = torch.zeros(2)
    view, data, earlier = whole[2], model.weight.data, td.select("a").apply(torch.t)
    td.share_memory_()
    in_forked_child(lambda: td.data.apply_(lambda leaf: leaf.fill_(5)))
    for tensor in (model.weight, model.bias, data, whole, view, earlier["a"], *td.values()):
        assert tensor.is_shared() and (tensor == 5).all()
    whole.fill_(6)
    assert (td["part"] == 6).all() and (td["tied"] == 6).all() and (view == 6).all()


def test_an_optimizer_goes_on_training_shared_weights(either_way):
    model = torch.nn.Linear(2, 1, bias=False)
    optimizer, before = torch.optim.SGD(model.parameters(), 1), model.weight.detach().clone()
    loss = model(torch.ones(2)).sum()
    weights = TensorDict.from_module(model).share_memory_()
    loss.backward()
    optimizer.step()
    assert torch.equal(weights["weight"], before - 1)


def test_sharing_a_bound_tensor_takes_the_dict_along(either_way):
    tensor = torch.ones(1 << 24)  # large enough that freeing it would unmap it
    td = TensorDict(a=tensor[1:], batch_size=[len(tensor) - 1])
    td[0] = td[1]
    tensor.share_memory_().zero_()
    assert not td.clone()["a"].any() and td["a"].is_shared()


def test_a_tensor_that_is_shared_already_stays_where_it_is(either_way, tmp_path):
    by_torch = torch.zeros(2).share_memory_()
    by_us = TensorDict(a=torch.zeros(2)).share_memory_()["a"]
    before = by_torch.data_ptr(), by_us.data_ptr()
    td = TensorDict(a=by_torch, b=by_us, c=torch.zeros(2)).share_memory_()
    by_us.share_memory_()
    assert (td["a"].data_ptr(), td["b"].data_ptr()) == before and td["c"].is_shared()


def test_an_array_of_a_shared_numpy_dict_stays_there_too():
    array = pytdict.TensorDict({"a": torch.zeros(2)}).share_memory_()["a"]
    TensorDict(x=array).share_memory_()["x"].fill_(1)
    assert array.all()


def segment_count():
    return Path("/proc/self/maps").read_text().count("/dev/shm/")


@pytest.mark.parametrize("stacked", [False, True])
def test_900_leaves_take_one_segment_and_one_descriptor(either_way, stacked, add_elsewhere):
    rows = [TensorDict({f"k{n}": torch.zeros(3) for n in range(9)}) for _ in range(100)]
    td = lazy_stack(rows) if stacked else TensorDict({str(n): it for n, it in enumerate(rows)})
    descriptors, segments = descriptor_count(), segment_count()
    td.share_memory_()
    assert (descriptor_count() - descriptors, segment_count() - segments) == (1, 1)
    add_elsewhere(td)
    assert rows[99]["k8"].tolist() == [1, 1, 1]


PARTS = {
    "dict": lambda td: td,
    "rows": lambda td: td[1:],
    "row": lambda td: td[2],
    "leaf": lambda td: td["n", "a"],
    "view of a leaf": lambda td: td["n", "a"][2:].T,
    "stack": lambda td: lazy_stack([td[0], td[2]]),
    "sub-dict": lambda td: td._get_sub_tensordict(2),
    "in tensordict's class": lambda td: tensordict.TensorDict(a=td["n", "a"]),
}
BACKINGS = {
    "shared": lambda td, path: td.share_memory_(),
    "directory": lambda td, path: td.memmap_(path / "d"),
    "loaded": lambda td, path: TensorDict.load_memmap(td.memmap(path / "d").saved_path),
    "file": lambda td, path: td.memmap_(path / "d.tdict"),
    "nameless file": lambda td, path: td.memmap_(),
    "heap": lambda td, path: td,
}


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("backing", BACKINGS)
def test_what_is_sent_to_another_process_aliases(backing, part, add_elsewhere, tmp_path):
    td = BACKINGS[backing](TensorDict({"n": {"a": torch.zeros(3, 2)}}, [3]), tmp_path)
    add_elsewhere(PARTS[part](td))
    assert td["n", "a"][2].tolist() == [1, 1]


def test_a_view_from_before_sharing_aliases_elsewhere_too(either_way, add_elsewhere):
    td = TensorDict(a=torch.zeros(3))
    view = td["a"][1:]
    td.share_memory_()
    add_elsewhere(view)
    assert td["a"].tolist() == [0, 1, 1]


def test_a_named_dict_is_attached_with_its_keys(either_way):
    name, obs = unique_name(), torch.zeros(3, 2)
    td = TensorDict({"obs": obs, "next": {"done": torch.zeros(3)}, "task": "reach"}, [3])
    td.share_memory_(name)
    other = TensorDict.attach(name)
    other[1] = {"obs": torch.ones(2)}
    assert obs.sum() == 2 and other["task"] == "reach" and other.is_shared()


def test_a_name_is_refused_if_some_tensor_could_not_follow():
    whole = torch.zeros(4)
    td = TensorDict(a=whole[:2], b=torch.zeros(2))
    with pytest.raises(RuntimeError, match="clone"):
        td.share_memory_(unique_name())
    assert not td.is_shared() and not whole.is_shared() and not td["b"].is_shared()


def under(mode):
    return lambda row: mode()(lambda: row["a"])()


@pytest.mark.parametrize(
    "read",
    [
        under(torch.no_grad),
        under(torch.inference_mode),
        lambda row: torch.func.grad(lambda x: (row["a"] * x).sum())(torch.ones(2)),
        lambda row: make_fx(lambda x: row["a"] * x)(torch.ones(2)),
    ],
)
def test_a_row_is_the_same_in_whichever_mode_it_is_first_read(read):
    td = TensorDict(a=torch.zeros(3), batch_size=[3]).share_memory_()
    row, x = td[:2], torch.ones(3, requires_grad=True)
    read(row)
    assert row["a"].numpy().tolist() == [0, 0]
    td["a"].copy_(x)
    row["a"].sum().backward()
    assert x.grad.tolist() == [1, 1, 0]


def test_a_row_of_a_shared_dict_keeps_its_leaves_when_the_parent_gets_others():
    td = TensorDict({"a": torch.arange(3), "n": {"b": torch.arange(3)}}, [3]).share_memory_()
    row = td[1]
    td.unlock_().update({"a": torch.zeros(3), "n": {"b": torch.zeros(3)}})
    assert (row["a"], row["n", "b"]) == (1, 1)
