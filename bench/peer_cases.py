"""tdbench's cases, on the same shapes, for pytorch/tensordict or anything with its API."""

from __future__ import annotations

import resource
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tensordict
import torch
from tensordict import TensorDict, TensorDictBase

LARGE_ROWS = 200
GATHERED_ROWS = 256
MANY_LEAVES = 900
CONTROL_ROWS = 1_000_000


@dataclass(frozen=True)
class Backing:
    name: str
    scratch: Path
    package: Any = tensordict
    scale: int = 1

    def hold(self, td: TensorDict) -> TensorDictBase:
        if self.name == "heap":
            return td
        return td.share_memory_() if self.name == "shm" else td.memmap_(str(self.scratch / "data"))


@dataclass(frozen=True)
class Work:
    run: Callable[[], object]
    is_right: Callable[[], bool]
    stop: Callable[[], None] = lambda: None


def noise(*shape: int) -> torch.Tensor:
    return torch.empty(shape).uniform_(1, 2)


def same(a: TensorDictBase, b: TensorDictBase) -> bool:
    return bool((a == b).all())


def a_b_done(backing: Backing, rows: int, width: int) -> TensorDict:
    done = torch.ones(rows, width, dtype=torch.bool)
    return backing.package.TensorDict(
        {"a": noise(rows, 2 * width), "b": noise(rows, width), "done": done}, [rows]
    )


def wide(backing: Backing) -> TensorDictBase:
    return backing.hold(a_b_done(backing, 1000 * backing.scale, 100))


def images(backing: Backing) -> TensorDictBase:
    """Filled only once it is held, so that it is never in memory twice."""
    rows = 1000 * backing.scale
    leaves = {key: torch.empty(rows, 3, 128, 128) for key in "abc"}
    td = backing.hold(backing.package.TensorDict(leaves, [rows]))
    for leaf in td.values():
        leaf.copy_(noise(rows, 1, 1, 1))
    return td


def new_images(backing: Backing) -> TensorDict:
    rows = LARGE_ROWS * backing.scale
    return backing.package.TensorDict({key: noise(rows, 3, 128, 128) for key in "abc"}, [rows])


def transitions(backing: Backing, rows: int = CONTROL_ROWS) -> TensorDict:
    done = torch.ones(rows, 1, dtype=torch.bool)
    after = {"obs": noise(rows, 17), "reward": noise(rows, 1), "done": done}
    return backing.package.TensorDict(
        {"obs": noise(rows, 17), "action": noise(rows, 6), "next": after}, [rows]
    )


def control(backing: Backing) -> TensorDictBase:
    return backing.hold(transitions(backing, CONTROL_ROWS * backing.scale))


def frames(backing: Backing) -> TensorDictBase:
    rows = 50_000 * backing.scale
    leaves = {
        "obs": torch.empty(rows, 4, 84, 84, dtype=torch.uint8),
        "action": torch.arange(1, rows + 1),
        "reward": noise(rows),
    }
    td = backing.hold(backing.package.TensorDict(leaves, [rows]))
    td["obs"].copy_(torch.arange(rows).remainder(255).add(1).to(torch.uint8).view(rows, 1, 1, 1))
    return td


def many(backing: Backing) -> TensorDict:
    # Sharing takes a descriptor for each leaf.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    leaves = {f"leaf{i}": noise(16) for i in range(MANY_LEAVES * backing.scale)}
    return backing.package.TensorDict(leaves, [16])


def view_row(backing: Backing) -> Work:
    td = wide(backing)
    return Work(lambda: td[0], lambda: bool(td[0]["a"].data_ptr() == td["a"].data_ptr()))


def zero_row(backing: Backing) -> Work:
    td = wide(backing)
    return Work(td[0].zero_, lambda: not td[0].any() and bool(td[1:].all()))


def narrow_and_zeroed_rows(backing: Backing) -> tuple[TensorDictBase, list[TensorDictBase]]:
    td = backing.hold(a_b_done(backing, 100 * backing.scale, 1))
    return td, [row.clone().zero_() for row in td.unbind(0)]


def stack_copy(backing: Backing) -> Work:
    td, rows = narrow_and_zeroed_rows(backing)
    stack = backing.package.lazy_stack(rows)
    return Work(lambda: td.copy_(stack), lambda: not td.any())


def serial_update_at(backing: Backing) -> Work:
    td, rows = narrow_and_zeroed_rows(backing)

    def run() -> None:
        for position, row in enumerate(rows):
            td.update_at_(row, position)

    return Work(run, lambda: not td.any())


def clone_large(backing: Backing) -> Work:
    part = images(backing)[: LARGE_ROWS * backing.scale]
    return Work(part.clone, lambda: same(part.clone(), part))


def update_large(backing: Backing) -> Work:
    td, source = images(backing), new_images(backing)
    part = td._get_sub_tensordict(slice(len(source)))
    return Work(lambda: part.update_(source), lambda: same(td[: len(source)], source))


def zero_large(backing: Backing) -> Work:
    td = images(backing)
    return Work(td.zero_, lambda: not td.any())


def gather(td: TensorDictBase) -> Work:
    def draw() -> torch.Tensor:
        return torch.randint(len(td), (GATHERED_ROWS,))

    rows = draw()
    return Work(lambda: td[draw()], lambda: same(td[rows][7], td[int(rows[7])]))


def gather_small(backing: Backing) -> Work:
    return gather(control(backing))


def gather_frames(backing: Backing) -> Work:
    return gather(frames(backing))


def share_many(backing: Backing) -> Work:
    td = many(backing)

    def run() -> TensorDictBase:
        return td.clone().share_memory_() if backing.name == "shm" else td.clone().memmap_()

    return Work(run, lambda: same(run(), td))


def open_many(backing: Backing) -> Work:
    td, path = many(backing), backing.scratch / "saved"
    td.memmap(str(path))
    return Work(
        lambda: backing.package.TensorDict.load_memmap(path),
        lambda: same(backing.package.TensorDict.load_memmap(path), td),
    )


CASES: dict[str, Callable[[Backing], Work]] = {
    "view_row": view_row,
    "zero_row": zero_row,
    "stack_copy": stack_copy,
    "serial_update_at": serial_update_at,
    "clone_large": clone_large,
    "update_large": update_large,
    "zero_large": zero_large,
    "gather_small": gather_small,
    "gather_frames": gather_frames,
    "share_many": share_many,
    "open_many": open_many,
    "open_many_native": open_many,  # the peer has no native file; its directory is the yardstick
}
