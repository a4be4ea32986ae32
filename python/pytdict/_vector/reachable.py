"""Walking the references between objects, without running any of their code."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterable
from types import FunctionType, ModuleType
from typing import Any


def package_of(it: Any) -> str:
    """Where a class or a function is defined, or else the object's class."""
    # isinstance() would wake lazy proxies.
    owner = it if issubclass(type(it), type | FunctionType) else type(it)
    return str(getattr(owner, "__module__", "")).partition(".")[0]


def _referents(it: Any) -> list[Any]:
    if type(it) is FunctionType:  # without its globals, which lead everywhere
        return [it.__closure__, it.__defaults__, *((it.__kwdefaults__ or {}) | vars(it)).values()]
    return [] if issubclass(type(it), ModuleType) else gc.get_referents(it)


def reachable(
    roots: Iterable[Any],
    is_leaf: Callable[[Any], bool],
    is_wanted: Callable[[Any], bool] = lambda _: True,
) -> dict[int, Any]:
    """The objects by their ids. The walk ends at modules and leaves, and omits the unwanted."""
    found: dict[int, Any] = {}
    pending = list(filter(is_wanted, roots))
    while pending:
        if id(it := pending.pop()) not in found:
            found[id(it)] = it
            if not is_leaf(it):
                pending += filter(is_wanted, _referents(it))
    return found
