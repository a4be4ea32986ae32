"""Views of the shared dict through which a ParallelEnv and its workers exchange tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensordict
import torch

from pytdict._torch.dicts import TensorDict


def is_dense(td: Any) -> bool:
    """Whether it is nothing but plain dicts and tensors."""
    if type(td) not in (tensordict.TensorDict, TensorDict):
        return type(td) is torch.Tensor
    return all(map(is_dense, td.values()))


def _in_our_class(td: Any, device: Any) -> Any:
    if type(td) is torch.Tensor:
        return td
    entries = {key: _in_our_class(value, device) for key, value in td.items()}
    return TensorDict(entries, td.batch_size, device=device)


class Buffers:
    """For one environment or all. Nothing here may reach the user without a clone().

    - `root`: a step's input, which is the caller's action and state, and the latest observation.
    - `root_and_masks`: the same, with the "_reset" entries.
    - `next`: a step's output.
    - `observed`, `next_observed`: the entries that both have, in `root` and in `next`.
    """

    def __init__(self, shared: Any, reset_keys: Sequence[Any], device: Any) -> None:
        if is_dense(shared):
            shared = _in_our_class(shared, device)
        self.root_and_masks = shared.exclude("next")
        self.root = self.root_and_masks.exclude(*reset_keys)
        self.next = shared.get("next")
        # A lazy stack lists only the keys that all its members have, so ask it to leave keys out.
        rewards = [key for key in self.next.keys(True, True) if key not in self.root.keys(True)]
        inputs = [key for key in self.root.keys(True, True) if key not in self.next.keys(True)]
        self.observed = self.root.exclude(*inputs)
        self.next_observed = self.next.exclude(*rewards)
        if is_dense(shared):
            self.observed.filter_empty_()
            self.next_observed.filter_empty_()
