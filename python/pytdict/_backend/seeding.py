"""The seed of a buffer, pool or loader."""

from __future__ import annotations

import operator

import numpy as np

from pytdict._backend.arrays import Backend


def seed_for(given: int | None, backend: Backend) -> int:
    """By default one draw, below 2**63, from the backend's global generator, as in a DataLoader.

    Only a draw makes two calls differ and yet repeat when the program seeds again. Only one
    generator is asked, since mixing in one that the program did not seed would spoil the repeat.
    """
    if given is not None:
        return operator.index(given)
    if not backend.is_torch:
        return int(np.random.randint(1 << 63, dtype=np.int64))
    return int(backend.xp.empty((), dtype=backend.xp.int64, device="cpu").random_())
