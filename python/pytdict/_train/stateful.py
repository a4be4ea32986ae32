"""Tensors that say whether they may leave a device, and the ledger that moves them."""

from __future__ import annotations

import enum
from typing import Any, ClassVar, Literal, Self

from pytdict import _core
from pytdict._backend.arrays import NUMPY, Leaves, is_array
from pytdict._backend.from_torch import note_write
from pytdict._device.places import Device, device_name, place_on
from pytdict._stored_names import keep_stored_name
from pytdict._train import payloads

_SLOW_TIERS = {None: 0, "pinned": _core.PINNED, "file": _core.FILE}
_ANY_STATE = -1


@keep_stored_name
class State(enum.IntEnum):
    FREE = 0  # exactly when there is no payload
    HOLD = 1  # idle; the three HOLD states may be evicted
    HOLD_AFTER_FWD = 2
    HOLD_AFTER_BWD = 3
    COMPUTE = 4  # in use, and wanted on the device


def _code_of(state: State | None) -> int:
    return _ANY_STATE if state is None else State(state)


class Ledger:
    """Counts stateful tensors, and moves them between a fast tier and a slow one.

    `device` is the fast tier: the first GPU, or "ram" without one. The slow tier is pinned memory
    for a GPU and nameless files for "ram", unless it is named.
    """

    _leaves: ClassVar[Leaves] = NUMPY

    def __init__(
        self, device: Device = None, *, slow_tier: Literal["pinned", "file"] | None = None
    ) -> None:
        if slow_tier not in _SLOW_TIERS:
            raise ValueError(f"slow_tier is 'pinned', 'file' or None, not {slow_tier!r}")
        name = _core.fast_device() if device is None else device_name(device)
        self._core = _core.Ledger(name, _SLOW_TIERS[slow_tier])

    @property
    def device(self) -> Any:
        return self._leaves.device(self._core.device())

    def count(self, state: State | None = None) -> int:
        """How many tensors it has, or how many in `state`."""
        return self._core.count(_code_of(state))

    def bytes(self, device: Device, state: State | None = None) -> int:
        """Of its tensors on `device`, or of those in `state`. Tied ones count once."""
        return self._core.bytes(device_name(device), _code_of(state))

    def place(self) -> None:
        """One step of a pass: bring the COMPUTE tensors to the device, evicting held ones.

        The first pass may fill 20% of the capacity, and records the order of use. Later ones may
        fill 90%, less other use. If evicting would free too little: MemoryError, and nothing moves.
        """
        payloads.check_given_up(self._core.loans(True), self._core)
        self._core.place()

    def note_other_use(self, bytes: int) -> None:
        """In the first pass, say how much of the device other libraries took in this step."""
        self._core.note_other_use(bytes)

    def end_pass(self) -> None:
        self._core.end_pass()


class StatefulTensor:
    """A payload, which is shared and not copied, with a state. It has its ledger's backend.

    Payloads of one ledger that overlap move together. One that shares its memory with any other
    array, tensor or dict refuses to move, as that would not follow.
    """

    def __init__(self, ledger: Ledger, payload: Any = None, state: State | None = None) -> None:
        if not isinstance(ledger, Ledger):
            raise TypeError(f"expected a Ledger, not {type(ledger).__name__}")
        self.ledger, self._leaves = ledger, ledger._leaves
        given = () if payload is None else (payloads.borrow(payload, self._leaves),)
        self._core = _core.Stateful(ledger._core, *given)
        if state is not None:
            self.state = state

    def __repr__(self) -> str:
        if (it := self._core.payload()) is None:
            return "StatefulTensor(FREE)"
        return f"StatefulTensor({self.state.name}, {it.dtype}{list(it.shape)}, {it.device})"

    def _tensor(self) -> _core.Tensor:
        if (tensor := self._core.payload()) is None:
            raise RuntimeError("the tensor is FREE, and has no payload")
        return tensor

    @property
    def state(self) -> State:
        """Setting FREE drops the payload, and from there only a new payload leads out."""
        return State(self._core.state())

    @state.setter
    def state(self, state: State) -> None:
        self._core.set_state(State(state))

    @property
    def payload(self) -> Any:
        """An array over its memory, or None. While that array lives, the payload stays put."""
        tensor = self._core.payload()
        return tensor and self._leaves.to_leaf(tensor)

    @property
    def device(self) -> Any:
        """None if it is FREE."""
        tensor = self._core.payload()
        return tensor and self._leaves.device(tensor.device)

    @property
    def shape(self) -> Any:
        return self._leaves.size(self._tensor().shape)

    @property
    def dtype(self) -> Any:
        return self._leaves.dtype(self._tensor().dtype)

    def reset_payload(self, payload: Any) -> Self:
        """Swap in another. FREE becomes HOLD, and other states stay."""
        self._core.reset_payload(payloads.borrow(payload, self._leaves))
        return self

    def copy_payload_(self, values: Any) -> Self:
        """Overwrite the values, in row-major order, with as many of any shape and dtype."""
        self._core.copy_payload(self._leaves.numbers(values))
        return self

    def relay(self, taker: StatefulTensor) -> None:
        """Hand the payload, uncopied, to a FREE tensor, which becomes HOLD."""
        if not isinstance(taker, StatefulTensor):
            raise TypeError(f"expected a StatefulTensor, not {type(taker).__name__}")
        self._core.relay(taker._core)

    def move_(self, device: Device) -> Self:
        """Keeping the state. On the CPU it goes to the ledger's slow tier."""
        name = device_name(device)
        if (loans := self._core.loans()) and self._tensor().device != name:
            payloads.check_given_up(loans, self.ledger._core)
        self._core.move(name)
        return self

    def move_into_(self, target: Any) -> None:
        """Copy into an array or stateful tensor of the same shape, and become FREE."""
        if target is self:
            raise ValueError("a tensor cannot be moved into itself")
        if isinstance(target, StatefulTensor):
            self._core.move_into(target._tensor())
        elif is_array(target):
            self._core.move_into(self._leaves.numbers(target))
            note_write(target)
        else:
            raise TypeError(f"expected an array or a StatefulTensor, not {type(target).__name__}")

    def clone(self, device: Device = None) -> Any:
        """A plain array in new memory, on `device` or the payload's."""
        where = None if device is None else place_on(device_name(device))
        return self._leaves.to_leaf(self._tensor().clone(where))
