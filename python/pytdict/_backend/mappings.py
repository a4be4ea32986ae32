"""Which file a tensor is mapped from. tensordict knows only the name that the file once had."""

from __future__ import annotations

import bisect
import mmap
import os
from pathlib import Path
from typing import Any


def inode_of(path: str | Path) -> int | None:
    try:
        return os.stat(path).st_ino
    except OSError:
        return None


class Mappings:
    """The memory mappings that this process has now."""

    def __init__(self) -> None:
        lines = Path("/proc/self/maps").read_bytes().splitlines()
        self._rows = [line.split(maxsplit=5) for line in lines]
        self._starts = [int(row[0].partition(b"-")[0], 16) for row in self._rows]

    def _row_of(self, leaf: Any) -> list[bytes]:
        return self._rows[bisect.bisect(self._starts, leaf.untyped_storage().data_ptr()) - 1]

    def has_inode_of(self, leaf: Any, path: str | Path) -> bool:
        return int(self._row_of(leaf)[4]) == inode_of(path)

    def _is_in(self, leaf: Any, path: Path) -> bool:
        """The file that is there now, and not one that a later save has replaced."""
        name = self._row_of(leaf)[5:]
        return bool(name) and self.has_inode_of(leaf, path) and name == [bytes(path.resolve())]

    def writes_to(self, leaf: Any, path: Path) -> bool:
        return self._row_of(leaf)[1] == b"rw-s" and self._is_in(leaf, path)

    def writes_to_any_file(self, leaf: Any) -> bool:
        """Shared memory does not count, though the kernel lists it as a file."""
        addresses, access, *_, path = self._row_of(leaf)
        start, end = (int(it, 16) for it in addresses.split(b"-"))
        is_file = not path.startswith((b"/dev/", b"/memfd:", b"/SYSV"))
        return start <= leaf.data_ptr() < end and access == b"rw-s" and is_file

    def starts_file(self, leaf: Any, path: Path) -> bool:
        addresses, _, offset, *_ = self._row_of(leaf)
        is_start = addresses.startswith(b"%08x-" % leaf.data_ptr()) and not int(offset, 16)
        return is_start and self._is_in(leaf, path)


def has_lost_file(leaf: Any, name: str | None) -> bool:
    """Whether a leaf that was mapped from `name` would find another file there now, or none."""
    if name is None:
        return False
    storage = leaf.untyped_storage()
    start, size = storage.data_ptr(), storage.nbytes()
    try:
        now = os.readlink(
            f"/proc/self/map_files/{start:x}-{start + size + -size % mmap.PAGESIZE:x}"
        )
    except OSError:  # it is not the whole of a mapping
        return False
    return now != os.path.realpath(name) and not Mappings().has_inode_of(leaf, name)
