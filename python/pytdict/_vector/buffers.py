"""The shared dict in which a vector environment's actions and results cross."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array

from pytdict._dict.classes import TensorDict

Array: TypeAlias = np.ndarray[Any, Any]
Path: TypeAlias = tuple[Any, ...]
# An array, or dicts and tuples of them, as Gymnasium batches a space.
Tree: TypeAlias = Any

# Up to here, copying rows twice costs less than copying them one by one.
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


@dataclass(frozen=True, slots=True)
class Buffers:
    """A row for each environment. `observations` and `actions` are None if they are pickled."""

    observations: Tree
    actions: Tree
    rewards: Array
    terminations: Array
    truncations: Array
    selected: Array
    """Which environments a worker steps, when it is not to step them all."""

    @classmethod
    def share(
        cls, observations: spaces.Space[Any] | None, actions: spaces.Space[Any], rows: int
    ) -> Buffers:
        arrays: dict[str, Tree] = {"rewards": np.zeros(rows)}
        for name in "terminations", "truncations", "selected":
            arrays[name] = np.zeros(rows, bool)
        for name, space in ("observations", observations), ("actions", actions):
            if space is not None and holds_only_arrays(space):
                arrays[name] = create_empty_array(space, rows, np.zeros)
        # Numbered, since a space's keys need not be strings.
        numbered = {str(number): leaf for number, (_, leaf) in enumerate(leaves(arrays))}
        td, keys = TensorDict(numbered, [rows]).share_memory_(), iter(numbered)
        shared = map_tree(lambda _: td[next(keys)], arrays)
        return cls(shared.pop("observations", None), shared.pop("actions", None), **shared)


def at_path(tree: Tree, path: Path) -> Any:
    for key in path:
        tree = tree[key]
    return tree


def subscripts(path: Path) -> str:
    return "".join(f"[{key!r}]" for key in path)


def write_rows(leaf: Array, path: Path, envs: Array, rows: Sequence[Any]) -> None:
    """Write those environments' observations, with np.stack's rules for shapes and casts."""
    for key in path:
        rows = [row[key] for row in rows]
    if leaf.strides[0] <= _SMALL_ROW_BYTES:
        try:
            stacked = np.array(rows)
            if stacked.shape[1:] == leaf.shape[1:] and stacked.dtype == leaf.dtype:
                leaf[envs] = stacked
                return
        except ValueError:
            pass  # the loop says which environment it is
    for env, row in zip(envs.tolist(), rows, strict=True):
        write_row(leaf[env, ...], path, env, row)


def write_row(out: Array, path: Path, env: int, row: Any) -> None:
    row = np.asarray(row)
    if row.shape != out.shape:
        raise ValueError(
            f"environment {env} gave an observation{subscripts(path)} of shape {row.shape}, "
            f"but its space has shape {out.shape}"
        )
    np.copyto(out, row)
