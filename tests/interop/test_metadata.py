"""Metadata, tensorclasses, unbatched tensors, sub-dicts and shards, against their makers."""

import json
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
import safetensors
import tensordict
import torch
from peers import convert, noise, ours, refusal, tdict, theirs
from safetensors.torch import load_file, save_file
from tensordict import TensorDict, UnbatchedTensor, lazy_stack, tensorclass

METADATA = {"format": "pt", "note": 'a "café"\n'}
READERS = {
    "b/": tensordict.load_memmap,
    "b.tdz": tensordict.load_memmap,
    "b.consolidated": tensordict.from_consolidated,
    "b.safetensors": tensordict.from_safetensors,
}
PATHS = [*READERS, "b.tdict", "b.lz4", "b.npz"]


@tensorclass
class Inner:
    x: torch.Tensor


@tensorclass
class Outer:
    inner: Inner
    task: str
    unset: torch.Tensor | None = None


def outer():
    return Outer(Inner(noise(2, 3), batch_size=[2]), "reach", batch_size=[2])


def metadata_of(path):
    return json.loads(tdict("ls", "--json", path))["metadata"]


def write_index(shards):
    Path("model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))


@pytest.mark.parametrize("path", [*PATHS, "b.npy"])
def test_metadata_survives_a_format_whose_own_reader_does_not_mind(path):
    tensors = {"array": noise(3)}
    save_file(tensors, "a", METADATA)
    convert(convert("a", path), "c.safetensors")
    with safetensors.safe_open("c.safetensors", "pt") as file:
        assert file.metadata() == METADATA
    if path in READERS:
        assert theirs(dict(READERS[path](path))) == theirs(tensors)
    elif ".np" in path:
        loaded = np.load(path)
        assert theirs({"array": loaded} if path == "b.npy" else dict(loaded)) == theirs(tensors)


def test_metadata_too_long_for_a_npy_header_is_refused():
    save_file({"array": noise(3)}, "a", {"long": "x" * 20000})
    assert "cannot hold" in refusal("convert", "a", "b.npy")
    assert not Path("b.npy").exists()


@pytest.mark.parametrize("path", PATHS)
def test_a_tensorclass_comes_back_from_every_format(path):
    saved = outer()
    saved.memmap("a")
    results = [tensordict.load_memmap(convert(convert("a", path), "c/"))]
    for loaded in results + ([READERS[path](path)] if path in READERS else []):
        assert (type(loaded), type(loaded.inner), loaded.unset) == (Outer, Inner, None)
        assert theirs(loaded) == theirs(saved)


@pytest.mark.parametrize(
    "write", [tensordict.to_safetensors, TensorDict.consolidate, TensorDict.memmap]
)
@pytest.mark.parametrize("stacked", [False, True])
def test_a_nested_tensorclass_is_read_from_each_writer(write, stacked):
    inner = outer().inner
    saved = TensorDict({"in": lazy_stack(list(inner)) if stacked else inner}, [2])
    write(saved, "a")
    for path, read in READERS.items():
        if not stacked or path != "b.safetensors":
            loaded = read(convert("a", path))["in"]
            assert type(loaded[0]) is Inner
            assert theirs(loaded[1]) == theirs(inner[1])


def test_a_ragged_save_keeps_the_classes():
    members = [Outer(Inner(noise(2)), "reach") for _ in range(2)]
    lazy_stack(members).memmap("a")
    loaded = tensordict.load_memmap(convert("a", "b/", "--ragged"))
    assert (type(loaded), type(loaded.inner), loaded.inner.x.shape) == (Outer, Inner, (2, 2))


@pytest.mark.parametrize("shape", [(2,), (3, 2), ()])
@pytest.mark.parametrize("path", ["b.safetensors", "b.tdict", "b.lz4", "b.npz"])
def test_an_unbatched_tensor_is_whole_in_every_row_and_goes_back(shape, path):
    table = noise(*shape)
    tensordict.to_safetensors(TensorDict({"x": noise(2), "u": UnbatchedTensor(table)}, [2]), "a")
    assert ours(convert("a", path))["u",] == theirs(table.expand(2, *shape))[()]
    back = tensordict.from_safetensors(convert(path, "c.safetensors", "-r", "1:"))
    assert (type(back["u"]), back.shape) == (UnbatchedTensor, (1,))
    assert theirs(load_file("c.safetensors")["u"]) == theirs(table)


def test_verifying_reads_an_unbatched_tensor_once():
    tensordict.to_safetensors(TensorDict({"u": UnbatchedTensor(noise(2))}, [10**15]), "a")
    assert "OK" in tdict("verify", "a")


def save_as_an_older_release(table, as_class):
    """0.10 saved an UnbatchedTensor as a dict, and 0.12 as any other leaf."""
    TensorDict({"x": noise(2), "u": {"data": table} if as_class else table}).memmap("a")
    meta = json.loads(Path("a/meta.json").read_text()) | {"shape": [2]}
    del meta["_format_version"], meta["_class"]
    if as_class:
        meta["u"]["type"] = "UnbatchedTensor"
    Path("a/meta.json").write_text(json.dumps(meta))


@pytest.mark.parametrize(("length", "as_class"), [(2, True), (3, True), (3, False)])
@pytest.mark.parametrize("zipped", [False, True])
def test_an_unbatched_tensor_in_an_older_directory_opens(length, as_class, zipped):
    table = torch.rand(length)
    save_as_an_older_release(table, as_class)
    path = shutil.make_archive("a", "zip", "a") if zipped else "a"
    back = tensordict.from_safetensors(convert(path, "b.safetensors"))[1]["u"]
    assert (type(back), back.tolist()) == (UnbatchedTensor, table.tolist())


def rewrite_consolidated(path, old, new):
    data = Path(path).read_bytes()
    (length,) = struct.unpack("<q", data[-8:])
    text = json.dumps(json.loads(data[-8 - length : -8])).replace(old, new).encode()
    Path(path).write_bytes(data[: -8 - length] + text + struct.pack("<q", len(text)))


def test_an_unbatched_tensor_in_an_older_consolidated_file_opens():
    TensorDict({"x": noise(2), "u": torch.arange(3)}).consolidate("a")
    rewrite_consolidated("a", '"batch_size": []', '"batch_size": [2]')
    back = tensordict.from_safetensors(convert("a", "b.safetensors"))[1]["u"]
    assert (type(back), back.tolist()) == (UnbatchedTensor, [0, 1, 2])


INDICES = [
    1,
    slice(1, None, 2),
    slice(-3, -1),
    (..., -1),
    (None, [0, 3, 3]),
    ([0, 1], [1, 2]),
    (range(3, 0, -1),),
    (range(0, 4, 3), slice(None)),
    torch.tensor(2),
    torch.tensor([[0], [2]]),
    torch.tensor([], dtype=torch.long),
    torch.tensor([True, False, True, False]),
    torch.arange(12).view(4, 3) % 5 == 0,
    True,
]


@pytest.mark.parametrize("index", INDICES, ids=str)
@pytest.mark.parametrize("inside", [False, True])
def test_a_saved_sub_dict_opens(index, inside):
    source = TensorDict({"x": noise(4, 3, 2), "next": {"y": noise(4, 3)}}, [4, 3])
    sub = source._get_sub_tensordict(index)
    saved = TensorDict({"sub": sub}) if inside else sub
    saved.memmap("a")
    expected = theirs(TensorDict({"sub": source[index]}) if inside else source[index])
    assert ours("a") == expected
    assert theirs(tensordict.load_memmap(convert("a", "b/"))) == expected
    assert tdict("diff", "-q", "a", "b") == ""
    assert ours(convert("b", "a/")) == expected


@pytest.mark.parametrize(
    ("index", "words"),
    [
        (None, "not an index"),
        (["tuple", [9]], "out of range"),
        (["tuple", [["list", [0, True]]]], "not an index"),
        (["tuple", [["tensor", [[0], [1, 2]], "cpu"]]], "not an index"),
        (["tuple", [["range", {"start": 0, "stop": 1, "step": 0}]]], "not an index"),
        (["tuple", [["range", {"start": 0, "stop": 2**62, "step": 1}]]], "640 MiB"),
        (["tuple", [["tensor", [[0]] * 9999, "cpu"], ["list", [0] * 9999]]], "640 MiB"),
        (["tuple", [None] * 99], "not an index"),
    ],
)
def test_a_damaged_index_is_refused(index, words):
    TensorDict({"x": noise(4, 3)}, [4, 3])._get_sub_tensordict(0).memmap("a")
    meta = json.loads(Path("a/meta.json").read_text())
    Path("a/meta.json").write_text(json.dumps(meta | {"index": index}))
    assert words in refusal("ls", "a")


def test_shards_may_be_in_folders_and_lose_no_metadata():
    tensors = {"a": noise(2), "b": noise(3), "c": noise(4)}
    shards = {"a": "one", "b": "in/deep/two", "c": "./three"}
    Path("in/deep").mkdir(parents=True)
    for (key, shard), part in zip(shards.items(), "121", strict=True):
        save_file({key: tensors[key]}, shard, {"part": part, f"of {key}": "yes"})
    index = {"weight_map": shards, "metadata": {"total_size": 36, "licence": "MIT"}}
    Path("model.safetensors.index.json").write_text(json.dumps(index))
    assert ours(".") == theirs(tensors)
    own = {f"of {key}": "yes" for key in tensors} | {"licence": "MIT"}
    assert metadata_of(convert(".", "b.tdict")) == own | {"part": "1", "in/deep/two:part": "2"}


@pytest.mark.parametrize("shard", ["in/../../one", "link/one", "in//one"])
def test_no_shard_is_outside_the_folder_of_the_index(shard, monkeypatch):
    save_file({"a": noise(2)}, "one")
    Path("model/in").mkdir(parents=True)
    monkeypatch.chdir("model")
    Path("link").symlink_to("..")
    write_index({"a": shard})
    assert "beside the index" in refusal("ls", ".")


def test_shards_cut_from_one_file_keep_its_manifest():
    saved = TensorDict({"a": outer(), "b": noise(2)}, [2])
    tensordict.to_safetensors(saved, "whole")
    with safetensors.safe_open("whole", "pt") as file:
        for name in file.keys():  # noqa: SIM118
            save_file({name: file.get_tensor(name)}, name, file.metadata())
        write_index({name: name for name in file.keys()})  # noqa: SIM118
    loaded = tensordict.load_memmap(convert("model.safetensors.index.json", "out/"))
    assert (type(loaded["a"]), theirs(loaded)) == (Outer, theirs(saved))


def spoil_safetensors(path):
    Path(path).write_bytes(Path(path).read_bytes().replace(b'"I16"', b'"F6" '))


def with_unsupported_dtype(td, form):
    """Saves `td` in "a", where its int16 leaf gets a dtype that the library lacks."""
    if form == "consolidated":
        td.consolidate("a")
        rewrite_consolidated("a", "torch.int16", "torch.bits16")
    elif form == "safetensors":
        tensordict.to_safetensors(td, "a")
        spoil_safetensors("a")
    else:
        td.memmap("a")
        for meta in Path("a").rglob("meta.json"):
            meta.write_text(meta.read_text().replace("torch.int16", "torch.bits16"))


@pytest.mark.parametrize("form", ["consolidated", "safetensors", "directory"])
@pytest.mark.parametrize("stacked", [False, True])
def test_an_unsupported_leaf_blocks_only_those_who_ask_for_it(form, stacked):
    td = TensorDict({"x": noise(2), "in": {"y": noise(2), "odd": noise(2, dtype=torch.int16)}}, [2])
    with_unsupported_dtype(lazy_stack(list(td)) if stacked else td, form)
    kept = tensordict.load_memmap(convert("a", "b/", "-k", "x", "-k", "in/y")).to_tensordict()
    assert theirs(kept) == theirs(td.exclude(("in", "odd")))
    for options in [], ["-k", "in"], ["-k", "in/y", "-k", "in"], ["-k", "in/odd"]:
        assert "dtype" in refusal("convert", "a", "c/", *options)


@pytest.mark.parametrize("path", ["one", "."])
def test_an_unsupported_tensor_of_a_model_blocks_only_those_who_ask_for_it(path):
    tensors = {"a.w": noise(2)}
    save_file(tensors | {"a.odd": noise(3, dtype=torch.int16)}, "one")
    spoil_safetensors("one")
    write_index({"a.w": "one", "a.odd": "one"})
    assert ours(path, "a.w") == theirs(tensors)
    assert "'F6' is not supported" in refusal("ls", path)
    assert "'F6' is not supported" in refusal("ls", path, "a.odd")


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_an_unsupported_ragged_leaf_blocks_only_those_who_ask_for_it(layout):
    pieces = [noise(length, dtype=torch.int16) for length in (2, 3)]
    td = TensorDict({"odd": torch.nested.nested_tensor(pieces, layout=layout), "x": noise(2)}, [2])
    with_unsupported_dtype(td, "consolidated" if layout is torch.jagged else "directory")
    assert ours("a", "x") == theirs(td.select("x"))
    assert "dtype" in refusal("ls", "a")


def test_a_pickled_field_blocks_only_those_who_ask_for_it():
    TensorDict({"in": {"x": noise(2), "odd": Path("pickled")}}, [2]).memmap("a")
    assert ("in", "x") in ours("a", "in/x")
    assert "pickle" in refusal("ls", "a", "in")
