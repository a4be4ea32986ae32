"""The module names that stored pickles use, and where those modules are now.

A pickle refers to a class or function by its module and name, so a module that defines one must
stay importable under the name that it had. When such a module moves, change its value here.
Pickles also name `_errors`, `_replay` and `_torch.pickling`, which have not moved.
"""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeVar

_T = TypeVar("_T")

_MODULES = {
    "pytdict._bag": "pytdict._train.bag",
    "pytdict._board": "pytdict._ipc.board",
    "pytdict._cache": "pytdict._train.cache",
    "pytdict._classes": "pytdict._dict.classes",
    "pytdict._communicator": "pytdict._distributed.communicator",
    "pytdict._devices": "pytdict._device.streams",
    "pytdict._entries": "pytdict._dict.keys",
    "pytdict._functions": "pytdict._dict.functions",
    "pytdict._loader": "pytdict._replay.loader",
    "pytdict._members": "pytdict._dict.members",
    "pytdict._optimizer": "pytdict._train.optimizer",
    "pytdict._pickling": "pytdict._dict.pickling",
    "pytdict._pool": "pytdict._ipc.pool",
    "pytdict._stateful": "pytdict._train.stateful",
    "pytdict._task": "pytdict._ipc.task",
    "pytdict._torch.internals": "pytdict._torch.private_api.hooks",
    "pytdict._torch.leaves": "pytdict._backend.read_only",
    "pytdict._torch_bag": "pytdict._train.torch.embedding_bag",
    "pytdict._torch_table": "pytdict._train.torch.weights",
}
_STORED_MODULES = {now: stored for stored, now in _MODULES.items()}


def keep_stored_name(definition: _T) -> _T:
    """Make new pickles use the stored name of a class or function too.

    torch.load() allows only the names of its safe globals, so old and new files must agree.
    """
    stored = _STORED_MODULES[definition.__module__]
    sys.modules[stored] = sys.modules[definition.__module__]
    definition.__module__ = stored
    return definition


class _Importer:
    """Imports on demand, since some of these modules need PyTorch."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _MODULES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_MODULES[module.__name__])


sys.meta_path.append(_Importer())
