"""Stable-Baselines3's VecEnv interface, over our workers or over its own."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from stable_baselines3.common import vec_env
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from pytdict import _core
from pytdict._errors import WorkerError
from pytdict._sb3.forking import may_fork
from pytdict._sb3.instances import Meta
from pytdict._sb3.worker import Worker
from pytdict._sb3.workers import Workers
from pytdict._vector.group import EnvMaker
from pytdict._vector.seeds import Seeds


class SubprocVecEnv(vec_env.SubprocVecEnv, metaclass=Meta):
    """Steps each environment in a forked process, and passes the results in shared memory.

    Stable-Baselines3's own code runs instead if `start_method` is "spawn" or "forkserver", or if
    there are more than 1,024 environments. So it does by default if this process has started CUDA,
    has imported JAX or TensorFlow, or has a module that holds a random generator that may be
    unseeded. `uses_pool` tells which it is.

    >>> import gymnasium
    >>> envs = SubprocVecEnv([lambda: gymnasium.make("CartPole-v1")] * 2, start_method="fork")
    >>> envs.reset().shape
    (2, 4)
    >>> observations, rewards, dones, infos = envs.step(np.array([0, 1]))
    >>> rewards
    array([1., 1.])
    >>> envs.close()
    """

    __module__ = "pytdict.sb3"
    _workers: Workers | None = None

    def __init__(self, env_fns: Sequence[EnvMaker], start_method: str | None = None) -> None:
        if not (may_fork(start_method) and 0 < len(env_fns) <= _core.MAX_WORKERS):
            super().__init__(env_fns, start_method)
            return
        self.waiting = self.closed = False
        self._workers = Workers(list(env_fns), Seeds(start_method))
        try:
            vec_env.VecEnv.__init__(self, len(env_fns), *self._workers.spaces)
        except BaseException:
            self.close()
            raise

    @property
    def uses_pool(self) -> bool:
        """False if Stable-Baselines3's own code runs the environments."""
        return self._workers is not None

    def reset(self) -> Any:
        """Reset every environment, and return the observations. A step under way is dropped."""
        if not self._workers:
            return super().reset()
        self.waiting = False
        observations, *_, self.reset_infos = self._workers.reset(self._seeds, self._options)
        self._reset_seeds()
        self._reset_options()
        return observations

    def step_async(self, actions: Any) -> None:
        """Start a step in every environment. Call step_wait() next."""
        if not self._workers:
            super().step_async(actions)
            return
        if self.waiting:
            raise RuntimeError("a step is under way; call step_wait() or reset() first")
        self._workers.start_step(actions)
        self.waiting = True

    def step_wait(self) -> Any:
        """Return the observations, rewards, dones and infos that step_async() led to."""
        if not self._workers:
            return super().step_wait()
        if not self.waiting:
            raise RuntimeError("step_wait() needs a step_async() before it")
        self.waiting = False
        observations, rewards, dones, infos, reset_infos = self._workers.finish_step()
        if any(dones):
            each = zip(dones, reset_infos, self.reset_infos, strict=True)
            self.reset_infos = tuple([new if done else old for done, new, old in each])
        return observations, np.array(rewards), np.array(dones), infos

    def _call(self, indices: VecEnvIndices, *command: Any) -> list[Any]:
        assert self._workers
        if self.waiting:
            self._workers.keep_step()
        return self._workers.call(self._get_indices(indices), *command)

    def get_images(self) -> Any:
        """What each environment's render() returns, if the render mode is "rgb_array"."""
        if not self._workers:
            return super().get_images()
        if self.render_mode != "rgb_array":
            warnings.warn(
                f"The render mode is {self.render_mode}, and only `rgb_array` gives images.",
                stacklevel=2,
            )
            return [None] * self.num_envs
        return self._call(None, Worker.render)

    def has_attr(self, attr_name: str) -> Any:
        """Whether every environment, or one of its wrappers, has the attribute."""
        if not self._workers:
            return super().has_attr(attr_name)
        return all(self._call(None, Worker.has_attr, attr_name))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> Any:
        """A list of those environments' attributes."""
        if not self._workers:
            return super().get_attr(attr_name, indices)
        return self._call(indices, Worker.get_attr, attr_name)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        """Set an attribute on the outermost wrapper of those environments."""
        if not self._workers:
            super().set_attr(attr_name, value, indices)
            return
        self._call(indices, Worker.set_attr, attr_name, value)

    def env_method(
        self,
        method_name: str,
        *method_args: Any,
        indices: VecEnvIndices = None,
        **method_kwargs: Any,
    ) -> Any:
        """Call a method of those environments, and return a list of the results."""
        if not self._workers:
            return super().env_method(method_name, *method_args, indices=indices, **method_kwargs)
        return self._call(indices, Worker.call, method_name, method_args, method_kwargs)

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> Any:
        """For each of those environments, whether it has such a wrapper."""
        if not self._workers:
            return super().env_is_wrapped(wrapper_class, indices)
        return self._call(indices, Worker.is_wrapped, wrapper_class)

    def close(self) -> None:
        """Close the environments, and end the workers."""
        if not self._workers:
            super().close()
        elif not self.closed:
            self.closed = True
            with contextlib.closing(self._workers), contextlib.suppress(WorkerError):
                if self.waiting:
                    self.waiting = False
                    self._workers.keep_step()
