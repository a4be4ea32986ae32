"""What a forked worker inherits, that one from a fresh interpreter would have made for itself."""

from __future__ import annotations

import random
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

# Their threads do not survive a fork, and a child that uses them hangs.
_THREADED_RUNTIMES = "jax", "tensorflow"
# An unseeded generator of NumPy's takes 128 bits from the system. No program's seed is that long.
_LONGEST_SEED = 100


def _globals_of(*kinds: type) -> Iterator[tuple[Any, Any]]:
    """Each with its module. It goes by exact types, as isinstance() would wake lazy proxies."""
    for module in tuple(sys.modules.values()):
        names = vars(module) if isinstance(module, type(sys)) else {}
        yield from ((module, it) for it in tuple(names.values()) if type(it) in kinds)


def obstacle_to_fork() -> str | None:
    for name in filter(sys.modules.get, _THREADED_RUNTIMES):
        return f"{name} has been imported"
    # Nothing tells whether such a generator was seeded. Libraries keep theirs for other ends.
    libraries = tuple(sysconfig.get_path(it) for it in ("stdlib", "purelib"))
    for module, _ in _globals_of(random.Random):
        path = vars(module).get("__file__") or ""
        if not path.startswith(libraries) and "site-packages" not in path:
            return f"{module.__name__} has a random.Random, which every worker would copy"
    return None


def unseeded_generators() -> list[Any]:
    """The bit generators behind modules' own NumPy generators."""
    found = (
        it.bit_generator if type(it) is np.random.Generator else it._bit_generator
        for _, it in _globals_of(np.random.Generator, np.random.RandomState)
        if it is not np.random.mtrand._rand
    )
    entropies = ((it, getattr(it.seed_seq, "entropy", None)) for it in found)
    return [it for it, bits in entropies if type(bits) is int and bits >> _LONGEST_SEED]


def reseed(generators: Sequence[Any]) -> None:
    for generator in generators:
        generator.state = type(generator)().state
