"""The owner's side of the pool, which looks to TorchRL's code like a pipe to each environment."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torchrl.envs.utils import clear_mpi_env_vars

from pytdict._errors import WorkerError
from pytdict._torchrl.envs.group import Group, GroupConfig, run_in_worker
from pytdict._torchrl.envs.messages import ByValue
from pytdict._vector.failure import named, unless_failed
from pytdict._vector.forking import forked_pool
from pytdict._vector.shares import deal


class Workers:
    def __init__(self, config: GroupConfig, processes: int, grace: float, timeout: float) -> None:
        self._shares = shares = deal(len(config.makers), processes)
        self._worker_of = {env: worker for worker, share in enumerate(shares) for env in share}
        self._timeout = timeout
        self._is_drained = True
        self.messages: dict[int, tuple[Any, Any]] = {}
        """By environment. They wait for deliver(), so that each worker gets one task."""
        self.answers: dict[int, Any] = {}
        with clear_mpi_env_vars():
            self._pool = forked_pool(
                run_in_worker,
                lambda worker: Group(config, shares[worker]),
                workers=processes,
                grace=grace * len(shares[0]),
            )

    def start(self, command: int) -> bool:
        """Make the environments, or else close."""
        is_started = False
        try:
            is_started = all(self.run(command))
        finally:
            if not is_started:
                self.close()
        return is_started

    def _await(self, wait: Callable[..., Any], *args: Any) -> Any:
        self._is_drained = False
        try:
            result = wait(*args, timeout=self._timeout)
        except WorkerError as error:
            if error.worker is not None:
                error.rows = self._shares[error.worker]
                error.add_note(f"That worker had {named(error.rows)}.")
            raise
        except TimeoutError:
            raise RuntimeError(
                f"the environments did not answer within {self._timeout} s, which is the limit "
                "that the environment variable BATCHED_PIPE_TIMEOUT sets"
            ) from None
        self._is_drained = True
        return result

    def run(self, command: int) -> list[Any]:
        answers: list[Any] = self._await(self._pool.run, command)
        return unless_failed(answers)

    def drain(self) -> None:
        """Before the buffers are written, let a call that was interrupted finish, and forget it."""
        self.messages = {}
        if not self._is_drained:
            self._await(self._pool.wait)

    def _exchange(self, commands: dict[int, Any], timeout: float) -> list[Any]:
        for worker, command in commands.items():
            self._pool.send(command, worker)
        return list(self._pool.wait(timeout).values())

    def deliver(self) -> None:
        messages, self.answers = self.messages, {}
        self.drain()
        commands: dict[int, dict[int, Any]] = {}
        for env, message in messages.items():
            commands.setdefault(self._worker_of[env], {})[env] = message
        for answers in unless_failed(self._await(self._exchange, commands)):
            self.answers |= answers or {}

    def pid(self, env: int) -> int | None:
        return self._pool.pids[self._worker_of[env]]

    def close(self) -> None:
        self._is_drained = True
        self._pool.close()


class Channel:
    """Stands for both the pipe and the process that TorchRL has for an environment."""

    # This turns off TorchRL's search for dead processes, which the pool reports itself.
    _closed = True

    def __init__(self, workers: Workers, env: int) -> None:
        self._workers, self._env = workers, env
        self.non_tensors: Any = None
        """The part of a step's or a reset's input that the buffers cannot hold."""

    def send(self, message: tuple[Any, Any]) -> None:
        name, data = message
        # Other messages may hold tensors that are meant to stay shared, such as VecNorm's.
        if name == "step":
            data = ByValue((data, self.non_tensors))
        elif name == "reset":
            data = ByValue(data[0]), data[1], ByValue(self.non_tensors)
        self._workers.messages[self._env] = name, data

    def recv(self) -> Any:
        if self._workers.messages:
            self._workers.deliver()
        return self._workers.answers.pop(self._env)

    @property
    def pid(self) -> int | None:
        return self._workers.pid(self._env)

    def is_alive(self) -> bool:
        return self.pid is not None
