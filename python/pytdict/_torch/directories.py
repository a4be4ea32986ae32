"""tensordict's memmap directories: what one holds, and replacing one in a single step."""

from __future__ import annotations

import bisect
import contextlib
import errno
import itertools
import json
import math
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from tensordict import is_tensorclass

from pytdict import _core
from pytdict._torch import internals

META = "meta.json"
_OF_OBJECTS = ("other.pickle", "pickle.pkl", "json_types.json")
_DENSE = str(internals.TheirDict)
# Every release gives these keys the same file names.
_PLAIN_KEY = re.compile(r"[\w-][\w.-]*", re.ASCII)

Meta = dict[str, Any]


def read_meta(folder: Path) -> Meta:
    try:
        meta = json.loads((folder / META).read_bytes())
    except ValueError as error:
        raise RuntimeError(f"{folder / META} is damaged: {error}") from None
    if not isinstance(meta, dict):
        raise RuntimeError(f"{folder / META} is damaged: it is not a JSON object")
    return meta


def is_plain_key(key: str) -> bool:
    return _PLAIN_KEY.fullmatch(key) is not None


def _path_of(folder: Path, key: str, suffix: str = "") -> Path:
    """Releases before 0.14 did not escape keys."""
    escaped = folder / f"{internals.escape_key(key, robust=True)}{suffix}"
    raw = folder / f"{key}{suffix}"
    return (
        raw
        if not escaped.exists() and raw.parent == folder and key not in ("", "..") and raw.exists()
        else escaped
    )


def _entries(meta: Meta) -> Iterator[tuple[str, Meta]]:
    if meta.get("_type") == _DENSE or "shape" in meta and "device" in meta:
        yield from ((key, it) for key, it in meta.items() if isinstance(it, dict))


def _children(folder: Path, meta: Meta) -> Iterator[Path]:
    yield from (_path_of(folder, key) for key, entry in _entries(meta) if "type" in entry)
    yield from (
        folder / name
        for name in ("_tensordict", "_source")
        if name not in meta and (folder / name / META).exists()
    )
    if "stack_dim" in meta and "shape" not in meta:
        members = (folder / str(position) for position in range(meta.get("len", sys.maxsize)))
        yield from itertools.takewhile(lambda it: "len" in meta or it.is_dir(), members)


def _levels(folder: Path) -> Iterator[tuple[Path, Meta]]:
    meta = read_meta(folder)
    yield folder, meta
    for child in _children(folder, meta):
        if not child.is_symlink() and (child / META).exists():
            yield from _levels(child)


def _leaf_files(folder: Path, meta: Meta) -> Iterator[tuple[Path, int]]:
    """Each with the fewest bytes that it can have."""
    for key, entry in _entries(meta):
        if "dtype" not in entry or "shape" not in entry:
            continue
        path = _path_of(folder, key, ".memmap")
        if entry.get("is_nested"):
            yield path, 0
            yield path.with_suffix(".shape.memmap"), math.prod(entry["shape"]) * 8
        else:
            dtype = getattr(torch, str(entry["dtype"]).removeprefix("torch."), torch.uint8)
            yield path, math.prod(entry["shape"]) * dtype.itemsize


def check_whole(root: Path) -> None:
    """tensordict would drop the key of a missing file, and lengthen a short one with zeros."""
    for folder, meta in _levels(root):
        for path, least in _leaf_files(folder, meta):
            size = path.stat().st_size if path.exists() else None
            if least and (size or 0) < least:
                found = "is missing" if size is None else f"has {size} bytes, not {least}"
                raise RuntimeError(f"{path} {found}")
        for child in _children(folder, meta):
            if not (child / META).exists():
                raise RuntimeError(f"{child / META} is missing")


def plain_tree(folder: Path) -> Meta | None:
    """Its metadata with each child's in place, if it is dense dicts of ordinary leaves."""
    meta = read_meta(folder)
    if meta.get("_type") != _DENSE:
        return None
    for key, entry in _entries(meta):
        if not is_plain_key(key) or entry.get("is_nested"):
            return None
        if "type" in entry:
            is_dense = entry["type"] == "TensorDict" and not (folder / key).is_symlink()
            entry["tree"] = plain_tree(folder / key) if is_dense else None
            if entry["tree"] is None:
                return None
    return meta


def _own_paths(root: Path) -> set[Path]:
    if not (root / META).exists():
        return set()
    own: set[Path] = set()
    with contextlib.suppress(RuntimeError):  # past damaged metadata, all counts as the user's
        for folder, meta in _levels(root):
            beside = () if meta.get("_type") == _DENSE else _OF_OBJECTS
            own |= {folder, *(folder / name for name in (META, *beside))}
            own |= {path for path, _ in _leaf_files(folder, meta)}
    return own


def _others(folder: Path, own: set[Path]) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path not in own:
            yield path
        elif path.is_dir() and not path.is_symlink():
            yield from _others(path, own)


def _link_others(old: Path, new: Path) -> None:
    """What is in `old` but is no part of its dict, such as a config file, is in `new` as well."""
    for path in _others(old, _own_paths(old)):
        target = new / path.relative_to(old)
        if path.is_symlink() and os.path.lexists(target) and not target.is_symlink():
            raise RuntimeError(f"cannot save a TensorDict through symlink {path}; remove it")
        _link_tree(path, target)


def _link_tree(path: Path, target: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        if not target.exists():
            target.mkdir(parents=True)
            shutil.copymode(path, target)
        for inner in path.iterdir():
            _link_tree(inner, target / inner.name)
    elif not os.path.lexists(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        os.link(path, target, follow_symlinks=False)


def _check_room(td: Any, folder: Path, linked: list[Any]) -> None:
    """tensordict writes through a mapping, where a full disk is SIGBUS."""
    kept = set(map(id, linked))
    leaves = [it for it in internals.tensors_in(td) if id(it) not in kept and not it.is_nested]
    wanted, free = (
        sum(it.numel() * it.element_size() for it in leaves),
        shutil.disk_usage(folder).free,
    )
    if wanted > free:
        raise OSError(errno.ENOSPC, f"no space for {wanted} bytes: {free} are free", str(folder))


class Mappings:
    """This process's, as they are now."""

    def __init__(self) -> None:
        rows = [line.split() for line in Path("/proc/self/maps").read_bytes().splitlines()]
        self._starts = [int(row[0].partition(b"-")[0], 16) for row in rows]
        self._inodes = [int(row[4]) for row in rows]

    def is_all_of(self, leaf: Any, path: Path) -> bool:
        """Of the file that is there now, and not of one that a later save has replaced."""
        if not internals.file_of(leaf) or not internals.is_whole_file(leaf) or not path.exists():
            return False
        at = bisect.bisect(self._starts, leaf.untyped_storage().data_ptr()) - 1
        return self._inodes[at] == path.stat().st_ino


def _file_names(td: Any, folder: Path) -> Iterator[tuple[Any, Path]]:
    if (inner := internals.unwrapped(td)) is not td:
        yield from _file_names(inner, folder / "_tensordict" if is_tensorclass(td) else folder)
    elif isinstance(td, internals.TheirStack):
        for position, member in enumerate(td.tensordicts):
            yield from _file_names(member, folder / str(position))
    elif isinstance(td, internals.TheirDict):
        for key, value in internals.entries(td).items():
            name = internals.escape_key(key, robust=True)
            if isinstance(value, torch.Tensor):
                yield value, folder / f"{name}.memmap"
            else:
                yield from _file_names(value, folder / name)


def _link_leaves(td: Any, path: Path, draft: Path) -> list[Any]:
    """Leaves that are in `path` already keep their files, so that every mapping of them lasts."""
    linked, mappings = [], Mappings()
    for leaf, name in _file_names(td, Path()):
        file = internals.file_of(leaf)
        real = file and Path(file).parent.resolve() / Path(file).name
        # Under another key it must be copied, or the new leaf of that name would overwrite it.
        if real == path / name and mappings.is_all_of(leaf, path / name):
            _link_tree(path / name, draft / name)
            internals.set_file(leaf, str(draft / name))
            linked.append(leaf)
    return linked


def replace(td: Any, prefix: Path, write: Callable[[Path], Any]) -> Any:
    """Run tensordict's `write` on a temporary directory, which then takes the place of `prefix`."""
    path, results = prefix.resolve(), []
    path.parent.mkdir(parents=True, exist_ok=True)

    def fill(name: str) -> None:
        draft = Path(name)
        try:
            linked = _link_leaves(td, path, draft)
            _check_room(td, draft, linked)
            results.append(write(draft))
        finally:
            for it in (td, *results):
                internals.rename_directory(it, draft, prefix)
        for stale in list(_others(draft, _own_paths(draft))):
            shutil.rmtree(stale) if stale.is_dir() else stale.unlink()
        if path.exists():
            _link_others(path, draft)

    # Again afterwards, for what arrived meanwhile.
    _core.replace_directory(os.fsencode(path), fill, lambda old: _link_others(Path(old), path))
    return results[0]
