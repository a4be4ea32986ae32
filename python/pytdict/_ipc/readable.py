"""Waiting for a descriptor in asyncio, from any number of tasks."""

from __future__ import annotations

import asyncio

# A loop has only one reader for each descriptor.
_waiters: dict[tuple[asyncio.AbstractEventLoop, int], list[asyncio.Future[None]]] = {}


def _wake(futures: list[asyncio.Future[None]]) -> None:
    """Wake the one that has waited longest. If the descriptor stays readable, the next follows."""
    if waiting := next((future for future in futures if not future.done()), None):
        waiting.set_result(None)


async def readable(fd: int) -> None:
    loop = asyncio.get_running_loop()
    if (futures := _waiters.get((loop, fd))) is None:
        futures = []
        loop.add_reader(fd, _wake, futures)
        _waiters[loop, fd] = futures
    futures.append(future := loop.create_future())
    try:
        await future
    finally:
        futures.remove(future)
        if not futures:
            del _waiters[loop, fd]
            loop.remove_reader(fd)
