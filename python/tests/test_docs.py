"""Every Python example in the README and docs/ runs by itself, outside the checkout."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from launcher import SETTINGS, why_not_mpi
from native import need_compiler, python_headers

ROOT = Path(__file__).resolve().parents[2]
PAGES = {
    str(page.relative_to(ROOT).with_suffix("")): page.read_text()
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
}


def examples_in(text):
    """Each example, with the blocks of its section that have a file name."""
    for section in re.split(r"^## ", text, flags=re.M):
        files = dict(re.findall(r"^```\w+ (\S+)\n(.*?)^```", section, re.S | re.M))
        for code in re.findall(r"^```python\n(.*?)^```", section, re.S | re.M):
            yield code, files


EXAMPLES, FILES = {}, {}
for page, text in PAGES.items():
    for number, example in enumerate(examples_in(text)):
        EXAMPLES[f"{page}-{number}"], FILES[f"{page}-{number}"] = example
NEEDS = {
    "torch": "torch",
    "tensordict": "import tensordict",
    "torchrl": "torchrl",
    "stable_baselines3": "stable_baselines3|pytdict.sb3",
    "gymnasium": "gymnasium|pytdict.vector",
    "pybind11": "pybind11",
    "Cython": "Cython",
    "setuptools": "setuptools",
}


def build(files, directory):
    for name, text in files.items():
        (directory / name).write_text(text)
        need_compiler(".cpp" if name.endswith(".cpp") else ".c")
        if "pytdict.h" in text or "cimport" in text or "pybind11" in text:
            python_headers()
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for script in (name for name in files if name.endswith(".sh")):
        subprocess.run(
            ["sh", "-e", script], cwd=directory, env=os.environ | {"PATH": path}, check=True
        )


def run(code, directory):
    (directory / "example.py").write_text(code)
    command = [sys.executable, "example.py"]
    done = subprocess.run(
        command,
        cwd=directory,
        env=os.environ | SETTINGS,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("name", EXAMPLES)
def test_example_runs_and_prints_what_its_comments_say(name, tmp_path):
    sources = "".join([EXAMPLES[name], *FILES[name].values()])
    for package, sign in NEEDS.items():
        if re.search(sign, sources) and not importlib.util.find_spec(package):
            pytest.skip(f"it needs {package}")
    if "mpi4py" in EXAMPLES[name] and (reason := why_not_mpi()):
        pytest.skip(reason)
    build(FILES[name], tmp_path)
    printed = run(EXAMPLES[name], tmp_path)
    for promised in re.findall(r"print\(.*\)  # (.*)", EXAMPLES[name]):
        assert promised in printed


def test_tutorial_prints_the_same_in_python_as_in_c(tmp_path):
    from_c = re.findall(r"^```text\n(.*?)^```", PAGES["docs/start/tutorial"], re.S | re.M)[-1]
    assert run(EXAMPLES["docs/start/tutorial-0"], tmp_path) == from_c


def test_no_example_is_overlooked():
    assert set(re.findall(r"\]\((docs/.*?)\.md", PAGES["README"])) <= PAGES.keys()
    assert len(EXAMPLES) == sum(text.count("```python\n") for text in PAGES.values())
    named = [re.findall(r"^```\w+ .*?\n(.*?)^```", text, re.S | re.M) for text in PAGES.values()]
    assert set(sum(named, [])) == {text for files in FILES.values() for text in files.values()}


def test_readme_has_an_example():
    assert "from pytdict import" in EXAMPLES["README-1"]


def test_numpy_is_the_only_import(tmp_path):
    code = "import pytdict, sys; print(*sys.modules)"
    assert not {"torch", "gymnasium", "tensordict", "mpi4py"} & set(run(code, tmp_path).split())


def test_package_has_stubs_and_needs_no_json_c():
    import pytdict

    package = Path(pytdict.__file__).parent
    assert (package / "py.typed").exists() and (package / "_core.pyi").exists()
    needed = subprocess.check_output(["ldd", package / "_core.abi3.so"], text=True)
    assert "libc.so" in needed
    assert "tdict" not in needed and "mpi" not in needed
    if "json-c" in needed and not list(Path("/usr").glob("lib*/**/libjson-c.a")):
        pytest.skip("this system has no static json-c to build in")
    assert "json-c" not in needed
