"""The environments that one worker steps."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torchrl
from torchrl.envs.utils import set_exploration_type

from pytdict._ipc.task import Task
from pytdict._torchrl.envs.buffers import Buffers
from pytdict._torchrl.envs.generators import Generators
from pytdict._torchrl.envs.member import Member
from pytdict._torchrl.envs.sharing import Sharing
from pytdict._vector.failure import Failure
from pytdict._vector.seeds import Seeds

# Integer commands are not pickled. Any other is a message for each of some environments.
START, START_IF_SAFE, STEP = range(3)


@dataclass(frozen=True)
class GroupConfig:
    """Workers inherit it, so it need not be picklable."""

    makers: Sequence[Callable[[], Any]]
    shared_rows: Sequence[Any] | None
    reset_keys: Sequence[Any]
    non_tensor_keys: Sequence[Any]
    seeds: Seeds


class Group:
    def __init__(self, config: GroupConfig, envs: list[int]) -> None:
        set_exploration_type(None).__enter__()  # the caller's of that moment would stay for good
        self._config, self._envs = config, envs
        self._members: dict[int, Member] = {}
        self._generators = Generators(envs, config.seeds)
        # Those that have been reset since their last message other than a step or a reset. The
        # others may have put off seeding until their next reset.
        self._settled: set[int] = set()
        if torchrl.filter_warnings_subprocess:
            warnings.simplefilter("ignore")

    def _make(self, number: int) -> None:
        config = self._config
        env = config.makers[number]().set_spec_lock_()
        buffers = None
        if config.shared_rows is not None:
            buffers = Buffers(config.shared_rows[number], config.reset_keys, env.device)
        self._members[number] = Member(env, buffers, config.non_tensor_keys)

    def _answer(self, env: int, name: Any, data: Any) -> Any:
        is_routine = name == "step" or name == "reset" and env in self._settled and not data[1]
        if name == "reset":
            self._settled.add(env)
        elif name != "step":
            self._settled.discard(env)
        call = self._generators.call if is_routine else self._generators.watch
        return call(env, self._members[env].answer, name, data)

    def execute(self, command: Any) -> Any:
        env = self._envs[0]
        try:
            if command == STEP:
                for env, member in self._members.items():
                    self._generators.call(env, member.step)
                return None
            if command in (START, START_IF_SAFE):
                sharing = Sharing() if command == START_IF_SAFE and len(self._envs) > 1 else None
                for env in self._envs:
                    self._generators.watch(env, self._make, env)
                    # Stop at the first doubt, as a simulator may not allow a second instance.
                    if sharing and not sharing.admits(self._members[env].env):
                        return False
                return True
            answers = {}
            for env, (name, data) in command.items():
                if (answer := self._answer(env, name, data)) is not None:
                    answers[env] = answer
            return answers or None
        except Exception as error:
            return Failure(error, [env])

    def close(self) -> None:
        with contextlib.ExitStack() as closing:
            for env in {member.env for member in self._members.values()}:
                closing.callback(env.close)


def run_in_worker(task: Task) -> Any:
    return task.context.execute(task.command)
