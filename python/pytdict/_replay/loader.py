"""Walking a data set in shuffled batches, which forked workers fetch ahead."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Self

from pytdict import _core
from pytdict._backend.arrays import NUMPY, Backend
from pytdict._backend.from_torch import bump_versions, is_torch_tensor
from pytdict._backend.seeding import seed_for
from pytdict._base.closeable import Closeable
from pytdict._device.places import Device, device_name, is_gpu, place
from pytdict._dict.base import is_foreign, is_tensordict
from pytdict._dict.keys import Key
from pytdict._errors import WorkerError
from pytdict._interop import convert
from pytdict._ipc.batches import Destination
from pytdict._ipc.mailbox import load_failure, pickle_failure
from pytdict._ipc.result_store import ResultStore
from pytdict._ipc.results import as_rows, write_if_alike
from pytdict._ipc.task import Task, flush_output
from pytdict._replay.buffer import as_flattened
from pytdict._replay.windows import NStep, Window, window_arguments

# Up to here, copying private data for each loop costs less than forking does.
_MAX_COPIED_BYTES = 64 << 20
_UPLOADED_AHEAD = 2


def _moved(result: Any, device: str) -> Any:
    """What a transform returned, with its tensordicts and tensors on `device`."""
    if is_tensordict(result) or isinstance(result, _core.Dict):
        return result.to(device)
    if is_torch_tensor(result):
        return result.to(device) if is_gpu(device) else result
    if type(result) is dict:
        return {key: _moved(it, device) for key, it in result.items()}
    if isinstance(result, tuple) and hasattr(result, "_make"):
        return result._make(_moved(it, device) for it in result)
    if type(result) in (list, tuple):
        return type(result)(_moved(it, device) for it in result)
    return result


class _Transform(Task):
    """Runs a transform. A result that does not fit the batch's prefetch slot goes to `results`."""

    def __init__(self, transform: Callable[[Any], Any], backend: Backend, slots: int) -> None:
        super().__init__(_Transform._apply, None, None, backend)
        self._transform, self.slots, self.results = transform, slots, ResultStore(slots)

    def _apply(self) -> None:
        slot = self.command % self.slots
        self.results.clear(slot)
        (batch,) = self._dicts()
        # Unlocked, so that `batch[key] = value` works. Entries left as they are cost no copy.
        given = convert.for_caller(batch.copy(), self._backend)
        kind, changed = type(given), self._transform(given)
        result = given if changed is None else as_rows(changed, batch._shape, self._backend)
        if type(result) is not kind or not write_if_alike(batch, result, self._backend):
            self.results.append(slot, result)

    def _post_failure(self, text: str, error: BaseException) -> None:
        self.results.append(self.command % self.slots, pickle_failure(text, error))

    def explain(self, error: WorkerError, number: int) -> None:
        first_line, _, traceback = str(error).partition("\n")
        # A death has no traceback, and what is in the slot is then not this batch's.
        if traceback and (failures := self.results.take(number % self.slots)):
            text, error.__cause__ = load_failure(failures[0])
            error.args = (f"{first_line.rstrip()}\n{text}",)


def _shared_version(data: Any) -> Any:
    """While this stays the same, and is not None, workers forked earlier see `data` as it is."""
    if isinstance(data, _core.Dict):
        return _core.shared_version(data)
    handles = convert.torch_layer()
    from pytdict._torch.private_api.mapped import shares_writes

    if handles.has_non_tensors(data) or not all(map(shares_writes, handles.writable_tensors(data))):
        return None
    return list(data.keys(True)), handles.places_of(data)


def _is_quick_to_copy(rows: Any) -> bool:
    return bool(rows._kind == _core.DENSE and rows.bytes() <= _MAX_COPIED_BYTES)


class Loader(Closeable):
    """Iterates over the rows of `data` in batches, which forked workers fetch ahead.

    Each loop is a new epoch, in an order that follows from `seed` and the epoch's number. A loop
    sees `data` as it is when the loop starts, and may fork for that unless `data` is shared or
    mapped. `len(loader)` is the number of batches in an epoch.

    - `drop_last`: skip a short last batch.
    - `prefetch`: how many batches are fetched ahead; by default two for each worker.
    - `seed`: by default it is drawn from the global generator of NumPy, or of PyTorch for torch
      dicts. It is kept as `loader.seed`.
    - `rank`, `world_size`: take only that rank's share of each epoch. All ranks get equally many
      rows. They need the same `seed`, so its default is then 0.
    - `windows`, `n_step`: as in `ReplayBuffer.sample()`. They need the keys that tell episodes
      apart, which are as in `ReplayBuffer`.
    - `transform(batch)` runs in a worker. What it returns replaces the batch, unless it is None.
    - `device`: where the batches are to be. A thread uploads two ahead, and each is ready for the
      stream that is current when the loop gets it.
    - `copy=False`: a batch is a view, whose values last only until the next one is asked for.
    - `timeout`: the seconds to wait for a batch.

    >>> with Loader(TensorDict({"x": np.arange(5)}, [5]), 2, shuffle=False) as loader:
    ...     [batch["x"].tolist() for batch in loader]
    [[0, 1], [2, 3], [4]]
    """

    _backend: ClassVar[Backend] = NUMPY

    def __init__(
        self,
        data: Any,
        batch_size: int,
        *,
        shuffle: bool = True,
        drop_last: bool = False,
        workers: int = 1,
        prefetch: int | None = None,
        seed: int | None = None,
        rank: int = 0,
        world_size: int = 1,
        windows: Mapping[Any, Window] | None = None,
        n_step: NStep | None = None,
        episode_key: Key | None = None,
        done_key: Key | None = None,
        terminated_key: Key | None = None,
        truncated_key: Key | None = None,
        transform: Callable[[Any], Any] | None = None,
        device: Device = None,
        copy: bool = True,
        timeout: float | None = None,
    ) -> None:
        if not is_tensordict(data):
            raise TypeError(f"expected a tensordict, not {type(data).__name__}")
        self._data, self._result_backend = data, convert.backend_of(data, self._backend)
        if world_size < 1:
            raise ValueError(f"world_size is at least 1, not {world_size}")
        self.seed = seed_for(0 if seed is None and world_size > 1 else seed, self._result_backend)
        prefetch = operator.index(prefetch or 2 * max(workers, 1))
        flags = (not shuffle) * _core.NO_SHUFFLE | drop_last * _core.DROP_LAST
        self._windows = window_arguments(windows, n_step)
        self._marks = (episode_key, done_key, terminated_key, truncated_key)
        self._options = (batch_size, workers, prefetch, flags, self.seed, rank, world_size)
        self._function, self._slots = transform, max(prefetch, 0) + 1
        self._copy, self._timeout = copy, timeout
        self._device = None if device is None else device_name(device)
        self._to: Destination | None = None
        if device is not None:
            if not copy:
                raise ValueError("copy=False has no effect with a device")
            # A transform's result outlasts its prefetch slot. A multiple keeps the two in step.
            self._slots *= 1 + _UPLOADED_AHEAD
        self._exposed: list[Any] = []  # the tensors of the last batch, if it was no copy
        self._placed: tuple[int, int] | None = None  # by seek(), for whichever loop comes next
        self._unused_epoch = 0
        self._is_closed = False
        self._last: tuple[int, int, int] | None = None  # what it told as it closed
        self._fork()

    def _fork(self) -> None:
        function, backend, version = (
            self._function,
            self._result_backend,
            _shared_version(self._data),
        )
        transform = None if function is None else _Transform(function, backend, self._slots)
        task = transform or Task(None, None, None, backend)
        # Only the workers read it, and they are forked before this returns.
        rows, copy = convert.source(self._data, backend), None
        if self._windows:  # a copy would forget that the rows were flattened from [envs, time]
            if is_foreign(self._data) and len(rows._shape) == 1:
                rows = as_flattened(rows, self._data)
        elif version is None and transform is None and _is_quick_to_copy(rows):
            with contextlib.suppress(OSError):  # /dev/shm is full
                rows = copy = rows._clone(place(_core.SHM, None))
        flush_output()
        options = (*self._options, self._windows, self._marks, self._timeout)
        core = _core.Loader(task, transform is not None, rows, *options)
        self._core, self._transform = core, transform
        self._version, self._shared_copy = version, copy

    def _follow_data(self) -> None:
        old, copy = self._core, self._shared_copy
        old.tell()  # which raises if it is closed, or in use
        if self._version is not None and self._version == _shared_version(self._data):
            return
        if copy is not None and write_if_alike(copy, self._data, self._result_backend):
            return
        self._fork()
        old.close()
        if self._is_closed:  # by another thread, or a signal handler
            self._core.close()

    def __iter__(self) -> Iterator[Any]:
        return _EpochIterator(self)

    def _resume(self, position: tuple[int, int] | None) -> tuple[int, int]:
        """Where a loop goes on from, given where it has come to."""
        if position and not self._placed:
            if position != self.tell():  # another loop has moved it
                self._seek(*position)
            return position
        if not position:
            self._follow_data()
        position = self._placed or (self._unused_epoch, 0)
        self._seek(*position)
        self._placed, self._unused_epoch = None, position[0] + 1
        return position

    def _seek(self, epoch: int, batch: int) -> None:
        self._to = None  # its views are of the feed's slots, which go now
        self._core.seek(epoch, batch)

    def _next(self) -> Any:
        if self._device is None:
            return self._core.next(self._timeout)
        to = self._to = self._to or Destination(self._result_backend, self._device, _UPLOADED_AHEAD)
        return self._core.take(
            to.options,
            to.stream(),
            self._timeout,
            lambda rows, _, slot, *__: to.keep(rows, None, slot)[0],
        )

    def _fetch(self, epoch: int, position: int) -> list[Any]:
        """A list of that one batch, or at the end of the epoch an empty one."""
        if self._exposed:
            bump_versions(*self._exposed)  # the workers may fill it again from here on
            self._exposed = []
        transform, number = self._transform, epoch * len(self) + position
        try:
            batch = self._next()
        except WorkerError as error:
            if transform:
                transform.explain(error, number)
            raise
        if batch is None:
            return []
        if transform and (returned := transform.results.take(number % transform.slots)):
            return returned if self._device is None else _moved(returned, self._device)
        if self._device is not None:
            return [batch]
        given = convert.for_caller(batch.clone() if self._copy else batch, self._result_backend)
        if not self._copy:
            self._exposed = self._result_backend.versioned_leaves(given)
        return [given]

    def __len__(self) -> int:
        """The batches in an epoch."""
        return (self._last or self._core.tell())[2]

    def tell(self) -> tuple[int, int]:
        """The epoch and the batch that the latest loop has come to, for seek()."""
        return (self._last or self._core.tell())[:2]

    def seek(self, epoch: int, batch: int = 0) -> None:
        """Make the next loop start at that epoch and batch, or the present one go on from there."""
        self._seek(epoch, batch)
        self._placed = epoch, batch

    def close(self) -> None:
        """End the workers. A `with` block does this too."""
        with contextlib.suppress(RuntimeError):  # it is closed, or in use by another thread
            self._last = self._core.tell()
        self._is_closed, self._shared_copy, self._to = True, None, None
        self._core.close()


class _EpochIterator:
    """One loop. With its own position, loops may nest, and next() after a failure tries again."""

    def __init__(self, loader: Loader) -> None:
        self._loader: Loader | None = loader
        self._position: tuple[int, int] | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if (loader := self._loader) is None:
            raise StopIteration
        epoch, batch = self._position = loader._resume(self._position)
        if not (fetched := loader._fetch(epoch, batch)):
            self._loader = None
            raise StopIteration
        self._position = epoch, batch + 1
        return fetched[0]
