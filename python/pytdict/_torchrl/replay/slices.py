"""TorchRL's slice sampler, which looks for the ends of episodes at every sample, made quicker."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torchrl.data import replay_buffers as theirs


class SliceSampler(theirs.SliceSampler):
    """It draws the same slices. The ring's own sampler would favour long episodes."""

    @classmethod
    def adopt(cls, sampler: Any) -> None:
        if type(sampler) is theirs.SliceSampler and not (sampler.cache_values or sampler.use_gpu):
            sampler.__class__ = cls

    def __reduce_ex__(self, protocol: Any) -> Any:
        return object.__new__, (theirs.SliceSampler,), self.__getstate__()

    def _find_start_stop_traj(
        self, *, trajectory: Any = None, end: Any = None, at_capacity: bool, **where: Any
    ) -> Any:
        marks, cursor = end if trajectory is None else trajectory, where.get("cursor")
        if not (
            isinstance(marks, torch.Tensor)
            and marks.is_cpu
            and marks.ndim == 1
            and len(marks)
            and marks.dtype in (torch.bool, torch.int32, torch.int64)
            and (not at_capacity or type(cursor) is int)
        ):
            return super()._find_start_stop_traj(
                trajectory=trajectory, end=end, at_capacity=at_capacity, **where
            )
        values, size = marks.numpy(), len(marks)
        if trajectory is None:
            is_last = values != 0
        else:
            is_last = np.empty(size, bool)
            np.not_equal(values[:-1], values[1:], out=is_last[:-1])
            is_last[-1] = values[-1] != values[0]
        is_last[cursor if at_capacity else -1] = True
        stops = np.flatnonzero(is_last)
        starts = (np.roll(stops, 1) + 1) % size
        lengths = (stops - starts) % size + 1
        return tuple(map(torch.from_numpy, (starts[:, None], stops[:, None], lengths)))
