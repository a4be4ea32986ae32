"""What a step should do, worked out on plain arrays.

Where tensordict is excused from a comparison, this still says what the right values are. It knows
nothing of stacks or sub-dicts: a dict is a batch size and a copy of each leaf.
"""

import math
import re
from collections.abc import Mapping

import numpy as np
import torch

from .lockstep import DICTS

_WRITES = "__setitem__|set|update|(set|update|copy)(_at)?_|(fill|zero|masked_fill|apply)_"
_WRITES += "|add_|mul_|__iadd__"
_READS = "get_at|_get_sub_tensordict|masked_select|where|transpose|permute|view|reshape"
_READS += "|(un)?(flatten|squeeze)"
_MODELLED = re.compile(rf"(d\d+)(\[|\.((?P<write>{_WRITES})|{_READS})\()")


def path_of(key):
    return (key,) if isinstance(key, str) else tuple(key)


def leaves_of(source, path=()):
    """Copies, by path. Of a stack, those that all members have in one shape."""
    if isinstance(source, np.ndarray | torch.Tensor):
        is_tensor = isinstance(source, torch.Tensor)
        return {
            path: source.detach().to(torch.cdouble).numpy().copy() if is_tensor else source.copy()
        }
    leaves = {}
    for key in list(source.keys()) if isinstance(source, (*DICTS, Mapping)) else ():
        try:
            value = source.get(key)
        except (RuntimeError, TypeError):
            continue
        leaves |= leaves_of(value, path + path_of(key))
    return leaves


def _as_torch_index(term):
    if isinstance(term, tuple):
        return tuple(map(_as_torch_index, term))
    return torch.tensor(np.array(term)) if isinstance(term, list | range | np.ndarray) else term


class DenseModel:
    """It stands in for a dict in one line. A read gives leaves, and a write changes `leaves`."""

    def __init__(self, td):
        self.td, self.shape, self.leaves = td, tuple(td.batch_size), leaves_of(td)
        self.added = {}  # by path: the index that a new leaf was written at, and its values

    def clone(self):
        return self.td.clone()

    def _positions(self, index):
        return torch.arange(math.prod(self.shape)).reshape(self.shape)[_as_torch_index(index)]

    def _rows(self, path):
        leaf = self.leaves[path]
        return leaf.reshape(math.prod(self.shape), *leaf.shape[len(self.shape) :])

    def _take(self, positions):
        return {path: self._rows(path)[positions.numpy()] for path in self.leaves}

    def _put(self, source, index=..., adds=False):
        positions = self._positions(index).numpy()
        for path, value in source.items():
            if path in self.leaves:
                self._rows(path)[positions] = np.asarray(value).astype(self.leaves[path].dtype)
            elif adds and positions.size:
                self.added[path] = index, value

    def _each(self, value, under=()):
        return {path: value for path in self.leaves if path[: len(under)] == under}

    # Reads

    def __getitem__(self, index):
        is_key = isinstance(index, str) or (isinstance(index, tuple) and str in map(type, index))
        return None if is_key else self._take(self._positions(index))

    _get_sub_tensordict = masked_select = __getitem__

    def get_at(self, key, index):
        path = path_of(key)
        return {(): self[index][path]} if path in self.leaves else None

    def transpose(self, *dims):
        return self._take(self._positions(...).transpose(*dims))

    def permute(self, dims):
        return self._take(self._positions(...).permute(dims))

    def _reshaped(name):
        return lambda self, *args: self._take(getattr(self._positions(...), name)(*args))

    view, reshape, flatten = _reshaped("reshape"), _reshaped("reshape"), _reshaped("flatten")
    unflatten, squeeze, unsqueeze = map(_reshaped, ["unflatten", "squeeze", "unsqueeze"])

    def where(self, mask, other):
        theirs = leaves_of(other)
        return {
            path: np.where(
                mask.reshape(mask.shape + (1,) * (it.ndim - mask.ndim)), it, theirs[path]
            )
            for path, it in self.leaves.items()
        }

    # Writes

    def __setitem__(self, index, value):
        if self[index] is None:
            return self.set(index, value)
        is_number = isinstance(value, int | float)
        self._put(self._each(value) if is_number else leaves_of(value), index, adds=True)

    def set(self, key, value, inplace=False):
        return self.update({key: value}, inplace=inplace)

    def update(self, source, clone=False, inplace=False):
        new = leaves_of(source)
        if not inplace and "Sub" not in type(self.td).__name__:
            self.leaves = {}  # binding may remove others, and changes dtypes
        self._put(new, adds=True)

    def set_(self, key, value):
        self._put({path_of(key): value})

    def set_at_(self, key, value, index):
        self._put({path_of(key): value}, index)

    def update_(self, source, keys_to_update=("",)):
        wanted = [path_of(key or ()) for key in keys_to_update]
        leaves = leaves_of(source).items()
        self._put({p: it for p, it in leaves if any(p[: len(key)] == key for key in wanted)})

    def update_at_(self, source, index, fast=None):
        self._put(leaves_of(source), index)

    copy_, copy_at_ = update_, update_at_

    def fill_(self, key, value):
        self._put(self._each(value, path_of(key)))

    def zero_(self):
        self._put(self._each(0))

    def masked_fill_(self, mask, value):
        self._put(self._each(value), mask)

    def apply_(self, function):
        self._put({path: function(leaf) for path, leaf in self.leaves.items()})

    def _combine(self, function, other):
        theirs = leaves_of(other) if isinstance(other, DICTS) else self._each(other)
        self._put({path: function(leaf, theirs[path]) for path, leaf in self.leaves.items()})

    def add_(self, other):
        self._combine(np.add, other)

    def mul_(self, other):
        self._combine(np.multiply, other)

    __iadd__ = add_


class Prediction:
    """Made before a line runs on `side`, to be held against what that does."""

    def __init__(self, side, line):
        self.side, self.model, self.error = side, None, None
        line = re.sub(r"\.apply(\(.*), inplace=True\)$", r".apply_\1)", line)
        if called := _MODELLED.match(line):
            name, self.writes = called[1], bool(called["write"])
            self.model = DenseModel(side.live[name])
            try:
                self.result = eval(line, side.names | side.live | {name: self.model})
            except (IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
                self.error = error

    def differences(self):
        """(path, ours, the model's) for each leaf that is wrong, after a call that succeeded."""
        if self.model is None:
            return []
        if self.error:
            return [((), "ok", self.error)]
        if not self.writes:
            return _wrong(leaves_of(self.side.result), self.result or {})
        td = self.model.td
        found = _wrong(leaves_of(td), self.model.leaves)
        for path, (index, value) in self.model.added.items():
            found += _wrong(leaves_of(td[index]), {path: value})
        return found


def _wrong(got, right):
    return [
        (path, got[path].tolist() if path in got else None, values.tolist())
        for path, values in right.items()
        if path not in got or not np.array_equal(got[path], values, equal_nan=True)
    ]


def _arrays_under(td):
    if (parent := td._parent()) is not None:
        return _arrays_under(parent)
    parts = list(td.tensordicts) if hasattr(td, "tensordicts") else td.values()
    return [
        it for part in parts for it in (_arrays_under(part) if isinstance(part, DICTS) else [part])
    ]


def repeats_an_element(td):
    """Whether a NumPy dict shows some memory twice, which a model made of copies cannot."""
    before = leaves_of(td)
    for array in _arrays_under(td):
        for at in np.ndindex(array.shape):
            value, array[at] = array[at], not array[at]
            now = leaves_of(td)
            array[at] = value
            if sum(np.sum((now[p] != it) & (it == it)) for p, it in before.items()) > 1:
                return True
    return False
