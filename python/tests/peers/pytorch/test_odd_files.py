"""Torch dicts of float4, of NumPy's strings and records, and of archives that tensordict packs."""

import numpy as np
import pytest
import tensordict
import torch
from pytdict import ReplayBuffer
from pytdict.torch import TensorDict, lazy_stack
from torchrl import data as torchrl

pytestmark = pytest.mark.usefixtures("scratch")
BYTES = torch.arange(12, dtype=torch.uint8).reshape(3, 4)


def is_float4(td):
    return td["w"].dtype == torch.float4_e2m1fn_x2 and td["w"].view(torch.uint8).equal(BYTES)


@pytest.mark.parametrize("path", ["d", "d.tdict", "d.consolidated", "d.safetensors"])
def test_float4_is_saved_and_opened(path):
    TensorDict({"w": BYTES.view(torch.float4_e2m1fn_x2)}, [3]).save(path)
    assert is_float4(TensorDict.open(path))


def test_float4_that_tensordict_wrote_opens():
    theirs = tensordict.TensorDict({"w": BYTES.view(torch.float4_e2m1fn_x2)}, [3])
    theirs.memmap("d")
    theirs.consolidate("file")
    assert is_float4(TensorDict.open("d")) and is_float4(TensorDict.open("file"))


@pytest.mark.parametrize("compression", ["bzip2", "lzma"])
def test_a_compressed_archive_opens(compression):
    theirs = tensordict.TensorDict({"a": torch.rand(500, 9), "n": {"task": "reach"}}, [500])
    theirs.save("d.tdz", compression=compression)
    td = TensorDict.open("d.tdz")
    assert td["a"].equal(theirs["a"]) and td["n", "task"] == "reach"


def test_numpy_strings_records_and_times_open():
    dtype = [("id", "u1"), ("x", ">f4", (2,)), ("name", "U3"), ("at", "M8[s]")]
    np.savez("a.npz", rows=np.array([(1, (2, 3), "cat", 60), (4, (5, 6), "é", 120)], dtype), k="v")
    td = TensorDict.open("a.npz")
    row = td["rows"][1]
    assert td["k"] == "v" and td["rows", "id"].tolist() == [1, 4]
    assert row["x"].tolist() == [5, 6] and row["name"] == "é"
    assert row["at"] == 120 and row["at:unit"] == "datetime64[s]"


def test_a_torchrl_key_keeps_its_dot():
    buffer = torchrl.ReplayBuffer(storage=torchrl.LazyTensorStorage(4))
    buffer.extend({"cam.rgb": torch.arange(3), "cam": {"depth": torch.ones(3)}})
    buffer.dumps("checkpoint")
    rows = ReplayBuffer.load("checkpoint")[:3]
    assert rows["cam.rgb"].tolist() == [0, 1, 2] and rows["cam", "depth"].tolist() == [1, 1, 1]


@pytest.mark.parametrize("compact", [False, True])
def test_repr_escapes_control_characters(compact):
    td = TensorDict({"\x1b[2J": torch.zeros(2), "a\n": {"\r": "\a"}}, [2], names=["\b"])
    with tensordict.set_printoptions(compact=compact):
        for it in td, lazy_stack([td, td]), td._get_sub_tensordict(0):
            text = repr(it)
            assert r"'\x1b[2J'" in text and r"'a\n'" in text
            assert text.replace("\n", "").isprintable()
    assert "a\n" in td
