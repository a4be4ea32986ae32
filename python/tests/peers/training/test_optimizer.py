"""The optimizer beside torch.optim, on real modules."""

import copy

import pytest
import torch
from pytdict.torch import Ledger, ModuleOptimizer, Optimizer, State, StatefulTensor, TensorDict
from torch import nn

on_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=on_gpu)])
RULES = {
    "sgd": (torch.optim.SGD, dict(lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.01)),
    "adam": (torch.optim.Adam, dict(lr=0.01, betas=(0.8, 0.9), weight_decay=0.1, eps=1e-3)),
    "adamw": (torch.optim.AdamW, dict(lr=0.01, eps=1e-3)),
}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.tied, self.unused = (nn.Linear(6, 6) for _ in range(4))
        self.tied.weight = self.second.weight
        self.first.bias.requires_grad_(False)

    def forward(self, seed):
        x = torch.randn(5, 6, generator=torch.Generator().manual_seed(seed)).to(self.first.weight)
        return self.tied(self.second(self.first(x).tanh())).float().square().sum()


def train(net, optimizer, seeds):
    for seed in seeds:
        (net(seed) * optimizer.loss_factor).backward()
        info = optimizer.step()
    return info


def assert_same(ours, theirs, **tolerance):
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), **tolerance)


@devices
@pytest.mark.parametrize("algorithm", RULES)
def test_training_matches_torch_optim(algorithm, device):
    peer_class, options = RULES[algorithm]
    ours, theirs = Net().to(device), Net().to(device)
    optimizer = ModuleOptimizer(ours, algorithm, max_norm=1, interval=2, scale=64, **options)
    peer = peer_class(theirs.parameters(), **options)
    for window in range(0, 10, 2):
        info = train(ours, optimizer, [window, window + 1])
        ((theirs(window) + theirs(window + 1)) / 2).backward()
        norm = nn.utils.clip_grad_norm_(theirs.parameters(), 1)
        peer.step()
        peer.zero_grad()
        assert info.norm == pytest.approx(norm.item(), rel=1e-4)
    assert_same(ours, theirs, rtol=1e-4, atol=1e-5)
    assert torch.equal(ours.unused.weight.cpu(), Net().unused.weight)
    assert all(p.grad is None for p in ours.parameters())
    assert device == "cpu" or optimizer.parameters.is_pinned()


@devices
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_updates_too_small_for_the_module_add_up_in_the_masters(dtype, device):
    net = nn.Linear(1, 1, bias=False).to(device, dtype)
    nn.init.ones_(net.weight)
    optimizer, seen = ModuleOptimizer(net, "sgd", lr=2**-13), []
    for _ in range(32):
        net.weight.grad = torch.ones_like(net.weight)
        optimizer.step()
        seen.append(net.weight.item())
    assert seen[0] == 1 and seen[-1] == 1 - 2**-8


@devices
def test_the_scale_follows_grad_scaler(device):
    ours, theirs = Net().to(device), Net().to(device)
    optimizer = ModuleOptimizer(ours, "sgd", scaling="dynamic", growth_interval=2)
    peer = torch.optim.SGD(theirs.parameters(), 1e-3)
    scaler = torch.amp.GradScaler(device, growth_interval=2)
    for seed, spoil in enumerate([1, float("inf"), 1, 1, 1, float("nan"), 1]):
        (ours(seed) * spoil * optimizer.loss_factor).backward()
        assert optimizer.step().outcome == ("updated" if spoil == 1 else "skipped")
        scaler.scale(theirs(seed) * spoil).backward()
        scaler.step(peer)
        scaler.update()
        peer.zero_grad()
        assert optimizer.scale == scaler.get_scale()
    assert_same(ours, theirs, rtol=1e-4, atol=1e-5)


@devices
def test_a_graph_from_before_an_update_is_refused(device):
    net = Net().to(device)
    optimizer, stale = ModuleOptimizer(net), net(0)
    train(net, optimizer, [1])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@devices
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_checkpoint_restores_the_module(dtype, device, tmp_path):
    nets = [Net().to(device, dtype) for _ in range(2)]
    first, second = (ModuleOptimizer(net, interval=2) for net in nets)
    train(nets[0], first, range(3))
    first.save(tmp_path / "checkpoint")
    second.load_(tmp_path / "checkpoint")
    assert_same(*nets, rtol=0, atol=0)
    nets[1].load_state_dict(nets[0].state_dict())  # which must not cost the masters their low bits
    assert train(nets[0], first, range(3, 6)) == train(nets[1], second, range(3, 6))
    assert (first.state_dict() == second.state_dict()).all()


@devices
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_changes_to_the_module_are_followed_or_refused(dtype, device):
    net = nn.Linear(2, 1, bias=False).to(device, dtype)
    optimizer = ModuleOptimizer(net, "sgd", lr=1)

    def step():
        net.weight.grad = torch.ones_like(net.weight)
        optimizer.step()
        return net.weight.tolist()[0]

    net.load_state_dict({"weight": torch.tensor([[5, 6]])})
    assert step() == [4, 5]
    net.weight.data = net.weight.data * 2
    assert step() == [7, 9]
    net.cpu().share_memory()
    optimizer.parameters.share_memory_()
    assert step() == [6, 8]
    net.weight = nn.Parameter(net.weight.detach().clone())
    with pytest.raises(RuntimeError, match="'weight' has been replaced"):
        step()


@devices
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("interval", [1, 2])
def test_weights_that_are_clipped_through_data_stay_clipped(interval, dtype, device):
    net = nn.Linear(2, 1).to(device, dtype)
    net.load_state_dict({"weight": torch.tensor([[4, 0.5]]), "bias": torch.tensor([1])})
    optimizer = ModuleOptimizer(net, "sgd", lr=1, interval=interval)
    for window in range(1, 4):
        net.weight.data.clamp_(-1, 1)
        for _ in range(interval):
            net.weight.grad = torch.tensor([[-1, 2**-14]]).to(net.weight) / interval
            optimizer.step()
        assert optimizer.parameters["weight"].tolist() == [[2, 0.5 - window * 2**-14]]
    net.weight.data.zero_()
    optimizer.parameters["bias"].fill_(3)  # a write to a master is not taken for one to a weight
    saved = optimizer.state_dict()["parameters"]
    assert (saved["weight"].tolist(), saved["bias"].tolist()) == ([[0, 0]], [3])


@devices
def test_strided_weights_and_sparse_gradients(device):
    ours = nn.ModuleList([nn.Conv2d(2, 3, 2), nn.Embedding(4, 3, sparse=True)])
    ours = ours.to(device, memory_format=torch.channels_last)
    theirs = copy.deepcopy(ours)
    optimizers = ModuleOptimizer(ours, "sgd", lr=0.1), torch.optim.SGD(theirs.parameters(), 0.1)
    for (conv, table), optimizer in zip([ours, theirs], optimizers, strict=True):
        conv.weight.data[1, 0] = 3
        rows = table(torch.tensor([1, 1, 3], device=device))
        (conv.weight.square().sum() + rows.square().sum()).backward()
        optimizer.step()
    assert_same(ours, theirs)


def test_the_state_has_torch_leaves_and_torchs_names():
    weight = torch.ones(3, requires_grad=True)
    optimizer, peer = Optimizer({"weight": torch.ones(3)}), torch.optim.AdamW([weight])
    weight.grad = torch.tensor([1.0, -2, 3])
    optimizer.step(TensorDict({"weight": weight.grad.bfloat16()}))
    peer.step()
    for name, value in peer.state[weight].items():
        torch.testing.assert_close(optimizer.state_dict()[name, "weight"].float(), value)


def test_a_parameter_that_is_unfrozen_later_is_refused():
    net = Net()
    optimizer = ModuleOptimizer(net)
    net.first.bias.requires_grad_(True)
    with pytest.raises(RuntimeError, match="'first.bias' requires grad.*frozen="):
        train(net, optimizer, [0])
    assert optimizer.iteration == 0


def test_tied_payloads_move_together_once_nothing_else_has_their_memory():
    ledger, weight = Ledger("ram"), torch.zeros(2, 3)
    first, second = (StatefulTensor(ledger, it, State.COMPUTE) for it in (weight, weight.T))
    row = weight[1]
    del weight
    with pytest.raises(RuntimeError, match="would not follow"):
        ledger.place()
    del row
    ledger.place()
    first.payload[0, 2] = 1
    assert second.payload[2, 0] == 1 and ledger.bytes("ram") == 24
