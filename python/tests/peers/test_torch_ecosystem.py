"""With the tensordict package, and in PyTorch's DataLoader."""

import pytdict
import pytest
import tensordict
import torch
from pytdict.torch import LazyStackedTensorDict, TensorDict, from_tensordict
from torch.utils.data import DataLoader, Dataset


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
    assert (ours.batch_size, ours.names, ours["tag"], ours["each"]) == (
        (3,),
        ["t"],
        "text",
        list("xyz"),
    )
    assert isinstance(ours["agents"], pytdict.LazyStackedTensorDict)
    back = ours.as_tensordict()
    assert type(back) is tensordict.TensorDict and repr(back) == repr(first) == repr(ours)
    assert (back.names, back["tag"], list(back["each"])) == (["t"], "text", list("xyz"))
    for leaf in lambda td: td["a"], lambda td: td["n", "b"], lambda td: td["agents"][:, 1]["x"]:
        assert leaf(back).data_ptr() == leaf(first).data_ptr()
    ours.zero_()
    assert not first["a"].any()


def test_locks_and_stacks_convert():
    ours = from_tensordict(tensordict.lazy_stack([theirs(), theirs()], 1).lock_())
    assert isinstance(ours, LazyStackedTensorDict) and ours.stack_dim == 1 and ours.is_locked
    back = ours.as_tensordict()
    assert isinstance(back, tensordict.LazyStackedTensorDict) and back.is_locked


def test_a_sub_dict_converts_to_a_view():
    td = TensorDict({"a": torch.ones(3)}, [3])
    td._get_sub_tensordict(slice(1, 3)).as_tensordict().zero_()
    assert td["a"].tolist() == [1, 0, 0]


def test_their_dicts_serve_as_sources():
    td = TensorDict({"a": torch.zeros(3, 2)}, [3])
    source = theirs()
    td.update_(source.select("a"))
    td["inner"] = source["n"]
    td[0] = source.select("a")[2]
    assert torch.equal(td["a"], source["a"][[2, 1, 2]]) and isinstance(td["inner"], TensorDict)


def test_each_reads_the_others_directory(tmp_path):
    source = theirs().exclude("agents")
    source.memmap(tmp_path / "theirs")
    assert torch.equal(TensorDict.load_memmap(tmp_path / "theirs")["a"], source["a"])
    from_tensordict(source).memmap_(tmp_path / "ours")
    assert torch.equal(tensordict.load_memmap(tmp_path / "ours")["n", "b"], source["n", "b"])


class Marking(Dataset):
    """Its workers write to the dict, and hand back views of it."""

    def __init__(self, td):
        self.td = td

    def __len__(self):
        return len(self.td)

    def __getitem__(self, row):
        return self.td[row].fill_("seen", 1)


@pytest.mark.parametrize(
    "method, backing",
    [("fork", "shared"), ("fork", "directory"), ("spawn", "directory"), ("forkserver", "shared")],
)
def test_dataloader_workers_alias_the_dict(method, backing, tmp_path):
    td = TensorDict({"id": torch.arange(6), "seen": torch.zeros(6)}, [6])
    td.share_memory_() if backing == "shared" else td.memmap_(tmp_path / "d")
    for row in DataLoader(Marking(td), None, num_workers=1, multiprocessing_context=method):
        assert isinstance(row, TensorDict)
        row["id"].add_(10)
    assert td["seen"].all() and td["id"].tolist() == list(range(10, 16))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("by_rows", [False, True])
def test_dataloader_collates_dicts(workers, by_rows):
    td = TensorDict({"id": torch.arange(6), "seen": torch.zeros(6)}, [6]).share_memory_()
    batches = list(DataLoader(Marking(td) if by_rows else td, 4, num_workers=workers))
    assert [batch["id"].tolist() for batch in batches] == [[0, 1, 2, 3], [4, 5]]
    assert all(isinstance(batch, TensorDict) for batch in batches)
