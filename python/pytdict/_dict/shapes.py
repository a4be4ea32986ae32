"""Views, copies and joins over the batch dims."""

from __future__ import annotations

import array
import math
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np

from pytdict import _core
from pytdict._backend.arrays import is_array, on_host, to_number
from pytdict._device.places import Device, device_name
from pytdict._dict.entries import NOT_GIVEN, Key, Names, Size, is_foreign, shape_of
from pytdict._dict.writes import Writes
from pytdict._errors import retyped


def lengths_of(given: tuple[Any, ...], by_keyword: Size | None) -> tuple[int, ...]:
    """From either `f(2, 3)` or `f((2, 3))`."""
    if by_keyword is not None:
        return shape_of(by_keyword)
    return shape_of(given[0] if len(given) == 1 else given)


class Shapes(Writes):
    def _dim(self, dim: int) -> int:
        if not -self.dim() <= dim < self.dim():
            raise IndexError(f"dim {dim} is out of range for batch size {list(self._shape)}")
        return dim % self.dim()

    def _get_sub_tensordict(self, idx: Any) -> Self:
        """`self[idx]` for any index, which writes through and follows changes of keys."""
        return self._sub(idx)

    def _unless_same(self, reshaped: Self) -> Self:
        """As in tensordict, a change of shape that changes nothing gives the dict itself."""
        return self if reshaped._shape == self._shape else reshaped

    def view(self, *shape: Any, size: Size | None = None) -> Self:
        return self._unless_same(self._view(lengths_of(shape, size)))

    def reshape(self, *args: Any, shape: Size | None = None) -> Self:
        return self._unless_same(self._reshape(lengths_of(args, shape)))

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Self:
        shape = self._shape
        if not shape:
            return self._unsqueeze(0)
        try:
            start, end = self._dim(start_dim), self._dim(end_dim) + 1
        except IndexError as error:
            raise retyped(error, ValueError) from None
        if start >= end:
            raise ValueError(f"start_dim {start_dim} comes after end_dim {end_dim}")
        return self._with_dims(start, end, (math.prod(shape[start:end]),))

    def _with_dims(self, start: int, end: int, lengths: tuple[int, ...]) -> Self:
        """Other dims in place of those from `start` to `end`; the rest keep their names."""
        shape, names = self._shape, self.names
        result = self._reshape((*shape[:start], *lengths, *shape[end:]))
        new: list[str | None] = [None] * len(lengths)
        if lengths and end == start + 1:
            new[-1] = names[start]
        if any(names) and result._kind == _core.DENSE:
            result.names = [*names[:start], *new, *names[end:]]
        return result

    def unflatten(self, dim: int, unflattened_size: Size) -> Self:
        dim, shape = self._dim(dim), self._shape
        lengths = shape_of(unflattened_size)
        if lengths.count(-1) == 1 and (others := -math.prod(lengths)) > 0:
            lengths = tuple(shape[dim] // others if n == -1 else n for n in lengths)
        if math.prod(lengths) != shape[dim]:
            raise RuntimeError(f"cannot unflatten length {shape[dim]} to {unflattened_size}")
        return self._with_dims(dim, dim + 1, lengths)

    def permute(self, *args: Any, dims: Size | None = None) -> Self:
        order = lengths_of(args, dims)
        try:
            result = self._permute(order)
        except (IndexError, RuntimeError) as error:
            raise retyped(error, ValueError) from None
        unmoved = all(self._dim(dim) == at for at, dim in enumerate(order))
        return self if unmoved and self._kind == _core.DENSE else result

    def transpose(self, dim0: int, dim1: int) -> Self:
        try:
            return self if self._dim(dim0) == self._dim(dim1) else self._transpose(dim0, dim1)
        except IndexError as error:
            raise retyped(error, ValueError) from None

    swapaxes = swapdims = transpose

    def movedim(self, source: Size, destination: Size) -> Self:
        moved = [self._dim(dim) for dim in shape_of(source)]
        order = [dim for dim in range(self.dim()) if dim not in moved]
        for to, dim in sorted(zip(map(self._dim, shape_of(destination)), moved, strict=True)):
            order.insert(to, dim)
        return self.permute(order)

    moveaxis = movedim

    def squeeze(self, dim: int | None = None) -> Self:
        return self._unless_same(self._squeeze(_core.ALL_DIMS if dim is None else dim))

    def unsqueeze(self, dim: int) -> Self:
        try:
            return self._unsqueeze(dim)
        except IndexError as error:
            raise retyped(error, RuntimeError) from None

    def expand(self, *args: Any, shape: Size | None = None) -> Self:
        return self._expand(lengths_of(args, shape))

    def broadcast_to(self, shape: Size) -> Self:
        return self._expand(shape_of(shape))

    def expand_as(self, other: Any) -> Self:
        """Like an array's shape; or like a dict's batch size, and each leaf like that dict's."""
        if not isinstance(other, Shapes) and not is_foreign(other):
            return self._expand(other.shape)
        other = self._as_dict(other)
        if self._kind == _core.LAZY_STACK:
            stack = self._expand(other._shape)
            if stack._kind != _core.LAZY_STACK:
                return stack.expand_as(other)
            pairs = zip(stack._members(), other._unbind(stack._stack_dim), strict=True)
            return stack._restacked(member.expand_as(part) for member, part in pairs)
        result = self._new(other._shape)
        for key in self._keys():
            kind = self._kind_at(key)
            if kind == _core.NON_TENSOR:
                result._bind_all(self._select((key,), 0)._expand(other._shape))
            elif kind == _core.NESTED:
                result._bind(key, self._get(key).expand_as(other._get(key)))
            else:
                result._bind(key, self._expanded_leaf(key, other._describe(key)[2]))
        return result

    def _expanded_leaf(self, key: Key, shape: tuple[int, ...]) -> _core.Tensor:
        """Through a dict with no feature dims, since NumPy's own result would be read-only."""
        holder = self._new(self._describe(key)[2])
        holder._put(key, self._get_tensor(key) if self._kind == _core.DENSE else self._get(key))
        return holder._expand(shape)._get_tensor(key)

    def narrow(self, dim: int, start: int, length: int) -> Self:
        dim = self._dim(dim)
        start += self._shape[dim] if start < 0 else 0
        if not 0 <= start <= start + length <= self._shape[dim]:
            raise RuntimeError(f"{length} rows from {start} do not fit in {self._shape[dim]}")
        rows: Self = self[(slice(None),) * dim + (slice(start, start + length),)]
        return rows

    def split(self, split_size: Size, dim: int = 0) -> tuple[Self, ...]:
        if isinstance(split_size, Sequence):
            return self._split_sizes(array.array("q", split_size), dim)
        return self._split(split_size, dim)

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Self, ...]:
        if chunks < 1:
            raise ValueError(f"the number of chunks must be positive, not {chunks}")
        if not self._shape[self._dim(dim)]:
            return self.split([0] * chunks, dim)
        return self._chunk(chunks, dim)

    def unbind(self, dim: int = 0) -> tuple[Self, ...]:
        return self._unbind(dim)

    # Copies

    def clone(self, recurse: bool = True) -> Self:
        return self._clone(None) if recurse else self._shallow_copy()

    def copy(self) -> Self:
        """The same leaves under keys of its own."""
        return self.clone(False)

    __copy__ = copy

    def __deepcopy__(self, memo: Any) -> Self:
        return self._clone(None)

    def detach(self) -> Self:
        return self._shallow_copy()

    def to_tensordict(self, *, retain_none: bool | None = None) -> Self:
        """A dense copy. For the tensordict package's own class, see as_tensordict()."""
        return self._contiguous(None)

    def is_contiguous(self) -> bool:
        if self._kind != _core.DENSE:
            return False
        tensors = (self._get_tensor(key) for key in self._keys(_core.LEAVES_ONLY))
        return all(tensor.row_major for tensor in tensors) and all(
            self._get(key).is_contiguous()
            for key in self._keys()
            if self._kind_at(key) == _core.NESTED
        )

    def contiguous(self, *, canonical: bool = False) -> Self:
        """A dense dict of row-major leaves. Those that are so already are not copied."""
        if self._kind != _core.DENSE:
            return self._contiguous(None)
        result, scattered = self._shallow_copy(), []
        for key in self._keys():
            kind = self._kind_at(key)
            if kind == _core.NESTED:
                result._bind(key, self._get(key).contiguous())
            elif kind == _core.LEAF and not self._get_tensor(key).row_major:
                scattered.append(key)
        result._bind_all(self._select(tuple(scattered), 0)._clone(None))
        return result

    def empty(
        self,
        recurse: bool = False,
        *,
        batch_size: Size | None = None,
        device: Device = None,
        names: Names | None = NOT_GIVEN,
    ) -> Self:
        """A dict of the same batch size with no leaves; with `recurse`, it has the nested dicts."""
        home = (self._device or "cpu") if device is None else device_name(device)
        if self._kind == _core.LAZY_STACK and batch_size is None:
            members = (member.empty(recurse) for member in self._members())
            stack = self._restacked(members)
            if names is not NOT_GIVEN:
                stack.names = names
            return stack._mean_for(home)
        if names is NOT_GIVEN:
            names = self.names if batch_size is None else None
        result = self._new(self._shape if batch_size is None else shape_of(batch_size), names)
        for key in self._keys() if recurse else ():
            if self._kind_at(key) == _core.NESTED:
                result._bind(key, self._get(key).empty(True, batch_size=batch_size))
        return result._mean_for(home)

    def _into(self, out: Any) -> Self:
        if out is None:
            return self
        if out._shape != self._shape:
            raise RuntimeError(f"out has batch size {list(out._shape)}, not {list(self._shape)}")
        out._write_all_at(self, (), True)
        return out  # type: ignore[no-any-return]

    def gather(self, dim: int, index: Any, out: Any = None) -> Self:
        try:
            return self._gather(dim, on_host(self._leaves.numbers(index)))._into(out)
        except IndexError as error:
            raise retyped(error, RuntimeError) from None

    def masked_select(self, mask: Any) -> Self:
        rows: Self = self[mask]
        return rows._contiguous(None) if rows._kind == _core.SUB_DICT else rows

    def where(self, condition: Any, other: Any, *, out: Any = None, pad: Any = None) -> Self:
        """The elements of this dict where `condition` is true, and of `other` elsewhere."""
        mask = np.asarray(on_host(self._leaves.numbers(condition)))
        if mask.ndim < self.dim():
            mask = mask.reshape(mask.shape + (1,) * (self.dim() - mask.ndim))
        if mask.ndim == self.dim() and all(
            n in (1, m) for n, m in zip(mask.shape, self._shape, strict=True)
        ):
            mask = np.broadcast_to(mask, self._shape)
        flags = self._leaves.numbers(mask)
        is_number = is_array(other) or isinstance(other, int | float | complex | np.generic)
        if self._kind == _core.LAZY_STACK and mask.shape == self._shape:  # members may differ
            dim, members = self._stack_dim, self._members()
            others = (
                [other] * len(members)
                if is_number
                else self._as_dict(other, self._shape).unbind(dim)
            )
            groups = zip(members, np.moveaxis(mask, dim, 0), others, strict=True)
            return self._restacked(m.where(c, o, pad=pad) for m, c, o in groups)._into(out)
        if is_number:
            return self._where(flags, None, to_number(other))._into(out)
        padding = () if pad is None else (to_number(pad),)
        return self._where(flags, self._as_dict(other, self._shape), *padding)._into(out)

    # Joins

    @classmethod
    def _parts(cls, parts: Iterable[Any], device: Device = None) -> tuple[Self, ...]:
        dicts = tuple(p if isinstance(p, Shapes) else cls._as_dict(p) for p in parts)
        if not dicts:
            raise RuntimeError("there are no tensordicts to join")
        if device is not None:
            dicts = tuple(part._sent_to(device_name(device)) for part in dicts)
        return dicts  # type: ignore[return-value]

    def _check_can_join(self, members: Iterable[Shapes]) -> None:
        """Whether this stack takes them all, before any has gone in."""
        dim = self._stack_dim
        ours = self._shape[:dim] + self._shape[dim + 1 :]
        for shape in (member._shape for member in members):
            pairs = zip(ours, shape, strict=False)
            if len(shape) != len(ours) or any(n not in (-1, m) for n, m in pairs):
                raise ValueError(
                    f"cannot add batch size {list(shape)} to a stack of batch sizes {list(ours)}"
                )

    @classmethod
    def lazy_stack(
        cls,
        input: Iterable[Any],
        dim: int = 0,
        *,
        out: Any = None,
        device: Device = None,
        stack_dim_name: str | None = None,
    ) -> Any:
        """Stack without copying. The members may differ in keys and shapes."""
        parts = cls._parts(input, device)
        return parts[0]._new_stack(parts, dim, stack_dim_name)._into(out)

    @classmethod
    def stack(cls, input: Iterable[Any], dim: int = 0, *, out: Any = None) -> Self:
        parts = cls._parts(input)
        try:
            if out is not None and len({frozenset(part._leaf_keys()) for part in parts}) == 1:
                return parts[0]._new_stack(parts, dim)._into(out)
            if _are_like_stacks(parts):
                return cls._join_members(parts, dim, True)._into(out)
            return parts[0]._join(parts, dim, True)._into(out)
        except KeyError as error:
            raise retyped(error, RuntimeError) from None

    @classmethod
    def maybe_dense_stack(cls, input: Iterable[Any], dim: int = 0, *, out: Any = None) -> Self:
        parts = cls._parts(input)
        try:
            return cls.stack(parts, dim, out=out)
        except RuntimeError:
            return parts[0]._new_stack(parts, dim)._into(out)

    @classmethod
    def cat(cls, input: Iterable[Any], dim: int = 0, *, out: Any = None) -> Self:
        parts = cls._parts(input)
        first = parts[0]
        try:
            dim = first._dim(dim)
        except IndexError as error:
            raise retyped(error, RuntimeError) from None
        if dim == first._stack_dim and all(part._stack_dim == dim for part in parts):
            members = [member for part in parts for member in part._members()]
            return first._restacked(members)._clone(None)._into(out)
        if _are_like_stacks(parts):
            return cls._join_members(parts, dim, False)._into(out)
        return first._join(parts, dim, False)._into(out)

    @classmethod
    def _join_members(cls, stacks: Sequence[Self], dim: int, along_new_dim: bool) -> Self:
        """Lazy stacks are joined member by member, since their members may differ."""
        first = stacks[0]
        if along_new_dim:
            dim = first._unsqueeze(dim)._dim(dim)
        before = dim <= first._stack_dim
        join = first.stack if along_new_dim else first.cat
        groups = zip(*(stack._members() for stack in stacks), strict=True)
        members = [join(group, dim - (not before)) for group in groups]
        stack_dim = first._stack_dim + (before and along_new_dim)
        return first._new_stack(members, stack_dim, first.names[first._stack_dim])


def _are_like_stacks(parts: Sequence[Shapes]) -> bool:
    dim = parts[0]._stack_dim
    return dim >= 0 and all(
        part._stack_dim == dim and part._shape[dim] == parts[0]._shape[dim] for part in parts
    )
