"""Which copy of libtdict an extension gets, and which version."""

import ctypes
import os
import re
import shutil
from pathlib import Path

import pytdict
import pytest
from native import build, python_headers
from processes import finish, run_script, start_script
from pytdict import _core
from pytdict.extension import load_library

HERE = Path(__file__).parent


@pytest.fixture
def other_copy():
    path = Path(os.environ.get("TDICT_LIBRARY", HERE.parents[2] / "build/lib/.libs/libtdict.so"))
    if not path.exists():
        pytest.skip("it needs libtdict.so, from ./bootstrap build")
    return path.resolve()


def error_from(code, folder):
    return run_script(f"""
        import sys, pytdict
        sys.path.insert(0, {str(folder)!r})
        try:
            {code}
        except ImportError as error:
            print(error)
    """)


def test_a_binary_loads_with_pytdict_installed_elsewhere(in_c, tmp_path):
    shutil.copytree(Path(pytdict.__file__).parent, tmp_path / "pytdict")
    shutil.copy(in_c.__file__, tmp_path)
    printed = run_script(f"""
        import sys
        sys.path.insert(0, {str(tmp_path)!r})
        import pytdict, in_c
        print(in_c.last(in_c.zeros(2)))
        print(*{{line.split()[-1] for line in open("/proc/self/maps") if "pytdict/_core" in line}})
    """)
    assert printed.split() == ["0.0", str(tmp_path / "pytdict/_core.abi3.so")]


def test_a_binary_does_not_load_before_pytdict(library):
    status, _, errors = finish(start_script(f"import ctypes; ctypes.CDLL({library._name!r})"))
    assert status == 1 and "libpytdict.so.0: cannot open shared object file" in errors


def test_another_libtdict_in_the_process_is_not_used(in_c, other_copy):
    printed = run_script(f"""
        import ctypes, sys
        ctypes.CDLL({str(other_copy)!r}, ctypes.RTLD_GLOBAL)
        sys.path.insert(0, {str(Path(in_c.__file__).parent)!r})
        import pytdict, in_c
        print(in_c.last(in_c.zeros(2)))
    """)
    assert printed == "0.0\n"


@pytest.mark.parametrize("flags", [[], ["-DWITHOUT_IMPORT"]])
def test_a_module_linked_to_another_copy_is_refused(other_copy, tmp_path, flags):
    flags = [*flags, python_headers(), f"-Wl,-rpath,{other_copy.parent}"]
    build(HERE / "in_c.c", tmp_path / "in_c.so", *flags, library=other_copy)
    for call in ("in_c.last(pytdict.TensorDict())", "in_c.zeros(1)", "in_c.zeros(-1)"):
        said = error_from(f"import in_c; {call}", tmp_path)
        assert re.search(r"another copy of libtdict.*/libtdict\.so.*get_library\(\)", said)


def test_a_library_linked_to_another_copy_is_refused(other_copy, library, tmp_path):
    rpath = f"-Wl,-rpath,{other_copy.parent}"
    path = build(HERE / "for_ctypes.c", tmp_path / "other.so", rpath, library=other_copy)
    with pytest.raises(ImportError, match="another copy of libtdict"):
        load_library(path)
    with pytest.raises(ImportError, match="another copy of libtdict"):
        _core.check_library_of(ctypes.cast(ctypes.CDLL(path).scale, ctypes.c_void_p).value)
    for function in (library.scale, ctypes.CDLL(None).puts, ctypes.CFUNCTYPE(None)(print)):
        _core.check_library_of(ctypes.cast(function, ctypes.c_void_p).value)


@pytest.mark.parametrize(("change", "is_refused"), [(100, True), (1, False), (-100, False)])
def test_only_headers_of_a_later_release_are_refused(tmp_path, change, is_refused):
    header = shutil.copytree(pytdict.get_include(), tmp_path / "include") / "tdict/runtime.h"
    number = r"(?<=#define TDICT_VERSION_NUMBER )\d+"
    header.write_text(re.sub(number, lambda it: str(int(it[0]) + change), header.read_text()))
    build(HERE / "in_c.c", tmp_path / "in_c.so", python_headers(), f"-I{tmp_path}/include")
    said = error_from("import in_c; print(in_c.last(in_c.zeros(1)))", tmp_path)
    assert f"but this is {pytdict.__version__}; upgrade" in said if is_refused else said == "0.0\n"


def test_the_package_has_every_header_but_mpis():
    def names(folder):
        return {path.name for path in Path(folder, "tdict").iterdir()}

    assert names(pytdict.get_include()) == names(HERE.parents[2] / "include") - {"mpi.h"}
