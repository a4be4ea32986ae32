"""Sharing by name, mapping and saving."""

import os
import subprocess
import sys

import numpy as np
import pytdict
import pytest
from pytdict import TensorDict, lazy_stack

pytestmark = pytest.mark.usefixtures("scratch")
FORMATS = ["d", "d.tdict", "d.consolidated", "d.tdz", "d.safetensors", "d.npz", "d.lz4"]


def sample(rows=4):
    nested = {"b": np.arange(rows * 2, dtype=np.float32).reshape(rows, 2)}
    return TensorDict({"a": np.arange(rows), "n": nested, "tag": "text"}, [rows])


@pytest.mark.parametrize("path", FORMATS)
def test_every_format_round_trips(path):
    sample().save(path)
    assert os.path.isdir(path) == (path == "d")
    opened = TensorDict.open(path, verify=True)
    assert opened.equals(sample()) and opened.is_memmap() and opened.is_locked
    part = TensorDict.open(path, keys=[("n", "b")], rows=range(1, 3))
    assert part.equals(sample()[1:3].select("n"))


def test_keys_that_are_none_or_ambiguous_are_refused():
    sample().save("a.tdict")
    with pytest.raises(ValueError, match="one or more"):
        TensorDict.open("a.tdict", keys=[])
    with pytest.raises(TypeError, match="one key or several"):
        TensorDict.open("a.tdict", keys=("n", "b"))


def test_metadata_is_not_dropped_by_a_save_to_its_own_path():
    sample().save("a.tdict")
    td = TensorDict.open("a.tdict", "r+")
    td.save("a.tdict", metadata={"by": "me"})
    td.save("b.npz")
    assert TensorDict.read_metadata("a.tdict") == TensorDict.read_metadata("b.npz") == {"by": "me"}


@pytest.mark.parametrize("path", ["d", "d.tdict"])
def test_a_save_to_its_own_path_reports_its_end(path):
    seen = []
    sample().memmap_(path).save(path, progress=lambda *n: seen.append(n))
    assert seen == [(sample().bytes(),) * 2]


def test_format_metadata_and_progress():
    seen = []
    sample().save(
        "w", format="safetensors", metadata={"by": "é"}, progress=lambda *n: seen.append(n)
    )
    assert TensorDict.read_metadata("w") == {"by": "é"}
    assert seen[-1] == (sample().bytes(),) * 2
    with pytest.raises(ZeroDivisionError):
        sample().save("w.tdict", progress=lambda *_: 1 / 0)
    with pytest.raises(ValueError, match="no format is called 'zip'"):
        sample().save("w", format="zip")


@pytest.mark.parametrize("path", ["d", "deep/er/d", "d.tdict"])
@pytest.mark.parametrize("rows", [4, 200_000])
def test_memmap_moves_in_place_and_writes_through(path, rows):
    td = sample(rows)
    nested = td["n"]
    assert td.memmap_(path) is td
    assert td.is_memmap() and td.is_locked and str(td.saved_path) == path
    assert nested is td["n"] and nested.is_memmap()
    nested["b"][1] = -1
    td[0] = td[2]
    td.flush()
    assert TensorDict.open(path).equals(td)
    assert TensorDict.open(path)["n", "b"][1].tolist() == [-1, -1]


def test_memmap_of_a_lazy_stack_keeps_its_members():
    members = [TensorDict({"a": np.ones(n), f"own{n}": np.ones(1)}) for n in (1, 2)]
    stack = lazy_stack(members).memmap_("d")
    assert stack[1] is members[1] and members[1].is_memmap()
    members[1].zero_()
    assert TensorDict.load_memmap("d")[1]["own2"].tolist() == [0]


@pytest.mark.parametrize("move", ["share_memory_", "memmap_"])
def test_a_large_move_keeps_handles_and_values(move):
    td = sample(200_000)
    nested = td["n"]
    getattr(td, move)()
    assert td.equals(sample(200_000)) and td.is_locked
    assert (
        nested is td["n"] and nested.is_shared() == (move == "share_memory_") != nested.is_memmap()
    )


@pytest.mark.parametrize("rows", [4, 200_000])
def test_a_move_that_is_refused_changes_nothing(rows):
    td = sample(rows).lock_()
    for move in td["n"].share_memory_, td["n"].memmap_, lambda: td["n"].memmap_("d"):
        with pytest.raises(RuntimeError, match="locked"):
            move()
    assert not td.is_shared() and td["n"].is_locked and not os.listdir()
    with pytest.raises(RuntimeError, match="shared"):
        sample().share_memory_().memmap_("d")
    with pytest.raises(RuntimeError, match="copy_existing"):
        sample().memmap_("d").memmap_("e")


@pytest.mark.parametrize("path", [None, "d", "new/d.tdict"])
def test_memmap_like_gives_zeros(path):
    td = sample()[0].expand(1000).memmap_like(path)
    assert td.is_memmap() and td.batch_size == (1000,) and td["tag"] == "text"
    assert not td.any()
    td[7] = sample()[3]
    assert (td if path is None else TensorDict.open(path))["a"].sum() == 3


@pytest.mark.parametrize("mode, reaches", [(None, True), ("r+", True), ("r", False)])
def test_load_memmap_modes(mode, reaches):
    sample().memmap("d")
    td = pytdict.load_memmap("d", mode=mode)
    assert not td.is_locked
    td.zero_()
    assert (TensorDict.open("d")["a"].sum() == 0) == reaches


@pytest.mark.parametrize("again", ["memmap_", "memmap", "save"])
@pytest.mark.parametrize("path", ["d", "d.tdict"])
@pytest.mark.parametrize("loaded", [False, True])
def test_saving_a_dict_where_it_is_cuts_nobody_off(again, path, loaded):
    td = sample().memmap_(path)
    td = TensorDict.load_memmap(path) if loaded else td
    other = TensorDict.open(path)
    getattr(td, again)(path)
    td.zero_()
    assert not other.any()
    td.unlock_().set("new", np.ones(4))
    getattr(td, again)(path)
    td["new"][0] = 7
    assert TensorDict.open(path)["new"].tolist() == [7, 1, 1, 1]
    assert td.is_locked == (again == "memmap_")


def test_memmap_with_no_path_keeps_a_directory_up_to_date():
    td = sample().memmap_("d").unlock_()
    td["a"], td["n", "b"] = td["n", "b"], td["a"]
    assert TensorDict.open("d").equals(sample())
    assert TensorDict.open(td.memmap_().saved_path).equals(td)


@pytest.mark.parametrize("path", ["d", "d.tdict", "d.safetensors"])
@pytest.mark.parametrize("part", [{"keys": ["a"]}, {"rows": range(2)}, {}])
def test_memmap_with_no_path_never_saves_a_part_over_the_whole(path, part):
    sample().save(path)
    TensorDict.open(path, "r+", **part).memmap_()["a"][0] = 9
    assert TensorDict.open(path).equals(sample().set_at_("a", 9, 0))


def test_load_memmap_in_place_binds_the_files():
    sample().memmap("d")
    earlier = np.zeros(4, int)
    TensorDict({"a": earlier}, [4]).load_memmap_("d").fill_("a", 5)
    assert not earlier.any() and TensorDict.open("d")["a"].tolist() == [5] * 4


def test_a_format_that_takes_no_writes_cannot_be_memmapped():
    for write in sample().memmap, sample().memmap_, sample().memmap_like:
        with pytest.raises(ValueError, match="use save"):
            write("d.npz")


@pytest.mark.parametrize("rows", [4, 200_000])
def test_a_dict_in_two_places_can_be_shared(rows):
    inner = sample(rows)
    td = TensorDict({"obs": inner, "next": inner}, [rows]).share_memory_()
    assert td.is_shared() and td["obs"] is td["next"] is inner and inner.equals(sample(rows))


@pytest.mark.parametrize("rows", [4, 200_000])
def test_the_first_write_of_a_row_makes_the_leaves(rows):
    td, row = TensorDict({"a": np.ones((2, rows, 3))}, [2, rows]), sample(rows).exclude("tag")
    with pytest.raises(RuntimeError, match="shape"):
        td[1] = row.copy().set("a", np.ones((rows, 2)))
    assert list(td.keys()) == ["a"]
    td.del_("a")[1] = row
    assert td[1].equals(row) and not td[0].any()


def test_existsok():
    os.mkdir("d")
    sample().memmap("d", existsok=False)
    for write in sample(2).memmap, sample(2).memmap_like, sample(2).save:
        with pytest.raises(RuntimeError, match="exists"):
            write("d", existsok=False)
    assert len(TensorDict.open("d")) == 4


def test_consolidate():
    assert sample().consolidate().is_consolidated()
    assert sample().consolidate(share_memory=True).is_shared()
    sample().consolidate("c").fill_("a", 9)
    private = pytdict.from_consolidated("c")
    assert private["a"].tolist() == [9] * 4
    private.zero_()
    assert TensorDict.open("c")["a"].tolist() == [9] * 4


def test_bad_files_are_named():
    with pytest.raises(FileNotFoundError, match="missing"):
        TensorDict.load_memmap("missing")
    sample().save("d")
    os.truncate("d/a.memmap", 3)
    with pytest.raises(RuntimeError, match="a.memmap"):
        TensorDict.load_memmap("d")
    with pytest.raises(ValueError, match="mode"):
        TensorDict.open("d", "w")


def test_pickles_are_never_loaded():
    np.savez("p.npz", good=np.ones(2), bad=np.array([{}]))
    with pytest.raises(RuntimeError, match="skip_pickles=True"):
        TensorDict.open("p.npz")
    with pytest.warns(UserWarning, match="bad"):
        assert list(TensorDict.open("p.npz", skip_pickles=True).keys()) == ["good"]


def test_an_unrelated_process_attaches_by_name():
    name = f"pytdict-test-{os.getpid()}"
    td = sample().share_memory_(name, non_tensor_bytes=20)
    assert [segment.in_use for segment in pytdict.list_segments() if segment.name == name] == [True]
    code = f"import pytdict; pytdict.TensorDict.attach({name!r})[1] = dict(a=7, tag='mine')"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert td["a"].tolist() == [0, 7, 2, 3]
    assert td["tag"] == ["text", "mine", "text", "text"]
    del td
    with pytest.raises(FileNotFoundError, match=name):
        TensorDict.attach(name)


@pytest.mark.parametrize("filename", ["f", None])
def test_consolidating_in_place_leaves_the_old_path_alone(filename):
    td = sample().memmap_("d")
    td.consolidate(filename, inplace=True).zero_().memmap_()
    assert TensorDict.open("d").equals(sample())
    assert str(getattr(td, "saved_path", None)) == str(filename)


@pytest.mark.parametrize(
    "leave",
    [
        lambda td: td.load_("d"),
        lambda td: TensorDict.load_memmap("d", out=td),
        lambda td: td.consolidate(inplace=True),
    ],
)
def test_a_shared_dict_stays_in_its_segment(leave):
    sample().save("d")
    td = sample().share_memory_()
    with pytest.raises(RuntimeError, match="cannot leave the segment"):
        leave(td)
    assert td.is_shared()


@pytest.mark.parametrize(
    "leave",
    [
        lambda td: td.load_("d"),
        lambda td: td.memmap_("d"),
        lambda td: td.consolidate(inplace=True),
    ],
)
@pytest.mark.parametrize("whole", ["nested", "stacked", "added to"])
def test_a_partly_shared_dict_stays_in_its_segment(leave, whole):
    part = TensorDict({"x": np.zeros(2)}, [2]).share_memory_()
    seen = part["x"]
    td = {
        "nested": lambda: TensorDict({"n": part, "k": np.zeros(2)}, [2]),
        "stacked": lambda: pytdict.lazy_stack([part.clone(), part]),
        "added to": lambda: part.unlock_().set("k", np.zeros(2)),
    }[whole]()
    td.save("d")
    with pytest.raises(RuntimeError, match="shared dict cannot"):
        leave(td)
    assert np.shares_memory(part["x"], seen)


def test_a_save_to_its_own_path_leaves_shared_entries_in_their_segment():
    td, part = sample().memmap_("d").unlock_(), sample().share_memory_()
    with pytest.raises(RuntimeError, match="shared dict cannot"):
        td.set("part", part).save("d")
    assert part.is_shared() and TensorDict.open("d").equals(sample())


def test_loading_into_a_dict_keeps_its_device():
    sample().save("d")
    td = sample().to("ram").zero_().load_("d")
    assert td.device == "ram" and td.equals(sample())
