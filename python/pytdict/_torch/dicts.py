"""The classes: tensordict's, with the library under what it does better.

Each override tries the extension, which gives None for anything that it is not sure of, and then
runs the inherited method. A compiler is shown only that.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable
from multiprocessing import reduction
from typing import Any

import tensordict
import torch
from tensordict import TensorDictBase
from torch.compiler import is_dynamo_compiling
from torch.utils.data._utils.collate import default_collate_fn_map

from pytdict import _core
from pytdict._backend.tensors import TORCH
from pytdict._dict import pickling as numpy_pickling
from pytdict._dict.classes import TensorDict as Handle
from pytdict._dict.entries import as_dict
from pytdict._torch import devices, growing, handles, pickling, writes
from pytdict._torch.files import loading, saving
from pytdict._torch.flattening import recording_env_steps, recording_pieces
from pytdict._torch.moves import sharing
from pytdict._torch.moves.views import tracking_nested_views, tracking_views
from pytdict._torch.private_api import access, classes, hooks, registration
from pytdict._torch.private_api.access import ITEMS, VALUES
from pytdict._torch.private_api.classes import TheirDict, TheirStack, TheirSubDict

_CPU = torch.device("cpu")


class _MatchesTheirClass(type(TheirDict)):  # type: ignore[misc]
    """Makes isinstance() true of tensordict's own dicts too.

    TorchRL makes those everywhere, and changing an import must not change a program's branches.
    """

    def __instancecheck__(cls, value: object) -> bool:
        return (
            isinstance(value, classes.THEIRS[cls])
            if cls in classes.THEIRS
            else super().__instancecheck__(value)
        )

    def __subclasscheck__(cls, kind: type) -> bool:
        if cls in classes.THEIRS:
            return type.__subclasscheck__(classes.THEIRS[cls], kind)
        return bool(super().__subclasscheck__(kind))


class _Common(hooks.Hooks):
    """The overrides that dense dicts, lazy stacks and sub-dicts share."""

    _backend = TORCH

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        reduction.register(cls, sharing.reduce_for_process)

    __reduce_ex__ = pickling.reduce_ex  # type: ignore[assignment]

    __setitem__ = writes.set_item
    set = writes.set_entry
    set_ = writes.set_
    set_at_ = writes.set_at_
    update = writes.update
    update_ = writes.update_
    update_at_ = writes.update_at_
    copy_at_ = writes.copy_at_
    fill_ = writes.fill_
    zero_ = writes.zero_
    masked_fill_ = writes.masked_fill_
    apply, named_apply = map(writes.applying, ("apply", "named_apply"))

    share_memory_ = sharing.share_memory_
    memmap_ = saving.memmap_
    memmap = saving.memmap
    memmap_like = saving.memmap_like
    save = dumps = saving.save
    make_memmap_from_storage = saving.make_memmap_from_storage
    flush = saving.flush
    consolidate = saving.consolidate
    load_memmap_ = loading.load_memmap_
    load: Any = classmethod(loading.load)
    load_memmap: Any = classmethod(loading.load_memmap)
    from_consolidated: Any = classmethod(loading.from_consolidated)
    open: Any = classmethod(loading.open_path)
    attach: Any = classmethod(loading.attach)
    read_metadata = Handle.read_metadata

    to = devices.to
    clone_async = devices.clone_async
    copy_async_ = devices.copy_async_
    pin_memory = devices.pin_memory
    pin_memory_ = devices.pin_memory_
    is_pinned = devices.is_pinned
    populate = devices.populate
    append_ = growing.append_
    extend_ = growing.extend_

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        inherited = super().__torch_function__  # type: ignore[misc]
        if is_dynamo_compiling():
            return inherited(func, types, args, kwargs)
        joins = func is torch.stack or func is torch.cat
        result = _join(func is torch.stack, *args, **(kwargs or {})) if joins else None
        return _call(inherited, func, types, args, kwargs) if result is None else result

    @classmethod
    def stack(cls, input: Any, dim: int = 0, *, out: Any = None) -> Any:
        """Copy dicts, or tensors, into one along a new dim, as torch.stack() does."""
        result = None if is_dynamo_compiling() else _join(True, input, dim, out=out)
        return _stack(input, dim, out=out) if result is None else result

    @classmethod
    def cat(cls, input: Any, dim: int = 0, *, out: Any = None) -> Any:
        """Copy dicts, or tensors, into one along an existing dim, as torch.cat() does."""
        result = None if is_dynamo_compiling() else _join(False, input, dim, out=out)
        return _cat(input, dim, out=out) if result is None else result

    @classmethod
    def from_tensordict(cls, td: Any) -> Any:
        """A dict of pytdict.torch over the leaves of a tensordict or NumPy dict, with no copy."""
        return handles.from_numpy_dict(td) if isinstance(td, _core.Dict) else handles.ours(td)

    def as_tensordict(self) -> Any:
        """A dict of tensordict's own class, over the same leaves."""
        return classes.recast(self, classes.THEIRS)

    def equals(self, other: Any) -> bool:
        """Whether the batch size, keys, shapes and values are all the same."""
        handle = handles.to_handle(self)
        return bool(handle.equals(as_dict(handles.converted(other), handle._shape)))

    def allclose(
        self, other: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
    ) -> bool:
        """equals(), within the tolerances of torch.allclose()."""
        handle = handles.to_handle(self)
        theirs = as_dict(handles.converted(other), handle._shape)
        return bool(handle.allclose(theirs, rtol, atol, equal_nan))

    @classmethod
    def _from_pickle(cls, handle: Any, nested: dict[str, Any]) -> Any:
        return handles.from_version_1(handle, nested)


for _name in writes.ARITHMETIC:
    setattr(_Common, f"{_name}_", writes.arithmetic(f"{_name}_"))

_call = classes.adopting(lambda function, *args: function(*args))
_stack, _cat = classes.adopting(TheirDict.stack), classes.adopting(TheirDict.cat)


def _join(stacks: bool, tensors: Any = (), dim: Any = 0, *, out: Any = None, **others: Any) -> Any:
    if others or type(dim) is not int or type(tensors) not in (list, tuple) or not tensors:
        return None
    if not isinstance(tensors[0], TheirDict) or (stacks and tensordict.lazy_legacy()):
        return None
    if dim < 0:
        dim += tensors[0].ndim + stacks
    return _core.torch_join(tensors, dim, stacks) if out is None else None


def _binary(name: str) -> Callable[..., Any]:
    inherited, for_each = getattr(TheirDict, name), getattr(torch, f"_foreach_{name}")

    @functools.wraps(inherited)
    def method(td: Any, other: Any, **options: Any) -> Any:
        if not options and not is_dynamo_compiling() and not td.is_locked:
            theirs = _core.torch_leaves_like(td, other)
            if theirs and other.batch_size == td.batch_size and _core.torch_is_eager():
                results = for_each(_core.torch_leaves(td, VALUES), theirs)
                if (result := _core.torch_with_leaves(td, results, ...)) is not None:
                    return result
        return inherited(td, other, **options)

    return method


class TensorDict(_Common, hooks.DenseHooks, TheirDict, metaclass=_MatchesTheirClass):
    """A tensordict.TensorDict whose rows, copies, sharing and files go through libtdict.

    It takes tensordict's arguments, and `device` may also be "ram". Where a leaf needs a gradient,
    or a compiler is tracing, tensordict's own method runs, with the same results.

    >>> import torch
    >>> from pytdict.torch import TensorDict
    >>> td = TensorDict({"obs": torch.zeros(4, 3), "next": {"reward": torch.arange(4.0)}}, [4])
    >>> td.share_memory_()[0] = td[3]
    >>> td[:2]["next", "reward"]
    tensor([3., 1.])
    """

    def __init__(
        self,
        source: Any = None,
        batch_size: Any = None,
        device: Any = None,
        names: Any = None,
        non_blocking: bool | None = None,
        lock: bool = False,
        **kwargs: Any,
    ) -> None:
        if names is None and not lock and not is_dynamo_compiling() and type(self) is TensorDict:
            found = kwargs if source is None else None if kwargs else source
            where = _CPU if device == "cpu" else device
            if type(found) is dict and (where is None or _is_exact(where)):
                size = () if batch_size is None else batch_size
                if _core.torch_init(self, found, size, where) is not None:
                    return
        if isinstance(source, _core.Dict):
            source = handles.from_numpy_dict(source)
        if device == "ram":
            TheirDict.__init__(self, source, batch_size, _CPU, names, non_blocking, **kwargs)
            handles.rebind(self, handles.to_handle(self, leaves_only=True).to("ram"))
            self.is_locked = lock
        else:
            TheirDict.__init__(
                self, source, batch_size, device, names, non_blocking, lock, **kwargs
            )

    def items(
        self, include_nested: bool = False, leaves_only: bool = False, is_leaf: Any = None,
        *, sort: bool = False,
    ) -> Any:  # fmt: skip
        """An iterable of (key, entry) pairs. The options are those of keys()."""
        if not include_nested and not leaves_only and not sort:
            return access.entries(self).items()
        is_flat = include_nested and leaves_only and not sort and _is_usual(is_leaf)
        if is_flat and (found := _core.torch_leaves(self, ITEMS)) is not None:
            return found
        return TheirDict.items(self, include_nested, leaves_only, is_leaf, sort=sort)

    def values(
        self, include_nested: bool = False, leaves_only: bool = False, is_leaf: Any = None,
        *, sort: bool = False,
    ) -> Any:  # fmt: skip
        """An iterable of the entries. The options are those of keys()."""
        if not include_nested and not leaves_only and not sort:
            return access.entries(self).values()
        is_flat = include_nested and leaves_only and not sort and _is_usual(is_leaf)
        if is_flat and (found := _core.torch_leaves(self, VALUES)) is not None:
            return iter(found)
        return TheirDict.values(self, include_nested, leaves_only, is_leaf, sort=sort)

    def get(self, key: Any, *args: Any, **kwargs: Any) -> Any:
        """The entry at `key`. For a missing key, the default that is given, or else None."""
        value = None if kwargs or args[1:] or is_dynamo_compiling() else _core.torch_get(self, key)
        return TheirDict.get(self, key, *args, **kwargs) if value is None else value

    def to_dict(self, **options: Any) -> Any:
        """The entries in nested Python dicts. The tensors are not copied."""
        found = None if options or is_dynamo_compiling() else _core.torch_to_dict(self)
        return TheirDict.to_dict(self, **options) if found is None else found

    def clone(self, recurse: bool = True, **options: Any) -> Any:
        """A copy of the values in new memory, or with `recurse=False` only of the keys."""
        td = None
        if not options and not is_dynamo_compiling():
            td = _core.torch_clone(self) if recurse else _core.torch_copy(self)
        return TheirDict.clone(self, recurse, **options) if td is None else td

    def copy(self) -> Any:
        """A shallow copy: a dict with keys of its own, over the same leaves."""
        td = None if is_dynamo_compiling() else _core.torch_copy(self)
        return TheirDict.copy(self) if td is None else td

    def select(self, *keys: Any, strict: bool = True, inplace: bool = False, **options: Any) -> Any:
        """A dict of only these entries, over the same leaves."""
        td = None
        if not (inplace or options or is_dynamo_compiling()):
            td = _core.torch_select(self, keys, strict)
        if td is None:
            return TheirDict.select(self, *keys, strict=strict, inplace=inplace, **options)
        return td

    def exclude(self, *keys: Any, inplace: bool = False) -> Any:
        """A dict of all but these entries, over the same leaves."""
        td = None if inplace or is_dynamo_compiling() else _core.torch_exclude(self, keys)
        return TheirDict.exclude(self, *keys, inplace=inplace) if td is None else td

    def apply(self, fn: Callable[..., Any], *others: Any, **options: Any) -> Any:
        """A dict of `fn(leaf)` for each leaf; with `others`, their leaves are passed too."""
        if others or options or is_dynamo_compiling():
            return _Common.apply(self, fn, *others, **options)
        if (leaves := _core.torch_leaves(self, VALUES)) is None:
            return _Common.apply(self, fn)
        results = [fn(leaf) for leaf in leaves]
        td = _core.torch_with_leaves(self, results, ...)
        rest = iter(results)
        return TheirDict.apply(self, lambda _: next(rest)) if td is None else td

    add, sub, mul, div = map(_binary, ("add", "sub", "mul", "div"))

    def unbind(self, dim: int) -> Any:
        """A view for each position along a batch dim."""
        is_simple = dim == 0 and not is_dynamo_compiling() and self.batch_size
        rows = _core.torch_unbind(self, len(self)) if is_simple else None
        return TheirDict.unbind(self, dim) if rows is None else rows

    view, flatten = recording_env_steps(TheirDict.view), recording_env_steps(TheirDict.flatten)

    @recording_env_steps
    def reshape(self, *args: Any, **kwargs: Any) -> Any:
        """The same elements under another batch size: views where the strides allow."""
        if not kwargs and not is_dynamo_compiling() and not self.is_locked:
            old = self.batch_size
            new = _lengths(args, old.numel())
            if new and new != old and (td := _core.torch_reshape(self, len(old), new)) is not None:
                return td
        return TheirDict.reshape(self, *args, **kwargs)


def _is_exact(device: Any) -> bool:
    return type(device) is torch.device and (device.index is None) == (device.type == "cpu")


def _is_usual(is_leaf: Any) -> bool:
    return (is_leaf is None or is_leaf is access.LEAVES_OF_MEMBERS) and not is_dynamo_compiling()


def _lengths(args: tuple[Any, ...], elements: int) -> tuple[int, ...]:
    """The batch size that reshape() was given, or () for any case that tensordict should judge."""
    lengths = tuple(args[0]) if len(args) == 1 and isinstance(args[0], tuple | list) else args
    if not all(type(length) is int for length in lengths):
        return ()
    if lengths.count(-1) == 1 and (known := -math.prod(lengths)) > 0:
        lengths = tuple(elements // known if length == -1 else length for length in lengths)
    return lengths if math.prod(lengths) == elements and min(lengths, default=0) >= 0 else ()


class LazyStackedTensorDict(_Common, hooks.StackHooks, TheirStack, metaclass=_MatchesTheirClass):
    """A tensordict.LazyStackedTensorDict with the methods that `TensorDict` adds.

    It shows dicts as one, along a new batch dim, with no copy. They may differ in keys, dtypes and
    shapes.
    """

    apply_ = writes.applying("apply_")

    def entry_class(self, key: Any) -> Any:
        """The class of what get() would give."""
        kind = TheirStack.entry_class(self, key)
        return classes.OURS.get(kind, kind)


class _SubTensorDict(_Common, hooks.SubHooks, TheirSubDict, metaclass=_MatchesTheirClass):
    """Rows of a dict, through which every write reaches it."""


def _adopting(method: Callable[..., Any]) -> Callable[..., Any]:
    """help() cannot find a docstring that the method only inherits, once that is wrapped."""
    wrapper = classes.adopting(method)
    wrapper.__doc__ = method.__doc__ or getattr(TensorDictBase, method.__name__, method).__doc__
    return wrapper


def _adopt_results(cls: type, names: Any) -> None:
    for name in names:
        found = inspect.getattr_static(cls, name, None)
        if isinstance(found, classmethod):
            setattr(cls, name, classmethod(_adopting(found.__func__)))
        elif inspect.isfunction(found):
            setattr(cls, name, _adopting(found))


def _inherited_names(cls: type, is_wanted: Callable[[str], bool]) -> list[str]:
    return [name for name in dir(cls) if is_wanted(name) and name not in vars(_Common)]


def _may_make_dict(name: str) -> bool:
    is_operator = name.startswith("__") and name[2:-2] in _OPERATORS
    return is_operator or not (name.startswith("_") or name.endswith("_") or name in _GIVE_NO_DICT)


_OPERATORS = {"getitem", "getitems", "eq", "ne", "lt", "le", "gt", "ge", "or", "and", "xor"}
_GIVE_NO_DICT = {"keys", "values", "items", "dim", "ndimension", "numel", "size", "is_empty"}
# These build their results in tensordict's own class.
_NAME_THEIR_CLASS = (
    "all any attrs chunk contiguous data_ptr densify flatten_keys gather lazy_stack masked_select "
    "maybe_dense_stack pad split to_lazystack to_tensordict where __eq__ __ne__ __lt__ __le__ "
    "__gt__ __ge__ __or__ __and__ __xor__"
)

_adopt_results(TensorDict, _NAME_THEIR_CLASS.split())
_adopt_results(TensorDict, _inherited_names(TensorDict, lambda name: name.startswith("from")))
for _name in hooks.VIEW_MAKERS.split():
    setattr(TensorDict, _name, tracking_views(getattr(TensorDict, _name)))
TensorDict.split, TensorDict.chunk = map(recording_pieces, (TensorDict.split, TensorDict.chunk))
TensorDict.flatten_keys = tracking_nested_views(TensorDict.flatten_keys)
for _class in (LazyStackedTensorDict, _SubTensorDict):
    _adopt_results(_class, _inherited_names(_class, _may_make_dict))
for _class in (TensorDict, LazyStackedTensorDict, _SubTensorDict):
    _class.__module__ = "pytdict.torch"  # which stored pickles name

registration.register(TensorDict, LazyStackedTensorDict, _SubTensorDict, devices.copy_all)
# For torch.load(), which by default builds only what is known to run no code.
torch.serialization.add_safe_globals(
    [numpy_pickling.load_dense, numpy_pickling.load_stack, numpy_pickling.load_on_device]
    + [TensorDict, LazyStackedTensorDict]
)


def _collate(batch: Any, *, collate_fn_map: Any = None) -> Any:
    """A tensordict that is the data set itself gives whole batches."""
    return batch if isinstance(batch, TensorDictBase) else TensorDict.maybe_dense_stack(batch)


default_collate_fn_map[_Common] = _collate
