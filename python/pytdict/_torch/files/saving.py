"""Mapping and saving.

The library writes every single file, and directories of ordinary tensors. tensordict
writes any other directory, such as one with a tensorclass, but under a temporary name.
"""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import tensordict
import torch
from tensordict.utils import TensorDictFuture

from pytdict import _core
from pytdict._backend.mappings import Mappings
from pytdict._backend.storage import to_torch
from pytdict._device.places import PathLike, place
from pytdict._dict.classes import TensorDict as Handle
from pytdict._dict.files import Format, check_not_in_use, format_for
from pytdict._dict.structure import check_not_borrowed
from pytdict._torch import handles
from pytdict._torch.files import directories
from pytdict._torch.files import metadata as file_metadata
from pytdict._torch.moves.storages import following
from pytdict._torch.private_api import access, classes, mapped
from pytdict._torch.private_api.classes import TheirDict
from pytdict._torch.undo import keeping_structure

_CPU = torch.device("cpu")
# tensordict writes its own fields over entries of these names.
_RESERVED_KEYS = {"shape", "device", "_type"}


def format_of(prefix: Any) -> str | None:
    """The format that the path names, if it is a single file that tensordict cannot read."""
    name = None if prefix is None else _core.format_for_path(os.fsencode(prefix))
    return None if name in ("memmap", "tdz") else name


def _is_mapped_from(td: Any, prefix: Any) -> bool:
    return prefix is not None and bool(os.path.realpath(prefix) == td._mapped_from)


# Single files


def _handle_of(td: Any) -> Any:
    if td._mapped_from is not None and (handle := handles.own_handle(td)) is not None:
        return handle
    handle = handles.to_handle(td, to_save=True)
    handle._mapped_from, handle._is_borrowed = td._mapped_from, td._is_borrowed
    if (path := access.saved_path(td)) is not None and os.path.isfile(path):
        handle._saved_path = Path(path)
    return handle


def opened(handle: Any) -> Any:
    """A dict for a whole segment or file."""
    td = handles.from_handle(handle)
    td._handle, td._mapped_from = handle if handle._locked else None, handle._mapped_from
    access.set_saved_path(td, handle._saved_path)
    return td


def _follow(td: Any, handle: Any) -> Any:
    handles.rebind(td, handle)
    for level in access.dense_levels(td):
        access.set_flags(level, mapped=True)
    td._handle, td._mapped_from = handle, handle._mapped_from
    access.set_saved_path(td, handle._saved_path)
    return td


def _writes_to_file(td: Any, path: PathLike) -> bool:
    """Whether a leaf writes to the file through a mapping that tensordict made."""
    theirs = [
        leaf
        for leaf in access.tensors_in(td)
        if torch._C._has_storage(leaf) and leaf.is_cpu and not leaf.is_nested
        if leaf.untyped_storage().filename and not handles.mapping_of(leaf)
    ]
    mappings = Mappings() if theirs and os.path.isfile(path) else None
    return mappings is not None and any(mappings.writes_to(leaf, Path(path)) for leaf in theirs)


def _check_not_cut_off(td: Any, path: PathLike) -> None:
    if _writes_to_file(td, path):
        raise RuntimeError(
            f"the dict writes to {path}, and a new file would cut it off; flush() it, "
            "or save a clone() of it"
        )


def _save_with_library(td: Any, prefix: PathLike, **options: Any) -> Any:
    is_as_it_was = (options["format"] or format_of(prefix)) == "consolidated" and (
        td.is_consolidated() and options["existsok"] and options["metadata"] is None
    )
    if is_as_it_was and _writes_to_file(td, prefix):
        td.consolidate(prefix)
        return _sync(prefix)
    _check_not_cut_off(td, prefix)
    handle = _handle_of(td)
    may_follow = handle._follows_save(prefix, options["format"] or format_for(prefix))
    before = handle._addresses() if may_follow else None
    with (
        following(td, only_views=True, replaced=prefix) if may_follow else contextlib.nullcontext()
    ):
        result = handle.save(prefix, **options)
        if may_follow and handle._addresses() != before:  # its own file has been made anew
            _follow(td, handle)
            td._handle = handle if td.is_locked else None
            access.erase_caches(td)
    return None if result is None else opened(result)


def _map_file(td: Any, method: str, prefix: PathLike, copy_existing: bool, existsok: bool) -> Any:
    if method != "memmap_":
        return opened(getattr(_handle_of(td), method)(prefix, existsok=existsok))
    if access.has_shared_level(td):
        raise RuntimeError("a shared dict cannot move to a file; use memmap()")
    return _follow(td, _handle_of(td).memmap_(prefix, copy_existing, existsok=existsok)).lock_()


def _replace_file(td: Any, path: Path, write: Callable[[Path], Any]) -> Any:
    """Run tensordict's `write` on a temporary name. It is given back with the result."""
    check_not_in_use(path)
    _check_not_cut_off(td, path)
    if _mapped_leaves(td)._writes_to(os.fsencode(path)):
        raise RuntimeError(
            f"the dict writes to {path}, and a new file would cut it off; use save()"
        )

    def work(folder: str) -> Any:
        temporary = Path(folder, path.name)
        result = write(temporary)
        _waited_for(result)
        if path.exists():
            shutil.copymode(path, temporary)
        _sync(temporary)
        os.replace(temporary, path)
        return temporary, result

    done = _core.with_temp_directory(os.fsencode(path), work)
    _sync(path.parent)
    return done


def _archive(td: Any, path: Path, inherited: Callable[..., Any], options: dict[str, Any]) -> Any:
    if path.is_dir() or path.exists() and not options.get("existsok", True):
        return inherited(td, path, True, **options)  # which refuses
    path.resolve().parent.mkdir(parents=True, exist_ok=True)
    # tensordict would pack the directory that the dict came from, whatever that holds now.
    own, options["archive"] = access.saved_path(td), True
    access.set_saved_path(td, None)
    try:
        temporary, result = _replace_file(
            td, path.resolve(), lambda it: inherited(td, it, True, **options)
        )
    finally:
        access.set_saved_path(td, own)
    mapped.rename_directory(_waited_for(result), temporary, path)
    return result


def _waited_for(result: Any) -> Any:
    return result.result() if isinstance(result, TensorDictFuture) else result


# Directories


def _is_ordinary(td: Any) -> bool:
    leaves = _core.torch_leaves(td, access.VALUES)
    if leaves is None or not _core.torch_is_eager():
        return False
    if not all(it.is_cpu and it.layout is torch.strided and not it.is_nested for it in leaves):
        return False
    keys = (key for level in access.dense_levels(td) for key in access.entries(level))
    return all(map(directories.is_plain_key, keys))


def bind_files(td: Any, handle: Any, folder: Path | None, mode: str | None = None) -> Any:
    """Give `td` the leaves of `handle`, which is mapped from `folder` or from a nameless file."""
    new, start = {}, None if folder is None else f"{folder.absolute()}/"
    for key, value in access.entries(td).items():
        if isinstance(value, TheirDict):
            bind_files(value, handle._get(key), folder and folder / key, mode)
        else:
            new[key] = to_torch(handle._get_tensor(key))
            if value is not None or new[key].numel():  # tensordict loads no file for an empty one
                mapped.mapped_tensor(new[key], start and f"{start}{key}.memmap", mode)
    access.replace_entries(td, new)
    access.set_saved_path(td, None if mode == "r" else folder)
    return td


def as_mapped(td: Any) -> Any:
    for level in access.dense_levels(td):
        access.set_flags(level, mapped=True)
        access.set_device(level, _CPU)
    access.relock(td)
    return td


def _is_what_is_in(td: Any, folder: Path, tree: Any, mappings: Mappings) -> bool:
    found = access.entries(td)
    saved = {key: it for key, it in (tree or {}).items() if isinstance(it, dict)}
    names = (tree or {}).get("_names") or [None] * td.ndim
    if not tree or (saved.keys(), tree["shape"], names) != (found.keys(), [*td.shape], td.names):
        return False
    for key, value in found.items():
        if isinstance(value, TheirDict):
            is_same = _is_what_is_in(value, folder / key, saved[key].get("tree"), mappings)
        else:
            layout = saved[key].get("shape"), saved[key].get("dtype")
            is_same = layout == ([*value.shape], str(value.dtype)) and (
                not value.numel()
                or directories.is_all_of(value, folder / f"{key}.memmap", mappings)
            )
        if not is_same:
            return False
    return True


def _map_ordinary(td: Any, method: str, folder: Path | None) -> Any:
    """Have the library map a dict of ordinary tensors. None if it cannot."""
    if (handle := handles.try_handle(td, to_save=folder is not None)) is None:
        return None
    if folder is None:
        where = place(_core.FILE)
        like = method == "memmap_like"
        handle = handle._empty_like(handle._shape, where) if like else handle._clone(where)
    else:
        handle._write_file(folder, "memmap", True, _core.STRUCTURE_ONLY * (method == "memmap_like"))
        handle = Handle._open_saved(folder) if method == "memmap" else Handle._open(folder, "r+")
        if handle._mapped_from is None:
            return opened(handle)
    return as_mapped(bind_files(td if method == "memmap_" else td.copy(), handle, folder))


def _check_target(td: Any, folder: Path, existsok: bool) -> None:
    if not existsok and (folder / directories.META).exists():
        raise RuntimeError(f"a tensordict already exists in {folder}; pass existsok=True")
    for level in access.dense_levels(td):
        if taken := _RESERVED_KEYS & access.entries(level).keys():
            raise RuntimeError(f"a memmap directory cannot hold the key {taken.pop()!r}; rename it")


def _map_directory(
    td: Any, method: str, folder: Path, copy_existing: bool, existsok: bool, options: dict[str, Any]
) -> Any:
    _core.finish_save(os.fsencode(folder))
    _check_target(td, folder, existsok)
    files = [Path(it) for it in set(map(mapped.file_of, access.tensors_in(td))) if it]
    homes = {
        home.resolve().is_relative_to(folder.resolve()) for home in {it.parent for it in files}
    }
    is_ordinary = options.get("robust_key", True) and _is_ordinary(td)
    if is_ordinary and True in homes and method != "memmap_like":
        tree = directories.plain_tree(folder) if (folder / directories.META).exists() else None
        has_metadata = td._file_metadata in (None, (tree or {}).get(file_metadata.METADATA_KEY))
        if has_metadata and _is_what_is_in(td, folder, tree, Mappings()):
            flush(td)
            result = td if method == "memmap_" else td.copy()
            for level, path in _levels_with_paths(result, folder):
                access.set_saved_path(level, path)
            return as_mapped(result)
    check_not_in_use(folder)
    may_copy = copy_existing or method != "memmap_"
    theirs = (it for it in access.tensors_in(td) if not handles.mapping_of(it))
    may_lose_files = True in homes and any(map(mapped.file_of, theirs))
    is_plain_copy = is_ordinary and not may_lose_files and (may_copy or False not in homes)
    if is_plain_copy and (result := _map_ordinary(td, method, folder)) is not None:
        return result
    inherited = classes.adopting(getattr(td._their_class, method))
    with keeping_structure(td):
        return directories.replace(
            td,
            folder,
            lambda it: file_metadata.add_metadata(
                inherited(td, it, may_copy, **options), td._file_metadata, it
            ),
        )


def _levels_with_paths(td: Any, folder: Path) -> list[tuple[Any, Path]]:
    nested = [(it, key) for key, it in access.entries(td).items() if isinstance(it, TheirDict)]
    return [(td, folder), *(x for it, key in nested for x in _levels_with_paths(it, folder / key))]


def _map(td: Any, method: str, prefix: Any, copy_existing: bool, options: dict[str, Any]) -> Any:
    inherited = classes.adopting(getattr(td._their_class, method))
    if method == "memmap_":
        if prefix is None and td._mapped_from is not None:
            prefix = td._mapped_from
        if not _is_mapped_from(td, prefix):
            check_not_borrowed(td)
    if format_of(prefix) or _is_mapped_from(td, prefix):
        return _map_file(td, method, prefix, copy_existing, options.get("existsok", True))
    own = access.saved_path(td)
    if prefix is None and method != "memmap_like" and not format_of(own):
        prefix = own
    is_archive = options.get("archive")
    if is_archive is None:
        is_archive = method != "memmap_" and prefix is not None and Path(prefix).suffix == ".tdz"
    is_refused = options.get("compression") or (method == "memmap_" and access.has_shared_level(td))
    if torch.compiler.is_compiling():
        return inherited(td, prefix, copy_existing, **options)
    if prefix is not None and file_metadata.would_be_lost(td, is_archive):
        existsok, deflate = options.get("existsok", True), bool(options.get("compression"))
        if not is_archive or method != "memmap":
            return _map_file(td, method, prefix, copy_existing, existsok)
        _save_with_library(
            td, prefix, format="tdz", metadata=None, existsok=existsok, deflate=deflate
        )
        return opened(Handle.open(prefix, "c"))
    if is_archive and method != "memmap_" and prefix is not None:
        with keeping_structure(td):
            return _archive(td, Path(prefix), inherited, options)
    if is_archive or is_refused:
        with keeping_structure(td):
            return inherited(td, prefix, copy_existing, **options)
    is_late = options.pop("return_early", False) and options.get("num_threads", 0) > 1
    options.pop("atomic", None)
    if prefix is not None:
        existsok = options.pop("existsok", True)
        result = _map_directory(td, method, Path(prefix), copy_existing, existsok, options)
        file_metadata.keep_metadata(result, td._file_metadata)
    else:
        is_fresh = _is_ordinary(td) and not any(
            isinstance(leaf, tensordict.MemoryMappedTensor) for leaf in access.tensors_in(td)
        )
        result = _map_ordinary(td, method, None) if is_fresh else None
        if result is None:
            # tensordict would take the path of a single file for a directory.
            source = td if own is None or method == "memmap_like" else td.copy()
            result = inherited(source, None, copy_existing, **options)
    return TensorDictFuture([], result) if is_late else result


def memmap_(td: Any, prefix: Any = None, copy_existing: bool = False, **options: Any) -> Any:
    """Move the leaves to `prefix` as memmap() would copy them, and lock the dict.

    A dict that is in a directory already brings that up to date.
    """
    with following(td, only_views=True, replaced=prefix or td._mapped_from):
        result = _map(td, "memmap_", prefix, copy_existing, options)
        access.erase_caches(td)  # or writes to a dict that was locked go to its old leaves
    return result


def memmap(td: Any, prefix: Any = None, copy_existing: bool = False, **options: Any) -> Any:
    """A locked copy that is mapped from `prefix`, so that writes to it reach the disk.

    The path is a directory, or one file if it ends in .tdict. Without a path, it is a file that has
    no name. The options are tensordict's.
    """
    return _map(td, "memmap", prefix, copy_existing, options)


def memmap_like(td: Any, prefix: Any = None, copy_existing: bool = False, **options: Any) -> Any:
    """memmap() with leaves of zeros, whose space is reserved but not written."""
    return _map(td, "memmap_like", prefix, copy_existing, options)


def _has_files_in(td: Any, prefix: Any) -> bool:
    files = filter(None, map(mapped.file_of, access.tensors_in(td)))
    return any(Path(it).resolve().is_relative_to(Path(prefix).resolve()) for it in files)


def save_any(method: str, data: Any, prefix: Any, copy_existing: bool, **options: Any) -> Any:
    """save() or memmap(), of a dict that may be tensordict's own, or a tensorclass or the like."""
    inner = access.unwrapped(data)
    is_directory = prefix is not None and _core.format_for_path(os.fsencode(prefix)) in (
        None,
        "memmap",
    )
    if tensordict.is_tensorclass(data) and is_directory and "format" not in options:
        _check_target(inner, Path(prefix), options.pop("existsok", True))
        check_not_in_use(prefix)
        metadata, progress = options.pop("metadata", None), options.pop("progress", None)
        text = (
            file_metadata.metadata_of(data) if metadata is None else file_metadata.as_text(metadata)
        )
        result = directories.replace(
            data,
            Path(prefix),
            lambda it: file_metadata.add_metadata(data.memmap(it, True, **options), text, it),
        )
        if progress is not None:
            progress(inner.bytes(), inner.bytes())
        return result
    ours = handles.from_handle(inner) if isinstance(inner, _core.Dict) else handles.ours(inner)
    return getattr(file_metadata.as_plain(data, ours), method)(prefix, copy_existing, **options)


def save(
    td: Any,
    prefix: Any = None,
    copy_existing: bool = False,
    *,
    format: Format | None = None,
    deflate: bool = False,
    as_ragged: bool = False,
    metadata: Mapping[str, str] | None = None,
    progress: Callable[[int, int], object] | None = None,
    **options: Any,
) -> Any:
    """Write a copy of the dict. An interrupted save leaves what was at the path before.

    The format is `format`, or the one that the path's ending names, or else a memmap directory. A
    directory or a .tdz archive is mapped and returned, as in tensordict. Other formats give None.
    The keywords are those of pytdict.TensorDict.save().

    >>> TensorDict({"x": torch.arange(3)}, [3]).save("data.safetensors")
    >>> TensorDict.open("data.safetensors", "c")["x"]
    tensor([0, 1, 2])
    """
    is_own = _is_mapped_from(td, prefix)
    has_ours = deflate or as_ragged or metadata is not None or progress is not None
    if not (format or format_of(prefix) or has_ours or is_own):
        return td.memmap(prefix, copy_existing, **options)
    if not is_own and format in (None, "memmap") and _has_files_in(td, prefix):
        with keeping_structure(td):
            file_metadata.keep_metadata(
                td, None if metadata is None else file_metadata.as_text(metadata)
            )
            result = td.memmap(prefix, copy_existing, **options)  # which keeps them
        if progress is not None:
            progress(td.bytes(), td.bytes())
        return result
    return _save_with_library(
        td,
        prefix,
        format=format,
        existsok=options.get("existsok", True),
        deflate=deflate,
        as_ragged=as_ragged,
        metadata=metadata,
        progress=progress,
    )


def make_memmap_from_storage(td: Any, key: Any, storage: Any, *args: Any, **kwargs: Any) -> Any:
    """Add a mapped leaf over `storage`, as tensordict does, if the storage's file still exists."""
    if storage.filename and not os.path.exists(storage.filename):
        raise RuntimeError(f"{storage.filename} is gone: its directory has been saved over")
    return td._their_class.make_memmap_from_storage(td, key, storage, *args, **kwargs)


def flush(td: Any) -> None:
    """Wait until the values of file-backed leaves are on disk."""
    _mapped_leaves(td).flush()
    for leaf in access.tensors_in(td):
        if (file := mapped.file_of(leaf)) and not handles.mapping_of(leaf):
            if mapped.is_cut_off(leaf):
                raise RuntimeError(
                    f"{file} has been removed or replaced, so writes no longer reach its path; "
                    "save the dict to keep them"
                )
            _sync(file)


def _mapped_leaves(td: Any) -> Any:
    """A flat dict of the library's memory that the leaves lie in."""
    tensors = filter(None, map(handles.mapping_of, access.tensors_in(td)))
    return Handle({str(at): tensor for at, tensor in enumerate(tensors)})


def _sync(path: PathLike) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def consolidate(td: Any, filename: Any = None, **options: Any) -> Any:
    """A locked copy in one piece of memory, or in one file in tensordict's format."""
    if not options.get("inplace"):
        return _consolidate(td, filename, options)
    check_not_borrowed(td)
    with following(td, only_views=True):
        return _consolidate(td, filename, options)


def _consolidate(td: Any, filename: Any, options: dict[str, Any]) -> Any:
    inherited = classes.adopting(td._their_class.consolidate)
    if filename is None or td.is_consolidated() or torch.compiler.is_compiling():
        return inherited(td, filename, **options)
    if file_metadata.would_be_lost(td, True) and not options.get("inplace"):
        return opened(_handle_of(td).consolidate(filename))
    path = Path(filename).resolve()
    _, result = _replace_file(td, path, lambda temporary: inherited(td, temporary, **options))
    access.move_consolidated_file(_waited_for(result), path)
    return result
