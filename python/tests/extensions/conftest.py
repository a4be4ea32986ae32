"""One extension of each kind. They all have the same functions."""

import ctypes
import importlib.util
import subprocess
import sys
import types
from pathlib import Path

import pytest
from native import build, python_headers
from processes import script_environment
from pytdict.extension import DictPointer, adopt, borrow, check, load_library

HERE = Path(__file__).parent


def imported(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    return tmp_path_factory.mktemp("extensions")


@pytest.fixture(scope="session")
def in_c(built):
    return imported(build(HERE / "in_c.c", built / "in_c.so", python_headers()))


@pytest.fixture(scope="session")
def in_pybind11(built):
    pybind11 = pytest.importorskip("pybind11", reason="it needs pybind11")
    flags = python_headers(), f"-isystem{pybind11.get_include()}", "-fvisibility=hidden"
    return imported(build(HERE / "in_pybind11.cpp", built / "in_pybind11.so", *flags))


@pytest.fixture(scope="session")
def in_cython(built):
    pytest.importorskip("Cython", reason="it needs Cython")
    source = built / "in_cython.c"
    command = [sys.executable, "-m", "cython", "-3", "-o", source, HERE / "in_cython.pyx"]
    subprocess.run(command, env=script_environment(), check=True)
    return imported(build(source, built / "in_cython.so", python_headers(), "-Wno-error"))


@pytest.fixture(scope="session")
def library(built):
    loaded = load_library(build(HERE / "for_ctypes.c", built / "for_ctypes.so"))
    for function in (loaded.scale, loaded.add_key, loaded.zeros, loaded.relabel):
        function.restype = check
    loaded.last.restype = ctypes.c_double
    loaded.tdict_retain.restype = DictPointer
    return loaded


@pytest.fixture(scope="session")
def by_ctypes(library):
    def lending(function, write):
        def call(td, *numbers):
            with borrow(td, write=write) as pointer:
                return function(pointer, *map(ctypes.c_float, numbers))

        return call

    def zeros(rows):
        made = DictPointer()
        library.zeros(ctypes.c_int64(rows), ctypes.byref(made))
        return adopt(made)

    return types.SimpleNamespace(
        scale=lending(library.scale, True),
        last=lending(library.last, False),
        add_key=lending(library.add_key, True),
        zeros=zeros,
        keep=lending(lambda pointer: adopt(library.tdict_retain(pointer)), False),
    )


@pytest.fixture(params=["in_c", "in_pybind11", "in_cython", "by_ctypes"])
def extension(request):
    return request.getfixturevalue(request.param)
