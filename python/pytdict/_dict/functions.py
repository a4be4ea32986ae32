"""The public functions beside the classes: tensordict's own, and the library's settings."""

from __future__ import annotations

from typing import Any, NamedTuple

from pytdict import _core
from pytdict._device.places import PathLike
from pytdict._dict.base import is_tensordict
from pytdict._dict.classes import TensorDictBase
from pytdict._dict.entries import as_dict
from pytdict._dict.keys import check_same_keys, leaf_keys
from pytdict._stored_names import keep_stored_name


def is_tensor_collection(value: object) -> bool:
    """Whether `value` is a tensordict of any package, or a class of NumPy dicts."""
    return issubclass(value, TensorDictBase) if isinstance(value, type) else is_tensordict(value)


def assert_close(
    actual: TensorDictBase,
    expected: Any,
    rtol: float = 1e-5,
    atol: float = 1e-8,
    equal_nan: bool = True,
) -> bool:
    """Return True if the dicts are equal within the tolerances of allclose().

    Otherwise raise AssertionError with the keys that differ, or KeyError if only one has a leaf.
    """
    other = as_dict(expected, actual._shape)
    check_same_keys(actual, other)
    if actual.allclose(other, rtol, atol, equal_nan):
        return True
    differing = [
        key
        for key in leaf_keys(actual)
        if not actual.select(key).allclose(other.select(key), rtol, atol, equal_nan)
    ]
    raise AssertionError(f"the tensordicts differ at {differing or 'a non-tensor entry'}")


assert_allclose_td = assert_close


def save(data: TensorDictBase, prefix: PathLike, **options: Any) -> Any:
    """Write a dict to a path, as `data.save(prefix, **options)` does."""
    return data.save(prefix, **options)


def set_threads(count: int) -> None:
    """Set the most threads that one large copy may use. 0 restores the default."""
    _core.set_threads(count)


def get_threads() -> int:
    """The most threads that one large copy may use."""
    return _core.threads()


@keep_stored_name
class SegmentInfo(NamedTuple):
    """A named shared-memory segment: its `name`, its `bytes`, and whether it is `in_use`."""

    name: str
    bytes: int
    in_use: bool


def list_segments() -> list[SegmentInfo]:
    """This user's named segments, which hold dicts, boards, queues and replay buffers."""
    return [SegmentInfo(*segment) for segment in _core.shm_list()]


def sweep_segments() -> int:
    """Remove the named segments whose users have all died, and return how many there were."""
    return _core.shm_sweep()
