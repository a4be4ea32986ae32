"""Whole dicts between MPI ranks. Nothing here loads MPI until a communicator is made."""

from __future__ import annotations

import atexit
import contextlib
import functools
import time
import weakref
from collections.abc import Callable
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    Concatenate,
    Literal,
    NamedTuple,
    ParamSpec,
    TypeVar,
)

from pytdict import _core
from pytdict._backend.arrays import NUMPY, Backend
from pytdict._base.choices import number_of
from pytdict._base.closeable import Closeable
from pytdict._device.places import Device, device_name, place_on
from pytdict._distributed.library import attribute_key, extension, fortran_handle
from pytdict._interop import convert
from pytdict._ipc.board import Board
from pytdict._replay.buffer import ReplayBuffer
from pytdict._stored_names import keep_stored_name

if TYPE_CHECKING:
    from pytdict import _mpi

Reduction = Literal["sum", "mean", "min", "max"]
_REDUCTIONS = ("sum", "mean", "min", "max")  # by their values in C
_EXIT_SECONDS = 2
_P = ParamSpec("_P")
_T = TypeVar("_T")


@keep_stored_name
class Envelope(NamedTuple):
    """The `rank` that a dict came from or went to, and the message's `tag`."""

    rank: int
    tag: int


class Request:
    """A transfer that isend() or irecv_() has started.

    It makes progress during any call with its communicator. Leave the dict's values alone until it
    is complete. Dropping a receive that no send has met cancels it.
    """

    def __init__(
        self, comm: Communicator, core: _mpi.Request, refusal: Exception | None = None
    ) -> None:
        self._comm = comm  # so that it is among those closed at exit
        self._core, self._refusal = core, refusal
        self._on_arrival: Callable[[], None] | None = None

    def wait(self, timeout: float | None = None) -> Envelope:
        """Wait until it is complete, and raise if it failed. A timeout does not cancel it."""
        try:
            envelope = Envelope(*self._core.wait(timeout))
        except ValueError:
            if self._refusal is None:
                raise
            raise self._refusal from None
        on_arrival, self._on_arrival = self._on_arrival, None
        if on_arrival:
            on_arrival()
        return envelope

    def test(self) -> bool:
        """Whether it is complete, without waiting. It raises if the transfer failed."""
        with contextlib.suppress(TimeoutError):
            self.wait(0)
            return True
        return False


def collective(
    call: Callable[Concatenate[Communicator, _P], _T],
) -> Callable[Concatenate[Communicator, _P], _T]:
    """If `call` raises before it reaches the library, the other ranks get an error too."""

    @functools.wraps(call)
    def guarded(self: Communicator, /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        calls = self._core.calls()
        try:
            return call(self, *args, **kwargs)
        except Exception:
            if self._core.calls() == calls:
                # All collectives begin with the same exchange, so this one can answer any.
                with contextlib.suppress(Exception):
                    self._core.all_reduce_(None, 0)
            raise

    return guarded


def _checked(value: Any, kind: type[_T], name: str) -> _T:
    if not isinstance(value, kind):
        raise TypeError(f"{name} is a {kind.__name__}, not {type(value).__name__}")
    return value


def _place(device: Device) -> _core.Place:
    return place_on(device_name(device))


def _sender(source: int | None, tag: int | None) -> tuple[int, int]:
    return (
        extension().ANY_SOURCE if source is None else source,
        extension().ANY_TAG if tag is None else tag,
    )


class Communicator(Closeable):
    """Moves whole dicts between the ranks of `comm`, an mpi4py intra-communicator.

    All the ranks make it together. Methods with a trailing underscore write to a dict that has the
    right keys and shapes, and the others make a new one. Arguments that only the root needs are
    ignored on other ranks. If a collective call fails on one rank, it raises on all. One thread at
    a time may use it.

    >>> from mpi4py import MPI
    >>> with Communicator(MPI.COMM_WORLD) as comm:
    ...     comm.all_reduce({"loss": np.array([0.5])}, "mean")["loss"]
    array([0.5])
    """

    _backend: ClassVar[Backend] = NUMPY
    _rank: int
    _size: int

    def __init__(self, comm: Any) -> None:
        handle = fortran_handle(comm)
        self._core: _mpi.Communicator = extension().Communicator(handle)
        self._rank, self._size = self._core.position()
        _open.add(self)

    @property
    def rank(self) -> int:
        """This process's rank, from 0."""
        return self._rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._size

    def close(self) -> None:
        """Free it. This never waits, so a transfer that is under way may not arrive."""
        self._core.close()

    def _source(self, td: Any) -> Any:
        return convert.source(td, self._backend)

    def _rows(self, rows: Any) -> Any:
        td = self._source(rows)
        return td.auto_batch_size_(1) if isinstance(rows, dict) else td

    def _room_for_all(self, part: Any) -> Any:
        return part.expand(self._size, *part._shape).clone()

    # From one rank to another

    def _start(
        self, start: Callable[..., _mpi.Request], prepare: Callable[[], Any], rank: int, tag: int
    ) -> Request:
        """Without a dict the transfer still takes place, so that the other rank hears of that."""
        try:
            td = prepare()
        except Exception as refusal:
            return Request(self, start(None, rank, tag), refusal)
        return Request(self, start(td, rank, tag))

    def isend(self, td: Any, dest: int, tag: int = 0) -> Request:
        """Start send(). Only a bad rank or tag raises here, and other errors come from wait()."""
        return self._start(
            self._core.start_send, lambda: convert.lasting_source(td, self._backend), dest, tag
        )

    def irecv_(self, td: Any, source: int | None = None, tag: int | None = None) -> Request:
        """Start recv_(). Errors come as for isend()."""
        target = functools.cache(lambda: convert.target(td, to_keep=True))
        request = self._start(self._core.start_receive, target, *_sender(source, tag))
        request._on_arrival = lambda: convert.after_write(td, target())
        return request

    def send(self, td: Any, dest: int, tag: int = 0) -> None:
        """Send `td` to rank `dest`, and wait until it has been received.

        Ranks that swap dicts would wait for each other, so they start with isend() or irecv_().
        """
        self.isend(td, dest, tag).wait()

    def recv_(self, td: Any, source: int | None = None, tag: int | None = None) -> Envelope:
        """Receive into `td`. None stands for any source, or any tag."""
        return self.irecv_(td, source, tag).wait()

    def recv(
        self, source: int | None = None, tag: int | None = None, *, device: Device = "cpu"
    ) -> tuple[Any, Envelope]:
        """Receive a new dict on `device`, and return it with its Envelope. See recv_()."""
        sender = _sender(source, tag)
        try:
            where = _place(device)
        except Exception as refusal:
            Request(self, self._core.start_receive(None, *sender), refusal).wait()
            raise
        td, *envelope = self._core.receive(*sender, where)
        return convert.for_caller(td, self._backend), Envelope(*envelope)

    # Collectives. Batch dim 0 of a whole has a row for each rank, which matches a part.

    @collective
    def broadcast(self, td: Any = None, root: int = 0, *, device: Device = "cpu") -> Any:
        """Give every rank a copy of the root's `td`, on `device`."""
        given = self._source(td) if root == self._rank else None
        return convert.for_caller(self._core.broadcast(given, root, _place(device)), self._backend)

    @collective
    def broadcast_(self, td: Any, root: int = 0) -> Any:
        """Copy the root's `td` into every other rank's `td`, and return that."""
        if root == self._rank:
            self._core.broadcast_(self._source(td), root)
        else:
            with convert.writing(td) as target:
                self._core.broadcast_(target, root)
        return td

    @collective
    def scatter(self, whole: Any = None, root: int = 0, *, device: Device = "cpu") -> Any:
        """Give rank i a copy of row i of the root's `whole`, on `device`."""
        given = self._rows(whole) if root == self._rank else None
        return convert.for_caller(self._core.scatter(given, root, _place(device)), self._backend)

    @collective
    def scatter_(self, part: Any, whole: Any = None, root: int = 0) -> Any:
        """Copy row i of the root's `whole` into rank i's `part`, and return that."""
        with convert.writing(part) as target:
            self._core.scatter_(target, self._rows(whole) if root == self._rank else None, root)
        return part

    @collective
    def gather(self, part: Any, root: int = 0) -> Any:
        """Stack every rank's `part` on the root. The other ranks get None."""
        part = self._source(part)
        whole = self.gather_(self._room_for_all(part) if root == self._rank else None, part, root)
        return None if whole is None else convert.for_caller(whole, self._backend)

    @collective
    def gather_(self, whole: Any, part: Any, root: int = 0) -> Any:
        """Copy rank i's `part` into row i of the root's `whole`, and return `whole`."""
        with convert.writing(whole) if root == self._rank else contextlib.nullcontext() as target:
            self._core.gather_(target, self._source(part), root)
        return whole

    @collective
    def all_gather(self, part: Any) -> Any:
        """Stack every rank's `part`, on every rank."""
        part = self._source(part)
        return convert.for_caller(self.all_gather_(self._room_for_all(part), part), self._backend)

    @collective
    def all_gather_(self, whole: Any, part: Any) -> Any:
        """Copy rank i's `part` into row i of every rank's `whole`, and return that."""
        with convert.writing(whole) as target:
            self._core.all_gather_(target, self._source(part))
        return whole

    @collective
    def all_reduce(self, td: Any, op: Reduction = "sum") -> Any:
        """A dict of each leaf's "sum", "mean", "min" or "max" over all ranks.

        Every rank gets the same bits.
        """
        return convert.for_caller(self.all_reduce_(self._source(td).clone(), op), self._backend)

    @collective
    def all_reduce_(self, td: Any, op: Reduction = "sum") -> Any:
        """all_reduce(), with the result written to `td`."""
        number = number_of("op", op, _REDUCTIONS)
        with convert.writing(td) as target:
            self._core.all_reduce_(target, number)
        return td

    @collective
    def publish(self, board: Board, td: Any = None, root: int = 0) -> None:
        """Make the root's `td` the next version on every rank's own `board`."""
        _checked(board, Board, "board")
        given = board._as_version(td) if root == self._rank else None
        self._core.publish(board._core, given, root)

    @collective
    def extend(
        self, buffer: ReplayBuffer | None, rows: Any, root: int = 0, *, timeout: float | None = None
    ) -> None:
        """Add every rank's `rows` to the root's `buffer`, in the order of the ranks.

        The root's own rows may be None.
        """
        is_root = root == self._rank
        replay = _checked(buffer, ReplayBuffer, "buffer")._core if is_root else None
        given = None if is_root and rows is None else self._rows(rows)
        self._core.extend(replay, given, root, timeout)


def communicator_for(comm: Any) -> Communicator:
    """`comm` if it is a Communicator, or else one cached on it. The first use is collective."""
    if isinstance(comm, Communicator):
        return comm
    fortran_handle(comm)
    kept: Communicator | None = comm.Get_attr(attribute_key())
    if kept is None:
        kept = Communicator(comm)
        comm.Set_attr(attribute_key(), kept)
    return kept


_open: weakref.WeakSet[Communicator] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """mpi4py is about to finalise MPI, and a daemon thread must not be waiting in it then."""
    deadline = time.monotonic() + _EXIT_SECONDS
    while not all([each._core.close() for each in _open]) and time.monotonic() < deadline:
        time.sleep(0.001)
