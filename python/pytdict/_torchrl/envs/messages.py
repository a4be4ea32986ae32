"""Pickling the data of steps and resets."""

from __future__ import annotations

import io
import pickle
from typing import Any

import torch


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """PyTorch would send the whole storage of a row, and takes far longer than NumPy."""
        if type(value) is not torch.Tensor:
            return NotImplemented
        try:
            return torch.from_numpy, (value.detach().numpy().copy(),)
        except (TypeError, RuntimeError):  # of a dtype or layout that NumPy lacks
            return value.detach().clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)


class ByValue:
    """Unpickles as a copy of `value`. multiprocessing would make a segment for each tensor."""

    def __init__(self, value: Any) -> None:
        file = io.BytesIO()
        _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
        self._data = file.getvalue()

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._data,)
