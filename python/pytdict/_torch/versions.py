"""Importing this refuses releases of PyTorch and tensordict that the layer is not written for."""

from __future__ import annotations

import importlib
import re

OLDEST_TORCH = (2, 11)
# The layer uses private names of tensordict, which any minor release may change.
TENSORDICTS = ((0, 15), (0, 16))


def _release(package: str) -> tuple[tuple[int, ...], str]:
    try:
        version = str(importlib.import_module(package).__version__)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        raise ModuleNotFoundError(
            f"pytdict.torch needs {package}: pip install 'pytdict[torch]'", name=package
        ) from None
    return tuple(map(int, re.findall(r"\d+", version)[:2])), version


def _dotted(release: tuple[int, ...]) -> str:
    return ".".join(map(str, release))


def _check() -> None:
    release, version = _release("torch")
    if release < OLDEST_TORCH:
        raise ImportError(
            f"pytdict.torch needs torch {_dotted(OLDEST_TORCH)} or newer, and this is {version}"
        )
    release, version = _release("tensordict")
    if release not in TENSORDICTS:
        raise ImportError(
            f"pytdict.torch needs tensordict {' or '.join(map(_dotted, TENSORDICTS))}, and this is "
            f"{version}: pip install 'tensordict=={_dotted(TENSORDICTS[-1])}.*'"
        )


_check()
