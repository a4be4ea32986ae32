"""A changed import must not change what isinstance() says of the other library's own objects."""

from __future__ import annotations

from typing import Any


class LikeTheirs(type):
    """For a metaclass. The original is the last base. A user's subclass is checked as usual."""

    def __instancecheck__(cls, instance: Any) -> bool:
        if cls.__module__ in ("pytdict.torchrl", "pytdict.sb3"):
            return isinstance(instance, cls.__bases__[-1])
        return super().__instancecheck__(instance)
