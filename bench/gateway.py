"""Measures what the gateway saves, how it does on a slow link, and what it costs to serve many pools.

`python -m bench.gateway [bytes] [slow] [pools]` runs some of the three parts.
"""

from __future__ import annotations

import asyncio
import statistics
import sys
import time
from contextlib import AsyncExitStack
from pathlib import Path

from bench import load
from bench.report import Row, report
from kubewire.api.resources import ENDPOINT_SLICES, PROTOBUF_TYPES
from lab import usage
from lab.api import PROTOBUF, Api
from lab.cluster import start_cluster
from lab.comparison import direct, measure, through
from lab.gateway import Gateway, SimulatedPool, start_gateway
from lab.processes import eventually
from lab.rollout import SLICES, SLICES_PATH, Rollout
from lab.script import ProgressLog, run_script
from lab.site import start_site
from lab.watchers import Watcher, list_version, watch_from

_UPDATES_A_SECOND = 10
_SECONDS = 60
_POOLS, _LISTING_AT_ONCE = 1000, 200


async def _bytes(gateway: Gateway, rollout: Rollout) -> list[Row]:
    site, route = gateway.site, await gateway.add_route()
    hubs = await site.start_pool("abcdefghij", *route.flags)
    one, pool = await direct(site, "", 1, [PROTOBUF]), through(hubs, "", [route.link], [PROTOBUF] * 2)
    await measure(site.cluster.admin, rollout, [one, pool])
    share, before = len(pool.clients) * one.update_bytes / pool.update_bytes, route.link.bytes
    await asyncio.sleep(_SECONDS)
    return [
        Row("The list, one direct watcher", f"{one.list_bytes:,} B"),
        Row("The list, 10 hubs with 2 watchers each", f"{pool.list_bytes:,} B"),
        Row("The updates, one direct watcher", f"{one.update_bytes:,} B"),
        Row("The updates, those hubs", f"{pool.update_bytes:,} B", "250,000 B", pool.update_bytes <= 250_000),
        Row("  as a share of 20 direct watchers", f"1/{share:.0f}", "1/1000", share >= 1000),
        Row("  watchers with exact events", f"{pool.exact} of 20", "all", pool.exact == 20),
        Row(f"The idle stream, {_SECONDS} s", f"{route.link.bytes - before} B"),
    ]


async def _slow(gateway: Gateway, rollout: Rollout) -> list[Row]:
    site, cluster = gateway.site, gateway.site.cluster
    await site.issue_certificates("a", "b")
    await site.start_coordinator()
    leader, _ = await gateway.add_hub("a", pooled=True)
    follower, _ = await gateway.add_hub("b", "--leader-elect=false", pooled=True)
    await site.leader()
    alone = await direct(site, "", 1, [PROTOBUF])
    for link in (leader.link, follower.link, *alone.links):
        link.throttle(64_000)
        link.round_trip = 0.3
    began = time.monotonic()

    async def listed() -> bool:
        """A hub answers 429 while its mirror fills, and clients try again."""
        return (await follower.api.get(f"{SLICES_PATH}?resourceVersion=0", {"Accept": PROTOBUF})).status == 200

    await eventually(listed, "the first list", 300)
    listed_in = time.monotonic() - began
    await leader.reads_from(SLICES, "gateway")
    target = watch_from(SLICES_PATH, await list_version(follower.api, SLICES_PATH, PROTOBUF))
    async with AsyncExitStack() as stack:

        async def watch(api: Api) -> Watcher:
            return await stack.enter_async_context(Watcher(api, target, PROTOBUF, keep=False))

        truth, unaided, *ours = [
            await watch(api) for api in (cluster.admin, alone.clients[0][0], leader.api, follower.api)
        ]
        count = _SECONDS * _UPDATES_A_SECOND
        await load.roll(rollout, count, _UPDATES_A_SECOND)
        seen = len(unaided.times)
        behind = time.monotonic() - truth.times[seen]
        await asyncio.gather(*(each.wait_for(count) for each in (truth, *ours)))
    delays = [late - due for each in ours for due, late in zip(truth.times, each.times, strict=True)]
    exact = all(each.digests == truth.digests for each in ours)
    stayed = "the link is not healthy" not in leader.process.log()
    return [
        Row("64 kbit/s, 300 ms: a new pool's first list", f"{listed_in:.0f} s"),
        Row("  the link was never taken for dead", str(stayed), "True", stayed),
        Row("  delay to a hub's watcher, median", f"{statistics.median(delays):.2f} s"),
        Row("  the longest", f"{max(delays):.2f} s", "2 s", max(delays) <= 2 and exact),
        Row(f"  a direct watcher after {_SECONDS} s", f"{behind:.0f} s behind, {seen} of {count} events"),
    ]


async def _pools(gateway: Gateway, rollout: Rollout) -> list[Row]:
    cluster, pid = gateway.site.cluster, gateway.process.pid
    identities = [cluster.node_identity(f"leader-{number}") for number in range(_POOLS)]
    pools = [SimulatedPool(gateway, each, PROTOBUF_TYPES[ENDPOINT_SLICES]) for each in identities]
    turns = asyncio.Semaphore(_LISTING_AT_ONCE)

    async def join(pool: SimulatedPool) -> None:
        async with turns:
            await pool.subscribe()
            await eventually(lambda: pool.reflector.live, "a pool to be live", 300)

    await join(pools[0])
    at_start, with_one = usage.cpu_seconds(pid), usage.memory(pid)
    await asyncio.gather(*map(join, pools[1:]))
    listed, with_all = usage.cpu_seconds(pid), usage.memory(pid)
    count = 10 * _UPDATES_A_SECOND
    await load.roll(rollout, count, _UPDATES_A_SECOND)
    await eventually(lambda: all(each.mirror.events == count for each in pools), "every event", 300)
    for_a_list, for_an_event = (listed - at_start) / (_POOLS - 1), (usage.cpu_seconds(pid) - listed) / _POOLS / count
    same = len({each.mirror.digest.digest() for each in pools}) == 1
    watches = len(gateway.cloud_requests("watch", "endpointslices"))
    return [
        Row(f"{_POOLS:,} pools: the gateway's CPU for a pool's list", f"{for_a_list * 1e3:.0f} ms"),
        Row("  for an event to a pool", f"{for_an_event * 1e6:.0f} µs"),
        Row("  its memory with one pool", f"{with_one:.0f} MB"),
        Row("  for each further pool", f"{(with_all - with_one) / (_POOLS - 1) * 1e3:.0f} KB"),
        Row("  at the most", f"{usage.peak_memory(pid):.0f} MB"),
        Row("  all got the same events", str(same), "True", same),
        Row("  watches on the apiserver", str(watches), "1", watches == 1),
    ]


_PARTS = {"bytes": _bytes, "slow": _slow, "pools": _pools}


async def _bench(folder: Path) -> bool:
    log, met = ProgressLog(), True
    async with start_cluster(folder) as cluster:
        log.say("Creating the rollout")
        rollout = Rollout(cluster.admin, await cluster.create_namespace("rollout"))
        await rollout.create()
        for name in sys.argv[1:] or _PARTS:
            log.say(f"Measuring: {name}")
            async with start_site(cluster, name) as site:
                rows = await _PARTS[name](await start_gateway(site), rollout)
            met = report(rows) and met
    return met


if __name__ == "__main__":
    sys.exit(run_script(_bench) if _PARTS.keys() >= set(sys.argv[1:]) else __doc__)
