"""Awaits the engine's futures on an asyncio loop, with no thread in between."""

import asyncio
import itertools
import weakref
from collections.abc import Callable
from typing import TypeVar

from polyrail._native import Bell, Watch

T = TypeVar("T")


class _Waiters:
    """The tasks of one loop that wait for an engine. The loop's reader keeps this alive."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.bell = Bell()
        self.asleep: dict[int, asyncio.Future[None]] = {}
        loop.add_reader(self.bell.fileno(), self._wake)

    def _wake(self) -> None:
        for token in self.bell.take():
            future = self.asleep.get(token)
            if future is not None and not future.done():
                future.set_result(None)


_tokens = itertools.count()
_waiters: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Waiters] = weakref.WeakKeyDictionary()


async def outcome(watch: "Watch[T]", cancel: Callable[[], object] | None = None) -> T:
    """Waits for `watch`. If the task is cancelled, `cancel` runs to its end first."""
    loop = asyncio.get_running_loop()
    waiters = _waiters.get(loop) or _waiters.setdefault(loop, _Waiters(loop))
    token = next(_tokens)
    try:
        while (ready := watch.poll(waiters.bell, token)) is None:
            waiters.asleep[token] = woken = loop.create_future()
            await woken
        return ready[0]
    except asyncio.CancelledError:
        if cancel is not None:
            await asyncio.to_thread(cancel)
        raise
    finally:
        waiters.asleep.pop(token, None)
