"""Walking a data set in shuffled batches, which forked workers fetch ahead."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from pytdict import _core, _handles
from pytdict._closing import Closing
from pytdict._from_torch import note_write
from pytdict._leaves import Leaves
from pytdict._task import Task, flush_output


def _check_same_dtypes(batch: Any, result: Any) -> None:
    """Converting back would turn `pixels / 255` into zeros."""
    for key in result._leaf_keys():
        had, has = batch._describe(key)[1], result._describe(key)[1]
        if had and "float" in has and "float" not in had:
            raise TypeError(f"key {key!r}: a transform cannot turn {had} into {has}")


class Loader(Closing):
    """Each iteration gives the rest of the present epoch, in an order that follows from the seed.

    `transform(batch)` runs in a worker, and changes the batch's values or returns new ones.
    Without `copy` a batch is a view whose values last only until the next one is asked for.
    """

    _leaves: ClassVar[Leaves] = Leaves()

    def __init__(
        self,
        data: Any,
        batch_size: int,
        *,
        shuffle: bool = True,
        drop_last: bool = False,
        workers: int = 1,
        prefetch: int | None = None,
        seed: int = 0,
        transform: Callable[[Any], Any] | None = None,
        copy: bool = True,
        timeout: float | None = None,
    ) -> None:
        leaves = self._gives = _handles.leaves_of(data, self._leaves)

        def run(task: Task) -> None:
            (batch,) = task._dicts()
            # Unlocked, so that `batch[key] = value` works. Entries left as they are cost no copy.
            given = leaves.to_dict(batch.copy())
            changed = transform(given) if transform else None
            result = _handles.source(given if changed is None else changed, leaves)
            _check_same_dtypes(batch, result)
            batch.update_at_(result, ())

        if not _handles.is_tensordict(data):
            raise TypeError(f"expected a tensordict, not {type(data).__name__}")
        # Only the workers read it, and they are forked before this returns.
        rows = _handles.source(data, leaves)
        flags = (not shuffle) * _core.NO_SHUFFLE | drop_last * _core.DROP_LAST
        options = (batch_size, workers, prefetch or 0, flags, operator.index(seed), timeout)
        flush_output()
        task = Task(run, None, None, leaves)
        self._core = _core.Loader(task, transform is not None, rows, *options)
        self._copy, self._timeout = copy, timeout
        self._was_placed = False  # by seek(), since the last iteration

    def __iter__(self) -> Iterator[Any]:
        epoch, position, length = self._core.tell()
        # A loop that took the last batch and asked for no more, as zip() may, finished its epoch.
        if position == length > 0 and not self._was_placed:
            self._core.seek(epoch + 1, 0)
        self._was_placed = False
        while (batch := self._core.next(self._timeout)) is not None:
            given = self._gives.to_dict(batch.clone() if self._copy else batch)
            lent = [] if self._copy else self._gives.versioned(given)
            try:
                yield given
            finally:
                note_write(*lent)  # the workers may fill it again from here on

    def __len__(self) -> int:
        """The batches in an epoch."""
        return self._core.tell()[2]

    def tell(self) -> tuple[int, int]:
        """The epoch and the batch that come next."""
        return self._core.tell()[:2]

    def seek(self, epoch: int, batch: int = 0) -> None:
        self._core.seek(epoch, batch)
        self._was_placed = True

    def close(self) -> None:
        self._core.close()
