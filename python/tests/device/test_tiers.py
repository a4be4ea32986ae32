"""The RAM device, pinned memory and growing dicts. None of it needs a GPU."""

import copy
import gc
import os
import pickle
import warnings

import numpy as np
import pytdict
import pytest
from budgets import limit_ram, whole_budget  # noqa: F401
from processes import numbered, run_script
from pytdict import Ledger, StatefulTensor, TensorDict, memory

NO_DRIVER = """
        import os
        os.environ["TDICT_CUDA_DRIVER"] = "/nonexistent/libcuda.so.1"
        import numpy as np, pytdict
        td = pytdict.TensorDict({"x": np.arange(4)}, [4])
"""


def nested(device=None):
    entries = {"x": np.arange(4), "n": {"y": np.ones((4, 2), np.float32)}, "task": "reach"}
    return TensorDict(entries, [4], device)


def pinned(call, *args, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        td = call(*args, **options)
    if caught:
        pytest.skip(str(caught[0].message))
    return td


def test_to_copies_once_and_then_changes_nothing():
    td = nested().lock_()
    before = memory.info("ram").allocations
    fast = td.to("ram")
    assert memory.info("ram").allocations == before + 1
    assert (td.device, td.is_cpu, fast.device, fast.is_cpu) == ("cpu", True, "ram", False)
    assert fast.is_locked and not fast.is_cuda and fast.equals(td)
    assert (memory.usage(td), memory.usage(fast)) == ((0, 64), (64, 0))
    assert fast.to("ram") is fast and td.cpu() is td and td.to() is td
    assert fast["n"].to("ram", np.float32) is fast["n"]
    assert "device=ram" in repr(fast) and "device" not in repr(td)
    fast["x"][0] = 9
    assert (td["x"][0], fast.cpu()["x"][0], fast.cpu().device) == (0, 9, "cpu")


def test_device_and_dtype_together():
    fast = nested().to("ram", np.float16, True)
    assert (fast.device, fast.dtype, fast.to(np.int8).device) == ("ram", np.float16, "ram")
    back = fast.to(np.zeros(1, np.int16))
    assert (back.device, back.dtype, back["x"].tolist()) == ("cpu", np.int16, [0, 1, 2, 3])


KEEPING_THE_DEVICE = {
    "clone": lambda td: td.clone(),
    "rows": lambda td: td[[0, 2]],
    "stack": lambda td: pytdict.stack([td, td]),
    "cat": lambda td: pytdict.cat([td, td]),
    "lazy": lambda td: pytdict.lazy_stack([td, td]) * 2,
    "where": lambda td: td.exclude("task").where(np.arange(4) > 1, 0),
    "arithmetic": lambda td: td + 1,
    "comparison": lambda td: td == td,
    "sum": lambda td: td.sum(0),
    "apply": lambda td: td.apply(np.square),
    "new_ones": lambda td: td.new_ones(3, dtype=np.int8),
    "empty": lambda td: td.empty().set("z", np.ones(4)),
    "deepcopy": copy.deepcopy,
    "pickle": lambda td: pickle.loads(pickle.dumps(td)),
}


@pytest.mark.parametrize("name", KEEPING_THE_DEVICE)
def test_results_keep_the_device(name):
    result, expected = KEEPING_THE_DEVICE[name](nested("ram")), KEEPING_THE_DEVICE[name](nested())
    assert (result.device, expected.device) == ("ram", "cpu")
    assert result.equals(expected)


def test_device_keywords(tmp_path):
    td = nested()
    td.save(tmp_path / "a.tdict")
    made = [
        pytdict.from_dict(td.to_dict(), batch_size=[4], device="ram"),
        td.apply(np.copy, device="ram"),
        td.consolidate(device="ram"),
        pytdict.load(tmp_path / "a.tdict", "ram"),
        pytdict.lazy_stack([td], device="ram")[0],
    ]
    assert all(it.device == "ram" and it.equals(td) for it in made)
    assert td.new_zeros(2, device="ram").device == td.empty(device="ram").device == "ram"
    assert made[0].apply(np.copy, device="cpu").is_cpu
    with pytest.raises(RuntimeError, match="'tpu'"):
        td.to("tpu")
    with pytest.raises(RuntimeError, match="on the CPU"):
        td.consolidate(device="ram", share_memory=True)


def test_values_follow_a_dict_to_its_device():
    td = TensorDict({}, [4], device="ram")
    td["a"] = np.arange(4)
    td["b", "c"] = [1, 2, 3, 4]
    td["d"] = {"e": np.ones(4), "note": "kept"}
    td["f"] = "text"
    td.update({"g": np.ones(4)}).update({"a": np.ones(4), "h": np.ones(4)}, inplace=True)
    td[:2] = {"i": np.ones(2)}
    assert td.device == "ram" and memory.usage(td) == (6 * 32, 0)
    assert (td["d", "note"], td["f"], td["b", "c"].tolist()) == ("kept", "text", [1, 2, 3, 4])
    td["again"] = td["a"]
    assert np.shares_memory(td["again"], td["a"])


def test_dicts_without_leaves_keep_their_device():
    td = TensorDict({}, [4], device="ram")
    assert td[:2].device == td.clone().device == td.empty().device == "ram"
    td["nested"] = {}
    td["nested"]["x"] = np.zeros(4)
    td["y"] = np.zeros(4)
    assert memory.usage(td) == (64, 0)
    assert memory.move(td.empty(), "cpu").device == "cpu"
    assert memory.move(TensorDict({}, [4]), "ram").device == "ram"


@pytest.mark.parametrize("beside", [{}, {"a": np.ones(4)}, {"m": {"a": np.ones(4)}}])
@pytest.mark.parametrize("how", ["made", "set", "updated"])
def test_nested_dicts_without_leaves_take_the_device(beside, how):
    empties = {"n": {}, "deep": {"er": {"note": "kept"}}, "last": "text"}
    if how == "made":
        td = TensorDict(beside | empties, [4], device="ram")
    else:
        td = TensorDict({}, [4], device="ram")
        given = TensorDict(beside, [4], device="ram").to_dict() | empties
        td = td.update(given) if how == "updated" else td.set("top", given)["top"]
    assert list(td.keys()) == [*beside, *empties] and td.to("ram") is td
    td["n"]["x"] = td["deep", "er"]["x"] = np.arange(4)
    assert td.device == "ram" and td["deep", "er", "note"] == "kept"


def test_an_empty_sibling_leaves_a_nested_dict_bound():
    inner = nested("ram")
    assert TensorDict({"n": inner, "info": {}}, [4], device="ram")["n"] is inner


def test_a_nested_dict_without_leaves_keeps_no_memory():
    td = TensorDict({"w": np.ones(1000), "meta": {"name": "net"}}, []).to("ram")
    held = memory.info("ram").requested
    del td["w"]
    assert (td["meta"].device, memory.info("ram").requested) == ("ram", held - 8000)


def test_a_dict_leaves_the_device_that_it_was_made_on():
    td = TensorDict({"m": {"a": np.ones(4)}}, [4], device="ram")
    host = TensorDict({"b": np.zeros(4), "n": TensorDict({}, [4], device="ram")}, [4])
    td["m"].clear()["host"] = host
    for mixed in td, host:
        back = mixed.cpu()
        assert (mixed.device, back.device) == (None, "cpu") and back.equals(mixed)
    assert np.shares_memory(td.cpu()["m", "host", "b"], host["b"])


def test_a_child_does_not_share_evicted_payloads():
    tensor = StatefulTensor(Ledger("ram"), np.ones(5000))
    tensor.move_("ram")
    tensor.move_("cpu")
    if not (child := os.fork()):
        tensor.payload[:] = 7
        os._exit(int(tensor.payload[-1]))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    assert (tensor.payload == 1).all()


def test_a_mixed_dict_has_no_device_and_moves_only_what_is_elsewhere():
    fast = nested("ram")
    mixed = TensorDict({"here": np.ones(4), "n": {"there": fast["x"]}}, [4])
    assert mixed.device is None and not mixed.is_cpu and memory.usage(mixed) == (32, 32)
    assert memory.usage(pickle.loads(pickle.dumps(mixed))) == (32, 32)
    moved = mixed.to("ram")
    assert moved.device == "ram" and moved.equals(mixed) and mixed.device is None
    assert np.shares_memory(moved["n", "there"], fast["x"])


def test_passing_the_capacity_changes_nothing():
    whole = memory.capacity("ram")
    memory.set_fraction(0.5, "ram")
    memory.set_fraction(0.5, "ram")
    assert memory.capacity("ram") == whole // 2
    with pytest.raises(ValueError, match="fraction"):
        memory.set_fraction(1.5, "ram")
    memory.set_fraction(1, "ram")
    td = nested("ram")
    limit_ram(100)
    before = memory.info("ram")
    with pytest.raises(MemoryError, match="ram"):
        td["big"] = np.ones((4, 100))
    assert "big" not in td and memory.info("ram") == before
    memory.set_total(3000, "ram", processes=4)
    assert memory.capacity("ram") == 750


def test_move_and_clone_of_dicts_and_arrays():
    td = nested()
    inner = td["n"]
    assert memory.move(td, "ram") is td and inner.device == "ram" and not td.is_locked
    assert memory.move(td, "cpu").is_cpu and td.equals(nested())
    with pytest.raises(RuntimeError, match="shared"):
        memory.move(td.share_memory_(), "ram")
    plain = np.ones((4, 4), np.float32)
    fast = memory.move(plain, "ram")
    assert (memory.usage(plain), memory.usage(fast)) == ((0, 64), (64, 0))
    assert memory.move(fast, "ram") is fast
    copied = memory.clone(fast)
    copied += 1
    assert memory.usage(copied) == (64, 0) and (fast == 1).all() and (copied == 2).all()
    with pytest.raises(TypeError, match="str"):
        memory.usage("ram")


def test_transfers_without_a_gpu_are_complete_at_once():
    fast, transfer = nested().clone_async("ram", stream=pytdict.Stream("ram"))
    assert transfer.done() and fast.device == "ram" and fast.equals(nested())
    fast.copy_async_({"x": np.full(4, 7)}).wait(0)
    assert fast["x"].tolist() == [7] * 4
    with pytest.raises(TypeError, match="stream"):
        fast.clone_async(stream="side")


def test_pinning_copies_a_private_dict():
    td = nested()
    locked = pinned(td.pin_memory)
    assert locked.is_pinned() and not td.is_pinned() and locked.is_cpu and locked.equals(td)
    assert locked.pin_memory() is locked and not locked.is_locked
    assert not np.shares_memory(locked["x"], td["x"])
    assert pinned(td._get_sub_tensordict([0, 2]).pin_memory).is_pinned() and not td.is_pinned()
    assert pinned(td.new_zeros, 9, pin_memory=True).is_pinned()
    inner = td["n"]
    assert pinned(td.pin_memory_) is td and inner.is_pinned() and not td.is_locked
    with pytest.raises(RuntimeError, match="ram"):
        nested("ram").pin_memory()


def test_a_shared_dict_is_pinned_where_it_is():
    td = numbered().share_memory_()
    before = td["x"]
    assert pinned(td.pin_memory) is td and td.is_pinned() and td.is_shared() and td.is_locked
    assert memory.info("cpu").pinned_in_place >= td.bytes()
    with pytdict.Pool(lambda task: td["x"].fill(5), workers=1) as pool:
        pool.run()
    assert before.tolist() == [5] * 4


def test_pinned_blocks_are_exact_and_trim_returns_them():
    gc.collect()
    memory.trim("cpu")
    memory.reset_peaks("cpu")
    start, size = memory.info("cpu").reserved, 5 << 18
    td = pinned(TensorDict({"x": np.ones(size, np.uint8)}).pin_memory)
    assert size <= memory.info("cpu").reserved - start <= size + 65536
    del td
    memory.trim("cpu")
    assert memory.info("cpu").reserved == start <= memory.info("cpu").peak_reserved - size


def test_without_a_driver_cuda_is_an_error_and_a_refused_lock_a_warning():
    script = """
        import resource, warnings
        print(pytdict.memory.cuda_count(), pytdict.memory.fast_device(), pytdict.Ledger().device)
        for call in (td.cuda, lambda: td.to(0, non_blocking=True), pytdict.Stream,
                     lambda: pytdict.TensorDict(device="cuda"), lambda: pytdict.Ledger("cuda")):
            try:
                call()
            except RuntimeError as error:
                print(error)
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (0, 0))
        if os.getuid() == 0:  # who may pass the limit
            os.setuid(65534)
        with warnings.catch_warnings(record=True) as caught:
            copy = td.pin_memory()
        print(copy.is_pinned(), copy["x"], caught[0].category.__name__, caught[0].message)
    """
    first, *errors, last = run_script(NO_DRIVER + script).splitlines()
    assert first == "0 ram ram"
    assert len(errors) == 5 and all("CUDA is not available" in error for error in errors)
    assert last.startswith("False [0 1 2 3] RuntimeWarning") and "ulimit -l" in last


def test_leaves_grow_from_nothing_and_seldom_move():
    td = TensorDict({"layer": {"w": np.empty((0, 3), np.float32)}}, device="ram")
    before = memory.info("ram").allocations
    for row in range(300):
        td.append_(("layer", "w"), np.full((1, 3), row))
    assert td["layer", "w"].tolist() == [[row] * 3 for row in range(300)]
    assert td.device == "ram" and memory.info("ram").allocations - before < 20
    with pytest.raises(RuntimeError, match="only dim 0"):
        td.append_(("layer", "w"), np.ones((1, 4)))
    assert len(td["layer", "w"]) == 300


def test_rows_are_added_from_dicts_of_either_kind():
    td = nested().new_zeros(0).exclude("task")
    td.extend_(nested().exclude("task")).extend_({"x": [7], "n": {"y": np.zeros((1, 2))}})
    assert td.batch_size == td["n"].batch_size == (5,) and td["x"].tolist() == [0, 1, 2, 3, 7]
    with pytest.raises(KeyError):
        td.extend_({"x": [8]})
    with pytest.raises(RuntimeError, match="shared"):
        td.share_memory_().unlock_().extend_(td)
    assert len(td) == 5
