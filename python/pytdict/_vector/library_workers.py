"""Workers that step a simulator from a shared library, and run no Python."""

from __future__ import annotations

import os
import secrets
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode

from pytdict import _core
from pytdict._errors import WorkerError
from pytdict._ipc.pool import Pool
from pytdict._vector.buffers import (
    Array,
    Buffers,
    Path,
    Tree,
    at_path,
    leaves,
    map_tree,
    subscripts,
)
from pytdict._vector.infos import Info
from pytdict._vector.workers import Seed, Step, Workers

_AUTORESET = {
    AutoresetMode.NEXT_STEP: _core.AUTORESET_NEXT_STEP,
    AutoresetMode.SAME_STEP: _core.AUTORESET_SAME_STEP,
    AutoresetMode.DISABLED: _core.AUTORESET_DISABLED,
}


def _space(dtype: str, shape: tuple[int, ...], discrete: bool, *bounds: Any) -> spaces.Space[Any]:
    low, high = (
        np.frombuffer(it).reshape(shape) if isinstance(it, bytes) else np.full(shape, it)
        for it in bounds
    )
    if discrete:
        start, count = low.astype(np.int64), (high - low).astype(np.int64) + 1
        if shape:
            return spaces.MultiDiscrete(count, start=start)
        return spaces.Discrete(int(count), start=int(start))
    if bounds == (0, 0):
        low, high = np.full(shape, -np.inf), np.full(shape, np.inf)
    kind: Any = np.dtype(dtype)
    return spaces.Box(_clipped(low, kind), _clipped(high, kind), shape, kind.type)


def _clipped(bound: Array, dtype: np.dtype[Any]) -> Array:
    if dtype.kind == "f":
        return bound.astype(dtype)
    least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    inside = np.where((least < bound) & (bound < most), bound, 0).astype(dtype)
    inside[bound <= least], inside[bound >= most] = least, most
    return inside


def _whole_space(described: list[Any]) -> spaces.Space[Any]:
    named = [(name, _space(*rest)) for name, *rest in described]
    return named[0][1] if named[0][0] is None else spaces.Dict(named)


def _tree(data: Any, group: str, described: list[Any]) -> Tree:
    if described and described[0][0] is None:
        return data[group]
    return {name: data[group, name] for name, *_ in described}


class _ActionLeaf:
    def __init__(self, path: Path, leaf: Array, space: spaces.Space[Any]) -> None:
        self.path, self.leaf = path, leaf
        self._name = "actions" + subscripts(path)
        self._first: Any = getattr(space, "start", None)
        self._count: Any = getattr(space, "n", getattr(space, "nvec", None))
        self._from_zero = (
            int(space.n) if isinstance(space, spaces.Discrete) and not space.start else 0
        )

    def checked(self, actions: Any, envs: Any, count: int) -> Array:
        if self.path and not (hasattr(actions, "keys") and self.path[0] in actions):
            raise ValueError(f"actions must be a dict of arrays, with the key {self.path[0]!r}")
        given, leaf = np.asarray(at_path(actions, self.path)), self.leaf
        if given.shape != (shape := (count, *leaf.shape[1:])):
            raise ValueError(f"{self._name} must have shape {shape}, not {given.shape}")
        if given.dtype != leaf.dtype:
            given = self._cast(given)
        if self._from_zero:
            # The usual case. As unsigned numbers negative ones are largest, and argmax is quickest.
            if 0 <= given.item(given.view(np.uint64).argmax()) < self._from_zero:
                return given
        elif self._count is None:
            return given
        wrong = np.argwhere((given < self._first) | (given >= self._first + self._count))
        if len(wrong):
            env = np.arange(len(leaf))[envs][wrong[0, 0]]
            raise ValueError(
                f"{self._name} has {given[wrong[0, 0]]} for environment {env}, "
                "which is not in the action space"
            )
        return given

    def _cast(self, given: Array) -> Array:
        dtype = self.leaf.dtype
        if given.dtype.kind not in ("biuf" if dtype.kind == "f" else "biu"):
            raise TypeError(f"{self._name} must be {dtype}, not {given.dtype}")
        cast = given.astype(dtype)
        if dtype.kind != "f" and not np.can_cast(given.dtype, dtype) and (cast != given).any():
            raise ValueError(f"{self._name} has values that {dtype} cannot hold")
        return cast


class LibraryWorkers(Workers):
    def __init__(
        self,
        path: str | os.PathLike[str],
        count: int,
        workers: int,
        mode: AutoresetMode,
        config: str,
        copy: bool,
    ) -> None:
        if not isinstance(config, str):
            raise TypeError(f"config must be a string, not {type(config).__name__}")
        env, observation, action, info = _core.load_env(os.fsencode(path))
        self.observation_space, self.action_space = map(_whole_space, (observation, action))
        seed = secrets.randbits(64)
        core, data = _core.env_pool(env, count, workers, _AUTORESET[mode], seed, config)
        pool = Pool._around(core)
        buffers = Buffers(
            _tree(data, "observation", observation),
            _tree(data, "action", action),
            *(data[key] for key in ("reward", "terminated", "truncated", "selected")),
        )
        super().__init__(pool, buffers, [pool.rows(worker) for worker in range(workers)])
        self._size, self._seeds = count, data["seed"]
        self._never_resets = mode is AutoresetMode.DISABLED
        self._export = np.ndarray.copy if copy else np.asarray
        self._infos: dict[str, Array] = _tree(data, "info", info)
        self._all, self._reset_mask = np.ones((2, count), bool)
        self._actions = [
            _ActionLeaf(path, leaf, at_path(self.action_space, path))
            for path, leaf in leaves(buffers.actions)
        ]
        self._final: tuple[Tree, dict[str, Array]] | None = None
        if mode is AutoresetMode.SAME_STEP:
            self._final = (
                _tree(data, "final_observation", observation),
                _tree(data, "final_info", info),
            )

    def send_reset(self, seed: Seed, options: Info | None, mask: Array, in_lock_step: bool) -> None:
        if options:
            raise ValueError(f"a simulator takes no reset options, but got {list(options)}")
        if isinstance(seed, int):
            seed = list(range(seed, seed + self._size))
        given = {env: it for env, it in enumerate(seed or ()) if it is not None and mask[env]}
        if not all(isinstance(it, int | np.integer) and 0 <= it < 1 << 64 for it in given.values()):
            raise ValueError("a seed must be an integer from 0 to 2**64 - 1")
        self._seeds[list(given)] = np.array(list(given.values()), np.uint64)
        self.buffers.selected[:] = self._reset_mask[:] = mask
        self.send(_core.ENV_RESET | _core.ENV_SELECTED)
        self._note_reset(mask)

    def _check_in_episodes(self, envs: Any) -> None:
        """A worker would refuse too, but only when the others had stepped."""
        buffers, stuck = self.buffers, self._lost
        if self._never_resets:
            stuck = stuck | buffers.terminations | buffers.truncations
        # A dead worker has an error of its own.
        if np.count_nonzero(stuck[envs]) and None not in self.pool.pids:
            env = np.arange(self._size)[envs][stuck[envs]][0]
            raise ResetNeeded(f"environment {env} is not in an episode, and needs a reset")

    def set_actions(self, envs: Any, actions: Any) -> None:
        if self._any_lost or self._never_resets:
            self._check_in_episodes(envs)
        count = self._size if envs is ... else len(envs)
        for it in self._actions:
            it.leaf[envs] = it.checked(actions, envs, count)

    def send_step(self, actions: Any) -> None:
        self.set_actions(..., actions)
        self.send(_core.ENV_STEP)

    def step(self, actions: Any) -> Step:
        self.set_actions(..., actions)
        self.is_drained = False
        try:
            self.pool._core.run(_core.ENV_STEP, None)
        except WorkerError as error:
            self.pool._explain(error)
            self._explain(error)
            raise
        self.is_drained = True
        return self.step_results([])

    def send_call(self, method: str, name: str, *args: Any) -> None:
        raise AttributeError(f"a simulator's environments have no attributes, such as {name!r}")

    def _with_masks(self, infos: dict[str, Array], envs: Any, mask: Array) -> Info:
        batch: Info = {}
        for name, leaf in infos.items():
            values = batch[name] = leaf[envs].copy()
            values[~mask] = 0
            batch[f"_{name}"] = mask.copy()
        return batch

    def _add_final(self, infos: Info, envs: Any) -> None:
        assert self._final
        ended = self.buffers.terminations[envs] | self.buffers.truncations[envs]
        if not (count := np.count_nonzero(ended)):
            return
        last = map_tree(lambda leaf: leaf[envs][ended], self._final[0])
        each = last
        if isinstance(last, dict):
            each = (dict(zip(last, row, strict=True)) for row in zip(*last.values(), strict=True))
        observations = np.full(len(ended), None, object)
        observations[ended] = np.fromiter(each, object, count)
        infos["final_obs"], infos["_final_obs"] = observations, ended
        infos["final_info"] = self._with_masks(self._final[1], envs, ended)
        infos["_final_info"] = ended.copy()

    def _infos_of(self, envs: Any, mask: Array, stepped: bool) -> Info:
        infos = self._with_masks(self._infos, envs, mask)
        if self._final and stepped:
            self._add_final(infos, envs)
        return infos

    def results(self, answers: list[Any], stepped: bool) -> tuple[Any, Info]:
        infos = self._infos_of(..., self._all if stepped else self._reset_mask, stepped)
        return map_tree(self._export, self.buffers.observations), infos

    def step_selected(self, worker: int) -> None:
        self.send(_core.ENV_STEP | _core.ENV_SELECTED, worker)

    def take(self, envs: Array) -> tuple[Any, Info]:
        infos = self._infos_of(envs, self._all[: len(envs)], True)
        return map_tree(lambda leaf: leaf.take(envs, 0), self.buffers.observations), infos

    def _close_environments(self, timeout: float | None) -> None:
        self.send(_core.ENV_CLOSE)
        self.gather(timeout)
