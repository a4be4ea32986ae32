"""Stateful tensors and their ledger, also when payloads share memory."""

import threading

import numpy as np
import pytest
from budgets import limit_ram, whole_budget  # noqa: F401
from pytdict import Ledger, State, StatefulTensor, TensorDict, memory

WOULD_NOT_FOLLOW = "shares its memory.*would not follow"


def test_states_and_payloads():
    ledger, values = Ledger("ram"), np.arange(6, dtype=np.float32).reshape(2, 3)
    tensor, empty = StatefulTensor(ledger, values), StatefulTensor(ledger)
    assert (tensor.state, tensor.shape, tensor.dtype) == (State.HOLD, (2, 3), np.float32)
    assert (empty.state, empty.payload, empty.device) == (State.FREE, None, None)
    assert memory.usage(empty) == (0, 0) and repr(empty) == "StatefulTensor(FREE)"
    for call in (lambda: setattr(empty, "state", State.HOLD), lambda: empty.move_("ram")):
        with pytest.raises(RuntimeError, match="FREE"):
            call()
    tensor.state = State.COMPUTE
    tensor.copy_payload_([5] * 6)
    assert (values == 5).all() and repr(tensor) == "StatefulTensor(COMPUTE, float32[2, 3], cpu)"
    assert (ledger.count(), ledger.count(State.FREE)) == (2, 1)
    assert (ledger.bytes("cpu", State.COMPUTE), ledger.bytes("cpu", State.HOLD)) == (24, 0)
    tensor.relay(empty)
    assert (tensor.state, empty.state) == (State.FREE, State.HOLD)
    assert np.shares_memory(empty.payload, values)
    assert tensor.reset_payload(np.ones(2)).state == State.HOLD and ledger.bytes("cpu") == 40
    del tensor
    assert (ledger.count(), ledger.bytes("cpu")) == (1, 24)


def test_stateful_moves_and_clones():
    ledger = Ledger("ram")
    tensor = StatefulTensor(ledger, np.ones((2, 3), np.float32), State.HOLD_AFTER_FWD)
    assert memory.usage(tensor) == (0, 24)
    assert memory.usage(memory.move(tensor, "ram")) == (24, 0)
    assert (tensor.state, tensor.device, ledger.bytes("ram")) == (State.HOLD_AFTER_FWD, "ram", 24)
    copied = memory.clone(tensor, "ram")
    copied += 1
    assert (tensor.move_("cpu").payload == 1).all() and memory.usage(tensor) == (0, 24)
    with pytest.raises(RuntimeError, match="shape"):
        tensor.move_into_(copied[0])
    with pytest.raises(ValueError, match="itself"):
        tensor.move_into_(tensor)
    target = StatefulTensor(ledger, copied)
    tensor.move_into_(target)
    assert (tensor.state, target.device) == (State.FREE, "ram") and (copied == 1).all()


def test_placement_evicts_what_is_held():
    ledger = Ledger("ram")
    first, second = (StatefulTensor(ledger, np.full(1000, n, np.uint8)) for n in (1, 2))
    limit_ram(7500)  # of which the first pass has a fifth
    first.state = State.COMPUTE
    ledger.place()
    ledger.note_other_use(100)
    second.state = State.COMPUTE
    with pytest.raises(MemoryError):
        ledger.place()
    assert (first.device, second.device) == ("ram", "cpu")
    first.state = State.HOLD
    ledger.place()
    assert (first.device, second.device) == ("cpu", "ram") and (first.payload == 1).all()
    ledger.end_pass()
    first.state = State.COMPUTE
    ledger.place()
    assert ledger.bytes("ram") == 2000


def test_threads_take_turns_with_a_ledger():
    ledger = Ledger("ram", slow_tier="pinned")

    def churn():
        for _ in range(100):
            StatefulTensor(ledger, np.ones(1000)).move_("ram").move_("cpu")

    threads = [threading.Thread(target=churn) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (ledger.count(), ledger.bytes("ram"), ledger.bytes("cpu")) == (0, 0, 0)


@pytest.mark.parametrize("view", [lambda w: w, np.transpose, lambda w: w[1:, ::-1]])
def test_tied_payloads_move_together_and_count_once(view):
    ledger, weight = Ledger("ram"), np.arange(6.0).reshape(2, 3)
    first, second = StatefulTensor(ledger, weight), StatefulTensor(ledger, view(weight))
    del weight
    second.state = State.COMPUTE
    for move, device in (ledger.place, "ram"), (lambda: first.move_("cpu"), "cpu"):
        move()
        first.payload[...] += 1
        assert first.device == second.device == device and ledger.bytes(device) == 48
        assert second.payload.tolist() == view(first.payload).tolist()
    assert first.payload.tolist() == [[2, 3, 4], [5, 6, 7]]


@pytest.mark.parametrize(
    "keep",
    [
        lambda weight, _: weight,
        lambda weight, _: weight[1:],
        lambda weight, _: TensorDict(w=weight),
        lambda weight, _: StatefulTensor(Ledger("ram"), weight),
        lambda _, tensor: tensor.payload,
    ],
)
def test_a_payload_does_not_leave_another_holder_behind(keep):
    ledger, weight = Ledger("ram"), np.zeros(4)
    tensor = StatefulTensor(ledger, weight, State.COMPUTE)
    holder = keep(weight, tensor)
    del weight
    for move in ledger.place, lambda: tensor.move_("ram"):
        with pytest.raises(RuntimeError, match=WOULD_NOT_FOLLOW):
            move()
    assert tensor.move_("cpu").device == "cpu"
    del holder
    ledger.place()
    assert tensor.device == "ram"


def test_a_payload_that_is_tied_through_another_heeds_the_lender():
    ledger, weight = Ledger("ram"), np.zeros(4)
    tensor = StatefulTensor(ledger, StatefulTensor(ledger, weight).payload, State.COMPUTE)
    with pytest.raises(RuntimeError, match=WOULD_NOT_FOLLOW):
        ledger.place()
    tensor.reset_payload(tensor.clone())
    ledger.place()


def test_memory_whose_holders_cannot_be_counted_stays_unless_it_is_read_only():
    ledger = Ledger("ram")
    with pytest.raises(RuntimeError, match=WOULD_NOT_FOLLOW):
        StatefulTensor(ledger, np.frombuffer(bytearray(8))).move_("ram")
    for payload in np.frombuffer(bytes(8)), [0.0]:
        assert StatefulTensor(ledger, payload).move_("ram").payload.tolist() == [0]


def test_the_rows_of_one_array_move_apart():
    ledger = Ledger("ram")
    first, second = (StatefulTensor(ledger, row) for row in np.eye(2))
    assert (first.move_("ram").device, second.device) == ("ram", "cpu")
    assert second.move_("ram").payload.tolist() == [0, 1]
