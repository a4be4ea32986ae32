"""Copying a torch dict to another device, and pinning it."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from pytdict import _core
from pytdict._device.places import Device
from pytdict._device.streams import Transfer, keep_until_done, stream_address
from pytdict._dict.base import is_tensordict
from pytdict._dict.placement import gpu_of, warn_unless_pinned
from pytdict._dict.structure import check_not_borrowed
from pytdict._torch import handles
from pytdict._torch.moves.storages import following
from pytdict._torch.private_api import access

# From here on, the library's threads and staging buffers beat the driver's own for pageable memory.
_STAGED_BYTES = 4 << 20


def _is_free_of_autograd(td: Any) -> bool:
    return not any(leaf.requires_grad for leaf in access.tensors_in(td))


def detached_handle(td: Any, **options: bool) -> Any:
    if torch.is_grad_enabled() and not _is_free_of_autograd(td):
        raise RuntimeError("a leaf requires grad, and this copy has no autograd; detach() the dict")
    return handles.to_handle(td, **options)


def copy_all(targets: list[Any], sources: list[Any], index: Any, non_blocking: bool) -> None:
    """For the extension: pairs that fit, but are on a GPU or differ in dtype."""
    if type(index) is not tuple or index:
        for target, source in zip(targets, sources, strict=True):
            target[index] = source
    elif targets[0].is_cpu and sources[0].is_cpu or not _copy_staged(targets, sources):
        torch._foreach_copy_(targets, sources, non_blocking)
        if non_blocking:
            _keep_for_transfer(targets, sources)


def _keep_for_transfer(targets: list[Any], sources: list[Any]) -> None:
    """PyTorch would reuse a source on the GPU as soon as it is dropped."""
    for target, source in zip(targets, sources, strict=True):
        if source.is_cuda and target.is_cpu:
            source.record_stream(torch.cuda.current_stream(source.device))


def _copy_staged(targets: list[Any], sources: list[Any]) -> bool:
    """False unless it is all between pageable memory and one GPU, and large enough to gain."""
    host, gpu = (targets, sources) if targets[0].is_cpu else (sources, targets)
    if not host[0].is_cpu or sum(it.nbytes for it in host) < max(_STAGED_BYTES, len(host) << 16):
        return False
    device = gpu[0].device
    is_alike = all(
        here.is_cpu and there.device == device and here.dtype == there.dtype
        for here, there in zip(host, gpu, strict=True)
    )
    if not is_alike or device.type != "cuda" or max(host, key=torch.numel).is_pinned():
        return False
    into, source = (
        handles.try_handle(
            access.new_torch_dict({str(i): x for i, x in enumerate(it)}, (), None, None)
        )
        for it in (targets, sources)
    )
    if into is None or source is None or _is_capturing():
        return False
    into.copy_async_(source).wait()
    torch.autograd.graph.increment_version(targets)
    return True


def _is_capturing() -> bool:
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def gather_to_gpu(td: Any, sub: Any) -> bool:
    """update_() from rows on the host, with no copy of them there. False if it is not that."""
    parent = access.parent_and_index(sub)[0]
    targets, sources = (dict(_core.torch_leaves(it, access.ITEMS) or ()) for it in (td, parent))
    is_alike = targets.keys() == sources.keys() and all(
        into.is_cuda
        and it.is_cpu
        and (into.dtype, into.shape[td.ndim :]) == (it.dtype, it.shape[parent.ndim :])
        and not (into.requires_grad or it.requires_grad)
        for into, it in ((into, sources[key]) for key, into in targets.items())
    )
    if not (targets and is_alike and _core.torch_is_eager()) or _is_capturing():
        return False
    into, source = handles.try_handle(td, to_write=True), handles.try_handle(sub)
    if into is None or source is None:
        return False
    into.copy_async_(source).wait()
    handles.bump_leaf_versions(td)
    return True


def _upload(td: Any, device: torch.device) -> Any:
    """Copy to a GPU into PyTorch's own allocations. None unless the library is faster."""
    leaves = _core.torch_leaves(td, access.VALUES)
    if not leaves or td.is_consolidated() or sum(leaf.nbytes for leaf in leaves) < _STAGED_BYTES:
        return None
    is_plain = all(it.is_cpu and it.is_contiguous() and not it.requires_grad for it in leaves)
    if not is_plain or not _core.torch_is_eager() or max(leaves, key=torch.numel).is_pinned():
        return None
    if _is_capturing() or (source := handles.try_handle(td)) is None:
        return None
    result = td.apply(
        lambda leaf: torch.empty(leaf.shape, dtype=leaf.dtype, device=device),
        device=device,
        propagate_lock=True,
        filter_empty=False,
    )
    handles.to_handle(result).copy_async_(source).wait()
    return result


@access.as_context_manager()  # type: ignore[untyped-decorator]
def _to(td: Any, *args: Any, **kwargs: Any) -> Any:
    device = args[0] if args else kwargs["device"]
    if isinstance(device, torch.dtype):
        return None if td.is_locked else _core.torch_convert(td, device)
    if device == "ram":
        rest = {name: value for name, value in kwargs.items() if name != "device"}
        td = td.to(*args[1:], **rest) if args[1:] or rest.keys() - {"non_blocking"} else td
        handle = detached_handle(td, leaves_only=True)
        if handle._device == "ram":
            return td
        return _locked_alike(td, handles.with_leaves_of(td, handle.to("ram")))
    index = torch.device(device).index
    return _upload(
        td, torch.device("cuda", torch.cuda.current_device() if index is None else index)
    )


_to.__name__ = _to.__wrapped__.__name__ = "to"  # `with td.to(...)` goes by it


def to(td: Any, *args: Any, **kwargs: Any) -> Any:
    """The dict on another device or with another dtype, with tensordict's arguments.

    The device may also be "ram", whose leaves PyTorch sees as the CPU's. Unless `non_blocking` is
    given, a copy to a GPU has left pinned memory when this returns.
    """
    if torch.compiler.is_compiling():
        return td._their_class.to(td, *args, **kwargs)
    device, result = args[0] if args else kwargs.get("device"), None
    if (device is torch.float32 or device is torch.float64) and len(args) == 1 and not kwargs:
        result = _to(td, device)
    elif isinstance(device, str | torch.device):
        is_alone = len(args) + len(kwargs.keys() - {"non_blocking"}) == 1
        is_upload = is_alone and str(device).startswith("cuda") and torch.cuda.is_available()
        result = _to(td, *args, **kwargs) if device == "ram" or is_upload else None
    if result is None:
        result = td._their_class.to(td, *args, **kwargs)
    if torch.cuda.is_initialized() and not (
        kwargs.get("non_blocking") or args and args[-1] is True
    ):
        _finish_upload(td, result)
    return result


def _finish_upload(td: Any, result: Any) -> None:
    """tensordict does not wait for a copy out of pinned memory, which workers may soon refill."""
    device = result.device
    if device is not None and device.type == "cuda" and result is not td and not _is_capturing():
        on_host = (it for it in access.tensors_in(td) if it.is_cpu and handles.mapping_of(it))
        if any(leaf.is_pinned() for leaf in on_host):
            torch.cuda.current_stream(device).synchronize()


def clone_async(td: Any, device: Device = None, *, stream: Any = None) -> tuple[Any, Transfer]:
    """Start a copy into one block on `device`, and return the new dict and its `Transfer`.

    The copy runs on `stream`, or the current one. From a GPU to the CPU, it goes to pinned memory.
    """
    handle = detached_handle(td, to_keep=True, leaves_only=True)
    copy, transfer = handle.clone_async(device, stream=stream)
    if stream is None or (gpu := gpu_of(copy)) is None:
        return handles.with_leaves_of(td, copy), transfer
    # Making a leaf has the current stream wait, which would leave the copy nothing to overlap.
    with torch.cuda.stream(_as_torch_stream(stream, gpu)):
        result = handles.with_leaves_of(td, copy)
    access.before_next_read(result, transfer.precede)
    return result, transfer


def _as_torch_stream(stream: Any, gpu: str) -> Any:
    address = stream_address(stream, gpu)
    return torch.cuda.ExternalStream(address, gpu) if address else torch.cuda.default_stream(gpu)


def copy_async_(td: Any, source: Any, *, stream: Any = None) -> Transfer:
    """Start copying `source` into this dict, on `stream` or the current one.

    Every key of `source` must be here. The `Transfer` says when the copy is complete.
    """
    if not is_tensordict(source):
        source = handles.dict_of(source)
    if not isinstance(source, _core.Dict):
        source = detached_handle(source, to_keep=True)
    target = detached_handle(td, to_write=True, to_keep=True)
    transfer: Transfer = target.copy_async_(source, stream=stream)
    handles.after_write(td, target)
    keep_until_done(transfer._core, target)
    if stream is not None and gpu_of(target):
        access.before_next_read(td, transfer.precede)
    return transfer


def is_pinned(td: Any) -> bool:
    """Whether every leaf is in pinned memory."""
    leaves = [leaf for leaf in access.tensors_in(td) if leaf.numel()]
    return bool(leaves) and all(handles.is_pinned(leaf) for leaf in leaves)


def pin_memory(td: Any, num_threads: int | None = None, inplace: bool = False) -> Any:
    """The same values in pinned memory. Private leaves are copied, into one block.

    Those in a segment or shared file are pinned where they are, and go on being shared.
    """
    is_plain = _core.torch_is_eager() and not access.has_lazy_view(td)
    is_plain = is_plain and all(it.is_cpu and not it.requires_grad for it in access.tensors_in(td))
    handle = handles.try_handle(td, to_write=True, leaves_only=True) if is_plain else None
    if handle is None:
        with following(td) if inplace else contextlib.nullcontext():
            return td._their_class.pin_memory(td, num_threads=num_threads, inplace=inplace)
    before = handle._addresses() if handle.is_shared() or handle.is_memmap() else None
    if handle.is_pinned() or not handle._bytes:
        return td
    if inplace and before is None:
        check_not_borrowed(td)
        with following(td):
            handle._pin(False)
            handles.rebind(td, warn_unless_pinned(handle))
        return td
    handle._pin(True)
    warn_unless_pinned(handle)
    if before is not None and handle._addresses() == before:
        return td if inplace or td.is_shared() else _locked_alike(td, td.copy())
    if not inplace:
        return _locked_alike(td, handles.with_leaves_of(td, handle))
    with following(td):
        handles.rebind(td, handle)
    return td


def _locked_alike(td: Any, result: Any) -> Any:
    return result.lock_() if td.is_locked else result


def pin_memory_(td: Any, num_threads: int | None = 0) -> Any:
    """pin_memory(), in place. Earlier tensors over its leaves follow."""
    return td.pin_memory(num_threads, inplace=True)


def populate(td: Any) -> Any:
    """Take the page faults of shared leaves now, so that their first use is not slow."""
    handles.to_handle(td, leaves_only=True).populate()
    return td
