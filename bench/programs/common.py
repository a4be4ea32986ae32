"""What the programs of the race share: their options, and how they report."""

from __future__ import annotations

import argparse
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager

_parser = argparse.ArgumentParser()
_parser.add_argument("--side", choices=["peer", "ours", "floor"], default="ours")
_parser.add_argument("--device", default="cpu", help="where the model learns")
_parser.add_argument("--seed", type=int, default=0)
_parser.add_argument("--fraction", type=float, default=1, help="of the usual length of training")
options = _parser.parse_args()


@contextmanager
def training() -> Iterator[list[float]]:
    """Time the training loop, which appends its scores to the list, and print both."""
    scores: list[float] = []
    start = time.perf_counter()
    yield scores
    print(json.dumps({"loop": time.perf_counter() - start, "scores": scores}), flush=True)
