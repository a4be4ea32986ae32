"""Preparing and checking the source of a write."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from pytdict import _core
from pytdict._backend.arrays import is_array
from pytdict._dict.entries import as_dict
from pytdict._dict.keys import Key
from pytdict._dict.placement import has_leaves, start_copy


def source_of(
    source: Any, keywords: dict[str, Any], keys: Iterable[Key] | None, shape: Any = ()
) -> Any:
    td = as_dict({} if source is None else source, shape)
    if keywords:
        td = td._shallow_copy()
        td._bind_all(as_dict(keywords, td._shape))
    if isinstance(keys, str):
        raise TypeError(f"keys_to_update is a list of keys, such as {[keys]}")
    return td if keys is None else td._select(tuple(keys), _core.SKIP_MISSING)


def write_or_bind(td: _core.Dict, source: _core.Dict) -> None:
    """Write the keys that `td` has and bind the others. The source is not broadcast."""
    if any(-1 != a != b != -1 for a, b in zip(td._shape, source._shape, strict=False)):
        raise RuntimeError(f"batch size {list(source._shape)} is not {list(td._shape)}")
    td._write_or_bind(source)


def one_entry(td: _core.Dict, key: Key, value: Any, shape: tuple[int, ...]) -> Any:
    td._describe(key)  # it must exist
    return as_dict({key: value}, shape)


def is_leaf_write(td: _core.Dict, key: Key, value: Any) -> bool:
    return is_array(value) or td._kind_at(key) == _core.LEAF


def is_fill(td: _core.Dict, key: Key, value: Any) -> bool:
    """A Python number has no dtype to wrap around from, so it must fit, as in fill_()."""
    return type(value) in (int, float) and td._kind_at(key) == _core.LEAF


def rows_from(td: _core.Dict, source: Any, index: Any) -> Any:
    """A plain dict has the batch size of the rows, unless it is to be broadcast over them."""
    shape = td._sub(index)._shape
    try:
        return as_dict(source, shape)
    except RuntimeError:
        return as_dict(source)


def start_update(td: _core.Dict, source: _core.Dict) -> None:
    try:
        start_copy(td, source)
    except KeyError:
        every_key = source._keys(_core.INCLUDE_NESTED)
        known = source._exclude(tuple(key for key in every_key if not td._kind_at(key)))
        if has_leaves(source) and not has_leaves(known):
            raise
        start_copy(td, known)
