"""Runs an active and standby pair behind a Service, in a site of three real nodes that has its own Lease."""

from __future__ import annotations

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from lab.cluster import start_cluster
from lab.go_clients import build_client
from lab.joining import start_signers
from lab.manager import WORKLOAD_CONTROLLERS, install_chart, invite_to, start_manager
from lab.node import Node, start_lan, start_node
from lab.node.add_ons import DNS_ADDRESS, prepare_add_ons, start_add_ons
from lab.node.image import IMAGE, image_of
from lab.node.product import chart_values, host_folders
from lab.processes import eventually
from lab.programs import program
from lab.shop import DEFAULT
from lab.site import Site, start_site

APP = "orders"
LEASE_SECONDS = 15
_ETCD_IMAGE = "lab.invalid/etcd:1"
_SERVICE_ADDRESS = "10.96.0.80"
_PATIENCE = 300
_CALL_SECONDS = 0.3


def may_elect(account: str) -> list[dict[str, Any]]:
    """Returns a ServiceAccount in `default`, and the Role and RoleBinding that leader election needs."""
    about, rbac = (
        {"metadata": {"name": account, "namespace": "default"}},
        {"apiVersion": "rbac.authorization.k8s.io/v1"},
    )
    rule = {"apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "verbs": ["get", "create", "update"]}
    role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": account}
    binding = {"roleRef": role, "subjects": [{"kind": "ServiceAccount", "name": account}]}
    return [
        about | {"apiVersion": "v1", "kind": "ServiceAccount"},
        about | rbac | {"kind": "Role", "rules": [rule]},
        about | rbac | {"kind": "RoleBinding"} | binding,
    ]


class Pair:
    """Starts the pair's pods, calls their Service, and powers their nodes off and on."""

    def __init__(self, site: Site, nodes: list[Node], elector: Path) -> None:
        self.site, self.nodes, self._elector = site, nodes, elector

    async def start_pod(self, node: Node) -> None:
        """The pod is named after its node, and so answers with the node's name."""
        node.machine.write_config("elector", self._elector.read_bytes(), 0o755)
        volumes, mounts = host_folders("/opt/config/elector")
        probe = {"httpGet": {"port": 8080}, "periodSeconds": 1, "failureThreshold": 1}
        container = {"name": APP, "image": IMAGE, "command": ["/opt/config/elector"], "readinessProbe": probe}
        spec = {"nodeName": node.name, "serviceAccountName": APP, "volumes": volumes}
        pod = {"metadata": {"name": node.name, "labels": {"app": APP}}, "spec": spec}
        spec["containers"] = [container | {"volumeMounts": mounts}]
        await self.site.cluster.admin.write("POST", f"{DEFAULT}/pods", pod)
        await self.asks_for_the_lease(node)

    async def asks_for_the_lease(self, node: Node) -> None:
        """Waits until the node's pod has been answered twice by the site."""

        async def asked() -> bool:
            return await node.hub.management.metric("yurthub_requests_total", answered_by="site", code="200") > 1

        await eventually(asked, f"the pod on {node.name} to read the Lease", _PATIENCE, longest_pause=1)

    async def answer(self, caller: Node) -> str:
        """Calls the Service from that node. Returns who answered, or "" if nobody did at once."""
        with caller.machine.socket() as line, contextlib.suppress(OSError):
            loop = asyncio.get_running_loop()
            line.setblocking(False)
            async with asyncio.timeout(_CALL_SECONDS):
                await loop.sock_connect(line, (_SERVICE_ADDRESS, 80))
                await loop.sock_sendall(line, b"GET / HTTP/1.0\r\n\r\n")
                words = (await loop.sock_recv(line, 4096)).decode().split()
            return words[-1] if words[1:2] == ["200"] else ""
        return ""

    async def answers_from(self, node: Node, caller: Node) -> float:
        """Waits until ten calls in a row are answered by the node's pod. Returns when the first of them was."""

        async def steady() -> float | None:
            first = None
            for _ in range(10):
                if await self.answer(caller) != node.name:
                    return None
                first = first or time.monotonic()
            return first

        at: float = await eventually(steady, f"the Service to answer from {node.name}", _PATIENCE)
        return at

    async def formed(self) -> Node:
        """Waits until each node's etcd votes and all hubs use one coordinator. Returns the node that runs that."""

        async def in_use() -> Node | None:
            for node in self.nodes:
                probe = ("/bin/busybox", "wget", "-qO-", "http://127.0.0.1:10277/readyz")
                if "its 3 voters" not in (await node.run(*probe)).out:
                    return None
            pools = [(await each.hub.status())["coordinator"] for each in self.nodes]
            used = {each and each["healthy"] and each["server"] for each in pools}
            return next((each for each in self.nodes if used == {f"https://{each.network.address}:10270"}), None)

        node: Node = await eventually(in_use, "the pool and its etcd to form", _PATIENCE, longest_pause=1)
        return node


@asynccontextmanager
async def open_pair(folder: Path) -> AsyncIterator[Pair]:
    """Starts a cluster with the chart, three nodes, and the Service. It has no pods yet."""
    values: dict[str, Any] = chart_values(IMAGE) | {"pools": {"siteLeases": [f"default/{APP}"]}}
    values["manager"]["replicas"], values["coordinator"]["etcd"] = 0, {"image": _ETCD_IMAGE}
    routes, elector = [await build_client(each, folder) for each in ("routes", "elector")]
    etcd = await image_of(_ETCD_IMAGE, await program("etcd"))
    async with start_cluster(folder) as cluster, start_site(cluster, "shop") as site:
        lan = await start_lan(site)
        await asyncio.gather(
            start_signers(cluster, *WORKLOAD_CONTROLLERS), cluster.start_scheduler(), install_chart(cluster, values)
        )
        await asyncio.gather(start_manager(cluster), prepare_add_ons(cluster))
        join = (await invite_to(cluster, site.pool)).flags

        async def add_node(short: str) -> Node:
            node = await start_node(site, short, tls_port=10268, lan=lan, cluster_dns=DNS_ADDRESS, join=join)
            await node.import_image(etcd)
            node.machine.write_config("cni-daemon", routes.read_bytes(), 0o755)
            await start_add_ons(cluster, node, ["/opt/config/cni-daemon"])
            return node

        nodes = await asyncio.gather(*map(add_node, "abc"))
        spec = {"clusterIP": _SERVICE_ADDRESS, "selector": {"app": APP}, "ports": [{"port": 80, "targetPort": 8080}]}
        service = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": APP}, "spec": spec}
        objects = {"apiVersion": "v1", "kind": "List", "items": [service, *may_elect(APP)]}
        (await cluster.kubectl("apply", "-f", "-", stdin=json.dumps(objects))).checked()
        yield Pair(site, nodes, elector)
