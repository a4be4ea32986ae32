"""The pool of a vector environment, whatever kind of environments it steps."""

from __future__ import annotations

import multiprocessing
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain
from typing import Any, TypeAlias

import numpy as np

from pytdict._errors import WorkerError
from pytdict._ipc.pool import Pool
from pytdict._vector.buffers import Array, Buffers
from pytdict._vector.failure import Failure, named
from pytdict._vector.infos import Info

Seed: TypeAlias = int | list[int | None] | None
Step: TypeAlias = tuple[Any, Array, Array, Array, Info]


class Workers(ABC):
    def __init__(self, pool: Pool, buffers: Buffers, shares: Sequence[Sequence[int]]) -> None:
        self.pool, self.buffers = pool, buffers
        self.shares = shares
        """Each process's environments. One more than the pool has workers is this process."""
        self.is_drained = True
        """False from a send() until all its answers are in, which an exception can prevent."""
        # The environments that have no episode, or whose step failed, until they are reset.
        self._lost = np.ones(len(buffers.rewards), bool)
        self._any_lost = True

    # In lock-step

    @abstractmethod
    def send_reset(
        self, seed: Seed, options: Info | None, mask: Array, in_lock_step: bool
    ) -> None: ...

    @abstractmethod
    def send_step(self, actions: Any) -> None: ...

    @abstractmethod
    def send_call(self, method: str, name: str, *args: Any) -> None:
        """Have each environment's attribute `name` called, or set."""

    @abstractmethod
    def results(self, answers: list[Any], stepped: bool) -> tuple[Any, Info]:
        """The observations and infos of all environments."""

    def step(self, actions: Any) -> Step:
        self.send_step(actions)
        return self.step_results(self.gather())

    def step_results(self, answers: list[Any]) -> Step:
        observations, infos = self.results(answers, True)
        buffers = self.buffers
        return (
            observations,
            buffers.rewards.copy(),
            buffers.terminations.copy(),
            buffers.truncations.copy(),
            infos,
        )

    def send(self, command: Any, worker: int | None = None) -> None:
        self.is_drained = False
        try:
            self.pool.send(command, worker)
        except WorkerError as error:
            self._explain(error)
            raise

    def gather(self, timeout: float | None = None) -> list[Any]:
        """Every process's answer, in order."""
        answers = list(self._await(self.pool.wait, timeout).values())
        self.is_drained = True
        return self._unless_failed(answers)

    def by_env(self, answers: list[list[Any]]) -> tuple[Any, ...]:
        """From each process's list of results, one in the order of the environments."""
        results = dict(zip(chain(*self.shares), chain(*answers), strict=True))
        return tuple(results[env] for env in range(len(results)))

    # Out of lock-step

    def leave_lock_step(self) -> Array | None:
        """While idle. If take() must follow an order, returns where each result's place is kept."""
        return None

    @abstractmethod
    def set_actions(self, envs: Array, actions: Any) -> None:
        """Keep the actions of idle environments for step_selected()."""

    @abstractmethod
    def step_selected(self, worker: int) -> None: ...

    def keep(self, answer: Any) -> None:  # noqa: B027
        """Keep what a worker has sent besides shared memory, for take()."""

    @abstractmethod
    def take(self, envs: Array) -> tuple[Any, Info]:
        """The observations and infos of those environments."""

    def receive(self, count: int, timeout: float | None) -> list[int]:
        """Wait for the next so many workers to finish, and return their numbers."""
        answers = self._await(partial(self.pool.receive, count), timeout)
        for answer in self._unless_failed(list(filter(None, answers.values()))):
            self.keep(answer)
        return list(answers)

    # Failures

    def _await(self, wait: Any, timeout: float | None) -> Any:
        try:
            return wait(timeout=timeout)
        except TimeoutError:
            late = self._at_work()
            error = multiprocessing.TimeoutError("the environments did not answer in time")
            for worker in late:
                error.add_note(f"Worker {worker} is still busy, with {named(self.shares[worker])}.")
            raise error from None
        except WorkerError as error:
            self._explain(error)
            raise

    def _at_work(self) -> list[int]:
        states = [info.state for info in self.pool.describe()]
        return [worker for worker, state in enumerate(states) if state in ("busy", "stopped")]

    def _note_failures(self, answers: Iterable[Any]) -> list[Failure]:
        failures = [answer for answer in answers if type(answer) is Failure]
        for failure in failures:
            self._lose(failure.envs)
        return failures

    def _unless_failed(self, answers: list[Any]) -> list[Any]:
        if failures := any(answers) and self._note_failures(answers):
            raise failures[0].exception()
        return answers

    def _lose(self, envs: Sequence[int]) -> None:
        self._lost[list(envs)] = self._any_lost = True

    def _note_reset(self, mask: Array) -> None:
        self._lost[mask] = False
        self._any_lost = bool(self._lost.any())

    def _explain(self, error: WorkerError) -> None:
        if error.worker is not None:
            error.rows = self.shares[error.worker]
            error.add_note(f"That worker had {named(error.rows)}.")
            self._lose(error.rows)

    def drain(self, timeout: float | None = None, despite_deaths: bool = False) -> None:
        """Let abandoned commands finish, and drop their answers."""
        while not self.is_drained:
            try:
                self._note_failures(self._await(self.pool.wait, timeout).values())
                self.is_drained = True
            except WorkerError as error:
                if not error.alive and not despite_deaths:
                    raise

    def recover(self, timeout: float | None) -> Array:
        """Replace workers that are dead or take too long. Returns which environments to reset."""
        self.is_drained = False
        while not self.is_drained:
            try:
                self.drain(timeout, despite_deaths=True)
            except multiprocessing.TimeoutError:
                for worker in self._at_work():
                    self.replace(worker)
        for worker, pid in enumerate(self.pool.pids):
            if pid is None:
                self.replace(worker)
        self._reopen()
        return self._lost | self.buffers.terminations | self.buffers.truncations

    def replace(self, worker: int) -> None:
        self._lose(self.shares[worker])
        self.pool.restart(worker)

    def _reopen(self) -> None:  # noqa: B027
        """Give new workers their environments."""

    @abstractmethod
    def _close_environments(self, timeout: float | None) -> None: ...

    def close(self, timeout: float | None, terminate: bool) -> None:
        """With `terminate`, workers get only the pool's grace to close their environments."""
        try:
            if self.is_drained and not terminate:
                self._close_environments(timeout)
        finally:
            self.pool.close()
