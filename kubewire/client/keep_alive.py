"""Chooses how long a connection may stay quiet before it is pinged. Pure: the caller gives the time."""

from __future__ import annotations

import math

_REMEMBERED_SECONDS = 86400.0


class KeepAlive:
    """Pings more often where something on the path drops idle connections sooner than usual.

    One loss may be chance. Two, with no idle period survived between them, halve the interval. After a day the usual
    interval is tried again with the next connection.
    """

    def __init__(self, usual: float, shortest: float) -> None:
        self.seconds = self._usual = usual
        self._shortest, self._suspects, self._shortened_at = shortest, False, -math.inf

    def note_end(self, at: float, *, lost_after: float, survived_idling: bool) -> None:
        """`lost_after` is how long the connection had been idle, or 0 if its end has some other explanation."""
        if at > self._shortened_at + _REMEMBERED_SECONDS:
            self.seconds = self._usual
        suspected, self._suspects = self._suspects and not survived_idling, lost_after > self._shortest
        if suspected and self._suspects:
            self.seconds = max(self._shortest, min(self.seconds, lost_after) / 2)
            self._suspects, self._shortened_at = False, at
