"""Holds the members' pod reports. They are in memory only: hubs send them again, and flash storage is spared.

Every member gets an update every two seconds, so one with nothing new must not cost more in a larger pool.
"""

from __future__ import annotations

import re
import secrets
from collections import OrderedDict
from itertools import takewhile

from coordinator.server.replica import Replica
from kubewire.runtime.tasks import Signal, now
from poolapi.pod_reports import POLL_SECONDS, PodReport, PodReportUpdate

_LAPSE_SECONDS = 3 * POLL_SECONDS
_TAG = re.compile(r"([0-9a-f]+)-([0-9]{1,18})(?:-([0-9]{1,18}))?")


class PodReportTable:
    """Keeps each node's latest pod report, and makes the updates for hubs' streams and long polls.

    A report is dropped when its hub stops beating or polling.
    """

    def __init__(self, replica: Replica) -> None:
        self._replica, self._id = replica, secrets.token_hex(8)
        self._posted: dict[str, tuple[int, PodReport]] = {}
        """By node: its report's serial number and the report. The latest comes last."""
        self._heard_at: OrderedDict[str, float] = OrderedDict()
        self.serial, self._closed = 0, False
        self.changed = Signal()
        self._members: tuple[str, ...] = ()
        self._members_as_of = -1
        self._names_serial = 0
        """Rises when a member or a report comes or goes."""

    def close(self) -> None:
        self._closed = True
        self.changed.notify()

    def post(self, node: str, statement: PodReport) -> None:
        self.serial += 1
        self._names_serial += self._posted.pop(node, None) is None
        self._posted[node] = (self.serial, statement)
        self.hear(node)
        self.changed.notify()

    async def news(self, node: str, after: str, wait: float) -> PodReportUpdate:
        """Returns `update`, as soon as that has a report or when `wait` has passed."""
        self.hear(node)
        seen, _ = self._parse(after)
        await self.changed.until(lambda: self._closed or self.serial > seen, min(wait, POLL_SECONDS))
        return self.update(after)

    def _parse(self, tag: str) -> tuple[int, str | None]:
        given = _TAG.fullmatch(tag)
        return (int(given[2]), given[3]) if given and given[1] == self._id else (-1, None)

    def update(self, after: str) -> PodReportUpdate:
        """Returns the reports made since the tag `after`."""
        seen, names_seen = self._parse(after)
        self._take_stock()
        latest = takewhile(lambda each: each[1][0] > seen, reversed(self._posted.items()))
        later, tag = {name: statement for name, (_, statement) in latest}, f"{self._id}-{self.serial}"
        if names_seen == str(self._names_serial):
            return PodReportUpdate(tag, (), (), later, f"{tag}-{names_seen}", same_names=True)
        return PodReportUpdate(tag, self._members, tuple(self._posted), later, f"{tag}-{self._names_serial}")

    def hear(self, node: str) -> None:
        if node in self._posted:
            self._heard_at[node] = now()
            self._heard_at.move_to_end(node)

    def _take_stock(self) -> None:
        # Drop the report of a hub that has fallen silent: it has died, or has moved to another coordinator.
        while self._heard_at and now() - next(iter(self._heard_at.values())) >= _LAPSE_SECONDS:
            del self._posted[self._heard_at.popitem(last=False)[0]]
            self._names_serial += 1
        if self._members_as_of != self._replica.revision:
            members, self._members_as_of = tuple(self._replica.members), self._replica.revision
            self._names_serial += members != self._members
            self._members = members
