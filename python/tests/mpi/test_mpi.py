"""pytdict.mpi: the cases of mpi_cases.py under mpirun, and how it loads and ends."""

import functools
import shutil
import subprocess
import textwrap
from pathlib import Path

import pytdict
import pytest
from launcher import SETTINGS, mpirun, why_not_mpi
from processes import run_script

if reason := why_not_mpi():
    pytest.skip(reason, allow_module_level=True)

import mpi_cases

PACKAGE = Path(pytdict.__file__).parent
STARTED = """
import threading, time, pytest
from mpi4py import MPI
from pytdict import TensorDict
from pytdict.mpi import Communicator
td = TensorDict({"x": 1.0})
"""


@pytest.fixture(autouse=True)
def settings(monkeypatch):
    for name, value in SETTINGS.items():
        monkeypatch.setenv(name, value)


@functools.cache
def run_cases(ranks):
    return mpirun(ranks, mpi_cases.__file__)


def run_as_one_rank(code):
    return run_script(STARTED + textwrap.dedent(code))


@pytest.mark.parametrize("name", mpi_cases.CASES)
@pytest.mark.parametrize("ranks", [4, 5])
def test_case(ranks, name):
    _, passed, errors = run_cases(ranks)
    assert name in passed.split(), errors


@pytest.mark.parametrize("ranks", [4, 5])
def test_ranks_exit_cleanly(ranks):
    status, _, errors = run_cases(ranks)
    assert status == 0, errors


def test_imports_neither_load_nor_start_mpi_early():
    printed = run_script("""
        import sys, pytdict
        print("libmpi" in open("/proc/self/maps").read())
        import pytdict.mpi
        print("libmpi" in open("/proc/self/maps").read(), "mpi4py.MPI" in sys.modules)
    """)
    assert printed.split() == ["False", "True", "False"]


def test_extension_uses_the_cores_libtdict_wherever_it_lies(scratch):
    shutil.copytree(PACKAGE, "pytdict")
    assert run_script("import pytdict.mpi; print(pytdict._mpi.__file__)").startswith(str(scratch))
    listing = subprocess.check_output(["nm", "-D", "pytdict/_mpi.abi3.so"], text=True)
    ours = [line.split()[-2:] for line in listing.splitlines() if "tdi" in line]
    assert ["U", "tdict_last_error@PYTDICT"] in ours
    assert all(kind == "U" and name.endswith("@PYTDICT") for kind, name in ours)


def test_import_says_what_to_install(scratch):
    shutil.copytree(PACKAGE, "pytdict", ignore=shutil.ignore_patterns("_mpi.*.so"))
    printed = run_script("""
        try:
            import pytdict.mpi
        except ImportError as error:
            print(error)
    """)
    assert "built without MPI" in printed and "libopenmpi-dev" in printed


def test_only_a_communicator_of_the_same_mpi_is_taken():
    run_as_one_rank("""
        with pytest.raises(TypeError, match="mpi4py communicator, not int"):
            Communicator(0)
        MPI.COMM_WORLD = MPI.COMM_SELF  # not the handle that our MPI has for it
        MPI.Get_library_version = lambda: "Other MPI 1.0, built today"
        with pytest.raises(RuntimeError, match=r"another MPI library \\(Other MPI 1.0\\)"):
            Communicator(MPI.COMM_WORLD)
    """)


def test_objects_outlive_mpi():
    run_as_one_rank("""
        comm = Communicator(MPI.COMM_WORLD)
        dropped, kept = comm.irecv_(td, tag=1), comm.irecv_(td, tag=2)
        MPI.Finalize()
        for call in (kept.wait, lambda: comm.broadcast(td), lambda: Communicator(MPI.COMM_WORLD)):
            with pytest.raises(RuntimeError, match="finalised"):
                call()
        del dropped
    """)


def test_exit_ends_a_daemon_threads_wait():
    code = textwrap.dedent("""
        def wait(request):
            try:
                request.wait()
            except RuntimeError as error:
                print(error)

        request = Communicator(MPI.COMM_WORLD).irecv_(td)
        thread = threading.Thread(target=wait, args=(request,), daemon=True)
        thread.start()
        time.sleep(0.05)
    """)
    joins_last = "import atexit; atexit.register(lambda: thread.join())"
    assert "closed" in run_script(joins_last + STARTED + code)
