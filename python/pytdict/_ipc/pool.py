"""Persistent worker processes, each with its own rows of shared dicts."""

from __future__ import annotations

import array
import re
import time
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

from pytdict import _core
from pytdict._backend.arrays import NUMPY, Leaves
from pytdict._backend.seeding import seed_for
from pytdict._base.closeable import Closing
from pytdict._dict.base import is_foreign, is_tensordict
from pytdict._errors import WorkerError
from pytdict._interop import convert
from pytdict._ipc.mailbox import FOR_ALL, Mailbox
from pytdict._ipc.result_store import Returns
from pytdict._ipc.results import joined
from pytdict._ipc.task import Task, flush_output

Callback = Callable[[Task], Any]
_Result = TypeVar("_Result")


def _fault_of(error: WorkerError) -> tuple[Any, ...]:
    """The type of the worker's exception, and the lines of code in its traceback."""
    return type(error.__cause__), re.findall(r'(?m)^ +File ".*", line \d+', str(error))


class _Watch:
    """The library cannot see a torch dict change, nor autograd a worker's writes to it."""

    def __init__(self, td: Any) -> None:
        from torch.autograd.graph import increment_version

        from pytdict._torch.private_api.access import tensors_in

        self._td, self._tensors_in, self._note_write = td, tensors_in, increment_version
        self._writable = convert.writable_tensors(td)
        self._addresses = [leaf.data_ptr() for leaf in tensors_in(td)]

    def begin_write(self) -> None:
        addresses = [leaf.data_ptr() for leaf in self._tensors_in(self._td)]
        if addresses != self._addresses:
            now, then = set(addresses), set(self._addresses)
            if then - now and now - then:  # more than keys that came, or that went
                raise RuntimeError(
                    "a leaf was moved or replaced after the pool started, so the workers' writes "
                    "would be lost; make a new pool"
                )
        self._note_write(self._writable)


class Pool(Closing):
    """Forks workers that call `run(task)`. Even restarted, they see this process as it is now.

    Worker i of n has the rows of `dicts` from `length * i // n` on. `init(task)` runs once in each,
    and its result becomes `task.context`; `exit(task)` runs when the pool closes. The last
    `attached` workers are instead programs that call serve() with `name`.
    """

    _leaves: ClassVar[Leaves] = NUMPY

    def __init__(
        self,
        run: Callback | None,
        dicts: Any = (),
        *,
        workers: int | None = None,
        init: Callback | None = None,
        exit: Callback | None = None,
        seed: int | None = None,
        cpus: Sequence[int] | None = None,
        grace: float = 1,
        attached: int = 0,
        name: str | None = None,
        timeout: float | None = None,
    ) -> None:
        given = (dicts,) if is_tensordict(dicts) else tuple(dicts)
        if workers is None:
            workers = 0 if cpus is None else len(cpus)
        elif workers < 1:
            raise ValueError(f"a pool needs a worker or more, not {workers}")
        if not callable(run) and not 0 < workers == attached:
            raise TypeError("forked workers need a callable to run")
        self._mailbox, self._returns = Mailbox(), Returns(_core.MAX_WORKERS)
        self._attached = attached
        # Of a call that has failed, and whose other tasks have yet to be waited for.
        self._fault: tuple[Any, ...] | None = None
        leaves = convert.leaves_of(given[0] if given else None, self._leaves)
        task = Task(run, init, exit, leaves, self._mailbox, given, self._returns)
        self.seed = seed_for(seed, leaves)
        handles = tuple(convert.for_workers(td, attached) for td in given)
        self._watches = [_Watch(td) for td in given if is_foreign(td)]
        pinned = None if cpus is None else array.array("i", cpus)
        flush_output()
        try:
            options = (self.seed, pinned, grace, attached, name, timeout)
            self._core = _core.Pool(task, handles, workers, *options)
        except WorkerError as error:
            if number := re.match(r"worker (\d+)", str(error)):
                error.alive = False
                self._add_traceback(error, int(number[1]))
            raise
        self._workers = range(len(self._core.pids()))

    def _add_traceback(self, error: WorkerError, worker: int) -> None:
        error.worker = worker
        if failure := self._mailbox.take_failure(worker):
            error.args = (f"{str(error).partition(chr(10))[0].rstrip()}\n{failure[0]}",)
            error.__cause__ = failure[1]

    def _call(self, method: Callable[..., _Result], *args: Any) -> _Result:
        try:
            return method(*args)
        except WorkerError as error:
            self._explain(error)
            raise

    def _results(self, workers: list[int]) -> dict[int, Any]:
        return dict(zip(workers, self._mailbox.take_results(workers), strict=True))

    def _number_for(self, command: Any, worker: int | None) -> int:
        if type(command) is int and FOR_ALL < command < 1 << 63:
            return command
        if self._attached and (worker is None or worker >= len(self) - self._attached):
            raise TypeError("attached workers take only integers as commands")
        return self._mailbox.post_command(
            self._workers if worker is None else range(worker, worker + 1), command
        )

    def _settle(self, timeout: float | None) -> float | None:
        """Finish earlier tasks, dropping their results. Returns what is left of the timeout."""
        deadline = time.monotonic() + (timeout or 0)
        while self._core.busy():
            try:
                self.wait(timeout=timeout)
            except WorkerError as error:
                # Once is enough for a fault that several workers met in one call.
                if not error.alive or _fault_of(error) != self._fault:
                    raise
            timeout = timeout and max(deadline - time.monotonic(), 0)
        self._fault = None
        return timeout

    def _explain(self, error: WorkerError) -> None:
        if failure := self._core.failure():
            worker, error.alive, exit_code, signal, first_row, rows, _ = failure
            error.exit_code = None if exit_code < 0 else exit_code
            error.signal = signal or None
            error.rows = range(first_row, first_row + rows)
            self._add_traceback(error, worker)

    def run(self, command: Any = 0, *, timeout: float | None = None) -> list[Any]:
        """One task on every worker. Returns what each returned."""
        if self._fault or self._core.busy():
            timeout = self._settle(timeout)
        number = self._number_for(command, None)
        for watch in self._watches:
            watch.begin_write()
        try:
            self._core.run(number, timeout)
        except WorkerError as error:
            self._explain(error)
            self._fault = _fault_of(error)
            raise
        return self._mailbox.take_results(self._workers)

    def send(self, command: Any = 0, worker: int | None = None) -> None:
        """Start a task on one idle worker, or on all, and do not wait."""
        if worker is not None and worker not in self._workers:
            raise IndexError(f"no worker {worker} in a pool of {len(self)}")
        if self._fault:
            self._settle(None)
        for busy in self._core.busy():
            if worker in (None, busy):
                raise RuntimeError(f"worker {busy} has a task that has not been received")
        number = self._number_for(command, worker)
        for watch in self._watches:
            watch.begin_write()
        self._call(self._core.send, _core.ALL_WORKERS if worker is None else worker, number)

    def receive(self, count: int = 1, *, timeout: float | None = None) -> dict[int, Any]:
        """The results of the first `count` tasks to finish, by worker, in that order."""
        return self._results(self._call(self._core.receive, count, timeout))

    def wait(self, timeout: float | None = None) -> dict[int, Any]:
        """The results of all the tasks that have been sent, by worker."""
        workers = self._core.busy()
        self._call(self._core.wait, timeout)
        self._fault = None
        return self._results(workers)

    def map(
        self,
        input: Any,
        out: Any = None,
        command: Any = 0,
        *,
        chunk_rows: int = 0,
        progress: Callable[[int, int], object] | None = None,
        timeout: float | None = None,
    ) -> Any:
        """Run the callback on each chunk of the rows of `input` and `out`, as `task.dicts`.

        Dicts that it returns are written to `out`, or without one concatenated and returned. Other
        values come back as a list, in the order of the rows, less any None.
        """
        timeout = self._settle(timeout)
        number = self._number_for(command, None)
        source = convert.for_map(input, to_write=False)
        target = None if out is None else convert.for_map(out, to_write=True)
        self._returns.release()  # what a map that failed has left
        try:
            self._call(self._core.map, source, target, number, chunk_rows, progress, timeout)
        except WorkerError as error:
            self._fault = _fault_of(error)
            raise
        if out is not None:
            convert.note_writes(out, target)
        chunks = dict(chunk for worker in self._workers for chunk in self._returns.take(worker))
        self._returns.release()
        return joined([chunks[first_row] for first_row in sorted(chunks)])

    def cancel(self) -> None:
        """Make `task.cancelled` true for the tasks sent so far. They must still be received."""
        self._core.cancel()

    def restart(self, worker: int, *, timeout: float | None = None) -> None:
        """Replace a worker, killing it if it lives."""
        self._call(self._core.restart, worker, timeout)

    def rows(self, worker: int) -> range:
        first, count = self._core.rows(worker)
        return range(first, first + count)

    @property
    def pids(self) -> list[int | None]:
        """None for a worker that has ended, or has not attached."""
        return [pid or None for pid in self._core.pids() or [0] * len(self)]

    def __len__(self) -> int:
        return len(self._workers)

    def close(self) -> None:
        """End the workers, killing those that outstay their grace."""
        self._core.close()

    @classmethod
    def serve(
        cls,
        name: str,
        worker: int,
        run: Callback,
        *,
        init: Callback | None = None,
        exit: Callback | None = None,
        timeout: float | None = None,
    ) -> None:
        """Be a worker of another program's pool until it closes. Results are not passed back."""
        if not callable(run):
            raise TypeError("a worker needs a callable to run")
        _core.serve(Task(run, init, exit, cls._leaves), name, worker, timeout)
