"""Stepping out of lock-step: the environments that are ready first come back first."""

from __future__ import annotations

import multiprocessing
import time
from typing import Any

import numpy as np

from pytdict._vector.buffers import Array
from pytdict._vector.infos import Info, add_own
from pytdict._vector.workers import Seed, Step, Workers

# Each environment goes round these states. The caller holds one whose result it has received.
_HELD, _QUEUED, _RUNNING, _READY = range(4)


class AsyncSteps:
    """A worker that becomes idle runs all of its environments that are queued."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._places = workers.leave_lock_step()
        self._early: dict[int, int] = {}  # by place, until the results before them have come
        self._next_place = 0
        size = len(workers.buffers.rewards)
        self._worker_of = np.empty(size, np.int64)
        for worker, share in enumerate(workers.shares):
            self._worker_of[share] = worker
        self._largest_share = max(map(len, workers.shares))
        self._is_idle = np.ones(len(workers.shares), bool)
        self._state = np.full(size, _HELD, np.uint8)
        self._ready: list[int] = []
        self._last_received: Array = np.arange(size)
        self.is_consistent = True
        """An exception in the middle of a call leaves it False."""
        self.is_late = False
        """Whether the latest wait timed out."""

    def reset(self, seed: Seed, options: Info | None) -> None:
        self._workers.send_reset(seed, options, np.ones(len(self._state), bool), in_lock_step=False)
        self._state[:], self._is_idle[:] = _RUNNING, False

    def all_are_held(self) -> bool:
        self._check_consistent()
        return not self._state.any()

    def _check_consistent(self) -> None:
        if not self.is_consistent:
            raise RuntimeError(
                "an earlier call failed or was interrupted, so results have been lost; "
                "call reset(), async_reset() or restart()"
            )

    def _checked(self, env_id: Any) -> Array:
        envs = np.asarray(env_id)
        if envs.ndim != 1 or (len(envs) and envs.dtype.kind not in "iu"):
            raise TypeError(f"env_id must be a list of integers, not {envs.dtype} {envs.shape}")
        numbers = envs.tolist()
        if numbers and not 0 <= min(numbers) <= max(numbers) < len(self._state):
            raise IndexError(f"env_id must be from 0 to {len(self._state) - 1}")
        if len(set(numbers)) < len(numbers):
            raise ValueError("env_id names an environment twice")
        return envs.astype(np.int64, copy=False)

    def send(self, actions: Any, env_id: Any) -> None:
        self._check_consistent()
        envs = self._last_received if env_id is None else self._checked(env_id)
        if np.count_nonzero(states := self._state[envs]):
            raise ValueError(
                f"environment {envs[states != _HELD][0]} has a result that recv() has not returned"
            )
        if len(envs):
            if self._is_idle.all():
                self._workers.drain()  # a call() may have been abandoned
            self._workers.set_actions(envs, actions)
            self.is_consistent = False
            self._state[envs] = _QUEUED
            self._start_idle_workers()
            self.is_consistent = True

    def _start_idle_workers(self) -> None:
        in_idle_worker = self._is_idle[self._worker_of]
        starting = in_idle_worker & (self._state == _QUEUED)
        if workers := list(set(self._worker_of[starting].tolist())):
            np.copyto(self._workers.buffers.selected, starting, where=in_idle_worker)
            self._state[starting], self._is_idle[workers] = _RUNNING, False
            for worker in workers:
                self._workers.step_selected(worker)

    def _receive(self, tasks: int, deadline: float | None) -> None:
        self.is_consistent = False
        try:
            done = self._workers.receive(tasks, deadline and max(deadline - time.monotonic(), 0))
        except multiprocessing.TimeoutError:
            self.is_consistent = self.is_late = True
            raise
        self._is_idle[done], self.is_late = True, False
        ready = self._is_idle[self._worker_of] & (self._state == _RUNNING)
        self._state[ready] = _READY
        self._line_up(ready.nonzero()[0])
        self._start_idle_workers()
        self.is_consistent = True

    def _line_up(self, envs: Array) -> None:
        if self._places is None:
            self._ready += envs.tolist()
            return
        self._early.update(zip(self._places[envs].tolist(), envs.tolist(), strict=True))
        while self._next_place in self._early:
            self._ready.append(self._early.pop(self._next_place))
            self._next_place += 1

    def recv(self, count: int, timeout: float | None) -> Step:
        self._check_consistent()
        if count > (coming := np.count_nonzero(self._state)):
            raise RuntimeError(
                f"recv() would wait for {count} environments, but only {coming} have been started "
                "by send() or async_reset()"
            )
        deadline = None if timeout is None else time.monotonic() + timeout
        while (missing := count - len(self._ready)) > 0:
            # As few tasks as could be enough, unless a worker must be given another first.
            tasks = -(-(missing - len(self._early)) // self._largest_share)
            self._receive(1 if tasks < 1 or _QUEUED in self._state else tasks, deadline)
        self.is_consistent = False
        envs = self._last_received = np.array(self._ready[:count])
        del self._ready[:count]
        observations, infos = self._workers.take(envs)
        add_own(infos, "env_id", envs.copy())
        buffers = self._workers.buffers
        step = buffers.rewards[envs], buffers.terminations[envs], buffers.truncations[envs]
        self._state[envs] = _HELD
        self.is_consistent = True
        return observations, *step, infos

    def settle(self) -> None:
        """Wait until every worker is idle, and keep their results for recv()."""
        self._check_consistent()
        while not self._is_idle.all():
            self._receive(1, None)
