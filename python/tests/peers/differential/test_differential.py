"""Random programs give the same results on pytdict as on tensordict.

The programs are the same in every run. For more of each kind, or others:
PYTDICT_EXAMPLES=5000 PYTDICT_SEED=7 pytest python/tests/peers/differential
"""

import functools
import os
import random

import pytdict.torch
import pytest
import tensordict

from .lockstep import Divergence
from .numpy_lockstep import NumpyLockstep
from .random_steps import StackWrites, Steps
from .torch_lockstep import TorchLockstep
from .torch_steps import AutogradSteps, DenseSteps, NonTensorSteps, TorchSteps

EXAMPLES = int(os.environ.get("PYTDICT_EXAMPLES", "0"))
SEED = int(os.environ.get("PYTDICT_SEED", "0"))
STEPS = 14

pytestmark = pytest.mark.filterwarnings("ignore")  # tensordict warns of its own future changes


def play_programs(make_lockstep, count, directory):
    agreed = set()
    for program in range(EXAMPLES or count):
        lockstep = make_lockstep(random.Random(SEED * 10**6 + program), directory)
        try:
            lockstep.play(STEPS)
        except Divergence as divergence:
            raise lockstep.shortest_divergence(directory) or divergence from None
        agreed.update(lockstep.agreed)
    assert not set(lockstep.steps.operations) - agreed, "these were never compared"


@pytest.mark.parametrize(
    ("steps", "count"),
    [(DenseSteps, 300), (TorchSteps, 200), (AutogradSteps, 200), (NonTensorSteps, 80)],
)
def test_random_programs_on_torch(steps, count, tmp_path):
    play_programs(functools.partial(TorchLockstep, steps=steps), count, tmp_path)


@pytest.mark.parametrize(("steps", "count"), [(Steps, 250), (StackWrites, 100)])
def test_random_programs_on_numpy(steps, count, tmp_path):
    play_programs(functools.partial(NumpyLockstep, steps=steps), count, tmp_path)


def assert_last_line_diverges(lockstep, match, made, *lines):
    assert lockstep.step("construct", None, made)
    for line in lines[:-1]:
        assert lockstep.step("any", "d1", line)
    with pytest.raises(Divergence, match=match):
        lockstep.step("any", "d1", lines[-1])


PLAIN = "TensorDict({'a': array([2], 'float32', 1), 'b': array([2], 'float32', 3)}, [2])"
WITH_GRAD = "TensorDict({'a': parameter(array([2], 'float32', 1))}, [2])"


@pytest.mark.parametrize(
    ("make_lockstep", "kind"),
    [(TorchLockstep, pytdict.torch.TensorDict), (NumpyLockstep, pytdict.TensorDictBase)],
)
def test_a_planted_copy_in_place_of_a_view_is_found(make_lockstep, kind, tmp_path, monkeypatch):
    """The values are equal, so only later writes can show it."""
    monkeypatch.setattr(kind, "copy", lambda td: td.clone())
    assert_last_line_diverges(make_lockstep(None, tmp_path), "d2", PLAIN, "d1.copy()", "d1.zero_()")


STACK = f"lazy_stack([shifted({PLAIN}, i) for i in range(3)], 0)"
ROWS = "TensorDict({'a': array([2, 2], 'float32', 7), 'b': array([2, 2], 'float32', 7)}, [2, 2])"


@pytest.mark.parametrize(
    "stand_in",
    [lambda td: td.clone(), lambda td: pytdict.lazy_stack([td[0].clone(), td[1], td[2]])],
    ids=["every member", "one member"],
)
@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        ("update_at_", f"{ROWS}, tensor([2, 0])"),
        ("update_at_", f"{ROWS}, array([3], 'bool', 2)"),
        ("set_at_", "'a', array([2, 2], 'float32', 7), [2, 0]"),
        ("set_at_", "'a', array([3], 'float32', 7), (..., 1)"),
    ],
)
def test_a_planted_lost_write_to_a_stack_is_found(
    stand_in, method, arguments, tmp_path, monkeypatch
):
    """tensordict is excused from these steps."""
    kind = pytdict.LazyStackedTensorDict
    write = getattr(kind, method)
    monkeypatch.setattr(kind, method, lambda td, *args: [write(stand_in(td), *args), td][1])
    line = f"d1.{method}({arguments})"
    assert_last_line_diverges(NumpyLockstep(None, tmp_path), "dense model", STACK, line)


def clone_with_doubled_gradients(td):
    return td.apply(lambda leaf: 2 * leaf - leaf.detach())


def zero_unknown_to_autograd(td):
    for leaf in td.values():
        leaf.data.zero_()
    return td


def copy_of_their_class(td):
    return td.as_tensordict()


BAD_UPDATE = "d1.update_({'a': array([2], 'float32', 7), 'b': array([2, 5], 'float32', 7)})"


@pytest.mark.parametrize(
    ("method", "fault", "match", "program"),
    [
        ("clone", clone_with_doubled_gradients, "grad", [WITH_GRAD, "d1.clone()", "backward(d2)"]),
        ("zero_", zero_unknown_to_autograd, "result", [PLAIN, "spoils_backward(d1.zero_)"]),
        ("copy", copy_of_their_class, "not ours", [PLAIN, "d1.copy()"]),
        ("update_", tensordict.TensorDict.update_, "failed call wrote", [PLAIN, BAD_UPDATE]),
    ],
)
def test_a_planted_fault_is_found(method, fault, match, program, tmp_path, monkeypatch):
    monkeypatch.setattr(pytdict.torch.TensorDict, method, fault)
    assert_last_line_diverges(TorchLockstep(None, tmp_path), match, *program)


def test_overwriting_a_saved_leaf_spoils_backward_on_both_sides(tmp_path):
    lockstep = TorchLockstep(None, tmp_path)
    lockstep.step("construct", None, PLAIN)
    lockstep.step("overwrite", "d1", "spoils_backward(lambda: d1.select('a').__setitem__(0, 5))")
    assert lockstep.ours.result == lockstep.theirs.result == [True, False]
