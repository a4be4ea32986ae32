"""Float4 is stored and moved, two values to a byte, and never converted."""

import pickle
import struct

import numpy as np
import pytest
from pytdict import TensorDict

pytestmark = pytest.mark.usefixtures("scratch")
FLOAT4 = np.dtype([("float4_e2m1fn_x2", "V1")])
BYTES = np.arange(48, 60, dtype=np.uint8).reshape(3, 4)


def sample():
    return TensorDict({"w": BYTES.copy().view(FLOAT4)}, [3])


def bytes_of(td):
    assert td["w"].dtype == td.dtype == FLOAT4
    return td["w"].view(np.uint8).tolist()


@pytest.mark.parametrize("path", ["d", "d.tdict", "d.consolidated", "d.tdz", "d.safetensors"])
def test_it_is_saved_and_opened(path):
    sample().save(path)
    assert bytes_of(TensorDict.open(path)) == BYTES.tolist()


def test_it_is_indexed_and_pickled():
    assert bytes_of(sample()[[2, 0]]) == BYTES[[2, 0]].tolist()
    assert bytes_of(pickle.loads(pickle.dumps(sample()))) == BYTES.tolist()


def test_a_safetensors_header_counts_values():
    sample().save("d.safetensors")
    with open("d.safetensors", "rb") as file:
        assert b'"dtype":"F4","shape":[3, 8]' in file.read(*struct.unpack("<Q", file.read(8)))
    with pytest.raises(RuntimeError, match="with no dims"):
        sample()[0].apply(lambda leaf: leaf[0, ...]).save("d.safetensors")


def test_it_is_not_converted():
    assert bytes_of(sample().to(FLOAT4)) == BYTES.tolist()
    with pytest.raises(TypeError, match="storage only"):
        sample().float()
    with pytest.raises(TypeError, match="storage only"):
        TensorDict({"w": BYTES}).to(FLOAT4)
    with pytest.raises(RuntimeError, match="NumPy lacks"):
        sample().save("d.npz")
