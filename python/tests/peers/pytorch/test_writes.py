"""A write in place reaches its target, is seen by autograd, and happens whole or not at all."""

import numpy as np
import pytest
import torch
from pytdict.torch import NonTensorData, NonTensorStack, TensorDict, lazy_stack


def dense(value=0.0, rows=(4,)):
    entries = {"a": torch.full((*rows, 2), value), "n": {"b": torch.full((*rows, 3), value)}}
    return TensorDict(entries, rows)


KINDS = {
    "heap": lambda path: dense(),
    "shared": lambda path: dense().share_memory_(),
    "directory": lambda path: dense().memmap_(path / "d"),
    "file": lambda path: dense().memmap_(path / "d.tdict"),
    "stack": lambda path: lazy_stack([dense(rows=()) for _ in range(4)]),
    "sub-dict": lambda path: dense(rows=(6,))._get_sub_tensordict(slice(1, 5)),
    "named": lambda path: dense().refine_names("env"),
}


@pytest.fixture(params=KINDS)
def td(request, tmp_path):
    return KINDS[request.param](tmp_path)


def misfit(rows=(4,), **options):
    """Its first leaf fits, and its last does not."""
    entries = {"a": torch.ones(*rows, 2, **options), "n": {"b": torch.ones(*rows, 7, **options)}}
    return TensorDict(entries, rows)


REFUSED = {
    "update_": lambda td, **how: td.update_(misfit(**how)),
    "copy_": lambda td, **how: td.copy_(misfit(**how)),
    "update": lambda td, **how: td.update(misfit(**how), inplace=True),
    "row": lambda td, **how: td.__setitem__(1, misfit((), **how)),
    "slice": lambda td, **how: td.__setitem__(slice(2), misfit((2,), **how)),
    "array": lambda td, **how: td.__setitem__(torch.tensor([3, 0]), misfit((2,), **how)),
    "mask": lambda td, **how: td.__setitem__(torch.arange(4) > 1, misfit((2,), **how)),
    "index out of range": lambda td, **how: td.__setitem__(torch.tensor([0, 9]), dense(1.0, (2,))),
    "number out of range": lambda td, **how: td.__setitem__(torch.tensor([0, 9]), 1.0),
    "set_at_": lambda td, **how: td.set_at_("a", torch.ones(2, 2, **how), torch.tensor([0, 9])),
    "update_at_": lambda td, **how: td.update_at_(misfit((), **how), 1),
    "apply_": lambda td, **how: td.apply_(lambda leaf: leaf + torch.ones(2, **how)),
    "python dict": lambda td, **how: td.update_(misfit(**how).to_dict()),
    "from a stack": lambda td, **how: td.update_(lazy_stack(misfit(**how).unbind(0))),
    "add_": lambda td, **how: td.add_(misfit(**how)),
    "lerp_": lambda td, **how: td.lerp_(misfit(**how), 0.5),
}


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("name", REFUSED)
def test_a_refused_write_has_changed_nothing(td, name, requires_grad):
    with pytest.raises((RuntimeError, IndexError, ValueError)):
        REFUSED[name](td, requires_grad=requires_grad)
    assert not td.any()


def test_a_default_device_changes_none_of_that(td):
    source = misfit()
    with torch.device("meta"), pytest.raises(RuntimeError):
        td.update_(source)
    assert not td.any()


def test_a_refused_write_adds_no_key_and_changes_no_text():
    td = dense().set("text", NonTensorData("old", batch_size=[4]))
    source = TensorDict({"new": torch.ones(()), "text": "new", **misfit(())}, [])
    with pytest.raises(RuntimeError):
        td[1] = source
    assert set(td.keys()) == {"a", "n", "text"} and td[1]["text"] == "old"


@pytest.mark.parametrize("write", [lambda td: td.mul_(0.5), lambda td: td.sqrt_()])
def test_arithmetic_that_one_dtype_refuses_changes_no_leaf(write):
    td = TensorDict(a=torch.full((2,), 4.0), b=torch.full((2,), 4))
    with pytest.raises(RuntimeError, match="cast"):
        write(td)
    assert (td == 4).all()


def test_a_read_only_leaf_stops_the_whole_write(tmp_path):
    dense().save(tmp_path / "d.tdict")
    td = dense().set("n", TensorDict.open(tmp_path / "d.tdict")["n"])
    for write in (td.update_, td.add_, lambda ones: td.__setitem__(0, ones[0])):
        with pytest.raises(RuntimeError, match="read-only"):
            write(dense(1.0))
    assert not td.any()


INDICES = {
    "list": [3, 0],
    "array": torch.tensor([3, 0]),
    "mask": torch.tensor([True, False, False, True]),
    "slice": slice(None, None, 3),
}
THROUGH = {
    "assignment": lambda td, index: td.__setitem__(index, dense(1.0, (2,))),
    "number": lambda td, index: td.__setitem__(index, 1.0),
    "update_at_": lambda td, index: td.update_at_(dense(1.0, (2,)), index),
    "sub-dict": lambda td, index: td._get_sub_tensordict(index).update_(dense(1.0, (2,))),
    "sub-dict's add_": lambda td, index: td._get_sub_tensordict(index).add_(1),
    "sub-dict's apply_": lambda td, index: td._get_sub_tensordict(index).apply_(lambda x: x + 1),
}


@pytest.mark.parametrize("index", INDICES)
@pytest.mark.parametrize("how", THROUGH)
def test_a_write_through_an_index_reaches_the_parent(td, how, index):
    chosen = INDICES[index]
    THROUGH[how](td, torch.tensor(chosen) if "sub" in how and index == "list" else chosen)
    assert td["a"][:, 0].tolist() == td["n", "b"][:, 2].tolist() == [1, 0, 0, 1]


@pytest.mark.parametrize("index", ["array", "mask", "slice"])
def test_zeroing_through_an_index_reaches_the_parent(td, index):
    td.update_(dense(1.0))._get_sub_tensordict(INDICES[index]).zero_()
    assert td["a"][:, 0].tolist() == td["n", "b"][:, 2].tolist() == [0, 1, 1, 0]


@pytest.mark.parametrize("index", INDICES)
def test_a_write_to_a_stack_goes_into_its_members_tensors(index):
    members = [dense(rows=()) for _ in range(4)]
    leaves = [member["a"] for member in members]
    lazy_stack(members)[INDICES[index]] = dense(1.0, (2,))
    assert [leaf[0] for leaf in leaves] == [1, 0, 0, 1]


def test_a_write_through_two_sub_dicts_reaches_a_nested_dict(td):
    inner = td._get_sub_tensordict(INDICES["array"])._get_sub_tensordict(slice(1))
    inner.update(dense(1.0, (1,)), inplace=True)
    assert td["a"][:, 0].tolist() == td["n", "b"][:, 2].tolist() == [0, 0, 0, 1]


def test_overlapping_rows_are_copied_as_if_through_a_temporary():
    td = TensorDict(a=torch.arange(4), b=torch.arange(4) * 10, batch_size=[4])
    td[1:] = td[:-1]
    td.update_({"a": td["b"], "b": td["a"]})
    assert (td["a"].tolist(), td["b"].tolist()) == ([0, 0, 10, 20], [0, 0, 1, 2])


@pytest.mark.parametrize("seven", [7.0, np.float32(7), torch.tensor(7), torch.tensor(7.0)])
def test_a_source_is_read_before_any_entry_is_written(seven):
    td = TensorDict({"obs": torch.ones(3), "next": {"obs": torch.zeros(3)}}, [3])
    td[0] = {"obs": td["next", "obs"][0], "next": {"obs": seven}}
    assert (td["obs"].tolist(), td["next", "obs"].tolist()) == ([0, 1, 1], [7, 0, 0])


OVERWRITES = {
    "row": lambda td: td.__setitem__(0, dense(5.0, ())),
    "rows": lambda td: td.__setitem__(torch.tensor([1, 2]), dense(5.0, (2,))),
    "update_": lambda td: td.update_(dense(5.0)),
    "through a row": lambda td: td[0].update_(dense(5.0, ())),
    "from a stack": lambda td: td.copy_(lazy_stack(dense(5.0).unbind(0))),
    "set_": lambda td: td.set_("a", torch.ones(4, 2)),
    "zero_": lambda td: td.zero_(),
    "add_": lambda td: td.add_(dense(5.0)),
}


@pytest.mark.parametrize("name", OVERWRITES)
@pytest.mark.parametrize("kind", ["heap", "shared", "directory", "file"])
def test_backward_notices_an_overwritten_leaf(kind, name, tmp_path):
    td, weight = KINDS[kind](tmp_path), torch.ones((), requires_grad=True)
    loss = (td["a"] * weight).sum()
    OVERWRITES[name](td)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_gradients_flow_through_row_writes_indexing_and_stacking(td):
    x = torch.ones(2, requires_grad=True)
    td[1] = TensorDict(a=x * 3)
    torch.stack([td[torch.tensor([1, 1, 2])], td[:3]])["a"].sum().backward()
    assert x.grad.tolist() == [9, 9]


def test_text_that_tensordict_shares_is_written_and_taken_back():
    td = dense().set("text", NonTensorStack(*"abcd")).share_memory_()
    td[0] = dense(1.0, ()).set("text", "new")
    with pytest.raises(RuntimeError):
        td[1] = TensorDict({"text": "lost", **misfit(())}, [])
    assert list(td["text"]) == ["new", "b", "c", "d"]


def test_a_non_tensor_entry_of_a_shared_dict_is_not_changed_in_one_process_alone():
    td = dense().set("text", NonTensorData("old", batch_size=[4])).share_memory_()
    td[0] = dense(1.0, ()).set("text", "old")
    with pytest.raises(RuntimeError):
        td[1] = dense(1.0, ()).set("text", "new")
    assert td["a"][:, 0].tolist() == [1, 0, 0, 0] and td[1]["text"] == "old"
