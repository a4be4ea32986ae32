"""With only the classes changed, the algorithms learn the very same weights."""

from functools import partial

import pytest
from gymnasium import spaces
from pytdict import sb3
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common import buffers
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from .support import BOX, Sampled, assert_same

OFF_POLICY = {"buffer_size": 50, "learning_starts": 20, "batch_size": 16, "train_freq": 2}
GOALS = partial(Sampled, spaces.Dict(state=BOX, goal=spaces.Discrete(3)), spaces.Discrete(2))


def learn(algorithm, task, make, normalize=False, **options):
    # Short episodes, so that some are truncated.
    limit = {"max_episode_steps": 15} if isinstance(task, str) else {}
    envs = make_vec_env(task, 2, env_kwargs=limit, vec_env_cls=make)
    policy = "MlpPolicy" if limit else "MultiInputPolicy"
    options |= {"policy_kwargs": {"net_arch": [16]}, "seed": 5, "device": "cpu"}
    model = algorithm(policy, VecNormalize(envs) if normalize else envs, **options)
    before = weights(model)
    assert weights(model.learn(96)) != before
    return model


def weights(model):
    return {name: it.numpy().tobytes() for name, it in model.policy.state_dict().items()}


@pytest.mark.parametrize("task, normalize", [("CartPole-v1", False), ("Pendulum-v1", True)])
def test_ppo(ours, theirs, task, normalize):
    options = {"n_steps": 16, "batch_size": 32, "n_epochs": 2}
    got, expected = (learn(PPO, task, make, normalize, **options) for make in (ours, theirs))
    assert weights(got) == weights(expected)


@pytest.mark.parametrize(
    "algorithm, task, normalize, buffer",
    [
        (DQN, "CartPole-v1", False, "ReplayBuffer"),
        (DQN, GOALS, False, "DictReplayBuffer"),
        (SAC, "Pendulum-v1", False, "ReplayBuffer"),
        (SAC, "Pendulum-v1", True, "ReplayBuffer"),
    ],
)
def test_off_policy(ours, theirs, algorithm, task, normalize, buffer):
    got, expected = (
        learn(algorithm, task, make, normalize, replay_buffer_class=kind, **OFF_POLICY)
        for make, kind in ((ours, getattr(sb3, buffer)), (theirs, getattr(buffers, buffer)))
    )
    assert weights(got) == weights(expected)


def test_a_model_and_its_buffer_are_saved_and_loaded(ours, tmp_path):
    model = learn(DQN, "CartPole-v1", ours, replay_buffer_class=sb3.ReplayBuffer, **OFF_POLICY)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    loaded = DQN.load(tmp_path / "model", model.env, "cpu")
    assert type(loaded.replay_buffer) is sb3.ReplayBuffer
    loaded.load_replay_buffer(tmp_path / "buffer")
    assert_same(loaded.replay_buffer.__getstate__(), model.replay_buffer.__getstate__())
    assert weights(loaded.learn(40)) != weights(model)
