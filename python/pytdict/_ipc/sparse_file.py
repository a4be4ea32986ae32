"""Shared memory for messages of any size."""

from __future__ import annotations

import os
import weakref

import numpy as np

from pytdict import _core

_REGION_BYTES = 1 << 40


class SparseFile:
    """Numbered regions of memory, each as long as is needed, which forked children share."""

    def __init__(self) -> None:
        self.fd = _core.memfd()
        weakref.finalize(self, os.close, self.fd).atexit = False

    def write(self, region: int, at: int, data: memoryview) -> int:
        """Returns where the data ends."""
        done = 0
        while done < len(data):
            done += os.pwrite(self.fd, data[done:], region * _REGION_BYTES + at + done)
        return at + done

    def read(self, region: int, at: int, size: int) -> memoryview:
        data, done = np.empty(size, np.uint8).data, 0
        while done < size:
            done += os.preadv(self.fd, [data[done:]], region * _REGION_BYTES + at + done)
        return data
