"""pytdict.torch.EmbeddingBag with a fused update, beside nn.EmbeddingBag."""

import copy
import io

import pytest
import torch
from pytdict.torch import Bag, EmbeddingBag, RowCache, TensorDict, lazy_stack
from torch import nn
from torch.testing import assert_close

ROWS, DIM, SLOTS, LR = 200, 6, 48, 0.1
NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=NEEDS_GPU)]
CACHES = pytest.mark.parametrize("cache_rows", [None, SLOTS])


class Model(nn.Module):
    def __init__(self, bag):
        super().__init__()
        self.bag, self.head = bag, nn.Linear(DIM, 1)

    def forward(self, *batch):
        return self.head(self.bag(*batch).tanh()).square().mean()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def model_pair(cache_rows=SLOTS, device="cpu", **options):
    theirs = Model(nn.EmbeddingBag(ROWS, DIM, **options))
    ours = Model(EmbeddingBag(ROWS, DIM, **options, lr=LR, cache_rows=cache_rows))
    ours.load_state_dict(theirs.state_dict())
    return ours.to(device), theirs.to(device)


def batch(device="cpu", last_offset=False):
    ids = torch.cat([torch.tensor([3, 3, 5]), torch.randint(ROWS, (17,))])
    return ids.to(device), torch.tensor([0, 0, 1, 4, 12] + [20] * last_offset, device=device)


def descend(model, loss):
    loss.backward()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter -= LR * parameter.grad
    model.zero_grad()


def train(models, device="cpu", steps=8):
    for _ in range(steps):
        inputs = batch(device)
        for model in models:
            descend(model, model(*inputs))


def assert_same_state(ours, theirs):
    assert_close(ours.state_dict(), theirs.state_dict(), check_device=False)


def held(model):
    return model.bag.cache.info().held_slots


@CACHES
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("options", [{}, {"padding_idx": 3 - ROWS, "include_last_offset": True}])
def test_a_model_trains_as_with_pytorchs_bag(cache_rows, device, mode, options):
    models = model_pair(cache_rows, device, mode=mode, **options)
    optimizers = [torch.optim.SGD(model.parameters(), LR) for model in models]
    for _ in range(8):
        inputs = batch(device, bool(options))
        losses = [model(*inputs) for model in models]
        assert_close(*losses)
        for loss, optimizer in zip(losses, optimizers, strict=True):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    assert_same_state(*models)
    assert not cache_rows or models[0].bag.cache.info().evictions > 0


@CACHES
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("frozen", [False, True])
def test_per_sample_weights_get_their_gradient(cache_rows, device, frozen):
    models = model_pair(cache_rows, device, mode="sum")
    ids = torch.randint(ROWS, (4, 5), dtype=torch.int32, device=device)
    values = torch.randn(4, 5, device=device)
    weights = [values.clone().requires_grad_() for _ in models]
    for model, each in zip(models, weights, strict=True):
        model.requires_grad_(not frozen)
        descend(model, model(ids, None, each))
    assert_close(weights[0].grad, weights[1].grad)
    assert_same_state(*models)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", ["mean", "max"])
def test_twice_in_one_graph(device, mode):
    models = model_pair(SLOTS, device, mode=mode)
    for _ in range(4):
        first, second = batch(device), batch(device)
        for model in models:
            descend(model, model(*first) * model(*second) + model.bag(*first).sum())
    assert_same_state(*models)


@pytest.mark.parametrize("device", DEVICES)
def test_adagrad_keeps_its_sums_through_evictions(device):
    start = torch.randn(ROWS, DIM)
    options = {"mode": "sum", "rule": "adagrad", "lr": LR, "cache_rows": SLOTS, "device": device}
    bag = EmbeddingBag.from_pretrained(start.clone(), freeze=False, **options)
    weight, sums = start.clone().requires_grad_(), torch.zeros(ROWS)
    for _ in range(8):
        ids, offsets = batch()
        bag(ids, offsets).square().sum().backward()
        loss = nn.functional.embedding_bag(ids, weight, offsets, mode="sum").square().sum()
        (gradient,) = torch.autograd.grad(loss, weight)
        sums += gradient.square().mean(1)
        weight.data -= LR * gradient / (sums.sqrt()[:, None] + 1e-10)
    assert_close(dict(bag.table), {"weight": weight.detach(), "sum": sums}, rtol=1e-4, atol=1e-5)


def test_rows_are_held_only_by_a_live_graph():
    model, _ = model_pair()
    with torch.no_grad():
        assert not model.bag(*batch()).requires_grad and held(model) == 0
    with torch.inference_mode():
        assert model.bag(*batch()).shape == (5, DIM) and held(model) == 0
    loss = model(*batch())
    assert held(model) > 0
    del loss
    assert held(model) == 0
    loss = model(*batch())
    loss.backward()
    assert held(model) == 0
    model.requires_grad_(False)
    assert not model.bag(*batch()).requires_grad and held(model) == 0


def test_backward_passes_that_cannot_be_honoured_change_nothing():
    bag = model_pair()[0].bag
    done, overtaken = bag(*batch()).sum(), bag(*batch()).sum()
    done.backward(retain_graph=True)
    before = bag.weight.clone()
    with pytest.raises(RuntimeError, match="second"):
        done.backward()
    bag.load_state_dict({"weight": before})
    with pytest.raises(RuntimeError, match="moved or loaded"):
        overtaken.backward()
    with pytest.raises(RuntimeError, match="create_graph"):
        torch.autograd.grad(bag(*batch()).sum(), list(bag.parameters()), create_graph=True)
    assert torch.equal(bag.weight, before)


def test_weight_is_up_to_date_and_writes_to_it_count():
    frequencies = torch.arange(ROWS)
    bag = EmbeddingBag(ROWS, DIM, padding_idx=0, lr=1, cache_ratio=0.1, frequencies=frequencies)
    assert not bag.weight[0].any() and 0.8 < bag.weight.std() < 1.2
    popular = torch.tensor([[ROWS - 1]])
    for value in (1.0, 5.0):
        nn.init.constant_(bag.weight, value)
        bag(popular).sum().backward()
        assert bag.weight[-2:, 0].tolist() == [value, value - 1]
    assert bag.cache.info().misses == 0
    bag.lr = 2
    bag(popular).sum().backward()
    assert bag.weight[-1, 0] == 2
    assert repr(bag) == (
        "EmbeddingBag(200, 6, mode='mean', padding_idx=0, rule='sgd', lr=2, cache_rows=20, "
        "policy='lfu')"
    )


@pytest.mark.parametrize("device", DEVICES)
def test_state_dict_loads_into_pytorchs_bag_and_back(device):
    ours, theirs = model_pair(SLOTS, device)
    start = copy.deepcopy(theirs.state_dict())
    train([ours], device)
    theirs.load_state_dict(ours.state_dict())
    inputs = batch(device)
    assert_close(ours(*inputs), theirs(*inputs))
    for model in (ours, theirs):
        model.load_state_dict(start)
    assert_close(ours(*inputs), theirs(*inputs))
    with pytest.raises(RuntimeError, match="size mismatch for weight"):
        ours.bag.load_state_dict({"weight": torch.zeros(1, DIM)})
    assert tuple(ours.bag.load_state_dict({"bias": 0}, strict=False)) == (["weight"], ["bias"])


def reloaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@CACHES
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded])
def test_a_copy_has_the_dirty_rows_and_goes_its_own_way(cache_rows, device, duplicate):
    ours, theirs = model_pair(cache_rows, device)
    train([ours, theirs], device)
    second, their_second = duplicate(ours), duplicate(theirs)
    train([second, their_second], device)
    assert_same_state(second, their_second)
    assert_same_state(ours, theirs)


@pytest.mark.parametrize("wrap", [lambda it: it, nn.Parameter, torch.Tensor.numpy, "dict"])
def test_a_given_table_is_not_copied(wrap):
    weight = torch.zeros(ROWS, DIM)
    table = TensorDict({"weight": weight}, [ROWS]) if wrap == "dict" else wrap(weight)
    bag = EmbeddingBag(ROWS, DIM, table=table, lr=1, cache_rows=4, device="ram")
    bag(torch.tensor([[7]])).sum().backward()
    assert bag.weight.data_ptr() == weight.data_ptr() and weight[7, 0] == -1


@pytest.mark.parametrize("device", DEVICES)
def test_a_table_is_made_in_a_file_and_found_there_again(tmp_path, device):
    path = tmp_path / "items.tdict"
    options = {"table": path, "rule": "adagrad", "cache_rows": SLOTS, "device": device}
    bag = EmbeddingBag(ROWS, DIM, **options)
    start = bag.weight.clone()
    assert list(tmp_path.iterdir()) == [path] and 0.8 < start.std() < 1.2
    bag(*batch(device)).sum().backward()
    bag.flush()
    again = EmbeddingBag(ROWS, DIM, **options)
    assert again.table["sum"][3] > 0 and not torch.equal(again.weight[3], start[3])
    with pytest.raises(TypeError, match="state_dict"):
        copy.deepcopy(bag)
    with pytest.raises(RuntimeError, match="cache_rows"):
        EmbeddingBag(ROWS, DIM, table=path, device="ram")

    frozen = EmbeddingBag.from_pretrained(path, mode="sum", cache_rows=SLOTS, device=device)
    scale = torch.ones(1, 1, device=device, requires_grad=True)
    frozen(torch.tensor([[3]]), per_sample_weights=scale).sum().backward()
    assert_close(scale.grad.item(), again.weight[3].sum().item(), rtol=1e-5, atol=1e-5)


def test_share_memory_shares_a_bare_table():
    ours, theirs = model_pair(None)
    ours.share_memory()
    train([ours, theirs])
    assert ours.bag.table.is_shared()
    assert_same_state(ours, theirs)
    with pytest.raises(RuntimeError, match="one process"):
        model_pair()[0].share_memory()


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"max_norm": 1}, NotImplementedError, "max_norm"),
        ({"scale_grad_by_freq": True}, NotImplementedError, "scale_grad_by_freq"),
        ({"dtype": torch.float16}, TypeError, "float16"),
        ({"mode": "median"}, ValueError, "median"),
        ({"rule": "adam"}, ValueError, "adam"),
        ({"lr": -1}, ValueError, "lr"),
        ({"lr": None, "grad_scale": 2}, ValueError, "give lr or rule"),
        ({"padding_idx": ROWS}, ValueError, "padding_idx"),
        ({"_weight": torch.zeros(2, 2)}, ValueError, "shape"),
        ({"table": torch.zeros(ROWS, DIM).double()}, TypeError, "float64"),
        ({"table": lazy_stack([TensorDict(weight=torch.zeros(DIM))] * ROWS)}, TypeError, "dense"),
        ({"table": "absent.npy"}, FileNotFoundError, "absent.npy"),
        ({"frequencies": range(ROWS)}, ValueError, "cache_rows"),
        ({"frequencies": torch.arange(ROWS) - 1, "cache_rows": 1}, ValueError, "unlike -1"),
        ({"frequencies": [1], "cache_rows": 1}, ValueError, "1 frequencies"),
    ],
)
def test_what_cannot_be_honoured_is_refused(options, error, cause):
    with pytest.raises(error, match=cause):
        EmbeddingBag(ROWS, DIM, **{"lr": LR, **options})


def test_bad_calls_leave_the_module_usable():
    ours, theirs = model_pair()
    with pytest.raises(TypeError, match="int32"):
        ours.bag.type(torch.int32)
    with pytest.raises(TypeError, match="tensors, not list"):
        ours([[1]])
    kept = ours(torch.arange(SLOTS)[None])
    with pytest.raises(RuntimeError, match="live graph.*no_grad"):
        ours(torch.tensor([[SLOTS]]))
    del kept
    with pytest.raises(TypeError, match="deepcopy"):
        copy.copy(ours.bag)
    with pytest.raises(IndexError):
        ours(torch.tensor([[ROWS]]))
    with pytest.raises(RuntimeError):
        ours(torch.arange(SLOTS + 1)[None])
    train([ours, theirs])
    assert_same_state(ours, theirs)


@pytest.mark.parametrize("device", DEVICES)
def test_a_plain_bag_gives_tensors_where_its_rows_are(device):
    table = TensorDict({"weight": torch.ones(4, 2)}, [4])
    out, lookup = Bag(RowCache(table, 2, device=device), "sum").forward([[0, 3]], weights=[[1, 2]])
    assert out.device.type == device and out.tolist() == [[3, 3]]
    assert lookup.backward(out, None, weights_gradient=True).tolist() == [[6, 6]]


@NEEDS_GPU
@CACHES
def test_training_goes_on_across_moves(cache_rows):
    models = model_pair(cache_rows)
    for device in ("cpu", "cuda", "cpu", "cuda"):
        for model in models:
            model.to(device)
        train(models, device, 3)
        assert_same_state(*models)
    bag = models[0].bag
    assert bag.table.is_pinned() and bag.cache.slots.is_cuda if cache_rows else bag.weight.is_cuda


@NEEDS_GPU
@CACHES
def test_work_on_a_busy_side_stream_is_waited_for(cache_rows):
    ours, theirs = model_pair(cache_rows, "cuda")
    train([ours, theirs], "cuda", 1)
    ids, offsets = batch("cuda")
    descend(theirs, theirs(ids, offsets))
    late = torch.zeros_like(ids)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(1 << 26)
        loss = ours(late.copy_(ids), offsets)
        torch.cuda._sleep(1 << 26)
        descend(ours, loss)
    torch.cuda.synchronize()
    assert_same_state(ours, theirs)
