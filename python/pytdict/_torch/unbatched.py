"""Unbatched tensors that refuse writes, if their memory does.

With a recent PyTorch an UnbatchedTensor wraps its tensor, which does the refusing. With an older
one it takes the place of the tensor's class, ReadOnlyTensor included.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from tensordict import UnbatchedTensor

from pytdict import _core
from pytdict._backend import read_only
from pytdict._backend.read_only import ReadOnlyTensor
from pytdict._backend.tensors import TORCH
from pytdict._torch.private_api import access

_WRAPS = hasattr(UnbatchedTensor, "__tensor_flatten__")


class _ReadOnlyUnbatched(UnbatchedTensor):
    def _base_tensor(self) -> Any:
        return super()._base_tensor().as_subclass(ReadOnlyTensor)

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        read_only.refuse_writes(cls, func, read_only.name_of(func), args, kwargs or {})
        result = UnbatchedTensor.__torch_function__(func, types, args, kwargs)
        if args and isinstance(args[0], cls):
            with torch._C.DisableTorchFunctionSubclass():
                for it in read_only.tensors_among(result):
                    if type(it) is UnbatchedTensor and torch._C._is_alias_of(it, args[0]):
                        it.__class__ = cls
        return result


CLASSES = frozenset((UnbatchedTensor, _ReadOnlyUnbatched))


def from_tensor(tensor: _core.Tensor, batch_size: Any, is_marked: bool = False) -> Any:
    base = TORCH.to_leaf(tensor, is_marked)
    leaf = UnbatchedTensor(base, batch_size)
    if isinstance(base, ReadOnlyTensor) and not _WRAPS:
        leaf.__class__ = _ReadOnlyUnbatched
    return leaf


def watch(leaf: Any, tensor: _core.Tensor) -> None:
    if _WRAPS:
        read_only.watch(access.base_of(leaf), tensor)
    else:
        read_only.watch(leaf, tensor, _ReadOnlyUnbatched)
