"""Windows, n-step returns and padded samplers, against a naive model of seeded random episodes."""

import numpy as np
import pytest
from episodes import (
    Environment,
    assert_row_is,
    columns,
    expected_row,
    random_windows,
    steps_back,
)
from pytdict import FrameStack, Loader, NStep, ReplayBuffer, TensorDict, Window, lazy_stack


class Run:
    """Several writers, each with several environments, take turns at one buffer."""

    def __init__(self, seed, capacity=None):
        self.random = random = np.random.default_rng(seed)
        self.stacked = bool(seed % 2)
        self.capacity = capacity or int(random.integers(60, 200))
        self.writers = [
            [Environment(random) for _ in range(random.integers(1, 4))] for _ in range(3)
        ]
        self.steps = {}  # id: (episode, step)
        self.buffer = ReplayBuffer(
            Environment(random).step().steps[0],
            self.capacity,
            seed=seed,
            alpha=0.5,
            terminated_key="terminated",
            frames=FrameStack("obs", "next_obs") if self.stacked else (),
        )

    def add(self, rows):
        goal = self.buffer.cursor + rows
        while self.buffer.cursor < goal:
            source, time = int(self.random.integers(3)), int(self.random.integers(1, 4))
            taken = []
            for env in self.writers[source]:
                for _ in range(time):
                    episode = env.step()
                    taken.append((episode, len(episode.steps) - 1))
            data = TensorDict(columns([it.steps[at] for it, at in taken]), [len(taken)])
            ids = self.buffer.extend(data.reshape(-1, time), source=source)
            for id_, (episode, at) in zip(ids.ravel().tolist(), taken, strict=True):
                # The buffer forgets an episode whose latest row has left it.
                assert not at or id_ - episode.ids[-1] < self.capacity
                episode.ids.append(id_)
                self.steps[id_] = episode, at

    def drawable(self, windows):
        oldest, back = self.buffer.cursor - self.capacity, steps_back(windows)
        return {
            id_
            for id_, (episode, at) in self.steps.items()
            if episode.ids[max(at - back, 0)] >= oldest
        }

    def check(self, batch, ids, windows, n_step):
        for index in np.ndindex(ids.shape):
            if ids[index] < 0:
                assert not any(np.any(leaf[index]) for leaf in batch.values())
            else:
                expected = expected_row(*self.steps[ids[index]], windows, n_step, self.stacked)
                assert_row_is(batch, index, expected)

    def options(self):
        n_step = NStep(int(self.random.integers(1, 6)), 0.9) if self.random.random() < 0.7 else None
        return {"windows": random_windows(self.random), "n_step": n_step}


@pytest.mark.parametrize("seed", range(12))
def test_an_epoch_has_every_row_whose_history_is_there(seed):
    run = Run(seed, 150)
    for _ in range(3):
        run.add(90)
        options = run.options()
        batch, info = run.buffer.sample(150, True, sampler="without_replacement", **options)
        assert sorted(info["ids"]) == sorted(run.drawable(options["windows"]))
        run.check(batch, info["ids"], **options)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(
    ("sampler", "shape", "mask_key"),
    [
        ("uniform", 24, None),
        ("prioritized", 24, None),
        ("slices", (6, 3), None),
        ("slices", (5, 5), "mask"),
        ("prioritized_slices", (5, 5), None),
        ("episodes", (3, 12), None),
        ("episodes", 3, None),
    ],
)
def test_every_sampler_takes_windows(sampler, shape, mask_key, seed):
    run = Run(100 + seed, 150)
    for _ in range(2):
        run.add(130)
        options = run.options()
        batch, info = run.buffer.sample(shape, True, sampler=sampler, mask_key=mask_key, **options)
        ids = info["ids"]
        assert batch.batch_size == ids.shape == info["weights"].shape
        assert set(ids[ids >= 0]) <= run.drawable(options["windows"])
        run.check(batch, ids, **options)
        for row in range(len(ids)) if ids.ndim == 2 else ():
            episode, at = run.steps[ids[row, 0]]
            expected = episode.ids[at : at + ids.shape[1]]
            assert ids[row].tolist() == expected + [-1] * (ids.shape[1] - len(expected))
            assert sampler != "episodes" or (episode.ended and expected == episode.ids)
        if "mask" in batch:
            assert (batch["mask"] == (ids >= 0)).all()
        else:
            assert (ids >= 0).all()
        if shape == 3:
            assert batch["mask"][:, -1].any()


def offline(seed, interleaved):
    random = np.random.default_rng(seed)
    envs, taken = [Environment(random) for _ in range(3 if interleaved else 1)], []
    for _ in range(70):
        number = int(random.integers(len(envs)))
        episode = envs[number].step()
        taken.append((episode, len(episode.steps) - 1, number))
    data = columns([episode.steps[at] | {"env": env} for episode, at, env in taken])
    return TensorDict(data, [70]), taken, random


@pytest.mark.parametrize("seed", range(6))
def test_a_loader_takes_the_same_windows(seed, tmp_path):
    data, taken, random = offline(seed, interleaved=seed % 2)
    data = [data, data.clone().memmap_(tmp_path / "data"), lazy_stack(list(data.clone()))][seed % 3]
    windows, n_step = random_windows(random), NStep(3, 0.5)
    keys = {"episode_key": "env", "done_key": "terminated"}
    with Loader(
        data, 16, shuffle=False, workers=2, windows=windows, n_step=n_step, **keys
    ) as loader:
        for _ in range(2):
            rows = [(batch, index) for batch in loader for index in range(len(batch))]
            for (batch, index), (episode, at, _) in zip(rows, taken, strict=True):
                assert_row_is(batch, index, expected_row(episode, at, windows, n_step))


def test_a_loader_follows_episodes_that_change_between_loops():
    data = TensorDict({"x": np.arange(4), "done": np.zeros(4, bool)}, [4]).share_memory_()
    with Loader(data, 4, shuffle=False, windows={"x": Window(-1, 2)}, done_key="done") as loader:
        assert next(iter(loader))["x"].tolist() == [[0, 0], [0, 1], [1, 2], [2, 3]]
        data["done"][1] = True
        assert next(iter(loader))["x"].tolist() == [[0, 0], [0, 1], [2, 2], [2, 3]]


def test_a_loader_cuts_between_environments_that_were_flattened():
    data = TensorDict({"x": np.arange(4).reshape(2, 2), "done": np.zeros((2, 2), bool)}, [2, 2])
    options = {"windows": {"x": Window(-1, 2)}, "done_key": "done"}
    with Loader(data.view(-1), 4, shuffle=False, **options) as loader:
        assert next(iter(loader))["x"].tolist() == [[0, 0], [0, 1], [2, 2], [2, 3]]


@pytest.mark.parametrize("drop_last", [False, True])
def test_ranks_share_an_epoch_equally(drop_last):
    data = TensorDict({"x": np.arange(20)}, [20])
    epochs = []
    for rank in range(3):
        with Loader(data, 2, rank=rank, world_size=3, drop_last=drop_last) as loader:
            assert len(loader) == (3 if drop_last else 4)
            epochs.append([np.concatenate([it["x"] for it in loader]) for _ in range(2)])
    with Loader(data, 20, seed=0) as loader:
        for epoch in range(2):
            order = np.resize(next(iter(loader))["x"], 18 if drop_last else 21)
            assert np.stack([it[epoch] for it in epochs], 1).ravel().tolist() == order.tolist()
    with pytest.raises(ValueError, match="no rank 3"):
        Loader(data, 2, rank=3, world_size=3)


def steps(done, **more):
    count = len(done)
    values = {"x": np.arange(count), "next_x": np.arange(count) + 1, "reward": np.ones(count, int)}
    return TensorDict(values | {"done": done} | more, [count])


def in_order(buffer, **options):
    batch, info = buffer.sample(len(buffer), True, sampler="without_replacement", **options)
    return batch[info["ids"].argsort()]


def filled(data, **options):
    buffer = ReplayBuffer(data, 100, **options)
    buffer.extend(data)
    return buffer


@pytest.mark.parametrize(
    ("flags", "keys", "discounts"),
    [
        ({}, {}, [0, 0, 0.5]),
        ({"truncated": [0, 1, 0]}, {}, [0.25, 0.5, 0.5]),
        ({"terminated": [0, 0, 0]}, {}, [0.25, 0.5, 0.5]),
        ({"terminated": [0, 1, 0], "truncated": [0, 1, 0]}, {}, [0, 0, 0.5]),
        ({"timeout": [0, 1, 0]}, {"truncated_key": "timeout"}, [0.25, 0.5, 0.5]),
    ],
)
def test_truncation_is_told_from_termination(flags, keys, discounts):
    buffer = filled(steps([False, True, False], **flags), done_key="done", **keys)
    batch = in_order(buffer, n_step=NStep(3, 0.5))
    assert batch["discount"].tolist() == discounts
    assert batch["reward"].tolist() == [1.5, 1, 1]
    assert batch["next_x"].tolist() == [2, 2, 3]


def test_single_frames_give_both_stacks_and_keep_the_final_frame():
    buffer = filled(steps([False, False, True]), done_key="done")
    windows = {"x": Window(-2, 3), "next_x": Window(-2, 3, source="x", next=True)}
    batch = in_order(buffer, windows=windows, n_step=NStep(2, 1))
    assert batch["x"].tolist() == [[0, 0, 0], [0, 0, 1], [0, 1, 2]]
    assert batch["next_x"].tolist() == [[0, 1, 2], [1, 2, 3], [1, 2, 3]]


def test_a_window_over_a_next_key_ends_with_the_last_of_n_steps():
    buffer = filled(steps([False] * 4 + [True]), done_key="done")
    windows = dict.fromkeys(("x", "next_x"), Window(-1, 2))
    batch = in_order(buffer, windows=windows, n_step=NStep(3, 1))
    assert batch["next_x"].tolist() == [[2, 3], [3, 4], [4, 5], [4, 5], [4, 5]]
    assert batch["x"][1].tolist() == [0, 1]


def test_the_pieces_of_a_flattened_batch_get_no_invented_history():
    data = steps([False, True, False, False, False, True, False, False])
    buffer = ReplayBuffer(data, 100, done_key="done")
    buffer.extend(data.view(2, 4).clone().view(-1))
    batch = buffer.sample(8, sampler="without_replacement", windows={"x": Window(-1, 2)})
    assert sorted(batch["x"].tolist()) == [[0, 0], [0, 1], [2, 2], [2, 3], [4, 5], [6, 6], [6, 7]]
    assert buffer.sample(20, sampler="episodes")["x"].tolist() == [[0, 1]] * 20


def test_episodes_take_no_room_for_one_that_has_left():
    buffer = filled(steps([False] * 89 + [True]), done_key="done")
    assert buffer.sample(2, sampler="episodes").shape == (2, 90)
    buffer.extend(steps([False, False, True] * 4))
    assert buffer.sample(2, sampler="episodes").shape == (2, 3)
    assert buffer._longest_episode[0] == 3
    buffer.extend(steps([False] * 4 + [True]))
    assert buffer.sample(200, sampler="episodes").shape == (200, 5)


def test_a_loader_refuses_a_next_source_of_another_shape():
    data = steps([False, True]).update({"x": np.zeros((2, 3)), "next_x": np.zeros((2, 1))})
    with pytest.raises(RuntimeError, match="cannot write shape"):
        Loader(data, 2, windows={"x": Window(0, 2, next_source="next_x")}, done_key="done")


def test_windows_of_nested_dicts_and_of_agents():
    def seen(first):
        agents = TensorDict({"v": np.arange(first, first + 6).reshape(3, 2)}, [3, 2])
        return {"obs": {"a": np.arange(3) + first}, "agents": agents}

    after = seen(10) | {"done": np.array([[0], [0], [1]]), "reward": np.ones((3, 2), np.float32)}
    buffer = filled(TensorDict(seen(0) | {"next": after}, [3]), done_key=("next", "done"))
    windows = {
        ("next", "obs"): Window(-1, 2, source="obs", next=True, padding="zeros"),
        ("agents", "v"): Window(-1, 2, mask=("masks", "v")),
        "team": Window(0, 2, source="agents", padding="zeros"),
    }
    batch = in_order(buffer, windows=windows, n_step=NStep(2, 0.5))
    assert batch["next", "obs", "a"].tolist() == [[1, 2], [2, 12], [2, 12]]
    assert batch["agents", "v"][1].tolist() == [[0, 2], [1, 3]]
    assert batch["masks", "v"].tolist() == [[False, True], [True, True], [True, True]]
    assert batch["team", "v"][1:].tolist() == [[[2, 3], [4, 5]], [[4, 5], [0, 0]]]
    assert batch["next", "agents", "v"][:, 0].tolist() == [12, 14, 14]
    assert batch["next", "reward"].tolist() == [[1.5, 1.5], [1.5, 1.5], [1, 1]]
    assert batch["discount"].tolist() == [[0.25], [0], [0]]
    with pytest.raises(RuntimeError, match="a mask is of whole steps"):
        buffer.sample(1, windows={("agents", "v"): Window(-1, 2, mask=("agents", "m"))})


def test_a_destination_may_have_some_keys_in_other_dtypes():
    buffer = filled(steps([True]), done_key="done")
    out = TensorDict(
        {"x": np.full((4, 2), 9.0), "reward": np.zeros(4), "discount": np.ones(4)}, [4]
    )
    buffer.sample(out=out, windows={"x": Window(0, 2, next_source="next_x")}, n_step=NStep(2, 0.5))
    assert (out["x"].tolist(), out["discount"].tolist()) == ([[0, 1]] * 4, [0] * 4)
    for window, error in [(Window(0, 3), "no dim of 3 steps"), (Window(0, 2, mask="m"), "'m'")]:
        with pytest.raises((RuntimeError, KeyError), match=error):
            buffer.sample(out=out.select("x"), windows={"x": window})


def test_slices_are_drawn_and_weighed_by_their_first_rows_priority():
    data = steps([False, False, False, True])
    buffer = ReplayBuffer(data, 4, done_key="done", alpha=1, seed=1)
    buffer.extend(data, priorities=[1, 2, 3, 4])
    _, info = buffer.sample((20000, 2), True, sampler="prioritized_slices", beta=1)
    first = info["ids"][:, 0]
    assert np.allclose(np.bincount(first) / 20000, [0.1, 0.2, 0.3, 0.4], atol=0.015)
    assert np.allclose(info["weights"], 1 / (first[:, None] + 1))
    buffer.set_priorities(info["ids"], 1.0)  # padding has the id -1


def test_a_row_that_cannot_be_drawn_may_have_nearly_all_the_priority():
    data = steps([False] * 5)
    buffer = ReplayBuffer(data, 4, done_key="done", alpha=1, seed=1)
    buffer.extend(data, priorities=[1, 1e20, 1, 1, 2])
    _, info = buffer.sample(8000, True, windows={"x": Window(-1, 2)}, timeout=0)
    assert np.allclose(np.bincount(info["ids"]) / 8000, [0, 0, 0.25, 0.25, 0.5], atol=0.02)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"windows": {"y": Window(0, 2)}}, KeyError, "'y'"),
        ({"windows": {"x": Window(0, 0)}}, ValueError, "is empty"),
        ({"windows": {"x": Window(-(1 << 62), 2)}}, ValueError, "65536 steps away"),
        ({"windows": {"x": (0, 2)}}, TypeError, "is a Window"),
        ({"windows": {"x": Window(0, 2, mask="done")}}, ValueError, "has this key already"),
        ({"windows": {"r": Window(0, 1, source="reward", next=True)}}, KeyError, "next_source"),
        ({"windows": {"x": Window(0, 2, next_source="y")}}, KeyError, "'y'"),
        ({"n_step": 3}, TypeError, "NStep"),
        ({"n_step": NStep(3, 0)}, ValueError, "gamma is 0"),
        ({"n_step": NStep(3, 0.9, reward_key="r")}, KeyError, "reward_key"),
        ({"n_step": NStep(3, 0.9, discount_key="x")}, Exception, "give discount_key another"),
        ({"mask_key": "mask"}, ValueError, "only slices and episodes"),
        ({"batch_size": (1, 2), "sampler": "episodes"}, RuntimeError, "an episode has 3 steps"),
    ],
)
def test_refusals(options, error, message):
    buffer = filled(steps([False, False, True]), done_key="done")
    with pytest.raises(error, match=message):
        buffer.sample(**{"batch_size": 2} | options)


def test_what_the_buffer_cannot_know_is_refused():
    data, n_step = steps([False, True]), NStep(2, 0.9)
    with pytest.raises(RuntimeError, match="knows no episodes"):
        filled(data).sample(1, windows={"x": Window(0, 2)})
    with pytest.raises(RuntimeError, match="where episodes terminate"):
        filled(data, episode_key="reward").sample(1, n_step=n_step)
    with pytest.raises(KeyError, match="next_keys"):
        filled(data.exclude("next_x"), done_key="done").sample(1, n_step=n_step)
    with pytest.raises(TimeoutError, match="a whole episode"):
        filled(data[:1], done_key="done").sample(1, sampler="episodes", timeout=0)
    with pytest.raises(ValueError, match="need an episode_key"):
        Loader(data, 1, n_step=n_step)


def test_flattened_episodes_are_cut_only_once_one_was_left_unfinished():
    def with_history():
        batch = buffer.sample(99, sampler="without_replacement", windows={"x": Window(-1, 2)})
        return sorted(batch["x"][:, 1].tolist())

    x = np.arange(6).reshape(3, 2)
    buffer = ReplayBuffer({"x": 0, "done": False}, 99, done_key="done")
    buffer.extend(TensorDict({"x": x, "done": x % 2 == 1}, [3, 2]).view(-1))
    assert with_history() == [0, 1, 2, 3, 4, 5]
    episodes = buffer.sample(50, sampler="episodes")["x"].tolist()
    assert set(map(tuple, episodes)) == {(0, 1), (2, 3), (4, 5)}
    buffer.extend(TensorDict({"x": x + 6, "done": x > 1}, [3, 2]).view(-1))
    assert with_history()[6:] == [6, 7, 9, 11]


def test_episodes_are_drawn_though_the_one_that_did_not_fit_has_left():
    class Overtaken:
        """A writer laps the ring between a draw that fails and the next look at the episodes."""

        def __getattr__(self, name):
            return getattr(core, name)

        def longest_episode(self):
            buffer.extend({"done": np.ones(40, bool)})
            return core.longest_episode()

    buffer = ReplayBuffer({"done": False}, 40, done_key="done", seed=0)
    buffer.add({"done": True})
    assert buffer.sample(1, sampler="episodes").shape == (1, 1)
    buffer.extend({"done": np.array([False, True])})
    core, buffer._core = buffer._core, Overtaken()
    assert buffer.sample(50, sampler="episodes").shape == (50, 1)
