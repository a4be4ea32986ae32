"""Stepping a plain GymEnv straight from and into shared memory.

TorchRL takes several times as long to make a step's tensors as a small simulator takes to step.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torchrl.data import Bounded, Categorical, OneHot, Unbounded, tensor_specs
from torchrl.envs import GymEnv, GymWrapper

from pytdict._torchrl.envs.buffers import Buffers

_OUTPUTS = "observation", "reward", "terminated", "truncated", "done"
# The methods that are bypassed. An instance may have been given its own.
_REPLACED = {"step", "_step", "read_action", "read_obs", "read_reward", "read_done"}


def _is_plain(env: Any, buffers: Buffers) -> bool:
    """Whether its step does nothing but convert one action, one observation and the flags."""
    return (
        type(env) in (GymEnv, GymWrapper)
        and _REPLACED.isdisjoint(vars(env))
        and not (env.batch_size or env._is_batched or env.info_dict_reader or env.run_type_checks)
        and env._convert_actions_to_numpy
        and not tensor_specs._CHECK_SPEC_ENCODE
        and type(env._env.observation_space).__name__ == "Box"
        and env.action_keys == ["action"]
        and set(buffers.next.keys()) == set(_OUTPUTS)
        and isinstance(env.observation_spec["observation"], Bounded | Unbounded)
        and all(type(leaf) is torch.Tensor for leaf in buffers.next.values())
        and not any(leaf.dtype is torch.bfloat16 for leaf in buffers.root.values())
    )


def _action_reader(spec: Any, action: Any) -> Callable[[], Any] | None:
    if isinstance(spec, Bounded | Unbounded):
        return action.copy  # type: ignore[no-any-return]
    if type(spec) is Categorical and action.size == 1:
        return lambda: int(action.item())
    if type(spec) is OneHot and action.ndim == 1 and not spec.use_register:
        return lambda: int(action.astype(np.int64).argmax())
    return None


def direct_step(env: Any, buffers: Buffers) -> Callable[[], None] | None:
    """What leaves in the buffers the same as env.step() would, or None if there is no such."""
    if not _is_plain(env, buffers):
        return None
    read_action = _action_reader(env.action_spec, buffers.root["action"].numpy())
    if read_action is None:
        return None
    observations, rewards, terminations, truncations, dones = (
        buffers.next[key].numpy() for key in _OUTPUTS
    )
    simulator, unpack, frames = env._env, env._output_transform, range(env.wrapper_frame_skip)

    def step() -> None:
        action, total = read_action(), 0
        for _ in frames:
            observation, reward, terminated, truncated, done, _ = unpack(simulator.step(action))
            if reward is not None:
                total = total + reward
            if done:
                break
        if type(observation) is not np.ndarray or observation.shape != observations.shape:
            observation = env.read_obs(observation)["observation"].detach().numpy()
        observations[...], rewards[...] = observation, total
        terminations[0], truncations[0], dones[0] = terminated, truncated, done

    return step
