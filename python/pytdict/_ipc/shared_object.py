"""What boards, queues and replay buffers have in common: they are sent as a descriptor."""

from __future__ import annotations

from multiprocessing import reduction
from typing import Any

from pytdict._base.ipc_handles import Descriptor, Reduced


class SharedObject:
    """A board, queue or replay buffer, which multiprocessing sends as its descriptor."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        reduction.register(cls, cls._reduce_to_descriptor)

    def _describe_segment(self) -> tuple[int, tuple[Any, ...]]:
        """The descriptor, and the other arguments of _from_descriptor()."""
        raise NotImplementedError

    def _reduce_to_descriptor(self) -> Reduced:
        fd, arguments = self._describe_segment()
        return _load_shared_object, (type(self), Descriptor(fd), arguments)

    def __reduce__(self) -> Reduced:
        raise TypeError(
            f"a {type(self).__name__} is shared, not pickled: send it through multiprocessing"
        )


def _load_shared_object(cls: type[Any], descriptor: Descriptor, arguments: tuple[Any, ...]) -> Any:
    if descriptor.fd < 0:
        raise FileNotFoundError(f"the sender of a {cls.__name__} ended before it was received")
    return cls._from_descriptor(descriptor.fd, *arguments)
