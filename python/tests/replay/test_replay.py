"""The replay buffer."""

import threading
from pathlib import Path

import numpy as np
import pytest
from processes import numbered, unique_name
from pytdict import Board, Pool, ReplayBuffer, TensorDict

GOLDEN = Path(__file__).parents[3] / "tests/data/replay-v2.tdict"


def filled(rows=8, **options):
    buffer = ReplayBuffer(numbered(), rows, **options)
    buffer.extend(numbered(rows))
    return buffer


def test_rows_replace_the_oldest():
    buffer = ReplayBuffer(numbered(), 5)
    assert (len(buffer), buffer.cursor, buffer.capacity) == (0, 0, 5)
    assert buffer.extend(numbered(3)).tolist() == [0, 1, 2]
    assert buffer.add(numbered()[3]) == 3
    assert buffer.add({"x": 4, "y": 0.5}) == 4
    assert buffer.extend({"x": np.array([5, 6]), "y": np.zeros(2)}).tolist() == [5, 6]
    assert buffer.extend(numbered(0)).tolist() == []
    assert (len(buffer), buffer.cursor) == (5, 7)
    assert buffer.data["x"].tolist() == [5, 6, 2, 3, 4]


def test_refused_rows_add_nothing():
    buffer = ReplayBuffer(numbered(), 5)
    with pytest.raises(KeyError, match="y"):
        buffer.extend(numbered().exclude("y"))
    with pytest.raises(RuntimeError, match="shape"):
        buffer.extend(numbered().set("y", np.zeros((4, 2))))
    assert len(buffer) == 0
    with pytest.raises(TimeoutError):
        buffer.sample(1, timeout=0)


def test_uniform_samples_are_whole_rows_and_follow_the_seed():
    batch, info = filled(seed=1).sample(200, return_info=True)
    assert batch.batch_size == (200,) and set(batch["x"]) == set(range(8))
    assert info["ids"].tolist() == batch["x"].tolist() and (info["weights"] == 1).all()
    assert filled(seed=1).sample(200)["x"].tolist() == batch["x"].tolist()
    assert filled(seed=2).sample(200)["x"].tolist() != batch["x"].tolist()


@pytest.mark.parametrize("seed", [0, np.int64(5), -1])
def test_a_call_can_have_its_own_seed(seed):
    buffer = filled()
    assert buffer.sample(50, seed=seed)["x"].tolist() == buffer.sample(50, seed=seed)["x"].tolist()


def test_sampling_some_keys_into_a_dict():
    out = TensorDict({"x": np.full(30, -1), "other": np.ones(30)}, [30])
    with pytest.raises(KeyError, match="other"):
        filled().sample(out=out)
    assert out.pop("other").all() and out["x"].max() == -1
    assert filled().sample(out=out) is out
    assert out["x"].min() >= 0 and "y" not in out


def test_the_default_seed_follows_numpys():
    def draws(seed):
        np.random.seed(seed)
        return [filled().sample(20)["x"].tolist() for _ in range(2)]

    assert draws(1) == draws(1) != draws(2)
    assert len(set(map(tuple, draws(1)))) == 2


def test_indexing_gives_copies_of_filled_rows():
    buffer = ReplayBuffer(numbered(), 600)
    assert len(buffer[:]) == len(buffer.data) == 0 and not list(buffer)
    buffer.extend(numbered(300))
    for index in (
        2,
        -1,
        slice(297, None),
        slice(None, None, -90),
        [],
        [[4], [-4]],
        np.arange(300) < 2,
    ):
        assert buffer[index]["x"].tolist() == np.arange(300)[index].tolist()
    buffer[:]["x"][:] = -1
    assert buffer["x"].tolist() == [row["x"] for row in buffer] == list(range(300))
    assert buffer.data["x"].tolist() == list(range(300))
    for index in 300, -301, [0, 599], [0.5], [True], (0, 0):
        with pytest.raises(IndexError):
            buffer[index]


def test_a_row_whose_writer_died_is_never_read():
    buffer = ReplayBuffer.load(GOLDEN)
    assert len(buffer) == 6 and buffer[2:]["number"].tolist() == [2, 4, 5]
    assert [row["number"] for row in buffer] == buffer["number"].tolist() == [0, 1, 2, 4, 5]
    with pytest.raises(IndexError, match="position 3 has no row"):
        buffer[[2, 3]]
    with pytest.raises(RuntimeError, match="position 3 has no row"):
        buffer.data  # noqa: B018


def test_min_size():
    with pytest.raises(TimeoutError):
        ReplayBuffer(numbered(), 8).sample(1, min_size=5, timeout=0.01)
    assert len(filled().sample(3, min_size=8, timeout=0)) == 3


@pytest.mark.parametrize(("drop_last", "sizes"), [(False, [3, 3, 2]), (True, [3, 3])])
def test_without_replacement(drop_last, sizes):
    buffer, seen = filled(), []
    options = {"sampler": "without_replacement", "drop_last": drop_last}
    for size in sizes:
        batch, info = buffer.sample(3, True, **options)
        assert (len(batch), len(info["weights"]), info["epoch"]) == (size, size, 0)
        assert info["ids"].tolist() == batch["x"].tolist()
        seen += batch["x"].tolist()
    assert len(set(seen)) == sum(sizes)
    assert buffer.sample(3, True, **options)[1]["epoch"] == 1


def test_priorities_set_the_odds_and_weights():
    buffer = filled(4, alpha=1)
    buffer.set_priorities(range(4), 0)
    buffer.set_priorities([], [])
    buffer.set_priorities(np.array([1, 2], np.int32), [1, 3])
    assert 0.7 < (buffer.sample(2000)["x"] == 2).mean() < 0.8
    buffer.set_priorities([0, 3], np.ones((2, 1)))
    batch, info = buffer.sample(50, True, sampler="prioritized", beta=1)
    np.testing.assert_allclose(info["weights"], np.where(batch["x"] == 2, 1 / 3, 1), rtol=1e-5)


def test_eps_is_added_to_every_priority():
    buffer = filled(4, alpha=1, eps=1)
    buffer.set_priorities(range(4), [0, 0, 3, 0])
    batch, info = buffer.sample(50, True, sampler="prioritized", beta=1)
    np.testing.assert_allclose(info["weights"], np.where(batch["x"] == 2, 1 / 4, 1), rtol=1e-5)


def test_arguments_for_what_a_buffer_lacks_are_refused():
    with pytest.raises(ValueError, match="source has no effect"):
        filled().extend(numbered(), source=1)
    for make in Board, lambda model, **room: ReplayBuffer(model, 2, **room):
        with pytest.raises(ValueError, match="non_tensor_bytes has no effect"):
            make({"n": {"x": 0}}, non_tensor_bytes=100)
        make({"n": {"x": "text"}}, non_tensor_bytes=100)


def test_a_collectors_trajectories_stay_apart_in_a_flat_copy():
    rows = {"done": np.zeros(4, bool), "collector": {"traj_ids": np.array([7, 7, 8, 8])}}
    buffer = ReplayBuffer(TensorDict(rows, [4]), 4, done_key="done")
    buffer.extend(rows)
    ids = buffer.sample((100, 2), True, sampler="slices")[1]["ids"]
    assert set(map(tuple, ids)) == {(0, 1), (2, 3)}


def test_eps_needs_priorities_and_may_be_zero():
    with pytest.raises(ValueError, match="alpha"):
        filled(eps=0.1)
    buffer = filled(2, alpha=1, eps=0)
    buffer.set_priorities([0, 1], [0, 1e-12])
    assert (buffer.sample(100)["x"] == 1).all()


@pytest.mark.parametrize(
    ("ids", "priorities", "error"),
    [([0, 1, 2], [1, 2], ValueError), ([0], -1, ValueError), ([0.5], 1, TypeError)],
)
def test_bad_priorities(ids, priorities, error):
    with pytest.raises(error):
        filled(alpha=1).set_priorities(ids, priorities)


def test_priorities_have_the_shape_of_their_ids_or_are_flat():
    buffer = ReplayBuffer({"x": 0}, 8, alpha=1, eps=0)
    rows, priorities = TensorDict({"x": np.arange(6).reshape(2, 3)}, [2, 3]), np.zeros((2, 3))
    priorities[0, 1] = 1
    with pytest.raises(ValueError, match=r"\(3, 2\) for ids of shape \(2, 3\)"):
        buffer.extend(rows, priorities=priorities.T)
    assert len(buffer) == 0
    ids = buffer.extend(rows)
    with pytest.raises(ValueError, match="shape"):
        buffer.set_priorities(ids, priorities.T)
    for given in priorities, priorities[..., None], priorities.ravel():
        buffer.set_priorities(ids, 1)
        buffer.set_priorities(ids, given)
        assert (buffer.sample(20)["x"] == 1).all()


@pytest.mark.parametrize("value", [2, (1, 2), np.zeros(3)], ids=repr)
def test_what_is_no_dict_is_refused_by_its_own_type(value):
    for call in filled().add, lambda model: ReplayBuffer(model, 2):
        with pytest.raises(TypeError, match=f"not {type(value).__name__}$"):
            call(value)


@pytest.mark.parametrize("keys", [{"episode_key": "episode"}, {"done_key": ("next", "done")}])
def test_slices_stay_within_an_episode(keys):
    x = np.arange(12)
    steps = TensorDict({"x": x, "episode": x // 4, "next": {"done": x % 4 == 3}}, [12])
    buffer = ReplayBuffer(steps, 12, **keys)
    buffer.extend(steps)
    batch, info = buffer.sample((100, 3), True, sampler="slices")
    assert batch.batch_size == info["ids"].shape == (100, 3)
    assert (np.diff(batch["x"]) == 1).all()
    assert set(batch["x"][:, 0]) == {0, 1, 4, 5, 8, 9}


def test_each_source_has_episodes_of_its_own():
    buffer = ReplayBuffer({"x": 0, "done": False}, 12, done_key="done")
    for step in range(3):
        for start, source in (10, None), (20, 0), (30, 7):
            buffer.extend({"x": np.array([start + step]), "done": np.zeros(1, bool)}, source=source)
    slices = buffer.sample((100, 3), sampler="slices")["x"]
    assert set(map(tuple, slices)) == {(10, 11, 12), (20, 21, 22), (30, 31, 32)}
    with pytest.raises(ValueError, match="from 0"):
        buffer.extend(buffer.data[:1], source=-1)


@pytest.mark.parametrize("flatten", [False, True])
def test_each_environment_has_episodes_of_its_own(flatten):
    buffer = ReplayBuffer({"x": 0, "done": False}, 12, done_key="done")
    for start in 0, 2:
        x = np.array([[10, 11], [20, 21]]) + start
        rollout = TensorDict({"x": x, "done": x < 0}, [2, 2])
        ids = buffer.extend(rollout.view(-1) if flatten else rollout)
        assert ids.shape == ((4,) if flatten else (2, 2))
    slices = buffer.sample((200, 2), sampler="slices")["x"]
    across_calls = set() if flatten else {(11, 12), (21, 22)}
    assert set(map(tuple, slices)) == {(10, 11), (12, 13), (20, 21), (22, 23)} | across_calls


def test_a_buffers_file_is_not_saved_over_while_it_is_in_use(tmp_path):
    live = filled(path=tmp_path / "live.tdict")
    for other in filled(), numbered():
        with pytest.raises(RuntimeError, match="in use"):
            other.save(tmp_path / "live.tdict")
    del live
    filled(3).save(tmp_path / "live.tdict")
    assert len(ReplayBuffer.open(tmp_path / "live.tdict")) == 3


def test_each_thread_has_episodes_of_its_own():
    def play(start):
        for step in range(3):
            buffer.add({"x": start + step, "done": False})
            in_step.wait()

    buffer, in_step = (
        ReplayBuffer({"x": 0, "done": False}, 12, done_key="done"),
        threading.Barrier(2),
    )
    other = threading.Thread(target=play, args=(10,))
    other.start()
    play(20)
    other.join()
    slices = buffer.sample((100, 3), sampler="slices")["x"]
    assert set(map(tuple, slices)) == {(10, 11, 12), (20, 21, 22)}


def test_no_slice_spans_a_vector_step_that_another_thread_added():
    def add(step, episodes):
        buffer.extend(TensorDict({"x": np.full(2, step), "episode": episodes}, [2]).unsqueeze(1))

    buffer = ReplayBuffer({"x": 0, "episode": 0}, 12, episode_key="episode")
    add(0, np.array([0, 0]))
    add(1, np.array([0, 1]))
    other = threading.Thread(target=add, args=(2, np.array([0, 1])))
    other.start()
    other.join()
    add(3, np.array([0, 1]))
    assert buffer.sample((50, 2), sampler="slices")["x"].tolist() == [[0, 1]] * 50


def test_episodes_may_be_marked_by_floats():
    marks = {
        "episode": np.array([0.0, -0.0, 0, 0, 0.5, 0.5]),
        "done": np.array([-0.0, 1, 0, 0, 0, 0]),
    }
    buffer = ReplayBuffer(TensorDict(marks, [6]), 6, episode_key="episode", done_key="done")
    buffer.extend(marks)
    ids = buffer.sample((100, 2), True, sampler="slices")[1]["ids"]
    assert set(map(tuple, ids)) == {(0, 1), (2, 3), (4, 5)}


def test_rows_with_batch_dims_and_strings():
    rows = TensorDict({"x": np.arange(6).reshape(3, 2)}, [3, 2])
    buffer = ReplayBuffer(rows, 3)
    buffer.extend(rows.to_dict())
    assert buffer.sample(5).batch_size == (5, 2)
    words = ["a", "bb", "c" * 100]
    rows = TensorDict({"x": np.arange(3), "word": np.array(words)}, [3])
    buffer = ReplayBuffer(rows, 3)
    buffer.extend(rows)
    batch = buffer.sample(20)
    assert batch["word"] == [words[x] for x in batch["x"]]


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"batch_size": 2, "sampler": "best"}, ValueError, "sampler is one of"),
        ({}, ValueError, "either batch_size or out"),
        ({"out": {"x": np.zeros(2)}}, TypeError, "tensordict"),
        ({"batch_size": 2, "beta": 0.4, "return_info": True}, ValueError, "beta has no effect"),
        ({"batch_size": 2, "drop_last": True}, ValueError, "drop_last has no effect"),
        ({"batch_size": 2, "sampler": "slices"}, ValueError, "count, length"),
        ({"batch_size": 2, "sampler": "prioritized"}, RuntimeError, "alpha"),
        ({"batch_size": (2, 2), "sampler": "slices"}, RuntimeError, "episode_key"),
    ],
)
def test_bad_samples(options, error, text):
    with pytest.raises(error, match=text):
        filled().sample(**options)


def test_a_checkpoint_draws_what_the_original_would(tmp_path):
    buffer = filled(alpha=0.5, seed=3)
    buffer.set_priorities(range(8), np.arange(8))
    buffer.sample(5)
    buffer.save(tmp_path / "saved.tdict")
    expected = buffer.sample(40, sampler="prioritized")["x"].tolist()
    for where in ({}, {"path": tmp_path / "live.tdict"}):
        loaded = ReplayBuffer.load(tmp_path / "saved.tdict", **where)
        assert loaded.sample(40, sampler="prioritized")["x"].tolist() == expected
        assert loaded.add(numbered()[0]) == 8
    with pytest.raises(ValueError, match="its own seed"):
        ReplayBuffer.load(tmp_path / "saved.tdict", seed=1)


def test_a_buffer_in_a_file_or_under_a_name(tmp_path):
    path, name = tmp_path / "ring.tdict", unique_name()
    filled(path=path)
    assert ReplayBuffer.open(path).add(numbered()[0]) == 8
    assert ReplayBuffer.open(path).cursor == 9
    with pytest.raises(FileExistsError):
        filled(path=path)
    with pytest.raises(ValueError, match="not both"):
        filled(path=path, name=name)
    buffer = filled(name=name)
    ReplayBuffer.attach(name).add(numbered()[0])
    assert buffer.cursor == 9


def test_workers_add_at_once():
    def collect(task):
        for step in range(50):
            buffer.add({"x": 50 * task.worker + step, "y": task.worker})

    buffer = ReplayBuffer(numbered(), 1000)
    with Pool(collect, workers=2) as pool:
        pool.run()
    batch = buffer.sample(100, sampler="without_replacement")
    assert sorted(batch["x"]) == list(range(100))
    assert (batch["x"] // 50 == batch["y"]).all()


def test_saved_rows_take_the_room_of_their_text_whatever_their_keys(tmp_path):
    rows = TensorDict(
        {"s": ["a", "b"] * 100, "control": np.zeros(200), "stamps": np.zeros(200)}, [200]
    )
    buffer = ReplayBuffer(rows, 200, non_tensor_bytes=20_000)
    buffer.extend(rows)
    buffer[:].save(tmp_path / "rows.tdict")
    assert (tmp_path / "rows.tdict").stat().st_size < 50_000
