"""Measures how long clients wait for events when a part of the pool fails, with the default timings."""

from __future__ import annotations

import asyncio
import signal
import sys
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from functools import partial
from itertools import chain, repeat
from pathlib import Path
from typing import NamedTuple

from kubewire.runtime.program import print_table
from kubewire.runtime.tasks import TaskOwner
from lab.api import PROTOBUF
from lab.cluster import Cluster, start_cluster
from lab.processes import eventually, free_port
from lab.rollout import SLICES, SLICES_PATH, Rollout
from lab.script import run_script
from lab.site import Hub, Site, start_site
from lab.watchers import Watcher, list_version, watch_from

_UPDATES_A_SECOND = 20
_RUNS = 2

Arrangement = Callable[[Site], Awaitable[list[Hub]]]
"""Starts a pool of three hubs, and returns them with the leader first."""
Fault = Callable[[Site, Hub], Awaitable[object]]


async def _start_hubs(site: Site, *flags: Sequence[str]) -> list[Hub]:
    """Starts three hubs, the first ones with these flags. The first of all becomes the leader."""
    for name, own in zip("abc", chain(flags, repeat(())), strict=False):
        await site.add_hub(name, *own, pooled=True)
        await site.leader()
    return site.hubs


async def _separate(site: Site) -> list[Hub]:
    return await site.start_pool("abc")


async def _on_etcd(site: Site) -> list[Hub]:
    await site.issue_certificates(*"abc")
    await site.start_coordinators_on_etcd(2, members=1)
    return await _start_hubs(site)


async def _in_leader(site: Site, coordinators: int = 1) -> list[Hub]:
    await site.issue_certificates(*"abc")
    addresses = [f"127.0.0.1:{free_port()}" for _ in range(coordinators)]
    site.coordinator_url = ",".join(f"https://{each}" for each in addresses)
    return await _start_hubs(site, *(["--embed-coordinator", each] for each in addresses))


async def _in_follower(site: Site) -> list[Hub]:
    await site.issue_certificates(*"abc")
    embedding = ("--embed-coordinator", f"127.0.0.1:{site.coordinator_port}", "--leader-elect=false")
    host = await site.add_hub("a", *embedding, pooled=True)
    leader = await site.add_hub("b", pooled=True)
    await site.leader()
    return [leader, host, await site.add_hub("c", pooled=True)]


def _ended_by(number: signal.Signals) -> Fault:
    return lambda _, leader: leader.process.stop(number)


async def _freeze(_: Site, leader: Hub) -> None:
    leader.process.send_signal(signal.SIGSTOP)


class Case(NamedTuple):
    """One row: a fault, and the seconds within which events must flow again."""

    fault: Fault
    target: float | None = 3
    arrangement: Arrangement = _separate
    quiet: bool = False
    """Whether only one update follows the fault, and then a write to another resource.

    No event then tells the new leader that it has caught up.
    """


_KILL = _ended_by(signal.SIGKILL)
CASES = {
    "Coordinator killed": Case(lambda site, _: site.coordinator.kill()),
    "Leader stopped with SIGTERM": Case(_ended_by(signal.SIGTERM)),
    "Leader crashed with SIGSEGV": Case(_ended_by(signal.SIGSEGV)),
    "Leader killed": Case(_KILL),
    "  with one update only": Case(_KILL, quiet=True),
    "  with two coordinators on etcd": Case(_KILL, arrangement=_on_etcd),
    "  with the coordinator in a follower": Case(_KILL, arrangement=_in_follower),
    "  with the only coordinator in it": Case(_KILL, arrangement=_in_leader),
    "  with a coordinator in it, and a standby": Case(_KILL, arrangement=partial(_in_leader, coordinators=2)),
    "Leader's link cut": Case(lambda _, leader: leader.link.cut(), None),
    "Leader frozen": Case(_freeze, None),
}


async def _roll(rollout: Rollout) -> None:
    while True:
        await asyncio.gather(rollout.update(1), asyncio.sleep(1 / _UPDATES_A_SECOND))


async def _failover(site: Site, rollout: Rollout, case: Case) -> tuple[float, bool, int]:
    """Returns the longest delay of an event to a follower's client, whether all events were exact, and the relists."""
    leader, *followers = await case.arrangement(site)
    async with AsyncExitStack() as stack:
        version = max([int(await list_version(hub.api, SLICES_PATH, PROTOBUF)) for hub in site.hubs])
        apis = (site.cluster.admin, *(hub.api for hub in followers))
        target = watch_from(SLICES_PATH, str(version))
        truth, *watchers = [await stack.enter_async_context(Watcher(api, target, PROTOBUF, keep=False)) for api in apis]
        stack.push_async_callback((tasks := TaskOwner()).close)
        tasks.spawn(_roll(rollout))
        await truth.wait_for(40)
        if case.quiet:
            await tasks.close()
            await asyncio.sleep(1)  # for the last update to arrive
        count = len(truth.digests)
        await case.fault(site, leader)
        if case.quiet:
            await rollout.update(1)
            await site.cluster.create_namespace(site.pool)
        for ahead in (1,) if case.quiet else (20, 40):
            count = (count if case.quiet else len(truth.digests)) + ahead
            await asyncio.gather(*(each.wait_for(count) for each in (truth, *watchers)))
        delay = max(late - due for each in watchers for due, late in zip(truth.times, each.times, strict=False))
        exact = all(each.digests[:count] == truth.digests[:count] and not each.ended for each in watchers)
    return delay, exact, sum(len(hub.cloud_requests("list", "endpointslices")) for hub in site.hubs) - 1


async def _cloud_faults(cluster: Cluster, rollout: Rollout) -> bool:
    async with start_site(cluster, "cloud-faults") as site:
        hubs = await site.start_pool("abc")

        async def disturb(fault: Callable[[], Awaitable[None]]) -> float:
            """Returns the seconds from the apiserver's return until each hub has ended its watch and caught up."""
            async with AsyncExitStack() as stack:
                targets = [watch_from(SLICES_PATH, await list_version(hub.api, SLICES_PATH, PROTOBUF)) for hub in hubs]
                watchers = [
                    await stack.enter_async_context(Watcher(hub.api, to)) for hub, to in zip(hubs, targets, strict=True)
                ]
                await fault()
                began = time.monotonic()
                await asyncio.gather(*(each.wait_until_ended() for each in watchers))
            truth = (await cluster.admin.read(SLICES_PATH))["items"]

            async def converged() -> bool:
                return all([(await hub.api.read(f"{SLICES_PATH}?resourceVersion=0"))["items"] == truth for hub in hubs])

            await eventually(converged, "the hubs to converge")
            return time.monotonic() - began

        await list_version(hubs[0].api, SLICES_PATH, PROTOBUF)
        one_list = await hubs[0].management.metric("yurthub_link_bytes_total", resource=SLICES, source="cloud")
        await cluster.create_namespace("moves-the-version-on")
        before = site.link_bytes
        await disturb(cluster.restart_apiserver)
        share = (site.link_bytes - before) / one_list
        spent = f"{share * one_list / 1e3:.0f} KB on all links"
        print(f"Apiserver restarted: {spent}, {share:.2f} of a gzipped list (target: 0.20)")

        snapshot = await cluster.etcd.snapshot()
        await rollout.update(100)
        await eventually(lambda: _has_latest(cluster, hubs), "the hubs to pass the snapshot")
        seconds = await disturb(lambda: cluster.restore(snapshot))
        print(f"etcd restored: every hub converged {seconds:.1f} s after the apiserver was back (target: 60 s)")
        return share <= 0.2 and seconds <= 60


async def _has_latest(cluster: Cluster, hubs: list[Hub]) -> bool:
    latest = max(int(each["metadata"]["resourceVersion"]) for each in (await cluster.admin.read(SLICES_PATH))["items"])
    return all([int(await list_version(hub.api, SLICES_PATH, PROTOBUF)) >= latest for hub in hubs])


async def _bench(folder: Path) -> bool:
    rows: list[tuple[object, ...]] = [("FAULT", "LONGEST DELAY", "TARGET", "EVENTS", "LISTS ON THE LINK")]
    met = True
    async with start_cluster(folder) as cluster:
        rollout = Rollout(cluster.admin, await cluster.create_namespace("rollout"))
        await rollout.create()
        for number, (name, case) in enumerate(CASES.items()):
            runs, target = [], case.target
            for run in range(1, _RUNS + 1):
                print(f"{name.strip()}: run {run} of {_RUNS}", flush=True)
                async with start_site(cluster, f"pool-{number}-{run}") as site:
                    runs.append(await _failover(site, rollout, case))
            delays, exact, lists = zip(*runs, strict=True)
            met = met and all(exact) and not sum(lists) and max(delays) <= (target or float("inf"))
            span = f"{min(delays):.2f} to {max(delays):.2f} s"
            rows.append(
                (name, span, f"{target} s" if target else "none", "exact" if all(exact) else "WRONG", sum(lists))
            )
        print()
        print_table(rows)
        print()
        return await _cloud_faults(cluster, rollout) and met


if __name__ == "__main__":
    sys.exit(run_script(_bench))
