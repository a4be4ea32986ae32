"""What every rank runs for test_mpi.py. Rank 0 prints each case that all have passed."""

import gc
import itertools
import os
import signal
import threading
import weakref

import numpy as np
import pytest
from processes import PATIENCE, wait_until
from pytdict import Board, Optimizer, Pool, ReplayBuffer, TensorDict, lazy_stack, stack
from pytdict.mpi import Communicator

CASES = {}
STOOD_ASIDE = "rank 1: its arguments are wrong"


def case(function):
    CASES[function.__name__] = function
    return function


def sample(value):
    leaves = {"obs": np.arange(6.0).reshape(2, 3) + value, "next": {"step": np.full(2, value)}}
    return TensorDict(leaves, [2])


def same(ours, theirs):
    return ours.batch_size == theirs.batch_size and bool((ours == theirs).all())


def everyones(comm):
    return stack([sample(rank) for rank in range(comm.size)])


def neighbours(comm):
    return (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size


@case
def sends_and_receives(comm, world):
    assert (comm.rank, comm.size) == (world.rank, world.size)
    if comm.rank:
        comm.send(sample(comm.rank), 0, tag=10 + comm.rank)
        comm.send({"name": f"rank {comm.rank}", "x": np.ones(comm.rank)}, 0, tag=1)
        return
    into = sample(0)
    for rank in range(1, comm.size):
        assert comm.recv_(into, rank) == (rank, 10 + rank) and same(into, sample(rank))
    senders = set()
    for _ in range(1, comm.size):
        td, envelope = comm.recv()
        assert (td["name"], td["x"].sum()) == (f"rank {envelope.rank}", envelope.rank)
        senders.add(envelope)
    assert senders == {(rank, 1) for rank in range(1, comm.size)}


@case
def requests_keep_the_keys_they_began_with(comm, world):
    before, after = neighbours(comm)
    into = sample(0).set("name", "")
    obs = into["obs"]
    receiving = comm.irecv_(into, before)
    assert not receiving.test()
    with pytest.raises(TimeoutError):
        receiving.wait(0.01)
    del into["obs"]
    world.Barrier()
    sending = comm.isend(sample(comm.rank).set("name", "long" * 50), after, 3)
    assert receiving.wait(PATIENCE) == (before, 3) and sending.wait() == (after, 3)
    assert receiving.test() and into["name"] == "long" * 50
    assert (obs == sample(before)["obs"]).all()


@case
def dropped_requests(comm, world):
    before, after = neighbours(comm)
    spared = sample(-1)
    comm.irecv_(spared, before)
    comm.all_reduce({"x": 0})
    comm.isend(sample(comm.rank), after)
    assert same(comm.recv(before)[0], sample(before)) and same(spared, sample(-1))
    comm.all_reduce({"x": 0})


@case
def a_dropped_receive_lets_its_dict_go(comm, world):
    for extra, closes in itertools.product([{}, {"name": "text"}], [False, True]):
        ours, leaf = Communicator(world), np.zeros(3)
        watch = weakref.ref(leaf)
        ours.irecv_(TensorDict({"x": leaf, **extra}, [3]))
        del leaf
        ours.close() if closes else ours.all_reduce({"x": 0})
        sample(0)  # the library returns memory after a call
        assert watch() is None


@case
def broadcasts_and_scatters(comm, world):
    root, mine = comm.size - 1, sample(comm.rank)
    assert same(comm.broadcast(mine, root), sample(root))
    assert comm.broadcast_(mine, root) is mine and same(mine, sample(root))
    whole = everyones(comm) if comm.rank == root else "ignored"
    assert same(comm.scatter(whole, root), sample(comm.rank))
    rows = stack([sample(0), sample(0)])
    comm.scatter_(rows[1], whole, root)
    assert same(rows, stack([sample(0), sample(comm.rank)]))
    assert comm.scatter({"x": np.arange(comm.size)})["x"] == comm.rank


@case
def gathers(comm, world):
    mine = sample(comm.rank)
    whole = comm.gather(mine, 1)
    assert same(whole, everyones(comm)) if comm.rank == 1 else whole is None
    members = lazy_stack([sample(-1) for _ in range(comm.size)])
    assert same(comm.all_gather_(members, mine).contiguous(), everyones(comm))
    names = comm.all_gather({"name": "x" * 100 * comm.rank})["name"]
    assert names == ["x" * 100 * rank for rank in range(comm.size)]
    ragged = lazy_stack([TensorDict({"x": np.full(n, comm.rank)}) for n in (1, 2)])
    assert comm.all_gather(ragged)[2, 1]["x"].tolist() == [2, 2]


@case
def reduces(comm, world):
    mine = TensorDict({"x": np.array([1.0, -2.0]) * comm.rank})
    values = np.outer(np.arange(comm.size), [1.0, -2.0])
    for op in ("sum", "mean", "min", "max"):
        assert np.allclose(comm.all_reduce(mine, op)["x"], getattr(values, op)(0))
    assert (mine["x"] == values[comm.rank]).all()
    assert comm.all_reduce_(mine) is mine and (mine["x"] == values.sum(0)).all()


@case
def structures_that_differ_name_the_key(comm, world):
    mine = sample(comm.rank)
    if comm.rank == 2:
        mine["next", "step"] = np.zeros((2, 7), np.int64)
    before = mine.clone()
    for call in (comm.broadcast_, comm.all_reduce_, comm.gather, comm.all_gather):
        with pytest.raises(RuntimeError, match=r"rank 2.*step"):
            call(mine)
        assert same(mine, before)
    if comm.rank in (0, 2):
        with pytest.raises(RuntimeError, match=r"rank 2.*step"):
            comm.recv_(mine, 0) if comm.rank else comm.send(mine, 2)


@case
def one_ranks_bad_argument_fails_all(comm, world):
    td, whole = sample(0), everyones(comm)
    board, buffer = Board(td), ReplayBuffer(td[0], 64)
    weights = TensorDict({"w": np.ones(3, np.float32)})
    optimizer = Optimizer(weights)
    # The call, its arguments, and rank 1's instead.
    calls = [
        (comm.broadcast, (td, 1), (7, 1)),
        (comm.broadcast, (td, 0), (td, "0")),
        (comm.broadcast_, (td,), (td.to_dict(),)),
        (comm.broadcast_, (td,), ()),
        (comm.scatter, (whole, 1), ({"x": object()}, 1)),
        (comm.scatter_, (td, whole), (None,)),
        (comm.gather, (td,), (None,)),
        (comm.gather_, (whole, td, 1), ([], td, 1)),
        (comm.all_gather, (td,), (7,)),
        (comm.all_gather_, (whole, td), (whole, 7)),
        (comm.all_reduce, (td,), (7,)),
        (comm.publish, (board, td), (buffer, td)),
        (comm.extend, (buffer, td, 1), (board, td, 1)),
        (lambda gradients: optimizer.step(gradients, comm=comm), (weights,), (7,)),
    ]
    for call, good, bad in calls:
        if comm.rank == 1:
            with pytest.raises(TypeError):
                call(*bad)
        else:
            with pytest.raises(ValueError, match=STOOD_ASIDE):
                call(*good)
    with pytest.raises(ValueError, match="op is one of" if comm.rank == 1 else STOOD_ASIDE):
        comm.all_reduce(td, "product" if comm.rank == 1 else "sum")
    with pytest.raises(IndexError, match="rank 1: there is no rank 99"):
        comm.broadcast(td, 99 if comm.rank == 1 else 0)
    assert (board.version, len(buffer), optimizer.iteration) == (1, 0, 0)


@case
def a_bad_argument_reaches_the_other_end(comm, world):
    if comm.rank == 1:
        for call in (comm.send, comm.recv_):
            with pytest.raises(TypeError, match="tensordict"):
                call(7, 0)
        with pytest.raises(RuntimeError, match="a device is"):
            comm.recv(0, device="abacus")
    if comm.rank == 0:
        with pytest.raises(ValueError, match=STOOD_ASIDE):
            comm.recv(1)
        for _ in range(2):
            with pytest.raises(ValueError, match=STOOD_ASIDE):
                comm.send(sample(0), 1)
    with pytest.raises(IndexError, match="no rank 99"):
        comm.isend(sample(0), 99)


@case
def optimizers_step_on_the_mean(comm, world):
    def fresh():
        return Optimizer({"w": np.ones(3, np.float32)}, "sgd", lr=0.5, max_norm=1, scale=1)

    ours, alone = fresh(), fresh()
    mean = {"w": np.full(3, (comm.size - 1) / 2, np.float32)}
    for either in (comm, world, world):
        info = ours.step({"w": np.full(3, comm.rank, np.float32)}, comm=either)
        assert info == ("updated", pytest.approx(alone.step(mean).norm))
    assert np.allclose(ours.parameters["w"], alone.parameters["w"])
    overflowed = {"w": np.full(3, np.inf if comm.rank == 2 else 0, np.float32)}
    assert ours.step(overflowed, comm=comm).outcome == "skipped"
    assert same(comm.broadcast(ours.parameters), ours.parameters)


@case
def parts_of_the_world(comm, world):
    half = world.Split(world.rank % 2)
    with Communicator(half) as ours:
        half.Free()
        ranks = ours.all_gather({"rank": world.rank})["rank"].tolist()
    assert ranks == list(range(world.rank % 2, world.size, 2))
    with pytest.raises(RuntimeError, match="closed"):
        ours.broadcast(sample(0))
    with pytest.raises(ValueError, match="COMM_NULL"):
        Communicator(half)


@case
def ctrl_c_ends_a_wait_and_the_request_goes_on(comm, world):
    before, after = neighbours(comm)
    into = sample(-1)
    request = comm.irecv_(into, before)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.02, os.kill, (os.getpid(), signal.SIGINT)).start()
        request.wait()
    world.Barrier()
    comm.send(sample(comm.rank), after)
    request.wait()
    assert same(into, sample(before))


def is_taken(request):
    try:
        request.test()
    except RuntimeError as error:
        return "one thread at a time" in str(error)
    return False


@case
def a_second_thread_is_refused_but_may_collect_and_close(comm, world):
    ours, errors = Communicator(world), []
    awaited, other = ours.irecv_(sample(0)), ours.irecv_(sample(0))

    def wait():
        while not errors or "closed" not in errors[-1]:
            with pytest.raises(RuntimeError) as raised:
                awaited.wait()
            errors.append(str(raised.value))

    thread = threading.Thread(target=wait)
    thread.start()
    wait_until(lambda: is_taken(awaited))
    del other
    with pytest.raises(RuntimeError, match="one thread at a time"):
        ours.all_reduce(sample(0))
    ours.close()
    thread.join()
    assert errors[-1] == "the communicator was closed during the wait"


@case
def a_cancelled_receive_does_not_keep_other_threads_from_their_strings(comm, world):
    ours = Communicator(world)
    if comm.rank == 0:
        ours.irecv_(sample(0).set("name", ""), tag=2)
        calls = ours._core.calls()
        thread = threading.Thread(target=ours.recv, args=(1, 3))
        thread.start()
        wait_until(lambda: ours._core.calls() > calls)
        assert TensorDict({"name": "other"}).clone()["name"] == "other"
    world.Barrier()
    if comm.rank == 1:
        ours.send(sample(0), 0, 3)
    if comm.rank == 0:
        thread.join()


@case
def a_forked_child_is_refused_and_harms_nothing(comm, world):
    before, after = neighbours(comm)
    into = sample(-1)
    requests = [comm.irecv_(into, before)]

    def misuse(task):
        for call in (lambda: comm.broadcast(into), requests[0].wait, lambda: Communicator(world)):
            with pytest.raises(RuntimeError, match="forked child"):
                call()
        requests.clear()
        comm.close()
        gc.collect()
        return "refused"

    with Pool(misuse, workers=1) as pool:
        assert pool.run() == ["refused"]
    comm.send(sample(comm.rank), after)
    requests[0].wait()
    assert same(into, sample(before))


class Host:
    """Workers that read this rank's board, and write its rollouts."""

    def __init__(self):
        self.board = Board({"gain": np.zeros(1)})
        self.rollouts = TensorDict({"reward": np.zeros(2)}, [2]).share_memory_()
        self.pool = Pool(self.act, self.rollouts, workers=2)

    def act(self, task):
        weights, version = self.board.latest()
        task.dicts[0]["reward"][:] = weights["gain"] + 10 * task.command + task.worker
        return version


@case
def workers_forked_first_are_fed_and_heard(comm, world):
    buffer = ReplayBuffer({"reward": 0.0}, 64) if comm.rank == 0 else None
    expected = []
    with host.pool as pool:
        for version, gain in ((2, 100.0), (3, 200.0)):
            comm.publish(host.board, {"gain": np.array([gain])} if comm.rank == 0 else None)
            assert pool.run(comm.rank) == [version, version]
            comm.extend(buffer, host.rollouts)
            expected += [gain + 10 * rank + at for rank in range(comm.size) for at in range(2)]
            pool.restart(0)
    comm.extend(buffer, {"reward": np.array([-1.0])} if comm.rank else None)
    if comm.rank == 0:
        assert buffer.data["reward"][: len(buffer)].tolist() == expected + [-1] * (comm.size - 1)


if __name__ == "__main__":
    host = Host()
    from mpi4py.MPI import COMM_WORLD

    with Communicator(COMM_WORLD) as communicator:
        for name, run in CASES.items():
            run(communicator, COMM_WORLD)
            COMM_WORLD.Barrier()
            if communicator.rank == 0:
                print(name, flush=True)
