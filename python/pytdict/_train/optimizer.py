"""SGD, Adam and AdamW over a dict of parameters, with the hook that surrounds them."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, NamedTuple

from pytdict import _core
from pytdict._backend.arrays import NUMPY, Backend
from pytdict._base.choices import number_of
from pytdict._device.places import PathLike
from pytdict._dict.classes import TensorDict
from pytdict._distributed.communicator import Communicator, collective, communicator_for
from pytdict._interop import convert
from pytdict._interop.tracking import TrackedDict
from pytdict._stored_names import keep_stored_name

Algorithm = Literal["sgd", "adam", "adamw"]
Scaling = Literal["static", "dynamic"] | None
Outcome = Literal["accumulated", "updated", "skipped"]

# By their values in C.
_ALGORITHMS = ("sgd", "adam", "adamw")  # from 1
_SCALINGS = (None, "static", "dynamic")
_OUTCOMES: dict[int, Outcome] = {1: "accumulated", 2: "updated", 3: "skipped"}
_NEVER = 2**63 - 1


@keep_stored_name
class StepInfo(NamedTuple):
    """What Optimizer.step() did.

    `outcome` is "updated", "accumulated" if the update waits for more gradients, or "skipped" after
    an overflow. `norm` is that of the update's gradients, unscaled and before clipping, or None.
    """

    outcome: Outcome
    norm: float | None


class Optimizer:
    """SGD, Adam or AdamW over a dict of float32 parameters on the host, updated in place.

    The caller computes the gradients, and passes them to step(). `lr`, `weight_decay`, `momentum`,
    `dampening`, `nesterov`, `betas` and `eps` are as in torch.optim. The other options are:

    - `max_norm`: clip the gradients, as clip_grad_norm_() does.
    - `interval`: accumulate so many iterations for each update. If there are `iterations` in all,
      the last update may have fewer.
    - `frozen`: maps a part of a dotted key to the iteration from which such parameters train, or to
      inf.
    - `scaling`: "static" or "dynamic" loss scaling, from `scale`. `growth_factor`, `backoff_factor`
      and `growth_interval` are as in GradScaler, and `min_scale` is the floor.
    - `rounded`: a dict like the parameters, in float32, float16 or bfloat16 and on any device, that
      gets a copy of them after each update.

    >>> parameters = TensorDict({"w": np.ones(2, np.float32)})
    >>> Optimizer(parameters, "sgd", lr=0.5).step({"w": np.array([1, 2], np.float32)}).outcome
    'updated'
    >>> parameters["w"].tolist()
    [0.5, 0.0]
    """

    _backend: ClassVar[Backend] = NUMPY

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
        self._result_backend = convert.backend_of(parameters, self._backend)
        self._parameters = TrackedDict(parameters, self._result_backend)
        self._rounded = None if rounded is None else TrackedDict(rounded, self._result_backend)
        which = 1 + number_of("algorithm", algorithm, _ALGORITHMS)
        kind = number_of("scaling", scaling, _SCALINGS)
        beta1, beta2 = betas
        self._core = _core.Optimizer(
            self._parameters.handle(),
            self._rounded.handle() if self._rounded else None,
            tuple((part, _NEVER if at == math.inf else at) for part, at in (frozen or {}).items()),
            (which, lr, weight_decay, momentum, dampening, nesterov, beta1, beta2, eps),
            (max_norm or 0, interval or 0, iterations or 0),
            (kind, scale or 0, growth_factor, backoff_factor, growth_interval, min_scale),
        )

    def _current_core(self) -> _core.Optimizer:
        """The library's optimizer, once it knows where the leaves are now."""
        for it in filter(None, (self._parameters, self._rounded)):
            it.handle()
        return self._core

    def _after_write(self) -> None:
        """Bump the versions, so that autograd refuses a graph built on the old values."""
        for it in filter(None, (self._parameters, self._rounded)):
            it.after_write()

    @property
    def parameters(self) -> Any:
        """The dict that is being trained."""
        return self._parameters.td

    @property
    def iteration(self) -> int:
        """The number of the next iteration, counting from 0."""
        return self._core.numbers()[0]

    @property
    def lr(self) -> float:
        """The learning rate. Set it between steps to follow a schedule."""
        return self._core.numbers()[1]

    @lr.setter
    def lr(self, value: float) -> None:
        self._core.set_lr(value)

    @property
    def scale(self) -> float:
        """The present loss scale, which is 1 without scaling."""
        return self._core.numbers()[2]

    @property
    def loss_factor(self) -> float:
        """What to multiply the next loss by: the scale, over the iterations in this update."""
        return self._core.numbers()[3]

    def step(self, gradients: Any, *, comm: Any = None) -> StepInfo:
        """Take one iteration's gradients, and update the parameters if an update is due.

        `gradients` has the parameters' keys. If it has one more batch dim, each row is a worker's
        gradient. With `comm`, a Communicator or one of mpi4py's, all its ranks step on their mean
        gradient.
        """
        if comm is None:
            return self._step(gradients, None)
        return collective(lambda ranks: self._step(gradients, ranks))(communicator_for(comm))

    def _step(self, gradients: Any, ranks: Communicator | None) -> StepInfo:
        td, core = convert.source(gradients, self._result_backend), self._current_core()
        outcome, norm = ranks._core.step(core, td) if ranks else core.step(td)
        if _OUTCOMES[outcome] == "updated":
            self._after_write()
        return StepInfo(_OUTCOMES[outcome], None if norm < 0 else norm)

    def state_dict(self) -> Any:
        """A dict of the parameters, moments, counters and options, to resume a run from.

        It aliases the parameters, so clone() it to keep it.
        """
        state = self._state()
        if isinstance(self._parameters.td, _core.Dict):
            return convert.for_caller(state, self._result_backend)
        # Only the caller's own tensors follow their memory.
        result = convert.torch_layer().from_handle(state)
        with result.unlock_():
            result["parameters"] = convert.torch_layer().detached(self._parameters.td)
        return result

    def _state(self) -> Any:
        return self._current_core().state()

    def load_state_dict(self, state: Any) -> None:
        """Copy in what state_dict() gave. A state that does not fit changes nothing.

        The parameters and options are restored too, except an `interval` or `iterations` that this
        optimizer was given.
        """
        self._current_core().load(convert.source(state, self._result_backend))
        self._after_write()

    def save(self, path: PathLike) -> None:
        """Write state_dict() to a file: a .tdict file, unless the path names another format."""
        name: Any = _core.format_for_path(os.fsencode(path)) or "native"
        self._state().save(path, format=name)

    def load_(self, path: PathLike) -> None:
        """Go on from what save() wrote, as load_state_dict() does."""
        self.load_state_dict(TensorDict.open(path))
