"""The safetensors package, both ways, and a published model."""

import json
from pathlib import Path

import huggingface_hub
import pytest
import safetensors
import torch
from peers import NUMPY_DTYPES, convert, dtypes, noise, one_of_each, ours, refusal, tdict, theirs
from safetensors.torch import load_file, save_file
from tensordict import TensorDict

DTYPES = NUMPY_DTYPES[:-1] + dtypes(
    "bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu"
)


def test_every_dtype_and_the_metadata_survive_both_ways():
    tensors = dict(one_of_each(DTYPES)) | {"a.b/é\n": noise(), "": torch.zeros(0, 2)}
    metadata = {"format": "pt", "note": 'a "café"\n'}
    save_file(tensors, "in", metadata)
    assert ours("in") == theirs(tensors)
    assert json.loads(tdict("ls", "--json", "in"))["metadata"] == metadata
    assert theirs(load_file(convert("in", "out.safetensors"))) == theirs(tensors)
    with safetensors.safe_open("out.safetensors", "pt") as file:
        assert file.metadata() == metadata


def test_float4_survives_both_ways():
    data = noise(3, 4, dtype=torch.uint8)
    save_file({"w": data.view(torch.float4_e2m1fn_x2)}, "in")
    assert json.loads(tdict("ls", "--json", "in"))["leaves"][0]["shape"] == [3, 4]
    loaded = load_file(convert(convert("in", "out.tdict"), "out.safetensors"))["w"]
    assert loaded.dtype == torch.float4_e2m1fn_x2 and loaded.view(torch.uint8).equal(data)


def test_a_file_without_tensors_survives_both_ways():
    save_file({}, "in")
    assert ours("in") == {}
    assert load_file(convert("in", "out.safetensors")) == {}


def test_nested_keys_are_joined_by_dots():
    td = TensorDict({"obs": noise(2), "next": {"done": noise(2, dtype=torch.bool)}}, [2])
    td.save("in")
    assert theirs(load_file(convert("in", "out.safetensors"))) == theirs(dict(td.flatten_keys()))


def test_a_dtype_that_the_format_lacks_is_refused():
    one_of_each([torch.complex128]).save("in")
    assert "complex128" in refusal("convert", "in", "out.safetensors")


@pytest.mark.parametrize("path", ["model", "model/model.safetensors.index.json"])
def test_a_sharded_set_loads_as_one_dict(path):
    tensors = {f"layer.{i}.weight": noise(16, 16) for i in range(7)}
    Path("model").mkdir()
    huggingface_hub.save_torch_state_dict(tensors, "model", max_shard_size=2048)
    assert len(list(Path("model").glob("*.safetensors"))) == 4
    assert ours(path) == theirs(tensors)


def test_a_published_model_equals_what_the_package_reads():
    model = "sentence-transformers/all-MiniLM-L6-v2"
    try:
        path = huggingface_hub.hf_hub_download(model, "model.safetensors")
    except Exception as error:  # Which kind depends on its HTTP client.
        pytest.skip(f"cannot fetch {model}: {error}")
    expected = theirs(load_file(path))
    assert len(expected) > 100
    assert ours(path) == ours(Path(path).parent) == expected
    assert theirs(load_file(convert(path, "out.safetensors"))) == expected
