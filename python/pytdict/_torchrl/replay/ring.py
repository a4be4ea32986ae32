"""A ring as TorchRL sees one: torch dicts, found by their positions."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from tensordict.utils import expand_as_right

from pytdict import _core
from pytdict._device.places import PathLike
from pytdict._dict.base import new_dict
from pytdict._dict.classes import TensorDict as Handle
from pytdict._ipc.shared_object import SharedObject
from pytdict._replay.windows import FrameStack, stack_arguments
from pytdict._torch import handles
from pytdict._torch.dicts import TensorDict

Positions = NDArray[np.int64]
Floats = NDArray[np.float32]

_CHUNK_BYTES = 32 << 20
_WAIT_FOR_WRITER = 10.0  # seconds


@functools.lru_cache(16)
def _without_keys(count: int, row_shape: tuple[int, ...]) -> Any:
    return new_dict((count, *row_shape))


class Ring(SharedObject):
    """It draws by the very priorities that it is given, so that a sampler's alpha can change."""

    def __init__(self, core: _core.Replay) -> None:
        self._core, self._counts = core, core.counts
        self.capacity = core.counts()[2]
        self.model = handles.from_handle(core.data()[:0]).clone()
        self._row_shape = tuple(self.model.batch_size[1:])
        self._drawn_keys = self.model.exclude("index")

    @classmethod
    def new(
        cls,
        model: Any,
        capacity: int,
        place: _core.Place,
        has_priorities: bool,
        frames: Sequence[FrameStack] = (),
    ) -> Self:
        alpha, eps = (1, sys.float_info.min) if has_priorities else (0, 0)
        seed, episode_keys, limits = 0, (None, None, None, None), (0, 0, 0)
        options = (seed, alpha, eps, episode_keys, stack_arguments(frames), *limits)
        return cls(_core.new_replay(handles.to_handle(model), capacity, place, *options))

    @classmethod
    def open(cls, path: PathLike) -> Self:
        return cls(_core.open_replay(os.fsencode(path)))

    @classmethod
    def _from_descriptor(cls, fd: int) -> Self:
        return cls(_core.attach_replay(None, fd))

    def _describe_segment(self) -> tuple[int, tuple[Any, ...]]:
        return self._core.fileno(), ()

    def __reduce__(self) -> Any:
        return self._reduce_to_descriptor()

    def __len__(self) -> int:
        return self._counts()[0]

    @property
    def next_id(self) -> int:
        return self._counts()[1]

    @property
    def added(self) -> int:
        return self._counts()[3]

    @contextlib.contextmanager
    def counts_frozen(self) -> Iterator[None]:
        """So that the parts of a checkpoint agree, while other processes go on adding."""
        counts = self._core.counts()
        self._counts = lambda: counts
        try:
            yield
        finally:
            self._counts = self._core.counts

    def clear(self) -> None:
        self._core.clear()

    def views(self) -> Any:
        """Every position, filled or not, of all but the frame stacks."""
        return self._unlocked(self._core.data_without_stacks())

    def copy_on_write(self) -> Any:
        """views(), whose changes stay in this process."""
        return self._unlocked(Handle.open(f"/proc/self/fd/{self._core.fileno()}", "c")["data"])

    def _unlocked(self, handle: Any) -> Any:
        found = handles.from_handle(handle)
        return TensorDict(found.copy(), found.batch_size, device=self.model.device)

    def new_rows(self, count: int) -> Any:
        return _core.torch_new_rows(self.model, count)

    def extend(self, handle: Any, priority: float | Floats | None) -> Positions:
        """Add the rows of one of the library's dicts, and return their ids."""
        ids = np.empty(len(handle), np.int64)
        given = None if priority is None else np.full(len(ids), priority, np.float32)
        self._core.extend(handle, ids, None, None, given)
        return ids

    def chunks(self, start: int, stop: int) -> Iterator[slice]:
        step = _CHUNK_BYTES // self.new_rows(1).bytes() + 1
        return (slice(at, min(at + step, stop)) for at in range(start, stop, step))

    def seek(self, position: int) -> None:
        """Move the cursor of a full ring, by adding the rows before that position again."""
        try:
            priorities = np.nan_to_num(self.priorities(), nan=1)
        except RuntimeError:  # it has none
            priorities = None
        start = self.next_id
        for part in self.chunks(start, start + (position - start) % self.capacity):
            positions = np.arange(part.start, part.stop) % self.capacity
            rows = _core.torch_wrap_dict(self.read(positions)[0])
            self.extend(rows, None if priorities is None else priorities[positions])

    def write(self, where: Positions, rows: Any, flags: int = 0) -> None:
        self._core.write(where, handles.to_handle(rows), flags, None)

    def read(self, positions: Positions, waits: bool = True) -> tuple[Any, Positions]:
        """A copy of the rows, and their positions. Whole rows stand in for unfinished ones."""
        rows, ids = self.new_rows(len(positions)), np.empty_like(positions)
        timeout = _WAIT_FOR_WRITER * waits
        count = self._core.read(positions, _core.torch_wrap_dict(rows), 0, ids, timeout)
        if count == len(positions):
            return rows, positions
        others, where, _ = self.draw(len(positions) - count, 0, None)
        rows[count:] = others.set("index", expand_as_right(where, others))
        found, order, taken = ids[:count] % self.capacity, [], 0
        for i, position in enumerate(positions):
            is_found = taken < count and found[taken] == position
            order.append(taken if is_found else count + i - taken)
            taken += int(is_found)
        return rows[order], np.concatenate([found, where.numpy()])[order]

    def draw(
        self, count: int, seed: int, beta: float | None, with_rows: bool = True
    ) -> tuple[Any, Any, Any]:
        """Rows less their "index", with positions and weights. A `beta` draws by priority."""
        if with_rows:
            out = _core.torch_wrap_dict(rows := _core.torch_new_rows(self._drawn_keys, count))
        else:
            rows, out = None, _without_keys(count, self._row_shape)
        ids, weights = np.empty(count, np.int64), np.empty(count, np.float32)
        sampler = _core.SAMPLE_UNIFORM if beta is None else _core.SAMPLE_PRIORITIZED
        dims, mask_key, windows, min_size, drop_last = 1, None, None, 0, False
        layout = (dims, sampler, mask_key, windows, _core.SKIP_MISSING)
        options: Any = (min_size, seed, beta or 0, ids, weights, drop_last, _WAIT_FOR_WRITER)
        self._core.sample(out, *(layout + options))
        if self.next_id > self.capacity:
            ids %= self.capacity
        return rows, torch.from_numpy(ids), torch.from_numpy(weights)

    def _ids_at(self, positions: Positions) -> Positions:
        """Of the latest rows that were put there. All of them are below len(self)."""
        oldest = self.next_id - self.capacity
        return (positions - oldest) % self.capacity + oldest if oldest > 0 else positions

    def set_priorities(self, positions: Positions, priorities: Floats) -> None:
        self._core.set_priorities(self._ids_at(positions), priorities)

    def priorities(self) -> Floats:
        """By position, with NaN for a row that is unfinished."""
        found = np.empty(len(self), np.float32)
        self._core.get_priorities(self._ids_at(np.arange(len(found))), found)
        return found
