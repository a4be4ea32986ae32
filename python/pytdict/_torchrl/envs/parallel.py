"""The class. It inherits TorchRL's handling of every case, and has fast paths for dense data."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torchrl
from torchrl import envs
from torchrl.envs.batched_envs import _check_start, _PEnvMeta
from torchrl.envs.utils import _aggregate_end_of_traj

from pytdict import _core
from pytdict._base.instances import LikeTheirs
from pytdict._torchrl.envs.buffers import Buffers, is_dense
from pytdict._torchrl.envs.forking import is_due_to_fork, obstacle_to_pool
from pytdict._torchrl.envs.group import START, START_IF_SAFE, STEP, GroupConfig
from pytdict._torchrl.envs.workers import Channel, Workers
from pytdict._vector.seeds import Seeds

# TorchRL has its check that a view's parent is open only as a decorator.
_check_view = _check_start(lambda env: None)


class _Meta(LikeTheirs, _PEnvMeta):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        # TorchRL then makes a SerialEnv, which does not know this keyword.
        if kwargs.get("serial_for_single") and (args[0] if args else kwargs["num_workers"]) == 1:
            kwargs.pop("processes", None)
        return super().__call__(*args, **kwargs)


class ParallelEnv(envs.ParallelEnv, metaclass=_Meta):
    """TorchRL's ParallelEnv, in forked workers that may have several environments each.

    It takes TorchRL's arguments, so `num_workers` is the number of environments. It has one more:

    - `processes`: the most workers. By default, environments made only of Gymnasium's, ALE's and
      TorchRL's classes share a worker for each CPU, and any others have a worker each.

    Environments that a fork would break, such as those on a GPU, run in TorchRL's own processes.

    >>> from functools import partial
    >>> from torchrl.envs import GymEnv
    >>> env = ParallelEnv(4, partial(GymEnv, "Pendulum-v1"))
    >>> env.rollout(10).shape
    torch.Size([4, 10])
    >>> env.close()
    """

    __module__ = "pytdict.torchrl"
    _pool: Workers | None = None
    # Of all the environments, if there is a pool and every entry is a plain tensor.
    _dense: Buffers | None = None

    def __init__(
        self,
        num_workers: int,
        create_env_fn: Callable[..., Any] | Sequence[Callable[..., Any]],
        *,
        processes: int | None = None,
        **kwargs: Any,
    ) -> None:
        if processes is not None and operator.index(processes) < 1:
            raise ValueError(f"processes must be at least 1, not {processes}")
        self._processes = processes
        super().__init__(num_workers, create_env_fn, **kwargs)

    # Starting and closing

    def _create_td(self) -> None:
        with torch.inference_mode(False):  # or the buffers could be written only in that mode
            super()._create_td()

    def _require_process_each(self, reason: str) -> None:
        if self._processes is not None and self._processes < self.num_workers:
            raise ValueError(
                f"each environment needs its own process because {reason}, "
                f"so processes cannot be {self._processes}"
            )

    def _make_pool(self) -> Workers:
        makers = zip(self.create_env_fn, self.create_env_kwargs, strict=True)
        config = GroupConfig(
            [partial(make, **kwargs) for make, kwargs in makers],
            self.shared_tensordicts if self._use_buffers else None,
            self.reset_keys,
            self._non_tensor_keys if self._use_buffers else (),
            Seeds(self._mp_start_method),
        )
        limits = self.shutdown_timeout, torchrl._utils.BATCHED_PIPE_TIMEOUT
        cpus = min(len(os.sched_getaffinity(0)), _core.cpu_quota())
        pool = Workers(config, int(min(self._processes or cpus, self.num_workers)), *limits)
        if not pool.start(START if self._processes else START_IF_SAFE):
            pool = Workers(config, self.num_workers, *limits)
            pool.start(START)
        return pool

    def _start_workers(self) -> None:
        if not (obstacle := obstacle_to_pool(self)):
            try:
                self._use(self._make_pool())
                return
            except Exception as error:
                if not is_due_to_fork(error):
                    raise
                obstacle = "the environments use a GPU"
        self._require_process_each(obstacle)
        super()._start_workers()

    def _use(self, pool: Workers) -> None:
        self._pool, numbers = pool, range(self.num_workers)
        self.parent_channels = [Channel(pool, env) for env in numbers]
        self._workers, self._events = self.parent_channels, [None] * self.num_workers
        self.event = None
        if self._use_buffers and not self._non_tensor_keys:
            self._view_buffers()
        # As TorchRL does, and its close() undoes.
        if self.num_threads is None:
            self.num_threads: int = max(1, torch.get_num_threads() - self.num_workers)
        torch.set_num_threads(self.num_threads)
        self.is_closed = False
        self.set_spec_lock_()

    def _view_buffers(self) -> None:
        if is_dense(shared := self.shared_tensordict_parent):
            self._dense = dense = Buffers(shared, self.reset_keys, shared.device)
            self._inputs = [(key, dense.root[key]) for key in self._env_input_keys]

    def _shutdown_workers(self) -> None:
        if not self._pool:
            super()._shutdown_workers()
            return
        self._pool.close()
        self._pool = self._dense = None
        self._inputs, self._events = [], []
        del self.parent_channels, self._workers
        if self._use_buffers:
            del self.shared_tensordicts, self.shared_tensordict_parent
            del self._shared_tensordict_parent_next, self._shared_tensordict_parent_root

    def _wait_for_workers(self, workers_range: Any) -> None:
        if self._pool:
            self._pool.deliver()
        else:
            super()._wait_for_workers(workers_range)

    def _prepare(self) -> Buffers | None:
        """Have the workers started and idle. Returns the buffers if the fast paths apply."""
        if not self._owns_workers:
            _check_view(self)
        elif self.is_closed:
            self.start()
        if self._pool:
            self._pool.drain()
        return self._dense if self._owns_workers else None

    def _pass_non_tensors(self, tensordict: Any) -> None:
        """TorchRL's own messages lose them in a reset, and in a partial step."""
        if self._pool and self._use_buffers and self._non_tensor_keys:
            rows = [None] * self.num_workers
            if tensordict is not None:
                rows = tensordict.select(*self._non_tensor_keys, strict=False).unbind(0)
            for channel, row in zip(self.parent_channels, rows, strict=True):
                channel.non_tensors = None if row is None or row.is_empty() else row

    def _copy_out(self, td: Any) -> Any:
        td, device = td.clone(), self.device
        if td.device == device:
            return td
        return td.clear_device_() if device is None else td.to(device)

    # Stepping

    def _step(self, tensordict: Any) -> Any:
        dense = self._prepare()
        if not dense or not _is_plain_step(tensordict, dense):
            self._pass_non_tensors(tensordict)
            return super()._step(tensordict)
        assert self._pool
        for key, leaf in self._inputs:
            if (value := tensordict.get(key, None)) is not None:
                leaf.copy_(value.detach() if value.requires_grad else value)
        self._pool.run(STEP)
        dense.observed.update_(dense.next_observed)
        return self._copy_out(dense.next)

    def _step_proc_data(self, next_tensordict_out: Any) -> Any:
        if self._dense and not self.run_type_checks:
            return next_tensordict_out  # a copy of the buffers has the specs' keys and shapes
        return super()._step_proc_data(next_tensordict_out)

    def step_and_maybe_reset(self, tensordict: Any) -> tuple[Any, Any]:
        """Step, and reset the environments that are done, as SerialEnv does."""
        if self.is_closed:
            self._prepare()
        kind = envs.EnvBase if self._pool else envs.ParallelEnv
        return kind.step_and_maybe_reset(self, tensordict)  # type: ignore[no-any-return]

    # Resetting

    def _reset(self, tensordict: Any, **kwargs: Any) -> Any:
        dense = self._prepare()
        if not self._pool:
            return super()._reset(tensordict, **kwargs)
        each = kwargs.pop("list_of_kwargs", [{}] * self.num_workers)
        each = [own | kwargs for own in each]
        given = {} if tensordict is None or not dense else _fitting(tensordict, dense)
        if not dense or given is None:
            self._pass_non_tensors(tensordict)
            return super()._reset(tensordict, list_of_kwargs=each)
        for key, value in given.items():
            dense.root_and_masks[key].copy_(value.detach())
        for env in self._to_reset(tensordict):
            self.parent_channels[env].send(("reset", (list(given), each[env])))
        self._pool.deliver()
        return self._copy_out(dense.observed.select(*self._selected_reset_keys_filt))

    def _to_reset(self, tensordict: Any) -> Sequence[int]:
        if tensordict is None:
            return range(self.num_workers)
        if (mask := tensordict.get("_reset", None)) is None:
            mask = _aggregate_end_of_traj(tensordict, reset_keys=self.reset_keys)
        rows = mask.reshape(self.num_workers, -1).any(1).tolist()
        return [env for env, is_set in enumerate(rows) if is_set]

    def load_state_dict(self, state_dict: Mapping[str, Any], **kwargs: Any) -> None:
        """Load what state_dict() gave, or one environment's state into all."""
        self._prepare()
        if not self._pool:
            super().load_state_dict(state_dict, **kwargs)
            return
        for env, channel in enumerate(self.parent_channels):
            own = state_dict[f"worker{env}"] if "worker0" in state_dict else state_dict
            channel.send(("load_state_dict", (own, kwargs)))
        self._pool.deliver()


def _is_plain_step(tensordict: Any, dense: Buffers) -> bool:
    """False if it leaves environments out, or presets some of their output."""
    if (mask := tensordict.get("_step", None)) is not None and not mask.all():
        return False
    preset = tensordict.get("next", None)
    return preset is None or set(preset.keys()).isdisjoint(dense.next.keys())


def _fitting(tensordict: Any, dense: Buffers) -> dict[Any, Any] | None:
    """The entries of a reset's input that the buffers have, or None if a shape differs."""
    found = {}
    for key in tensordict.keys(True, True):
        if (leaf := dense.root_and_masks.get(key, None)) is not None:
            found[key] = tensordict.get(key)
            if found[key].shape != leaf.shape:
                return None
    return found
