"""What the lines of torch_steps.py may call, and all that can be seen of their results."""

import copy
import math
import pickle
import re

import numpy as np
import tensordict
import torch
from tensordict import LazyStackedTensorDict, NonTensorData, NonTensorStack, TensorDictBase

from .lockstep import Side


class Thing:
    """No dataclass, which tensordict would turn into a dict."""

    def __init__(self, number):
        self.number = number

    def __eq__(self, other):
        return isinstance(other, Thing) and self.number == other.number

    def __repr__(self):
        return f"Thing({self.number})"


def per_row(shape, kind, start):
    values = np.array([kind(start + at) for at in range(math.prod(shape))], dtype=object)
    return NonTensorStack.from_list(values.reshape(shape).tolist())


def transposed(tensor):
    """The same values, in column-major memory."""
    dims = list(reversed(range(tensor.ndim)))
    return tensor.permute(dims).contiguous().permute(dims)


def spaced(tensor):
    """The same values, at an offset and with gaps."""
    return torch.stack([torch.zeros_like(tensor), tensor], -1)[..., 1]


def tied(td):
    first = next(iter(td.values(True, True)))
    return td.set("t", first).set(("w", "v"), first.unsqueeze(-1))


def parts_of(td):
    """What a dict holds, as it holds it."""
    if tensordict.is_non_tensor(td):
        return {}
    if isinstance(td, LazyStackedTensorDict):
        return dict(enumerate(td.tensordicts))
    if hasattr(td, "_source"):
        return {"parent": td._source}
    return dict(td.items())


def walk(value):
    yield value
    if isinstance(value, TensorDictBase):
        value = parts_of(value)
    if isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from walk(part)


def tensors_in(value):
    return [it for it in walk(value) if isinstance(it, torch.Tensor)]


def scribble(td):
    """Change every element, by none of the dict's own writes."""
    for leaf in tensors_in(td):
        once = tuple(slice(None) if stride else slice(1) for stride in leaf.stride())
        leaf.data[once].copy_(leaf.data[once] == 0)


def _observe_tensor(tensor):
    seen = {"type": type(tensor).__name__, "shape": list(tensor.shape), "dtype": tensor.dtype}
    # As text, so that NaN equals NaN. tensordict's clone() loses the sign of a zero.
    seen["values"] = re.sub(r"-0\.0\b", "0.0", str(tensor.tolist()))
    if tensor.numel():
        seen["strides"] = [it for it, n in zip(tensor.stride(), tensor.shape, strict=True) if n > 1]
    if tensor.requires_grad:
        seen["autograd"] = {"grad": observe(tensor.grad)} if tensor.is_leaf else "computed"
    return seen


def _observe_dict(td):
    seen = {"class": type(td).__name__, "batch_size": list(td.batch_size)}
    if tensordict.is_non_tensor(td):
        return seen | {"data": _text(td.tolist())}
    parts = parts_of(td)
    seen |= {"locked": td.is_locked, "stack_dim": getattr(td, "stack_dim", None)}
    for name in ("names", "device", "is_shared", "is_memmap"):
        seen[name] = _attribute(td, name)
    if "parent" in parts:
        seen["index"] = repr(td.idx)
    return seen | {"order": list(parts), "entries": {key: observe(it) for key, it in parts.items()}}


def _attribute(td, name):
    try:
        value = getattr(td, name)
        return copy.copy(value() if callable(value) else value)
    except (RuntimeError, ValueError) as error:  # the members of a stack differ in it
        return type(error).__name__


def observe(value):
    """Plain data that says all that a program could see of a value."""
    if isinstance(value, torch.Tensor):
        return _observe_tensor(value)
    if tensordict.is_tensor_collection(type(value)):
        return _observe_dict(value)
    if isinstance(value, dict):
        return {"order": list(value)} | {key: observe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return {"type": type(value).__name__} | {at: observe(it) for at, it in enumerate(value)}
    return _text(value)


def _text(value):
    """Without addresses: tensordict lets the wrappers of shared strings show."""
    return re.sub(r" at 0x\w+", "", repr(value))


class TorchSide(Side):
    def __init__(self, package, directory):
        super().__init__(package, torch, directory)
        self.parameters = []
        helpers = [Thing, NonTensorData, per_row, transposed, spaced, tied, scribble, copy.deepcopy]
        helpers += [self.parameter, self.backward, self.spoils_backward]
        self.names |= {helper.__name__: helper for helper in helpers}
        self.names["repickled"] = lambda td, protocol: pickle.loads(pickle.dumps(td, protocol))
        self.names["without_grad"] = torch.no_grad()(lambda call: call())

    def observe(self, value):
        if value is self.live:
            return {name: observe(td) for name, td in value.items()}
        return observe(value)

    def parameter(self, tensor):
        self.parameters.append(tensor.detach().requires_grad_())
        return self.parameters[-1]

    def backward(self, td):
        """The gradients of every parameter so far. Each element has a weight of its own."""
        leaves = [it for it in tensors_in(td) if it.requires_grad]
        terms = [(it.flatten() * torch.arange(1, it.numel() + 1)).sum() for it in leaves]
        sum(terms, torch.zeros((), requires_grad=True)).backward(retain_graph=True)
        return [parameter.grad for parameter in self.parameters]

    def spoils_backward(self, write):
        """For each live leaf that a graph has saved, whether backward() refuses after `write`."""
        weight = torch.ones((), requires_grad=True)
        losses = [(weight * leaf).abs().sum() for leaf in tensors_in(self.live)]
        write()
        return [_is_refused(loss, weight) for loss in losses]


def _is_refused(loss, weight):
    try:
        torch.autograd.grad(loss, weight)
    except RuntimeError as error:
        if "modified" not in str(error):
            raise
        return True
    return False
