"""Random episodes, and a naive model of what windows and n-step returns take from them."""

from dataclasses import dataclass, field

import numpy as np
from pytdict import Window

FRAME = (2, 3)
STACK = 4


@dataclass
class Episode:
    """`frames` and `states` have one item more than `steps`: the final observation."""

    frames: list
    states: list
    before: list  # the frames with which the first stack is filled
    steps: list = field(default_factory=list)
    ids: list = field(default_factory=list)
    ended: bool = False

    def stack(self, step):
        return np.stack((self.before + self.frames)[step : step + STACK])


class Environment:
    """Steps through episodes of random lengths, whose stacks begin in each of the usual ways."""

    def __init__(self, random, longest=12):
        self.random, self.longest, self.episodes = random, longest, []

    def _frame(self):
        return self.random.integers(0, 256, FRAME, np.uint8)

    def _reset(self):
        first = self._frame()
        fill = [lambda: first, lambda: np.zeros_like(first), self._frame][self.random.integers(3)]
        state = self.random.normal(size=2)
        self.episodes.append(Episode([first], [state], [fill() for _ in range(STACK - 1)]))

    def step(self):
        if not self.episodes or self.episodes[-1].ended:
            self._reset()
        episode, random = self.episodes[-1], self.random
        at = len(episode.steps)
        episode.frames.append(episode.frames[-1] if random.random() < 0.1 else self._frame())
        episode.states.append(random.normal(size=2))
        terminated = random.random() < 0.1
        truncated = at + 1 == self.longest or random.random() < 0.05
        episode.ended = terminated or truncated
        episode.steps.append(
            {
                "obs": episode.stack(at),
                "state": episode.states[at],
                "action": random.integers(1, 100),
                "reward": random.normal(),
                "terminated": terminated,
                "truncated": truncated,
                "next_obs": episode.stack(at + 1),
                "next_state": episode.states[at + 1],
            }
        )
        return episode


def columns(steps):
    return {key: np.array([step[key] for step in steps]) for key in steps[0]}


def window_of(episode, at, key, window: Window, horizon, has_final):
    """The values, the mask, and the earliest step that is used."""
    source = window.source or key
    values = [step[source] for step in episode.steps]
    if has_final:
        values.append(episode.steps[-1]["next_" + source])
    start = at + window.start + (horizon if window.next else 0)
    steps = np.arange(start, start + window.length)
    real = (steps >= 0) & (steps < len(values))
    taken = np.array([values[step] for step in steps.clip(0, len(values) - 1)])
    if window.padding == "zeros":
        taken[~real] = 0
    return taken, real


def expected_row(episode, at, windows, n_step, stacked=False):
    row = dict(episode.steps[at])
    horizon = min(n_step.n if n_step else 1, len(episode.steps) - at)
    if n_step:
        steps = episode.steps[at : at + horizon]
        last = steps[-1]
        row |= {key: last[key] for key in ("next_obs", "next_state", "terminated", "truncated")}
        row["reward"] = sum(n_step.gamma**i * step["reward"] for i, step in enumerate(steps))
        row["discount"] = 0.0 if last["terminated"] else n_step.gamma**horizon
    for key, window in windows.items():
        has_final = window.next or window.next_source or (stacked and window.source == "obs")
        row[key], real = window_of(episode, at, key, window, horizon, has_final)
        if window.mask:
            row[window.mask] = real
    return row


def steps_back(windows):
    return max([0, *(-it.start - it.next for it in windows.values())])


def random_windows(random):
    def window(**keywords):
        padding = ("repeat", "zeros")[random.integers(2)]
        start, length = int(random.integers(-6, 5)), int(random.integers(1, 7))
        return Window(start, length, padding=padding, **keywords)

    every = {
        "action": window(mask="action_mask"),
        "history": window(source="state"),
        "path": window(source="state", next_source="next_state", mask="path_mask"),
        "next_state": window(source="state", next=True, mask="next_mask"),
        "stacks": window(source="obs", mask="stack_mask"),
    }
    return {key: it for key, it in every.items() if random.random() < 0.6}


def assert_row_is(batch, index, expected):
    assert set(batch.keys()) - {"mask", "env"} == set(expected)
    for key, value in expected.items():
        found = np.asarray(batch[key][index])
        assert found.shape == np.shape(value), key
        assert np.allclose(found, value, rtol=0, atol=1e-12), (key, found, value)
