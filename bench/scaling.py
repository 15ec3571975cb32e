"""Measures what ten times the objects, watchers or events cost a hub, in CPU and in memory above idle."""

from __future__ import annotations

import asyncio
import math
import statistics
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NamedTuple

from bench import load
from bench.contenders import ALONE, NodeServer
from bench.report import Row, run_part
from lab.api import JSON
from lab.cluster import Cluster, start_cluster
from lab.rollout import Rollout
from lab.script import ProgressLog
from lab.usage import allow_many_sockets, cpu_seconds, memory

_MOST = 12
_SETTLE_SECONDS = 5
_ROUNDS = 3


class Cost(NamedTuple):
    """Holds the CPU time and the memory that a load adds to an idle hub's."""

    seconds: float
    megabytes: float


Work = Callable[[NodeServer], Awaitable[float]]
"""Puts a load on a hub, and returns the hub's memory while the load is on it."""


async def _settled(server: NodeServer) -> float:
    await asyncio.sleep(_SETTLE_SECONDS)
    return memory(server.process.pid)


async def _cost(cluster: Cluster, work: Work, *, filled: bool) -> Cost:
    """Returns the median cost on three fresh hubs, less what each would have spent idle in the same time."""

    size = await load.read_list(cluster.admin)

    async def once() -> Cost:
        async with ALONE.nodes(cluster, 1, linked=False) as nodes:
            server, clock = nodes.servers[0], asyncio.get_running_loop().time
            pid = server.process.pid
            await (load.fill(server.api, size) if filled else server.api.read("/api/v1/services"))
            idle = await _settled(server)
            began, before = clock(), cpu_seconds(pid)
            await asyncio.sleep(2)
            idling = (cpu_seconds(pid) - before) / (clock() - began)
            began, before = clock(), cpu_seconds(pid)
            loaded = await work(server)
            return Cost(cpu_seconds(pid) - before - idling * (clock() - began), loaded - idle)

    costs = [await once() for _ in range(_ROUNDS)]
    return Cost(statistics.median(each.seconds for each in costs), statistics.median(each.megabytes for each in costs))


def _list_both_ways(size: int) -> Work:
    async def work(server: NodeServer) -> float:
        await load.fill(server.api, size)
        if await load.read_list(server.api, JSON) < size:
            raise RuntimeError("a list in JSON was refused or cut short")
        return await _settled(server)

    return work


def _watch(rollout: Rollout, watchers: int, updates: int, a_second: float) -> Work:
    async def work(server: NodeServer) -> float:
        async with load.watching([server.api] * watchers) as audience:
            await load.roll(rollout, updates, a_second, audience)
            return await _settled(server)

    return work


def _rows(what: str, small: Cost, large: Cost) -> list[Row]:
    time, space = (much / little if little > 0 else math.inf for little, much in zip(small, large, strict=True))
    seconds = f"{small.seconds:.2f} to {large.seconds:.2f} s: {time:.1f} x"
    megabytes = f"{small.megabytes:.1f} to {large.megabytes:.1f} MB: {space:.1f} x"
    return [
        Row(f"{what}: CPU", seconds, f"{_MOST} x", 0 < time <= _MOST),
        Row("  memory above idle", megabytes, f"{_MOST} x", 0 < space <= _MOST),
    ]


async def measure(folder: Path, log: ProgressLog) -> list[Row]:
    allow_many_sockets()
    async with start_cluster(folder) as cluster:
        rollout = Rollout(cluster.admin, await cluster.create_namespace("rollout"))
        await rollout.create()

        async def cost(what: str, work: Work, filled: bool = True) -> Cost:
            log.say(f"  {what}")
            return await _cost(cluster, work, filled=filled)

        watchers = [await cost(f"{each:,} watchers", _watch(rollout, each, 20, 4)) for each in (200, 2000)]
        events = [await cost(f"{each:,} events", _watch(rollout, 10, each, 100)) for each in (100, 1000)]
        few = await cost("1,000 slices", _list_both_ways(await load.read_list(cluster.admin)), filled=False)
        await Rollout(cluster.admin, await cluster.create_namespace("more"), large=90, small=8910).create()
        many = await cost("10,000 slices", _list_both_ways(await load.read_list(cluster.admin)), filled=False)
    return [
        *_rows("1,000 to 10,000 slices, mirrored, saved and listed in both encodings", few, many),
        *_rows("200 to 2,000 watchers, opened and sent 20 events", *watchers),
        *_rows("100 to 1,000 events to 10 watchers", *events),
    ]


if __name__ == "__main__":
    sys.exit(run_part(measure))
