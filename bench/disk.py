"""Measures the bytes that an idle node of a shop writes to its disk in a day. It needs root, for loop devices.

`python -m bench.disk [--peer NAME=COMMAND]`. Each contender's node has an ext4 file system of its own, and the count is
that block device's, so it includes the journal. It takes twelve minutes, and other load does not change the result.
"""

from __future__ import annotations

import asyncio
import os
import sys
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path

from bench.contenders import ALONE, POOL, Contender, Nodes, parse_peers, start_next_site
from bench.node_clients import DEFAULT, SERVICES, Client, Kubelet, allow_add_ons, named
from bench.report import Row, run_part
from bench.shop.workload import NODES_IN_SITE, OTHER_NODES
from lab import many_sites
from lab.api import JSON, PROTOBUF, Api
from lab.cluster import Cluster, start_cluster
from lab.processes import eventually, run
from lab.rollout import SLICES_PATH
from lab.script import ProgressLog
from lab.simulated_fleet import NODE_STATUS_SECONDS, for_each
from lab.site import Site
from yurthub.diskcache.tokens import MOST_FOR_A_POD

_MOST_MB, _DAY = 20, 86400
_STEADY_SECONDS, _SETTLE_SECONDS, _OUTAGE_SECONDS = 600, 20, 20
_TOKEN_SECONDS = 2880  # kubelet renews a token of an hour at four fifths of its life
_BETWEEN_TOKENS = 3
_AS_KUBEADM = "--experimental-watch-progress-notify-interval=5s"  # with which each bookmark has a new version
_ADD_ONS = {
    "kube-proxy": (SERVICES, SLICES_PATH),
    "coredns": (SERVICES, SLICES_PATH, "/api/v1/namespaces"),
    "flanneld": (many_sites.NODES,),
}
_PODS = (*_ADD_ONS, "till", "stock", "kiosk")
_VOLUMES = [{"name": "a", "configMap": {"name": "prices"}}, {"name": "b", "secret": {"secretName": "safe"}}]
_OTHERS = [f"shop-{1 + each // NODES_IN_SITE:03}-till-{each % NODES_IN_SITE}" for each in range(OTHER_NODES)]
_STEADY, _TOKENS, _HOURLY = "heartbeats and watches", "new tokens", "hourly saves"


async def _mount_disk(site: Site) -> None:
    image = site.folder.with_suffix(".img")
    whole = "lazy_itable_init=0,lazy_journal_init=0"  # or the kernel would finish it while we count
    (await run("mkfs.ext4", "-b", 4096, "-E", whole, image, "512M")).checked()
    (await run("mount", "-o", "loop", image, site.folder)).checked()
    site.on_close(lambda: run("umount", "--lazy", site.folder))


class _Node:
    """One contender's node: its disk, its clients, and what each part of a day writes."""

    def __init__(self, contender: Contender, site: Site, nodes: Nodes) -> None:
        self.contender, self.site, self._folder = contender, site, site.folder
        self.server, self.links = nodes.servers[0], nodes.links
        api = self.server.api
        self.kubelet = Kubelet(api, self.server.node)
        self.add_ons = {name: Client(api, name, JSON if name == "flanneld" else PROTOBUF) for name in _ADD_ONS}
        self.clients = (self.kubelet, *self.add_ons.values())
        self.written: dict[str, float] = {}

    async def start(self, admin: Api) -> None:
        await self.kubelet.register(admin, dict.fromkeys(_PODS, _VOLUMES))
        await self.kubelet.start()
        for path in (named(f"{DEFAULT}/configmaps", "prices"), named(f"{DEFAULT}/secrets", "safe")):
            await self.kubelet.follow(path)
        for pod in _PODS:
            await self.renew_token(pod)
            for path in _ADD_ONS.get(pod, ()):
                await self.add_ons[pod].follow(path)
        await self.add_ons["kube-proxy"].follow(self.kubelet.own_node)
        for _ in range(MOST_FOR_A_POD):  # from then on, each new token makes a hub forget an old one
            await for_each(_PODS, self.renew_token)
        await self.kubelet.report()

    async def renew_token(self, pod: str) -> None:
        token = await self.kubelet.token_for(pod)
        if pod in self.add_ons:
            await self.add_ons[pod].use_token(token)

    async def bytes_written(self) -> int:
        (await run("sync", "--file-system", self._folder)).checked()
        device = self._folder.stat().st_dev
        return int(Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}/stat").read_text().split()[6]) * 512

    async def restarts_offline(self) -> None:
        """Kills the proxy. Raises unless it then has every list that its clients follow, and the pods' tokens."""
        await self.server.process.kill()
        await self.server.process.start()
        for client in self.clients:
            for path in client.informers:
                await client.list(path)
        await for_each(_PODS, self.kubelet.token_for)


@asynccontextmanager
async def _counting(nodes: Sequence[_Node], part: str, times_a_day: float) -> AsyncIterator[None]:
    """Counts a part of the day, less what the steady part writes in that time."""
    began, before = time.monotonic(), [await each.bytes_written() for each in nodes]
    yield
    for node, had in zip(nodes, before, strict=True):
        steady = node.written.get(_STEADY, 0) * (time.monotonic() - began) / _DAY
        node.written[part] = max((await node.bytes_written() - had) / 1e6 - steady, 0) * times_a_day


async def _steady(admin: Api, nodes: Sequence[_Node]) -> None:
    """Has each Node report every five minutes. Returns when each flannel has seen that."""
    flannels = [each.add_ons["flanneld"].informers[many_sites.NODES] for each in nodes]
    began, before = time.monotonic(), [each.events for each in flannels]
    reports = len(_OTHERS) * _STEADY_SECONDS // NODE_STATUS_SECONDS
    for number in range(reports):
        await many_sites.report(admin, _OTHERS[number % len(_OTHERS)], time.time())
        if number % len(_OTHERS) == len(_OTHERS) // 2:
            await asyncio.gather(*(each.kubelet.report() for each in nodes))
        await asyncio.sleep(began + _STEADY_SECONDS * (number + 1) / reports - time.monotonic())
    await eventually(
        lambda: all(it.events >= had + reports for it, had in zip(flannels, before, strict=True)), "events"
    )


async def _fill(cluster: Cluster) -> None:
    admin = cluster.admin
    await allow_add_ons(cluster)
    await admin.write("POST", f"{DEFAULT}/configmaps", {"metadata": {"name": "prices"}, "data": {"tea": "2"}})
    await admin.write("POST", f"{DEFAULT}/secrets", {"metadata": {"name": "safe"}, "stringData": {"code": "1"}})
    await for_each(_OTHERS, lambda name: many_sites.add_node(admin, name, name.partition("-till")[0]))
    for number in range(4):
        await many_sites.SpreadService(admin, "default", f"app-{number}", _OTHERS).create(topology=None)


def _rows(node: _Node, peers: Sequence[_Node]) -> list[Row]:
    total, name = sum(node.written.values()), node.contender.name
    parts = [Row(f"  {part}", f"{size:,.1f}") for part, size in node.written.items()]
    if node in peers:
        return [Row(f"{name} (MB a day)", f"{total:,.1f}"), *parts]
    bound = min([_MOST_MB, *(sum(each.written.values()) for each in peers)])
    name = "A pool's leader and its coordinator" if node.contender is POOL else "A hub"
    return [Row(f"{name} (MB a day)", f"{total:,.1f}", f"under {bound:.3g}", total < bound), *parts]


async def _measure(peers: Sequence[Contender], folder: Path, log: ProgressLog) -> list[Row]:
    if os.geteuid() or not (etcd := os.environ.get("YURTHUB_TEST_ETCD")):
        return [Row("It needs root, and etcd 3.5 in YURTHUB_TEST_ETCD", "not measured", met=False)]
    async with start_cluster(folder, etcd=Path(etcd), etcd_flags=[_AS_KUBEADM]) as cluster, AsyncExitStack() as stack:
        log.say(f"Creating {len(_OTHERS)} other Nodes, and starting each contender's")
        await _fill(cluster)
        nodes = []
        for contender in (ALONE, POOL, *peers):
            site = await stack.enter_async_context(start_next_site(cluster))
            await _mount_disk(site)
            nodes.append(node := _Node(contender, site, await contender.start(site, "a", True)))
            for client in node.clients:
                stack.push_async_callback(client.close)
            await node.start(cluster.admin)
        ours, others = nodes[:2], nodes[2:]
        await asyncio.sleep(_SETTLE_SECONDS)

        log.say(f"Counting for {_STEADY_SECONDS} s")
        async with _counting(nodes, _STEADY, _DAY / _STEADY_SECONDS):
            await _steady(cluster.admin, nodes)
        log.say("Renewing each pod's token")
        async with _counting(nodes, _TOKENS, _DAY / _TOKEN_SECONDS):
            for pod in _PODS:
                await asyncio.gather(*(each.renew_token(pod) for each in nodes), asyncio.sleep(_BETWEEN_TOKENS))
        for client in (client for each in nodes for client in each.clients):
            client.check()
            await client.close()

        # A hub that loses its link saves at once all that it would otherwise save hourly. A coordinator does not.
        await asyncio.gather(*(each.site.coordinator.kill() for each in ours))
        log.say("Cutting the links, and restarting our hubs")
        async with _counting(ours, _HOURLY, 24):
            await asyncio.gather(*(link.cut() for each in ours for link in each.links), asyncio.sleep(_OUTAGE_SECONDS))
        await asyncio.gather(*(each.restarts_offline() for each in ours))
    return [row for each in nodes for row in _rows(each, others)]


if __name__ == "__main__":
    sys.exit(run_part(partial(_measure, parse_peers(__doc__))))
