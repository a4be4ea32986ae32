"""SGD, Adam and AdamW over a dict of parameters, with the hook that surrounds them."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, NamedTuple

from pytdict import _core
from pytdict._backend.arrays import NUMPY, Leaves
from pytdict._device.places import PathLike
from pytdict._dict.classes import TensorDict
from pytdict._distributed.communicator import Communicator, collective, communicator_for
from pytdict._interop import convert
from pytdict._interop.tracking import Followed
from pytdict._stored_names import keep_stored_name

Algorithm = Literal["sgd", "adam", "adamw"]
Scaling = Literal["static", "dynamic"] | None
Outcome = Literal["accumulated", "updated", "skipped"]

# By their values in C.
_ALGORITHMS = {"sgd": 1, "adam": 2, "adamw": 3}
_SCALINGS = {None: 0, "static": 1, "dynamic": 2}
_OUTCOMES: dict[int, Outcome] = {1: "accumulated", 2: "updated", 3: "skipped"}
_NEVER = 2**63 - 1


@keep_stored_name
class StepInfo(NamedTuple):
    outcome: Outcome
    norm: float | None
    """Of an update's gradients: unscaled, and before clipping."""


def _choose(name: str, value: Any, choices: Mapping[Any, int]) -> int:
    if value not in choices:
        raise ValueError(f"{name} is one of {', '.join(map(repr, choices))}, not {value!r}")
    return choices[value]


class Optimizer:
    """Updates float32 host `parameters` in place, from gradients that the caller gives.

    The options are those of torch.optim, clip_grad_norm_ and GradScaler, and these:
    `interval` iterations make one update, and the last window of `iterations` may be shorter.
    `frozen` maps a part of a dotted key to the iteration at which such parameters thaw, or to inf.
    `rounded` is a dict like the parameters, on any device, that is given them after each update.
    """

    _leaves: ClassVar[Leaves] = NUMPY

    def __init__(
        self,
        parameters: Any,
        algorithm: Algorithm = "adamw",
        *,
        lr: float = 1e-3,
        weight_decay: float | None = None,
        momentum: float = 0,
        dampening: float = 0,
        nesterov: bool = False,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        max_norm: float | None = None,
        interval: int | None = None,
        iterations: int | None = None,
        frozen: Mapping[str, float] | None = None,
        scaling: Scaling = None,
        scale: float | None = None,
        growth_factor: float = 2,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        min_scale: float = 1,
        rounded: Any = None,
    ) -> None:
        if interval == 0:
            raise ValueError("interval is 0; it must be 1 or more")
        if weight_decay is None:
            weight_decay = 0.01 if algorithm == "adamw" else 0
        if scale is not None and scaling is None:
            scaling = "static"
        self._gives = convert.leaves_of(parameters, self._leaves)
        self._parameters = Followed(parameters, self._gives)
        self._rounded = None if rounded is None else Followed(rounded, self._gives)
        which = _choose("algorithm", algorithm, _ALGORITHMS)
        kind = _choose("scaling", scaling, _SCALINGS)
        beta1, beta2 = betas
        self._core = _core.Optimizer(
            self._parameters.handle(),
            self._rounded.handle() if self._rounded else None,
            tuple((part, _NEVER if at == math.inf else at) for part, at in (frozen or {}).items()),
            (which, lr, weight_decay, momentum, dampening, nesterov, beta1, beta2, eps),
            (max_norm or 0, interval or 0, iterations or 0),
            (kind, scale or 0, growth_factor, backoff_factor, growth_interval, min_scale),
        )

    def _followed(self) -> _core.Optimizer:
        """The library's optimizer, once it knows where the leaves are now."""
        for it in filter(None, (self._parameters, self._rounded)):
            it.handle()
        return self._core

    def _note_writes(self) -> None:
        """Autograd then refuses a graph that was built on the old values."""
        for it in filter(None, (self._parameters, self._rounded)):
            it.note_writes()

    @property
    def parameters(self) -> Any:
        return self._parameters.td

    @property
    def iteration(self) -> int:
        """The number of the coming one, from 0."""
        return self._core.numbers()[0]

    @property
    def lr(self) -> float:
        return self._core.numbers()[1]

    @lr.setter
    def lr(self, value: float) -> None:
        self._core.set_lr(value)

    @property
    def scale(self) -> float:
        return self._core.numbers()[2]

    @property
    def loss_factor(self) -> float:
        """What to multiply the coming loss by: the scale, over the length of its window."""
        return self._core.numbers()[3]

    def step(self, gradients: Any, *, comm: Any = None) -> StepInfo:
        """One iteration. With one more batch dim than the parameters, each row is a worker's.

        With `comm`, a Communicator or one of mpi4py's, all its ranks step on their mean gradient.
        """
        if comm is None:
            return self._step(gradients, None)
        return collective(lambda ranks: self._step(gradients, ranks))(communicator_for(comm))

    def _step(self, gradients: Any, ranks: Communicator | None) -> StepInfo:
        td, core = convert.source(gradients, self._gives), self._followed()
        outcome, norm = ranks._core.step(core, td) if ranks else core.step(td)
        if _OUTCOMES[outcome] == "updated":
            self._note_writes()
        return StepInfo(_OUTCOMES[outcome], None if norm < 0 else norm)

    def state_dict(self) -> Any:
        """All that a run needs to go on. It aliases the parameters: clone() it to keep it."""
        state = self._state()
        if isinstance(self._parameters.td, _core.Dict):
            return convert.for_caller(state, self._gives)
        # Only the caller's own tensors follow their memory.
        result = convert.torch_handles().from_handle(state)
        with result.unlock_():
            result["parameters"] = convert.torch_handles().detached(self._parameters.td)
        return result

    def _state(self) -> Any:
        return self._followed().state()

    def load_state_dict(self, state: Any) -> None:
        """Copy it in, the parameters and options too. One that does not fit changes nothing.

        An `interval` or `iterations` that this optimizer was given stays.
        """
        self._followed().load(convert.source(state, self._gives))
        self._note_writes()

    def save(self, path: PathLike) -> None:
        """Write state_dict() safely: as a native file, unless the path names another format."""
        name: Any = _core.format_for_path(os.fsencode(path)) or "native"
        self._state().save(path, format=name)

    def load_(self, path: PathLike) -> None:
        """Go on from what save() wrote, as load_state_dict() does."""
        self.load_state_dict(TensorDict.open(path))
