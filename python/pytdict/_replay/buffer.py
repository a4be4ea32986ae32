"""A ring of rows that many processes add to and sample from at once."""

from __future__ import annotations

import operator
import os
import sys
import time
import weakref
from collections.abc import Iterator
from typing import Any, ClassVar, Literal, Self

import numpy as np

from pytdict import _core
from pytdict._backend.arrays import NUMPY, Backend, on_host
from pytdict._backend.from_torch import bump_versions, is_torch_tensor
from pytdict._backend.seeding import seed_for
from pytdict._device.places import PathLike, place
from pytdict._dict.base import Size, is_foreign, shape_of
from pytdict._dict.files import check_not_in_use, tables_in_use
from pytdict._dict.keys import Key
from pytdict._interop import convert
from pytdict._interop.literals import exact_source
from pytdict._ipc.board import check_room_is_used
from pytdict._ipc.shared_object import SharedObject

Sampler = Literal["uniform", "without_replacement", "prioritized", "slices"]
_SAMPLERS = {
    "uniform": _core.SAMPLE_UNIFORM,
    "without_replacement": _core.SAMPLE_WITHOUT_REPLACEMENT,
    "prioritized": _core.SAMPLE_PRIORITIZED,
    "slices": _core.SAMPLE_SLICES,
}
_WAIT_FOR_WRITER = 1.0  # seconds, after which a row counts as missing
_ROWS_AT_ONCE = 256


def _place(name: str | None, path: PathLike | None, non_tensor_bytes: int = 0) -> _core.Place:
    if name is not None and path is not None:
        raise ValueError("a buffer has a segment's name or a file's path, but not both")
    if path is None:
        return place(_core.SHM, name, non_tensor_bytes)
    return place(_core.FILE, path, non_tensor_bytes)


def _retries() -> Iterator[None]:
    """A position seems empty from when a writer takes its id until it claims it, so wait a bit."""
    yield
    for pause in (0.001, 0.01, 0.1):
        time.sleep(pause)
        yield


def _no_row_at(position: int) -> str:
    return f"position {position} has no row, as its writer did not finish; buffer[:] has the others"


def _as_flattened(handle: Any, rows: Any) -> Any:
    """If torch `rows` are a flattened [envs, time], make their handle show that too."""
    from pytdict._torch.flattening import steps_per_env

    steps = steps_per_env(rows) if handle._kind == _core.DENSE else 0
    if steps == 1:
        return handle._view((1, -1)).rename("time", None)._view((-1,))
    return handle._view((-1, steps))._view((-1,)) if steps else handle


class ReplayBuffer(SharedObject):
    """A ring of `capacity` rows that many processes add to and sample from at once.

    Rows have the keys, shapes and dtypes of `model`, or of `model[0]` if it has batch dims. Once
    the buffer is full, new rows replace the oldest.
    Forked children inherit a buffer, and multiprocessing can send it.

    - `name`: lets unrelated processes attach(). `path`: keeps it in a new file, for open().
    - `seed`: by default it is drawn from the global generator of NumPy, or of PyTorch for torch
      rows.
    - `alpha`: above 0, rows have priorities, and are drawn in proportion to `(priority + eps) **
      alpha`.
    - `episode_key`, `done_key`: tell episodes apart, which sampling slices needs.
    - `non_tensor_bytes`: the room for each non-tensor value.

    `len(buffer)` counts the rows, `buffer[index]` copies some by position, and `buffer[key]` copies
    one entry of them all.

    >>> buffer = ReplayBuffer({"obs": np.zeros(3), "reward": 0.0}, 1000)
    >>> buffer.extend({"obs": np.ones((2, 3)), "reward": np.array([0.5, 1.0])})
    array([0, 1])
    >>> buffer.sample(8)["obs"].shape
    (8, 3)
    """

    _backend: ClassVar[Backend] = NUMPY
    _exposed: tuple[weakref.ref[Any], ...] = ()  # the tensors that `data` has given

    def __init__(
        self,
        model: Any,
        capacity: int,
        *,
        name: str | None = None,
        path: PathLike | None = None,
        seed: int | None = None,
        alpha: float = 0,
        eps: float | None = None,
        episode_key: Key | None = None,
        done_key: Key | None = None,
        non_tensor_bytes: int = 0,
    ) -> None:
        backend = convert.backend_of(model, self._backend)
        where = _place(name, path, non_tensor_bytes)
        own_eps = 0 if eps is None else eps or sys.float_info.min  # to the library 0 is the default
        options = (seed_for(seed, backend), alpha, own_eps, episode_key, done_key)
        row = convert.source(model, backend)
        check_room_is_used(row, non_tensor_bytes)
        self._begin(_core.new_replay(row, capacity, where, *options), backend)

    def _begin(self, core: _core.Replay, backend: Backend) -> Self:
        self._core, self._result_backend = core, backend
        self._ring = core.data()
        self._row_shape = self._ring._shape[1:]
        tables_in_use[self] = self._ring
        return self

    @classmethod
    def attach(cls, name: str) -> Self:
        """The buffer that another process made under `name`."""
        return cls.__new__(cls)._begin(_core.attach_replay(name, -1), cls._backend)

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
        seed: int | None = None,
        episode_key: Key | None = None,
        done_key: Key | None = None,
    ) -> Self:
        """A new buffer that goes on from what save(), or TorchRL's dumps(), wrote.

        TorchRL records no `seed`, nor its sampler's `traj_key` and `end_key`. Give those two as
        `episode_key` and `done_key`, unless they are its defaults.
        """
        arguments = os.fsencode(checkpoint), _place(name, path)
        if os.path.isdir(checkpoint):
            seed = seed_for(seed, cls._backend)
            core = _core.import_replay(*arguments, seed, episode_key, done_key)
        elif (seed, episode_key, done_key) == (None, None, None):
            core = _core.open_replay(*arguments)
        else:
            raise ValueError("a checkpoint from save() has its own seed, episode_key and done_key")
        return cls.__new__(cls)._begin(core, cls._backend)

    @classmethod
    def _from_descriptor(cls, fd: int, backend: Backend) -> Self:
        return cls.__new__(cls)._begin(_core.attach_replay(None, fd), backend)

    def _describe_segment(self) -> tuple[int, tuple[Any, ...]]:
        return self._core.fileno(), (self._result_backend,)

    def save(self, path: PathLike) -> None:
        """Write a checkpoint for load(). Other processes may go on adding meanwhile."""
        if not self._ring._writes_to(os.fsencode(path)):
            check_not_in_use(path)
        self._core.save(os.fsencode(path))

    def __len__(self) -> int:
        return self._core.counts()[0]

    @property
    def cursor(self) -> int:
        """The id that the next row will get. Ids count all the rows ever added, from 0."""
        return self._core.counts()[1]

    @property
    def capacity(self) -> int:
        """The most rows that it holds."""
        return self._core.counts()[2]

    @property
    def data(self) -> Any:
        """A view of the rows, which writers go on changing. `buffer[:]` is a copy."""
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
        rows = model._empty_like(positions.shape + self._row_shape, None)
        count = self._core.read(positions, rows, _WAIT_FOR_WRITER)
        return rows if count == len(positions) else rows[:count]

    def _read_all(self, positions: np.ndarray[Any, Any]) -> Any:
        for _ in _retries():
            rows = self._read(positions.ravel(), self._ring)
            if len(rows) == positions.size:
                return rows._view(positions.shape + self._row_shape)
        missing = (at for at in positions.flat if not len(self._read(np.array([at]), self._ring)))
        raise IndexError(_no_row_at(next(missing, positions.flat[0])))

    def _positions_of(self, index: Any) -> np.ndarray[Any, Any]:
        size = len(self)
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
        is_tuple = isinstance(index, tuple)
        if isinstance(index, str) or (is_tuple and index and isinstance(index[0], str)):
            rows = self._read(np.arange(len(self)), self._ring.select(index))
            return convert.for_caller(rows, self._result_backend)[index]
        if is_tuple:
            raise IndexError("a buffer takes one index, of its rows")
        if isinstance(index, slice):
            rows = self._read(np.arange(*index.indices(len(self))), self._ring)
        else:
            rows = self._read_all(self._positions_of(index))
        return convert.for_caller(rows, self._result_backend)

    def __iter__(self) -> Iterator[Any]:
        for start in range(0, len(self), _ROWS_AT_ONCE):
            yield from self[start : start + _ROWS_AT_ONCE]

    def _bump_versions(self) -> None:
        if self._exposed:
            bump_versions(*(leaf() for leaf in self._exposed))

    def add(self, row: Any, *, timeout: float | None = None) -> int:
        """Add one row, and return its id."""
        self._bump_versions()
        return self._core.extend(
            exact_source(row, self._result_backend, self._row_shape), None, timeout
        )

    def extend(self, rows: Any, *, source: int | None = None, timeout: float | None = None) -> Any:
        """Add the rows along batch dim 0, and return their ids.

        Data of batch size [envs, time] gives a row for each step, if rows have no batch dims.
        If the rows come from several collectors, give each a number as `source`, so that its rows
        continue only its own episodes.
        """
        td = exact_source(rows, self._result_backend)
        if isinstance(rows, dict):
            td.auto_batch_size_(1 + len(self._row_shape))
        elif is_foreign(rows) and len(td._shape) == 1:
            td = _as_flattened(td, rows)
        self._bump_versions()
        shape = td._shape
        ids = np.empty(shape[: len(shape) - len(self._row_shape)] or 1, np.int64)
        self._core.extend(td, ids, timeout, *(() if source is None else (source,)))
        return self._result_backend.from_numpy(ids)

    def sample(
        self,
        batch_size: Size | None = None,
        return_info: bool = False,
        *,
        sampler: Sampler | None = None,
        out: Any = None,
        beta: float = 0,
        min_size: int = 0,
        seed: int | None = None,
        drop_last: bool = False,
        timeout: float | None = None,
    ) -> Any:
        """Draw `batch_size` rows into a new dict, or fill the keys of `out`.

        It waits until there is a row, or `min_size` of them, for up to `timeout` seconds.

        - `sampler`: "uniform", "without_replacement", "prioritized" or "slices". The default is
          "prioritized" if the buffer has priorities, and otherwise "uniform". For "slices" the
          batch size is (slices, length).
        - `return_info`: also return a dict of the rows' "ids", their importance "weights" with the
          exponent `beta`, and the "epoch".
        - `seed`: for this call, in place of the buffer's own random stream. Sampling without
          replacement takes none.
        - `drop_last`: without replacement, skip the short batch at the end of an epoch.
        """
        if sampler is not None and sampler not in _SAMPLERS:
            raise ValueError(f"sampler is one of {', '.join(_SAMPLERS)}, not {sampler!r}")
        if (batch_size is None) == (out is None):
            raise ValueError("give either batch_size or out")
        if drop_last and sampler != "without_replacement":
            raise ValueError('drop_last has no effect unless the sampler is "without_replacement"')
        flags = 0 if out is None else _core.SKIP_MISSING
        dims = 2 if sampler == "slices" else 1
        if out is None:
            shape = shape_of(batch_size)
            if len(shape) != dims:
                name = sampler or "default"
                raise ValueError(f"the {name} sampler takes a batch size of {dims} dims")
            handle = self._ring._empty_like(shape + self._row_shape, None)
        else:
            handle = convert.target(out, "out")
        shape = handle._shape[:dims]
        ids = np.empty(shape, np.int64) if return_info else None
        weights = np.empty(shape, np.float32) if return_info else None
        # To the library 0 is no seed.
        own_seed = 0 if seed is None else operator.index(seed) % ((1 << 64) - 1) + 1
        code = _SAMPLERS[sampler] if sampler else _core.SAMPLE_DEFAULT
        options = (code, flags, min_size, own_seed, beta, ids, weights, drop_last)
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
        to_leaf, drawn = self._result_backend.from_numpy, slice(len(out)) if shape else ...
        return out, {"ids": to_leaf(ids[drawn]), "weights": to_leaf(weights[drawn]), "epoch": epoch}

    def set_priorities(self, ids: Any, priorities: Any) -> None:
        """Set the priorities of the rows with these ids. Overwritten rows are skipped."""
        backend = self._result_backend
        numbers = np.asarray(on_host(backend.numbers(ids))).ravel()
        if numbers.size and numbers.dtype.kind not in "iu":
            raise TypeError(f"ids are integers, not {numbers.dtype}")
        priorities = priorities.detach() if is_torch_tensor(priorities) else priorities
        given = backend.to_leaf(on_host(backend.numbers(priorities)))
        values = backend.plain(backend.cast(given, np.float32)).ravel()
        if len(values) not in (1, len(numbers)):
            raise ValueError(f"{len(values)} priorities for {len(numbers)} ids")
        self._core.set_priorities(numbers.astype(np.int64), np.resize(values, len(numbers)))
