"""Pools, boards, buffers, loaders and optimizers take any tensordict, and give ours."""

import pytdict.torch
import pytest
import tensordict
import torch
from pytdict.torch import Board, EmbeddingBag, Loader, Optimizer, Pool, ReplayBuffer, TensorDict


@tensordict.tensorclass
class Rows:
    x: torch.Tensor


KINDS = {
    "ours": lambda x: TensorDict(x=x, batch_size=x.shape[:1]),
    "tensordict's": lambda x: tensordict.TensorDict(x=x, batch_size=x.shape[:1]),
    "tensorclass": lambda x: Rows(x=x, batch_size=x.shape[:1]),
    "stack": lambda x: pytdict.torch.lazy_stack([TensorDict(x=row) for row in x]),
}


@pytest.fixture(params=KINDS)
def make(request):
    return KINDS[request.param]


def fill_rows(task):
    rows = task.dicts[-1]
    rows.fill_("x", task.worker + 1)
    return type(rows).__module__


@pytest.mark.parametrize("backing", ["shared", "mapped"])
def test_pool(make, backing, tmp_path):
    td = make(torch.zeros(4))
    td.share_memory_() if backing == "shared" else td.memmap_(tmp_path / "d")
    with Pool(fill_rows, td, workers=2) as pool:
        modules = pool.run()
    assert td.get("x").tolist() == [1, 1, 2, 2]
    assert isinstance(td, Rows) or modules == ["pytdict.torch"] * 2


def test_a_pool_refuses_a_dict_whose_writes_would_be_lost(make):
    with pytest.raises(RuntimeError, match="private memory"):
        Pool(fill_rows, make(torch.zeros(4)), workers=1)


def test_no_task_starts_once_a_leaf_is_replaced():
    td = TensorDict(x=torch.zeros(4), batch_size=[4]).share_memory_()
    with Pool(fill_rows, td, workers=1) as pool:
        td.unlock_()["extra"] = torch.zeros(4)
        pool.run()
        assert td["x"].all()
        td["x"] = torch.zeros(4)
        with pytest.raises(RuntimeError, match="moved or replaced"):
            pool.run()


def test_pool_map(make):
    def double(task):
        task.dicts[1].update_(task.dicts[0] * 2)

    out = make(torch.zeros(5))
    with Pool(double, workers=2) as pool:
        pool.map(make(torch.arange(5.0)), out)
    assert out.get("x").tolist() == [0, 2, 4, 6, 8]


def test_a_maps_python_floats_keep_their_digits():
    out = TensorDict({"wide": torch.zeros(2).double(), "narrow": torch.zeros(2)}, [2])
    with Pool(lambda _: {"wide": [0.1, 0.1], "narrow": [0.5, 0.5]}, workers=1) as pool:
        pool.map(out.clone(), out, chunk_rows=2)
    assert (out["wide"].tolist(), out["narrow"].tolist()) == ([0.1] * 2, [0.5] * 2)


def test_board(make):
    board = Board(make(torch.zeros(2)))
    board.publish(make(torch.ones(2, requires_grad=True)))
    latest, _ = board.latest()
    assert type(latest).__module__ == "pytdict.torch" and latest["x"].tolist() == [1, 1]


def test_replay_buffer(make):
    buffer = ReplayBuffer(make(torch.zeros(1))[0], 8)
    buffer.extend(make(torch.full((3,), 7.0)))
    buffer.add(make(torch.full((1,), 7.0))[0])
    batch, out = buffer.sample(2), make(torch.zeros(2))
    buffer.sample(out=out)
    assert type(batch) is TensorDict and batch["x"].tolist() == out.get("x").tolist() == [7, 7]


def test_loader(make):
    with Loader(make(torch.arange(5)), 2, shuffle=False) as loader:
        batches = list(loader)
    assert {type(batch) for batch in batches} == {TensorDict}
    assert torch.cat(batches)["x"].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("shared", [False, True])
def test_a_loop_sees_the_data_as_it_is_then(make, shared):
    data = make(torch.zeros(2)).share_memory_() if shared else make(torch.zeros(2))
    with Loader(data, 2) as loader:
        for value in 1, 2:
            data.fill_("x", value)
            assert [batch["x"].tolist() for batch in loader] == [[value] * 2]


def test_transforms_and_maps_give_their_own_results(make):
    def centre(rows):
        return rows.exclude("x").set("y", rows["x"].bfloat16()[:, None] - 2).set("same", rows["x"])

    data = make(torch.arange(5, dtype=torch.uint8))
    with Loader(data, 2, shuffle=False, transform=centre) as loader:
        loaded = torch.cat(list(loader))
    with Pool(lambda task: centre(task.dicts[0]), workers=2) as pool:
        mapped = pool.map(data, chunk_rows=2)
    for result in loaded, mapped:
        assert result["y"].dtype == torch.bfloat16 and not result.is_shared()
        assert {key: leaf.tolist() for key, leaf in result.items()} == {
            "y": [[-2], [-1], [0], [1], [2]],
            "same": [0, 1, 2, 3, 4],
        }


def test_a_returned_tensor_leaves_the_rest_of_its_storage_behind():
    data = TensorDict(x=torch.arange(1000), batch_size=[1000])
    with Pool(lambda task: task.dicts[0]["x"][:1], workers=1) as pool:
        firsts = pool.map(data, chunk_rows=500)
    assert [(it.item(), it.untyped_storage().nbytes()) for it in firsts] == [(0, 8), (500, 8)]


def test_default_seeds_follow_manual_seed():
    def draws(seed):
        torch.manual_seed(seed)
        with Loader(TensorDict(x=torch.arange(20), batch_size=[20]), 20) as loader:
            order = next(iter(loader))["x"].tolist()
        with Pool(lambda task: torch.rand(()).item(), workers=1) as pool:
            return order, pool.run()

    first, other = draws(1), draws(2)
    assert draws(1) == first and first[0] != other[0] and first[1] != other[1]


@pytest.mark.parametrize("kind", ["ours", "tensordict's", "tensorclass"])
def test_an_optimizer_follows_parameters_that_move(kind, make):
    weights = torch.ones(2)
    optimizer = Optimizer(KINDS[kind](weights), "sgd", lr=0.25)
    optimizer.step(make(torch.ones(2)))
    weights.share_memory_()
    optimizer.step(make(torch.ones(2)))
    assert weights.tolist() == [0.5, 0.5]


def sample_into(td):
    buffer = ReplayBuffer(td[0], 2)
    buffer.add(td[0])
    buffer.sample(out=td)


def map_into(td):
    with Pool(fill_rows, workers=1) as pool:
        pool.map(td.clone(), td)


def train_table(td):
    bag = EmbeddingBag(2, 1, lr=1, table=TensorDict(weight=td["x"], batch_size=[2]), cache_rows=2)
    bag(torch.tensor([[0]])).sum().backward()
    bag.flush()


@pytest.mark.parametrize(
    "write", [sample_into, map_into, lambda td: Optimizer(td, "sgd").step(td.clone()), train_table]
)
def test_backward_notices_what_the_library_wrote(write):
    td, weight = TensorDict(x=torch.ones(2, 1), batch_size=[2]), torch.ones((), requires_grad=True)
    loss = (td["x"] * weight).sum()
    write(td)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_backward_notices_a_ring_or_a_lent_batch_that_was_refilled():
    td, weight = TensorDict(x=torch.ones(2), batch_size=[2]), torch.ones((), requires_grad=True)
    buffer = ReplayBuffer(td[0], 2)
    losses = [(buffer.data["x"] * weight).sum()]
    buffer.extend(td)
    with Loader(td, 1, copy=False) as loader:
        losses += [(batch["x"] * weight).sum() for batch in loader]
    for loss in losses:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_the_text_of_a_shared_dict_reaches_files_and_workers(tmp_path):
    def measure(task):
        task.dicts[1].fill_("x", len(task.dicts[0]["text"]))

    td = TensorDict({"x": torch.zeros(2), "text": "hello"}, [2]).share_memory_()
    td.save(tmp_path / "a.tdict")
    out = td.select("x").clone()
    with Pool(measure, workers=1) as pool:
        pool.map(td, out)
    assert TensorDict.open(tmp_path / "a.tdict")["text"] == "hello" and (out == 5).all()


@pytest.mark.parametrize("step", [Pool.run, lambda pool: (pool.send(), pool.wait())])
def test_backward_notices_rows_that_workers_refilled(make, step):
    rows, weight = torch.zeros(2), torch.ones((), requires_grad=True)
    with Pool(fill_rows, make(rows).share_memory_(), workers=2) as pool:
        step(pool)
        (rows * weight).sum().backward()
        loss = (rows * weight).sum()
        step(pool)
    assert weight.grad == 3
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
