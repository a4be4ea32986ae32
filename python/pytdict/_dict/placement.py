"""Which device the leaves are on, copies to another, and pinning."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from typing import Any, Self

from pytdict import _core
from pytdict._device.places import (
    Device,
    Transfer,
    device_name,
    is_gpu,
    keep_until_done,
    place,
    place_on,
    stream_address,
)
from pytdict._dict.entries import Key
from pytdict._dict.structure import Structure


class Placement(Structure):
    _mapped_from: str | None = None  # the real path that writes reach

    def _has_leaves(self) -> bool:
        if self._kind == _core.LAZY_STACK:
            return any(member._has_leaves() for member in self._members())
        return bool(self._bytes or self._leaf_keys())

    @property
    def device(self) -> Any:
        """That of the leaves, if they all have the same; otherwise None."""
        return self._device

    @property
    def is_cuda(self) -> bool:
        return is_gpu(self._device)

    @property
    def is_cpu(self) -> bool:
        return self._device == "cpu"

    def _gpu(self) -> str | None:
        """A GPU that some leaf is on."""
        if (name := self._device) is not None:
            return name if is_gpu(name) else None
        pieces = self._pieces(lambda td: td._device is None)
        return next(filter(is_gpu, (piece._device for piece in pieces)), None)

    def _pieces(self, is_mixed: Callable[[Self], bool]) -> Iterator[Self]:
        """This dict; or if it is mixed, the pieces of its members or entries."""
        if not is_mixed(self):
            yield self
            return
        if self._kind == _core.LAZY_STACK:
            for member in self._members():
                yield from member._pieces(is_mixed)
            return
        for key in self._keys():
            if self._kind_at(key) == _core.NESTED:
                yield from self._get(key)._pieces(is_mixed)
            else:
                yield self._select((key,), 0)

    def _mean_for(self, device: str) -> Self:
        """Put a dict without leaves on a device, where those that it is given will go."""
        if device != "cpu" and not self._has_leaves():
            self._move(place_on(device))
        return self

    def _sent_to(self, device: str, non_blocking: bool = False) -> Self:
        """The leaves that are elsewhere go in one copy. If there are none, this is `self`."""
        home = self._device
        if home is None and self._has_dense_tree():
            return self._with_strays_sent_to(device, non_blocking)
        if home != device:
            return self._copied_to(device, non_blocking)
        if device == "cpu" or not self._has_unplaced_dict():
            return self
        result = self._shallow_copy()
        for key in self._keys():
            if self._kind_at(key) == _core.NESTED:
                result._bind(key, self._get(key)._sent_to(device))
        return result

    def _tips(self) -> Iterator[tuple[Key, str | None]]:
        """The keys at which branches end, with their devices. A dict without leaves has one too."""
        for key in self._keys():
            if (kind := self._kind_at(key)) != _core.NESTED:
                yield key, self._get_tensor(key).device if kind == _core.LEAF else None
                continue
            child = self._get(key)
            inner = [((key, rest), device) for rest, device in child._tips()]
            yield from inner if any(device for _, device in inner) else [(key, child._device)]

    def _with_strays_sent_to(self, device: str, non_blocking: bool) -> Self:
        tips = dict(self._tips())
        strays = tuple(key for key, found in tips.items() if found not in (None, device))
        moved = self._select(strays, 0)._copied_to(device, non_blocking)
        # Selecting makes the inner dicts anew, so they forget any device that they were made on.
        result = self._select(tuple(tips), 0)
        for key in strays:
            is_leaf = moved._kind_at(key) == _core.LEAF
            result._bind(key, moved._get_tensor(key) if is_leaf else moved._get(key))
        return result

    def _has_dense_tree(self) -> bool:
        nested = (self._get(key) for key in self._keys() if self._kind_at(key) == _core.NESTED)
        return self._kind == _core.DENSE and all(child._has_dense_tree() for child in nested)

    def _copied_to(self, device: str, non_blocking: bool) -> Self:
        return self.clone_async(device)[0] if non_blocking else self._clone(place_on(device))

    def _brought_here(self, other: Self, non_blocking: bool = False) -> Self:
        """`other` on this dict's device. A dict on the CPU, like a mixed one, takes anything."""
        home = self._device if self._is_on_device() else None
        return other if home is None else other._sent_to(home, non_blocking)

    def clone_async(self, device: Device = None, *, stream: Any = None) -> tuple[Self, Transfer]:
        """Start a copy on `stream`, or the current one. From a GPU to the CPU, it is pinned."""
        name = self._device if device is None else device_name(device)
        if name is None:
            raise RuntimeError("the leaves are on several devices; name one for the copy")
        gpu = name if is_gpu(name) else self._gpu()
        where = place(_core.PINNED) if gpu and name == "cpu" else place_on(name)
        copy, transfer = _core.clone_async(self, where, stream_address(stream, gpu))
        keep_until_done(transfer, self)
        return copy, Transfer(transfer, gpu)

    def copy_async_(self, source: Any, *, stream: Any = None) -> Transfer:
        """Start copy_() on `stream`, or the current one. Every key of `source` must be here."""
        source = self._as_dict(source)
        gpu = self._gpu() or source._gpu()
        transfer = _core.copy_async(self, source, stream_address(stream, gpu))
        keep_until_done(transfer, source)
        return Transfer(transfer, gpu)

    def is_pinned(self) -> bool:
        return self._pinned

    def pin_memory(self, num_threads: int | None = None, inplace: bool = False) -> Self:
        """The same values in pinned memory. Private leaves are copied, into one block.

        Those in a segment or shared file are pinned where they are, and go on being shared.
        """
        if self._pinned:
            return self
        if inplace or self.is_shared():
            result = self
        elif self._kind == _core.SUB_DICT and self._backing != _core.FILE and self.is_cpu:
            result = self._clone(place(_core.PINNED))
        else:
            result = self._shallow_copy()
        result._pin_here(alone=result is not self)
        return self._locked_alike(result)._warn_unless_pinned()

    def pin_memory_(self, num_threads: int | None = None) -> Self:
        """pin_memory(), in place. Views follow; arrays become read-only."""
        if not self._pinned:
            self._pin_here(alone=False)
        return self._warn_unless_pinned()

    def _pin_here(self, *, alone: bool) -> None:
        if not self.is_shared() and self._mapped_from is None:  # or it is pinned where it is
            self._check_not_borrowed()
        self._pin(alone)

    def _warn_unless_pinned(self) -> Self:
        if self._bytes and not self._pinned:
            reason = _core.memory_info("cpu")[-1]
            warnings.warn(f"the memory is usable, but not pinned: {reason}", RuntimeWarning, 3)
        return self

    def is_shared(self) -> bool:
        return self._backing == _core.SHM

    def _is_shared_in_part(self) -> bool:
        pieces = self._pieces(lambda td: td._backing == _core.MIXED)
        return any(piece.is_shared() for piece in pieces)

    def is_memmap(self) -> bool:
        return self._backing == _core.FILE

    def _locked_alike(self, result: Self) -> Self:
        if self._locked and result is not self:
            result._set_locked(True)
        return result
