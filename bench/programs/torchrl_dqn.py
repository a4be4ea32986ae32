"""Prioritized DQN on Pong.

The settings are those of TorchRL's sota-implementations/dqn/config_atari.yaml, with the alpha and
beta of Schaul et al. (2016). Gymnasium's wrappers prepare the frames in place of TorchRL's
transforms, and leave them as bytes. The run has 4,800 steps in place of ten million, and 400 random
ones in place of 50,000. That is far too few to win a point, so the scores are mean losses.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ale_py
import gymnasium
import numpy as np
import torch
from common import options, training
from gymnasium.wrappers import FrameStackObservation, TransformObservation
from tensordict.nn import TensorDictSequential
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import LazyMemmapStorage
from torchrl.envs import GymWrapper, SignTransform, TransformedEnv
from torchrl.modules import MLP, ConvNet, EGreedyModule, QValueActor
from torchrl.objectives import DQNLoss, HardUpdate

if options.side == "ours":
    from pytdict.torchrl import TensorDictPrioritizedReplayBuffer
else:
    from torchrl.data import TensorDictPrioritizedReplayBuffer  # type: ignore[no-redef]

STEPS_PER_BATCH, UPDATES_PER_BATCH, BATCH_SIZE = 400, 100, 32
RANDOM_BATCHES, BATCHES = 1, max(2, round(12 * options.fraction))


def shrink(frame: Any) -> Any:
    image = torch.from_numpy(frame)[None, None]
    return nn.functional.interpolate(image, (84, 84), mode="bilinear", antialias=True)[0, 0].numpy()


def make_game() -> Any:
    gymnasium.register_envs(ale_py)
    game = gymnasium.make("ALE/Pong-v5", obs_type="grayscale")
    small = gymnasium.spaces.Box(0, 255, (84, 84), np.uint8)
    return FrameStackObservation(TransformObservation(game, shrink, small), 4)


class ToFloat(nn.Module):  # type: ignore[misc]
    def forward(self, frames: Any) -> Any:
        return frames / 255


def make_agent(env: Any) -> tuple[Any, Callable[[Any], Any]]:
    """The actor, and a function that learns from a batch and gives it its TD errors."""
    layers = ConvNet(
        4,
        num_cells=[32, 64, 64],
        kernel_sizes=[8, 4, 3],
        strides=[4, 2, 1],
        activation_class=nn.ReLU,
    )
    head = MLP(3136, env.action_spec.space.n, num_cells=[512], activation_class=nn.ReLU)
    network = nn.Sequential(ToFloat(), layers, head)
    actor = QValueActor(network, in_keys=["observation"], spec=env.action_spec).to(options.device)
    loss = DQNLoss(actor, loss_function="l2", delay_value=True)
    loss.make_value_estimator(gamma=0.99, device=options.device)
    targets = HardUpdate(loss, value_network_update_interval=10_000)
    optimizer = torch.optim.Adam(loss.parameters(), lr=2.5e-4)

    def update(batch: Any) -> Any:
        error = loss(batch)["loss"]
        optimizer.zero_grad()
        error.backward()
        nn.utils.clip_grad_norm_(loss.parameters(), 10)
        optimizer.step()
        targets.step()
        return error.detach()

    return actor, update


def train(env: Any, actor: Any, update: Callable[[Any], Any]) -> None:
    greedy = EGreedyModule(env.action_spec, 1.0, 0.01, 1_000_000, device=options.device)
    buffer = TensorDictPrioritizedReplayBuffer(
        alpha=0.6, beta=0.4, storage=LazyMemmapStorage(1_000_000), batch_size=BATCH_SIZE
    )
    collector = Collector(
        env,
        TensorDictSequential(actor, greedy),
        frames_per_batch=STEPS_PER_BATCH,
        total_frames=BATCHES * STEPS_PER_BATCH,
        init_random_frames=RANDOM_BATCHES * STEPS_PER_BATCH,
        policy_device=options.device,
        storing_device="cpu",
    )
    with training() as scores:
        for steps in collector:
            buffer.extend(steps)
            greedy.step(len(steps))
            errors = []
            for _ in range(UPDATES_PER_BATCH):
                batch = buffer.sample().to(options.device)
                errors.append(update(batch))
                buffer.update_tensordict_priority(batch)
            scores.append(float(torch.stack(errors).mean()))
    collector.shutdown()


def floor(env: Any, actor: Any, update: Callable[[Any], Any]) -> None:
    kept, game = env.rollout(BATCH_SIZE).to(options.device), make_game()
    seen = kept[0].select("observation")
    game.reset(seed=options.seed)
    with training():
        for batch in range(BATCHES):
            for _ in range(STEPS_PER_BATCH):
                if batch >= RANDOM_BATCHES:
                    with torch.no_grad():
                        actor(seen)["action"].cpu()
                if any(game.step(game.action_space.sample())[2:4]):
                    game.reset()
            errors = [update(kept.copy()) for _ in range(UPDATES_PER_BATCH)]
            torch.stack(errors).cpu()


if __name__ == "__main__":
    torch.manual_seed(options.seed)
    np.random.seed(options.seed)
    pong = TransformedEnv(
        GymWrapper(make_game(), categorical_action_encoding=True), SignTransform(["reward"])
    )
    pong.set_seed(options.seed)
    (floor if options.side == "floor" else train)(pong, *make_agent(pong))
