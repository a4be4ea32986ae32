"""Paths, formats and modes, and the files that must not be replaced."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, TypeAlias

from pytdict import _core
from pytdict._device.places import PathLike
from pytdict._dict.keys import Key

Mode: TypeAlias = Literal["r", "c", "r+"]
Format: TypeAlias = Literal[
    "native", "memmap", "consolidated", "tdz", "safetensors", "npy", "npz", "lz4"
]

_ACCESS = {"r": _core.READ_ONLY, "c": _core.COPY_ON_WRITE, "r+": _core.READ_WRITE}
WRITABLE_FILES = ("native", "consolidated", "safetensors", "npy")

# Caches, bags and modules, with their tables. They could not follow one to a new file.
tables_in_use: weakref.WeakKeyDictionary[Any, _core.Dict] = weakref.WeakKeyDictionary()


def check_not_in_use(path: PathLike) -> None:
    users = filter(None, (ref() for ref in tables_in_use.keyrefs()))  # as other threads add some
    tables = (tables_in_use.get(user) for user in users)
    if any(table is not None and table._writes_to(os.fsencode(path)) for table in tables):
        raise RuntimeError(
            f"a table or buffer in use is mapped from {path}, and a new file would cut it off; "
            "flush it, or save other keys or options to another path"
        )


def access_for(mode: str) -> int:
    if mode not in _ACCESS:
        raise ValueError(f"mode is 'r' (read-only), 'c' (copy-on-write) or 'r+', not {mode!r}")
    return _ACCESS[mode]


def format_for(path: PathLike) -> str:
    return _core.format_for_path(os.fsencode(path)) or "memmap"


def key_tuple(keys: Iterable[Key]) -> tuple[Key, ...]:
    listed = (keys,) if isinstance(keys, str) else tuple(keys)
    if not listed:
        raise ValueError("keys must name one or more, or be None for all")
    if isinstance(keys, tuple) and len(keys) > 1 and all(isinstance(key, str) for key in keys):
        raise TypeError(f"keys={keys} could be one key or several: write {[keys]} or {list(keys)}")
    return listed


def make_parents(path: PathLike) -> None:
    Path(path).absolute().parent.mkdir(parents=True, exist_ok=True)


def mappable_format(path: PathLike) -> str:
    return "native" if format_for(path) == "native" else "memmap"


def has_protected_file(directory: PathLike) -> bool:
    return not all(os.access(path, os.W_OK) for path in Path(directory).rglob("*.memmap"))
