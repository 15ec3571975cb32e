"""Measures the cost of proving that a follower's mirror of 1,000 EndpointSlices is current, at 100 ms of round trip.

Before each read another resource is written, so that the cloud's version is always ahead of the mirror's.
"""

from __future__ import annotations

import asyncio
import itertools
import os
import statistics
import sys
import time
from pathlib import Path
from typing import NamedTuple

from bench.report import Row, run_part
from lab.cluster import start_cluster
from lab.rollout import SLICES, SLICES_PATH, Rollout
from lab.script import ProgressLog
from lab.site import Hub, Site, start_site

_ROUND_TRIP, _ROUNDS, _TOGETHER = 0.1, 9, 20
_MOST_BYTES, _MOST_SECONDS, _MOST_FOR_ALL = 3000, 2.0, 1.5
_QUIET_SECONDS = 0.5
_names = (f"other-{number}" for number in itertools.count())


class _Cost(NamedTuple):
    """Holds the median bytes on all the site's links, and the median and longest wait for the last reader's answer."""

    size: float
    seconds: float
    slowest: float

    def __str__(self) -> str:
        return f"{self.size:,.0f} B, {self.seconds:.2f} s (at most {self.slowest:.2f})"


async def _cost(site: Site, hub: Hub, target: str, readers: int) -> _Cost:
    costs = []
    for _ in range(_ROUNDS):
        await site.cluster.create_namespace(next(_names))
        before, began = site.link_bytes, time.monotonic()
        replies = await asyncio.gather(*(hub.api.get(target) for _ in range(readers)))
        took = time.monotonic() - began
        if any("Warning" in each.checked().headers for each in replies):
            raise RuntimeError("a read was answered as in an outage")
        await asyncio.sleep(_QUIET_SECONDS)  # the end of the proof's watch is counted too
        costs.append((site.link_bytes - before, took))
    sizes, times = zip(*costs, strict=True)
    return _Cost(statistics.median(sizes), statistics.median(times), max(times))


async def _measure(folder: Path, _log: ProgressLog) -> list[Row]:
    if not (etcd := os.environ.get("YURTHUB_TEST_ETCD")):
        return [Row("Bookmarks need etcd 3.5.13 or later in YURTHUB_TEST_ETCD", "not measured", met=False)]
    async with start_cluster(folder, etcd=Path(etcd)) as cluster, start_site(cluster, "reads") as site:
        rollout = Rollout(cluster.admin, await cluster.create_namespace("shop"))
        await rollout.create()
        hubs = _, follower = await site.start_pool("ab")
        await follower.api.read(SLICES_PATH)
        await follower.reads_from(SLICES, "coordinator")
        direct = await site.add_hub("direct", "--consistent-reads=cloud")
        for hub in (*hubs, direct):
            hub.link.round_trip = _ROUND_TRIP
        passed_on = await _cost(site, direct, SLICES_PATH, 1)
        await direct.process.kill()
        get = await _cost(site, follower, f"{rollout.path}/svc-0000", 1)
        one, many = [await _cost(site, follower, SLICES_PATH, readers) for readers in (1, _TOGETHER)]
    rows = [Row("A list that is passed on to the cloud", str(passed_on))]
    for name, cost in (("A get", get), ("A list", one)):
        met = cost.size <= _MOST_BYTES and cost.seconds <= _MOST_SECONDS
        rows.append(Row(name, str(cost), f"{_MOST_BYTES:,} B, {_MOST_SECONDS:g} s", met))
    target = f"{_MOST_FOR_ALL} times one list's bytes"
    return [*rows, Row(f"{_TOGETHER} lists at once", str(many), target, many.size <= _MOST_FOR_ALL * one.size)]


if __name__ == "__main__":
    sys.exit(run_part(_measure))
