"""TorchRL's lazy storages, with their rows in a ring."""

from __future__ import annotations

import contextlib
import operator
import os
import shutil
import threading
import warnings
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase, is_non_tensor
from torchrl.data import replay_buffers as theirs

from pytdict import _core
from pytdict._device.places import place
from pytdict._replay.windows import FrameStack
from pytdict._torch import handles
from pytdict._torch.private_api import access
from pytdict._torch.private_api.classes import THEIRS, recast
from pytdict._torchrl.replay import checkpoints
from pytdict._torchrl.replay.adoption import Adopted
from pytdict._torchrl.replay.ring import Positions, Ring
from pytdict._torchrl.replay.writer import RingWriter

_FILE_NAME = "replay.tdict"
_NOT_PLAIN = "hold other rows than tensordicts of plain tensors on the CPU, without gradients"
_OWN_ATTRIBUTES = (
    "ring_sampler",
    "is_shared",
    "_ring",
    "_writer",
    "_frames",
    "_owner",
    "_views",
    "_leaves",
    "_keys",
    "_has_fixed_keys",
    "_cleans_up",
)
_this_thread = threading.local()


@contextlib.contextmanager
def without_stacks() -> Iterator[None]:
    """Samplers take `storage[:]` to look at a flag or two, which must not build every stack."""
    before, _this_thread.skips_stacks = getattr(_this_thread, "skips_stacks", False), True
    try:
        yield
    finally:
        _this_thread.skips_stacks = before


def _leaf_keys(td: Any) -> set[Any]:
    return {key for key, it in td.items(True) if not _is_level(it)}


def _is_level(value: Any) -> bool:
    return isinstance(value, TensorDictBase) and not is_non_tensor(value)


def _remove(directory: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(directory, ignore_errors=True)


def _keeps_files(storage: Any) -> bool:
    return isinstance(storage, theirs.LazyMemmapStorage) and not storage._auto_cleanup


def _stack_for(key: Any, model: Any) -> FrameStack:
    if isinstance(key, FrameStack):
        return key
    if model.ndim > 1:
        raise ValueError(
            f"`frames` needs one step in each row, and these have the batch size "
            f"{list(model.shape[1:])}; flatten them with reshape(-1)"
        )
    if model.get(key, None) is None:
        keys = sorted(_leaf_keys(model), key=str)
        raise KeyError(f"`frames` names {key!r}, but the first write has only {keys}")
    later = ("next", *key) if isinstance(key, tuple) else ("next", key)
    return FrameStack(key, later if model.get(later, None) is not None else None)


def _positions(index: Any, size: int) -> Positions:
    if isinstance(index, slice):
        return np.arange(*index.indices(size))
    if isinstance(index, torch.Tensor) and index.dtype is torch.int64 and index.numel():
        positions = index.numpy(force=True)
        if 0 <= positions.min() <= positions.max() < size:
            return positions  # type: ignore[no-any-return]
    return np.asarray(torch.arange(size)[index])


class RingStorage(theirs.LazyTensorStorage, Adopted):
    """`_storage` is a dict of views of the ring, so what is inherited reads and edits the rows."""

    their_class = theirs.LazyTensorStorage
    device: Any
    ring_sampler: Any  # the sampler that keeps its priorities in the ring, or None
    is_shared: bool
    _ring: Any  # None until the first write
    _views: Any
    _leaves: Any  # of `_views`, as they were made
    _keys: Any  # likewise
    _cleans_up: bool

    @staticmethod
    def obstacle(storage: Any, writer: Any, sampler: Any, has_frames: bool) -> str | None:
        """What keeps its rows out of a ring."""
        if type(storage) not in _CLASSES:
            return (
                f"a {type(storage).__name__} in place of a LazyTensorStorage or LazyMemmapStorage"
            )
        obstacles = {
            "a storage that is not on the CPU": str(storage.device) not in ("cpu", "auto"),
            "a storage of more than one dim": storage.ndim != 1,
            "compilable=True": storage._compilable,
            "consolidated=True": storage.consolidated,
            "consuming rows": isinstance(sampler, theirs.ConsumingSampler),
            "a storage that another buffer has": len(storage._attached_entities) > 1,
            "this writer": not RingWriter.suits(writer),
            # Others may expect tensordict's files there, or hold views of the rows.
            "a scratch_dir that is kept": _keeps_files(storage) and not has_frames,
            "a storage that is in use": storage.initialized and not has_frames,
        }
        return next((what for what, is_so in obstacles.items() if is_so), None)

    @staticmethod
    def adopt(storage: Any, writer: Any, sampler: Any, frames: Sequence[Any]) -> None:
        """`sampler`, which may be None, is to keep its priorities in the ring."""
        before = object.__new__(type(storage))
        before.__dict__ = vars(storage) | {"_auto_cleanup": False}
        cursor, count = writer._cursor, writer._write_count
        priorities = sampler.in_their_class() if sampler and before.initialized else None
        vars(storage).update(dict.fromkeys(_OWN_ATTRIBUTES), _storage=None)
        storage.__class__ = _CLASSES[type(storage)]
        storage._writer, storage._frames, storage._owner = writer, frames, os.getpid()
        storage.ring_sampler = sampler
        storage._has_fixed_keys = bool(frames) or isinstance(storage, theirs.LazyMemmapStorage)
        writer.__class__ = RingWriter
        if before.initialized:
            storage._load_or_release(before)
            writer._cursor, writer._write_count = cursor, count
        if priorities is not None:
            sampler.take(priorities)

    # The ring's life.

    @property
    def ring(self) -> Ring | None:
        """None until the first write. With `shared_init`, that may be another process's."""
        is_elsewhere = self._ring is None and self.shared_init and self._init_event.is_set()
        if is_elsewhere and self._shared_path().exists():
            self._begin(Ring.open(self._shared_path()))
        ring: Ring | None = self._ring
        return ring

    def _shared_path(self) -> Path:
        return Path(self._init_directory, _FILE_NAME)

    def _begin(self, ring: Ring) -> None:
        self._ring = ring
        if self.device == "auto":
            self.device = torch.device("cpu")
        if self.ring_sampler is not None:
            self.ring_sampler.use_ring(ring)

    def _place(self) -> _core.Place:
        """Sparse, since TorchRL's storages take their memory only as they fill."""
        is_mapped = isinstance(self, theirs.LazyMemmapStorage)
        directory = self._init_directory if self.shared_init else is_mapped and self.scratch_dir
        if not directory:
            return place(_core.FILE if is_mapped else _core.SHM, flags=_core.SPARSE)
        os.makedirs(directory, exist_ok=True)
        flags = _core.SPARSE | _core.REPLACE * (is_mapped and self.existsok)
        return place(_core.FILE, Path(directory, _FILE_NAME), flags=flags)

    def _open_or_release(self, row: Any) -> bool:
        """Make a ring of such rows. False if it has been released instead."""
        model: Any = None
        if _is_level(row) and (self.device != "auto" or row.device is None or row.is_cpu):
            model = row.unsqueeze(0).to("cpu").clone()
        if _core.torch_wrap_dict(model) is None or model.is_empty():
            self.release(_NOT_PLAIN)
            return False
        frames = [_stack_for(it, model) for it in self._frames]
        with self._init_lock if self.shared_init else contextlib.nullcontext():
            if self.ring is None:
                has_priorities = self.ring_sampler is not None
                self._begin(Ring.new(model, self.max_size, self._place(), has_priorities, frames))
            if self.shared_init:
                self._init_event.set()
        return True

    def _wait_for_init(self) -> None:
        self._init_event.wait()
        if self.ring is None:
            self.release(_NOT_PLAIN)
            self._wait_for_init()

    def mark_shared(self) -> None:
        """From now on other processes may have the ring, so it cannot be given up."""
        if not self.keep_or_release():
            return
        if self.shared_init and self.cleanup_memmap and not self._cleans_up:
            weakref.finalize(self, _remove, self._init_directory, self._owner)
            self._cleans_up = True
        self.is_shared = self._has_fixed_keys = True
        if self._views is not None:
            self._views.lock_()

    def release(self, action: str) -> None:
        """Go on as TorchRL's storage, in the same memory, as only that can do the `action`."""
        if self._frames:
            raise ValueError(f"a buffer with `frames` cannot {action}")
        if self.is_shared and self._ring is not None:
            raise RuntimeError(f"a shared buffer of pytdict's cannot {action}; use TorchRL's class")
        state, size, last = self._state_with(self._storage), len(self), self._last_cursor_index
        sampler = self.ring_sampler
        self._writer.release()
        self.__dict__, self.__class__ = state, self.their_class
        if self.initialized:
            self._len = size
            self._set_last_cursor(last)
        if sampler is not None:
            sampler.use_ring(None)

    def _is_inherited(self) -> bool:
        """Whether a fork has given this process rows that TorchRL would keep apart."""
        return not (self._has_fixed_keys or self.shared_init or self._owner == os.getpid())

    def keep_or_release(self) -> bool:
        """False if it has been released, as `_storage` is no longer just the ring's views."""
        if self._is_inherited() and self._ring is None:
            self._owner = os.getpid()
        elif self._is_inherited():
            self._views = self._ring.copy_on_write()
            self.release("be forked")
            return False
        if (views := self._views) is None:
            return True
        now = _core.torch_leaves(views, access.VALUES) or ()
        is_same = len(now) == len(self._leaves) and all(map(operator.is_, now, self._leaves))
        if is_same and list(views.keys(True, True)) == self._keys:
            return True
        self.release("have the entries of its storage replaced")
        return False

    def is_read_through_ring(self) -> bool:
        """Its views are quicker, but lack the stacks, and show rows that others are writing."""
        return bool(self.is_shared or self._frames) and self.ring is not None

    def _state_with(self, rows: Any) -> dict[str, Any]:
        state = {name: it for name, it in vars(self).items() if name not in _OWN_ATTRIBUTES}
        return state | {"_storage": rows, "initialized": rows is not None}

    def _state_for_child(self) -> dict[str, Any]:
        if self.ring is None and not self.shared_init:
            raise RuntimeError(
                "the storage cannot go to another process, as it has not been initialized yet; "
                "write to it first, or make it with shared_init=True"
            )
        self.mark_shared()
        return super()._state_for_child() | {
            "_views": None,
            "_leaves": None,
            "_auto_cleanup": False,
        }

    # TorchRL's attributes.

    @property
    def initialized(self) -> bool:
        return self.ring is not None

    @property
    def _storage(self) -> Any:
        if self._views is None and (ring := self.ring) is not None:
            views = ring.views()
            self._leaves = _core.torch_leaves(views, access.VALUES)
            self._keys = list(views.keys(True, True))
            self._views = views.lock_() if self._has_fixed_keys else views
        return self._views

    @_storage.setter
    def _storage(self, rows: Any) -> None:
        self.release("have its rows replaced")
        self._storage = rows

    def __len__(self) -> int:
        # Without a ring, another process may have begun to fill TorchRL's storage.
        return self._len_value.value if (ring := self.ring) is None else len(ring)

    @property
    def _len(self) -> int:
        return len(self)

    @_len.setter
    def _len(self, size: int) -> None:
        if size != len(self):
            self.release("have its length set")
            self._len = size

    @property
    def _last_cursor_index(self) -> int | None:
        ring = self.ring
        return (ring.next_id - 1) % ring.capacity if ring else None

    @property
    def _last_cursor(self) -> int | None:
        return self._last_cursor_index

    def __repr__(self) -> str:
        with without_stacks():
            return str(super().__repr__())

    # Writing.

    def _check_keys(self, data: Any) -> None:
        """For a storage whose keys are fixed. TorchRL's mapped ones leave new keys out too."""
        new = _leaf_keys(data) - _leaf_keys(self._ring.model)
        if not new or self.shared_init or isinstance(self, theirs.LazyMemmapStorage):
            return
        what = f"keys that its first write did not have: {sorted(new, key=str)}"
        if self._frames or os.getpid() == self._owner:
            raise KeyError(f"a buffer that is shared or has `frames` cannot take {what}")
        # In TorchRL they would stay in this process, which is only a collector's.
        warnings.warn(f"a shared buffer leaves out {what}", stacklevel=1)

    def _conformed(self, data: Any) -> Any:
        """A copy with the ring's keys and dtypes; or None, once it is released."""
        model = self._ring.model
        given, wanted = _leaf_keys(data), _leaf_keys(model)
        if data.shape[1:] != model.shape[1:]:
            raise RuntimeError(
                f"the rows have the batch size {list(data.shape[1:])}, and those of the first "
                f"write had {list(model.shape[1:])}"
            )
        if self._has_fixed_keys:
            self._check_keys(data)
        elif given - wanted or data.requires_grad:
            self.release("take new keys, or gradients")
            return None
        rows = self._ring.new_rows(len(data))
        if wanted - given:
            rows.zero_()
        with torch.no_grad():
            for key in given & wanted:
                rows.get(key).copy_(data.get(key))
        return rows

    def _extend(self, data: Any, is_one_row: bool = False) -> Positions | None:
        priority = self.ring_sampler and self.ring_sampler.scaled_default
        if (handle := _core.torch_wrap_dict(data)) is not None:
            try:
                return self._put(handle.unsqueeze(0) if is_one_row else handle, priority)
            except (KeyError, ValueError, RuntimeError):
                pass  # they differ from the first rows, and nothing has changed
        rows = self._conformed(data.unsqueeze(0) if is_one_row else data)
        return None if rows is None else self._put(_core.torch_wrap_dict(rows), priority)

    def _put(self, handle: Any, priority: float | None) -> Positions:
        if handle.ndim != self._ring.model.ndim:  # which the ring would take for [envs, time]
            raise ValueError("the rows have other batch dims than the first")
        if self._leaves:
            torch.autograd.graph.increment_version(self._leaves)
        ids: Positions = self._ring.extend(handle, priority)
        return ids

    def accept_or_release(self, data: Any) -> bool:
        """False, once it is released, if that is no tensordict or the views have changed."""
        if _is_level(data):
            return self.keep_or_release()
        self.release(_NOT_PLAIN)
        return False

    def append(self, data: Any, is_one_row: bool) -> Positions | None:
        """The new rows' ids; or None, once it is released."""
        if self.ring is None and not self._open_or_release(data if is_one_row else data[0]):
            return None
        if (ids := self._extend(data, is_one_row)) is not None:
            # Writers race only where no sampler reads this, and a killed one would keep its lock.
            self._mutation_revision_value.get_obj().value += 1
        return ids

    def set(self, cursor: Any, data: Any, *, set_cursor: bool = True) -> Any:
        if set_cursor or self.ring is None:
            self.release("take rows from another writer than its own")
        elif self.keep_or_release():
            return self._overwrite(cursor, data)
        return self.set(cursor, data, set_cursor=set_cursor)

    def _overwrite(self, index: Any, data: Any) -> None:
        if self._has_fixed_keys and _is_level(data):
            self._check_keys(data)
        if not self._frames:
            super().set(index, data, set_cursor=False)
            return
        positions, row_shape = _positions(index, len(self)), self._ring.model.shape[1:]
        rows = data.expand(*positions.shape, *row_shape)
        self._ring.write(positions.ravel(), rows.reshape(-1, *row_shape))
        self._bump_mutation_revision()

    def clear(self) -> None:
        if (ring := self.ring) is None:
            self._len_value.value = 0
        elif len(ring):
            with self._writer.count_kept():
                ring.clear()

    def _empty(self) -> Any:
        if not self.keep_or_release():
            return self._empty()
        self.clear()
        self._bump_mutation_revision()

    # Reading.

    def get(self, index: Any) -> Any:
        if self._is_inherited() and not self.keep_or_release():
            return self.get(index)
        gives_views = isinstance(index, slice | int | np.integer)
        is_one_dim = not isinstance(index, tuple) or len(index) == 1
        needs_stacks = self._frames and not getattr(_this_thread, "skips_stacks", False)
        if needs_stacks and self.ring is not None:
            return self._read(index, gives_views) if is_one_dim else self[:][index]
        if self.is_shared and isinstance(index, torch.Tensor) and not self._frames and self._ring:
            return self._read(index, False)
        rows = super().get(index)
        # A buffer unlocks what it gets for its transforms, which replace entries.
        is_fixed = isinstance(self, RingStorage) and self._has_fixed_keys
        return rows.copy().lock_() if is_fixed and rows is self._views else rows

    def _read(self, index: Any, with_views: bool) -> Any:
        size = len(self)
        wanted = _positions(index, size)
        rows, found = self._ring.read(positions := wanted.ravel())
        if found is not positions:
            position = positions[found != positions][0]
            raise IndexError(f"position {position} has no row, as its writer did not finish")
        rows = rows.view(*wanted.shape, *rows.shape[1:]) if wanted.ndim else rows[0]
        if with_views:  # as TorchRL gives. A write to a stack would be lost, so it is refused
            handles.make_read_only(rows)
            rows.update(self._storage[:size][index].copy())
        # Where TorchRL gives its storage itself, a new entry would be lost too.
        return rows.lock_() if with_views and wanted.size == self.max_size else rows

    def gather(self, index: Any, waits: bool) -> tuple[Any, Any]:
        """The rows that a sampler has drawn, and their index. See Ring.read()."""
        rows, found = self._ring.read(positions := index.numpy().ravel(), waits)
        if found is not positions:
            index = torch.from_numpy(found).view(index.shape)
        return rows if index.ndim == 1 else rows.view(*index.shape, *rows.shape[1:]), index

    # Checkpoints, which are in TorchRL's formats.

    def _their_state(self) -> dict[str, Any]:
        if not self.keep_or_release():
            return vars(self) | {"_auto_cleanup": False}
        if self.ring is None:
            rows = None
        elif isinstance(self, theirs.LazyMemmapStorage) and not self._frames:
            rows = recast(self._storage, THEIRS)  # which may be more than fits in memory
        else:
            rows = checkpoints.in_memory(self._ring)
        counters = checkpoints.counters(self.max_size, len(self), self._last_cursor_index)
        its_own = {"_auto_cleanup": False, "scratch_dir": None, "shared_init": False}
        return self._state_with(rows) | counters | its_own

    def _load_or_release(self, other: Any) -> bool:
        """Replace the rows with those of one of TorchRL's storages. False once it is released."""
        if not other.initialized or not (size := len(other)):
            self._empty()
            return True
        rows = other._storage
        if not _is_level(rows) or other.ndim != 1:
            self.release(_NOT_PLAIN)
            return False
        if len(rows) != self.max_size:
            raise ValueError(
                f"the checkpoint has the capacity {len(rows)}, and this storage {self.max_size}"
            )
        is_ready = self.keep_or_release() and (
            self.ring is not None or self._open_or_release(rows[0])
        )
        if not is_ready or self._conformed(rows[:1]) is None:
            return False
        priorities = self.ring_sampler and self.ring_sampler.scaled_priorities()
        self._empty()
        with self._writer.count_kept():
            for part in self._ring.chunks(0, size):
                self._extend(rows[part])
        if priorities is not None:  # to load a storage does not change its sampler
            self.ring_sampler.set_scaled_priorities(priorities)
        return True

    def state_dict(self) -> Any:
        return self.in_their_class().state_dict()

    def load_state_dict(self, state_dict: Any) -> None:
        if not self._load_or_release(checkpoints.from_state_dict(state_dict, self.max_size)):
            self.load_state_dict(state_dict)

    def dumps(self, path: Any) -> None:
        if not self.keep_or_release():
            self.dumps(path)  # which is now TorchRL's
        elif self.ring is not None and checkpoints.is_plain(self.checkpointer):
            checkpoints.dump(self._ring, self.checkpointer, path)
        else:
            self.in_their_class().dumps(path)

    def loads(self, path: Any) -> None:
        if checkpoints.is_plain(self.checkpointer):
            other = theirs.LazyMemmapStorage(self.max_size, scratch_dir=path)  # which only maps it
        else:
            other = theirs.LazyTensorStorage(self.max_size)
        self.checkpointer.loads(other, Path(path))
        if not self._load_or_release(other):
            self.loads(path)


class MappedRingStorage(RingStorage, theirs.LazyMemmapStorage):
    their_class = theirs.LazyMemmapStorage


_CLASSES = {it.their_class: it for it in (RingStorage, MappedRingStorage)}
