"""Time opening, saving and LZ4 snapshots beside safetensors, a plain write, and liblz4 itself.

Both sides of a row take turns, and each figure is a median.
"""

from __future__ import annotations

import ctypes
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import safetensors.torch
from results import FLOOR, Result, Settings

LIBRARY = Path(__file__).resolve().parent.parent / "build/lib/.libs/libtdict.so"
TENSORS, TENSOR_ELEMENTS = 100, 1_250_000  # 500 MB of float32
CHUNK_BYTES = 1 << 20
LZ4F_VERSION = 100

tdict = ctypes.CDLL(str(LIBRARY))
tdict.tdict_last_error.restype = ctypes.c_char_p
lz4 = ctypes.CDLL("liblz4.so.1")
lz4.LZ4F_compressFrame.restype = lz4.LZ4F_decompress.restype = ctypes.c_size_t


class Key(ctypes.Structure):
    _fields_ = (
        ("count", ctypes.c_size_t),
        ("parts", ctypes.c_void_p),
        ("lengths", ctypes.c_void_p),
    )


def must(status: int) -> None:
    if status:
        raise RuntimeError(tdict.tdict_last_error().decode())


@contextmanager
def opened(path: Path) -> Iterator[ctypes.c_void_p]:
    td = ctypes.c_void_p()
    must(tdict.tdict_open(bytes(path), None, ctypes.byref(td)))
    yield td
    tdict.tdict_release(td)


def leaf(td: ctypes.c_void_p, name: str, elements: int) -> Any:
    part = ctypes.c_char_p(name.encode())
    array = (ctypes.c_void_p * 64)()  # room for a tdict_array, which starts with the address
    must(tdict.tdict_peek(td, Key(1, ctypes.addressof(part), None), array))
    return np.ctypeslib.as_array((ctypes.c_float * elements).from_address(array[0] or 0))


def digest(array: Any) -> int:
    """Read every byte, as cheaply as NumPy can."""
    return int(np.bitwise_xor.reduce(array.reshape(-1).view(np.uint32)))


def race(rounds: int, *runs: Callable[[], object]) -> list[float]:
    samples: list[list[float]] = [[] for _ in runs]
    for _ in range(rounds + 1):
        for run, times in zip(runs, samples, strict=True):
            start = time.perf_counter()
            run()
            times.append(time.perf_counter() - start)
    return [statistics.median(times[1:]) for times in samples]


def time_reading(what: str, path: Path, rounds: int) -> Result:
    expected = {name: (a.size, digest(a)) for name, a in safetensors.numpy.load_file(path).items()}

    def check(get: Callable[[str, int], Any]) -> None:
        if any(digest(get(name, size)) != value for name, (size, value) in expected.items()):
            raise RuntimeError(f"{path} was misread")

    def ours() -> None:
        with opened(path) as td:
            check(partial(leaf, td))

    def by_numpy() -> None:
        arrays = safetensors.numpy.load_file(path)
        check(lambda name, _: arrays[name])

    def by_torch() -> None:
        tensors = safetensors.torch.load_file(path)
        check(lambda name, _: tensors[name].numpy())

    mine, numpy_time, torch_time = race(rounds, ours, by_numpy, by_torch)
    peers = {"safetensors.numpy": numpy_time, "safetensors.torch": torch_time}
    return Result("open and read", what, mine, peers, {}, dict.fromkeys(peers, 1))


def save(td: ctypes.c_void_p, path: str) -> None:
    must(tdict.tdict_save(td, path.encode(), None))


def write_plainly(path: Path, pieces: Iterator[Any] | list[Any]) -> None:
    """Like a save, this ends by taking the place of the last round's file."""
    temporary = path.with_suffix(".temporary")
    with temporary.open("wb", buffering=0) as file:
        for piece in pieces:
            file.write(piece)
        os.fsync(file.fileno())
    temporary.replace(path)


def time_saving(
    td: ctypes.c_void_p, arrays: list[Any], scratch: Path, rounds: int
) -> Iterator[Result]:
    for ending in [".tdict", ".safetensors", ".consolidated", "/", ".tdz", ".npz"]:
        plain = partial(write_plainly, scratch / "plain", arrays)
        ours, theirs = race(rounds, partial(save, td, f"{scratch}/saved{ending}"), plain)
        yield Result("save", f"`{ending}`", ours, {}, {FLOOR: theirs}, {FLOOR: 1 / 1.2})


def address(array: Any, offset: int = 0) -> ctypes.c_void_p:
    return ctypes.c_void_p(array.ctypes.data + offset)


def compress(data: Any) -> Iterator[Any]:
    """With a snapshot's settings: independent blocks of 64 KiB, each with a checksum."""
    settings = (ctypes.c_uint * 14)(4, 1, 0, 0, 0, 0, 0, 1, 0, 1)
    frame: Any = np.empty(2 * CHUNK_BYTES, np.uint8)
    for start in range(0, data.nbytes, CHUNK_BYTES):
        sizes = [ctypes.c_size_t(n) for n in (frame.size, min(CHUNK_BYTES, data.nbytes - start))]
        yield frame[
            : lz4.LZ4F_compressFrame(
                address(frame), sizes[0], address(data, start), sizes[1], settings
            )
        ]


def expand(path: Path, size: int) -> Any:
    data: Any = np.empty(size, np.uint8)
    frames, context = np.memmap(path, mode="r"), ctypes.c_void_p()
    lz4.LZ4F_createDecompressionContext(ctypes.byref(context), LZ4F_VERSION)
    read = written = 0
    while read < frames.size:
        room, left = ctypes.c_size_t(size - written), ctypes.c_size_t(frames.size - read)
        to, source = address(data, written), address(frames, read)
        if lz4.LZ4F_decompress(context, to, ctypes.byref(room), source, ctypes.byref(left), None):
            raise RuntimeError("liblz4 could not expand its own frames")
        read, written = read + left.value, written + room.value
    lz4.LZ4F_freeDecompressionContext(context)
    return data


def time_snapshots(scratch: Path, rounds: int, threads: int) -> Iterator[Result]:
    """In memory, so that the disk does not hide the codec. The data is like a game's frames."""
    colours = np.random.default_rng(0).integers(0, 16, TENSORS * TENSOR_ELEMENTS // 4, np.uint8)
    data: Any = np.repeat(colours, 16).view(np.float32)
    np.save(scratch / "frames.npy", data)
    snapshot = scratch / "frames.lz4"

    def open_and_drop() -> None:
        with opened(snapshot):
            pass

    def compress_all(parts: list[Any]) -> None:
        list(
            pool.map(
                lambda i: write_plainly(scratch / str(i), compress(parts[i])), range(len(parts))
            )
        )

    def expand_all(parts: list[Any]) -> list[Any]:
        return list(
            pool.map(lambda i: expand(scratch / str(i), parts[i].nbytes), range(len(parts)))
        )

    with opened(scratch / "frames.npy") as td, ThreadPoolExecutor(threads) as pool:
        for count in sorted({1, threads}):
            must(tdict.tdict_set_threads(count))
            # Each of liblz4's threads has a part of the data, and a file, to itself.
            parts = np.array_split(leaf(td, "array", data.size), count)
            label, target = f"{count} thread{'s' * (count > 1)}", {"liblz4": 0.9}
            ours, theirs = race(
                rounds, partial(save, td, str(snapshot)), partial(compress_all, parts)
            )
            yield Result("save `.lz4`", label, ours, {"liblz4": theirs}, {}, target)
            ours, theirs = race(rounds, open_and_drop, partial(expand_all, parts))
            yield Result("open `.lz4`", label, ours, {"liblz4": theirs}, {}, target)
        with opened(snapshot) as expanded:
            for result in (leaf(expanded, "array", data.size), np.concatenate(expand_all(parts))):
                if not np.array_equal(result.view(np.uint32), data.view(np.uint32)):
                    raise RuntimeError("the frames came back wrong")


def files(settings: Settings) -> Iterator[Result]:
    rounds = 3 * settings.rounds  # a round is one sample
    random = np.random.default_rng(0)
    arrays = {f"layer{i}": random.random(TENSOR_ELEMENTS, np.float32) for i in range(TENSORS)}
    with tempfile.TemporaryDirectory(dir="/var/tmp", prefix="tdict-files-") as folder:
        weights = Path(folder) / "weights.safetensors"
        safetensors.numpy.save_file(arrays, weights)
        os.sync()
        yield time_reading("500 MB", weights, rounds)
        if settings.model:
            yield time_reading(settings.model.name, settings.model, rounds)
        with opened(weights) as td:
            yield from time_saving(td, list(arrays.values()), Path(folder), rounds)
    with tempfile.TemporaryDirectory(dir="/dev/shm", prefix="tdict-files-") as folder:
        yield from time_snapshots(Path(folder), rounds, tdict.tdict_threads())
