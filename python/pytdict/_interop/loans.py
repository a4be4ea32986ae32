"""Dicts that are lent to other people's native code. The extension module calls this too."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pytdict._backend.from_torch import bump_versions
from pytdict._dict.base import is_tensordict
from pytdict._interop.convert import after_write, target, torch_layer, writable_tensors


def lend(td: Any) -> tuple[Any, Callable[[], None]]:
    """The library's dict over `td`, and what to call once that has been written to."""
    if not is_tensordict(td):
        raise TypeError(f"expected a tensordict, not {type(td).__name__}")
    # The borrower may keep a view of it, or run PyTorch, so the storages must stay where they are.
    handle = target(td, to_keep=True)
    lent = writable_tensors(td)

    def written() -> None:
        bump_versions(*lent)  # which `td` may no longer have
        if handle is not td and torch_layer().has_non_tensors(td):
            after_write(td, handle)

    return handle, written
