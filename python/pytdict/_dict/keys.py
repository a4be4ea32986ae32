"""Keys, which are strings or nested tuples of strings, and the live view of them."""

from __future__ import annotations

from collections.abc import Iterator, KeysView
from typing import Any, TypeAlias

from pytdict import _core
from pytdict._stored_names import keep_stored_name

Key: TypeAlias = "str | tuple[Key, ...]"


def parts_of(key: Key) -> tuple[str, ...]:
    return (key,) if isinstance(key, str) else tuple(p for item in key for p in parts_of(item))


def key_of(parts: tuple[str, ...]) -> Key:
    return parts[0] if len(parts) == 1 else parts


def leaf_keys(td: _core.Dict) -> list[Key]:
    return td._keys(_core.INCLUDE_NESTED | _core.LEAVES_ONLY)


def check_same_keys(td: _core.Dict, other: _core.Dict) -> None:
    if differing := set(leaf_keys(td)) ^ set(leaf_keys(other)):
        raise KeyError(f"only one of the tensordicts has {sorted(differing, key=str)}")


@keep_stored_name
class Keys(KeysView[Key]):
    """A live view of a tensordict's keys."""

    def __init__(self, td: _core.Dict, nested: bool, leaves_only: bool, sort: bool) -> None:
        self._td, self._nested, self._leaves_only, self._sort = td, nested, leaves_only, sort

    def _list(self) -> list[Key]:
        flags = self._nested * _core.INCLUDE_NESTED | self._leaves_only * _core.LEAVES_ONLY
        keys = self._td._keys(flags)
        return sorted(keys, key=lambda key: ".".join(parts_of(key))) if self._sort else keys

    def __iter__(self) -> Iterator[Key]:
        return iter(self._list())

    def __len__(self) -> int:
        count = None if self._nested or self._leaves_only else self._td._key_count()
        return len(self._list()) if count is None else count

    def __contains__(self, key: Any) -> bool:
        if not _core.is_key(key):
            raise TypeError(f"a key is a string or a tuple of strings, not {key!r}")
        if not self._nested and len(parts_of(key)) > 1:
            raise TypeError("to look for a nested key, ask for keys(include_nested=True)")
        kind = self._td._kind_at(key)
        return kind == _core.LEAF if self._leaves_only else bool(kind)

    def __repr__(self) -> str:
        return f"Keys({self._list()})"
