"""A few rows of a large dict, kept in RAM or on a GPU."""

from __future__ import annotations

import contextlib
import json
import math
import operator
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from pytdict import _core, _handles
from pytdict._classes import TensorDictBase
from pytdict._closing import Closing
from pytdict._devices import Device, PathLike, device_name, is_gpu, place_on
from pytdict._leaves import Leaves
from pytdict._storage import Format, _format_for, _make_parents, check_not_in_use, tables_in_use

Policy: TypeAlias = Literal["lfu", "dataset", "lru"]
_POLICIES = ("lfu", "dataset", "lru")


def policy_number(policy: str) -> int:
    if policy not in _POLICIES:
        raise ValueError(f"the policy is 'lfu', 'dataset' or 'lru', not {policy!r}")
    return _POLICIES.index(policy)


class CacheInfo(NamedTuple):
    free_slots: int
    held_slots: int
    hits: int  # these two count the distinct rows of each prepare()
    misses: int
    lookups: int  # and these two every id
    missed_lookups: int
    evictions: int
    rows_in: int  # from the table to the slots
    bytes_in: int
    rows_out: int
    bytes_out: int

    @property
    def miss_ratio(self) -> float:
        return self.missed_lookups / max(self.lookups, 1)


def _count_slots(table: TensorDictBase, slots: int | None, ratio: float | None) -> int:
    """0 leaves it to the library."""
    if slots is not None and ratio is not None:
        raise ValueError("give slots or ratio, not both")
    if ratio is not None:
        if not 0 < ratio < math.inf:
            raise ValueError(f"the ratio must be positive, not {ratio}")
        return max(math.floor(math.prod(table._shape[:1]) * ratio), 1)
    if slots is not None and operator.index(slots) < 1:
        raise ValueError(f"a cache needs at least one slot, not {slots}")
    return slots or 0


class RowCache(Closing):
    """Keeps rows of `table`, a dict of batch size [rows], in `slots`, a dict with the same keys.

    There are `slots` of them, or `ratio` (by default 0.01) of the rows, on `device` or else the
    CPU. The table is not copied, and a resident row is stale there until it is written back.
    """

    def __init__(
        self,
        table: Any,
        slots: int | None = None,
        *,
        ratio: float | None = None,
        policy: Policy = "lfu",
        device: Device = None,
    ) -> None:
        self._table = _handles.Kept(table, "the table")
        eviction = policy_number(policy)
        self._device = "cpu" if device is None else device_name(device)
        count = _count_slots(self._table.handle, slots, ratio)
        self._core = _core.Cache(self._table.handle, count, eviction, self._device)
        self._leaves, self._policy = self._table.leaves, policy
        self._mapped_from = self._table.handle._mapped_from
        self._slots = self._table.like(self._view(True))
        self._loan: Any = None  # shared by the PyTorch modules on this cache
        self._slot_count = len(self._view(True))
        tables_in_use[self] = self._view(False)

    def _give(self, leaves: Leaves) -> None:
        """Give results in another backend than the table's."""
        self._table = _handles.Kept(leaves.to_dict(self._view(False)), "the table")
        self._leaves, self._slots = leaves, self._table.like(self._view(True))

    def _view(self, of_slots: bool) -> Any:
        return self._core.view(of_slots)._borrowed_from(None if of_slots else self._mapped_from)

    @contextlib.contextmanager
    def _moving_rows(self) -> Iterator[None]:
        """Tells autograd of the rows that come and go."""
        if self._table.td is None:
            yield
            return
        before = self.info()
        yield
        after = self.info()
        if after.rows_in != before.rows_in:
            self._slots.note_writes()
        if after.rows_out != before.rows_out:
            self._table.note_writes()

    @property
    def table(self) -> Any:
        """A view of the leaves that the table had when the cache was made."""
        return self._table.lend(self._view(False))

    @property
    def slots(self) -> Any:
        return self._slots.lend(self._view(True))

    def _integers(self, values: Any) -> _core.Tensor:
        is_empty = isinstance(values, list | tuple | range) and not values
        return self._leaves.numbers(np.empty(0, np.int64) if is_empty else values)

    def reorder(self, frequencies: Any = None, warm_up: float = 0.7) -> None:
        """Rank the ids by frequency, and fill `warm_up` of an empty cache with the commonest."""
        given = () if frequencies is None else (self._leaves.numbers(frequencies),)
        with self._moving_rows():
            self._core.reorder(warm_up, *given)

    def prepare(self, ids: Any, *, read_only: bool = False) -> Any:
        """Make the rows resident, and give a slot for each id, in the shape of `ids`.

        `read_only` promises that those slots will not be written, which spares writing them back.
        With PyTorch the result is on the slots' GPU, if they are on one.
        """
        wanted = self._integers(ids)
        slots = np.empty(wanted.shape, np.int64)
        with self._moving_rows():
            self._core.prepare(wanted, read_only, slots)
        if is_gpu(self._device) and self._leaves.reads_gpus:
            return self._leaves.to_leaf(self._leaves.numbers(slots).clone(place_on(self._device)))
        return self._leaves.from_numpy(slots)

    def admit(self, id: int, *, read_only: bool = False) -> int:
        """Make one row resident without counting a lookup, and give its slot."""
        with self._moving_rows():
            return self._core.admit(id, read_only)

    def evict(self) -> int:
        """Write one victim back, free its slot, and give its id."""
        with self._moving_rows():
            return self._core.evict()

    def _hold(self, slots: Any, whether: bool) -> None:
        tensor = self._integers(slots)
        if "int" not in tensor.dtype:
            raise TypeError(f"slots are integers, not {tensor.dtype}")
        self._core.hold(np.asarray(tensor.clone(place_on("cpu"))).astype(np.int64), whether)

    def hold(self, slots: Any) -> None:
        """Keep the rows in these slots from leaving, until each has been let go as often."""
        self._hold(slots, True)

    def let_go(self, slots: Any) -> None:
        self._hold(slots, False)

    def _settle(self) -> None:
        """Take in what was assigned to a module's `weight.data`."""
        if self._loan is not None:
            self._loan.take_assigned_data(self)

    def write_back(self) -> None:
        """Bring the table up to date. The rows stay resident."""
        self._settle()
        with self._moving_rows():
            self._core.write_back()

    def flush(self) -> None:
        """Write back, and empty the cache."""
        self._settle()
        with self._moving_rows():
            self._core.flush()

    def save(
        self,
        path: PathLike,
        *,
        format: Format | None = None,
        existsok: bool = True,
        metadata: Mapping[str, str] | None = None,
        progress: Callable[[int, int], object] | None = None,
    ) -> None:
        """Write back, and save() the table. The file that it is mapped from is only flushed."""
        if self._mapped_from == os.path.realpath(path):
            self.write_back()
            self._view(False).save(
                path, format=format, existsok=existsok, metadata=metadata, progress=progress
            )
            return
        check_not_in_use(path)
        self._settle()
        _make_parents(path)
        flags = 0 if existsok else _core.NO_REPLACE
        described = None if metadata is None else json.dumps(dict(metadata))
        self._core.save(os.fsencode(path), format or _format_for(path), flags, described, progress)

    def load_(self, source: Any) -> None:
        """Copy a dict with the table's keys into the table, and drop the resident rows."""
        self._settle()
        self._core.load(_handles.source(source, self._leaves, self._view(False)._shape))
        self._table.note_writes()

    def slot_of(self, id: int) -> int | None:
        return self._core.slot_of(id)

    def id_in(self, slot: int) -> int | None:
        return self._core.id_in(slot)

    def rank_of(self, id: int) -> int | None:
        return self._core.rank_of(id)

    def info(self) -> CacheInfo:
        return CacheInfo(*self._core.info())

    def close(self) -> None:
        """Write back for the last time. Bags on it stop working, but keep the slots' memory."""
        try:
            self._settle()
        finally:
            self._core.close()
            self._table.release()
            self._loan = None
            tables_in_use.pop(self, None)

    def __reduce__(self) -> Any:
        raise TypeError("a cache cannot be copied or pickled; save() its table")
