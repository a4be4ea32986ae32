"""NumPy arrays in and out."""

import gc
import mmap
import sys
import weakref

import numpy as np
import pytest
from pytdict import Board, TensorDict, lazy_stack

DTYPES = "?BHILQbhilqefdFD"
LAYOUTS = {
    "row-major": lambda a: a,
    "transposed": lambda a: a.T,
    "strided": lambda a: a[::2, 1:],
    "reversed": lambda a: a[::-1, ::-1],
    "one element": lambda a: a[1, 1, ...],
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_leaves_cross_both_ways_without_a_copy(dtype, layout):
    given = LAYOUTS[layout](np.arange(1, 13).reshape(4, 3).astype(dtype))
    td = TensorDict({"a": given})
    leaf = td["a"]
    assert type(leaf) is np.ndarray
    assert (leaf.dtype, leaf.shape, leaf.strides) == (given.dtype, given.shape, given.strides)
    assert leaf.ctypes.data == given.ctypes.data
    td.zero_()
    assert not given.any()


def test_a_leaf_with_no_elements():
    td = TensorDict({"a": np.empty((0, 3), np.float32)}, [0]).share_memory_()
    assert (td["a"].shape, td["a"].dtype) == ((0, 3), np.float32)


@pytest.mark.parametrize("hold", ["clone", "share_memory_", "memmap_"])
def test_a_leaf_outlives_its_dict(hold):
    leaf = getattr(TensorDict({"a": np.arange(1 << 16)}, [1 << 16]), hold)()[5:]["a"]
    gc.collect()
    TensorDict({"a": np.zeros(1 << 16, int)}).clone()
    assert (leaf == np.arange(5, 1 << 16)).all()


def test_an_array_lives_exactly_as_long_as_it_is_used():
    given = np.arange(6.0)
    alive = weakref.ref(given)
    view = TensorDict({"a": given}, [6])[2:]
    del given
    assert alive() is not None
    leaf = view["a"]
    del view
    assert alive() is not None and leaf[0] == 2
    del leaf
    assert alive() is None


def test_carrying_a_leaf_from_dict_to_dict_keeps_no_chain():
    td = TensorDict({"state": np.arange(30_000)})
    before = sys.getallocatedblocks()
    for _ in range(20_000):
        td = TensorDict({"state": td["state"][1:]})
    assert sys.getallocatedblocks() - before < 1000
    assert td["state"][0] == 20_000


def test_a_dict_of_shared_leaves_is_shared():
    td = TensorDict({"a": np.ones((3, 2))}, [3]).share_memory_()
    row = TensorDict({"a": td["a"][1]})
    assert row.is_shared()
    row.share_memory_().zero_()
    assert td["a"].sum(1).tolist() == [2, 0, 2]


def read_only_dicts(tmp_path):
    td = TensorDict({"a": np.ones((3, 2))}, [3])
    for name in "directory", "one.tdict", "one.safetensors", "one.lz4":
        td.save(tmp_path / name)
        yield TensorDict.open(tmp_path / name)
    yield Board(td).latest()[0]
    yield TensorDict({"a": np.broadcast_to(np.ones(2), (3, 2))}, [3])
    with open(tmp_path / "directory/a.memmap", "rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    yield TensorDict({"a": np.frombuffer(mapped).reshape(3, 2)}, [3])


def test_read_only_storage_gives_read_only_arrays(tmp_path):
    for td in read_only_dicts(tmp_path):
        for leaf in td["a"], td[1]["a"], TensorDict({"b": td["a"][1:]})["b"]:
            with pytest.raises(ValueError, match="read-only"):
                leaf[...] = 0
            with pytest.raises(ValueError, match="WRITEABLE"):
                leaf.flags.writeable = True
        for write in td.zero_, lambda td=td: td.add_(1), lambda td=td: td.copy_(td.clone()):
            with pytest.raises(RuntimeError, match="read-only"):
                write()
        assert (td["a"] == 1).all()
        assert td.clone()["a"].flags.writeable


def test_a_leaf_of_a_lazy_stack_is_a_copy():
    members = [TensorDict({"a": np.full(2, i)}) for i in range(3)]
    leaf = lazy_stack(members)["a"]
    assert leaf.tolist() == [[0, 0], [1, 1], [2, 2]]
    assert not np.shares_memory(leaf, members[0]["a"])


def test_numbers_lists_and_buffers_become_leaves():
    source = bytearray(b"ab")
    td = TensorDict(i=1, f=0.1, scalar=np.float32(2), rows=[[1, 2]], buffer=memoryview(source))
    assert [str(leaf.dtype) for leaf in td.values()] == [
        "int64",
        "float64",
        "float32",
        "int64",
        "uint8",
    ]
    td.zero_()
    assert source == b"\0\0"


@pytest.mark.parametrize(
    "value, error, words",
    [
        (np.zeros(2, ">f4"), TypeError, ">f4"),
        (np.zeros(2, "M8[s]"), TypeError, "datetime64"),
        (np.zeros(2, "i4,i4"), TypeError, "dtype"),
        (np.zeros(2, np.longdouble), TypeError, "format 'g'"),
        (np.ma.zeros(2), TypeError, "mask"),
        (np.zeros(2, "i4,i1")["f0"], ValueError, "stride of 5 bytes"),
        (np.zeros((1,) * 17), RuntimeError, "16"),
        (object(), TypeError, "object"),
        (("a", "b"), TypeError, "tuple"),
    ],
)
def test_what_cannot_be_an_entry_is_refused(value, error, words):
    td = TensorDict()
    with pytest.raises(error, match=words):
        td["n", "a"] = value
    assert not list(td.keys())
