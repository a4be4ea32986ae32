"""Calling a function on every leaf."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from pytdict import _core
from pytdict._backend.arrays import to_number
from pytdict._device.places import Device, device_name, is_gpu, place, place_on
from pytdict._dict.entries import NOT_GIVEN, Names, Size, key_of, shape_of
from pytdict._dict.shapes import Shapes, lengths_of


def objects_at(td: Any, key: Any) -> np.ndarray[Any, Any]:
    """A non-tensor entry's values: one for each element, or else one with no dims."""
    _, _, shape, per_element = td._describe(key)
    value = td._get(key)
    objects = np.empty(shape if per_element else (), dtype=object)
    for at in np.ndindex(objects.shape):
        objects[at] = functools.reduce(operator.getitem, at, value)
    return objects


@dataclass(slots=True)
class Walk:
    call: Callable[..., Any]  # with the path, the leaf, and the others' leaves
    default: Any = NOT_GIVEN
    filter_empty: bool | None = False
    call_on_nested: bool = False
    keeps_inner_dims: bool = False  # the batch dims that a nested dict has beyond its parent's
    keeps_device: bool = True
    # Moves the dims of per-element non-tensor values that the result has to the front.
    arrange: Callable[[Any], Any] | None = None

    def over(
        self, td: Any, others: Sequence[Any], shape: Any = None, path: tuple[str, ...] = ()
    ) -> Any:
        """The results under `shape`, or the same batch size; None if they are filtered out."""
        if td._kind == _core.LAZY_STACK and shape is None:
            return self._over_members(td, others, path)
        result = td._new(td._shape, td._get_names()) if shape is None else td._new(shape)
        any_result = False
        for key in td._keys():
            kind = td._kind_at(key)
            if kind == _core.NON_TENSOR:
                self._keep(td, key, result)
                any_result = True
                continue
            value = td._get(key)
            theirs = [self._entry_of(other, key) for other in others] if others else []
            if kind == _core.NESTED and not self.call_on_nested:
                theirs = [item if isinstance(item, _core.Dict) else {} for item in theirs]
                inner = shape + value._shape[td.dim() :] if self.keeps_inner_dims else shape
                value = self.over(value, theirs, inner, (*path, key))
            else:
                value = self.call((*path, key), value, *theirs)
            if value is not None:
                result._put(key, value)
                any_result = True
        if any_result and self.keeps_device and not path:
            return td._brought_here(result)
        if any_result or self.filter_empty is False:
            return result
        return None if self.filter_empty or not td.is_empty() else result

    def _entry_of(self, other: Any, key: str) -> Any:
        return other[key] if self.default is NOT_GIVEN else other.get(key, self.default)

    def _keep(self, td: Any, key: str, result: Any) -> None:
        """Where the result has fewer dims, each element gets the list of values that it covers."""
        shape, (_, _, own_shape, per_element) = result._shape, td._describe(key)
        if not per_element or (shape == td._shape and not self.arrange):
            result._put_json(key, td._get(key), per_element, own_shape)
            return
        objects = objects_at(td, key)
        if self.arrange:
            objects = self.arrange(objects)
        elif shape[: objects.ndim] == objects.shape:
            added = tuple(range(objects.ndim, len(shape)))
            objects = np.broadcast_to(np.expand_dims(objects, added), shape)
        if objects.shape[: len(shape)] != shape:
            raise RuntimeError(
                f"key {key!r}: the non-tensor values of batch size {list(td._shape)} have no "
                f"place in batch size {list(shape)}; exclude the key"
            )
        result._put_json(key, objects.tolist(), bool(shape))

    def _over_members(self, stack: Any, others: Sequence[Any], path: tuple[str, ...]) -> Any:
        members = stack._members()
        pieces = [stack._for_each_member(other) for other in others]
        results = [
            self.over(m, theirs, None, path) for m, *theirs in zip(members, *pieces, strict=True)
        ]
        if all(result is None for result in results):
            return None
        return stack._restacked(
            member.empty() if result is None else result
            for member, result in zip(members, results, strict=True)
        )


class Applying(Shapes):
    def apply(self, fn: Callable[..., Any], *others: Any, **options: Any) -> Any:
        """A dict of `fn(leaf, *other leaves)`. It takes the options of named_apply()."""
        return self.named_apply(lambda _, *leaves: fn(*leaves), *others, **options)

    def apply_(self, fn: Callable[..., Any], *others: Any, **options: Any) -> Any:
        return self.apply(fn, *others, inplace=True, **options)

    def named_apply(
        self,
        fn: Callable[..., Any],
        *others: Any,
        nested_keys: bool = False,
        batch_size: Size | None = None,
        device: Device = None,
        names: Names | None = NOT_GIVEN,
        inplace: bool = False,
        default: Any = NOT_GIVEN,
        filter_empty: bool | None = None,
        propagate_lock: bool = False,
        call_on_nested: bool = False,
        out: Any = None,
    ) -> Any:
        """A dict of `fn(key, leaf, *other leaves)`, without the results that are None.

        They go to `device`, or else to this dict's.
        """
        target = None if device is None else device_name(device)
        if inplace and target not in (None, self._device):
            raise ValueError(
                f"in place, the results stay where the leaves are, and not on {target}"
            )

        def call(path: tuple[str, ...], *leaves: Any) -> Any:
            return fn(key_of(path) if nested_keys else path[-1], *leaves)

        shape = None if batch_size is None else shape_of(batch_size)
        walk = Walk(call, default, filter_empty, call_on_nested)
        walk.keeps_device = target is None and not inplace
        # A function may change its argument and return nothing, and some leaves are only copies.
        scattered = inplace and not self._has_addresses()
        source = self._clone(None) if scattered else self
        result = walk.over(source, [self._as_dict(other) for other in others], shape)
        if inplace:
            # A function that is given nested dicts may add keys to them.
            write = self._write_and_bind if call_on_nested else self._write_all
            for written in (source,) * scattered + (result,) * (result is not None):
                write(written)
            return self
        if result is None:
            return None
        if target is not None:
            result = result._sent_to(target)
        if names is not NOT_GIVEN:
            result.names = names
        if out is not None:
            return out.update(result)
        return result.lock_() if propagate_lock and self._locked else result

    def _has_addresses(self) -> bool:
        """Whether a walk over this dict meets views of its leaves."""
        if self._kind == _core.LAZY_STACK:
            return all(member._has_addresses() for member in self._members())
        nested = (self._get(key) for key in self._keys() if self._kind_at(key) == _core.NESTED)
        return self._kind == _core.DENSE and all(child._has_addresses() for child in nested)

    def to(
        self, *args: Any, dtype: Any = None, device: Device = None, non_blocking: bool = False
    ) -> Self:
        """The dict on a device, with a dtype, or like an array; `self` if that changes nothing.

        With `non_blocking` the copy is queued on the current stream, and a download is pinned.
        """
        for given in args:
            if isinstance(given, bool):
                non_blocking = given
            elif isinstance(given, str | int) or type(given).__name__ == "device":
                device = given
            elif hasattr(given, "dtype") and not callable(given):
                dtype, device = given.dtype, getattr(given, "device", None)
            elif given is not None:
                dtype = given
        name = None if device is None else device_name(device)
        return self._locked_alike(self._converted(name, dtype, non_blocking))

    def _converted(self, name: str | None, dtype: Any, non_blocking: bool) -> Self:
        if dtype is None or self._dtype_names() <= {self._leaves.dtype_name(dtype)}:
            return self if name is None else self._sent_to(name, non_blocking)
        if name is None:
            return self._cast(dtype)
        td = self._sent_to("cpu") if self._gpu() else self
        return td._cast(dtype, False)._sent_to(name, non_blocking)

    def _cast(self, dtype: Any, keeps_device: bool = True) -> Self:
        walk = Walk(lambda _, leaf: self._leaves.cast(leaf, dtype), keeps_device=keeps_device)
        result: Self = walk.over(self, ())
        return result

    def cpu(self, **options: Any) -> Self:
        return self.to("cpu", **options)

    def cuda(self, device: Device = None, **options: Any) -> Self:
        name = device_name("cuda" if device is None else device)
        if not is_gpu(name):
            raise RuntimeError(f"{name} is not a CUDA device")
        return self.to(name, **options)

    def _as_type(self, name: str) -> Self:
        return self._locked_alike(self._cast(self._leaves.dtype(name)))

    def new_zeros(
        self, *size: Any, dtype: Any = None, device: Device = None, pin_memory: bool = False
    ) -> Self:
        """The same keys, dtypes and feature dims under another batch size."""
        shape = lengths_of(size, None)
        name = (self._device or "cpu") if device is None else device_name(device)
        if pin_memory and name != "cpu":
            raise RuntimeError("only memory on the CPU can be pinned; pass device='cpu'")
        model = self
        if dtype is not None:  # converted on the host, and with no rows
            model = self._empty_like([0] * len(shape), place_on("cpu"))._cast(dtype)
        if pin_memory:
            return model._empty_like(shape, place(_core.PINNED))._warn_unless_pinned()
        return model._empty_like(shape, place_on(name))

    new_empty = new_zeros

    def new_full(self, size: Size, fill_value: Any, **options: Any) -> Self:
        """It takes the options of new_zeros()."""
        result = self.new_zeros(size, **options)
        result._fill(None, to_number(fill_value))
        return result

    def new_ones(self, *size: Any, **options: Any) -> Self:
        return self.new_full(lengths_of(size, None), 1, **options)
