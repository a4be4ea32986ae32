"""The items of a queue that are being written or read in place."""

from __future__ import annotations

import contextlib
import os
import warnings
from typing import Any

from pytdict import _core
from pytdict._backend.arrays import Backend
from pytdict._backend.from_torch import bump_versions
from pytdict._dict.keys import Key
from pytdict._interop import convert


class HeldItem:
    """A slot of a queue, which this process holds until the end of a `with` block."""

    def __init__(self, hold: _core.Hold, handle: Any, backend: Backend) -> None:
        self._hold, self._handle, self._backend = hold, handle, backend
        self._holder: int | None = os.getpid()
        self._item = convert.for_caller(handle, backend)

    @property
    def item(self) -> Any:
        """A view of the slot. When the hold ends it loses its keys, as the slot will be reused."""
        return self._item

    def _end(self, is_done: bool) -> None:
        try:
            self._hold.end(is_done)
        finally:
            self._holder = None
            self._empty_item()

    def _empty_item(self) -> None:
        if self._backend.is_torch:  # so that a later backward pass does not use another item
            bump_versions(*self._backend.versioned_leaves(self._item))
        with contextlib.suppress(RuntimeError):  # it is now part of some other locked dict
            self._item.unlock_().clear().lock_()

    def __enter__(self) -> Any:
        return self._item

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        if self._holder == os.getpid():
            self._end(kind is None)

    def __del__(self) -> None:
        if self._holder and hasattr(self, "_item"):
            self._empty_item()
        if self._holder == os.getpid():
            message = f"a {type(self).__name__} was dropped without being ended; use it in `with`"
            warnings.warn(message, ResourceWarning, stacklevel=1, source=self)


class Reservation(HeldItem):
    """A free slot of a queue, from Queue.reserve(), to fill in place.

    A `with` block gives `item`, and commits at its end, or aborts after an exception. A reservation
    that is dropped is aborted.
    """

    def __init__(
        self, hold: _core.Hold, handle: Any, backend: Backend, non_tensors: tuple[Key, ...]
    ) -> None:
        super().__init__(hold, handle, backend)
        # A torch dict keeps its non-tensor values in Python objects, which commit() has to copy.
        self._to_copy = non_tensors if backend.is_torch else ()
        if self._to_copy:
            self._item.unlock_().lock_()  # it then no longer counts as shared, and lets them change
        self._structure = self._find_structure()

    def _find_structure(self) -> Any:
        if self._backend.is_torch:
            leaves = self._backend.versioned_leaves(self._item)
            return list(self._item.keys(True)), [leaf.data_ptr() for leaf in leaves]
        return _core.shared_version(self._item)

    def commit(self) -> None:
        """Add the item to the queue. If that has been closed, abort and raise QueueClosed."""
        self._end(True)

    def abort(self) -> None:
        """Free the slot. No consumer will see it."""
        self._end(False)

    def _end(self, is_done: bool) -> None:
        try:
            commits = is_done and self._holder == os.getpid()
            if commits and self._find_structure() != self._structure:
                raise RuntimeError(
                    "an entry of the reserved item was replaced, added or removed, which does not "
                    "write to the slot; write in place, as with item.set_(key, value)"
                )
            if commits and self._to_copy:
                values = convert.torch_layer().to_handle(self._item).select(*self._to_copy)
                self._handle.update_(values)
        except BaseException:
            super()._end(False)
            raise
        super()._end(is_done)


class Delivery(HeldItem):
    """An item of a queue, from Queue.acquire(), to read in place.

    A `with` block gives `item`, and releases it at its end, or requeues it after an exception. A
    delivery that is dropped is requeued.

    - `redelivered`: whether another consumer had the item before, and died or requeued it.
    """

    def __init__(self, hold: _core.Hold, handle: Any, backend: Backend, redelivered: bool) -> None:
        super().__init__(hold, handle, backend)
        self.redelivered = redelivered

    def release(self) -> None:
        """Finish with the item, and free its slot."""
        self._end(True)

    def requeue(self) -> None:
        """Return the item to the front of the queue, to be delivered again and marked so."""
        self._end(False)
