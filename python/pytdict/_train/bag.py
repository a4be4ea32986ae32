"""Pooled lookups in a table of rows, and their gradients applied in place."""

from __future__ import annotations

import operator
from typing import Any, Literal, TypeAlias

import numpy as np

from pytdict import _core
from pytdict._backend.arrays import Leaves
from pytdict._backend.from_torch import note_write
from pytdict._device.places import is_gpu
from pytdict._dict.base import is_tensordict
from pytdict._dict.keys import Key
from pytdict._train.cache import RowCache
from pytdict._train.table import Table

Mode: TypeAlias = Literal["mean", "sum", "max"]
Rule: TypeAlias = Literal["sgd", "adagrad"]

# In the order of their enums.
MODES = ("mean", "sum", "max")
RULES = ("sgd", "adagrad")


def number_of(what: str, name: str, names: tuple[str, ...]) -> int:
    if name not in names:
        raise ValueError(f"{what} is one of {', '.join(map(repr, names))}, not {name!r}")
    return names.index(name)


def _floats(leaves: Leaves, shape: tuple[int, ...], device: str) -> Any:
    """NumPy cannot read a GPU, so its results come to the host."""
    if leaves.is_torch:
        where = device if is_gpu(device) else "cpu"
        return leaves.xp.empty(shape, dtype=leaves.xp.float32, device=where)
    return np.empty(shape, np.float32)


def _integers(leaves: Leaves, values: Any) -> _core.Tensor:
    is_empty_list = isinstance(values, list | tuple) and not values
    return leaves.numbers(np.empty(0, np.int64) if is_empty_list else values)


class Lookup:
    """A forward pass that awaits its gradient. Its rows stay in the cache until then."""

    def __init__(self, core: _core.Lookup, bag: Bag, weights: _core.Tensor | None) -> None:
        self._core, self._bag = core, bag
        self._weights_layout = weights and (weights.shape, weights.device)

    def backward(
        self,
        gradient: Any,
        lr: float | None,
        *,
        rule: Rule = "sgd",
        eps: float = 1e-10,
        weights_gradient: bool = False,
        skip_overflow: bool = False,
    ) -> Any:
        """Update the rows, unless `lr` is None. Gives the weights' gradient if asked to.

        A gradient that is not finite raises, or with `skip_overflow` leaves the rows as they are.
        """
        leaves, result = self._bag._leaves, None
        if weights_gradient:
            if not self._weights_layout:
                raise ValueError("the forward pass had no weights, so they have no gradient")
            result = _floats(leaves, *self._weights_layout)
        into = None if result is None else leaves.numbers(result)
        update = number_of("rule", rule, RULES), lr, eps, skip_overflow
        self._bag._before_use()
        self._core.backward(leaves.numbers(gradient), into, *update)
        if lr is not None:
            self._bag._note_writes()
        return result

    def release(self) -> None:
        """Let the rows go with no backward pass, as dropping this does."""
        self._core.release()


class Bag:
    """Pools rows of the float32 leaf `weight` of a dict of batch size [rows], or of its RowCache.

    Adagrad keeps a number for each row in the leaf `state`. Results have the dict's backend.
    """

    def __init__(
        self,
        table: Any,
        mode: Mode = "mean",
        *,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        weight: Key = "weight",
        state: Key = "sum",
    ) -> None:
        self._source: RowCache | Table
        if isinstance(table, RowCache):
            table._follow()
            self._source, self._leaves, rows = table, table._leaves, table._table.handle
        elif is_tensordict(table):
            self._source = Table(table)
            self._leaves, rows = self._source.kept.leaves, self._source.handle
        else:
            raise TypeError(f"the table is a tensordict or a RowCache, not {type(table).__name__}")
        self._core = _core.Bag(
            table._core if isinstance(table, RowCache) else rows,
            number_of("mode", mode, MODES),
            include_last_offset,
            None if padding_idx is None else operator.index(padding_idx),
            weight,
            state,
        )
        leaf = rows._get_tensor(weight)
        self._dim, self._spare_offsets = leaf.shape[-1], int(bool(include_last_offset))
        self._device = table._device if isinstance(table, RowCache) else leaf.device
        if isinstance(table, RowCache):
            table._bags.add(self)

    def _before_use(self) -> None:
        if isinstance(self._source, RowCache):
            self._source._before_use()
        else:
            self._source.tell(self._core)

    def _note_writes(self) -> None:
        if isinstance(self._source, RowCache):
            self._source._note_writes()
        else:
            self._source.kept.note_writes()

    def __call__(self, ids: Any, offsets: Any = None, weights: Any = None, out: Any = None) -> Any:
        """Row b of the result pools `ids[offsets[b]:offsets[b + 1]]`, or else `ids[b]`."""
        return self._run(ids, offsets, weights, out, False)[0]

    def forward(
        self, ids: Any, offsets: Any = None, weights: Any = None, out: Any = None
    ) -> tuple[Any, Lookup]:
        """The same, and the lookup that takes the result's gradient."""
        return self._run(ids, offsets, weights, out, True)

    def _run(self, ids: Any, offsets: Any, weights: Any, out: Any, keep: bool) -> tuple[Any, Any]:
        leaves = self._leaves
        ids = _integers(leaves, ids)
        offsets = None if offsets is None else _integers(leaves, offsets)
        if isinstance(weights, list | tuple):
            weights = np.array(weights, np.float32)
        weights = None if weights is None else leaves.numbers(weights)
        if out is None:
            bags = count_bags(ids.shape, offsets and offsets.shape, self._spare_offsets)
            out = _floats(leaves, (bags, self._dim), self._device)
        elif isinstance(out, list | tuple):
            raise TypeError("out is an array, not a list")
        self._before_use()
        lookup = self._core.forward(ids, offsets, weights, leaves.numbers(out), keep)
        note_write(out)
        return out, lookup and Lookup(lookup, self, weights)

    def __reduce__(self) -> Any:
        raise TypeError("a bag cannot be copied or pickled; make another over its table")


def count_bags(ids: tuple[int, ...], offsets: tuple[int, ...] | None, spare_offsets: int) -> int:
    """From shapes. Those that make no sense give 0, and are left to the library to name."""
    if offsets is None:
        return ids[0] if len(ids) == 2 else 0
    return max(offsets[0] - spare_offsets, 0) if offsets else 0
