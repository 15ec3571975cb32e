"""What time it is by the members' word. A coordinator never hears the cloud, and its own clock may say 1970."""

from __future__ import annotations

import time
from collections.abc import Callable

from kubewire.runtime.clock import uptime

_WITNESSES = 2


class PoolTime:
    """The latest time that two members know to have been reached, so that one who is wrong harms only itself.

    Members tell it with every call, so only the latest words are kept: two, and one more in case a caller takes
    its own back.
    """

    def __init__(self, wall: Callable[[], float] = time.time, since_boot: Callable[[], float] = uptime) -> None:
        self._wall, self._uptime = wall, since_boot
        self._booted: dict[str, float] = {}
        """When this machine started, by each witness."""

    def now_for(self, node: str, told: int | None) -> float:
        """By which that caller's certificate is judged. A lone member is believed until a second tells a time."""
        booted = sorted(self._with(node, told).values())[-_WITNESSES:]
        return max(self._wall(), told or 0, booted[0] + self._uptime() if booted else 0)

    def hear(self, node: str, told: int | None) -> None:
        """From a member that has been admitted. It takes back what that member told before."""
        self._booted = self._with(node, told)

    def _with(self, node: str, told: int | None) -> dict[str, float]:
        if told is None:
            return self._booted
        booted = self._booted | {node: told - self._uptime()}
        return dict(sorted(booted.items(), key=lambda each: each[1])[-_WITNESSES - 1 :])
