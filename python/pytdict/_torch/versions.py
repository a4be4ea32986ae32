"""Importing this refuses releases of PyTorch and tensordict that the layer is not written for."""

from __future__ import annotations

import importlib
import re

OLDEST_TORCH = (2, 11)
# The layer uses private names of tensordict, which any minor release may change.
TENSORDICTS = ((0, 15), (0, 16))


def _release(module: str, package: str) -> tuple[tuple[int, ...], str]:
    try:
        version = str(importlib.import_module(package).__version__)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        extra = module.removeprefix("pytdict.")
        raise ModuleNotFoundError(
            f"{module} needs {package}: pip install 'pytdict[{extra}]'", name=package
        ) from None
    return tuple(map(int, re.findall(r"\d+", version)[:2])), version


def _dotted(release: tuple[int, ...]) -> str:
    return ".".join(map(str, release))


def require(module: str, package: str, releases: tuple[tuple[int, int], ...]) -> None:
    release, version = _release(module, package)
    if release not in releases:
        raise ImportError(
            f"{module} needs {package} {' or '.join(map(_dotted, releases))}, and this is "
            f"{version}: pip install '{package}=={_dotted(releases[-1])}.*'"
        )


def _check() -> None:
    release, version = _release("pytdict.torch", "torch")
    if release < OLDEST_TORCH:
        raise ImportError(
            f"pytdict.torch needs torch {_dotted(OLDEST_TORCH)} or newer, and this is {version}"
        )
    require("pytdict.torch", "tensordict", TENSORDICTS)


_check()
