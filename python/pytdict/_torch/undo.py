"""Taking back an inherited write that fails part of the way through."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from types import TracebackType
from typing import Any

import tensordict
import torch

from pytdict._torch import internals
from pytdict._torch.internals import TheirDict, TheirStack, TheirSubDict
from pytdict._torch.leaves import ReadOnlyTensor

EVERY_KEY = None


def _terms(index: Any, batch_dims: int) -> tuple[Any, ...]:
    """With the ellipsis, which spans batch dims only, spelled out."""
    terms = index if isinstance(index, tuple) else (index,)
    for at, term in enumerate(terms):
        if term is ...:
            used = sum(_dims_of(other) for other in terms if other is not ...)
            return (*terms[:at], *[slice(None)] * (batch_dims - used), *terms[at + 1 :])
    return terms


def _dims_of(term: Any) -> int:
    if term is None or isinstance(term, bool):
        return 0
    is_mask = "bool" in str(getattr(term, "dtype", ""))
    return term.ndim if is_mask else 1


def _first_part(key: Any) -> Any:
    return _first_part(key[0]) if isinstance(key, tuple) and key else key


def _wanted(source: Any, found: dict[str, Any]) -> dict[str, Any]:
    """The keys that a write from `source` may reach, each with the source under it."""
    if source is not None and type(source) is not dict:
        source = internals.unwrapped(source)
        source = internals.entries(source) if isinstance(source, TheirDict) else source
    if type(source) is not dict:
        return dict.fromkeys(found)
    wanted = {key: value for key, value in source.items() if isinstance(key, str)}
    return wanted | {_first_part(key): None for key in source if not isinstance(key, str)}


def _differ(old: Any, new: Any) -> bool:
    with contextlib.suppress(Exception):
        return old is not new and bool(old != new)
    return True


@contextlib.contextmanager
def keeping_structure(td: Any) -> Iterator[None]:
    """For a call that binds other leaves, and writes to none."""
    levels = (it for it in internals.walk(td) if not isinstance(it, torch.Tensor))
    restorers = [internals.state_of(level) for level in levels]
    try:
        yield
    except BaseException:
        for restore in restorers:
            restore()
        raise


class Undo:
    """Saves what a write of `source` into `td[index]` can change, and restores it on an exception.

    Only the keys of the source, and the rows of the index, are copied.
    """

    def __init__(self, td: Any, source: Any = EVERY_KEY, index: Any = ()) -> None:
        self._restorers: list[Callable[[], None]] = []
        self._tensors: list[tuple[Any, int | None, Any, Any]] = []
        self._shared_values: list[tuple[Any, Any]] = []
        self._save(td, source, _terms(index, td.ndim), False)

    def _save(self, td: Any, source: Any, index: tuple[Any, ...], is_shared: bool) -> None:
        self._restorers.append(internals.state_of(td))
        if tensordict.is_non_tensor(td) and not isinstance(td, TheirStack):
            if is_shared:
                self._shared_values.append((td, td.data))
        elif (inner := internals.unwrapped(td)) is not td:
            self._save(inner, source, index, is_shared)
        elif isinstance(td, TheirDict):
            self._save_entries(td, source, index)
        elif isinstance(td, TheirStack):
            self._save_members(td, source, index, is_shared)
        elif isinstance(td, TheirSubDict):
            parent, rows = internals.parent_and_index(td)
            self._save(parent, source, _terms(rows, parent.ndim), is_shared)

    def _save_entries(self, td: Any, source: Any, index: tuple[Any, ...]) -> None:
        found = internals.entries(td)
        is_shared = internals.is_flagged_shared(td) or getattr(td, "_mapped_from", None) is not None
        for key, under in _wanted(source, found).items():
            value = found.get(key)
            if isinstance(value, torch.Tensor):
                self._save_tensor(value, index)
            elif value is not None:
                self._save(value, under if isinstance(under, Mapping) else None, index, is_shared)

    def _save_tensor(self, leaf: Any, index: tuple[Any, ...]) -> None:
        if isinstance(leaf, ReadOnlyTensor):
            return
        if isinstance(leaf, tensordict.UnbatchedTensor):
            index = ()
        # A leaf that cannot be read at this index cannot be written there.
        with contextlib.suppress(IndexError, RuntimeError, TypeError, ValueError):
            version = None if leaf.is_inference() else leaf._version
            self._tensors.append((leaf, version, index, (leaf[index] if index else leaf).clone()))

    def _save_members(self, stack: Any, source: Any, index: Any, is_shared: bool) -> None:
        members, dim = stack.tensordicts, stack.stack_dim
        chosen: Any = range(len(members))
        if all(type(term) in (int, slice) for term in index):
            with contextlib.suppress(IndexError, TypeError, ValueError):
                chosen = chosen[index[dim]]
            chosen = [chosen] if isinstance(chosen, int) else chosen
            index = index[:dim] + index[dim + 1 :]
        else:
            with contextlib.suppress(IndexError, RuntimeError, TypeError, ValueError):
                along = torch.arange(len(members)).view(-1, *[1] * (stack.ndim - dim - 1))
                chosen = along.expand(stack.batch_size)[index].unique().tolist()
            index = ()
        saved = {position: members[position] for position in chosen}

        def restore() -> None:
            for position, member in saved.items():
                members[position] = member

        self._restorers.append(restore)
        for member in saved.values():
            self._save(member, source, index, is_shared)

    def __enter__(self) -> None:
        pass

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if kind is not None:
            self._restore()
        elif any(_differ(old, entry.data) for entry, old in self._shared_values):
            self._restore()
            raise RuntimeError(
                "a non-tensor entry of a shared dict cannot change in place, since other processes "
                "would not see it; unlock_() the dict and set() it, or keep the value in a tensor"
            )

    def _restore(self) -> None:
        # In the caller's grad mode, so that gradients flow to the old values again.
        for leaf, version, index, saved in reversed(self._tensors):
            if version is None or leaf._version != version:
                with contextlib.suppress(RuntimeError):  # it refused the write too
                    if index:
                        leaf[index] = saved
                    else:
                        leaf.copy_(saved)
        for restore in reversed(self._restorers):
            restore()
