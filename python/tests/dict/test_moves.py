"""What was taken from a dict before it moved follows it, or refuses to write."""

import weakref

import numpy as np
import pytest
from pytdict import Ledger, Optimizer, RowCache, State, StatefulTensor, TensorDict, memory
from scaling import malloc_in_use

pytestmark = pytest.mark.filterwarnings("ignore:the memory is usable")

MOVES = {
    "shared": lambda td: td.share_memory_(),
    "nameless file": lambda td: td.memmap_(),
    "directory": lambda td: td.memmap_("saved"),
    "file": lambda td: td.memmap_("saved.tdict"),
    "consolidated": lambda td: td.consolidate("saved.bin", inplace=True),
    "pinned": lambda td: td.pin_memory_(),
    "grown": lambda td: td.extend_(td.clone()),
}
each_move = pytest.mark.parametrize("move", MOVES.values(), ids=list(MOVES))


@each_move
@pytest.mark.parametrize("width", [1, 1 << 17], ids=["small", "without the GIL"])
def test_views_follow(move, width, scratch):
    td = TensorDict({"a": np.zeros((3, width)), "n": {"b": np.zeros(3)}}, [3])
    row, some, nested = td[1], td.select("a")[2:], td[:1]["n"]
    move(td)
    row["a"][...] = 1
    some.fill_("a", 2)
    nested.update_({"b": [3]})
    td["n", "b"][1] = 4
    assert (td["a"][:3, 0].tolist(), td["n", "b"][0], row["n", "b"]) == ([0, 1, 2], 3, 4)


@each_move
@pytest.mark.parametrize("width", [1, 1 << 17], ids=["small", "without the GIL"])
def test_the_views_of_a_part_follow_it_and_those_of_the_whole_stay(move, width, scratch):
    data = TensorDict({"a": np.zeros((4, width)), "n": {"b": np.zeros(4)}}, [4])
    train = data[1:]
    row, nested, array = train[0], train.select("n")["n"][1:], train["a"]
    sibling, whole_array = data[1], data["a"]
    move(train)
    row.fill_("a", 1)
    nested["b"][0] = 2
    sibling.fill_("a", 3)
    whole_array[2] = 4
    assert (train["a"][:3, 0].tolist(), train["n", "b"][:3].tolist()) == ([1, 0, 0], [0, 2, 0])
    assert (data["a"][:, 0].tolist(), data["n", "b"].any()) == ([0, 3, 4, 0], False)
    assert not array.flags.writeable


@each_move
def test_an_optimizer_and_a_payload_follow_a_part(move, scratch):
    data = TensorDict({"w": np.zeros(4, np.float32), "p": np.zeros(4)}, [4])
    train = data[:2]
    optimizer = Optimizer(train.select("w"), "sgd", lr=1)
    tensor = StatefulTensor(Ledger("ram"), train["p"])
    move(train)
    optimizer.step({"w": np.ones(2, np.float32)})
    tensor.copy_payload_([1, 2])
    assert (train["w"][:2].tolist(), train["p"][:2].tolist()) == ([-1, -1], [1, 2])
    assert not (data["w"].any() or data["p"].any())


@each_move
def test_a_cache_over_a_view_of_a_part_writes_back_to_that_part(move, scratch):
    data = TensorDict({"w": np.zeros(4)}, [4])
    train = data[2:]
    with RowCache(train.select("w"), 1) as cache:
        slots = cache.prepare([1])
        move(train)
        cache.slots["w"][slots] = 5
    assert (train["w"][:2].tolist(), data["w"].any()) == ([0, 5], False)


@pytest.mark.parametrize("step", [lambda td: td[1:], lambda td: td.select("a")[1:].set("b", "")])
def test_a_view_remembers_only_the_dicts_that_are_still_there(step):
    first = td = TensorDict({"a": np.zeros(40_002)}, [40_002])[1:]
    before = malloc_in_use()
    for _ in range(20_000):
        previous, td = td, step(td)
    assert malloc_in_use() - before < 200_000
    first.share_memory_()
    td.fill_("a", 1)
    assert first["a"].sum() == previous["a"].sum() == 20_001


def test_a_leaf_that_is_bound_again_and_again_remembers_each_dict_once():
    data = TensorDict({"a": np.zeros(4)}, [4])
    train, other = data[:2], TensorDict({}, [2])
    before = malloc_in_use()
    for _ in range(20_000):
        train["a"] += 1
        other["a"] = train["a"]
        train["a"] = other["a"]
    assert malloc_in_use() - before < 200_000


def carry_by_update(data, td, _):
    return td.update(data[:8]).pin_memory_()


def carry_by_set(data, td, _):
    return data[:8].set("step", td["step"]).pin_memory_()


def log_a_part(data, td, log):
    batch = data[:8]
    log.append(batch["y"])
    return batch.pin_memory_()


def log_a_whole(data, td, log):
    batch = data[:8].set("id", np.ones(8))
    log.append(batch.pop("id"))
    return batch.pin_memory_()


@pytest.mark.parametrize("step", [carry_by_update, carry_by_set, log_a_part, log_a_whole])
def test_a_staging_loop_keeps_no_earlier_batch(step):
    data = TensorDict({"x": np.ones((16, 1000)), "y": np.ones(16)}, [16])
    td, log = TensorDict({"step": np.zeros(8)}, [8]), []
    before = memory.info("cpu").requested
    for _ in range(50):
        td = step(data, td, log)
    assert 0 < memory.info("cpu").requested - before < 4 * data[:8].bytes()


def test_a_view_from_before_a_staging_loop_keeps_only_its_own_batch():
    data = TensorDict({"x": np.ones((16, 1000)), "s": list("abcdefghijklmnop")}, [16])
    td = data[:8].copy()
    first, before = td[1], memory.info("cpu").requested
    for _ in range(50):
        td.update(data[:8]).pin_memory_()
    assert memory.info("cpu").requested - before < 3 * data[:8].bytes()
    assert first["x"].sum() == 1000


def test_a_view_follows_a_part_again_after_a_copy_of_that_has_grown():
    train = TensorDict({"x": np.zeros(8)}, [8])[:4]
    row = train[1:2]
    longer = train.pin_memory_().copy().extend_({"x": [1.0]})
    train.share_memory_()
    row.fill_("x", 7)
    assert (train["x"].tolist(), longer["x"].tolist()) == ([0, 7, 0, 0], [0, 0, 0, 0, 1])


def test_a_view_sees_a_second_move_with_a_nested_dict_between_the_leaves():
    entries = {"a": np.zeros(4), "n": {"b": np.zeros(4)}, "z": np.zeros(4), "s": list("abcd")}
    part = TensorDict(entries, [4])[:2]
    row = part[1]
    part.pin_memory_().share_memory_()
    with pytest.raises(RuntimeError, match="could not follow"):
        row.update_({"s": "q"})


def test_a_view_follows_the_rest_of_a_part_after_one_leaf_has_grown():
    tree = TensorDict({"a": np.zeros(4), "b": np.zeros(4)}, [4])[:2]
    tree.batch_size = []
    view = tree.select("b")
    tree.append_("a", np.ones(1)).share_memory_()
    view.fill_("b", 7)
    assert tree["b"].tolist() == [7, 7]


def test_a_long_line_of_dicts_that_are_all_kept_takes_linear_memory():
    first = td = TensorDict({"a": np.zeros(4)}, [4])[:2].select("a")
    steps, before = [], malloc_in_use()
    for _ in range(2000):
        td = td.copy()
        steps += td, td.select("a")
    assert malloc_in_use() - before < 2000 * 4000
    first.share_memory_()
    steps[-1].fill_("a", 1)
    assert first["a"].tolist() == [1, 1]


@each_move
def test_a_renamed_leaf_of_a_view_follows_a_part(move, scratch):
    part = TensorDict({"a": np.zeros(4)}, [4])[:3]
    view = part[1:2].rename_key_("a", ("n", "b"))
    move(part)
    view["n", "b"][...] = 1
    assert part["a"][:3].tolist() == [0, 1, 0]


def test_a_view_follows_to_files_that_are_not_mapped_yet(scratch):
    td = TensorDict({f"k{i}": np.zeros(2) for i in range(70)}, [2]).clone()
    row = td[1]
    td.memmap_("saved")
    row["k69"][...] = 1
    assert TensorDict.open("saved")["k69"].tolist() == [0, 1]


@each_move
def test_arrays_become_read_only(move, scratch):
    bound = np.zeros(3)
    td = TensorDict({"a": bound, "b": np.zeros(3)}, [3])
    taken = [td["b"] for _ in range(5)] + [td[1:]["b"]]
    move(td)
    for array in bound, *taken:
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 1
    td["a"][0] = 1


def test_arrays_whose_leaf_stays_can_be_written():
    td = TensorDict({"a": np.zeros(3), "n": {"b": np.zeros(3)}}, [3]).clone()
    stays, goes = td["a"], td["n", "b"]
    td["n"].share_memory_()
    td[:2].share_memory_()
    td.pin_memory()
    stays[0] = 1
    assert td["a"][0] == 1 and not goes.flags.writeable


def test_watching_keeps_no_array_alive():
    td = TensorDict({"a": np.zeros(3)}, [3])
    reference = weakref.ref(td["a"])
    assert reference() is None


def test_a_view_that_cannot_follow_says_so():
    td = TensorDict({"strided": np.zeros((2, 3)).T, "plain": np.zeros(3)}, [3])
    row = td[1]
    td.share_memory_()
    with pytest.raises(RuntimeError, match="'strided'.*could not follow"):
        row.zero_()
    td = TensorDict({"a": np.zeros(3)}, [3])
    row = td[1]
    memory.move(td, "ram")
    with pytest.raises(RuntimeError, match="could not follow"):
        row.set_("a", 1)


def test_one_array_under_two_keys_is_shared_once():
    array = np.zeros(2)
    td = TensorDict({"a": array, "n": {"b": array}}, [2]).share_memory_()
    td["a"][0] = 1
    assert td["n", "b"].tolist() == [1, 0]


@each_move
def test_an_optimizer_of_a_view_follows(move, scratch):
    td = TensorDict({"w": np.zeros(2, np.float32), "half": np.zeros(2, np.float16)}, [2])
    optimizer = Optimizer(td.select("w")[:2], "sgd", lr=1, rounded={"w": td["half"]})
    move(td)
    optimizer.step({"w": np.ones(2, np.float32)})
    assert td["w"][:2].tolist() == td["half"][:2].tolist() == [-1, -1]


@each_move
def test_a_stateful_tensor_follows(move, scratch):
    td = TensorDict({"w": np.zeros(2), "other": np.zeros(2)}, [2])
    tensor = StatefulTensor(Ledger("ram"), td["w"])
    move(td)
    tensor.copy_payload_([1, 2]).payload[0] += 2
    assert td["w"][:2].tolist() == [3, 2]
    with pytest.raises(RuntimeError, match="would not follow"):
        tensor.move_("ram")


def test_payloads_that_have_followed_move_once_their_dict_has_gone():
    td, ledger = TensorDict({"w": np.zeros(2), "other": np.ones(2)}, [2]).clone(), Ledger("ram")
    tensors = [StatefulTensor(ledger, td[key]) for key in ("w", "other", "w")]
    td.pin_memory_().fill_("w", 5)
    del td
    tensors[0].move_("ram").payload[0] = 6
    assert [it.payload.tolist() for it in tensors] == [[6, 5], [1, 1], [6, 5]]


def test_an_optimizer_or_payload_that_cannot_follow_says_so():
    td = TensorDict({"w": np.zeros(2, np.float32)}, [2])
    optimizer, ledger = Optimizer(td[:1]), Ledger("ram")
    tensor = StatefulTensor(ledger, td["w"], State.COMPUTE)
    memory.move(td, "ram")
    step = lambda: optimizer.step({"w": np.ones(1, np.float32)})  # noqa: E731
    for call in (
        step,
        optimizer.state_dict,
        ledger.place,
        lambda: tensor.move_into_(np.zeros(2)),
        lambda: tensor.move_("ram"),
        lambda: tensor.copy_payload_([1, 1]),
    ):
        with pytest.raises(RuntimeError, match="could not follow"):
            call()
