"""Opening files. The library maps single files, and directories of ordinary tensors."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import tensordict
import torch

from pytdict import _core
from pytdict._device.places import PathLike
from pytdict._dict.classes import TensorDict as Handle
from pytdict._dict.files import Mode
from pytdict._dict.structure import check_not_borrowed
from pytdict._torch.files import directories
from pytdict._torch.files import metadata as file_metadata
from pytdict._torch.files.saving import as_mapped, bind_files, format_of, opened
from pytdict._torch.private_api import access, classes
from pytdict._torch.private_api.classes import TheirDict

_CPU = torch.device("cpu")


def open_path(cls: Any, /, path: PathLike, mode: Mode = "r", **options: Any) -> Any:
    """Map a saved dict of any format: read-only, copy-on-write ("c") or to write ("r+").

    `keys` and `rows` take a part of it. The other options are those of pytdict.TensorDict.open().
    """
    return opened(Handle.open(path, mode, **options))


def attach(cls: Any, /, name: str, mode: Mode = "r+") -> Any:
    """The dict that another process shared under `name`."""
    return opened(Handle.attach(name, mode))


def _skeleton(tree: directories.Meta) -> Any:
    """The dict that a directory describes, with None for each leaf. Leaves come first."""
    described = {key: it for key, it in tree.items() if isinstance(it, dict)}
    found: dict[str, Any] = {key: None for key, it in described.items() if "tree" not in it}
    found |= {key: _skeleton(it["tree"]) for key, it in described.items() if "tree" in it}
    device, names = tree.get("device", "None"), tree.get("_names")
    names = names if isinstance(names, list) and any(names) else None
    return access.new_torch_dict(found, tree["shape"], None if device == "None" else _CPU, names)


def _load_ordinary(folder: Path, mode: str | None) -> Any:
    """None if the library cannot, or finds a fault that tensordict may know what to do with."""
    try:
        if (tree := directories.plain_tree(folder)) is None:
            return None
        handle = Handle._open(folder, "c" if mode == "r" else "r+")
        if handle._has_unbatched():
            return None
        td = bind_files(_skeleton(tree), handle, folder, mode)
        return file_metadata.keep_metadata(td, handle._get_metadata())
    except (RuntimeError, OSError):
        return None


def load_memmap(
    cls: Any, /, prefix: Any, device: Any = None, non_blocking: bool = False, **options: Any
) -> Any:
    """Map a saved dict of any format. It takes tensordict's arguments.

    Writes reach a directory or a .tdict file, and for other formats stay in this process. A pickle
    in a directory is loaded only with `allow_pickle=True`.
    """
    check_not_borrowed(options.get("out"))
    if isinstance(prefix, str | os.PathLike) and os.path.isdir(prefix):
        return directories.read_whole(
            Path(prefix), lambda: _load(cls, prefix, device, non_blocking, options)
        )
    return _load(cls, prefix, device, non_blocking, options)


def _load(cls: Any, prefix: Any, device: Any, non_blocking: bool, options: dict[str, Any]) -> Any:
    out, mode = options.get("out"), options.get("mode")
    if isinstance(prefix, str | os.PathLike):
        path = Path(prefix)
        if path.is_file() and not _is_archive(path):
            return _load_file(path, device, out, mode)
        if (path / directories.META).exists():
            is_simple = (
                cls in classes.THEIRS
                and device is None
                and mode in (None, "r", "r+")
                and _core.torch_is_eager()
            )
            is_simple = is_simple and options.keys() <= {"mode", "allow_pickle", "num_threads"}
            if is_simple and (td := _load_ordinary(path, mode)) is not None:
                return td
            directories.check_whole(path)
            if "subpath" not in options and directories.has_unbatched(path):
                return _load_file(path, device, out, mode)
        elif path.is_dir() and any(path.glob("*.safetensors*")):
            return _load_file(path, device, out, mode)
    if options.get("allow_pickle") is None:
        options["allow_pickle"] = False
    td = _load_inherited(classes.THEIRS.get(cls, cls), prefix, device, non_blocking, **options)
    return (
        td
        if options.get("subpath")
        else file_metadata.keep_metadata(td, file_metadata.metadata_in(prefix))
    )


def load(cls: Any, /, prefix: Any, *args: Any, **options: Any) -> Any:
    """Like load_memmap(), but a single file is mapped copy-on-write, so writes never change it."""
    if (
        isinstance(prefix, str | os.PathLike)
        and Path(prefix).is_file()
        and format_of(prefix) == "native"
    ):
        options["mode"] = options.get("mode") or "c"
    return load_memmap(cls, prefix, *args, **options)


_load_inherited = classes.adopting(TheirDict.load_memmap.__func__)


def from_consolidated(cls: Any, /, filename: Any, *args: Any, **options: Any) -> Any:
    """Map a file that consolidate() wrote, or a .tdict file."""
    if format_of(filename) == "native":
        return opened(Handle.from_consolidated(filename))
    td = file_metadata.mark_unbatched(_from_consolidated(cls, filename, *args, **options))
    return file_metadata.keep_metadata(td, file_metadata.metadata_in(filename))


_from_consolidated = classes.adopting(TheirDict.from_consolidated.__func__)


def _is_archive(path: Path) -> bool:
    return path.suffix == ".tdz" or (not format_of(path) and tensordict.is_memmap_archive(path))


def _load_file(path: Path, device: Any, out: Any, mode: Any) -> Any:
    handle = Handle.open(path, mode) if mode == "c" else Handle.load_memmap(path, mode=mode)
    td = opened(handle)
    device = device if out is None else device or out.device
    if device is not None and torch.device(device) != _CPU:
        td = td.to(device)
    if out is None:
        return td
    if access.has_shared_level(out):
        raise RuntimeError("a shared dict cannot leave its segment; write with update_()")
    with out.unlock_():
        out.update(td)
    out._mapped_from, out._file_metadata = td._mapped_from, file_metadata.metadata_of(td)
    access.set_saved_path(out, access.saved_path(td))
    return out


def load_memmap_(td: Any, prefix: Any, *args: Any, **options: Any) -> Any:
    """load_memmap() into this dict, whose entries are replaced."""
    check_not_borrowed(td)
    path = Path(prefix)
    if format_of(path):
        return _load_file(path, None, td, options.get("mode"))
    if options.get("allow_pickle") is None:
        options["allow_pickle"] = False
    was_mapped = td.is_memmap()

    def read() -> None:
        if (path / directories.META).exists():
            directories.check_whole(path)
        # With the flag of a mapped dict, the last step would be to save it again.
        theirs = access.in_their_class(td)
        td._their_class.load_memmap_(
            theirs.unlock_() if was_mapped else theirs, prefix, *args, **options
        )
        td._file_metadata = file_metadata.metadata_in(prefix)

    directories.read_whole(path, read)
    td._handle = td._mapped_from = None
    if was_mapped and access.saved_path(td) is not None:
        as_mapped(td)
    if td.is_locked:
        access.relock(td)
    return td
