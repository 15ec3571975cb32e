"""Bounds the memory of the watch events that have been received but not yet stored."""

from __future__ import annotations

from collections.abc import Callable

from kubewire.limits import MIB

LIMIT = 4 * MIB

Discard = Callable[[], None]
"""A callback that frees a watch's events. It also identifies the watch."""


class Backlog:
    """A byte budget that a group of watches share.

    Over the limit, the watch that has waited longest loses its events. The latest never does, since its client may be
    reading.
    """

    def __init__(self, limit: int = LIMIT) -> None:
        self._limit, self.size = limit, 0
        self._held: dict[Discard, int] = {}

    def hold(self, watch: Discard, size: int) -> None:
        """Records that the watch holds `size` bytes, in place of its earlier amount."""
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
