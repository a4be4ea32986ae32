"""Calling a function on every leaf."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from pytdict import _core
from pytdict._entries import NOT_GIVEN, Names, Size, check_device, key_of, shape_of
from pytdict._leaves import to_number
from pytdict._shapes import Shapes, lengths_of


def _for_each_member(stack: Any, other: Any) -> Sequence[Any]:
    """`other` cut along the stack dim; or whole each time, if its leaves lack the batch dims."""
    count = stack._shape[stack._stack_dim]
    if isinstance(other, Shapes) and other.dim() < stack.dim() and other._kind == _core.DENSE:
        other = other._shallow_copy()
        try:
            other._set_shape(stack._shape)
        except RuntimeError:
            return [other] * count
    return other.unbind(stack._stack_dim) if isinstance(other, Shapes) else [other] * count


@dataclass(slots=True)
class Walk:
    call: Callable[..., Any]  # with the path, the leaf, and the others' leaves
    default: Any = NOT_GIVEN
    filter_empty: bool | None = False
    call_on_nested: bool = False
    keeps_inner_dims: bool = False  # the batch dims that a nested dict has beyond its parent's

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
                any_result |= self._keep(td, key, result)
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
        if any_result or self.filter_empty is False:
            return result
        return None if self.filter_empty or not td.is_empty() else result

    def _entry_of(self, other: Any, key: str) -> Any:
        return other[key] if self.default is NOT_GIVEN else other.get(key, self.default)

    @staticmethod
    def _keep(td: Any, key: str, result: Any) -> bool:
        per_element = td._describe(key)[3]
        fits = not per_element or td._shape[: len(result._shape)] == result._shape
        if fits:
            result._put_json(key, td._get(key), per_element and td._shape == result._shape)
        return fits

    def _over_members(self, stack: Any, others: Sequence[Any], path: tuple[str, ...]) -> Any:
        members = stack._members()
        pieces = [_for_each_member(stack, other) for other in others]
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
        device: Any = None,
        names: Names | None = NOT_GIVEN,
        inplace: bool = False,
        default: Any = NOT_GIVEN,
        filter_empty: bool | None = None,
        propagate_lock: bool = False,
        call_on_nested: bool = False,
        out: Any = None,
    ) -> Any:
        """A dict of `fn(key, leaf, *other leaves)`, without the results that are None."""
        check_device(device)

        def call(path: tuple[str, ...], *leaves: Any) -> Any:
            return fn(key_of(path) if nested_keys else path[-1], *leaves)

        shape = None if batch_size is None else shape_of(batch_size)
        walk = Walk(call, default, filter_empty, call_on_nested)
        # A function may change its argument and return nothing, and some leaves are only copies.
        scattered = inplace and not self._has_addresses()
        source = self._clone(None) if scattered else self
        result = walk.over(source, [self._as_dict(other) for other in others], shape)
        if inplace:
            for written in (source,) * scattered + (result,) * (result is not None):
                self._write_all(written)
            return self
        if result is None:
            return None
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

    def _map(self, fn: Callable[..., Any], *others: Any) -> Self:
        result: Self = Walk(lambda _, *leaves: fn(*leaves)).over(self, others)
        return result

    def _locked_alike(self, result: Self) -> Self:
        if self._locked:
            result._set_locked(True)
        return result

    def to(
        self, *args: Any, dtype: Any = None, device: Any = None, non_blocking: bool = False
    ) -> Self:
        """Convert every leaf to a dtype. The only device is the CPU."""
        for given in args:
            if isinstance(given, str) or type(given).__name__ == "device":
                device = given
            elif given is not None and not isinstance(given, bool):
                dtype = given.dtype if hasattr(given, "ndim") and not callable(given) else given
        check_device(device)
        return self if dtype is None else self._map(lambda leaf: self._leaves.cast(leaf, dtype))

    def cpu(self) -> Self:
        return self

    def _as_type(self, name: str) -> Self:
        return self._locked_alike(self.to(dtype=self._leaves.dtype(name)))

    def new_zeros(self, *size: Any, dtype: Any = None, device: Any = None) -> Self:
        """The same keys, dtypes and feature dims under another batch size."""
        return self._empty_like(lengths_of(size, None), None).to(dtype=dtype, device=device)

    new_empty = new_zeros

    def new_full(
        self, size: Size, fill_value: Any, *, dtype: Any = None, device: Any = None
    ) -> Self:
        result = self.new_zeros(size, dtype=dtype, device=device)
        result._fill(None, to_number(fill_value))
        return result

    def new_ones(self, *size: Any, dtype: Any = None, device: Any = None) -> Self:
        return self.new_full(lengths_of(size, None), 1, dtype=dtype, device=device)
