"""The consecutive environments that one process steps."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from gymnasium import Env, Space
from gymnasium.spaces.utils import is_space_dtype_shape_equiv
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import iterate

from pytdict._ipc.task import Task
from pytdict._vector.buffers import Buffers, map_tree
from pytdict._vector.failure import Failure

# Integer commands are not pickled. Any other is a method of EnvGroup and its arguments.
STEP, NOTHING = range(2)

EnvMaker: TypeAlias = Callable[[], Env[Any, Any]]
Infos: TypeAlias = list[tuple[int, dict[str, Any]]]
# What shared memory cannot hold: infos by environment, and observations. Usually None.
Extras: TypeAlias = tuple[Infos, list[Any]] | None


@dataclass(frozen=True)
class GroupConfig:
    """What all the groups have in common. Workers inherit it, so it need not be picklable."""

    env_fns: Sequence[EnvMaker]
    buffers: Buffers
    single_observation_space: Space[Any]
    single_action_space: Space[Any]
    action_space: Space[Any]
    same_observation_spaces: bool
    autoreset_mode: AutoresetMode


class EnvGroup:
    """The environments of one process, and their rows of the shared buffers."""

    def __init__(self, config: GroupConfig, rows: range) -> None:
        self.rows = rows
        self._config = config
        self._own = slice(rows.start, rows.stop)
        self._buffers = config.buffers.view(rows)
        self._resets_at_once = config.autoreset_mode is AutoresetMode.SAME_STEP
        self._envs: list[Env[Any, Any]] = []
        self._observations: list[Any] = [None] * len(rows)
        self._ended = [False] * len(rows)

    def execute(self, command: Any) -> Any:
        if type(command) is not int:
            return command[0](self, *command[1:])
        if command == NOTHING:
            return None
        # A copy, since an environment may keep its action.
        shared = self._buffers.actions
        if type(shared) is np.ndarray:
            return self._step(shared.copy())
        return self._step(iterate(self._config.action_space, map_tree(np.ndarray.copy, shared)))

    def start(self) -> None:
        for number in self.rows:
            self._envs.append(self._config.env_fns[number]())
            self._check_spaces(number, self._envs[-1])

    def _check_spaces(self, number: int, env: Env[Any, Any]) -> None:
        config, found = self._config, env.observation_space
        wanted = config.single_observation_space
        if config.same_observation_spaces and found != wanted:
            raise RuntimeError(
                f"environment {number} has the observation space {found}, not {wanted}; "
                "if that is intended, pass observation_mode='different'"
            )
        if not config.same_observation_spaces and not is_space_dtype_shape_equiv(found, wanted):
            raise RuntimeError(
                f"environment {number} has the observation space {found}, "
                f"whose shape or dtype is not that of {wanted}"
            )
        if env.action_space != config.single_action_space:
            raise RuntimeError(
                f"environment {number} has the action space {env.action_space}, "
                f"not {config.single_action_space}"
            )

    def observation_spaces(self) -> list[Space[Any]]:
        return [env.observation_space for env in self._envs]

    def reset(
        self, seeds: Sequence[int | None], options: dict[str, Any] | None, mask: Sequence[bool]
    ) -> Extras:
        infos: Infos = []
        for i, number in enumerate(self.rows):
            if mask[number]:
                env = self._envs[i]
                self._observations[i], info = env.reset(seed=seeds[number], options=options)
                self._ended[i] = False
                if info:
                    infos.append((number, info))
        return self._publish(infos)

    def step(self, all_actions: Sequence[Any]) -> Extras:
        return self._step(all_actions[self._own])

    def _step(self, actions: Iterable[Any]) -> Extras:
        buffers, observations, ended = self._buffers, self._observations, self._ended
        rewards, terminations = buffers.rewards, buffers.terminations
        truncations, first = buffers.truncations, self.rows.start
        infos: Infos = []
        reward: Any
        # Not strict: running off the end of an array costs an exception.
        for i, env, action in zip(range(len(ended)), self._envs, actions, strict=False):
            if ended[i]:
                if self._config.autoreset_mode is AutoresetMode.DISABLED:
                    raise AssertionError(f"environment {first + i} has ended and needs a reset")
                observations[i], info = env.reset()
                rewards[i] = 0.0
                terminations[i] = truncations[i] = ended[i] = False
            else:
                observations[i], reward, terminated, truncated, info = env.step(action)
                ended[i] = bool(terminated or truncated)
                rewards[i] = reward.item() if getattr(reward, "ndim", 0) else reward
                terminations[i] = bool(terminated)
                truncations[i] = bool(truncated)
                if ended[i] and self._resets_at_once:
                    # A copy, since reset() may write to the same arrays and lists.
                    final = deepcopy({"final_obs": observations[i], "final_info": info})
                    infos.append((first + i, final))
                    observations[i], info = env.reset()
                    ended[i] = False
            if info:
                infos.append((first + i, info))
        return self._publish(infos)

    def _publish(self, infos: Infos) -> Extras:
        if self._buffers.observations is None:
            return infos, self._observations
        self._buffers.write_observations(self._observations, self.rows.start)
        return (infos, []) if infos else None

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        found = (env.get_wrapper_attr(name) for env in self._envs)
        return [value(*args, **kwargs) if callable(value) else value for value in found]

    def set_attr(self, name: str, values: Sequence[Any]) -> None:
        for env, value in zip(self._envs, values[self._own], strict=True):
            env.set_wrapper_attr(name, value)

    def close(self) -> None:
        with contextlib.ExitStack() as closing:
            while self._envs:
                closing.callback(self._envs.pop().close)


def run_in_worker(task: Task) -> Any:
    group: EnvGroup = task.context
    try:
        return group.execute(task.command)
    except Exception as error:
        return Failure(error, group.rows)
