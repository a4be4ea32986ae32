"""The embedding bag and the optimizer beside PyTorch.

Each time is the median over interleaved bursts of calls, with a pause after each for the other
side's threads to stop spinning. Every call has fresh ids. Every side has its own copy of the values
and is given the same batches, so in the end all must agree.
"""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import pytdict
import timing
import torch
from pytdict.torch import EmbeddingBag, Optimizer, TensorDict
from results import FLOOR, Result, Settings
from timing import OURS, Times, tdbench

ROWS, DIM, BAGS, BAG_LENGTH = 1_000_000, 128, 2048, 20
LEAVES, LEAF_ELEMENTS, LR = 100, 250_000, 0.001
WARM_CALLS, ROUNDS, BURST, PAUSE_SECONDS = 20, 8, 6, 0.05
CALLS = WARM_CALLS + ROUNDS * BURST
TARGETS = {"embedding_bag": 1.2, "embedding_bag_step": 3, "optimizer_step": 1.3}

# It is given the number of the call.
Run = Callable[[int], Any]


def finish() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def seconds(run: Run, call: int) -> float:
    finish()
    start = time.perf_counter()
    run(call)
    finish()
    return time.perf_counter() - start


def medians(sides: dict[str, Run]) -> dict[str, float]:
    """The first call of a burst wakes the threads, and does not count."""
    times: dict[str, list[float]] = {name: [] for name in sides}
    for run in sides.values():
        for call in range(WARM_CALLS):
            run(call)
    for first in range(WARM_CALLS, CALLS, BURST):
        for name, run in sides.items():
            time.sleep(PAUSE_SECONDS)
            times[name] += [seconds(run, call) for call in range(first, first + BURST)][1:]
    return {name: statistics.median(each) for name, each in times.items()}


def require_same(case: str, values: Iterable[Any], tolerance: float = 1e-3) -> None:
    """PyTorch adds a popular row's thousands of gradients one by one, and rounds each time."""
    expected, *others = (value.detach().flatten() for value in values)
    piece = 1 << (25 if expected.is_cuda else 20)  # malloc maps larger temporaries afresh
    for other in others:
        for wanted, got in zip(expected.split(piece), other.split(piece), strict=True):
            if not torch.allclose(got.to(wanted.device), wanted, 2 * tolerance, tolerance):
                sys.exit(f"{case}: the result is wrong")


def our_bag(table: Any, **options: Any) -> Any:
    return EmbeddingBag.from_pretrained(table, freeze=False, mode="sum", lr=LR, **options)


def their_bag(table: Any) -> Any:
    return torch.nn.EmbeddingBag.from_pretrained(table, freeze=False, mode="sum", sparse=True)


def own_copy(table: Any, **options: Any) -> Any:
    """In memory of the library's, as a table is that the module makes."""
    rows = TensorDict({"weight": table}, [len(table)])
    return rows.new_zeros(len(table), **options).copy_(rows)


def looking_up(bag: Any, batches: Any, device: str) -> Run:
    ids = batches.unbind()
    offsets = torch.arange(0, batches.shape[1], BAG_LENGTH, device=batches.device)
    return lambda call: bag(ids[call], offsets).to(device)


def stepping(bag: Any, batches: Any, gradient: Any) -> Run:
    look_up = looking_up(bag, batches, gradient.device)
    if isinstance(bag, EmbeddingBag) and bag.rule:
        return lambda call: look_up(call).backward(gradient)
    optimizer = torch.optim.SGD(bag.parameters(), LR)

    def step(call: int) -> None:
        look_up(call).backward(gradient)
        optimizer.step()
        optimizer.zero_grad()

    return step


def forward_medians(case: str, bags: Iterable[Any], sides: dict[str, Run]) -> dict[str, float]:
    for bag in bags:
        bag.requires_grad_(False)  # or PyTorch would prepare for a backward pass, even in no_grad
    require_same(case, (run(0) for run in sides.values()), 1e-2)
    return medians(sides)


def compare_bags() -> dict[str, Times]:
    table, gradient = torch.randn(ROWS, DIM), torch.randn(BAGS, DIM)
    batches = torch.randint(ROWS, (CALLS, BAGS * BAG_LENGTH))
    bags = {OURS: our_bag(own_copy(table)), "PyTorch": their_bag(table)}

    steps = medians({name: stepping(bag, batches, gradient) for name, bag in bags.items()})
    require_same("bag step", (bag.weight for bag in bags.values()), 1e-5)
    sides = {name: looking_up(bag, batches, "cpu") for name, bag in bags.items()}
    forwards = forward_medians("bag forward", bags.values(), sides)
    return {"embedding_bag": forwards, "embedding_bag_step": steps}


def their_adamw(start: Any, gradients: Any, clips_in_step: bool) -> tuple[Run, list[Any]]:
    parameters = [torch.nn.Parameter(leaf.clone()) for leaf in start.values()]
    for parameter, gradient in zip(parameters, gradients.values(), strict=True):
        parameter.grad = gradient.clone()
    optimizer = torch.optim.AdamW(parameters, LR, fused=True)

    def step(call: int) -> None:
        if clips_in_step:  # as a loss scale, which saves a pass
            norm = torch.nn.utils.get_total_norm([each.grad for each in parameters], foreach=True)
            optimizer.grad_scale = (norm + 1e-6).clamp(min=1)
        else:
            torch.nn.utils.clip_grad_norm_(parameters, 1, foreach=True)
        optimizer.step()

    return step, parameters


def compare_optimizers() -> dict[str, Times]:
    parameters, gradients = (
        TensorDict({f"layer{i}": torch.randn(LEAF_ELEMENTS) for i in range(LEAVES)}, []).clone()
        for _ in range(2)
    )
    (plain, first), (folded, second) = (their_adamw(parameters, gradients, n > 0) for n in (0, 1))
    optimizer = Optimizer(parameters, "adamw", lr=LR, max_norm=1)
    sides = {"PyTorch": plain, "PyTorch, grad_scale": folded}
    times = medians({OURS: lambda _: optimizer.step(gradients), **sides})
    results = (first, second, list(parameters.values()))
    require_same("AdamW", (torch.cat(leaves) for leaves in results), 1e-4)
    return {"optimizer_step": times}


def from_python(settings: Settings) -> list[Result]:
    torch.manual_seed(0)
    pytdict.set_threads(torch.get_num_threads())
    rounds: list[dict[str, Times]] = [{} for _ in range(settings.rounds)]
    for taken in rounds:
        if settings.wants("embedding_bag_step"):
            taken |= compare_bags()
        if settings.wants("optimizer_step"):
            taken |= compare_optimizers()
    results = []
    for case, sides in rounds[0].items():
        peers = {side: statistics.median(it[case][side] for it in rounds) for side in sides}
        ours = peers.pop(OURS)
        results.append(Result(case, "Python", ours, peers, {}, dict.fromkeys(peers, TARGETS[case])))
    return results


def training(settings: Settings) -> Iterator[Result]:
    for result in from_python(settings):
        in_c = timing.medians(settings.rounds, partial(tdbench, result.case, "shm"))
        result.yardsticks = {FLOOR: in_c[FLOOR]}
        yield replace(result, variant="C", ours=in_c[OURS])
        yield result
