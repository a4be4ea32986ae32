"""The shared memory in which a step's actions and results cross."""

from __future__ import annotations

import mmap
import os
import pickle
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import create_empty_array

from pytdict._ipc.sparse_file import SparseFile
from pytdict._vector.buffers import Array, Tree, at_path, holds_only_arrays, leaves, map_tree
from pytdict._vector.slots import arrays_like, bytes_for

_MESSAGE_BYTES = 1 << 14
_CONTAINERS = spaces.Dict, spaces.Tuple


def _is_array(space: spaces.Space[Any]) -> bool:
    return not isinstance(space, _CONTAINERS) and holds_only_arrays(space)


def _stacks_to_arrays(space: spaces.Space[Any]) -> bool:
    """Stable-Baselines3 looks only one level into a Dict or Tuple."""
    if isinstance(space, _CONTAINERS) and holds_only_arrays(space):
        return all(map(_is_array, space.values() if isinstance(space, spaces.Dict) else space))
    return _is_array(space)


def _is_like(value: Any, dtype: np.dtype[Any], shape: tuple[int, ...]) -> bool:
    """Whether shared memory keeps all that a pickle would, which includes Fortran order."""
    return (
        type(value) is np.ndarray
        and value.dtype == dtype
        and value.shape == shape
        and not value.flags.fnc
    )


class Exchange:
    """A row for each environment. The owner and each worker make one over the same file.

    Nothing is converted. What is not exactly as its space says is refused, and must be pickled.
    """

    def __init__(
        self,
        file: SparseFile,
        envs: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
    ) -> None:
        model: dict[str, Tree] = {"messages": np.empty((envs, _MESSAGE_BYTES), np.uint8)}
        if _stacks_to_arrays(observation_space):
            model["observations"] = create_empty_array(observation_space, envs, np.empty)
        if _is_array(action_space):
            model["actions"] = create_empty_array(action_space, envs, np.empty)
        size = bytes_for(model)
        os.ftruncate(file.fd, size)
        shared = arrays_like(model, np.frombuffer(mmap.mmap(file.fd, size), np.uint8))
        self._messages = [row.data for row in shared["messages"]]
        self._actions: Array | None = shared.get("actions")
        self._observations = shared.get("observations")
        self._leaves = [
            (path, leaf, leaf.dtype, leaf.shape[1:]) for path, leaf in leaves(self._observations)
        ]

    def put_actions(self, actions: Any) -> bool:
        """Whether they fitted."""
        shared = self._actions
        if shared is None or not _is_like(actions, shared.dtype, shared.shape):
            return False
        shared[:] = actions
        return True

    def action(self, env: int) -> Any:
        """A copy, since an environment may keep it."""
        assert self._actions is not None
        action = self._actions[env]
        return action.copy() if type(action) is np.ndarray else action

    def put_observation(self, env: int, observation: Any) -> bool:
        """Whether it fitted."""
        for path, leaf, dtype, shape in self._leaves:
            value = at_path(observation, path) if path else observation
            if not shape and isinstance(value, int | float | np.generic):
                value = np.asarray(value)
            if not _is_like(value, dtype, shape):
                return False
            leaf[env] = value
        return bool(self._leaves)

    def observation(self, env: int) -> Any:
        """A view of the row."""
        return map_tree(lambda leaf: leaf[env], self._observations)

    def observations(self) -> Any:
        """A copy of all the rows."""
        return map_tree(np.ndarray.copy, self._observations)

    def put_message(self, env: int, message: Any) -> bool:
        """Whether it fitted. This spares a short step the system calls of the pool's mailbox."""
        try:
            pickled = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        except Exception:  # the mailbox can send more kinds of thing, and reports the rest
            return False
        if len(pickled) > _MESSAGE_BYTES:
            return False
        self._messages[env][: len(pickled)] = pickled
        return True

    def message(self, env: int) -> Any:
        return pickle.loads(self._messages[env])
