"""PPO with TorchRL, on 8 parallel copies of Gymnasium's CartPole.

The networks, the loss, the optimizer and the sizes of batches are those of TorchRL's
sota-implementations/ppo/config_mujoco.yaml and utils_mujoco.py. As there, the transforms wrap the
parallel environment. The policy is categorical, observations are not normalized, and training is
shorter, to suit the task. The scores are each batch's mean episode return.
"""

from __future__ import annotations

import logging
import multiprocessing
import os
from functools import partial
from typing import Any

import gymnasium
import torch
from common import options, training
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, SamplerWithoutReplacement
from torchrl.envs import (
    Compose,
    ExplorationType,
    GymEnv,
    RewardSum,
    SerialEnv,
    StepCounter,
    TransformedEnv,
)
from torchrl.modules import MLP, OneHotCategorical, ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

if options.side == "peer":
    from torchrl.data import TensorDictReplayBuffer
    from torchrl.envs import ParallelEnv
else:
    from pytdict.torchrl import ParallelEnv, TensorDictReplayBuffer

TASK, ENVS = "CartPole-v1", 8
FRAMES_PER_BATCH, MINI_BATCH, EPOCHS = 2048, 64, 10
BATCHES = max(1, round(10 * options.fraction))
LEARNING_RATE = 3e-4


def network(outputs: int, gain: float) -> Any:
    mlp = MLP(4, outputs, num_cells=[64, 64], activation_class=torch.nn.Tanh)
    for layer in mlp.modules():
        if isinstance(layer, torch.nn.Linear):
            torch.nn.init.orthogonal_(layer.weight, gain)
            torch.nn.init.zeros_(layer.bias)
    return mlp.to(options.device)


class Agent:
    def __init__(self) -> None:
        self.actor = ProbabilisticActor(
            TensorDictModule(network(2, 1.0), ["observation"], ["logits"]),
            in_keys=["logits"],
            distribution_class=OneHotCategorical,
            return_log_prob=True,
            default_interaction_type=ExplorationType.RANDOM,
        )
        critic = ValueOperator(network(1, 0.01), in_keys=["observation"])
        self.advantage = GAE(gamma=0.99, lmbda=0.95, value_network=critic, device=options.device)
        self.loss = ClipPPOLoss(
            self.actor,
            critic,
            clip_epsilon=0.2,
            loss_critic_type="l2",
            entropy_coeff=0.0,
            critic_coeff=0.25,
            normalize_advantage=True,
        )
        self.optimizer = torch.optim.Adam(self.loss.parameters(), LEARNING_RATE, eps=1e-5)
        updates = BATCHES * EPOCHS * FRAMES_PER_BATCH // MINI_BATCH
        self.schedule = torch.optim.lr_scheduler.LinearLR(self.optimizer, 1, 0, updates)

    def with_advantage(self, data: Any) -> Any:
        with torch.no_grad():
            return self.advantage(data).reshape(-1)

    def update(self, batch: Any) -> None:
        losses = self.loss(batch)
        self.optimizer.zero_grad()
        (losses["loss_objective"] + losses["loss_critic"] + losses["loss_entropy"]).backward()
        self.optimizer.step()
        self.schedule.step()


def make_collector(agent: Agent) -> Any:
    envs = ParallelEnv(ENVS, partial(GymEnv, TASK, device="cpu"))
    env = TransformedEnv(envs, Compose(RewardSum(), StepCounter()))
    env.set_seed(options.seed)
    return Collector(
        env,
        agent.actor,
        frames_per_batch=FRAMES_PER_BATCH,
        total_frames=BATCHES * FRAMES_PER_BATCH,
        policy_device=options.device,
        env_device="cpu",
        storing_device="cpu",
        auto_register_policy_transforms=False,
    )


def train(agent: Agent) -> None:
    collector = make_collector(agent)
    buffer = TensorDictReplayBuffer(
        storage=LazyTensorStorage(FRAMES_PER_BATCH, device=options.device),
        sampler=SamplerWithoutReplacement(),
        batch_size=MINI_BATCH,
    )
    with training() as scores:
        for data in collector:
            returns = data["next", "episode_reward"][data["next", "done"]]
            if len(returns):
                scores.append(returns.mean().item())
            data = data.to(options.device)
            for _ in range(EPOCHS):
                buffer.extend(agent.with_advantage(data))
                for batch in buffer:
                    agent.update(batch)
            collector.update_policy_weights_()
    collector.shutdown()


def step_bare(count: int, steps: int) -> None:
    envs = [gymnasium.make(TASK) for _ in range(count)]
    for env in envs:
        env.reset()
        for step in range(steps):
            if any(env.step(step % 2)[2:4]):
                env.reset()


def floor(agent: Agent) -> None:
    """As many policy calls, advantages and updates on a kept batch, and the bare environments."""
    envs = SerialEnv(ENVS, partial(GymEnv, TASK, device="cpu"))
    with torch.no_grad():
        step = envs.rollout(1, agent.actor, auto_cast_to_device=True).to(options.device)
    data = step.expand(ENVS, FRAMES_PER_BATCH // ENVS).clone()
    torch.set_num_threads(max(1, torch.get_num_threads() - ENVS))  # as ParallelEnv does
    observed = data[:, 0].select("observation").clone()
    batch = agent.with_advantage(data)[:MINI_BATCH].clone()
    steps, cores = BATCHES * FRAMES_PER_BATCH // ENVS, min(len(os.sched_getaffinity(0)), ENVS)
    shares = [(len(range(core, ENVS, cores)), steps) for core in range(cores)]
    with multiprocessing.get_context("fork").Pool(cores) as pool, training():
        pool.starmap(step_bare, shares)
        with torch.no_grad():
            for _ in range(steps):
                agent.actor(observed.copy())["action"].cpu()
        for _ in range(BATCHES * EPOCHS):
            agent.with_advantage(data)
            for _ in range(FRAMES_PER_BATCH // MINI_BATCH):
                agent.update(batch)


if __name__ == "__main__":
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    torch.manual_seed(options.seed)
    (floor if options.side == "floor" else train)(Agent())
