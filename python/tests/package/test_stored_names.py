"""Every name that a stored pickle may have still leads to its class or function."""

import importlib.util
import pickle

import pytest
from processes import run_script

# The pickles of values have these, and new ones must have the same.
OF_VALUES = """
    _cache.CacheInfo _classes.LazyStackedTensorDict _classes.TensorDict _communicator.Envelope
    _entries.Keys _errors.WorkerError _functions.SegmentInfo _members.Members _optimizer.StepInfo
    _pickling.load_dense _pickling.load_on_device _pickling.load_stack _stateful.State
    memory.Info memory.Usage
"""
OF_TORCH_VALUES = """
    _torch_bag.EmbeddingBag _torch_table._HostGradient _torch.internals._LeafKeys
    _torch.pickling.load_buffer _torch.pickling.load_entries _torch.unbatched._ReadOnlyUnbatched
    torch.LazyStackedTensorDict torch.TensorDict torch._SubTensorDict
"""
# A pickle has these if it holds the class or function itself, as a configuration may.
OF_DEFINITIONS = """
    _bag.Bag _bag.Lookup _board.Board _cache.RowCache _classes.TensorDictBase
    _communicator.Communicator _communicator.Request _devices.Stream _devices.Transfer
    _functions.assert_close _functions.save _loader.Loader _optimizer.Optimizer _pool.Pool
    _replay.ReplayBuffer _stateful.Ledger _stateful.StatefulTensor _task.Task
"""
needs_torch = pytest.mark.skipif(
    not importlib.util.find_spec("tensordict"), reason="it needs tensordict"
)


def pickle_of(dotted_name):
    module, _, name = f"pytdict.{dotted_name}".rpartition(".")
    return f"c{module}\n{name}\n.".encode()


@pytest.mark.parametrize(
    "names",
    [
        OF_VALUES,
        OF_DEFINITIONS,
        pytest.param(f"{OF_TORCH_VALUES} _torch.leaves.ReadOnlyTensor", marks=needs_torch),
    ],
    ids=["values", "definitions", "torch values"],
)
def test_a_process_that_has_imported_nothing_loads_them(names):
    pickles = [pickle_of(name) for name in names.split()]
    printed = run_script(f"""
        import pickle
        print(*(pickle.loads(it).__qualname__ for it in {pickles}))
    """)
    assert printed.split() == [name.rpartition(".")[2] for name in names.split()]


@pytest.mark.parametrize(
    "name",
    [*OF_VALUES.split(), *(pytest.param(it, marks=needs_torch) for it in OF_TORCH_VALUES.split())],
)
def test_new_pickles_have_the_same_name(name):
    """Or torch.load() would refuse an old file, although its class is among the safe globals."""
    found = pickle.loads(pickle_of(name))
    assert f"{found.__module__}.{found.__qualname__}" == f"pytdict.{name}"
