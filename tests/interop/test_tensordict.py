"""tensordict's directories, archives, consolidated files and safetensors files, both ways."""

import shutil
import zipfile
from fractions import Fraction

import pytest
import tensordict
import torch
from peers import NUMPY_DTYPES, convert, noise, one_of_each, ours, refusal, run, tdict, theirs
from tensordict import NonTensorData, NonTensorStack, TensorDict, lazy_stack, tensorclass


@tensorclass
class Step:
    obs: torch.Tensor
    task: str
    inner: TensorDict
    unset: torch.Tensor | None = None


def nested():
    deep = TensorDict({"id": noise(4, 2, 3, dtype=torch.int16)}, [4, 2, 3])
    return TensorDict({"obs": noise(4, 3), "next": TensorDict({"deep": deep}, [4, 2])}, [4])


def odd_keys():
    keys = ["a b", "a/b", "a%20b", "100%", "x.y", "観測", "😀", "..", "tab\t", 'q"\\', "_own"]
    return TensorDict({key: {key: noise(2)} for key in keys}, [2])


def non_tensors():
    values = {"text": 'pick "up" café', "number": 2**40, "mixed": {"a": [1.5, None, True]}}
    entries = {key: NonTensorData(value, batch_size=[2]) for key, value in values.items()}
    return TensorDict({"x": noise(2)} | entries, [2])


def labels(*texts):
    return NonTensorStack(*map(NonTensorData, texts))


def label_grid(dim):
    grid = NonTensorStack(labels("a", "b", "c"), labels("d", "e", "f"), stack_dim=dim)
    return TensorDict({"x": noise(*grid.batch_size), "label": grid}, grid.batch_size)


def unlike_members():
    return lazy_stack([TensorDict({"x": noise(i + 1, 2), f"own{i}": noise(1)}) for i in range(3)])


DENSE = {
    "dtypes": lambda: one_of_each([*NUMPY_DTYPES[:-1], torch.bfloat16]),
    "nested": nested,
    "scalars": lambda: TensorDict({"lr": noise(), "w": noise(3, 7)}),
    "empty": lambda: TensorDict({"x": noise(3), "none": torch.zeros(3, 0), "bare": {}}, [3]),
    "no rows": lambda: TensorDict({"x": torch.zeros(0, 2)}, [0]),
    "names": lambda: TensorDict({"n": {"x": noise(2, 3)}}, [2, 3], names=["env", None]),
    "odd keys": odd_keys,
    "non-tensors": non_tensors,
}
CASES = DENSE | {
    "complex128": lambda: TensorDict({"z": noise(2, dtype=torch.complex128)}, [2]),
    "labels": lambda: TensorDict({"x": noise(3), "label": labels("cat", "", "犬")}, [3]),
    "lists as labels": lambda: TensorDict({"x": noise(2), "label": labels([1, 2], [3, 4])}, [2]),
    "label grid": lambda: label_grid(0),
    "label grid by columns": lambda: label_grid(1),
    "stack": lambda: lazy_stack([nested() for _ in range(12)], 1),
    "named stack": lambda: lazy_stack([nested(), nested()]).refine_names("env", "time"),
    "unlike members": unlike_members,
    "inner stack": lambda: TensorDict({"x": noise(3), "agents": unlike_members()}, [3]),
    "stack of stacks": lambda: lazy_stack([unlike_members(), unlike_members()]),
}


def zip_directory(td, path, **where):
    td.save("tree")
    shutil.move(shutil.make_archive("zipped", "zip", **where), path)


WRITERS = {
    "directory": lambda td, path: td.save(path),
    "consolidated": lambda td, path: td.consolidate(path),
    "tdz": lambda td, path: td.save(path, archive=True),
    "deflated tdz": lambda td, path: td.save(path, archive=True, compression="deflate"),
    "zipped contents": lambda td, path: zip_directory(td, path, root_dir="tree"),
    "zipped directory": lambda td, path: zip_directory(td, path, base_dir="tree"),
}
READERS = {
    "out/": TensorDict.load_memmap,
    "out.tdz": TensorDict.load_memmap,
    "out.tdz --deflate": TensorDict.load_memmap,
    "out.consolidated": TensorDict.from_consolidated,
}


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("case", CASES)
def test_what_tensordict_writes_loads_equal(case, writer):
    td = CASES[case]()
    WRITERS[writer](td, "in")
    assert ours("in") == theirs(td)


@pytest.mark.parametrize("target", READERS)
@pytest.mark.parametrize("case", CASES)
def test_what_we_write_loads_equal_in_tensordict(case, target):
    td = CASES[case]()
    td.save("in")
    path = convert("in", *target.split())
    assert theirs(READERS[target](path)) == theirs(td)
    if path.endswith(".tdz"):
        with zipfile.ZipFile(path) as archive:
            assert archive.testzip() is None


@pytest.mark.parametrize("case", DENSE)
def test_safetensors_files_keep_the_structure_both_ways(case):
    td = DENSE[case]()
    tensordict.to_safetensors(td, "in")
    assert ours(convert("in", "out.tdict")) == theirs(td)
    assert theirs(tensordict.from_safetensors(convert("in", "out.safetensors"))) == theirs(td)


def test_a_stack_in_safetensors_is_dense_from_tensordict_and_by_member_from_us():
    td = lazy_stack([nested(), nested()])
    tensordict.to_safetensors(td, "in")
    assert ours("in") == theirs(td.contiguous())
    td.save("stack")
    loaded = tensordict.from_safetensors(convert("stack", "out.safetensors"))
    assert theirs(loaded["1", "obs"]) == theirs(td[1]["obs"])


def test_complex128_is_aligned_for_pytorch_in_a_consolidated_file():
    td = TensorDict({"a": noise(1), "z": noise(2, dtype=torch.complex128), "b": noise(1)})
    td.save("in")
    assert theirs(TensorDict.from_consolidated(convert("in", "out.consolidated"))) == theirs(td)


def test_unescaped_file_names_load():
    td = TensorDict({"a b": {"100%": noise(2)}, "a%20b": {"c:d": noise(2)}}, [2])
    td.save("in", robust_key=False)
    assert ours("in") == theirs(td)


@pytest.mark.parametrize("writer", ["directory", "tdz", "consolidated"])
@pytest.mark.parametrize("inside", [False, True])
def test_a_tensorclass_loads_as_a_dict_of_its_fields(writer, inside):
    step = Step(obs=noise(4, 2), task="reach", inner=nested(), batch_size=[4])
    td = TensorDict({"step": step}, [4]) if inside else step
    WRITERS[writer](td, "in")
    assert ours("in") == theirs(td)


def ragged_members():
    return [TensorDict({"id": noise(2), "seq": noise(length, 3)}) for length in (2, 5, 1)]


@pytest.mark.parametrize(
    ("writer", "layout"),
    [("directory", torch.strided), ("tdz", torch.strided), ("consolidated", torch.jagged)],
)
def test_a_nested_tensor_loads_as_a_lazy_stack(writer, layout):
    members = ragged_members()
    seq = torch.nested.nested_tensor([it["seq"] for it in members], layout=layout)
    td = TensorDict({"id": torch.stack([it["id"] for it in members]), "seq": seq}, [3])
    WRITERS[writer](td, "in")
    assert ours("in") == theirs(lazy_stack(members))


@pytest.mark.parametrize("layout", [{"lengths": torch.tensor([1, 3])}, {"jagged_dim": 2}])
def test_a_jagged_tensor_may_have_gaps_or_another_ragged_dim(layout):
    seq = torch.nested.nested_tensor_from_jagged(noise(6, 6), torch.tensor([0, 2, 6]), **layout)
    TensorDict({"seq": seq}, [2]).consolidate("in")
    assert ours("in") == theirs(lazy_stack([TensorDict(seq=piece) for piece in seq.unbind()]))


@pytest.mark.parametrize("target", ["out/", "out.tdz"])
def test_a_ragged_stack_loads_as_nested_tensors_in_tensordict(target):
    members = ragged_members()
    lazy_stack(members).save("in")
    loaded = TensorDict.load_memmap(convert("in", target, "--ragged"))
    assert (loaded["seq"].is_nested, loaded["id"].is_nested) == (True, False)
    for key in "id", "seq":
        assert [theirs(it) for it in loaded[key].unbind(0)] == [theirs(it[key]) for it in members]


@pytest.mark.parametrize("writer", ["directory", "tdz"])
@pytest.mark.parametrize("per_element", [False, True])
def test_a_pickle_is_refused_by_name_or_skipped(writer, per_element):
    third = Fraction(1, 3)
    td = TensorDict({"x": noise(2), "n": {"y": noise(2)}}, [2])
    expected = theirs(td)
    td["n", "odd"] = labels(third, 2 * third) if per_element else NonTensorData(third)
    WRITERS[writer](td, "in")
    message = refusal("ls", "in")
    assert "n/odd" in message and "pickle" in message
    assert ours("in", "--skip-pickles") == expected
    assert run("ls", "in", "--skip-pickles").stderr == "tdict: in: leaving out the pickle 'n/odd'\n"


@pytest.mark.parametrize("zipped", [False, True])
def test_what_torch_save_writes_is_refused(zipped):
    torch.save({"x": noise(2)}, "in.pt", _use_new_zipfile_serialization=zipped)
    assert "Python pickle, which is never loaded" in refusal("ls", "in.pt", "--skip-pickles")


@pytest.mark.parametrize("method", ["bzip2", "lzma"])
def test_archives_with_other_compression_methods_open(method):
    td = nested()
    td.save("in.tdz", compression=method)
    assert theirs(TensorDict.load_memmap(convert("in.tdz", "out/"))) == theirs(td)


@pytest.mark.parametrize("case", CASES)
def test_nothing_is_lost_on_the_way_through_every_format(case):
    td = CASES[case]()
    td.save(path := "in")
    for ending in "lz4", "tdz", "consolidated", "tdict":
        path = convert(path, f"out.{ending}")
    assert theirs(TensorDict.load_memmap(convert(path, "out/"))) == theirs(td)
    assert tdict("diff", "in", "out") == ""
