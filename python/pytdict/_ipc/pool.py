"""Persistent worker processes, each with its own rows of shared dicts."""

from __future__ import annotations

import array
import re
import time
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeAlias, TypeVar

from pytdict import _core
from pytdict._backend.arrays import NUMPY, Backend
from pytdict._backend.seeding import seed_for
from pytdict._base.closeable import Closeable
from pytdict._dict.base import is_foreign, is_tensordict
from pytdict._errors import WorkerError
from pytdict._interop import convert
from pytdict._ipc.mailbox import FOR_ALL, Mailbox
from pytdict._ipc.native import is_native
from pytdict._ipc.result_store import ResultStore
from pytdict._ipc.results import joined
from pytdict._ipc.task import Task, flush_output

if TYPE_CHECKING:
    from typing_extensions import CapsuleType

# A function of a Task, or a ctypes function or a capsule with a type of tdict/pool.h.
Callback: TypeAlias = "Callable[[Task], Any] | CapsuleType"
_Result = TypeVar("_Result")


def _failure_key(error: WorkerError) -> tuple[Any, ...]:
    """What tells failures apart: the exception's type, and the lines in its traceback."""
    return type(error.__cause__), re.findall(r'(?m)^ +File ".*", line \d+', str(error))


class WorkerInfo(NamedTuple):
    """What a worker is doing, and what it has done since its pool was made, across restarts.

    `state` is "vacant", "starting", "idle", "busy", "stopped" or "dead". `tasks` counts the calls
    of `run` that have ended. `busy_seconds` is the time in them and in the one now running, or None
    in a pool without a name.
    """

    state: str
    pid: int | None
    tasks: int
    busy_seconds: float | None
    restarts: int


class _WriteGuard:
    """Before workers write to a torch dict, checks that it has not moved, and tells autograd."""

    def __init__(self, td: Any) -> None:
        from torch.autograd.graph import increment_version

        from pytdict._torch.private_api.access import tensors_in

        self._td, self._tensors_in, self._bump_versions = td, tensors_in, increment_version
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
        self._bump_versions(self._writable)


class Pool(Closeable):
    """Persistent worker processes, each of which calls `run(task)` on its own rows of `dicts`.

    The workers are forked, so callbacks may be closures. Even a restarted worker sees this process
    as it was when the pool was made. The dicts must be shared or mapped, and worker i of n has the
    rows from `length * i // n` on.

    - `workers`: how many. The default is one for each CPU that this process may use.
    - `init(task)` runs once in each worker, and its result becomes `task.context`. `exit(task)`
      runs when the pool closes. Without an `init`, `task.context` is `context`.
    - `seed`: the workers' seeds follow from it. By default it is drawn from the global generator of
      NumPy, or of PyTorch for torch dicts. It is kept as `pool.seed`.
    - `cpus`: a CPU to pin each worker to, or -1 for any. By default the pool keeps them apart.
    - `grace`: the seconds that close() waits before it kills.
    - `name`: what `tdict top` shows the pool as. Only a pool with a name times its tasks.
    - `attached`: the last so many workers are other programs, which call serve() with `name`.
    - `timeout`: the seconds to wait for the workers to start.

    The three callbacks may instead be compiled code, as ctypes functions or capsules with the types
    of tdict/pool.h. Tasks then run no Python. Commands must be integers, and `context` is a
    pointer, a capsule or a buffer.

    >>> def step(task):
    ...     task.dicts[0]["reward"][:] = task.worker * task.command
    >>> td = TensorDict({"reward": np.zeros(4)}, [4]).share_memory_()
    >>> with Pool(step, td, workers=2) as pool:
    ...     results = pool.run(10)
    >>> td["reward"].tolist()
    [0.0, 0.0, 10.0, 10.0]
    """

    _backend: ClassVar[Backend] = NUMPY

    def __init__(
        self,
        run: Callback | None,
        dicts: Any = (),
        *,
        workers: int | None = None,
        init: Callback | None = None,
        exit: Callback | None = None,
        context: Any = None,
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
        if not (callable(run) or is_native(run)) and not 0 < workers == attached:
            raise TypeError("forked workers need a callable to run")
        self._prepare(is_native(run), attached, name)
        backend = convert.backend_of(given[0] if given else None, self._backend)
        task = Task(run, init, exit, backend, self._mailbox, given, self._result_store, context)
        self.seed = seed_for(seed, backend)
        handles = tuple(convert.for_workers(td, attached) for td in given)
        self._write_guards = [_WriteGuard(td) for td in given if is_foreign(td)]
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

    def _prepare(self, native: bool, attached: int, name: str | None) -> None:
        self._mailbox, self._result_store = Mailbox(), ResultStore(_core.MAX_WORKERS)
        self._native, self._attached, self._name = native, attached, name
        # Of a call that has failed, and whose other tasks have yet to be waited for.
        self._last_failure: tuple[Any, ...] | None = None

    @classmethod
    def _around(cls, core: _core.Pool) -> Pool:
        """For a pool that the library has made, with callbacks of its own."""
        self = cls.__new__(cls)
        self._prepare(True, 0, None)
        self._core, self._workers, self._write_guards = core, range(len(core.pids())), []
        return self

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
        if self._native:
            if isinstance(command, Integral) and -(1 << 63) <= int(command) < 1 << 63:
                return int(command)
            raise TypeError("a native callback takes only 64-bit integers as commands")
        if self._attached and (worker is None or worker >= len(self) - self._attached):
            raise TypeError("attached workers take only integers as commands")
        # It must not overwrite a command or a result that has yet to be read.
        for busy in self._core.busy():
            if worker in (None, busy):
                raise RuntimeError(f"worker {busy} has a task that has not been received")
        return self._mailbox.post_command(
            self._workers if worker is None else range(worker, worker + 1), command
        )

    def _drain(self, timeout: float | None) -> float | None:
        """Finish earlier tasks, dropping their results. Returns what is left of the timeout."""
        deadline = time.monotonic() + (timeout or 0)
        while self._core.busy():
            try:
                self.wait(timeout=timeout)
            except WorkerError as error:
                # Once is enough for a fault that several workers met in one call.
                if not error.alive or _failure_key(error) != self._last_failure:
                    raise
            timeout = timeout and max(deadline - time.monotonic(), 0)
        self._last_failure = None
        return timeout

    def _explain(self, error: WorkerError) -> None:
        if failure := self._core.failure():
            worker, error.alive, exit_code, signal, first_row, rows, _ = failure
            error.exit_code = None if exit_code < 0 else exit_code
            error.signal = signal or None
            error.rows = range(first_row, first_row + rows)
            self._add_traceback(error, worker)

    def run(self, command: Any = 0, *, timeout: float | None = None) -> list[Any]:
        """Run one task on every worker, wait, and return a list of what each returned.

        `command` becomes `task.command`. An integer is fastest, and other values are pickled.
        Earlier tasks are finished first, and their results dropped. The first failure raises
        WorkerError, and after `timeout` seconds there is a TimeoutError.
        """
        if self._last_failure or self._core.busy():
            timeout = self._drain(timeout)
        number = self._number_for(command, None)
        for guard in self._write_guards:
            guard.begin_write()
        try:
            self._core.run(number, timeout)
        except WorkerError as error:
            self._explain(error)
            self._last_failure = _failure_key(error)
            raise
        return self._mailbox.take_results(self._workers)

    def send(self, command: Any = 0, worker: int | None = None) -> None:
        """Start a task on one idle worker, or on all, and do not wait."""
        if worker is not None and worker not in self._workers:
            raise IndexError(f"no worker {worker} in a pool of {len(self)}")
        if self._last_failure:
            self._drain(None)
        number = self._number_for(command, worker)
        for guard in self._write_guards:
            guard.begin_write()
        self._call(self._core.send, _core.ALL_WORKERS if worker is None else worker, number)

    def receive(self, count: int = 1, *, timeout: float | None = None) -> dict[int, Any]:
        """Wait for `count` tasks. Returns `{worker: result}`, in the order that they finished."""
        return self._results(self._call(self._core.receive, count, timeout))

    def wait(self, timeout: float | None = None) -> dict[int, Any]:
        """Wait for all the tasks that have been sent. Returns `{worker: result}`."""
        workers = self._core.busy()
        self._call(self._core.wait, timeout)
        self._last_failure = None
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
        """Run the callback on each chunk of the rows of `input` and `out`, given as `task.dicts`.

        Dicts that it returns are written to `out`, or without one are concatenated and returned.
        Other values come back as a list in the order of the rows, and None adds nothing. A chunk
        has `chunk_rows` rows, or with 0 there are up to 256 chunks. `progress` is called with
        the rows done and the total.

        >>> with Pool(lambda task: {"y": task.dicts[0]["x"] ** 2}, workers=2) as pool:
        ...     pool.map(TensorDict({"x": np.arange(4)}, [4]))["y"]
        array([0, 1, 4, 9])
        """
        timeout = self._drain(timeout)
        number = self._number_for(command, None)
        source = convert.for_map(input, to_write=False)
        target = None if out is None else convert.for_map(out, to_write=True)
        self._result_store.release()  # what a map that failed has left
        try:
            self._call(self._core.map, source, target, number, chunk_rows, progress, timeout)
        except WorkerError as error:
            self._last_failure = _failure_key(error)
            raise
        if out is not None:
            convert.after_write(out, target)
        chunks = dict(
            chunk for worker in self._workers for chunk in self._result_store.take(worker)
        )
        self._result_store.release()
        return joined([chunks[first_row] for first_row in sorted(chunks)])

    def cancel(self) -> None:
        """Make `task.cancelled` true for the tasks sent so far. They must still be received."""
        self._core.cancel()

    def restart(self, worker: int, *, timeout: float | None = None) -> None:
        """Replace a worker, killing it if it lives."""
        self._call(self._core.restart, worker, timeout)

    def rows(self, worker: int) -> range:
        """The rows of the pool's dicts that belong to a worker."""
        first, count = self._core.rows(worker)
        return range(first, first + count)

    @property
    def pids(self) -> list[int | None]:
        """Each worker's process id, or None for one that has ended or has not attached."""
        return [pid or None for pid in self._core.pids() or [0] * len(self)]

    def describe(self) -> list[WorkerInfo]:
        """Each worker's state, tasks, busy time and restarts. A closed pool has no workers.

        >>> with Pool(lambda task: None, workers=2) as pool:
        ...     results = pool.run()
        ...     [(worker.state, worker.tasks) for worker in pool.describe()]
        [('idle', 1), ('idle', 1)]
        """
        return [
            WorkerInfo(state, pid or None, tasks, None if seconds < 0 else seconds, restarts)
            for state, pid, tasks, seconds, restarts in self._core.describe()
        ]

    def __len__(self) -> int:
        return len(self._workers)

    def __repr__(self) -> str:
        figures = [] if self._name is None else [f"name={self._name!r}"]
        figures.append(f"workers={len(self)}")
        if workers := self.describe():
            figures.append(f"alive={sum(it.state not in ('vacant', 'dead') for it in workers)}")
            figures.append(f"busy={sum(it.state == 'busy' for it in workers)}")
            figures.append(f"tasks={sum(it.tasks for it in workers)}")
            if self._name is not None:
                figures.append(f"busy_seconds={sum(it.busy_seconds or 0 for it in workers):.3f}")
            figures.append(f"restarts={sum(it.restarts for it in workers)}")
        else:
            figures.append("closed=True")
        return f"{type(self).__name__}({', '.join(figures)})"

    def close(self) -> None:
        """End the workers, and kill those that take longer than `grace`. `with` does this too."""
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
        context: Any = None,
        timeout: float | None = None,
    ) -> None:
        """Be attached worker number `worker` of the pool `name`, until that closes.

        Commands are integers, and `run` must return None, since results are not passed back.
        """
        if not (callable(run) or is_native(run)):
            raise TypeError("a worker needs a callable to run")
        _core.serve(Task(run, init, exit, cls._backend, context=context), name, worker, timeout)
