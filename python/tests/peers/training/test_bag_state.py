"""What reaches an EmbeddingBag's table: writes, loads, saves, scaled gradients and tied modules."""

import copy
import multiprocessing

import numpy as np
import pytdict
import pytest
import torch
from pytdict.torch import EmbeddingBag, ModuleOptimizer, RowCache, TensorDict, memory
from torch import nn

NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")
DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
CACHES = pytest.mark.parametrize("cache_rows", [None, 4])
IDS = torch.tensor([[1, 2]])


def zeros(cache_rows=4, **options):
    options.setdefault("table", torch.zeros(10, 2))
    return EmbeddingBag(10, 2, mode="sum", lr=1, cache_rows=cache_rows, **options)


def step(bag):
    bag(IDS).sum().backward()


def column(weight):
    return weight[:4, 0].tolist()


def sevens(bag):
    return torch.full((10, 2), 7.0, device=bag.weight.device)


WRITES = {
    "in place": lambda bag: nn.init.constant_(bag.weight, 7),
    "through data": lambda bag: bag.weight.data.fill_(7),
    "assigned data": lambda bag: setattr(bag.weight, "data", sevens(bag)),
    "set_": lambda bag: bag.weight.set_(sevens(bag)),
    "operator": lambda bag: setattr(bag, "weight", bag.weight.fill_(7)),  # as `weight *= x` does
    "state_dict": lambda bag: bag.state_dict()["weight"].fill_(7),
    "table": lambda bag: bag.table.update_({"weight": sevens(bag)}),
}


@CACHES
@DEVICES
@pytest.mark.parametrize("write", WRITES)
def test_writes_reach_resident_and_held_rows(cache_rows, device, write):
    bag = zeros(cache_rows, device=device)
    step(bag)
    pending = bag(IDS)
    WRITES[write](bag)
    assert bag(IDS).tolist() == [[14, 14]]
    pending.sum().backward()
    assert column(bag.weight) == [7, 6, 6, 7]


@pytest.mark.parametrize("end", [RowCache.write_back, RowCache.flush, RowCache.close, id])
def test_writing_back_does_not_undo_a_write(end):
    weight = torch.zeros(10, 2)
    bag = zeros(table=weight)
    step(bag)
    bag.weight.fill_(7)
    end(bag.cache)
    if end is RowCache.flush:
        assert bag(IDS).tolist() == [[14, 14]]
    del bag
    assert column(weight) == [7] * 4


@pytest.mark.parametrize(
    ("name", "value"),
    [("mode", "mean"), ("padding_idx", 1), ("include_last_offset", True), ("max_norm", 1.0)],
)
def test_options_that_would_be_ignored_cannot_be_set(name, value):
    bag = zeros()
    before = getattr(bag, name)
    with pytest.raises(AttributeError, match=f"{name} is fixed"):
        setattr(bag, name, value)
    assert getattr(bag, name) == before


@CACHES
def test_a_copy_stays_on_the_ram_device(cache_rows):
    copied = copy.deepcopy(zeros(cache_rows, device="ram"))
    assert memory.usage(copied.cache.slots if cache_rows else copied.table).host == 0


def test_every_row_of_a_large_cache_sees_a_write():
    ids = torch.arange(0, 10_000, 2)[:, None]
    bag = EmbeddingBag(10_000, 1, cache_rows=6000, warm_up=0).requires_grad_(False)
    bag(ids)
    bag.cache.evict()
    bag.weight.copy_(torch.arange(10_000.0)[:, None])
    assert torch.equal(bag(ids), ids.float())


def test_writes_that_cannot_count_are_errors():
    bag = zeros()
    with pytest.raises(RuntimeError, match="lock"):
        bag.table["weight"] = sevens(bag)
    with pytest.raises(RuntimeError, match="lock"):
        bag.table.update({"weight": sevens(bag)})
    with pytest.raises(RuntimeError, match=r"shape \[3\]"):
        bag.weight.data = torch.ones(3)
    with pytest.raises(AttributeError, match="weight.data"):
        bag.weight = nn.Parameter(sevens(bag))
    bag = zeros(table=None)
    with pytest.raises(RuntimeError, match="cannot move to shared memory"):
        bag.weight.share_memory_()


@CACHES
@DEVICES
@pytest.mark.parametrize(
    "take",
    [
        lambda bag: bag.weight,
        lambda bag: bag.weight.data,
        lambda bag: bag.state_dict()["weight"],
        lambda bag: bag.table["weight"],
    ],
)
def test_a_tensor_taken_earlier_stays_the_table(cache_rows, device, take):
    bag = zeros(cache_rows, device=device)
    early = take(bag)
    step(bag)
    assert column(early) == [0, -1, -1, 0]
    early[1] = 7
    step(bag)
    assert column(early) == [0, 6, -2, 0] and bag(IDS).tolist() == [[4, 4]]


@DEVICES
def test_two_caches_over_one_table_add_their_updates_up(device):
    table = torch.zeros(10, 2)
    for bag in [zeros(table=table, device=device), zeros(table=table, device=device)] * 2:
        step(bag)
    assert column(table) == [0, -4, -4, 0]


@DEVICES
def test_an_exclusive_cache_is_written_back_and_read_again_around_the_weight(device):
    table = TensorDict({"weight": torch.zeros(10, 2)}, [10])
    bag = zeros(table=table, device=device, exclusive=True)
    step(bag)
    assert column(table["weight"]) == [0] * 4
    bag.weight.mul_(2)
    step(bag)
    assert column(bag.state_dict()["weight"]) == [0, -3, -3, 0]


@CACHES
@DEVICES
@pytest.mark.parametrize("rule", ["sgd", "adagrad"])
def test_a_gradient_that_is_not_finite_leaves_the_rows(cache_rows, device, rule):
    bag = zeros(cache_rows, device=device, rule=rule)
    for factor in torch.nan, torch.inf:
        (bag(IDS).sum() * factor).backward()
        bag(IDS, None, torch.tensor([[1, factor]])).sum().backward()
    assert not any(leaf.any() for leaf in bag.state_dict().values())


@pytest.mark.parametrize("options", [{"lr": 1}, {}])
def test_the_weight_can_go_into_pytorchs_own_module(options):
    bag = EmbeddingBag(10, 2, cache_rows=4, **options)
    theirs = copy.deepcopy(nn.Embedding.from_pretrained(bag.weight, freeze=False))
    torch.testing.assert_close(bag.weight, theirs.weight)
    assert theirs.weight.requires_grad and isinstance(theirs.weight, nn.Parameter)
    assert nn.Embedding.from_pretrained(bag.weight).double().weight.dtype == torch.float64
    assert bag(IDS).requires_grad
    with pytest.raises(RuntimeError, match="float64"):
        bag.weight.data = bag.weight.data.double()


def test_freezing_the_weight_freezes_the_update():
    bag = zeros()
    bag.weight.requires_grad = False
    assert not bag(IDS).requires_grad
    bag.weight.requires_grad_()
    step(bag)
    assert column(bag.weight) == [0, -1, -1, 0]


@pytest.mark.parametrize("options", [{"lr": 1}, {}])
def test_assigned_data_is_in_the_file_at_once(tmp_path, options):
    bag = EmbeddingBag(10, 2, table=tmp_path / "t.tdict", **options)
    bag.weight.data = sevens(bag)
    assert column(TensorDict.open(tmp_path / "t.tdict")["weight"]) == [7] * 4


@CACHES
@pytest.mark.parametrize("name", ["glove.safetensors", "glove.tdict", "glove"])
@pytest.mark.parametrize("options", [{"rule": "adagrad", "lr": 1}, {}])
def test_from_pretrained_leaves_its_file_alone(tmp_path, cache_rows, name, options):
    TensorDict({"weight": torch.zeros(10, 2)}, [10]).save(tmp_path / name)
    bag = EmbeddingBag.from_pretrained(
        tmp_path / name, mode="sum", cache_rows=cache_rows, **options
    )
    step(bag.requires_grad_())
    torch.optim.SGD(bag.parameters(), 1).step()
    with pytest.raises(RuntimeError, match="no file to flush to"):
        bag.flush()
    assert column(bag.weight) == [0, -1, -1, 0]
    assert not TensorDict.open(tmp_path / name)["weight"].any()


@pytest.mark.parametrize("name", ["glove.tdict", "glove"])
@pytest.mark.parametrize("module", [pytdict, pytdict.torch])
@pytest.mark.parametrize("part", [lambda td: td, lambda td: td["weight"]])
def test_from_pretrained_copies_what_would_write_to_a_file(tmp_path, name, module, part):
    TensorDict({"weight": torch.zeros(10, 2)}, [10]).save(tmp_path / name)
    given = part(module.TensorDict.open(tmp_path / name, "r+"))
    bag = EmbeddingBag.from_pretrained(given, mode="sum", lr=1)
    step(bag.requires_grad_())
    with pytest.raises(ValueError, match="writes to a file"):
        EmbeddingBag.from_pretrained(pytdict.RowCache(TensorDict.open(tmp_path / name, "r+"), 4))
    assert column(bag.weight) == [0, -1, -1, 0]
    assert not TensorDict.open(tmp_path / name)["weight"].any()


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy, lambda it: {"weight": it}])
def test_from_pretrained_copies_what_numpy_has_mapped(tmp_path, wrap):
    np.save(tmp_path / "glove.npy", np.zeros((10, 2), np.float32))
    given = wrap(np.load(tmp_path / "glove.npy", mmap_mode="r+"))
    bag = EmbeddingBag.from_pretrained(given, freeze=False, mode="sum", lr=1)
    step(bag)
    assert column(bag.weight) == [0, -1, -1, 0]
    assert not np.load(tmp_path / "glove.npy").any()


def test_adagrads_sums_are_shared_if_the_rows_are():
    table = TensorDict({"weight": torch.zeros(10, 2)}, [10]).share_memory_()
    bag = zeros(None, table=table, rule="adagrad")
    update = bag._bag.forward(IDS)[1].backward  # a forked child may not use autograd
    child = multiprocessing.get_context("fork").Process(
        target=update, args=[torch.ones(1, 2)], kwargs={"lr": 1, "rule": "adagrad"}
    )
    child.start()
    child.join()
    assert bag.state_dict()["sum"][:4].tolist() == [0, 1, 1, 0]


@pytest.mark.parametrize("exclusive", [False, True])
def test_evaluation_may_look_up_more_rows_than_the_cache_has(exclusive):
    step(bag := zeros(exclusive=exclusive))
    with torch.no_grad():
        assert column(bag(torch.arange(10)[:, None])) == [0, -1, -1, 0]


@CACHES
@pytest.mark.parametrize("options", [{"lr": 1}, {}])
@pytest.mark.parametrize("is_torch", [False, True])
def test_a_module_refuses_a_dict_that_has_moved(cache_rows, options, is_torch):
    table = (TensorDict if is_torch else pytdict.TensorDict)({"weight": torch.zeros(10, 2)}, [10])
    bag = EmbeddingBag(10, 2, table=table, cache_rows=cache_rows, **options)
    if is_torch:
        table["weight"] = torch.ones(10, 2)
    else:
        table.share_memory_()
    for use in step, EmbeddingBag.state_dict, EmbeddingBag.flush:
        with pytest.raises(RuntimeError, match="other memory"):
            use(bag)


@CACHES
def test_sending_the_weight_to_a_process_does_not_cut_it_off(cache_rows):
    bag = zeros(cache_rows)
    early = bag.state_dict()["weight"]
    step(bag)
    early.share_memory_()
    step(bag)
    assert column(bag.weight) == [0, -2, -2, 0]


def test_reading_the_weight_keeps_the_cache_and_its_counts():
    bag = zeros(2, warm_up=0).requires_grad_(False)
    bag(torch.tensor([[9, 9, 9, 1]]))
    with torch.inference_mode():
        assert not bag.weight.any()
    bag(torch.tensor([[5]]))
    assert [bag.cache.slot_of(id) is not None for id in (1, 5, 9)] == [False, True, True]


@CACHES
@pytest.mark.parametrize("rule", ["sgd", "adagrad"])
def test_saving_to_its_own_file_keeps_the_table_there(tmp_path, cache_rows, rule):
    path = tmp_path / "items.tdict"
    bag = zeros(cache_rows, table=path, rule=rule)
    for owner in ["table", "cache"] if cache_rows else ["table"]:
        getattr(bag, owner).save(path)
        step(bag)
        getattr(bag, owner).save(path)
        assert torch.equal(TensorDict.open(path)["weight"].clone(), bag.weight)


@pytest.mark.parametrize("name", ["items.tdict", "items", "items.safetensors"])
def test_other_keys_are_not_saved_over_its_own_file(tmp_path, name):
    path = tmp_path / name
    TensorDict({"weight": torch.zeros(10, 2), "more": torch.zeros(10)}, [10]).save(path)
    with pytest.raises(KeyError, match="needs a leaf 'sum'"):
        zeros(table=path, rule="adagrad")
    bag = zeros(table=pytdict.TensorDict.open(path, "r+").select("weight"))
    for owner in (bag.table, bag.cache):
        with pytest.raises(RuntimeError, match="mapped from"):
            owner.save(path)
    step(bag)
    bag.flush()
    assert column(TensorDict.open(path)["weight"]) == [0, -1, -1, 0]


@CACHES
def test_adagrad_resumes_from_a_state_dict(cache_rows):
    first, second = (zeros(cache_rows, rule="adagrad") for _ in range(2))
    step(first)
    second.load_state_dict(first.state_dict())
    step(second)
    assert second.weight[1, 0].item() == pytest.approx(-1 - 0.5**0.5)
    with pytest.raises(RuntimeError, match="size mismatch for sum"):
        second.load_state_dict({"weight": sevens(second), "sum": torch.zeros(3)})
    assert second.weight[0, 0] == 0
    second.load_state_dict({"weight": sevens(second)})
    step(second)
    assert column(second.weight) == [7, 6, 6, 7]


@DEVICES
def test_a_loss_scale_is_undone_and_an_overflow_leaves_the_rows(device):
    bag, weights = zeros(device=device), nn.Parameter(torch.ones(1, 2, device=device))
    bag.weight.fill_(3)
    optimizer = ModuleOptimizer(nn.ParameterList([weights]), "sgd", lr=0, scaling="dynamic")
    bag.grad_scale = lambda: optimizer.scale
    outcomes = []
    for factor in (torch.inf, 1):
        (bag(IDS, None, weights).sum() * factor * optimizer.loss_factor).backward()
        outcomes.append(optimizer.step())
    assert outcomes == [("skipped", None), ("updated", pytest.approx(72**0.5))]
    assert column(bag.weight) == [3, 2, 2, 3]
    bag.grad_scale = 0
    with pytest.raises(ValueError, match="grad_scale"):
        step(bag)


def test_a_gradient_for_the_per_sample_weights_alone_leaves_the_rows():
    bag, weights = zeros(table=torch.ones(10, 2)), torch.ones(1, 2, requires_grad=True)
    assert torch.autograd.grad(bag(IDS, None, weights).sum(), weights)[0].tolist() == [[2, 2]]
    bag(IDS, None, weights).sum().backward(inputs=[weights])
    assert column(bag.weight) == [1] * 4
    torch.autograd.grad(bag(IDS, None, weights).sum(), [weights, bag.anchor], allow_unused=True)
    assert column(bag.weight) == [1, 0, 0, 1]


@DEVICES
def test_modules_share_a_cache(device):
    first = zeros(device=device)
    second = EmbeddingBag.from_pretrained(first.cache, freeze=False, lr=1)
    nn.ModuleList([first, second]).to(device)
    first.weight.fill_(7)
    (second(IDS) + first(IDS)).sum().backward()
    assert column(second.weight) == column(first.weight) == [7, 5.5, 5.5, 7]
    with pytest.raises(TypeError, match="share the cache"):
        copy.deepcopy(first)
    with pytest.raises(RuntimeError, match="cannot move"):
        first._move("ram")
    with pytest.raises(ValueError, match="cache already"):
        zeros(table=first.cache)
    with pytest.raises(KeyError, match="sum"):
        zeros(None, table=first.cache, rule="adagrad")


@CACHES
@DEVICES
def test_only_the_output_follows_a_dtype(cache_rows, device):
    bag = zeros(cache_rows, table=torch.full((10, 2), 1 + 2**-12))
    out = bag.to(torch.bfloat16).to(device)(IDS)
    assert out.dtype == torch.bfloat16 and out.tolist() == [[2, 2]]
    out.sum().backward()
    assert bag.weight[1, 0] == 2**-12 and bag.float()(IDS).dtype == torch.float32


@CACHES
def test_a_tables_checkpoint_is_restored_by_update_and_not_by_load(cache_rows, tmp_path):
    bag, path = zeros(cache_rows), tmp_path / "c.tdict"
    bag.table.save(path)
    step(bag)
    with pytest.raises(RuntimeError, match="table.update_"):
        bag.table.load_(path)
    bag.table.update_(TensorDict.open(path))
    assert bag(IDS).tolist() == [[0, 0]]


@pytest.mark.parametrize("call", ["write_back", "flush", "close", "save", "load_"])
def test_the_cache_takes_in_assigned_data(call, tmp_path):
    table = torch.zeros(10, 2)
    bag = zeros(table=table)
    bag.weight.data = sevens(bag)
    if call == "load_":
        bag.cache.load_({"weight": torch.ones(10, 2)})
        assert bag(IDS).tolist() == [[2, 2]]
    elif call == "save":
        bag.cache.save(tmp_path / "c.tdict")
        assert column(TensorDict.open(tmp_path / "c.tdict")["weight"]) == [7] * 4
    else:
        getattr(bag.cache, call)()
        assert column(table) == [7] * 4 and "cache_rows=4" in repr(bag)


def test_a_write_after_a_flush_is_saved(tmp_path):
    bag = zeros()
    weight = bag.weight
    bag.cache.flush()
    weight[1] = 3
    bag.cache.save(tmp_path / "c.tdict")
    assert column(TensorDict.open(tmp_path / "c.tdict")["weight"]) == [0, 3, 0, 0]


def test_a_load_ends_the_lookups_of_tied_modules():
    first = zeros()
    second = zeros(None, table=first.cache)
    pending = second(IDS)
    first.load_state_dict({"weight": torch.ones(10, 2)})
    with pytest.raises(RuntimeError, match="between forward and backward"):
        pending.sum().backward()
    assert column(first.weight) == [1] * 4


@pytest.mark.parametrize("option", [{"policy": "lru"}, {"warm_up": 0.5}, {"exclusive": True}])
def test_a_caches_options_need_a_cache_of_the_modules_own(option):
    for table in torch.zeros(10, 2), zeros().cache:
        with pytest.raises(ValueError, match="give cache_rows"):
            zeros(None, table=table, **option)
