"""The library's handle for any dict that a caller gives: ours, tensordict's, or Python's."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

from pytdict._backend.arrays import Leaves
from pytdict._backend.from_torch import is_torch_tensor
from pytdict._dict.base import is_foreign, is_tensordict
from pytdict._dict.classes import TensorDictBase
from pytdict._dict.entries import as_dict
from pytdict._dict.structure import become


@functools.cache
def torch_handles() -> Any:
    """Imported on first use, when a tensordict has shown that PyTorch is there."""
    import pytdict.torch  # noqa: F401  (which defines the classes)
    from pytdict._torch import handles

    return handles


def leaves_of(value: object, default: Leaves) -> Leaves:
    """The backend that results take from `value`."""
    return getattr(type(value), "_leaves", default)


def converted(value: Any, leaves: Leaves, to_keep: bool = False) -> Any:
    if isinstance(value, TensorDictBase):
        return value
    if is_foreign(value):
        handles = torch_handles()
        return value if handles.is_non_tensor(value) else handles.to_handle(value, to_keep=to_keep)
    if isinstance(value, Mapping):
        return {key: converted(item, leaves, to_keep) for key, item in value.items()}
    return leaves.to_tensor(value.detach() if is_torch_tensor(value) else value, to_keep) or value


def source(value: Any, leaves: Leaves, shape: tuple[int, ...] = ()) -> Any:
    """To read during one call. A Python dict gets the batch size `shape`."""
    if isinstance(value, TensorDictBase):
        return value
    return as_dict(converted(value, leaves), shape)


def kept(value: Any, leaves: Leaves) -> Any:
    """To read after this call has returned."""
    return as_dict(converted(value, leaves, True))


def target(td: Any, name: str = "the target", *, to_keep: bool = False) -> Any:
    """To write to, and then note_writes(). Converting anything else might copy it."""
    if isinstance(td, TensorDictBase):
        return td
    if not is_foreign(td):
        raise TypeError(f"{name} is a tensordict, not {type(td).__name__}")
    return torch_handles().to_handle(td, to_write=True, to_keep=to_keep)


def note_writes(td: Any, handle: Any) -> None:
    if handle is not td:
        torch_handles().note_writes(td, handle)


def for_workers(td: Any, attached: int) -> Any:
    return torch_handles().for_workers(td, attached) if is_foreign(td) else td


def writable_tensors(td: Any) -> list[Any]:
    return list(torch_handles().writable_tensors(td)) if is_foreign(td) else []


def for_map(td: Any, *, to_write: bool) -> Any:
    """Workers use a whole segment or file in place."""
    if not is_foreign(td):
        return td
    handles = torch_handles()
    handle = None if handles.has_non_tensors(td) else handles.own_handle(td)
    return handles.to_handle(td, to_write=to_write) if handle is None else handle


@contextlib.contextmanager
def writing(td: Any, name: str = "the target") -> Iterator[Any]:
    handle = target(td, name)
    yield handle
    note_writes(td, handle)


class Followed:
    """A dict that the library uses in many calls, between which PyTorch may move its leaves."""

    def __init__(self, value: Any, leaves: Leaves) -> None:
        self.td = value if is_tensordict(value) else leaves.dict_of(value)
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
        self.leaves, self._holds = Leaves(), []
        if self.handle is not td:
            handles = torch_handles()
            self.td, self.leaves, self._holds = (
                handles.detached(td),
                handles.LEAVES,
                handles.hold(td),
            )
            self.handle._mapped_from = handles.mapped_from(td)

    def like(self, handle: Any) -> Kept:
        """For one of the library's own dicts, in the same backend."""
        return Kept(self.leaves.to_dict(handle), "the dict")

    def lend(self, view: Any) -> Any:
        """What a caller is given for `view`, which is all of the handle."""
        return view if self.td is None else torch_handles().borrowed(self.td, view._mapped_from)

    def note_writes(self) -> None:
        if self.td is not None:
            torch_handles().note_leaf_writes(self.td)

    def seal(self) -> None:
        """Make the tensors read-only, as the library has made their memory."""
        for leaf in () if self.td is None else self.td.values(True, True):
            leaf.__class__ = torch_handles().ReadOnlyTensor

    def release(self) -> None:
        """Once the library has let go."""
        self.note_writes()
        self.handle, self._holds = None, []


TensorDictBase._torch_layer = torch_handles
