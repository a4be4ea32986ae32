"""A Gymnasium vector environment on a pool, in place of AsyncVectorEnv."""

from __future__ import annotations

import contextlib
import multiprocessing
import operator
import os
import warnings
from collections.abc import Iterable, Sequence, Sized
from typing import Any, Self, TypeAlias

import gymnasium
import numpy as np
from gymnasium import Space
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_differing_spaces, batch_space

from pytdict import _core
from pytdict._errors import WorkerError
from pytdict._vector import shares
from pytdict._vector.asynchronous import AsyncSteps
from pytdict._vector.buffers import Array, Buffers
from pytdict._vector.group import EnvGroup, EnvMaker, GroupConfig
from pytdict._vector.gymnasium_workers import GymnasiumWorkers
from pytdict._vector.infos import Info, InfoTable, add_own
from pytdict._vector.library_workers import LibraryWorkers
from pytdict._vector.observations import Observations
from pytdict._vector.workers import Seed, Step, Workers

__all__ = ["VectorEnv"]

_Seed: TypeAlias = int | Sequence[int | None] | None

# Out of lock-step, a CPU needs another worker to run while one waits for the caller.
_ASYNC_WORKERS_PER_CPU = 2
# Out of lock-step, a worker may have hung with nobody noticing.
_SECONDS_TO_FINISH = 30


class VectorEnv(gymnasium.vector.VectorEnv[Any, Any, Array]):
    """Steps Gymnasium environments in a few forked workers, with SyncVectorEnv's results.

    The arguments before `workers` are AsyncVectorEnv's. `daemon` has no effect: workers end with
    this process, and may have children.

    - `workers`: the number of processes, each with several environments. By default there is one
      for each CPU, within the cgroup's quota, or two for each with a `batch_size`.
    - `batch_size`: how many environments recv() returns. By default it is all of them.
    - `balance`: first time a spare copy of each environment on random actions, and give the workers
      equal work. Otherwise they get equal numbers of environments.
    - `isolated=False`: this process steps a share of the environments too. That is faster for short
      steps, but a crash or a hang in that share is this process's own.
    - `pin`: by default workers keep to separate CPUs unless other programs want those. True binds
      each to its own, if there is one for each CPU. False leaves it all to the kernel.

    >>> import gymnasium
    >>> envs = VectorEnv([lambda: gymnasium.make("CartPole-v1")] * 4, workers=2)
    >>> observations, infos = envs.reset(seed=0)
    >>> envs.step(envs.action_space.sample())[0].shape
    (4, 4)
    >>> envs.close()
    """

    _workers: Workers | None = None
    _async_steps: AsyncSteps | None = None
    # Only the *_async() calls set it, so Ctrl-C in any other leaves nothing to be waited for.
    _pending: str | None = None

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
        pin: bool | None = None,
        batch_size: int | None = None,
        balance: bool = False,
    ) -> None:
        self.env_fns = list(env_fns)
        self.num_envs = len(self.env_fns)
        self.shared_memory = shared_memory
        self.copy = copy
        self.observation_mode = observation_mode
        self.autoreset_mode = AutoresetMode(autoreset_mode)
        if not self.env_fns:
            raise ValueError("env_fns is empty")
        if wrong := [type(it).__name__ for it in self.env_fns if not callable(it)]:
            raise TypeError(
                f"env_fns must hold functions that make environments, not {wrong[0]}; "
                "for a shared library, use VectorEnv.from_library()"
            )
        if context not in (None, "fork"):
            raise ValueError(f"workers are always forked, so context cannot be {context!r}")
        if worker is not None:
            raise ValueError("a custom `worker` is not supported; `workers` sets their number")
        self.workers, self.isolated = _processes(
            self.num_envs, workers, isolated, max_concurrency, batch_size
        )
        self.batch_size = batch_size or self.num_envs
        self._describe()
        self._start(pin, balance)

    @classmethod
    def from_library(
        cls,
        path: str | os.PathLike[str],
        count: int,
        *,
        config: str = "",
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        workers: int | None = None,
        batch_size: int | None = None,
        copy: bool = True,
    ) -> Self:
        """Run `count` environments of a simulator: a shared library that follows tdict/env.h.

        The workers run no Python. `config` is text for the simulator, and the other keywords here
        are as for the class. Such environments have no attributes, rendering or reset options.
        """
        _check_count("count", count)
        self = cls.__new__(cls)
        self.num_envs, self.copy = operator.index(count), copy
        self.autoreset_mode = mode = AutoresetMode(autoreset_mode)
        self.metadata = {"autoreset_mode": mode}
        self.workers, self.isolated = _processes(self.num_envs, workers, True, None, batch_size)
        self.batch_size = batch_size or self.num_envs
        self._workers = library = LibraryWorkers(path, count, self.workers, mode, config, copy)
        self.single_observation_space = library.observation_space
        self.single_action_space = library.action_space
        self.observation_space = batch_space(library.observation_space, self.num_envs)
        self.action_space = batch_space(library.action_space, self.num_envs)
        return self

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

    def _start(self, pin: bool | None, balance: bool) -> None:
        shared_space = self.single_observation_space if self.shared_memory else None
        buffers = Buffers.share(shared_space, self.single_action_space, self.num_envs)
        config = GroupConfig(
            self.env_fns,
            buffers,
            Observations(buffers.observations, self.num_envs, self.batch_size, lends=self.copy),
            InfoTable(self.num_envs),
            self.single_observation_space,
            self.single_action_space,
            self.action_space,
            self.observation_mode == "same",
            self.autoreset_mode,
        )
        processes = self.workers + (not self.isolated)
        dealt = shares.deal(self.num_envs, processes)
        if balance:
            spare = GymnasiumWorkers(config, dealt, True, pin, self.copy)
            try:
                dealt = shares.balance(spare.by_env(spare.run(EnvGroup.costs)), processes)
            finally:
                spare.close(None, terminate=False)
        self._workers = workers = GymnasiumWorkers(config, dealt, self.isolated, pin, self.copy)
        if self.observation_mode == "different":
            spaces = workers.by_env(workers.run(EnvGroup.observation_spaces))
            self.observation_space = batch_differing_spaces(spaces)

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
        if self._async_steps:
            self._async_steps.settle()
        if not workers.is_drained:
            workers.drain()
        return workers

    def _check_all_are_held(self, call: str) -> None:
        if self._async_steps and not self._async_steps.all_are_held():
            raise AlreadyPendingCallError(
                f"{call} needs all the environments, so recv() the rest first, or reset all", "send"
            )

    def _workers_to_step(self) -> Workers:
        if self._async_steps:
            self._check_all_are_held("step()")
        workers = self._idle_workers("step_async")
        self._async_steps = None
        return workers

    def _gather(self, call: str, timeout: float | None) -> list[Any]:
        workers = self._open_workers()
        if self._pending != call:
            raise NoAsyncCallError(f"{call}_wait() needs a {call}_async() before it", call)
        self._pending = None
        return workers.gather(timeout)

    def reset(self, *, seed: _Seed = None, options: Info | None = None) -> tuple[Any, Info]:
        """Reset the environments, and return the batched observations and infos.

        Environment i gets `seed + i`, or its item of a list. `options["reset_mask"]`, an array of
        bools, resets only some of them.
        """
        self._pending = None  # Ctrl-C may have come between a step_async() and its step_wait()
        workers = self._send_reset(seed, options)
        return workers.results(workers.gather(), False)

    def reset_async(self, seed: _Seed = None, options: Info | None = None) -> None:
        """Start reset() without waiting. Call reset_wait() next."""
        self._send_reset(seed, options)
        self._pending = "reset"

    def _send_reset(self, seed: _Seed, options: Info | None) -> Workers:
        seed = _checked_seed(seed, self.num_envs)
        mask = np.ones(self.num_envs, bool)
        if options is not None and "reset_mask" in options:
            # Gymnasium's own take it out of the caller's dict too.
            mask = _checked_mask(options.pop("reset_mask"), self.num_envs)
            self._check_all_are_held("a reset_mask")
        self._async_steps = None
        workers = self._idle_workers("reset_async")
        workers.send_reset(seed, options, mask, in_lock_step=True)
        return workers

    def reset_wait(self, timeout: float | None = None) -> tuple[Any, Info]:
        """Return what reset_async() led to. A timeout raises multiprocessing.TimeoutError."""
        return self._open_workers().results(self._gather("reset", timeout), False)

    def step(self, actions: Any) -> Step:
        """Give each environment its action, and wait for them all.

        Returns the batched observations, rewards, terminations, truncations and infos.
        """
        return self._workers_to_step().step(actions)

    def step_async(self, actions: Any) -> None:
        """Start step() without waiting. Call step_wait() next."""
        self._workers_to_step().send_step(actions)
        self._pending = "step"

    def step_wait(self, timeout: float | None = None) -> Step:
        """Return what step_async() led to. A timeout raises multiprocessing.TimeoutError."""
        return self._open_workers().step_results(self._gather("step", timeout))

    def async_reset(self, seed: _Seed = None, options: Info | None = None) -> None:
        """Start to reset every environment. Their first observations come from recv()."""
        self._check_may_leave_lock_step()
        if options and "reset_mask" in options:
            raise ValueError("async_reset() resets every environment, and takes no reset_mask")
        seed = _checked_seed(seed, self.num_envs)
        self._pending = self._async_steps = None
        steps = AsyncSteps(self._idle_workers("async_reset"))
        steps.reset(seed, options)
        self._async_steps = steps

    def send(self, actions: Any, env_id: Any = None) -> None:
        """Start a step in the environments `env_id`, by default those of the latest recv()."""
        self._out_of_lock_step("send").send(actions, env_id)

    def recv(self, count: int | None = None, *, timeout: float | None = None) -> Step:
        """Wait for the first `count` environments to be ready, by default `batch_size`.

        Returns what step() does, with a row for each. `infos["env_id"]` has their numbers. A
        timeout raises multiprocessing.TimeoutError, and loses nothing.

        >>> import gymnasium
        >>> envs = VectorEnv([lambda: gymnasium.make("CartPole-v1")] * 4, batch_size=2)
        >>> envs.async_reset(seed=0)
        >>> observations, rewards, terminations, truncations, infos = envs.recv()
        >>> observations.shape, infos["env_id"].shape
        ((2, 4), (2,))
        >>> envs.send(np.array([0, 1]), infos["env_id"])
        >>> envs.close()
        """
        if count is not None:
            _check_count("count", count)
        return self._out_of_lock_step("recv").recv(count or self.batch_size, timeout)

    def _check_may_leave_lock_step(self) -> None:
        if not self.isolated:
            raise ValueError("send() and recv() do not go with isolated=False")
        if self.autoreset_mode is AutoresetMode.DISABLED:
            raise ValueError("send() and recv() need an autoreset mode other than Disabled")

    def _out_of_lock_step(self, call: str) -> AsyncSteps:
        if self._pending or not self._async_steps:
            self._check_may_leave_lock_step()
            self._async_steps = AsyncSteps(self._idle_workers(call))
        return self._async_steps

    def restart(
        self, worker: int | None = None, *, timeout: float | None = None
    ) -> tuple[Any, Info]:
        """Recover from a crash, a failure or a hang, and reset the environments that it touched.

        It replaces `worker`, every dead worker, and those still busy after `timeout` seconds. The
        results of steps that were under way are dropped. It returns what a reset with a mask does,
        and `infos["reset_mask"]` says which environments have begun a new episode.
        """
        workers = self._open_workers()
        if worker is not None and worker not in range(self.workers):
            raise IndexError(f"there is no worker {worker!r} among {self.workers}")
        self._pending = self._async_steps = None
        if worker is not None:
            workers.replace(worker)
        mask = workers.recover(timeout)
        workers.send_reset(None, None, mask, in_lock_step=True)
        observations, infos = workers.results(workers.gather(), False)
        return observations, add_own(infos, "reset_mask", mask)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call the method `name` of each environment, or if it is no method read its value."""
        workers = self._send_call(name, args, kwargs)
        return workers.by_env(workers.gather())

    def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        """Start call() without waiting. Call call_wait() next."""
        self._send_call(name, args, kwargs)
        self._pending = "call"

    def _send_call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Workers:
        workers = self._idle_workers("call_async")
        if name in ("reset", "step", "close"):
            raise ValueError(f"use the vector environment's own {name}(), not call({name!r})")
        workers.send_call("call", name, args, kwargs)
        return workers

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        """Return what call_async() led to. A timeout raises multiprocessing.TimeoutError."""
        return self._open_workers().by_env(self._gather("call", timeout))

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
        workers.send_call("set_attr", name, values)
        workers.gather()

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
        steps, self._async_steps = self._async_steps, None
        with contextlib.suppress(multiprocessing.TimeoutError, WorkerError):
            try:
                if self._pending and not terminate:
                    warnings.warn(f"close() was called before {self._pending}_wait()", stacklevel=3)
                    workers.gather(timeout)
                elif steps and steps.is_consistent and not steps.is_late and not terminate:
                    workers.drain(_SECONDS_TO_FINISH if timeout is None else timeout)
            finally:
                workers.close(timeout, terminate)

    def __del__(self) -> None:
        """The pool ends its own workers. Gymnasium 1.1 would close(), which fails during exit."""


def _check_count(name: str, count: object) -> None:
    if not (isinstance(count, int | np.integer) and count > 0):
        raise ValueError(f"{name} must be a positive integer, not {count!r}")


def _processes(
    envs: int, workers: int | None, isolated: bool, max_concurrency: int | None, batch: int | None
) -> tuple[int, bool]:
    """How many workers there are, and whether they have all the environments."""
    for name, count in (
        ("workers", workers),
        ("max_concurrency", max_concurrency),
        ("batch_size", batch),
    ):
        if count is not None:
            _check_count(name, count)
    if batch and not isolated:
        raise ValueError("batch_size does not go with isolated=False")
    if batch and batch > envs:
        raise ValueError(f"batch_size must be at most {envs}, the number of environments")
    cpus = min(len(os.sched_getaffinity(0)), _core.cpu_quota())
    usual = cpus * _ASYNC_WORKERS_PER_CPU if batch and batch < envs else cpus
    wanted = usual if workers is None else workers + (not isolated)
    groups = int(min(wanted, envs, max_concurrency or envs))
    return (groups, True) if isolated or groups == 1 else (groups - 1, False)


def _checked_seed(seed: _Seed, envs: int) -> Seed:
    if seed is None or isinstance(seed, int | np.integer):
        return seed if seed is None else operator.index(seed)
    if not isinstance(seed, Sized):
        raise TypeError(f"seed must be an integer or a list of them, not {type(seed).__name__}")
    if len(seed) != envs:
        raise ValueError(f"got {len(seed)} seeds for {envs} environments")
    return list(seed)


def _checked_mask(mask: object, envs: int) -> Array:
    if not isinstance(mask, np.ndarray):
        raise TypeError(f"reset_mask must be a NumPy array, not {type(mask).__name__}")
    if mask.shape != (envs,):
        raise ValueError(f"reset_mask must have shape ({envs},), not {mask.shape}")
    if mask.dtype != bool:
        raise TypeError(f"reset_mask must have dtype bool, not {mask.dtype}")
    if not mask.any():
        raise ValueError("reset_mask picks no environment")
    return mask
