"""Pickles of torch dicts: today's, and those that earlier releases stored."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
from pytdict.torch import EmbeddingBag, LazyStackedTensorDict, TensorDict, lazy_stack

DATA = Path(__file__).parents[2] / "data"


def varied():
    """What the files in data/ hold, so it must not change."""
    members = [TensorDict({"z": torch.arange(n + 1, dtype=torch.int16)}) for n in range(2)]
    entries = {
        "obs": torch.arange(6.0).reshape(2, 3),
        "turned": torch.arange(6).reshape(3, 2).T,
        "done": torch.tensor([True, False]),
        "brain": torch.tensor([0.5, 3], dtype=torch.bfloat16),
        "eight": torch.tensor([0.5, 3]).to(torch.float8_e4m3fn),
        "empty": torch.zeros(2, 0),
        "next": {"reward": torch.tensor([0.5, -1]), "nothing": {}},
        "ragged": lazy_stack(members),
        "note": "héllo",
        "each": ["a", "bc"],
    }
    return TensorDict(entries, [2], names=["env"]).lock_()


def contents(td):
    if isinstance(td, torch.Tensor):
        return type(td), td.dtype, td.shape, td.double().tolist()
    if type(td) is LazyStackedTensorDict:
        return td.stack_dim, td.names, td.is_locked, [contents(each) for each in td.tensordicts]
    if type(td) is TensorDict:
        return (
            td.batch_size,
            td.names,
            td.is_locked,
            [(k, contents(td[k])) for k in list(td.keys())],
        )
    return list(td) if isinstance(td, list) else td


@pytest.mark.parametrize(
    "name", ["torch_v1.pickle", "torch_v2.pickle", "torch_v2_protocol_5.pickle"]
)
def test_a_stored_pickle_loads(name):
    assert contents(pickle.loads((DATA / name).read_bytes())) == contents(varied())


def test_what_the_first_release_gave_torch_save_loads():
    assert contents(torch.load(DATA / "torch_v1.pt")) == contents(varied())


def test_a_module_that_the_first_release_pickled_loads():
    bag = pickle.loads((DATA / "embedding_bag_v1.pickle").read_bytes())
    assert type(bag) is EmbeddingBag
    assert bag(torch.tensor([[0, 3]])).tolist() == [[6, 8]]


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_round_trip(protocol):
    td = varied() if protocol > 3 else varied().exclude("eight")  # beyond PyTorch's own pickles
    assert contents(pickle.loads(pickle.dumps(td, protocol))) == contents(td)


def test_torch_load_takes_its_default_settings():
    file = io.BytesIO()
    torch.save(varied(), file)
    assert contents(torch.load(io.BytesIO(file.getvalue()))) == contents(varied())


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_a_leaf_that_is_elsewhere_in_the_pickle_stays_one_tensor(protocol):
    weight = torch.nn.Parameter(torch.ones(2))
    plain = torch.ones(2)
    td = TensorDict(w=weight, a=plain, b=plain)
    td, weight, plain = pickle.loads(pickle.dumps((td, weight, plain), protocol))
    assert td["w"] is weight and weight.requires_grad and td["a"] is td["b"] is plain


@pytest.mark.parametrize("again", [copy.deepcopy, lambda td: pickle.loads(pickle.dumps(td))])
@pytest.mark.parametrize("backing", ["shared", "file", "read-only"])
def test_the_copy_is_private_and_writable(again, backing, tmp_path):
    td = TensorDict(x=torch.arange(4), batch_size=[4])
    td = td.share_memory_() if backing == "shared" else td.memmap_(tmp_path / "a.tdict")
    td = TensorDict.open(tmp_path / "a.tdict") if backing == "read-only" else td
    other = again(td)
    other["x"][0] = 9
    assert other["x"].tolist() == [9, 1, 2, 3] and td["x"][0] == 0


def test_a_row_holds_only_its_own_values():
    td = TensorDict(x=torch.zeros(100_000), batch_size=[100_000]).share_memory_()
    assert len(pickle.dumps(td[:2])) < 2000


def test_out_of_band_buffers_are_copied_on_neither_side():
    td, buffers = TensorDict(x=torch.arange(10_000)), []
    message = pickle.dumps(td, 5, buffer_callback=buffers.append)
    assert len(message) < 2000
    assert pickle.loads(message, buffers=buffers)["x"].data_ptr() == td["x"].data_ptr()
