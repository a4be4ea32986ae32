import contextlib

import pytest
import torch
from pytdict import sb3
from stable_baselines3.common import vec_env


@pytest.fixture(autouse=True)
def one_thread():
    """The networks are tiny, and threads only wait for each other on a busy machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def closing():
    with contextlib.ExitStack() as stack:
        yield lambda envs: stack.enter_context(contextlib.closing(envs))


@pytest.fixture
def ours(closing):
    """It names the start method, since another test may have started CUDA."""
    return lambda env_fns: closing(sb3.SubprocVecEnv(env_fns, "fork"))


@pytest.fixture
def theirs(closing):
    """It forks, since each worker of a fork server would import PyTorch."""
    return lambda env_fns: closing(vec_env.SubprocVecEnv(env_fns, "fork"))
