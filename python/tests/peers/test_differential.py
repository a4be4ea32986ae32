"""Random programs give the same results on pytdict as on tensordict.

The programs are the same in every run. For more, or others:
PYTDICT_EXAMPLES=5000 PYTDICT_SEED=7 pytest python/tests/peers/test_differential.py
"""

import os
import random

import pytdict.torch
import pytest
import torch
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from random_steps import OPERATIONS
from twin_run import Divergence, TwinRun, shortest_divergence

EXAMPLES = int(os.environ.get("PYTDICT_EXAMPLES", "400"))
SEED = int(os.environ.get("PYTDICT_SEED", "0"))
STEPS = 14

pytestmark = pytest.mark.filterwarnings("ignore")  # tensordict warns of its own future changes


def test_random_programs(tmp_path):
    agreed = set()

    @seed(SEED)
    @settings(
        max_examples=EXAMPLES,
        deadline=None,
        database=None,
        phases=[Phase.generate],  # a smaller seed is no simpler a program
        suppress_health_check=list(HealthCheck),
    )
    # A range that is used up, so that no version of Hypothesis picks other programs.
    @given(st.sampled_from(range(SEED * 10**6 + 1, SEED * 10**6 + 1 + EXAMPLES)))
    def run(program):
        twins = TwinRun(random.Random(program), tmp_path)
        try:
            twins.play(STEPS)
        except Divergence as divergence:
            raise shortest_divergence(twins.taken, tmp_path) or divergence from None
        agreed.update(twins.agreed)

    run()
    assert agreed == set(OPERATIONS), "these were never compared"


def test_a_planted_fault_is_found(tmp_path, monkeypatch):
    """copy() that clones gives equal values, so only later writes can show it."""
    for base in (pytdict.TensorDictBase, pytdict.torch.TensorDictBase):
        monkeypatch.setattr(base, "copy", lambda td: td.clone())
    twins = TwinRun(None, tmp_path)
    twins.step("construct", None, "TensorDict({'a': array([2], 'int64', 1)}, [2])")
    twins.step("copy", "d1", "d1.copy()")
    with pytest.raises(Divergence, match="d2"):
        twins.step("zero_", "d1", "d1.zero_()")


def test_usual_keywords_are_accepted():
    td = pytdict.torch.TensorDict({"a": torch.zeros(2)}, [2])
    assert td.new_ones(3, dtype=torch.int8, device="cpu")["a"].dtype == torch.int8
    assert td.contiguous(canonical=True).equals(td)
    longer = pytdict.torch.TensorDict({"a": torch.zeros(2, 5)}, [2])
    ragged = pytdict.torch.lazy_stack([td, longer], device="cpu")
    assert [leaf.shape for leaf in ragged.get("a", as_list=True)] == [(2,), (2, 5)]
    with pytest.raises(NotImplementedError, match="update_batch_size"):
        td.update(longer, update_batch_size=True)
    assert list(td.keys()) == ["a"]
