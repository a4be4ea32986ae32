"""Runs the same lines on tensordict and on both of our flavours, and compares what they show."""

import functools
import math
import operator
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pytdict
import pytdict.torch
import tensordict
import torch
from known_differences import known_difference, later_difference
from random_steps import Steps

DICTS = (tensordict.TensorDictBase, pytdict.TensorDictBase)
MOST_LIVE = 5
MOST_ELEMENTS = 50
BY_NUMPY = {"arithmetic", "arithmetic_", "apply", "reduce"}


def shifted(td, by):
    """So that no two dicts hold the same values."""
    for key in td.keys(True, True):
        if "bool" not in str(td[key].dtype):
            value = td[key]
            td.set_(key, value + by)
    return td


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
    if isinstance(value, list | tuple):
        return {"type": type(value).__name__, "length": len(value)} | observe(
            dict(enumerate(value))
        )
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


def differences(ours, theirs, path=()):
    """(path, ours, theirs) for each place where two observations differ."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        if ours.get("class") != theirs.get("class"):
            return [((*path, "class"), ours.get("class"), theirs.get("class"))]
        return [
            found
            for key in ours | theirs
            for found in differences(ours.get(key), theirs.get(key), (*path, key))
        ]
    return [] if ours == theirs else [(path, ours, theirs)]


def _built_in_type(error):
    """Some of tensordict's own errors are of two types at once."""
    kinds = (KeyError, IndexError, RuntimeError, ValueError, TypeError, type(error))
    return next(kind.__name__ for kind in kinds if isinstance(error, kind))


class Side:
    """One implementation, and its live dicts."""

    def __init__(self, package, xp, directory):
        self.live, self.directory = {}, directory
        tensor = torch.from_numpy if xp is torch else np.asarray
        self.names = {
            "TensorDict": package.TensorDict,
            "lazy_stack": package.lazy_stack,
            "xp": xp,
            "cat": torch.cat if xp is torch else np.concatenate,
            "tensor": lambda items: tensor(np.array(items)),
            "array": lambda *args: tensor(self.array(*args)),
            "delitem": operator.delitem,
            "S": np.s_,
            "shifted": shifted,
            "new_path": self.new_path,
            "saved": self.saved,
        }

    @staticmethod
    def array(shape, dtype, start):
        numbers = np.arange(start, start + math.prod(shape))
        return (numbers % 3 > 0 if dtype == "bool" else numbers).astype(dtype).reshape(shape)

    def new_path(self):
        return str(Path(tempfile.mkdtemp(dir=self.directory)) / "td")

    def saved(self, td):
        path = self.new_path()
        td.memmap(path, copy_existing=True)
        return path

    def holds(self, td):
        return any(td is held for held in dicts_in(list(self.live.values())))

    def evaluate(self, line):
        return eval(line, self.names | self.live)

    def run(self, line):
        self.result = self.error = None
        try:
            self.result = self.evaluate(line)
        except Exception as error:
            self.error = error
        try:
            self.seen = {
                "error": self.error and _built_in_type(self.error),
                "is": [name for name, td in self.live.items() if td is self.result],
                "result": observe(self.result),
                "live": observe(self.live),
            }
        except Exception as error:
            self.seen = {"unreadable": repr(error)}


@dataclass
class Step:
    """What known_differences.py judges."""

    operation: str
    line: str
    td: Any  # ours
    before: dict  # its observation
    ours: Side
    theirs: Side
    found: list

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


class Divergence(AssertionError):
    def __init__(self, step, what, found, program):
        places = [f"  {path}: {a!r} against {b!r}" for path, a, b in found[:3]]
        errors = f"  errors: {step.ours.error!r} against {step.theirs.error!r}"
        super().__init__("\n".join([what, *places, errors, "after", *filter(None, program)]))
        self.step, self.what, self.found = step, what, found


class TwinRun:
    def __init__(self, random, directory):
        self.theirs = Side(tensordict, torch, directory)
        self.ours = Side(pytdict.torch, torch, directory)
        self.numpy = Side(pytdict, np, directory)
        self.sides = [self.theirs, self.ours, self.numpy]
        self.steps = Steps(random, self.ours.live)
        self.steps.indexed = lambda td, index: td[self.ours.evaluate(index)]
        self.program, self.taken, self.agreed, self.state = [], [], [], {}

    def play(self, count):
        """Stops early if a known difference leaves the sides in different states."""
        going = self.step("construct", None, self.steps.fresh())
        for _ in range(count):
            going = going and self.ours.live and self.step(*self.steps.next())
        for name in list(self.ours.live):  # shows which dicts share memory
            going = going and self.step("apply_", name, f"{name}.apply_(lambda x: x == 0)")

    def step(self, operation, name, line):
        self.program.append(line)
        self.taken.append((operation, name, line))
        for side in self.sides:
            side.run(line)
        ours, before = self.ours, self.state
        step = Step(operation, line, ours.live.get(name), before.get(name), ours, self.theirs, [])
        if ours.error and "live" in ours.seen:
            self.require_none(step, "a failed call wrote", differences(ours.seen["live"], before))
        self.check_numpy(step)
        step.found = differences(ours.seen, self.theirs.seen)
        known = step.found and known_difference(step)
        if not known:
            self.require_none(step, "tensordict differs", step.found)
        self.state = ours.seen.get("live")
        if not step.found:
            self.agreed.append(operation)
        if known == "views of a locked dict are locked" and isinstance(ours.result, DICTS):
            self.theirs.result.lock_()
        elif known:
            return operation not in ("share_memory_", "memmap") and self.in_step()
        if operation == "memmap" and ours.error:
            return False  # tensordict has set its flags by the time it fails
        if not later_difference(step):
            self.keep_result()
        elif any(td is ours.result for td in ours.live.values()):
            return False
        if operation == "share_memory_" and not ours.error:
            self.keep_only(name)  # our earlier views keep the old memory, and theirs follow
        return self.in_step()

    def in_step(self):
        return "live" in self.ours.seen and self.ours.seen["live"] == self.theirs.seen.get("live")

    def check_numpy(self, step):
        """NumPy has its own rules for the dtypes of results, so those can end its part."""
        if self.numpy not in self.sides:
            return
        found = differences(self.numpy.seen, self.ours.seen)
        has_float_literal = step.operation == "construct" and re.search(r"\d\.5", step.line)
        of_dtypes = any(path[-1] in ("dtype", "error") for path, *_ in found)
        if of_dtypes and (step.operation in BY_NUMPY or has_float_literal):
            self.sides.remove(self.numpy)
        else:
            self.require_none(step, "the NumPy flavour differs from the torch one", found)

    def require_none(self, step, what, found):
        if found:
            raise Divergence(step, what, found, self.program)

    def keep_only(self, name):
        for other in set(self.ours.live) - {name}:
            for side in self.sides:
                del side.live[other]
        self.state = observe(self.ours.live)

    def keep_result(self):
        result, path = self.ours.result, ()
        if isinstance(result, list | tuple) and result:
            result, path = result[-1], (-1,)
        if not isinstance(result, DICTS) or any(td is result for td in self.ours.live.values()):
            return
        if result.numel() <= MOST_ELEMENTS and result.dim() < 5 and len(self.state) < MOST_LIVE:
            name = f"d{len(self.program)}"
            for side in self.sides:
                side.live[name] = functools.reduce(lambda items, at: items[at], path, side.result)
            self.state = self.state | {name: observe(result)}
            self.program[-1] = f"{name} = {self.program[-1]}{'[-1]' * len(path)}"


def _replay(steps, directory):
    """The divergence that the steps lead to, or None. A step that is None only takes a number."""
    twins = TwinRun(None, directory)
    try:
        for step in steps:
            if step is None:
                twins.program.append("")
            elif set(re.findall(r"\bd\d+", step[2])) - set(twins.ours.live) or not twins.step(
                *step
            ):
                break
    except Divergence as divergence:
        return divergence
    return None


def shortest_divergence(steps, directory):
    """That of the fewest of the steps that still show one."""
    for at in reversed(range(len(steps) - 1)):
        fewer = [*steps[:at], None, *steps[at + 1 :]]
        steps = fewer if _replay(fewer, directory) else steps
    return _replay(steps, directory)
