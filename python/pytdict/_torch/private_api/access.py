"""Reading and changing the private attributes of tensordict's objects."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import tensordict
import torch
from tensordict import _reductions, base, utils
from tensordict.tensorclass import _from_shared_nontensor, _update_shared_nontensor
from torch import Tensor

from pytdict import _core
from pytdict._torch.private_api.classes import OURS, THEIRS, TheirDict, TheirStack

KEYS, VALUES, ITEMS = 1, 2, 3  # for _core.torch_leaves()
LEAVES_OF_MEMBERS = base._NESTED_TENSORS_AS_LISTS  # an `is_leaf` that goes into lazy stacks

as_context_manager = utils._as_context_manager
escape_key = utils._encode_key_for_filesystem
reduce = _reductions._reduce_td

# Reading


def entries(td: Any) -> dict[str, Any]:
    return td._tensordict  # type: ignore[no-any-return]


def unwrapped(td: Any) -> Any:
    """The dict inside a tensorclass, or inside TensorDictParams."""
    while True:
        if tensordict.is_tensorclass(td) and not tensordict.is_non_tensor(td):
            td = td._tensordict
        elif isinstance(td, tensordict.TensorDictParams):
            td = td._param_td
        elif isinstance(td, tensordict.TypedTensorDict):
            td = td._source
        else:
            return td


def parent_and_index(sub: Any) -> tuple[Any, Any]:
    return sub._source, sub.idx[0] if len(sub.idx) == 1 else sub.idx


def member_at(td: Any, index: Any) -> Any:
    """The member that `td[index]` is, or None."""
    is_row = type(index) is int and THEIRS.get(type(td)) is TheirStack and td.stack_dim == 0
    is_there = is_row and not td._is_vmapped and -len(td.tensordicts) <= index < len(td.tensordicts)
    return td.tensordicts[index] if is_there else None


def walk(value: Any) -> Iterator[Any]:
    """`value` and all that is under it; for a sub-dict, its whole parent."""
    pending = [value]
    while pending:
        yield (value := pending.pop())
        if isinstance(value, torch.Tensor | tensordict.NonTensorDataBase):
            continue
        if (inner := unwrapped(value)) is not value:
            pending.append(inner)
        elif isinstance(value, TheirDict):
            pending += reversed(value._tensordict.values())
        elif isinstance(value, TheirStack):
            pending += reversed(value.tensordicts)
        elif isinstance(getattr(value, "_source", None), tensordict.TensorDictBase):
            pending.append(value._source)


def has_lazy_view(td: Any) -> bool:
    """A sub-dict or the like, which shows only a part of the tensors under it."""
    others = (it for it in walk(td) if not isinstance(it, Tensor | TheirDict | TheirStack))
    return any(unwrapped(it) is it and not tensordict.is_non_tensor(it) for it in others)


def dense_levels(td: Any) -> list[Any]:
    if type(td) in THEIRS and isinstance(td, TheirDict):
        nested = (it for it in td._tensordict.values() if type(it) is not Tensor)
        return [td, *(level for it in nested for level in dense_levels(it))]
    return [level for level in walk(td) if isinstance(level, TheirDict)]


def tensors_in(td: Any) -> list[Any]:
    found = _core.torch_leaves(td, VALUES)
    return [it for it in walk(td) if isinstance(it, torch.Tensor)] if found is None else found


def views_of(level: Any) -> list[Any]:
    member = getattr(level, "_view_link", None)
    found = () if member is None else (weak() for weak in member.views())
    views: list[Any] = [view for view in found if view is not None]
    return views + [it for view in views if view._nested_view_links for it in views_of(view)]


def link_flattened(td: Any, flat: Any) -> None:
    nested = [level for level in dense_levels(td)[1:] if type(level) is OURS[TheirDict]]
    is_new = flat is not td and type(flat) is OURS[TheirDict]
    if nested and is_new:
        flat._nested_view_links = [_core.torch_link_again(level, flat) for level in nested]


def unlink_view(view: Any) -> None:
    for member in filter(None, (view._view_link, *view._nested_view_links)):
        member.leave()


def base_of(unbatched: Any) -> Any:
    return unbatched._base_tensor()


def fields_of(tensorclass: Any) -> Any:
    return tensorclass.__expected_keys__


def stack_dim_name(stack: Any) -> str | None:
    return stack._td_dim_name  # type: ignore[no-any-return]


def saved_path(td: Any) -> Path | None:
    return td._memmap_prefix  # type: ignore[no-any-return]


def is_flagged_shared(td: Any) -> bool:
    """Whether it has tensordict's shared flag. is_shared() is also true on a GPU."""
    return bool(td._is_shared)


def has_shared_level(td: Any) -> bool:
    return any(map(is_flagged_shared, dense_levels(td)))


# Making and changing


def new_torch_dict(found: dict[str, Any], batch_size: Any, device: Any, names: Any) -> Any:
    return _core.torch_new(found, torch.Size(batch_size), device, names)


def set_flags(td: Any, *, shared: bool = False, mapped: bool = False) -> None:
    td._is_shared, td._is_memmap = shared, mapped


def set_saved_path(td: Any, path: Path | None) -> None:
    td._memmap_prefix = path


def set_device(td: Any, device: Any) -> None:
    td._device = device


def replace_entries(td: Any, new: dict[str, Any]) -> None:
    """Bind entries without checks, even in a locked dict."""
    td._tensordict.update(new)
    td._erase_cache()
    td._mark_consolidated_stale()


def erase_caches_above(td: Any) -> None:
    """Erase the caches of the locked dicts that hold it."""
    for weak in td._lock_parents_weakrefs:
        if (parent := weak()) is not None:
            parent._erase_cache()


def take_contents(td: Any, other: Any) -> None:
    """Give `td` the batch size and entries of a dict with its keys. Its levels stay the same."""
    td._batch_size = other._batch_size
    for key, value in other._tensordict.items():
        if isinstance(value, TheirDict) and isinstance(td._tensordict[key], TheirDict):
            take_contents(td._tensordict[key], value)
        else:
            replace_entries(td, {key: value})


def set_pickled_entries(reduced: Any, found: Any) -> None:
    rebuild, arguments = reduced
    if rebuild is _reductions._make_td:  # a consolidated dict goes as one block instead
        arguments[1]["_tensordict"] = found


def flag_as_shared(td: Any) -> None:
    """Set the shared flag at every level of a dense dict of tensors."""
    td._is_shared = True
    for value in td._tensordict.values():
        if isinstance(value, TheirDict):
            flag_as_shared(value)


def before_next_read(td: Any, action: Callable[[], None]) -> None:
    for level in {id(it): it for it in dense_levels(td)}.values():
        if type(level) in THEIRS:
            level._deferred = action, level.__dict__.pop("_tensordict")
            level._erase_cache()


def erase_caches(td: Any) -> None:
    for level in walk(td):
        if isinstance(level, tensordict.TensorDictBase):
            level._erase_cache()


def relock(td: Any) -> None:
    td._is_locked = False
    td.lock_()


def move_consolidated_file(td: Any, path: Path) -> None:
    td._consolidated["filename"] = path


def state_of(node: Any) -> Callable[[], None]:
    """Gives what puts the node's attributes, entries and non-tensor values back as they are."""
    if isinstance(node, TheirDict):
        entries(node)
    attributes = dict(node.__dict__)
    contents = [
        (part, dict(part))
        for name in ("_tensordict", "_non_tensordict")
        if type(part := attributes.get(name)) is dict
    ]

    def restore() -> None:
        for part, saved in [(node.__dict__, attributes), *contents]:
            part.clear()
            part.update(saved)
        if "_cache" in attributes:
            node._cache = None

    return restore


def shared_state_of(entry: Any) -> Callable[[], None] | None:
    """state_of(), for a non-tensor value that tensordict keeps where other processes see it."""
    kept = entry._non_tensordict.get("data")
    if (value := _from_shared_nontensor(kept)) is kept:
        return None
    return lambda: _update_shared_nontensor(kept, value)


def in_their_class(td: Any) -> Any:
    """The very same dict, attribute for attribute, in tensordict's class."""
    if isinstance(td, TheirDict):
        entries(td)
    other = object.__new__(td._their_class)
    other.__dict__ = td.__dict__
    return other
