"""Metadata, tensorclasses, unbatched tensors and saved sub-dicts, in both kinds of dict."""

import json
import pickle
from pathlib import Path

import pytdict
import pytdict.torch
import pytest
import tensordict
import torch
from tensordict import UnbatchedTensor

pytestmark = pytest.mark.usefixtures("scratch")

METADATA = {"format": "pt"}
PATHS = ["b", "b.tdz", "b.consolidated", "b.safetensors", "b.tdict", "b.lz4", "b.npz"]
Ours = pytdict.torch.TensorDict
both = pytest.mark.parametrize("cls", [pytdict.TensorDict, Ours], ids=["numpy", "torch"])


@tensordict.tensorclass
class Inner:
    x: torch.Tensor


@tensordict.tensorclass
class Outer:
    inner: Inner
    task: str


def outer():
    return Outer(Inner(torch.arange(2), batch_size=[2]), "reach", batch_size=[2])


def assert_is_outer(path):
    loaded = tensordict.load_memmap(path)
    assert (type(loaded), type(loaded.inner)) == (Outer, Inner)
    assert (loaded.inner.x.tolist(), loaded.task) == ([0, 1], "reach")


def with_unbatched():
    return Ours({"x": torch.arange(2), "in": {"u": UnbatchedTensor(torch.tensor([7, 8]))}}, [2])


@both
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("extra", [{}, {"task": "reach"}])
def test_metadata_survives_opening_and_saving(cls, path, extra):
    cls({"x": torch.zeros(2)} | extra, [2]).save("a.safetensors", metadata=METADATA)
    cls.open("a.safetensors").save(path)
    (cls.from_consolidated if "cons" in path else cls.load_memmap)(path).save("c.safetensors")
    assert cls.read_metadata("c.safetensors") == METADATA
    cls.open(path).save("c.safetensors", metadata={})
    assert cls.read_metadata("c.safetensors") == {}


@both
@pytest.mark.parametrize("extra", [{}, {"task": "reach"}])
def test_a_directory_saved_over_by_its_dict_keeps_metadata_and_mapping(cls, extra):
    cls({"x": torch.zeros(2)} | extra, [2]).save("a", metadata=METADATA)
    td = cls.load_memmap("a")
    td["y"] = torch.zeros(2)
    td.save("a", copy_existing=True).save("b.npz")
    td["x"][0] = 5
    assert cls.read_metadata("a") == cls.read_metadata("b.npz") == METADATA
    assert cls.open("a")["x"].tolist() == [5, 0]


def test_a_compressed_archive_keeps_metadata():
    Ours({"x": torch.zeros(99999)}).save("a.tdict", metadata=METADATA)
    Ours.open("a.tdict").save("b.tdz", compression="deflate")
    assert Ours.read_metadata("b.tdz") == METADATA and Path("b.tdz").stat().st_size < 9999


def test_tensordict_uses_a_consolidated_file_with_metadata_as_any_other():
    pytdict.TensorDict({"x": torch.arange(3)}).save("a.consolidated", metadata=METADATA)
    td = tensordict.from_consolidated("a.consolidated")
    for it in pickle.loads(pickle.dumps(td)), td.to("cpu"), td.clone():
        assert it["x"].tolist() == [0, 1, 2]


@both
def test_metadata_survives_consolidating(cls):
    cls({"x": torch.zeros(2)}, [2]).save("a.tdict", metadata=METADATA)
    cls.open("a.tdict").consolidate("b")
    assert cls.read_metadata("b") == METADATA


@both
@pytest.mark.parametrize("path", PATHS)
def test_a_class_survives_opening_and_saving(cls, path):
    outer().memmap("a")
    cls.open("a").save(path)
    cls.open(path).save("c")
    assert_is_outer("c")


@pytest.mark.parametrize("path", PATHS)
def test_a_tensorclass_is_saved_with_its_name(path):
    pytdict.torch.save(outer(), path)
    pytdict.TensorDict.open(path).save("c")
    assert_is_outer("c")


@both
def test_a_dict_that_has_gained_a_key_is_saved_as_a_plain_one(cls):
    outer().memmap("a")
    td = cls.open("a", "c").unlock_()
    td["more"] = torch.zeros(2)
    td.save("b")
    loaded = tensordict.load_memmap("b")
    assert (type(loaded), type(loaded["inner"])) == (tensordict.TensorDict, Inner)


@both
@pytest.mark.parametrize("path", ["b.safetensors", "b.tdict", "b.lz4", "b.npz"])
def test_an_unbatched_tensor_is_whole_in_every_row_and_goes_back(cls, path):
    with_unbatched().save(path)
    td = cls.open(path)
    assert td[1]["in", "u"].tolist() == td[[1, 0]][0]["in", "u"].tolist() == [7, 8]
    assert isinstance(td["in", "u"], UnbatchedTensor) == (cls is Ours)
    td[1:].save("c.safetensors")
    back = tensordict.from_safetensors("c.safetensors")["in", "u"]
    assert (type(back), back.tolist()) == (UnbatchedTensor, [7, 8])


@both
@pytest.mark.parametrize("path", ["b", "b.tdz", "b.consolidated"])
def test_a_format_with_no_mark_for_an_unbatched_tensor_refuses_it(cls, path):
    with_unbatched().save("a.tdict")
    with pytest.raises(RuntimeError, match="unbatched"):
        cls.open("a.tdict").save(path)
    assert not Path(path).exists()


def test_writes_to_an_unbatched_tensor_reach_its_file():
    with_unbatched().save("a.tdict")
    td = Ours.load_memmap("a.tdict")
    td["y"] = torch.zeros(2)
    td.save("a.tdict")
    td["in", "u"].add_(1)
    td.flush()
    td.save("a.tdict")
    assert Ours.open("a.tdict")["in", "u"].tolist() == [8, 9]


def test_a_read_only_unbatched_tensor_refuses_writes():
    with_unbatched().save("a.tdict")
    td = Ours.open("a.tdict")
    table = td["in", "u"]
    for view in (table, table[1:], td[0]["in", "u"]):
        with pytest.raises(RuntimeError, match="read-only"):
            view.add_(1)
    assert table.clone().add_(1).tolist() == (table + 1).tolist() == [8, 9]
    assert pickle.loads(pickle.dumps(td))["in", "u"].tolist() == [7, 8]
    td.save("b.tdict")
    assert isinstance(Ours.open("b.tdict")["in", "u"], UnbatchedTensor)


def test_an_unbatched_tensor_left_behind_by_a_move_refuses_writes():
    with_unbatched().save("a.tdict")
    source = pytdict.TensorDict.open("a.tdict").clone()
    table = Ours(source)["in", "u"]
    source.share_memory_()
    with pytest.raises(RuntimeError, match="read-only"):
        table.add_(1)


@both
@pytest.mark.parametrize("as_class", [False, True])
def test_load_memmap_finds_an_unbatched_tensor_of_an_older_release(cls, as_class):
    table = torch.arange(3)
    tensordict.TensorDict(x=torch.zeros(2), u={"data": table} if as_class else table).memmap("a")
    meta = json.loads(Path("a/meta.json").read_text()) | {"shape": [2]}
    del meta["_format_version"], meta["_class"]
    if as_class:
        meta["u"]["type"] = "UnbatchedTensor"
    Path("a/meta.json").write_text(json.dumps(meta))
    assert cls.load_memmap("a")[1]["u"].tolist() == [0, 1, 2]


@both
def test_from_consolidated_finds_an_unbatched_tensor_of_an_older_release(cls):
    tensordict.TensorDict(x=torch.zeros(2), u=torch.arange(3)).consolidate("a")
    Path("a").write_bytes(Path("a").read_bytes().replace(b'_size": []', b'_size":[2]'))
    assert cls.from_consolidated("a")[1]["u"].tolist() == [0, 1, 2]


@both
@pytest.mark.parametrize("method", ["open", "load_memmap"])
@pytest.mark.parametrize("index", [slice(1, 3), torch.tensor([3, 0])], ids=str)
def test_a_saved_sub_dict_opens_and_writes_reach_its_source(cls, method, index):
    source = tensordict.TensorDict({"in": {"x": torch.arange(4)}, "task": "reach"}, [4])
    source._get_sub_tensordict(index).memmap("a")
    td = getattr(cls, method)("a", mode="r+")
    assert td["in", "x"].tolist() == source[index]["in", "x"].tolist()
    td.set_(("in", "x"), torch.tensor([8, 9]))
    assert tensordict.load_memmap("a")["in", "x"].tolist() == [8, 9]
    td.save("b.safetensors")
    assert cls.open("b.safetensors")["in", "x"].tolist() == [8, 9]


@both
def test_a_saved_sub_dict_opens_inside_another_dict(cls):
    source = tensordict.TensorDict({"x": torch.arange(12).view(4, 3)}, [4, 3])
    tensordict.TensorDict(sub=source._get_sub_tensordict(torch.tensor([3, 0]))).memmap("a")
    td = cls.open("a", "r+")
    assert td["sub", "x"].tolist() == [[9, 10, 11], [0, 1, 2]]
    td["sub"].set_("x", torch.zeros(2, 3, dtype=torch.long))
    assert tensordict.load_memmap("a/sub/_source")["x"][:, 1].tolist() == [0, 4, 7, 0]


def test_metadata_is_written_to_the_directory_that_the_dict_is_mapped_from():
    cls = pytdict.torch.TensorDict
    td = cls(x=torch.zeros(3)).memmap_("d")
    for step in "12":
        td.save("d", metadata={"step": step})
        assert pytdict.TensorDict.read_metadata("d") == {"step": step}
    with pytest.raises(ValueError, match="not a string"):
        td.save("d", metadata={"step": 3})
    td.memmap_refresh_()
    td["x"].fill_(1)
    assert cls.load_memmap("d")["x"].all() and td.is_memmap() and td.is_locked
    cls(x=torch.zeros(3)).load_memmap_("d").save("a.safetensors")
    for path in ("d", "a.safetensors"):
        assert pytdict.TensorDict.read_metadata(path) == {"step": "2"}


@tensordict.tensorclass
class Lone:
    x: torch.Tensor


@pytest.mark.parametrize("path", ["d", "e", "a.safetensors", "a.tdz"])
def test_a_tensorclass_keeps_its_metadata(path):
    pytdict.torch.save(Lone(torch.zeros(3)), "d", metadata={"k": "v"})
    pytdict.torch.save(pytdict.torch.load("d"), path)
    assert pytdict.TensorDict.read_metadata(path) == {"k": "v"}
