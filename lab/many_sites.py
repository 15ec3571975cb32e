"""Writes what a site sees of all the others: their Nodes' status reports, and the slices of Services with topology."""

from __future__ import annotations

import random
import time
import uuid
from collections.abc import Sequence
from typing import Any

from kubewire.runtime.clock import rfc3339
from lab.api import Api
from lab.rollout import slices_in
from lab.simulated_fleet import for_each, node_object
from lab.simulated_hubs import STRATEGIC_MERGE
from lab.topology import ANNOTATION

NODES = "/api/v1/nodes"
POOL_TOPOLOGY = "openyurt.io/nodepool"
_CONDITIONS = ("MemoryPressure", "DiskPressure", "PIDPressure", "Ready")
_IN_SLICE = 100


async def add_node(admin: Api, name: str, pool: str, address: str = "192.168.1.10") -> None:
    await admin.write("POST", f"{NODES}?fieldManager=kubelet", node_object(name, pool, address))
    await report(admin, name, time.time() - random.Random(name).uniform(290, 310))


def heartbeat(at: float) -> dict[str, Any]:
    """Returns the patch that kubelet sends when nothing has changed."""
    return {"status": {"conditions": [{"type": each, "lastHeartbeatTime": rfc3339(at)} for each in _CONDITIONS]}}


async def report(admin: Api, node: str, at: float) -> None:
    target = f"{NODES}/{node}/status?fieldManager=kubelet"
    (await admin.call("PATCH", target, heartbeat(at), STRATEGIC_MERGE)).checked()


class SpreadService:
    """A Service with a pod on each of the nodes. Like the controller, it fills slices with no regard to sites."""

    def __init__(self, admin: Api, namespace: str, name: str, nodes: Sequence[str]) -> None:
        self._admin, self._namespace, self.name, self._random = admin, namespace, name, random.Random(name)
        self._services, self._path = f"/api/v1/namespaces/{namespace}/services", slices_in(namespace)
        self._slices: list[dict[str, Any]] = []
        self._by_node: dict[str, dict[str, Any]] = {}
        shuffled = self._random.sample(list(nodes), len(nodes))
        for first in range(0, len(shuffled), _IN_SLICE):
            placed = shuffled[first : first + _IN_SLICE]
            metadata = {"name": f"{name}-{first // _IN_SLICE}", "labels": {"kubernetes.io/service-name": name}}
            made = {"metadata": metadata, "addressType": "IPv4", "ports": [{"name": "http", "port": 8080}]}
            self._slices.append(made | {"endpoints": list(map(self._new_pod, placed))})
            self._by_node |= dict.fromkeys(placed, self._slices[-1])

    async def create(self, topology: str | None = POOL_TOPOLOGY) -> None:
        metadata = {"name": self.name, "annotations": {ANNOTATION: topology} if topology else {}}
        await self._admin.write("POST", self._services, {"metadata": metadata, "spec": {"ports": [{"port": 80}]}})
        await for_each(self._slices, lambda each: self._admin.write("POST", self._path, _stamped(each)))

    async def set_topology(self, topology: str | None) -> None:
        change = {"metadata": {"annotations": {ANNOTATION: topology}}}
        await self._admin.write("PATCH", f"{self._services}/{self.name}", change)

    async def replace_pod(self, node: str) -> int:
        """Gives the node's endpoint a new pod and address, and returns the resourceVersion of that write."""
        held = self._by_node[node]
        held["endpoints"] = [self._new_pod(node) if it["nodeName"] == node else it for it in held["endpoints"]]
        written = await self._admin.write("PUT", f"{self._path}/{held['metadata']['name']}", _stamped(held))
        return int(written["metadata"]["resourceVersion"])

    def _new_pod(self, node: str) -> dict[str, Any]:
        uid = str(uuid.UUID(bytes=self._random.randbytes(16), version=4))
        pod = {"kind": "Pod", "namespace": self._namespace, "name": f"{self.name}-{uid[:5]}", "uid": uid}
        address = ".".join(["10", *(str(self._random.randint(1, 254)) for _ in range(3))])
        conditions = {"ready": True, "serving": True, "terminating": False}
        return {"addresses": [address], "conditions": conditions, "nodeName": node, "targetRef": pod}


def _stamped(made: dict[str, Any]) -> dict[str, Any]:
    made["metadata"]["annotations"] = {"endpoints.kubernetes.io/last-change-trigger-time": rfc3339(time.time())}
    return made
