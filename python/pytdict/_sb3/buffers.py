"""Replay buffers with Stable-Baselines3's arrays and random draws, and our gather."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples

from pytdict._dict.classes import TensorDict
from pytdict._sb3.instances import Meta
from pytdict._vector.buffers import Array


class _Columns:
    """Arrays of shape [steps, envs, ...] as one dict, so that one call copies rows of them all."""

    def __init__(self, arrays: list[Array]) -> None:
        self._arrays, self._keys = arrays, [str(number) for number in range(len(arrays))]
        self._td = TensorDict(dict(zip(self._keys, arrays, strict=True)), arrays[0].shape[:2])

    def are(self, arrays: list[Array]) -> bool:
        return len(arrays) == len(self._arrays) and all(map(operator.is_, arrays, self._arrays))

    def gather(self, steps: Array, envs: Array) -> list[Array]:
        rows = self._td[steps, envs]
        return [rows[key] for key in self._keys]


def _column_of(values: Any, space: spaces.Space[Any]) -> Any:
    """A Discrete observation is stored with a dim of its own."""
    return values.reshape(-1, 1) if isinstance(space, spaces.Discrete) else np.asarray(values)


def _draw_envs(envs: int, count: int) -> Array:
    # A choice among one takes nothing from the generator, but randint() is slow to find that out.
    return np.zeros(count, np.int64) if envs == 1 else np.random.randint(envs, size=count)


class ReplayBuffer(buffers.ReplayBuffer, metaclass=Meta):
    """Stable-Baselines3's buffer, with the same attributes and samples, and fewer copies.

    Give the class to an algorithm as its `replay_buffer_class`.

    >>> from stable_baselines3 import DQN
    >>> model = DQN("MlpPolicy", "CartPole-v1", replay_buffer_class=ReplayBuffer).learn(8)
    >>> model.replay_buffer.sample(5).observations.shape
    torch.Size([5, 4])
    """

    __module__ = "pytdict.sb3"  # which saved buffers and models name
    pos: int

    def add(
        self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: list[Any]
    ) -> None:
        """Store a transition of each environment."""
        action = action.reshape(self.n_envs, self.action_dim)
        space, pos = self.observation_space, self.pos
        self.observations[pos] = _column_of(obs, space)
        if self.optimize_memory_usage:
            self.observations[(pos + 1) % self.buffer_size] = _column_of(next_obs, space)
        else:
            self.next_observations[pos] = _column_of(next_obs, space)
        self._finish_add(action, reward, done, infos)

    def _finish_add(self, action: Any, reward: Any, done: Any, infos: list[Any]) -> None:
        pos = self.pos
        self.actions[pos] = action
        # An array may have leading dims of size 1 that its target lacks, and a list may not.
        self.rewards[pos], self.dones[pos] = np.asarray(reward), np.asarray(done)
        if self.handle_timeout_termination:
            self.timeouts[pos] = np.array([it.get("TimeLimit.truncated", False) for it in infos])
        self.pos = (pos + 1) % self.buffer_size
        if not self.pos:
            self.full = True

    def _gather(self, name: str, arrays: list[Array], steps: Array, envs: Array) -> list[Array]:
        # Programs and load_replay_buffer() may replace the arrays.
        cache = self.__dict__.setdefault("_columns", {})
        if name not in cache or not cache[name].are(arrays):
            cache[name] = _Columns(arrays)
        rows: list[Array] = cache[name].gather(steps, envs)
        return rows

    def _transitions(
        self, observations: list[Array], steps: Array, envs: Array, env: Any
    ) -> tuple[list[Array], dict[str, Any]]:
        """The rows of `observations`, and the other fields of the samples."""
        arrays = [self.actions, self.rewards, self.dones, self.timeouts, *observations]
        actions, rewards, dones, timeouts, *rows = self._gather("transitions", arrays, steps, envs)
        dones *= 1 - timeouts
        return rows, {
            "actions": self.to_torch(actions, False),
            "dones": self.to_torch(dones.reshape(-1, 1), False),
            "rewards": self._tensor(self._normalize_reward(rewards.reshape(-1, 1), env), env),
        }

    def _tensor(self, array: Array, env: Any) -> Any:
        # Gathered rows are aligned as PyTorch's own tensors are, and normalized ones are not.
        # A BLAS may round differently then.
        return self.to_torch(array, env is not None)

    def _get_samples(self, batch_inds: Any, env: Any = None) -> Any:
        steps, envs = np.asarray(batch_inds), _draw_envs(self.n_envs, len(batch_inds))
        if self.optimize_memory_usage:
            (obs,), fields = self._transitions([self.observations], steps, envs, env)
            following = (steps + 1) % self.buffer_size
            (next_obs,) = self._gather("next", [self.observations], following, envs)
        else:
            arrays = [self.observations, self.next_observations]
            (obs, next_obs), fields = self._transitions(arrays, steps, envs, env)
        return ReplayBufferSamples(
            observations=self._tensor(self._normalize_obs(obs, env), env),
            next_observations=self._tensor(self._normalize_obs(next_obs, env), env),
            **fields,
        )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_columns"}


class DictReplayBuffer(ReplayBuffer, buffers.DictReplayBuffer):
    """The same for Dict observation spaces."""

    __module__ = "pytdict.sb3"

    def add(
        self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: list[Any]
    ) -> None:
        """Store a transition of each environment."""
        action = action.reshape(self.n_envs, self.action_dim)
        subspaces, pos = self.observation_space.spaces, self.pos
        for stored, given in (self.observations, obs), (self.next_observations, next_obs):
            for key, array in stored.items():
                array[pos] = _column_of(given[key], subspaces[key])
        self._finish_add(action, reward, done, infos)

    def _get_samples(self, batch_inds: Any, env: Any = None) -> Any:
        steps, envs = np.asarray(batch_inds), _draw_envs(self.n_envs, len(batch_inds))
        arrays = [*self.observations.values(), *self.next_observations.values()]
        rows, fields = self._transitions(arrays, steps, envs, env)
        remaining = iter(rows)
        for name in "observations", "next_observations":
            batch = self._normalize_obs({key: next(remaining) for key in getattr(self, name)}, env)
            fields[name] = {key: self._tensor(array, env) for key, array in batch.items()}
        return DictReplayBufferSamples(**fields)
