"""Measures what other sites' Nodes and endpoints cost a site, and what a read of one namespace does.

`python -m bench.sharing [nodes] [selective] [sites] [memory]` runs some of the parts. It needs root and nft: it counts
IP bytes in a network namespace of its own, whose loopback carries packets of at most 1,500 bytes.
"""

from __future__ import annotations

import asyncio
import json
import os
import random
import statistics
import sys
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from pathlib import Path

from bench.report import Row, report
from kubewire.api.resources import ENDPOINT_SLICES, PROTOBUF_TYPES
from lab import many_sites, usage
from lab.api import Api
from lab.cluster import Cluster, start_cluster
from lab.gateway import SimulatedPool, start_gateway
from lab.many_sites import NODES, SpreadService
from lab.processes import eventually, run
from lab.programs import program
from lab.relay import Relay
from lab.script import ProgressLog, run_script
from lab.simulated_fleet import NODE_STATUS_SECONDS, NODES_IN_POOL, for_each
from lab.site import Hub, start_site
from lab.watchers import Watcher, list_version, watch_from
from poolapi.deltastream.protocol import REPORT_DELAY
from poolapi.topology import Narrowing

_INSIDE = "YURTHUB_BENCH_OWN_NETWORK"
_NODES, _MOST_NODES, _REPORTS = 500, 5000, 200
_REPORTS_A_DAY = 495 * 86400 // NODE_STATUS_SECONDS
_SERVICES, _UPDATES_A_SITE, _UPDATE_SECONDS = 4, 2, 150
_JOINING_AT_ONCE = 50


async def _start_counting(links: Sequence[Relay]) -> Callable[[], Awaitable[int]]:
    """Returns a function that gives the links' IP bytes from now on, both ways."""
    table, ports = f"port{links[0].port}", ", ".join(str(each.port) for each in links)
    rules = "".join(f"tcp {end} {{ {ports} }} counter; " for end in ("sport", "dport"))
    chain = f"chain link {{ type filter hook input priority filter; {rules}}}"
    (await run("nft", "-f", "-", stdin=f"table inet {table} {{\n{chain}\n}}\n")).checked()

    async def count() -> int:
        listed = json.loads((await run("nft", "--json", f"list table inet {table}")).checked())["nftables"]
        parts = (part for each in listed if "rule" in each for part in each["rule"]["expr"])
        return sum(part["counter"]["bytes"] for part in parts if "counter" in part)

    return count


def _node_names(sites: int) -> list[str]:
    return [f"shop-{site:04}-till-{place}" for site in range(sites) for place in range(NODES_IN_POOL)]


async def _add_nodes(cluster: Cluster, count: int) -> list[str]:
    names, rbac = _node_names(count // NODES_IN_POOL), "/apis/rbac.authorization.k8s.io/v1"
    await for_each(names, lambda name: many_sites.add_node(cluster.admin, name, name.partition("-till")[0]))
    rule = {"apiGroups": [""], "resources": ["nodes"], "verbs": ["list", "watch"]}
    role = {"metadata": {"name": "nodes"}, "rules": [rule]}
    await cluster.admin.write("POST", f"{rbac}/clusterroles", role)
    binding = {
        "roleRef": {"kind": "ClusterRole", "name": "nodes"},
        "subjects": [{"kind": "Group", "name": "system:nodes"}],
    }
    await cluster.admin.write("POST", f"{rbac}/clusterrolebindings", binding | {"metadata": {"name": "nodes"}})
    await cluster.wait_for_access("system:node:any", ["system:nodes"], {"verb": "list", "resource": "nodes"})
    return names


async def _watch_nodes(stack: AsyncExitStack, api: Api) -> Watcher:
    """As flannel does, which asks for JSON."""

    async def listed() -> bool:
        return (await api.get(f"{NODES}?limit=1&resourceVersion=0")).status == 200

    await eventually(listed, "a list of Nodes", 300)
    target = watch_from(NODES, await list_version(api, NODES))
    return await stack.enter_async_context(Watcher(api, target, keep=False))


async def _nodes(cluster: Cluster) -> list[Row]:
    names = await _add_nodes(cluster, _NODES)
    async with start_site(cluster, "plain") as plain, start_site(cluster, "far") as far, AsyncExitStack() as stack:
        link, route = await plain.link(), await (await start_gateway(far)).add_route()
        hubs: list[Hub] = [*await plain.start_pool("abc"), *await far.start_pool("abc", *route.flags)]
        apis = [cluster.client(cluster.node_identity("direct"), link.url), *(each.api for each in hubs)]
        watchers = [await _watch_nodes(stack, each) for each in apis]
        await hubs[3].reads_from("/v1/nodes", "gateway")
        await asyncio.sleep(10)  # for the first lists to be saved
        links = ([link], [each.link for each in hubs[:3]], [route.link], [each.link for each in hubs[3:]])
        counters, pids = [await _start_counting(each) for each in links], [hubs[3].process.pid, far.coordinator.pid]
        written = list(map(usage.bytes_written, pids))
        for name in random.Random(1).sample(names, _REPORTS):
            at_the_real_rate = asyncio.sleep(NODE_STATUS_SECONDS / _NODES)
            await asyncio.gather(many_sites.report(cluster.admin, name, time.time()), at_the_real_rate)
        await asyncio.gather(*(each.wait_for(_REPORTS) for each in watchers))
        direct, pool, stream, rest = [await each() / _REPORTS for each in counters]
        both = stream + rest
        hub_disk, coordinator_disk = (usage.bytes_written(pid) - it for pid, it in zip(pids, written, strict=True))
    exact = all(each.digests == watchers[0].digests for each in watchers)
    delay = max(late - due for due, late in zip(watchers[0].times, watchers[-1].times, strict=True))
    return [
        Row("A Node's report, one direct watcher", f"{direct:,.0f} B"),
        Row("  a pool of three", f"{pool:,.0f} B, {pool / direct:.2f}", "1.2", pool / direct <= 1.2),
        Row("  with the gateway", f"{both:,.0f} B, {both / direct:.4f}", "0.25", both / direct <= 0.25),
        Row("  of that, the gateway's connection", f"{stream:.0f} B, {stream * _REPORTS_A_DAY / 1e6:.1f} MB a day"),
        Row(
            "  its longest delay at a follower", f"{delay:.1f} s", f"{REPORT_DELAY + 1:g} s", delay <= REPORT_DELAY + 1
        ),
        Row("  all got the same events", str(exact), "True", exact),
        Row(f"Written to disk in {_REPORTS} reports, by the leader", f"{hub_disk:,} B"),
        Row("  by the coordinator", f"{coordinator_disk:,} B"),
    ]


async def _selective(cluster: Cluster) -> list[Row]:
    admin, small = cluster.admin, f"/api/v1/namespaces/{await cluster.create_namespace('small')}/endpoints"
    busy = f"/api/v1/namespaces/{await cluster.create_namespace('busy')}/endpoints"

    def endpoints(name: str, count: int, first: int = 0) -> object:
        addresses = [{"ip": f"10.{first % 250}.{first // 250}.{1 + each}", "nodeName": "far"} for each in range(count)]
        return {"metadata": {"name": name}, "subsets": [{"addresses": addresses, "ports": [{"port": 80}]}]}

    await admin.write("POST", small, endpoints("web", 3))
    await admin.write("POST", busy, endpoints("web", 200))
    async with start_site(cluster, "selective") as site:
        hub = await site.add_hub("a")
        await hub.becomes_healthy()
        count = await _start_counting([hub.link])
        await hub.api.read(small)
        for number in range(1, 1001):
            await admin.write("PUT", f"{busy}/web", endpoints("web", 200, number))
        size = await count()
    return [Row("One list of a small namespace, and 1,000 updates elsewhere", f"{size:,} B", "100 KB", size <= 100_000)]


async def _fleet(cluster: Cluster, sites: int) -> list[float]:
    """Returns a site's bytes for its list and for the updates, the gateway's CPU for each, its memory, and the time."""
    namespace, names = await cluster.create_namespace(f"sites-{sites}"), _node_names(sites)
    services = [SpreadService(cluster.admin, namespace, f"app-{each}", names) for each in range(_SERVICES)]
    keys, chance = frozenset(f"{namespace}/{each.name}" for each in services), random.Random(1)
    by_site = [names[first : first + NODES_IN_POOL] for first in range(0, len(names), NODES_IN_POOL)]
    for service in services:
        await service.create()
    async with start_site(cluster, f"fleet-{sites}") as site:
        gateway, kind = await start_gateway(site), PROTOBUF_TYPES[ENDPOINT_SLICES]
        pid, turns = gateway.process.pid, asyncio.Semaphore(_JOINING_AT_ONCE)
        pools = [
            SimulatedPool(gateway, cluster.node_identity(it[0]), kind, Narrowing(frozenset(it), keys)) for it in by_site
        ]

        async def join(pool: SimulatedPool) -> None:
            async with turns:
                await pool.subscribe()
                await eventually(lambda: pool.reflector.live, "a pool to be live", 300)

        at_start, empty = usage.cpu_seconds(pid), usage.memory(pid)
        await asyncio.gather(*map(join, pools))
        listed, listed_bytes, began = usage.cpu_seconds(pid), [each.stream_bytes for each in pools], time.monotonic()
        updated = [chance.choice(nodes) for nodes in by_site for _ in range(_UPDATES_A_SITE)]
        chance.shuffle(updated)
        for number, node in enumerate(updated, 1):
            await chance.choice(services).replace_pod(node)
            await asyncio.sleep(began + _UPDATE_SECONDS * number / len(updated) - time.monotonic())
        await eventually(lambda: all(each.mirror.events == _UPDATES_A_SITE for each in pools), "each site's own events")
        took = time.monotonic() - began
        update_bytes = [each.stream_bytes - before for each, before in zip(pools, listed_bytes, strict=True)]
        costs = [listed - at_start, usage.cpu_seconds(pid) - listed, usage.memory(pid) - empty, took]
    await cluster.admin.write("DELETE", f"/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices")
    return [statistics.median(listed_bytes), statistics.median(update_bytes), *costs]


async def _sites(cluster: Cluster) -> list[Row]:
    measures = (
        ("A site's first list (B)", 0.0),
        (f"Its updates, {_UPDATES_A_SITE} for each site (B)", 1.1),
        ("The gateway's CPU for all first lists (s)", 10),
        ("  for all updates (s)", 10),
        ("Its added memory (MB)", 10),
        ("The updates took, with a bookmark each minute (s)", 0),
    )
    found = zip(measures, await _fleet(cluster, 100), await _fleet(cluster, 1000), strict=True)
    return [
        Row(
            f"{name}, 100 and 1,000 sites",
            f"{few:,.5g} and {many:,.5g}: {many / few:.2f} times",
            *((f"{most:g} times", many / few <= most) if most else ("", True)),
        )
        for (name, most), few, many in found
    ]


async def _memory(cluster: Cluster) -> list[Row]:
    names = await _add_nodes(cluster, _MOST_NODES)
    async with start_site(cluster, "memory") as site, AsyncExitStack() as stack:
        gateway = await start_gateway(site)
        leader, follower = await site.start_pool("ab", *(await gateway.add_route()).flags)
        programs = {"leader": leader.process, "follower": follower.process}
        programs |= {"coordinator": site.coordinator, "gateway": gateway.process}
        before = {name: usage.memory(each.pid) for name, each in programs.items()}
        watchers = [await _watch_nodes(stack, each.api) for each in (leader, follower)]
        await for_each(names, lambda name: many_sites.report(cluster.admin, name, time.time()))
        await asyncio.gather(*(each.wait_for(len(names), 300) for each in watchers))
        await asyncio.sleep(30)  # for freed memory to be returned
        return [
            Row(
                f"{_MOST_NODES:,} Nodes, the {name}'s memory: before, after, peak",
                f"{before[name]:.0f}, {usage.memory(each.pid):.0f}, {usage.peak_memory(each.pid):.0f} MB",
            )
            for name, each in programs.items()
        ]


_PARTS = {"nodes": _nodes, "selective": _selective, "sites": _sites, "memory": _memory}


async def _bench(folder: Path) -> bool:
    log, met = ProgressLog(), True
    usage.allow_many_sockets()
    (await run("ip", "link", "set", "lo", "up", "mtu", 1500, "gso_max_segs", 1)).checked()
    for name in sys.argv[1:] or _PARTS:
        log.say(f"Measuring: {name}")
        async with start_cluster(folder / name) as cluster:
            met = report(await _PARTS[name](cluster)) and met
    return met


if __name__ == "__main__":
    if not _PARTS.keys() >= set(sys.argv[1:]):
        sys.exit(__doc__)
    if not os.environ.get(_INSIDE):
        asyncio.run(program("kube-apiserver"))  # which cannot be installed from in there
        command = ["unshare", "--net", sys.executable, "-m", "bench.sharing", *sys.argv[1:]]
        os.execvpe("unshare", command, os.environ | {_INSIDE: "1"})
    sys.exit(run_script(_bench))
