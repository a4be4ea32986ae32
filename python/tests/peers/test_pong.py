"""Frame stacks, windows and n-step returns on real Pong, against cpprb, TorchRL and Gymnasium."""

import itertools
from pathlib import Path

import numpy as np
import pytest
from processes import unique_name
from pytdict import FrameStack, Loader, NStep, ReplayBuffer, TensorDict, Window

ale_py, cpprb, gym, tensordict, torch, _ = map(
    pytest.importorskip, ["ale_py", "cpprb", "gymnasium", "tensordict", "torch", "torchrl"]
)

CAPACITY, STACK, GAMMA = 800, 4, 0.9
STACKED = FrameStack("obs", "next_obs")
# How each episode ends: at a time limit, when the game is over, or with the first point, as under
# an "episodic life" wrapper. Some are shorter than a stack.
ENDINGS = [60, "game", 2, "point", 90, 1, "point", 40]
ROWS, COLUMNS = np.ix_(np.linspace(34, 193, 84, dtype=int), np.linspace(0, 159, 84, dtype=int))

both_readers = pytest.mark.parametrize("reader", ["buffer", "loader"])


@pytest.fixture(scope="module", autouse=True)
def one_torch_thread():
    """CatFrames does thousands of small operations, which crawl if threads wait for a CPU."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def play(env, ending):
    obs, _ = env.reset()
    for count in itertools.count(1):
        action = env.action_space.sample()
        next_obs, reward, terminated, _, _ = env.step(action)
        terminated |= ending == "point" and reward != 0
        truncated = count == ending
        yield obs, next_obs, action, np.float32(reward), terminated, truncated
        if terminated or truncated:
            return
        obs = next_obs


@pytest.fixture(scope="module")
def pong():
    """Gymnasium's own stacks. Its AtariPreprocessing needs OpenCV, so pixels are picked instead."""
    gym.register_envs(ale_py)
    env = gym.make("ALE/Pong-v5", obs_type="grayscale")
    space = gym.spaces.Box(0, 255, (84, 84), np.uint8)
    env = gym.wrappers.TransformObservation(env, lambda screen: screen[ROWS, COLUMNS], space)
    with gym.wrappers.FrameStackObservation(env, STACK) as env:
        env.reset(seed=0)
        env.action_space.seed(0)
        played = [step for ending in ENDINGS for step in play(env, ending)]
    keys = ["obs", "next_obs", "action", "reward", "terminated", "truncated"]
    steps = dict(zip(keys, map(np.array, zip(*played, strict=True)), strict=True))
    # The ring wraps, and its oldest row is in the middle of the whole game.
    ends = np.flatnonzero(is_done(steps))
    assert ends[0] + STACK < len(played) - CAPACITY < ends[1] - STACK
    assert (steps["terminated"].sum(), steps["truncated"].sum()) == (3, 5)
    return steps | {"step": np.arange(len(played))}


def is_done(steps):
    return steps["terminated"] | steps["truncated"]


def steps_left(steps):
    """In each step's episode, counting that step."""
    ends = np.flatnonzero(is_done(steps))
    return ends[np.searchsorted(ends, steps["step"])] - steps["step"] + 1


def at(steps, index):
    return {key: leaf[index] for key, leaf in steps.items()}


def one_by_one(steps):
    return (at(steps, i) for i in steps["step"])


def single_frames(steps):
    return steps | {key: steps[key][:, -1] for key in ("obs", "next_obs")}


def frames_last(steps):
    return steps | {key: np.moveaxis(steps[key], 1, -1) for key in ("obs", "next_obs")}


def assert_same(ours, theirs, *keys):
    for key in keys:
        assert ours[key].shape == theirs[key].shape and ours[key].size, key
        if ours[key].dtype.kind == "f":
            np.testing.assert_allclose(ours[key], theirs[key], atol=1e-6, err_msg=key)
        else:
            assert np.array_equal(ours[key], theirs[key]), key


def filled(steps, frames):
    buffer = ReplayBuffer(at(steps, 0), CAPACITY, terminated_key="terminated", frames=frames)
    for step in one_by_one(steps):
        buffer.add(step)
    return buffer


def epoch(reader, steps, frames, history=0, **options):
    """Every row that can be drawn, in the order of play. `history` is how far windows look back."""
    count = len(steps["step"])
    if reader == "buffer":
        buffer = filled(steps, frames)
        batches = [buffer.sample(CAPACITY, sampler="without_replacement", **options)]
        first = count - CAPACITY + history
    else:
        data = TensorDict(steps, [count])
        with Loader(data, 256, terminated_key="terminated", **options) as loader:
            batches, first = list(loader), 0
    rows = {key: np.concatenate([it[key] for it in batches]) for key in batches[0].to_dict()}
    rows = at(rows, np.argsort(rows["step"]))
    assert rows["step"].tolist() == list(range(first, count))
    return rows


def from_cpprb(steps, **options):
    """What its ring holds in the end, by position."""
    steps = steps | {"done": steps["terminated"]}
    fields = {key: {"shape": it.shape[1:] or 1, "dtype": it.dtype} for key, it in steps.items()}
    fields["done"] = {}  # its Nstep does arithmetic on this
    if "next_of" in options:
        del fields["next_obs"]
    buffer = cpprb.ReplayBuffer(CAPACITY, fields, **options)
    for step in one_by_one(steps):
        buffer.add(**step)
        if is_done(step):
            buffer.on_episode_end()
    return {key: leaf.squeeze() for key, leaf in buffer.get_all_transitions().items()}


def for_torchrl(steps):
    leaves = {key: torch.tensor(leaf) for key, leaf in (steps | {"done": is_done(steps)}).items()}
    after = {key: leaves[key][:, None] for key in ("reward", "done", "terminated", "truncated")}
    entries = {"obs": leaves["obs"], "next": after | {"obs": leaves["next_obs"]}}
    return tensordict.TensorDict(entries, [len(leaves["step"])], names=["time"])


def from_multi_step(td, n):
    from torchrl.data.postprocs import MultiStep

    td = MultiStep(GAMMA, n)(td)
    last = torch.arange(len(td)) + td["steps_to_next_obs"] - 1
    # It leaves the flags of the first step, and a discount that ignores termination. Ours are those
    # of the last step, so that `reward + discount * V(next)` is the whole target.
    leaves = {key: td["next", key][last, 0] for key in ("terminated", "truncated")}
    leaves |= {
        "discount": td["gamma"] * ~leaves["terminated"],
        "reward": td["next", "reward"][:, 0],
    }
    leaves |= {"obs": td["obs"], "next_obs": td["next", "obs"]}
    return {key: leaf.numpy() for key, leaf in leaves.items()}


@pytest.fixture(scope="module", params=["repeat", "zeros"])
def padding(request):
    return request.param


@pytest.fixture(scope="module")
def cat_frames(pong, padding):
    from torchrl.envs.transforms import CatFrames

    singles, padding = single_frames(pong), {"repeat": "same", "zeros": "constant"}[padding]
    td = for_torchrl(singles | {key: singles[key][:, None] for key in ("obs", "next_obs")})
    keys = ["obs", ("next", "obs")]
    return CatFrames(STACK, dim=-3, in_keys=keys, padding=padding).unfolding(td)


def epoch_of_single_frames(reader, steps, padding="repeat", **options):
    windows = {
        "obs": Window(1 - STACK, STACK, padding=padding),
        "next_obs": Window(1 - STACK, STACK, source="obs", next=True, padding=padding),
    }
    frames = FrameStack("obs", "next_obs", frames=1)
    return epoch(reader, single_frames(steps), frames, STACK - 1, windows=windows, **options)


@pytest.mark.parametrize("dim", [0, -1])
def test_rows_come_back_as_they_were_played(pong, dim):
    steps = frames_last(pong) if dim else pong
    rows = epoch("buffer", steps, FrameStack("obs", "next_obs", dim=dim))
    assert_same(rows, at(steps, rows["step"]), *steps)


def test_the_ring_is_like_cpprbs_compressed_one(pong):
    steps = frames_last(pong)  # the only layout that it compresses
    ours = filled(steps, FrameStack("obs", "next_obs", dim=-1))[:]
    assert_same(ours, from_cpprb(steps, next_of="obs", stack_compress="obs"), *steps)


@both_readers
def test_n_step_returns_are_cpprbs(pong, reader):
    n = 4
    ours = at(epoch(reader, pong, STACKED, n_step=NStep(n, GAMMA)), slice(-CAPACITY, None))
    theirs = from_cpprb(
        pong, Nstep={"size": n, "gamma": GAMMA, "rew": "reward", "next": "next_obs"}
    )
    theirs = at(theirs, np.argsort(theirs["step"]))
    assert_same(ours, theirs, "step", "obs", "action", "reward")
    assert len(np.unique(ours["reward"])) > n

    # It has no discounts, and its users bootstrap with gamma ** n unless `done`.
    theirs["discount"] = np.where(theirs["done"], 0, GAMMA**n)
    left = steps_left(pong)[ours["step"]]
    terminates = pong["terminated"][ours["step"] + left - 1]
    # That `done` leaves out the last of the n steps, and a truncated return has fewer than n.
    comparable = np.where(terminates, left != n, left >= n)
    assert_same(at(ours, comparable), at(theirs, comparable), "discount")
    # It does not fill in the next observation of a return that has fewer than n steps.
    assert_same(at(ours, left >= n), at(theirs, left >= n), "next_obs")


@both_readers
@pytest.mark.parametrize("n", [3, 5])
def test_n_step_returns_are_torchrls(pong, reader, n):
    ours = epoch(reader, pong, STACKED, n_step=NStep(n, GAMMA))
    theirs = from_multi_step(for_torchrl(pong), n)
    assert_same(ours, at(theirs, ours["step"]), *theirs)


@both_readers
def test_windows_are_the_environments_stacks(pong, reader):
    ours = epoch_of_single_frames(reader, pong)
    assert_same(ours, at(pong, ours["step"]), *pong)


@both_readers
@pytest.mark.parametrize("n", [1, 3])
def test_windows_are_those_of_cat_frames(pong, reader, padding, cat_frames, n):
    ours = epoch_of_single_frames(reader, pong, padding, n_step=NStep(n, GAMMA))
    theirs = from_multi_step(cat_frames, n)
    assert_same(ours, at(theirs, ours["step"]), *theirs)


def test_a_prioritized_step_takes_at_most_7200_bytes_of_memory(pong):
    capacity, name = 30_000, unique_name()
    played = {key: leaf for key, leaf in pong.items() if key != "step"}
    options = {"alpha": 0.6, "terminated_key": "terminated", "frames": STACKED}
    buffer = ReplayBuffer(at(played, 0), capacity, name=name, **options)
    while buffer.cursor < 1.5 * capacity:
        # Each round has other shades, so that it shares no frames with the rounds before it.
        shade = np.uint8(buffer.cursor // len(pong["step"]))
        steps = played | {key: played[key] + shade for key in ("obs", "next_obs")}
        ids = buffer.extend(steps)
    assert_same(buffer.read(ids), steps, *steps)
    assert Path("/dev/shm", name).stat().st_blocks * 512 / capacity <= 7200
