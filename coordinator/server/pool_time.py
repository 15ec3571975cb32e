"""The time of day as the members report it. A coordinator never talks to the cloud, and its clock may say 1970."""

from __future__ import annotations

import time
from collections.abc import Callable

from kubewire.runtime.clock import uptime

_WITNESSES = 2


class PoolTime:
    """Tracks the latest time that two members know to have been reached, so that one that is wrong harms only itself.

    Members send a time with every call, so only the highest three are kept: two, and one more in case a caller lowers
    its own.
    """

    def __init__(self, wall: Callable[[], float] = time.time, since_boot: Callable[[], float] = uptime) -> None:
        self._wall, self._uptime = wall, since_boot
        self._booted: dict[str, float] = {}
        """When this machine started, according to the time that each of those members sent."""

    def now_for(self, node: str, told: int | None) -> float:
        """Returns the time against which this caller's certificate is checked, given the time that it sent.

        A lone member is believed until a second one sends a time.
        """
        booted = sorted(self._with(node, told).values())[-_WITNESSES:]
        return max(self._wall(), told or 0, booted[0] + self._uptime() if booted else 0)

    def hear(self, node: str, told: int | None) -> None:
        """Records the time that an admitted member sent, in place of that member's previous one."""
        self._booted = self._with(node, told)

    def _with(self, node: str, told: int | None) -> dict[str, float]:
        if told is None:
            return self._booted
        booted = self._booted | {node: told - self._uptime()}
        return dict(sorted(booted.items(), key=lambda each: each[1])[-_WITNESSES - 1 :])
