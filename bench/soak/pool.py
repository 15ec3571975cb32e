"""Runs the pool that is soaked, and puts it through its faults."""

from __future__ import annotations

import asyncio
import statistics
from collections.abc import Callable
from typing import Any

from bench.soak.churn import PATIENCE
from bench.soak.flatness import Reading
from lab import usage
from lab.api import Api
from lab.cluster import NODE_RBAC
from lab.gateway import start_gateway
from lab.manager import register
from lab.processes import Daemon, eventually, free_port
from lab.relay import Relay
from lab.rollout import SLICES
from lab.site import Hub, Site

# The cache would keep what nobody asks for during a month, and a stall would take 16 s to be noticed.
_FLAGS = ("--cache-max-idle", "30s", "--heartbeat-interval-seconds", 4)
_LOOKS = 7
_REST_SECONDS = 5  # for caches to be written, and freed memory to be given back


class Pool:
    """Runs three hubs, two coordinators and two gateways.

    Only the spare coordinator and gateway are killed, so that the measured ones live for the whole soak.
    """

    def __init__(self, site: Site) -> None:
        self._site, self.hubs = site, site.hubs
        self._gateway_links: dict[Hub, Relay] = {}
        self.judged: dict[str, tuple[Daemon, Api]] = {}

    async def start(self) -> None:
        site, self._spare_port = self._site, free_port()
        filters = ("-l", "app.kubernetes.io/component=filters", "-f", NODE_RBAC)
        (await site.cluster.kubectl("create", "--validate=false", *filters)).checked()
        await site.issue_certificates(*"abc")
        await site.start_coordinator()
        self._gateway, self._spare_gateway = await start_gateway(site), await start_gateway(site)
        self._spare = site.make_coordinator(self._spare_port, "--data-dir", site.folder / "spare")
        site.coordinator_url = f"https://127.0.0.1:{self._spare_port},{site.coordinator_url}"
        for short, role in zip("abc", ("leader", "deputy", "follower"), strict=True):
            await register(site.cluster, site.node_name(short), site.pool)
            candidate = f"--leader-elect={str(role != 'follower').lower()}"
            hub, gateway_link = await self._gateway.add_hub(short, *_FLAGS, candidate, pooled=True)
            self._gateway_links[hub], self.judged[f"The {role}'s hub"] = gateway_link, (hub.process, hub.management)
        self.judged["The coordinator"] = (site.coordinator, site.coordinator_client())
        self.judged["The gateway"] = (self._gateway.process, self._gateway.api)

    async def go_through_faults(self) -> None:
        """Causes one round of faults. It ends as it began, with the first hub leading."""
        first, second, follower = self.hubs
        await self._kill_the_spares()
        await self._restart_apiserver()
        await self._lead(first, without=second)
        await self._lead(second, without=first, silently=True)
        await follower.link.cut()
        await self._until(follower, lambda status: not status["cloud"]["healthy"], "miss the cloud")
        await self._lead(first, without=second)
        await follower.link.restore()
        await self.settled(self._site.coordinator_port)

    async def _restart_apiserver(self) -> None:
        cluster = self._site.cluster
        await cluster.apiserver.kill()
        await cluster.apiserver.start(wait=False)

        async def ready() -> bool:
            await asyncio.sleep(0.4)
            return (await cluster.admin.get("/readyz")).status == 200

        await eventually(ready, "the apiserver to start again", PATIENCE)

    async def _kill_the_spares(self) -> None:
        spares = (self._spare, self._spare_gateway.process)
        await asyncio.gather(*(each.start() for each in spares if not each.running))
        for gateway_link in self._gateway_links.values():
            gateway_link.target_port = self._spare_gateway.port
            await gateway_link.cut()
            await gateway_link.restore()
        await self.settled(self._spare_port)
        for gateway_link in self._gateway_links.values():
            gateway_link.target_port = self._gateway.port
        await asyncio.gather(*(each.kill() for each in spares))
        await self.settled(self._site.coordinator_port)

    async def _lead(self, leader: Hub, without: Hub, *, silently: bool = False) -> None:
        links = (without.link, self._gateway_links[without])
        for link in links:
            if silently:
                link.stall()
            else:
                await link.cut()
        await self._until(leader, lambda status: status["role"] == "leader", "lead")
        for link in links:
            await link.restore()
        await self._until(without, lambda status: status["cloud"]["healthy"], "reach the cloud")

    async def settled(self, coordinator_port: int) -> None:
        def fed(status: Any) -> bool:
            source = "gateway" if status["role"] == "leader" else "coordinator"
            mirrors = [status["resources"].get(each, {}) for each in (SLICES, "/v1/services")]
            there = status["coordinator"]["server"].endswith(f":{coordinator_port}") and status["cloud"]["healthy"]
            return there and all(each.get("live") and each["source"] == source for each in mirrors)

        for hub in self.hubs:
            await self._until(hub, fed, "be fed by way of the gateway")

    async def _until(self, hub: Hub, holds: Callable[[Any], object], what: str) -> None:
        async def held() -> object:
            await asyncio.sleep(0.4)  # asking is work for the hub too
            return holds(await hub.status())

        await eventually(held, f"{hub.name} to {what}", PATIENCE)

    async def read(self) -> dict[str, Reading]:
        """Returns a reading of each measured program: the median of several samples, since requests come and go."""
        looks: dict[str, list[Reading]] = {name: [] for name in self.judged}
        await asyncio.sleep(_REST_SECONDS)
        for _ in range(_LOOKS):
            await asyncio.sleep(0.5)
            for name, (process, api) in self.judged.items():
                tasks = await api.metric("python_asyncio_tasks")
                if not tasks:
                    raise RuntimeError(f"{name} does not tell of its tasks")
                looks[name].append(Reading(usage.memory(process.pid), tasks, await api.metric("process_open_fds")))
        return {name: Reading(*map(statistics.median, zip(*each, strict=True))) for name, each in looks.items()}
