"""The owner's side of SubprocVecEnv's pool."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env.subproc_vec_env import _stack_obs

from pytdict._errors import WorkerError
from pytdict._ipc.sparse_file import SparseFile
from pytdict._sb3.exchange import Exchange
from pytdict._sb3.worker import STEP, Worker, run_in_worker
from pytdict._vector.failure import unless_failed
from pytdict._vector.forking import forked_pool
from pytdict._vector.group import EnvMaker
from pytdict._vector.seeds import Seeds


class Workers:
    """A process for each environment.

    Programs written for SubprocVecEnv rely on that. Their environments seed global generators, wait
    for sockets, or drive a simulator of which a process can have only one.
    """

    def __init__(self, env_fns: Sequence[EnvMaker], seeds: Seeds) -> None:
        # Only the workers make environments, so the file gets its size after the fork.
        file = SparseFile()
        self._envs = range(len(env_fns))
        self._is_idle, self._is_closed = True, False
        # The answers to a step that had to make way for a call.
        self._kept: dict[int, Any] | None = None
        self._pool = forked_pool(
            run_in_worker, lambda env: Worker(env, env_fns[env], file, seeds), workers=len(env_fns)
        )
        try:
            self._run(Worker.start)
            (self.spaces,) = self.call([0], Worker.spaces)
            self._exchange = Exchange(file, len(env_fns), *self.spaces)
            self._run(Worker.connect, len(env_fns), *self.spaces)
        except BaseException:
            self._pool.close()
            raise

    def _drain(self) -> None:
        """Let abandoned commands finish, and drop their answers."""
        if self._is_closed:
            raise RuntimeError("the vector environment has been closed")
        while not self._is_idle:
            try:
                self._wait()
            except WorkerError as error:
                if not error.alive:
                    raise

    def _send(self, command: Any, worker: int | None = None) -> None:
        self._is_idle = False
        self._pool.send(command, worker)

    def _wait(self) -> dict[int, Any]:
        answers = self._pool.wait()
        self._is_idle = True
        return answers

    def _run(self, *command: Any) -> dict[int, Any]:
        self._drain()
        self._send(command)
        return unless_failed(self._wait())

    def reset(self, seeds: Sequence[int | None], options: Sequence[Any]) -> tuple[Any, ...]:
        return self._results(self._run(Worker.reset, seeds, options))

    def start_step(self, actions: Any) -> None:
        self._drain()
        self._kept = None
        if self._exchange.put_actions(actions):
            self._send(STEP)
            return
        # An array pickles much faster than its rows do.
        each = actions if type(actions) is np.ndarray else list(actions)
        if len(each) != len(self._envs):
            raise ValueError(f"got {len(each)} actions for {len(self._envs)} environments")
        self._send((Worker.step, each))

    def keep_step(self) -> None:
        """Wait for the step that is under way, so that calls may come before finish_step()."""
        self._kept = self._kept or self._wait()

    def finish_step(self) -> tuple[Any, ...]:
        return self._results(unless_failed(self._kept or self._wait()))

    def _results(self, answers: dict[int, Any]) -> tuple[Any, ...]:
        """The stacked observations, and tuples of rewards, dones, infos and reset infos."""
        exchange = self._exchange
        outcomes = [answers[env] or exchange.message(env) for env in self._envs]
        *columns, pickled = zip(*outcomes, strict=True)
        if not any(pickled):
            return exchange.observations(), *columns
        each = [own[0] if own else exchange.observation(env) for env, own in enumerate(pickled)]
        return _stack_obs(each, self.spaces[0]), *columns

    def call(self, indices: Iterable[int], *command: Any) -> list[Any]:
        """What a method of Worker returns for each index. An index may be negative, or repeat."""
        envs = [self._envs[index] for index in indices]
        self._drain()
        for env, times in Counter(envs).items():
            self._send((Worker.repeat, times, *command), env)
        answers = unless_failed(self._wait())
        return [answers[env].pop(0) for env in envs]

    def close(self) -> None:
        """After an interrupt or a death, environments get only the pool's grace to close in."""
        try:
            if self._is_idle and all(self._pool.pids):
                self._run(Worker.close)
        finally:
            self._is_closed = True
            self._pool.close()
            # A search over settings may keep many closed ones, and would run out of descriptors.
            del self._pool, self._exchange
