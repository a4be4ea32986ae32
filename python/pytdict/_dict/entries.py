"""Turning Python values into entries, and entries back into Python values."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from pytdict import _core
from pytdict._backend.arrays import NUMPY, Backend
from pytdict._backend.from_torch import is_torch_tensor
from pytdict._dict.base import is_foreign, new_dict, new_stack
from pytdict._dict.keys import Key, leaf_keys, parts_of
from pytdict._dict.lazy_stacks import has_exclusive_keys, members_of
from pytdict._dict.non_tensors import to_json, writable


def _has_shape(items: Any, shape: tuple[int, ...]) -> bool:
    return not shape or (
        isinstance(items, list)
        and len(items) == shape[0]
        and all(_has_shape(item, shape[1:]) for item in items)
    )


def as_dict(value: Any, shape: Sequence[int] = ()) -> Any:
    """A tensordict as it is, or else one of batch size `shape` over the same leaves."""
    if isinstance(value, _core.Dict):
        return value
    if is_foreign(value):
        return _from_foreign(value)
    if not isinstance(value, Mapping):
        raise TypeError(f"expected a tensordict or a dict, not {type(value).__name__}")
    td = new_dict(shape)
    put_all(td, value)
    return td


def _from_foreign(td: Any) -> Any:
    if hasattr(td, "tensordicts"):
        members = map(_from_foreign, td.tensordicts)
        return new_stack(members, td.stack_dim, td.names[td.stack_dim])
    ours = new_dict(td.batch_size, td.names)
    for key, item in td.items():
        put(ours, key, item)
    return ours


def put_all(td: _core.Dict, source: Any) -> None:
    """Paths go in last, as in tensordict, so they add to nested dicts given beside them."""
    paths = []
    for key, value in source.items():
        if isinstance(key, tuple) and len(key) > 1:
            paths.append((key, value))
        else:
            put(td, key, value)
    for key, value in paths:
        put(td, key, value)


def put(td: _core.Dict, key: Key, value: Any) -> None:
    """Bind anything that can be an entry."""
    entry = value if isinstance(value, _core.Dict) else NUMPY.to_tensor(value)
    if entry is not None:
        td._bind(key, entry)
        if isinstance(value, np.ndarray):
            _core.watch(value, entry, False)
    elif type(value).__name__ in ("NonTensorData", "MetaData"):
        put_json(td, key, value.data, False)
    elif type(value).__name__ == "NonTensorStack" or isinstance(value, np.ndarray):
        _put_list(td, key, value.tolist())
    elif isinstance(value, Mapping) or is_foreign(value):
        td._bind(key, as_dict(value, () if -1 in td._shape else td._shape))
    elif isinstance(value, list):
        _put_list(td, key, value)
    else:
        put_json(td, key, value, False)


def _put_list(td: _core.Dict, key: Key, items: Any) -> None:
    shape = shape_at(td, key)
    if isinstance(items, list) and items and all(isinstance(i, _core.Dict) for i in items):
        td._bind(key, new_stack(items, 0))
    elif _has_shape(items, shape):
        put_json(td, key, items, bool(shape))
    else:
        to_json(items)  # for its own errors first
        raise RuntimeError(
            f"key {key!r}: a list has a value for each element, nested as batch size "
            f"{list(shape)}; for one list that serves them all, use set_non_tensor()"
        )


def put_json(
    td: _core.Dict, key: Key, value: Any, per_element: bool, shape: tuple[int, ...] = ()
) -> None:
    """Values for each element have the batch size, unless they are given a `shape`."""
    td._bind_json(key, to_json(value), per_element, shape)


def shape_at(td: _core.Dict, key: Key) -> tuple[int, ...]:
    """The batch size of the dict that holds `key`, or would."""
    parts = parts_of(key) if _core.is_key(key) else ()
    while parts := parts[:-1]:
        if td._kind_at(parts) == _core.NESTED:
            return td._describe(parts)[2]
    return td._shape


def dtype_names(td: _core.Dict) -> set[str | None]:
    if td._kind == _core.LAZY_STACK:
        return {name for member in members_of(td) for name in dtype_names(member)}
    return {td._describe(key)[1] for key in leaf_keys(td)}


def to_plain_dict(
    td: _core.Dict, convert: Callable[[Any], Any], retain_none: bool
) -> dict[str, Any]:
    if has_exclusive_keys(td):
        raise RuntimeError("the members have exclusive keys; convert each of .tensordicts")
    plain = {}
    for key in td._keys():
        value = td._get(key)
        if isinstance(value, _core.Dict):
            value = to_plain_dict(value, convert, retain_none)
        elif td._kind_at(key) == _core.LEAF:
            value = convert(value)
        else:
            value = writable(value)
        if retain_none or value is not None:
            plain[str(key)] = value
    return plain


def is_empty(td: _core.Dict) -> bool:
    if td._has_dense_value():
        return False
    every_key = td._keys(_core.INCLUDE_NESTED)
    return all(td._kind_at(key) == _core.NESTED for key in every_key)


def with_tensors(
    value: Any, backend: Backend, from_tensordict: Callable[[Any, bool], Any], to_keep: bool = False
) -> Any:
    """`value` with the library's tensors in place of its arrays, and detached from autograd.

    `from_tensordict` converts the dicts of the tensordict package, which takes the PyTorch layer.
    """
    if isinstance(value, _core.Dict):
        return value
    if is_foreign(value):
        return from_tensordict(value, to_keep)
    if isinstance(value, Mapping):
        return {
            key: with_tensors(item, backend, from_tensordict, to_keep)
            for key, item in value.items()
        }
    return backend.to_tensor(value.detach() if is_torch_tensor(value) else value, to_keep) or value
