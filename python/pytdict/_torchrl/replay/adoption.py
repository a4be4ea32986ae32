"""What the adopted storages, writers and samplers have in common."""

from __future__ import annotations

from multiprocessing.context import get_spawning_popen
from typing import Any, ClassVar


class Adopted:
    """A mixin. It is the last of the bases, or Python would not let an object's class change."""

    their_class: ClassVar[type[Any]]

    def _their_state(self) -> dict[str, Any]:
        """The attributes that TorchRL's class would have in its place."""
        raise NotImplementedError

    def in_their_class(self) -> Any:
        copy = object.__new__(self.their_class)
        copy.__dict__ = self._their_state()
        return copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A new process shares the ring. A pickle is a copy, which needs only TorchRL to load."""
        if get_spawning_popen() is not None:
            return object.__new__, (type(self),), self._state_for_child()
        return object.__new__, (self.their_class,), self.in_their_class().__getstate__()

    def _state_for_child(self) -> dict[str, Any]:
        return vars(self) | {"_rng": None}


def is_ours(buffer: Any) -> bool:
    """False for a user's subclass, whose overrides a short path would skip."""
    return type(buffer).__module__ == "pytdict.torchrl"
