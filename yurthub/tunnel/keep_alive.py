"""Chooses how often an idle tunnel is pinged. Pure: the caller gives the time."""

from __future__ import annotations

import math

USUAL_SECONDS = 150.0
"""Shorter than the idle timeouts of common NATs, load balancers and proxies, which begin at about three minutes."""
SHORTEST_SECONDS = 20.0
_REMEMBERED_SECONDS = 86400.0


class KeepAlive:
    """Pings more often where something on the path drops idle connections sooner than usual.

    One loss may be chance. Two, with no idle period survived between them, halve the interval. After a day the usual
    interval is tried again with the next connection.
    """

    def __init__(self) -> None:
        self.seconds = USUAL_SECONDS
        self._suspects, self._shortened_at = False, -math.inf

    def note_end(self, at: float, *, lost_after: float, survived_idling: bool) -> None:
        """`lost_after` is how long the connection had been idle, or 0 if its end has some other explanation."""
        if at > self._shortened_at + _REMEMBERED_SECONDS:
            self.seconds = USUAL_SECONDS
        suspected, self._suspects = self._suspects and not survived_idling, lost_after > SHORTEST_SECONDS
        if suspected and self._suspects:
            self.seconds = max(SHORTEST_SECONDS, min(self.seconds, lost_after) / 2)
            self._suspects, self._shortened_at = False, at
