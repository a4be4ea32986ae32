"""Where an extension's build finds the headers and the library that are in this package."""

from __future__ import annotations

from pathlib import Path

from pytdict import _core


def get_include() -> str:
    """The directory that has `pytdict.h` and libtdict's headers, for a compiler's `-I`."""
    return str(Path(get_library()).with_name("include"))


def get_library() -> str:
    """The path of the shared object that holds this package's libtdict.

    Give it to the linker as an input file. What is linked records only a name, and not this path.
    So it loads wherever pytdict is installed, once pytdict has been imported.
    """
    return _core.__file__
