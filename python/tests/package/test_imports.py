"""The package's modules import one another in one direction only."""

import ast
import graphlib
from pathlib import Path

import pytdict
import pytest

ROOT = Path(pytdict.__file__).parent
# Each imports only from those before it. The public modules come last.
LAYERS = """
    _errors _core _mpi _stored_names _base _device _backend _dict _torch _interop _ipc _replay
    _distributed _train _vector _sb3 _torchrl
"""


def module_name(path):
    parts = path.relative_to(ROOT.parent).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


SOURCES = {module_name(path): path for path in ROOT.rglob("*.py")}
MODULES = {*SOURCES, "pytdict._core", "pytdict._mpi"}


def imported_names(path):
    """Dotted, from anywhere in the file: functions and `if TYPE_CHECKING` count too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            yield from (it.value for it in node.args if isinstance(it, ast.Constant))


def imported_modules(path):
    names = (name if name in MODULES else name.rpartition(".")[0] for name in imported_names(path))
    return MODULES.intersection(names)


GRAPH = {name: imported_modules(path) for name, path in SOURCES.items()}


def layer_of(module):
    top = f"{module}.".split(".")[1]
    layers = LAYERS.split()
    return layers.index(top) if top.startswith("_") else len(layers)


def test_no_import_leads_in_a_circle():
    assert "pytdict._torch.handles" in GRAPH["pytdict._interop.convert"]  # from in a function
    try:
        graphlib.TopologicalSorter(GRAPH).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])))


def test_a_package_imports_only_from_those_below_it():
    pairs = ((module, other) for module, others in GRAPH.items() for other in others)
    assert [pair for pair in pairs if layer_of(pair[0]) < layer_of(pair[1])] == []


def test_only_one_package_imports_tensordicts_private_names():
    users = {
        module.rpartition(".")[0]
        for module, path in SOURCES.items()
        if any(name.startswith("tensordict.") and "._" in name for name in imported_names(path))
    }
    assert users == {"pytdict._torch.private_api"}


def test_the_numpy_dict_is_one_class():
    assert pytdict.TensorDictBase.__mro__[1:] == (pytdict._core.Dict, object)
