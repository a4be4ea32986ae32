"""Copies to another device, pinning, and growing."""

from __future__ import annotations

from typing import Any

import torch

from pytdict import _core, _handles
from pytdict._devices import Device, Transfer, keep_until_done
from pytdict._torch import handles, internals
from pytdict._torch.handles import LEAVES

# From here on, the library's threads and staging buffers beat the driver's own for pageable memory.
_STAGED_BYTES = 4 << 20


def _is_free_of_autograd(td: Any) -> bool:
    return not any(leaf.requires_grad for leaf in internals.tensors_in(td))


def _detached_handle(td: Any, **options: bool) -> Any:
    if torch.is_grad_enabled() and not _is_free_of_autograd(td):
        raise RuntimeError("a leaf requires grad, and this copy has no autograd; detach() the dict")
    return handles.to_handle(td, **options)


def _upload(td: Any, device: torch.device) -> Any:
    """PyTorch allocates, so the leaves are like any others. None unless the library is faster."""
    leaves = _core.torch_leaves(td, internals.VALUES)
    if not leaves or td.is_consolidated() or sum(leaf.nbytes for leaf in leaves) < _STAGED_BYTES:
        return None
    is_plain = all(it.is_cpu and it.is_contiguous() and not it.requires_grad for it in leaves)
    if not is_plain or not _core.torch_is_eager() or max(leaves, key=torch.numel).is_pinned():
        return None
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return None
    if (source := handles.try_handle(td)) is None:
        return None
    result = td.apply(
        lambda leaf: torch.empty(leaf.shape, dtype=leaf.dtype, device=device),
        device=device,
        propagate_lock=True,
        filter_empty=False,
    )
    handles.to_handle(result).copy_async_(source).wait()
    return result


@internals.as_context_manager()  # type: ignore[untyped-decorator]
def _to(td: Any, *args: Any, **kwargs: Any) -> Any:
    device = args[0] if args else kwargs["device"]
    if isinstance(device, torch.dtype):
        return None if td.is_locked else _core.torch_convert(td, device)
    if device == "ram":
        rest = {name: value for name, value in kwargs.items() if name != "device"}
        td = td.to(*args[1:], **rest) if args[1:] or rest.keys() - {"non_blocking"} else td
        handle = _detached_handle(td, leaves_only=True)
        if handle._device == "ram":
            return td
        result = handles.with_leaves_of(td, handle.to("ram"))
        return result.lock_() if td.is_locked else result
    index = torch.device(device).index
    return _upload(
        td, torch.device("cuda", torch.cuda.current_device() if index is None else index)
    )


_to.__name__ = _to.__wrapped__.__name__ = "to"  # `with td.to(...)` goes by it


def to(td: Any, *args: Any, **kwargs: Any) -> Any:
    """As in tensordict. The device may also be "ram", whose leaves PyTorch sees as the CPU's."""
    device = args[0] if args else kwargs.get("device")
    if (device is torch.float32 or device is torch.float64) and len(args) == 1 and not kwargs:
        if not torch.compiler.is_compiling() and (result := _to(td, device)) is not None:
            return result
    elif isinstance(device, str | torch.device) and not torch.compiler.is_compiling():
        is_alone = len(args) + len(kwargs.keys() - {"non_blocking"}) == 1
        is_upload = is_alone and str(device).startswith("cuda") and torch.cuda.is_available()
        if (device == "ram" or is_upload) and (result := _to(td, *args, **kwargs)) is not None:
            return result
    return td._their_class.to(td, *args, **kwargs)


def clone_async(td: Any, device: Device = None, *, stream: Any = None) -> tuple[Any, Transfer]:
    """Start a copy into one block, on `stream` or the current one. From a GPU it is pinned."""
    handle = _detached_handle(td, to_keep=True, leaves_only=True)
    copy, transfer = handle.clone_async(device, stream=stream)
    return handles.with_leaves_of(td, copy), transfer


def copy_async_(td: Any, source: Any, *, stream: Any = None) -> Transfer:
    """Start copy_() on `stream`, or the current one. Every key of `source` must be here."""
    if not _handles.is_tensordict(source):
        source = LEAVES.dict_of(source)
    if not isinstance(source, _core.Dict):
        source = _detached_handle(source, to_keep=True)
    target = _detached_handle(td, to_write=True, to_keep=True)
    transfer: Transfer = target.copy_async_(source, stream=stream)
    handles.note_writes(td, target)
    keep_until_done(transfer._core, target)
    return transfer


def is_pinned(td: Any) -> bool:
    """Whether every leaf is in pinned memory."""
    leaves = [leaf for leaf in internals.tensors_in(td) if leaf.numel()]
    return bool(leaves) and all(handles.is_pinned(leaf) for leaf in leaves)


def pin_memory(td: Any, num_threads: int | None = None, inplace: bool = False) -> Any:
    """The same values in pinned memory. Private leaves are copied, into one block.

    Those in a segment or shared file are pinned where they are, and go on being shared.
    """
    is_plain = (
        _core.torch_is_eager() and _is_free_of_autograd(td) and not internals.has_lazy_view(td)
    )
    handle = handles.try_handle(td, to_write=True, leaves_only=True) if is_plain else None
    if handle is None:
        return td._their_class.pin_memory(td, num_threads=num_threads, inplace=inplace)
    before = handle._parcel()[0] if handle.is_shared() or handle.is_memmap() else None
    if handle.is_pinned() or not handle._bytes:
        return td
    if inplace and before is None and td._is_borrowed:
        td.unlock_()
    handle.pin_memory_()
    if before is not None and handle._parcel()[0] == before:
        return td if inplace or td.is_shared() else _locked_alike(td, td.copy())
    if not inplace:
        return _locked_alike(td, handles.with_leaves_of(td, handle))
    handles.rebind(td, handle)
    return td


def _locked_alike(td: Any, result: Any) -> Any:
    return result.lock_() if td.is_locked else result


def pin_memory_(td: Any, num_threads: int | None = 0) -> Any:
    """pin_memory(), in place. Earlier tensors over private leaves keep the old memory."""
    return td.pin_memory(num_threads, inplace=True)


def populate(td: Any) -> Any:
    """Take the page faults of shared leaves now."""
    handles.to_handle(td, leaves_only=True).populate()
    return td


def _grown(td: Any, handle: Any) -> Any:
    """The leaves are marked, so that the next call finds the room that this one left."""
    new = handles.from_handle(handle, is_marked=True)
    internals.take_contents(td, new)
    return td


def _to_grow(td: Any, part: Any) -> Any:
    if td.is_locked or not isinstance(td, internals.TheirDict):
        raise RuntimeError("only a dense dict that is not locked can grow")
    return _detached_handle(part)


def append_(td: Any, key: Any, rows: Any) -> Any:
    """Grow one leaf along dim 0, in amortised linear time. Its dict has no batch dims."""
    handle = _to_grow(td, td.select(key))
    handle.append_(key, LEAVES.numbers(rows))
    return td.set(key, LEAVES.to_leaf(handle._get_tensor(key), is_marked=True))


def extend_(td: Any, rows: Any) -> Any:
    """Grow along batch dim 0, in amortised linear time, by rows with the same keys."""
    handle = _to_grow(td, td)
    return _grown(td, handle.extend_(_handles.converted(rows, LEAVES)))
