"""Sets up a Service with endpoints in two pools, and checks which of them a real kube-proxy sends traffic to."""

from __future__ import annotations

import re
from collections.abc import AsyncIterator

from lab.cluster import Cluster
from lab.node import Node
from lab.processes import eventually
from lab.rollout import slices_in

_RBAC = "/apis/rbac.authorization.k8s.io/v1"
_SERVICES, _NODES = "/api/v1/namespaces/default/services", "/api/v1/nodes"
ANNOTATION, _POOL_LABEL = "openyurt.io/topologyKeys", "apps.openyurt.io/nodepool"


async def let_read_nodes(cluster: Cluster, node: str) -> None:
    named, user = {"name": f"pool-members-{node}"}, f"system:node:{node}"
    rule = {"apiGroups": [""], "resources": ["nodes"], "verbs": ["list", "watch"]}
    binding = {"roleRef": {"kind": "ClusterRole", **named}, "subjects": [{"kind": "User", "name": user}]}
    await cluster.admin.write("POST", f"{_RBAC}/clusterroles", {"metadata": named, "rules": [rule]})
    await cluster.admin.write("POST", f"{_RBAC}/clusterrolebindings", {"metadata": named, **binding})
    await cluster.wait_for_access(user, [], {"verb": "watch", "resource": "nodes"})


async def add_node(cluster: Cluster, node: str, pool: str) -> None:
    await cluster.admin.write("POST", _NODES, {"metadata": {"name": node, "labels": {_POOL_LABEL: pool}}})


async def move_node(cluster: Cluster, node: str, pool: str) -> None:
    await cluster.admin.write("PATCH", f"{_NODES}/{node}", {"metadata": {"labels": {_POOL_LABEL: pool}}})


class Topology:
    """Changes a Service's topology and its node's pool, and waits for kube-proxy's rules to follow.

    Endpoint 1 is on the node, 2 on another node of its pool, and 3 in another pool. Nothing runs at any of them.
    """

    def __init__(self, cluster: Cluster, node: Node) -> None:
        self._cluster, self._node = cluster, node

    async def set_up(self) -> None:
        admin = self._cluster.admin
        await let_read_nodes(self._cluster, self._node.name)
        for pool in ("near", "far"):
            await add_node(self._cluster, pool, pool)
        await admin.write("POST", _SERVICES, {"metadata": {"name": "spread"}, "spec": {"ports": [{"port": 80}]}})
        places = enumerate((self._node.name, "near", "far"), 1)
        listed = {
            "metadata": {"name": "spread", "labels": {"kubernetes.io/service-name": "spread"}},
            "addressType": "IPv4",
            "ports": [{"port": 80}],
            "endpoints": [{"addresses": [f"10.250.0.{number}"], "nodeName": name} for number, name in places],
        }
        await admin.write("POST", slices_in("default"), listed)

    async def steps(self) -> AsyncIterator[tuple[str, str]]:
        """Makes each change, and yields its name and the endpoints that kube-proxy should then have."""
        await self._move("near")
        await self.rules_become("123")
        await self._annotate("openyurt.io/nodepool")
        yield "The Service is annotated", "12"
        await self._move("far")
        yield "The node moves to another pool", "13"
        await self._annotate(None)
        yield "The annotation is removed", "123"

    async def rules_become(self, wanted: str) -> None:
        async def matches() -> bool:
            # The chain of an endpoint that has gone stays for a while, so only the choice among them counts.
            rules = (await self._node.run("nft", "list", "table", "ip", "kube-proxy")).out.splitlines()
            choices = "".join(line for line in rules if "vmap" in line and "default/spread/" in line)
            return "".join(sorted(re.findall(r"10\.250\.0\.(\d)", choices))) == wanted

        await eventually(matches, f"kube-proxy to have the endpoints {wanted}")

    async def _annotate(self, topology: str | None) -> None:
        await self._cluster.admin.write(
            "PATCH", f"{_SERVICES}/spread", {"metadata": {"annotations": {ANNOTATION: topology}}}
        )

    async def _move(self, pool: str) -> None:
        await move_node(self._cluster, self._node.name, pool)
