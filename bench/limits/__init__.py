"""Sends input past each stated limit to real programs under a memory cap, while a bystander lists and watches.

`python -m bench.limits [hub] [sources] [coordinator] [relay] [gateway] [files]` runs some of the parts.

Each part is a module. `senders` has the misbehaving clients, `http_cases` the cases that all HTTP ports share, and
`trial` runs a case and judges it.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from bench.limits import coordinator, files, gateway, hub, relay, sources
from bench.report import Row
from lab.cluster import start_cluster
from lab.rollout import Rollout
from lab.script import ProgressLog
from lab.site import start_site
from lab.usage import allow_many_sockets

PARTS = {
    "hub": hub.measure,
    "sources": sources.measure,
    "coordinator": coordinator.measure,
    "relay": relay.measure,
    "gateway": gateway.measure,
    "files": files.measure,
}


async def measure(folder: Path, log: ProgressLog, parts: Sequence[str] = ()) -> list[Row]:
    allow_many_sockets()
    rows = []
    async with start_cluster(folder) as cluster:
        rollout = Rollout(cluster.admin, await cluster.create_namespace("rollout"), large=10, small=40)
        await rollout.create()
        for name in parts or PARTS:
            log.say(f"Past the limits: {name}")
            async with start_site(cluster, name) as site:
                rows += await PARTS[name](site, rollout)
    return rows
