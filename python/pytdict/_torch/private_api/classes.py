"""Changing dicts between tensordict's classes and ours."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from tensordict import LazyStackedTensorDict as TheirStack
from tensordict import TensorDict as TheirDict
from tensordict import _reductions
from tensordict._td import _SubTensorDict as TheirSubDict
from torch.compiler import is_dynamo_compiling

from pytdict import _core

__all__ = ["TheirDict", "TheirStack", "TheirSubDict"]

# Each of tensordict's classes and ours, once register() has run.
OURS: dict[type, type] = {}
THEIRS: dict[type, type] = {}


def recast(td: Any, classes: dict[type, type], rename: Callable[[str], str] | None = None) -> Any:
    """New levels over the same tensors, in the other package's classes."""
    if type(td) not in OURS and type(td) not in THEIRS:
        return td
    state = td.__getstate__()
    if isinstance(td, TheirDict):
        state["_tensordict"] = {
            rename(key) if rename else key: recast(it, classes, rename)
            for key, it in td._tensordict.items()
        }
    elif isinstance(td, TheirStack):
        state["tensordicts"] = [recast(member, classes, rename) for member in td.tensordicts]
    elif rename:
        state["_source"] = recast(td._source, classes, rename)
    return _reductions._make_td(classes.get(type(td), type(td)), state)


def _adopt_entries(found: dict[Any, Any]) -> None:
    for key in found:
        if type(found[key]) is not torch.Tensor and _core.torch_is_only_in(found, key):
            value = found[key]
            if ours := OURS.get(type(value)):
                value.__class__ = ours
            if isinstance(value, TheirDict) and getattr(value, "_pending_rows", None) is None:
                _adopt_entries(value._tensordict)
            elif type(value) in THEIRS and isinstance(value, TheirStack):
                _adopt_items(value.tensordicts)
            elif type(value) is list:
                _adopt_items(value)
            elif type(value) is tuple:
                items, found[key], value = list(value), None, None
                _adopt_items(items)
                found[key] = tuple(items)


def _adopt_items(items: list[Any]) -> None:
    found = dict(enumerate(items))
    items.clear()
    _adopt_entries(found)
    items += found.values()


def adopt_entries(td: Any) -> None:
    if isinstance(td, TheirDict):
        _adopt_entries(td._tensordict)


def adopting(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` so that new dicts in its result get our classes. Shared ones do not."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return function(*args, **kwargs)
        result = {0: function(*args, **kwargs)}
        _adopt_entries(result)
        return result[0]

    return call
