"""Counting the pages that a call reads or writes, which shows a walk in C as well as in Python."""

import ast
import ctypes
import re
from pathlib import Path

import pytest
from processes import run_script

SIZE = 4000
PR_SET_THP_DISABLE = 41
_ANONYMOUS = re.compile(r"^\S+ rw-p 0+ 00:00 0 .*?^Referenced: +(\d+)", re.MULTILINE | re.DOTALL)


def kilobytes_touched(code, names):
    compiled = compile(code, "", "exec")
    exec(compiled, names)
    Path("/proc/self/clear_refs").write_text("1")
    exec(compiled, names)
    return sum(map(int, _ANONYMOUS.findall(Path("/proc/self/smaps").read_text())))


class _MallocInfo(ctypes.Structure):
    _fields_ = [("before", ctypes.c_int * 7), ("in_use", ctypes.c_int), ("after", ctypes.c_int * 2)]


def malloc_in_use():
    mallinfo = ctypes.CDLL(None).mallinfo
    mallinfo.restype = _MallocInfo
    return mallinfo().in_use


def dicts_of(size, package, zeros):
    make = package.TensorDict
    lazy = package.lazy_stack([make({"x": zeros(4), "n": {"x": zeros(4)}}) for _ in range(size)])
    wide = make({f"k{i}": zeros(4) for i in range(size)}, [4])
    return {
        "z": zeros(4),
        "row": make({"x": zeros(4)}),
        "lazy": lazy,
        "lazy_row": lazy._get_sub_tensordict(5),
        "wide": wide,
        "wide_row": wide._get_sub_tensordict(1),
        "nested": make({f"k{i}": {"x": zeros(4)} for i in range(size)}, [4]),
    }


def growing_calls(calls, package, zeros):
    """Those that touch half as much more of a large dict as a walk over it in C does."""
    small, large = dicts_of(8, package, zeros), dicts_of(SIZE, package, zeros)

    def growth(code):
        return kilobytes_touched(code, large) - kilobytes_touched(code, small)

    try:
        walk = growth("nested.bytes()")
    except OSError:
        walk = 0
    if walk < SIZE // 4:
        return None
    return [code for code in calls if all(growth(code) > SIZE // 8 for _ in range(3))]


def calls_that_grow(calls, set_up):
    """In a new process, since a huge page that earlier tests left in the heap counts as a whole.

    `set_up` is a line of code that defines `package` and `zeros`.
    """
    printed = run_script(f"""
        import ctypes
        ctypes.CDLL(None).prctl({PR_SET_THP_DISABLE}, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        from scaling import growing_calls
        {set_up}
        print(growing_calls({calls!r}, package, zeros))
    """)
    if (found := ast.literal_eval(printed)) is None:
        pytest.skip("this system does not say which small pages were touched")
    return found
