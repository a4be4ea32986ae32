"""Options that are one of a few names."""

from __future__ import annotations

from typing import Any


def number_of(what: str, name: Any, names: tuple[Any, ...]) -> int:
    """The position of `name` in `names`, which are in the order of a C enum."""
    if name not in names:
        raise ValueError(f"{what} is one of {', '.join(map(repr, names))}, not {name!r}")
    return names.index(name)
