"""Decides when a hub's status is worth a write. Pure: the caller gives the time."""

from __future__ import annotations

import math
import re

from msgspec.structs import replace

from poolapi.fleet import REFRESH_SECONDS, HubStatus, Summary

SETTLE_SECONDS = 5.0
"""How long news must have lasted, so that a passing problem or an election is not reported."""
DETAIL_SECONDS = 1200.0
COSTLY_BYTES = 50_000_000


class TokenBucket:
    """Allows a burst, and then one use in each `seconds`."""

    def __init__(self, burst: int, seconds: float) -> None:
        self._reach, self._seconds, self._full_at = (burst - 1) * seconds, seconds, -math.inf

    def allows(self, now: float) -> bool:
        return self._full_at - now <= self._reach

    def take(self, now: float) -> None:
        self._full_at = max(self._full_at, now) + self._seconds


def _details(status: HubStatus) -> HubStatus:
    return replace(status, link_bytes=None, summary=Summary(), reported_at=None, conditions=())


def _news(status: HubStatus) -> object:
    """What an operator should see at once. A problem in which only a number has changed is the same problem."""
    texts = [re.sub(r"[0-9]+", "", each) for each in (*status.problems, *(it.message for it in status.failed_checks))]
    return replace(_details(status), problems=(), failed_checks=(), certificates={}), texts


class ReportPace:
    """News is written within seconds, but a hub that flaps gets one write in two minutes. All else can wait."""

    def __init__(self, jitter: float) -> None:
        """`jitter` is from 0 to 1, and keeps the hubs of a fleet that started together from writing together."""
        self._refresh_seconds = REFRESH_SECONDS * (1 - jitter / 4)
        self._writes = TokenBucket(20, 120)
        self._written: HubStatus | None = None
        self._written_at = -math.inf
        self._news_since: float | None = None

    def forget(self) -> None:
        """Call it when the Hub may no longer hold what was last written."""
        self._written = None

    def is_due(self, status: HubStatus, now: float) -> bool:
        written, age = self._written, now - self._written_at
        if written and written.settings != status.settings:
            return True  # the rest of the pool waits for it
        if not written or _news(written) != _news(status):
            self._news_since = now if self._news_since is None else self._news_since
            return now - self._news_since >= SETTLE_SECONDS and self._writes.allows(now)
        self._news_since = None
        before, after = (each.link_bytes.this_month if each.link_bytes else 0 for each in (written, status))
        has_details = _details(written) != _details(status) or after - before >= COSTLY_BYTES
        return age >= (DETAIL_SECONDS if has_details else self._refresh_seconds)

    def wrote(self, status: HubStatus, now: float) -> None:
        self._written, self._written_at, self._news_since = status, now, None
        self._writes.take(now)
