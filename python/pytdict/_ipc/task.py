"""A worker's side of a pool or loader."""

from __future__ import annotations

import contextlib
import gc
import importlib
import io
import multiprocessing.util
import random
import sys
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from pytdict import _core
from pytdict._backend.arrays import Backend
from pytdict._dict.base import is_foreign, is_tensordict
from pytdict._interop import convert
from pytdict._interop.literals import in_full
from pytdict._ipc.mailbox import FOR_ALL, Mailbox
from pytdict._ipc.native import as_address, is_native
from pytdict._ipc.result_store import ResultStore
from pytdict._ipc.results import as_rows, write_to_output

# The library passes on some 2,000 bytes of a failure, and the end of a traceback matters most.
_FAILURE_BYTES = 1800


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()


def _renew_output() -> None:
    """At the fork, another thread may have held a stream's lock, or had text in its buffer."""
    streams: list[Any] = [sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__]
    for stream in streams:
        if type(stream) is not io.TextIOWrapper:
            continue
        with contextlib.suppress(OSError, ValueError):
            # In place, since logging handlers and the like refer to these objects.
            buffer = stream.buffer
            if isinstance(buffer, io.BufferedWriter):
                io.BufferedWriter.__init__(buffer, buffer.raw)
            # Line-buffered, so that a killed worker's lines are not lost.
            io.TextIOWrapper.__init__(
                stream, buffer, stream.encoding, stream.errors, None, True, stream.write_through
            )


def _seed_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(divmod(seed, 1 << 32))
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


def _save_generators() -> Callable[[], None]:
    """Returns what puts them back."""
    torch = sys.modules.get("torch")
    states = random.getstate(), np.random.get_state(), torch and torch.get_rng_state()

    def restore() -> None:
        random.setstate(states[0])
        np.random.set_state(states[1])
        if torch:
            torch.set_rng_state(states[2])

    return restore


class Task(_core.Task):
    """What a pool's callbacks are given: the command, the worker's rows, and its context.

    The pool makes one for each worker, so `context` lasts from call to call.
    """

    command: Any = None
    """The command that was given to run(), send() or map()."""
    context: Any = None
    """What `init` returned, or else the pool's `context`."""

    def __init__(
        self,
        run: Any,
        init: Any,
        exit: Any,
        backend: Backend,
        mailbox: Mailbox | None = None,
        given: tuple[Any, ...] = (),
        result_store: ResultStore | None = None,
        context: Any = None,
    ) -> None:
        # NumPy loads it on first use: in every worker, or in a thread that the fork cuts short.
        importlib.import_module("numpy.random")
        self._hooks = run, init, exit
        self._native_hooks: tuple[Any, ...] = ()  # kept, so that they stay valid
        self.context = context
        if any(map(is_native, self._hooks)):
            self._use_native_hooks()
        self._backend, self._given = backend, given
        self._own_dicts: tuple[Any, ...] | None = None
        self._mailbox, self._result_store = mailbox, result_store
        self._forked = False
        self._own_seed: int | None = None  # a chunk of a map, or a loader's batch, has another
        self._restore_generators: Callable[[], None] | None = None

    def _use_native_hooks(self) -> None:
        if not all(hook is None or is_native(hook) for hook in self._hooks):
            raise TypeError("`run`, `init` and `exit` must be all native or all Python")
        run, init, exit = map(as_address, self._hooks)
        if not run:
            raise ValueError("`run` is a NULL pointer")
        for address in filter(None, (run, init, exit)):
            _core.check_library_of(address)
        self._set_native(run, init, exit, as_address(self.context))
        self._native_hooks, self._hooks = self._hooks, (None, None, None)

    @property
    def worker(self) -> int:
        """The number of this worker, from 0."""
        return self._fields[0]

    @property
    def workers(self) -> int:
        """How many workers the pool has."""
        return self._fields[1]

    @property
    def rows(self) -> range:
        """This worker's rows of the pool's dicts; in a map, the chunk's."""
        _, _, first, count, _ = self._fields
        return range(first, first + count)

    @property
    def dicts(self) -> tuple[Any, ...]:
        """Views of `rows` in each of the pool's dicts; in a map, in the input and any output."""
        if self.seed != self._own_seed:
            return tuple([convert.for_caller(it, self._backend) for it in self._dicts()])
        if self._own_dicts is None:
            handles = self._dicts()
            given = self._given or handles
            self._own_dicts = tuple(map(self._own_rows, given, handles))
        return self._own_dicts

    def _own_rows(self, td: Any, handle: Any) -> Any:
        """A forked worker has the dict itself, with entries that the library knows nothing of."""
        if isinstance(td, _core.Dict):
            return convert.for_caller(handle, self._backend)
        return convert.torch_layer().rows_of(td, self.rows, self._backend)

    def _native_rows(self, td: Any, handle: Any) -> Any:
        if not is_foreign(td):
            return handle
        # Without the Python objects, since a write to those would stay in this worker.
        tensors = td.select(*td.keys(True, True))[self.rows.start : self.rows.stop]
        return _core.locked_copy(convert.target(tensors, to_keep=True))

    @property
    def seed(self) -> int:
        """A seed that differs by worker and restart, and in a map by chunk.

        In a forked worker, the global generators of Python, NumPy and PyTorch are seeded with it.
        """
        return self._fields[4]

    @property
    def cancelled(self) -> bool:
        """Whether the pool has asked this task to stop. A long task should check, and return."""
        return self._cancelled

    # The extension calls the rest.

    def _enter(self) -> None:
        self._forked = True
        # Collecting the owner's garbage here would run its finalisers twice, and copy its pages.
        gc.freeze()
        # What multiprocessing does in its own children, so that queues work here.
        multiprocessing.util._finalizer_registry.clear()  # type: ignore[attr-defined]
        multiprocessing.util._run_after_forkers()  # type: ignore[attr-defined]
        _renew_output()
        # The old one's lock may be held by a thread that is not here.
        np.random.mtrand.set_bit_generator(np.random.MT19937(0))
        # OpenMP's threads did not survive the fork, and would be waited for.
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)

    def _start(self) -> str | None:
        try:
            if self._mailbox:
                self._mailbox.begin_task(self.worker)
            self._own_seed = self.seed
            if self._forked:
                _seed_generators(self._own_seed)
            if self._native_hooks and any(map(is_foreign, self._given)):
                self._native_dicts = tuple(map(self._native_rows, self._given, self._dicts()))
                self._set_native_dicts(self._native_dicts)
            if init := self._hooks[1]:
                self.context = init(self)
        except BaseException as error:
            text = self._report(error)
            self._leave()
            return text
        return None

    def _choose_generators(self, seed: int) -> None:
        """Seed the generators for a chunk, or go back to the worker's own random stream."""
        if seed != self._own_seed:
            self._restore_generators = self._restore_generators or _save_generators()
            _seed_generators(seed)
        elif self._restore_generators:
            self._restore_generators()
            self._restore_generators = None

    def _run(self) -> str | None:
        try:
            worker, _, _, _, seed = self._fields
            mailbox, command, run = self._mailbox, self._command, self._hooks[0]
            is_chunk = seed != self._own_seed
            if mailbox:
                mailbox.begin_task(worker)
                if command <= FOR_ALL:
                    command = mailbox.read_command(command, worker)
            self.command = command
            if (is_chunk or self._restore_generators) and self._forked:
                self._choose_generators(seed)
            result = run(self) if run else None
            if result is not None and is_chunk:
                result = self._place_chunk(result)
            if result is not None and mailbox:
                mailbox.post_result(worker, result)
            elif result is not None and not any(result is td for td in self._own_dicts or ()):
                raise TypeError(
                    f"an attached worker cannot pass back the {type(result).__name__} that its "
                    "callback returned; write to task.dicts, and return None"
                )
        except BaseException as error:
            return self._report(error)
        return None

    def _place_chunk(self, result: Any) -> Any:
        """Put what a map's callback returned where it belongs. Returns it if there is nowhere."""
        handles = self._dicts()
        fills_out = len(handles) > 1 and (is_tensordict(result) or isinstance(result, Mapping))
        given = in_full(result, self._backend, handles[1]) if fills_out else result
        result = as_rows(given, handles[0]._shape, self._backend)
        if fills_out:
            write_to_output(handles[1], result, self._backend)
        elif self._result_store:
            self._result_store.append(self.worker, (self.rows.start, result))
        else:
            return result
        return None

    def _stop(self) -> None:
        try:
            if exit := self._hooks[2]:
                exit(self)
        except Exception:
            traceback.print_exc()
        finally:
            self._leave()

    def _leave(self) -> None:
        if self._forked:
            flush_output()
            multiprocessing.util._run_finalizers()  # type: ignore[attr-defined]

    def _post_failure(self, text: str, error: BaseException) -> None:
        if self._mailbox:
            self._mailbox.post_failure(self.worker, text, error)

    def _report(self, error: BaseException) -> str:
        # Ctrl-C and sys.exit() end a program that serves a pool.
        if not isinstance(error, Exception) and not self._forked:
            raise error
        described = traceback.TracebackException.from_exception(error)
        described.stack[:] = [frame for frame in described.stack if frame.filename != __file__]
        text = "".join(described.format()).rstrip()
        with contextlib.suppress(OSError):
            self._post_failure(text, error)
        encoded = text.replace("\0", " ").encode(errors="replace")
        cut = "..." if len(encoded) > _FAILURE_BYTES else ""
        return "\n" + cut + encoded[-_FAILURE_BYTES:].decode(errors="ignore")
