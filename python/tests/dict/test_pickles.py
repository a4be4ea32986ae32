"""A plain pickle holds the data."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from processes import numbered
from pytdict import Board, LazyStackedTensorDict, Queue, TensorDict, lazy_stack

PROTOCOLS = [2, 3, 4, 5]


def varied():
    """What data/first_release.pickle holds, so it must not change."""
    members = [TensorDict({"z": np.arange(n + 1, dtype=np.int16)}) for n in range(2)]
    entries = {
        "obs": np.arange(6, dtype=np.float32).reshape(2, 3),
        "turned": np.arange(6).reshape(3, 2).T,
        "done": np.array([True, False]),
        "complex": np.array([1j, 2], np.complex64),
        "empty": np.zeros((2, 0), np.float16),
        "next": {"reward": np.array([0.5, -1]), "nothing": {}},
        "ragged": lazy_stack(members),
        "note": "héllo",
        "each": np.array(["a", "bc"]),
    }
    return TensorDict(entries, [2], names=["env"])


def contents(td):
    if isinstance(td, np.ndarray):
        return td.dtype, td.shape, td.tolist()
    if isinstance(td, LazyStackedTensorDict):
        return td.stack_dim, td.names, td.is_locked, [contents(each) for each in td.tensordicts]
    if isinstance(td, TensorDict):
        return td.batch_size, td.names, td.is_locked, [(k, contents(v)) for k, v in td.items()]
    return td


SHAPES = {
    "varied": varied,
    "locked": lambda: varied().lock_(),
    "row": lambda: varied()[1],
    "reversed": lambda: numbered()[np.array([3, 1])],
    "expanded": lambda: numbered().expand(2, 4),
    "no rows": lambda: numbered()[:0],
    "no keys": lambda: TensorDict({}, [3]),
    "stack": lambda: LazyStackedTensorDict(
        numbered().lock_(), numbered().lock_(), stack_dim=1, stack_dim_name="time"
    ),
    "locked stack": lambda: lazy_stack([varied(), varied()]).lock_(),
}


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("name", SHAPES)
def test_round_trip(name, protocol):
    td = SHAPES[name]()
    assert contents(pickle.loads(pickle.dumps(td, protocol))) == contents(td)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_the_copy_is_private_and_writable(protocol, tmp_path):
    path, shared = tmp_path / "td.tdict", numbered().share_memory_()
    sources = [numbered(), shared, numbered().memmap_(path), TensorDict.open(path)]
    for td in [*sources, shared._get_sub_tensordict(slice(None))]:
        copy = pickle.loads(pickle.dumps(td, protocol))
        copy["x"][0] = 9
        assert copy["x"].tolist() == [9, 1, 2, 3] and td["x"][0] == 0
        assert type(copy) is TensorDict and not copy.is_shared() and not copy.is_memmap()


def test_a_view_holds_only_its_own_rows():
    td = TensorDict({"x": np.zeros(100_000)}, [100_000]).share_memory_()
    assert len(pickle.dumps(td[:2])) < 1000


def out_of_band(td):
    buffers = []
    return pickle.dumps(td, 5, buffer_callback=buffers.append), buffers


@pytest.mark.parametrize("shared", [False, True])
def test_out_of_band_buffers_are_copied_on_neither_side(shared):
    td = numbered(10_000).share_memory_() if shared else numbered(10_000)
    message, buffers = out_of_band(td)
    assert len(message) < 1000
    loaded = pickle.loads(message, buffers=buffers)
    for key, buffer in zip("xy", buffers, strict=True):
        assert np.asarray(buffer).ctypes.data == td[key].ctypes.data == loaded[key].ctypes.data
    del td, buffers, buffer
    assert loaded["x"][-1] == 9999


def test_read_only_buffers_give_read_only_leaves():
    message, buffers = out_of_band(numbered())
    frozen = [bytes(buffer) for buffer in buffers]
    loaded = pickle.loads(message, buffers=frozen)
    assert np.shares_memory(loaded["x"], np.frombuffer(frozen[0], np.uint8))
    assert not loaded["x"].flags.writeable
    with pytest.raises(RuntimeError, match="read-only"):
        loaded.zero_()


def test_misaligned_buffers_load():
    message, buffers = out_of_band(numbered())
    shifted = [memoryview(bytearray(1) + bytes(buffer))[1:] for buffer in buffers]
    assert pickle.loads(message, buffers=shifted).clone()["x"].tolist() == [0, 1, 2, 3]


def test_a_pickle_from_the_first_release_loads():
    stored = (Path(__file__).parents[1] / "data" / "first_release.pickle").read_bytes()
    assert contents(pickle.loads(stored)) == contents(varied().lock_())


def test_boards_and_queues_refuse():
    for segment in (Board(numbered()), Queue(numbered(), 4)):
        with pytest.raises(TypeError, match="send it through multiprocessing"):
            pickle.dumps(segment)
