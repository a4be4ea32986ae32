"""Dicts that the library uses for longer than one call."""

from __future__ import annotations

from typing import Any

from pytdict._backend.arrays import NUMPY, Backend
from pytdict._dict.base import is_tensordict
from pytdict._dict.structure import become
from pytdict._interop.convert import dict_of, for_caller, target, torch_backend, torch_layer


class TrackedDict:
    """A dict that the library uses in many calls, between which PyTorch may move its leaves."""

    def __init__(self, value: Any, backend: Backend) -> None:
        self.td = value if is_tensordict(value) else dict_of(value, backend)
        self._handle = target(self.td)
        self._places = self._find_places()

    def _find_places(self) -> Any:
        return None if self._handle is self.td else torch_layer().places_of(self.td)

    def handle(self) -> Any:
        """The same handle each time, pointed at the present leaves until PyTorch next runs."""
        if (places := self._find_places()) != self._places:
            become(self._handle, target(self.td), True)
            self._places = places
        return self._handle

    def after_write(self) -> None:
        if self._handle is not self.td:
            torch_layer().bump_leaf_versions(self.td)


class HeldDict:
    """A dict that the library points into, whose storages may not move while this lives."""

    def __init__(self, td: Any, name: str) -> None:
        self.handle = target(td, name, to_keep=True)
        self.td: Any = None  # for a torch dict, the tensors that it has now
        self.backend, self._holds = NUMPY, []
        if self.handle is not td:
            handles = torch_layer()
            self.td, self._holds = handles.detached(td), handles.hold(td)
            self.backend = torch_backend()
            self.handle._mapped_from = handles.mapped_from(td)

    def like(self, handle: Any) -> HeldDict:
        """Hold one of the library's own dicts, in the same backend."""
        return HeldDict(for_caller(handle, self.backend), "the dict")

    def borrowed(self, view: Any) -> Any:
        """What a caller is given for `view`, which is all of the handle."""
        return view if self.td is None else torch_layer().borrowed(self.td, view._mapped_from)

    def after_write(self) -> None:
        if self.td is not None:
            torch_layer().bump_leaf_versions(self.td)

    def make_read_only(self) -> None:
        """Make the tensors read-only, as the library has made their memory."""
        if self.td is not None:
            torch_layer().make_read_only(self.td)

    def release(self) -> None:
        """Let the storages move again. The library must have let go of them."""
        self.after_write()
        self.handle, self._holds = None, []
