"""Workers that each step a group of Gymnasium environments. This process may step another."""

from __future__ import annotations

import os
import pickle
import time
import zlib
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium.vector.utils import clear_mpi_env_vars, concatenate, create_empty_array, iterate

from pytdict._ipc.pool import Pool
from pytdict._vector.buffers import Array, at_path, leaves, map_tree
from pytdict._vector.group import STEP, STEP_SELECTED, EnvGroup, Extras, GroupConfig, run_in_worker
from pytdict._vector.infos import Info, Infos
from pytdict._vector.workers import Seed, Workers


def _cpus_for(workers: int, pin: bool | None) -> list[int] | None:
    cpus = sorted(os.sched_getaffinity(0))
    if pin is False:
        return [-1] * workers
    return cpus if pin and workers == len(cpus) else None


class GymnasiumWorkers(Workers):
    def __init__(
        self,
        config: GroupConfig,
        shares: Sequence[Sequence[int]],
        isolated: bool,
        pin: bool | None,
        copy: bool,
    ) -> None:
        workers = len(shares) if isolated else len(shares) - 1
        self._config, self._copy, self._size = config, copy, len(config.env_fns)
        self._local = None if isolated else EnvGroup(config, shares[-1])
        self._all = np.arange(self._size)
        self._command: Any = None
        self._action_leaves = list(leaves(config.buffers.actions))
        # What has been pickled for or by environments that are out of lock-step.
        self._actions: dict[int, Any] = {}
        self._observations: dict[int, Any] = {}
        self._infos: dict[int, list[Info]] = {}
        with clear_mpi_env_vars():
            pool = Pool(
                run_in_worker,
                workers=workers,
                cpus=_cpus_for(workers, pin),
                init=lambda task: EnvGroup(config, shares[task.worker]),
                exit=lambda task: task.context.close(),
                # Workers' global generators repeat from run to run only if this process's does.
                seed=zlib.crc32(pickle.dumps(np.random.get_state())),
            )
        super().__init__(pool, config.buffers, shares)
        try:
            self.run(EnvGroup.start)
        except BaseException:
            self.close(None, terminate=True)
            raise

    def _send_to_all(self, command: Any) -> None:
        self._command = command
        self.send(command)

    def gather(self, timeout: float | None = None) -> list[Any]:
        if not self._local:
            return super().gather(timeout)
        started = 0 if timeout is None else time.monotonic()
        try:
            own = self._local.execute(self._command)
        except BaseException:
            self._lose(self._local.numbers)
            raise
        return [*super().gather(timeout and max(started + timeout - time.monotonic(), 0)), own]

    def run(self, *command: Any, timeout: float | None = None) -> list[Any]:
        self._send_to_all(command)
        return self.gather(timeout)

    def send_reset(self, seed: Seed, options: Info | None, mask: Array, in_lock_step: bool) -> None:
        if not isinstance(seed, list):
            seed = [None if seed is None else seed + env for env in range(self._size)]
        self._actions, self._infos = {}, {}
        if in_lock_step:
            self._config.observations.in_lock_step()
        self._config.info_table.clear(...)
        self._send_to_all((EnvGroup.reset, seed, options, mask.tolist()))
        self._note_reset(mask)

    def _share_actions(self, envs: Any, count: int, actions: Any) -> bool:
        """False if the environments would then get something other than was given."""
        for path, leaf in self._action_leaves:
            given = at_path(actions, path)
            if (
                type(given) is not np.ndarray
                or given.dtype != leaf.dtype
                or given.shape != (count, *leaf.shape[1:])
            ):
                return False
            leaf[envs] = given
        return bool(self._action_leaves)

    def _each_action(self, count: int, actions: Any) -> Any:
        each: Array | list[Any]
        # An array pickles much faster than its rows do.
        if type(actions) is type(self.buffers.actions) is np.ndarray and actions.ndim:
            each = actions
        else:
            each = list(iterate(self._config.action_space, actions))
        if len(each) != count:
            raise ValueError(f"got {len(each)} actions for {count} environments")
        return each

    def send_step(self, actions: Any) -> None:
        self._config.observations.in_lock_step()
        self._config.info_table.clear(...)
        if self._share_actions(..., self._size, actions):
            self._send_to_all(STEP)
        else:
            each = self._each_action(self._size, actions)
            # This process's share is stepped later, when the caller may have changed them.
            self._send_to_all((EnvGroup.step, deepcopy(each) if self._local else each))

    def send_call(self, method: str, name: str, *args: Any) -> None:
        self._send_to_all((getattr(EnvGroup, method), name, *args))

    def _batch(self, observations: list[Any]) -> Any:
        space = self._config.single_observation_space
        empty: Any = create_empty_array(space, len(observations), np.zeros)
        batch = concatenate(space, observations, empty)
        return deepcopy(batch) if self._copy and self._local else batch

    def results(self, answers: list[Extras], stepped: bool) -> tuple[Any, Info]:
        infos: Infos = []
        pickled: dict[int, Any] = {}
        for answer in answers:
            if answer:
                infos += answer[0]
                pickled |= answer[1] or {}
        if self.buffers.observations is None:
            observations = self._batch([pickled[env] for env in range(self._size)])
        elif self._copy:
            observations = self._config.observations.take_all()
        else:
            observations = map_tree(np.asarray, self.buffers.observations)
        return observations, self._config.info_table.batch(self._all, infos)

    def leave_lock_step(self) -> Array | None:
        observations = self._config.observations
        observations.out_of_lock_step()
        return observations.ring.places if observations.ring else None

    def set_actions(self, envs: Array, actions: Any) -> None:
        self._config.info_table.clear(envs)
        if not self._share_actions(envs, len(envs), actions):
            each = deepcopy(self._each_action(len(envs), actions))
            self._actions.update(zip(envs.tolist(), each, strict=True))

    def step_selected(self, worker: int) -> None:
        waiting = self._actions
        if waiting and (
            own := {env: waiting.pop(env) for env in self.shares[worker] if env in waiting}
        ):
            self.send((EnvGroup.step_selected, own), worker)
        else:
            self.send(STEP_SELECTED, worker)

    def keep(self, answer: Extras) -> None:
        if answer:
            for env, info in answer[0]:
                self._infos.setdefault(env, []).append(info)
            self._observations |= answer[1] or {}

    def take(self, envs: Array) -> tuple[Any, Info]:
        numbers = envs.tolist()
        rows = enumerate(numbers) if self._infos else ()
        infos = [(row, info) for row, env in rows for info in self._infos.pop(env, ())]
        if self.buffers.observations is None:
            observations = self._batch([self._observations.pop(env) for env in numbers])
        else:
            observations = self._config.observations.take(envs)
        return observations, self._config.info_table.batch(envs, infos)

    def _reopen(self) -> None:
        self.run(EnvGroup.start)

    def _close_environments(self, timeout: float | None) -> None:
        self.run(EnvGroup.close, timeout=timeout)

    def close(self, timeout: float | None, terminate: bool) -> None:
        try:
            super().close(timeout, terminate)
        finally:
            if self._local:
                self._local.close()
