"""pytdict.TensorDict against tensordict, apart from what known_differences.py allows."""

import re
from dataclasses import dataclass

import numpy as np
import pytdict
import tensordict
import torch
from pytdict._dict.members import Members

from .dense_model import Prediction, repeats_an_element
from .known_differences import known_difference, later_difference
from .lockstep import DICTS, Lockstep, Side, differences
from .random_steps import Steps

BY_NUMPY = {"arithmetic", "arithmetic_", "apply", "reduce"}


def observe(value):
    """Plain data that says all that a program could see of a value."""
    if isinstance(value, DICTS):
        seen = {"class": type(value).__name__, "batch_size": list(value.batch_size)}
        seen |= {"names": list(value.names), "locked": value.is_locked}
        if hasattr(value, "tensordicts"):
            return seen | {"stack_dim": value.stack_dim, "members": observe(value.tensordicts)}
        if "Sub" in seen["class"]:  # whose nested dicts are made anew, and of various classes
            return seen | contents(value)
        entries = {key: observe(value.get(key)) for key in value.keys()}  # noqa: SIM118
        return seen | {"keys": sorted(entries), "order": list(entries), "entries": entries}
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        dtype = str(value.dtype).removeprefix("torch.")
        return {"shape": list(value.shape), "dtype": dtype, "values": _text(value)}
    if isinstance(value, dict):
        return {key: observe(item) for key, item in value.items()}
    if isinstance(value, list | tuple | Members):
        kind = "tuple" if isinstance(value, tuple) else "list"
        return {"type": kind, "length": len(value)} | observe(dict(enumerate(value)))
    return str(value).removeprefix("torch.") if isinstance(value, torch.dtype | np.dtype) else value


def _leaves(td, path=()):
    for key in list(td.keys()):
        try:
            value = td.get(key)
        except (RuntimeError, TypeError):  # the members of a stack differ in it
            value = "ragged"
        yield from (
            _leaves(value, (*path, key)) if isinstance(value, DICTS) else [((*path, key), value)]
        )


def dicts_in(value):
    if isinstance(value, list | tuple):
        return [td for item in value for td in dicts_in(item)]
    if not isinstance(value, DICTS):
        return []
    if "Sub" in type(value).__name__:
        return [value]
    inner = value.tensordicts if hasattr(value, "tensordicts") else list(value.values())
    return [value, *dicts_in(inner)]


def contents(td):
    """What stays the same however a dict is made up."""
    leaves = {".".join(path): observe(leaf) for path, leaf in _leaves(td)}
    return {"batch_size": list(td.batch_size), "keys": sorted(leaves), "entries": leaves}


def _text(array):
    return " ".join(f"{number + 0.0:.5g}" for number in array.reshape(-1).tolist())


class PlainSide(Side):
    observe = staticmethod(observe)

    def holds(self, td):
        return any(td is held for held in dicts_in(list(self.live.values())))


@dataclass
class Step:
    """What known_differences.py judges."""

    operation: str
    name: str  # of the dict
    line: str
    before: dict  # its observation
    ours: Side
    theirs: Side
    found: list
    prediction: Prediction

    @property
    def is_as_modelled(self):
        """The dense model has checked our values, or it refuses the call as we do."""
        return bool(self.ours.error) == bool(self.prediction.error)

    @property
    def td(self):
        return self.ours.live.get(self.name)

    def has_same_contents(self):
        """Whether the results are dicts, or lists of them, with equal leaves."""
        results = [side.result for side in (self.ours, self.theirs)]
        lists = [result if isinstance(result, list | tuple) else [result] for result in results]
        if not all(isinstance(td, DICTS) for tds in lists for td in tds):
            return False
        return list(map(contents, lists[0])) == list(map(contents, lists[1]))

    def differs_in(self, feature):
        """Whether `feature(side, dict)` is unequal for any pair of dicts within the results."""
        ours, theirs = (
            [feature(side, td) for td in dicts_in(side.result)] for side in (self.ours, self.theirs)
        )
        return ours != theirs


def _is_by_numpy_rules(step):
    """NumPy has its own rules for the dtypes of results."""
    has_float_literal = step.operation == "construct" and re.search(r"\d\.5", step.line)
    of_dtypes = any(path[-1] in ("dtype", "error") for path, *_ in step.found)
    return of_dtypes and (step.operation in BY_NUMPY or has_float_literal)


class NumpyLockstep(Lockstep):
    last_write = "{}.apply_(lambda x: x == 0)"

    def __init__(self, random, directory, steps=Steps):
        super().__init__(PlainSide(pytdict, np, directory), PlainSide(tensordict, torch, directory))
        self.steps = steps(random, self.ours)

    def step(self, operation, name, line):
        self.prediction = Prediction(self.ours, line)
        return super().step(operation, name, line)

    def judge(self, operation, name, line):
        ours, before = self.ours, self.state
        wrong = [] if ours.error else self.prediction.differences()
        if wrong and not (self.prediction.writes and repeats_an_element(ours.live[name])):
            self.require_none("the dense model differs", wrong)
        if ours.error and "live" in ours.seen:
            self.require_none("a failed call wrote", differences(ours.seen["live"], before))
        found = differences(ours.seen, self.theirs.seen)
        step = Step(
            operation, name, line, before.get(name), ours, self.theirs, found, self.prediction
        )
        if _is_by_numpy_rules(step):
            return False
        known = found and known_difference(step)
        if not known:
            self.require_none("tensordict differs", found)
        if known == "views of a locked dict are locked" and isinstance(ours.result, DICTS):
            self.theirs.result.lock_()
        elif known:
            return operation not in ("share_memory_", "memmap")
        if operation == "memmap" and ours.error:
            return False  # tensordict has set its flags by the time it fails
        if not later_difference(step):
            self.keep_result()
        elif ours.seen["is"]:
            return False
        # Only our views follow into a file, and only their parents follow a view into a segment.
        if not ours.error and (
            ".memmap_(" in line or operation == "share_memory_" and name != "d1"
        ):
            self.keep_only(name)
        return True

    def keep_only(self, name):
        for other in set(self.ours.live) - {name}:
            del self.ours.live[other], self.theirs.live[other], self.ours.seen["live"][other]
            del self.theirs.seen["live"][other]
