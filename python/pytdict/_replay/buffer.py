"""A ring of rows that many processes add to and sample from at once."""

from __future__ import annotations

import os
import re
import sys
import tempfile
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from multiprocessing import context
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from pytdict import _core
from pytdict._backend.arrays import NUMPY, Backend, on_host
from pytdict._backend.from_torch import bump_versions, is_torch_tensor
from pytdict._backend.seeding import seed_for
from pytdict._device.places import Device, PathLike, device_name, is_gpu, place, place_on
from pytdict._device.streams import current_stream
from pytdict._dict.base import Size, is_foreign, shape_of
from pytdict._dict.files import check_not_in_use, tables_in_use
from pytdict._dict.keys import Key
from pytdict._interop import convert
from pytdict._interop.literals import exact_source
from pytdict._ipc.batches import Batches, Destination, batches_of, batches_on_demand, check_out
from pytdict._ipc.board import check_room_is_used
from pytdict._ipc.shared_object import SharedObject
from pytdict._replay.priorities import check_shape, is_on_gpu, set_on_stream
from pytdict._replay.sampling import (
    Sampler,
    batch_shape,
    check_sampling,
    layout_of,
    leading_dims,
    library_seed,
    seeds_from,
)
from pytdict._replay.windows import FrameStack, NStep, Window, stack_arguments

_WAIT_FOR_WRITER = 1.0  # seconds, after which a row counts as missing
_ROWS_AT_ONCE = 256
_OWN_STATE = {
    "_core",
    "_result_backend",
    "_name",
    "_ring",
    "_row_shape",
    "_exposed",
    "_longest_episode",
    "_gpu",
    "_plans",
}


def _place(
    name: str | None, path: PathLike | None, device: Device, non_tensor_bytes: int = 0
) -> _core.Place:
    if device is not None and is_gpu(where := device_name(device)):
        if name is not None or path is not None:
            raise ValueError(f"a buffer on {where} is for one process, and has no name or path")
        return place_on(where)
    if name is not None and path is not None:
        raise ValueError("a buffer has a segment's name or a file's path, but not both")
    if path is None:
        return place(_core.SHM, name, non_tensor_bytes)
    return place(_core.FILE, path, non_tensor_bytes)


def _optional(number: float | None) -> float:
    """To the library 0 is the default."""
    return 0 if number is None else number or sys.float_info.min


def _retries() -> Iterator[None]:
    """A position seems empty from when a writer takes its id until it claims it, so wait a bit."""
    yield
    for pause in (0.001, 0.01, 0.1):
        time.sleep(pause)
        yield


def _is_key(index: Any) -> bool:
    return isinstance(index[0] if isinstance(index, tuple) and index else index, str)


def _no_row_at(position: int) -> str:
    return f"position {position} has no row, as its writer did not finish; buffer[:] has the others"


def as_flattened(handle: Any, rows: Any, has_source: bool = False) -> Any:
    """If torch `rows` are a flattened [envs, time], make their handle show that too."""
    from pytdict._torch.flattening import runs_of

    steps, first = runs_of(rows, has_source) if handle._kind == _core.DENSE else (0, 0)
    return handle._as_flattened(steps, first) if steps else handle


class ReplayBuffer(SharedObject):
    """A ring of `capacity` rows that many processes add to and sample from at once.

    Rows have the keys, shapes and dtypes of `model`, or of `model[0]` if it has batch dims. Once
    the buffer is full, new rows replace the oldest.
    Forked children inherit a buffer, and multiprocessing can send it. A pickle is a copy.

    - `name`: lets unrelated processes attach(). `path`: keeps it in a new file, for open().
    - `device`: a GPU to keep it on, for this process alone. Batches are then on that GPU too.
    - `seed`: by default it is drawn from the global generator of NumPy, or of PyTorch for torch
      rows.
    - `alpha`: above 0, rows have priorities, and are drawn in proportion to `(priority + eps) **
      alpha`. `eps` is 1e-8 by default.
    - `episode_key`, `done_key`: tell episodes apart, which slices, windows and n-step returns need.
    - `terminated_key`, `truncated_key`: flags that end an episode too, and say why. By default they
      are the leaves of those names beside `done_key`.
    - `frames`: a `FrameStack`, or a list of them, whose frames are stored once.
    - `min_size`: samplers wait until the buffer has this many rows.
    - `samples_per_insert`: how many rows are to be drawn for each that is added after those.
      Samplers or writers wait while they are more than `tolerance` drawn rows ahead. By default
      that is a tenth of `min_size * samples_per_insert`.
    - `non_tensor_bytes`: the room for each non-tensor value.

    `len(buffer)` counts the rows, `buffer[index]` copies some by position, and `buffer[key]` copies
    one entry of them all. Assigning to either overwrites rows in place.

    >>> buffer = ReplayBuffer({"obs": np.zeros(3), "reward": 0.0}, 1000)
    >>> buffer.extend({"obs": np.ones((2, 3)), "reward": np.array([0.5, 1.0])})
    array([0, 1])
    >>> buffer.sample(8)["obs"].shape
    (8, 3)
    """

    _backend: ClassVar[Backend] = NUMPY
    _exposed: tuple[weakref.ref[Any], ...] = ()  # the tensors that `data` has given
    _longest_episode = (0, -1)  # its steps, and the cursor at which to look again

    def __init__(
        self,
        model: Any,
        capacity: int,
        *,
        name: str | None = None,
        path: PathLike | None = None,
        device: Device = None,
        seed: int | None = None,
        alpha: float = 0,
        eps: float | None = None,
        episode_key: Key | None = None,
        done_key: Key | None = None,
        terminated_key: Key | None = None,
        truncated_key: Key | None = None,
        frames: FrameStack | Sequence[FrameStack] = (),
        min_size: int = 0,
        samples_per_insert: float = 0,
        tolerance: float | None = None,
        non_tensor_bytes: int = 0,
    ) -> None:
        backend = convert.backend_of(model, self._backend)
        where = _place(name, path, device, non_tensor_bytes)
        marks = (episode_key, done_key, terminated_key, truncated_key)
        options = (seed_for(seed, backend), alpha, _optional(eps), marks, stack_arguments(frames))
        limits = (min_size, samples_per_insert, _optional(tolerance))
        row = convert.source(model, backend)
        check_room_is_used(row, non_tensor_bytes)
        self._begin(_core.new_replay(row, capacity, where, *options, *limits), backend, name)

    def _begin(self, core: _core.Replay, backend: Backend, name: str | None = None) -> Self:
        self._core, self._result_backend, self._name = core, backend, name
        self._ring = core.data()
        self._row_shape = self._ring._shape[1:]
        self._gpu = None if core.device() == "cpu" else core.device()
        self._plans = None  # unless calls are queued on PyTorch's current stream
        if self._gpu and backend.is_torch:
            convert.torch_layer()
            from pytdict._replay.torch_batches import Plans

            self._plans = Plans(core)
        tables_in_use[self] = self._ring
        return self

    @classmethod
    def attach(cls, name: str) -> Self:
        """The buffer that another process made under `name`."""
        return cls.__new__(cls)._begin(_core.attach_replay(name, -1), cls._backend, name)

    @classmethod
    def open(cls, path: PathLike) -> Self:
        """The buffer that was made with this `path`. New rows go on into the same file."""
        return cls.__new__(cls)._begin(_core.open_replay(os.fsencode(path)), cls._backend)

    @classmethod
    def load(
        cls,
        checkpoint: PathLike,
        *,
        name: str | None = None,
        path: PathLike | None = None,
        device: Device = None,
        seed: int | None = None,
        episode_key: Key | None = None,
        done_key: Key | None = None,
    ) -> Self:
        """A new buffer that goes on from what save(), or TorchRL's dumps(), wrote.

        TorchRL records no `seed`, nor its sampler's `traj_key` and `end_key`. Give those two as
        `episode_key` and `done_key`, unless they are its defaults.
        """
        arguments = os.fsencode(checkpoint), _place(name, path, device)
        if os.path.isdir(checkpoint):
            seed = seed_for(seed, cls._backend)
            core = _core.import_replay(*arguments, seed, episode_key, done_key)
        elif (seed, episode_key, done_key) == (None, None, None):
            core = _core.open_replay(*arguments)
        else:
            raise ValueError("a checkpoint from save() has its own seed, episode_key and done_key")
        return cls.__new__(cls)._begin(core, cls._backend, name)

    @classmethod
    def _from_descriptor(cls, fd: int, backend: Backend, name: str | None) -> Self:
        return cls.__new__(cls)._begin(_core.attach_replay(None, fd), backend, name)

    def _describe_segment(self) -> tuple[int, tuple[Any, ...]]:
        if self._gpu:
            raise TypeError(f"a buffer on {self._gpu} cannot be shared with another process")
        return self._core.fileno(), (self._result_backend, self._name)

    def __reduce__(self) -> Any:
        # A process that is being started is meant to share it, whichever pickler wraps it.
        if context.get_spawning_popen() is not None:
            return self._reduce_to_descriptor()
        with tempfile.TemporaryDirectory() as directory:
            self._core.save(os.fsencode(path := Path(directory, "buffer")))
            arguments = type(self), path.read_bytes(), self._result_backend.is_torch, self._gpu
        return _load_pickle, arguments, {k: v for k, v in vars(self).items() if k not in _OWN_STATE}

    def __repr__(self) -> str:
        size, _, capacity, added = self._core.counts()
        name = "" if self._name is None else f"name={self._name!r}, "
        device = f"device={self._gpu!r}, " if self._gpu else ""
        counts = f"rows={size}/{capacity}, added={added}, sampled={self.sampled}"
        return f"{type(self).__name__}({name}{device}{counts})"

    def save(self, path: PathLike) -> None:
        """Write a checkpoint for load(). Other processes may go on adding meanwhile."""
        if not self._ring._writes_to(os.fsencode(path)):
            check_not_in_use(path)
        self._core.save(os.fsencode(path))

    def restore(self, checkpoint: PathLike) -> None:
        """Load a checkpoint in place, for every process that uses this buffer.

        It must be of a buffer that was made alike. Its rows get new ids if this one has used
        theirs.
        """
        self._bump_versions()
        self._core.restore(os.fsencode(checkpoint))

    def clear(self) -> None:
        """Drop every row. Ids are not used again, so those of the next rows do not start at 0."""
        self._core.clear()

    def __len__(self) -> int:
        return self._core.counts()[0]

    @property
    def cursor(self) -> int:
        """The id that the next row will get. Ids count from 0, and clear() skips some."""
        return self._core.counts()[1]

    @property
    def added(self) -> int:
        """How many rows have been added since it was made or cleared."""
        return self._core.counts()[3]

    @property
    def sampled(self) -> int:
        """How many rows have been drawn since it was made or cleared."""
        return self._core.sampled()

    @property
    def capacity(self) -> int:
        """The most rows that it holds."""
        return self._core.counts()[2]

    @property
    def device(self) -> str:
        """The GPU that it is on, such as "cuda:0"; or else "cpu"."""
        return self._gpu or "cpu"

    def _wait_for_gpu(self) -> None:
        """Finish what has been queued, and raise for any bad input that it has met."""
        if self._gpu:
            self._read(np.arange(0), self._ring.select())

    def _new_rows(self, model: Any, count: int) -> Any:
        where = place_on(self._gpu) if self._gpu else None
        return model._empty_like((count, *self._row_shape), where)

    @property
    def data(self) -> Any:
        """A view of the rows, which writers go on changing. `buffer[:]` is a copy."""
        if not len(self._ring):
            raise RuntimeError("frame stacks are put together when they are read; use buffer[:]")
        self._wait_for_gpu()
        for _ in _retries():
            size = len(self)
            if not 0 <= (gap := self._core.first_gap()) < size:
                break
        else:
            raise RuntimeError(_no_row_at(gap))
        data = convert.for_caller(self._ring[:size], self._result_backend)
        alive = (it for it in self._exposed if it() is not None)
        self._exposed = (*alive, *map(weakref.ref, self._result_backend.versioned_leaves(data)))
        return data

    def _read(self, positions: np.ndarray[Any, Any], model: Any) -> Any:
        """The keys of `model`, from those of the positions that have whole rows."""
        rows = self._new_rows(model, positions.size)
        count = self._core.read(positions, rows, 0, None, _WAIT_FOR_WRITER)
        return rows if count == len(positions) else rows[:count]

    def _read_all(self, positions: np.ndarray[Any, Any]) -> Any:
        for _ in _retries():
            rows = self._read(positions.ravel(), self._ring)
            if len(rows) == positions.size:
                return rows._view(positions.shape + self._row_shape)
        missing = (at for at in positions.flat if not len(self._read(np.array([at]), self._ring)))
        raise IndexError(_no_row_at(next(missing, positions.flat[0])))

    def _positions_of(self, index: Any) -> np.ndarray[Any, Any]:
        if isinstance(index, tuple):
            raise IndexError("a buffer takes one index, of its rows")
        size = len(self)
        if isinstance(index, slice):
            return np.arange(*index.indices(size))
        term = self._result_backend.to_index(index)
        positions = np.asarray(term)
        if positions.dtype == bool and positions.shape == (size,):
            return np.flatnonzero(positions)
        if positions.dtype.kind not in "iu":
            raise IndexError(f"expected positions, or a mask over {size} rows")
        if positions.size and not -size <= positions.min() <= positions.max() < size:
            raise IndexError(f"the index is out of range for a buffer of {size} rows")
        positions = positions.astype(np.int64)
        return np.where(positions < 0, positions + size, positions)

    def __getitem__(self, index: Any) -> Any:
        """A copy of the rows at some positions, or of one entry of all rows.

        A slice leaves out a row whose writer died, where any other index raises IndexError.
        """
        if _is_key(index):
            rows = self._read(np.arange(len(self)), self._ring.select(index))
            return convert.for_caller(rows, self._result_backend)[index]
        if isinstance(index, slice):
            rows = self._read(self._positions_of(index), self._ring)
        else:
            rows = self._read_all(self._positions_of(index))
        return convert.for_caller(rows, self._result_backend)

    def _write(
        self, where: np.ndarray[Any, Any], rows: Any, flags: int, timeout: float | None
    ) -> int:
        shape = where.shape + self._row_shape
        td = exact_source(rows, self._result_backend, shape)
        if td._shape != shape:
            raise ValueError(f"expected rows of batch size {list(shape)}, not {list(td._shape)}")
        if where.ndim != 1:
            td = td.reshape(where.size, *self._row_shape)
        self._bump_versions()
        return self._core.write(where.ravel(), td, flags, timeout)

    def __setitem__(self, index: Any, value: Any) -> None:
        """Overwrite the rows at some positions, or one entry of all rows. See write()."""
        if _is_key(index):
            for part in reversed(index if isinstance(index, tuple) else (index,)):
                value = {part: value}
            index = slice(None)
        self._write(self._positions_of(index), value, 0, None)

    def _as_ids(self, ids: Any) -> np.ndarray[Any, Any]:
        numbers = np.asarray(on_host(self._result_backend.numbers(ids)))
        if numbers.size and numbers.dtype.kind not in "iu":
            raise TypeError(f"ids are integers, not {numbers.dtype}")
        return numbers.astype(np.int64)

    def _read_ids(self, ids: np.ndarray[Any, Any], model: Any) -> tuple[Any, np.ndarray[Any, Any]]:
        """The keys of `model` from those of the rows that are there, and which those are."""
        rows, found = self._new_rows(model, ids.size), np.empty_like(ids.ravel())
        count = self._core.read(ids.ravel(), rows, _core.BY_ID, found, _WAIT_FOR_WRITER)
        return rows, np.full(ids.shape, True) if count == ids.size else np.isin(ids, found[:count])

    def holds(self, ids: Any) -> Any:
        """For each of these ids, whether its row is still in the buffer."""
        _, there = self._read_ids(self._as_ids(ids), self._ring.select())
        return self._result_backend.from_numpy(there)

    def read(self, ids: Any) -> Any:
        """A copy of the rows with these ids. If one has been overwritten, it raises IndexError."""
        wanted = self._as_ids(ids)
        rows, there = self._read_ids(wanted, self._ring)
        if not there.all():
            raise IndexError(f"the row with id {wanted[~there].flat[0]} is not in the buffer")
        return convert.for_caller(rows._view(wanted.shape + self._row_shape), self._result_backend)

    def write(self, ids: Any, rows: Any, *, timeout: float | None = None) -> int:
        """Overwrite the rows with these ids, and return how many were still in the buffer.

        `rows` may have only some of the keys. The rows keep their priorities. Frame stacks, and
        the values that mark episodes, cannot change.
        A sampler sees each row as it was or as it becomes.
        """
        return self._write(self._as_ids(ids), rows, _core.BY_ID, timeout)

    def __iter__(self) -> Iterator[Any]:
        for start in range(0, len(self), _ROWS_AT_ONCE):
            yield from self[start : start + _ROWS_AT_ONCE]

    def _bump_versions(self) -> None:
        if self._exposed:
            bump_versions(*(leaf() for leaf in self._exposed))

    def _as_priorities(self, priorities: Any, ids: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        backend = self._result_backend
        priorities = priorities.detach() if is_torch_tensor(priorities) else priorities
        given = backend.to_leaf(on_host(backend.numbers(priorities)))
        values = backend.plain(backend.cast(given, np.float32))
        check_shape(values.shape, ids.shape)
        return np.resize(values, ids.size)

    def _stream(self) -> int | None:
        return None if self._plans is None else current_stream(self._gpu)

    def add(self, row: Any, *, priority: Any = None, timeout: float | None = None) -> int:
        """Add one row, with its `priority` if that is known, and return its id."""
        self._bump_versions()
        td = exact_source(row, self._result_backend, self._row_shape)
        if priority is None and self._plans is None:
            return self._core.extend(td, None, timeout)
        if td._shape != self._row_shape:
            raise ValueError(f"batch size {list(td._shape)} is not that of a row")
        ids = np.empty(1, np.int64)
        given = None if priority is None else self._as_priorities(priority, ids)
        self._core.extend(td.unsqueeze(0), ids, timeout, None, given, self._stream())
        return int(ids[0])

    def extend(
        self,
        rows: Any,
        *,
        priorities: Any = None,
        source: int | None = None,
        timeout: float | None = None,
    ) -> Any:
        """Add the rows along batch dim 0, and return their ids.

        A tensordict of batch size [envs, time] gives a row for each step, if rows have no batch
        dims. A plain dict is always a list of rows.
        `priorities` has one for each row, or one for all. If the rows come from several collectors,
        give each a number as `source`, so that its rows continue only its own episodes.
        """
        td = exact_source(rows, self._result_backend)
        if isinstance(rows, dict):
            td.auto_batch_size_(1 + len(self._row_shape))
        elif is_foreign(rows) and len(td._shape) == 1:
            td = as_flattened(td, rows, source is not None)
        self._bump_versions()
        shape = td._shape
        ids = np.empty(shape[: len(shape) - len(self._row_shape)] or 1, np.int64)
        given = None if priorities is None else self._as_priorities(priorities, ids)
        self._core.extend(td, ids, timeout, source, given, self._stream())
        return self._result_backend.from_numpy(ids)

    def sample(
        self,
        batch_size: Size | None = None,
        return_info: bool = False,
        *,
        sampler: Sampler | None = None,
        windows: Mapping[Any, Window] | None = None,
        n_step: NStep | None = None,
        mask_key: Key | None = None,
        out: Any = None,
        beta: float = 0,
        min_size: int = 0,
        seed: int | None = None,
        drop_last: bool = False,
        timeout: float | None = None,
    ) -> Any:
        """Draw `batch_size` rows into a new dict, or fill the keys of `out`.

        It waits until there is a row, or `min_size` of them, for up to `timeout` seconds.

        - `sampler`: "uniform", "without_replacement", "prioritized", "slices", "prioritized_slices"
          or "episodes". The default is "prioritized" if the buffer has priorities, and otherwise
          "uniform". For the last three the batch size is (count, length). For "episodes" it may be
          just a count, and the length is then that of the longest one drawn.
        - `windows`: a `Window` for each key that is to have the steps around the row.
        - `n_step`: an `NStep`, for n-step returns.
        - `mask_key`: where the batch says which steps of a slice or an episode are not padding. The
          default is "mask", except that "slices" are padded only if this is given.
        - `return_info`: also return a dict of the rows' "ids", their importance "weights" with the
          exponent `beta`, and the "epoch".
        - `seed`: for this call, in place of the buffer's own random stream. Sampling without
          replacement takes none.
        - `drop_last`: without replacement, skip the short batch at the end of an epoch.

        A torch buffer on a GPU queues this on the current stream, and a CUDA graph can capture it.
        """
        check_sampling(batch_size, out, sampler, drop_last)
        if sampler == "episodes" and out is None and len(shape_of(batch_size)) == 1:
            keywords = {"windows": windows, "n_step": n_step, "mask_key": mask_key, "beta": beta}
            keywords |= {"min_size": min_size, "seed": seed, "timeout": timeout}
            drawn = self._sample_episodes(shape_of(batch_size)[0], keywords)
            return drawn if return_info else drawn[0]
        dims, layout = leading_dims(sampler), layout_of(sampler, mask_key, windows, n_step)
        if self._plans is not None:
            plan, addresses = self._plans.find(batch_size, out, sampler, layout)
            if plan is not None:
                drawing = min_size, library_seed(seed), beta
                return plan.sample(out, addresses, return_info, drawing, drop_last, timeout)
        flags = 0 if out is None else _core.SKIP_MISSING
        if out is None:
            handle = self._core.new_batch(batch_shape(batch_size, sampler), *layout)
        else:
            handle = convert.target(out, "out")
        shape = handle._shape[:dims]
        ids = np.empty(shape, np.int64) if return_info else None
        weights = np.empty(shape, np.float32) if return_info else None
        options = (
            dims,
            *layout,
            flags,
            min_size,
            library_seed(seed),
            beta,
            ids,
            weights,
            drop_last,
        )
        may_move = out is not None and handle is not out and timeout != 0
        try:
            count, epoch = self._core.sample(handle, *options, 0 if may_move else timeout)
        except TimeoutError:
            if not may_move:
                raise
            # While it waits, other threads may not move the tensors.
            handle = convert.target(out, "out", to_keep=True)
            count, epoch = self._core.sample(handle, *options, timeout)
        if out is None:
            out = convert.for_caller(handle, self._result_backend)
        else:
            convert.after_write(out, handle)
        if sampler == "without_replacement" and shape and count < shape[0]:
            out = out[:count]
        if ids is None or weights is None:
            return out
        to_leaf, kept = self._result_backend.from_numpy, slice(len(out)) if shape else ...
        info = {"ids": to_leaf(ids[kept]), "weights": to_leaf(weights[kept])}
        if self._plans is not None:
            info = {key: it.to(self._gpu) for key, it in info.items()}
        return out, info | {"epoch": epoch}

    def batches(
        self,
        batch_size: Size | None = None,
        return_info: bool = False,
        *,
        device: Device = None,
        prefetch: int = 2,
        sampler: Sampler | None = None,
        windows: Mapping[Any, Window] | None = None,
        n_step: NStep | None = None,
        mask_key: Key | None = None,
        out: Any = None,
        beta: float = 0,
        min_size: int = 0,
        seed: int | None = None,
        drop_last: bool = False,
        timeout: float | None = None,
    ) -> Batches:
        """An endless iterator of what sample() gives with these arguments, on `device`.

        A thread draws up to `prefetch` batches ahead and uploads them, while the learner works.
        The ids and weights of a torch batch are on `device` too. With `out`, each batch is copied
        into that dict, such as the inputs of a CUDA graph. The sampler "episodes" needs a length.
        A buffer on a GPU has nothing to upload, so it draws each batch when it is asked for.

        >>> buffer = ReplayBuffer({"obs": np.zeros(3)}, 1000)
        >>> _ = buffer.extend({"obs": np.ones((10, 3))})
        >>> with buffer.batches(8) as batches:
        ...     next(batches)["obs"].shape
        (8, 3)
        """
        check_sampling(batch_size, out, sampler, drop_last)
        if beta > 0 and not return_info:
            raise ValueError(
                "beta has no effect unless the weights are asked for, with return_info"
            )
        size = batch_size
        if out is not None:
            size = convert.target(out, "out")._shape[: leading_dims(sampler)]
        shape = batch_shape(size, sampler)
        if self._gpu:
            if device is not None and device_name(device) != self._gpu:
                raise ValueError(
                    f"a buffer on {self._gpu} gives its batches there, not on {device}"
                )
            how: dict[str, Any] = {
                "sampler": sampler,
                "windows": windows,
                "n_step": n_step,
                "mask_key": mask_key,
            }
            how |= {"out": out, "beta": beta, "min_size": min_size, "drop_last": drop_last}
            draw, seeds = partial(self.sample, batch_size, return_info, **how), seeds_from(seed)
            return batches_on_demand(lambda: partial(draw, seed=next(seeds)), timeout)
        to = Destination(self._result_backend, device, prefetch, out)
        layout = layout_of(sampler, mask_key, windows, n_step)
        if out is not None:
            check_out(out, self._core.new_batch((0, *shape[1:]), *layout), shape[:1], 1)
        feed = _core.replay_feed(
            self._core, to.options, shape, *layout, min_size, library_seed(seed), beta, drop_last
        )
        describe = (lambda epoch, _: {"epoch": epoch}) if return_info else None
        return batches_of(feed, to, timeout, describe)

    def _sample_episodes(self, count: int, keywords: dict[str, Any]) -> tuple[Any, Any]:
        """Draw with room for any episode, and cut off the padding that all have."""
        room, stale_at = self._longest_episode
        if self.cursor >= stale_at:
            room, stale_at = self._core.longest_episode(), self.cursor + self.capacity // 8
        while True:
            self._longest_episode = room, stale_at
            try:
                batch, info = self.sample(
                    (count, max(room, 1)), True, sampler="episodes", **keywords
                )
                self._wait_for_gpu()
                break
            except RuntimeError as error:
                if not (too_long := re.search(r"an episode has (\d+) steps", str(error))):
                    raise
                # It has ended since the last look, and may have left by the next.
                room = max(int(too_long[1]), self._core.longest_episode())
        length = int((info["ids"] >= 0).any(0).sum())
        info |= {key: info[key][:, :length] for key in ("ids", "weights")}
        return batch if length == room else batch[:, :length].clone(), info

    def get_priorities(self, ids: Any) -> Any:
        """The priorities of the rows with these ids, and NaN for a row that has been overwritten.

        >>> buffer = ReplayBuffer({"x": 0}, 2, alpha=0.5)
        >>> ids = buffer.extend({"x": np.arange(3)}, priorities=[1.0, 4.0, 9.0])
        >>> buffer.get_priorities(ids).tolist()
        [nan, 4.0, 9.0]
        """
        numbers = self._as_ids(ids)
        found = np.empty(numbers.shape, np.float32)
        self._core.get_priorities(numbers.ravel(), found.reshape(-1))
        return self._result_backend.from_numpy(found)

    def set_priorities(self, ids: Any, priorities: Any) -> None:
        """Set the priorities of the rows with these ids. Overwritten rows are skipped.

        Tensors on a GPU are read in the order of the current stream, and the call does not wait. A
        bad value among them then raises at the next call that samples or sets priorities.
        """
        if is_on_gpu(priorities) or is_on_gpu(ids):
            set_on_stream(self._core, self._result_backend, ids, priorities)
            return
        numbers = self._as_ids(ids)
        self._core.set_priorities(numbers.ravel(), self._as_priorities(priorities, numbers))


def _load_pickle(
    cls: type[ReplayBuffer], checkpoint: bytes, is_torch: bool, gpu: str | None = None
) -> ReplayBuffer:
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory, "buffer")).write_bytes(checkpoint)
        core = _core.open_replay(os.fsencode(path), _place(None, None, gpu))
    return cls.__new__(cls)._begin(core, convert.torch_backend() if is_torch else NUMPY)
