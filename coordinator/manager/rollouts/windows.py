"""A Pool's time window, by the clocks on the wall in its own time zone. No I/O but for the zone's data."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from zoneinfo import ZoneInfo

from kubewire.client.rest import Object

DAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
_MINUTES_AHEAD = 15


@dataclass(frozen=True, slots=True)
class Window:
    """Opens at `start` on each of `days`. If `end` is not later than that, it closes on the next day."""

    zone: ZoneInfo
    start: str
    end: str
    days: tuple[str, ...] = DAYS

    @classmethod
    def of(cls, written: Object) -> Window:
        """Raises ValueError."""
        name, days = written.get("timeZone", ""), tuple(written.get("days") or DAYS)
        try:
            zone = ZoneInfo(name)
        except (KeyError, ValueError, OSError):
            raise ValueError(f"timeZone {name!r} is not a time zone such as Europe/Berlin") from None
        for key in ("start", "end"):
            if not re.fullmatch(r"([01][0-9]|2[0-3]):[0-5][0-9]", written.get(key, "")):
                raise ValueError(f"{key} {written.get(key, '')!r} is not a time such as 02:30")
        if wrong := [each for each in days if each not in DAYS]:
            raise ValueError(f"the day {wrong[0]!r} is not one of {', '.join(DAYS)}")
        return cls(zone, written["start"], written["end"], days)

    def is_open(self, now: float) -> bool:
        local = datetime.fromtimestamp(now, self.zone)
        time, today, yesterday = f"{local:%H:%M}", DAYS[local.weekday()], DAYS[local.weekday() - 1]
        if self.start < self.end:
            return today in self.days and self.start <= time < self.end
        return (today in self.days and time >= self.start) or (yesterday in self.days and time < self.end)

    def opens_at(self, now: float) -> float:
        """Returns when it opens, if that is within a quarter of an hour, and otherwise infinity."""
        return _opens_at(self, int(now // 60))

    def __str__(self) -> str:
        days = "" if self.days == DAYS else f"{','.join(self.days)} "
        return f"{days}{self.start}-{self.end} {self.zone.key}"


@lru_cache(maxsize=256)
def _opens_at(window: Window, minute: int) -> float:
    """Tries each minute, since the time of `start` may be skipped or repeated when the clocks change."""
    coming = (60.0 * (minute + ahead) for ahead in range(1, _MINUTES_AHEAD + 1))
    return next(filter(window.is_open, coming), math.inf)
