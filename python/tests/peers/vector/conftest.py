import contextlib
import os

import pytest
from pytdict.vector import VectorEnv

from .environments import ENVS


@pytest.fixture
def make():
    with contextlib.ExitStack() as stack:

        def make(env_fns, **options):
            env_fns = [env_fns] * ENVS if callable(env_fns) else env_fns
            envs = VectorEnv(env_fns, **{"workers": 2, **options})
            stack.callback(envs.close, terminate=True)
            return envs

        yield make


@pytest.fixture
def gate():
    """A call that blocks, and one that lets it return."""
    read, write = os.pipe()
    yield lambda: os.read(read, 1) and None, lambda: os.write(write, b".")
    os.close(read)
    os.close(write)
