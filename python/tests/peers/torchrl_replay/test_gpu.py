"""A learner or a storage on a GPU."""

from functools import partial

import pytest
import torch
from torchrl.data import LazyTensorStorage

from .buffers import (
    PACKAGES,
    assert_same,
    assert_same_state,
    is_in_ring,
    prioritized,
    steps,
    uniform,
)

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU"),
    pytest.mark.filterwarnings("ignore"),
]


def test_rows_and_priorities_come_from_a_gpu():
    ours, theirs = (prioritized(package, pin_memory=True) for package in PACKAGES)
    for buffer in (ours, theirs):
        assert buffer.extend(steps(0, 8).cuda()).is_cuda
        buffer.add(steps(8, 1).cuda()[0])
        batch = buffer[2:6].cuda()
        buffer.update_tensordict_priority(batch.set("td_error", batch["n"] * 2.0))
    assert_same_state(ours, theirs)
    assert is_in_ring(ours) and ours.sample(4)["obs"].is_pinned()


@pytest.mark.parametrize("device", ["cuda", "auto"])
def test_a_storage_on_a_gpu_gives_torchrls_batches(device):
    batches = []
    for package in PACKAGES:
        buffer = uniform(package, storage=partial(LazyTensorStorage, device=device))
        buffer.extend(steps(0, 8).cuda())
        torch.manual_seed(0)
        batches.append(buffer.sample(5))
    assert_same(*batches)
    assert batches[0]["obs"].is_cuda
