"""The same code on pytdict.torch and on tensordict."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import peer_cases
import plain_cases
import pytdict.torch
import torch
from everyday import draw_tensors
from peer_cases import Backing, Work, noise, same, transitions
from results import FLOOR, Result, Settings
from timing import BACKENDS, OURS, Times, medians, result_of, tdbench, time_case


def ten_leaves(backing: Backing) -> Any:
    return backing.hold(backing.package.TensorDict(draw_tensors(1000), [1000]))


def view_row_of_ten(backing: Backing) -> Work:
    td = ten_leaves(backing)
    return Work(lambda: td[7], lambda: td[7]["action"].data_ptr() == td["action"][7].data_ptr())


def view_row_and_read(backing: Backing) -> Work:
    """Three of ten leaves."""
    td = ten_leaves(backing)

    def run() -> tuple[Any, ...]:
        row = td[7]
        return row["observation"], row["action"], row["next", "reward"]

    return Work(run, lambda: run()[1].data_ptr() == td["action"][7].data_ptr())


def build_and_write_row(backing: Backing) -> Work:
    td, make = backing.hold(transitions(backing, 1000)), backing.package.TensorDict
    obs, action, reward, done = noise(17), noise(6), noise(1), torch.zeros(1, dtype=torch.bool)

    def run() -> None:
        after = {"obs": obs, "reward": reward, "done": done}
        td[7] = make({"obs": obs, "action": action, "next": after}, [])

    return Work(run, lambda: torch.equal(td["action"][7], action) and not td["next", "done"][7])


def gather_and_read(backing: Backing) -> Work:
    td = peer_cases.control(backing)

    def run(rows: Any = None) -> list[Any]:
        batch = td[torch.randint(len(td), (peer_cases.GATHERED_ROWS,)) if rows is None else rows]
        after = batch["next"]
        return [batch["obs"], batch["action"], after["obs"], after["reward"], after["done"]]

    rows = torch.tensor([5, 3])
    return Work(run, lambda: torch.equal(run(rows)[1], td["action"][rows]))


def lerp_weights(backing: Backing) -> Work:
    """A target network's update."""

    def weights() -> Any:
        model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(80)))
        return backing.package.TensorDict.from_module(model).detach()

    target, online = weights(), weights()
    return Work(
        lambda: target.lerp_(online, 0.005), lambda: same(target.lerp_(online, 1.0), online)
    )


def view_row_with_text(backing: Backing) -> Work:
    td = ten_leaves(backing).set("task", "reach")
    return Work(lambda: td[7], lambda: td[7]["task"] == "reach")


def write_row_with_grad(backing: Backing) -> Work:
    td, weight = transitions(backing, 1000), torch.ones((), requires_grad=True)
    row = td[0].exclude(("next", "done")).apply(lambda leaf: leaf * weight)

    def run() -> Any:
        target = td.detach()  # or the graph would grow with each write
        target[7] = row
        return target

    return Work(run, lambda: run()["obs"].requires_grad and torch.equal(td["obs"][7], row["obs"]))


def apply_in_place(backing: Backing) -> Work:
    td = transitions(backing, 64).exclude(("next", "done"))
    return Work(lambda: td.apply_(torch.neg), lambda: not td.apply_(torch.zeros_like).any())


# tensordict's own method does the work in these.
INHERITED = (view_row_with_text, write_row_with_grad, apply_in_place)
CASES = peer_cases.CASES | {
    case.__name__: case
    for case in (
        view_row_of_ten,
        view_row_and_read,
        build_and_write_row,
        gather_and_read,
        lerp_weights,
        *INHERITED,
    )
}
# The speed-up that each case is to reach, if it has a target.
TARGETS: dict[str, float | None] = {
    "view_row": 10,
    "view_row_of_ten": 10,
    "view_row_and_read": 4,
    "build_and_write_row": 5,
    "gather_and_read": 5,
    "stack_copy": 50,
    "share_many": 10,
    "lerp_weights": 1,
    "zero_row": None,
    "serial_update_at": None,
    "clone_large": None,
    "update_large": None,
    "zero_large": None,
    "gather_frames": None,
    "open_many": None,
    **{case.__name__: None for case in INHERITED},
}
ON_THE_HEAP = {case.__name__ for case in (lerp_weights, *INHERITED)}
HAVE_FLOORS = {"clone_large", "update_large", "zero_large", "gather_frames"}


def race(case: str, make: Callable[[Backing], Work], backend: str, rounds: int) -> Result:
    peers = {"tensordict": make}
    peers |= {peer: loop for (name, peer), loop in plain_cases.CASES.items() if name == case}

    def time_round() -> Times:
        times = {OURS: time_case(make, backend, package=pytdict.torch)}
        times |= {peer: time_case(rival, backend) for peer, rival in peers.items()}
        return times | ({FLOOR: tdbench(case, backend)[FLOOR]} if case in HAVE_FLOORS else {})

    targets = {"tensordict": least} if (least := TARGETS[case]) else {}
    return result_of(case, backend, medians(rounds, time_round), list(peers), targets)


def python(settings: Settings) -> Iterator[Result]:
    pytdict.set_threads(torch.get_num_threads())
    for case in filter(settings.wants, TARGETS):
        for backend in ["heap"] if case in ON_THE_HEAP else BACKENDS:
            yield race(case, CASES[case], backend, settings.rounds)
