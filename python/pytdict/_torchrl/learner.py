"""The learner's side of a collector, which in TorchRL has no need to call its weight schemes.

There the workers read the learner's own tensors. Programs rely on what follows from that.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torchrl.collectors import MultiCollector


class OptimizerSteps:
    """Tells another thread whether any optimizer has stepped while it read some weights."""

    def __init__(self) -> None:
        self._begun = 0
        self._running: set[int] = set()
        self._hooks = (
            register_optimizer_step_pre_hook(self._begin),
            register_optimizer_step_post_hook(self._end),
        )

    def _begin(self, optimizer: Any, *_: Any) -> None:
        if not torch.compiler.is_compiling():  # where a counter would recompile the step
            self._running.add(id(optimizer))
            self._begun += 1

    def _end(self, optimizer: Any, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            self._running.discard(id(optimizer))

    def mark(self) -> int | None:
        """None during a step. Two equal marks had no step between them."""
        begun = self._begun
        return None if self._running else begun

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()


class _Learner(MultiCollector):
    _schemes_on_boards: list[Any]

    def iterator(self) -> Iterator[Any]:
        self._follow_learner()
        for batch in super().iterator():
            yield batch
            del batch  # the next may need its memory
            self._follow_learner()

    def _follow_learner(self) -> None:
        for scheme in self._schemes_on_boards:
            scheme._follow()

    def start(self) -> None:
        self._follow_learner()
        super().start()
        for scheme in self._schemes_on_boards:
            scheme._keep_following()

    def load_state_dict(self, state_dict: Any) -> None:
        super().load_state_dict(state_dict)
        for scheme in self._schemes_on_boards:
            scheme._restore(state_dict)

    def _shutdown_main(self, *args: Any, **kwargs: Any) -> None:
        try:
            super()._shutdown_main(*args, **kwargs)
        finally:
            for scheme in self._schemes_on_boards:
                scheme._release()


@functools.cache
def _with_hooks(kind: type) -> type:
    return type(kind.__name__, (_Learner, kind), {"__module__": kind.__module__})


def attach(collector: Any, scheme: Any) -> None:
    """Have the collector tell the scheme of batches, loads and its end."""
    if not isinstance(collector, _Learner):
        collector._schemes_on_boards = []
        collector.__class__ = _with_hooks(collector.__class__)
    collector._schemes_on_boards.append(scheme)
