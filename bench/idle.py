"""Measures what a real node sends over its link while nothing happens, and how much of that the hub itself causes.

`python -m bench.idle [MINUTES]` measures for ten minutes, or that many.
"""

from __future__ import annotations

import asyncio
import sys
import time
from collections import Counter
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from bench.report import Row, run_part
from lab.cluster import start_cluster
from lab.joining import start_signers
from lab.manager import WORKLOAD_CONTROLLERS, install_chart, invite_to, register_neighbour, start_manager
from lab.node import Node, missing, start_node, web_pod
from lab.node.add_ons import DNS_ADDRESS, prepare_add_ons, start_add_ons
from lab.node.image import IMAGE
from lab.node.product import chart_values
from lab.processes import eventually
from lab.rollout import SLICES
from lab.script import ProgressLog
from lab.shop import DEFAULT, create_shop_objects
from lab.site import Site, start_site
from lab.traffic import HUB, Category, TrafficBreakdown

_MOST, _MOST_OWN = 20, 4
SETTLE_SECONDS = 60
_PATIENCE = 300
_WORTH_A_ROW = 0.05
_LEASES = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases"


@dataclass(frozen=True)
class Metered:
    """A real node, with the breakdown of its link's bytes."""

    role: str
    node: Node
    traffic: TrafficBreakdown


async def start_metered(site: Site, role: str, *flags: object, as_packets: bool = False) -> Metered:
    """Starts a node as `yurthub install` leaves it: joined by a token, with kubelet and add-ons on the TLS port."""
    cluster, traffic = site.cluster, TrafficBreakdown(site.folder / "keys", as_packets=as_packets)
    leads = "--enable-coordinator" in flags
    join = (await invite_to(cluster, site.pool if leads else "")).flags
    node = await start_node(
        site, "a", *flags, join=join, program=traffic.program, tap=traffic.tap, tls_port=10268, cluster_dns=DNS_ADDRESS
    )
    await start_add_ons(cluster, node)
    for pod in (
        web_pod(f"stock-{site.pool}", node.name, labels={"app": "stock"}),
        web_pod(f"till-{site.pool}", node.name, config_map="prices", secret="safe"),
        web_pod(f"kiosk-{site.pool}", node.name),
    ):
        await cluster.admin.write("POST", f"{DEFAULT}/pods", pod)
    await eventually(lambda: is_at_work(node, leads=leads), f"{node.name} to be at work", _PATIENCE)
    return Metered(role, node, traffic)


async def is_at_work(node: Node, *, leads: bool) -> bool:
    """Returns whether the node is fully working. A broken node would send little, and so look cheap."""
    pods: Any = await node.hub.cluster.admin.read(f"/api/v1/pods?fieldSelector=spec.nodeName%3D{node.name}")
    ready = [
        each["ready"] for pod in pods["items"] for each in pod["status"].get("containerStatuses") or [{"ready": 0}]
    ]
    status = await node.hub.status()
    mirror = status["resources"].get(SLICES, {})
    programs = all(each.running for each in node.programs.values()) and await _renews_its_lease(node)
    return programs and len(ready) >= 5 and all(ready) and mirror.get("live") and (status["role"] == "leader") == leads


async def _renews_its_lease(node: Node) -> bool:
    """Returns whether the Lease is current. Pods still show as ready when their kubelet cannot reach the apiserver."""
    reply = await node.hub.cluster.admin.get(f"{_LEASES}/{node.name}")
    if reply.status != 200:
        return False
    lease = reply.json["spec"]
    return bool(time.time() < datetime.fromisoformat(lease["renewTime"]).timestamp() + lease["leaseDurationSeconds"])


def _rows(role: str, carried: int, items: Counter[Category], seconds: float, at_work: bool) -> list[Row]:
    def daily(size: float) -> float:
        return size / seconds * 86400 / 1e6

    def parts(own: bool) -> list[Row]:
        chosen = [(category, daily(size)) for category, size in items.most_common() if (category.who == HUB) == own]
        named = [
            (category.what if own else ": ".join(category), size) for category, size in chosen if size >= _WORTH_A_ROW
        ]
        named.append(("the rest", sum(size for _, size in chosen if size < _WORTH_A_ROW)))
        return [Row(f"    {name}", f"{size:.2f}") for name, size in named]

    # Bytes that cannot be attributed to a client count against the hub.
    clients = daily(sum(size for category, size in items.items() if category.who != HUB))
    total, own = daily(carried), daily(carried) - clients
    return [
        Row(f"Link bytes of {role}, idle", f"{total:.1f} MB a day", f"{_MOST} MB a day", total <= _MOST),
        Row("  the hub's own", f"{own:.1f} MB a day", f"{_MOST_OWN} MB a day", own <= _MOST_OWN),
        *parts(own=True),
        Row("  its clients'", f"{clients:.1f} MB a day"),
        *parts(own=False),
        Row("  bytes that were itemised", f"{items.total():,} of {carried:,}"),
        Row("  the node was still at work", str(at_work), "True", at_work),
    ]


async def measure(folder: Path, log: ProgressLog, minutes: float = 10) -> list[Row]:
    if lacking := missing():
        return [Row("Link bytes of an idle node", f"needs {'; '.join(lacking)}", f"{_MOST} MB a day", met=False)]
    values = chart_values(IMAGE)
    values["manager"]["replicas"] = 0  # a process stands in for the pod
    async with start_cluster(folder) as cluster, start_site(cluster, "alone") as one, start_site(cluster, "led") as two:
        log.say("Starting two real nodes: one alone, and one that leads a pool and runs its coordinator")
        await asyncio.gather(
            start_signers(cluster, *WORKLOAD_CONTROLLERS), cluster.start_scheduler(), install_chart(cluster, values)
        )
        await asyncio.gather(start_manager(cluster), prepare_add_ons(cluster))
        await create_shop_objects(cluster)
        alone = await start_metered(one, "a node with no pool")
        await register_neighbour(cluster, two.pool)
        leader = await start_metered(two, "a pool's leader", "--enable-coordinator", "--nodepool-name", two.pool)
        log.say(f"Letting them settle for {SETTLE_SECONDS} s")
        await asyncio.sleep(SETTLE_SECONDS)
        log.say(f"Counting for {minutes:g} minutes")
        began, before = (
            time.monotonic(),
            [(each, each.node.hub.link.bytes, each.traffic.so_far()) for each in (alone, leader)],
        )
        await asyncio.sleep(minutes * 60)
        seconds = time.monotonic() - began
        used = [
            (each, each.node.hub.link.bytes - count, each.traffic.so_far() - items) for each, count, items in before
        ]
        return [
            row
            for each, count, items in used
            for row in _rows(each.role, count, items, seconds, await is_at_work(each.node, leads=each is leader))
        ]


if __name__ == "__main__":
    sys.exit(run_part(lambda folder, log: measure(folder, log, *map(float, sys.argv[1:2]))))
