"""Sets up eviction: Kubernetes' own controllers with short timeouts, and nodes that have no kubelet."""

from __future__ import annotations

import asyncio
from datetime import UTC, datetime

from kubewire.runtime.tasks import TaskOwner
from lab.cluster import Cluster
from poolapi.contract import AUTONOMY_DURATION

CONTROLLERS = ("node-lifecycle-controller", "taint-eviction-controller", "replicaset", "podgc")
_LEASES = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases"


def apiserver_flags(toleration_seconds: int) -> list[str]:
    return [f"--default-{each}-toleration-seconds={toleration_seconds}" for each in ("not-ready", "unreachable")]


def controller_flags(grace_seconds: int) -> list[str]:
    """Returns flags for `Cluster.start_controllers(*CONTROLLERS)`. A real kubelet renews its Lease every 10 s."""
    return [f"--node-monitor-grace-period={grace_seconds}s", "--node-monitor-period=1s", "--node-eviction-rate=100"]


async def annotate(cluster: Cluster, node: str, duration: str | None) -> None:
    await cluster.admin.write(
        "PATCH", f"/api/v1/nodes/{node}", {"metadata": {"annotations": {AUTONOMY_DURATION: duration}}}
    )


class BareNode:
    """Keeps a Node Ready without a kubelet, by renewing its Lease and status.

    With every node down Kubernetes evicts nothing, so a test of eviction needs one of these.
    """

    def __init__(self, cluster: Cluster, name: str) -> None:
        self._admin, self.name, self._tasks = cluster.admin, name, TaskOwner()
        cluster.on_close(self.turn_off)

    async def turn_on(self) -> BareNode:
        about = {"metadata": {"name": self.name}}
        await self._admin.call("POST", "/api/v1/nodes", about)
        await self._admin.call("POST", _LEASES, about)
        self._tasks.spawn(self._live())
        return self

    async def turn_off(self) -> None:
        await self._tasks.close()

    async def _live(self) -> None:
        while True:
            stamp = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
            ready = {"type": "Ready", "status": "True", "lastHeartbeatTime": stamp}
            await self._admin.call("PATCH", f"{_LEASES}/{self.name}", {"spec": {"renewTime": stamp}})
            await self._admin.call("PATCH", f"/api/v1/nodes/{self.name}/status", {"status": {"conditions": [ready]}})
            await asyncio.sleep(1)
