"""The states in which each environment finds the global generators."""

from __future__ import annotations

import hashlib
import itertools
import multiprocessing
import random

import numpy as np
import torch

# Batches that start with no draw between them, as for training and evaluation, must differ too.
_batches = itertools.count()


class Seeds:
    """Each generator's follow from its own state here, since a program may seed only one."""

    def __init__(self, start_method: str | None) -> None:
        self.are_copies = start_method == "fork"
        self._numpy, self._torch = np.random.get_state(legacy=False), torch.get_rng_state()
        # Forked siblings, such as a collector's workers, have equal states.
        place = next(_batches), multiprocessing.current_process()._identity
        with np.printoptions(threshold=1 << 20):
            states = random.getstate(), self._numpy, self._torch.tolist()
            self._digests = [hashlib.sha256(repr((place, it)).encode()).digest() for it in states]

    def apply(self, env: int) -> None:
        if self.are_copies:
            random.seed()  # as Python does in a forked child
            np.random.set_state(self._numpy)
            torch.set_rng_state(self._torch)
            return
        of_python, of_numpy, of_torch = (
            hashlib.sha256(b"%b%d" % (digest, env)).digest() for digest in self._digests
        )
        random.seed(of_python)
        np.random.seed(np.frombuffer(of_numpy, np.uint32))
        torch.default_generator.manual_seed(int.from_bytes(of_torch[:8], "little"))
