"""Torch tensors between ranks, and a module that they train together. It is also their script."""

import copy

import pytest
import tensordict
import torch
from pytdict.torch import Communicator, ModuleOptimizer, TensorDict


def move_tensors(comm):
    mine = TensorDict({"x": torch.full((2,), comm.rank + 1, dtype=torch.bfloat16)}, [2])
    assert torch.equal(comm.broadcast(mine, 1)["x"], torch.full((2,), 2, dtype=torch.bfloat16))
    assert comm.all_gather(mine)["x"].tolist() == [[1, 1], [2, 2]]
    leaf = mine["x"]
    comm.all_reduce_(mine, "mean")
    assert leaf.tolist() == [1.5, 1.5]


def take_tensordicts_own(comm):
    theirs = tensordict.TensorDict({"x": torch.full((2,), comm.rank + 1.0)}, [2])
    total = comm.all_reduce(theirs)
    assert type(total) is TensorDict and total["x"].tolist() == [3, 3]
    assert comm.broadcast_(theirs, 1)["x"].tolist() == [2, 2]


def train_as_on_the_whole_batch(comm):
    torch.manual_seed(0)
    ours, batches = torch.nn.Linear(3, 2), torch.randn(3, comm.size, 4, 3)
    theirs = copy.deepcopy(ours)
    optimizer, alone = (ModuleOptimizer(net, "sgd", lr=0.1, max_norm=0.5) for net in (ours, theirs))
    for batch in batches:
        ours(batch[comm.rank]).square().mean().backward()
        assert optimizer.step(comm=comm).outcome == "updated"
        theirs(batch).square().mean().backward()
        alone.step()
    assert torch.allclose(ours.weight, theirs.weight) and torch.allclose(ours.bias, theirs.bias)
    if comm.rank == 1:
        ours.bias = torch.nn.Parameter(torch.zeros(2))
    with pytest.raises(Exception, match="been replaced" if comm.rank == 1 else "rank 1"):
        optimizer.step(comm=comm)


def test_two_ranks():
    from launcher import mpirun, why_not_mpi

    if reason := why_not_mpi():
        pytest.skip(reason)
    status, output, errors = mpirun(2, __file__)
    assert (status, output.count("passed")) == (0, 2), errors


if __name__ == "__main__":
    from mpi4py import MPI

    with Communicator(MPI.COMM_WORLD) as communicator:
        move_tensors(communicator)
        take_tensordicts_own(communicator)
        train_as_on_the_whole_batch(communicator)
    print("passed")
