"""Sphinx's settings for `make reference`. It imports pytdict, and reads the docstrings."""

from typing import Any

import pytdict

project = "pytdict"
release = pytdict.__version__
extensions = ["sphinx.ext.autodoc"]
default_role = "code"
python_use_unqualified_type_names = True
smartquotes = False
autodoc_inherit_docstrings = False
autodoc_preserve_defaults = True
toc_object_entries_show_parents = "hide"
html_copy_source = html_show_copyright = False


def _skip(app: Any, what: str, name: str, member: Any, skips: bool, options: Any) -> bool:
    """What tensordict and PyTorch define is left to their own documentation."""
    module = getattr(getattr(member, "fget", member), "__module__", "pytdict")
    return skips or not str(module).startswith("pytdict")


def setup(app: Any) -> None:
    app.connect("autodoc-skip-member", _skip)
