"""Writes that tensordict makes with a look at the whole dict cost only what they reach."""

import torch
from pytdict.torch import TensorDict, lazy_stack
from scaling import calls_that_grow

CALLS = """
lazy[5] = row
lazy[5] = {'n': {'x': z}}
lazy.set_at_(('n', 'x'), z, 5)
lazy.tensordicts[5]
lazy_row['x'] = z
lazy_row.set_('x', z)
lazy_row.update_(row)
lazy_row.zero_()
nested.set_(('k5', 'x'), z)
nested.update_({('k5', 'x'): z})
nested[1] = {('k5', 'x'): z[0]}
""".strip().splitlines()


def test_small_calls_touch_no_more_of_a_large_dict():
    assert calls_that_grow(CALLS, "import pytdict.torch as package; from torch import zeros") == []


def test_those_writes_reach_only_their_member():
    stack = lazy_stack([TensorDict({"x": 0.0, "n": {"x": 0.0, "y": 0.0}}) for _ in range(3)])
    stack[-1] = {("n", "x"): torch.tensor(1.0), ("n", "y"): torch.tensor(2.0)}
    stack.set_at_("x", torch.tensor(3.0), 0)
    stack._get_sub_tensordict(1)["n", "y"] = torch.tensor(4.0)
    assert stack.to_dict(convert_tensors=True) == {
        "x": [3, 0, 0],
        "n": {"x": [0, 0, 1], "y": [0, 4, 2]},
    }
