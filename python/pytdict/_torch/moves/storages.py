"""Pointing old storages at a dict's new memory, so that tensors taken earlier follow the move."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from pytdict import _core
from pytdict._backend.storage import (
    Hold,
    bare_storage,
    check_may_move,
    is_held,
    library_tensor,
    mark,
)
from pytdict._dict.classes import TensorDict as Handle
from pytdict._torch.moves import views
from pytdict._torch.private_api import access

# torch 2.11 has no way to give a storage other memory.
CAN_SWAP = hasattr(torch.UntypedStorage, "_swap_data_ptr_")
_PLAIN = torch.Tensor, torch.nn.Parameter


def tensors_over(storage: torch.UntypedStorage) -> int:
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1


def _is_row_major(leaf: Any) -> bool:
    is_plain = _storage_of(leaf) is not None and not leaf.is_nested
    return is_plain and leaf.is_contiguous() and not (leaf.is_conj() or leaf.is_neg())


def _storage_of(leaf: Any) -> Any:
    has_one = isinstance(leaf, torch.Tensor) and torch._C._has_storage(leaf)
    return leaf.untyped_storage() if has_one else None


def _memory_of(leaf: Any) -> torch.UntypedStorage:
    storage, start = leaf.untyped_storage(), leaf.storage_offset() * leaf.itemsize
    return storage if leaf.nbytes == storage.nbytes() else storage[start : start + leaf.nbytes]


def _is_only_viewed(leaves: list[Any], at: int) -> bool:
    """Whether only views use the leaf's memory, and no module or other dict.

    Those others keep the old memory, as in tensordict, since to them a file is a checkpoint.
    """
    if type(leaves[at]) not in _PLAIN:
        return False
    is_view = leaves[at]._base is not None
    users = (leaves[at]._base if is_view else leaves[at])._use_count()
    if users <= 1 + is_view or not _may_follow(leaves[at]):
        return False
    if tensors_over(leaves[at].untyped_storage()) != users:
        return False
    alone = [torch.empty(1, device="cpu")[:] if is_view else torch.empty(1, device="cpu")]
    _view = alone[0][:]  # for which PyTorch may take a reference
    if is_view and sys.getrefcount(leaves[at]._base) != sys.getrefcount(alone[0]._base):
        return False
    return sys.getrefcount(leaves[at]) == sys.getrefcount(alone[0])


def _may_follow(leaf: Any) -> bool:
    """Whether the leaf is all of a private storage. A part must leave it to those with the rest."""
    return (
        type(leaf) in _PLAIN
        and _is_row_major(leaf)
        and 0 < leaf.nbytes == leaf.untyped_storage().nbytes()
        and not (leaf.is_cpu and leaf.is_shared())
    )


def _is_mapped_from(leaf: Any, path: bytes) -> bool:
    tensor = library_tensor(leaf.untyped_storage()) if _is_row_major(leaf) else None
    is_whole = tensor is not None and leaf.nbytes == leaf.untyped_storage().nbytes()
    return is_whole and Handle({"": tensor})._writes_to(path)


def keep_old_memory(storage: torch.UntypedStorage, old: torch.UntypedStorage) -> None:
    """NumPy and DLPack keep a storage alive, but go on with the address that it once had."""
    storage.__dict__.setdefault("retired", []).append(old)


def point_at(storage: torch.UntypedStorage, new: torch.UntypedStorage) -> None:
    tensor: _core.Tensor | None = library_tensor(new)
    # Not `new` itself, which may come to refer to `storage`.
    other = (bare_storage(tensor) if tensor else new)[: storage.nbytes()]
    storage._swap_data_ptr_(other)
    keep_old_memory(storage, other)
    if tensor:
        mark(storage, tensor)


def take_earlier(storage: torch.UntypedStorage) -> list[torch.UntypedStorage]:
    """A leaf that grows has a storage for each length. These are the others that are in use."""
    earlier = storage.__dict__.pop("earlier", [])
    start = storage.data_ptr()
    return [it for it in earlier if tensors_over(it) and it.data_ptr() == start and not is_held(it)]


def _follow(old: torch.UntypedStorage, new: torch.UntypedStorage) -> None:
    if old.data_ptr() == new.data_ptr():
        earlier = old.__dict__.pop("earlier", [])
        while earlier and not tensors_over(earlier[-1]):
            earlier.pop()
        earlier.append(old)
    else:
        earlier = take_earlier(old) + [old]
        for storage in earlier:
            point_at(storage, new)
    if (tensor := library_tensor(new)) and tensor.backing != _core.SHM:
        new.earlier = earlier


def _swap_storages(pairs: Iterable[tuple[Any, Any]]) -> None:
    over: dict[int, list[tuple[Any, Any]]] = {}
    for old, new in pairs:
        is_alike = _is_row_major(new) and (old.device, old.dtype) == (new.device, new.dtype)
        if is_alike and old.untyped_storage() is not new.untyped_storage():
            over.setdefault(old.untyped_storage()._cdata, []).append((old, new))
    for (old, new), *tied in over.values():
        if all(other.data_ptr() == new.data_ptr() for _, other in tied):
            _follow(old.untyped_storage(), _memory_of(new))


def _is_left_behind(old: Any, new: Any) -> bool:
    if type(old) is type(new) is torch.Tensor and torch._C._has_storage(old):
        return bool(old.data_ptr() != new.data_ptr())
    return old is not new


@contextlib.contextmanager
def following(
    td: Any, key: Any = None, *, only_views: bool = False, replaced: Any = None
) -> Iterator[None]:
    """Around a call that binds copies of the leaves, or of one, which may be longer.

    Where it can, an old storage is given the new memory, so that every tensor over it follows.
    Elsewhere the dicts that are views of `td` still do. With `only_views`, other users stay, but
    for those of a file that is `replaced`.
    """

    def leaves() -> list[Any]:
        return access.tensors_in(td) if key is None else [td.get(key)]

    before = [] if torch.compiler.is_compiling() else leaves()
    for storage in map(_storage_of, before) if Hold.alive else ():
        check_may_move(storage)
    levels = access.dense_levels(td) if before and key is None else []
    path = os.fsencode(replaced) if replaced is not None and os.path.isfile(replaced) else None
    in_file = [path is not None and _is_mapped_from(before[at], path) for at in range(len(before))]
    if any(in_file):
        for view in itertools.chain.from_iterable(map(access.views_of, levels)):
            access.tensors_in(view)  # rows make their views late, and not of other memory
    yield
    wanted = [
        CAN_SWAP
        and (
            in_file[at] or (_is_only_viewed(before, at) if only_views else _may_follow(before[at]))
        )
        for at in range(len(before))
    ]
    if not before or len(after := leaves()) != len(before):
        return
    pairs = list(zip(before, after, strict=True))
    _swap_storages(itertools.compress(pairs, wanted))
    if left := [pair for pair in pairs if _is_left_behind(*pair)]:
        views.rebind_views(td, levels, left)
