"""One environment in a worker, answering the messages that TorchRL's ParallelEnv sends."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torchrl.envs import EnvBase
from torchrl.envs.batched_envs import _recursively_strip_locks_from_state_dict
from torchrl.envs.utils import _update_during_reset

from pytdict._torchrl.envs.buffers import Buffers, is_dense
from pytdict._torchrl.envs.gym_step import direct_step
from pytdict._torchrl.envs.messages import ByValue


class Member:
    """Without buffers, which is for dynamic specs, all data travel in the messages."""

    def __init__(self, env: Any, buffers: Buffers | None, non_tensor_keys: Sequence[Any]) -> None:
        self.env, self._buffers, self._non_tensor_keys = env, buffers, non_tensor_keys
        self._choose_step()

    def _choose_step(self) -> None:
        direct = self._buffers and direct_step(self.env, self._buffers)
        self.step = direct or self._step_in_buffers
        """Steps on the buffers' `root`, and fills their `next`."""
        env, self._shapes = self.env, []
        is_usual = type(env).step is EnvBase.step and "step" not in vars(env)
        if is_usual and not env.run_type_checks and self._buffers and is_dense(self._buffers.next):
            keys = env.reward_keys + env.done_keys
            self._shapes = [(key, self._buffers.next[key].shape) for key in keys]

    def _next(self, given: Any) -> Any:
        """What env.step() puts under "next". Its repairs are slow, and seldom needed."""
        if not self._shapes or "next" in given:
            return self.env.step(given).get("next")
        result = self.env._step(given)
        for key, shape in self._shapes:
            if (value := result.get(key, None)) is None or value.shape != shape:
                return self.env._step_proc_data(result)
        return result

    def _step_in_buffers(self, more_input: Any = None) -> Any:
        assert self._buffers
        given = self._buffers.root.clone()
        if more_input:
            given.update(more_input)
        result = self._next(given)
        with torch.no_grad():
            self._buffers.next.update_(result)
        return result

    def _non_tensors(self, result: Any) -> Any:
        keys = self._non_tensor_keys
        return ByValue(("non_tensor", result.select(*keys, strict=False))) if keys else None

    def _answer_step(self, data: Any, non_tensors: Any) -> Any:
        if not (buffers := self._buffers):
            return ByValue(self.env._step(data.unlock_()))
        more_input = {} if non_tensors is None else dict(non_tensors.items())
        if keys := data.get("next_td_passthrough_keys"):
            more_input["next"] = buffers.next.select(*keys).clone()
        result = self._step_in_buffers(more_input)
        buffers.observed.update_(buffers.next_observed)
        return self._non_tensors(result)

    def _answer_reset(self, given: Any, kwargs: dict[str, Any], non_tensors: Any) -> Any:
        if not (buffers := self._buffers):
            given = None if given is None or given.is_empty() else given.unlock_()
            return ByValue(self.env.reset(given, **kwargs))
        given = buffers.root_and_masks.select(*given, strict=False).clone() if given else None
        if non_tensors is not None:
            given = non_tensors if given is None else given.update(non_tensors)
        masks = None if given is None else given.select(*self.env.reset_keys, strict=False)
        result = latest = self.env.reset(given, **kwargs)
        if masks is not None and not masks.all():
            # The result has zeros for the agents, or the rows of a batch, that were left out.
            before = buffers.observed.clone().update(masks)
            latest = _update_during_reset(result, before, self.env.reset_keys)
        with torch.no_grad():
            buffers.observed.update_(latest)
        # TorchRL looks there for the environments that a later reset leaves out.
        buffers.next_observed.update_(buffers.observed)
        return self._non_tensors(result)

    def _answer_snapshot(self, snapshot: Any) -> tuple[str, str | None]:
        try:
            self.env[:] = snapshot
        except (TypeError, NotImplementedError, AttributeError) as error:
            kind = type(self.env).__name__
            return "set_env_snapshot_error", f"{kind} has no snapshot writeback: {error}"
        return "set_env_snapshot_done", None

    def _answer_attribute(self, path: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        found = functools.reduce(getattr, [path] if isinstance(path, str) else path, self.env)
        if callable(found):
            # TorchRL sends this in place of the ParallelEnv itself.
            args = [it for it in args if not (isinstance(it, str) and it == "_self")]
            found = found(*args, **kwargs)
        return "done", found

    def answer(self, name: Any, data: Any) -> Any:
        if name == "step":
            return self._answer_step(*data)
        if name == "reset":
            return self._answer_reset(*data)
        if name == "seed":
            if data[0] is not None:
                torch.default_generator.manual_seed(data[0])
            return "seeded", self.env.set_seed(data[0], static_seed=data[1])
        if name == "state_dict":
            return name, _recursively_strip_locks_from_state_dict(self.env.state_dict())
        if name == "load_state_dict":
            self.env.load_state_dict(data[0], **data[1])
            return None
        try:
            if name == "set_env_snapshot":
                return self._answer_snapshot(data)
            return self._answer_attribute(name, *data)
        finally:
            self._choose_step()  # the environment may have changed
