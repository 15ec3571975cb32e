"""Counts one kind of a resource's readers, and says for how long after the last one its mirror is worth keeping."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from kubewire import limits
from kubewire.mirror import Mirror

_LEAST_SECONDS = 30.0  # a client that restarts is back within that
_LEAST_BYTES, _MOST_BYTES = 256 * limits.KIB, limits.HISTORY // 4
_GZIP_RATIO = 10  # a list is gzipped, and events are not


@dataclass(slots=True)
class Demand:
    """The reads that are under way, and the last one that has ended."""

    open: int = 0
    ended_at: float = float("-inf")
    version: int = 0
    """The mirror's version at that time."""
    polled_at: float = float("-inf")
    """When the mirror was last stopped early, or a list has come since."""

    def lasts(self, now: float, longest: float, mirrors: Iterable[Mirror]) -> bool:
        """Whether the mirror is still wanted.

        That ends early once its events have cost what a new list would, so that one list of a busy resource does not
        cost half an hour of its events.
        """
        idle = now - self.ended_at
        if not self.open and _LEAST_SECONDS < idle < longest and any(map(self._has_cost_a_list, mirrors)):
            self.ended_at, self.polled_at = float("-inf"), now
        return bool(self.open) or now - self.ended_at < longest

    def is_polled(self, now: float, longest: float) -> bool:
        """Notes a list. Once a mirror has not been worth its events, it is not worth them for the next list either."""
        if is_recent := not self.open and now - self.polled_at < longest:
            self.polled_at = now
        return is_recent

    def _has_cost_a_list(self, mirror: Mirror) -> bool:
        spent = sum(each.size for each in mirror.events_after(max(self.version, mirror.floor), _MOST_BYTES))
        if spent < _LEAST_BYTES:
            return False
        return spent >= min(sum(len(each.raw) for each in mirror.snapshot().entries()) / _GZIP_RATIO, _MOST_BYTES)
