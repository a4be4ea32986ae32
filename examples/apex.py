"""Ape-X DQN (Horgan et al., 2018): actors fill one prioritized replay buffer for one learner.

    python examples/apex.py        # learns CartPole
    python examples/apex.py ale_py:ALE/Pong-v5 --capacity 1000000 --updates 1000000
    tdict top 'apex-*'             # meanwhile, in another terminal

It needs PyTorch and Gymnasium. An actor that is killed is restarted, and Ctrl-C ends the run.
"""

import argparse
import copy
import signal
import threading
from collections.abc import Iterator
from contextlib import suppress
from statistics import fmean
from typing import Any

import gymnasium as gym
import numpy as np
import pytdict.torch as td
import torch
from gymnasium.wrappers import FrameStackObservation, TransformObservation
from torch import Tensor, nn

GAMMA, STACK, ROLLOUT, BATCH = 0.99, 4, 50, 128
N_STEP = td.NStep(3, GAMMA)
PUBLISH_EVERY, TARGET_EVERY, REPORT_EVERY = 10, 50, 500  # updates
WAIT = 0.1  # seconds after which a waiting learner looks for a dead actor


def make_env(name: str) -> gym.Env[Any, Any]:
    """An environment that observes its last few frames. Color images become small and gray."""
    env = gym.make(name)
    if len(shape := env.observation_space.shape or ()) == 3:
        small = gym.spaces.Box(0, 255, (shape[0] // 2, shape[1] // 2), np.uint8)
        env = TransformObservation(env, lambda image: image[1::2, 1::2].max(-1), small)
    return FrameStackObservation(env, STACK)


class QNetwork(nn.Module):
    """A dueling network, with convolutions if the frames are images."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__()
        assert isinstance(env.action_space, gym.spaces.Discrete), "DQN needs discrete actions"
        obs = torch.as_tensor(env.observation_space.sample())
        self.scale = 255 if obs.dtype == torch.uint8 else 1
        eyes = [nn.Conv2d(STACK, 16, 8, 4), nn.ReLU(), nn.Conv2d(16, 32, 4, 2), nn.ReLU()]
        body = [nn.Flatten(), nn.LazyLinear(128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU()]
        head = nn.Linear(128, 1 + int(env.action_space.n))
        self.layers = nn.Sequential(*(eyes if obs.ndim == 3 else []), *body, head)
        self(obs[None])  # gives the lazy layer its size

    def forward(self, obs: Tensor) -> Tensor:
        out = self.layers(obs / self.scale)
        return out[:, :1] + out[:, 1:] - out[:, 1:].mean(1, keepdim=True)


def td_errors(online: QNetwork, target: QNetwork, rows: Any, discount: Tensor) -> Tensor:
    """The errors of double Q-learning."""
    with torch.no_grad():
        best = online(rows["next_obs"]).argmax(1, keepdim=True)
        goal = rows["reward"] + discount * target(rows["next_obs"]).gather(1, best)[:, 0]
    return goal - online(rows["obs"]).gather(1, rows["action"][:, None])[:, 0]


def play(name: str, net: QNetwork, epsilon: float, seed: int) -> Iterator[tuple[Any, float]]:
    """Endless epsilon-greedy transitions, each with its episode's return so far."""
    env = make_env(name)
    env.action_space.seed(seed)
    obs, score = env.reset(seed=seed)[0], 0.0
    while True:
        explore = np.random.random() < epsilon
        action = env.action_space.sample() if explore else net(torch.tensor(obs[None])).argmax()
        next_obs, reward, terminated, truncated, _ = env.step(int(action))
        score += float(reward)
        step = {"obs": obs, "action": int(action), "reward": float(reward), "next_obs": next_obs}
        yield td.TensorDict(step | {"terminated": terminated, "truncated": truncated}), score
        obs, score = (env.reset()[0], 0.0) if terminated or truncated else (next_obs, score)


def restart_dead_actor(pool: td.Pool) -> None:
    """The actors' tasks never end, so all that the pool can have to report is a failure."""
    try:
        with suppress(TimeoutError):
            pool.receive(timeout=0)
    except td.WorkerError as error:
        if error.alive or error.worker is None:  # an exception would only be raised again
            raise
        print(f"restarting actor {error.worker}: {error}", flush=True)
        pool.restart(error.worker)
        pool.send(worker=error.worker)


def summary(returns: list[list[float]]) -> str:
    """Each actor's mean return over its last ten episodes, from the most random to the least."""
    means = " ".join(f"{fmean(own[-10:]):.1f}" if own else "-" for own in returns)
    return f"{sum(map(len, returns))} episodes, returns {means}"


def train(env: str, actors: int, updates: int, capacity: int, name: str, seed: int) -> None:
    """Learn for that many updates, or until Ctrl-C."""
    torch.manual_seed(seed)
    torch.set_num_threads(1)  # the other cores are the actors'
    net = QNetwork(make_env(env))
    target = copy.deepcopy(net)
    weights = td.TensorDict.from_module(net).data  # views of the parameters
    optimizer = torch.optim.Adam(net.parameters(), lr=1e-3, fused=True)

    board = td.Board(weights, name=f"{name}-weights")
    episodes = td.Queue({"actor": 0, "return": 0.0}, 1024, name=f"{name}-episodes")
    replay = td.ReplayBuffer(
        next(play(env, net, 1, seed))[0],  # a template, which is not added
        capacity,
        name=f"{name}-replay",
        frames=td.FrameStack("obs", "next_obs"),
        terminated_key="terminated",
        truncated_key="truncated",
        alpha=0.6,
        min_size=1000,
        samples_per_insert=16,
    )

    def act(task: td.Task) -> None:
        torch.set_grad_enabled(False)
        epsilon = 0.4 ** (1 + 7 * task.worker / max(task.workers - 1, 1))
        steps = play(env, net, epsilon, task.seed)
        while not task.cancelled:
            weights.update_(board.latest()[0])
            rollout, scores = zip(*(next(steps) for _ in range(ROLLOUT)), strict=True)
            rows = td.stack(rollout)
            for end in (rows["terminated"] | rows["truncated"]).nonzero():
                episodes.put({"actor": task.worker, "return": scores[end]})
            # One-step errors will do until the learner has drawn these rows.
            priorities = td_errors(net, net, rows, GAMMA * ~rows["terminated"]).abs()
            replay.extend(rows, priorities=priorities)  # waits while the learner is behind

    def learn() -> None:
        batch, info = replay.sample(BATCH, return_info=True, n_step=N_STEP, beta=0.4, timeout=WAIT)
        errors = td_errors(net, target, batch, batch["discount"])
        optimizer.zero_grad()
        (info["weights"] * errors**2).mean().backward()
        optimizer.step()
        replay.set_priorities(info["ids"], errors.abs())

    def collect_returns() -> None:
        while not episodes.empty():
            episode = episodes.get()
            returns[episode["actor"]].append(float(episode["return"]))

    returns: list[list[float]] = [[] for _ in range(actors)]
    update = 0
    stop = threading.Event()
    with td.Pool(act, workers=actors, name=f"{name}-actors") as pool:
        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, lambda *_: stop.set())
        pool.send()
        while update < updates and not stop.is_set():
            restart_dead_actor(pool)
            collect_returns()
            try:
                learn()
            except TimeoutError:
                continue
            update += 1
            if update % PUBLISH_EVERY == 0:
                board.publish(weights)
            if update % TARGET_EVERY == 0:
                target.load_state_dict(net.state_dict())
            if update % REPORT_EVERY == 0:
                print(f"update {update}: {summary(returns)}; {replay}", flush=True)
    collect_returns()
    print(f"ended at update {update}: {summary(returns)}; {episodes}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Ape-X DQN on a Gymnasium environment.")
    parser.add_argument("env", nargs="?", default="CartPole-v1")
    parser.add_argument("--actors", type=int, default=3)
    parser.add_argument("--updates", type=int, default=12_000)
    parser.add_argument("--capacity", type=int, default=100_000)
    parser.add_argument("--name", default="apex", help="as tdict top shows it")
    parser.add_argument("--seed", type=int, default=0)
    train(**vars(parser.parse_args()))
