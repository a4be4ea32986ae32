"""The tensordict classes, with NumPy leaves."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping
from multiprocessing import reduction
from typing import TYPE_CHECKING, Any, Self, SupportsIndex

import numpy as np

from pytdict import _core
from pytdict._device.places import Device, device_name
from pytdict._dict import pickling as _pickling
from pytdict._dict import printing as _repr
from pytdict._dict.entries import Entries, Key, Names, Size, is_foreign, shape_of
from pytdict._dict.files import Storage
from pytdict._dict.members import Members
from pytdict._dict.non_tensors import from_json
from pytdict._errors import retyped
from pytdict._stored_names import keep_stored_name

_SOURCES = (dict, Entries, Mapping)


@keep_stored_name
class TensorDictBase(Storage):
    """A nested, keyed set of arrays that share leading batch dims."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        reduction.register(cls, _pickling.reduce_to_handle)

    def __reduce_ex__(self, protocol: SupportsIndex) -> _pickling.Reduced:
        return _pickling.reduce_to_data(self, operator.index(protocol))

    def __repr__(self) -> str:
        return _repr.describe(self)

    def __array_function__(
        self, function: Callable[..., Any], types: Any, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        join = {np.stack: self.stack, np.concatenate: self.cat}.get(function)
        if join is None:
            return NotImplemented
        return join(*args, **{"dim" if name == "axis" else name: v for name, v in kwargs.items()})

    @classmethod
    def from_dict(
        cls,
        input_dict: Mapping[Any, Any],
        *,
        auto_batch_size: bool | None = None,
        batch_size: Size | None = None,
        device: Device = None,
        batch_dims: int | None = None,
        names: Names | None = None,
    ) -> Self:
        if batch_size is not None and (batch_dims is not None or auto_batch_size):
            raise ValueError("give batch_size, or have it found, but not both")
        td: Self = cls._dense_class(input_dict, batch_size, device)
        if auto_batch_size or (batch_dims is not None and auto_batch_size is None):
            td.auto_batch_size_(batch_dims)
        if names is not None:
            td.names = names
        return td

    @classmethod
    def fromkeys(cls, keys: Iterable[Key], value: Any = 0) -> Self:
        return cls._as_dict(dict.fromkeys(keys, value))

    @classmethod
    def from_tensordict(cls, td: Any) -> Self:
        """A dict over the leaves of one of the tensordict package's, or of pytdict.torch's."""
        converted = cls._as_dict(td)
        return converted.lock_() if td.is_locked and not converted.is_locked else converted

    def as_tensordict(self) -> Any:
        """One of the tensordict package's own dicts, over the same leaves."""
        from pytdict import torch

        return torch.from_tensordict(self).as_tensordict()


@keep_stored_name
class TensorDict(TensorDictBase):
    """`TensorDict({"obs": obs, "next": {"reward": reward}}, [rows])` binds with no copy."""

    def __init__(
        self,
        source: Any = None,
        batch_size: Size | None = None,
        device: Device = None,
        names: Names | None = None,
        non_blocking: bool | None = None,
        lock: bool = False,
        **kwargs: Any,
    ) -> None:
        if kwargs and source is not None:
            raise ValueError("give the entries as a dict or as keywords, but not both")
        source = kwargs if source is None else source
        if not isinstance(source, _SOURCES) and not is_foreign(source):
            raise ValueError(f"the source is a dict or a tensordict, not {type(source).__name__}")
        self._begin_dense(() if batch_size is None else shape_of(batch_size))
        if names is not None:
            self.names = names
        name = None if device is None else device_name(device)
        if name:
            self._mean_for(name)  # while it is empty, in case it gets no leaves
        self._put_all(source)
        if name and (moved := self._sent_to(name, bool(non_blocking))) is not self:
            self._become(moved, True)
        if lock:
            self._set_locked(True)


@keep_stored_name
class _SubTensorDict(TensorDictBase):
    """What _get_sub_tensordict() gives."""

    def __init__(self) -> None:
        raise TypeError("use _get_sub_tensordict()")


@keep_stored_name
class LazyStackedTensorDict(TensorDictBase):
    """Dicts seen as one, with no copy. They may differ in keys, dtypes and shapes."""

    def __init__(
        self,
        *tensordicts: Any,
        stack_dim: int = 0,
        stack_dim_name: str | None = None,
        device: Device = None,
    ) -> None:
        try:
            self._begin_stack(self._parts(tensordicts, device), stack_dim)
        except IndexError as error:
            raise retyped(error, RuntimeError) from None
        if stack_dim_name is not None:
            names = self.names
            names[self._stack_dim] = stack_dim_name
            self.names = names

    if TYPE_CHECKING:  # these may give a dense dict

        def __getitem__(self, item: Any, /) -> Any: ...
        def contiguous(self, *, canonical: bool = False) -> Any: ...
        def to_tensordict(self, *, retain_none: bool | None = None) -> Any: ...

    @property
    def stack_dim(self) -> int:
        return self._stack_dim

    @property
    def tensordicts(self) -> Members:
        """The members, as a live sequence."""
        return Members(self)

    def get(self, key: Key, default: Any = None, *, as_list: bool = False) -> Any:
        """A stacked copy; or with `as_list` each member's own entry, whatever its shape."""
        if as_list and self._kind_at(key):
            return [member._get(key) for member in self._members()]
        return self._get(key, default)

    def append(self, tensordict: Any) -> None:
        self.extend([tensordict])

    def extend(self, tensordict: Iterable[Any]) -> None:
        added = [self._as_dict(member) for member in tensordict]
        self._check_can_join(added)
        for member in added:
            self._append(member)


Entries._dense_class, Entries._stack_class = TensorDict, LazyStackedTensorDict
_core.set_package(
    TensorDict,
    _SubTensorDict,
    LazyStackedTensorDict,
    Entries._leaves.to_leaf,
    Entries._leaves.to_index,
    from_json,
)
