"""Dicts that the library uses for longer than one call."""

from __future__ import annotations

from typing import Any

from pytdict._backend.arrays import NUMPY, Leaves
from pytdict._dict.base import is_tensordict
from pytdict._dict.structure import become
from pytdict._interop.convert import dict_of, for_caller, target, torch_backend, torch_handles


class Followed:
    """A dict that the library uses in many calls, between which PyTorch may move its leaves."""

    def __init__(self, value: Any, leaves: Leaves) -> None:
        self.td = value if is_tensordict(value) else dict_of(value, leaves)
        self._handle = target(self.td)
        self._places = self._find_places()

    def _find_places(self) -> Any:
        return None if self._handle is self.td else torch_handles().places_of(self.td)

    def handle(self) -> Any:
        """Always the same one, good until PyTorch next runs."""
        if (places := self._find_places()) != self._places:
            become(self._handle, target(self.td), True)
            self._places = places
        return self._handle

    def note_writes(self) -> None:
        if self._handle is not self.td:
            torch_handles().note_leaf_writes(self.td)


class Kept:
    """A dict that the library points into for as long as this lives, so that it may not move."""

    def __init__(self, td: Any, name: str) -> None:
        self.handle = target(td, name, to_keep=True)
        self.td: Any = None  # for a torch dict, the tensors that it has now
        self.leaves, self._holds = NUMPY, []
        if self.handle is not td:
            handles = torch_handles()
            self.td, self._holds = handles.detached(td), handles.hold(td)
            self.leaves = torch_backend()
            self.handle._mapped_from = handles.mapped_from(td)

    def like(self, handle: Any) -> Kept:
        """For one of the library's own dicts, in the same backend."""
        return Kept(for_caller(handle, self.leaves), "the dict")

    def lend(self, view: Any) -> Any:
        """What a caller is given for `view`, which is all of the handle."""
        return view if self.td is None else torch_handles().borrowed(self.td, view._mapped_from)

    def note_writes(self) -> None:
        if self.td is not None:
            torch_handles().note_leaf_writes(self.td)

    def seal(self) -> None:
        """Make the tensors read-only, as the library has made their memory."""
        if self.td is not None:
            torch_handles().make_read_only(self.td)

    def release(self) -> None:
        """Once the library has let go."""
        self.note_writes()
        self.handle, self._holds = None, []
