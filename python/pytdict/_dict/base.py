"""The types and constructors that every module of the dict uses.

Those modules take a plain `_core.Dict`, so that none of them depends on the classes.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from pytdict import _core

D = TypeVar("D", bound=_core.Dict)
Size: TypeAlias = int | Sequence[int]
Names: TypeAlias = Sequence[str | None]

NOT_GIVEN: Any = type("NotGiven", (), {"__repr__": lambda _: "..."})()

_dense_class: type[_core.Dict]
_stack_class: Callable[..., _core.Dict]


def set_classes(dense: type[_core.Dict], stack: Callable[..., _core.Dict]) -> None:
    """Say which classes new dicts have. They are defined on top of this module."""
    global _dense_class, _stack_class
    _dense_class, _stack_class = dense, stack


def shape_of(size: Any) -> tuple[int, ...]:
    try:
        is_list = isinstance(size, (list, tuple)) or np.iterable(size)
        return tuple(map(operator.index, size)) if is_list else (operator.index(size),)
    except TypeError:
        raise ValueError(f"a batch size is a list of integers, not {size!r}") from None


def is_foreign(value: object) -> bool:
    """Whether it is a dict of the tensordict package, as those of pytdict.torch are."""
    package = sys.modules.get("tensordict")
    return package is not None and bool(package.is_tensor_collection(type(value)))


def new_dict(shape: Sequence[int], names: Names | None = None) -> Any:
    td = _core.Dict.__new__(_dense_class)
    td._begin_dense(shape)
    if names and names.count(None) < len(names):
        td._set_names(*names)
    return td


def new_stack(members: Iterable[Any], dim: int, name: str | None = None) -> Any:
    return _stack_class(*members, stack_dim=dim, stack_dim_name=name)


def set_names(td: _core.Dict, names: Names | None) -> None:
    """A locked dict or a sub-dict accepts only the names that it has."""
    new = [None] * len(td._shape) if names is None else list(names)
    fixed = td._kind == _core.SUB_DICT or td._locked
    if not fixed or new != td._get_names():
        td._set_names(*new)


def is_tensordict(value: object) -> bool:
    return isinstance(value, _core.Dict) or is_foreign(value)
