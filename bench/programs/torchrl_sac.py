"""SAC on Pendulum, with collector processes that write into the replay buffer.

The settings are those of TorchRL's sota-implementations/sac/config.yaml, whose eight environments
are here in two collectors. The run is much shorter, so the learning rate is 1e-3 in
place of 3e-4. The scores are mean returns of evaluation episodes.
"""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
import torch
from common import options, training
from tensordict.nn import InteractionType, NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.collectors import MultiSyncCollector
from torchrl.data import LazyTensorStorage
from torchrl.envs import (
    Compose,
    DoubleToFloat,
    ExplorationType,
    GymEnv,
    InitTracker,
    RewardSum,
    SerialEnv,
    StepCounter,
    TransformedEnv,
    set_exploration_type,
)
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import SACLoss, SoftUpdate

if options.side == "ours":
    from pytdict.torchrl import SharedMemWeightSyncScheme, TensorDictReplayBuffer
else:
    from torchrl.data import TensorDictReplayBuffer  # type: ignore[no-redef]
    from torchrl.weight_update import SharedMemWeightSyncScheme  # type: ignore[no-redef]

COLLECTORS, ENVS_EACH, EPISODE = 2, 4, 200
FRAMES_PER_BATCH, BATCH_SIZE = 1000, 256
RANDOM_BATCHES, TRAINING_BATCHES = max(1, round(25 * options.fraction)), 3
UPDATES_PER_BATCH = max(1, round(FRAMES_PER_BATCH * options.fraction))


def make_env() -> Any:
    envs = SerialEnv(ENVS_EACH, lambda: GymEnv("Pendulum-v1", device="cpu"))
    return TransformedEnv(
        envs, Compose(InitTracker(), StepCounter(EPISODE), DoubleToFloat(), RewardSum())
    )


def make_agent(env: Any) -> tuple[Any, Callable[[Any], None]]:
    """The actor, and a function that learns from one batch."""
    hidden = {"num_cells": [256, 256], "activation_class": nn.ReLU}
    split = NormalParamExtractor(scale_mapping="biased_softplus_1.0", scale_lb=0.1)
    actor = ProbabilisticActor(
        TensorDictModule(
            nn.Sequential(MLP(3, 2, **hidden), split), ["observation"], ["loc", "scale"]
        ),
        in_keys=["loc", "scale"],
        distribution_class=TanhNormal,
        distribution_kwargs={"low": -2.0, "high": 2.0, "tanh_loc": False},
        default_interaction_type=InteractionType.RANDOM,
    )
    critic = ValueOperator(MLP(4, 1, **hidden), in_keys=["action", "observation"])
    loss = SACLoss(
        actor.to(options.device),
        critic.to(options.device),
        loss_function="l2",
        action_spec=env.action_spec_unbatched,
    )
    loss.make_value_estimator(gamma=0.99)
    targets = SoftUpdate(loss, eps=0.995)
    optimizer = torch.optim.Adam(loss.parameters(), lr=1e-3)

    def update(batch: Any) -> None:
        losses = loss(batch.to(options.device))
        (losses["loss_actor"] + losses["loss_qvalue"] + losses["loss_alpha"]).backward()
        optimizer.step()
        optimizer.zero_grad()
        targets.step()

    return actor, update


def evaluate(env: Any, actor: Any) -> float:
    env.set_seed(options.seed)
    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        episodes = env.rollout(EPISODE, actor, auto_cast_to_device=True)
    return float(episodes["next", "episode_reward"][:, -1].mean())


def train(env: Any, actor: Any, update: Callable[[Any], None]) -> None:
    buffer = TensorDictReplayBuffer(
        storage=LazyTensorStorage(1_000_000), batch_size=BATCH_SIZE, shared=True
    )
    # As in sac-async.py: the collector would lay the storage out for batches that are not flat.
    buffer.extend(flatten(env.rollout(1)))
    buffer.empty()
    collector = MultiSyncCollector(
        [make_env] * COLLECTORS,
        actor,
        frames_per_batch=FRAMES_PER_BATCH,
        total_frames=(RANDOM_BATCHES + TRAINING_BATCHES - 1) * FRAMES_PER_BATCH,
        init_random_frames=RANDOM_BATCHES * FRAMES_PER_BATCH,
        device="cpu",
        replay_buffer=buffer,
        postproc=flatten,
        weight_sync_schemes={"policy": SharedMemWeightSyncScheme()},
    )
    collector.set_seed(options.seed)
    with training() as scores:
        scores.append(evaluate(env, actor))
        for batches, _ in enumerate(collector, 1):
            if batches >= RANDOM_BATCHES:
                for _ in range(UPDATES_PER_BATCH):
                    update(buffer.sample())
                collector.update_policy_weights_()
                scores.append(evaluate(env, actor))
    collector.shutdown()


def flatten(batch: Any) -> Any:
    return batch.reshape(-1)


def step_bare(steps: int) -> None:
    env, action = gymnasium.make("Pendulum-v1"), np.zeros(1, np.float32)
    for step in range(steps):
        if step % EPISODE == 0:
            env.reset()
        env.step(action)


def floor(env: Any, actor: Any, update: Callable[[Any], None]) -> None:
    kept = flatten(env.rollout(BATCH_SIZE // ENVS_EACH)).to(options.device)
    observations = kept[:ENVS_EACH].select("observation")
    evaluated = (TRAINING_BATCHES + 1) * EPISODE * ENVS_EACH
    chosen = evaluated + (TRAINING_BATCHES - 1) * FRAMES_PER_BATCH
    cores = len(os.sched_getaffinity(0))
    torch.set_num_threads(max(1, torch.get_num_threads() - COLLECTORS))  # as the collector does
    with multiprocessing.get_context("fork").Pool(cores) as pool, training():
        pool.map(step_bare, [(chosen + RANDOM_BATCHES * FRAMES_PER_BATCH) // cores] * cores)
        with torch.no_grad():
            for _ in range(chosen // ENVS_EACH):
                actor(observations)["action"].cpu()
        for _ in range(TRAINING_BATCHES * UPDATES_PER_BATCH):
            update(kept.copy())


if __name__ == "__main__":
    torch.manual_seed(options.seed)
    evaluation_env = make_env()
    (floor if options.side == "floor" else train)(evaluation_env, *make_agent(evaluation_env))
