"""TorchRL's round-robin writer, whose cursor is that of its storage's ring."""

from __future__ import annotations

from typing import Any

import torch
from torchrl.data import replay_buffers as theirs

from pytdict._torchrl.replay.adoption import Adopted


class TensorDictRoundRobinWriter(theirs.TensorDictRoundRobinWriter, Adopted):
    """TorchRL's shared count of writes holds only those that the ring does not count."""

    their_class = theirs.TensorDictRoundRobinWriter

    @classmethod
    def suits(cls, writer: Any) -> bool:
        is_usual = type(writer) is cls.their_class and not writer._compilable
        return is_usual and not writer.tracks_generations

    @classmethod
    def adopt(cls, writer: Any) -> None:
        writer.__class__ = cls

    def release(self) -> None:
        if self._storage.ring is None:  # other processes may be counting already
            self.__class__ = self.their_class
            return
        cursor, count = self._cursor, self._write_count
        self.__class__ = self.their_class
        self._cursor, self._write_count = cursor, count

    def _their_state(self) -> dict[str, Any]:
        copy = self.their_class()
        copy._cursor, copy._write_count = self._cursor, self._write_count
        return vars(copy) | {"_storage": self._storage, "_rng": self._rng}

    @property
    def _cursor(self) -> int:
        ring = self._storage.ring
        if ring is None:
            return self._cursor_value.value  # type: ignore[no-any-return]
        return ring.next_id % ring.capacity  # type: ignore[no-any-return]

    @_cursor.setter
    def _cursor(self, position: int) -> None:
        if not self._storage.seek(position):
            self._cursor = position

    def _in_ring(self) -> int:
        ring = self._storage.ring
        return 0 if ring is None else ring.added  # type: ignore[no-any-return]

    @property
    def _write_count(self) -> int:
        return self._write_count_value.get_obj().value + self._in_ring()  # type: ignore[no-any-return]

    @_write_count.setter
    def _write_count(self, count: int) -> None:
        self._write_count_value.get_obj().value = count - self._in_ring()

    def _after_writing(self, index: Any) -> None:
        for buffer in self._storage._attached_entities:
            if buffer._sampler is not self._storage.ring_sampler:
                buffer.mark_update(index)

    def add(self, data: Any) -> Any:
        positions = self._storage.append(data, is_one_row=True)
        if positions is None:
            return self.add(data)
        self._after_writing(index := int(positions[0]))
        return index

    def extend(self, data: Any) -> Any:
        positions = self._storage.append(data, is_one_row=False)
        if positions is None:
            return self.extend(data)
        self._after_writing(index := torch.from_numpy(positions))
        return index if data.is_cpu or data.device is None else index.to(data.device)

    def write_at(self, index: Any, data: Any) -> Any:
        self._storage.release("write_at()")
        return self.write_at(index, data)

    def _empty(self, empty_write_count: bool = True) -> None:
        self._storage.clear()
        if empty_write_count:
            self._write_count = 0
