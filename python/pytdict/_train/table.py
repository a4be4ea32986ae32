"""The caller's dict behind a cache or a bag."""

from __future__ import annotations

from typing import Any

from pytdict import _core
from pytdict._dict.files import tables_in_use
from pytdict._interop import convert
from pytdict._interop.tracking import HeldDict


class Table:
    """The caller's dict behind a cache or bag, which may be given other memory between calls."""

    def __init__(self, td: Any) -> None:
        self.td, self.held = td, HeldDict(td, "the table")
        self.handle = self.held.handle
        self._places = self._find_places()
        tables_in_use[self] = self.handle

    def _find_places(self) -> Any:
        return None if self.handle is self.td else convert.torch_layer().places_of(self.td)

    def sync(self, core: _core.Cache | _core.Bag) -> None:
        """Point the library at what the dict has now."""
        if (places := self._find_places()) == self._places:
            core.follow(self.handle, False)
            return
        held = HeldDict(self.td, "the table")
        core.follow(held.handle, True)
        self.held, self.handle, self._places = held, held.handle, places
        tables_in_use[self] = self.handle
