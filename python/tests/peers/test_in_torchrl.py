"""TorchRL gives the same results with our dicts as with tensordict's."""

import gymnasium
import pytdict.torch
import pytest
import tensordict
import torch
from torchrl.collectors import Collector
from torchrl.data import LazyMemmapStorage, TensorDictReplayBuffer, TensorStorage
from torchrl.envs import GymWrapper, ParallelEnv
from torchrl.modules import QValueActor
from torchrl.objectives import DQNLoss, SoftUpdate

PLACES = {
    "heap": lambda td, path: td,
    "shared": lambda td, path: td.share_memory_(),
    "mapped": lambda td, path: td.memmap_(path),
}

pytestmark = pytest.mark.filterwarnings("ignore")  # TorchRL warns of its own future changes


def cartpole():
    return GymWrapper(gymnasium.make("CartPole-v1"))


def train(package, place, path):
    path.mkdir()
    torch.manual_seed(0)
    env = cartpole()
    env.set_seed(0)
    net = torch.nn.Linear(4, 2)
    actor = QValueActor(net, in_keys=["observation"], spec=env.action_spec)
    loss = DQNLoss(actor, action_space=env.action_spec)
    optimizer, updater = torch.optim.SGD(loss.parameters(), 0.1), SoftUpdate(loss, eps=0.9)
    buffer = None
    for frames in Collector(env, actor, frames_per_batch=16, total_frames=48):
        frames = package.TensorDict(frames.to_dict(), [16])
        if buffer is None:
            rows = frames[0].expand(64).clone().set("index", torch.zeros(64, dtype=torch.long))
            storage = TensorStorage(PLACES[place](rows.zero_(), path / "rows"))
            buffer = TensorDictReplayBuffer(storage=storage, batch_size=8)
        buffer.extend(frames)
        batch = buffer.sample()
        assert type(batch) is package.TensorDict
        loss(batch)["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
        updater.step()
        buffer.dumps(path / "checkpoint")
    buffer.loads(path / "checkpoint")
    return net.weight, buffer[:]["observation"]


@pytest.mark.parametrize("place", PLACES)
def test_dqn_learns_the_very_same_weights(place, tmp_path):
    ours = train(pytdict.torch, place, tmp_path / "ours")
    theirs = train(tensordict, place, tmp_path / "theirs")
    assert all(map(torch.equal, ours, theirs)) and ours[1].any()


def test_a_lazy_storage_takes_its_layout_from_ours(tmp_path):
    buffer = TensorDictReplayBuffer(storage=LazyMemmapStorage(8, scratch_dir=tmp_path / "rows"))
    for start in (0, 3):
        buffer.extend(pytdict.torch.TensorDict({"n": {"x": torch.arange(3) + start}}, [3]))
        buffer.dumps(tmp_path / "checkpoint")
    assert buffer[:]["n", "x"].tolist() == [0, 1, 2, 3, 4, 5]


def test_parallel_environments_step_ours():
    env = ParallelEnv(2, cartpole, mp_start_method="fork")
    try:
        td = pytdict.torch.from_tensordict(env.reset())
        rollout = env.rollout(3, tensordict=td, auto_reset=False)
    finally:
        env.close()
    assert torch.equal(rollout["observation"][:, 1:], rollout["next", "observation"][:, :-1])
