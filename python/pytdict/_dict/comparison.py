"""Whether dicts are equal, element by element or as a whole."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from pytdict import _core
from pytdict._dict.combining import Combining, is_operand
from pytdict._dict.entries import is_foreign
from pytdict._dict.walking import objects_at


class Comparing(Combining):
    def _compare_to(self, operation: Callable[[Any, Any], Any], other: Any) -> Any:
        if not is_operand(other):
            return NotImplemented
        if isinstance(other, Mapping) and not is_foreign(other):
            other = self._as_dict(other)
        result = self._combine(operation, (other,))
        if isinstance(other, Comparing) and operation in (operator.eq, operator.ne):
            for key in self._keys(_core.INCLUDE_NESTED):
                if self._kind_at(key) == _core.NON_TENSOR:
                    shape = result._shape_at(key)
                    values = [np.broadcast_to(objects_at(td, key), shape) for td in (self, other)]
                    result._put(key, np.array(operation(*values), dtype=np.bool_))
        return self._brought_here(result)

    def __eq__(self, other: object) -> Any:
        return self._compare_to(operator.eq, other)

    def __ne__(self, other: object) -> Any:
        return self._compare_to(operator.ne, other)

    def equals(self, other: Any) -> bool:
        """Whether the batch size, keys, shapes and values are all the same."""
        return self._compare(self._as_dict(other, self._shape))

    def allclose(
        self,
        other: Any,
        rtol: float = 1e-5,
        atol: float = 1e-8,
        equal_nan: bool = False,
    ) -> bool:
        return self._compare(self._as_dict(other, self._shape), rtol, atol, equal_nan)
