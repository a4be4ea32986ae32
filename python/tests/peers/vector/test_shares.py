"""Uneven environments are spread over the workers."""

import os
import time
from collections import Counter
from functools import partial

import pytest
from gymnasium.vector import SyncVectorEnv
from pytdict._vector import shares

from .environments import ENVS, Echo, Scripted, assert_same_run, both_ways


@pytest.mark.parametrize("processes", [1, 2, 3, 7])
@pytest.mark.parametrize("envs", [7, 8, 50])
def test_shares_are_of_equal_size(envs, processes):
    for dealt in shares.deal(envs, processes), shares.balance([1.0] * envs, processes):
        assert sorted(sum(dealt, [])) == list(range(envs))
        sizes = list(map(len, dealt))
        assert sizes == sorted(sizes, reverse=True) and sizes[0] - sizes[-1] <= 1


@pytest.mark.parametrize("workers", [2, 4])
@pytest.mark.parametrize("kinds", ["a" * 8 + "b" * 8, "ab" * 8, "abcd" * 4, "aaaabbbbccccdddd"])
def test_runs_and_cycles_of_environments_are_spread_evenly(make, kinds, workers):
    pids = make([partial(Scripted, os.getpid)] * 16, workers=workers).call("effect")
    counts = Counter(zip(pids, kinds, strict=True))
    assert set(counts.values()) == {16 // workers // len(set(kinds))}


def test_balance_follows_the_costs():
    assert sorted(shares.balance([1, 9, 1, 4, 4, 1], 2)) == [[0, 3, 4, 5], [1, 2]]


def test_balance_times_spare_environments(make, monkeypatch):
    now = [0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0] / 1000)

    class Costly(Scripted):
        def __init__(self, cost):
            super().__init__(os.getpid)
            self.cost, self.steps = cost, 0

        def step(self, action):
            now[0] += self.cost
            self.steps += 1
            return super().step(0)

    envs = make([partial(Costly, cost) for cost in (1, 1, 1, 4, 1)], balance=True)
    pids = envs.call("effect")
    assert pids.count(pids[3]) == 1
    assert envs.get_attr("steps") == (0,) * 5


@both_ways
def test_balance_changes_no_result(make, isolated):
    assert_same_run(make(Echo, balance=True, isolated=isolated), SyncVectorEnv([Echo] * ENVS))
