"""A worker's side of a pool or loader."""

from __future__ import annotations

import contextlib
import gc
import io
import multiprocessing.util
import random
import sys
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np

from pytdict import _core
from pytdict._mailbox import FOR_ALL, FOR_ONE, Mailbox

# The library passes on some 2,000 bytes of a failure, and the end of a traceback matters most.
_FAILURE_BYTES = 1800


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()


def _seed_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(divmod(seed, 1 << 32))
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


class Task(_core.Task):
    """What a callback is given. Each worker has one, so `context` lasts from call to call."""

    command: Any = None
    """As it was given to run(), send() or map()."""
    context: Any = None
    """What `init` returned."""

    def __init__(
        self,
        run: Callable[[Task], Any] | None,
        init: Callable[[Task], Any] | None,
        exit: Callable[[Task], Any] | None,
        dict_class: type[Any],
        mailbox: Mailbox | None = None,
    ) -> None:
        self._hooks = run, init, exit
        self._flavour = dict_class._flavour
        self._mailbox = mailbox
        self._forked = False
        self._seeded_with: int | None = None

    @property
    def worker(self) -> int:
        return self._fields[0]

    @property
    def workers(self) -> int:
        return self._fields[1]

    @property
    def rows(self) -> range:
        """This worker's rows of the pool's dicts; in a map, the chunk's."""
        _, _, first, count, _ = self._fields
        return range(first, first + count)

    @property
    def dicts(self) -> tuple[Any, ...]:
        """Views of those rows; in a map, of the input and any output."""
        return self._dicts(self._flavour)

    @property
    def seed(self) -> int:
        """It differs by worker and restart; in a map, by chunk."""
        return self._fields[4]

    @property
    def cancelled(self) -> bool:
        """Whether a long task should return now."""
        return self._cancelled

    # The extension calls the rest.

    def _enter(self) -> None:
        self._forked = True
        # Collecting the owner's garbage here would run its finalisers twice, and copy its pages.
        gc.freeze()
        # What multiprocessing does in its own children, so that queues work here.
        multiprocessing.util._finalizer_registry.clear()  # type: ignore[attr-defined]
        multiprocessing.util._run_after_forkers()  # type: ignore[attr-defined]
        if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.closed:
            sys.stdout.reconfigure(line_buffering=True)
        # OpenMP's threads did not survive the fork, and would be waited for.
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)

    def _call(self, hook: Callable[[Task], Any] | None) -> Any:
        seed = self._fields[4]
        if self._forked and seed != self._seeded_with:
            _seed_generators(seed)
            self._seeded_with = seed
        return hook(self) if hook else None

    def _start(self) -> str | None:
        try:
            self.context = self._call(self._hooks[1])
        except BaseException as error:
            return self._report(error)
        return None

    def _run(self) -> str | None:
        try:
            mailbox, command = self._mailbox, self._command
            if mailbox and command in (FOR_ONE, FOR_ALL):
                command = mailbox.read_command(command, self.worker)
            self.command = command
            result = self._call(self._hooks[0])
            if mailbox and result is not None:
                mailbox.post_result(self.worker, result)
        except BaseException as error:
            return self._report(error)
        return None

    def _stop(self) -> None:
        try:
            self._call(self._hooks[2])
        except Exception:
            traceback.print_exc()
        if self._forked:
            multiprocessing.util._run_finalizers()  # type: ignore[attr-defined]
            flush_output()

    def _report(self, error: BaseException) -> str:
        if isinstance(error, KeyboardInterrupt) and not self._forked:
            raise error
        described = traceback.TracebackException.from_exception(error)
        described.stack[:] = [frame for frame in described.stack if frame.filename != __file__]
        text = "".join(described.format()).rstrip()
        if self._mailbox:
            self._mailbox.post_failure(self.worker, text, error)
        encoded = text.replace("\0", " ").encode(errors="replace")
        cut = "..." if len(encoded) > _FAILURE_BYTES else ""
        return "\n" + cut + encoded[-_FAILURE_BYTES:].decode(errors="ignore")
