"""The Gymnasium environments that one process steps."""

from __future__ import annotations

import contextlib
import statistics
import time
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
from pytdict._vector.infos import Infos, InfoTable
from pytdict._vector.observations import Observations

# Integer commands are not pickled. Any other is a method of EnvGroup and its arguments.
STEP, STEP_SELECTED = range(2)

EnvMaker: TypeAlias = Callable[[], Env[Any, Any]]
# What shared memory cannot hold: infos and observations, by environment. Usually None.
Extras: TypeAlias = tuple[Infos, dict[int, Any] | None] | None


@dataclass(frozen=True)
class GroupConfig:
    """What all the groups have in common. Workers inherit it, so it need not be picklable."""

    env_fns: Sequence[EnvMaker]
    buffers: Buffers
    observations: Observations
    info_table: InfoTable
    single_observation_space: Space[Any]
    single_action_space: Space[Any]
    action_space: Space[Any]
    same_observation_spaces: bool
    autoreset_mode: AutoresetMode


class EnvGroup:
    """The environments of one process. Here `i` is a position among them."""

    def __init__(self, config: GroupConfig, numbers: Sequence[int]) -> None:
        self.numbers = numbers
        self._config, self._buffers = config, config.buffers
        self._rows, self._all = np.array(numbers), range(len(numbers))
        self._resets_at_once = config.autoreset_mode is AutoresetMode.SAME_STEP
        self._share_info = config.info_table.put
        self._envs: list[Env[Any, Any]] = []
        self._observations: list[Any] = [None] * len(numbers)
        self._ended = [False] * len(numbers)
        # Other processes' rows lie between ours, so ours are written all at once.
        self._rewards = np.zeros(len(numbers))
        self._terminations, self._truncations = np.zeros((2, len(numbers)), bool)

    def execute(self, command: Any) -> Any:
        if type(command) is not int:
            return command[0](self, *command[1:])
        if command == STEP_SELECTED:
            return self.step_selected({})
        return self._publish(self._step(self._all, self._shared_actions()))

    def _shared_actions(self) -> Iterable[Any]:
        """Copies, since an environment may keep its action."""
        shared, rows = self._buffers.actions, self._rows
        if type(shared) is np.ndarray:
            return shared[rows]  # type: ignore[no-any-return]
        return iterate(self._config.action_space, map_tree(lambda leaf: leaf[rows], shared))

    def start(self) -> None:
        for number in self.numbers[len(self._envs) :]:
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

    def costs(self) -> list[float]:
        """The median time of a few random steps. Only spare environments can be put to this use."""
        return list(map(_time_steps, self._envs))

    def reset(
        self, seeds: Sequence[int | None], options: dict[str, Any] | None, mask: Sequence[bool]
    ) -> Extras:
        infos: Infos = []
        for i, number in enumerate(self.numbers):
            if mask[number]:
                env = self._envs[i]
                self._observations[i], info = env.reset(seed=seeds[number], options=options)
                self._rewards[i] = 0.0
                self._terminations[i] = self._truncations[i] = self._ended[i] = False
                if info and not self._share_info(number, info):
                    infos.append((number, info))
        return self._publish(infos)

    def step(self, all_actions: Sequence[Any]) -> Extras:
        return self._publish(self._step(self._all, [all_actions[env] for env in self.numbers]))

    def step_selected(self, pickled_actions: dict[int, Any]) -> Extras:
        chosen = self._buffers.selected[self._rows].nonzero()[0].tolist()
        shared = [] if self._buffers.actions is None else list(self._shared_actions())
        actions = [
            pickled_actions[self.numbers[i]] if self.numbers[i] in pickled_actions else shared[i]
            for i in chosen
        ]
        return self._publish(self._step(chosen, actions), chosen)

    def _step(self, chosen: Iterable[int], actions: Iterable[Any]) -> Infos:
        envs, numbers, observations, ended = (
            self._envs,
            self.numbers,
            self._observations,
            self._ended,
        )
        rewards, terminations, truncations = self._rewards, self._terminations, self._truncations
        infos: Infos = []
        reward: Any
        # Not strict: running off the end of an array costs an exception.
        for i, action in zip(chosen, actions, strict=False):
            if ended[i]:
                if self._config.autoreset_mode is AutoresetMode.DISABLED:
                    raise AssertionError(f"environment {numbers[i]} has ended and needs a reset")
                observations[i], info = envs[i].reset()
                rewards[i] = 0.0
                terminations[i] = truncations[i] = ended[i] = False
            else:
                observations[i], reward, terminated, truncated, info = envs[i].step(action)
                ended[i] = bool(terminated or truncated)
                rewards[i] = reward.item() if getattr(reward, "ndim", 0) else reward
                terminations[i] = bool(terminated)
                truncations[i] = bool(truncated)
                if ended[i] and self._resets_at_once:
                    # A copy, since reset() may write to the same arrays and lists.
                    final = deepcopy({"final_obs": observations[i], "final_info": info})
                    infos.append((numbers[i], final))
                    observations[i], info = envs[i].reset()
                    ended[i] = False
            if info and not self._share_info(numbers[i], info):
                infos.append((numbers[i], info))
        return infos

    def _publish(self, infos: Infos, chosen: list[int] | None = None) -> Extras:
        buffers, rows, observations = self._buffers, self._rows, self._observations
        buffers.rewards[rows] = self._rewards
        buffers.terminations[rows] = self._terminations
        buffers.truncations[rows] = self._truncations
        if chosen is not None:  # the caller may be reading the others
            rows, observations = rows[chosen], [observations[i] for i in chosen]
        if buffers.observations is None:
            return infos, dict(zip(rows.tolist(), observations, strict=True))
        self._config.observations.write(rows, observations)
        return (infos, None) if infos else None

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        found = (env.get_wrapper_attr(name) for env in self._envs)
        return [value(*args, **kwargs) if callable(value) else value for value in found]

    def set_attr(self, name: str, values: Sequence[Any]) -> None:
        for env, number in zip(self._envs, self.numbers, strict=True):
            env.set_wrapper_attr(name, values[number])

    def close(self) -> None:
        with contextlib.ExitStack() as closing:
            while self._envs:
                closing.callback(self._envs.pop().close)


def _time_steps(env: Env[Any, Any]) -> float:
    most_steps, most_seconds = 20, 0.05
    times: list[float] = []
    ended = True
    while len(times) < most_steps and sum(times) < most_seconds:
        if ended:
            env.reset()
        action, start = env.action_space.sample(), time.perf_counter()
        ended = any(env.step(action)[2:4])
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def run_in_worker(task: Task) -> Any:
    group: EnvGroup = task.context
    try:
        return group.execute(task.command)
    except Exception as error:
        return Failure(error, group.numbers)
