"""A small call costs what it reaches, however large the rest of the dict is."""

import pytest
from pytdict import TensorDict, lazy_stack
from scaling import calls_that_grow

CALLS = """
lazy[5] = row
lazy[5:7] = {'n': {'x': z}}
lazy.update_at_(row, [5, 6])
lazy.set_at_(('n', 'x'), z, 5)
lazy.get_at('x', 5)
lazy.tensordicts[5], len(lazy.tensordicts)
lazy_row['x'] = z
lazy_row.zero_()
wide.is_empty(), len(wide.keys())
wide['new'] = z; wide.popitem()
nested.is_empty()
nested['new'] = z; nested.popitem()
nested.set_(('k5', 'x'), z)
nested.set_at_(('k5', 'x'), 1, 2)
nested.fill_('k5', 1)
nested.update_({'k5': {'x': z}})
nested.update({'k5': {'x': z}}, inplace=True)
nested[1] = {('k5', 'x'): 3}
""".strip().splitlines()


def test_small_calls_touch_no_more_of_a_large_dict():
    # After the move, any leaf may be on a device.
    set_up = "import pytdict as package; from numpy import zeros; "
    set_up += "package.TensorDict({'a': zeros(1)}).to('ram')"
    assert calls_that_grow([*CALLS, "nested.bytes()"], set_up) == ["nested.bytes()"]


def test_keys_are_found_after_many_were_added_and_popped():
    td = TensorDict(dict.fromkeys("abcdefghijkl", 0))
    for i in range(200):
        td[f"k{i}"], td["last"] = i, -i
        assert [td.popitem(), td.popitem()] == [("last", -i), (f"k{i}", i)]
        assert f"k{i}" not in td.copy().set("other", 1)
    assert [td.popitem()[0] for _ in range(len(td.keys()))] == list("lkjihgfedcba")
    with pytest.raises(KeyError, match="empty"):
        td.popitem()


def test_a_dict_is_empty_without_a_value_that_every_member_has():
    assert TensorDict({"n": {"m": {}}}).is_empty()
    assert not TensorDict({"e": {}, "n": {"text": "t"}}).is_empty()
    assert TensorDict({"s": lazy_stack([{"a": 1}, {"b": 1}])}).is_empty()
    assert not TensorDict({"s": lazy_stack([{"a": 1}, {"a": 1}])}).is_empty()


def test_the_members_of_a_stack_are_live():
    first, second, third = (TensorDict({"x": i}) for i in range(3))
    stack = lazy_stack([first, first])
    members = stack.tensordicts
    members[-1] = second
    members.append(third)
    assert members[1] is second and members[::2] == [first, third]
    assert stack["x"].tolist() == [0, 1, 2]
    with pytest.raises(RuntimeError, match="cannot replace a member"):
        members[0] = TensorDict({"x": [1]}, [1])
    with pytest.raises(IndexError):
        members[3]
    stack.lock_()
    with pytest.raises(RuntimeError, match="locked"):
        members[0] = third
