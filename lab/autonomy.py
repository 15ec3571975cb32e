"""Sets up eviction: Kubernetes' own controllers with short timeouts, and nodes that have no kubelet."""

from __future__ import annotations

import asyncio
from datetime import UTC, datetime

from kubewire.runtime.tasks import TaskOwner
from lab.cluster import Cluster
from lab.processes import free_port
from poolapi.contract import AUTONOMY_DURATION

CONTROLLERS = ("node-lifecycle-controller", "taint-eviction-controller", "replicaset", "podgc")
_STRATEGIC_MERGE = {"Content-Type": "application/strategic-merge-patch+json"}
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
        self._kubelet: asyncio.Server | None = None
        self._port = 0
        cluster.on_close(self.turn_off)
        cluster.on_close(self.close_port)

    async def turn_on(self) -> BareNode:
        about = {"metadata": {"name": self.name}}
        await self._admin.call("POST", "/api/v1/nodes", about)
        await self._admin.call("POST", _LEASES, about)
        self._tasks.spawn(self._live())
        return self

    async def turn_off(self) -> None:
        await self._tasks.close()

    async def open_port(self) -> None:
        """Accepts connections on loopback as kubelet would, and says so in the Node's status."""

        def accept(_: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            writer.close()

        self._port = self._port or free_port()
        self._kubelet = await asyncio.start_server(accept, "127.0.0.1", self._port)
        status = {
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": self._port}},
        }
        await self._admin.write("PATCH", f"/api/v1/nodes/{self.name}/status", {"status": status})

    async def close_port(self) -> None:
        if self._kubelet:
            self._kubelet.close()

    async def _live(self) -> None:
        while True:
            stamp = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
            ready = {"type": "Ready", "status": "True", "lastHeartbeatTime": stamp}
            await self._admin.call("PATCH", f"{_LEASES}/{self.name}", {"spec": {"renewTime": stamp}})
            status = {"status": {"conditions": [ready]}}
            await self._admin.call("PATCH", f"/api/v1/nodes/{self.name}/status", status, _STRATEGIC_MERGE)
            await asyncio.sleep(1)
