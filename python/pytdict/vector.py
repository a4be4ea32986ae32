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
from pytdict._vector.group import STEP, EnvMaker, Extras, Group, Plan
from pytdict._vector.workers import Team

__all__ = ["VectorEnv"]

_Seed: TypeAlias = int | Sequence[int | None] | None
_Info: TypeAlias = dict[str, Any]
_Step: TypeAlias = tuple[Any, Array, Array, Array, _Info]


class VectorEnv(gymnasium.vector.VectorEnv[Any, Any, Array]):
    """Steps several environments in each of a few forked workers, with SyncVectorEnv's results.

    The arguments before `workers` are AsyncVectorEnv's. `daemon` has no effect: workers end with
    this process, and may have children.

    With `isolated=False` this process steps a share of the environments too, during the wait. That
    is faster for short steps, but a crash or a hang in that share is this process's own.

    By default there is one stepping process for each CPU, within the cgroup's quota. If there are
    exactly as many workers as CPUs, `pin` keeps each on its own; turn that off if other programs
    keep some of them busy.
    """

    _team: Team | None = None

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
        plan = Plan(
            self.env_fns,
            self._buffers,
            self.single_observation_space,
            self.single_action_space,
            self.action_space,
            self.observation_mode == "same",
            self.autoreset_mode,
        )
        team = Team(plan, self.workers, self.isolated, pin)
        try:
            team.run(Group.start)
            if self.observation_mode == "different":
                spaces = list(chain(*team.run(Group.observation_spaces)))
                self.observation_space = batch_differing_spaces(spaces)
        except BaseException:
            team.close()
            raise
        self._team = team

    def _open_team(self) -> Team:
        if self._team is None:
            raise ClosedEnvironmentError("the vector environment has been closed")
        return self._team

    def _idle_team(self, call: str) -> Team:
        team = self._open_team()
        if self._pending:
            raise AlreadyPendingCallError(
                f"{call}() cannot start before {self._pending}_wait() is called", self._pending
            )
        if not team.is_settled:
            team.settle()
        return team

    def _gather(self, call: str, timeout: float | None) -> list[Any]:
        team = self._open_team()
        if self._pending != call:
            raise NoAsyncCallError(f"{call}_wait() needs a {call}_async() before it", call)
        self._pending = None
        return team.gather(timeout)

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
        """An integer seed counts up by environment. `options["reset_mask"]` picks some of them."""
        self._pending = None  # Ctrl-C may have come between a step_async() and its step_wait()
        return self._observations_and_infos(self._send_reset(seed, options).gather())

    def reset_async(self, seed: _Seed = None, options: _Info | None = None) -> None:
        self._send_reset(seed, options)
        self._pending = "reset"

    def _send_reset(self, seed: _Seed, options: _Info | None) -> Team:
        team = self._idle_team("reset_async")
        seeds = _seeds(seed, self.num_envs)
        mask = [True] * self.num_envs
        if options is not None and "reset_mask" in options:
            # Gymnasium's own take it out of the caller's dict too.
            mask = _checked_mask(options.pop("reset_mask"), self.num_envs)
        team.send((Group.reset, seeds, options, mask))
        return team

    def reset_wait(self, timeout: float | None = None) -> tuple[Any, _Info]:
        return self._observations_and_infos(self._gather("reset", timeout))

    def step(self, actions: Any) -> _Step:
        return self._step_results(self._send_step(actions).gather())

    def step_async(self, actions: Any) -> None:
        self._send_step(actions)
        self._pending = "step"

    def _send_step(self, actions: Any) -> Team:
        team = self._idle_team("step_async")
        if self._buffers.write_actions(actions):
            team.send(STEP)
        else:
            team.send((Group.step, self._each_action(actions)))
        return team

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
        """Each environment's result from its method `name`, or else the attribute's value."""
        return tuple(chain(*self._send_call(name, args, kwargs).gather()))

    def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        self._send_call(name, args, kwargs)
        self._pending = "call"

    def _send_call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Team:
        team = self._idle_team("call_async")
        if name in ("reset", "step", "close"):
            raise ValueError(f"use the vector environment's own {name}(), not call({name!r})")
        team.send((Group.call, name, args, kwargs))
        return team

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        return tuple(chain(*self._gather("call", timeout)))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """A list or tuple has a value for each environment. Anything else goes to all of them."""
        team = self._idle_team("set_attr")
        if not isinstance(values, list | tuple):
            values = [values] * self.num_envs
        if len(values) != self.num_envs:
            raise ValueError(f"got {len(values)} values for {self.num_envs} environments")
        team.run(Group.set_attr, name, values)

    def render(self) -> tuple[Any, ...]:
        return self.call("render")

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        return self.get_attr("np_random")

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.get_attr("np_random_seed")

    @property
    def pids(self) -> list[int | None]:
        """The workers' process ids; None for one that has died."""
        return self._open_team().pool.pids

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        """With `terminate`, or past `timeout`, workers get one second more and are then killed."""
        team, self._team = self._team, None
        if team is None:
            return
        self.closed = True
        with (
            contextlib.closing(team),
            contextlib.suppress(multiprocessing.TimeoutError, WorkerError),
        ):
            if self._pending and not terminate:
                warnings.warn(f"close() was called before {self._pending}_wait()", stacklevel=3)
                team.gather(timeout)
            if team.is_settled and not terminate:
                team.run(Group.close, timeout=timeout)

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
