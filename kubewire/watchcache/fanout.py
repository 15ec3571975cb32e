"""Sends a mirror's new events to the watches that have caught up, without waking their tasks.

The events are selected and encoded once for all watches that ask the same. Anything less ordinary, such as a client
that has stopped reading, an expiry or a correction, is left to the watch's own task.
"""

from __future__ import annotations

import asyncio
from collections.abc import Hashable
from typing import NamedTuple, Protocol

from kubewire.runtime.tasks import Signal


class EventBatch(NamedTuple):
    """The encoded events that move a watch from one version to a later one."""

    cursor: int
    """The version that the watch is at after this batch."""
    last_sent: int
    """The version of the last event in `data`, or 0."""
    size: int
    """The size of the events in bytes, without any HTTP chunk framing that `data` has."""
    data: bytes


class Watcher(Protocol):
    """What `Fanout` needs of a watch. `CacheWatcher` implements it."""

    def keep_up(self, steps: dict[Hashable, EventBatch]) -> bool:
        """Writes the new events to the client. Returns False if the watch's own task must wake and do more.

        `steps` holds the batches that other watches have just encoded: the watch reuses one, or adds its own.
        """


class Fanout:
    """Holds a mirror's idle watches, and has each write its new events when the mirror changes."""

    def __init__(self) -> None:
        self._waiting: dict[Watcher, Signal] = {}
        self._scheduled = False

    async def wait(self, watcher: Watcher, timeout: float) -> None:
        woken = self._waiting[watcher] = Signal()
        try:
            await woken.wait(timeout)
        finally:
            del self._waiting[watcher]

    def notify(self) -> None:
        # On the loop's next turn, so that events which arrived together leave together.
        if self._waiting and not self._scheduled:
            self._scheduled = True
            asyncio.get_running_loop().call_soon(self._send)

    def _send(self) -> None:
        self._scheduled = False
        steps: dict[Hashable, EventBatch] = {}
        for watcher, woken in self._waiting.items():
            try:
                kept_up = watcher.keep_up(steps)
            except Exception:  # its task will meet the same error, and there it ends this watch alone
                kept_up = False
            if not kept_up:
                woken.notify()
