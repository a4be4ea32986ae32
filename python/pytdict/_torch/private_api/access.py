"""Every use of tensordict's private names: reading and making its objects, and its hooks.

tensordict takes its short cuts only for its very own classes, and names those for many results. The
hooks here give a subclass short cuts of its own, and keep results in it.
"""

from __future__ import annotations

import _thread
import functools
import pickle
import weakref
from collections.abc import Callable, Iterator
from multiprocessing import reduction
from pathlib import Path
from typing import Any

import numpy as np
import tensordict
import torch
from tensordict import LazyStackedTensorDict as TheirStack
from tensordict import MemoryMappedTensor, _pytree, _reductions, _td, base, utils
from tensordict import TensorDict as TheirDict
from tensordict._td import _SubTensorDict as TheirSubDict
from tensordict.tensorclass import _from_shared_nontensor, _update_shared_nontensor
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from pytdict import _core
from pytdict._backend.arrays import owner_of
from pytdict._backend.mappings import has_lost_file
from pytdict._backend.storage import in_storage_of, set_path
from pytdict._backend.tensors import LEAVES, ReadOnlyTensor
from pytdict._dict.printing import printable, without_controls
from pytdict._dict.structure import check_not_borrowed
from pytdict._torch import modes

__all__ = ["TheirDict", "TheirStack", "TheirSubDict"]

KEYS, VALUES, ITEMS = 1, 2, 3  # for _core.torch_leaves()
LEAVES_OF_MEMBERS = base._NESTED_TENSORS_AS_LISTS  # an `is_leaf` that goes into lazy stacks

as_context_manager = utils._as_context_manager
escape_key = utils._encode_key_for_filesystem
reduce = _reductions._reduce_td

# Each of tensordict's classes and ours, once register() has run.
OURS: dict[type, type] = {}
THEIRS: dict[type, type] = {}

# What ties a dict to the library in this process, and so is not part of its state.
_LOCAL = (
    "_handle", "_mapped_from", "_is_borrowed", "_pending_rows", "_withheld", "_run", "_family",
    "_other_families",
)  # fmt: skip

# Those of tensordict's methods through which all of its views are made.
VIEW_MAKERS = (
    "_index_tensordict _unbind _view _permute _transpose _squeeze _unsqueeze _select _exclude "
    "chunk split split_keys expand reshape flatten unflatten flatten_keys unflatten_keys rename "
    "narrow expand_as _view_dtype"
)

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
    member = getattr(level, "_family", None)
    found = () if member is None else (weak() for weak in member.views())
    views: list[Any] = [view for view in found if view is not None]
    return views + [it for view in views if view._other_families for it in views_of(view)]


def note_flattened(td: Any, flat: Any) -> None:
    nested = [level for level in dense_levels(td)[1:] if type(level) is OURS[TheirDict]]
    is_new = flat is not td and type(flat) is OURS[TheirDict]
    if nested and is_new:
        flat._other_families = [_core.torch_note_also(level, flat) for level in nested]


def disown(view: Any) -> None:
    for member in filter(None, (view._family, *view._other_families)):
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
    """Unlike is_shared(), which is also true on a GPU."""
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
    """Whatever the lock says."""
    td._tensordict.update(new)
    td._erase_cache()
    td._mark_consolidated_stale()


def erase_caches_above(td: Any) -> None:
    """Those of the dicts that lock it."""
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
    """For dense dicts of tensors."""
    td._is_shared = True
    for value in td._tensordict.values():
        if isinstance(value, TheirDict):
            flag_as_shared(value)


def before_next_read(td: Any, action: Callable[[], None]) -> None:
    for level in {id(it): it for it in dense_levels(td)}.values():
        if type(level) in THEIRS:
            level._withheld = action, level.__dict__.pop("_tensordict")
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


def recast(td: Any, classes: dict[type, type], rename: Callable[[str], str] | None = None) -> Any:
    """New levels over the same tensors, in the other package's classes."""
    if type(td) not in OURS and type(td) not in THEIRS:
        return td
    state = td.__getstate__()
    if isinstance(td, TheirDict):
        state["_tensordict"] = {
            rename(key) if rename else key: recast(it, classes, rename)
            for key, it in td._tensordict.items()
        }
    elif isinstance(td, TheirStack):
        state["tensordicts"] = [recast(member, classes, rename) for member in td.tensordicts]
    elif rename:
        state["_source"] = recast(td._source, classes, rename)
    return _reductions._make_td(classes.get(type(td), type(td)), state)


def twin(td: Any) -> Any:
    """The very same dict, attribute for attribute, in tensordict's class."""
    if isinstance(td, TheirDict):
        entries(td)
    other = object.__new__(td._their_class)
    other.__dict__ = td.__dict__
    return other


def _adopt_entries(found: dict[Any, Any]) -> None:
    for key in found:
        if type(found[key]) is not torch.Tensor and _core.torch_is_only_in(found, key):
            value = found[key]
            if ours := OURS.get(type(value)):
                value.__class__ = ours
            if isinstance(value, TheirDict) and getattr(value, "_pending_rows", None) is None:
                _adopt_entries(value._tensordict)
            elif type(value) in THEIRS and isinstance(value, TheirStack):
                _adopt_items(value.tensordicts)
            elif type(value) is list:
                _adopt_items(value)
            elif type(value) is tuple:
                items, found[key], value = list(value), None, None
                _adopt_items(items)
                found[key] = tuple(items)


def _adopt_items(items: list[Any]) -> None:
    found = dict(enumerate(items))
    items.clear()
    _adopt_entries(found)
    items += found.values()


def adopt_entries(td: Any) -> None:
    if isinstance(td, TheirDict):
        _adopt_entries(td._tensordict)


def adopting(function: Callable[..., Any]) -> Callable[..., Any]:
    """The dicts that `function` makes become ours. Those that someone else has too are left be."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return function(*args, **kwargs)
        result = {0: function(*args, **kwargs)}
        _adopt_entries(result)
        return result[0]

    return call


# Mapped tensors


class MappedTensor(MemoryMappedTensor):
    """One over the library's mapping. Multiprocessing sends the file, and not just its name."""

    def __getitem__(self, item: Any) -> Any:
        if is_dynamo_compiling() or type(item) not in (int, slice):
            return super().__getitem__(item)
        view = Tensor.__getitem__(self, item)
        view.__class__ = MappedTensor
        view.__dict__.update(self.__dict__, _index=item, _index_chain=(self._index_chain, item))
        return view

    def _index_wrap(self, tensor: Any, item: Any, check: bool = False) -> Any:
        result = super()._index_wrap(tensor, item, check)
        if type(result) is MemoryMappedTensor:
            result.__class__ = MappedTensor
        return result

    def __reduce__(self) -> Any:
        if self._filename is None or is_cut_off(self):
            return self.clone().__reduce_ex__(2)
        rebuild, arguments = super().__reduce__()
        return getattr(MemoryMappedTensor, rebuild.__name__), arguments

    def __deepcopy__(self, memo: Any) -> Any:
        return self.clone()


MappedTensor.__name__ = MemoryMappedTensor.__name__  # as printed


def mapped_tensor(tensor: Any, filename: str | None, mode: str | None = None) -> Any:
    """`tensor` itself, which nothing else may have."""
    tensor.__class__ = MappedTensor
    if filename and mode != "r":
        set_path(tensor.untyped_storage(), filename)
    tensor.__dict__.update(_filename=filename, _mode=mode, _index=None, _parent_shape=tensor.shape)
    return tensor


def _load_mapped(tensor: Any, attributes: dict[str, Any]) -> Any:
    mapped_tensor(tensor, None).__dict__.update(attributes)
    return tensor


def _reduce_mapped(tensor: Any) -> Any:
    if tensor._mode == "r":  # as bytes, since a copy would not outlast the start of a process
        return pickle.loads, (pickle.dumps(tensor),)
    return _load_mapped, (tensor.as_subclass(torch.Tensor), tensor.__dict__)


reduction.register(MappedTensor, _reduce_mapped)


def file_of(leaf: Any) -> str | None:
    """The file that writes to a leaf reach, if it is a MemoryMappedTensor."""
    return leaf._filename if isinstance(leaf, MemoryMappedTensor) and leaf._mode != "r" else None


def is_cut_off(leaf: Any) -> bool:
    """Whether it is a MemoryMappedTensor whose file name no longer leads to its values."""
    return isinstance(leaf, MemoryMappedTensor) and has_lost_file(leaf, leaf._filename)


def in_file(leaf: Any, name: str) -> Any:
    """A MemoryMappedTensor over the same memory as this one, with another name for its file."""
    other = torch.Tensor._make_subclass(MemoryMappedTensor, leaf)
    other.__dict__.update(leaf.__dict__, _filename=name)
    return other


def is_whole_file(leaf: Any) -> bool:
    return not leaf._index_chain and leaf.shape == leaf._parent_shape


def shares_writes(leaf: Any) -> bool:
    """With forked children."""
    if isinstance(leaf, MemoryMappedTensor):
        return bool(leaf._mode != "r")
    return bool(leaf.is_shared())


def _moved(path: Any, old: Path, new: Path) -> Any:
    is_inside = path is not None and Path(path).absolute().is_relative_to(old)
    return new / Path(path).absolute().relative_to(old) if is_inside else path


def rename_directory(td: Any, old: Path, new: Path) -> None:
    """Tell a dict that was saved in `old` that this is now called `new`."""
    for part in walk(td):
        if isinstance(part, MemoryMappedTensor):
            if part._filename is not None:
                part._filename = str(_moved(part._filename, old, new.absolute()))
                if not part.is_nested:
                    set_path(part.untyped_storage(), part._filename)
        elif isinstance(part, tensordict.NonTensorDataBase):
            if "memmap_prefix" in (metadata := part._metadata or {}):
                metadata["memmap_prefix"] = _moved(metadata["memmap_prefix"], old, new)
            rename_directory(part._tensordict, old, new)
        elif not isinstance(part, torch.Tensor):
            for name in {"_memmap_prefix", "_path_to_memmap"} & part.__dict__.keys():
                part.__dict__[name] = _moved(part.__dict__[name], old, new)


# Hooks


class Hooks:
    """For every kind of dict."""

    _their_class: Any
    _handle: Any = None  # the library's dict that this one is, for as long as it is locked
    _mapped_from: str | None = None  # the real path that the library opened it from, to write
    _is_borrowed = False  # from a cache or a module, which would not follow it to other memory
    _pending_rows: Any = None  # see python/src/torch/view.c
    _family: _core.FamilyMember | None = None  # see python/src/torch/family.c
    _other_families: Any = ()  # if it was flattened: those of the nested dicts
    _run: int | None = None  # see rollouts.py
    _withheld: Any = None  # see before_next_read()
    _file_metadata: str | None = None  # see notes.py
    _saved_class: tuple[str, tuple[str, ...]] | None = None  # likewise: its name and its keys

    def __getstate__(self) -> dict[str, Any]:
        if isinstance(self, TheirDict):
            entries(self)
        state: dict[str, Any] = self._their_class.__getstate__(self)
        for name in _LOCAL:
            state.pop(name, None)
        return state

    def __repr__(self) -> str:
        """tensordict prints the class of every nested dict but its own."""
        return without_controls(self._their_class.__repr__(recast(self, THEIRS, printable)))

    def _propagate_unlock(self) -> Any:
        check_not_borrowed(self)
        if self._handle is not None:
            self._handle = None
        return self._their_class._propagate_unlock(self)

    def _memmap_(self, **options: Any) -> Any:
        """The files name the dict's class, and must open without pytdict."""
        other = twin(self) if type(self) in THEIRS else self
        result = self._their_class._memmap_(other, **options)
        return self if result is other else result

    def _get_sub_tensordict(self, idx: Any) -> Any:
        return OURS[TheirSubDict](self, idx)


class StackHooks(Hooks):
    _their_class = TheirStack

    def _get_tuple(self: Any, key: Any, default: Any, **kwargs: Any) -> Any:
        is_simple = len(key) > 1 and not (kwargs or self._hook_out or self.is_locked)
        if is_simple and not is_dynamo_compiling():
            leaves = [_core.torch_get(member, key) for member in self.tensordicts]
            is_dense = all(type(it) is Tensor and not it.is_nested for it in leaves)
            if is_dense and len({it.shape for it in leaves}) == 1:
                return torch.stack(leaves, self.stack_dim)
        return TheirStack._get_tuple(self, key, default, **kwargs)


class _NestedAsViews(TheirSubDict):
    def get(self, key: Any, *args: Any, **kwargs: Any) -> Any:
        view = self._get_str(key, base.NO_DEFAULT) if type(key) is str else None
        if isinstance(view, TheirSubDict) and type(_td._view_root(view)) is OURS[TheirDict]:
            return OURS[TheirSubDict](view._source, view.idx)
        return super().get(key, *args, **kwargs)


class SubHooks(Hooks):
    _their_class = TheirSubDict
    _source: Any
    idx: Any

    def _update_entries(self, *args: Any, **kwargs: Any) -> Any:
        """Under another sub-dict, it would write to a copy of any nested dict but its own."""
        other: Any = self
        if isinstance(self._source, TheirSubDict):
            other = OURS[TheirSubDict](
                _NestedAsViews(self._source._source, self._source.idx), self.idx
            )
        TheirSubDict._update_entries(other, *args, **kwargs)
        return self


class _PendingEntries:
    """Does what was put off until a dict's entries are wanted, such as making a row's views.

    The instance's own attribute hides this from then on, and for every other dict from the start.
    """

    def __get__(self, td: Any, owner: Any = None) -> Any:
        if td is not None and (withheld := td._withheld) is not None:
            withheld[0]()
            td._tensordict, td._withheld = withheld[1], None
        pending = None if td is None else td._pending_rows
        if pending is None:
            if td is None or "_tensordict" not in td.__dict__:
                raise AttributeError("_tensordict")
            return td.__dict__["_tensordict"]  # another thread was quicker
        if is_dynamo_compiling():
            found, index, to_do = pending
            is_due = {key: key in to_do and isinstance(it, Tensor) for key, it in found.items()}
            return {key: it[index] if is_due[key] else it for key, it in found.items()}
        views = _core.torch_make_views(pending)
        for child in views.values():
            if type(child) is type(td):
                child._lock_parents_weakrefs = [*td._lock_parents_weakrefs, weakref.ref(td)]
        td._tensordict, td._pending_rows = views, None
        return views


def _is_in_shared_leaf(array: Any) -> bool:
    owner = owner_of(array)
    return isinstance(owner, _core.Tensor) and owner.shared


class _Keys(utils._StringKeys):
    __init__ = object.__init__  # as quick as it gets, for `key in td.keys()`

    def __contains__(self, item: Any) -> bool:
        return item in self.keys if type(item) is str else bool(super().__contains__(item))


class _LeafKeys(_td._TensorDictKeysView):
    __init__ = object.__init__
    include_nested = leaves_only = True
    is_leaf, sort = staticmethod(base._default_is_leaf), False

    def __iter__(self) -> Any:
        keys = None if is_dynamo_compiling() else _core.torch_leaves(self.tensordict, KEYS)
        return super().__iter__() if keys is None else iter(keys)

    def __len__(self) -> int:
        leaves = None if is_dynamo_compiling() else _core.torch_leaves(self.tensordict, VALUES)
        return int(super().__len__()) if leaves is None else len(leaves)


_Keys.__name__, _LeafKeys.__name__ = "_StringKeys", "_TensorDictKeysView"  # as printed


class DenseHooks(Hooks):
    _their_class = TheirDict
    _tensordict: Any = _PendingEntries()
    _batch_size: Any
    _device: Any
    _td_dim_names: Any

    @classmethod
    def _new_unsafe(
        cls: Any,
        source: Any = None,
        batch_size: Any = None,
        device: Any = None,
        names: Any = None,
        **options: Any,
    ) -> Any:
        if cls in THEIRS and is_compiling():  # which can follow only the constructor
            td = cls(source, batch_size, device, names, lock=options.get("lock", False))
            td._is_shared = options.get("is_shared", False)
            td._is_memmap = options.get("is_memmap", False)
            return td
        is_simple = cls in THEIRS and type(source) is dict and not options
        if is_simple and (device is None or type(device) is torch.device):
            td = _core.torch_new(source, batch_size, device, names)
            if td is not None:
                return td
        return super()._new_unsafe(source, batch_size, device, names, **options)  # type: ignore[misc]

    def _convert_to_tensordict(self: Any, dict_value: Any, non_blocking: Any = None) -> Any:
        return OURS[TheirDict](
            dict_value, self._batch_size, self._device, self._maybe_names(), non_blocking,
            self._is_locked,
        )  # fmt: skip

    def _is_dense_node(self) -> bool:
        return type(self) in THEIRS and self._td_dim_names is None

    def _dense_apply(
        self,
        fn: Callable[..., Any],
        named: bool,
        nested_keys: bool,
        prefix: Any,
        filter_empty: Any,
        is_leaf: Any,
        *args: Any,
    ) -> Any:
        is_simple = not named or (nested_keys and not prefix)
        found = _core.torch_leaves(self, ITEMS if named else VALUES) if is_simple else None
        if found is not None:
            results = [fn(*item) for item in found] if named else [fn(leaf) for leaf in found]
            device = args[0] if args and args[0] is not base.NO_DEFAULT else ...
            if (td := _core.torch_with_leaves(self, results, device)) is not None:
                return td
            fn = functools.partial(lambda rest, *_: next(rest), iter(results))
        return TheirDict._dense_apply(
            self, fn, named, nested_keys, prefix, filter_empty, is_leaf, *args
        )

    def _contains_key(self, key: Any) -> bool:
        if isinstance(key, str):
            return key in self._tensordict
        if not is_dynamo_compiling() and _core.torch_get(self, key) is not None:
            return True
        return bool(tensordict.TensorDictBase._contains_key(self, key))

    def _squeeze(self, dim: int | None = None) -> Any:
        """Down to no dims, it fails if a nested dict is of any class but tensordict's own."""
        if dim is None and set(self._batch_size) == {1} and not is_dynamo_compiling():
            return recast(TheirDict._squeeze(recast(self, THEIRS)), OURS)
        return TheirDict._squeeze(self, dim)

    def _update_at_fast(self, input_dict_or_td: Any, *args: Any, **kwargs: Any) -> Any:
        """copy_at_() refuses any class but tensordict's own."""
        source = recast(input_dict_or_td, THEIRS)
        result = TheirDict._update_at_fast(recast(self, THEIRS), source, *args, **kwargs)
        return result if result is NotImplemented else self

    def keys(
        self, include_nested: bool = False, leaves_only: bool = False, is_leaf: Any = None,
        *, sort: bool = False,
    ) -> Any:  # fmt: skip
        """As in tensordict."""
        if not (include_nested or leaves_only or is_leaf or sort):
            view: Any = _Keys()
            view.keys = self._tensordict.keys()
            return view
        if include_nested and leaves_only and not (is_leaf or sort or is_dynamo_compiling()):
            view = _LeafKeys()
            view.tensordict = self
            return view
        return TheirDict.keys(self, include_nested, leaves_only, is_leaf, sort=sort)

    def _convert_to_tensor(self, array: Any) -> Any:
        """Arrays and dicts that tensordict would keep as Python objects, whole in every row."""
        if not is_dynamo_compiling():
            if isinstance(array, _core.Dict):
                return LEAVES.to_dict(array)
            is_numpy = isinstance(array, np.ndarray)
            is_ours = is_numpy and (array.dtype.isbuiltin == 2 or _is_in_shared_leaf(array))
            if is_ours or not is_numpy and hasattr(array, "__dlpack__"):
                return LEAVES.to_leaf(LEAVES.to_keep(array))
            if is_numpy and isinstance(owner := owner_of(array), torch.Tensor):
                return in_storage_of(owner, TheirDict._convert_to_tensor(self, array))
        return TheirDict._convert_to_tensor(self, array)

    def __getitem__(self, index: Any) -> Any:
        if type(index) is str and self._pending_rows is None:
            value = self._tensordict.get(index)
            if type(value) is Tensor or type(value) is type(self):
                return value
        elif not is_dynamo_compiling() and (value := _core.torch_index(self, index)) is not None:
            return value
        return TheirDict.__getitem__(self, index)


def register(dense: Any, stack: Any, sub: Any, copy_all: Callable[..., None]) -> None:
    OURS.update({TheirDict: dense, TheirStack: stack, TheirSubDict: sub})
    THEIRS.update({ours: theirs for theirs, ours in OURS.items()})
    _pytree._register_td_node(dense)
    _pytree._register_td_node(sub)
    _pytree._register_lazy_td_node(stack)
    _core.torch_setup(
        {
            "ours": dense,
            "theirs": TheirDict,
            "tensor": torch.Tensor,
            "read_only": ReadOnlyTensor,
            "plain_types": (ReadOnlyTensor, MemoryMappedTensor, MappedTensor, torch.nn.Parameter),
            "size": torch.Size,
            "storage": torch.UntypedStorage,
            "tracers": modes.TRACERS,
            "has_function_mode": torch._C._is_torch_function_mode_enabled,
            "function_mode_watches": modes.function_mode_watches,
            "plain_view": modes.plain_view,
            "forward_ad": torch.autograd.forward_ad,
            "dual_level": "_current_level",
            "is_grad_enabled": torch.is_grad_enabled,
            "increment_version": torch._C._increment_version,
            "other_threads": _thread._count,
            # What compiled code allocates with: an ordinary tensor, in half the time.
            "empty_strided": torch._C._dynamo.guards._empty_strided_cpu,
            "stack": torch.stack,
            "cat": torch.cat,
            "copy_all": copy_all,
            "entries": "_tensordict",
            "batch_size": "_batch_size",
            "device": "_device",
            "names": "_td_dim_names",
            "is_locked": "_is_locked",
            "is_shared": "_is_shared",
            "is_memmap": "_is_memmap",
            "consolidated": "_consolidated",
            "pending_rows": "_pending_rows",
            "family": "_family",
        },
        torch.Tensor.__dlpack_c_exchange_api__,
    )
