"""Counts the link's bytes by day and by month, and keeps the last outages. Both outlive a restart."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any

import msgspec

from kubewire.client.dial import Traffic
from kubewire.runtime.clock import Clock, rfc3339
from kubewire.runtime.metrics import Metric, gauge
from kubewire.runtime.tasks import now
from poolapi.fleet import LinkBytes, Outage, as_time
from yurthub.component import Component, Loops
from yurthub.config import Settings
from yurthub.credentials.files import StateFile
from yurthub.upstream.client import CloudClient
from yurthub.upstream.link import Link

MOST_OUTAGES = 10
_LOOK_SECONDS = 10.0
_SAVE_SECONDS, _SAVE_SECONDS_OFFLINE = 3600.0, 600.0  # what a power cut may lose, against wear on flash
_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]
_Saving = Annotated[int, msgspec.Meta(gt=-(2**62), lt=2**62)]
_Seconds = Annotated[float, msgspec.Meta(ge=0, lt=2**37)]


class UsageRecord(msgspec.Struct, rename="camel"):
    """The content of `usage.json`, and its arithmetic. Times are the cloud's, and days are in UTC."""

    format: int = 1
    node: str = ""
    day: Annotated[str, msgspec.Meta(pattern=r"^([0-9]{4}-[0-9]{2}-[0-9]{2})?\Z")] = ""
    today: _Count = 0
    this_month: _Count = 0
    saved_today: _Saving = 0
    saved_this_month: _Saving = 0
    """Negative while the hub has read more for its mirrors than its own clients have had from them."""
    outages: list[Outage] = []
    """The newest first."""
    offline_since: _Seconds | None = None
    """When the outage under way began. 0 if the hub did not know the time then."""
    offline_seconds: _Seconds = 0
    """How long the hub has run in that outage, which is its length if its beginning is not known."""

    def count(self, crossed: int, saved: int, time: float | None) -> None:
        """With no `time` the day stays, since a machine whose clock is wrong would lose its month."""
        if time and (day := rfc3339(time)[:10]) != self.day:
            if self.day:
                self.today = self.saved_today = 0
            if self.day and day[:7] != self.day[:7]:
                self.this_month = self.saved_this_month = 0
            self.day = day
        self.today, self.this_month = self.today + crossed, self.this_month + crossed
        self.saved_today, self.saved_this_month = self.saved_today + saved, self.saved_this_month + saved

    def begin_outage(self, time: float | None, ago: float) -> None:
        self.offline_since, self.offline_seconds = time - ago if time else 0, ago

    def end_outage(self, time: float) -> None:
        seconds = time - self.offline_since if self.offline_since else self.offline_seconds
        self.outages = [Outage(as_time(time), max(round(seconds), 0)), *self.outages][:MOST_OUTAGES]
        self.offline_since, self.offline_seconds = None, 0

    @property
    def link_bytes(self) -> LinkBytes | None:
        saved = max(self.saved_today, 0), max(self.saved_this_month, 0)
        return LinkBytes(self.day, self.today, self.this_month, *saved) if self.day else None


class Usage(Component):
    """Adds the running hub's counters and outages to `usage.json`."""

    def __init__(
        self,
        settings: Settings,
        cloud: CloudClient,
        link: Link,
        clock: Clock,
        on_link: Sequence[Traffic],
        bytes_saved: Callable[[], int],
    ) -> None:
        """`on_link` has the counters of all connections that cross the link."""
        self._cloud, self._link, self._clock = cloud, link, clock
        self._on_link, self._bytes_saved = on_link, bytes_saved
        self._file = StateFile(settings.root_dir / "usage.json", 0o644)
        self._record = self._file.record_of(settings.node_name, UsageRecord) or UsageRecord(node=settings.node_name)
        self._counted = (0, 0)
        self._looked_at = self._worked_at = now()
        self._saving = asyncio.Lock()

    def loops(self) -> Loops:
        return {"the count of the link's bytes and outages": self._run}

    async def close(self) -> None:
        await self._save()

    def status(self) -> dict[str, Any]:
        record = self.current()
        shown = {"linkBytes": record.link_bytes, "outages": record.outages}
        return {"usage": msgspec.to_builtins(shown) | {"offlineSeconds": self._offline_seconds()}}

    def metrics(self) -> Iterator[Metric]:
        record = self.current()
        counts = [("day", record.today), ("month", record.this_month)]
        yield gauge("yurthub_link_usage_bytes", "IP bytes across the link in this UTC day or month.", counts, "period")

    def _offline_seconds(self) -> int | None:
        record = self._record
        if record.offline_since is None:
            return None
        by_the_clock = self._clock.reached - record.offline_since if record.offline_since else 0
        return round(max(record.offline_seconds, by_the_clock))

    def current(self) -> UsageRecord:
        """Returns the record, brought up to this moment."""
        record, link, time = self._record, self._link, self._clock.now() if self._clock.is_set else None
        earlier, self._counted = self._counted, (sum(each.on_wire for each in self._on_link), self._bytes_saved())
        record.count(self._counted[0] - earlier[0], self._counted[1] - earlier[1], time)
        elapsed, self._looked_at = now() - self._looked_at, now()
        if record.offline_since is not None:
            record.offline_seconds += elapsed
            if link.healthy and time:
                record.end_outage(time)
        elif link.down:
            record.begin_outage(time, now() - self._worked_at)
        # A broken cloud goes on sending, so its bytes count only until a heartbeat has failed.
        if link.healthy and link.failed_at <= link.confirmed_at:
            self._worked_at = max(self._worked_at, self._cloud.traffic.last_received_at, self._cloud.traffic.vouched_at)
        return record

    async def _run(self) -> None:
        saved_at, saved_state = now(), self._record.offline_since
        while True:
            state = self.current().offline_since
            if state != saved_state or now() - saved_at >= (_SAVE_SECONDS if state is None else _SAVE_SECONDS_OFFLINE):
                saved_at, saved_state = now(), state
                await asyncio.shield(self._save())
            await self._link.changed.wait(_LOOK_SECONDS)

    async def _save(self) -> None:
        """A file that cannot be written is no problem of its own: the counts go on, and `DiskSpace` names the cause."""
        async with self._saving:
            await asyncio.to_thread(self._file.keep, msgspec.json.encode(self.current()))
