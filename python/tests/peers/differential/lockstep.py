"""Runs the same lines on tensordict and on one of our backends, and compares what they show."""

import math
import operator
import re
import tempfile
from pathlib import Path

import numpy as np
import pytdict
import tensordict
import torch

DICTS = (tensordict.TensorDictBase, pytdict.TensorDictBase)
MOST_LIVE = 5
MOST_ELEMENTS = 50


@torch.no_grad()
def shifted(td, by):
    """So that no two dicts hold the same values."""
    for key in td.keys(True, True):
        if "bool" not in str(td[key].dtype):
            value = td[key]
            td.set_(key, value + by)
    return td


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
    """One implementation, and its live dicts. A subclass says what to `observe` of a value."""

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

    def evaluate(self, line):
        return eval(line, self.names | self.live)

    def outcome(self):
        if self.error is None:
            return "ok"
        cause = self.error.__cause__ or ""
        return f"{_built_in_type(self.error)}: {self.error} {cause}".replace("\n", " ")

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
                "result": self.observe(self.result),
                "live": self.observe(self.live),
            }
        except Exception as error:
            self.seen = {"unreadable": repr(error)}


class Divergence(AssertionError):
    def __init__(self, lockstep, what, found):
        places = [f"  {path}: {a!r} against {b!r}" for path, a, b in found[:3]]
        errors = f"  errors: {lockstep.ours.error!r} against {lockstep.theirs.error!r}"
        lines = filter(None, lockstep.program)
        super().__init__("\n".join([what, *places, errors, "after", *lines]))


class Lockstep:
    """A subclass has `steps`, a `last_write`, and `judge`, which says whether to go on."""

    def __init__(self, ours, theirs):
        self.ours, self.theirs = ours, theirs
        self.program, self.taken, self.agreed, self.state = [], [], [], {}

    def play(self, count):
        """Stops early if an allowed difference leaves the sides in different states."""
        going = self.step("construct", None, self.steps.fresh())
        for _ in range(count):
            going = going and self.ours.live and self.step(*self.steps.next())
        for name in list(self.ours.live):  # shows which dicts share memory
            going = going and self.step("apply_", name, self.last_write.format(name))

    def step(self, operation, name, line):
        self.program.append(line)
        self.taken.append((operation, name, line))
        self.theirs.run(line)
        self.ours.run(line)
        if self.ours.seen == self.theirs.seen and not self.ours.error:
            self.agreed.append(operation)
        going = self.judge(operation, name, line)
        self.state = self.ours.seen.get("live")
        return going and self.state is not None and self.state == self.theirs.seen.get("live")

    def require_none(self, what, found):
        if found:
            raise Divergence(self, what, found)

    def keep_result(self):
        """Later steps may use the dict, or the last of a list of them."""
        result = self.ours.result
        is_list = isinstance(result, list | tuple) and len(result) > 0
        if self.is_worth_keeping(result[-1] if is_list else result):
            name = f"d{len(self.program)}"
            for side in (self.ours, self.theirs):
                side.live[name] = side.result[-1] if is_list else side.result
                side.seen["live"][name] = side.observe(side.live[name])
            self.program[-1] = f"{name} = {self.program[-1]}{'[-1]' * is_list}"

    def is_worth_keeping(self, td):
        live = self.ours.live
        if not isinstance(td, DICTS) or any(td is other for other in live.values()):
            return False
        return td.numel() <= MOST_ELEMENTS and td.dim() < 5 and len(live) < MOST_LIVE

    @classmethod
    def replay(cls, steps, directory):
        """The divergence that the steps lead to, or None. A step of None only takes a number."""
        lockstep = cls(None, directory)
        try:
            for step in steps:
                if step is None:
                    lockstep.program.append("")
                elif not lockstep.has_dicts_for(step[2]) or not lockstep.step(*step):
                    break
        except Divergence as divergence:
            return divergence
        return None

    def has_dicts_for(self, line):
        return set(re.findall(r"\bd\d+", line)) <= set(self.ours.live)

    def shortest_divergence(self, directory):
        """That of the fewest of the steps taken that still show one."""
        steps = self.taken
        for at in reversed(range(len(steps) - 1)):
            fewer = [*steps[:at], None, *steps[at + 1 :]]
            steps = fewer if self.replay(fewer, directory) else steps
        return self.replay(steps, directory)
