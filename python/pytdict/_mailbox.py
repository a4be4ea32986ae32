"""Python objects between a pool's owner and its forked workers.

Each worker has a stretch of one sparse file, which holds its command and then its answer. The pool
says whose turn it is, so nothing here waits, whatever the size and whoever dies.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import pickle
import weakref
from multiprocessing.reduction import ForkingPickler
from typing import Any

from pytdict import _core

# The commands that stand for an object in the mailbox.
FOR_ONE = -(1 << 63)
FOR_ALL = FOR_ONE + 1

_STRETCH_BYTES = 1 << 40
_COMMON = _core.MAX_WORKERS
_EMPTY, _COMMAND, _RESULT, _FAILURE = range(4)


class Mailbox:
    def __init__(self) -> None:
        self._fd = os.memfd_create("pytdict-mailbox")
        weakref.finalize(self, os.close, self._fd).atexit = False
        words = memoryview(mmap.mmap(-1, 2 * 8 * (_COMMON + 1))).cast("q")
        self._kinds, self._sizes = words[: _COMMON + 1], words[_COMMON + 1 :]

    def _write(self, stretch: int, kind: int, value: Any) -> None:
        data = memoryview(ForkingPickler.dumps(value, pickle.HIGHEST_PROTOCOL))
        done = 0
        while done < len(data):
            done += os.pwrite(self._fd, data[done:], stretch * _STRETCH_BYTES + done)
        self._sizes[stretch] = done
        self._kinds[stretch] = kind

    def _read(self, stretch: int) -> Any:
        data, done = memoryview(bytearray(self._sizes[stretch])), 0
        while done < len(data):
            done += os.preadv(self._fd, [data[done:]], stretch * _STRETCH_BYTES + done)
        return pickle.loads(data)

    def _take(self, worker: int, kind: int) -> Any:
        if self._kinds[worker] != kind:
            return None
        self._kinds[worker] = _EMPTY
        return self._read(worker)

    def post_command(self, worker: int | None, command: Any) -> int:
        """For an idle worker, or with None for all. Returns the number that stands for it."""
        self._write(_COMMON if worker is None else worker, _COMMAND, command)
        return FOR_ALL if worker is None else FOR_ONE

    def read_command(self, number: int, worker: int) -> Any:
        return self._read(_COMMON if number == FOR_ALL else worker)

    def post_result(self, worker: int, result: Any) -> None:
        self._write(worker, _RESULT, result)

    def take_result(self, worker: int) -> Any:
        return self._take(worker, _RESULT)

    def post_failure(self, worker: int, text: str, error: BaseException) -> None:
        try:
            pickled = pickle.dumps(error)
        except Exception:
            pickled = b""
        with contextlib.suppress(OSError):
            self._write(worker, _FAILURE, (text, pickled))

    def take_failure(self, worker: int) -> tuple[str, BaseException | None] | None:
        """The traceback, and the exception if it survives pickling."""
        failure = self._take(worker, _FAILURE)
        if failure is None:
            return None
        try:
            return failure[0], pickle.loads(failure[1])
        except Exception:
            return failure[0], None

    def discard(self, worker: int) -> None:
        self._kinds[worker] = _EMPTY
