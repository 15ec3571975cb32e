"""Runs a small application on a real node: a till that mounts a ConfigMap, a Secret and a token and calls a Service."""

from __future__ import annotations

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lab.cluster import Cluster, start_cluster
from lab.node import Container, Node, start_node, web_pod
from lab.processes import eventually
from lab.site import start_site

DEFAULT = "/api/v1/namespaces/default"
TOKEN = "/var/run/secrets/kubernetes.io/serviceaccount/token"
_LEASES = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases"
PODS = ("till", "stock-1", "kiosk")


@dataclass(frozen=True)
class Boot:
    """Says how long the application took to recover from a reboot, in seconds from kubelet's start."""

    pods_running: float
    service_answering: float


async def create_shop_objects(cluster: Cluster) -> None:
    """Creates the ConfigMap, the Secret and the Service that the shop's pods use."""
    service = {"selector": {"app": "stock"}, "ports": [{"port": 80, "targetPort": 8080}]}
    for resource, body in (
        ("configmaps", {"metadata": {"name": "prices"}, "data": {"tea": "3"}}),
        ("secrets", {"metadata": {"name": "safe"}, "stringData": {"code": "open sesame"}}),
        ("services", {"metadata": {"name": "stock"}, "spec": service}),
    ):
        await cluster.admin.write("POST", f"{DEFAULT}/{resource}", body)


class Shop:
    """Deploys the application's pods on one node, and checks that they work."""

    def __init__(self, cluster: Cluster, node: Node) -> None:
        self.cluster, self.node = cluster, node

    async def open(self) -> None:
        await create_shop_objects(self.cluster)
        await self.add_pod("stock-1", labels={"app": "stock"}, readiness_probe=True)
        await self.add_pod("till", config_map="prices", secret="safe")
        await self.add_pod("kiosk")
        await self.running()
        await self.stock_answers()

    async def add_pod(self, name: str, **settings: Any) -> None:
        await self.cluster.admin.write("POST", f"{DEFAULT}/pods", web_pod(name, self.node.name, **settings))

    async def running(self, *names: str) -> dict[str, Container]:
        """Waits until just these pods run, by default the shop's first three."""

        async def exactly() -> dict[str, Container] | None:
            found = {each.pod: each for each in await self.node.containers() if each.running}
            return found if found.keys() == set(names or PODS) else None

        containers: dict[str, Container] = await eventually(exactly, f"{', '.join(names or PODS)} to run")
        return containers

    async def in_till(self, *command: object) -> str:
        return (await self.node.exec("default", "till", *command)).out

    async def stock_answers(self) -> str:
        """Waits until the till reaches the Service by its name, and returns which pod answered."""
        answer = await eventually(lambda: self.in_till("timeout", 1, "wget", "-qO-", "http://stock"), "an answer")
        return str(answer).strip()

    async def reboot(self, *, new_addresses: bool = True) -> Boot:
        """Cuts the power once the hub has saved its cache, and times the recovery."""
        await self.node.hub.cache_saved()
        await self.node.power_off()
        await self.node.power_on(new_addresses)
        await self.running()
        pods_running = time.monotonic() - self.node.kubelet_started_at
        await self.stock_answers()
        return Boot(pods_running, time.monotonic() - self.node.kubelet_started_at)

    async def change_in_the_cloud(self) -> None:
        await self.cluster.admin.write("DELETE", f"{DEFAULT}/pods/kiosk")
        await self.add_pod("scales")
        await self.cluster.admin.write("PATCH", f"{DEFAULT}/configmaps/prices", {"data": {"tea": "4"}})

    async def changes_arrive(self) -> dict[str, Container]:
        containers = await self.running("till", "stock-1", "scales")

        async def new_price() -> bool:
            return await self.in_till("cat", "/config/tea") == "4"

        await eventually(new_price, "the new price to be mounted")
        return containers

    async def node_is_ready(self, since: str = "") -> str:
        """Waits for a Ready node whose Lease has been renewed after that time, and returns when it was."""

        async def renewed() -> str:
            lease = await self.cluster.admin.get(f"{_LEASES}/{self.node.name}")
            at = str(lease.json["spec"]["renewTime"]) if lease.status == 200 else ""
            conditions = (await self.cluster.admin.read(f"/api/v1/nodes/{self.node.name}"))["status"]["conditions"]
            ready = {each["type"]: each["status"] for each in conditions}["Ready"] == "True"
            return at if ready and at > since else ""

        return str(await eventually(renewed, "the node to be Ready"))


@asynccontextmanager
async def open_shop(folder: Path) -> AsyncIterator[Shop]:
    """Starts the application on a new node, in a cluster of its own."""
    async with start_cluster(folder) as cluster, start_site(cluster, "shop") as site:
        await cluster.start_controllers()
        shop = Shop(cluster, await start_node(site, "a"))
        await shop.open()
        yield shop
