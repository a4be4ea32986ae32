"""Describes a dict in one way, whether the tool or a Python package has read it."""

import json
import os
import subprocess
import zlib

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDict, is_tensorclass
from tensordict.utils import is_non_tensor

TOOL = os.path.abspath(os.environ.get("TDICT", "tools/tdict"))


def run(*args):
    return subprocess.run([TOOL, *map(str, args)], capture_output=True, text=True, timeout=300)


def tdict(*args):
    done = run(*args)
    assert done.returncode == 0, done.stderr
    return done.stdout


def refusal(*args):
    done = run(*args)
    assert (done.returncode, done.stdout) == (1, "")
    return done.stderr


def convert(source, target, *options):
    tdict("convert", source, target, *options)
    return target


def ours(path, *options):
    """What libtdict finds at each key: the same as theirs() of an equal dict."""
    listed = json.loads(tdict("ls", "--json", "--checksum", path, *options))
    found = {}
    for it in listed.get("nodes", []):
        found[tuple(it["key"])] = (it["batch_size"], it.get("stack_dim"), named(it.get("names")))
    for it in listed["leaves"]:
        found[tuple(it["key"])] = (it["dtype"], it["shape"], it["crc32"])
    for it in listed.get("non_tensors", []):
        batch = found[tuple(it["key"][:-1])][0]
        found[tuple(it["key"])] = it["value"] if it["per_element"] else spread(it["value"], batch)
    return found


def theirs(value, key=()):
    """Of a tensordict, or of a plain dict of tensors or arrays."""
    if isinstance(value, np.ndarray):
        data = value.astype(value.dtype.newbyteorder("<")).tobytes()
        return {key: (value.dtype.name, list(value.shape), zlib.crc32(data))}
    if isinstance(value, torch.Tensor):
        flat = torch.empty(value.numel(), dtype=value.dtype).copy_(value.reshape(-1))
        data = flat.view(torch.uint8).numpy() if value.numel() else b""
        return {key: (str(value.dtype).removeprefix("torch."), list(value.shape), zlib.crc32(data))}
    if is_non_tensor(value):
        return {key: value.tolist()}
    if is_tensorclass(value):
        return theirs(value.to_tensordict(retain_none=False), key)
    found, entries = {}, value.items()
    if not isinstance(value, dict):
        lazy = isinstance(value, LazyStackedTensorDict)
        found[key] = (list(value.batch_size), value.stack_dim if lazy else None, named(value.names))
        entries = enumerate(value.tensordicts) if lazy else entries
    for name, entry in entries:
        found |= theirs(entry, (*key, str(name)))
    return found


def named(names):
    return list(names) if any(names or []) else None


def spread(value, batch):
    return [spread(value, batch[1:])] * batch[0] if batch else value


def noise(*shape, dtype=torch.float32):
    """Random bytes, so that every bit of every element counts."""
    count = int(np.prod(shape)) * dtype.itemsize
    data = torch.randint(2 if dtype == torch.bool else 256, (count,), dtype=torch.uint8)
    return data.view(dtype).reshape(shape)


def dtypes(names):
    return [getattr(torch, name) for name in names.split()]


def one_of_each(kinds):
    return TensorDict({str(kind)[6:]: noise(3, 5, dtype=kind) for kind in kinds}, [3])


NUMPY_DTYPES = dtypes(
    "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 float32 float64 complex64 "
    "complex128"
)
