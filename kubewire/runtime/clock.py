"""What time it is, on a machine whose clock may say 1970 or next month."""

from __future__ import annotations

import time
from collections.abc import Callable
from datetime import UTC, datetime


def uptime() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)  # also counts a suspension


def rfc3339(moment: float) -> str:
    return f"{datetime.fromtimestamp(moment, UTC):%Y-%m-%dT%H:%M:%SZ}"


class Clock:
    """Tells the time of day without trusting the machine's clock.

    Once `set` has given it the cloud's time, it counts on from that. Until then it uses the later of the machine's
    clock and a time known to have been reached. So a clock that is behind revives no expired certificate, and one that
    is ahead leaves no trace once it is set right.
    """

    def __init__(self, wall: Callable[[], float] = time.time, uptime: Callable[[], float] = uptime) -> None:
        self._wall, self._uptime = wall, uptime
        self._booted: float | None = None
        """The earliest that the machine can have started."""
        self.is_set = False

    def set(self, moment: float) -> None:
        self._booted, self.is_set = moment - self._uptime(), True

    def has_reached(self, moment: float) -> None:
        """Records that it is at least this late. It has no effect once the clock has been `set`."""
        if not self.is_set and moment > self.reached:
            self._booted = moment - self._uptime()

    @property
    def reached(self) -> float:
        """The latest time known to have been reached, or 0 if none is. It does not depend on the machine's clock."""
        return 0 if self._booted is None else self._booted + self._uptime()

    def now(self) -> float:
        return self.reached if self.is_set else max(self.reached, self._wall())


CLOCK = Clock()
"""This process's clock, against which the certificates of the servers that it dials are checked."""
