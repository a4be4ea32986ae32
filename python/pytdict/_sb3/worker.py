"""A worker's side of SubprocVecEnv: one environment, which resets itself when an episode ends."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from gymnasium import Space
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.vec_env.patch_gym import _patch_env

from pytdict._ipc.sparse_file import SparseFile
from pytdict._ipc.task import Task
from pytdict._sb3.exchange import Exchange
from pytdict._vector.failure import Failure
from pytdict._vector.group import EnvMaker
from pytdict._vector.seeds import Seeds

# A step on the actions in shared memory. Any other command is a method of Worker and its arguments.
STEP = 0

# The reward, the done flag, the step's info and the reset's. Then the observation in a tuple, which
# is empty if the observation is in shared memory.
Outcome: TypeAlias = tuple[Any, Any, Any, Any, tuple[Any, ...]]


class Worker:
    def __init__(self, number: int, make_env: EnvMaker, file: SparseFile, seeds: Seeds) -> None:
        self._number, self._make_env, self._file = number, make_env, file
        self._env: Any = None
        seeds.apply(number)

    def start(self) -> None:
        self._env = _patch_env(self._make_env())

    def spaces(self) -> tuple[Space[Any], Space[Any]]:
        return self._env.observation_space, self._env.action_space

    def connect(self, envs: int, observation_space: Space[Any], action_space: Space[Any]) -> None:
        self._exchange = Exchange(self._file, envs, observation_space, action_space)

    def reset(self, seeds: Sequence[int | None], all_options: Sequence[Any]) -> Outcome | None:
        options = all_options[self._number]
        # An environment's reset() need not take options.
        keywords = {"options": options} if options else {}
        observation, info = self._env.reset(seed=seeds[self._number], **keywords)
        return self._publish(observation, None, None, None, info)

    def step(self, actions: Sequence[Any] | None = None) -> Outcome | None:
        action = self._exchange.action(self._number) if actions is None else actions[self._number]
        observation, reward, terminated, truncated, info = self._env.step(action)
        info["TimeLimit.truncated"] = truncated and not terminated
        reset_info = None
        if done := terminated or truncated:
            info["terminal_observation"] = observation
            observation, reset_info = self._env.reset()
        return self._publish(observation, reward, done, info, reset_info)

    def _publish(
        self, observation: Any, reward: Any, done: Any, info: Any, reset_info: Any
    ) -> Outcome | None:
        """Returns the outcome only if it is not in shared memory."""
        exchange, number = self._exchange, self._number
        pickled = () if exchange.put_observation(number, observation) else (observation,)
        outcome = reward, done, info, reset_info, pickled
        return None if exchange.put_message(number, outcome) else outcome

    def repeat(self, times: int, method: Callable[..., Any], *args: Any) -> list[Any]:
        return [method(self, *args) for _ in range(times)]

    def render(self) -> Any:
        return self._env.render()

    def has_attr(self, name: str) -> bool:
        try:
            self.get_attr(name)
        except AttributeError:
            return False
        return True

    def get_attr(self, name: str) -> Any:
        return self._env.get_wrapper_attr(name)

    def set_attr(self, name: str, value: Any) -> None:
        setattr(self._env, name, value)

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.get_attr(name)(*args, **kwargs)

    def is_wrapped(self, wrapper_class: type) -> bool:
        return bool(is_wrapped(self._env, wrapper_class))

    def close(self) -> None:
        env, self._env = self._env, None
        if env is not None:
            env.close()


def run_in_worker(task: Task) -> Any:
    worker, command = task.context, task.command
    try:
        return worker.step() if type(command) is int else command[0](worker, *command[1:])
    except Exception as error:
        return Failure(error, [task.worker])
