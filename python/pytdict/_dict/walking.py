"""Calling a function on every leaf, and converting dtypes that way."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pytdict import _core
from pytdict._backend.arrays import NUMPY
from pytdict._dict.base import NOT_GIVEN, D, new_dict
from pytdict._dict.entries import dtype_names, is_empty, put, put_json
from pytdict._dict.keys import Key
from pytdict._dict.lazy_stacks import for_each_member, members_of, restacked
from pytdict._dict.placement import gpu_of, on_device_of, sent_to
from pytdict._dict.shapes import empty
from pytdict._dict.structure import locked_alike


def objects_at(td: _core.Dict, key: Key) -> np.ndarray[Any, Any]:
    """A non-tensor entry's values: one for each element, or else one with no dims."""
    _, _, shape, per_element = td._describe(key)
    value = td._get(key)
    objects = np.empty(shape if per_element else (), dtype=object)
    for at in np.ndindex(objects.shape):
        objects[at] = functools.reduce(operator.getitem, at, value)
    return objects


@dataclass(slots=True)
class Walk:
    """Calls a function on each leaf of a dict, and builds a dict of the results."""

    call: Callable[..., Any]  # with the path, the leaf, and the others' leaves
    default: Any = NOT_GIVEN
    filter_empty: bool | None = False
    call_on_nested: bool = False
    keeps_inner_dims: bool = False  # the batch dims that a nested dict has beyond its parent's
    keeps_device: bool = True
    # Moves the dims of per-element non-tensor values that the result has to the front.
    arrange: Callable[[Any], Any] | None = None

    def over(
        self, td: _core.Dict, others: Sequence[Any], shape: Any = None, path: tuple[Key, ...] = ()
    ) -> Any:
        """The results under `shape`, or the same batch size; None if they are filtered out."""
        if td._kind == _core.LAZY_STACK and shape is None:
            return self._over_members(td, others, path)
        result = new_dict(td._shape, td._get_names()) if shape is None else new_dict(shape)
        any_result = False
        for key in td._keys():
            kind = td._kind_at(key)
            if kind == _core.NON_TENSOR:
                self._keep(td, key, result)
                any_result = True
                continue
            value = td._get(key)
            theirs = [self._entry_of(other, key) for other in others] if others else []
            if kind == _core.NESTED and not self.call_on_nested:
                theirs = [item if isinstance(item, _core.Dict) else {} for item in theirs]
                inner = shape + value._shape[len(td._shape) :] if self.keeps_inner_dims else shape
                value = self.over(value, theirs, inner, (*path, key))
            else:
                value = self.call((*path, key), value, *theirs)
            if value is not None:
                put(result, key, value)
                any_result = True
        if any_result and self.keeps_device and not path:
            return on_device_of(td, result)
        if any_result or self.filter_empty is False:
            return result
        return None if self.filter_empty or not is_empty(td) else result

    def _entry_of(self, other: Any, key: Key) -> Any:
        return other[key] if self.default is NOT_GIVEN else other.get(key, self.default)

    def _keep(self, td: _core.Dict, key: Key, result: _core.Dict) -> None:
        """Where the result has fewer dims, each element gets the list of values that it covers."""
        shape, (_, _, own_shape, per_element) = result._shape, td._describe(key)
        if not per_element or (shape == td._shape and not self.arrange):
            put_json(result, key, td._get(key), per_element, own_shape)
            return
        objects = objects_at(td, key)
        if self.arrange:
            objects = self.arrange(objects)
        elif shape[: objects.ndim] == objects.shape:
            added = tuple(range(objects.ndim, len(shape)))
            objects = np.broadcast_to(np.expand_dims(objects, added), shape)
        if objects.shape[: len(shape)] != shape:
            raise RuntimeError(
                f"key {key!r}: the non-tensor values of batch size {list(td._shape)} have no "
                f"place in batch size {list(shape)}; exclude the key"
            )
        put_json(result, key, objects.tolist(), bool(shape))

    def _over_members(self, stack: _core.Dict, others: Sequence[Any], path: tuple[Key, ...]) -> Any:
        members = members_of(stack)
        pieces = [for_each_member(stack, other) for other in others]
        results = [
            self.over(m, theirs, None, path) for m, *theirs in zip(members, *pieces, strict=True)
        ]
        if all(result is None for result in results):
            return None
        return restacked(
            stack,
            (
                empty(member) if result is None else result
                for member, result in zip(members, results, strict=True)
            ),
        )


def gives_views(td: _core.Dict) -> bool:
    """Whether a walk gets views of the leaves. Those of a sub-dict may be copies."""
    if td._kind == _core.LAZY_STACK:
        return all(gives_views(member) for member in members_of(td))
    nested = (td._get(key) for key in td._keys() if td._kind_at(key) == _core.NESTED)
    return td._kind == _core.DENSE and all(gives_views(child) for child in nested)


def to_device_and_dtype(td: D, name: str | None, dtype: Any, non_blocking: bool) -> D:
    if dtype is None or dtype_names(td) <= {NUMPY.dtype_name(dtype)}:
        return td if name is None else sent_to(td, name, non_blocking)
    if name is None:
        return cast(td, dtype)
    on_host = sent_to(td, "cpu") if gpu_of(td) else td
    return sent_to(cast(on_host, dtype, False), name, non_blocking)


def cast(td: D, dtype: Any, keeps_device: bool = True) -> D:
    walk = Walk(lambda _, leaf: NUMPY.cast(leaf, dtype), keeps_device=keeps_device)
    result: D = walk.over(td, ())
    return result


def as_type(td: D, name: str) -> D:
    return locked_alike(td, cast(td, NUMPY.dtype(name)))
