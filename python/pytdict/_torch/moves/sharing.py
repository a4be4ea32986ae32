"""Moving storages into one segment, so that every tensor over them follows."""

from __future__ import annotations

from typing import Any

import torch

from pytdict import _core
from pytdict._backend.from_torch import from_torch
from pytdict._backend.storage import bare_storage, check_may_move, library_tensor, mark, to_torch
from pytdict._device.places import place
from pytdict._dict.base import new_dict
from pytdict._dict.lazy_stacks import members_of
from pytdict._torch import handles, pickling
from pytdict._torch.moves.storages import (
    CAN_SWAP,
    keep_old_memory,
    point_at,
    take_earlier,
    tensors_over,
)
from pytdict._torch.moves.views import rebind_views
from pytdict._torch.private_api import access
from pytdict._torch.private_api.classes import TheirDict, TheirSubDict

# Each storage that is to move, and the leaves over it.
_LeavesByStorage = dict[torch.UntypedStorage, list[Any]]


def _users(leaves: list[Any]) -> list[Any]:
    tensors = [*leaves, *(leaf._base for leaf in leaves if leaf._base is not None)]
    return list({id(tensor): tensor for tensor in tensors}.values())


def _has_no_other_users(storage: torch.UntypedStorage, leaves: list[Any]) -> bool:
    return tensors_over(storage) == len(_users(leaves))


def _find_moves(leaves: list[Any]) -> _LeavesByStorage:
    """The storages that the library will move. Others are shared, or left to PyTorch."""
    moves: _LeavesByStorage = {}
    for leaf in leaves:
        is_plain = type(leaf) is torch.Tensor or type(leaf) is torch.nn.Parameter
        if is_plain and leaf.is_cpu and torch._C._has_storage(leaf) and not leaf.is_nested:
            storage = leaf.untyped_storage()
            if not storage.is_shared() and storage.nbytes():
                if type(storage) is not torch.UntypedStorage:
                    check_may_move(storage)
                moves.setdefault(storage, []).append(leaf)
    if CAN_SWAP:
        return moves
    return {it: over for it, over in moves.items() if _has_no_other_users(it, over)}


def _move(storage: torch.UntypedStorage, leaves: list[Any], tensor: _core.Tensor) -> None:
    """`tensor` is a copy of all of `storage`."""
    new = bare_storage(tensor)
    if CAN_SWAP:
        earlier = () if type(storage) is torch.UntypedStorage else take_earlier(storage)
        may_have_array = not storage.resizable() and not _has_no_other_users(storage, leaves)
        storage._swap_data_ptr_(new)
        if may_have_array:  # as numpy() forbids resizing, and holds a tensor of its own
            keep_old_memory(storage, new)
        mark(storage, tensor)
        for shorter in earlier:
            point_at(shorter, storage)
        return
    mark(new, tensor)
    for user in _users(leaves):
        layout = user.storage_offset(), user.shape, user.stride()
        with torch.inference_mode(user.is_inference()):
            user.data = user.new_empty(0).set_(new, *layout)


def _is_all_of(storage: torch.UntypedStorage, leaves: list[Any]) -> bool:
    return len(leaves) == 1 and _core.torch_row_major_bytes(leaves[0]) == storage.nbytes()


def _move_as_dict(td: Any, handle: Any, moves: _LeavesByStorage, where: _core.Place) -> None:
    """The segment has the dict's keys, so that other programs can attach to it."""
    handle = handle._clone(where)
    copies = _tensors_of(handle)
    if len(copies) != len(moves):
        copies = [tensor for tensor in copies if 0 not in tensor.shape]
    for (storage, leaves), tensor in zip(moves.items(), copies, strict=True):
        _move(storage, leaves, tensor)
    td._handle = handle


def _tensors_of(handle: Any) -> list[_core.Tensor]:
    if handle._kind == _core.LAZY_STACK:
        return [tensor for member in members_of(handle) for tensor in _tensors_of(member)]
    found = []
    for key in handle._keys():
        if (kind := handle._kind_at(key)) == _core.LEAF:
            found.append(handle._get_tensor(key))
        elif kind == _core.NESTED:
            found += _tensors_of(handle._get(key))
    return found


def _move_as_bytes(moves: _LeavesByStorage) -> None:
    flat = new_dict(())
    for number, storage in enumerate(moves):
        every_byte = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
        flat._bind(str(number), from_torch(every_byte, False))
    copies = _tensors_of(flat._clone(place(_core.SHM)))
    for (storage, leaves), tensor in zip(moves.items(), copies, strict=True):
        _move(storage, leaves, tensor)


def _is_laid_out_like_an_arena(td: Any, leaves: list[Any], moves: _LeavesByStorage) -> bool:
    if len(moves) != len(leaves) and len(moves) != sum(1 for leaf in leaves if leaf.numel()):
        return False
    if _core.torch_leaves(td, access.VALUES) is None and access.has_lazy_view(td):
        return False
    return all(_is_all_of(storage, over) for storage, over in moves.items())


def _uses_descriptors() -> bool:
    """A program that chose the other strategy has too few, or senders that end early."""
    return bool(torch.multiprocessing.get_sharing_strategy() == "file_descriptor")


def share_memory_(td: Any, name: str | None = None, *, non_tensor_bytes: int = 0) -> Any:
    """Move the leaves into one segment, and lock. Every tensor over the same storage follows.

    With a `name`, unrelated processes can attach(). `non_tensor_bytes` gives each element room, in
    the segment, for a non-tensor value of its own.
    """
    if torch.compiler.is_compiling() or isinstance(td, TheirSubDict):
        return td._their_class.share_memory_(td)
    grown = [] if CAN_SWAP else _grown_leaves(td)
    result = _share(td, name, non_tensor_bytes)
    if grown:
        rebind_views(td, [], grown)
    return result


def _grown_leaves(td: Any) -> list[tuple[Any, Any]]:
    """The leaves that have grown, each paired with an alias of it that will not move.

    Views from when such a leaf was shorter have other storages, and so do not follow.
    """
    leaves = filter(torch._C._has_storage, access.tensors_in(td))
    pairs = ((library_tensor(leaf.untyped_storage()), leaf) for leaf in leaves if leaf.is_cpu)
    return [
        (to_torch(ours), leaf)
        for ours, leaf in pairs
        if ours and not ours.shared and ours.shape == leaf.shape
    ]


def _share(td: Any, name: str | None, non_tensor_bytes: int) -> Any:
    inherited = td._their_class.share_memory_
    for level in access.dense_levels(td):
        if level.is_memmap():
            TheirDict.share_memory_(level)  # raises, before anything has moved
    leaves = access.tensors_in(td)
    moves = _find_moves(leaves)
    where = place(_core.SHM, name, non_tensor_bytes)
    is_arena = _is_laid_out_like_an_arena(td, leaves, moves)
    if name is not None or non_tensor_bytes:
        if not is_arena:
            raise RuntimeError(
                "for a name or non_tensor_bytes, each leaf must be all of a private, row-major "
                "storage, or other tensors over it could not follow; clone() the dict first"
            )
        _move_as_dict(td, handles.to_handle(td), moves, where)
    elif moves and _uses_descriptors():
        if is_arena and (handle := handles.try_handle(td, leaves_only=True)) is not None:
            _move_as_dict(td, handle, moves, where)
            if handles.has_non_tensors(td):
                td._handle = None  # it is not all of the dict
        else:
            _move_as_bytes(moves)
    else:
        return inherited(td)
    if len(moves) != len(leaves) or _core.torch_leaves(td, access.VALUES) is None:
        return inherited(td)
    access.flag_as_shared(td)  # tensordict would ask every leaf again
    return td.lock_()


def reduce_for_process(td: Any) -> Any:
    """Share the leaves in one segment first, where PyTorch would make one for each."""
    may_move = _uses_descriptors() and not td.is_consolidated()
    if may_move and (moves := _find_moves(access.tensors_in(td))):
        _move_as_bytes(moves)
    return pickling.reduce(td)
