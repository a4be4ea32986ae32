"""A ring of rows that many processes add to and sample from at once."""

from __future__ import annotations

import operator
import os
import weakref
from typing import Any, ClassVar, Literal, Self

import numpy as np

from pytdict import _core, _handles
from pytdict._devices import PathLike, place
from pytdict._entries import Key, Size, shape_of
from pytdict._from_torch import note_write
from pytdict._leaves import Leaves, on_host
from pytdict._pickling import Segment
from pytdict._storage import check_not_in_use

Sampler = Literal["uniform", "without_replacement", "prioritized", "slices"]
_SAMPLERS = {
    "uniform": _core.SAMPLE_UNIFORM,
    "without_replacement": _core.SAMPLE_WITHOUT_REPLACEMENT,
    "prioritized": _core.SAMPLE_PRIORITIZED,
    "slices": _core.SAMPLE_SLICES,
}


def _place(name: str | None, path: PathLike | None, non_tensor_bytes: int = 0) -> _core.Place:
    if name is not None and path is not None:
        raise ValueError("a buffer has a segment's name or a file's path, but not both")
    if path is None:
        return place(_core.SHM, name, non_tensor_bytes)
    return place(_core.FILE, path, non_tensor_bytes)


class ReplayBuffer(Segment):
    """An empty buffer for `capacity` rows like those of `model`, in shared memory or at `path`.

    `alpha` above 0 gives rows priorities. `episode_key` or `done_key` makes slices possible.
    """

    _leaves: ClassVar[Leaves] = Leaves()
    _lent: tuple[weakref.ref[Any], ...] = ()  # the tensors that `data` has given

    def __init__(
        self,
        model: Any,
        capacity: int,
        *,
        name: str | None = None,
        path: PathLike | None = None,
        seed: int = 0,
        alpha: float = 0,
        eps: float = 1e-8,
        episode_key: Key | None = None,
        done_key: Key | None = None,
        non_tensor_bytes: int = 0,
    ) -> None:
        gives = _handles.leaves_of(model, self._leaves)
        where = _place(name, path, non_tensor_bytes)
        options = (operator.index(seed), alpha, eps, episode_key, done_key)
        row = _handles.source(model, gives)
        self._begin(_core.new_replay(row, capacity, where, *options), gives)

    def _begin(self, core: _core.Replay, gives: Leaves) -> Self:
        self._core, self._gives = core, gives
        self._ring = core.data()
        self._row_shape = self._ring._shape[1:]
        return self

    @classmethod
    def attach(cls, name: str) -> Self:
        return cls.__new__(cls)._begin(_core.attach_replay(name, -1), cls._leaves)

    @classmethod
    def open(cls, path: PathLike) -> Self:
        """Carry on in the file at `path`."""
        return cls.__new__(cls)._begin(_core.open_replay(os.fsencode(path)), cls._leaves)

    @classmethod
    def load(
        cls, checkpoint: PathLike, *, name: str | None = None, path: PathLike | None = None
    ) -> Self:
        """A new buffer that goes on from what save(), or TorchRL's dumps(), wrote."""
        core = _core.open_replay(os.fsencode(checkpoint), _place(name, path))
        return cls.__new__(cls)._begin(core, cls._leaves)

    @classmethod
    def _from_descriptor(cls, fd: int, gives: Leaves) -> Self:
        return cls.__new__(cls)._begin(_core.attach_replay(None, fd), gives)

    def _describe_segment(self) -> tuple[int, tuple[Any, ...]]:
        return self._core.fileno(), (self._gives,)

    def save(self, path: PathLike) -> None:
        """Write a checkpoint, even while others add."""
        check_not_in_use(path)
        self._core.save(os.fsencode(path))

    def __len__(self) -> int:
        return self._core.counts()[0]

    @property
    def cursor(self) -> int:
        """How many ids have been given out."""
        return self._core.counts()[1]

    @property
    def capacity(self) -> int:
        return self._core.counts()[2]

    @property
    def data(self) -> Any:
        """The ring itself. Its rows may be torn while there are writers."""
        data = self._gives.to_dict(self._core.data())
        alive = (it for it in self._lent if it() is not None)
        self._lent = (*alive, *map(weakref.ref, self._gives.versioned(data)))
        return data

    def _note_write(self) -> None:
        if self._lent:
            note_write(*(leaf() for leaf in self._lent))

    def add(self, row: Any, *, timeout: float | None = None) -> int:
        """Add one row, and return its id."""
        self._note_write()
        return self._core.extend(_handles.source(row, self._gives, self._row_shape), None, timeout)

    def extend(self, rows: Any, *, source: int | None = None, timeout: float | None = None) -> Any:
        """Add the rows along batch dim 0, and return their ids.

        `source` numbers another writer whose rows they are. They continue only its episodes.
        """
        td = _handles.source(rows, self._gives)
        if isinstance(rows, dict):
            td.auto_batch_size_(1 + len(self._row_shape))
        self._note_write()
        ids = np.empty(len(td) if td._shape else 1, np.int64)
        self._core.extend(td, ids, timeout, *(() if source is None else (source,)))
        return self._gives.from_numpy(ids)

    def sample(
        self,
        batch_size: Size | None = None,
        return_info: bool = False,
        *,
        sampler: Sampler = "uniform",
        out: Any = None,
        beta: float = 0,
        min_size: int = 0,
        seed: int | None = None,
        drop_last: bool = False,
        timeout: float | None = None,
    ) -> Any:
        """Draw rows into a new dict, or the keys of `out`, waiting until there are any.

        For "slices" the batch size is (slices, length). The info has the "ids" and importance
        "weights" of the rows, and the "epoch".
        """
        if sampler not in _SAMPLERS:
            raise ValueError(f"sampler is one of {', '.join(_SAMPLERS)}, not {sampler!r}")
        if (batch_size is None) == (out is None):
            raise ValueError("give either batch_size or out")
        flags = 0 if out is None else _core.SKIP_MISSING
        dims = 2 if sampler == "slices" else 1
        if out is None:
            shape = shape_of(batch_size)
            if len(shape) != dims:
                raise ValueError(f"the {sampler} sampler takes a batch size of {dims} dims")
            handle = self._ring._empty_like(shape + self._row_shape, None)
        else:
            handle = _handles.target(out, "out")
        shape = handle._shape[:dims]
        ids = np.empty(shape, np.int64) if return_info else None
        weights = np.empty(shape, np.float32) if return_info else None
        # To the library 0 is no seed.
        own_seed = 0 if seed is None else operator.index(seed) % ((1 << 64) - 1) + 1
        count, epoch = self._core.sample(
            handle,
            _SAMPLERS[sampler],
            flags,
            min_size,
            own_seed,
            beta,
            ids,
            weights,
            drop_last,
            timeout,
        )
        if out is None:
            out = self._gives.to_dict(handle)
        else:
            _handles.note_writes(out, handle)
        if sampler == "without_replacement" and shape and count < shape[0]:
            out = out[:count]
        if ids is None or weights is None:
            return out
        convert, drawn = self._gives.from_numpy, slice(len(out)) if shape else ...
        return out, {"ids": convert(ids[drawn]), "weights": convert(weights[drawn]), "epoch": epoch}

    def set_priorities(self, ids: Any, priorities: Any) -> None:
        """Rows that have been overwritten since are passed over."""
        leaves = self._gives
        numbers = np.asarray(on_host(leaves.numbers(ids))).ravel()
        if numbers.size and numbers.dtype.kind not in "iu":
            raise TypeError(f"ids are integers, not {numbers.dtype}")
        given = leaves.to_leaf(on_host(leaves.numbers(priorities)))
        values = leaves.plain(leaves.cast(given, np.float32)).ravel()
        if len(values) not in (1, len(numbers)):
            raise ValueError(f"{len(values)} priorities for {len(numbers)} ids")
        self._core.set_priorities(numbers.astype(np.int64), np.resize(values, len(numbers)))
