"""A Gymnasium vector environment on a pool, in place of AsyncVectorEnv."""

from __future__ import annotations

import contextlib
import multiprocessing
import operator
import os
import warnings
from collections.abc import Iterable, Sequence
from copy import deepcopy
from itertools import chain
from typing import Any, TypeAlias

import gymnasium
import numpy as np
from gymnasium import Space
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import (
    batch_differing_spaces,
    batch_space,
    concatenate,
    create_empty_array,
    iterate,
)

from pytdict import _core
from pytdict._errors import WorkerError
from pytdict._vector.buffers import Array, Buffers, map_tree
from pytdict._vector.group import STEP, EnvGroup, EnvMaker, Extras, GroupConfig
from pytdict._vector.workers import Workers

__all__ = ["VectorEnv"]

_Seed: TypeAlias = int | Sequence[int | None] | None
_Info: TypeAlias = dict[str, Any]
_Step: TypeAlias = tuple[Any, Array, Array, Array, _Info]


class VectorEnv(gymnasium.vector.VectorEnv[Any, Any, Array]):
    """Steps Gymnasium environments in a few forked workers, with SyncVectorEnv's results.

    The arguments before `workers` are AsyncVectorEnv's. `daemon` has no effect: workers end with
    this process, and may have children.

    - `workers`: the number of processes, each with several environments. By default there is one
      for each CPU, within the cgroup's quota.
    - `isolated=False`: this process steps a share of the environments too. That is faster for short
      steps, but a crash or a hang in that share is this process's own.
    - `pin`: with exactly one worker for each CPU, keep each on its own. Turn it off if other
      programs keep some CPUs busy.

    >>> import gymnasium
    >>> envs = VectorEnv([lambda: gymnasium.make("CartPole-v1")] * 4, workers=2)
    >>> observations, infos = envs.reset(seed=0)
    >>> envs.step(envs.action_space.sample())[0].shape
    (4, 4)
    >>> envs.close()
    """

    _workers: Workers | None = None

    def __init__(
        self,
        env_fns: Iterable[EnvMaker],
        shared_memory: bool = True,
        copy: bool = True,
        context: str | None = None,
        daemon: bool = True,
        worker: None = None,
        observation_mode: str | tuple[Space[Any], Space[Any]] = "same",
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        max_concurrency: int | None = None,
        *,
        workers: int | None = None,
        isolated: bool = True,
        pin: bool = True,
    ) -> None:
        self.env_fns = list(env_fns)
        self.num_envs = len(self.env_fns)
        self.shared_memory = shared_memory
        self.copy = copy
        self.observation_mode = observation_mode
        self.autoreset_mode = AutoresetMode(autoreset_mode)
        if not self.env_fns:
            raise ValueError("env_fns is empty")
        if context not in (None, "fork"):
            raise ValueError(f"workers are always forked, so context cannot be {context!r}")
        if worker is not None:
            raise ValueError("a custom `worker` is not supported; `workers` sets their number")
        self.workers, self.isolated = _processes(self.num_envs, workers, isolated, max_concurrency)
        self._describe()
        self._buffers = Buffers.share(
            self.single_observation_space if shared_memory else None,
            self.single_action_space,
            self.num_envs,
        )
        # Only the *_async() calls set it, so Ctrl-C in any other leaves nothing to be waited for.
        self._pending: str | None = None
        self._start(pin)

    def _describe(self) -> None:
        """The shared dict must be there before the fork, so a spare environment gives its shape."""
        mode = self.observation_mode
        if isinstance(mode, tuple) and len(mode) == 2:
            if not all(isinstance(space, Space) for space in mode):
                raise TypeError(f"observation_mode must hold two spaces, not {mode}")
        elif mode not in ("same", "different"):
            raise ValueError(
                "observation_mode must be 'same', 'different', or a batched and a single space, "
                f"not {mode!r}"
            )
        with contextlib.closing(self.env_fns[0]()) as env:
            self.metadata = {**env.metadata, "autoreset_mode": self.autoreset_mode}
            self.render_mode = env.render_mode
            self.single_action_space = env.action_space
            self.single_observation_space = env.observation_space
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        if isinstance(mode, tuple):
            self.observation_space, self.single_observation_space = mode
        else:
            self.observation_space = batch_space(self.single_observation_space, self.num_envs)

    def _start(self, pin: bool) -> None:
        config = GroupConfig(
            self.env_fns,
            self._buffers,
            self.single_observation_space,
            self.single_action_space,
            self.action_space,
            self.observation_mode == "same",
            self.autoreset_mode,
        )
        workers = Workers(config, self.workers, self.isolated, pin)
        try:
            workers.run(EnvGroup.start)
            if self.observation_mode == "different":
                spaces = list(chain(*workers.run(EnvGroup.observation_spaces)))
                self.observation_space = batch_differing_spaces(spaces)
        except BaseException:
            workers.close()
            raise
        self._workers = workers

    def _open_workers(self) -> Workers:
        if self._workers is None:
            raise ClosedEnvironmentError("the vector environment has been closed")
        return self._workers

    def _idle_workers(self, call: str) -> Workers:
        workers = self._open_workers()
        if self._pending:
            raise AlreadyPendingCallError(
                f"{call}() cannot start before {self._pending}_wait() is called", self._pending
            )
        if not workers.is_drained:
            workers.drain()
        return workers

    def _gather(self, call: str, timeout: float | None) -> list[Any]:
        workers = self._open_workers()
        if self._pending != call:
            raise NoAsyncCallError(f"{call}_wait() needs a {call}_async() before it", call)
        self._pending = None
        return workers.gather(timeout)

    def _observations_and_infos(self, answers: list[Extras]) -> tuple[Any, _Info]:
        infos: _Info = {}
        pickled: list[Any] = []
        for answer in answers:
            if answer:
                for env, info in answer[0]:
                    infos = self._add_info(infos, info, env)
                pickled += answer[1]
        shared = self._buffers.observations
        if shared is None:
            space = self.single_observation_space
            empty: Any = create_empty_array(space, self.num_envs, np.zeros)
            batch = concatenate(space, pickled, empty)
            return deepcopy(batch) if self.copy and not self.isolated else batch, infos
        return map_tree(np.ndarray.copy if self.copy else np.asarray, shared), infos

    def reset(self, *, seed: _Seed = None, options: _Info | None = None) -> tuple[Any, _Info]:
        """Reset the environments, and return the batched observations and infos.

        Environment i gets `seed + i`, or its item of a list. `options["reset_mask"]`, an array of
        bools, resets only some of them.
        """
        self._pending = None  # Ctrl-C may have come between a step_async() and its step_wait()
        return self._observations_and_infos(self._send_reset(seed, options).gather())

    def reset_async(self, seed: _Seed = None, options: _Info | None = None) -> None:
        """Start reset() without waiting. Call reset_wait() next."""
        self._send_reset(seed, options)
        self._pending = "reset"

    def _send_reset(self, seed: _Seed, options: _Info | None) -> Workers:
        workers = self._idle_workers("reset_async")
        seeds = _seeds(seed, self.num_envs)
        mask = [True] * self.num_envs
        if options is not None and "reset_mask" in options:
            # Gymnasium's own take it out of the caller's dict too.
            mask = _checked_mask(options.pop("reset_mask"), self.num_envs)
        workers.send((EnvGroup.reset, seeds, options, mask))
        return workers

    def reset_wait(self, timeout: float | None = None) -> tuple[Any, _Info]:
        """Return what reset_async() led to. A timeout raises multiprocessing.TimeoutError."""
        return self._observations_and_infos(self._gather("reset", timeout))

    def step(self, actions: Any) -> _Step:
        """Give each environment its action, and wait for them all.

        Returns the batched observations, rewards, terminations, truncations and infos.
        """
        return self._step_results(self._send_step(actions).gather())

    def step_async(self, actions: Any) -> None:
        """Start step() without waiting. Call step_wait() next."""
        self._send_step(actions)
        self._pending = "step"

    def _send_step(self, actions: Any) -> Workers:
        workers = self._idle_workers("step_async")
        if self._buffers.write_actions(actions):
            workers.send(STEP)
        else:
            workers.send((EnvGroup.step, self._each_action(actions)))
        return workers

    def _each_action(self, actions: Any) -> Any:
        each: Array | list[Any]
        # An array pickles much faster than its rows do.
        if type(actions) is type(self._buffers.actions) is np.ndarray and actions.ndim:
            each = actions
        else:
            each = list(iterate(self.action_space, actions))
        if len(each) != self.num_envs:
            raise ValueError(f"got {len(each)} actions for {self.num_envs} environments")
        # This process's share is stepped later, when the caller may have changed them.
        return each if self.isolated else deepcopy(each)

    def step_wait(self, timeout: float | None = None) -> _Step:
        """Return what step_async() led to. A timeout raises multiprocessing.TimeoutError."""
        return self._step_results(self._gather("step", timeout))

    def _step_results(self, answers: list[Extras]) -> _Step:
        observations, infos = self._observations_and_infos(answers)
        buffers = self._buffers
        return (
            observations,
            buffers.rewards.copy(),
            buffers.terminations.copy(),
            buffers.truncations.copy(),
            infos,
        )

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call the method `name` of each environment, or if it is no method read its value."""
        return tuple(chain(*self._send_call(name, args, kwargs).gather()))

    def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        """Start call() without waiting. Call call_wait() next."""
        self._send_call(name, args, kwargs)
        self._pending = "call"

    def _send_call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Workers:
        workers = self._idle_workers("call_async")
        if name in ("reset", "step", "close"):
            raise ValueError(f"use the vector environment's own {name}(), not call({name!r})")
        workers.send((EnvGroup.call, name, args, kwargs))
        return workers

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        """Return what call_async() led to. A timeout raises multiprocessing.TimeoutError."""
        return tuple(chain(*self._gather("call", timeout)))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Each environment's attribute `name`. One that is callable is called."""
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Set an attribute of each environment: to its item of a list or tuple, or to `values`."""
        workers = self._idle_workers("set_attr")
        if not isinstance(values, list | tuple):
            values = [values] * self.num_envs
        if len(values) != self.num_envs:
            raise ValueError(f"got {len(values)} values for {self.num_envs} environments")
        workers.run(EnvGroup.set_attr, name, values)

    def render(self) -> tuple[Any, ...]:
        """What each environment's render() returns."""
        return self.call("render")

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        """Each environment's random generator. Those from workers are copies."""
        return self.get_attr("np_random")

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        """The seed of each environment's random generator."""
        return self.get_attr("np_random_seed")

    @property
    def pids(self) -> list[int | None]:
        """The workers' process ids; None for one that has died."""
        return self._open_workers().pool.pids

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        """Close the environments and end the workers. close() calls this with its keywords.

        With `terminate`, or past `timeout`, workers get one second more and are then killed.
        """
        workers, self._workers = self._workers, None
        if workers is None:
            return
        self.closed = True
        with (
            contextlib.closing(workers),
            contextlib.suppress(multiprocessing.TimeoutError, WorkerError),
        ):
            if self._pending and not terminate:
                warnings.warn(f"close() was called before {self._pending}_wait()", stacklevel=3)
                workers.gather(timeout)
            if workers.is_drained and not terminate:
                workers.run(EnvGroup.close, timeout=timeout)

    def __del__(self) -> None:
        """The pool ends its own workers. Gymnasium 1.1 would close(), which fails during exit."""


def _processes(
    envs: int, workers: int | None, isolated: bool, max_concurrency: int | None
) -> tuple[int, bool]:
    """How many workers there are, and whether they have all the environments."""
    for name, count in ("workers", workers), ("max_concurrency", max_concurrency):
        if count is not None and not (isinstance(count, int | np.integer) and count > 0):
            raise ValueError(f"{name} must be a positive integer or None, not {count!r}")
    cpus = min(len(os.sched_getaffinity(0)), _core.cpu_quota())
    wanted = cpus if workers is None else workers + (not isolated)
    groups = int(min(wanted, envs, max_concurrency or envs))
    return (groups, True) if isolated or groups == 1 else (groups - 1, False)


def _seeds(seed: _Seed, envs: int) -> list[int | None]:
    if seed is None:
        return [None] * envs
    if isinstance(seed, int | np.integer):
        return [operator.index(seed) + env for env in range(envs)]
    if len(seed) != envs:
        raise ValueError(f"got {len(seed)} seeds for {envs} environments")
    return list(seed)


def _checked_mask(mask: object, envs: int) -> list[bool]:
    if not isinstance(mask, np.ndarray):
        raise TypeError(f"reset_mask must be a NumPy array, not {type(mask).__name__}")
    if mask.shape != (envs,):
        raise ValueError(f"reset_mask must have shape ({envs},), not {mask.shape}")
    if mask.dtype != bool:
        raise TypeError(f"reset_mask must have dtype bool, not {mask.dtype}")
    if not mask.any():
        raise ValueError("reset_mask picks no environment")
    return [bool(picked) for picked in mask]
