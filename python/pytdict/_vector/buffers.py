"""The shared dict in which a vector environment's actions and results cross."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array

from pytdict._dict.classes import TensorDict

Array: TypeAlias = np.ndarray[Any, Any]
Path: TypeAlias = tuple[Any, ...]
# An array, or dicts and tuples of them, as Gymnasium batches a space.
Tree: TypeAlias = Any

# Up to here, copying rows twice costs less than np.stack's own work.
_SMALL_ROW_BYTES = 4096


def holds_only_arrays(space: spaces.Space[Any]) -> bool:
    # A subclass counts as its base unless it has registered a way of its own to be batched.
    batcher = concatenate.dispatch(type(space))
    if isinstance(space, spaces.Dict) and batcher is concatenate.dispatch(spaces.Dict):
        return all(map(holds_only_arrays, space.values()))
    if isinstance(space, spaces.Tuple) and batcher is concatenate.dispatch(spaces.Tuple):
        return all(map(holds_only_arrays, space.spaces))
    dtype = np.dtype(space.dtype)
    return batcher is concatenate.dispatch(spaces.Box) and dtype.isnative and dtype.itemsize <= 8


def map_tree(function: Callable[[Array], Any], tree: Tree) -> Tree:
    if isinstance(tree, np.ndarray):
        return function(tree)
    if isinstance(tree, tuple):
        return tuple([map_tree(function, branch) for branch in tree])
    return {key: map_tree(function, branch) for key, branch in tree.items()}


def leaves(tree: Tree, path: Path = ()) -> Iterator[tuple[Path, Array]]:
    if isinstance(tree, np.ndarray):
        yield path, tree
    elif tree is not None:
        for key, branch in enumerate(tree) if isinstance(tree, tuple) else tree.items():
            yield from leaves(branch, (*path, key))


def _shared(tree: Tree, rows: int) -> Tree:
    # Numbered, since a space's keys need not be strings.
    numbered = {str(number): leaf for number, (_, leaf) in enumerate(leaves(tree))}
    shared = TensorDict(numbered, [rows]).share_memory_()
    keys = iter(numbered)
    return map_tree(lambda _: shared[next(keys)], tree)


class Buffers:
    """A row for each environment. `observations` and `actions` are None if they are pickled."""

    def __init__(self, arrays: dict[str, Tree]) -> None:
        self._arrays = arrays
        self.observations: Tree = arrays.get("observations")
        self.actions: Tree = arrays.get("actions")
        self.rewards: Array = arrays["rewards"]
        self.terminations: Array = arrays["terminations"]
        self.truncations: Array = arrays["truncations"]
        self._observation_leaves = list(leaves(self.observations))
        self._action_leaves = list(leaves(self.actions))

    @classmethod
    def share(
        cls, observations: spaces.Space[Any] | None, actions: spaces.Space[Any], rows: int
    ) -> Buffers:
        arrays: dict[str, Tree] = {
            "rewards": np.zeros(rows),
            "terminations": np.zeros(rows, bool),
            "truncations": np.zeros(rows, bool),
        }
        for name, space in ("observations", observations), ("actions", actions):
            if space is not None and holds_only_arrays(space):
                arrays[name] = create_empty_array(space, rows, np.zeros)
        return cls(_shared(arrays, rows))

    def view(self, rows: range) -> Buffers:
        return Buffers(map_tree(lambda leaf: leaf[rows.start : rows.stop], self._arrays))

    def write_actions(self, actions: Any) -> bool:
        """False if the environments would then get something other than was given."""
        for path, leaf in self._action_leaves:
            given = actions
            for key in path:
                given = given[key]
            if (
                type(given) is not np.ndarray
                or given.dtype != leaf.dtype
                or given.shape != leaf.shape
            ):
                return False
            leaf[...] = given
        return bool(self._action_leaves)

    def write_observations(self, observations: Sequence[Any], first_env: int) -> None:
        for path, leaf in self._observation_leaves:
            rows = observations
            for key in path:
                rows = [row[key] for row in rows]
            try:
                _stack(rows, leaf)
            except ValueError:
                for env, row in enumerate(rows, first_env):
                    if np.shape(row) != leaf.shape[1:]:
                        place = "".join(f"[{key!r}]" for key in path)
                        raise ValueError(
                            f"environment {env} gave an observation{place} of shape "
                            f"{np.shape(row)}, but its space has shape {leaf.shape[1:]}"
                        ) from None
                raise


def _stack(rows: Sequence[Any], out: Array) -> None:
    if out.strides[0] <= _SMALL_ROW_BYTES:
        stacked = np.array(rows)
        if stacked.shape == out.shape and stacked.dtype == out.dtype:
            out[...] = stacked
            return
    np.stack(rows, out=out)
