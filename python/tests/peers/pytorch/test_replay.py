"""Replay buffers and boards with torch leaves, and buffers that TorchRL dumped."""

import pytdict
import pytdict.torch
import pytest
import tensordict
import torch
from pytdict.torch import Board, ReplayBuffer, TensorDict
from torch import nn
from torchrl import data as torchrl


def slices_of(buffer, key, length=2):
    return set(map(tuple, buffer.sample((200, length), sampler="slices", timeout=0)[key].tolist()))


def test_the_default_seed_follows_pytorchs():
    def draws(seed):
        torch.manual_seed(seed)
        buffer = ReplayBuffer({"x": 0}, 50)
        buffer.extend({"x": torch.arange(50)})
        return buffer.sample(20)["x"].tolist()

    assert draws(1) == draws(1) != draws(2)


def test_python_floats_keep_their_digits():
    model = {"at": torch.zeros((), dtype=torch.float64), "n": {"xy": torch.zeros(2).double()}}
    row = {"at": 0.1, "n": {"xy": [1, 2**40 + 0.5]}}
    buffer, board = ReplayBuffer(model, 2), Board(model)
    buffer.add(row)
    buffer.extend({"at": [0.1], "n": {"xy": [row["n"]["xy"]]}})
    board.publish(row)
    for got in buffer[0], buffer[1], board.latest()[0]:
        assert (got["at"].item(), got["n", "xy"].tolist()) == (0.1, row["n"]["xy"])


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"reward": 0.5}, RuntimeError, "int64 cannot hold 0.5"),
        ({"obs": torch.ones(1)}, RuntimeError, "shape"),
        ({"more": 1}, KeyError, "more"),
    ],
)
def test_rows_and_versions_that_would_change_are_refused(change, error, words):
    model = {"reward": 0, "obs": torch.zeros(3)}
    buffer, board = ReplayBuffer(model, 2), Board(model)
    for write in buffer.add, board.publish:
        for given in model | change, TensorDict(model | change):
            with pytest.raises(error, match=words):
                write(given)
    assert (len(buffer), board.version) == (0, 1)


@pytest.mark.parametrize("form", ["itself", "lazy"])
def test_each_environment_has_episodes_of_its_own(form):
    buffer = ReplayBuffer({"x": 0, "done": [False]}, 12, done_key="done")
    for start in 0, 2:
        x = torch.tensor([[10, 11], [20, 21]]) + start
        rollout = TensorDict({"x": x, "done": x[..., None] < 0}, [2, 2])
        buffer.extend(rollout if form == "itself" else TensorDict.lazy_stack(rollout.unbind(0)))
    assert slices_of(buffer, "x", 4) == {(10, 11, 12, 13), (20, 21, 22, 23)}


FLATTENED = {
    "view": lambda td: [td.view(-1)],
    "flatten": lambda td: [td.flatten()],
    "consolidated": lambda td: [td.consolidate().reshape(-1)],
    "some of them": lambda td: [td[:2].reshape(-1), td[2:].reshape(-1)],
    "in halves": lambda td: [td.view(-1)[:6], td.view(-1)[6:]],
    "one at a time": lambda td: [td.view(-1)[at : at + 3] for at in range(0, 12, 3)],
    "split": lambda td: list(td.view(-1).split(2)),
    "chunks of a range": lambda td: [td.view(-1)[:1], *td.view(-1)[1:].chunk(6)],
    "without a key": lambda td: [td.view(-1).exclude("absent")],
}


def rollout(module):
    x = 10 * torch.arange(4)[:, None] + torch.arange(3)
    return module.TensorDict({"x": x, "done": x < 0}, [4, 3])


@pytest.mark.parametrize("module", [pytdict, pytdict.torch])
@pytest.mark.parametrize("flatten", FLATTENED.values(), ids=list(FLATTENED))
def test_a_flattened_rollout_is_cut_between_its_environments(module, flatten):
    buffer = module.ReplayBuffer({"x": 0, "done": False}, 30, done_key="done")
    for rows in flatten(rollout(module)) * 2:
        buffer.extend(rows)
    assert slices_of(buffer, "x") == {(x, x + 1) for x in (0, 1, 10, 11, 20, 21, 30, 31)}


@pytest.mark.parametrize("module", [pytdict, pytdict.torch])
@pytest.mark.parametrize("change", [lambda td: td, lambda td: td.select("x", "done")])
@pytest.mark.parametrize(("start", "stop"), [(0, 12), (0, 6), (0, 10), (1, 12), (2, 7), (4, 9)])
def test_a_range_of_a_flattened_rollout_keeps_its_environments(module, change, start, stop):
    rows = change(rollout(module).reshape(-1)[start:stop])
    xs = rows["x"].tolist()
    expected = [[x, x + 1 if x + 1 in xs else x] for x in xs]
    windows = {"x": pytdict.Window(0, 2)}
    with module.Loader(rows, 12, shuffle=False, windows=windows, done_key="done") as loader:
        assert next(iter(loader))["x"].tolist() == expected
    buffer = module.ReplayBuffer({"x": 0, "done": False}, 30, done_key="done")
    buffer.extend(rows)
    batch = buffer.sample(12, sampler="without_replacement", windows=windows)
    assert sorted(batch["x"].tolist()) == expected


@pytest.mark.parametrize("module", [pytdict, pytdict.torch])
@pytest.mark.parametrize("rows", [slice(None), slice(1, None), slice(3, 12)], ids=repr)
@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_a_flattened_rollout_whose_time_came_first_has_no_slices(module, rows, mode):
    buffer = module.ReplayBuffer({"x": 0, "done": False}, 30, done_key="done")
    with mode():
        buffer.extend(rollout(module).rename("time", None).reshape(-1)[rows])
    with pytest.raises(TimeoutError):
        slices_of(buffer, "x")


@pytest.mark.parametrize("size", [1, 2, 3])
def test_pieces_of_tensordicts_own_rollout_join_no_environments_and_invent_no_history(size):
    buffer = ReplayBuffer({"x": 0, "done": False}, 30, done_key="done")
    for later in 0, 100:
        own = rollout(tensordict)
        own["x"] += later
        for rows in own.reshape(-1).split(size):
            buffer.extend(rows)
    steps = [x + later for x in (0, 1, 10, 11, 20, 21, 30, 31) for later in (0, 100)]
    batch = buffer.sample(30, sampler="without_replacement", windows={"x": pytdict.Window(-1, 2)})
    assert sorted(batch["x"].tolist()) == sorted([[0, 0], *([x, x + 1] for x in steps)])


@pytest.mark.parametrize(("env", "source"), [(0, None), (1, 1)])
def test_one_environment_of_a_rollout_goes_on_from_call_to_call(env, source):
    buffer = ReplayBuffer({"x": 0, "done": False}, 30, done_key="done")
    for later in 0, 3:
        own = rollout(tensordict)
        own["x"] += later
        buffer.extend(own[env], source=source)
    assert slices_of(buffer, "x", 6) == {tuple(range(10 * env, 10 * env + 6))}


def test_priorities_may_be_in_a_graph():
    buffer = ReplayBuffer({"x": 0}, 2, alpha=1, eps=0)
    ids = buffer.extend({"x": [0, 1]})
    buffer.set_priorities(ids, torch.tensor([0.0, -1], requires_grad=True).abs())
    assert buffer.sample(20)["x"].all()


def test_a_list_that_contains_itself_is_refused():
    endless = []
    endless.append(endless)
    with pytest.raises((ValueError, RuntimeError, RecursionError)):
        ReplayBuffer({"x": 0}, 2).add({"x": endless})


def test_out_cannot_move_while_a_sample_waits(monkeypatch):
    class Waiting:
        def sample(self, *arguments):
            if arguments[-1] != 0:
                with pytest.raises(RuntimeError):
                    out["x"].share_memory_()
                core.extend(handle, None, None)
            return core.sample(*arguments)

    buffer, out = ReplayBuffer({"x": 0}, 2), TensorDict({"x": torch.zeros(3, dtype=int)}, [3])
    core, handle = buffer._core, pytdict.TensorDict({"x": 5})
    monkeypatch.setattr(buffer, "_core", Waiting())
    assert buffer.sample(out=out)["x"].tolist() == [5, 5, 5]
    assert out["x"].share_memory_().is_shared()


def dumped(folder, **leaves):
    done = torch.zeros(6, 1, dtype=torch.bool)
    theirs = torchrl.ReplayBuffer(storage=torchrl.LazyTensorStorage(8))
    theirs.extend(TensorDict({"t": torch.arange(6), "next": {"done": done}, **leaves}, [6]))
    theirs.dumps(folder)
    return folder


def test_a_dump_of_two_dims_has_a_row_for_each_step_if_it_is_to_have_episodes(tmp_path):
    theirs = torchrl.ReplayBuffer(storage=torchrl.LazyTensorStorage(16, ndim=2))
    for start in 0, 3:
        theirs.extend(
            rollout(pytdict.torch)
            .apply(lambda x, start=start: x + start)
            .set("run", torch.zeros(4, 3))
        )
    theirs.dumps(tmp_path)
    buffer = ReplayBuffer.load(tmp_path, episode_key="run")
    assert (len(buffer), buffer.capacity) == (16, 16)
    assert slices_of(buffer, "x", 4) == {tuple(range(x, x + 4)) for x in (2, 12, 22, 32)}


@pytest.mark.parametrize("others", [{}, {"episode": torch.zeros(6)}])
@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
def test_a_dump_with_its_own_trajectory_key_needs_it_named(tmp_path, dtype, others):
    folder = dumped(tmp_path, run=torch.tensor([0, 0, 0, 1, 1, 1], dtype=dtype), **others)
    with pytest.raises(RuntimeError, match="episode_key"):
        slices_of(ReplayBuffer.load(folder), "t")
    assert slices_of(ReplayBuffer.load(folder, episode_key="run"), "t", 3) == {(0, 1, 2), (3, 4, 5)}


def test_a_dump_without_one_goes_by_done(tmp_path):
    folder = dumped(tmp_path, action=torch.tensor([0, 0, 1, 1, 0, 0]))
    assert slices_of(ReplayBuffer.load(folder), "t", 6) == {(0, 1, 2, 3, 4, 5)}


def test_an_episode_number_that_comes_again_in_a_dump_is_another_episode(tmp_path):
    folder = dumped(tmp_path, episode=torch.tensor([0, 0, 1, 1, 0, 0]))
    assert slices_of(ReplayBuffer.load(folder), "t") == {(0, 1), (2, 3), (4, 5)}


def test_a_dump_is_drawn_from_by_the_programs_seed(tmp_path):
    def draws(seed):
        torch.manual_seed(seed)
        return ReplayBuffer.load(tmp_path).sample(30)["t"].tolist()

    dumped(tmp_path)
    assert draws(1) == draws(1) != draws(2)


@pytest.mark.parametrize(
    ("layer", "given"),
    [
        (nn.BatchNorm1d(2), torch.ones(3, 2)),
        (nn.InstanceNorm1d(2, track_running_stats=True), torch.ones(3, 2, 4)),
        (nn.Embedding(4, 2, max_norm=1e-3), torch.tensor([1])),
    ],
)
def test_a_layer_cannot_change_a_version(layer, given):
    state = {key: leaf for key, leaf in layer.state_dict().items() if leaf.ndim}
    version = Board(state).latest()[0]
    with pytest.raises(RuntimeError, match="read-only"):
        torch.func.functional_call(layer, dict(version), given)
    assert all(torch.equal(version[key], leaf) for key, leaf in state.items())
