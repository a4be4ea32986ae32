"""TorchRL's replay buffers, parallel environment and shared weights, running on the library.

Each is a subclass with the name and the arguments of TorchRL's, and gives real tensordicts.
"""

from __future__ import annotations

import pytdict._torchrl  # noqa: F401  (first, as it checks the version of TorchRL)

# isort: split
from pytdict._replay.windows import FrameStack
from pytdict._torchrl.envs import ParallelEnv
from pytdict._torchrl.replay.buffers import (
    TensorDictPrioritizedReplayBuffer,
    TensorDictReplayBuffer,
)
from pytdict._torchrl.weights import SharedMemWeightSyncScheme

__all__ = [
    "FrameStack",
    "ParallelEnv",
    "SharedMemWeightSyncScheme",
    "TensorDictPrioritizedReplayBuffer",
    "TensorDictReplayBuffer",
]
