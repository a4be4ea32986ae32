"""TorchRL's round-robin writer, whose cursor is that of its storage's ring."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from tensordict.utils import expand_as_right
from torchrl.data import replay_buffers as theirs

from pytdict import _core
from pytdict._torchrl.replay.adoption import Adopted, is_ours
from pytdict._torchrl.replay.ring import Positions, Ring


class RingWriter(theirs.TensorDictRoundRobinWriter, Adopted):
    """TorchRL's shared count of writes holds only those that the ring does not count."""

    their_class = theirs.TensorDictRoundRobinWriter

    @classmethod
    def suits(cls, writer: Any) -> bool:
        is_usual = type(writer) is cls.their_class and not writer._compilable
        return is_usual and not writer.tracks_generations

    def release(self) -> None:
        ring, cursor, count = self._ring, self._cursor, self._write_count
        self.__class__ = self.their_class
        if ring is not None:  # or else other processes may be counting already
            self._cursor, self._write_count = cursor, count

    def _their_state(self) -> dict[str, Any]:
        copy = self.their_class()
        copy._cursor, copy._write_count = self._cursor, self._write_count
        return {**vars(copy), "_storage": self._storage, "_rng": self._rng}

    @property
    def _ring(self) -> Ring | None:
        ring: Ring | None = self._storage.ring
        return ring

    @property
    def _cursor(self) -> int:
        ring = self._ring
        return int(self._cursor_value.value) if ring is None else ring.next_id % ring.capacity

    @_cursor.setter
    def _cursor(self, position: int) -> None:
        if position == self._cursor:
            return
        ring = self._ring
        if ring is None or len(ring) < ring.capacity:
            self._storage.release("have its cursor moved")
            self._cursor = position
            return
        with self.count_kept():
            ring.seek(position)

    @contextlib.contextmanager
    def count_kept(self) -> Iterator[None]:
        """For changes to the ring that are no writes of the program's."""
        count = self._write_count
        yield
        self._write_count = count

    def _in_ring(self) -> int:
        return 0 if (ring := self._ring) is None else ring.added

    @property
    def _write_count(self) -> int:
        return int(self._write_count_value.get_obj().value) + self._in_ring()

    @_write_count.setter
    def _write_count(self, count: int) -> None:
        self._write_count_value.get_obj().value = count - self._in_ring()

    def _write(self, data: Any, is_one_row: bool) -> Positions | None:
        """Give rows their "index" and add them. Returns their positions, or None once released."""
        storage, ring = self._storage, self._ring
        if not storage.accept_or_release(data):
            return None
        first, count = 0 if ring is None else ring.next_id, 1 if is_one_row else len(data)
        positions: Positions = np.arange(first, first + count) % storage.max_size
        index = torch.from_numpy(positions.reshape(()) if is_one_row else positions)
        data.set("index", index if index.ndim == data.ndim else expand_as_right(index, data))
        if (ids := storage.append(data, is_one_row)) is None:
            return None
        if count and (ids[0] != first or ids[-1] != first + count - 1):  # another writer came first
            positions = ids % storage.max_size
            labels = _core.torch_new_rows(storage.ring.model.select("index"), count)
            labels["index"].copy_(expand_as_right(torch.from_numpy(positions), labels))
            storage.ring.write(ids, labels, _core.BY_ID)
        return positions

    def _mark_update_entities(self, index: Any) -> None:
        for buffer in self._storage._attached_entities:
            if buffer._sampler is not self._storage.ring_sampler or not is_ours(buffer):
                buffer.mark_update(index)

    def add(self, data: Any) -> Any:
        if (positions := self._write(data, is_one_row=True)) is None:
            return self.add(data)
        self._mark_update_entities(index := int(positions[0]))
        return index

    def extend(self, data: Any) -> Any:
        if (positions := self._write(data, is_one_row=False)) is None:
            return self.extend(data)
        self._mark_update_entities(index := torch.from_numpy(positions))
        return index if data.device is None else index.to(data.device)

    def write_at(self, index: Any, data: Any) -> Any:
        self._storage.release("write at a position of its sampler's choice")
        return self.write_at(index, data)

    def _go_on_from(self, other: Any) -> None:
        ring = self._ring
        # TorchRL saves the cursor after the rows, by when other processes may have moved it on.
        if ring is not None and len(ring) == ring.capacity:
            self._cursor = other._cursor
        self._write_count = other._write_count

    def load_state_dict(self, state_dict: Any) -> None:
        (other := self.in_their_class()).load_state_dict(state_dict)
        self._go_on_from(other)

    def loads(self, path: Any) -> None:
        (other := self.in_their_class()).loads(path)
        self._go_on_from(other)

    def _empty(self, empty_write_count: bool = True) -> Any:
        if not self._storage.keep_or_release():
            return self._empty(empty_write_count)
        self._storage.clear()
        if empty_write_count:
            self._write_count = 0
