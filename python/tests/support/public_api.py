"""Finding the public names of a pytdict module, and running the examples in their docstrings."""

import doctest
import importlib
import inspect

import numpy as np


def _is_ours(value):
    return getattr(value, "__module__", "").partition(".")[0] == "pytdict"


def public_objects(module_name):
    """The module, its classes and functions, and the methods and properties that we define."""
    module = importlib.import_module(module_name)
    found = {module_name: module}
    for name in module.__all__:
        value = vars(module).get(name)  # so without those that pytdict.torch only passes on
        if not _is_ours(value):
            continue
        found[name] = value
        for owner in filter(_is_ours, reversed(getattr(value, "__mro__", ()))):
            for key, member in vars(owner).items():
                if key[0] != "_" and (inspect.isfunction(member) or _is_wrapped_method(member)):
                    found[f"{name}.{key}"] = getattr(value, key)
    return found


def _is_wrapped_method(member):
    return isinstance(member, property | classmethod | staticmethod) or inspect.ismethod(member)


def _is_tensordicts(value):
    """Whether it only wraps a method of tensordict's, whose docstring it then has."""
    return inspect.isroutine(value) and not _is_ours(value)


def has_docstring(value):
    text = value.__doc__ or ""
    is_generated = inspect.isclass(value) and text.startswith(f"{value.__name__}(")
    return bool(text) and not is_generated


def _docstrings(module_name):
    objects = public_objects(module_name).items()
    return {it.__doc__: name for name, it in objects if it.__doc__ and not _is_tensordicts(it)}


def run_examples(module_name):
    """Print any failures, and then how many statements were run."""
    import pytdict

    docstrings = _docstrings(module_name)
    names = {"np": np, **vars(pytdict), **vars(importlib.import_module(module_name))}
    if module_name == "pytdict.torch":
        names["torch"] = importlib.import_module("torch")
        # The classes that it shares with other modules have NumPy examples, which run there.
        shared = {*_docstrings("pytdict"), names["Communicator"].__doc__}
        docstrings = {text: name for text, name in docstrings.items() if text not in shared}
    runner = doctest.DocTestRunner()
    for text, name in docstrings.items():
        runner.run(doctest.DocTestParser().get_doctest(text, names, name, None, 0))
    print(runner.tries)
