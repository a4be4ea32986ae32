"""Python's own numbers, on their way into a dict whose dtypes are settled."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pytdict import _handles
from pytdict._leaves import Leaves

_NUMPY = Leaves()


def _in_full(value: Any) -> Any:
    if isinstance(value, Mapping) and not _handles.is_tensordict(value):
        return {key: _in_full(item) for key, item in value.items()}
    first = value
    while isinstance(first, list | tuple) and first:
        first = first[0]
    if isinstance(first, int | float | complex):
        return _NUMPY.to_tensor(value) or value
    return value


def exact_source(value: Any, leaves: Leaves, shape: tuple[int, ...] = ()) -> Any:
    """_handles.source(), but a float keeps the digits that PyTorch's default dtype would drop."""
    return _handles.source(value if type(leaves) is Leaves else _in_full(value), leaves, shape)
