"""A queue of torch tensors."""

import threading

import pytdict
import pytest
import tensordict
import torch
from pytdict.torch import Queue, TensorDict


def rollout(value, kind=TensorDict):
    obs = torch.full((2, 3), float(value), dtype=torch.bfloat16)
    return kind({"obs": obs, "next": {"note": f"n{value}", "done": torch.zeros(2).bool()}}, [2])


def value_of(item):
    value = int(item["obs"][0, 0])
    assert type(item) is TensorDict and (item["obs"] == value).all()
    assert item.get(("next", "note")).tolist() == [f"n{value}"] * 2
    return value


@pytest.mark.parametrize("kind", [TensorDict, tensordict.TensorDict])
def test_items_go_in_as_any_tensordict_and_come_out_as_ours(kind):
    rollouts, out = Queue(rollout(0, kind), 2), rollout(0)
    rollouts.put(rollout(1, kind))
    rollouts.put(rollout(2, kind).to_dict() | {"obs": torch.full((2, 3), 2.0, requires_grad=True)})
    assert value_of(rollouts.get()) == 1
    version = out["obs"]._version
    assert rollouts.get(out=out) is out and value_of(out) == 2 and out["obs"]._version > version


def test_the_model_decides_the_kind_of_leaf():
    rows = pytdict.Queue(TensorDict(x=torch.zeros(1, dtype=torch.float64)), 1)
    rows.put({"x": [0.1]})
    assert torch.equal(rows.get()["x"], torch.tensor([0.1], dtype=torch.float64))


def test_a_put_and_a_get_that_have_to_wait():
    rollouts, out = Queue(rollout(0), 1), rollout(0)
    producer = threading.Thread(target=lambda: [rollouts.put(rollout(n)) for n in range(20)])
    producer.start()
    assert [value_of(rollouts.get(out=out)) for _ in range(20)] == list(range(20))
    producer.join()


def test_in_place():
    rollouts = Queue(rollout(0), 1)
    for value in 1, 2:
        with rollouts.reserve() as item:
            address = item["obs"].fill_(value).data_ptr()
            item.set_(("next", "note"), f"n{value}")
        with rollouts.acquire() as item:
            assert value_of(item) == value and item["obs"].data_ptr() == address
            with pytest.raises(RuntimeError, match="read-only"):
                item["obs"].zero_()
        assert not item.keys()


def test_a_string_that_does_not_fit_aborts_the_commit():
    notes = Queue({"note": ""}, 1)
    with pytest.raises(OSError, match="non_tensor_bytes"), notes.reserve() as item:
        item.set_("note", "n" * 99)
    assert notes.empty() and not notes.full()


def test_a_slot_is_not_used_behind_the_back_of_autograd_or_the_queue():
    items = Queue({"x": torch.ones(2)}, 1)
    items.put({"x": torch.ones(2)})
    with items.acquire() as item:
        loss = (item["x"] * torch.ones(2, requires_grad=True)).sum()
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()
    with pytest.raises(RuntimeError, match="write in place"), items.reserve() as item:
        item.unlock_()["x"] = torch.zeros(2)
