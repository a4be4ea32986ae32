"""TorchRL's prioritized sampler, on a ring's tree of priorities."""

from __future__ import annotations

import contextlib
import math
import multiprocessing
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torchrl.data import replay_buffers as theirs

from pytdict import _core
from pytdict._device.places import place
from pytdict._torch import handles
from pytdict._torch.dicts import TensorDict
from pytdict._torchrl.replay.adoption import Adopted
from pytdict._torchrl.replay.ring import Floats, Ring

_ALPHA, _HIGHEST = range(2)
_OWN_ATTRIBUTES = ("_storage", "_storage_ring", "_blank_ring", "_shared", "_owner", "_early")
_TREES = ("_sum_tree", "_min_tree")


def new_seed(generator: Any) -> int:
    """From where TorchRL's sampler takes its draws, so that the same calls make a run repeat."""
    if generator is None:
        return int(np.random.random() * (1 << 53)) + 1
    return int(torch.randint(1, 1 << 62, (), generator=generator, device=generator.device))


def _blank_rows(count: int) -> Any:
    return TensorDict({"": torch.zeros(count, dtype=torch.bool)}, [count])


def _on_host(numbers: Any, dtype: Any) -> Any:
    if isinstance(numbers, torch.Tensor):
        try:
            numbers = numbers.numpy()
        except (TypeError, RuntimeError):  # on a GPU, with a gradient, or bfloat16
            numbers = numbers.detach().cpu().double().numpy()
    return np.asarray(numbers, dtype).ravel()


class PrioritizedSampler(theirs.PrioritizedSampler, Adopted):
    """It uses the ring of its storage, or if that has none, a ring of blank rows."""

    their_class = theirs.PrioritizedSampler
    _storage_ring: Ring | None
    _blank_ring: Ring | None
    _early: Floats | None  # priorities that were loaded before their rows
    _owner: int | None  # the process that it belongs to, unless it is shared
    _shared: Any  # the alpha and the highest priority, which writers need too

    @classmethod
    def adopt(cls, sampler: Any, storage: Any) -> bool:
        device = getattr(storage, "device", None)
        if (
            type(sampler) is not cls.their_class
            or sampler._max_priority_within_buffer
            or sampler.dtype is not torch.float32
            or sampler.device.type != "cpu"
            or not (device is None or str(device) == "cpu")
            or storage.ndim != 1
            or not storage.max_size <= sampler.max_size < 1 << 32
        ):
            return False
        before = object.__new__(type(sampler))
        before.__dict__ = dict(vars(sampler))
        for name in (*_TREES, "_alpha", "_max_priority"):
            del vars(sampler)[name]
        sampler.__class__ = cls
        vars(sampler).update(dict.fromkeys(_OWN_ATTRIBUTES), _storage=storage, _owner=os.getpid())
        sampler._shared = multiprocessing.RawArray("d", 2)
        sampler.take(before)
        return True

    def use_ring(self, ring: Ring | None) -> None:
        """Its storage calls this as it makes a ring, and with None as it gives that up."""
        before, self._storage_ring = self._storage_ring, ring
        if ring is None and before is not None:
            self.set_scaled_priorities(before.priorities())

    def mark_shared(self) -> None:
        self._owner = None
        if self._storage_ring is None:
            self._blanks()

    def _state_for_child(self) -> dict[str, Any]:
        self.mark_shared()
        return super()._state_for_child()

    def _leave_parent(self) -> None:
        """After a fork, the priorities of a buffer that is not shared are this process's own."""
        if self._owner in (None, os.getpid()):
            return
        ring = self._storage_ring if self._storage_ring is not None else self._blank_ring
        self._owner, self._shared = os.getpid(), multiprocessing.RawArray("d", self._shared[:])
        self._storage_ring = self._blank_ring = None
        if getattr(self._storage, "ring_sampler", None) is self:
            self._storage.ring_sampler = None
        if ring is not None:
            self.set_scaled_priorities(ring.priorities())

    def _blanks(self) -> Ring:
        if self._blank_ring is None:
            where = place(_core.SHM, flags=_core.SPARSE)
            self._blank_ring = Ring.new(_blank_rows(1), self._storage.max_size, where, True)
        return self._blank_ring

    def _ring(self) -> Ring:
        self._leave_parent()
        # By its length the storage may find a ring that another process has made.
        size = len(self._storage) if self._storage_ring is None else 0
        if self._storage_ring is not None:
            return self._storage_ring
        ring = self._blanks()
        if len(ring) > size:
            ring.clear()
        if missing := size - len(ring):
            ring.extend(handles.to_handle(_blank_rows(missing)), self.scaled_default)
            if self._early is not None:
                self.set_scaled_priorities(self._early)
        return ring

    def scaled_priorities(self) -> Floats:
        """By position. A sampler may be loaded before its storage, and so know of more rows."""
        if self._early is not None:
            return self._early
        return self._ring().priorities() if len(self._storage) else np.empty(0, np.float32)

    def set_scaled_priorities(self, scaled: Floats) -> None:
        self._early = None
        (known,) = np.nonzero(scaled > 0)
        if len(there := known[known < len(self._storage)]):
            self._ring().set_priorities(there, scaled[there])
        if len(there) < len(known):
            self._early = scaled

    def _their_state(self) -> dict[str, Any]:
        copy = object.__new__(self.their_class)
        copy.__dict__ = {name: it for name, it in vars(self).items() if name not in _OWN_ATTRIBUTES}
        copy._alpha = self._alpha
        copy._init()
        copy._max_priority = self._max_priority
        scaled = torch.from_numpy(self.scaled_priorities())
        (known,) = torch.nonzero(scaled > 0, as_tuple=True)
        for name in _TREES:
            getattr(copy, name)[known] = scaled[known]
        return vars(copy)  # type: ignore[no-any-return]

    def take(self, other: Any) -> None:
        """Copy the settings and priorities of one of TorchRL's."""
        self._leave_parent()
        highest = other._max_priority[0]
        self._shared[:] = other.alpha, -math.inf if highest is None else float(highest)
        self._beta, self._eps = other.beta, other._eps
        if highest is not None:  # or else it has no priorities
            self.set_scaled_priorities(other._sum_tree[np.arange(self._storage.max_size)])

    @contextlib.contextmanager
    def _changing(self) -> Iterator[Any]:
        copy = self.in_their_class()
        yield copy
        self.take(copy)

    def _keep_or_release(self, storage: Any) -> bool:
        """Given another storage than its own, it goes back to TorchRL."""
        if storage is None or storage is self._storage:
            return True
        if getattr(self._storage, "ring_sampler", None) is self:
            self._storage.ring_sampler = None
        self.__dict__, self.__class__ = self._their_state(), self.their_class
        return False

    @property
    def _alpha(self) -> float:
        return self._shared[_ALPHA]  # type: ignore[no-any-return]

    @_alpha.setter
    def _alpha(self, value: float) -> None:
        self._shared[_ALPHA] = value

    @property
    def alpha(self) -> float:
        return self._alpha

    @alpha.setter
    def alpha(self, value: float) -> None:
        if value != self._alpha:
            with self._changing() as copy:
                copy.alpha = value

    @property
    def _max_priority(self) -> tuple[Any, Any]:
        """TorchRL uses the position only with max_priority_within_buffer."""
        if (highest := self._shared[_HIGHEST]) == -math.inf:
            return None, None
        return torch.tensor(highest), torch.tensor(0)

    @property
    def _sum_tree(self) -> Any:
        return self.in_their_class()._sum_tree

    @property
    def _min_tree(self) -> Any:
        return self.in_their_class()._min_tree

    @property
    def device(self) -> Any:
        return torch.device("cpu")

    @property
    def scaled_default(self) -> float:
        """What new rows are drawn by. Their priority is the highest that any has had, or 1."""
        shared = self._shared
        if shared[_HIGHEST] == -math.inf:
            shared[_HIGHEST] = 1
        return (shared[_HIGHEST] + self._eps) ** shared[_ALPHA]  # type: ignore[no-any-return]

    def draw(self, batch_size: int, with_rows: bool) -> tuple[Any, Any, Any]:
        if not len(ring := self._ring()):
            raise RuntimeError("Cannot sample from an empty storage.")
        return ring.draw(batch_size, new_seed(self._rng), float(self._beta), with_rows)

    def sample(self, storage: Any, batch_size: int) -> tuple[Any, dict[str, Any]]:
        if not self._keep_or_release(storage):
            return self.sample(storage, batch_size)
        _, index, weights = self.draw(batch_size, False)
        return index, {"priority_weight": weights}

    def update_priority(self, index: Any, priority: Any, *, storage: Any = None) -> None:
        if not self._keep_or_release(storage):
            return self.update_priority(index, priority, storage=storage)
        positions, values = _on_host(index, np.int64), _on_host(priority, np.float32)
        if len(values) == 1:
            values = values.repeat(len(positions))
        elif len(values) != len(positions):
            raise RuntimeError(
                "priority should be a number or an iterable of the same length as index. "
                f"Got {len(values)} priorities for {len(positions)} indices."
            )
        ring, self._early = self._ring(), None
        if not len(values):
            return
        # Each argmax() takes a fraction of the time of a max(), and finds a NaN too.
        unsigned = positions.view(np.uint64)
        if unsigned[unsigned.argmax()] >= len(ring):
            if positions.max() >= self.max_size:
                raise IndexError(f"index {positions.max()} is beyond the sampler's capacity")
            is_there = unsigned < len(ring)  # -1 is a row that TorchRL's writer has refused
            return self.update_priority(positions[is_there], values[is_there])
        least, highest = float(values[values.argmin()]), float(values[values.argmax()])
        if not (least >= 0 and highest < math.inf):
            bad = highest if least >= 0 else least
            raise ValueError(f"a priority is {bad}; it must be finite and not negative")
        shared = self._shared
        ring.set_priorities(positions, (values + float(self._eps)) ** shared[_ALPHA])
        if highest > shared[_HIGHEST]:
            shared[_HIGHEST] = highest

    def _empty(self) -> None:
        self._leave_parent()
        if self._blank_ring is not None:
            self._blank_ring.clear()
        self._early = None
        self._shared[_HIGHEST] = -math.inf

    def state_dict(self) -> Any:
        return self.in_their_class().state_dict()

    def load_state_dict(self, state_dict: Any) -> None:
        with self._changing() as copy:
            copy.load_state_dict(state_dict)

    def dumps(self, path: Any) -> None:
        self.in_their_class().dumps(path)

    def loads(self, path: Any) -> None:
        with self._changing() as copy:
            copy.loads(path)
