"""Between tensordicts and the library's own dicts, over the same memory."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import torch
from tensordict import NonTensorData, NonTensorStack, UnbatchedTensor, is_non_tensor

from pytdict import _core
from pytdict._backend import storage
from pytdict._backend.arrays import Backend
from pytdict._backend.from_torch import from_torch
from pytdict._backend.read_only import ReadOnlyTensor, watch
from pytdict._backend.tensors import TORCH
from pytdict._device.places import place_on
from pytdict._dict.base import new_dict, new_stack
from pytdict._dict.classes import TensorDict as Handle
from pytdict._dict.entries import as_dict, put_json, with_tensors
from pytdict._dict.lazy_stacks import members_of
from pytdict._dict.non_tensors import writable
from pytdict._dict.placement import gpu_of
from pytdict._dict.structure import check_not_borrowed
from pytdict._torch import unbatched
from pytdict._torch.files import metadata as file_metadata
from pytdict._torch.moves.storages import following
from pytdict._torch.private_api import access, classes, mapped
from pytdict._torch.private_api.classes import TheirDict, TheirStack, TheirSubDict

_CPU = torch.device("cpu")


def _to_tensor(key: str, leaf: Any, to_write: bool, to_keep: bool) -> _core.Tensor:
    if type(leaf) is not torch.Tensor and isinstance(leaf, UnbatchedTensor):
        raise TypeError(f"key {key!r}: the library can only save an UnbatchedTensor")
    if to_write and (leaf.is_conj() or leaf.is_neg()):
        raise RuntimeError(f"key {key!r}: the library cannot write to a conjugate view; clone it")
    try:
        return from_torch(leaf.detach() if leaf.requires_grad else leaf, to_keep)
    except TypeError as error:
        raise TypeError(f"key {key!r}: {error}") from None


def to_handle(
    td: Any,
    *,
    to_write: bool = False,
    to_keep: bool = False,
    to_save: bool = False,
    leaves_only: bool = False,
) -> Any:
    """The library's dict over the same memory, without autograd.

    Unless it is `to_keep`, it is valid only until PyTorch next runs, which may move a storage.
    """
    options = {"to_write": to_write, "to_keep": to_keep, "leaves_only": leaves_only}
    if to_save:
        options["to_save"] = True
    given = td
    if type(td) not in classes.THEIRS:
        td = access.unwrapped(td)
    if isinstance(td, TheirDict):
        found = access.entries(td)
    elif isinstance(td, TheirStack):
        members = [to_handle(member, **options) for member in td.tensordicts]
        stack = new_stack(members, td.stack_dim, access.stack_dim_name(td))
        return file_metadata.put_on_handle(given, stack) if to_save else stack
    elif isinstance(td, TheirSubDict):
        parent, index = access.parent_and_index(td)
        return to_handle(parent, **options)._sub(index)
    elif to_write:
        raise TypeError(f"a {type(td).__name__} has no tensors of its own to write to")
    else:
        found = dict(td.items())
    handle = new_dict(td.batch_size, td.names)
    for key, value in found.items():
        if to_save and isinstance(value, UnbatchedTensor):
            handle._bind_unbatched(key, _to_tensor(key, access.base_of(value), False, to_keep))
        elif isinstance(value, torch.Tensor):
            tensor = None if to_keep else _core.torch_wrap(value)
            handle._bind(key, tensor or _to_tensor(key, value, to_write, to_keep))
        elif not is_non_tensor(value):
            handle._bind(key, to_handle(value, **options))
        elif not leaves_only:
            per_element = isinstance(value, NonTensorStack)
            try:
                data = value.tolist() if per_element else value.data
                put_json(handle, key, data, per_element, tuple(value.batch_size))
            except TypeError as error:
                raise TypeError(f"key {key!r}: {error}") from None
    return file_metadata.put_on_handle(given, handle) if to_save else handle


def try_handle(td: Any, **options: bool) -> Any:
    """None if a dtype, rank, key or kind of entry is beyond the library."""
    try:
        return to_handle(td, **options)
    except (TypeError, ValueError, RuntimeError):
        return None


def entry_for(td: Any, to_keep: bool) -> Any:
    """to_handle(), except that a non-tensor entry stays as it is."""
    return td if is_non_tensor(td) else to_handle(td, to_keep=to_keep)


def converted(value: Any) -> Any:
    """Any kind of dict, with the library's tensors in place of PyTorch's, for one call."""
    return with_tensors(value, TORCH, entry_for)


def _stacked(values: Any, dims: int) -> Any:
    if not dims:
        return NonTensorData(values)
    return NonTensorStack(*(_stacked(item, dims - 1) for item in values))


def _non_tensor(handle: Any, key: str) -> Any:
    _, _, shape, per_element = handle._describe(key)
    if per_element and 0 not in shape:
        return _stacked(writable(handle._get(key)), len(shape))
    return NonTensorData(None if per_element else writable(handle._get(key)), batch_size=shape)


def _index_of(sub: Any) -> tuple[Any, ...]:
    """Index tensors that pick the same elements of the parent as a sub-dict does."""
    probe = sub._select((), 0)
    parent = probe._parent()
    positions = torch.meshgrid(*map(torch.arange, parent._shape), indexing="ij")
    for dim, along in enumerate(positions):
        parent._bind(str(dim), from_torch(along, True))
    return tuple(TORCH.to_leaf(probe._get_tensor(str(dim))) for dim in range(len(positions)))


def _levels_from(handle: Any, is_marked: bool) -> Any:
    if handle._kind == _core.SUB_DICT and handle._backing == _core.FILE and handle._parent().ndim:
        source = from_handle(handle._parent(), is_marked)  # a copy would not write to the file
        return classes.OURS[TheirSubDict](source, _index_of(handle))
    if handle._kind == _core.LAZY_STACK:
        dim = handle._stack_dim
        members = (_levels_from(member, is_marked) for member in members_of(handle))
        return classes.OURS[TheirStack](*members, stack_dim=dim, stack_dim_name=handle.names[dim])
    found, marked = {}, handle._get_unbatched()
    for key in handle._keys():
        kind = handle._kind_at(key)
        if key in marked:
            found[key] = unbatched.from_tensor(marked[key], handle._shape, is_marked)
        elif kind == _core.LEAF:
            found[key] = TORCH.to_leaf(handle._get_tensor(key), is_marked)
        elif kind == _core.NESTED:
            found[key] = _levels_from(handle._get(key), is_marked)
        else:
            found[key] = _non_tensor(handle, key)
    place, names, backing = handle._device, handle._get_names(), handle._backing
    device = _CPU if place in ("cpu", "ram") else place and torch.device(place)
    td = access.new_torch_dict(found, handle._shape, device, names if any(names) else None)
    if backing in (_core.SHM, _core.FILE):
        access.set_flags(td, shared=backing == _core.SHM, mapped=backing == _core.FILE)
    if name := handle._get_class():
        file_metadata.keep_class(td, name, found)
    return td


def from_handle(handle: Any, is_marked: bool = False) -> Any:
    td = file_metadata.keep_metadata(_levels_from(handle, is_marked), handle._get_metadata())
    # tensordict cannot lock a dict that holds a sub-dict, as a directory may.
    if handle._locked and not (handle._has_sub_dict() and access.has_lazy_view(td)):
        td.lock_()
    return td


def from_numpy_dict(handle: Any) -> Any:
    """from_handle(), for a dict that its user may go on to move."""
    td = from_handle(handle)
    _watch_leaves(td, handle)
    return td


def _watch_leaves(td: Any, handle: Any) -> None:
    if handle._kind == _core.LAZY_STACK and isinstance(td, TheirStack):
        for member, its_handle in zip(td.tensordicts, members_of(handle), strict=True):
            _watch_leaves(member, its_handle)
    elif handle._kind == _core.DENSE:
        marked = handle._get_unbatched()
        for key in handle._keys():
            if key in marked:
                unbatched.watch(td.get(key), handle._get_tensor(key))
            elif (kind := handle._kind_at(key)) == _core.LEAF:
                watch(td.get(key), handle._get_tensor(key))
            elif kind == _core.NESTED:
                _watch_leaves(td.get(key), handle._get(key))


def from_version_1(handle: Any, entries: dict[str, Any]) -> Any:
    """One level of a version-1 pickle. `entries` has its nested dicts, and None for the rest."""
    td = _levels_from(handle, False)
    found = {key: td.get(key) if value is None else value for key, value in entries.items()}
    return access.new_torch_dict(found, td.batch_size, None, td.names if any(td.names) else None)


def mapping_of(leaf: Any) -> _core.Tensor | None:
    """The library's memory that a leaf lies in."""
    if type(leaf) in unbatched.CLASSES:
        leaf = access.base_of(leaf)
    return storage.library_tensor(leaf.untyped_storage()) if torch._C._has_storage(leaf) else None


def is_pinned(leaf: Any) -> bool:
    """PyTorch knows only of what a GPU's driver has pinned."""
    tensor = mapping_of(leaf)
    return Handle({"": tensor}).is_pinned() if tensor else bool(leaf.is_pinned())


def dict_of(source: Any) -> Any:
    if not isinstance(source, Mapping):
        raise TypeError(f"expected a tensordict or a dict, not {type(source).__name__}")
    return classes.OURS[TheirDict](dict(source), [])


def _addresses(handle: Any) -> Any:
    return handle.copy()._addresses()


def has_non_tensors(td: Any) -> bool:
    is_flat = _core.torch_leaves(td, access.VALUES) is not None
    return not is_flat and any(map(is_non_tensor, access.walk(td)))


def own_handle(td: Any) -> Any:
    """The segment or file that `td` is, or None. Its non-tensor values may be older."""
    handle = getattr(td, "_handle", None)
    if handle is None or td.batch_size != handle._shape:
        return None
    leaves = to_handle(td, leaves_only=True, to_save=handle._has_unbatched())
    return handle if _addresses(leaves) == _addresses(_leaves_only(handle)) else None


def _leaves_only(handle: Any) -> Any:
    every_key = handle._keys(_core.INCLUDE_NESTED)
    return handle._exclude(tuple(k for k in every_key if handle._kind_at(k) == _core.NON_TENSOR))


def rebind(td: Any, handle: Any) -> None:
    """Give `td` the leaves of a dict with its keys. Its levels stay the same objects."""
    td = access.unwrapped(td)
    if isinstance(td, TheirStack):
        for member, theirs in zip(td.tensordicts, members_of(handle), strict=True):
            rebind(member, theirs)
        return
    if not isinstance(td, TheirDict):
        raise RuntimeError(f"a {type(td).__name__} cannot do this in place; do it to the parent")
    new, marked = {}, handle._get_unbatched()
    for key, value in access.entries(td).items():
        if key in marked:
            new[key] = unbatched.from_tensor(marked[key], td.batch_size)
        elif isinstance(value, torch.Tensor):
            new[key] = TORCH.to_leaf(handle._get_tensor(key))
        elif not is_non_tensor(value):
            rebind(value, handle._get(key))
    access.replace_entries(td, new)
    if td.device is not None:
        access.set_device(td, torch.device(gpu_of(handle) or "cpu"))


def with_leaves_of(td: Any, handle: Any) -> Any:
    """A dict like `td`, Python objects included."""
    result = ours(td.to_tensordict() if isinstance(td, TheirSubDict) else td.copy())
    rebind(result, handle)
    return result


def cloned(td: Any, where: _core.Place | None) -> Any:
    return with_leaves_of(td, to_handle(td, leaves_only=True)._clone(where))


def move(td: Any, device: str) -> None:
    handle = to_handle(td, to_write=True, leaves_only=True)
    if handle._device == device:
        return
    if any(
        leaf.requires_grad or leaf.is_cpu and leaf.is_shared() for leaf in access.tensors_in(td)
    ):
        raise RuntimeError("leaves that are shared or require grad cannot move; use to()")
    check_not_borrowed(td)
    handle._move(place_on(device), True)
    with following(td):
        rebind(td, handle)


def places_of(td: Any) -> list[Any]:
    return [(it.data_ptr(), it.dtype, it.shape, it.stride()) for it in access.tensors_in(td)]


def writable_tensors(td: Any) -> list[Any]:
    return [it for it in access.tensors_in(td) if not isinstance(it, ReadOnlyTensor)]


def make_read_only(td: Any) -> None:
    for leaf in td.values(True, True):
        leaf.__class__ = ReadOnlyTensor


def bump_leaf_versions(td: Any) -> None:
    torch.autograd.graph.increment_version(access.tensors_in(td))


def _take_non_tensors(td: Any, handle: Any) -> None:
    td = access.unwrapped(td)
    if isinstance(td, TheirSubDict):
        _take_non_tensors(access.parent_and_index(td)[0], handle._parent())
    elif isinstance(td, TheirStack):
        for member, theirs in zip(td.tensordicts, members_of(handle), strict=True):
            _take_non_tensors(member, theirs)
    else:
        for key, value in tuple(access.entries(td).items()):
            if is_non_tensor(value) and handle._kind_at(key):
                access.replace_entries(td, {key: _non_tensor(handle, key)})
            elif not isinstance(value, torch.Tensor) and handle._kind_at(key) == _core.NESTED:
                _take_non_tensors(value, handle._get(key))


def after_write(td: Any, handle: Any) -> None:
    """After the library wrote to to_handle(td): copy back non-tensor values, and bump versions."""
    if _core.torch_leaves(td, access.VALUES) is None:
        _take_non_tensors(td, handle)
    bump_leaf_versions(td)


def hold(td: Any) -> list[storage.Hold]:
    return [storage.hold(leaf) for leaf in access.tensors_in(td)]


def borrowed(td: Any, mapped_from: str | None) -> Any:
    """A locked dict of the same tensors, which a cache or module goes on using."""
    view = ours(td).lock_()
    view._is_borrowed, view._mapped_from = True, mapped_from
    return view


def mapped_from(td: Any) -> str | None:
    """The real path that writes to it reach."""
    path = getattr(td, "_mapped_from", None)
    folder = access.saved_path(td) if isinstance(td, TheirDict) else None
    is_there = folder is not None and folder.is_dir() and any(map(mapped.file_of, td.values()))
    return path or (os.path.realpath(folder) if folder and is_there else None)


def ours(td: Any) -> Any:
    return classes.recast(td, classes.OURS)


def detached(td: Any) -> Any:
    return ours(access.unwrapped(td)).detach()


def rows_of(td: Any, rows: range, backend: Backend) -> Any:
    view = td[rows.start : rows.stop]
    return ours(view) if backend.is_torch else as_dict(view)


def for_workers(td: Any, attached: int) -> Any:
    """What a pool takes for one of its dicts. Forked workers use `td` itself, whatever it holds."""
    if (attached or not has_non_tensors(td)) and (handle := own_handle(td)) is not None:
        return handle
    if attached:
        raise RuntimeError(
            "attached workers need a dict that is one whole segment or .tdict file; "
            "clone() it, and call share_memory_() of pytdict.torch on that"
        )
    for leaf in access.tensors_in(td):
        is_there = leaf.is_cpu and (isinstance(leaf, ReadOnlyTensor) or mapped.shares_writes(leaf))
        if not is_there and leaf.numel():
            raise RuntimeError(
                "a pool's dict has a leaf in private memory, where the workers' writes would be "
                "lost; call share_memory_() or memmap_() first"
            )
    return new_dict(td.batch_size)
