"""Time a cached embedding bag on a GPU beside PyTorch, by the method of training.py."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from pytdict.torch import EmbeddingBag
from tables import duration
from training import (
    BAG_LENGTH,
    BAGS,
    CALLS,
    DIM,
    Run,
    forward_medians,
    looking_up,
    medians,
    our_bag,
    own_copy,
    require_same,
    stepping,
    their_bag,
)

ROWS, ZIPF_EXPONENT = 10_000_000, 1.05
CACHED = "fused and exclusive", "fused", "torch.optim"


def against(ours: float, theirs: float, target: float | None) -> str:
    verdict = f"{target:g}x, {'met' if theirs >= target * ours else 'MISSED'}" if target else ""
    return f"{duration(ours)} | {duration(theirs)} | {theirs / ours:.2f}x | {verdict}"


class Zipf:
    """Ids whose popularity is in no order."""

    def __init__(self, rows: int, device: str) -> None:
        ranks = torch.arange(1, rows + 1, dtype=torch.float64, device=device)
        shares = ranks**-ZIPF_EXPONENT / (ranks**-ZIPF_EXPONENT).sum()
        self.ids, self.bounds = torch.randperm(rows, device=device), shares.cumsum(0)[:-1]
        counts = (shares * 10 * rows).round().long()  # as over an epoch of ten ids for each row
        self.frequencies = torch.empty_like(counts).index_copy_(0, self.ids, counts).cpu()

    def batches(self, bags: int) -> Any:
        draws = torch.rand(CALLS, bags * BAG_LENGTH, dtype=torch.float64, device=self.ids.device)
        return self.ids[torch.searchsorted(self.bounds, draws)]


def print_cached(case: str, times: dict[str, float], target: float | None) -> None:
    floors = times["their floor"], times["our floor"]
    for name in CACHED:
        print(
            f"| {case}, {name} | {against(times[name], times['host'], target)} "
            f"| {' | '.join(map(duration, floors))} | {min(floors) / times[name]:.0%} |"
        )


def print_parts(cached: Any, zipf: Zipf, device: str) -> None:
    ids = [zipf.batches(BAGS).cpu() for _ in range(3)]
    writable = {"prepare alone, with write-back": lambda call: cached.cache.prepare(ids[0][call])}
    read_only = {
        "prepare alone": lambda call: cached.cache.prepare(ids[1][call], read_only=True),
        "forward, ids on the device": looking_up(cached, zipf.batches(BAGS), device),
    }
    resident = {"forward, no misses": looking_up(cached, ids[2][0].expand(CALLS, -1), device)}
    print("\n| where the time goes | pytdict |\n| :-- | --: |")
    for sides in (writable, read_only, resident):
        for name, seconds in medians(sides).items():
            print(f"| {name} | {duration(seconds)} |")


def compare_cached(fast: str) -> None:
    """Ids start on the host for those that have the table there, and the floors' on the GPU."""
    device, rows = "cpu" if fast == "ram" else fast, ROWS
    zipf, table = Zipf(rows, device), torch.randn(rows, DIM, device=device)
    gradient = torch.randn(BAGS, DIM, device=device)
    on_host = [own_copy(table, device="cpu", pin_memory=fast != "ram") for _ in CACHED]
    cache = {"cache_ratio": 0.01, "frequencies": zipf.frequencies, "device": fast}
    bags = {
        "their floor": their_bag(table),
        "our floor": our_bag(own_copy(table, device=fast)),
        "host": their_bag(on_host[0]["weight"].clone()),
        "fused and exclusive": our_bag(on_host[0], exclusive=True, **cache),
        "fused": our_bag(on_host[1], **cache),
        "torch.optim": EmbeddingBag.from_pretrained(
            on_host[2], freeze=False, mode="sum", sparse=True, **cache
        ),
    }

    def sides(make: Callable[[Any, Any], Run]) -> dict[str, Run]:
        ids = zipf.batches(BAGS)
        return {n: make(bag, ids if "floor" in n else ids.cpu()) for n, bag in bags.items()}

    print(
        f"\n| {rows:,} rows, 1% on {fast} | pytdict | PyTorch, table on the host | speed-up "
        "| target | PyTorch's floor | our floor | share of floor |\n| :--" + " | --:" * 7 + " |"
    )
    print_cached("training step", medians(sides(lambda bag, ids: stepping(bag, ids, gradient))), 5)
    info = bags["fused"].cache.info()
    require_same("cached step", (bag.state_dict()["weight"] for bag in bags.values()))
    forwards = sides(lambda bag, ids: looking_up(bag, ids, device))
    print_cached("forward", forward_medians("cached forward", bags.values(), forwards), None)
    print(
        f"\nIn training {info.missed_lookups / info.lookups:.1%} of lookups missed: "
        f"{info.misses // CALLS} of a step's {(info.hits + info.misses) // CALLS} distinct rows."
    )
    print_parts(bags["fused and exclusive"], zipf, device)
