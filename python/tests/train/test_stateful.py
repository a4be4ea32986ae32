"""Stateful tensors whose payloads share memory: with each other, or with something else."""

import numpy as np
import pytest
from pytdict import Ledger, State, StatefulTensor, TensorDict

PARTED = "shares its memory.*would not follow"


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
        with pytest.raises(RuntimeError, match=PARTED):
            move()
    assert tensor.move_("cpu").device == "cpu"
    del holder
    ledger.place()
    assert tensor.device == "ram"


def test_a_payload_that_is_tied_through_another_heeds_the_lender():
    ledger, weight = Ledger("ram"), np.zeros(4)
    tensor = StatefulTensor(ledger, StatefulTensor(ledger, weight).payload, State.COMPUTE)
    with pytest.raises(RuntimeError, match=PARTED):
        ledger.place()
    tensor.reset_payload(tensor.clone())
    ledger.place()


def test_memory_whose_holders_cannot_be_counted_stays_unless_it_is_read_only():
    ledger = Ledger("ram")
    with pytest.raises(RuntimeError, match=PARTED):
        StatefulTensor(ledger, np.frombuffer(bytearray(8))).move_("ram")
    for payload in np.frombuffer(bytes(8)), [0.0]:
        assert StatefulTensor(ledger, payload).move_("ram").payload.tolist() == [0]


def test_the_rows_of_one_array_move_apart():
    ledger = Ledger("ram")
    first, second = (StatefulTensor(ledger, row) for row in np.eye(2))
    assert (first.move_("ram").device, second.device) == ("ram", "cpu")
    assert second.move_("ram").payload.tolist() == [0, 1]
