"""The buffers. They adopt what they can, and have short paths for the calls of a training loop."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Sequence
from multiprocessing.context import get_spawning_popen
from typing import Any, TypeAlias

import torch
from tensordict import unravel_key
from tensordict.utils import expand_as_right
from torchrl.data import replay_buffers as theirs
from torchrl.data.replay_buffers.replay_buffers.base import _storage_index
from torchrl.data.replay_buffers.storages.utils import _collate_id
from torchrl.data.replay_buffers.utils import pin_memory_output

from pytdict import _core
from pytdict._base.instances import LikeTheirs
from pytdict._dict.keys import Key
from pytdict._replay.windows import FrameStack
from pytdict._torch.dicts import TensorDict
from pytdict._torch.private_api import access
from pytdict._torchrl.replay.adoption import is_ours
from pytdict._torchrl.replay.sampler import PrioritizedSampler
from pytdict._torchrl.replay.slices import SliceSampler
from pytdict._torchrl.replay.storage import RingStorage, without_stacks

Frames: TypeAlias = "Key | FrameStack | list[Key | FrameStack] | None"

_NO_CONTEXT = contextlib.nullcontext()
_TENSOR_STORAGES = (theirs.TensorStorage, theirs.LazyTensorStorage, theirs.LazyMemmapStorage)
_ROW_SAMPLERS = (theirs.RandomSampler, theirs.SamplerWithoutReplacement, PrioritizedSampler)


class _Polling(contextlib.nullcontext[None]):
    """In place of a condition between processes, whose lock a killed collector would keep."""

    def notify_all(self) -> None:
        pass

    def wait(self, timeout: float | None) -> None:
        time.sleep(min(timeout or 1, 0.001))


class _Meta(LikeTheirs, type(theirs.ReplayBuffer)):  # type: ignore[misc]
    pass


def _as_list(frames: Frames) -> Sequence[Key | FrameStack]:
    given = frames if isinstance(frames, list) else [] if frames is None else [frames]
    for it in given:
        parts = it if isinstance(it, tuple) else (it,)
        if not isinstance(it, FrameStack) and not all(isinstance(part, str) for part in parts):
            raise TypeError(f"frames is a key, a FrameStack or a list of those, not {frames!r}")
    return list(given)


def _shallow_copy(td: Any) -> Any:
    """The writer adds "index", which the caller's dict must not get."""
    copy = _core.torch_copy(td)
    return td.copy() if copy is None else copy


def _for_each_step(value: Any, rows: Any) -> Any:
    return value if len(rows.batch_size) == 1 else expand_as_right(value, rows)


class TensorDictReplayBuffer(theirs.TensorDictReplayBuffer, metaclass=_Meta):
    """TorchRL's buffer, with its arguments, whose rows and priorities are in a ring.

    - `frames`: the key of a stack of frames, such as "pixels", a `FrameStack`, or a list of those.
      Each frame is then stored once, whichever rows have it there or under "next".

    >>> import torch
    >>> from torchrl.data import LazyTensorStorage
    >>> from pytdict.torch import TensorDict
    >>> buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(100), batch_size=8)
    >>> buffer.extend(TensorDict({"observation": torch.zeros(3, 4)}, [3]))
    tensor([0, 1, 2])
    >>> buffer.sample()["observation"].shape
    torch.Size([8, 4])
    """

    __module__ = "pytdict.torchrl"
    _sync = True  # unless a prioritized buffer is asked for TorchRL's own way to share

    def __init__(self, *, frames: Frames = None, **options: Any) -> None:
        self._frames = _as_list(frames)
        super().__init__(**options)

    def _init(self) -> None:
        if not self._initialized:
            compilable = self._init_compilable
            super()._init()
            self._adopt(compilable)

    def _adopt(self, compilable: bool) -> None:
        storage, sampler = self._storage, self._sampler
        compilable = compilable or storage._compilable
        obstacle = RingStorage.obstacle(storage, self._writer, sampler, bool(self._frames))
        if obstacle and self._frames:
            raise ValueError(f"`frames` does not go with {obstacle}")
        is_prioritized = not compilable and PrioritizedSampler.adopt(sampler, storage)
        if not compilable:
            SliceSampler.adopt(sampler)
        if not obstacle:
            RingStorage.adopt(
                storage, self._writer, sampler if is_prioritized else None, self._frames
            )
        if self.shared:
            self._mark_shared()

    def __setstate__(self, state: dict[str, Any]) -> None:
        is_copy = "_sample_calls_context" in state  # or else it is the parent process's buffer
        super().__setstate__(state)
        SliceSampler.adopt(self._sampler)
        parts = (self._storage, self._sampler, self._writer)
        # In a pickle of one of its parts, that part is still empty.
        if is_copy and all(vars(it) for it in parts):
            self._adopt(False)

    def _has_transform(self) -> bool:
        return self._transform is not None and len(self._transform) > 0

    # Processes.

    def share(self, shared: bool = True) -> Any:
        """Let other processes use it. From then on its rows cannot gain keys."""
        super().share(shared)
        if shared:
            self._readiness_condition = _Polling()
            self._mark_shared()
        return self

    def _mark_shared(self) -> None:
        for part in (getattr(self, "_storage", None), getattr(self, "_sampler", None)):
            if isinstance(part, RingStorage | PrioritizedSampler):
                part.mark_shared()

    @contextlib.contextmanager
    def _capture_prefetch_state(self, **options: Any) -> Iterator[Any]:
        """TorchRL makes each kind of checkpoint within this."""
        with super()._capture_prefetch_state(**options) as state, contextlib.ExitStack() as stack:
            if self.shared and get_spawning_popen() is None:
                stack.enter_context(self._write_lock)
                if isinstance(self._storage, RingStorage) and self._storage.ring is not None:
                    stack.enter_context(self._storage.ring.counts_frozen())
            yield state

    def _needs_no_lock(self) -> bool:
        """Whether each row is drawn by itself, from a ring, which gives only whole ones."""
        storage, sampler = self._storage, self._sampler
        return (
            isinstance(storage, RingStorage)
            and storage.ring is not None
            and (type(sampler) is theirs.RandomSampler or sampler is storage.ring_sampler)
            and self._sample_unit is None
            and self._sync
            and len(storage._attached_entities) == 1
        )

    @property
    def _write_lock(self) -> Any:
        lock = vars(self)["_write_lock"]
        return _NO_CONTEXT if self.shared and self._needs_no_lock() else lock

    @_write_lock.setter
    def _write_lock(self, lock: Any) -> None:
        self.__dict__["_write_lock"] = lock

    # Adding.

    def _writes_directly(self, data: Any) -> bool:
        """Whether there is nothing to do but the write."""
        return (
            self._initialized
            and is_ours(self)
            and isinstance(self._storage, RingStorage)
            and self._sync
            and not self._has_transform()
            and not self._dim_extend
            and isinstance(data, TensorDict)
            and data.get(self.priority_key, None) is None
        )

    def add(self, data: Any) -> Any:
        """Add one row, and return its position."""
        if not self._writes_directly(data) or data.ndim:
            return super().add(data)
        return self._add(_shallow_copy(data))

    def extend(self, tensordicts: Any, *, update_priority: bool | None = None) -> Any:
        """Add the rows along batch dim 0, and return their positions."""
        if not self._writes_directly(tensordicts):
            return super().extend(tensordicts, update_priority=update_priority)
        return self._extend(_shallow_copy(tensordicts))

    # Sampling.

    def _draw(self, batch_size: int) -> tuple[Any, dict[str, Any]]:
        storage, sampler, unit = self._storage, self._sampler, self._sample_unit
        in_ring = isinstance(storage, RingStorage) and storage.is_read_through_ring()
        if in_ring and sampler is storage.ring_sampler and unit is None:
            rows, index, weights = sampler.draw(batch_size, True)
            access.entries(rows)["index"] = _for_each_step(index, rows)
            return rows, {"priority_weight": weights, "index": index}
        with without_stacks() if self._frames else _NO_CONTEXT:
            index, info = sampler.sample(storage, batch_size)
            if unit is not None:
                index, info = unit.expand(index, info, storage)
        rows, drawn = None, index[0] if type(index) is tuple and len(index) == 1 else index
        if (
            type(drawn) is torch.Tensor
            and drawn.dtype is torch.int64
            and drawn.device == storage.device
        ):
            if in_ring:
                # To wait for a writer is of no use if any other row will do.
                rows, drawn = storage.gather(drawn, waits=not self._needs_no_lock())
                index = (drawn,) if type(index) is tuple else drawn
            elif storage.initialized:
                rows = _core.torch_index(storage._storage, drawn)
        info["index"] = index
        return storage.get(_storage_index(index, storage)) if rows is None else rows, info

    def _draws_directly(self) -> bool:
        storage = self._storage
        return (
            (isinstance(storage, RingStorage) or type(storage) in _TENSOR_STORAGES)
            and storage.device != "auto"
            and storage.ndim == 1
            and not storage._compilable
            and not self._writer.tracks_generations
            and self._sync
        )

    def _sample(self, batch_size: int) -> Any:
        if self._draws_directly():
            return self._sample_directly(batch_size)
        return super()._sample(batch_size)

    @pin_memory_output  # type: ignore[untyped-decorator]
    def _sample_directly(self, batch_size: int) -> Any:
        with self._replay_lock, self._write_lock:
            rows, info = self._draw(batch_size)
        rows = self._sampler._set_sample_names(self._collate_fn(rows))
        if self._has_transform():
            with rows.unlock_():
                rows = self._transform(rows)
        return rows, info

    def _only_draws(self, batch_size: int | None) -> bool:
        """Whether a sample is just some rows and their index, and needs no warning or waiting."""
        return (
            self._initialized
            and batch_size is not None
            and self._batch_size in (None, batch_size)
            and type(self._sampler) in _ROW_SAMPLERS
            and self._collate_fn is _collate_id
            and self._sample_unit is None
            and self._sample_dependency is None
            and not (self._prefetch or self._pin_memory or self._service_shutdown)
            and not self._has_transform()
            and is_ours(self)
            and self._draws_directly()
            and isinstance(self._storage._storage, TensorDict)
        )

    def sample(
        self, batch_size: int | None = None, return_info: bool = False, *args: Any, **options: Any
    ) -> Any:
        """Draw a batch, which has the rows' "index", and their "priority_weight" if any."""
        size = self._batch_size if batch_size is None else batch_size
        if args or options or not self._only_draws(size):
            return super().sample(batch_size, return_info, *args, **options)
        with self._replay_lock:
            with self._write_lock:
                rows, info = self._draw(size)
            if self.shared:
                self._increment_counter("_sample_call_count_value", 1)
                self._increment_counter("_sampled_item_count_value", len(rows))
            else:
                self._sample_call_count_value += 1
                self._sampled_item_count_value += rows.batch_size[0]
        for key, value in info.items():
            access.entries(rows)[key] = _for_each_step(value, rows)
        return (rows, info) if return_info else rows

    def update_tensordict_priority(self, data: Any) -> Any:
        """Give the rows at the batch's "index" the priorities under `priority_key`."""
        if self._initialized and type(self._sampler) is PrioritizedSampler and data.ndim == 1:
            index, priority = data.get("index", None), data.get(self.priority_key, None)
            if (
                self._sample_unit is None
                and is_ours(self)
                and index is not None
                and priority is not None
                and index.numel() == priority.numel() == data.batch_size[0]
            ):
                with self._replay_lock, self._write_lock:
                    return self._sampler.update_priority(index, priority, storage=self._storage)
        return super().update_tensordict_priority(data)

    # These look at `storage[:]` for other entries than the stacks.

    can_sample = without_stacks()(theirs.TensorDictReplayBuffer.can_sample)
    wait_until_sampleable = without_stacks()(theirs.TensorDictReplayBuffer.wait_until_sampleable)
    set_ = without_stacks()(theirs.TensorDictReplayBuffer.set_)
    set_at_ = without_stacks()(theirs.TensorDictReplayBuffer.set_at_)

    def __getitem__(self, index: Any) -> Any:
        if (
            self._frames
            and isinstance(index, str | tuple)
            and unravel_key(index)
            and not self._has_transform()
        ):
            with without_stacks():
                found = self[:].get(index, None)
            if isinstance(found, torch.Tensor):
                return found
        return super().__getitem__(index)


class TensorDictPrioritizedReplayBuffer(
    TensorDictReplayBuffer, theirs.TensorDictPrioritizedReplayBuffer
):
    """TorchRL's prioritized buffer, with its arguments and `frames`. Processes can share it."""

    __module__ = "pytdict.torchrl"
