"""Everything in `pytdict`, with torch tensors as leaves."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data._utils.collate import default_collate_fn_map

from pytdict import (
    _board,
    _classes,
    _communicator,
    _core,
    _optimizer,
    _pickling,
    _pool,
    _replay,
    _stateful,
    _torch_optimizer,
    memory,
)
from pytdict._bag import Bag, Lookup
from pytdict._cache import CacheInfo, RowCache
from pytdict._communicator import Envelope, Request
from pytdict._devices import Stream, Transfer
from pytdict._errors import WorkerError
from pytdict._functions import (
    SegmentInfo,
    assert_allclose_td,
    assert_close,
    get_threads,
    is_tensor_collection,
    list_segments,
    save,
    set_threads,
    sweep_segments,
)
from pytdict._loader import Loader
from pytdict._optimizer import StepInfo
from pytdict._stateful import State, StatefulTensor
from pytdict._task import Task
from pytdict._torch_bag import EmbeddingBag
from pytdict._torch_leaves import ReadOnlyTensor, TorchLeaves


class TensorDictBase(_classes.TensorDictBase):
    """A nested, keyed set of tensors that share leading batch dims."""

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func not in _FUNCTIONS:
            return NotImplemented
        return _FUNCTIONS[func](*args, **(kwargs or {}))


class TensorDict(TensorDictBase, _classes.TensorDict):
    """`TensorDict({"obs": obs, "next": {"reward": reward}}, [rows])` copies no tensor."""


class _SubTensorDict(TensorDictBase, _classes._SubTensorDict):
    pass


class LazyStackedTensorDict(TensorDictBase, _classes.LazyStackedTensorDict):
    """Dicts seen as one, with no copy. They may differ in keys, dtypes and shapes."""


_classes.give_flavour(
    TensorDictBase, TensorDict, _SubTensorDict, LazyStackedTensorDict, TorchLeaves()
)


class Pool(_pool.Pool):
    _dict_class = TensorDict


class Board(_board.Board):
    _dict_class = TensorDict


class ReplayBuffer(_replay.ReplayBuffer):
    _dict_class = TensorDict


class Optimizer(_optimizer.Optimizer):
    _dict_class = TensorDict


class ModuleOptimizer(_torch_optimizer.ModuleOptimizer):
    _dict_class = TensorDict


class Communicator(_communicator.Communicator):
    _dict_class = TensorDict


class Ledger(_stateful.Ledger):
    _leaves = TensorDict._leaves


def _stacked_values(values: Any, dims: int) -> Any:
    import tensordict

    if not dims:
        return tensordict.NonTensorData(values)
    return tensordict.NonTensorStack(*(_stacked_values(item, dims - 1) for item in values))


def _to_foreign(td: Any) -> Any:
    import tensordict

    if td._kind == _core.LAZY_STACK:
        members = map(_to_foreign, td._members())
        name = td.names[td.stack_dim]
        return tensordict.LazyStackedTensorDict(
            *members, stack_dim=td.stack_dim, stack_dim_name=name
        )
    device, names = td.device if td.is_cuda else None, td.names if any(td.names) else None
    theirs = tensordict.TensorDict({}, td.batch_size, device, names)
    for key, value in td.items():
        kind, _, shape, per_element = td._describe(key)
        if kind == _core.NON_TENSOR and per_element:
            value = _stacked_values(value, len(shape))
        elif kind == _core.NON_TENSOR:
            value = tensordict.NonTensorData(value, batch_size=shape)
        theirs.set(key, _to_foreign(value) if kind == _core.NESTED else value)
    return theirs.lock_() if td.is_locked else theirs


def _method(name: str) -> Callable[..., Any]:
    return lambda input, *args, **kwargs: getattr(input, name)(*args, **kwargs)


def _joining(join: Callable[..., Any]) -> Callable[..., Any]:
    return lambda tensors, dim=0, *, axis=None, out=None: join(
        tensors, dim if axis is None else axis, out=out
    )


def _filled_like(td: Any, value: Any, **options: Any) -> Any:
    return td.new_full(td.batch_size, value, **options)


_METHODS = "clone flatten gather masked_select permute split squeeze transpose unbind unflatten"
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{getattr(torch, name): _method(name) for name in f"{_METHODS} unsqueeze".split()},
    torch.stack: _joining(TensorDict.stack),
    torch.cat: _joining(TensorDict.cat),
    torch.concat: _joining(TensorDict.cat),
    torch.where: lambda condition, input, other, **kwargs: input.where(condition, other, **kwargs),
    torch.full_like: _filled_like,
    torch.ones_like: lambda td, **kwargs: _filled_like(td, 1, **kwargs),
    torch.zeros_like: lambda td, **kwargs: _filled_like(td, 0, **kwargs),
    torch.empty_like: lambda td, **kwargs: _filled_like(td, 0, **kwargs),
    torch.rand_like: lambda td, **kwargs: td.apply(lambda leaf: torch.rand_like(leaf, **kwargs)),
    torch.randn_like: lambda td, **kwargs: td.apply(lambda leaf: torch.randn_like(leaf, **kwargs)),
}


def _collate(batch: Any, *, collate_fn_map: Any = None) -> Any:
    """A tensordict that is the data set itself gives whole batches."""
    return batch if isinstance(batch, _classes.TensorDictBase) else TensorDict.stack(batch)


default_collate_fn_map[_classes.TensorDictBase] = _collate
# For torch.load(), which by default builds only what is known to run no code.
torch.serialization.add_safe_globals(
    [_pickling.load_dense, _pickling.load_stack, _pickling.load_on_device]
    + [TensorDict, LazyStackedTensorDict]
)

lazy_stack = TensorDict.lazy_stack
maybe_dense_stack = TensorDict.maybe_dense_stack
stack = TensorDict.stack
cat = TensorDict.cat
from_dict = TensorDict.from_dict
from_consolidated = TensorDict.from_consolidated
from_tensordict = TensorDict.from_tensordict
load = load_memmap = TensorDict.load_memmap

__all__ = [
    "Bag",
    "Board",
    "CacheInfo",
    "Communicator",
    "EmbeddingBag",
    "Envelope",
    "LazyStackedTensorDict",
    "Ledger",
    "Loader",
    "Lookup",
    "ModuleOptimizer",
    "Optimizer",
    "Pool",
    "ReadOnlyTensor",
    "ReplayBuffer",
    "Request",
    "RowCache",
    "SegmentInfo",
    "State",
    "StatefulTensor",
    "StepInfo",
    "Stream",
    "Task",
    "TensorDict",
    "TensorDictBase",
    "Transfer",
    "WorkerError",
    "assert_allclose_td",
    "assert_close",
    "cat",
    "from_consolidated",
    "from_dict",
    "from_tensordict",
    "get_threads",
    "is_tensor_collection",
    "lazy_stack",
    "list_segments",
    "load",
    "load_memmap",
    "maybe_dense_stack",
    "memory",
    "save",
    "set_threads",
    "stack",
    "sweep_segments",
]
