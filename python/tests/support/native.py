"""Building C and C++ against the installed pytdict, as its users do."""

import os
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytdict
import pytest

COMPILERS = {".c": os.environ.get("CC", "cc"), ".cpp": os.environ.get("CXX", "c++")}
STANDARDS = {".c": "-std=c11", ".cpp": "-std=c++17"}


def need_compiler(suffix):
    command = shlex.split(COMPILERS[suffix])
    if not shutil.which(command[0]):
        pytest.skip(f"it needs {command[0]}")
    return command


def python_headers():
    folder = Path(sysconfig.get_path("include"))
    if not (folder / "Python.h").exists():
        pytest.skip("it needs Python's headers")
    return f"-isystem{folder}"


def build(source, output, *flags, library=None):
    """A shared object, linked to pytdict's libtdict unless it is given another `library`."""
    suffix = Path(source).suffix
    command = [*need_compiler(suffix), STANDARDS[suffix], "-Wall", "-Wextra", "-Werror", "-shared"]
    command += ["-fPIC", *flags, f"-I{pytdict.get_include()}", "-o", output, source]
    done = subprocess.run([*command, library or pytdict.get_library()], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return Path(output)
