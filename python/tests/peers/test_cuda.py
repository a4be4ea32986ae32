"""pytdict.torch on a real GPU, beside PyTorch's own streams and allocator."""

import copy
import gc
import io
import multiprocessing
import pickle

import pytest
import torch
from pytdict.torch import Ledger, State, StatefulTensor, TensorDict, lazy_stack, memory

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")

GPU = torch.device("cuda:0")
ROWS = 1 << 20


def stall():
    """Keep the current stream busy for about half a second."""
    torch.cuda._sleep(1 << 30)


def batch(device=None):
    entries = {"x": torch.arange(4), "n": {"y": torch.arange(8.0).reshape(4, 2)}, "task": "reach"}
    return TensorDict(entries, [4], device)


def filled(value):
    return TensorDict({key: torch.full((ROWS,), float(value)) for key in "ab"}, [ROWS])


@pytest.fixture(autouse=True)
def idle_gpu():
    # PyTorch loads a kernel on first use, and that waits for the GPU, which would hide a race.
    (torch.zeros(ROWS, device=GPU).fill_(1).clone() == 1).all().item()
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    yield
    torch.cuda.synchronize()
    memory.set_total(0)


def test_every_way_to_name_the_gpu():
    td = batch()
    like = torch.zeros(1, device=GPU)
    moved = [td.to("cuda"), td.to(GPU), td.to(0), td.cuda(0), batch("cuda:0"), td.to(like)]
    for gpu in moved:
        assert gpu.device == gpu["x"].device == gpu["n", "y"].device == GPU
        assert gpu.is_cuda and not gpu.is_cpu and gpu.to(GPU) is gpu
        assert gpu["x"].tolist() == [0, 1, 2, 3] and gpu["task"] == "reach"
    assert moved[0].cpu().equals(td) and moved[-1].dtype == torch.float32
    assert "device=cuda:0" in repr(moved[0])


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.bfloat16, torch.complex64])
def test_dtypes_and_odd_shapes_cross(dtype):
    values = torch.arange(6).reshape(2, 3).to(dtype)
    td = TensorDict(whole=values, turned=values.T, scalar=values[1, 1], none=values[:0])
    gpu = td.cuda()
    for key, leaf in td.items():
        assert gpu[key].dtype == dtype and torch.equal(gpu[key].cpu(), leaf)
    assert TensorDict({key: leaf.cuda() for key, leaf in td.items()}).cpu().equals(td)


@pytest.mark.parametrize("non_blocking", [False, True])
def test_a_large_upload_gives_tensors_like_any_others(non_blocking):
    td = filled(1).set(("n", "c"), torch.arange(ROWS))
    side, staged = torch.cuda.Stream(), memory.info().staged
    with torch.cuda.stream(side):
        stall()
        gpu = td.to("cuda", non_blocking=non_blocking)
        td.zero_()
        assert gpu["a"].all() and gpu["n", "c"][-1] == ROWS - 1 and gpu.device == GPU
    assert memory.info().staged > staged and len(gpu["b"].resize_(2 * ROWS)) == 2 * ROWS


def test_a_pinned_dict_may_be_refilled_as_soon_as_to_returns():
    shared = filled(1).share_memory_().pin_memory()
    shared.to(GPU)  # so that PyTorch has memory at hand
    stall()
    gpu = shared.to(GPU)
    shared.zero_()
    assert gpu.all()


def test_large_pageable_copies_are_staged_both_ways():
    gpu, host, staged = filled(0).cuda(), filled(0), memory.info().staged
    weight = torch.ones((), device=GPU, requires_grad=True)
    loss = (gpu["a"] * weight).sum()
    stall()
    gpu.zero_().copy_(filled(1)).add_(1)
    assert (host.copy_(gpu) == 2).all() and memory.info().staged > staged
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("rows", [torch.tensor([3, 0]), slice(1, 3), torch.arange(4) > 1])
def test_rows_are_gathered_from_the_host(rows):
    host, gpu = numbers(batch()).pin_memory(), numbers(batch(GPU))[:2].zero_()
    assert gpu.copy_(host._get_sub_tensordict(rows)).cpu().equals(host[rows])


def test_gradients_cross_to_the_gpu_and_through_its_rows():
    x = torch.ones(ROWS, requires_grad=True)
    gpu = filled(0).set("x", x).cuda()
    gpu[1] = gpu[0].clone()
    gpu[torch.tensor([0, 1], device=GPU)]["x"].sum().backward()
    assert x.grad[:2].tolist() == [2, 0]


def test_a_refused_write_has_changed_nothing():
    gpu = filled(0).cuda()
    with pytest.raises(RuntimeError):
        gpu.update_({"a": torch.ones(ROWS), "b": torch.ones(ROWS, 2)})
    assert not gpu.any()


def test_a_pinned_dict_goes_up_in_one_copy():
    td = TensorDict({f"k{n}": torch.full((64,), n) for n in range(50)}, [64]).pin_memory()
    assert td.is_pinned() and td["k7"].is_pinned()
    before = memory.info()
    gpu, _ = td.clone_async(GPU)
    assert (memory.info().copies - before.copies, memory.info().staged) == (1, before.staged)
    assert gpu["k49"].tolist() == [49] * 64


def test_tensors_are_bound_without_a_copy_and_others_follow():
    mine = torch.zeros(4, 3, device=GPU)
    td = TensorDict({"a": mine}, [4], GPU)
    td["b"] = torch.ones(4)
    td["c"] = td["b"]
    assert td.device == GPU and td["a"].data_ptr() == mine.data_ptr()
    assert td["c"].data_ptr() == td["b"].data_ptr() and td["b"].is_cuda
    td.set_at_("a", torch.full((3,), 2, device=GPU), 1)
    assert mine.sum().item() == 6
    host = TensorDict({"a": torch.zeros(4, 3)}, [4]).set_("a", mine)
    assert host["a"].sum().item() == 6
    host["b"] = mine
    assert host.device is None and host.cuda()["b"].data_ptr() == mine.data_ptr()
    assert pickle.loads(pickle.dumps(host))["b"].is_cuda


def numbers(td):
    return td.exclude("task")


def saved_and_loaded(td):
    file = io.BytesIO()
    torch.save(td, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


# Each takes a dict, and the numbers 0 to 3 on its device.
STEPS = {
    "rows": lambda td, at: td[at.flip(0)],
    "one row": lambda td, at: td[at[2]],
    "mask": lambda td, at: td[at > 1],
    "gather": lambda td, at: numbers(td).gather(0, at // 2),
    "where": lambda td, at: torch.where(at > 1, numbers(td), numbers(td) * 2),
    "masked_fill": lambda td, at: numbers(td).masked_fill(at > 1, 7),
    "scatter": lambda td, at: td.update_at_(td[:2].clone(), at[2:]),
    "clone": lambda td, at: td.clone(),
    "contiguous": lambda td, at: td[::2].contiguous(),
    "stack": lambda td, at: torch.stack([td, td], 1),
    "cat": lambda td, at: torch.cat([td, td]),
    "lazy": lambda td, at: lazy_stack([td, td]) + 1,
    "arithmetic": lambda td, at: (td * at + td).clamp(1, 9),
    "in place": lambda td, at: td.add_(td.clone()).clamp_min_(3),
    "comparison": lambda td, at: numbers(td) == numbers(td),
    "sum": lambda td, at: numbers(td).sum(0),
    "apply": lambda td, at: td.apply(torch.square),
    "half": lambda td, at: td.half(),
    "zeros_like": lambda td, at: torch.zeros_like(td),
    "new_ones": lambda td, at: numbers(td).new_ones(3, dtype=torch.int16),
    "extend_": lambda td, at: td.extend_(td.clone()),
    "deepcopy": lambda td, at: copy.deepcopy(td),
    "save": lambda td, at: saved_and_loaded(td),
}


@pytest.mark.parametrize("name", STEPS)
def test_it_does_on_the_gpu_what_it_does_on_the_cpu(name):
    result = STEPS[name](batch(GPU), torch.arange(4, device=GPU))
    assert result.device == GPU and result.cpu().equals(STEPS[name](batch(), torch.arange(4)))


def test_the_host_is_never_given_a_device_address():
    import pytdict

    gpu = batch(GPU)
    with pytest.raises(TypeError, match="cuda:0"):
        pytdict.from_tensordict(gpu)["x"]


def in_one_block(td):
    """In the library's memory on the GPU, where to() would use PyTorch's."""
    return memory.clone(td, GPU)


def pinned_ones_and_zeros_on_the_gpu():
    return filled(1).pin_memory(), in_one_block(filled(0))


@pytest.mark.parametrize("into_new", [False, True])
@pytest.mark.parametrize("on_default_stream", [True, False])
def test_a_stream_waits_for_an_upload_once_it_reads_a_leaf(on_default_stream, into_new):
    ones, gpu = pinned_ones_and_zeros_on_the_gpu()
    in_one_block(filled(0))  # leaves a block of zeros in the cache
    side, seen = torch.cuda.Stream(), torch.zeros(ROWS, device=GPU)
    reader = torch.cuda.default_stream() if on_default_stream else torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        stall()
    with torch.cuda.stream(reader):
        if into_new:
            gpu, transfer = ones.clone_async(GPU, stream=side)
        else:
            transfer = gpu.copy_async_(ones, stream=side)
        reader.synchronize()
        assert not transfer.done()
        seen.copy_(gpu["b"])
    torch.cuda.synchronize()
    assert (seen == 1).all()


def test_a_transfer_is_under_way_until_its_stream_gets_to_it():
    ones, gpu = pinned_ones_and_zeros_on_the_gpu()
    side, leaf = torch.cuda.Stream(), gpu["a"]
    with torch.cuda.stream(side):
        stall()
        stall()
    transfer = gpu.copy_async_(ones, stream=side)
    assert not transfer.done()
    with pytest.raises(TimeoutError):
        transfer.wait(0.001)
    transfer.precede()
    assert (leaf == 1).all() and transfer.done()


@pytest.mark.parametrize("non_blocking", [True, False])
def test_a_download_follows_pytorchs_work(non_blocking):
    gpu, side = filled(0).cuda(), torch.cuda.Stream()
    gpu.cpu(non_blocking=non_blocking)  # leaves its blocks in the cache
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        stall()
        gpu["a"].fill_(3)
        host = gpu.to("cpu", non_blocking=non_blocking)
    if non_blocking:
        side.synchronize()
    assert host.is_pinned() == non_blocking and (host["a"] == 3).all()


def test_a_leaf_that_pytorch_is_still_to_read_is_not_reused():
    twos, gpu = filled(2).pin_memory(), in_one_block(filled(1))
    in_one_block(twos)  # a block in the cache, so that the driver need not be asked
    side, other, seen = torch.cuda.Stream(), torch.cuda.Stream(), torch.zeros(ROWS, device=GPU)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        stall()
        seen.copy_(gpu["a"])
    del gpu
    later = [twos.clone_async(GPU, stream=other) for _ in range(2)]
    torch.cuda.synchronize()
    assert (seen == 1).all() and (later[1][0]["a"] == 2).all()


def test_a_pinned_source_may_be_dropped_during_its_upload():
    (ones, gpu), twos, side = pinned_ones_and_zeros_on_the_gpu(), filled(2), torch.cuda.Stream()
    with torch.cuda.stream(side):
        stall()
        gpu.copy_(ones, non_blocking=True)
    del ones
    later = twos.pin_memory()
    side.synchronize()
    assert (gpu["a"] == 1).all() and (later["a"] == 2).all()


def test_a_source_that_pytorch_pinned_may_be_dropped_too():
    gpu, side = filled(0).cuda(), torch.cuda.Stream()
    source, twos = torch.ones(ROWS).pin_memory(), torch.full((ROWS,), 2.0)
    with torch.cuda.stream(side):
        stall()
        gpu.update_({"a": source}, non_blocking=True)
    del source
    later = twos.pin_memory()
    side.synchronize()
    assert (gpu["a"] == 1).all() and (later == 2).all()


def test_a_bound_tensor_may_be_dropped_during_its_download():
    host, side = filled(0).pin_memory(), torch.cuda.Stream()
    gpu = TensorDict({"a": torch.ones(ROWS, device=GPU)}, [ROWS])
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        stall()
        host.copy_(gpu, non_blocking=True)
    del gpu
    # PyTorch would hand its memory out again at once.
    later = [torch.empty(ROWS, device=GPU).fill_(2) for _ in range(8)]
    torch.cuda.synchronize()
    assert (host["a"] == 1).all() and (later[0] == 2).all()


def test_a_leaf_keeps_its_memory_and_trim_returns_it():
    gc.collect()
    before = memory.info().requested
    leaf = in_one_block(filled(5))["a"]
    assert memory.info().requested >= before + 8 * ROWS and leaf[-1].item() == 5
    del leaf
    torch.cuda.synchronize()
    memory.trim()
    assert (memory.info().requested, memory.info().cached) == (before, 0)


def test_out_of_memory_changes_nothing():
    gpu = batch(GPU)
    gc.collect()
    memory.set_total(memory.info().requested + ROWS)
    with pytest.raises(MemoryError):
        gpu.extend_(batch()[torch.zeros(ROWS, dtype=torch.long)])
    memory.set_total(0)
    assert gpu.cpu().equals(batch())


@pytest.mark.parametrize("workers", [0, 1])
def test_a_data_loader_pins_its_batches(workers):
    data = TensorDict({"x": torch.arange(8)}, [8])
    context = "fork" if workers else None
    loader = torch.utils.data.DataLoader(
        data, 4, pin_memory=True, num_workers=workers, multiprocessing_context=context
    )
    batches = list(loader)
    assert all(it.is_pinned() and it["x"].is_pinned() for it in batches)
    assert torch.cat([it.cuda(non_blocking=True) for it in batches])["x"].tolist() == [*range(8)]


def test_stateful_tensors_are_evicted_to_pinned_memory():
    ledger = Ledger()
    first, second = (StatefulTensor(ledger, torch.full((ROWS,), float(n))) for n in (1, 2))
    gc.collect()
    memory.set_total(30 * ROWS)  # a fifth of which holds one of them
    first.state = State.COMPUTE
    ledger.place()
    assert ledger.device == first.device == GPU and memory.usage(first) == (4 * ROWS, 0)
    with torch.cuda.stream(torch.cuda.Stream()):
        stall()
        first.payload.fill_(7)
    first.state, second.state = State.HOLD, State.COMPUTE
    ledger.place()
    assert first.payload.is_pinned() and (first.payload == 7).all() and second.payload.is_cuda
    target = torch.zeros(ROWS, device=GPU)
    first.move_into_(target)
    assert first.state == State.FREE and (target == 7).all()
    assert memory.usage(target) == (4 * ROWS, 0) and memory.clone(target, "cpu")[-1] == 7


def try_cuda(shared, pinned, gpu, pipe):
    shared["x"].fill_(6)
    errors = []
    for call in (shared.cuda, lambda: in_one_block(shared), lambda: memory.clone(gpu, "cpu")):
        try:
            call()
        except RuntimeError as error:
            errors.append(str(error))
    pipe.send((memory.cuda_count(), pinned["x"].tolist(), errors))


def test_a_forked_child_fills_pinned_memory_but_is_refused_cuda():
    shared, gpu = batch().share_memory_().pin_memory(), batch(GPU)
    assert shared.is_pinned() and shared.is_shared()
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(False)
    arguments = (shared, batch().pin_memory(), gpu, sender)
    child = context.Process(target=try_cuda, args=arguments, daemon=True)
    child.start()
    sender.close()
    assert receiver.poll(20)
    count, values, errors = receiver.recv()
    child.join(20)
    assert (child.exitcode, count, values) == (0, 0, [0, 1, 2, 3])
    assert len(errors) == 3 and all("fork" in error for error in errors)
    staged = memory.info().staged
    gpu.copy_async_(shared).wait()
    assert gpu["x"].tolist() == [6] * 4 and memory.info().staged == staged
