"""Overrides of tensordict's private methods.

tensordict takes its fast paths only for its own classes, and builds many results in them. These
base classes give our subclasses fast paths of their own, and keep the results in our classes.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import tensordict
import torch
from tensordict import _td, base, utils
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from pytdict import _core
from pytdict._backend.arrays import owner_of
from pytdict._backend.storage import in_storage_of
from pytdict._backend.tensors import TORCH
from pytdict._dict.printing import printable, without_controls
from pytdict._dict.structure import check_not_borrowed
from pytdict._stored_names import keep_stored_name
from pytdict._torch import handles
from pytdict._torch.flattening import record_range
from pytdict._torch.private_api.access import ITEMS, KEYS, VALUES, entries, in_their_class
from pytdict._torch.private_api.classes import (
    OURS,
    THEIRS,
    TheirDict,
    TheirStack,
    TheirSubDict,
    recast,
)

# What ties a dict to the library in this process, and so is not part of its state.
_LOCAL = (
    "_handle", "_mapped_from", "_is_borrowed", "_pending_rows", "_deferred", "_runs",
    "_view_link", "_nested_view_links",
)  # fmt: skip

# Those of tensordict's methods through which all of its views are made.
VIEW_MAKERS = (
    "_index_tensordict _unbind _view _permute _transpose _squeeze _unsqueeze _select _exclude "
    "chunk split split_keys expand reshape flatten unflatten flatten_keys unflatten_keys rename "
    "narrow expand_as _view_dtype"
)


class Hooks:
    """The private attributes and overrides of every kind of dict."""

    _their_class: Any
    _handle: Any = None  # the library's dict that this one is, for as long as it is locked
    _mapped_from: str | None = None  # the real path that the library opened it from, to write
    _is_borrowed = False  # from a cache or a module, which would not follow it to other memory
    _pending_rows: Any = None  # of a row whose views are not made yet; see _PendingEntries
    _view_link: _core.ViewLink | None = None  # ties it to its source and its views
    _nested_view_links: Any = ()  # if its keys were flattened: the ties to the nested dicts
    _runs: tuple[int, int, int] | None = None  # see flattening.py
    _deferred: Any = None  # see before_next_read()
    _file_metadata: str | None = None  # see files/metadata.py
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
        other = in_their_class(self) if type(self) in THEIRS else self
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
        if td is not None and (deferred := td._deferred) is not None:
            deferred[0]()
            td._tensordict, td._deferred = deferred[1], None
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


@keep_stored_name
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
        """A live view of the keys.

        `include_nested` adds the keys of nested dicts, as tuples. `leaves_only` keeps only those of
        leaves, as `is_leaf(type)` decides if it is given. `sort` orders them alphabetically.
        """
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
                return handles.from_handle(array)
            is_numpy = isinstance(array, np.ndarray)
            is_ours = is_numpy and (array.dtype.isbuiltin == 2 or _is_in_shared_leaf(array))
            if is_ours or not is_numpy and hasattr(array, "__dlpack__"):
                return TORCH.to_leaf(TORCH.to_keep(array))
            if is_numpy and isinstance(owner := owner_of(array), torch.Tensor):
                return in_storage_of(owner, TheirDict._convert_to_tensor(self, array))
        return TheirDict._convert_to_tensor(self, array)

    def __getitem__(self, index: Any) -> Any:
        if type(index) is str and self._pending_rows is None:
            value = self._tensordict.get(index)
            if type(value) is Tensor or type(value) is type(self):
                return value
        elif not is_dynamo_compiling() and (value := _core.torch_index(self, index)) is not None:
            return self._with_runs(value, index) if self._runs else value
        value = TheirDict.__getitem__(self, index)
        return self._with_runs(value, index) if self._runs else value

    __getitems__ = __getitem__  # how a DataLoader takes a batch

    def _with_runs(self: Any, part: Any, index: Any) -> Any:
        if type(index) is slice and index.step in (None, 1) and not is_dynamo_compiling():
            record_range(self, part, index.indices(len(self))[0])
        return part
