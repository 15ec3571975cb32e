"""Measures what it costs a gateway to renew nodes' Leases. The hubs are simulated, each with its own certificate."""

from __future__ import annotations

import asyncio
import sys
import time
from pathlib import Path

from bench.report import Row, run_part
from kubewire.client.dial import Endpoint, Traffic, dial
from kubewire.runtime.tasks import TaskOwner
from lab.cluster import client_tls, start_cluster
from lab.gateway import Gateway, start_gateway
from lab.script import ProgressLog
from lab.site import start_site
from lab.usage import cpu_seconds, memory
from poolapi.deltastream import leases
from poolapi.deltastream.client import GatewayConnection
from yurthub.node_lease.channel import LeaseChannel

_NODES, _ROUNDS, _AT_ONCE = 200, 5, 4


async def _hold(gateway: Gateway, node: str, tasks: TaskOwner) -> tuple[LeaseChannel, bytes]:
    cluster, path = gateway.site.cluster, leases.lease_path(node)
    await cluster.admin.write("POST", path.rpartition("/")[0], {"metadata": {"name": node}})
    tls = client_tls(cluster.ca_file, cluster.node_identity(node))
    connection = GatewayConnection(await dial(Endpoint("127.0.0.1", gateway.port), tls, Traffic(), 60), 11, 60)
    tasks.spawn(connection.run())
    channel = LeaseChannel(connection, node, lambda _: None)
    return channel, (await channel.opened()).body


async def _measure(folder: Path, log: ProgressLog) -> list[Row]:
    async with start_cluster(folder) as cluster, start_site(cluster, "renewals") as site:
        gateway, tasks, turns = await start_gateway(site), TaskOwner(), asyncio.Semaphore(_AT_ONCE)
        site.on_close(tasks.close)

        async def renew(channel: LeaseChannel, lease: bytes) -> tuple[LeaseChannel, bytes]:
            async with turns:
                return channel, (await channel.renew(leases.with_renew_time(lease, time.time_ns() // 1000))).body

        log.say(f"Connecting {_NODES} hubs")
        await renew(*await _hold(gateway, "first", tasks))
        pid = gateway.process.pid
        before = memory(pid)
        held = [await _hold(gateway, f"node-{number}", tasks) for number in range(_NODES)]
        began = cpu_seconds(pid)
        for _ in range(_ROUNDS):
            held = await asyncio.gather(*(renew(*each) for each in held))
        return [
            Row("The gateway's CPU for a renewal", f"{(cpu_seconds(pid) - began) / _NODES / _ROUNDS * 1e3:.2f} ms"),
            Row("Its memory for a node", f"{(memory(pid) - before) / _NODES * 1e3:.0f} KB"),
        ]


if __name__ == "__main__":
    sys.exit(run_part(_measure))
