"""What the classes that have close() share."""

from __future__ import annotations

from typing import Self


class Closeable:
    """A base for objects that a `with` block closes at its end."""

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
