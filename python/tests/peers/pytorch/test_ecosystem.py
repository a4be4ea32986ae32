"""Our dicts, wherever their leaves are, in what is built on tensordict and PyTorch."""

import pytdict
import pytest
import tensordict
import torch
from pytdict.torch import LazyStackedTensorDict, TensorDict, from_tensordict, tensorclass
from pytdict.torch.nn import TensorDictModule, TensorDictSequential
from torch.utils import _pytree as pytree
from torch.utils.data import DataLoader, Dataset


@pytest.fixture(params=["heap", "shared", "directory", "file"])
def placed(request, tmp_path):
    return {
        "heap": lambda td: td,
        "shared": lambda td: td.share_memory_(),
        "directory": lambda td: td.memmap_(tmp_path / "d"),
        "file": lambda td: td.memmap_(tmp_path / "d.tdict"),
    }[request.param]


@pytest.fixture
def td(placed):
    return placed(TensorDict({"x": torch.rand(4, 3), "n": {"y": torch.rand(4, 1)}}, [4]))


def test_modules_train_on_it(td):
    linear = torch.nn.Linear(3, 1)
    net = TensorDictSequential(
        TensorDictModule(linear, ["x"], ["h"]),
        TensorDictModule(torch.mul, ["h", ("n", "y")], ["z"]),
    )
    out = net(td[1:].copy())
    out["z"].sum().backward()
    assert type(out) is TensorDict
    assert torch.allclose(linear.weight.grad[0], (td["x"] * td["n", "y"])[1:].sum(0))


def test_weights_go_from_module_to_module(placed):
    source, target, x = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2), torch.rand(3)
    weights, before = placed(TensorDict.from_module(source).data), target(x)
    with weights.to_module(target):
        assert torch.equal(target(x), source(x))
    assert type(weights) is TensorDict and torch.equal(target(x), before)


@tensorclass
class Point:
    x: torch.Tensor
    n: TensorDict


def test_a_tensorclass_wraps_it(td):
    point = Point.from_tensordict(td)
    point[0] = point[3]
    assert torch.equal(td["x"][0], td["x"][3]) and torch.stack([point, point]).n.shape == (2, 4)


def test_pytree(td):
    for source in (td, td[1]):
        doubled = pytree.tree_map(lambda leaf: leaf * 2, source)
        assert type(doubled) is TensorDict and (doubled == source * 2).all()


def test_vmap_and_grad(td):
    out = torch.vmap(lambda row: TensorDict(z=row["x"].sum() * row["n", "y"], w=row.clone()))(td)
    assert torch.allclose(out["z"], td["x"].sum(1, True) * td["n", "y"]) and (out["w"] == td).all()
    slope = torch.func.grad(lambda x: torch.stack([TensorDict(x=x * x)] * 2)[1]["x"].sum())
    assert torch.allclose(slope(td["x"].clone()), 2 * td["x"])


def step(td):
    assert isinstance(td, TensorDict) and "x" in td and ("n", "y") in td.keys(True, True)
    out = TensorDict({"sum": td["x"] + td.get(("n", "y"))}, td.batch_size)
    out["copy"] = td.select("x").clone().apply(torch.exp)
    out.update(td.exclude("x").clone())
    out[0] = out[1]
    out.add_(1)
    return torch.cat([out, out + out])[1:], sum(leaf.sum() for leaf in td.values(True, True))


def compiled(function):
    torch.compiler.reset()
    # The aot_eager of torch 2.11 refuses tensordict's MemoryMappedTensor.
    backend = "eager" if torch.__version__ < "2.12" else "aot_eager"
    return torch.compile(function, fullgraph=True, backend=backend)


def test_compile_without_a_graph_break(td):
    fast = compiled(step)
    for source in (lambda: td, lambda: td[:3]):
        (result, total), (expected, expected_total) = fast(source()), step(source())
        assert result.allclose(expected) and torch.allclose(total, expected_total)


def test_compile_reads_a_read_only_file(tmp_path):
    TensorDict(x=torch.ones(2, 3), batch_size=[2]).save(tmp_path / "a.tdict")
    total = compiled(lambda td: (td["x"] * 2 + td[0]["x"]).sum())
    assert total(TensorDict.open(tmp_path / "a.tdict")) == 18


def test_a_compiled_write_reaches_a_row_of_it(td):
    compiled(lambda row: row.zero_())(td[2])
    assert not td[2].any() and td[1].all()


@pytest.mark.parametrize("backing", ["heap", "shared", "directory"])
def test_python_objects_and_jagged_leaves(backing, tmp_path):
    layout = torch.jagged if backing != "directory" else torch.strided
    ragged = torch.nested.nested_tensor([torch.ones(1), torch.ones(3)], layout=layout)
    td = TensorDict({"x": torch.arange(2), "ragged": ragged, "object": range(5)}, [2])
    if backing != "heap":
        td.share_memory_() if backing == "shared" else td.memmap_(tmp_path / "d")
    assert td[1]["ragged"].tolist() == [1, 1, 1] and td[1]["object"] == range(5)


def theirs():
    agents = [tensordict.TensorDict({"x": torch.rand(3, n)}, [3]) for n in (1, 2)]
    td = tensordict.TensorDict(
        {"a": torch.rand(3, 2), "n": {"b": torch.arange(3)}}, [3], names=["t"]
    )
    td["agents"] = tensordict.lazy_stack(agents, 1)
    td["tag"] = "text"
    td["each"] = ["x", "y", "z"]
    return td


@pytest.mark.parametrize("convert", [from_tensordict, pytdict.from_tensordict])
def test_conversion_copies_nothing_either_way(convert):
    first = theirs()
    ours = convert(first)
    assert (ours.batch_size, ours.names, ours["tag"]) == ((3,), ["t"], "text")
    assert type(ours["agents"]) in (pytdict.LazyStackedTensorDict, LazyStackedTensorDict)
    back = ours.as_tensordict()
    assert type(back) is tensordict.TensorDict and ours.equals(first)
    assert (back.names, back["tag"], list(back["each"])) == (["t"], "text", list("xyz"))
    for leaf in lambda td: td["a"], lambda td: td["n", "b"], lambda td: td["agents"][:, 1]["x"]:
        assert leaf(back).data_ptr() == leaf(first).data_ptr()
    ours.zero_()
    assert not first["a"].any()


def test_locks_and_stacks_convert():
    ours = from_tensordict(tensordict.lazy_stack([theirs(), theirs()], 1).lock_())
    assert type(ours) is LazyStackedTensorDict and ours.stack_dim == 1 and ours.is_locked
    back = ours.as_tensordict()
    assert type(back) is tensordict.LazyStackedTensorDict and back.is_locked


def test_a_sub_dict_converts_to_a_view():
    td = TensorDict({"a": torch.ones(3)}, [3])
    td._get_sub_tensordict(slice(1, 3)).as_tensordict().zero_()
    assert td["a"].tolist() == [1, 0, 0]


class Marking(Dataset):
    """Its workers write to the dict, and hand back views of it."""

    def __init__(self, td):
        self.td = td

    def __len__(self):
        return len(self.td)

    def __getitem__(self, row):
        return self.td[row].fill_("seen", 1)


def as_it_is(row):
    return row


@pytest.mark.parametrize(
    "method, backing", [("fork", "shared"), ("fork", "directory"), ("forkserver", "shared")]
)
def test_dataloader_workers_alias_the_dict(method, backing, tmp_path):
    td = TensorDict({"id": torch.arange(6), "seen": torch.zeros(6)}, [6])
    td.share_memory_() if backing == "shared" else td.memmap_(tmp_path / "d")
    options = {"num_workers": 1, "multiprocessing_context": method, "collate_fn": as_it_is}
    for row in DataLoader(Marking(td), None, **options):
        assert type(row) is TensorDict
        row["id"].add_(10)
    assert td["seen"].all() and td["id"].tolist() == list(range(10, 16))


def test_dataloader_gathers_a_batch_with_the_library(td, monkeypatch):
    monkeypatch.setattr(TensorDict, "_index_tensordict", None)  # tensordict's way, leaf by leaf
    (batch,) = DataLoader(td, batch_sampler=[[3, 0, 3]], collate_fn=as_it_is)
    assert type(batch) is TensorDict and not batch.is_locked
    assert all(torch.equal(batch[key], td[key][[3, 0, 3]]) for key in ["x", ("n", "y")])


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("by_rows", [False, True])
def test_dataloader_collates_dicts(workers, by_rows):
    td = TensorDict({"id": torch.arange(6), "seen": torch.zeros(6)}, [6]).share_memory_()
    batches = list(DataLoader(Marking(td) if by_rows else td, 4, num_workers=workers))
    assert [batch["id"].tolist() for batch in batches] == [[0, 1, 2, 3], [4, 5]]
    assert all(type(batch) is TensorDict for batch in batches)
