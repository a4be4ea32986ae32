"""Environments for the tests, and an exact comparison of what they give."""

import os
import random
import signal

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDict, is_non_tensor, is_tensor_collection
from torchrl.data import Bounded, Categorical, Composite, NonTensor, Unbounded
from torchrl.envs import EnvBase

ENVS = 4


class Walk(EnvBase):
    """Adds up its actions. Its episodes' length follows from its seed."""

    def __init__(self, width=2, length=3):
        super().__init__()
        self.observation_spec = Composite(position=Unbounded((width,)))
        self.action_spec = Bounded(-1, 1, (1,))
        self.reward_spec = Unbounded((1,))
        self.done_spec = Categorical(2, (1,), dtype=torch.bool)
        self.register_buffer("gain", torch.ones(()))
        self.position, self.length, self.steps = torch.zeros(width), length, 0
        self.fate = None

    def _set_seed(self, seed):
        self.length = 2 + seed % 5

    def _observe(self):
        done = torch.tensor([self.steps >= self.length])
        return TensorDict(position=self.position.clone(), done=done, terminated=done.clone())

    def _reset(self, tensordict, start=0.0):
        self.position.fill_(start)
        self.steps = 0
        return self._observe()

    def _step(self, tensordict):
        fate, self.fate = self.fate, None
        if fate:
            fate()
        self.position += self.gain * tensordict["action"]
        self.steps += 1
        return self._observe().set("reward", self.position[:1].clone())

    def before_next_step(self, function):
        self.fate = function

    def pid(self):
        return os.getpid()


class Talker(Walk):
    """Has a text as its state."""

    def __init__(self):
        super().__init__()
        text = NonTensor(shape=(), example_data="")
        self.observation_spec = Composite(position=Unbounded((2,)), text=text)
        self.state_spec = Composite(text=text.clone())

    def _reset(self, tensordict):
        text = "" if tensordict is None else tensordict.get_non_tensor("text", "")
        return super()._reset(tensordict).set_non_tensor("text", f"{text}{self.length}")

    def _step(self, tensordict):
        return super()._step(tensordict).set_non_tensor("text", tensordict["text"] + ".")


class Stateless(Walk):
    """Takes its position from its input, though it declares no state."""

    def _step(self, tensordict):
        self.position = tensordict["position"].clone()
        return super()._step(tensordict)


class Dice(Walk):
    """Seeds the global generators, and draws from them."""

    def _set_seed(self, seed):
        np.random.seed(seed)
        random.seed(seed)

    def _observe(self):
        draws = [np.random.randn(), random.random() + torch.rand(()).item()]
        return super()._observe().set("position", torch.tensor(draws))


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def fail():
    raise ZeroDivisionError("the simulator broke")


def assert_same(ours, theirs):
    if isinstance(theirs, str | list):
        assert ours == theirs
    elif is_non_tensor(theirs):
        assert ours.tolist() == theirs.tolist()
    elif not is_tensor_collection(theirs):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    elif isinstance(theirs, LazyStackedTensorDict):
        rows = ours.unbind(theirs.stack_dim)
        for pair in zip(rows, theirs.tensordicts, strict=True):
            assert_same(*pair)
    else:
        assert (ours.batch_size, ours.device) == (theirs.batch_size, theirs.device)
        assert set(ours.keys()) == set(theirs.keys())
        for key in theirs.keys():  # noqa: SIM118
            assert_same(ours.get(key), theirs.get(key))
