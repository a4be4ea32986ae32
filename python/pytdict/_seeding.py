"""The seed of a buffer, pool or loader that is given none."""

from __future__ import annotations

import sys

import numpy as np


def default_seed(torch: bool) -> int:
    """One draw, below 2**63, from PyTorch's global generator or else NumPy's, as in a DataLoader.

    Only a draw makes two calls differ and yet repeat when the program seeds again. Only one
    generator is asked, since mixing in one that the program did not seed would spoil the repeat.
    """
    if torch:
        pytorch = sys.modules["torch"]
        return int(pytorch.empty((), dtype=pytorch.int64, device="cpu").random_())
    return int(np.random.randint(1 << 63, dtype=np.int64))
