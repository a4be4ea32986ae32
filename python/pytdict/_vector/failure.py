"""An environment's exception on its way from a worker, keeping its type."""

from __future__ import annotations

import contextlib
import pickle
import traceback
from collections.abc import Sequence
from typing import Any, TypeVar

from pytdict._errors import WorkerError

_Answers = TypeVar("_Answers", list[Any], dict[int, Any])


def _pickled(value: Any) -> bytes:
    try:
        return pickle.dumps(value)
    except Exception:
        return b""


def _identity(kind: type) -> tuple[int, str]:
    """A class that pickle cannot name still has the same address on both sides of a fork."""
    return id(kind), kind.__qualname__


def _known_exceptions() -> dict[tuple[int, str], type[Exception]]:
    kinds = [Exception]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    return {_identity(kind): kind for kind in kinds}


def named(envs: Sequence[int]) -> str:
    most = 8
    listed = ", ".join(map(str, envs[:most]))
    rest = f" and {len(envs) - most} more" if len(envs) > most else ""
    return f"environment{'s' * (len(envs) > 1)} {listed}{rest}"


class Failure:
    def __init__(self, error: Exception, envs: Sequence[int]) -> None:
        self.envs = envs
        self._traceback = "".join(traceback.format_exception(error)).rstrip()
        self._whole = _pickled(error)
        self._state = _pickled((error.args, vars(error)))
        self._message = str(error)
        self._ancestry = [_identity(kind) for kind in type(error).__mro__]

    def _rebuild(self) -> Exception:
        with contextlib.suppress(Exception):
            error: Exception = pickle.loads(self._whole)
            # Pickle passes the message to __init__, which may have been meant to make it.
            if str(error) == self._message:
                return error
        known = _known_exceptions()
        kind = next(known[identity] for identity in self._ancestry if identity in known)
        with contextlib.suppress(Exception):
            error = kind.__new__(kind)
            error.args = (self._message,)
            with contextlib.suppress(Exception):
                error.args, error.__dict__ = pickle.loads(self._state)
            return error
        return RuntimeError(self._message)

    def exception(self) -> Exception:
        """With the worker's traceback as its cause."""
        cause = WorkerError(f"in the worker of {named(self.envs)}\n{self._traceback}")
        cause.alive, cause.rows = True, self.envs
        error = self._rebuild()
        error.__cause__ = cause
        return error


def unless_failed(answers: _Answers) -> _Answers:
    """Raises the first failure among workers' answers, which may be by worker number."""
    for answer in answers.values() if isinstance(answers, dict) else answers:
        if type(answer) is Failure:
            raise answer.exception()
    return answers
