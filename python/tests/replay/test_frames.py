"""A buffer that stores each frame once must behave exactly as one that does not."""

import os
import pickle

import numpy as np
import pytest
from episodes import Environment, columns
from pytdict import FrameStack, NStep, ReplayBuffer, TensorDict, lazy_stack

STACKS = FrameStack("obs", "next_obs")


def rollout(envs, count):
    """One flat list of interleaved environments, which nothing tells apart."""
    steps = [envs[i % len(envs)].step().steps[-1] for i in range(count)]
    return TensorDict(columns(steps), [count])


def environments(count, seed=0, longest=12):
    random = np.random.default_rng(seed)
    return [Environment(random, longest) for _ in range(count)]


def assert_alike(buffer, plain):
    assert len(buffer) == len(plain)
    assert list(buffer[:].keys()) == list(plain[:].keys())
    assert (buffer[:] == plain[:]).all()
    (batch, info), (expected, other) = buffer.sample(50, True), plain.sample(50, True)
    assert (batch == expected).all()
    assert (info["ids"] % buffer.capacity == other["ids"] % buffer.capacity).all()


LAYOUTS = {
    "first": (lambda obs: obs, STACKS),
    "last": (lambda obs: np.moveaxis(obs, 1, -1), FrameStack("obs", "next_obs", dim=-1)),
    "channels": (lambda obs: obs.reshape(-1, 8, 3), FrameStack("obs", "next_obs", frames=4)),
    "inner channels": (
        lambda obs: np.moveaxis(obs.reshape(-1, 8, 3), 1, -1).astype(np.float32),
        FrameStack("obs", "next_obs", dim=1, frames=4),
    ),
    "not stacked": (lambda obs: obs, FrameStack("obs", "next_obs", frames=1)),
    "several": (lambda obs: obs, [FrameStack("obs"), FrameStack("state", "next_state", frames=1)]),
}


@pytest.mark.parametrize("capacity", [1, 7, 300])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_rows_come_back_as_they_were_added(layout, capacity):
    (arrange, frames), envs = LAYOUTS[layout], environments(5)
    buffers = []
    for count in (1, 40, 333, 700):
        rows = rollout(envs, count)
        rows.update({key: arrange(rows[key]) for key in ("obs", "next_obs")})
        buffers = buffers or [
            ReplayBuffer(rows, capacity, seed=1, alpha=0.5, frames=it) for it in (frames, ())
        ]
        for buffer in buffers:
            buffer.add(rows[0])
            buffer.extend(rows)
            buffer.extend(lazy_stack(list(rows[:3])))
        assert_alike(*buffers)


def memory_of(buffer):
    return os.fstat(buffer._core.fileno()).st_blocks * 512


def atari_steps(random, envs, count):
    """Episodes of `count` steps, as [count * envs] rows."""
    frames = random.integers(0, 256, (count + 1, envs, 84, 84), np.uint8)
    padded = np.concatenate([frames[:1]] * 3 + [frames])
    stacks = np.stack([padded[i : i + count + 1] for i in range(4)], 2)
    rows = {"obs": stacks[:-1], "next_obs": stacks[1:]}
    return TensorDict(rows, [count, envs]).reshape(-1)


def test_a_step_takes_one_frame_however_often_the_ring_wraps():
    random = np.random.default_rng(0)
    buffer = ReplayBuffer(atari_steps(random, 1, 1), 4000, frames=STACKS, alpha=0.6)
    for _ in range(6):
        buffer.extend(atari_steps(random, 8, 250))
    assert 84 * 84 < memory_of(buffer) / 4000 < 1.05 * 84 * 84


def test_frames_that_never_repeat_are_all_kept():
    random = np.random.default_rng(0)
    rows = TensorDict({key: random.random((2500, 4, 8)) for key in ("obs", "next_obs")}, [2500])
    buffer = ReplayBuffer(rows, 1000, frames=STACKS)
    buffer.extend(rows)
    assert (buffer.read(np.arange(1500, 2500)) == rows[1500:]).all()


@pytest.mark.parametrize("count", [0, 30, 250])
@pytest.mark.parametrize("way", ["load", "open", "restore", "pickle", "lz4", "live file"])
def test_a_copy_goes_on_as_the_original_would(way, count, tmp_path):
    envs, path = environments(1), tmp_path / ("saved.lz4" if way == "lz4" else "saved")
    model = rollout(environments(1), 1)
    options = {"seed": 1, "alpha": 0.5, "done_key": "terminated"}
    buffer = ReplayBuffer(model, 100, frames=STACKS, path=tmp_path / "live", **options)
    plain = ReplayBuffer(model, 100, **options)
    for it in (buffer, plain):
        it.extend(rollout(environments(1, 1), 250)[:count], priorities=np.arange(count))
    buffer.save(path)
    if way == "restore":
        copy = ReplayBuffer(model, 100, frames=STACKS, **options | {"seed": 2})
        copy.extend(rollout(envs, 130))
        copy.restore(path)
    elif way == "pickle":
        copy = pickle.loads(pickle.dumps(buffer))
    elif way == "live file":
        (tmp_path / "copy").write_bytes((tmp_path / "live").read_bytes())
        copy = ReplayBuffer.open(tmp_path / "copy")
    else:
        copy = (ReplayBuffer.open if way == "open" else ReplayBuffer.load)(path)
    if count:
        n_step = NStep(3, 0.9)
        assert (copy.sample(64, n_step=n_step) == plain.sample(64, n_step=n_step)).all()
    for more in (0, 60, 90) if count else (60, 90):
        rows = rollout(envs, 90)[:more]
        copy.extend(rows)
        plain.extend(rows)
        assert_alike(copy, plain)


def test_a_row_whose_frame_was_torn_by_a_power_cut_is_dropped(tmp_path):
    rows = TensorDict({"obs": np.arange(1000, 1010)[np.arange(7)[:, None] + np.arange(4)]}, [7])
    buffer = ReplayBuffer(rows, 10, frames=FrameStack("obs"), path=tmp_path / "live")
    buffer.extend(rows)
    torn = (tmp_path / "live").read_bytes().replace(np.int64(1001).tobytes(), bytes(8))
    (tmp_path / "copy").write_bytes(torn)
    assert (ReplayBuffer.open(tmp_path / "copy")[:] == rows[2:]).all()


def test_rows_can_be_rewritten_if_their_frames_stay():
    rows = rollout(environments(2), 20)
    buffer = ReplayBuffer(rows, 20, frames=STACKS)
    buffer.extend(rows)
    rows["reward"][:] += 1
    buffer[:] = rows
    other = rows.select("reward", "next_obs").clone()
    other["reward"][:] = 0
    other["next_obs"][-1, -1] += 1
    with pytest.raises(Exception, match=r"'next_obs'.*cannot change at position 19"):
        buffer[:] = other
    assert (buffer[:] == rows).all()


def test_dtypes_are_converted_unless_a_value_would_change():
    buffer = ReplayBuffer({"obs": np.zeros((2, 2), np.uint8)}, 4, frames=FrameStack("obs"))
    buffer.add({"obs": np.array([[1.0, 2], [3, 4]])})
    out = TensorDict({"obs": np.zeros((1, 2, 2), np.float32)}, [1])
    assert buffer.sample(out=out)["obs"].tolist() == [[[1, 2], [3, 4]]]
    for row, message in [
        ({"obs": np.full((2, 2), 300)}, "300"),
        ({"obs": np.zeros((3, 2), np.uint8)}, "shape"),
        ({"obs": np.zeros((2, 2), np.uint8), "more": 1}, "'more'"),
        ({}, "'obs'"),
    ]:
        with pytest.raises((TypeError, ValueError, KeyError, RuntimeError), match=message):
            buffer.add(row)
    assert buffer.cursor == 1
    with pytest.raises(RuntimeError, match=r"use buffer\[:\]"):
        _ = buffer.data


@pytest.mark.parametrize(
    ("frames", "message"),
    [
        ("obs", "is a FrameStack"),
        (FrameStack("absent"), "no such leaf"),
        (FrameStack("obs", "state"), "but its frame stack is"),
        (FrameStack("obs", "obs"), "named twice"),
        (FrameStack("obs", dim=3), "has no dim 3"),
        (FrameStack("obs", frames=3), "does not divide into 3"),
        (FrameStack("reward"), "has no dim 0"),
    ],
)
def test_refusals(frames, message):
    with pytest.raises((TypeError, ValueError, KeyError, RuntimeError), match=message):
        ReplayBuffer(rollout(environments(1), 1), 10, frames=frames)
