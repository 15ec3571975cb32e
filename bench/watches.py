"""Measures what the watches that no mirror answers cost the link, the hub and the gateway.

`python -m bench.watches` takes a few minutes. `bench.idle_watches` has their cost on an idle node.
"""

from __future__ import annotations

import asyncio
import os
import ssl
import sys
from contextlib import AsyncExitStack, closing
from pathlib import Path

from bench.report import Row, run_part
from kubewire.api.negotiation import Encoding
from kubewire.client.dial import Endpoint, Traffic, dial
from kubewire.codec.decoding import decode_list
from kubewire.runtime.tasks import TaskOwner
from lab.api import JSON, PROTOBUF, Api
from lab.cluster import client_tls, start_cluster
from lab.gateway import Gateway, start_gateway
from lab.mounts import MountedConfigMap, as_kubelet
from lab.rollout import Rollout
from lab.script import ProgressLog
from lab.site import Site, start_site
from lab.usage import cpu_seconds, memory, peak_memory
from lab.watchers import Watcher
from poolapi.deltastream import deltas
from poolapi.deltastream.client import GatewayConnection
from poolapi.deltastream.protocol import Fetch, Fetched

_STREAMED = "watch=1&sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true"
_SLICES, _RESTARTS, _EDITS, _NODES, _DENSE = 1000, 20, 10, 3, 300
_FLEETS, _HUBS_OF_A_USER, _AT_ONCE = (1500, 5000), 25, 100
_RBAC = "/apis/rbac.authorization.k8s.io/v1"


async def _initial_events(site: Site) -> list[Row]:
    """The rollout's EndpointSlices stand for any resource, through a hub that does not mirror them."""
    cluster, rows = site.cluster, list[Row]()
    await (rollout := Rollout(cluster.admin, await cluster.create_namespace("rollout"))).create()
    link = await site.link()
    direct = cluster.client(cluster.node_identity("direct"), link.url)
    for name, accept in (("protobuf", PROTOBUF), ("JSON", JSON)):
        hub = await site.add_hub(name.lower(), "--pool-scope-resources", "/v1/services")
        await hub.becomes_healthy()
        await direct.read("/version")
        before = link.bytes
        (await direct.get(rollout.path, {"Accept": accept, "Accept-Encoding": "gzip"})).checked()
        listed = link.bytes - before
        for what, query, times in (("A streamed list", _STREAMED, 1), ("20 watches from version 0", "", _RESTARTS)):
            target, costs = f"{rollout.path}?{query or 'watch=1&resourceVersion=0'}", []
            for api, metered in ((direct, link), (hub.api, hub.link)):
                before = metered.bytes
                for _ in range(times):
                    async with Watcher(api, target, accept, keep=False) as watcher:
                        await asyncio.gather(watcher.wait_for(_SLICES), asyncio.sleep(1))
                costs.append(metered.bytes - before)
            figure = f"{costs[1] / 1e3:,.0f} KB, {costs[1] / listed:.2f} lists; direct {costs[0] / 1e3:,.0f} KB"
            rows.append(Row(f"{what}, {name}", figure, "2 gzipped lists", costs[1] <= 2 * listed))
        await hub.process.kill()
    return rows


async def _config_map(site: Site, gateway: Gateway, prices: MountedConfigMap) -> list[Row]:
    cluster, link = site.cluster, await site.link()
    hubs = [await gateway.add_hub(f"n{number}") for number in range(_NODES)]
    for node in ("direct", *(hub.name for hub, _ in hubs)):
        await prices.mount_on(node)
    apis: list[Api] = [cluster.client(cluster.node_identity("direct"), link.url), *(hub.api for hub, _ in hubs)]

    def carried() -> tuple[int, int]:
        return link.bytes, sum(hub.link.bytes + other.bytes for hub, other in hubs)

    async with AsyncExitStack() as stack:
        watchers = [await stack.enter_async_context(await as_kubelet(api, prices.selected)) for api in apis]
        before = carried()
        for count in range(1, _EDITS + 1):
            await prices.edit()
            await asyncio.gather(*(each.wait_for(count) for each in watchers))
            for _, other in hubs:
                await other.reset()  # real edits are hours apart, so each needs a new connection
            await asyncio.sleep(1)
        one, ours = (after - earlier for after, earlier in zip(carried(), before, strict=True))
    exact = all(each.digests[:_EDITS] == watchers[0].digests[:_EDITS] for each in watchers)
    figure = f"{ours / 1e3:,.0f} KB, {ours / one:.3f} of a direct watcher's {one / 1e3:,.0f} KB"
    for hub, _ in hubs:
        await hub.process.kill()
    return [Row(f"{_EDITS} edits of a 500 KB ConfigMap, {_NODES} nodes", figure, "0.25", exact and ours <= one / 4)]


async def _dense_node(site: Site) -> list[Row]:
    cluster, added = site.cluster, []
    inside = f"/api/v1/namespaces/{await cluster.create_namespace('dense')}"
    selected = []
    for number in range(_DENSE):
        path = f"{inside}/{'secrets' if number % 2 else 'configmaps'}"
        await cluster.admin.write("POST", path, {"metadata": {"name": f"n{number}"}, "data": {"a": "abcd" * 1000}})
        selected.append(f"{path}?fieldSelector=metadata.name%3Dn{number}")
    # The hub passes on a watch with a parameter that it does not know.
    for name, extra in (("passed", "&unknown=1"), ("shared", "")):
        hub = await site.add_hub(name)
        await _bind(site, "view-all", "cluster-admin", {"kind": "User", "name": f"system:node:{hub.name}"})
        await cluster.wait_for_access(f"system:node:{hub.name}", [], {"verb": "list", "resource": "secrets"})
        await hub.becomes_healthy()
        before = memory(hub.process.pid)
        async with AsyncExitStack() as stack:
            for each in selected:
                await stack.enter_async_context(await as_kubelet(hub.api, each + extra))
            await hub.cache_saved()
            added.append(memory(hub.process.pid) - before)
        await hub.process.kill()
    figure = f"{added[1]:.1f} MB; passed on {added[0]:.1f} MB"
    return [Row(f"A hub's memory for {_DENSE} watches of ConfigMaps and Secrets", figure)]


async def _bind(site: Site, prefix: str, role: str, subject: dict[str, str]) -> None:
    binding = {"metadata": {"generateName": prefix}, "roleRef": {"kind": "ClusterRole", "name": role}}
    await site.cluster.admin.write("POST", f"{_RBAC}/clusterrolebindings", binding | {"subjects": [subject]})


async def _fleet(site: Site, gateway: Gateway, prices: MountedConfigMap, hubs: int) -> Row:
    """Each hub dials the gateway and fetches the same edit, a hundred at a time."""
    cluster, tasks, turns = site.cluster, TaskOwner(), asyncio.Semaphore(_AT_ONCE)
    listed = (await cluster.admin.get(prices.selected, {"Accept": PROTOBUF})).body
    base = deltas.digest(decode_list(listed, Encoding.PROTOBUF).items[0])
    users = [cluster.identity(f"hub-{hubs}-{number}", "fleet") for number in range(hubs // _HUBS_OF_A_USER)]
    contexts = [client_tls(cluster.ca_file, each) for each in users]
    which = ("/v1/configmaps", prices.namespace, prices.name, await prices.edit(), Encoding.PROTOBUF, False, base)

    async def fetch(tls: ssl.SSLContext) -> bool:
        async with turns:
            connection = GatewayConnection(await dial(Endpoint("127.0.0.1", gateway.port), tls, Traffic(), 60), 10, 60)
            tasks.spawn(connection.run())
            with closing(connection.subscribe(lambda number: Fetch(number, *which), lambda _: None)) as asked:
                answer = await asked.next()
        return isinstance(answer, Fetched) and answer.based

    pid, reads = gateway.process.pid, _reads(gateway)
    before = cpu_seconds(pid)
    try:
        based = await asyncio.gather(*(fetch(tls) for tls in contexts * _HUBS_OF_A_USER))
    finally:
        await tasks.close()
    figure = f"{cpu_seconds(pid) - before:.1f} s of CPU, {peak_memory(pid):.0f} MB, {_reads(gateway) - reads} lists"
    return Row(f"The gateway, for one edit on {hubs:,} hubs", figure, "each gets a delta", all(based))


def _reads(gateway: Gateway) -> int:
    return sum((each.user, each.resource) == (gateway.user, "configmaps") for each in gateway.site.cluster.audited())


async def _measure(folder: Path, log: ProgressLog) -> list[Row]:
    if not (etcd := os.environ.get("YURTHUB_TEST_ETCD")):
        return [Row("sendInitialEvents needs etcd 3.5 or later in YURTHUB_TEST_ETCD", "not measured", met=False)]
    async with start_cluster(folder, etcd=Path(etcd)) as cluster, start_site(cluster, "watches") as site:
        log.say("Watches that begin with the objects")
        rows = await _initial_events(site)
        log.say("A ConfigMap on every node")
        gateway, prices = await start_gateway(site), MountedConfigMap(cluster, "default")
        await prices.create()
        rows += await _config_map(site, gateway, prices)
        log.say("A dense node")
        rows += await _dense_node(site)
        log.say("A fleet at the gateway")
        await _bind(site, "fleet", "cluster-admin", {"kind": "Group", "name": "fleet"})
        await cluster.wait_for_access("any", ["fleet"], {"verb": "list", "resource": "configmaps"})
        return rows + [await _fleet(site, gateway, prices, hubs) for hubs in _FLEETS]


if __name__ == "__main__":
    sys.exit(run_part(_measure))
