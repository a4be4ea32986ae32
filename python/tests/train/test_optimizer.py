"""The optimizer with NumPy leaves. Its arithmetic is tested in C, and beside PyTorch in peers/."""

import threading

import numpy as np
import pytdict
import pytest
from pytdict import Optimizer, Pool, TensorDict


def model(value=1.0, dtype=np.float32, rows=()):
    leaves = {"body": {"weight": np.full((*rows, 2, 2), value, dtype)}}
    return TensorDict({**leaves, "head": np.full((*rows, 5), value, dtype)}, rows)


def test_a_step_reports_its_norm_and_updates_the_callers_arrays():
    weight = np.ones(2, np.float32)
    optimizer = Optimizer({"weight": weight}, "sgd", lr=0.5, max_norm=2.5)
    assert optimizer.step({"weight": np.float32([3, 4])}) == ("updated", 5)
    np.testing.assert_allclose(weight, [0.25, 0], atol=1e-6)
    optimizer.lr = 0
    optimizer.step({"weight": np.float32([3, 4])})
    np.testing.assert_allclose(optimizer.parameters["weight"], [0.25, 0], atol=1e-6)
    assert (optimizer.lr, optimizer.iteration, optimizer.scale) == (0, 2, 1)


def test_infinity_freezes_for_ever_and_does_not_clip():
    optimizer = Optimizer(model(), "sgd", lr=1, frozen={"head": np.inf}, max_norm=np.inf)
    assert optimizer.step(model(3)) == ("updated", 6)
    assert (optimizer.parameters["body", "weight"] == -2).all()
    assert (optimizer.parameters["head"] == 1).all()


def test_windows_freezing_and_a_dynamic_scale():
    parameters, halves = model(), model(0, np.float16)
    hook = dict(interval=2, iterations=5, frozen={"head": 4}, rounded=halves)
    scaler = dict(scaling="dynamic", scale=8, growth_interval=2, backoff_factor=0.25)
    optimizer = Optimizer(parameters, "sgd", lr=0.25, **hook, **scaler)
    seen = []
    for gradient in [np.inf, 1, 1, 1, 1]:
        factor = optimizer.loss_factor
        seen.append((factor, *optimizer.step(model(gradient * factor, np.float16))))
    assert seen == [
        (4, "accumulated", None),
        (4, "skipped", None),
        (1, "accumulated", None),
        (1, "updated", 2),
        (2, "updated", 3),
    ]
    assert optimizer.scale == 4
    assert (halves["body", "weight"] == 0.5).all() and (halves["head"] == 0.75).all()
    with pytest.raises(RuntimeError, match="all 5 iterations"):
        optimizer.step(model())


def test_rows_of_forked_workers_are_averaged():
    parameters, rows = model(), model(0, rows=(2,)).share_memory_()
    optimizer = Optimizer(parameters, "sgd", lr=1)

    def write(task):
        task.dicts[0].fill_("head", 1 + 2 * task.worker)

    with Pool(write, rows, workers=2) as pool:
        pool.run()
    optimizer.step(rows)
    assert (parameters["head"] == -1).all()
    optimizer.step(pytdict.lazy_stack([model(1), model(3)]))
    assert (parameters["head"] == -3).all()


def test_leaves_that_move_or_are_rebound_are_followed():
    parameters = model()
    optimizer = Optimizer(parameters, "sgd", lr=1)
    parameters["body", "weight"] = np.full((2, 2), 5, np.float32)
    optimizer.step(model())
    parameters.share_memory_()
    optimizer.step(model())
    assert (parameters["body", "weight"] == 3).all() and (parameters["head"] == -1).all()
    del parameters.unlock_()["head"]
    with pytest.raises(KeyError, match="head"):
        optimizer.step(model())


@pytest.mark.parametrize("name", ["checkpoint", "checkpoint.npz", "folder/"])
def test_a_saved_run_goes_on_inside_its_window(scratch, name):
    first, second = (Optimizer(model(value), interval=2, scaling="dynamic") for value in (1, 2))
    for value in range(3):
        first.step(model(value))
    first.lr = 0.5
    first.save(name)
    second.load_(name)
    assert (second.iteration, second.lr) == (3, 0.5)
    assert first.step(model(7)) == second.step(model(7))
    assert (first.state_dict() == second.state_dict()).all()


def test_loading_restores_the_options_but_not_over_a_given_interval():
    options = dict(weight_decay=0.5, betas=(0.5, 0.6), max_norm=1, scale=4, frozen={"head": 9})
    first, second = Optimizer(model(), interval=2, **options), Optimizer(model())
    second.load_state_dict(first.state_dict())
    assert [first.step(model(n)) for n in range(4)] == [second.step(model(n)) for n in range(4)]
    assert first.state_dict().equals(second.state_dict())
    third = Optimizer(model(), interval=1)
    third.load_state_dict(first.state_dict().fill_("max_norm", 7))
    assert third.step(model()).outcome == "updated" and third.state_dict()["max_norm"] == 7


def test_a_state_dict_goes_back_in_time_once_it_is_cloned():
    optimizer = Optimizer(model(), "adam")
    start = optimizer.state_dict().clone()
    optimizer.step(model())
    assert optimizer.state_dict()["step", "head"] == 1
    optimizer.load_state_dict(start)
    assert (optimizer.parameters == model()).all() and "step" not in optimizer.state_dict()
    with pytest.raises(RuntimeError, match="of Adam, and the optimizer is SGD"):
        Optimizer(model(), "sgd").load_state_dict(start)


@pytest.mark.parametrize(
    ("parameters", "options", "error", "words"),
    [
        (model(), {"algorithm": "lion"}, ValueError, "'sgd', 'adam', 'adamw'"),
        (model(), {"scaling": "auto"}, ValueError, "scaling is one of"),
        (model(), {"betas": (0.9, 1)}, ValueError, "beta2 is 1"),
        (model(), {"frozen": {"head": "never"}}, TypeError, "integer"),
        (model(), {"frozen": {"haed": 5}}, ValueError, "pattern 'haed'"),
        (model(), {"rounded": model(0, np.int8)}, RuntimeError, "int8"),
        (model(1, np.float64), {}, RuntimeError, "float64"),
        (pytdict.lazy_stack([model()]), {}, TypeError, "lazy stack"),
        (TensorDict({"a": pytdict.lazy_stack([model()])}), {}, RuntimeError, "lazy stack"),
        ([1, 2], {}, TypeError, "list"),
    ],
)
def test_bad_arguments_are_refused(parameters, options, error, words):
    with pytest.raises(error, match=words):
        Optimizer(parameters, **options)


def test_bad_gradients_change_nothing():
    optimizer = Optimizer(model())
    with pytest.raises(KeyError, match="spare"):
        optimizer.step(model().set("spare", np.ones(1, np.float32)))
    with pytest.raises(ValueError, match="lr is -1"):
        optimizer.lr = -1
    assert optimizer.iteration == 0 and (optimizer.parameters == model()).all()
    assert optimizer.step(model()).outcome == "updated"


def test_another_thread_runs_during_a_step_and_is_refused_the_optimizer():
    parameters = TensorDict({"weight": np.ones(1 << 21, np.float32)})
    optimizer, gradients, refused = Optimizer(parameters), parameters.clone(), threading.Event()

    def train():
        while not refused.is_set() and optimizer.iteration < 2000:
            optimizer.step(gradients)

    trainer = threading.Thread(target=train)
    trainer.start()
    with pytest.raises(RuntimeError, match="one thread at a time"):
        while trainer.is_alive():
            optimizer.lr = 0.01
    refused.set()
    trainer.join()
