"""Writes convert as PyTorch does, and lose no value where it would refuse."""

import numpy as np
import pytest
from pytdict import TensorDict, lazy_stack

WRITES = {
    "rows": lambda td, index, x: td.__setitem__(index, {"new": x, "a": x}),
    "set_at_": lambda td, index, x: td.set_at_("a", x, index),
    "update_at_": lambda td, index, x: td.update_at_({"a": x}, index),
    "sub-dict": lambda td, index, x: td._get_sub_tensordict(index).set_("a", x),
}


def counts():
    return TensorDict({"a": np.zeros(3, np.uint8)}, [3])


@pytest.mark.parametrize("write", WRITES.values(), ids=list(WRITES))
@pytest.mark.parametrize("index", [[0, 2], np.array([True, False, True])], ids=["array", "mask"])
def test_an_index_array_takes_only_values_that_fit(write, index):
    td = counts()
    for values, lost in ([1, 0.5], "0.5"), ([1, 300], "300"):
        with pytest.raises(RuntimeError, match=f"'a'.*uint8 cannot hold {lost}"):
            write(td, index, np.array(values))
    assert td.to_dict(convert_tensors=True) == {"a": [0, 0, 0]}
    write(td, index, np.array([1.0, 2.0]))
    write(td, slice(1, 2), np.array([7.5]))
    assert td["a"].tolist() == [1, 7, 2]


@pytest.mark.parametrize("number", [300, 300.5, float("nan")])
def test_a_python_number_must_be_in_range(number):
    td = counts()
    for write in (
        lambda: td.set_at_("a", number, 0),
        lambda: td.set_at_("a", number, [0, 1]),
        lambda: td[0].set_("a", number),
        lambda: lazy_stack([td]).set_at_("a", number, 0),
    ):
        with pytest.raises(RuntimeError, match="uint8 cannot"):
            write()
    assert td.set_at_("a", 2.5, 1)["a"].tolist() == [0, 2, 0]
