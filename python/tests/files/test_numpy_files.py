"""The .npy and .npz files that NumPy writes open with the values that np.load() gives."""

import io
import itertools
import pickle
import struct
import zipfile

import numpy as np
import pytest
from pytdict import TensorDict

pytestmark = pytest.mark.usefixtures("scratch")
METHODS = [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]
FORMATS = ["d", "d.tdict", "d.consolidated", "d.tdz", "d.safetensors", "d.npz", "d.lz4"]
WORDS = ["", "cat", "é日本🙂", 'a\0"\\\n', " x "]
POINT = [("x", "<f4"), ("y", ">i2", (2,)), ("tag", "S9")]
DTYPES = {
    "unicode": "<U7",
    "big-endian unicode": ">U7",
    "bytes": "S16",
    "datetime": "<M8[ns]",
    "big-endian datetime": ">M8[D]",
    "timedelta": "<m8[15m]",
    "packed": [("a", "u1"), ("b", "<f8"), ("c", "<c8"), ("d", "?"), ("e", "<f2")],
    "aligned": np.dtype([("a", "u1"), ("b", "<f8"), ("c", "<c16"), ("d", "<i2")], align=True),
    "big-endian": [("a", ">i4"), ("b", ">c8"), ("c", "<i4")],
    "nested": [("id", "<i8"), ("at", POINT), ("path", POINT, (2, 3))],
    "sub-arrays": [("m", "<f4", (2, 3)), ("n", ("<i4", (2,)), (3,)), ("none", "<i8", (0,))],
    "offsets": {"names": ["a", "b"], "formats": ["<i4", "<i2"], "offsets": [4, 10], "itemsize": 20},
    "titles": [(("A title, 'quoted'", "a"), "<i4"), ((7, "b"), "<i4")],
    "strings and times": [("s", "<U7"), ("t", "<M8[s]"), ("ss", ">U6", (2,)), ("dt", ">m8[us]")],
    "Latin-1 names": [("é", "u1"), ("it's", "u1"), ("\"'\\\n\t\x00\x85", "u1"), ("|O", "u1")],
    "Unicode names": [("日本", "u1"), ("é\u2028\U000e0001", "u1")],
    "no fields": [],
}


def fill(array, seed=0):
    if array.dtype.names is not None:
        for i, name in enumerate(array.dtype.names):
            fill(array[name], seed + i + 1)
    elif array.dtype.kind in "US":
        words = [it.encode() for it in WORDS] if array.dtype.kind == "S" else WORDS
        fitting = [it for it in words if len(it) <= array.dtype.itemsize]
        array[...] = np.resize(np.roll(fitting, seed), array.shape)
    else:
        array[...] = np.random.default_rng(seed).integers(0, 100, array.shape).astype(array.dtype)
    return array


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def write_zip(members, method=zipfile.ZIP_STORED, mode="w"):
    with zipfile.ZipFile("a.npz", mode, method) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return "a.npz"


def opened(path, *args, **options):
    try:
        return TensorDict.open(path, *args, **options)
    except RuntimeError as error:
        if "which this build lacks" in str(error):
            pytest.skip(str(error))
        raise


def check(td, key, array):
    if array.dtype.names is not None:
        times = [f"{it}:unit" for it in array.dtype.names if array[it].dtype.kind in "Mm"]
        assert td[key].batch_size == array.shape
        assert set(td[key].keys()) == {*array.dtype.names, *times}
        for name in array.dtype.names:
            check(td[key], name, array[name])
    elif array.dtype.kind in "US":
        is_encoded = array.dtype.kind == "S" and array.size
        assert td[key] == (np.char.decode(array) if is_encoded else array).tolist()
    else:
        leaf = td[key].view(td[f"{key}:unit"]) if array.dtype.kind in "Mm" else td[key]
        assert td[key].flags.aligned and td[key].dtype.kind not in "Mm"
        np.testing.assert_array_equal(
            leaf, array.astype(array.dtype.newbyteorder("=")), strict=True
        )


@pytest.mark.filterwarnings("ignore:Stored array in format")
@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
@pytest.mark.parametrize("method", [None, *METHODS])
def test_arrays_have_the_values_that_numpy_loads(dtype, method):
    for shape, order in itertools.product([(), (1,), (5,), (3, 4), (0,), (2, 0, 3)], "CF"):
        data = npy(fill(np.zeros(shape, dtype, order))) + b"trailing" * (order == "F")
        if method is None:
            with open("a.npy", "wb") as file:
                file.write(data)
            check(opened("a.npy"), "array", np.load("a.npy"))
        else:
            with np.load(write_zip({"odd.npy": data}, method)) as theirs:
                check(opened("a.npz", verify=True), "odd", theirs["odd"])


@pytest.mark.parametrize("path", FORMATS)
def test_what_was_opened_is_saved_in_any_format(path):
    arrays = {
        name: fill(np.zeros(shape, DTYPES[dtype]))
        for name, shape, dtype in [
            ("word", (), "unicode"),
            ("words", (5,), "unicode"),
            ("grid", (2, 3), "bytes"),
            ("when", (4,), "datetime"),
            ("rows", (4,), "strings and times"),
            ("tree", (2, 2), "nested"),
        ]
    }
    np.savez("a.npz", **arrays)
    TensorDict.open("a.npz").save(path)
    for name, array in arrays.items():
        check(TensorDict.open(path), name, array)


def test_strings_and_records_are_indexed_with_the_rows():
    rows = fill(np.zeros(5, DTYPES["strings and times"]))
    np.savez("a.npz", rows=rows, words=WORDS, x=np.arange(5))
    td = TensorDict.open("a.npz").copy()
    td.batch_size = [5]
    assert td[2]["words"] == WORDS[2]
    check(td[[4, 1]], "rows", rows[[4, 1]])
    check(td[1:3].clone(), "words", np.array(WORDS[1:3]))


def test_not_a_time_is_the_lowest_integer():
    np.savez("a.npz", t=np.array(["NaT", "1970-01-03"], "M8[D]"), bare=np.array([3], "m8"))
    td = TensorDict.open("a.npz")
    assert td["t"].tolist() == [-(2**63), 2] and td["t:unit"] == "datetime64[D]"
    assert td["bare"].tolist() == [3] and td["bare:unit"] == "timedelta64"
    assert TensorDict.open("a.npz", keys=["t:unit"]).to_dict() == {"t:unit": "datetime64[D]"}


def test_a_unit_takes_the_place_of_no_array():
    np.savez("a.npz", **{"t": np.zeros(1, "M8[s]"), "t:unit": np.zeros(1)})
    with pytest.raises(RuntimeError, match="occurs twice"):
        TensorDict.open("a.npz")


def test_aligned_fields_are_written_in_place_and_others_refuse():
    array = fill(np.zeros(4, [("a", "<i4"), ("b", "<f4", (2,))]))
    np.save("a.npy", array)
    TensorDict.open("a.npy", "r+")["array", "b"][1] = array["b"][1] = -1
    assert (np.load("a.npy") == array).all()
    np.save("b.npy", np.zeros(4, DTYPES["packed"]))
    with pytest.raises(RuntimeError, match=r"'b'.*copy-on-write"):
        TensorDict.open("b.npy", "r+")


def test_a_consolidated_file_may_start_with_a_npy_file():
    td = TensorDict({"file": np.frombuffer(npy(np.arange(3)), np.uint8)})
    td.save("a.consolidated")
    assert TensorDict.open("a.consolidated").equals(td)


def patch_last_member(offset, value):
    with open("a.npz", "r+b") as file:
        file.seek(file.read().rindex(b"PK\1\2") + offset)
        file.write(struct.pack("<H", value))


PLAIN = npy(np.arange(3))
OBSTACLES = {
    "objects": (npy(np.array([{}])), None, "pickle"),
    "a field of objects": (npy(np.zeros(1, [("a", "u1"), ("b", "O")])), None, "pickle"),
    "long doubles": (PLAIN.replace(b"'<i8', ", b"'<f16',").replace(b"3,", b"1,"), None, "<f16"),
    "raw bytes": (npy(np.zeros(2, "V3")), None, "V3"),
    "not UTF-8": (npy(np.array([b"a", b"\xff"])), None, "string 1 is not UTF-8"),
    "a lone surrogate": (npy(np.array(["\ud800"])), None, "string 0 is not valid Unicode"),
    "no array": (b"Some words about the data.", None, "does not start as"),
    "a damaged header": (PLAIN.replace(b"shape", b"shope"), None, "makes no sense"),
    "a later version": (PLAIN.replace(b"Y\1", b"Y\4"), None, "version 4"),
    "too many dims": (npy(np.zeros((1,) * 17)), None, "16 dims"),
    "cut short": (PLAIN[:-1], None, "23 bytes"),
    "encrypted": (PLAIN, (8, 1), "encrypted"),
    "another method": (PLAIN, (10, 93), "method 93"),
    "not bzip2": (PLAIN, (10, 12), "bzip2"),
    "not LZMA": (PLAIN, (10, 14), "LZMA"),
}


@pytest.mark.parametrize(("data", "patch", "cause"), OBSTACLES.values(), ids=OBSTACLES)
@pytest.mark.parametrize("where", ["plain", "in a manifest", "beside a manifest"])
def test_a_member_is_refused_by_name_and_blocks_no_other(data, patch, cause, where):
    name, key, comment = "n.odd.npy", ("n", "x"), b""
    if where == "plain":
        key = "n.x"
    else:
        leaves = ["x", "odd"] if where == "in a manifest" else ["x"]
        TensorDict({"n": dict.fromkeys(leaves, np.arange(3))}, [3]).save("b.npz")
        with zipfile.ZipFile("b.npz") as archive:
            comment = archive.comment
    with zipfile.ZipFile(write_zip({"n.x.npy": PLAIN, name: data}), "a") as archive:
        archive.comment = comment
    if patch:
        patch_last_member(*patch)
    assert TensorDict.open("a.npz", keys=[key])[key].tolist() == [0, 1, 2]
    if comment and ("string" in cause):
        cause = "only with arrays of numbers"
    with pytest.raises(RuntimeError, match=f"{name}.*{cause}"):
        TensorDict.open("a.npz")


@pytest.mark.parametrize("name", ["README", "meta.json", "notes/meta.json", "model/data.pkl"])
def test_a_file_beside_the_arrays_blocks_none(name):
    write_zip({name: b'{"by": "somebody"}', "x.npy": PLAIN})
    assert TensorDict.open("a.npz", keys=["x"])["x"].tolist() == [0, 1, 2]
    with pytest.raises(RuntimeError, match=f"{name}.*does not start as"):
        TensorDict.open("a.npz")


def test_a_field_is_refused_by_name_and_blocks_no_other():
    array = np.zeros(3, [("raw", "V3"), ("x", "<i4")])
    array["x"] = 7, 8, 9
    np.savez("a.npz", rows=array)
    assert TensorDict.open("a.npz", keys=[("rows", "x")])["rows", "x"].tolist() == [7, 8, 9]
    with pytest.raises(RuntimeError, match=r"rows.npy.*'raw'.*V3"):
        TensorDict.open("a.npz")


@pytest.mark.parametrize("method", METHODS[1:])
def test_the_most_compressible_data_is_within_the_bound_on_expansion(method):
    array = np.zeros(50 << 20, np.uint8)
    array[-1] = 1
    td = opened(write_zip({"x.npy": npy(array)}, method), max_memory=1 << 20)
    assert np.array_equal(td["x"], array)


@pytest.mark.parametrize("method", METHODS[1:])
def test_damage_to_compressed_data_is_refused_or_harmless(method):
    array = np.arange(200)
    opened(write_zip({"x.npy": npy(array) + b"tail"}, method))
    with open("a.npz", "rb") as file:
        whole = file.read()
    refused = 0
    places = range(30 + len("x.npy"), whole.index(b"PK\1\2"))
    for at in places:
        with open("b.npz", "wb") as file:
            file.write(whole[:at] + bytes([whole[at] ^ 0x10]) + whole[at + 1 :])
        try:
            leaf = TensorDict.open("b.npz")["x"]
        except RuntimeError as error:
            refused += "b.npz" in str(error)
        else:
            assert np.array_equal(leaf, array)
    assert refused > 0.9 * len(places)


def test_the_memory_for_an_lzma_dictionary_is_bounded():
    noise = np.random.default_rng(0).integers(0, 256, 100_000, np.uint8)

    def with_vast_dictionary(length):
        data = npy(noise).replace(b"(100000,), }   ", f"({length},), }}".encode().ljust(15))
        with open(write_zip({"x.npy": data}, zipfile.ZIP_LZMA), "r+b") as file:
            file.seek(file.read().rindex(b"PK\1\2") + 24)
            file.write(struct.pack("<I", len(data) - noise.size + length))
            file.seek(30 + len("x.npy") + 5)
            file.write(struct.pack("<I", 2**32 - 1))
        return opened("a.npz")

    assert np.array_equal(with_vast_dictionary(noise.size)["x"], noise)
    with pytest.raises(RuntimeError, match="over the limit of 256 MiB"):
        with_vast_dictionary(257 << 20)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_large_packed_records_open_beyond_the_memory_that_they_are_given(order, save):
    array = fill(np.zeros((700, 300), [*DTYPES["packed"], ("m", ">f4", (3,))], order))
    save("a.npz", rows=array)
    td = opened("a.npz", "c", max_memory=1)
    check(td, "rows", array)
    td["rows", "b"][5] = array["b"][5] = -1
    check(td.clone(), "rows", array)


@pytest.mark.parametrize("path", FORMATS)
def test_strings_and_times_keep_their_shapes_and_take_a_batch_size(path):
    words = np.array([["a", "b"], ["c", "d"], ["e", "f"]])
    np.savez("a.npz", s=words, t=np.arange(3).astype("M8[s]"))
    td = TensorDict.open("a.npz")
    td.save(path)
    saved = TensorDict.open(path)
    assert saved.equals(td) and pickle.loads(pickle.dumps(td)).equals(td)
    for it in (td, saved):
        rows = it.auto_batch_size_()[1:]
        assert rows["s"] == words[1:].tolist() and rows[1]["t:unit"] == "datetime64[s]"
        assert rows.clone().equals(rows) and rows[np.array([1, 0])]["t:unit"] == "datetime64[s]"
