"""Stable-Baselines3's PPO on 8 CartPoles in a SubprocVecEnv.

The settings are the RL Zoo's for CartPole-v1, from hyperparams/ppo.yml in
https://github.com/DLR-RM/rl-baselines3-zoo. The Zoo's default is DummyVecEnv, which is faster than
either side for so small an environment.
"""

from __future__ import annotations

import multiprocessing
import os
from typing import Any

import gymnasium
import numpy as np
import torch
from common import options, training
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import obs_as_tensor

if options.side == "ours":
    from pytdict.sb3 import SubprocVecEnv
else:
    from stable_baselines3.common.vec_env import SubprocVecEnv  # type: ignore[no-redef]

TASK, ENVS, ROLLOUT_STEPS = "CartPole-v1", 8, 32
ROLLOUTS = max(round(100_000 * options.fraction / (ENVS * ROLLOUT_STEPS)), 1)


def make_model(envs: Any) -> Any:
    return PPO(
        "MlpPolicy",
        envs,
        n_steps=ROLLOUT_STEPS,
        batch_size=256,
        gae_lambda=0.8,
        gamma=0.98,
        n_epochs=20,
        ent_coef=0.0,
        learning_rate=lambda remaining: remaining * 0.001,
        clip_range=lambda remaining: remaining * 0.2,
        seed=options.seed,
        device=options.device,
    )


class Scores(BaseCallback):  # type: ignore[misc]
    """After each rollout, the mean return of the last 100 episodes."""

    def __init__(self, scores: list[float]) -> None:
        super().__init__()
        self.scores = scores

    def _on_step(self) -> bool:
        return True

    def _on_rollout_end(self) -> None:
        if episodes := self.model.ep_info_buffer:
            self.scores.append(float(np.mean([episode["r"] for episode in episodes])))


def train() -> None:
    envs = make_vec_env(TASK, ENVS, options.seed, vec_env_cls=SubprocVecEnv)
    model = make_model(envs)
    with training() as scores:
        model.learn(ROLLOUTS * ROLLOUT_STEPS * ENVS, Scores(scores))
    envs.close()


def step_bare(steps: int) -> None:
    env = gymnasium.make(TASK)
    observation, _ = env.reset(seed=options.seed)
    for _ in range(steps):
        # This balances the pole, so that resets are as rare as they become in training.
        observation, _, terminated, truncated, _ = env.step(int(observation[2:].sum() > 0))
        if terminated or truncated:
            observation, _ = env.reset()


def floor() -> None:
    cores = min(len(os.sched_getaffinity(0)), ENVS)
    with multiprocessing.get_context("fork").Pool(cores) as pool:
        model = make_model(make_vec_env(TASK, ENVS, options.seed))
        model.learn(ROLLOUT_STEPS * ENVS)  # for a batch to keep
        model._current_progress_remaining = 0.5
        observations = model.env.reset()
        with training():
            pool.map(step_bare, [ROLLOUTS * ROLLOUT_STEPS * ENVS // cores] * cores)
            for _ in range(ROLLOUTS):
                with torch.no_grad():
                    for _ in range(ROLLOUT_STEPS):
                        model.policy(obs_as_tensor(observations, model.device))[0].cpu()
                model.train()


if __name__ == "__main__":
    if options.side == "floor":
        floor()
    else:
        train()
