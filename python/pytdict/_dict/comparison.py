"""Comparing dicts element by element."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from pytdict import _core
from pytdict._dict.base import is_foreign
from pytdict._dict.elementwise import combine, is_operand
from pytdict._dict.entries import as_dict, put, shape_at
from pytdict._dict.placement import on_device_of
from pytdict._dict.walking import objects_at


def compare(td: _core.Dict, operation: Callable[[Any, Any], Any], other: Any) -> Any:
    if not is_operand(other):
        return NotImplemented
    if isinstance(other, Mapping) and not is_foreign(other):
        other = as_dict(other)
    result = combine(td, operation, (other,))
    if isinstance(other, _core.Dict) and operation in (operator.eq, operator.ne):
        for key in td._keys(_core.INCLUDE_NESTED):
            if td._kind_at(key) == _core.NON_TENSOR:
                shape = shape_at(result, key)
                values = [np.broadcast_to(objects_at(it, key), shape) for it in (td, other)]
                put(result, key, np.array(operation(*values), dtype=np.bool_))
    return on_device_of(td, result)
