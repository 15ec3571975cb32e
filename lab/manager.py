"""Installs the yurthub chart with helm, and runs its manager as a process with the chart's service account."""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lab.api import Api
from lab.charts import helm
from lab.cluster import NODE_RBAC, Cluster
from lab.joining import Invitation, invite
from lab.processes import Daemon, free_port
from poolapi.contract import POOL_LABEL

CHART = Path(__file__).parent.parent / "charts" / "yurthub"
NAMESPACE = "yurthub-system"
JOIN_GROUP = "system:bootstrappers:yurthub"
CLOUD_LABEL = "node-restriction.kubernetes.io/cloud"
WORKLOAD_CONTROLLERS = ("deployment", "replicaset")


async def install_chart(cluster: Cluster, values: Mapping[str, Any] | None = None) -> None:
    """Installs or upgrades the chart. It deletes the lab's own role for nodes, so only the chart's RBAC applies."""
    (await cluster.kubectl("delete", "--ignore-not-found", "--wait=false", "-f", NODE_RBAC)).checked()
    arguments = ("upgrade", "--install", "yurthub", CHART, "--create-namespace", "--reset-values", "--values", "-")
    (await helm(*arguments, *helm_target(cluster), stdin=json.dumps(values or {}))).checked()


def helm_target(cluster: Cluster) -> list[object]:
    return ["--kubeconfig", cluster.admin_kubeconfig, "--namespace", NAMESPACE]


class Manager:
    """Runs `pool-coordinator manager`, and reads its management port."""

    def __init__(self, cluster: Cluster, kubeconfig: Path) -> None:
        port = free_port()
        self.api = Api(f"http://127.0.0.1:{port}")
        command = (Path(sys.executable).parent / "pool-coordinator", "manager", "--kubeconfig", kubeconfig)
        self.process = Daemon(cluster.folder / f"manager-{port}.log", *command, "--port", port, ready=self._is_ready)
        cluster.on_close(self.api.close)
        cluster.on_close(self.process.kill)

    async def _is_ready(self) -> bool:
        return (await self.api.get("/v1/readyz")).status == 200

    async def status(self) -> Any:
        return await self.api.read("/v1/status")


async def start_manager(cluster: Cluster) -> Manager:
    account = f"/api/v1/namespaces/{NAMESPACE}/serviceaccounts/yurthub-manager"
    token = (await cluster.admin.write("POST", f"{account}/token", {"spec": {}}))["status"]["token"]
    manager = Manager(cluster, cluster.kubeconfig(cluster.folder / "manager.kubeconfig", cluster.url, {"token": token}))
    await manager.process.start()
    return manager


async def invite_to(cluster: Cluster, pool: str = "") -> Invitation:
    return await invite(cluster, pool, JOIN_GROUP)


async def label_as_in_cloud(cluster: Cluster, node: str) -> None:
    """Labels a node so that it may run the manager and the gateway."""
    await cluster.admin.write("PATCH", f"/api/v1/nodes/{node}", {"metadata": {"labels": {CLOUD_LABEL: "true"}}})


async def register(cluster: Cluster, node: str, pool: str = "") -> None:
    """Creates a Node for a hub that has no kubelet. With `pool`, it gets the label that an administrator would set."""
    labels = {POOL_LABEL: pool} if pool else {}
    await cluster.admin.write("POST", "/api/v1/nodes", {"metadata": {"name": node, "labels": labels}})


async def register_neighbour(cluster: Cluster, pool: str) -> str:
    """Creates a Node on which nothing runs, so that a pool with one hub has a coordinator. Returns its name."""
    await register(cluster, name := f"{pool}-neighbour", pool)
    return name
