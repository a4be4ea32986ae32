"""Dicts that were taken from a dict before it moved. They get views of its new leaves."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch.compiler import is_dynamo_compiling

from pytdict import _core
from pytdict._backend.read_only import ReadOnlyTensor
from pytdict._torch.private_api import access
from pytdict._torch.private_api.classes import TheirDict


def tracking_views(make: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a method to link the views that it makes to their dict, for rebind_views()."""

    @functools.wraps(make)
    def method(td: Any, *args: Any, **kwargs: Any) -> Any:
        result = make(td, *args, **kwargs)
        return result if is_dynamo_compiling() else _core.torch_link_views(td, result)

    return method


def tracking_nested_views(flatten_keys: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap flatten_keys() to link its result to each nested dict, which may move by itself."""

    @functools.wraps(flatten_keys)
    def method(td: Any, *args: Any, **kwargs: Any) -> Any:
        flat = flatten_keys(td, *args, **kwargs)
        if not is_dynamo_compiling():
            access.link_flattened(td, flat)
        return flat

    return method


class _Span(NamedTuple):
    storage: tuple[torch.device, int]
    start: int
    end: int

    def holds(self, other: _Span) -> bool:
        return self.storage == other.storage and self.start <= other.start < other.end <= self.end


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
        if view.requires_grad and not new.requires_grad:  # an optimizer may have this very tensor
            view.data = result
            return view
        return result.detach() if new.requires_grad and not view.requires_grad else result


def _values_of(leaf: Any) -> Any:
    return leaf.values() if getattr(leaf, "layout", None) is torch.jagged else leaf


def _storages_of(leaves: Iterable[Any]) -> set[Any]:
    return {span.storage for leaf in leaves if (span := _span_of(_values_of(leaf)))}


def _leaf_at(level: Any, key: str) -> Any:
    """The key may be one that flatten_keys() made."""
    found = access.entries(level) if isinstance(level, TheirDict) else {}
    first, _, rest = key.partition(".")
    return found.get(key) if key in found or not rest else _leaf_at(found.get(first), rest)


class _Moves:
    def __init__(self, pairs: list[tuple[Any, Any]]) -> None:
        self._jagged = {id(old): new for old, new in pairs if old.is_nested}
        self._to: dict[int, _Move] = {}
        self._from: dict[Any, list[_Move]] = {}
        for old, new in pairs:
            span, now = _span_of(_values_of(old)), _span_of(_values_of(new))
            if span and now and span.start != now.start:
                move = self._to[id(new)] = _Move(_values_of(old), _values_of(new), span)
                self._from.setdefault(span.storage, []).append(move)

    def applied_to(self, view: Any, same_key: Any) -> Any:
        """Leaves may overlap, as `obs` and the next `obs` do, so an address cannot always tell.

        `namesake` is what the dict that moved now has under the view's key.
        """
        if not (span := _span_of(view)):
            return self._jagged.get(id(view), view)
        if (move := self._to.get(id(same_key))) and move.span.holds(span):
            return move.applied_to(view)
        if (unmoved := _span_of(same_key)) and unmoved.holds(span):
            return view
        moves = [move for move in self._from.get(span.storage, ()) if move.span.holds(span)]
        if len({move.new.data_ptr() for move in moves}) > 1:
            return view.as_subclass(ReadOnlyTensor)
        return moves[0].applied_to(view) if moves else view


def rebind_views(td: Any, earlier_levels: list[Any], pairs: list[tuple[Any, Any]]) -> None:
    """Give the dicts that are views of `td` views of its new leaves.

    `pairs` has each old leaf whose storage could not follow, with its new one.
    """
    own = access.dense_levels(td)
    earlier = earlier_levels if len(earlier_levels) == len(own) else own
    views = {
        id(view): (view, source)
        for was, source in zip(earlier[::-1], own[::-1], strict=True)  # the outermost source wins
        for view in access.views_of(was)
    }
    if not views:
        return
    in_use = _storages_of(access.tensors_in(td)) | _storages_of(old for old, _ in pairs)
    for view, _ in list(views.values()):
        if in_use.isdisjoint(_storages_of(access.tensors_in(view))):
            access.unlink_view(view)  # or a loop that keeps views would look at each in every round
        for nested in access.dense_levels(view):
            views.setdefault(id(nested), (nested, None))
    for level in own:
        views.pop(id(level), None)
    moves = _Moves(pairs)
    for view, source in views.values():
        if access.is_flagged_shared(view):  # since then, with processes that would not follow
            continue
        changed = {
            key: new
            for key, old in access.entries(view).items()
            if (new := moves.applied_to(old, _leaf_at(source, key))) is not old
        }
        if changed:
            access.replace_entries(view, changed)
            access.erase_caches_above(view)
