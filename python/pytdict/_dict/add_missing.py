"""Writing the keys that a dict has and adding those that it lacks, all or nothing."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from pytdict import _core
from pytdict._dict.base import D, new_dict
from pytdict._dict.keys import parts_of
from pytdict._dict.placement import on_device_of
from pytdict._dict.stacks import for_each_member, has_uneven_stack, members_of, restacked
from pytdict._dict.structure import check_unlocked


def write_and_add(td: D, source: D) -> None:
    if any(-1 != a != b != -1 for a, b in zip(td._shape, source._shape, strict=False)):
        raise RuntimeError(f"batch size {list(source._shape)} is not {list(td._shape)}")
    reached = td
    if td._kind == _core.DENSE and not source._has_stack():
        reached = td._select(tuple(source._keys()), _core.SKIP_MISSING)
    if has_uneven_stack(reached) or has_uneven_stack(source):
        _write_and_add_by_member(td, source)
        return
    every_key = source._keys(_core.INCLUDE_NESTED)
    missing = tuple(key for key in every_key if not td._kind_at(key))
    if not missing:
        td._write_all(source)
        return
    new = source._select(missing, 0)
    # Writing and adding can both fail, so the adding is checked before anything is written.
    for key in missing:
        holder = parts_of(key)[:-1]
        if not holder or td._kind_at(holder) == _core.NESTED:
            check_unlocked(td._get(holder) if holder else td)
    new = on_device_of(td, new)
    _check_can_add(td, new)
    td._write_all(source._exclude(missing))
    _add_all(td, new)


def _check_can_add(td: D, new: D) -> None:
    """Try it on a skeleton: a dict without leaves that has the nested dicts that `new` reaches."""
    _skeleton_for(td, new)._bind_all(new)


def _skeleton_for(td: D, new: D) -> D:
    if td._kind == _core.LAZY_STACK:
        parts = zip(members_of(td), for_each_member(td, new), strict=True)
        return restacked(td, (_skeleton_for(member, part) for member, part in parts))
    skeleton: D = new_dict(td._shape)
    for key in new._keys():
        if td._kind_at(key) == new._kind_at(key) == _core.NESTED:
            skeleton._bind(key, _skeleton_for(td._get(key), new._get(key)))
    return skeleton


def _add_all(td: D, new: D) -> None:
    if td._kind == _core.SUB_DICT:
        td._write_all_at(new, (), True)
    else:
        td._bind_all(new)


def _lacking(td: D, source: Any) -> Iterator[tuple[D, D]]:
    """Each member or nested dict that lacks some of the source's entries, and those."""
    if td._kind == _core.LAZY_STACK:
        for member, part in zip(members_of(td), for_each_member(td, source), strict=True):
            yield from _lacking(member, part)
        return
    if missing := tuple(key for key in source._keys() if not td._kind_at(key)):
        yield td, on_device_of(td, source._select(missing, 0))
    for key in source._keys():
        if td._kind_at(key) == source._kind_at(key) == _core.NESTED:
            yield from _lacking(td._get(key), source._get(key))


def _write_and_add_by_member(td: D, source: D) -> None:
    lacking = list(_lacking(td, source))
    for holder, new in lacking:
        check_unlocked(holder)
        _check_can_add(holder, new)
    td._write_known(source)
    for holder, new in lacking:
        _add_all(holder, new)
