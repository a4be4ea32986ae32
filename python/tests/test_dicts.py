"""What the differential test found with other seeds than its own."""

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
