"""Measures the manager with 5,000 simulated hubs in 1,000 pools, on a real apiserver and the chart's defaults.

`python -m bench.manager [MINUTES [POOLS]]` counts for ten minutes at rest, or that many. Ten include one resync. Then
every Node becomes unreachable while the manager is down, so that it finds all Hubs to mark at once.
"""

from __future__ import annotations

import asyncio
import sys
import time
from collections.abc import Awaitable
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric import ec

from bench.report import Row, run_part
from coordinator.manager.tolerations import RECORD
from lab.cluster import Cluster, start_cluster
from lab.manager import NAMESPACE, Manager, install_chart, start_manager
from lab.processes import eventually
from lab.script import ProgressLog
from lab.simulated_fleet import SimulatedFleet, at_rate, for_each
from lab.simulated_hubs import SimulatedHub
from lab.usage import cpu_seconds, memory, peak_memory
from poolapi.contract import CSRS, POOL_SIGNER, CertificateSpec
from poolapi.fleet import HUBS, OFFLINE, POOLS
from poolapi.identity import PoolIdentity
from yurthub.certificates.csr import signing_request

_MOST_MEGABYTES, _MOST_CPU, _MOST_WRITES = 300, 0.1, 5
_SCRAPE_SECONDS = _SETTLE_SECONDS = 30
_PATIENCE = 900
_ACCOUNT = f"system:serviceaccount:{NAMESPACE}:yurthub-manager"
_WRITES = ("create", "update", "patch", "delete")
_PODS = "/api/v1/namespaces/default/pods"


async def _timed(work: Awaitable[object]) -> float:
    began = time.monotonic()
    await work
    return time.monotonic() - began


async def _until_all_pools_are_made(cluster: Cluster, pools: int) -> None:
    async def made() -> bool:
        deployments = await cluster.admin.read(f"/apis/apps/v1/namespaces/{NAMESPACE}/deployments?limit=1")
        if deployments["metadata"].get("remainingItemCount", 0) + 1 < pools:
            return False
        return sum("status" in each for each in (await cluster.admin.read(POOLS))["items"]) == pools

    await eventually(made, "each pool's objects", _PATIENCE, longest_pause=2)


async def _at_rest(cluster: Cluster, manager: Manager, fleet: SimulatedFleet, seconds: float) -> list[Row]:
    pid, scrapes = manager.process.pid, list[tuple[float, int, int]]()

    async def scrape(_: int) -> None:
        began, body = time.monotonic(), (await manager.api.get("/metrics")).checked().body
        scrapes.append((time.monotonic() - began, len(body), body.count(b"\nyurthub_")))

    async with asyncio.TaskGroup() as tasks:
        load = tasks.create_task(fleet.live()), tasks.create_task(at_rate(1 / _SCRAPE_SECONDS, scrape))
        await asyncio.sleep(_SETTLE_SECONDS)
        began, cpu, reports, updates = time.time(), cpu_seconds(pid), fleet.reports, fleet.node_updates
        await asyncio.sleep(seconds)
        took = time.time() - began
        cpu, reports, updates = cpu_seconds(pid) - cpu, fleet.reports - reports, fleet.node_updates - updates
        for each in load:
            each.cancel()
    own = [it for it in cluster.audited() if it.user == _ACCOUNT and it.verb in _WRITES and 0 <= it.at - began <= took]
    writes, renewals = (reports + len(own)) / took, sum(each.resource == "leases" for each in own)
    online, problems = await manager.api.metric("yurthub_fleet_pool_nodes_online"), (await manager.status())["problems"]
    peak, (_, size, series) = peak_memory(pid), scrapes[-1]
    return [
        Row("Memory at rest", f"{memory(pid):.0f} MB"),
        Row("  its peak since the start", f"{peak:.0f} MB", f"{_MOST_MEGABYTES} MB", peak < _MOST_MEGABYTES),
        Row("CPU at rest", f"{cpu / took:.1%} of a core", f"{_MOST_CPU:.0%}", cpu / took < _MOST_CPU),
        Row("Writes of hubs and manager", f"{writes:.2f} a second", f"{_MOST_WRITES} a second", writes < _MOST_WRITES),
        Row("  hubs' reports", f"{reports / took:.2f}"),
        Row("  the manager's Lease", f"{renewals / took:.2f}"),
        Row("  its other writes", f"{(len(own) - renewals) / took:.2f}"),
        Row("Updates of Nodes that it watched", f"{updates / took:.1f} a second"),
        Row("The slowest scrape", f"{max(scrapes)[0]:.2f} s for {series:,} series, {size / 1e6:.1f} MB"),
        Row("Hubs that it showed online", f"{online:,.0f}", f"{len(fleet.hubs):,}", online == len(fleet.hubs)),
        Row("Its problems", "; ".join(problems) or "none", "none", not problems),
    ]


async def _get_certificate(cluster: Cluster, hub: SimulatedHub) -> None:
    wish = CertificateSpec(POOL_SIGNER, hub.name, member=PoolIdentity(hub.pool, "node", hub.name))
    request = {"metadata": {"name": "probe"}, "spec": signing_request(wish, ec.generate_private_key(ec.SECP256R1()))}
    await cluster.client(cluster.node_identity(hub.name)).write("POST", CSRS, request)

    async def is_issued() -> bool:
        return "certificate" in (await cluster.admin.read(f"{CSRS}/probe"))["status"]

    await eventually(is_issued, "the certificate", _PATIENCE)


async def _have_pod_kept(cluster: Cluster, hub: SimulatedHub) -> None:
    spec = {"nodeName": hub.name, "containers": [{"name": "app", "image": "app"}]}
    await cluster.admin.write("POST", _PODS, {"metadata": {"name": "probe"}, "spec": spec})

    async def is_kept() -> bool:
        return RECORD in (await cluster.admin.read(f"{_PODS}/probe"))["metadata"].get("annotations", {})

    await eventually(is_kept, "the pod's tolerations", _PATIENCE)


async def _in_an_outage(cluster: Cluster, manager: Manager, fleet: SimulatedFleet) -> list[Row]:
    await manager.process.stop()
    await for_each(fleet.hubs, lambda hub: hub.set_ready("Unknown"))
    earlier, began = len(manager.process.log()), time.monotonic()
    await manager.process.start()
    started = time.monotonic() - began

    def marks() -> int:
        return manager.process.log()[earlier:].count("marked a Hub")

    await eventually(marks, "the first mark", _PATIENCE)
    first = time.monotonic() - began
    probes = await asyncio.gather(*(_timed(it(cluster, fleet.hubs[0])) for it in (_get_certificate, _have_pod_kept)))
    left = len(fleet.hubs) - marks()
    await eventually(lambda: marks() >= len(fleet.hubs), "the last mark", _PATIENCE, longest_pause=1)
    last, peak = time.monotonic() - began, peak_memory(manager.process.pid)
    marked = sum(each["status"]["health"] == OFFLINE for each in (await cluster.admin.read(HUBS))["items"])
    return [
        Row("A restart in an outage of all sites: ready after", f"{started:.1f} s"),
        Row("  the first and the last Hub marked after", f"{first:.1f} and {last:.1f} s"),
        Row("  meanwhile a certificate, and a new pod's tolerations, took", f"{probes[0]:.1f} and {probes[1]:.1f} s"),
        Row("  Hubs that then still waited for their mark", f"{left:,}"),
        Row("  Hubs marked in the end", f"{marked:,}", f"{len(fleet.hubs):,}", marked == len(fleet.hubs)),
        Row("  peak memory", f"{peak:.0f} MB", f"{_MOST_MEGABYTES} MB", peak < _MOST_MEGABYTES),
    ]


async def measure(folder: Path, log: ProgressLog, minutes: float = 10, pools: float = 1000) -> list[Row]:
    async with start_cluster(folder) as cluster:
        await install_chart(cluster)
        log.say(f"Creating the Nodes, Hubs and pods of {pools:,.0f} pools")
        await (fleet := SimulatedFleet(cluster, int(pools))).create()
        log.say("Starting the manager")
        manager = await start_manager(cluster)
        made = await _timed(_until_all_pools_are_made(cluster, int(pools)))
        log.say(f"Counting for {minutes:g} minutes")
        rows = await _at_rest(cluster, manager, fleet, minutes * 60)
        log.say("Making every Node unreachable")
        first = Row("The first start: every pool's objects made in", f"{made:.0f} s")
        return [first, *rows, *await _in_an_outage(cluster, manager, fleet)]


if __name__ == "__main__":
    sys.exit(run_part(lambda folder, log: measure(folder, log, *map(float, sys.argv[1:3]))))
