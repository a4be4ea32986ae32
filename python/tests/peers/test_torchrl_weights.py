"""The weight-update scheme, in TorchRL's multi-process collectors."""

import gc
import multiprocessing
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

pytest.importorskip("torchrl")

import torch
from processes import wait_until
from pytdict.torchrl import SharedMemWeightSyncScheme
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.collectors import Collector, MultiAsyncCollector, MultiSyncCollector
from torchrl.data import LazyMemmapStorage, LazyTensorStorage, ReplayBuffer
from torchrl.envs import PendulumEnv


class Reporter(nn.Module):
    """Tells which weights it saw at the start and at the end of a call."""

    def __init__(self, value=0.0, width=3):
        super().__init__()
        self.first = nn.Parameter(torch.full((width,), value))
        self.register_buffer("last", torch.full((width,), value))

    def forward(self, angle):
        first = self.first[0].clone()
        time.sleep(0.001)
        return angle.new_zeros(1), torch.stack([first, self.last[-1]])


def reporter(value=0.0, width=3):
    return TensorDictModule(Reporter(value, width), ["th"], ["action", "seen"])


def fill(policy, value):
    for tensor in policy.state_dict().values():
        tensor.fill_(value)
    return policy


@contextmanager
def collecting(policy=None, kind=MultiSyncCollector, start="fork", scheme=None, **options):
    before, threads = multiprocessing.get_start_method(allow_none=True), torch.get_num_threads()
    multiprocessing.set_start_method(start, force=True)
    options.setdefault("weight_sync_schemes", {"policy": scheme or SharedMemWeightSyncScheme()})
    try:
        collector = kind([PendulumEnv] * 2, policy, frames_per_batch=4, **options)
        try:
            yield collector
        finally:
            collector.shutdown()
    finally:
        multiprocessing.set_start_method(before, force=True)
        torch.set_num_threads(threads)


def seen(batches):
    """For each worker, the first and the last weight, which are the same at every step."""
    values = next(batches)["seen"]
    assert (values == values[:, :1]).all()
    return values[:, 0].tolist()


def test_every_form_of_update_reaches_parameters_and_buffers():
    policy = reporter(1.0)
    with collecting(policy) as collector:
        update, batches = collector.update_policy_weights_, iter(collector)
        update()
        fill(policy, 2)
        assert seen(batches) == [[1, 1]] * 2
        forms = [
            lambda new: update(),
            lambda new: update("policy"),
            lambda new: update(new),
            lambda new: update(policy=new),
            lambda new: update(TensorDict.from_module(new)),
            lambda new: update(TensorDict.from_module(new, as_module=True)),
            lambda new: update(TensorDict.from_module(new).data.double()),
            lambda new: update(weights=new.state_dict(), model_id="policy"),
            lambda new: update(weights_dict={"policy": TensorDict.from_module(new).to_dict()}),
            lambda new: update({0: new, 1: new.state_dict()}),
            lambda new: update(new, worker_ids=torch.device("cpu")),
        ]
        for value, form in enumerate(forms, 3):
            form(fill(policy if value < 5 else reporter(), value))
            assert seen(batches) == [[value, value]] * 2


def test_each_worker_keeps_the_last_weights_that_were_meant_for_it():
    with collecting(reporter(), track_policy_version=True) as collector:
        update, batches = collector.update_policy_weights_, iter(collector)
        update(reporter(1.0))
        update(reporter(2.0))
        assert collector.policy_version == 2
        update(reporter(3.0), worker_ids=1)
        update(reporter(4.0), worker_ids=[0])
        update(reporter(5.0), worker_ids=[0])
        assert collector.worker_policy_versions() == {0: 4, 1: 3}
        assert seen(batches) == [[5, 5], [3, 3]]
        update({"module.last": torch.full((3,), 6.0)})
        assert seen(batches) == [[5, 6], [3, 6]]
        update(reporter(7.0))
        assert seen(batches) == [[7, 7]] * 2
        assert next(batches)["next", "policy_version"].tolist() == [[6, 6], [5, 5]]


def test_an_idle_worker_shows_new_weights_and_a_loaded_state_replaces_them():
    scheme = SharedMemWeightSyncScheme()
    with collecting(reporter(), scheme=scheme) as collector:
        collector.update_policy_weights_(reporter(1.0))
        state = collector.state_dict()
        assert state["worker1"]["policy_state_dict"]["module.first"].tolist() == [1] * 3
        collector.update_policy_weights_(reporter(2.0))
        assert collector.getattr_policy("module").last.tolist() == [2] * 3
        collector.update_policy_weights_(reporter(3.0))
        assert scheme.weights["module", "first"].tolist() == [3] * 3
        collector.load_state_dict(state)
        assert seen(iter(collector)) == [[1, 1]] * 2


def test_a_loaded_state_restores_the_learner_and_outlasts_updates():
    policy = reporter(1.0)
    with collecting(policy) as collector:
        update, batches = collector.update_policy_weights_, iter(collector)
        state = collector.state_dict()
        update(fill(policy, 2))
        collector.load_state_dict(state)
        update({"module.last": torch.full((3,), 3.0)})
        assert seen(batches) == [[1, 3]] * 2
        update()
        assert seen(batches) == [[1, 1]] * 2


@pytest.mark.parametrize("atomic", [None, True])
def test_workers_follow_a_learner_that_sends_no_updates(atomic):
    policy, scheme = reporter(), SharedMemWeightSyncScheme(atomic=atomic)
    with collecting(policy, scheme=scheme, track_policy_version=True) as collector:
        batches = iter(collector)
        for value in 1, 2:
            fill(policy, value)
            assert seen(batches) == [[0 if atomic else value] * 2] * 2
        assert collector.worker_policy_versions() == {0: 0, 1: 0}


def test_running_workers_follow_it_too():
    policy, buffer = reporter(), ReplayBuffer(storage=LazyMemmapStorage(100_000), shared=True)
    with collecting(policy, replay_buffer=buffer) as collector:
        collector.start()
        fill(policy, 1)
        wait_until(lambda: len(buffer) and buffer[len(buffer) - 1]["seen"].all())


def test_running_workers_that_follow_it_never_see_half_a_step():
    class Slow(torch.optim.SGD):
        def step(self):
            policy.module.first.data.fill_(1)
            time.sleep(0.3)
            policy.module.last.fill_(1)

    policy, buffer = reporter(), ReplayBuffer(storage=LazyMemmapStorage(100_000), shared=True)
    optimizer = Slow(policy.parameters())
    with collecting(policy, replay_buffer=buffer) as collector:
        collector.start()
        optimizer.step()
        wait_until(lambda: len(buffer) and buffer[len(buffer) - 1]["seen"].all())
    first, last = buffer[:]["seen"].unbind(-1)
    assert first.tolist() == last.tolist()


def test_tied_weights_need_only_one_of_their_names():
    policy = reporter()
    del policy.module.last
    policy.module.last = policy.module.first
    with collecting(policy) as collector:
        collector.update_policy_weights_(dict(fill(policy, 1).named_parameters()))
        assert seen(iter(collector)) == [[1, 1]] * 2


def test_a_shutdown_unmaps_the_boards():
    def mappings():
        gc.collect()
        return Path("/proc/self/maps").read_text().count("/memfd:")

    before = mappings()
    with collecting(reporter()) as collector:
        assert mappings() > before
    assert mappings() <= before
    with pytest.raises(RuntimeError):
        collector.update_policy_weights_()


def test_a_bad_update_changes_no_worker():
    with collecting(reporter(1.0)) as collector:
        update = collector.update_policy_weights_
        with pytest.raises(ValueError, match=r"module.first.*\[3\], not \[1\]"):
            update({0: reporter(), 1: reporter(width=1)})
        with pytest.raises(KeyError, match="no weights called.*bias"):
            update(reporter().state_dict() | {"bias": torch.ones(1)})
        with pytest.raises(ValueError, match="no weights in it"):
            update(TensorDict())
        with pytest.raises(ValueError, match="Worker 2 not registered"):
            update(reporter(), worker_ids=[0, 2])
        with pytest.raises(ValueError, match=r"for workers \[0\], not 1"):
            update({0: reporter()}, worker_ids=1)
        with pytest.raises(TypeError, match="module, a tensordict or a dict"):
            update([torch.ones(3)])
        assert seen(iter(collector)) == [[1, 1]] * 2


@pytest.mark.filterwarnings("ignore:state_dict strategy is experimental")
def test_threads_send_state_dicts_at_once():
    scheme = SharedMemWeightSyncScheme("state_dict", sync=False)
    policies = [reporter(float(value), width=100_000) for value in range(5)]
    with collecting(policies[0], scheme=scheme, track_policy_version=True) as collector:
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(collector.update_policy_weights_, policies[1:] * 10))
        assert seen(iter(collector)) in [[[value, value]] * 2 for value in range(1, 5)]
        assert collector.worker_policy_versions() == {0: 40, 1: 40}


def test_a_factory_gets_the_weights_of_the_policy_beside_it():
    policy = reporter(1.0)
    with collecting(policy, policy_factory=reporter) as collector:
        batches = iter(collector)
        assert seen(batches) == [[1, 1]] * 2
        fill(policy, 2)
        collector.update_policy_weights_()
        assert seen(batches) == [[2, 2]] * 2


def test_workers_of_one_factory_start_alike_and_need_weights_to_be_passed():
    with collecting(policy_factory=lambda: reporter(float(os.getpid()))) as collector:
        batches = iter(collector)
        assert seen(batches) == [[os.getpid()] * 2] * 2
        with pytest.raises(ValueError, match="pass the weights"):
            collector.update_policy_weights_()
        collector.update_policy_weights_(reporter(2.0))
        assert seen(batches) == [[2, 2]] * 2


def test_workers_of_different_factories_have_different_models():
    with collecting(policy_factory=[reporter, lambda: reporter(1.0, width=5)]) as collector:
        batches = iter(collector)
        assert seen(batches) == [[0, 0], [1, 1]]
        collector.update_policy_weights_({1: reporter(2.0, width=5)})
        assert seen(batches) == [[0, 0], [2, 2]]


def test_a_second_model_has_a_scheme_of_its_own():
    buffer = ReplayBuffer(storage=LazyTensorStorage(16, shared_init=True), shared=True)
    scale = TensorDictModule(nn.Linear(2, 1, bias=False), ["seen"], ["scaled"])
    schemes = {name: SharedMemWeightSyncScheme() for name in ("policy", "postproc")}
    options = {"postproc": scale, "replay_buffer": buffer, "weight_sync_schemes": schemes}
    with collecting(reporter(), **options) as collector:
        updates = {"policy": reporter(2.0), "postproc": fill(scale, 3)}
        collector.update_policy_weights_(weights_dict=updates)
        next(iter(collector))
        assert buffer[:]["scaled"].tolist() == [[12]] * 4


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.count = torch.zeros(())

    def get_extra_state(self):
        return {"count": self.count}

    def set_extra_state(self, state):
        self.count = state["count"]

    def forward(self, td):
        return td.set("action", torch.zeros(1)).set("seen", self.count.expand(2))


def test_extra_state_is_sent_too():
    policy = Counting()
    with collecting(policy, trust_policy=True) as collector:
        policy.count += 5
        collector.update_policy_weights_()
        assert seen(iter(collector)) == [[5, 5]] * 2


@pytest.mark.parametrize("kind", [MultiSyncCollector, MultiAsyncCollector])
def test_running_workers_never_mix_versions_or_fall_behind(kind):
    policy = reporter()
    buffer = ReplayBuffer(storage=LazyMemmapStorage(100_000), shared=True)
    with collecting(policy, kind, replay_buffer=buffer) as collector:
        collector.update_policy_weights_()
        collector.start()
        version = 0
        while version < 50 or len(buffer) < 100:
            version += 1
            policy.module.first.data.fill_(version)  # as an optimizer steps: one after another
            time.sleep(0.001)
            policy.module.last.fill_(version)
            collector.update_policy_weights_()
        with collector.pause():
            count = len(buffer)
        while len(buffer) < count + 8:
            time.sleep(0.01)
    first, last = buffer[:]["seen"].unbind(-1)
    assert first.tolist() == last.tolist()
    assert len(first.unique()) > 2
    assert (first[count:] == version).all()


def test_an_asynchronous_collector_moves_on_to_new_weights():
    with collecting(reporter(), MultiAsyncCollector) as collector:
        batches = iter(collector)
        next(batches)
        collector.update_policy_weights_(reporter(1.0))
        values = torch.cat([next(batches)["seen"] for _ in range(8)])
        assert (values[:, 0] == values[:, 1]).all()
        assert (values == 0).sum() <= 2 * 4 * 2  # a batch of each worker was already under way


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_an_update_waits_for_no_worker(how):
    with collecting(reporter()) as collector:
        os.kill(collector.procs[0].pid, how)
        for value in range(5):
            collector.update_policy_weights_(reporter(float(value)))
        collector.pipes[1].send(("module", "getattr_policy"))
        assert collector.pipes[1].recv()[0].last.tolist() == [4] * 3
        collector.procs[0].kill()


class OwnCollector(Collector):
    pass


@pytest.mark.parametrize("case", ["own collector", "initialized by hand", "not atomic", "sparse"])
def test_the_rest_is_handed_to_torchrl(case):
    policy = reporter()
    scheme = SharedMemWeightSyncScheme(atomic=False if case == "not atomic" else None)
    if case == "sparse":
        policy.register_buffer("graph", torch.eye(3).to_sparse())
    if case == "initialized by hand":
        scheme.init_on_sender(model_id="policy", model=policy, devices=[torch.device("cpu")] * 2)
    inner = OwnCollector if case == "own collector" else None
    with collecting(policy, scheme=scheme, collector_class=inner) as collector:
        batches = iter(collector)
        assert collector.collector_class is inner
        fill(policy.module, 1)
        assert seen(batches) == [[1, 1]] * 2
        collector.update_policy_weights_(policy)
        assert seen(batches) == [[1, 1]] * 2


GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.mark.parametrize(
    "learner, workers",
    [
        ("cpu", "cpu"),
        pytest.param("cuda", "cpu", marks=GPU),
        pytest.param("cuda", "cuda", marks=GPU),
        pytest.param("cpu", "cuda", marks=GPU),
    ],
)
def test_spawned_workers(learner, workers):
    policy = reporter(1.0).to(learner)
    devices = {"policy_device": workers, "env_device": "cpu", "storing_device": "cpu"}
    with collecting(policy, start="spawn", **devices) as collector:
        batches = iter(collector)
        assert seen(batches) == [[1, 1]] * 2
        fill(policy, 2)
        collector.update_policy_weights_()
        collector.update_policy_weights_(fill(policy, 3), worker_ids=1)
        assert seen(batches) == [[2, 2], [3, 3]]
