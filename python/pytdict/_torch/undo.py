"""Taking back an inherited write that fails part of the way through."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from types import TracebackType
from typing import Any

import tensordict
import torch

from pytdict._backend.read_only import ReadOnlyTensor
from pytdict._torch.private_api import access
from pytdict._torch.private_api.classes import TheirDict, TheirStack, TheirSubDict

EVERY_KEY = None


def _terms(index: Any) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) else (index,)


def spelled_out(index: Any, batch_dims: int) -> tuple[Any, ...]:
    """For a call in which an ellipsis spans batch dims only."""
    terms = _terms(index)
    for at, term in enumerate(terms):
        if term is ...:
            used = sum(_dims_of(other) for other in terms if other is not ...)
            return (*terms[:at], *[slice(None)] * (batch_dims - used), *terms[at + 1 :])
    return terms


def is_basic(index: Any) -> bool:
    """PyTorch checks these before it writes, but an array only as it goes."""
    return all(term is None or term is ... or type(term) in (int, slice) for term in _terms(index))


def _dims_of(term: Any) -> int:
    if term is None or isinstance(term, bool):
        return 0
    is_mask = "bool" in str(getattr(term, "dtype", ""))
    return term.ndim if is_mask else 1


def _check_bounds(td: Any, index: tuple[Any, ...]) -> None:
    if not is_basic(index) and sum(map(_dims_of, index)) <= td.ndim:
        with contextlib.suppress(RuntimeError, TypeError, ValueError):
            torch.zeros((), dtype=torch.bool, device="cpu").expand(td.batch_size)[index]


def _first_part(key: Any) -> Any:
    return _first_part(key[0]) if isinstance(key, tuple) and key else key


def _wanted(source: Any, found: dict[str, Any]) -> dict[str, Any]:
    """The keys that a write from `source` may reach, each with the source under it."""
    if source is not None and type(source) is not dict:
        source = access.unwrapped(source)
        source = access.entries(source) if isinstance(source, TheirDict) else source
    if type(source) is not dict:
        return dict.fromkeys(found)
    wanted = {key: value for key, value in source.items() if isinstance(key, str)}
    return wanted | {_first_part(key): None for key in source if not isinstance(key, str)}


def _differ(old: Any, new: Any) -> bool:
    with contextlib.suppress(Exception):
        return old is not new and bool(old != new)
    return True


def _states_in(td: Any) -> list[Callable[[], None]]:
    return [access.state_of(it) for it in access.walk(td) if not isinstance(it, torch.Tensor)]


@contextlib.contextmanager
def keeping_structure(td: Any) -> Iterator[None]:
    """For a call that binds other leaves, and writes to none."""
    restorers = _states_in(td)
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
        self._tensors: list[tuple[Any, int | None, bool, Any, Any]] = []
        self._shared_values: list[tuple[Any, Any]] = []
        # What an ellipsis spans depends on the call, and on the entry.
        sure = tuple(itertools.takewhile(lambda term: term is not ..., _terms(index)))
        self._save(td, source, sure, False)

    def add(self, value: Any) -> None:
        """Save all of one more tensor or dict."""
        if isinstance(value, torch.Tensor):
            self._save_tensor(value, ())
        elif tensordict.is_tensor_collection(value):
            self._save(value, EVERY_KEY, (), False)

    def _save(self, td: Any, source: Any, index: tuple[Any, ...], is_shared: bool) -> None:
        self._restorers.append(access.state_of(td))
        if tensordict.is_non_tensor(td) and not isinstance(td, TheirStack):
            if (restore := access.shared_state_of(td)) is not None:
                self._restorers.append(restore)
            elif is_shared:
                self._shared_values.append((td, td.data))
        elif (inner := access.unwrapped(td)) is not td:
            self._save(inner, source, index, is_shared)
        elif isinstance(td, TheirDict):
            self._save_entries(td, source, index)
        elif isinstance(td, TheirStack):
            self._save_members(td, source, index, is_shared)
        elif isinstance(td, TheirSubDict):
            _check_bounds(td, index)
            parent, rows = access.parent_and_index(td)
            if isinstance(parent, TheirStack):  # a new key goes to every member
                self._restorers += _states_in(parent)
            self._save(parent, source, spelled_out(rows, parent.ndim), is_shared)

    def _save_entries(self, td: Any, source: Any, index: tuple[Any, ...]) -> None:
        found = access.entries(td)
        is_shared = access.is_flagged_shared(td) or getattr(td, "_mapped_from", None) is not None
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
        try:
            saved = (leaf[index] if index else leaf).clone()
        except (IndexError, RuntimeError, TypeError, ValueError) as error:
            # It cannot be written either; but an array is checked only part of the way in.
            if isinstance(error, IndexError) and not is_basic(index):
                raise
        else:
            version = None if leaf.is_inference() else leaf._version
            self._tensors.append((leaf, version, leaf.requires_grad, index, saved))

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
                along = torch.arange(len(members), device="cpu")
                along = along.view(-1, *[1] * (stack.ndim - dim - 1))
                chosen = along.expand(stack.batch_size)[index].unique().tolist()
            index = ()
        saved = {position: members[position] for position in chosen}

        def restore() -> None:
            for position, member in saved.items():
                members[position] = member

        self._restorers.append(restore)
        for member in saved.values():
            self._save(member, source, index, is_shared)

    def __enter__(self) -> Undo:
        return self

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
        for leaf, version, required_grad, index, saved in reversed(self._tensors):
            if version is not None and leaf._version == version:
                continue
            # Autograd may refuse the first way.
            for target, values in (leaf, saved), (leaf.detach(), saved.detach()):
                with contextlib.suppress(RuntimeError):
                    if index:
                        target[index] = values
                    else:
                        target.copy_(values)
                    break
            if leaf.requires_grad and not required_grad and leaf._base is None:
                leaf.detach_()
        for restore in reversed(self._restorers):
            restore()
