"""Everything in `tensordict` and in `pytdict`, with torch tensors as leaves.

`TensorDict` and `LazyStackedTensorDict` are subclasses of tensordict's. Any name that is not
defined here is tensordict's own, submodules included: `from pytdict.torch.nn import ...` works.
"""

from __future__ import annotations

import pytdict._torch  # noqa: F401  (first, as it checks the versions of torch and tensordict)

# isort: split
import inspect
import sys
from typing import Any

import tensordict
import tensordict.prototype  # the one public submodule that it does not import itself
from tensordict import TensorDictBase

from pytdict import memory
from pytdict._backend.read_only import ReadOnlyTensor
from pytdict._backend.tensors import TORCH as _TORCH
from pytdict._base.paths import get_include, get_library
from pytdict._device.streams import Stream, Transfer
from pytdict._dict.functions import (
    SegmentInfo,
    get_threads,
    list_segments,
    set_threads,
    sweep_segments,
)
from pytdict._distributed import communicator as _communicator
from pytdict._distributed.communicator import Envelope, Request
from pytdict._errors import QueueClosed, WorkerError
from pytdict._ipc import board as _board
from pytdict._ipc import pool as _pool
from pytdict._ipc import queue as _queue
from pytdict._ipc.batches import Batches
from pytdict._ipc.pool import WorkerInfo
from pytdict._ipc.queue import QueueInfo
from pytdict._ipc.queue_items import Delivery, Reservation
from pytdict._ipc.task import Task
from pytdict._replay import buffer as _replay
from pytdict._replay import loader as _loader
from pytdict._replay.windows import FrameStack, NStep, Window
from pytdict._torch.dicts import LazyStackedTensorDict, TensorDict
from pytdict._torch.dicts import _SubTensorDict as _SubTensorDict
from pytdict._torch.files import saving as _files
from pytdict._torch.private_api.classes import adopting as _adopting
from pytdict._train import optimizer as _optimizer
from pytdict._train import stateful as _stateful
from pytdict._train.bag import Bag, Lookup
from pytdict._train.cache import CacheInfo, RowCache
from pytdict._train.optimizer import StepInfo
from pytdict._train.stateful import State, StatefulTensor
from pytdict._train.torch import optimizer as _torch_optimizer
from pytdict._train.torch.embedding_bag import EmbeddingBag


class Pool(_pool.Pool):
    _backend = _TORCH


class Board(_board.Board):
    _backend = _TORCH


class Queue(_queue.Queue):
    _backend = _TORCH


class ReplayBuffer(_replay.ReplayBuffer):
    _backend = _TORCH


class Loader(_loader.Loader):
    _backend = _TORCH


class Optimizer(_optimizer.Optimizer):
    _backend = _TORCH


class ModuleOptimizer(_torch_optimizer.ModuleOptimizer):
    _backend = _TORCH


class Communicator(_communicator.Communicator):
    _backend = _TORCH


class Ledger(_stateful.Ledger):
    _backend = _TORCH


for _class in (
    Pool,
    Board,
    Queue,
    ReplayBuffer,
    Loader,
    Optimizer,
    ModuleOptimizer,
    Communicator,
    Ledger,
):
    _class.__doc__ = _class.__mro__[1].__doc__

lazy_stack = TensorDict.lazy_stack
maybe_dense_stack = TensorDict.maybe_dense_stack
stack = TensorDict.stack
cat = TensorDict.cat
from_consolidated = TensorDict.from_consolidated
from_tensordict = TensorDict.from_tensordict
load = TensorDict.load
load_memmap = TensorDict.load_memmap


def save(data: Any, prefix: Any = None, copy_existing: bool = False, **options: Any) -> Any:
    """TensorDict.save(), for any tensordict or tensorclass."""
    return _files.save_any("save", data, prefix, copy_existing, **options)


def memmap(data: Any, prefix: Any = None, copy_existing: bool = False, **options: Any) -> Any:
    """TensorDict.memmap(), for any tensordict or tensorclass."""
    return _files.save_any("memmap", data, prefix, copy_existing, **options)


def __getattr__(name: str) -> Any:
    if name.startswith("_") and name != "__version__" or not hasattr(tensordict, name):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    found = getattr(tensordict, name)
    makes_dicts = name.startswith("from") or name in _MAKE_DICTS.split()
    globals()[name] = _adopting(found) if makes_dicts and inspect.isfunction(found) else found
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


_MAKE_DICTS = (
    "collate dense_stack_tds group_by make_tensordict merge_tensordicts pad pad_sequence "
    "parse_tensor_dict_string unpad_sequence"
)


for _name, _module in tuple(sys.modules.items()):
    if _name.startswith("tensordict.") and "._" not in _name:
        sys.modules[f"{__name__}{_name.removeprefix('tensordict')}"] = _module

__all__ = [
    "Bag",
    "Batches",
    "Board",
    "CacheInfo",
    "Communicator",
    "Delivery",
    "EmbeddingBag",
    "Envelope",
    "LazyStackedTensorDict",
    "Ledger",
    "Loader",
    "FrameStack",
    "NStep",
    "Window",
    "Lookup",
    "ModuleOptimizer",
    "Optimizer",
    "Pool",
    "Queue",
    "QueueClosed",
    "QueueInfo",
    "ReadOnlyTensor",
    "ReplayBuffer",
    "Request",
    "Reservation",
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
    "WorkerInfo",
    "from_tensordict",
    "get_include",
    "get_library",
    "get_threads",
    "list_segments",
    "memory",
    "set_threads",
    "sweep_segments",
]
__all__ += [name for name in tensordict.__all__ if name not in __all__ and name[0] != "_"]
