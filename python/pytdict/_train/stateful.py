"""Tensors that say whether they may leave a device, and the ledger that moves them."""

from __future__ import annotations

import enum
from typing import Any, ClassVar, Literal, Self

from pytdict import _core
from pytdict._backend.arrays import NUMPY, Backend, is_array
from pytdict._backend.from_torch import bump_versions
from pytdict._device.places import Device, device_name, place_on
from pytdict._stored_names import keep_stored_name
from pytdict._train import payloads

_SLOW_TIERS = {None: 0, "pinned": _core.PINNED, "file": _core.FILE}
_ANY_STATE = -1


@keep_stored_name
class State(enum.IntEnum):
    """What a StatefulTensor is being used for, which decides whether its ledger may move it.

    - `FREE`: it has no payload.
    - `HOLD`, `HOLD_AFTER_FWD`, `HOLD_AFTER_BWD`: it is idle, and may be evicted.
    - `COMPUTE`: it is in use, and wanted on the ledger's device.
    """

    FREE = 0
    HOLD = 1
    HOLD_AFTER_FWD = 2
    HOLD_AFTER_BWD = 3
    COMPUTE = 4


def _code_of(state: State | None) -> int:
    return _ANY_STATE if state is None else State(state)


class Ledger:
    """Tracks stateful tensors, and moves them between a fast device and slower memory.

    `device` is the fast tier: by default the first GPU, or "ram" without one. `slow_tier` is by
    default pinned memory for a GPU, and nameless files for "ram".

    >>> ledger = Ledger("ram")
    >>> tensor = StatefulTensor(ledger, np.zeros(4), State.COMPUTE)
    >>> ledger.place()
    >>> tensor.device, ledger.bytes("ram")
    ('ram', 32)
    """

    _backend: ClassVar[Backend] = NUMPY

    def __init__(
        self, device: Device = None, *, slow_tier: Literal["pinned", "file"] | None = None
    ) -> None:
        if slow_tier not in _SLOW_TIERS:
            raise ValueError(f"slow_tier is 'pinned', 'file' or None, not {slow_tier!r}")
        name = _core.fast_device() if device is None else device_name(device)
        self._core = _core.Ledger(name, _SLOW_TIERS[slow_tier])

    @property
    def device(self) -> Any:
        """The fast device, to which place() brings the tensors in use."""
        return self._backend.device(self._core.device())

    def count(self, state: State | None = None) -> int:
        """How many tensors it has, or how many in `state`."""
        return self._core.count(_code_of(state))

    def bytes(self, device: Device, state: State | None = None) -> int:
        """The size of its tensors on `device`, or of those in `state`. Tied ones count once."""
        return self._core.bytes(device_name(device), _code_of(state))

    def place(self) -> None:
        """Bring the COMPUTE tensors to the device, and evict held ones to make room.

        Call it at each step of a pass. The first pass may fill 20% of the device's capacity, and
        records the order of use. Later ones may fill 90%, less the other use. If evicting would
        free too little, it raises MemoryError and moves nothing.
        """
        payloads.check_unreachable(self._core.borrowed(True), self._core)
        self._core.place()

    def note_other_use(self, bytes: int) -> None:
        """In the first pass, say how much of the device other libraries took in this step."""
        self._core.note_other_use(bytes)

    def end_pass(self) -> None:
        """Mark the end of a pass, so that the next place() is the first step of another."""
        self._core.end_pass()


class StatefulTensor:
    """An array or tensor, the payload, with a State by which its ledger moves it.

    The payload is not copied. Payloads of one ledger that overlap move together. A payload that
    shares its memory with any other array, tensor or dict refuses to move, since that would be left
    behind. `tensor.ledger` is its ledger, whose kind decides whether payloads come back as arrays
    or as torch tensors.
    """

    def __init__(self, ledger: Ledger, payload: Any = None, state: State | None = None) -> None:
        if not isinstance(ledger, Ledger):
            raise TypeError(f"expected a Ledger, not {type(ledger).__name__}")
        self.ledger, self._backend = ledger, ledger._backend
        given = () if payload is None else (payloads.borrow(payload, self._backend),)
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
        """Its State, which can be set. FREE drops the payload, and lasts until it gets another."""
        return State(self._core.state())

    @state.setter
    def state(self, state: State) -> None:
        self._core.set_state(State(state))

    @property
    def payload(self) -> Any:
        """An array over its memory, or None. While that array lives, the payload stays put."""
        tensor = self._core.payload()
        return tensor and self._backend.to_leaf(tensor)

    @property
    def device(self) -> Any:
        """Where the payload is, or None if it is FREE."""
        tensor = self._core.payload()
        return tensor and self._backend.device(tensor.device)

    @property
    def shape(self) -> Any:
        """The payload's shape. A FREE tensor raises RuntimeError."""
        return self._backend.size(self._tensor().shape)

    @property
    def dtype(self) -> Any:
        """The payload's dtype. A FREE tensor raises RuntimeError."""
        return self._backend.dtype(self._tensor().dtype)

    def reset_payload(self, payload: Any) -> Self:
        """Replace the payload, with no copy. FREE becomes HOLD, and other states stay."""
        self._core.reset_payload(payloads.borrow(payload, self._backend))
        return self

    def copy_payload_(self, values: Any) -> Self:
        """Overwrite the payload, in row-major order, with as many values of any shape."""
        self._core.copy_payload(self._backend.numbers(values))
        return self

    def relay(self, taker: StatefulTensor) -> None:
        """Hand the payload, uncopied, to a FREE tensor, which becomes HOLD."""
        if not isinstance(taker, StatefulTensor):
            raise TypeError(f"expected a StatefulTensor, not {type(taker).__name__}")
        self._core.relay(taker._core)

    def move_(self, device: Device) -> Self:
        """Move the payload to `device`, keeping the state. "cpu" is the ledger's slow tier."""
        name = device_name(device)
        if (borrowed := self._core.borrowed()) and self._tensor().device != name:
            payloads.check_unreachable(borrowed, self.ledger._core)
        self._core.move(name)
        return self

    def move_into_(self, target: Any) -> None:
        """Copy into an array or stateful tensor of the same shape, and become FREE."""
        if target is self:
            raise ValueError("a tensor cannot be moved into itself")
        if isinstance(target, StatefulTensor):
            self._core.move_into(target._tensor())
        elif is_array(target):
            self._core.move_into(self._backend.numbers(target))
            bump_versions(target)
        else:
            raise TypeError(f"expected an array or a StatefulTensor, not {type(target).__name__}")

    def clone(self, device: Device = None) -> Any:
        """A copy of the payload as a plain array, on `device` or the payload's own."""
        where = None if device is None else place_on(device_name(device))
        return self._backend.to_leaf(self._tensor().clone(where))
