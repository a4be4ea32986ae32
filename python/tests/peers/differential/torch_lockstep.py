"""pytdict.torch against tensordict: the same, but for the few differences that are listed here."""

import re

import pytdict.torch
import tensordict

from .dense_model import Prediction
from .lockstep import Lockstep, differences
from .torch_side import TorchSide, parts_of, tensors_in, walk
from .torch_steps import TorchSteps

OUR_CLASSES = {
    pytdict.torch.TensorDict,
    pytdict.torch.LazyStackedTensorDict,
    pytdict.torch._SubTensorDict,
}

UPDATE_FROM_STACK = r"\.update\(lazy_stack.*inplace"

# A name, and a pattern for "line => our outcome / their outcome".
OUTCOMES = {
    "a non-tensor entry of a shared dict cannot change in place": "=> RuntimeError: a non-tensor",
    "saves always copy": "=> ok / .*already has a file associated",
    "a dict in a nameless file can be pickled": "=> ok / TypeError: cannot pickle 'mmap",
    "an index is checked before the source is": "=> IndexError: .* / (Key|Runtime)Error",
    "a nested dict's longer batch size is not lost against a plain dict": (
        "to_dict.* => ok / RuntimeError: (expand.*number of sizes|shape mismatch: value)"
    ),
}


def allowed_difference(lockstep, line, found):
    """The name of what explains all that differs after a step, or None."""
    ours, theirs = lockstep.ours, lockstep.theirs
    for name, pattern in OUTCOMES.items():
        if re.search(pattern, f"{line} => {ours.outcome()} / {theirs.outcome()}"):
            return name
    if ours.error and ours.seen.get("error") == theirs.seen.get("error") and not lockstep.changes():
        return "a failed call has changed nothing"
    if "part of a locked graph" in ours.outcome() and "memmap" in "".join(lockstep.program):
        return "mapping locks nested dicts as lock_() does, so that no view can unlock them"
    if not ours.error and re.search(UPDATE_FROM_STACK, line):
        was_rebound = any(path[-1] in ("class", "unreadable") for path, *_ in found)
        if was_rebound or "Cannot modify locked" in theirs.outcome():
            return "update(inplace=True) from a stack writes nested dicts, and does not rebind them"
    if line.startswith("repickled") and all(path[-1] == "strides" for path, *_ in found):
        return "a pickle leaves out the memory between a leaf's elements"
    return None


def _must_change_nothing(line, found):
    """Of a failed call. One that is no write in place may get just as far as tensordict's does."""
    if line.endswith(".unlock_()"):  # clears flags before it looks at the graph
        return False
    binds = re.search(r"\.(set|setdefault|update)\((?!.*inplace)|_keys\(|__setitem__\(\(?'", line)
    return bool(found) or not (binds or line.startswith("backward"))


def _is_a_view_that_joined_the_graph(live, path):
    """PyTorch cannot detach a view in place, so an undone write gives back only its values."""
    if path[-1:] != ("autograd",):
        return False
    leaf = live[path[0]]
    for key in path[2::2]:
        leaf = parts_of(leaf)[key]
    return leaf._is_view()


def _foreign_dicts(value):
    dicts = [it for it in walk(value) if isinstance(it, tensordict.TensorDictBase)]
    kinds = {type(td) for td in dicts if not tensordict.is_non_tensor(td)}
    return [(("class",), kind, "one of ours") for kind in kinds - OUR_CLASSES]


def _may_give_foreign_dicts(td, line):
    """tensordict builds parts of these results itself."""
    if any(isinstance(it, pytdict.torch._SubTensorDict) for it in walk(td)):
        return True
    return line.startswith(("repickled", "deepcopy")) and td.is_consolidated()


def _views_have_followed(side, name):
    if name not in side.live:
        return False
    moved = {leaf.untyped_storage().data_ptr() for leaf in _dense_leaves(side.live[name])}
    views = (leaf for leaf in _dense_leaves(side.live) if leaf._base is not None)
    return any(leaf.untyped_storage().data_ptr() in moved for leaf in views)


def _dense_leaves(value):
    return [leaf for leaf in tensors_in(value) if not leaf.is_nested and leaf.numel()]


def _is_malformed(td):
    """tensordict takes some bad dims, and gives entries that do not start with the batch size."""
    levels = [it for it in walk(td) if isinstance(it, tensordict.TensorDict)]
    return any(part.shape[: it.ndim] != it.shape for it in levels for part in parts_of(it).values())


class TorchLockstep(Lockstep):
    last_write = "scribble({})"

    def __init__(self, random, directory, steps=TorchSteps):
        super().__init__(TorchSide(pytdict.torch, directory), TorchSide(tensordict, directory))
        self.steps = steps(random, self.theirs)

    def step(self, operation, name, line):
        """The one write whose values may differ from tensordict's has the dense model instead."""
        self.prediction = Prediction(self.ours, line if re.search(UPDATE_FROM_STACK, line) else "")
        return super().step(operation, name, line)

    def judge(self, operation, name, line):
        ours, theirs = self.ours, self.theirs
        if "unreadable" in ours.seen and "unreadable" in theirs.seen:
            return False
        found = differences(ours.seen, theirs.seen)
        if ours.error and _must_change_nothing(line, found):
            self.require_none("a failed call wrote", self.changes())
        if found and not ours.error:
            self.require_none("the dense model differs", self.prediction.differences())
        if found and not allowed_difference(self, line, found):
            self.require_none("tensordict differs", found)
        foreign = _foreign_dicts([ours.result, ours.live])
        if foreign and _may_give_foreign_dicts(ours.live.get(name), line):
            return not _foreign_dicts(ours.live)
        self.require_none("a dict is not ours", foreign)
        if ".memmap_(" in line and name and self.state[name]["locked"]:
            return False  # tensordict's cache keeps the old leaves, and later writes go to those
        if re.search(r"\.memmap_\(|consolidate.*inplace", line) and _views_have_followed(
            ours, name
        ):
            return False  # tensordict's are left with the old memory
        if not found:
            self.keep_result()
        return not any(map(_is_malformed, ours.live.values()))

    def changes(self):
        """What the last step has done to our dicts."""
        live, found = self.ours.live, differences(self.ours.seen.get("live"), self.state)
        return [place for place in found if not _is_a_view_that_joined_the_graph(live, place[0])]

    def is_worth_keeping(self, td):
        return not tensordict.is_non_tensor(td) and super().is_worth_keeping(td)
