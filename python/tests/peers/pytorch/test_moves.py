"""Tensors that were taken from a dict before it moved follow it."""

import weakref

import numpy as np
import pytdict
import pytest
import torch
from pytdict import memory
from pytdict._torch.moves.storages import CAN_SWAP
from pytdict._torch.private_api import access
from pytdict.torch import EmbeddingBag, LazyStackedTensorDict, TensorDict, load

pytestmark = pytest.mark.filterwarnings("ignore:the memory is usable")
needs_swap = pytest.mark.skipif(
    not CAN_SWAP,
    reason="this PyTorch cannot give a storage other memory",
)

MOVES = {
    "nameless file": lambda td: td.memmap_(),
    "directory": lambda td: td.memmap_("saved"),
    "by tensordict": lambda td: td.set("note", "text").memmap_("saved"),
    "file": lambda td: td.memmap_("saved.tdict"),
    "consolidated": lambda td: td.consolidate(inplace=True),
    "pinned": lambda td: td.pin_memory_(),
    "ram": lambda td: memory.move(td, "ram"),
    "grown": lambda td: td.extend_(td.clone()),
}


@pytest.mark.parametrize("move", [*MOVES.values(), TensorDict.share_memory_], ids=[*MOVES, "shm"])
def test_an_array_over_a_leaf_keeps_its_memory(move, scratch):
    if move is TensorDict.share_memory_ and not CAN_SWAP:
        pytest.skip("this PyTorch does the sharing itself, and frees the array's memory")
    large = 1 << 24  # so that freeing it would unmap it
    td = TensorDict({"a": torch.ones(large), "b": torch.ones(large)}, [large])
    arrays = [td["a"].numpy()]
    if move is not TensorDict.share_memory_:
        arrays.append(np.from_dlpack(td["b"][::2]))
    move(td)
    assert all(array[-1] == 1 for array in arrays)


VIEWS = {
    "row": lambda td: td[1],
    "row of rows": lambda td: td[1:][0],
    "by tensordict": lambda td: td[..., None][1],
    "unbound": lambda td: td.unbind(0)[1],
    "iterated": lambda td: list(td)[1],
    "split": lambda td: td.split(1)[1],
    "chunk": lambda td: td.chunk(3)[1],
    "narrowed": lambda td: td.narrow(0, 1, 1),
    "viewed": lambda td: td.view(3, 1).flatten().unflatten(0, (1, 3))[0, 1],
    "reshaped": lambda td: td.reshape(1, 3).permute(1, 0).transpose(0, 1).squeeze(0)[1],
    "expanded": lambda td: td.unsqueeze(0).expand(2, 3)[1, 1],
    "selected": lambda td: td.select("a", ("n", "b"))[1].exclude("other"),
    "other keys": lambda td: td[1].flatten_keys().unflatten_keys(),
    "renamed": lambda td: td.rename("rows")[1],
    "stacked": lambda td: LazyStackedTensorDict(td[1]).lock_(),
    "locked": lambda td: td[1].lock_(),
}


@pytest.mark.parametrize("move", MOVES.values(), ids=list(MOVES))
@pytest.mark.parametrize("is_part", [False, True], ids=["held", "part"])
def test_dicts_follow_whoever_else_has_the_leaves(move, is_part, scratch):
    whole = TensorDict({"a": torch.zeros(4), "n": {"b": torch.zeros(4, 2)}}, [4])
    td = whole[1:] if is_part else whole[1:].clone()
    held, views = td.copy(), {name: make(td) for name, make in VIEWS.items()}
    nested = td[1]["n"]
    views["locked"].values(True, True)
    move(td)
    for count, (name, view) in enumerate(views.items(), 1):
        view += 1
        assert (td["a"][:3].tolist(), td["n", "b"].sum()) == ([0, count, 0], 2 * count), name
    nested.zero_()
    assert not (td["n", "b"].any() or whole["a"].any()) and held.batch_size == (3,)


def test_the_views_of_the_whole_and_shallow_copies_stay_with_their_leaves(scratch):
    data = TensorDict({"a": torch.zeros(3)}, [3])
    train = data[:2]
    sibling, copy = data[0], train.copy()
    train.memmap_("saved")
    sibling.fill_("a", 1)
    copy[1].fill_("a", 2)
    assert (data["a"].tolist(), load("saved")["a"].tolist()) == ([1, 2, 0], [0, 0])


@pytest.mark.parametrize("move", MOVES.values(), ids=list(MOVES))
def test_views_of_leaves_that_overlap_follow_their_own(move, scratch):
    steps = torch.zeros(5)
    td = TensorDict({"obs": steps[:-1], "next": {"obs": steps[1:]}}, [4])
    row, flat, unknown = td[1], td[2].flatten_keys(), td[2].flatten_keys("/")
    move(td)
    row["next", "obs"].fill_(1)
    flat["next.obs"].fill_(2)
    with pytest.raises(RuntimeError, match="read-only"):
        unknown["next/obs"].fill_(3)
    assert (td["obs"].any(), td["next", "obs"][:4].tolist()) == (False, [0, 1, 2, 0])


def test_a_view_of_a_leaf_that_has_not_grown_stays():
    flat = torch.zeros(4)
    td = TensorDict({"all": flat[:3], "some": flat[1:2]}, [])
    view = td.select("some")
    td.append_("all", torch.ones(1))
    view["some"].fill_(2)
    assert (td["some"].item(), td["all"].tolist()) == (2, [0, 0, 0, 1])


def test_a_modules_data_stays_with_the_module(scratch):
    net = torch.nn.Linear(1, 1)
    weights = TensorDict.from_module(net)
    live = weights.data
    weights.memmap_("saved")
    live.fill_("weight", 7)
    assert net.weight.item() == 7 != load("saved")["weight"].item()


def test_a_view_that_is_being_trained_follows_as_itself(scratch):
    td = TensorDict({"a": (held := torch.zeros(2))}, [2])
    row = td[:1]
    optimizer = torch.optim.SGD([row["a"].requires_grad_()], lr=1)
    td.memmap_("saved")
    row["a"].sum().backward()
    optimizer.step()
    assert (td["a"].tolist(), held.tolist()) == ([-1, 0], [0, 0])


def test_views_of_leaves_that_a_dict_no_longer_has_are_not_looked_at_again():
    data, td, log = TensorDict({"a": torch.zeros(4)}, [4]), TensorDict({}, [2]), []
    for _ in range(10):
        log.append(td.update(data[:2]).pin_memory_().select("a"))
    assert len(access.views_of(td)) == 1
    row = log[0][1]
    log[0].memmap_()
    row.fill_("a", 1)
    assert log[0]["a"].tolist() == [0, 1]


def test_a_flattened_view_follows_a_nested_dict_that_moves_by_itself(scratch):
    td = TensorDict({"a": torch.zeros(4), "n": {"b": torch.zeros(4)}}, [4])[:2]
    flat = td.flatten_keys()
    rows = td[0].flatten_keys(), flat[1]
    td["n"].memmap_()
    for view in flat, *rows:
        view += 1
    assert td["a"].tolist() == td["n", "b"].tolist() == [2, 2]


def test_a_view_that_was_shared_stays_so(scratch):
    td = TensorDict({"a": torch.zeros(3)}, [3])
    shared = td.select("a").share_memory_()
    td.memmap_("saved")
    assert shared["a"].is_shared() and shared["a"].data_ptr() != td["a"].data_ptr()


@pytest.mark.parametrize("move", MOVES.values(), ids=list(MOVES))
def test_a_view_of_a_transposed_leaf_refuses_to_write(move, scratch):
    td = TensorDict({"a": torch.ones(2, 3).T}, [3])
    row, same = td[1], td.select("a")
    move(td)
    with pytest.raises(RuntimeError, match="if its dict has moved"):
        row["a"].zero_()
    if len(td) == len(same):
        same.fill_("a", 2)
        assert td["a"].sum() == 12
    assert row["a"].tolist() == [1, 1]


def test_views_follow_each_key_of_a_leaf_that_becomes_two(scratch):
    td = TensorDict(dict.fromkeys("ab", torch.zeros(2)), [2])
    row = td[1]
    td.memmap_("saved")
    row["b"].fill_(1)
    assert (td["a"].tolist(), td["b"].tolist()) == ([0, 0], [0, 1])


def test_views_follow_from_one_block_or_file_to_another(scratch):
    td = TensorDict({"a": torch.zeros(2), "b": torch.zeros(2)}, [2]).consolidate()
    first = td[0]
    td.memmap_("one")
    second = td[1]
    td.memmap_("two", copy_existing=True)
    first["b"].fill_(1)
    second["b"].fill_(2)
    assert (load("one")["b"].tolist(), load("two")["b"].tolist()) == ([0, 0], [1, 2])


def test_a_row_follows_a_jagged_leaf(scratch):
    jagged = torch.nested.as_nested_tensor([torch.zeros(1), torch.zeros(2)], layout=torch.jagged)
    td = TensorDict({"a": jagged}, [2])
    row = td[1]
    td.consolidate(inplace=True)
    row["a"].fill_(1)
    assert td["a"].values().tolist() == [0, 1, 1]


def test_a_dict_keeps_nothing_of_the_views_that_have_gone():
    first = td = TensorDict({"a": torch.zeros(100)}, [100])
    kept = [td := td[1:] for _ in range(50)][::10]
    del td
    assert [id(it) for it in access.views_of(first)] == [id(it) for it in kept]
    gone = weakref.ref(first)
    del first
    assert gone() is None


@needs_swap
@pytest.mark.parametrize("move", MOVES.values(), ids=list(MOVES))
def test_tensors_follow(move, scratch):
    td = TensorDict({"a": torch.zeros(3), "n": {"b": torch.zeros(6).view(3, 2)}}, [3])
    row, column = td[1], td["n", "b"][:, 0]
    move(td)
    row["a"].fill_(1)
    row.update_({"n": {"b": torch.full((2,), 2.0)}})
    td["n", "b"][2] = 3
    assert (td["a"][:3].tolist(), column.tolist()) == ([0, 1, 0], [0, 2, 3])


@pytest.mark.parametrize("move", MOVES.values(), ids=list(MOVES))
def test_a_leaf_that_the_library_points_into_refuses_to_move(move, scratch):
    td = TensorDict({"a": torch.zeros(3)}, [3])
    holder = pytdict.TensorDict({"a": td["a"]}, [3])
    with pytest.raises(RuntimeError, match="cannot move"):
        move(td)
    holder.fill_("a", 1)
    assert td["a"].tolist() == [1, 1, 1]


@pytest.mark.parametrize("convert", [TensorDict, lambda td: td.as_tensordict()])
def test_tensors_over_a_numpy_dict_refuse_writes_once_it_has_moved(convert):
    td = pytdict.TensorDict({"a": np.zeros(2), "s": pytdict.lazy_stack([{"b": 0}, {"b": 0}])}, [2])
    converted = convert(td).fill_("a", 1)
    td.share_memory_()
    for key in "a", ("s", "b"):
        with pytest.raises(RuntimeError, match="read-only|Failed to update 'b'"):
            converted.fill_(key, 2)
    assert converted["a"].tolist() == td["a"].tolist() == [1, 1]


@pytest.mark.parametrize("move", [*MOVES.values(), TensorDict.share_memory_], ids=[*MOVES, "shm"])
def test_a_dict_that_has_left_a_numpy_one_stays_writable(move, scratch):
    source = pytdict.TensorDict({"a": np.zeros(2)}, [2])
    td = TensorDict(source, [2])
    row = td[1]
    move(td)
    source.share_memory_()
    row.fill_("a", 1)
    td["a"][0] = 2
    assert td["a"][:2].tolist() == [2, 1]


@pytest.mark.parametrize("foreach", [False, True])
def test_a_step_is_refused_once_the_bags_table_has_moved(foreach):
    table = pytdict.TensorDict({"weight": np.zeros((4, 2), np.float32)}, [4])
    bag = EmbeddingBag(4, 2, table=table)
    optimizer = torch.optim.SGD(bag.parameters(), 1, foreach=foreach)
    bag(torch.tensor([[1]])).sum().backward()
    table.share_memory_()
    with pytest.raises(RuntimeError, match="read-only"):
        optimizer.step()


def test_views_of_every_length_follow_a_growing_dict_into_a_segment():
    log, rows = TensorDict({"a": torch.zeros(1)}, [1]), []
    for _ in range(30):
        rows.append(log[-1])
        log.extend_({"a": torch.zeros(1)})
    log.share_memory_()
    for number, row in enumerate(rows):
        row["a"].fill_(number)
    assert log["a"].tolist() == [*range(30), 0]


@needs_swap
def test_a_growing_leaf_keeps_earlier_memory_only_for_its_views():
    before = memory.info("ram").requested
    tree = TensorDict({"w": torch.zeros(1)}, []).to("ram")
    first = tree["w"]
    for _ in range(200):
        tree.append_("w", torch.ones(1))
    first[0] = 5
    assert tree["w"][0] == 5 and memory.info("ram").requested - before < 201 * 4 * 5
    del first
    tree.append_("w", torch.ones(200))
    assert memory.info("ram").requested - before < 401 * 4 * 1.6
    del tree
    assert memory.info("ram").requested == before


def test_a_copy_that_is_mapped_leaves_the_original_and_its_views(scratch):
    td = TensorDict({"a": torch.zeros(2)}, [2])
    row = td[1]
    td.copy().memmap_("saved")
    row["a"].fill_(1)
    assert (td["a"].tolist(), load("saved")["a"].tolist()) == ([0, 1], [0, 0])


def test_a_mapped_view_leaves_its_base_to_whoever_has_that(scratch):
    base = torch.zeros(4)
    td = TensorDict({"a": base.view(2, 2)}, [2])
    row = td["a"][1]
    td.memmap_("saved")
    base.fill_(1)
    assert (row.sum(), load("saved")["a"].sum()) == (2, 0)


def test_training_goes_on_apart_from_weights_that_were_mapped(scratch):
    net = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.ones_(net.weight)
    weights = TensorDict(net.state_dict(), [])
    view = weights["weight"][0]
    weights.memmap_("saved")
    torch.nn.init.zeros_(net.weight)
    assert (load("saved")["weight"].item(), view.item()) == (1, 0)
