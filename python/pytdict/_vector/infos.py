"""Batching infos as Gymnasium does. Those that hold only a few numbers cross in shared memory."""

from __future__ import annotations

import mmap
import pickle
import struct
from typing import Any, TypeAlias

import gymnasium
import numpy as np

from pytdict._vector.buffers import Array

Info: TypeAlias = dict[str, Any]
# Each info with its row in the batch. A row may have two, from the end of one episode and the start
# of the next.
Infos: TypeAlias = list[tuple[int, Info]]
# An info's keys, and then the types of its values.
_Schema: TypeAlias = tuple[Any, ...]

_CODES: dict[type, str] = {int: "q", float: "d", bool: "?"}
_CODES |= {np.dtype(code).type: code for code in "bhilBHILfd"}
_MOST_VALUES = 15
_ROW_BYTES = 8 * (1 + _MOST_VALUES)
_SCHEMA_BYTES = 1024
_MOST_SCHEMAS = 256


class _Batcher(gymnasium.vector.VectorEnv[Any, Any, Any]):
    def __init__(self, size: int) -> None:
        self.num_envs = size

    def __del__(self) -> None:
        """There is nothing to close."""


class _Layout:
    """A row is the id of its schema, and then the values as in a C struct."""

    def __init__(self, schema: _Schema) -> None:
        self.keys, self.types = schema[: len(schema) // 2], schema[len(schema) // 2 :]
        self.pickled = pickle.dumps(schema)
        self.id = hash(repr(schema)) | 1
        codes = "q" + "".join(_CODES[kind] for kind in self.types)
        self.struct = struct.Struct(codes)
        self.columns = [
            (key, kind, struct.calcsize(codes[: end + 1]) - struct.calcsize(codes[end]))
            for end, (key, kind) in enumerate(zip(self.keys, self.types, strict=True), 1)
        ]


def _layout_for(schema: _Schema) -> _Layout | None:
    keys, types = schema[: len(schema) // 2], schema[len(schema) // 2 :]
    # Gymnasium batches "final_obs" in a way of its own, and "_x" is the mask of "x".
    is_plain = all(type(key) is str and key[:1] != "_" and key != "final_obs" for key in keys)
    if not is_plain or len(keys) > _MOST_VALUES or not _CODES.keys() >= set(types):
        return None
    layout = _Layout(schema)
    return layout if len(layout.pickled) <= _SCHEMA_BYTES else None


class InfoTable:
    """The latest info of each environment, if it fits. Forked workers write it."""

    def __init__(self, size: int) -> None:
        self._memory = mmap.mmap(-1, size * _ROW_BYTES)
        self._rows = np.frombuffer(self._memory, np.uint8).reshape(size, _ROW_BYTES)
        self._ids = self._rows.view(np.int64)[:, 0]
        self._schemas = mmap.mmap(-1, size * _SCHEMA_BYTES)
        # Each process's own.
        self._by_schema: dict[_Schema, _Layout | None] = {}
        self._by_id: dict[int, _Layout] = {}
        self._described: dict[int, _Layout] = {}

    def clear(self, envs: Any) -> None:
        """Before those environments are stepped or reset."""
        self._ids[envs] = 0

    def put(self, env: int, info: Info) -> bool:
        """Whether it fitted."""
        values = info.values()
        schema = (*info, *map(type, values))
        if schema not in self._by_schema:
            if len(self._by_schema) == _MOST_SCHEMAS:
                return False
            self._by_schema[schema] = _layout_for(schema)
        if not (layout := self._by_schema[schema]):
            return False
        if self._described.get(env) is not layout:
            start = env * _SCHEMA_BYTES
            self._schemas[start : start + len(layout.pickled)] = layout.pickled
            self._described[env] = layout
        try:
            layout.struct.pack_into(self._memory, env * _ROW_BYTES, layout.id, *values)
        except struct.error:  # an integer of more than 64 bits
            self._ids[env] = 0
            return False
        return True

    def _layout_of(self, env: int, id: int) -> _Layout:
        if id not in self._by_id:
            start = env * _SCHEMA_BYTES
            self._by_id[id] = _Layout(pickle.loads(self._schemas[start : start + _SCHEMA_BYTES]))
        return self._by_id[id]

    def batch(self, envs: Array, pickled: Infos) -> Info:
        """The infos of `envs`, together with those that did not fit, which come first."""
        ids, size = self._ids[envs].tolist(), len(envs)
        batch: Info = {}
        if not pickled and ids.count(ids[0]) == size:
            if ids[0]:
                rows, mask = self._rows[envs], np.ones(size, bool)
                for key, kind, offset in self._layout_of(envs.item(0), ids[0]).columns:
                    column = np.ndarray(size, kind, rows, offset, _ROW_BYTES)
                    batch[key], batch[f"_{key}"] = column.copy(), mask.copy()
            return batch
        for row, (env, id) in enumerate(zip(envs.tolist(), ids, strict=True)):
            if id:
                layout = self._layout_of(env, id)
                values = layout.struct.unpack_from(self._memory, env * _ROW_BYTES)[1:]
                each = zip(layout.keys, layout.types, values, strict=True)
                pickled.append((row, {key: kind(value) for key, kind, value in each}))
        batcher = _Batcher(size)
        for row, info in sorted(pickled, key=lambda pair: pair[0]):
            batch = batcher._add_info(batch, info, row)
        return batch


def add_own(infos: Info, key: str, value: Array) -> Info:
    """Add a key of the vector environment's own."""
    if key in infos:
        raise ValueError(f"the environments' infos have the key {key!r}, which this call needs")
    infos[key] = value
    return infos
