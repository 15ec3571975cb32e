"""Long work that has no `await`, done in slices so that requests are served between them."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Iterator

from kubewire.errors import unavailable
from kubewire.runtime.logs import log
from kubewire.runtime.tasks import Signal, TaskOwner

Steps = Iterator[None]
"""A computation written as a generator, which yields wherever it may be interrupted."""

# A request takes several turns of the loop, and waits for a slice in each.
_SLICE_SECONDS = 0.002


class SlicedJob:
    """Runs a recurring computation in short slices, one run at a time, to keep something up to date.

    A run that has begun is never abandoned, so each one ends however often another is asked for.
    """

    def __init__(self, tasks: TaskOwner) -> None:
        self._tasks = tasks
        self._work: Steps | None = None
        self._next: Callable[[], Steps] | None = None
        self._asked = self._begun = self._finished = 0
        self._failed = False
        self._ended = Signal()

    def ask(self, plan: Callable[[], Steps]) -> None:
        """Asks for a run, in place of any that has not begun. Short work is done by the time this returns."""
        self._next, self._asked = plan, self._asked + 1
        if self._work is None and self._slice():
            self._tasks.spawn(self._finish())

    async def done(self) -> None:
        """Waits for the runs that have been asked for so far. Raises an ApiError if the last one failed."""
        asked = self._asked
        await self._ended.until(lambda: self._finished >= asked)
        if self._failed:
            raise unavailable("the hub could not prepare this answer; its log says why")

    async def _finish(self) -> None:
        while self._slice():
            await asyncio.sleep(0)

    def _slice(self) -> bool:
        """Works for one slice, and returns whether any work is left."""
        until = time.monotonic() + _SLICE_SECONDS
        while self._work or self._next:
            try:
                if self._work is None and (plan := self._next):
                    self._next, self._begun = None, self._asked
                    self._work = plan()
                if any(time.monotonic() >= until for _ in self._work or ()):
                    return True
                self._failed = False
            except Exception:
                log.exception("a background task failed")
                self._failed = True
            self._work, self._finished = None, self._begun
            self._ended.notify()
        return False
