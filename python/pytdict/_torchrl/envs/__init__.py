"""TorchRL's ParallelEnv on a pool, with several environments in each worker."""

from pytdict._torchrl.envs.parallel import ParallelEnv

__all__ = ["ParallelEnv"]
