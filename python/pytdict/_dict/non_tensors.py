"""Non-tensor values, to JSON and back."""

from __future__ import annotations

import json
from typing import Any, NoReturn


def _refuse_change(self: Any, *args: Any, **kwargs: Any) -> NoReturn:
    raise TypeError(
        "this is a copy of a non-tensor entry, so a change would not reach the tensordict; "
        "assign the entry a new value, or change a copy.deepcopy() of it"
    )


class ReadOnlyList(list[Any]):
    __slots__ = ()
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse_change
    append = extend = insert = pop = remove = clear = sort = reverse = _refuse_change

    def __reduce_ex__(self, protocol: Any) -> Any:
        return list, (), None, iter(self)


class ReadOnlyDict(dict[str, Any]):
    __slots__ = ()
    __setitem__ = __delitem__ = __ior__ = _refuse_change
    update = setdefault = pop = popitem = clear = _refuse_change

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (), None, None, iter(self.items())


def _read_only(value: Any) -> Any:
    if type(value) is list:
        nests = not {list, dict}.isdisjoint(map(type, value))
        return ReadOnlyList(map(_read_only, value) if nests else value)
    if type(value) is dict:
        return ReadOnlyDict(zip(value, map(_read_only, value.values()), strict=True))
    return value


def from_json(text: str) -> Any:
    return _read_only(json.loads(text))


def writable(value: Any) -> Any:
    """What from_json() gave, in lists and dicts that are the caller's own."""
    if type(value) is ReadOnlyList:
        return list(map(writable, value))
    if type(value) is ReadOnlyDict:
        return {key: writable(item) for key, item in value.items()}
    return value


def _refuse_type(value: Any) -> NoReturn:
    raise TypeError(
        "an entry is an array, a tensordict, or a value that JSON keeps as it is, "
        f"not {type(value).__name__}"
    )


def _check(value: Any, outer: tuple[int, ...]) -> None:
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        items: Any = value.values()
    else:
        items = value if isinstance(value, list) else _refuse_type(value)
    if id(value) in outer:
        raise ValueError(f"the {type(value).__name__} contains itself")
    for item in items:
        if item is not None and not isinstance(item, (str, int, float)):
            _check(item, (*outer, id(value)))


def to_json(value: Any) -> str:
    _check([value], ())
    return json.dumps(value, ensure_ascii=False)
