"""Stable-Baselines3's SubprocVecEnv and replay buffers, faster and with the same results."""

import importlib.util

if not importlib.util.find_spec("stable_baselines3"):
    raise ModuleNotFoundError(
        "pytdict.sb3 needs Stable-Baselines3: pip install 'pytdict[sb3]'",
        name="stable_baselines3",
    )

from pytdict._sb3.buffers import DictReplayBuffer, ReplayBuffer
from pytdict._sb3.vec_env import SubprocVecEnv

__all__ = ["DictReplayBuffer", "ReplayBuffer", "SubprocVecEnv"]
