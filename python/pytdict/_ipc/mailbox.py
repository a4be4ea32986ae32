"""Passing Python objects between a pool's owner and its forked workers.

Each worker has a region of one sparse file, which holds its command and then its answer. The pool
says whose turn it is, so nothing here waits, whatever the size and whoever dies.
"""

from __future__ import annotations

import io
import mmap
import pickle
from collections.abc import Iterable
from multiprocessing.reduction import ForkingPickler
from multiprocessing.resource_sharer import DupFd
from typing import Any

from pytdict import _core
from pytdict._ipc.sparse_file import SparseFile

# The commands that stand for an object in the mailbox.
FOR_ONE = -(1 << 63)
FOR_ALL = FOR_ONE + 1

_COMMON = _core.MAX_WORKERS
_EMPTY, _COMMAND, _RESULT, _FAILURE = range(4)


def _dumps(value: Any) -> tuple[memoryview, bool]:
    """The pickle, and whether it has descriptors, in which case it can be loaded only once."""
    file, descriptors = io.BytesIO(), []

    def record(descriptor: DupFd) -> Any:
        descriptors.append(descriptor)
        return descriptor.__reduce_ex__(pickle.HIGHEST_PROTOCOL)

    pickler: Any = ForkingPickler(file, pickle.HIGHEST_PROTOCOL)
    pickler.dispatch_table[DupFd] = record
    pickler.dump(value)
    return file.getbuffer(), bool(descriptors)


def pickle_failure(text: str, error: BaseException) -> tuple[str, bytes]:
    try:
        return text, pickle.dumps(error)
    except Exception:
        return text, b""


def load_failure(failure: tuple[str, bytes]) -> tuple[str, BaseException | None]:
    """The traceback, and the exception if it survives pickling."""
    try:
        return failure[0], pickle.loads(failure[1])
    except Exception:
        return failure[0], None


class Mailbox:
    def __init__(self) -> None:
        self._file = SparseFile()
        self._kinds, self._sizes, self._serials = (
            memoryview(mmap.mmap(-1, 8 * (_COMMON + 1))).cast("q") for _ in range(3)
        )
        self._serial = 0  # of the command that this process last posted or read
        self._command: Any = None

    def _write(self, region: int, kind: int, data: memoryview) -> None:
        self._sizes[region] = self._file.write(region, 0, data)
        self._kinds[region] = kind

    def _read(self, region: int) -> Any:
        return pickle.loads(self._file.read(region, 0, self._sizes[region]))

    def _take(self, worker: int, kind: int) -> Any:
        if self._kinds[worker] != kind:
            return None
        self._kinds[worker] = _EMPTY
        return self._read(worker)

    def _post_command(self, region: int, data: memoryview) -> None:
        self._serial += 1
        self._serials[region] = self._serial
        self._write(region, _COMMAND, data)

    def post_command(self, workers: range, command: Any) -> int:
        """Post a command for one idle worker or all, and return the number that stands for it."""
        data, single_use = _dumps(command)
        if len(workers) > 1 and not single_use:
            self._post_command(_COMMON, data)
            return FOR_ALL
        for worker in workers:
            self._post_command(worker, data if worker == workers[0] else _dumps(command)[0])
        return FOR_ONE

    def read_command(self, number: int, worker: int) -> Any:
        """The command for a number. It is loaded once, however many chunks of a map ask."""
        region = _COMMON if number == FOR_ALL else worker
        if self._serial != self._serials[region]:
            self._command = self._read(region)
            self._serial = self._serials[region]
        return self._command

    def post_result(self, worker: int, result: Any) -> None:
        self._write(worker, _RESULT, _dumps(result)[0])

    def take_results(self, workers: Iterable[int]) -> list[Any]:
        kinds = self._kinds
        return [self._take(w, _RESULT) if kinds[w] == _RESULT else None for w in workers]

    def post_failure(self, worker: int, text: str, error: BaseException) -> None:
        self._write(worker, _FAILURE, _dumps(pickle_failure(text, error))[0])

    def take_failure(self, worker: int) -> tuple[str, BaseException | None] | None:
        failure = self._take(worker, _FAILURE)
        return failure and load_failure(failure)

    def begin_task(self, worker: int) -> None:
        """Drop any answer that the owner never took, so that it cannot pass for this task's."""
        if self._kinds[worker]:
            self._kinds[worker] = _EMPTY
