"""Sending a mirror's new events to the watches that had all the earlier ones, without waking their tasks.

The events are selected and encoded once for all watches that ask the same. Anything less ordinary, such as a client
that has stopped reading, an expiry or a correction, is left to the watch's own task.
"""

from __future__ import annotations

import asyncio
from collections.abc import Hashable
from typing import NamedTuple, Protocol

from kubewire.runtime.tasks import Signal


class EventBatch(NamedTuple):
    """What takes a watch from one version to a later one."""

    cursor: int
    told: int
    """The version of the last event in `data`, or 0."""
    size: int
    """Of the events alone, if `data` has been framed."""
    data: bytes


class Watcher(Protocol):
    def keep_up(self, steps: dict[Hashable, EventBatch]) -> bool:
        """Sends what is new, taking it from `steps` or leaving it there. False if its task has more to do."""


class Fanout:
    def __init__(self) -> None:
        self._waiting: dict[Watcher, Signal] = {}
        self._scheduled = False

    async def wait(self, follower: Watcher, timeout: float) -> None:
        woken = self._waiting[follower] = Signal()
        try:
            await woken.wait(timeout)
        finally:
            del self._waiting[follower]

    def notify(self) -> None:
        # On the loop's next turn, so that events which arrived together leave together.
        if self._waiting and not self._scheduled:
            self._scheduled = True
            asyncio.get_running_loop().call_soon(self._send)

    def _send(self) -> None:
        self._scheduled = False
        steps: dict[Hashable, EventBatch] = {}
        for follower, woken in self._waiting.items():
            try:
                kept_up = follower.keep_up(steps)
            except Exception:  # its task will meet the same error, and there it ends this watch alone
                kept_up = False
            if not kept_up:
                woken.notify()
