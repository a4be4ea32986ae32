"""ParallelEnv, against TorchRL's SerialEnv."""
