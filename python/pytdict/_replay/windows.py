"""Descriptions of frame stacks, windows and n-step returns, for replay buffers and loaders."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from pytdict import _core
from pytdict._dict.keys import Key

_PADDINGS = {"repeat": _core.PAD_REPEAT, "zeros": _core.PAD_ZEROS}


@dataclass(frozen=True)
class FrameStack:
    """A leaf whose frames a `ReplayBuffer` stores once, however many rows they come up in.

    - `key`: the leaf, such as a stack of the last four observations.
    - `next_key`: the same stack at a later step, if the rows have that.
    - `dim`: the dim of one row's leaf along which the frames lie.
    - `frames`: how many frames share that dim. By default it is the dim's length. Give 4 for four
      color images in 12 channels, or 1 for an observation that is not stacked.

    >>> step = {"obs": np.zeros((4, 84, 84), np.uint8), "next_obs": np.ones((4, 84, 84), np.uint8)}
    >>> buffer = ReplayBuffer(step, 100, frames=FrameStack("obs", "next_obs"))
    >>> buffer.add(step)
    0
    >>> buffer.sample(8)["next_obs"].shape
    (8, 4, 84, 84)
    """

    key: Key
    next_key: Key | None = None
    _: KW_ONLY
    dim: int = 0
    frames: int | None = None


@dataclass(frozen=True)
class Window:
    """One entry at `length` consecutive steps from step `start`, where the drawn row is step 0.

    In the batch it has one more dim than in the rows, after the batch dims.

    - `source`: the leaf or nested dict of the rows. By default it has the window's own key.
    - `next`: count from the step that the transition leads to, which is n steps later with an
      `NStep`, and otherwise one.
    - `padding`: beyond an edge of the episode, "repeat" the value at that edge, or have "zeros".
    - `mask`: a key under which the batch gets bools that are false at the padded steps.
    - `next_source`: the entry that has what `source` is one step later. In an episode's last row it
      gives the final observation. The default is the `next_key` of a `FrameStack`; or, with `next`,
      the window's own key, `("next", source)` or `"next_" + source`.

    >>> buffer = ReplayBuffer({"x": 0, "done": False}, 100, done_key="done")
    >>> ids = buffer.extend({"x": np.array([5, 6, 7]), "done": np.array([False, False, True])})
    >>> batch = buffer.sample(3, sampler="without_replacement", windows={"x": Window(-1, 2)})
    >>> sorted(batch["x"].tolist())
    [[5, 5], [5, 6], [6, 7]]
    """

    start: int
    length: int
    _: KW_ONLY
    source: Key | None = None
    next: bool = False
    padding: Literal["repeat", "zeros"] = "repeat"
    mask: Key | None = None
    next_source: Key | None = None

    def __post_init__(self) -> None:
        if self.padding not in _PADDINGS:
            raise ValueError(f'padding is "repeat" or "zeros", not {self.padding!r}')


@dataclass(frozen=True)
class NStep:
    """Turns each drawn row into a transition of `n` steps, or fewer if its episode has no more.

    For m steps, the reward becomes their sum, discounted by `gamma`. The next keys, and the flags
    that end an episode, are those of the last step. The batch also gets a discount, which is
    `gamma ** m`, or 0 if the episode terminated. So the target is `reward + discount * V(next)`.

    - `reward_key`: by default `("next", "reward")`, or else "reward".
    - `discount_key`: by default "discount".
    - `next_keys`: by default "next", and every key whose last part begins with `next_`. The
      `next_key` of a `FrameStack` always counts.

    >>> buffer = ReplayBuffer({"reward": 0.0, "next_x": 0, "done": False}, 100, done_key="done")
    >>> ids = buffer.extend({"reward": [1.0, 2.0], "next_x": [1, 2], "done": [False, True]})
    >>> batch = buffer.sample(2, sampler="without_replacement", n_step=NStep(3, gamma=0.5))
    >>> batch["reward"], batch["next_x"], batch["discount"]
    (array([2., 2.]), array([2, 2]), array([0., 0.]))
    """

    n: int
    gamma: float
    _: KW_ONLY
    reward_key: Key | None = None
    discount_key: Key | None = None
    next_keys: Sequence[Key] | None = None

    def __post_init__(self) -> None:
        if operator.index(self.n) < 1:
            raise ValueError(f"n is at least 1, not {self.n}")
        if isinstance(self.next_keys, str):
            raise TypeError(f"next_keys is a list of keys, such as [{self.next_keys!r}]")


def stack_arguments(frames: FrameStack | Sequence[FrameStack]) -> tuple[Any, ...]:
    stacks = [frames] if isinstance(frames, FrameStack | str) else frames
    for stack in stacks:
        if not isinstance(stack, FrameStack):
            raise TypeError(f"frames is a FrameStack, or a list of them, not {frames!r}")
        if stack.frames is not None and stack.frames < 1:
            raise ValueError(f"a stack has at least one frame, not {stack.frames}")
    return tuple((it.key, it.next_key, it.dim, it.frames or 0) for it in stacks)


def _window_argument(key: Key, it: Window) -> tuple[Any, ...]:
    if not isinstance(it, Window):
        raise TypeError(f"the window at {key!r} is a Window, not {it!r}")
    padding = _PADDINGS[it.padding]
    return key, it.source, it.start, it.length, it.next, padding, it.mask, it.next_source


def window_arguments(windows: Mapping[Any, Window] | None, n_step: NStep | None) -> Any:
    if windows is None and n_step is None:
        return None
    if not isinstance(windows, Mapping | None):
        raise TypeError("windows is a dict that has a Window for each key of the batch")
    each = tuple(_window_argument(*item) for item in (windows or {}).items())
    if n_step is None:
        return (each, 0, 0.0, None, None, None) if each else None
    if not isinstance(n_step, NStep):
        raise TypeError(f"n_step is such as NStep(3, gamma=0.99), not {n_step!r}")
    next_keys = None if n_step.next_keys is None else tuple(n_step.next_keys)
    return each, n_step.n, n_step.gamma, n_step.reward_key, n_step.discount_key, next_keys
