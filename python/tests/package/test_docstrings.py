"""Every public name has a docstring, and the examples in them give what they show."""

import importlib.util

import pytest
from launcher import SETTINGS, why_not_mpi
from processes import run_script
from public_api import has_docstring, public_objects

NEEDS = {
    "pytdict": "numpy",
    "pytdict.extension": "numpy",
    "pytdict.memory": "numpy",
    "pytdict.mpi": "mpi4py",
    "pytdict.sb3": "stable_baselines3",
    "pytdict.torch": "tensordict",
    "pytdict.torchrl": "torchrl",
    "pytdict.vector": "gymnasium",
}


@pytest.fixture(params=NEEDS)
def module(request):
    if request.param == "pytdict.mpi" and (reason := why_not_mpi()):
        pytest.skip(reason)
    if not importlib.util.find_spec(NEEDS[request.param]):
        pytest.skip(f"it needs {NEEDS[request.param]}")
    return request.param


def test_every_public_name_has_a_docstring(module):
    found = public_objects(module)
    assert len(found) > 5
    assert [name for name, value in found.items() if not has_docstring(value)] == []


def test_the_examples_run(module, scratch, monkeypatch):
    for name, value in SETTINGS.items():
        monkeypatch.setenv(name, value)
    # In a process of its own, since one example starts MPI.
    printed = run_script(f"import public_api; public_api.run_examples({module!r})")
    assert printed.strip().isdigit(), printed
    assert int(printed) > 0
