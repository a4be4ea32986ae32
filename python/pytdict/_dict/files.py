"""Where the leaves live: shared memory, mapped files and saves."""

from __future__ import annotations

import json
import os
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias

from pytdict import _core
from pytdict._device.places import Device, PathLike, device_name, place, place_on
from pytdict._dict.arithmetic import Arithmetic
from pytdict._dict.entries import Key
from pytdict._errors import retyped

Mode: TypeAlias = Literal["r", "c", "r+"]
Format: TypeAlias = Literal[
    "native", "memmap", "consolidated", "tdz", "safetensors", "npy", "npz", "lz4"
]

_ACCESS = {"r": _core.READ_ONLY, "c": _core.COPY_ON_WRITE, "r+": _core.READ_WRITE}
_WRITABLE_FILES = ("native", "consolidated", "safetensors", "npy")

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


def _format_for(path: PathLike) -> str:
    return _core.format_for_path(os.fsencode(path)) or "memmap"


def _listed(keys: Iterable[Key]) -> tuple[Key, ...]:
    listed = (keys,) if isinstance(keys, str) else tuple(keys)
    if not listed:
        raise ValueError("keys must name one or more, or be None for all")
    if isinstance(keys, tuple) and len(keys) > 1 and all(isinstance(key, str) for key in keys):
        raise TypeError(f"keys={keys} could be one key or several: write {[keys]} or {list(keys)}")
    return listed


class Storage(Arithmetic):
    _saved_path: Path | None = None
    _consolidated = False

    def is_consolidated(self) -> bool:
        return self._consolidated and self._locked

    @property
    def saved_path(self) -> Path:
        if self._saved_path is None:
            raise AttributeError("the tensordict was not mapped from a path, or is a view")
        return self._saved_path

    def _note_path(self, path: PathLike, writes_through: bool) -> None:
        self._saved_path = Path(path)
        self._mapped_from = os.path.realpath(path) if writes_through else None

    def _borrowed_from(self, mapped_from: str | None) -> Self:
        self._mapped_from, self._is_borrowed = mapped_from, True
        return self

    def _lives_at(self, path: PathLike) -> bool:
        return self._mapped_from == os.path.realpath(path) and self._backing != _core.HEAP

    def _follows_save(self, path: PathLike, format: str) -> bool:
        """Whether it is mapped anew when saved there, so that its writes still reach the path."""
        if self._lives_at(path) and format == _mappable_format(path):
            return True
        is_root = self._saved_path is not None
        return is_root and format in _WRITABLE_FILES and self._writes_to(os.fsencode(path))

    def share_memory_(self, name: str | None = None, *, non_tensor_bytes: int = 0) -> Self:
        """Move the leaves into one segment, and lock. Views follow; arrays become read-only.

        With a `name`, unrelated processes can attach(). `non_tensor_bytes` gives each element room
        for a non-tensor value of its own.
        """
        if not self.is_shared():
            self._check_not_borrowed()
        self._move(place(_core.SHM, name, non_tensor_bytes))
        return self

    @classmethod
    def attach(cls, name: str, mode: Mode = "r+") -> Self:
        """The dict that another process shared under `name`."""
        return _core.attach(os.fsencode(name), access_for(mode))  # type: ignore[no-any-return]

    def flush(self) -> None:
        """Wait until the values of file-backed leaves are on disk."""
        self._flush()

    def populate(self) -> Self:
        """Take the page faults of shared leaves now."""
        self._populate()
        return self

    @classmethod
    def open(
        cls,
        path: PathLike,
        mode: Mode = "r",
        *,
        keys: Iterable[Key] | None = None,
        rows: range | None = None,
        verify: bool = False,
        skip_pickles: bool = False,
        max_memory: int = 0,
    ) -> Self:
        """Map a saved dict of any format: read-only, copy-on-write ("c") or to write ("r+")."""
        if rows is not None and (rows.step != 1 or not rows):
            raise ValueError(f"rows must be adjacent, and one or more, unlike {rows}")
        flags = verify * _core.VERIFY | skip_pickles * _core.SKIP_PICKLES
        return cls._open(path, mode, flags, () if keys is None else _listed(keys), rows, max_memory)

    @classmethod
    def _open(
        cls,
        path: PathLike,
        mode: Mode,
        flags: int = _core.SPARSE,
        wanted: tuple[Key, ...] = (),
        rows: range | None = None,
        max_memory: int = 0,
    ) -> Self:
        """By default holes stay holes, as in tensordict."""
        first, count = (0, 0) if rows is None else (rows.start, len(rows))
        td: Self
        td, format, _, skipped = _core.open(
            os.fsencode(path),
            access_for(mode),
            flags | _core.ALIGN,
            wanted,
            first,
            count,
            max_memory,
        )
        if skipped:
            warnings.warn(f"{path}: left out the pickled {', '.join(skipped)}", stacklevel=3)
        # A part must never be saved over the whole.
        is_whole = not wanted and rows is None and not skipped
        td._note_path(path, mode == "r+" and is_whole and format == _mappable_format(path))
        return td

    @classmethod
    def read_metadata(cls, path: PathLike) -> dict[str, str]:
        """What a file says of itself: the `metadata` of its save."""
        arguments = (_core.READ_ONLY, _core.STRUCTURE_ONLY, (), 0, 0, 0)
        metadata = _core.open(os.fsencode(path), *arguments)[2]
        return dict(json.loads(metadata or "{}"))

    @classmethod
    def load_memmap(
        cls,
        prefix: PathLike,
        device: Device = None,
        non_blocking: bool = False,
        *,
        out: Any = None,
        mode: Literal["r", "r+"] | None = None,
        robust_key: bool | None = None,
        num_threads: int = 0,
    ) -> Self:
        """Unlocked, as in tensordict. Writes reach a directory or .tdict file that can be written.

        With mode "r", and for other formats, they stay in this process. On a `device`, which by
        default is that of `out`, it is a copy.
        """
        if out is not None:
            out._check_may_leave()
        home = "cpu" if out is None else out._device or "cpu"
        target = home if device is None else device_name(device)
        if mode not in (None, "r", "r+"):
            raise ValueError(f"mode is 'r', 'r+' or None, not {mode!r}")
        in_place = os.path.isdir(prefix) or _format_for(prefix) == "native"
        try:
            td = cls._open(prefix, "r+" if mode == "r+" or (in_place and not mode) else "c")
        except MemoryError:  # more leaves than a process may map
            if mode:
                raise
            td = cls.open(prefix)
        except OSError:
            if mode or os.access(prefix, os.W_OK) and not _has_protected_file(prefix):
                raise
            td = cls.open(prefix, "c")
        td = td._sent_to(target, non_blocking)
        if out is not None:
            return out._take_over(td)  # type: ignore[no-any-return]
        (td if (parent := td._parent()) is None else parent)._set_locked(False)
        return td

    load = load_memmap

    def _take_over(self, opened: Self, *, is_move: bool = False) -> Self:
        """Bind the entries of a dict that was just opened. The lock stays as it is."""
        was_locked = self._locked
        self._rebind(opened.copy(), not is_move)
        if not was_locked:
            self._set_locked(False)
        self._saved_path, self._mapped_from = opened._saved_path, opened._mapped_from
        return self

    def load_memmap_(self, prefix: PathLike) -> Self:
        return self.load_memmap(prefix, out=self)

    load_ = load_memmap_

    def save(
        self,
        prefix: PathLike,
        copy_existing: bool = False,
        *,
        format: Format | None = None,
        existsok: bool = True,
        deflate: bool = False,
        as_ragged: bool = False,
        metadata: Mapping[str, str] | None = None,
        progress: Callable[[int, int], object] | None = None,
        num_threads: int = 0,
        robust_key: bool | None = None,
    ) -> Any:
        """Write a copy, safely, in the format that the path's ending names, or as a directory.

        A directory is mapped and returned, as in tensordict. Other formats give None.
        """
        name = format or _format_for(prefix)
        flags = deflate * _core.DEFLATE | as_ragged * _core.AS_RAGGED
        described = None if metadata is None else json.dumps(dict(metadata))
        self._write_file(prefix, name, existsok, flags, described, progress)
        return self._open_saved(prefix) if name == "memmap" else None

    @classmethod
    def _open_saved(cls, path: PathLike) -> Self:
        """Read-only if it has more leaves than a process may map, or its mount takes no writes."""
        try:
            return cls._open(path, "r+")
        except (MemoryError, OSError):
            return cls.open(path)

    dumps = save

    def _write_file(
        self,
        path: PathLike,
        format: str,
        existsok: bool,
        flags: int = 0,
        metadata: str | None = None,
        progress: Callable[[int, int], object] | None = None,
    ) -> None:
        _make_parents(path)
        follows = existsok and not flags and self._follows_save(path, format)
        if follows and self._is_saved_at(os.fsencode(path), format, metadata):
            self._flush()
            if progress is not None:
                progress(self._bytes, self._bytes)
            return
        check_not_in_use(path)
        if follows:
            self._check_may_leave()
            self._check_can_rebind()
        if format == "memmap" and not existsok and os.path.isdir(path):
            existsok = not os.path.lexists(Path(path, "meta.json"))
        flags |= 0 if existsok else _core.NO_REPLACE
        try:
            self._save(os.fsencode(path), format, flags, metadata, progress, follows)
        except FileExistsError as error:
            raise (error if existsok else retyped(error, RuntimeError)) from None
        if follows:
            self._take_over(self._open(path, "r+"), is_move=True)

    def _mapped_copy(self, prefix: PathLike, existsok: bool, flags: int = 0) -> Self:
        format = _format_for(prefix)
        if format not in ("memmap", "native", "tdz"):
            raise ValueError(f"writes could not reach {prefix}; use save()")
        self._write_file(prefix, format, existsok, flags)
        return self._open(prefix, "c" if format == "tdz" else "r+")

    def memmap(
        self,
        prefix: PathLike | None = None,
        copy_existing: bool = False,
        *,
        num_threads: int = 0,
        existsok: bool = True,
        robust_key: bool | None = None,
    ) -> Self:
        """A locked copy in a directory; in one file if the path ends in .tdict, or is None."""
        if prefix is None:
            return self._clone(place(_core.FILE))
        return self._mapped_copy(prefix, existsok)

    def memmap_like(
        self,
        prefix: PathLike | None = None,
        copy_existing: bool = False,
        *,
        num_threads: int = 0,
        existsok: bool = True,
        robust_key: bool | None = None,
    ) -> Self:
        """memmap() with leaves of zeros, whose space is reserved but not written."""
        if prefix is not None and _format_for(prefix) != "native":
            return self._mapped_copy(prefix, existsok, _core.STRUCTURE_ONLY)
        if prefix is not None:
            check_not_in_use(prefix)
            _make_parents(prefix)
        td = self._empty_like(self._shape, place(_core.FILE, prefix, 0, existsok * _core.REPLACE))
        if prefix is not None:
            td._note_path(prefix, True)
        return td

    def memmap_(
        self,
        prefix: PathLike | None = None,
        copy_existing: bool = False,
        *,
        num_threads: int = 0,
        existsok: bool = True,
        robust_key: bool | None = None,
    ) -> Self:
        """memmap(), in place. A dict that is in a directory already brings that up to date."""
        home = self._mapped_from if self._backing != _core.HEAP else None
        if not (home if prefix is None else self._lives_at(prefix)):
            self._check_not_borrowed()
        if prefix is None and home is None:
            self._move(place(_core.FILE))
            return self
        path = prefix or home or ""
        if self._kind == _core.SUB_DICT or self._is_shared_in_part():
            raise RuntimeError("a sub-dict or shared dict cannot move to a file; use memmap()")
        if home and not self._lives_at(path) and not copy_existing:
            raise RuntimeError(f"the dict is in {home}; pass copy_existing=True")
        if _format_for(path) == "tdz":
            raise ValueError(f"writes could not reach {path}; use save()")
        self._check_can_rebind()
        if existsok and self._lives_at(path):
            self._write_file(path, _mappable_format(path), existsok)
        else:
            self._take_over(self._mapped_copy(path, existsok), is_move=True)
        self._set_locked(True)
        return self

    def _check_may_leave(self) -> None:
        self._check_not_borrowed()
        if self._is_shared_in_part():
            raise RuntimeError(
                "a shared dict cannot leave the segment that others may be using; "
                "clone() it, or write with update_()"
            )

    def _check_can_rebind(self) -> None:
        """Raises if a locked dict holds this one."""
        if self._locked:
            self._set_locked(False)
            self._set_locked(True)

    def consolidate(
        self,
        filename: PathLike | None = None,
        *,
        num_threads: int = 0,
        device: Device = None,
        inplace: bool = False,
        share_memory: bool = False,
        pin_memory: bool = False,
        metadata: bool = False,
    ) -> Self:
        """A locked copy in one piece of memory, or in one file in tensordict's format."""
        target = None if device is None else device_name(device)
        on_host = share_memory or pin_memory or filename is not None
        if on_host and target not in (None, "cpu"):
            raise RuntimeError(f"a file, shared or pinned memory is on the CPU, not on {target}")
        if inplace:
            self._check_may_leave()
            self._check_can_rebind()
        if filename is not None:
            self._write_file(filename, "consolidated", True)
            td = self.open(filename, "r+")
        elif on_host:
            td = self._clone(place(_core.SHM if share_memory else _core.PINNED)).lock_()
        else:
            td = self._clone(None if target is None else place_on(target)).lock_()
        if pin_memory:
            td.pin_memory_()
        if inplace:
            self._rebind(td, False)
            self._saved_path, self._mapped_from = td._saved_path, td._mapped_from
            td = self
        td._consolidated = True
        return td

    @classmethod
    def from_consolidated(cls, filename: PathLike) -> Self:
        """Writes stay in this process."""
        td = cls.open(filename, "c")
        td._set_locked(False)
        return td


def _make_parents(path: PathLike) -> None:
    Path(path).absolute().parent.mkdir(parents=True, exist_ok=True)


def _mappable_format(path: PathLike) -> str:
    return "native" if _format_for(path) == "native" else "memmap"


def _has_protected_file(directory: PathLike) -> bool:
    return not all(os.access(path, os.W_OK) for path in Path(directory).rglob("*.memmap"))
