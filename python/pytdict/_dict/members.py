"""The members of a lazy stack, as a live sequence."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from pytdict._dict.entries import as_dict
from pytdict._stored_names import keep_stored_name


@keep_stored_name
class Members(Sequence[Any]):
    """The members of a lazy stack. It reads one in constant time, and writes to the stack."""

    def __init__(self, stack: Any) -> None:
        self._stack = stack

    def __len__(self) -> int:
        return int(self._stack._shape[self._stack._stack_dim])

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self._stack._member(i) for i in range(len(self))[index]]
        return self._stack._member(operator.index(index))

    def __setitem__(self, index: int, member: Any) -> None:
        position = range(len(self))[operator.index(index)]
        self._stack._replace_member(position, as_dict(member))

    def __iter__(self) -> Iterator[Any]:
        yield from self[:]

    def append(self, member: Any) -> None:
        """Add a member to the stack."""
        self._stack.append(member)

    def extend(self, members: Iterable[Any]) -> None:
        """Add several members to the stack."""
        self._stack.extend(members)

    def copy(self) -> list[Any]:
        """The members in a plain list."""
        return list(self)

    def __add__(self, others: Iterable[Any]) -> list[Any]:
        return [*self, *others]

    def __radd__(self, others: Iterable[Any]) -> list[Any]:
        return [*others, *self]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | Members) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))
