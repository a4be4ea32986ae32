"""The tensors that an EmbeddingBag shows as its `weight`, which must stay the table's rows."""

from __future__ import annotations

import copy
from typing import Any, Self

import torch

from pytdict._backend.read_only import ReadOnlyTensor
from pytdict._stored_names import keep_stored_name

_DATA: Any = torch.Tensor.data
_GRAD: Any = torch.Tensor.grad


class _Rows(torch.Tensor):
    """Assigning to the `data` of a table's rows copies, or they would leave the table behind."""

    __torch_function__ = torch.nn.Parameter.__torch_function__
    _is_table = False  # as it is for the tensors that are made from it

    def _set_data(self, values: Any) -> None:
        if not self._is_table:
            _DATA.__set__(self, values)
        elif (values.shape, values.dtype) == (self.shape, self.dtype):
            self.data.copy_(values.detach())
        else:
            raise RuntimeError(
                f"weight.data was given shape {list(values.shape)} of {values.dtype}, "
                f"and the table has {list(self.shape)} of {self.dtype}"
            )

    data = property(_DATA.__get__, _set_data)

    def set_(self, source: Any = None, *layout: Any, **keywords: Any) -> Any:
        if not self._is_table:
            return super().set_(*(() if source is None else (source,)), *layout, **keywords)
        if layout or keywords or not isinstance(source, torch.Tensor):
            raise RuntimeError("weight is the table, so set_() takes only a tensor, to copy from")
        self._set_data(source)
        return self

    def detach(self) -> Any:
        """Of the same class, which nn.Parameter() insists on."""
        return super().detach().as_subclass(type(self))


@keep_stored_name
class _HostGradient(torch.Tensor):
    """The gradient of a table on the host, in a model on a GPU.

    GradScaler and the fused optimizers copy the loss scale to the host, and use it without waiting.
    """

    _gpu: Any

    @staticmethod
    def mark(gradient: Any, gpu: Any) -> Any:
        gradient.__class__, gradient._gpu = _HostGradient, gpu
        return gradient

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name.startswith(("_amp_", "_fused_")):
            lists = (it for it in args if isinstance(it, list | tuple))
            for gpu in {it._gpu for given in lists for it in given if isinstance(it, cls)}:
                torch.cuda.synchronize(gpu)
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
        return cls.mark(result, args[0]._gpu) if name == "_values" else result


class Weight(_Rows, torch.nn.Parameter):
    _gpu: Any = None  # that its cache is on

    def _get_grad(self) -> Any:
        gradient = _GRAD.__get__(self)
        is_plain = gradient is None or self._gpu is None
        return gradient if is_plain else _HostGradient.mark(gradient, self._gpu)

    grad = property(_get_grad, _GRAD.__set__, _GRAD.__delete__)

    @staticmethod
    def adopt(parameter: Any) -> Any:
        if not isinstance(parameter, ReadOnlyTensor):
            parameter.__class__, parameter._is_table = Weight, True
        return parameter

    def __repr__(self) -> str:
        return repr(torch.nn.Parameter(self.data, self.requires_grad))


def move_parameter(weight: Any, rows: Any) -> None:
    """It stays the object that optimizers have."""
    gradient, weight.grad = weight.grad, None
    _DATA.__set__(weight, rows)
    weight.grad = None if gradient is None else gradient.to(rows.device)


class _LikeAnyTensor(type(torch.Tensor)):  # type: ignore[misc]
    """torch.testing compares two tensors only if one is an instance of the other's class."""

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, torch.Tensor)


class FusedWeight(_Rows, metaclass=_LikeAnyTensor):
    """The rows of a module with a fused update. Freezing them freezes that."""

    _anchor: Any = None

    @staticmethod
    def over(rows: Any, anchor: Any) -> Any:
        if isinstance(rows, ReadOnlyTensor):
            return rows
        weight = rows.as_subclass(FusedWeight)
        weight._is_table, weight._anchor = True, anchor
        return weight

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        torch.Tensor.requires_grad_(self._anchor if self._is_table else self, requires_grad)
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad":
            self.requires_grad_(value)
        else:
            super().__setattr__(name, value)

    def _plain(self) -> Any:
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(self.data, self.requires_grad) if is_parameter else self.data

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return copy.deepcopy(self._plain())
