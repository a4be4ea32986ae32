"""Dicts that were taken from a dict before it moved. They get views of its new leaves."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.compiler import is_dynamo_compiling

from pytdict import _core
from pytdict._torch import internals
from pytdict._torch.leaves import ReadOnlyTensor


def noting_views(make: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(make)
    def method(td: Any, *args: Any, **kwargs: Any) -> Any:
        result = make(td, *args, **kwargs)
        return result if is_dynamo_compiling() else _core.torch_note_views(td, result)

    return method


class _Span(NamedTuple):
    storage: tuple[torch.device, int]
    start: int
    end: int


def _span_of(leaf: Any) -> _Span | None:
    if not isinstance(leaf, torch.Tensor) or leaf.is_nested or not torch._C._has_storage(leaf):
        return None
    if not (leaf.numel() and (start := leaf.data_ptr())):
        return None
    reach = sum((size - 1) * stride for size, stride in zip(leaf.shape, leaf.stride(), strict=True))
    storage = leaf.device, leaf.untyped_storage().data_ptr()
    return _Span(storage, start, start + (reach + 1) * leaf.itemsize)


class _Move(NamedTuple):
    old: Any
    new: Any
    span: _Span

    def applied_to(self, view: Any) -> Any:
        old, new = self.old, self.new
        is_alike = (old.device, old.dtype) == (new.device, new.dtype) == (view.device, view.dtype)
        if is_alike and view is old and old.shape == new.shape:
            return new
        has_layout = old.stride() == new.stride() or (old.is_contiguous() and new.is_contiguous())
        if not (is_alike and has_layout) or view.is_conj() or view.is_neg():
            return view.as_subclass(ReadOnlyTensor)
        offset = new.storage_offset() + view.storage_offset() - old.storage_offset()
        result = new.as_strided(view.shape, view.stride(), offset)
        return result if view.requires_grad or not new.requires_grad else result.detach()


class _Moves:
    def __init__(self, pairs: list[tuple[Any, Any]], keys: dict[int, str]) -> None:
        self._jagged = {id(old): new for old, new in pairs if old.is_nested}
        self._over: dict[Any, list[_Move]] = {}
        for old, new in pairs:
            key = keys.get(id(new))
            if old.layout is new.layout is torch.jagged:
                old, new = old.values(), new.values()
            if (span := _span_of(old)) and (now := _span_of(new)) and span.start != now.start:
                for place in (span.storage, key), span.storage:
                    self._over.setdefault(place, []).append(_Move(old, new, span))

    def applied_to(self, key: str, view: Any) -> Any:
        """A leaf that was under two keys may have become two, so its own key is tried first."""
        if span := _span_of(view):
            for place in (span.storage, key), span.storage:
                for move in self._over.get(place, ()):
                    if move.span.start <= span.start and span.end <= move.span.end:
                        return move.applied_to(view)
        return self._jagged.get(id(view), view)


def take_along(td: Any, earlier_levels: list[Any], pairs: list[tuple[Any, Any]]) -> None:
    """`pairs` has the old leaves of `td` that are left with other memory, each with its new one."""
    own = {id(level): level for level in [*earlier_levels, *internals.dense_levels(td)]}
    views = [view for level in own.values() for view in internals.views_of(level)]
    if not views:
        return
    keys = {id(leaf): key for it in own.values() for key, leaf in internals.entries(it).items()}
    moves = _Moves(pairs, keys)
    levels = {id(level): level for view in views for level in internals.dense_levels(view)}
    for level in levels.values():
        # One that has been shared since stays with the processes that it is shared with.
        if id(level) in own or internals.is_flagged_shared(level):
            continue
        found = internals.entries(level).items()
        changed = {key: new for key, old in found if (new := moves.applied_to(key, old)) is not old}
        if changed:
            internals.replace_entries(level, changed)
            internals.erase_caches_above(level)
