"""Tensordicts on libtdict, with NumPy leaves. `pytdict.torch` has the same with torch tensors."""

from pytdict import _core, memory
from pytdict._bag import Bag, Lookup
from pytdict._board import Board
from pytdict._cache import CacheInfo, RowCache
from pytdict._classes import LazyStackedTensorDict, TensorDict, TensorDictBase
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
from pytdict._optimizer import Optimizer, StepInfo
from pytdict._pool import Pool
from pytdict._replay import ReplayBuffer
from pytdict._stateful import Ledger, State, StatefulTensor
from pytdict._task import Task

__version__ = _core.VERSION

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
    "LazyStackedTensorDict",
    "Ledger",
    "Loader",
    "Lookup",
    "Optimizer",
    "Pool",
    "ReplayBuffer",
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
