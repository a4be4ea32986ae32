"""The CPU optimizer of a torch.nn.Module, wherever that computes."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from pytdict import _core
from pytdict._device.places import place, place_on
from pytdict._distributed.communicator import Communicator
from pytdict._interop import convert
from pytdict._train.optimizer import Algorithm, Optimizer, StepInfo


class ModuleOptimizer(Optimizer):
    """An Optimizer for a torch.nn.Module, which runs on the CPU wherever the module is.

    It trains the parameters that require grad now, under their dotted names. If all are contiguous
    float32 on the CPU, they are updated where they are. Otherwise they get float32 master copies,
    which pick up any write to the weights before each update. The options are Optimizer's.

    >>> model = torch.nn.Linear(3, 1)
    >>> optimizer = ModuleOptimizer(model, "sgd", lr=0.1)
    >>> model(torch.ones(3)).sum().backward()
    >>> optimizer.step().outcome
    'updated'
    """

    def __init__(
        self, module: torch.nn.Module, algorithm: Algorithm = "adamw", **options: Any
    ) -> None:
        self._weights = {name: p for name, p in module.named_parameters() if p.requires_grad}
        if not self._weights:
            raise ValueError("the module has no parameters that require grad")
        self._module = module
        weights = convert.dict_of(self._weights, self._backend)
        self._has_masters = not all(
            w.is_cpu and w.dtype == torch.float32 and w.is_contiguous() for w in weights.values()
        )
        if self._has_masters:
            masters = self._masters_of(weights)
            super().__init__(masters, algorithm, rounded=weights, **options)
        else:
            super().__init__(weights, algorithm, **options)
        self._layouts: list[Any] = []
        self._remembered: Any = None  # the weights as the masters know them, on the host
        self._downloaded: Any = None  # room for those on a GPU
        self._after_write()

    @property
    def parameters(self) -> Any:
        """A dict of the master copies, or of the weights if they need none."""
        return self._parameters.td.detach()

    def _masters_of(self, weights: Any) -> Any:
        masters = weights.apply(lambda p: torch.empty(p.shape, dtype=torch.float32, device="cpu"))
        if any(p.is_cuda for p in self._weights.values()):
            masters = masters.pin_memory()
        return masters.copy_(weights.detach())

    def _find_layouts(self) -> list[Any]:
        return [(p.data_ptr(), p.dtype, p.stride()) for p in self._weights.values()]

    def _after_write(self) -> None:
        super()._after_write()
        if self._has_masters:
            self._remember_weights()

    def _remember_weights(self) -> None:
        """A write through `.data` or NumPy raises no version, so only a copy can show it."""
        assert self._rounded
        weights, layouts = self._rounded.handle(), self._find_layouts()
        if layouts == self._layouts:
            self._remembered._write_all(weights)
            return
        on_gpu = any(p.is_cuda for p in self._weights.values())
        where = place(_core.PINNED) if on_gpu else place_on("cpu")
        self._remembered = weights._clone(where)
        self._downloaded = self._remembered._clone(where) if on_gpu else None
        self._layouts = layouts

    def _adopt_writes(self) -> None:
        """Catch the masters up with the weights. Unchanged elements keep their low bits."""
        assert self._rounded
        if self._find_layouts() != self._layouts:
            for name, p in self._weights.items():
                _adopt_changes(self._parameters.td[name], p.detach().cpu())
            self._remember_weights()
            return
        weights = self._rounded.handle()
        if self._downloaded is not None:
            self._downloaded._write_all(weights)
            weights = self._downloaded
        for name in self._weights:
            now, before = _bits_of(weights, name), _bits_of(self._remembered, name)
            if (changed := np.flatnonzero(now != before)).size:
                before.reshape(-1)[changed] = bits = now.reshape(-1)[changed]
                values = torch.from_numpy(bits).view(self._weights[name].dtype)
                self._parameters.td[name].view(-1)[torch.from_numpy(changed)] = values.float()

    def _follow_module(self, to_step: bool = False) -> None:
        present = dict(self._module.named_parameters())
        for name, p in self._weights.items():
            if present.get(name) is not p:
                raise RuntimeError(f"the module's {name!r} has been replaced; make a new optimizer")
        if to_step and len(present) > len(self._weights):
            self._refuse_new_parameters(present)
        if self._has_masters and (not to_step or self._core.numbers()[4]):
            self._adopt_writes()

    def _refuse_new_parameters(self, present: dict[str, Any]) -> None:
        for name, p in present.items():
            if p.requires_grad and name not in self._weights:
                raise RuntimeError(
                    f"{name!r} requires grad, but did not when the optimizer was made; "
                    "make a new one, or thaw parameters with frozen={pattern: iteration}"
                )

    def step(self, gradients: Any = None, *, comm: Any = None) -> StepInfo:
        """Take each parameter's `grad` and set it to None, then go on as Optimizer.step()."""
        return super().step(gradients, comm=comm)

    def _step(self, gradients: Any, ranks: Communicator | None) -> StepInfo:
        self._follow_module(to_step=True)
        taken = self._weights if gradients is None else {}
        if gradients is None:
            gradients = {name: _dense(p.grad) for name, p in taken.items() if p.grad is not None}
        info = super()._step(gradients, ranks)
        for p in taken.values():
            p.grad = None
        return info

    def zero_grad(self) -> None:
        """Set each `grad` to None. It is needed only to discard gradients without a step."""
        for p in self._weights.values():
            p.grad = None

    def _state(self) -> Any:
        self._follow_module()
        return super()._state()

    def load_state_dict(self, state: Any) -> None:
        """Copy in what state_dict() gave, which restores the module's weights too."""
        self._follow_module()
        super().load_state_dict(state)


def _dense(gradient: torch.Tensor) -> torch.Tensor:
    return (gradient.to_dense() if gradient.is_sparse else gradient).detach()


def _bits_of(weights: Any, name: str) -> Any:
    array = np.asarray(weights._get_tensor(name))
    return array.view(f"i{array.itemsize}")


def _adopt_changes(master: torch.Tensor, weight: torch.Tensor) -> None:
    """For a weight that may have another dtype. Elements that still round to it stay."""
    master.copy_(torch.where(master.to(weight.dtype) == weight, master, weight))
