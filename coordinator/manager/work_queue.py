"""A queue of the keys that a controller has to look at."""

from __future__ import annotations

import asyncio
from collections import OrderedDict
from collections.abc import Iterable

from kubewire.runtime.tasks import Signal


class WorkQueue:
    """Holds each key once, and never gives one key to two workers at a time, like client-go's `workqueue`."""

    def __init__(self) -> None:
        self._waiting: OrderedDict[str, None] = OrderedDict()
        self._taken: set[str] = set()
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self.changed = Signal()

    def add(self, key: str) -> None:
        """Queues the key, unless it is empty. One that is being worked on is handed out again when that is `done`."""
        if key and key not in self._waiting:
            self._waiting[key] = None
            self.changed.notify()

    def add_after(self, key: str, seconds: float) -> None:
        """Queues the key later, unless it is taken before then."""
        self._cancel_timer(key)
        self._timers[key] = asyncio.get_running_loop().call_later(max(seconds, 0.001), self.add, key)

    def replace(self, keys: Iterable[str]) -> None:
        self._waiting = OrderedDict.fromkeys(filter(None, keys))
        self.changed.notify()

    def peek(self) -> str:
        """Returns the key that has waited longest and that no worker has, or an empty string."""
        return next((key for key in self._waiting if key not in self._taken), "")

    def take(self) -> str:
        if key := self.peek():
            del self._waiting[key]
            self._taken.add(key)
            self._cancel_timer(key)
        return key

    def done(self, key: str) -> None:
        self._taken.discard(key)
        if key in self._waiting:
            self.changed.notify()

    def _cancel_timer(self, key: str) -> None:
        if timer := self._timers.pop(key, None):
            timer.cancel()
