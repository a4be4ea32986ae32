"""Corners that the differential test does not reach with its own seeds."""

import numpy as np
import pytest
from pytdict import TensorDict, lazy_stack


def test_update_in_place_compares_batch_sizes_even_with_no_leaves():
    with pytest.raises(RuntimeError, match=r"batch size \[5\] is not \[3\]"):
        TensorDict({"a": np.ones(3)}, [3]).update(TensorDict({}, [5]), inplace=True)


def test_a_sub_dict_with_a_nested_stack_can_be_flattened():
    members = [TensorDict({"a": np.arange(3) * i}, [3]) for i in (1, 2)]
    td = TensorDict({"n": lazy_stack(members, 1)}, [3])
    assert td._get_sub_tensordict(2).flatten_keys()["n.a"].tolist() == [2, 4]


def test_only_an_index_without_bounds_gives_the_dict_itself():
    td = TensorDict({"a": np.ones((3, 2))}, [3, 2])
    assert all(same is td for same in (td[:], td[:, :], td[...], td[..., :], td[()]))
    for view in td[0:], td[::1], td[:, 0:]:
        view["b"] = view["a"]
        assert "b" not in td


def pair(value=0.0):
    return TensorDict({"a": np.full(2, value), "n": {"x": np.full(2, value)}}, [2])


def uneven(value=0.0):
    """Only its first member has "e"."""
    return lazy_stack([pair(value).set("e", np.full(2, value)), pair(value)])


@pytest.mark.parametrize("nest", [lambda td: td, lambda td: TensorDict({"s": td}, [2])])
def test_update_in_place_reaches_keys_that_only_some_members_have(nest):
    even = lazy_stack([pair(), pair()])
    nest(even).update(nest(uneven(3.0)), inplace=True)
    assert even[0]["e"].tolist() == even[1]["a"].tolist() == [3, 3] and "e" not in even[1]
    stack = uneven()
    leaf = stack[0]["e"]
    nest(stack).update(nest(TensorDict({"e": np.full((2, 2), 7.0)}, [2, 2])), inplace=True)
    assert leaf.tolist() == stack[1]["e"].tolist() == [7, 7]


def test_exclude_in_place_reaches_keys_that_only_some_members_have():
    inner = uneven()
    TensorDict({"s": inner}, [2]).exclude(("s", "e"), inplace=True)
    assert "e" not in inner[0]
    assert "e" not in lazy_stack([uneven(), uneven()]).exclude("e", inplace=True)[0][0]


def test_a_default_in_arithmetic_drops_no_entry():
    total = uneven(1.0).add(uneven(2.0).set("z", np.ones((2, 2))), default=10)
    assert total[0]["e"].tolist() == [3, 3] and total[1]["z"].tolist() == [11, 11]
    left, right = pair(1.0).set("name", "left"), pair(2.0).exclude("n").set("name", "right")
    assert left.sub(right, default=5).to_dict()["name"] == "left"
    assert left.sub(right, default=5)["n", "x"].tolist() == [-4, -4]
    assert left.sub(right, default="intersection").keys(True, True) == {"a"}


def test_reductions_heed_reduce_and_keepdim():
    td = TensorDict({"a": np.array([[1, 2], [3, 4]]), "b": np.array([[5, 6], [7, 8]])}, [2])
    assert td.sum(0, reduce=True).tolist() == [16, 20]
    assert td.sum(0, True, reduce=True).tolist() == [[16, 20]]
    assert td.mean("feature", reduce=True).tolist() == [3.5, 5.5]
    assert td.sum(keepdim=True)["a"].tolist() == [[10]] and td.sum(keepdim=True).shape == (1,)
    with pytest.raises(TypeError, match="feature"):
        td.sum("feature", True)
    with pytest.raises(RuntimeError, match="only some members"):
        uneven().sum(0, reduce=True)


def test_keywords_are_not_ignored():
    td = pair()
    assert "c" in td.update(td, c=np.ones(2))
    assert uneven().empty(names=["q", "w"]).names == ["q", "w"]
    with pytest.raises(TypeError, match="list of keys"):
        td.update_(pair(1.0), keys_to_update="a")
    with pytest.raises(ValueError, match="not on ram"):
        td.apply_(np.negative, device="ram")


@pytest.mark.parametrize("stacked", [False, True])
def test_apply_in_place_keeps_the_keys_that_a_nested_call_adds(stacked):
    rows = [TensorDict({"n": {"b": np.array(1.0)}}, []) for _ in range(2)]
    td = lazy_stack(rows) if stacked else lazy_stack(rows).contiguous()
    first = td[0]["n", "b"]
    td.apply_(lambda n: {"b": n["b"] + 1, "c": n["b"] * 5}, call_on_nested=True)
    assert (first, td["n", "c"].tolist()) == (2, [5, 5])


def test_apply_in_place_keeps_the_keys_that_are_added_to_a_copied_argument():
    td = TensorDict({"n": {"b": np.ones(2)}}, [2])
    rows = td._get_sub_tensordict([1])
    rows.apply_(lambda n: n.__setitem__("c", n["b"] * 5), call_on_nested=True)
    assert td["n", "c"].tolist() == [0, 5]


@pytest.mark.parametrize("extra", [{}, {"only here": np.array(0.0)}])
def test_a_locked_member_under_a_sub_dict_refuses_the_whole_update(extra):
    members = [TensorDict({"a": np.array(0.0)} | more, []) for more in (extra, {})]
    rows = lazy_stack([members[0], members[1].lock_()])._get_sub_tensordict(slice(0, 2))
    with pytest.raises(RuntimeError, match="locked"):
        rows.update({"a": np.ones(2), "new": np.ones(2)}, inplace=True)
    assert rows["a"].tolist() == [0, 0] and "new" not in members[0]


def test_new_leaves_that_cannot_be_joined_refuse_the_whole_update():
    td = TensorDict({"n": {"a": np.zeros(2)}}, [2])
    ragged = lazy_stack([TensorDict({"a": np.array(1.0), "c": np.ones(n)}, []) for n in (1, 3)])
    with pytest.raises(RuntimeError, match="joined"):
        td.update(TensorDict({"n": ragged}, [2]), inplace=True)
    assert td["n", "a"].tolist() == [0, 0]


def test_later_leaves_go_to_the_device():
    assert TensorDict({"s": "x"}, [2], device="ram").set("a", np.ones(2)).device == "ram"
    td = pair().to("ram").create_nested("m")
    td["m"]["a"] = np.ones(2)
    assert td.device == "ram"


@pytest.mark.parametrize("base", [TensorDict, type(lazy_stack([TensorDict()]))])
def test_a_subclass_that_is_never_initialised_is_empty(base):
    blank = type("Batch", (base,), {"__init__": lambda self: None})()
    assert blank.flatten_keys().is_empty()
    assert TensorDict().update(blank).is_empty()
    blank["a"] = np.zeros(2)
    with pytest.raises(RuntimeError, match="once it is in use"):
        TensorDict.__init__(blank)
    assert list(blank.keys()) == ["a"]


def test_update_in_place_writes_nothing_if_a_new_key_of_a_sub_dict_is_refused():
    parent = TensorDict({"a": np.zeros(4)}, [4])
    ragged = lazy_stack(
        [TensorDict({"b": np.ones(2), "c": 1}, []), TensorDict({"b": np.ones(3)}, [])]
    )
    source = TensorDict({"a": np.ones(2), "new": ragged}, [2])
    with pytest.raises(RuntimeError, match="feature dims"):
        parent._get_sub_tensordict(slice(0, 2)).update(source, inplace=True)
    assert list(parent.keys()) == ["a"] and not parent["a"].any()
