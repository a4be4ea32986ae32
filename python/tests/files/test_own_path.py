"""No mapping goes stale, whatever is saved to its path, and none holds a descriptor."""

import os
import shutil
import subprocess
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
from processes import descriptor_count
from pytdict import TensorDict, lazy_stack

pytestmark = pytest.mark.usefixtures("scratch")
FILES = ["a.tdict", "a.safetensors", "a.consolidated"]


def saved(path):
    TensorDict({"x": np.zeros(2), "n": {"y": np.zeros(2)}}, [2]).save(path)
    return TensorDict.open(path, "r+")


def values(path, key="x"):
    return TensorDict.open(path)[key].tolist()


@pytest.mark.parametrize("mode", ["r", "c", "r+"])
@pytest.mark.parametrize("path", ["d", *FILES])
def test_writes_reach_the_path_after_another_handle_is_saved_there(path, mode):
    td = saved(path)
    row, array = td[1], td["n", "y"]
    TensorDict.open(path, mode).save(path)
    td.save(path)
    row["x"][...], array[0] = 1, 2
    td.flush()
    assert values(path) == [0, 1] and values(path, ("n", "y")) == [2, 0]


@pytest.mark.parametrize("path", ["d", *FILES])
def test_rows_follow_a_dict_that_has_gained_keys(path):
    td = saved(path)
    rows = [td[0]]
    for key in "ab":
        td.unlock_()
        td[key] = np.zeros(2)
        rows.append(td[1])
        td.save(path)
    rows[0]["x"][...], rows[1]["a"][...], td["b"][0] = 1, 2, 3
    assert [values(path, key) for key in "xab"] == [[1, 0], [0, 2], [3, 0]]


@pytest.mark.parametrize("path", ["d", *FILES])
def test_an_earlier_array_writes_to_the_path_or_not_at_all(path):
    td = saved(path).unlock_()
    array = td["x"]
    td["a"] = np.zeros(2)
    td.save(path)
    if path == "d":
        array[0] = 1
    assert array.flags.writeable == (path == "d") and values(path) == array.tolist()


@pytest.mark.parametrize("path", FILES)
def test_a_file_is_not_made_anew_under_another_writer(path):
    td = saved(path)
    other = TensorDict.open(path, "r+").unlock_()
    other["a"] = np.zeros(2)
    for saver in (other, td.exclude("n"), td[:1]):
        with pytest.raises(RuntimeError, match="open to write"):
            saver.save(path)
    td["x"][0] = 1
    assert values(path) == [1, 0]


@pytest.mark.parametrize(("target", "file"), [("d/n", "d/n"), ("d", "d")])
def test_a_nested_part_keeps_its_files(target, file):
    td = saved("d")
    nested = td["n"].copy()
    nested["z"] = np.ones(2)
    nested.save(target)
    td["n", "y"][0] = 1
    assert values(file, "y") == [1, 0] and values(file, "z") == [1, 1]


def test_another_process_goes_on_writing():
    td = saved("d")
    wait, go = os.pipe()
    if not (child := os.fork()):
        os.read(wait, 1)
        td["x"][0] = 1
        os._exit(0)
    td.unlock_().set("a", np.zeros(2)).save("d")
    os.write(go, b"!")
    assert os.waitpid(child, 0)[1] == 0 and values("d") == [1, 0]


@pytest.mark.parametrize("end", [shutil.rmtree, lambda path: TensorDict({}, []).save(path)])
def test_many_leaves_outlast_their_directory(end):
    td = TensorDict({f"k{i}": np.full(2, i) for i in range(100)}, [2]).memmap_("d")
    loaded = TensorDict.open("d")
    end("d")
    assert td["k99"].tolist() == loaded["k99"].tolist() == [99, 99]
    assert td.save("d")["k99"].tolist() == [99, 99]


@pytest.mark.parametrize("name", ["d", *FILES, "a.npz"])
def test_open_files_hold_no_descriptors_even_when_sent(name):
    before = descriptor_count()
    for i in range(3):
        TensorDict({"x": np.full(2, i)}, [2]).save(f"{i}{name}")
    shards = [TensorDict.open(f"{i}{name}") for i in range(3)]
    shards.append(TensorDict({"x": np.full(2, 3)}, [2]).memmap_("live.tdict"))
    received = ForkingPickler.loads(ForkingPickler.dumps(shards))
    assert descriptor_count() == before and [it["x"][0] for it in received] == [0, 1, 2, 3]


def test_a_checkpoint_around_a_live_dict_is_a_copy():
    td = saved("live")
    td.save(".")
    td["x"][0] = 1
    assert values(".") == [0, 0] and values("live") == [1, 0]


@pytest.mark.parametrize("key", ["a", "z"])
def test_two_keys_of_one_leaf_get_a_file_each(key):
    td = saved("d")
    TensorDict({key: td["x"], "x": td["x"], "y": td["x"]}, [2]).save("d")
    td["x"][0] = 1
    assert [values("d", it) for it in ("x", key, "y")] == [[1, 0], [0, 0], [0, 0]]


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_handle_flushes_a_leaf_that_another_has_renamed(mode):
    td = saved("d")
    other = TensorDict.load_memmap("d", mode=mode)
    for old, new in ("xa", "ab"):
        other.rename_key_(old, new).save("d")
    td["x"][0] = 1
    td.flush()
    assert values("d", "b") == [1, 0]


def test_a_dict_that_is_saved_after_the_last_member_of_a_stack_is_not_removed():
    stack = lazy_stack([saved("member")] * 2)
    stack.save("d")
    saved("d/2")
    with pytest.raises(FileExistsError, match="'2'"):
        stack.save("d")
    assert values("d/2") == [0, 0] and len(TensorDict.open("d")) == 2


@pytest.mark.parametrize("path", ["d", *FILES])
def test_a_save_over_hard_links_to_its_own_files_is_a_copy(path):
    td = saved(path)
    subprocess.run(["cp", "-al", path, f"copy-{path}"], check=True)
    td.save(f"copy-{path}")
    td["x"][0] = 1
    assert values(path) == [1, 0] and values(f"copy-{path}") == [0, 0]
