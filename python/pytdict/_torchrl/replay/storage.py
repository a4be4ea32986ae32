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
_NOT_PLAIN = "rows that are not tensordicts of plain tensors on the CPU, without gradients"
_OWN_ATTRIBUTES = (
    "ring_sampler",
    "is_shared",
    "_ring",
    "_writer",
    "_frames",
    "_owner",
    "_views",
    "_leaves",
    "_has_fixed_keys",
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
    later = ("next", *key) if isinstance(key, tuple) else ("next", key)
    return FrameStack(key, later if model.get(later, None) is not None else None)


class RingStorage(theirs.LazyTensorStorage, Adopted):
    """`_storage` is a dict of views of the ring, so what is inherited reads and edits the rows."""

    their_class = theirs.LazyTensorStorage
    device: Any
    ring_sampler: Any  # the sampler that keeps its priorities in the ring, or None
    is_shared: bool
    _ring: Any  # None until the first write
    _views: Any
    _leaves: Any  # of `_views`, as they were made

    @staticmethod
    def obstacle(storage: Any, writer: Any, has_frames: bool) -> str | None:
        """What keeps its rows out of a ring."""
        if type(storage) not in _CLASSES:
            return (
                f"a {type(storage).__name__} in place of a LazyTensorStorage or LazyMemmapStorage"
            )
        obstacles = {
            "a storage that is not on the CPU": str(storage.device) not in ("cpu", "auto"),
            "a storage of more than one dim": storage.ndim != 1,
            "compilable=True": storage._compilable,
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
            storage._take(before)
            writer._cursor, writer._write_count = cursor, count
        if priorities is not None:
            sampler.take(priorities)

    # The ring's life.

    @property
    def ring(self) -> Ring | None:
        """None until the first write. With `shared_init`, that may be another process's."""
        if self._ring is None and self.shared_init and self._shared_path().exists():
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
        if self.shared_init:
            return place(_core.FILE, self._shared_path(), flags=_core.SPARSE)
        if not isinstance(self, theirs.LazyMemmapStorage):
            return place(_core.SHM, flags=_core.SPARSE)
        if self.scratch_dir is None:
            return place(_core.FILE, flags=_core.SPARSE)
        os.makedirs(self.scratch_dir, exist_ok=True)
        flags = _core.SPARSE | _core.REPLACE * self.existsok
        return place(_core.FILE, Path(self.scratch_dir, _FILE_NAME), flags=flags)

    def _open_for(self, row: Any) -> bool:
        """Make a ring of such rows, or else release the storage."""
        model: Any = None
        if _is_level(row) and (self.device != "auto" or row.device is None or row.is_cpu):
            model = row.unsqueeze(0).to("cpu").clone()
        if _core.torch_wrap_dict(model) is None or model.is_empty():
            self.release(_NOT_PLAIN)
            return False
        frames = [_stack_for(it, model) for it in self._frames]
        try:
            ring = Ring.new(model, self.max_size, self._place(), bool(self.ring_sampler), frames)
        except FileExistsError:
            if not self.shared_init:
                raise
            ring = Ring.open(self._shared_path())
        self._begin(ring)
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
        self._check_views()
        if self.shared_init and self.cleanup_memmap and not self.is_shared:
            weakref.finalize(self, _remove, self._init_directory, self._owner)
        self.is_shared = self._has_fixed_keys = True
        if self._views is not None:
            self._views.lock_()

    def release(self, cause: str) -> None:
        """Go on as TorchRL's storage, in the same memory."""
        if self._frames:
            raise ValueError(f"a buffer with `frames` cannot have {cause}")
        if self.is_shared and self._ring is not None:
            raise RuntimeError(f"a buffer that processes share cannot have {cause}")
        state, size, last = self._state_with(self._storage), len(self), self._last_cursor_index
        sampler = self.ring_sampler
        self._writer.release()
        self.__dict__, self.__class__ = state, self.their_class
        if self.initialized:
            self._len = size
            self._set_last_cursor(last)
        if sampler is not None:
            sampler.use_ring(None)

    def _check_views(self) -> bool:
        """False, once it is released, if an entry of `_storage` has been replaced or added."""
        if self._views is None or self._views.is_locked:
            return True
        now = _core.torch_leaves(self._views, access.VALUES) or ()
        if len(now) == len(self._leaves) and all(map(operator.is_, now, self._leaves)):
            return True
        self.release("an entry replaced")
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
            self._views = views.lock_() if self._has_fixed_keys else views
        return self._views

    @_storage.setter
    def _storage(self, rows: Any) -> None:
        self.release("its rows replaced")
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
            self.release("its length set")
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

    def _conformed(self, data: Any) -> Any:
        """A copy with the ring's keys and dtypes; or None, once it is released."""
        given, wanted = _leaf_keys(data), _leaf_keys(self._ring.model)
        if not self._has_fixed_keys and (given - wanted or data.requires_grad):
            self.release("other keys, or gradients")
            return None
        is_mapped = self.shared_init or isinstance(self, theirs.LazyMemmapStorage)
        if given - wanted and not is_mapped:  # TorchRL's mapped storages leave such keys out
            what = f"keys that its first write did not have: {sorted(given - wanted, key=str)}"
            if self._frames or os.getpid() == self._owner:
                raise KeyError(f"a buffer that is shared or has `frames` cannot take {what}")
            # In TorchRL they would stay in this process, which is only a collector's.
            warnings.warn(f"a shared buffer leaves out {what}", stacklevel=1)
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

    def takes(self, data: Any) -> bool:
        """False, once it is released, if that is no tensordict or the views have changed."""
        if _is_level(data):
            return self._check_views()
        self.release(_NOT_PLAIN)
        return False

    def append(self, data: Any, is_one_row: bool) -> Positions | None:
        """The new rows' ids; or None, once it is released."""
        if self.ring is None and not self._open_for(data if is_one_row else data[0]):
            return None
        if (ids := self._extend(data, is_one_row)) is not None:
            # Writers race only where no sampler reads this, and a killed one would keep its lock.
            self._mutation_revision_value.get_obj().value += 1
        return ids

    def set(self, cursor: Any, data: Any, *, set_cursor: bool = True) -> Any:
        if set_cursor or self.ring is None:
            self.release("rows added by another writer than its own")
            return self.set(cursor, data, set_cursor=set_cursor)
        if not self._frames:
            return super().set(cursor, data, set_cursor=False)
        positions = self._positions(cursor)
        rows = data.expand(*positions.shape, *self._ring.model.shape[1:])
        self._ring.write(positions.ravel(), rows.reshape(-1, *self._ring.model.shape[1:]))
        self._bump_mutation_revision()

    def clear(self) -> None:
        if (ring := self.ring) is None:
            self._len_value.value = 0
        elif len(ring):
            count = self._writer._write_count
            ring.clear()
            self._writer._write_count = count

    def _empty(self) -> None:
        self.clear()
        self._bump_mutation_revision()

    # Reading.

    def _positions(self, index: Any) -> Positions:
        if isinstance(index, slice):
            return np.arange(*index.indices(len(self)))
        return np.asarray(torch.arange(len(self))[index])

    def get(self, index: Any) -> Any:
        if not self._frames or getattr(_this_thread, "skips_stacks", False):
            return super().get(index)
        if isinstance(index, tuple) and len(index) > 1:
            return self.get(slice(None))[index]
        views, wanted = super().get(index), self._positions(index)
        rows, found = self._ring.read(positions := wanted.ravel())
        if found is not positions:
            position = positions[found != positions][0]
            raise IndexError(f"position {position} has no row, as its writer did not finish")
        rows = rows.view(*wanted.shape, *rows.shape[1:]) if wanted.ndim else rows[0]
        if isinstance(index, slice) or not wanted.ndim:
            # TorchRL gives views. A write to a stack would be lost, so it is refused.
            handles.make_read_only(rows)
            rows.update(views).lock_()
        return rows

    def gather(self, index: Any, waits: bool) -> tuple[Any, Any]:
        """The rows that a sampler has drawn, and their index. See Ring.read()."""
        rows, found = self._ring.read(positions := index.numpy().ravel(), waits)
        if found is not positions:
            index = torch.from_numpy(found).view(index.shape)
        return rows if index.ndim == 1 else rows.view(*index.shape, *rows.shape[1:]), index

    # Checkpoints, which are in TorchRL's formats.

    def _their_state(self) -> dict[str, Any]:
        if not self._check_views():
            return vars(self) | {"_auto_cleanup": False}
        if self.ring is None:
            rows = None
        elif isinstance(self, theirs.LazyMemmapStorage) and not self._frames:
            rows = recast(self._storage, THEIRS)  # which may be more than fits in memory
        else:
            rows = checkpoints.in_memory(self._ring)
        counters = checkpoints.counters(self.max_size, len(self), self._last_cursor_index)
        return self._state_with(rows) | counters | {"_auto_cleanup": False}

    def _take(self, other: Any) -> bool:
        """Replace the rows with those of one of TorchRL's storages. False once it is released."""
        if not other.initialized or not (size := len(other)):
            self._empty()
            return True
        if size > self.max_size:
            raise ValueError(f"{size} rows do not fit in a storage of {self.max_size}")
        rows = other._storage
        if not _is_level(rows) or other.ndim != 1:
            self.release(_NOT_PLAIN)
            return False
        is_ready = self._open_for(rows[0]) if self.ring is None else self._check_views()
        if not is_ready or self._conformed(rows[:1]) is None:
            return False
        self._empty()
        count = self._writer._write_count
        for part in self._ring.chunks(0, size):
            self._extend(rows[part])
        self._writer._write_count = count
        return True

    def state_dict(self) -> Any:
        return self.in_their_class().state_dict()

    def load_state_dict(self, state_dict: Any) -> None:
        if not self._take(checkpoints.from_state_dict(state_dict, self.max_size)):
            self.load_state_dict(state_dict)

    def dumps(self, path: Any) -> None:
        if not self._check_views():
            self.dumps(path)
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
        if not self._take(other):
            self.loads(path)


class MappedRingStorage(RingStorage, theirs.LazyMemmapStorage):
    their_class = theirs.LazyMemmapStorage


_CLASSES = {it.their_class: it for it in (RingStorage, MappedRingStorage)}
