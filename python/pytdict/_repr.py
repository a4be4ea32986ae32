"""The text of a tensordict, laid out like that of tensordict 0.15."""

from __future__ import annotations

import re
from typing import Any

from pytdict import _core

_WIDTH = 80
_INDENT = "    "
_SHORT_DTYPES = {"bfloat": "bf", "float": "f", "uint": "u", "int": "i", "complex": "c"}


def _short(dtype: str) -> str:
    return re.sub("^[a-z]+", lambda name: _SHORT_DTYPES.get(name[0], name[0]), dtype)


def _lengths(shape: tuple[int, ...]) -> str:
    return f"[{','.join(map(str, shape))}]"


def _braces(items: list[str], used: int) -> str:
    """On one line, if that fits beside `used` other characters."""
    line = "{" + ", ".join(items) + "}"
    if not items or ("\n" not in line and used + len(line) <= _WIDTH):
        return line
    return "{" + ("\n" + ",\n".join(items)).replace("\n", "\n" + _INDENT) + "}"


def _field(td: Any, key: str, depth: int) -> str:
    kind = td._kind_at(key)
    if kind == _core.NESTED:
        child = td._get(key)
        extra = _lengths(child._shape[td.dim() :]) if child.dim() > td.dim() else ""
        head = f"{key}: {'' if child._kind == _core.DENSE else type(child).__name__}{extra}"
        return head + _braces(_fields(child, depth + 1), len(_INDENT) * depth + len(head) + 1)
    try:
        _, dtype, shape, per_element = td._describe(key)
    except RuntimeError:  # the members of a stack give it different ranks
        return f"{key}: ?"
    if kind == _core.LEAF:
        return f"{key}: {_short(dtype)}{_lengths(shape[td.dim() :])}"
    return f"{key}: {'NonTensorStack' if per_element else type(td._get(key)).__name__}"


def _fields(td: Any, depth: int, keys: list[str] | None = None) -> list[str]:
    return sorted(_field(td, key, depth) for key in (td._keys() if keys is None else keys))


def _exclusive_fields(stack: Any) -> str:
    common, members = set(stack._keys()), []
    for position, member in enumerate(stack._members()):
        if own := [key for key in member._keys() if key not in common]:
            members.append(f"{position}: {_braces(_fields(member, 2, own), 2 * len(_INDENT))}")
    return f", exclusive_fields={_braces(members, len('exclusive_fields=)'))}" if members else ""


def describe(td: Any) -> str:
    head, tail = f"{type(td).__name__}(batch_size={_lengths(td._shape)}, ", ")"
    if td._kind == _core.LAZY_STACK:
        head += f"stack_dim={td._stack_dim}, "
        tail = _exclusive_fields(td) + tail
    head += "fields="
    return head + _braces(_fields(td, 1), len(head) + len(tail)) + tail
