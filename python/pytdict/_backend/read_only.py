"""Torch tensors that refuse writes, which PyTorch itself does not have."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator
from multiprocessing import reduction
from typing import Any

import numpy as np
import torch
from torch.utils.weak import WeakTensorKeyDictionary

from pytdict import _core

_IN_PLACE_OPERATORS = "add sub mul truediv div floordiv mod pow and or xor lshift rshift"
_WRITERS = {"__setitem__", *(f"__i{name}__" for name in _IN_PLACE_OPERATORS.split())}
# These end in an underscore, but change only how a tensor is seen.
_HARMLESS = {"requires_grad_", "detach_", "squeeze_", "unsqueeze_", "t_", "transpose_"}
# These update the running statistics that they are given, if their sixth argument is true.
_NORMS = {
    "batch_norm": "training",
    "native_batch_norm": "training",
    "instance_norm": "use_input_stats",
}


def tensors_among(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from tensors_among(item)
    elif isinstance(value, torch.Tensor):
        yield value


def _written_by_layer(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The tensors that a layer updates, though its name has no trailing underscore."""
    name = getattr(func, "__name__", "")
    if name in ("embedding", "embedding_bag") and kwargs.get("max_norm") is not None:
        return [args[1]]
    if name not in _NORMS or not (args[5] if len(args) > 5 else kwargs.get(_NORMS[name])):
        return []
    given = args[1:3] if func is getattr(torch.nn.functional, name, None) else args[3:5]
    return [*given, kwargs.get("running_mean"), kwargs.get("running_var")]


def _written_by(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Any]:
    in_place = name.endswith("_") and not name.endswith("__") and name not in _HARMLESS
    if in_place or name in _WRITERS or kwargs.get("inplace"):
        yield from tensors_among(args[0] if args else next(iter(kwargs.values()), None))
    yield from tensors_among(kwargs.get("out"))


def name_of(func: Any) -> str:
    return getattr(func, "__name__", "").partition(".")[0]  # an operator is "add_.Tensor"


def refuse_writes(
    cls: type, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    """Raise if the call would write to a tensor of that class."""
    if any(isinstance(tensor, cls) for tensor in _written_by(name, args, kwargs)):
        raise RuntimeError(
            "the leaf is read-only; clone() it, open its file to write, "
            "or if its dict has moved take it from that again"
        )
    if any(isinstance(tensor, cls) for tensor in _written_by_layer(func, args, kwargs)):
        raise RuntimeError(
            f"{name} would update a read-only leaf; clone() it, or for a norm call eval()"
        )


class ReadOnlyTensor(torch.Tensor):
    """A leaf that refuses writes, as do its views. What is computed from it is a plain tensor.

    Read-only files and a board's versions have such leaves. A write that gets past the check, as
    through torch.from_numpy(), lands in a copy-on-write alias of the memory, so it neither crashes
    nor reaches the data.
    """

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if not all(issubclass(kind, torch.Tensor) for kind in types):
            return NotImplemented
        name = name_of(func)
        refuse_writes(cls, func, name, args, kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            if name == "_has_compatible_shallow_copy_type":  # only a question, unlike `.data =`
                args = tuple(it.as_subclass(torch.Tensor) for it in args)
            result = func(*args, **kwargs)
            if torch.compiler.is_dynamo_compiling():  # which cannot ask what aliases what
                return result
            if args and isinstance(args[0], cls) and name != "__get__":
                return _guard_views(result, args[0])
            return _guard_views(result, args[0]) if _is_view_property(func) else result

    def _writable_copy(self) -> Any:
        if getattr(self, "_is_param", False):
            return torch.nn.Parameter(self.detach().clone(), self.requires_grad)
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._writable_copy().__reduce_ex__(protocol)

    def __format__(self, spec: str) -> str:
        return format(self.as_subclass(torch.Tensor), spec)

    def __deepcopy__(self, memo: Any) -> Any:
        return self._writable_copy()


def _take_access_of(tensor: Any, source: Any) -> None:
    """`tensor` is being given the memory of `source`, and may write only if that may."""
    if isinstance(source, ReadOnlyTensor) and type(tensor) in (torch.Tensor, torch.nn.Parameter):
        tensor._own_class, tensor._is_param = type(tensor), isinstance(tensor, torch.nn.Parameter)
        tensor.__class__ = ReadOnlyTensor
    elif "_own_class" in tensor.__dict__ and not isinstance(source, ReadOnlyTensor):
        del tensor._is_param
        tensor.__class__ = tensor.__dict__.pop("_own_class")


@functools.cache
def _watch_data_assignments() -> Any:
    """Notice `parameter.data = leaf`, which does not reach __torch_function__.

    It does call one operator that little else uses, so that gets a kernel of ours. The kernel lasts
    as long as the result, which the cache keeps.
    """
    operator = torch.ops.aten._has_compatible_shallow_copy_type.default
    own_kernel = torch._C.DispatchKey.CompositeImplicitAutograd

    def kernel(tensor: Any, source: Any) -> bool:
        with torch._C.DisableTorchFunction():
            is_compatible: bool = operator._op_dk(own_kernel, tensor, source)
            may_have_grad = source.is_floating_point() or source.is_complex()
            if is_compatible and (may_have_grad or not tensor.requires_grad):
                _take_access_of(tensor, source)
        return is_compatible

    library = torch.library.Library("aten", "IMPL")
    for key in ("CPU", "AutogradCPU", "CUDA", "AutogradCUDA"):
        library.impl(operator, kernel, key)
    return library


def as_read_only(tensor: Any) -> Any:
    _watch_data_assignments()
    return tensor.as_subclass(ReadOnlyTensor)


def _load_parameter(tensor: Any, requires_grad: bool) -> Any:
    parameter = torch.nn.Parameter(tensor.new_empty(0), requires_grad)
    parameter.data = as_read_only(tensor)
    return parameter


def _reduce_for_process(leaf: Any) -> Any:
    plain = leaf.detach().as_subclass(torch.Tensor)
    if getattr(leaf, "_is_param", False):
        return _load_parameter, (plain, leaf.requires_grad)
    return as_read_only, (plain,)


reduction.register(ReadOnlyTensor, _reduce_for_process)


class _MoveListener:
    """Makes a tensor read-only when its NumPy dict moves, as the extension does for arrays."""

    def __init__(self, leaf: Any, read_only: type) -> None:
        self._leaf, self._address, self._read_only = weakref.ref(leaf), leaf.data_ptr(), read_only
        self.tensors: list[_core.Tensor] = []

    def setflags(self, write: bool) -> None:
        if (leaf := self._leaf()) is not None and leaf.data_ptr() == self._address:
            _watch_data_assignments()
            leaf.__class__ = self._read_only


_listeners = WeakTensorKeyDictionary()


def watch(leaf: Any, tensor: _core.Tensor, read_only: type = ReadOnlyTensor) -> None:
    """Make `leaf` read-only if the NumPy dict's `tensor`, whose memory it has, ever moves."""
    listener = _listeners.setdefault(leaf, _MoveListener(leaf, read_only))
    listener.tensors.append(tensor)
    _core.watch(listener, tensor, True)


def _is_view_property(getter: Any) -> bool:
    name = getattr(getattr(getter, "__self__", None), "__name__", "")
    return name in ("data", "T", "mT", "H", "mH", "real", "imag")


def _guard_views(result: Any, source: Any) -> Any:
    if type(result) in (tuple, list):
        return type(result)(_guard_views(item, source) for item in result)
    if isinstance(result, np.ndarray) and result.base is not None:
        result.flags.writeable = not torch._C._is_alias_of(result.base, source)
    elif type(result) is torch.Tensor and torch._C._is_alias_of(result, source):
        return result.as_subclass(ReadOnlyTensor)
    return result
