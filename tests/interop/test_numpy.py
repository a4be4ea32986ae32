"""NumPy's .npy and .npz files, both ways."""

import zipfile

import numpy as np
import pytest
from peers import NUMPY_DTYPES, convert, noise, one_of_each, ours, refusal, tdict, theirs
from tensordict import NonTensorData, TensorDict

ARCHIVES = [(np.savez, []), (np.savez_compressed, ["--deflate"])]


def load_npz(path):
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
    with np.load(path) as arrays:
        return dict(arrays)


def check_npy(array, version=None):
    with open("in", "wb") as file:
        np.lib.format.write_array(file, array, version)
    assert ours("in") == theirs(array)
    assert theirs(np.load(convert("in", "out.npy"), mmap_mode="r")) == theirs(array)


def laid_out(array, byte_order, order):
    return array.astype(array.dtype.newbyteorder(byte_order), order=order)


@pytest.mark.parametrize("dtype", NUMPY_DTYPES, ids=str)
@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize("order", "CF")
def test_every_dtype_and_layout_survives_both_ways(dtype, byte_order, order):
    check_npy(laid_out(noise(3, 4, 5, dtype=dtype).numpy(), byte_order, order))


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize("shape", [(), (0,), (7,), (2, 0, 3), (1,) * 16])
def test_every_version_and_rank_survives_both_ways(version, shape):
    check_npy(np.arange(np.prod(shape), dtype=np.int16).reshape(shape), version)


@pytest.mark.parametrize(("save", "options"), ARCHIVES)
def test_archives_survive_both_ways(save, options):
    arrays = {key: leaf.numpy() for key, leaf in one_of_each(NUMPY_DTYPES).items()}
    arrays |= {"a/b.é": noise().numpy(), "x.npy": np.zeros((0, 2)), "meta.json": np.arange(3)}
    arrays["large"] = laid_out(noise(700, 900).numpy(), ">", "F")
    save("in.npz", **arrays)
    assert ours("in.npz") == theirs(arrays)
    assert theirs(load_npz(convert("in.npz", "out.npz", *options))) == theirs(arrays)


@pytest.mark.parametrize("length", [5, 20_000])
def test_numpy_sees_only_the_arrays_of_a_dict_with_structure(length):
    note = NonTensorData("é'\n" * (length // 3))
    td = TensorDict({"next": {"obs": noise(2, 3)}, "note": note}, [2], names=["time"])
    td.save("in")
    assert theirs(load_npz(convert("in", "out.npz"))) == theirs({"next.obs": td["next", "obs"]})
    assert ours("out.npz") == theirs(td)
    if length > 10_000:  # NumPy refuses such a header.
        assert "out.npy: this format cannot hold" in refusal("convert", "in", "out.npy")
    else:
        assert theirs(np.load(convert("in", "out.npy"))) == theirs(td["next", "obs"])
        assert ours("out.npy") == theirs(td)


def test_more_members_than_a_plain_zip_can_count_survive_both_ways():
    arrays = {f"k{i}": np.array(i, np.int32) for i in range(66_000)}
    np.savez("in.npz", **arrays)
    assert ours("in.npz") == theirs(arrays)
    with np.load(convert("in.npz", "out.npz")) as loaded:
        assert loaded.zip.testzip() is None
        assert loaded.files == list(arrays)
        assert [loaded[f"k{i}"] for i in (0, 65_535, 65_999)] == [0, 65_535, 65_999]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_object_array_is_refused_by_name_or_skipped(save):
    save("in.npz", x=np.arange(3), odd=np.array([{}, None]))
    message = refusal("ls", "in.npz")
    assert "odd" in message and "pickle" in message
    assert ours("in.npz", "--skip-pickles") == theirs({"x": np.arange(3)})


def test_a_lone_object_array_is_refused():
    np.save("in.npy", np.array([{}, None]))
    assert "pickle" in refusal("ls", "in.npy")


@pytest.mark.parametrize("dtype", ["V3", [("a", np.longdouble)], np.longdouble], ids=str)
def test_an_array_of_another_dtype_is_refused_unless_it_is_left_out(dtype):
    np.savez("in.npz", x=np.arange(3), odd=np.zeros(2, dtype))
    message = refusal("ls", "in.npz")
    assert "odd" in message and "not supported" in message
    assert tdict("show", "in.npz", "x") == "x: int64 [3]\n  0 1 2\n"
