"""The exception for each status of the library."""

from __future__ import annotations

import errno
import re
from collections.abc import Sequence


class WorkerError(RuntimeError):
    """A worker raised an exception, or died.

    The message has the worker's traceback, and `__cause__` is its exception if that can be pickled.

    - `worker`: its number.
    - `alive`: False if it has died, and needs Pool.restart(). Then see `exit_code` and `signal`.
    - `rows`: the rows of the pool's dicts, or of a map's output, that may be half written.
      From a VectorEnv, the numbers of the worker's environments.
    """

    worker: int | None = None
    alive: bool | None = None
    exit_code: int | None = None
    signal: int | None = None
    rows: Sequence[int] = range(0)


class QueueClosed(EOFError):
    """The queue has been closed, so nothing can be put, and no item is left to get."""


_CLASSES: dict[str, type[Exception]] = {
    "ARG": ValueError,
    "KEY": KeyError,
    "INDEX": IndexError,
    "NO_MEMORY": MemoryError,
    "TIMEOUT": TimeoutError,
    "INTERRUPTED": InterruptedError,
    "WORKER": WorkerError,
    "CLOSED": QueueClosed,
}
_ERRNOS = {"EXISTS": errno.EEXIST, "NOT_FOUND": errno.ENOENT, "NO_SPACE": errno.ENOSPC}

# The remedies that the library names, as Python spells them.
_REMEDIES = {
    "TDICT_SKIP_PICKLES (--skip-pickles)": "skip_pickles=True",
    "TDICT_FORMAT_MEMMAP_DIR": 'format="memmap"',
    "tdict_update_() allows that with TDICT_SKIP_MISSING or TDICT_ADD_MISSING": (
        "set() it first, or select() from the source"
    ),
    "TDICT_SKIP_MISSING": "select()",
    "TDICT_AS_RAGGED": "as_ragged=True",
    "tdict_place.": "",
    "tdict_stateful_reset_payload()": "reset_payload()",
    "tdict_set_string_()": "update_()",
    "tdict_unlock()": "unlock_()",
    "tdict_board_attach()": "Board.attach()",
    "tdict_queue_attach()": "Queue.attach()",
    "tdict_reshape_copy()": "reshape()",
}
_C_NAME = re.compile("|".join(map(re.escape, _REMEDIES)) + r"|\btdict_(?=\w+\(\))")
# How a rank takes part in a call once its arguments have raised.
_STOOD_ASIDE = re.compile(r"(?<=\d: )'td' is NULL$")


def from_status(status: str, message: bytes, os_error: int) -> Exception:
    name = status.removeprefix("TDICT_E_")
    text = message.decode(errors="replace")
    if name != "WORKER":
        text = _C_NAME.sub(lambda found: _REMEDIES.get(found[0], ""), text)
        text = _STOOD_ASIDE.sub("its arguments are wrong, and its own exception says how", text)
    if name in _ERRNOS or name == "OS":
        return OSError(_ERRNOS.get(name, os_error), text)
    return _CLASSES.get(name, RuntimeError)(text)


def retyped(error: Exception, kind: type[Exception]) -> Exception:
    """For the calls where tensordict raises another type than is usual for the cause."""
    return kind(error.args[-1])
