"""Runs a shop on two real nodes: a till on one calls a Service whose pod is on the other."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from lab import autonomy
from lab.cluster import start_cluster
from lab.go_clients import build_client
from lab.joining import start_signers
from lab.manager import install_chart, start_manager
from lab.node import Container, Lan, Node, start_lan, start_node, web_pod
from lab.node.add_ons import DNS_ADDRESS, prepare_add_ons, start_add_ons, use_short_token
from lab.processes import eventually
from lab.shop import DEFAULT
from lab.site import Site, start_site

TOLERATION_SECONDS = 10
GRACE_SECONDS = 30
PATIENCE = 300


class TwoNodes:
    """Deploys the till on the `front` node and the stock on the `back` node, and puts them through outages."""

    def __init__(self, site: Site, lan: Lan, front: Node, back: Node) -> None:
        self.site, self.cluster, self.lan = site, site.cluster, lan
        self.front, self.back = self.nodes = front, back

    async def open(self, cni: Path, cni_flags: Sequence[str]) -> None:
        write = self.cluster.admin.write
        for node in self.nodes:
            node.machine.write_config("cni-daemon", cni.read_bytes(), 0o755)
            await start_add_ons(self.cluster, node, ["/opt/config/cni-daemon", *cni_flags])
        service = {"selector": {"app": "stock"}, "ports": [{"port": 80, "targetPort": 8080}]}
        await write("POST", f"{DEFAULT}/services", {"metadata": {"name": "stock"}, "spec": service})
        for app, node in (("till", self.front), ("stock", self.back)):
            pod = web_pod(app, node.name, labels={"app": app}, readiness_probe=app == "stock")
            use_short_token(pod["spec"])
            template = {"metadata": {"labels": {"app": app}}, "spec": pod["spec"]}
            replicas = {
                "metadata": {"name": app},
                "spec": {"selector": {"matchLabels": {"app": app}}, "template": template},
            }
            await write("POST", "/apis/apps/v1/namespaces/default/replicasets", replicas)
        await self.stock_answers()

    async def running(self) -> dict[str, Container]:
        """Returns the running containers of both nodes, by pod name."""
        return {
            each.pod: each
            for node in self.nodes
            if node.machine.pid
            for each in await node.containers()
            if each.running
        }

    async def pod(self, app: str) -> Container:
        async def found() -> Container | None:
            return next((each for name, each in (await self.running()).items() if name.startswith(app)), None)

        container: Container = await eventually(found, f"{app} to run", PATIENCE)
        return container

    async def stock_answers(self) -> None:
        """Waits until the till reaches the Service by its name."""
        till = await self.pod("till")

        async def answers() -> bool:
            asked = await self.front.exec("default", till.pod, "timeout", 3, "wget", "-qO-", "http://stock")
            return asked.out == "stock\n"

        await eventually(answers, "the till to reach the stock", PATIENCE)

    async def rules_send_to(self, address: str, wanted: bool = True) -> None:
        """Waits until the front node's kube-proxy sends traffic to the address, or until it no longer does."""

        async def matches() -> bool:
            rules = (await self.front.run("nft", "list", "table", "ip", "kube-proxy")).checked()
            # An endpoint's own chain stays for a while after the last rule that leads to it.
            return any("goto" in line and f"__{address}/8080" in line for line in rules.splitlines()) == wanted

        await eventually(matches, f"the rules {'to have' if wanted else 'to lose'} {address}", PATIENCE)

    async def cut(self) -> None:
        """Cuts both links to the cloud, and waits until both hubs have noticed."""
        for node in self.nodes:
            await node.hub.link.cut()

        async def offline() -> bool:
            return not any([await node.hub.reaches_cloud() for node in self.nodes])

        await eventually(offline, "the hubs to miss the cloud")

    async def restore(self) -> None:
        for node in self.nodes:
            await node.hub.link.restore()

    async def reboot(self) -> None:
        """Cuts the power of the nodes and the coordinator once the hubs have saved their caches, and restores it."""
        for node in self.nodes:
            await node.hub.cache_saved()
        await asyncio.gather(self.site.coordinator.kill(), *(node.power_off() for node in self.nodes))
        await asyncio.gather(self.site.coordinator.start(), *(node.power_on() for node in self.nodes))

    async def cloud_endpoints(self) -> dict[str, bool]:
        """Returns the stock's addresses as the cloud lists them, and whether each is ready."""
        slices: Any = await self.cluster.admin.read(
            "/apis/discovery.k8s.io/v1/endpointslices?labelSelector=kubernetes.io/service-name=stock"
        )
        listed = [each for whole in slices["items"] for each in whole["endpoints"] or ()]
        return {each["addresses"][0]: each["conditions"]["ready"] for each in listed}


@asynccontextmanager
async def open_two_nodes(folder: Path, *cni: Any) -> AsyncIterator[TwoNodes]:
    """Starts the shop in a cluster of its own that evicts soon.

    `cni` is a CNI daemon's program and flags, to use in place of the lab's own.
    """
    async with (
        start_cluster(folder, *autonomy.apiserver_flags(TOLERATION_SECONDS)) as cluster,
        start_site(cluster, "shop") as site,
    ):
        lan = await start_lan(site)
        await asyncio.gather(
            start_signers(cluster, *autonomy.CONTROLLERS, flags=autonomy.controller_flags(GRACE_SECONDS)),
            install_chart(cluster, {"coordinator": {"replicas": 0}}),
            lan.start_coordinator("a", "b"),
        )
        await asyncio.gather(start_manager(cluster), prepare_add_ons(cluster))
        for elsewhere in ("elsewhere-1", "elsewhere-2"):
            await autonomy.BareNode(cluster, elsewhere).turn_on()
        nodes = [start_node(site, each, tls_port=10268, lan=lan, cluster_dns=DNS_ADDRESS, pooled=True) for each in "ab"]
        shop = TwoNodes(site, lan, *await asyncio.gather(*nodes))
        await shop.open(cni[0] if cni else await build_client("routes", folder), cni[1:])
        yield shop
