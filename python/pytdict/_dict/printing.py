"""The text of a tensordict, laid out like that of tensordict 0.15."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from pytdict import _core
from pytdict._dict.lazy_stacks import members_of
from pytdict._dict.non_tensors import writable

_WIDTH = 80
_INDENT = "    "
_SHORT_DTYPES = {"bfloat": "bf", "float": "f", "uint": "u", "int": "i", "complex": "c"}


def _short(dtype: str) -> str:
    return re.sub("^[a-z]+", lambda name: _SHORT_DTYPES.get(name[0], name[0]), dtype)


def _lengths(shape: tuple[int, ...]) -> str:
    return f"[{','.join(map(str, shape))}]"


def printable(key: str) -> str:
    """A key from a file must not break a line, or give orders to a terminal."""
    return key if key.isprintable() else repr(key)


def without_controls(text: str) -> str:
    """For text that has been laid out in lines already."""
    return "".join(it if it.isprintable() or it == "\n" else repr(it)[1:-1] for it in text)


class _Field(NamedTuple):
    head: str
    inner: list[_Field] | None = None  # what goes in braces after the head

    def line(self) -> str:
        if self.inner is None:
            return self.head
        return self.head + "{" + ", ".join(field.line() for field in self.inner) + "}"

    def text(self, depth: int, after: int) -> str:
        """On one line, if that leaves room for the indent and for `after` more characters."""
        line = self.line()
        if not self.inner or len(_INDENT) * depth + len(line) + after <= _WIDTH:
            return line
        *others, last = self.inner
        texts = [field.text(depth + 1, 1) for field in others] + [last.text(depth + 1, after + 1)]
        return self.head + "{" + ",".join(f"\n{_INDENT * (depth + 1)}{it}" for it in texts) + "}"


def _class_of_nested(td: Any, key: str) -> str:
    """Nothing for a dense dict. In a stack it is that of the first member's."""
    while td._kind == _core.LAZY_STACK:
        td = td._member(0)
    child = td._get(key)
    return "" if child._kind == _core.DENSE else type(child).__name__


def _field(td: Any, key: str) -> _Field:
    kind, label = td._kind_at(key), printable(key)
    if kind == _core.NESTED:
        child = td._get(key)
        extra = _lengths(child._shape[td.dim() :]) if child.dim() > td.dim() else ""
        head = f"{label}: {_class_of_nested(td, key)}{extra}"
        return _Field(head, _fields(child, child._keys()))
    try:
        _, dtype, shape, per_element = td._describe(key)
    except RuntimeError:  # the members of a stack give it different ranks
        return _Field(f"{label}: ?")
    if kind == _core.LEAF:
        return _Field(f"{label}: {_short(dtype)}{_lengths(shape[td.dim() :])}")
    name = "NonTensorStack" if per_element else type(writable(td._get(key))).__name__
    return _Field(f"{label}: {name}")


def _fields(td: Any, keys: list[str]) -> list[_Field]:
    return sorted((_field(td, key) for key in keys), key=lambda field: field.head)


def _exclusive_fields(stack: Any) -> list[_Field]:
    common = set(stack._keys())
    return [
        _Field(f"{position}: ", _fields(member, own))
        for position, member in enumerate(members_of(stack))
        if (own := [key for key in member._keys() if key not in common])
    ]


def describe(td: Any) -> str:
    is_stack = td._kind == _core.LAZY_STACK
    head = f"{type(td).__name__}(batch_size={_lengths(td._shape)}, "
    head += "" if td.is_cpu else f"device={td._device}, "
    head += f"stack_dim={td._stack_dim}, fields=" if is_stack else "fields="
    fields = _Field(head, _fields(td, td._keys()))
    if not is_stack or not (exclusive := _exclusive_fields(td)):
        return fields.text(0, 1) + ")"
    label = ", exclusive_fields="
    above, newline, last = fields.text(0, len(label) + 1).rpartition("\n")
    return above + newline + _Field(last + label, exclusive).text(0, 1) + ")"
