"""VectorEnv.from_library() against SyncVectorEnv over the same environment in Python."""

import contextlib
import shutil
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector as wrappers
from native import build
from pytdict import WorkerError
from pytdict.vector import VectorEnv

from .environments import (
    ENVS,
    assert_same,
    assert_same_out_of_lock_step,
    assert_same_run,
    only,
    rows_of,
)

WALK = Path(__file__).with_name("walk_env.c")
CARTPOLE = Path(__file__).parents[4] / "examples/cartpole_env.c"
CRASH, FAIL = 99, 98


def mix(x):
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        x = (x ^ x >> shift) * factor % 2**64
    return x ^ x >> 31


class Walk(gym.Env):
    metadata = {}
    observation_space = spaces.Dict(
        [("place", spaces.Discrete(5, start=-2)), ("image", spaces.Box(0, 255, (2, 3), np.uint8))]
    )
    action_space = spaces.Dict(
        [
            ("move", spaces.Discrete(3, start=-1)),
            ("gain", spaces.Box(0, np.inf, ())),
            ("pair", spaces.MultiDiscrete([2, 5])),
        ]
    )

    def __init__(self, number):
        self.info = {"number": np.int32(number)}

    def observe(self):
        return {"place": np.int64(self.place), "image": np.full((2, 3), self.luck % 256, np.uint8)}

    def reset(self, *, seed=None, options=None):
        base = mix(self.next_seed if seed is None else seed)
        self.luck, self.next_seed = (mix((base + n * 0x9E3779B97F4A7C15) % 2**64) for n in (1, 2))
        self.place = self.steps = 0
        return self.observe(), self.info

    def step(self, action):
        self.place += action["move"]
        self.luck >>= 4
        self.steps += 1
        reward = float(action["gain"]) + action["pair"] @ [10, 1]
        truncated = self.luck % 16 == 0 or self.steps == 7
        return self.observe(), reward, abs(self.place) == 2, truncated, self.info


def in_python(**options):
    return SyncVectorEnv([lambda number=number: Walk(number) for number in range(ENVS)], **options)


def standing_still(gain=0):
    zeros = np.zeros(ENVS, np.int64)
    return {"move": zeros, "gain": zeros + gain, "pair": np.zeros((ENVS, 2), np.int64)}


@pytest.fixture(scope="module")
def walk(tmp_path_factory):
    return build(WALK, tmp_path_factory.mktemp("walk") / "walk_env.so", library="-lc")


@pytest.fixture(scope="module")
def cartpole(tmp_path_factory):
    return build(CARTPOLE, tmp_path_factory.mktemp("cartpole") / "cartpole_env.so", library="-lc")


@pytest.fixture
def make(walk):
    with contextlib.ExitStack() as stack:

        def make(path=walk, count=ENVS, **options):
            envs = VectorEnv.from_library(path, count, **{"workers": 2, **options})
            stack.callback(envs.close)
            return envs

        yield make


@pytest.mark.parametrize("workers", [1, 2, 9])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_autoreset_modes(make, mode, workers):
    ours, theirs = make(autoreset_mode=mode, workers=workers), in_python(autoreset_mode=mode)
    assert_same_run(ours, theirs, steps=60, in_order=False)


@pytest.mark.parametrize("batch_size", [1, 3, ENVS])
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_out_of_lock_step(make, mode, batch_size):
    ours = make(autoreset_mode=mode, batch_size=batch_size)
    assert_same_out_of_lock_step(ours, in_python(autoreset_mode=mode), steps=40)


def test_seeds_and_masks(make):
    ours, theirs = make(), in_python()
    for seed, mask in [
        ([5, 4, 3, 2, 2**64 - 1], None),
        (9, only(3) > 0),
        ([None, 8] + [None] * 3, None),
    ]:
        assert_same(
            *(
                it.reset(seed=seed, options=None if mask is None else {"reset_mask": mask})
                for it in (ours, theirs)
            )
        )


def test_without_a_seed_every_environment_differs(make, cartpole):
    starts = np.concatenate([make(cartpole).reset()[0] for _ in range(2)])
    assert len(np.unique(starts, axis=0)) == 2 * ENVS


def test_cartpole_steps_as_gymnasiums_does(make, cartpole):
    envs, theirs = make(cartpole, 8), gym.make("CartPole-v1").unwrapped
    assert envs.single_observation_space == theirs.observation_space
    assert envs.single_action_space == theirs.action_space
    envs = wrappers.RecordEpisodeStatistics(envs, buffer_length=1000)
    now, ended = envs.reset(seed=0)[0], np.zeros(8, bool)
    for _ in range(510):
        actions = (now @ [0.1, 0.5, 10, 2] > 0).astype(np.int64)
        actions[4:] = np.random.randint(2, size=4)
        after, rewards, terminated, truncated, _ = envs.step(actions)
        for env in np.flatnonzero(~ended):
            theirs.state, theirs.steps_beyond_terminated = now[env].astype(float), None
            expected = theirs.step(actions[env])
            assert abs(after[env] - expected[0]).max() < 1e-5 and rewards[env] == expected[1]
            assert terminated[env] == expected[2] or abs(abs(after[env, 2]) - np.pi / 15) < 1e-6
        now, ended = after, terminated | truncated
    assert list(envs.length_queue).count(500) == 4


def test_without_copy_observations_are_the_shared_rows(make, cartpole):
    envs = make(cartpole, copy=False)
    assert envs.reset()[0] is envs.step(only(0))[0]


def test_bad_calls_change_nothing(make):
    envs, theirs = make(), in_python()
    with pytest.raises(gym.error.ResetNeeded, match="environment 0 .* needs a reset"):
        envs.step(standing_still())
    assert_same(envs.reset(seed=1), theirs.reset(seed=1))
    for kind, text, change in [
        (ValueError, r"\['move'\] has 2 for environment 4", {"move": 2 * only(4)}),
        (ValueError, r"\[0 5\] for environment 1", {"pair": np.outer(only(1), [0, 5])}),
        (ValueError, r"shape \(5,\), not \(\)", {"move": 0}),
        (TypeError, "int64, not float64", {"move": np.zeros(ENVS)}),
        (ValueError, "cannot hold", {"move": np.full(ENVS, 2**64 - 1, np.uint64)}),
    ]:
        with pytest.raises(kind, match=text):
            envs.step(standing_still() | change)
    for kind, text, call in [
        (ValueError, "seed must", lambda: envs.reset(seed=-1)),
        (ValueError, "seed must", lambda: envs.reset(seed=[1, 2, 3, 4, 0.5])),
        (TypeError, "seed must", lambda: envs.reset(seed=1.5)),
        (ValueError, "dict of arrays, with the key 'gain'", lambda: envs.step({"move": only(0)})),
        (ValueError, "no reset options", lambda: envs.reset(options={"level": 1})),
        (AttributeError, "gravity", lambda: envs.get_attr("gravity")),
    ]:
        with pytest.raises(kind, match=text):
            call()
    as_lists = {key: value.tolist() for key, value in standing_still().items()}
    assert_same(envs.step(as_lists), theirs.step(standing_still()))
    assert_same(envs.reset(), theirs.reset())


@pytest.mark.parametrize("action", [-1, 2, -(2**63)])
def test_an_action_outside_a_plain_discrete_space(make, cartpole, action):
    envs = make(cartpole)
    envs.reset()
    with pytest.raises(ValueError, match=f"has {action} for environment 3"):
        envs.step(only(3) * action)


def test_stepping_an_ended_environment_without_autoreset(make):
    envs = make(autoreset_mode="Disabled")
    envs.reset(seed=1)
    with pytest.raises(gym.error.ResetNeeded, match="needs a reset"):
        for _ in range(8):
            envs.step(standing_still())


@pytest.mark.parametrize(("gain", "text"), [(CRASH, "Segmentation"), (FAIL, "the walker tripped")])
def test_the_others_go_on_after_a_crash_or_a_failure(make, gain, text):
    envs, theirs = make(), in_python()
    envs.reset(seed=1), theirs.reset(seed=1)
    pids = envs.pids
    with pytest.raises(WorkerError, match=f"worker 1 .*{text}") as caught:
        envs.step(standing_still(gain * only(3)))
    assert caught.value.signal == (signal.SIGSEGV if gain == CRASH else None)
    assert list(caught.value.rows) == [2, 3, 4]
    observations, infos = envs.restart()
    assert [now == then for now, then in zip(envs.pids, pids, strict=True)] == [True, gain == FAIL]
    assert infos["reset_mask"].tolist() == [False, False, True, True, True]
    theirs.step(standing_still())
    assert_same(observations, theirs.reset(options={"reset_mask": infos["reset_mask"]})[0])
    assert_same(envs.step(standing_still()), theirs.step(standing_still()))


def test_all_dead_workers_are_restarted(make):
    envs = make()
    envs.reset()
    with pytest.raises(WorkerError):
        envs.step(standing_still(CRASH))
    assert envs.restart()[1]["reset_mask"].all()
    assert rows_of(envs.step(standing_still())[4], 4) == {"number": 4}


@pytest.mark.parametrize("terminate", [False, True])
def test_close_reaches_the_simulator_once(make, tmp_path, terminate):
    make(config=str(tmp_path / "log")).close(terminate=terminate)
    assert sorted((tmp_path / "log").read_text().splitlines()) == ["0 2", "2 3"]


def build_falling(name, gravity):
    return build(WALK.with_name("fall_env.cpp"), name, f"-DGRAVITY={gravity}", library="-lc")


def test_a_slow_close_is_waited_for(make, scratch):
    make(build_falling("fall.so", 1), workers=1, config="saved").close()
    assert Path("saved").exists()


def test_an_exceptions_text_arrives(make, scratch):
    envs = make(build_falling("fall.so", 1))
    envs.reset()
    with pytest.raises(WorkerError, match="row 1 has no engine") as caught:
        envs.step(only(1))
    assert caught.value.alive


def test_each_vector_environment_keeps_to_the_build_that_it_was_made_from(make, scratch):
    first = make(build_falling("fall.so", 1))
    second = make(build_falling("fall.so", 2))
    assert [envs.restart(0)[0].tolist() for envs in (first, second)] == [[1] * ENVS, [2] * ENVS]
    second.close()
    third = make("fall.so")
    shutil.copyfile(build_falling("other.so", 3), "fall.so")
    assert make("fall.so").reset()[0].tolist() == [3] * ENVS
    with pytest.raises(WorkerError, match="has been overwritten"):
        third.restart(0)


def test_a_crash_while_loading(make, scratch):
    with pytest.raises(WorkerError, match="fall.so: the process that loaded it was killed by"):
        make(build_falling("fall.so", "(std::abort(), 0)"))


def test_bad_construction(make, tmp_path):
    for kind, text, options in [
        (FileNotFoundError, "nowhere.so", {"path": "nowhere.so"}),
        (RuntimeError, "walk_env.c: cannot load: invalid ELF", {"path": WALK}),
        (RuntimeError, "does not define", {"path": np._core._multiarray_umath.__file__}),
        (TypeError, "config must", {"config": {}}),
        (ValueError, "count must", {"count": 0}),
        (ValueError, "at most 5", {"batch_size": 6}),
        (WorkerError, "could not start: there is no licence", {"config": "refuse"}),
    ]:
        with pytest.raises(kind, match=text):
            make(**options)
