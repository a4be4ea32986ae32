"""Where workers write observations, and how the caller gets them: large ones without a copy."""

from __future__ import annotations

import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np

from pytdict import _core
from pytdict._vector.buffers import Array, Tree, at_path, leaves, map_tree, write_row, write_rows
from pytdict._vector.slots import Slots

# A loop holds an observation and the one before, while the next is written.
_SPARE_SLOTS = 3
# Below this, a copy costs less than a loan.
_LEAST_BYTES = 1 << 17

_ROWS, _RING = -1, -2


def _shared_numbers(count: int) -> Array:
    return np.frombuffer(mmap.mmap(-1, 8 * count), np.int64)


class Ring:
    """Out of lock-step, workers claim places in a ring of slots, each of which holds one recv()."""

    def __init__(self, model: Tree, envs: int, batch_size: int) -> None:
        # An environment has at most one result that has not been taken.
        length = -(-envs // batch_size) + 1
        self._slots = Slots(model, batch_size, length + _SPARE_SLOTS)
        self._batch_size, self._taken = batch_size, 0
        self._claimed, self._slot_at = _shared_numbers(1), _shared_numbers(length)
        self.places = _shared_numbers(envs)
        """For each environment, how many results came before its latest."""

    def empty(self) -> None:
        self._claimed[0] = self._taken = 0
        self._slot_at[:] = self._slots.free()[: len(self._slot_at)]

    def _find(self, place: int) -> tuple[int, int]:
        batch, row = divmod(place, self._batch_size)
        return batch % len(self._slot_at), row

    def write(self, envs: Array, observations: Sequence[Any]) -> None:
        first = _core.fetch_add(self._claimed, len(envs))
        for place, (env, observation) in enumerate(
            zip(envs.tolist(), observations, strict=True), first
        ):
            self.places[env] = place
            position, row = self._find(place)
            for path, leaf in self._slots.leaves[self._slot_at.item(position)]:
                write_row(leaf[row, ...], path, env, at_path(observation, path))

    def take(self, count: int) -> Tree:
        first, self._taken = self._taken, self._taken + count
        position, row = self._find(first)
        in_ring = self._slot_at.tolist()
        spares = set(self._slots.free()).difference(in_ring)
        if row == 0 and count == self._batch_size and spares:
            self._slot_at[position] = min(spares)
            return self._slots.lend(in_ring[position])
        rows = [
            (self._slots.trees[in_ring[at]], row)
            for at, row in map(self._find, range(first, self._taken))
        ]
        paths = (path for path, _ in self._slots.leaves[0])
        stacks = (np.stack([at_path(tree, path)[row] for tree, row in rows]) for path in paths)
        return map_tree(lambda _: next(stacks), self._slots.trees[0])


class Observations:
    """`rows` has a row for each environment, and is used whenever there is no slot to lend."""

    def __init__(self, rows: Tree, envs: int, batch_size: int, lends: bool) -> None:
        self._rows, self._leaves = rows, list(leaves(rows))
        row_bytes = sum(leaf.nbytes for _, leaf in self._leaves) // envs * lends
        self._slots = Slots(rows, envs, _SPARE_SLOTS) if envs * row_bytes >= _LEAST_BYTES else None
        self.ring = Ring(rows, envs, batch_size) if batch_size * row_bytes >= _LEAST_BYTES else None
        self._target = memoryview(mmap.mmap(-1, 1)).cast("b")  # a slot, _ROWS or _RING

    def in_lock_step(self) -> None:
        """Call it before each such command."""
        self._target[0] = min(self._slots.free(), default=_ROWS) if self._slots else _ROWS

    def out_of_lock_step(self) -> None:
        """Call it once, while the workers are idle."""
        self._target[0] = _RING if self.ring else _ROWS
        if self.ring:
            self.ring.empty()

    def write(self, envs: Array, observations: Sequence[Any]) -> None:
        target = self._target[0]
        if self.ring and target == _RING:
            self.ring.write(envs, observations)
            return
        for path, leaf in (
            self._slots.leaves[target] if self._slots and target >= 0 else self._leaves
        ):
            write_rows(leaf, path, envs, observations)

    def take_all(self) -> Tree:
        if self._slots and self._target[0] >= 0:
            return self._slots.lend(self._target[0])
        return map_tree(np.ndarray.copy, self._rows)

    def take(self, envs: Array) -> Tree:
        if self.ring:
            return self.ring.take(len(envs))
        return map_tree(lambda leaf: leaf.take(envs, 0), self._rows)
