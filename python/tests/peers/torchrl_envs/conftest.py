import contextlib
import warnings

import pytest
import torch
from pytdict.torchrl import ParallelEnv

from .environments import ENVS


@pytest.fixture
def make(monkeypatch):
    """Makes a batch of environments, by default ours with two in each worker."""
    # Other tests' modules hold generators.
    monkeypatch.setattr("pytdict._vector.forking._module_with_generator", lambda: None)
    with contextlib.ExitStack() as stack, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # TorchRL warns of lambdas, and of its future changes
        stack.callback(torch.set_num_threads, torch.get_num_threads())

        def make(maker, kind=ParallelEnv, **options):
            if kind is ParallelEnv:
                options.setdefault("processes", 2)
            env = kind(ENVS, maker, **options)
            stack.callback(env.close, raise_if_closed=False)
            return env

        yield make
