"""Measures what a site's own Leases add in memory, CPU and link bytes, and what they save an elected application.

`python -m bench.leases [MINUTES]` runs four sites of three hubs side by side for ten minutes, or that many. They have
no kubelets, whose traffic would hide a difference this small.
"""

from __future__ import annotations

import asyncio
import json
import os
import sys
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path

from bench.report import Row, run_part
from lab.api import Api
from lab.cluster import Cluster, start_cluster
from lab.failover import APP, may_elect
from lab.go_clients import build_client
from lab.manager import install_chart, register
from lab.processes import Daemon, eventually, free_port
from lab.script import ProgressLog
from lab.site import Site, start_site
from lab.site_etcd import start_etcd_pods
from lab.usage import cpu_seconds, memory

_MOST_ADDED = 0.2
_SETTLE_SECONDS = 60
_NODES = "abc"


@dataclass
class _Shop:
    site: Site
    coordinators: Sequence[Daemon]
    etcds: Sequence[Daemon] = ()
    pair: Sequence[Api] = ()

    @property
    def programs(self) -> list[Daemon]:
        return [*(each.process for each in self.site.hubs), *self.coordinators, *self.etcds]

    def usage(self) -> tuple[int, float]:
        return self.site.link_bytes, sum(cpu_seconds(each.pid) for each in self.programs)

    async def leaders(self) -> int:
        return sum([(await each.get("/")).status == 200 for each in self.pair])


async def _open(site: Site, etcd: Path | None) -> _Shop:
    """Starts what the chart runs for a pool of three: two coordinators, or three that each have an etcd."""
    if etcd:
        pods = (await start_etcd_pods(site, etcd, 3, *_NODES)).pods
        shop = _Shop(site, [each.coordinator for each in pods], [each.etcd for each in pods])
    else:
        await site.issue_certificates(*_NODES)
        standby = site.make_coordinator(port := free_port(), "--data-dir", site.folder / "standby")
        site.coordinator_url += f",https://127.0.0.1:{port}"
        await asyncio.gather(site.start_coordinator(), standby.start())
        shop = _Shop(site, [site.coordinator, standby])
    for short in _NODES:
        await register(site.cluster, site.node_name(short), site.pool)
        await site.add_hub(short, pooled=True)
    await site.leader()
    return shop


async def _start_pair(shop: _Shop, elector: Path) -> None:
    site, cluster = shop.site, shop.site.cluster
    objects = {"apiVersion": "v1", "kind": "List", "items": may_elect(APP)}
    (await cluster.kubectl("apply", "-f", "-", stdin=json.dumps(objects))).checked()
    issued = await cluster.admin.write("POST", f"/api/v1/namespaces/default/serviceaccounts/{APP}/token", {"spec": {}})
    for hub in site.hubs[:2]:
        address = f"127.0.0.1:{free_port()}"
        flags = ("-server", f"http://127.0.0.1:{hub.proxy_port}", "-name", hub.name, "-listen", address)
        pod = Daemon(hub.folder / "elector.log", elector, *flags, env={"TOKEN": issued["status"]["token"]})
        shop.pair = [*shop.pair, api := Api(f"http://{address}")]
        site.on_close(pod.kill)
        site.on_close(api.close)
        await pod.start()
    await eventually(shop.leaders, "a leader", 120)


async def _cluster(stack: AsyncExitStack, folder: Path, patterns: list[str]) -> Cluster:
    folder.mkdir()
    cluster = await stack.enter_async_context(start_cluster(folder))
    await install_chart(cluster, {"pools": {"siteLeases": patterns}, "coordinator": {"replicas": 0}})
    return cluster


def _each(programs: Sequence[Daemon]) -> float:
    return sum(memory(each.pid) for each in programs) / len(programs)


async def measure(folder: Path, log: ProgressLog, minutes: float = 10) -> list[Row]:
    if not (etcd := os.environ.get("YURTHUB_TEST_ETCD")):
        return [Row("A site's own Leases", "needs etcd 3.5 in YURTHUB_TEST_ETCD", met=False)]
    elector = await build_client("elector", folder)
    async with AsyncExitStack() as stack:
        log.say("Starting two clusters, one with pools.siteLeases. Each has an idle site, and one with an elected pair")
        shops = []
        for name, patterns in (("default", []), ("own", [f"default/{APP}"])):
            cluster = await _cluster(stack, folder / name, patterns)
            for pool in ("idle", "elects"):
                site = await stack.enter_async_context(start_site(cluster, pool))
                shops.append(await _open(site, Path(etcd) if patterns else None))
            await _start_pair(shops[-1], elector)
        await asyncio.sleep(_SETTLE_SECONDS)
        log.say(f"Counting for {minutes:g} minutes")
        began, before = time.monotonic(), [each.usage() for each in shops]
        await asyncio.sleep(minutes * 60)
        seconds, used = time.monotonic() - began, list(zip(before, (each.usage() for each in shops), strict=True))
        daily = [(end[0] - start[0]) / seconds * 86400 / 1e6 for start, end in used]
        cpu = [(end[1] - start[1]) / seconds for start, end in used]
        plain, own = shops[1], shops[3]
        added, works = (daily[2] - daily[0]) / len(_NODES), [await each.leaders() for each in (plain, own)] == [1, 1]
        totals = [sum(memory(each.pid) for each in shop.programs) for shop in (plain, own)]
        hubs = [_each([each.process for each in shop.site.hubs]) for shop in (plain, own)]
        return [
            Row("Link bytes of an idle hub", f"{daily[0] / len(_NODES):.2f} MB a day"),
            Row("  added by site Leases", f"{added:.2f} MB a day", f"{_MOST_ADDED} MB a day", added <= _MOST_ADDED),
            Row("Link bytes of a pair, with the cloud's Lease", f"{daily[1] - daily[0]:.1f} MB a day"),
            Row("  with the site's", f"{daily[3] - daily[2]:.1f} MB a day"),
            Row("Memory of a hub, without and with", f"{hubs[0]:.1f} and {hubs[1]:.1f} MB"),
            Row("  of a coordinator", f"{_each(plain.coordinators):.1f} and {_each(own.coordinators):.1f} MB"),
            Row("  of an etcd", f"{_each(own.etcds):.1f} MB"),
            Row("  of the site", f"{totals[0]:.0f} and {totals[1]:.0f} MB"),
            Row("CPU of the site, without and with", f"{cpu[1]:.1%} and {cpu[3]:.1%} of a core"),
            Row("Each pair still had one leader", str(works), "True", works),
        ]


if __name__ == "__main__":
    sys.exit(run_part(lambda folder, log: measure(folder, log, *map(float, sys.argv[1:2]))))
