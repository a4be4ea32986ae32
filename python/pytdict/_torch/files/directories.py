"""tensordict's memmap directories: what one holds, and replacing the dict in one."""

from __future__ import annotations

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
from tensordict import MemoryMappedTensor, is_tensorclass

from pytdict import _core
from pytdict._backend.mappings import Mappings, inode_of
from pytdict._torch.files import metadata as file_metadata
from pytdict._torch.private_api import access, mapped
from pytdict._torch.private_api.classes import TheirDict, TheirStack

META = "meta.json"
_TRIES = 100
_DENSE = str(TheirDict)
# Every release gives these keys the same file names.
_PLAIN_KEY = re.compile(r"[\w-][\w.-]*", re.ASCII)

Meta = dict[str, Any]


def read_meta(folder: Path) -> Meta:
    version = _version(folder)
    try:
        meta = json.loads((folder / META).read_bytes())
    except ValueError as error:
        raise RuntimeError(f"{folder / META} is damaged: {error}") from None
    if not isinstance(meta, dict):
        raise RuntimeError(f"{folder / META} is damaged: it is not a JSON object")
    if meta.keys() == {"_type"} and "unfinished save" in str(meta["_type"]):
        if not _core.finish_save(os.fsencode(folder)) and _version(folder) == version:
            raise RuntimeError(f"{folder} holds an unfinished save, whose new files are gone")
        return read_meta(folder)
    return meta


def _version(folder: Path) -> int | None:
    """Every save of the library's makes a new meta.json."""
    return inode_of(folder / META)


def read_whole(folder: Path, read: Callable[[], Any]) -> Any:
    """Call `read` again if a save to the directory is unfinished, or gets in the way."""

    def is_undisturbed(version: int | None) -> bool:
        return not _core.finish_save(os.fsencode(folder)) and _version(folder) == version

    for _ in range(_TRIES):
        with contextlib.ExitStack() as held:
            with contextlib.suppress(OSError):  # while it is open, no other file gets its number
                held.enter_context((folder / META).open("rb"))
            version = _version(folder)
            try:
                result = read()
            except (OSError, RuntimeError, KeyError, ValueError):
                if is_undisturbed(version):
                    raise
            else:
                if is_undisturbed(version):
                    return result
    raise RuntimeError(f"{folder} was saved over {_TRIES} times while it was being opened")


def is_plain_key(key: str) -> bool:
    return _PLAIN_KEY.fullmatch(key) is not None


def _path_of(folder: Path, key: str, suffix: str = "") -> Path:
    """Releases before 0.14 did not escape keys."""
    escaped = folder / f"{access.escape_key(key, robust=True)}{suffix}"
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
    """The file of each leaf, with the fewest bytes that it can have."""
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


def has_unbatched(root: Path) -> bool:
    return any(file_metadata.has_unbatched_entry(meta) for _, meta in _levels(root))


def plain_tree(folder: Path) -> Meta | None:
    """A directory's metadata, nested; or None unless it is dense dicts of ordinary leaves."""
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


def _check_room(td: Any, folder: Path, linked: list[Any]) -> None:
    """tensordict writes through a mapping, where a full disk is SIGBUS."""
    kept = set(map(id, linked))
    leaves = [it for it in access.tensors_in(td) if id(it) not in kept and not it.is_nested]
    wanted, free = (
        sum(it.numel() * it.element_size() for it in leaves),
        shutil.disk_usage(folder).free,
    )
    if wanted > free:
        raise OSError(errno.ENOSPC, f"no space for {wanted} bytes: {free} are free", str(folder))


def is_all_of(leaf: Any, path: Path, mappings: Mappings) -> bool:
    """Whether it writes to all of the file, and would be saved as the very bytes that it has."""
    is_whole = bool(mapped.file_of(leaf)) and _is_plain(leaf) and mapped.is_whole_file(leaf)
    return is_whole and mappings.writes_to(leaf, path)


def _is_plain(leaf: Any) -> bool:
    is_dense = leaf.is_cpu and leaf.layout is torch.strided and not leaf.is_nested
    if not is_dense or not torch._C._has_storage(leaf) or leaf.is_conj() or leaf.is_neg():
        return False
    return bool(leaf.is_contiguous() and leaf.nbytes == leaf.untyped_storage().nbytes())


def _stand_in(leaf: Any, path: Path, mappings: Mappings) -> Any:
    """A tensor that writes to the file, if the leaf is all of that and has its values."""
    if is_all_of(leaf, path, mappings):
        return leaf
    if not _is_plain(leaf) or not mappings.starts_file(leaf, path):
        return None
    file = MemoryMappedTensor.from_filename(path, leaf.dtype, leaf.shape)
    own, saved = (
        torch.empty(0, dtype=torch.uint8, device="cpu").set_(it.untyped_storage())
        for it in (leaf, file)
    )
    return file if mappings.writes_to(leaf, path) or torch.equal(own, saved) else None


def _file_names(td: Any, folder: Path) -> Iterator[tuple[Any, str, Path]]:
    """For each leaf: the dict that holds it, its key, and the path of its file."""
    if (inner := access.unwrapped(td)) is not td:
        yield from _file_names(inner, folder / "_tensordict" if is_tensorclass(td) else folder)
    elif isinstance(td, TheirStack):
        for position, member in enumerate(td.tensordicts):
            yield from _file_names(member, folder / str(position))
    elif isinstance(td, TheirDict):
        for key, value in list(access.entries(td).items()):
            name = access.escape_key(key, robust=True)
            if isinstance(value, torch.Tensor):
                yield td, key, folder / f"{name}.memmap"
            else:
                yield from _file_names(value, folder / name)


def _keep_files(td: Any, path: Path, temporary: Path) -> dict[Path, tuple[Any, str, Any]]:
    """Leaves that are in `path` already keep their files, so that every mapping of them lasts.

    Each is replaced by one that claims to be in the temporary directory, which tensordict then does
    not write.
    """
    kept, mappings = {}, Mappings()
    for level, key, name in _file_names(td, Path()):
        leaf = access.entries(level)[key]
        if (stand_in := _stand_in(leaf, path / name, mappings)) is not None:
            kept[name] = level, key, leaf
            access.replace_entries(level, {key: mapped.in_file(stand_in, str(temporary / name))})
    return kept


def replace(td: Any, prefix: Path, write: Callable[[Path], Any]) -> Any:
    """Run tensordict's `write` on a temporary directory, and put its dict in `prefix`."""
    path = prefix.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)

    def fill(name: str) -> Any:
        temporary, result = Path(name), None
        kept = _keep_files(td, path, temporary)
        try:
            _check_room(td, temporary, [access.entries(it)[key] for it, key, _ in kept.values()])
            result = write(temporary)
        finally:
            for it in (td,) if result is None else (td, result):
                mapped.rename_directory(it, temporary, prefix)
            for file, (level, key, leaf) in kept.items():
                if result is not td or mapped.file_of(leaf) == str(prefix.absolute() / file):
                    access.replace_entries(level, {key: leaf})
        for file in kept:
            if not (temporary / file).exists():
                (temporary / file).mkdir()  # which stands for the file that is to stay
        return result

    return _core.replace_directory(os.fsencode(path), fill)
