"""tdbench's cases with no tensordict: loops over a Python dict of NumPy or PyTorch arrays.

The arrays lie in the same kind of memory as the other sides' leaves.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import peer_cases
import safetensors.numpy
import torch
from peer_cases import GATHERED_ROWS, LARGE_ROWS, Backing, Work

Arrays = dict[Any, Any]


@dataclass(frozen=True)
class Library:
    array: Callable[[torch.Tensor], Any]
    zero: Callable[[Any], object]
    clone: Callable[[Any], Any]
    copy: Callable[[Any, Any], object]
    stack: Callable[..., Any]
    take: Callable[[Any, Any], Any]
    draw: Callable[[int], Any]

    def arrays(self, td: Any) -> Arrays:
        return {key: self.array(leaf) for key, leaf in td.items(True, True)}


LIBRARIES = {
    "NumPy": Library(
        array=torch.Tensor.numpy,
        zero=lambda array: array.view(np.uint8).fill(0),  # which is memset
        clone=np.ndarray.copy,
        copy=np.copyto,
        stack=np.stack,
        take=lambda array, rows: array.take(rows, 0),
        draw=partial(np.random.default_rng(0).integers, size=GATHERED_ROWS),
    ),
    "PyTorch": Library(
        array=lambda leaf: leaf.as_subclass(torch.Tensor),
        zero=torch.Tensor.zero_,
        clone=torch.Tensor.clone,
        copy=torch.Tensor.copy_,
        stack=torch.stack,
        take=lambda array, rows: array.index_select(0, rows),
        draw=partial(torch.randint, size=(GATHERED_ROWS,)),
    ),
}


def at(arrays: Arrays, index: Any) -> Arrays:
    return {key: array[index] for key, array in arrays.items()}


def same(a: Arrays, b: Arrays) -> bool:
    return a.keys() == b.keys() and all(bool((a[key] == b[key]).all()) for key in a)


def are_zeros(arrays: Arrays) -> bool:
    return not any(array.any() for array in arrays.values())


def zeroing(library: Library, arrays: Arrays) -> Work:
    def run() -> None:
        for array in arrays.values():
            library.zero(array)

    return Work(run, lambda: are_zeros(arrays))


def view_row(library: Library, backing: Backing) -> Work:
    arrays = library.arrays(peer_cases.wide(backing))
    return Work(
        lambda: {key: array[0] for key, array in arrays.items()},
        lambda: at(arrays, 0)["a"].shape == (200,),
    )


def zero_row(library: Library, backing: Backing) -> Work:
    return zeroing(library, at(library.arrays(peer_cases.wide(backing)), 0))


def narrow_and_rows(library: Library, backing: Backing) -> tuple[Arrays, list[Arrays]]:
    td, rows = peer_cases.narrow_and_zeroed_rows(backing)
    return library.arrays(td), [library.arrays(row) for row in rows]


def stack_copy(library: Library, backing: Backing) -> Work:
    arrays, rows = narrow_and_rows(library, backing)
    columns = {key: [row[key] for row in rows] for key in arrays}

    def run() -> None:
        for key, array in arrays.items():
            library.stack(columns[key], out=array)

    return Work(run, lambda: are_zeros(arrays))


def serial_update_at(library: Library, backing: Backing) -> Work:
    arrays, rows = narrow_and_rows(library, backing)

    def run() -> None:
        for position, row in enumerate(rows):
            for key, value in row.items():
                arrays[key][position] = value

    return Work(run, lambda: are_zeros(arrays))


def large_part(library: Library, backing: Backing) -> Arrays:
    return at(library.arrays(peer_cases.images(backing)), slice(LARGE_ROWS * backing.scale))


def clone_large(library: Library, backing: Backing) -> Work:
    part = large_part(library, backing)

    def run() -> Arrays:
        return {key: library.clone(array) for key, array in part.items()}

    return Work(run, lambda: same(run(), part))


def update_large(library: Library, backing: Backing) -> Work:
    part, source = large_part(library, backing), library.arrays(peer_cases.new_images(backing))

    def run() -> None:
        for key, array in part.items():
            library.copy(array, source[key])

    return Work(run, lambda: same(part, source))


def zero_large(library: Library, backing: Backing) -> Work:
    return zeroing(library, library.arrays(peer_cases.images(backing)))


def gather(library: Library, td: Any) -> Work:
    arrays, length, take = library.arrays(td), len(td), library.take

    def pick(rows: Any) -> Arrays:
        return {key: take(array, rows) for key, array in arrays.items()}

    rows = library.draw(length)
    return Work(lambda: pick(library.draw(length)), lambda: same(pick(rows), at(arrays, rows)))


def gather_small(library: Library, backing: Backing) -> Work:
    return gather(library, peer_cases.control(backing))


def gather_frames(library: Library, backing: Backing) -> Work:
    return gather(library, peer_cases.frames(backing))


def open_safetensors(backing: Backing) -> Work:
    arrays, path = LIBRARIES["NumPy"].arrays(peer_cases.many(backing)), backing.scratch / "saved"
    safetensors.numpy.save_file(arrays, path)
    load = partial(safetensors.numpy.load_file, path)
    return Work(load, lambda: same(load(), arrays))


LOOPS = [
    view_row,
    zero_row,
    stack_copy,
    serial_update_at,
    clone_large,
    update_large,
    zero_large,
    gather_small,
    gather_frames,
]
CASES: dict[tuple[str, str], Callable[[Backing], Work]] = {
    (loop.__name__, name): partial(loop, library)
    for loop in LOOPS
    for name, library in LIBRARIES.items()
} | {("open_many_native", "safetensors"): partial(open_safetensors)}
