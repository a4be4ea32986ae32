"""examples/apex.py, run as a user would run it, on a task that takes a second to learn."""

import os
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from pytdict import list_segments

gym, _ = map(pytest.importorskip, ["gymnasium", "torch"])

HERE = Path(__file__).resolve().parent
ACTORS, STEPS = 2, 20


class Recall(gym.Env):
    """Pays for naming the cue before the latest, which only a stack shows. Chance gets half."""

    observation_space = gym.spaces.Box(-1, 1, (1,))
    action_space = gym.spaces.Discrete(2)
    age = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cues = [self.np_random.integers(2)] * 2
        return np.float32([2 * self.cues[-1] - 1]), {}

    def step(self, action):
        self.age += 1
        if self.age == 100 and "APEX_DEATHS" in os.environ:
            die_if_due(Path(os.environ["APEX_DEATHS"]))
        reward = float(action == self.cues[-2])
        self.cues.append(self.np_random.integers(2))
        return np.float32([2 * self.cues[-1] - 1]), reward, False, False, {}


def die_if_due(deaths):
    """Each file in `deaths` kills the one process that removes it."""
    for death in deaths.iterdir():
        try:
            death.unlink()
        except FileNotFoundError:
            continue
        os.kill(os.getpid(), signal.SIGKILL)


gym.register("Recall-v0", Recall, max_episode_steps=STEPS)


def test_it_learns_despite_kills_and_ends_cleanly_on_ctrl_c(tmp_path):
    for death in range(ACTORS):
        (tmp_path / str(death)).touch()
    name = f"apex-test-{os.getpid()}"
    path = os.pathsep.join([str(HERE), *sys.path])
    command = [sys.executable, HERE.parents[2] / "examples/apex.py", "test_apex:Recall-v0"]
    command += [f"--actors={ACTORS}", f"--name={name}", "--updates=3000"]

    def segments():
        return {segment.name for segment in list_segments() if segment.name.startswith(name)}

    with subprocess.Popen(
        command,
        env=os.environ | {"PYTHONPATH": path, "APEX_DEATHS": str(tmp_path)},
        stdout=subprocess.PIPE,
        text=True,
        process_group=0,
    ) as run:
        watchdog = threading.Timer(120, run.kill)
        watchdog.start()
        try:
            output, learned = "", False
            while not learned and (line := run.stdout.readline()):
                output += line
                greedy = re.match(r"update .* ([\d.]+);", line)
                learned = greedy and float(greedy[1]) >= 0.9 * STEPS
            assert learned, output
            assert segments() == {f"{name}-{part}" for part in ["replay", "weights", "episodes"]}
            os.killpg(run.pid, signal.SIGINT)
            output += run.stdout.read()
            assert run.wait() == 0, output
        finally:
            watchdog.cancel()
            run.kill()

    assert output.count("restarting actor") == ACTORS
    counts = re.search(r"ended .* (\d+) episodes.* put=(\d+), got=(\d+)", output)
    assert len(set(counts.groups())) == 1, output
    assert not segments()
