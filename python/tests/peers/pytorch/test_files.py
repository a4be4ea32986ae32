"""Saving and loading torch dicts: tensordict's files, without its ways to lose them."""

import multiprocessing
import os
import pickle
import shutil
import signal
import sys

import numpy as np
import pytest
import tensordict
import torch
from pytdict.torch import TensorDict, lazy_stack, load, save


def ordinary(value):
    return TensorDict({"a": torch.full((3,), value), "n": {"b": torch.full((3, 2), value)}}, [3])


# The library writes the first, and tensordict the others.
KINDS = {
    "ordinary": ordinary,
    "with text": lambda value: ordinary(value).set("text", "words"),
    "stack": lambda value: lazy_stack(ordinary(value).unbind(0)),
}


@pytest.fixture(params=KINDS)
def make(request):
    return KINDS[request.param]


def test_each_package_reads_the_others_directory(make, tmp_path):
    make(1).save(tmp_path / "ours")
    make(2).as_tensordict().save(tmp_path / "theirs")
    assert make(1).equals(tensordict.load_memmap(tmp_path / "ours"))
    loaded = load(tmp_path / "theirs")
    assert loaded.equals(make(2)) and type(loaded) is type(make(2))


@pytest.mark.parametrize("name", ["d", "a.tdict", "a.safetensors", "a.npz", "a.lz4"])
def test_tensordicts_own_dict_is_saved_and_comes_back_as_ours(name, tmp_path):
    save(ordinary(1).as_tensordict(), tmp_path / name)
    for loaded in (load(tmp_path / name), TensorDict.open(tmp_path / name)):
        assert type(loaded) is TensorDict and loaded.equals(ordinary(1))


def test_saving_over_a_directory_spares_its_readers_and_its_other_files(make, tmp_path):
    make(1).set("stale", torch.ones(3)).save(tmp_path / "d")
    (tmp_path / "d" / "config.yaml").write_text("lr: 1")
    reader = load(tmp_path / "d")
    make(2).save(tmp_path / "d")
    assert reader.exclude("stale").equals(make(1)) and load(tmp_path / "d").equals(make(2))
    assert (tmp_path / "d" / "config.yaml").read_text() == "lr: 1"
    assert not list(tmp_path.rglob("stale*")) and os.listdir(tmp_path) == ["d"]


def test_a_save_that_fails_leaves_the_old_one(make, tmp_path):
    make(1).save(tmp_path / "d")
    td = make(2).set("z", tensordict.NonTensorData(lambda: "cannot be pickled", batch_size=[3]))
    before = td["a"].clone()
    with pytest.raises(Exception, match="pickle|local object"):
        td.memmap_(tmp_path / "d")
    assert load(tmp_path / "d").equals(make(1)) and os.listdir(tmp_path) == ["d"]
    assert not td.is_memmap() and torch.equal(td["a"], before)


@pytest.mark.parametrize("options", [{}, {"format": "memmap"}, {"progress": print}])
def test_a_dict_saved_to_its_own_directory_goes_on_writing_there(make, options, tmp_path):
    td = make(1).memmap_(tmp_path / "d")
    td.save(tmp_path / "d", **options)
    td.update_(ordinary(2))
    assert load(tmp_path / "d").equals(make(2))


@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 1)])
def test_a_missing_or_short_leaf_is_named(make, damage, tmp_path):
    make(1).save(tmp_path / "d")
    damage(next((tmp_path / "d").rglob("b.memmap")))
    with pytest.raises(RuntimeError, match="b.memmap"):
        load(tmp_path / "d")


def test_writes_reach_the_files_of_a_dict_that_was_locked_before(make, tmp_path):
    td = make(1).lock_().update_(ordinary(2)).add_(1)
    td.memmap_(tmp_path / "d").add_(1)
    assert load(tmp_path / "d").equals(make(4))


def test_a_mapped_leaf_is_saved_to_its_own_directory_under_another_key(tmp_path):
    old = ordinary(1).memmap_(tmp_path / "d")
    TensorDict({"a": torch.full((3,), 5), "before": old["a"]}, [3]).save(tmp_path / "d")
    assert (load(tmp_path / "d")["before"] == 1).all() and (old["a"] == 1).all()


def test_a_loaded_stack_is_saved_back_in_another_order(tmp_path):
    lazy_stack([ordinary(1), ordinary(2)]).save(tmp_path / "d")
    lazy_stack(load(tmp_path / "d").tensordicts[::-1]).save(tmp_path / "d")
    assert load(tmp_path / "d")["n", "b"][:, 0, 0].tolist() == [2, 1]


def test_text_that_was_changed_after_opening_is_saved(tmp_path):
    ordinary(1).set("text", "old").save(tmp_path / "a.tdict")
    td = TensorDict.open(tmp_path / "a.tdict", "c")
    td.set_("text", "new").save(tmp_path / "b.tdict")
    assert load(tmp_path / "b.tdict")["text"] == "new"


def test_the_working_directory_is_saved_to(make, scratch):
    for value in (1, 2):
        make(value).save(".")
    assert load(".").equals(make(2)) and "meta.json" in os.listdir()


@tensordict.tensorclass
class Pair:
    a: torch.Tensor
    n: TensorDict


@pytest.mark.parametrize("wrap", [Pair.from_tensordict, tensordict.TensorDictParams])
@pytest.mark.parametrize("name", ["d", "a.safetensors"])
def test_what_wraps_a_dict_is_saved_in_one_step_too(wrap, name, tmp_path):
    save(wrap(ordinary(1.0)), tmp_path / name)
    reader = load(tmp_path / name)
    save(wrap(ordinary(2.0)), tmp_path / name)
    assert (reader.get("a") == 1).all() and (load(tmp_path / name).get(("n", "b")) == 2).all()
    assert (tmp_path / name).is_dir() == (name == "d")
    assert isinstance(reader, Pair) == (name == "d" and wrap is not tensordict.TensorDictParams)


def test_saving_over_a_damaged_directory_mends_it(make, tmp_path):
    make(1).save(tmp_path / "d")
    (tmp_path / "d" / "meta.json").write_text("")
    make(2).save(tmp_path / "d")
    assert load(tmp_path / "d").equals(make(2))


def test_a_numbered_folder_of_the_users_is_no_member_of_a_stack(make, tmp_path):
    for path in ("d", "d/100", "d"):
        make(1).save(tmp_path / path)
    assert load(tmp_path / "d/100").equals(make(1))


def test_from_consolidated_opens_a_native_file(tmp_path):
    ordinary(1).save(tmp_path / "a.tdict")
    assert TensorDict.from_consolidated(tmp_path / "a.tdict").equals(ordinary(1))


def test_a_storage_whose_file_was_saved_over_is_not_entered(tmp_path):
    old = ordinary(1).memmap_(tmp_path / "d")["a"]
    td = TensorDict().memmap_(tmp_path / "d")
    with pytest.raises(RuntimeError, match="saved over"):
        td.make_memmap_from_storage("a", old.untyped_storage(), [3], dtype=old.dtype)
    assert load(tmp_path / "d").is_empty()


def test_a_key_that_the_format_would_lose_is_refused(tmp_path):
    with pytest.raises(RuntimeError, match="'shape'"):
        TensorDict({"shape": torch.ones(1)}).save(tmp_path / "d")
    assert not os.listdir(tmp_path)


class Marker:
    """Unpickling it makes a directory."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("name", ["d", "d.tdz"])
def test_nothing_is_unpickled_unless_that_is_allowed(name, tmp_path):
    path, mark = tmp_path / name, tmp_path / "unpickled"
    ordinary(1).set("object", Marker(str(mark))).save(path)
    shutil.rmtree(mark, ignore_errors=True)  # save() gives an archive back, loaded
    for read in (
        load,
        TensorDict.load,
        TensorDict.open,
        ordinary(0).load_memmap_,
    ):
        with pytest.raises(Exception, match="pickle"):
            read(path)
    assert not mark.exists()
    load(path, allow_pickle=True)
    assert mark.exists()


def test_writes_to_a_directory_that_was_loaded_to_read_stay_here(make, tmp_path):
    make(1).save(tmp_path / "d")
    load(tmp_path / "d", mode="r").update_(ordinary(2))
    assert load(tmp_path / "d").equals(make(1))


def test_training_after_a_load_leaves_the_checkpoint_alone(tmp_path):
    save(ordinary(1.0), tmp_path / "weights.tdict")
    assert load(tmp_path / "weights.tdict")["a"].add_(1).tolist() == [2] * 3
    assert load(tmp_path / "weights.tdict")["a"].tolist() == [1] * 3


@pytest.mark.parametrize("name", ["a.tdict", "a.safetensors", "a.consolidated"])
def test_rows_and_tensors_follow_a_file_that_has_gained_a_key(name, scratch):
    ordinary(0).save(name)
    td = TensorDict.open(name, "r+")
    row, tensor = td[1], td["n", "b"]
    td.save(name)
    td.unlock_().set("c", torch.zeros(3)).save(name)
    row["a"].fill_(1), tensor.fill_(2), td["c"].fill_(3)
    saved = TensorDict.open(name)
    assert saved["a"].tolist() == [0, 1, 0] and (saved["c"] == 3).all()
    assert (saved["n", "b"] == 2).all() or not hasattr(torch.UntypedStorage, "_swap_data_ptr_")


@pytest.mark.parametrize(
    ("loader", "target"), [(load, "d"), (load, "d/n"), (tensordict.load_memmap, "d/n")]
)
def test_a_nested_part_that_is_saved_keeps_its_files(target, loader, scratch):
    ordinary(0).save("d")
    td = loader("d")
    save(td["n"].copy().set("c", torch.zeros(3)), target)
    td["n", "b"].fill_(1)
    assert (load(target)["b"] == 1).all() and "c" in load(target)


def test_a_consolidated_dict_is_not_cut_off_from_its_file(scratch):
    td = ordinary(0).consolidate("a.consolidated")
    td.save("a.consolidated")
    with pytest.raises(RuntimeError, match="cut it off"):
        td.exclude("n").save("a.consolidated")
    td["a"].fill_(1)
    assert (load("a.consolidated")["a"] == 1).all()


def test_a_directory_that_tensordict_saved_over_with_less_opens_and_is_saved_to(scratch):
    tensordict.TensorDict(a=torch.ones(9), b=torch.ones(9)).memmap("d")
    tensordict.TensorDict(a=torch.zeros(2)).memmap("d")
    assert os.path.getsize("d/a.memmap") == 36
    assert TensorDict.open("d")["a"].tolist() == [0, 0]
    TensorDict(b=torch.zeros(1)).save("d")
    assert load("d").to_dict() == {"b": 0} and os.path.getsize("d/b.memmap.~1~") == 36


def killed_at(name, act):
    """In a child, at the first call of that function of os."""
    if not (child := os.fork()):
        setattr(os, name, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        try:
            act()
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL


@pytest.mark.parametrize("write", [TensorDict.consolidate, TensorDict.memmap])
def test_what_a_killed_writer_of_tensordicts_left_is_cleared(write, scratch):
    killed_at("replace", lambda: write(ordinary(1), "a.tdz"))
    assert len(os.listdir()) == 1
    write(ordinary(2), "a.tdz")
    assert os.listdir() == ["a.tdz"] and TensorDict.open("a.tdz").equals(ordinary(2))


def test_loading_finishes_a_save_that_tensordict_would_refuse(make, scratch):
    make(1).save("d")
    make(2).save("new")
    os.renames("new", "d/.%tdict-save/new")
    with open("d/meta.json", "w") as meta:
        meta.write('{"_type":"an unfinished save; opening it with libtdict finishes it"}')
    with pytest.raises(RuntimeError, match="unfinished save"):
        tensordict.load_memmap("d")
    assert load("d").equals(make(2)) and make(2).equals(tensordict.load_memmap("d"))


def test_an_archive_holds_the_dict_and_not_the_directory_that_it_came_from(scratch):
    ordinary(1).save("d")
    part = TensorDict.open("d", "c", keys=["a"], rows=range(1, 3))
    part["a"].add_(1)
    assert part.save("a.tdz").equals(TensorDict({"a": torch.full((2,), 2)}, [2]))


@pytest.mark.parametrize("name", ["d", "a.tdict", "a.safetensors", "a.consolidated"])
def test_strings_keep_the_dims_that_their_dict_lacks(name, scratch):
    np.savez("s.npz", s=np.array([["a", "b"], ["c", "d"]]), x=np.zeros((2, 2)))
    TensorDict.open("s.npz").save(name, format="memmap" if name == "d" else None)
    td = TensorDict.open(name)
    td.batch_size = [2, 2]
    assert td[1, 0]["s"] == "c"


OTHER_HANDLES = {
    "loaded to read": lambda path: load(path, mode="r"),
    "read-only": TensorDict.open,
    "copy-on-write": lambda path: TensorDict.open(path, "c"),
    "copy": lambda path: TensorDict.open(path, "r+").copy(),
}


@pytest.mark.parametrize("how", OTHER_HANDLES)
def test_writes_reach_a_directory_that_another_handle_was_saved_to(make, how, scratch):
    writer = make(0).memmap_("d")
    other = OTHER_HANDLES[how]("d")
    kinds = [type(it) for it in other.values(True, True)]
    result = other.save("d")
    writer[0]["a"].fill_(1), result[1]["a"].fill_(2)
    assert load("d")["a"].tolist() == [1, 2, 0]
    assert kinds == [type(it) for it in other.values(True, True)]


def test_what_was_written_to_a_private_mapping_is_saved(make, scratch):
    make(0).save("d")
    td = load("d", mode="r")
    td[0]["a"].fill_(1)
    td.save("d")
    assert load("d")["a"].tolist() == [1, 0, 0]


def test_no_save_ties_a_file_to_another_dict_or_key(make, scratch):
    td = make(0).memmap_("live")
    td.save(".")
    td.unlock_().set("best", td["a"]).save("live")
    load("live")[0]["a"].fill_(1)
    assert not load(".")["a"].any() and not load("live")["best"].any()


def test_a_renamed_key_is_saved_again_and_again(scratch):
    ordinary(0).save("d")
    td = load("d").rename_key_("a", "b")
    for value in (1, 2):
        td.save("d")
        td["b"].fill_(value)
        td.flush()
        assert (load("d")["b"] == value).all()


@pytest.mark.parametrize("mode", [None, "r"])
def test_a_dict_that_was_saved_over_is_pickled_with_its_own_values(make, mode, scratch):
    make(1).save("d")
    old = load("d", mode=mode)
    make(2).save("d")
    for protocol in (2, 5):
        assert pickle.loads(pickle.dumps(old, protocol)).equals(make(1))
    if mode is None:
        with pytest.raises(RuntimeError, match="removed or replaced"):
            old.flush()


def exit_with_sum(dicts):
    sys.exit(int(sum(it["a"][0] for it in dicts)))


def test_a_dict_that_was_saved_over_goes_to_a_new_process_with_its_own_values(scratch):
    dicts = []
    for kind, mode in [("with text", None), ("with text", "r"), ("ordinary", "r")]:
        KINDS[kind](1).save("d")
        dicts.append(load("d", mode=mode))
    ordinary(50).save("d")
    child = multiprocessing.get_context("spawn").Process(target=exit_with_sum, args=(dicts,))
    child.start()
    child.join()
    assert child.exitcode == 3


@pytest.mark.parametrize("change", [torch.Tensor.conj, torch.Tensor.t_])
@pytest.mark.parametrize("extra", [{}, {"text": "words"}])
def test_a_leaf_that_shows_its_file_otherwise_is_written_anew(change, extra, scratch):
    values = torch.arange(4).view(2, 2) * 1j
    TensorDict(a=values, **extra).save("d")
    td = load("d")
    td["a"] = change(td["a"])
    td.save("d")
    assert torch.equal(load("d")["a"], change(values))


def test_a_loaded_ragged_leaf_is_saved_elsewhere(scratch):
    TensorDict(a=torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])).save("d")
    assert load("d").save("e")["a"][1].tolist() == [1, 1, 1]


def test_a_refused_save_leaves_no_metadata_behind(scratch):
    td = ordinary(1).memmap_("d")
    with pytest.raises(RuntimeError, match="exists"):
        td.save("d", metadata={"step": "1"}, existsok=False)
    td.save("e")
    assert TensorDict.read_metadata("e") == {}
