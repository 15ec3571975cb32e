"""Measures what all the watches of an idle node cost its link, while other nodes and pods change.

`python -m bench.idle_watches [MINUTES]` measures for twenty minutes, or that many.
"""

from __future__ import annotations

import asyncio
import itertools
import os
import sys
import time
from collections import Counter
from pathlib import Path

from bench.idle import SETTLE_SECONDS, is_at_work, start_metered
from bench.report import Row, run_part
from kubewire.runtime.tasks import first_of
from lab.cluster import Cluster, start_cluster
from lab.gateway import start_gateway
from lab.joining import start_signers
from lab.manager import WORKLOAD_CONTROLLERS, install_chart, start_manager
from lab.node import missing
from lab.node.add_ons import prepare_add_ons
from lab.node.image import IMAGE
from lab.node.product import chart_values
from lab.rollout import SLICES
from lab.script import ProgressLog
from lab.shop import create_shop_objects
from lab.site import start_site
from lab.traffic import Category, packet_overhead

_TARGET = 1.0
_BEAT = 28
_RENEWAL = range(36, 46)
"""The sizes of a Renew and a Renewed with TLS."""
_LEASE = Category("kubelet", "update leases through the gateway")
_GATEWAY, _BEATS = Category("yurthub", "watch through the gateway"), Category("yurthub", "the gateway's heartbeat")


async def _change_others(cluster: Cluster) -> None:
    """Changes another site's Node and pod each second, and its ConfigMap and Secret every ten."""
    admin, inside = cluster.admin, "/api/v1/namespaces/default"
    pod = {"spec": {"nodeName": "far", "containers": [{"name": "a", "image": "a"}]}}
    paths = ["/api/v1/nodes", f"{inside}/pods", f"{inside}/configmaps", f"{inside}/secrets"]
    for path in paths:
        await admin.write("POST", path, {"metadata": {"name": "far"}} | (pod if path == paths[1] else {}))
    for count in itertools.count():
        for path in paths[:2] if count % 10 else paths:
            await admin.write("PATCH", f"{path}/far", {"metadata": {"annotations": {"count": str(count)}}})
        await asyncio.sleep(1)


def _rows(role: str, items: Counter[Category], seconds: float, *, working: bool, target: float = 0) -> list[Row]:
    daily = {category: size / seconds * 86400 / 1e6 for category, size in items.most_common()}
    # The hub lists only for its own watches, and to resume its clients'.
    watches = {": ".join(each): size for each, size in daily.items() if each.what.startswith(("watch ", "list "))}
    total = sum(watches.values())
    others = {name: size for each, size in daily.items() if (name := ": ".join(each)) not in watches}
    wanted = f"about {target:g}" if target else ""
    return [
        Row(f"Watches of {role} (MB a day)", f"{total:.2f}", wanted, not target or total <= 1.1 * target),
        *(Row(f"    {name}", f"{size:.2f}") for name, size in watches.items()),
        Row("  all else", f"{sum(others.values()):.2f}"),
        *(Row(f"    {name}", f"{size:.2f}") for name, size in others.items()),
        Row("  the whole link", f"{sum(daily.values()):.2f}"),
        Row("  the node was still at work", str(working), "True", working),
    ]


async def measure(folder: Path, log: ProgressLog, minutes: float = 20) -> list[Row]:
    etcd = os.environ.get("YURTHUB_TEST_ETCD")
    if lacking := missing() + ([] if etcd else ["etcd 3.5 or later in YURTHUB_TEST_ETCD"]):
        return [Row("The watches of an idle node", f"needs {'; '.join(lacking)}", met=False)]
    values = chart_values(IMAGE)
    values["manager"]["replicas"] = 0  # a process stands in for the pod
    async with (
        start_cluster(folder, etcd=Path(etcd or "")) as cluster,
        start_site(cluster, "alone") as one,
        start_site(cluster, "deltas") as two,
    ):
        log.say("Starting two real nodes, one of which has a gateway")
        await asyncio.gather(
            start_signers(cluster, *WORKLOAD_CONTROLLERS), cluster.start_scheduler(), install_chart(cluster, values)
        )
        await asyncio.gather(start_manager(cluster), prepare_add_ons(cluster))
        await create_shop_objects(cluster)
        route, streamed = await (await start_gateway(two)).add_route(), Counter[Category]()

        def tap(_up: bool, data: bytes) -> None:
            category = _BEATS if len(data) == _BEAT else _LEASE if len(data) in _RENEWAL else _GATEWAY
            streamed[category] += len(data) + packet_overhead(len(data))

        route.link.tap = lambda: tap
        plain = await start_metered(one, "a node with no gateway", as_packets=True)
        deltas = await start_metered(two, "a node with the gateway", *route.flags, as_packets=True)
        await route.link.move(deltas.node.machine.socket)
        for resource in (SLICES, "/v1/services"):
            await deltas.node.hub.reads_from(resource, "gateway")
        for each in (plain, deltas):  # a hub that found no gateway at its start goes over to it at the next change
            await cluster.admin.write("PATCH", f"/api/v1/nodes/{each.node.name}", {"metadata": {"labels": {"a": "b"}}})

        def counted() -> list[Counter[Category]]:
            return [plain.traffic.so_far(), deltas.traffic.so_far() + streamed]

        log.say(f"Letting them settle for {SETTLE_SECONDS} s")
        await asyncio.sleep(SETTLE_SECONDS)
        log.say(f"Counting for {minutes:g} minutes")
        began, before = time.monotonic(), counted()
        await first_of(_change_others(cluster), asyncio.sleep(minutes * 60))
        seconds, used = (
            time.monotonic() - began,
            [now - earlier for now, earlier in zip(counted(), before, strict=True)],
        )
        return [
            *_rows(plain.role, used[0], seconds, working=await is_at_work(plain.node, leads=False)),
            *_rows(deltas.role, used[1], seconds, working=await is_at_work(deltas.node, leads=False), target=_TARGET),
        ]


if __name__ == "__main__":
    sys.exit(run_part(lambda folder, log: measure(folder, log, *map(float, sys.argv[1:2]))))
