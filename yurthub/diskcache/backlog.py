"""A bound on the events that the cache holds in memory for a group of watches."""

from __future__ import annotations

from collections.abc import Callable

from kubewire.limits import MIB

LIMIT = 4 * MIB

Discard = Callable[[], None]
"""Frees a watch's events, and is also what the watch is known by."""


class Backlog:
    """The watch that has waited longest loses its events. The latest never does, since its client may be reading."""

    def __init__(self, limit: int = LIMIT) -> None:
        self._limit, self.size = limit, 0
        self._held: dict[Discard, int] = {}

    def hold(self, watch: Discard, size: int) -> None:
        """In place of what it held before."""
        self.release(watch)
        if not size:
            return
        while self.size > self._limit:
            oldest = next(iter(self._held))
            self.release(oldest)
            oldest()
        self._held[watch] = size
        self.size += size

    def release(self, watch: Discard) -> None:
        self.size -= self._held.pop(watch, 0)
