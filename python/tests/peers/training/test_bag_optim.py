"""With no fused update, pytdict.torch.EmbeddingBag trains as nn.EmbeddingBag does."""

import copy
import io

import pytest
import torch
from pytdict.torch import EmbeddingBag, ModuleOptimizer, RowCache, TensorDict
from torch import nn, optim
from torch.testing import assert_close

ROWS, DIM, SLOTS = 60, 4, 16
NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")
DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
TABLES = {
    "plain": dict,
    "given": lambda: {"table": torch.zeros(ROWS, DIM)},
    "cached": lambda: {"cache_rows": SLOTS},
}
KINDS = pytest.mark.parametrize("kind", TABLES)


class Model(nn.Module):
    def __init__(self, bag):
        super().__init__()
        self.bag, self.head = bag, nn.Linear(DIM, 1)

    def forward(self, *batch):
        return self.head(self.bag(*batch).tanh()).square().mean()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def model_pair(kind, device="cpu", **options):
    theirs = Model(nn.EmbeddingBag(ROWS, DIM, **options))
    ours = Model(EmbeddingBag(ROWS, DIM, **options, **TABLES[kind]()))
    ours.load_state_dict(theirs.state_dict())
    return ours.to(device), theirs.to(device)


def batch(device="cpu", last_offset=False):
    ids = torch.cat([torch.tensor([3, 3, 5]), torch.randint(ROWS, (9,))])
    return ids.to(device), torch.tensor([0, 0, 1, 4, 8] + [12] * last_offset, device=device)


def train(models, optimizers, device="cpu", steps=6, last_offset=False):
    for _ in range(steps):
        inputs = batch(device, last_offset)
        for model, optimizer in zip(models, optimizers, strict=True):
            optimizer.zero_grad()
            model(*inputs).backward()
            optimizer.step()


def sgd(models):
    return [optim.SGD(model.parameters(), 0.1, momentum=0.9) for model in models]


def assert_same(ours, theirs):
    assert_close(ours, theirs, check_device=False, rtol=1e-4, atol=1e-4)


def assert_same_state(ours, theirs):
    assert_same(ours.state_dict(), theirs.state_dict())


@KINDS
@DEVICES
@pytest.mark.parametrize(
    ("make", "sparse"),
    [
        (lambda it: optim.SGD(it, 0.3, momentum=0.9, weight_decay=0.1), False),
        (lambda it: optim.AdamW(it, 0.05, eps=1e-3), False),
        (lambda it: optim.SGD(it, 0.3), True),
        (lambda it: optim.Adagrad(it, 0.3, eps=1e-3), True),
        (lambda it: optim.SparseAdam(list(it)[:1], 0.05, eps=1e-3), True),
    ],
)
@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_any_optimizer_trains_it(kind, device, make, sparse):
    models = model_pair(kind, device, sparse=sparse)
    start = models[0].bag.weight.detach().clone()
    train(models, [make(model.parameters()) for model in models], device)
    assert_same_state(*models)
    assert models[0].bag.weight.grad.is_sparse == sparse
    assert not torch.allclose(models[0].bag.weight, start, atol=1e-2)
    if kind == "cached":
        cache = models[0].bag.cache
        assert cache.info().evictions > 0 and cache.slots["weight"].device.type == device


@DEVICES
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("options", [{}, {"padding_idx": 3 - ROWS, "include_last_offset": True}])
def test_every_way_of_pooling_through_a_cache(device, mode, options):
    models = model_pair("cached", device, mode=mode, **options)
    train(models, sgd(models), device, last_offset=bool(options))
    assert_same_state(*models)
    ids = torch.randint(ROWS, (3, 4), dtype=torch.int32, device=device)
    assert_same(*(model.bag(ids) for model in models))
    with torch.no_grad():
        assert_same(*(model.bag(ids) for model in models))


@KINDS
@DEVICES
def test_scaler_accumulation_clipping_and_scheduler(kind, device):
    models = model_pair(kind, device)
    batches = [(batch(device), batch(device)) for _ in range(5)]
    for model, optimizer in zip(models, sgd(models), strict=True):
        scaler = torch.amp.GradScaler(device)
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for step, parts in enumerate(batches):
            optimizer.zero_grad()
            for part in parts:
                scaler.scale(model(*part) * (torch.inf if step == 2 else 1)).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
        assert scaler.get_scale() == 2**15
    assert_same_state(*models)


def scaled_step(model, optimizer, scaler, inputs, before_step=lambda: None):
    optimizer.zero_grad()
    scaler.scale(model(*inputs)).backward()
    before_step()
    scaler.step(optimizer)
    scaler.update()


SCALED = pytest.mark.parametrize(
    ("sparse", "fused"), [(False, False), (True, False), (False, True)]
)


@SCALED
def test_a_scaler_waits_for_the_gpu_before_it_uses_a_gradient_on_the_host(
    monkeypatch, sparse, fused
):
    waits, models, inputs = [], model_pair("cached", sparse=sparse), batch()
    monkeypatch.setattr(torch.cuda, "synchronize", waits.append)
    models[0].bag.weight._gpu = "its GPU"
    for model in models:
        optimizer = optim.SGD(model.parameters(), 0.3, fused=fused)
        scaled_step(model, optimizer, torch.amp.GradScaler("cpu"), inputs)
    assert waits == ["its GPU"] * (1 + fused)
    assert_same_state(*models)


@NEEDS_GPU
@SCALED
def test_a_scaler_on_a_busy_gpu(sparse, fused):
    models, batches = model_pair("cached", "cuda", sparse=sparse), [batch("cuda") for _ in range(3)]
    for model in models:
        optimizer = optim.SGD(model.parameters(), 0.3, fused=fused)
        scaler = torch.amp.GradScaler("cuda", growth_interval=1)
        for inputs in batches:
            scaled_step(model, optimizer, scaler, inputs, lambda: torch.cuda._sleep(1 << 26))
    assert_same_state(*models)


@KINDS
def test_nothing_but_its_optimizer_changes_it(kind):
    model, _ = model_pair(kind)
    start = model.bag.weight.detach().clone()
    train([model], sgd([model.head]))
    model.bag.weight.requires_grad = False
    train([model], sgd([model]))
    assert torch.equal(model.bag.weight, start)
    with pytest.raises(AttributeError, match="fused update"):
        model.bag.lr = 1


@DEVICES
@pytest.mark.parametrize("frozen", [False, True])
def test_per_sample_weights_and_a_second_backward_pass(device, frozen):
    ids, values = torch.randint(ROWS, (3, 4), device=device), torch.randn(3, 4, device=device)
    gradients = []
    for model in model_pair("cached", device, mode="sum"):
        weights = values.clone().requires_grad_()
        loss = model.requires_grad_(not frozen)(ids, None, weights)
        loss.backward(retain_graph=True)
        loss.backward()
        gradients.append([weights.grad] + ([] if frozen else [model.bag.weight.grad]))
    assert_same(*gradients)


@DEVICES
def test_a_write_of_any_kind_reaches_the_cached_rows(device):
    bag = EmbeddingBag(ROWS, DIM, cache_rows=SLOTS, device=device)
    ids = torch.tensor([[3]], device=device)
    for value, rows in enumerate([bag.weight.data, bag.weight.detach().numpy()]):
        bag(ids)
        rows[3] = value
        assert bag(ids).tolist() == [[value] * DIM]
    other = {"weight": torch.full((ROWS, DIM), 9.0)}
    assert torch.func.functional_call(bag, other, ids).tolist() == [[9] * DIM]


def reloaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@KINDS
@DEVICES
@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded])
def test_a_copy_goes_its_own_way_with_its_optimizer(kind, device, duplicate):
    models = model_pair(kind, device)
    optimizers = sgd(models)
    train(models, optimizers, device, 2)
    copies, their_optimizers = duplicate((models, optimizers))
    train(copies, their_optimizers, device, 3)
    assert_same_state(*copies)
    assert_same_state(*models)


@NEEDS_GPU
@KINDS
def test_an_optimizer_goes_on_across_moves(kind):
    models = model_pair(kind)
    optimizers = [optim.SGD(model.parameters(), 0.1) for model in models]
    for device in ("cpu", "cuda", "cpu", "cuda"):
        for model in models:
            model.to(device)
        train(models, optimizers, device, 2)
        assert_same_state(*models)
    assert models[0].bag.weight.is_cuda == (kind != "cached")


def test_an_optimizer_goes_on_after_share_memory():
    models = model_pair("given")
    optimizers = sgd(models)
    models[0].share_memory()
    train(models, optimizers)
    assert models[0].bag.weight.is_shared() and models[0].bag.table.is_shared()
    assert_same_state(*models)


@KINDS
def test_the_librarys_optimizer_trains_it(kind):
    ours, theirs = model_pair(kind)
    train([ours, theirs], [ModuleOptimizer(ours, "sgd", lr=0.1, momentum=0.9), *sgd([theirs])])
    assert_same_state(ours, theirs)


def test_a_parametrization_takes_the_weights_place():
    models = model_pair("cached")
    for model in models:
        nn.utils.parametrizations.weight_norm(model.bag)
    models[0].load_state_dict(models[1].state_dict())
    train(models, sgd(models))
    assert_same_state(*models)


def test_modules_on_one_cache_have_one_parameter():
    first = EmbeddingBag(ROWS, DIM, cache_rows=SLOTS)
    assert EmbeddingBag(ROWS, DIM, table=first.cache).weight is first.weight


def test_an_exclusive_cache_refuses_an_optimizer():
    cache = RowCache(TensorDict({"weight": torch.ones(ROWS, DIM)}, [ROWS]), 2, exclusive=True)
    bag = EmbeddingBag.from_pretrained(cache)
    assert bag(torch.tensor([[3]])).tolist() == [[1] * DIM]
    with pytest.raises(RuntimeError, match="exclusive"):
        bag.requires_grad_()(torch.tensor([[3]]))


@pytest.mark.parametrize("cache_rows", [None, SLOTS])
def test_a_read_only_table_refuses_a_step(tmp_path, cache_rows):
    TensorDict({"weight": torch.ones(ROWS, DIM)}, [ROWS]).save(tmp_path / "t.tdict")
    table = TensorDict.open(tmp_path / "t.tdict", "r")
    bag = EmbeddingBag(ROWS, DIM, table=table, cache_rows=cache_rows)
    bag(torch.tensor([[3]])).sum().backward()
    with pytest.raises(RuntimeError, match="read-only"):
        optim.SGD(bag.parameters(), 1).step()


@DEVICES
@pytest.mark.parametrize("option", [{"max_norm": 1}, {"scale_grad_by_freq": True}])
def test_a_cache_takes_pytorchs_rarer_options(device, option):
    models = model_pair("cached", device, **option)
    train(models, sgd(models), device)
    with torch.no_grad():
        inputs = batch(device)
        assert_same(*(model(*inputs) for model in models))
    assert_same_state(*models)


@DEVICES
@pytest.mark.parametrize("is_jagged", [False, True])
@pytest.mark.parametrize("count", [5, ROWS])
def test_a_batch_may_be_jagged_or_larger_than_the_cache(device, is_jagged, count):
    models, ids = model_pair("cached", device), torch.randperm(ROWS, device=device)[:count]
    jagged = torch.nested.nested_tensor([ids[:2], ids[2:]], layout=torch.jagged)
    ids = jagged if is_jagged else ids.view(5, -1)
    for model, optimizer in zip(models, sgd(models), strict=True):
        model(ids).backward()
        optimizer.step()
    with torch.no_grad():
        assert_same(*(model(ids) for model in models))
    assert_same_state(*models)


def test_with_no_option_of_its_own_it_is_pytorchs_module():
    models = model_pair("plain", max_norm=1, scale_grad_by_freq=True)
    for model in models:
        model.double()
    train(models, sgd(models))
    assert_same_state(*models)
    assert torch.equal(models[0].bag.table["weight"], models[0].bag.weight)
