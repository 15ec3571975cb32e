"""Measures the IP bytes of a hub's reports to the cloud, and how well the hub counts its own bytes.

An idle hub reports at most 16 times a day. To have that many, its kubeconfig is spoilt and mended in turn: a problem
that costs the link nothing, and makes every second report longer than an idle hub's.
"""

from __future__ import annotations

import asyncio
import json
import math
import os
import sys
from pathlib import Path

from bench.report import Row, run_part
from kubewire.runtime.files import replace_file
from lab.autonomy import BareNode
from lab.cluster import start_cluster
from lab.manager import install_chart, register, start_manager
from lab.node.machine import PATH
from lab.processes import eventually, run
from lab.programs import HELM_PACKAGES, program
from lab.script import ProgressLog
from lab.site import Hub, start_site
from poolapi.fleet import HUBS, POOLS, REFRESH_SECONDS, HubStatus

_REPORTS = math.ceil(86400 / (0.75 * REFRESH_SECONDS))
_MOST, _MOST_ERROR = 0.1, 0.1
_INSIDE = "inside"
_AS_ETHERNET = 'ip link set lo up mtu 1500 gso_max_segs 1 && exec "$@"'


async def _nft(*words: str) -> str:
    return (await run("nft", *words, env={"PATH": PATH})).checked()


async def _counted() -> int:
    listed = json.loads(await _nft("--json", "list chain ip bench link"))["nftables"]
    return sum(each["rule"]["expr"][-1]["counter"]["bytes"] for each in listed if "rule" in each)


def _writes(hub: Hub) -> int:
    return sum((it.user, it.resource) == (f"system:node:{hub.name}", "hubs") for it in hub.cluster.audited())


async def _reported(hub: Hub, health: str) -> None:
    async def found() -> bool:
        status = HubStatus.of((await hub.cluster.admin.get(f"{HUBS}/{hub.name}")).json)
        return bool(status.health == health and status.offline_ready is not None and status.settings)

    await eventually(found, f"a report that the hub is {health}", 180)


async def measure(folder: Path, log: ProgressLog) -> list[Row]:
    async with start_cluster(folder) as cluster, start_site(cluster, "shop") as site:
        await install_chart(cluster)
        await start_manager(cluster)
        await register(cluster, name := site.node_name("a"), site.pool)
        kubelet = await BareNode(cluster, name).turn_on()
        # With no pings, nearly all that crosses is reports. The rest counts against them.
        hub = await site.make_hub("a", "--heartbeat-interval-seconds", 3600)
        rules = (f"add rule ip bench link tcp {each} {hub.link.port} counter" for each in ("sport", "dport"))
        await _nft(
            "; ".join(["add table ip bench", "add chain ip bench link { type filter hook input priority 0; }", *rules])
        )
        await hub.start()
        (await cluster.kubectl("wait", "--for=create", f"pools.yurthub.io/{site.pool}")).checked()
        await cluster.admin.write("PATCH", f"{POOLS}/{site.pool}", {"spec": {"settings": {"lb-mode": "sticky"}}})
        await _reported(hub, "healthy")
        await kubelet.turn_off()  # it changes the Node every second, and the hub watches that
        log.say(f"Counting {_REPORTS} reports")
        good, before, writes = hub.kubeconfig.read_bytes(), await _counted(), _writes(hub)
        for number in range(_REPORTS):
            replace_file(hub.kubeconfig, good if number % 2 else b"[")
            await _reported(hub, "healthy" if number % 2 else "degraded")
        total, own = await _counted(), (await hub.status())["usage"]["linkBytes"]["thisMonth"]
        each = (total - before) / (writes := _writes(hub) - writes)
        daily = each * _REPORTS / 1e6
        return [
            Row(f"IP bytes of a report, of {writes}", f"{each:,.0f}"),
            Row("  in a day", f"{daily:.3f} MB", f"{_MOST} MB", daily <= _MOST),
            Row("The hub's own count", f"{own:,} of {total:,}", "within 10%", abs(own / total - 1) <= _MOST_ERROR),
        ]


if __name__ == "__main__":
    if sys.argv[1:] == [_INSIDE]:
        sys.exit(run_part(measure))
    asyncio.run(program("etcd"))
    asyncio.run(program("helm", HELM_PACKAGES))
    inside = (sys.executable, "-m", "bench.reports", _INSIDE)
    command = ["unshare", "--map-root-user", "--net", "sh", "-c", _AS_ETHERNET, "sh", *inside]
    os.execvpe(command[0], command, os.environ | {"PATH": PATH})
