"""Changing the keys, and the lock that forbids it."""

from __future__ import annotations

import contextlib
from types import TracebackType
from typing import Any, Self

from pytdict import _core
from pytdict._dict.entries import NOT_GIVEN, Entries, Key, parts_of
from pytdict._dict.non_tensors import writable
from pytdict._errors import retyped


class Structure(Entries):
    _was_locked: bool | None = None  # before the last lock_() or unlock_()
    _locks_to_restore: tuple[bool, ...] = ()
    _is_borrowed = False  # from a cache or a module, which would not follow it to other memory

    def _check_not_borrowed(self) -> None:
        if self._is_borrowed:
            raise RuntimeError(
                "the dict belongs to a cache or module, so its keys and memory are fixed; "
                "to restore values, use the module's table.update_(), or the cache's load_()"
            )

    def _become(self, other: Self, in_place: bool) -> Self:
        """`other`; or else `self` with its entries, after _check_can_replace_keys()."""
        if not in_place:
            return other
        if self._kind == _core.LAZY_STACK:
            for mine, theirs in zip(self._members(), other._members(), strict=True):
                mine._become(theirs, True)
            return self
        self.clear()._bind_all(other)
        return self

    def _check_can_replace_keys(self) -> None:
        self._check_unlocked()
        if self._kind == _core.SUB_DICT:
            raise RuntimeError("a sub-dict cannot do this in place; do it to the parent")
        for member in self._members() if self._kind == _core.LAZY_STACK else ():
            member._check_can_replace_keys()

    def _check_unlocked(self) -> None:
        if self._locked:
            raise RuntimeError("the dict is locked; write in place with set_(), or unlock_() it")
        for member in self._members() if self._kind == _core.LAZY_STACK else ():
            member._check_unlocked()
        if (parent := self._parent()) is not None:  # a stack, with only some members locked
            parent._check_unlocked()

    def set_non_tensor(self, key: Key, value: Any) -> Self:
        """Bind one value for the whole batch, even a number, list or dict."""
        self._put_json(key, value, False)
        return self

    def del_(self, key: Key) -> Self:
        self._delete(key)
        return self

    def __delitem__(self, key: Key) -> None:
        self._delete(key)

    def pop(self, key: Key, default: Any = NOT_GIVEN) -> Any:
        if default is not NOT_GIVEN and not self._kind_at(key):
            return default
        value = self._get(key)
        self._delete(key)
        return writable(value)

    def popitem(self) -> tuple[Key, Any]:
        if (key := self._last_key()) is None:
            if not (keys := self._keys()):
                raise KeyError("the tensordict is empty")
            key = keys[-1]
        return key, self.pop(key)

    def clear(self) -> Self:
        for key in self._keys():
            self._delete(key)
        return self

    def rename_key_(self, old_key: Key, new_key: Key, safe: bool = False) -> Self:
        if (
            self._kind_at(old_key)
            and _core.is_key(new_key)
            and parts_of(old_key) == parts_of(new_key)
        ):
            self._check_unlocked()
            return self
        try:
            self._rename_key(old_key, new_key, _core.NO_REPLACE if safe else 0)
        except FileExistsError as error:
            raise retyped(error, KeyError) from None
        return self

    def select(self, *keys: Key, inplace: bool = False, strict: bool = True) -> Self:
        if inplace:
            self._check_can_replace_keys()
        return self._become(self._select(keys, 0 if strict else _core.SKIP_MISSING), inplace)

    def exclude(self, *keys: Key, inplace: bool = False) -> Self:
        if not inplace:
            return self._exclude(keys)
        self._check_can_replace_keys()
        for key in keys:
            self._delete_wherever(key)
        return self

    def _delete_wherever(self, key: Key) -> None:
        if self._kind == _core.LAZY_STACK:
            for member in self._members():
                member._delete_wherever(key)
        elif self._kind_at(key):
            self._delete(key)
        elif len(parts := parts_of(key)) > 1 and self._kind_at(parts[0]) == _core.NESTED:
            self._get(parts[0])._delete_wherever(parts[1:])

    def flatten_keys(self, separator: str = ".", inplace: bool = False) -> Self:
        """The same leaves, except that those of nested lazy stacks are copied."""
        if inplace:
            self._check_can_replace_keys()
        if self._kind == _core.LAZY_STACK:
            members = (
                member._shallow_copy().flatten_keys(separator, inplace)
                for member in self._members()
            )
            return self._become(self._restacked(members), inplace)
        try:
            flat = self._flattened(separator)
        except FileExistsError as error:
            raise retyped(error, KeyError) from None
        if inplace:  # the keys that stay keep their places
            staying_first = sorted(flat._keys(), key=lambda key: not self._kind_at(key))
            flat = flat._select(tuple(staying_first), 0)
        return self._become(flat, inplace)

    def _flattened(self, separator: str) -> Self:
        if self._kind == _core.SUB_DICT:
            with contextlib.suppress(RuntimeError):  # it has a nested stack
                return self._flatten_keys(separator)
        return self._without_stacks()._flatten_keys(separator)

    def _without_stacks(self) -> Self:
        if self._kind != _core.DENSE:
            return self._contiguous(None)
        result = self._shallow_copy()
        for key in self._keys():
            if self._kind_at(key) == _core.NESTED:
                result._bind(key, self._get(key)._without_stacks())
        return result

    def unflatten_keys(self, separator: str = ".", inplace: bool = False) -> Self:
        if inplace:
            self._check_can_replace_keys()
        if self._kind == _core.LAZY_STACK:
            members = (member.unflatten_keys(separator) for member in self._members())
            return self._become(self._restacked(members), inplace)
        td = self
        if self._kind == _core.DENSE:  # the keys that stay keep their places
            td = self._select(tuple(sorted(self._keys(), key=lambda key: separator in key)), 0)
        try:
            return self._become(td._unflatten_keys(separator), inplace)
        except FileExistsError as error:
            raise retyped(error, KeyError) from None

    # Locking

    @property
    def is_locked(self) -> bool:
        return self._locked

    @is_locked.setter
    def is_locked(self, locked: bool) -> None:
        if not locked:
            self._check_not_borrowed()
        self._set_locked(bool(locked))

    def _lock_as(self, locked: bool) -> Self:
        was_locked = self._locked
        if self._kind != _core.SUB_DICT or was_locked != locked:
            self._set_locked(locked)
        self._was_locked = was_locked
        return self

    def lock_(self) -> Self:
        """Freeze the keys; in a `with` statement, until it ends."""
        return self._lock_as(True)

    def unlock_(self) -> Self:
        self._check_not_borrowed()
        return self._lock_as(False)

    def __enter__(self) -> Self:
        if self._was_locked is None:
            raise RuntimeError("only the results of lock_() and unlock_() are context managers")
        self._locks_to_restore += (self._was_locked,)
        self._was_locked = None
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        *outer, locked = self._locks_to_restore
        self._locks_to_restore = tuple(outer)
        if locked != self._locked:
            self._set_locked(locked)
