"""Strings and other JSON values in NumPy dicts."""

import copy
import json
import operator
import pickle
import tracemalloc

import numpy as np
import pytest
from pytdict import TensorDict, cat, lazy_stack, stack


def written_to_a_row(first, second):
    td = TensorDict({"s": first}, [2])
    td[1] = {"s": second}
    return td


JOINS = {
    "stack": lambda *values: stack([TensorDict(s=value) for value in values]),
    "lazy_stack": lambda *values: lazy_stack([TensorDict(s=value) for value in values]),
    "cat": lambda *values: cat([TensorDict({"s": value}, [1]) for value in values]),
    "list": lambda *values: TensorDict({"s": list(values)}, [2]),
    "index": lambda *values: TensorDict({"s": ["z", *values]}, [3])[[1, 2]],
    "where": lambda a, b: TensorDict({"s": a}, [2]).where([True, False], TensorDict({"s": b}, [2])),
    "row write": written_to_a_row,
}


@pytest.mark.parametrize("join", JOINS)
@pytest.mark.parametrize("values", [["a", "a"], ["a", "b"]])
def test_the_type_does_not_depend_on_the_values(join, values, tmp_path):
    td = JOINS[join](*values)
    kept = [td, td.clone(), td.contiguous(), pickle.loads(pickle.dumps(td))]
    kept.append(td.clone().share_memory_())
    for name in ("a.tdict", "a.tdz", "a.consolidated", "directory/"):
        td.save(f"{tmp_path}/{name}")
        kept.append(TensorDict.open(tmp_path / name))
    assert [it["s"] for it in kept] == [values] * len(kept)


def test_a_stack_of_one_gives_a_list():
    assert stack([TensorDict(s="a")])["s"] == lazy_stack([TensorDict(s="a")])["s"] == ["a"]


def test_a_list_that_is_not_one_value_per_element_is_refused():
    td = TensorDict({}, [3])
    with pytest.raises(RuntimeError, match="set_non_tensor"):
        td["classes"] = ["cat", "dog"]
    assert td.is_empty()
    assert td.set_non_tensor("classes", ["cat", "dog", "eel"])[0]["classes"] == [
        "cat",
        "dog",
        "eel",
    ]


VALUE = {"log": ["b", "a"], "inner": [{"k": 1}]}
CHANGES = [
    *(lambda v, n=name: getattr(v["log"], n)() for name in ("sort", "reverse", "clear", "pop")),
    *(lambda v, n=name: getattr(v["log"], n)("a") for name in ("append", "extend", "remove")),
    lambda v: v["log"].insert(0, "c"),
    lambda v: operator.setitem(v["log"], 0, "c"),
    lambda v: operator.delitem(v["log"], 0),
    lambda v: operator.iadd(v["log"], ["c"]),
    lambda v: operator.imul(v["log"], 2),
    lambda v: operator.setitem(v["inner"][0], "k", 2),
    lambda v: operator.delitem(v, "log"),
    lambda v: operator.ior(v, {"new": 1}),
    lambda v: v.update(new=1),
    lambda v: v.setdefault("new"),
    lambda v: v.pop("log"),
    lambda v: v.popitem(),
    lambda v: v.clear(),
]


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_a_returned_value_raises_unless_it_is_the_callers_own(change):
    td = TensorDict().set_non_tensor("v", VALUE)
    with pytest.raises(TypeError, match="would not reach"):
        change(td["v"])
    owned = [copy.deepcopy(td["v"]), pickle.loads(pickle.dumps(td["v"])), td.to_dict()["v"]]
    for value in (*owned, td.clone().pop("v")):
        change(value)
        assert value != VALUE
    assert json.dumps(td["v"]) == json.dumps(VALUE)


def test_a_long_list_is_decoded_once_and_follows_every_write():
    texts = [f"text {i}" for i in range(100)]
    td = TensorDict({"s": texts}, [100])
    assert td["s"] is td["s"]
    td[3:][0] = {"s": "through a view"}
    assert td["s"][3] == "through a view"
    td.set_("s", "all")
    assert td["s"] == ["all"] * 100
    other = TensorDict({"s": texts * 2}, [200])
    for part in (slice(100), slice(1, 101), slice(1, 200, 2)):
        assert td.update(other[part])["s"] == (texts * 2)[part]


@pytest.mark.parametrize("before", [[], [1], ["a"], [np.zeros(1)]])
def test_a_list_that_contains_itself_is_refused(before):
    loop = [*before]
    loop += [loop, loop]
    td = TensorDict({"x": np.zeros(3)})
    for call in (td.set, td.set_, td.set_non_tensor):
        with pytest.raises((ValueError, TypeError, RecursionError)):
            call("x", loop)
    assert td["x"].tolist() == [0, 0, 0]


@pytest.mark.parametrize("first", ["a string", 1])
def test_one_long_string_does_not_set_the_room_of_all(first, tmp_path):
    values = [first, "x" * 10_000, *(f"prompt {i}" for i in range(2000))]
    tracemalloc.start()
    td = TensorDict({"text": values}, [len(values)])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    td.save(tmp_path / "a.tdict")
    assert max(peak, (tmp_path / "a.tdict").stat().st_size) < 1 << 20
    assert TensorDict.open(tmp_path / "a.tdict")["text"] == values
