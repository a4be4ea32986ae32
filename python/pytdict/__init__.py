"""Tensordicts on libtdict, with NumPy leaves.

`TensorDict` is a nested set of arrays with common batch dims, which can live in shared memory or in
a mapped file. `Pool`, `Board`, `Queue`, `ReplayBuffer` and `Loader` move its rows between
processes, and `RowCache`, `Bag`, `Optimizer` and `Ledger` serve training.

- `pytdict.torch` has the same with torch tensors, and all of the tensordict package.
- `pytdict.vector` steps Gymnasium environments in worker processes.
- `pytdict.memory` has the devices and their budgets.
- `pytdict.mpi` moves dicts between MPI ranks.
- `pytdict.extension` passes dicts to and from a shared library, with ctypes.
"""

from pytdict import _core, memory
from pytdict._base.paths import get_include, get_library
from pytdict._device.streams import Stream, Transfer
from pytdict._dict.classes import LazyStackedTensorDict, TensorDict, TensorDictBase
from pytdict._dict.functions import (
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
from pytdict._errors import QueueClosed, WorkerError
from pytdict._ipc.batches import Batches
from pytdict._ipc.board import Board
from pytdict._ipc.pool import Pool, WorkerInfo
from pytdict._ipc.queue import Queue, QueueInfo
from pytdict._ipc.queue_items import Delivery, Reservation
from pytdict._ipc.task import Task
from pytdict._replay.buffer import ReplayBuffer
from pytdict._replay.loader import Loader
from pytdict._replay.windows import FrameStack, NStep, Window
from pytdict._train.bag import Bag, Lookup
from pytdict._train.cache import CacheInfo, RowCache
from pytdict._train.optimizer import Optimizer, StepInfo
from pytdict._train.stateful import Ledger, State, StatefulTensor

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
    "Batches",
    "Board",
    "CacheInfo",
    "Delivery",
    "LazyStackedTensorDict",
    "Ledger",
    "Loader",
    "FrameStack",
    "NStep",
    "Window",
    "Lookup",
    "Optimizer",
    "Pool",
    "Queue",
    "QueueClosed",
    "QueueInfo",
    "ReplayBuffer",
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
    "assert_allclose_td",
    "assert_close",
    "cat",
    "from_consolidated",
    "from_dict",
    "from_tensordict",
    "get_include",
    "get_library",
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
