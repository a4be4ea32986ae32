"""Keys may come from a file, so what is printed of them gives no orders to a terminal."""

import numpy as np
from pytdict import TensorDict, lazy_stack


def test_control_characters_in_keys_are_escaped():
    td = TensorDict({"\x1b[2J": np.zeros(2), "é\n": {"\u202e": "text"}}, [2], names=["\a"])
    assert repr(td) == (
        r"TensorDict(batch_size=[2], fields={'\x1b[2J': f64[], 'é\n': {'\u202e': str}})"
    )


def test_so_are_those_that_only_some_members_have():
    stack = lazy_stack([TensorDict({"\r": np.zeros(1)}), TensorDict()])
    assert r"0: {'\r': f64[1]}" in repr(stack) and "\r" not in repr(stack)
