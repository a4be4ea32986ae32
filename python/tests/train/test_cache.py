"""RowCache. Its bookkeeping is compared with a model in the C tests."""

import gc
import importlib
import pickle
import threading

import numpy as np
import pytdict
import pytest
from processes import PATIENCE, run_script
from pytdict import RowCache, TensorDict


def ramp(rows=10, module=pytdict):
    weight = np.arange(2 * rows, dtype=np.float32).reshape(rows, 2)
    return module.TensorDict({"weight": weight, "state": {"steps": np.arange(rows)}}, [rows])


def residents(cache):
    return [cache.id_in(slot) for slot in range(len(cache.slots))]


@pytest.fixture(params=["pytdict", "pytdict.torch"])
def module(request):
    if request.param.endswith("torch"):
        pytest.importorskip("torch")
    return importlib.import_module(request.param)


@pytest.mark.parametrize("device", [None, "ram", "cuda"])
def test_rows_come_and_go_with_their_state(module, device):
    if device == "cuda" and not pytdict.memory.cuda_count():
        pytest.skip("there is no GPU")
    if device == "cuda" and module is not pytdict and not module.torch.cuda.is_available():
        pytest.skip("PyTorch has no GPU")
    table = ramp(module=module)
    with module.RowCache(table, 3, policy="dataset", device=device) as cache:
        assert isinstance(cache.slots, module.TensorDict)
        slots = cache.prepare([[9, 6], [9, 1]])
        assert type(slots) is type(table["weight"])
        assert slots.tolist() == [[2, 1], [2, 0]]
        assert cache.slots[slots].cpu()["state", "steps"].tolist() == [[9, 6], [9, 1]]
        cache.slots.fill_(("state", "steps"), -1)
        assert cache.prepare(np.array([2], np.int32), read_only=True).tolist() == [2]
        assert table["state", "steps"].tolist() == [0, 1, 2, 3, 4, 5, 6, 7, 8, -1]
        assert cache.info() == (0, 0, 0, 4, 5, 5, 1, 4, 64, 1, 16)
        assert cache.info().miss_ratio == 1
    assert table["state", "steps"].tolist() == [0, -1, 2, 3, 4, 5, -1, 7, 8, -1]
    with pytest.raises(RuntimeError, match="closed"):
        cache.prepare([1])
    cache.close()


def test_reorder_admit_evict_and_hold(module):
    cache = module.RowCache(ramp(5, module), 3)
    cache.reorder([4, 2, 1, 3, 1], warm_up=0.5)
    assert residents(cache) == [0, 3, None]
    assert [cache.rank_of(id) for id in range(6)] == [0, 2, 3, 1, 4, None]
    assert (cache.admit(4), cache.slot_of(4), cache.slot_of(1)) == (2, 2, None)
    held = cache.prepare([4, 4])
    cache.hold(held[:1])
    assert cache.evict() == 3
    with pytest.raises(RuntimeError, match="held"):
        cache.flush()
    cache.let_go([2])
    cache.flush()
    assert residents(cache) == [None] * 3
    assert cache.prepare([]).shape == (0,)


@pytest.mark.parametrize(("policy", "victim"), [("lfu", 0), ("dataset", 2), ("lru", 1)])
def test_policies(policy, victim):
    cache = RowCache(ramp(), 3, policy=policy)
    for batch in [1, 1], [0], [2, 2]:
        cache.prepare(batch)
    assert cache.evict() == victim


def test_size_is_a_count_or_a_ratio():
    table = ramp(250)
    options = [{}, {"ratio": 0.11}, {"ratio": 1e-9}, {"slots": 300}]
    assert [len(RowCache(table, **given).slots) for given in options] == [2, 27, 1, 300]


def test_table_is_not_copied_and_is_written_when_the_cache_is_dropped():
    table = ramp()
    cache = RowCache(table, 2)
    assert np.shares_memory(cache.table["weight"], table["weight"])
    cache.slots["weight"][cache.admit(7)] = -1
    assert table["weight"][7, 0] == 14
    del cache
    gc.collect()
    assert table["weight"][7, 0] == -1


def test_a_closed_cache_writes_nothing_when_its_bag_goes():
    table = ramp()
    with RowCache(table, 3) as cache:
        bag = pytdict.Bag(cache, "sum")
        bag.forward([[1]])[1].backward(np.ones((1, 2), np.float32), lr=1)
        unfinished = bag.forward([[2]])
    assert table["weight"][1].tolist() == [1, 2]
    table["weight"][1] = 50
    del bag, unfinished
    assert table["weight"][1].tolist() == [50, 50]


def test_a_write_to_the_table_reaches_a_resident_row(module):
    table = ramp(module=module)
    cache = module.RowCache(table, 2)
    cache.prepare([3, 4])
    table["weight"][3:5] = -1
    assert cache.slots["weight"][cache.prepare([3])].tolist() == [[-1, -1]]
    cache.flush()
    assert table["weight"][3:5].tolist() == [[-1, -1]] * 2


def test_a_row_written_on_both_sides_is_refused_until_they_agree(module):
    table = ramp(module=module)
    cache = module.RowCache(table, 2)
    cache.slots["weight"][cache.prepare([3, 4])] = -1
    table["weight"][3] = -2
    with pytest.raises(RuntimeError, match="row 3 was written both"):
        cache.close()
    assert table["weight"][3:5, 0].tolist() == [-2, -1]
    cache.slots["weight"][cache.slot_of(3)] = -2
    cache.close()


MOVES = {
    "share": lambda td, path: td.share_memory_(),
    "map": lambda td, path: td.memmap_(path / "mapped"),
    "rebind": lambda td, path: td.set("weight", td["weight"] + 0),
}


def move_or_be_refused(module, move, table, path):
    if module is pytdict or move == "rebind":
        MOVES[move](table, path)
        return
    with pytest.raises(RuntimeError, match="cannot move"):
        MOVES[move](table, path)


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("end", [RowCache.flush, RowCache.close, id])
def test_a_cache_follows_its_table(module, move, end, tmp_path):
    table = ramp(module=module)
    cache = module.RowCache(table, 2)
    cache.slots["weight"][cache.admit(7)] = -1
    move_or_be_refused(module, move, table, tmp_path)
    end(cache)
    del cache
    assert table["weight"][7, 0] == -1


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("cached", [False, True])
def test_a_bag_follows_its_table_between_the_passes(module, move, cached, tmp_path):
    table = ramp(module=module)
    out, lookup = module.Bag(module.RowCache(table, 2) if cached else table, "sum").forward([[7]])
    move_or_be_refused(module, move, table, tmp_path)
    lookup.backward(out, lr=1)
    assert table["weight"][7].tolist() == [0, 0]


@pytest.mark.parametrize("method", [None, "fork", "forkserver", "spawn"])
def test_slots_reach_the_file_when_a_process_ends(tmp_path, method):
    ramp().save(tmp_path / "t.tdict")
    (tmp_path / "main.py").write_text(f"""if True:
    import multiprocessing, threading, time, pytdict
    def open_cache():
        return pytdict.RowCache(pytdict.TensorDict.open({str(tmp_path / "t.tdict")!r}, "r+"), 2)
    imported = open_cache() if __name__ != "__main__" else None
    def work():
        cache = imported or open_cache()
        cache.slots["weight"][cache.admit(7)] = -1
        threading.Thread(target=lambda: (time.sleep(99), cache), daemon=True).start()
    if __name__ == "__main__" and {method!r}:
        multiprocessing.set_forkserver_preload([])
        multiprocessing.get_context({method!r}).Process(target=work).start()
    elif __name__ == "__main__":
        work()
    """)
    run_script(f"import os, sys; os.execl(sys.executable, sys.executable, '{tmp_path}/main.py')")
    assert TensorDict.open(tmp_path / "t.tdict")["weight"][7, 0] == -1


def test_a_childs_thread_may_write_after_its_target_has_returned(tmp_path):
    ramp().save(tmp_path / "t.tdict")
    run_script(f"""if True:
    import multiprocessing, threading, pytdict
    def train():
        threading.main_thread().join()
        cache.slots["weight"][cache.admit(7)] = -1
    def work():
        global cache
        cache = pytdict.RowCache(pytdict.TensorDict.open({str(tmp_path / "t.tdict")!r}, "r+"), 2)
        threading.Thread(target=train).start()
    multiprocessing.get_context("fork").Process(target=work).start()
    """)
    assert TensorDict.open(tmp_path / "t.tdict")["weight"][7, 0] == -1


@pytest.mark.parametrize("end", [RowCache.close, id])
def test_slots_refuse_writes_once_their_cache_has_gone(module, end):
    cache = module.RowCache(ramp(module=module), 2)
    slots, slot = cache.slots["weight"], cache.admit(7)
    end(cache)
    del cache
    with pytest.raises((ValueError, RuntimeError), match="read-only"):
        slots[slot] = -1


def test_save_has_the_dirty_rows_and_load_drops_them(scratch):
    cache = RowCache(ramp(), 2)
    cache.slots["weight"][cache.admit(7)] = -1
    cache.save("saved.safetensors", metadata={"step": "1"})
    cache.slots["weight"][cache.admit(3)] = -2
    cache.load_(TensorDict.open("saved.safetensors"))
    assert residents(cache) == [None, None]
    assert cache.table["weight"][[3, 7], 0].tolist() == [6, -1]


@pytest.mark.parametrize("path", ["table.tdict", "table"])
def test_saving_to_its_own_file_keeps_the_table_there(scratch, path):
    ramp().save(path)
    with RowCache(TensorDict.open(path, "r+"), 2) as cache:
        cache.slots["weight"][cache.admit(7)] = -1
        cache.save(path)
        assert TensorDict.open(path)["weight"][7, 0] == -1
        cache.slots["weight"][cache.admit(7)] = -2
    assert TensorDict.open(path)["weight"][7, 0] == -2
    with pytest.raises(RuntimeError, match="mapped from"):
        RowCache(TensorDict.open(path, "r+").select("weight"), 2).save(path)


def test_read_only_table(scratch):
    ramp().save("table.tdict")
    cache = RowCache(TensorDict.open("table.tdict", "r"), 2)
    with pytest.raises(RuntimeError, match="read-only"):
        cache.prepare([4])
    assert cache.slots["weight"][cache.prepare([4], read_only=True)].tolist() == [[8, 9]]


def test_two_mappings_of_one_leaf_cannot_be_written(scratch):
    ramp().save("table.tdict")
    first, second = (TensorDict.open("table.tdict", "r+") for _ in range(2))
    RowCache(TensorDict({"a": first["weight"], "b": second["state"]}, [10]), 2).prepare([4])
    private = {key: TensorDict.open("table.tdict", "c")["weight"] for key in "ab"}
    RowCache(TensorDict(private, [10]), 2).prepare([4])
    tied = RowCache(TensorDict({"a": first["weight"], "b": second["weight"]}, [10]), 2)
    with pytest.raises(RuntimeError, match="share memory"):
        tied.prepare([4])


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda _: RowCache({"weight": np.zeros(3)}), TypeError, "is a tensordict"),
        (lambda _: RowCache(ramp(), 0), ValueError, "at least one"),
        (lambda _: RowCache(ramp(), 2, ratio=0.5), ValueError, "not both"),
        (lambda _: RowCache(ramp(), None, 0.5), TypeError, "positional"),
        (lambda _: RowCache(ramp(), ratio=float("nan")), ValueError, "positive"),
        (lambda _: RowCache(ramp(), policy="fifo"), ValueError, "fifo"),
        (lambda _: RowCache(ramp().view(2, 5)), RuntimeError, "one batch dim"),
        (lambda _: RowCache(ramp().set("name", "items")), RuntimeError, "non-tensor"),
        (lambda _: RowCache(pytdict.lazy_stack([ramp()[0]])), RuntimeError, "lazy stack"),
        (lambda cache: cache.prepare([10]), IndexError, "id 10"),
        (lambda cache: cache.prepare([0.5]), RuntimeError, "integers"),
        (lambda cache: cache.prepare("one"), TypeError, "numbers"),
        (lambda cache: cache.prepare([1, 2, 3]), RuntimeError, "only 2 slots"),
        (lambda cache: cache.hold([0.0]), TypeError, "integers"),
        (lambda cache: cache.hold([0]), RuntimeError, "free"),
        (lambda cache: cache.reorder([1, 2]), RuntimeError, "10 rows"),
        (lambda cache: cache.load_(ramp().select("weight")), KeyError, "state"),
        (pickle.dumps, TypeError, "cannot be copied"),
    ],
)
def test_refusals(call, error, words):
    cache = RowCache(ramp(), 2)
    with pytest.raises(error, match=words):
        call(cache)
    assert cache.info() == (2,) + (0,) * 10


def test_threads_take_turns():
    cache, batches = RowCache(ramp(40_000), 10_000), 10
    ids = np.arange(40_000).reshape(4, -1)
    threads = [
        threading.Thread(target=lambda own=own: [cache.prepare(own) for _ in range(batches)])
        for own in ids
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(PATIENCE)
    assert cache.info().lookups == cache.info().hits + cache.info().misses == batches * ids.size
    cache.flush()
    assert (cache.table == ramp(40_000)).all()


def test_callback_cannot_use_the_cache(scratch):
    cache = RowCache(ramp(), 2)
    with pytest.raises(RuntimeError, match="callback"):
        cache.save("saved.tdict", progress=lambda *_: cache.flush())
    assert cache.admit(1) == 0


def test_forked_child_is_refused_and_writes_nothing():
    code = """
        import os, numpy as np, pytdict
        table = pytdict.TensorDict({"x": np.zeros(4)}, [4]).share_memory_()
        cache = pytdict.RowCache(table, 2)
        cache.slots["x"][cache.admit(1)] = 5
        if not os.fork():
            try:
                cache.flush()
            except RuntimeError as error:
                print("forked" in str(error), flush=True)
            cache.close()
            os._exit(0)
        os.wait()
        print(table["x"][1])
    """
    assert run_script(code).split() == ["True", "0.0"]


@pytest.mark.parametrize("path", ["t.tdict", "t.safetensors", "t"])
@pytest.mark.parametrize("user", [RowCache, pytdict.Bag, lambda td: pytdict.Bag(RowCache(td))])
def test_nothing_replaces_the_file_of_a_table_in_use(tmp_path, path, user):
    path = tmp_path / path
    ramp().flatten_keys().save(path)
    table = TensorDict(TensorDict.open(path, "r+"), [10])
    using = user(table.select("weight"))
    for replace in ramp(3).save, RowCache(ramp(3)).save, pytdict.ReplayBuffer(ramp(3), 3).save:
        with pytest.raises(RuntimeError, match="cut it off"):
            replace(path)
    if path.suffix != ".safetensors":
        with pytest.raises(RuntimeError, match="cut it off"):
            table.memmap_like(path)
    table["weight"][0] = 7
    assert TensorDict.open(path)["weight"][0].tolist() == [7, 7]
    del using
    gc.collect()
    ramp(3).flatten_keys().save(path)
    assert len(TensorDict.open(path)["weight"]) == 3


@pytest.mark.parametrize("which", ["table", "slots"])
@pytest.mark.parametrize("from_file", [False, True])
def test_a_caches_dicts_cannot_be_given_other_memory(tmp_path, which, from_file):
    ramp().save(tmp_path / "t.tdict")
    cache = RowCache(TensorDict.open(tmp_path / "t.tdict", "c") if from_file else ramp(), 10)
    for move in (
        lambda td: td.load_(tmp_path / "t.tdict"),
        lambda td: td.consolidate(inplace=True),
        lambda td: td.memmap_(tmp_path / "other"),
        TensorDict.memmap_,
        TensorDict.share_memory_,
        TensorDict.pin_memory_,
        TensorDict.unlock_,
    ):
        with pytest.raises(RuntimeError, match="belongs to a cache"):
            move(getattr(cache, which))


@pytest.mark.parametrize("opened_part", [False, True])
def test_no_directory_around_a_table_in_use_is_replaced(tmp_path, opened_part):
    whole = tmp_path / "whole"
    TensorDict({"emb": ramp(), "embers": ramp()}, [10]).save(whole)
    part = (
        TensorDict.open(whole / "emb", "r+") if opened_part else TensorDict.open(whole, "r+")["emb"]
    )
    with RowCache(part):
        for path in whole, whole / "emb", whole / "emb" / "state":
            with pytest.raises(RuntimeError, match="cut it off"):
                ramp().save(path)
        assert ramp(3).save(whole / "embers").equals(ramp(3))


def restore(cache):
    cache.write_back()
    cache.load_(cache.table.clone())


@pytest.mark.parametrize("leave", [RowCache.flush, restore])
@pytest.mark.parametrize(
    "notice", [RowCache.write_back, RowCache.reorder, RowCache.close, lambda it: it.prepare([5])]
)
def test_a_write_to_a_slot_of_an_emptied_cache_is_reported_once(leave, notice):
    table = TensorDict({"w": np.zeros(8)}, [8])
    cache = RowCache(table, 2)
    slots = cache.prepare([3])
    cache.slots["w"][slots] = 1
    leave(cache)
    cache.write_back()
    cache.slots["w"][slots] = 2
    with pytest.raises(RuntimeError, match="written after the cache had been emptied"):
        notice(cache)
    notice(cache)
    cache.close()
    assert table["w"].tolist() == [0, 0, 0, 1, 0, 0, 0, 0]


def test_a_late_write_is_noticed_though_the_slots_were_not_seen_before():
    cache = RowCache(TensorDict({"w": np.zeros(8)}, [8]), 2)
    slots = cache.prepare([5])
    cache.flush()
    cache.slots["w"][slots] = 9
    with pytest.raises(RuntimeError, match="emptied"):
        cache.write_back()
    cache.close()


def test_an_update_of_every_slot_reaches_the_rows_that_are_in():
    table = TensorDict({"w": np.ones(5)}, [5])
    with RowCache(table, 4) as cache:
        for ids in [1, 2, 3], [4]:
            cache.prepare(ids)
            cache.slots["w"][...] *= 2
            cache.flush()
    assert table["w"].tolist() == [1, 2, 2, 2, 2]
