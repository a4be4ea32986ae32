"""Walking a data set in batches."""

import os

import numpy as np
import pytest
from processes import is_running, numbered
from pytdict import Loader, TensorDict, WorkerError


def epoch(loader, key="x"):
    return [batch[key].tolist() for batch in loader]


def test_batches_in_order():
    with Loader(numbered(5), 2, shuffle=False) as loader:
        assert len(loader) == 3
        assert [batch["x"].tolist() for batch in list(loader)] == [[0, 1], [2, 3], [4]]
    with Loader(numbered(5), 2, shuffle=False, drop_last=True, copy=False) as loader:
        assert epoch(loader) == epoch(loader) == [[0, 1], [2, 3]]
    with Loader(numbered(1), 2, drop_last=True) as loader:
        assert epoch(loader) == []


def test_the_order_follows_from_seed_and_epoch_and_can_be_resumed(tmp_path):
    with Loader(numbered(20), 4, seed=1) as loader:
        first, second = epoch(loader), epoch(loader)
    assert first != second
    assert sorted(np.ravel(first)) == list(range(20))
    with Loader(numbered(20).memmap_(tmp_path / "data"), 4, seed=1, workers=2) as loader:
        assert next(iter(loader))["x"].tolist() == first[0]
        assert loader.tell() == (0, 1)
        loader.seek(*loader.tell())
        assert epoch(loader) == first[1:]
        loader.seek(1, 2)
        assert epoch(loader) == second[2:]
        loader.seek(0, 5)
        assert [epoch(loader), epoch(loader)] == [[], second]


def test_a_loop_that_stops_at_the_last_batch_has_finished_its_epoch():
    with Loader(numbered(), 2) as loader:
        for number in range(2):
            assert len(list(zip(range(2), loader, strict=False))) == 2
            assert loader.tell() == (number, 2)


def test_each_loop_is_a_whole_new_epoch():
    with Loader(numbered(12), 4, seed=1) as loader:
        epochs = [epoch(loader) for _ in range(5)]
    with Loader(numbered(12), 4, seed=1) as loader:
        next(iter(loader))
        assert epoch(loader) == epochs[1]
        outer = iter(loader)
        first = next(outer)["x"].tolist()
        assert epoch(loader) == epochs[3]
        assert [first, *epoch(outer)] == epochs[2]
        assert epoch(outer) == [] and epoch(loader) == epochs[4]


@pytest.mark.parametrize("shared", [False, True])
def test_a_loop_sees_the_data_as_it_is_then(shared):
    data = numbered(2).share_memory_() if shared else numbered(2)
    with Loader(data, 2, transform=lambda batch: batch.fill_("x", os.getpid())) as loader:
        workers = set()
        for value in 1, 2, 3:
            data["y"][:] = value
            (batch,) = loader
            assert batch["y"].tolist() == [value] * 2
            workers.add(batch["x"][0])
        assert len(workers) == (1 if shared else 3) and sum(map(is_running, workers)) == 1
        data.unlock_()["y"] = np.full(2, 4)
        data.share_memory_()
        assert epoch(loader, "y") == [[4, 4]]


def test_a_loop_sees_new_values_dtypes_and_keys_of_private_data():
    data = numbered(2)
    with Loader(data, 2, shuffle=False) as loader:
        data["y"][:] = 1
        assert epoch(loader, "y") == [[1, 1]]
        data["y"] = np.full(2, 2.0)
        assert epoch(loader, "y") == [[2, 2]]
        data["x"] = np.full(2, 0.5)
        assert epoch(loader) == [[0.5, 0.5]]
        data["new"] = np.ones(2)
        assert epoch(loader, "new") == [[1, 1]]


def test_seek_moves_a_loop_that_is_under_way():
    with Loader(numbered(6), 2, shuffle=False) as loader:
        loop = iter(loader)
        next(loop)
        loader.seek(0, 2)
        assert epoch(loop) == [[4, 5]]
        assert len(epoch(loader)) == 3


def test_the_default_seed_follows_the_programs():
    def orders(seed):
        np.random.seed(seed)
        with Loader(numbered(20), 20) as one, Loader(numbered(20), 20) as two:
            return epoch(one), epoch(two), one.seed

    first, second, seed = orders(1)
    assert orders(1) == (first, second, seed) and second != first != orders(2)[0]
    with Loader(numbered(20), 20, seed=seed) as resumed:
        assert epoch(resumed) == first


def in_place(batch):
    batch["y"][:] = batch["x"] * 2


def by_assignment(batch):
    batch["y"] = batch["x"] * 2.0
    return batch


def by_assignment_alone(batch):
    batch["y"] = batch["x"] * 2.0


@pytest.mark.parametrize(
    "transform", [in_place, by_assignment, by_assignment_alone, lambda b: {"y": b["x"] * 2}]
)
def test_transforms(transform):
    data = numbered(3)
    with Loader(data, 2, shuffle=False, transform=transform) as loader:
        assert epoch(loader, "y") == [[0, 2], [4]]
    assert not data["y"].any()


RESHAPINGS = {
    "new key": lambda b: b.set(("more", "new"), b["x"] + 1),
    "fewer keys": lambda b: b.exclude("y"),
    "wider dtype": lambda b: b.set("x", b["x"] / 255),
    "narrower dtype": lambda b: b.set("y", b["y"].astype(np.float16)),
    "more features": lambda b: b.set("x", np.stack([b["x"]] * 3, 1)),
    "fewer rows": lambda b: b[b["x"] % 3 > 0],
    "text": lambda b: b.set("word", "w" * 100 * int(b["x"][0])),
    "only at times": lambda b: b.exclude("y") if b["x"][0] % 4 else b,
}


@pytest.mark.parametrize("name", RESHAPINGS)
def test_what_a_transform_returns_is_what_arrives(name):
    def whole(td):
        leaves = td.items(True, True)
        return td.batch_size, td.get("word", None), [(k, v.dtype, v.tolist()) for k, v in leaves]

    data, transform = numbered(11), RESHAPINGS[name]
    with Loader(data, 2, shuffle=False, transform=transform, workers=2, prefetch=1) as loader:
        arrived = list(loader)
    assert list(map(whole, arrived)) == [whole(transform(rows.clone())) for rows in data.split(2)]


def test_a_transform_may_return_any_object():
    with Loader(numbered(), 4, shuffle=False, transform=lambda b: (b["x"], {1})) as loader:
        ((x, other),) = loader
        x += 1
        assert (x.tolist(), other) == ([1, 2, 3, 4], {1})
    with Loader(numbered(), 4, shuffle=False, transform=lambda b: {"x": b["x"][:3]}) as loader:
        (batch,) = loader
        assert batch.batch_size == (3,) and list(batch.keys()) == ["x"]


@pytest.mark.parametrize("result", [{1: 2}, {"ragged": [np.ones(1), np.ones(2)]}])
def test_a_dict_that_no_tensordict_can_hold_arrives_as_it_is(result):
    with Loader(numbered(), 4, transform=lambda _: result) as loader:
        (batch,) = loader
    np.testing.assert_equal(batch, result)


def test_a_closed_loader_still_tells_where_it_was():
    with Loader(numbered(), 2) as loader:
        next(iter(loader))
    assert (len(loader), loader.tell()) == (2, (0, 1))


def test_a_transforms_exception_arrives_whole():
    def rant(batch):
        raise ValueError("first " + "." * 10_000)

    with Loader(numbered(), 2, transform=rant) as loader, pytest.raises(WorkerError) as caught:
        epoch(loader)
    assert "ValueError: first" in str(caught.value) and type(caught.value.__cause__) is ValueError


def test_a_transform_draws_by_batch():
    def noise(batch):
        batch["y"][:] = np.random.rand()

    with Loader(numbered(), 1, seed=0, transform=noise) as one:
        drawn = epoch(one, "y")
        one.seek(0, 3)
        assert epoch(one, "y") == drawn[3:]
    with Loader(numbered(), 1, seed=0, transform=noise, workers=2) as two:
        assert epoch(two, "y") == drawn
    assert len(set(np.ravel(drawn))) == 4


@pytest.mark.parametrize(
    ("fail", "text"),
    [(lambda: 1 / 0, "Traceback.*ZeroDivisionError"), (lambda: os._exit(3), "code 3")],
)
def test_a_failed_batch_is_fetched_again(fail, text):
    state = numbered().share_memory_()

    def once(batch):
        if batch["x"][0] == 2 and not state["y"][0]:
            state["y"][0] = 1
            fail()

    with Loader(numbered(), 2, shuffle=False, transform=once) as loader:
        loop = iter(loader)
        with pytest.raises(WorkerError, match=f"(?s)batch 1 of epoch 0.*{text}"):
            epoch(loop)
        assert epoch(loop) == [[2, 3]]


def test_strings_come_with_their_rows():
    data = TensorDict({"x": np.arange(3), "word": np.array(["a", "bb", "c" * 100])}, [3])
    with Loader(data, 2, shuffle=False) as loader:
        assert [batch["word"] for batch in list(loader)][0] == ["a", "bb"]
        assert list(loader)[1][0]["word"] == "c" * 100


def test_closing_a_loader():
    with Loader(numbered(), 4, transform=lambda batch: batch.fill_("x", os.getpid())) as loader:
        (batch,) = loader
    assert not is_running(batch["x"][0])
    with pytest.raises(RuntimeError, match="the loader has been closed"):
        epoch(loader)


def test_bad_loaders():
    with pytest.raises(ValueError, match="batches of 0 rows"):
        Loader(numbered(), 0)
    with pytest.raises(TypeError, match="expected a tensordict"):
        Loader([1, 2], 1)
    with Loader(numbered(), 2) as loader, pytest.raises(IndexError, match="no batch 3"):
        loader.seek(0, 3)
