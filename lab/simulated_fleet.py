"""Fills a cluster with the Nodes, pods and Hubs of many sites, and writes what they would while nothing is wrong."""

from __future__ import annotations

import asyncio
import hashlib
import json
import random
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar

from coordinator.manager.manifests import POOL
from coordinator.manager.tolerations import RECORD, TAINTS
from kubewire.runtime.clock import rfc3339
from lab.cluster import Cluster
from lab.manager import NAMESPACE
from lab.simulated_hubs import STRATEGIC_MERGE, SimulatedHub
from poolapi.contract import POOL_LABEL
from poolapi.fleet import REFRESH_SECONDS

T = TypeVar("T")

NODES_IN_POOL, PODS_ON_NODE, COORDINATORS = 5, 3, 2
NODE_STATUS_SECONDS = 300
CHANGES_A_DAY = 4
"""How often a hub has news, besides its periodic report: a problem comes or goes."""
_BYTES_PER_REPORT = 1_500_000
_AT_ONCE = 8


async def for_each(items: Iterable[T], work: Callable[[T], Awaitable[object]]) -> None:
    """Works on a few of the items at a time."""
    left = iter(items)

    async def worker() -> None:
        for item in left:
            await work(item)

    await asyncio.gather(*(worker() for _ in range(_AT_ONCE)))


async def at_rate(per_second: float, work: Callable[[int], Awaitable[object]]) -> None:
    """Repeats the work for ever, with its number. After a delay it catches up."""
    began, number = time.monotonic(), 0
    while True:
        await work(number)
        number += 1
        await asyncio.sleep(began + number / per_second - time.monotonic())


def _conditions() -> list[dict[str, str]]:
    at, kinds = rfc3339(time.time()), ("MemoryPressure", "DiskPressure", "PIDPressure", "Ready")
    return [{"type": each, "status": str(each == "Ready"), "lastHeartbeatTime": at} for each in kinds]


def node_object(name: str, pool: str, address: str) -> dict[str, Any]:
    """Has what kubelet, kubeadm and flannel put there, with 20 images."""
    digests = [hashlib.sha256(bytes([number])).hexdigest() for number in range(20)]
    images = [(f"registry.example.com/shop/app-{each[:6]}", each) for each in digests]
    system = {"arch": "amd64", "os": "linux"}
    labels = {f"{prefix}kubernetes.io/{key}": value for prefix in ("", "beta.") for key, value in system.items()}
    annotations = {
        "flannel.alpha.coreos.com/backend-data": '{"VNI":1,"VtepMAC":"6e:1f:52:9a:0c:77"}',
        "flannel.alpha.coreos.com/public-ip": address,
        "node.alpha.kubernetes.io/ttl": "0",
        "volumes.kubernetes.io/controller-managed-attach-detach": "true",
    }
    size = {"cpu": "4", "memory": "8022300Ki", "ephemeral-storage": "61202244Ki", "hugepages-2Mi": "0", "pods": "110"}
    about = {"reason": "KubeletIsWell", "message": "kubelet has sufficient resources available"}
    info = dict.fromkeys(("machineID", "systemUUID", "bootID"), hashlib.sha256(name.encode()).hexdigest()[:32])
    status = {
        "capacity": size,
        "allocatable": size,
        "conditions": [each | about | {"lastTransitionTime": each["lastHeartbeatTime"]} for each in _conditions()],
        "addresses": [{"type": "InternalIP", "address": address}, {"type": "Hostname", "address": name}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": 10250}},
        "nodeInfo": info | {"kernelVersion": "6.1.0-28-amd64", "osImage": "Debian 12", "kubeletVersion": "v1.34.3"},
        "images": [{"names": [f"{it}@sha256:{digest}", f"{it}:1.2.3"], "sizeBytes": 10**8} for it, digest in images],
    }
    labels |= {"kubernetes.io/hostname": name, POOL_LABEL: pool}
    return {"metadata": {"name": name, "labels": labels, "annotations": annotations}, "status": status}


def _kept_pod(name: str, node: str, labels: dict[str, str]) -> dict[str, Any]:
    """Is as the manager leaves a pod, with the chart's default autonomy."""
    kept = {"operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 72 * 3600}
    record = json.dumps({"seconds": dict.fromkeys(TAINTS, 300), "format": 1})
    container = {"name": "app", "image": "registry.example.com/shop/app:1.2.3", "ports": [{"containerPort": 10270}]}
    spec = {"nodeName": node, "containers": [container], "tolerations": [kept | {"key": each} for each in TAINTS]}
    return {"metadata": {"name": name, "labels": labels, "annotations": {RECORD: record}}, "spec": spec}


class SimulatedFleet:
    """Sites of five nodes. The administrator impersonates each node, so authorization and admission are a node's."""

    def __init__(self, cluster: Cluster, pools: int) -> None:
        self._admin, self._pools, self._random = cluster.admin, pools, random.Random(1)
        self.hubs: list[SimulatedHub] = []
        self.reports = self.node_updates = 0
        self._bytes: dict[str, int] = {}
        self._degraded: set[str] = set()

    async def create(self) -> None:
        for namespace in ("default", NAMESPACE):
            account = {"metadata": {"name": "default"}}
            await self._admin.write("POST", f"/api/v1/namespaces/{namespace}/serviceaccounts", account)
        await for_each(range(self._pools * NODES_IN_POOL), self._add_node)
        self._random.shuffle(self.hubs)

    async def _add_node(self, number: int) -> None:
        pool, place = f"shop-{number // NODES_IN_POOL:04}", number % NODES_IN_POOL
        name, address = f"{pool}-till-{place}", f"192.168.1.{10 + place}"
        node = await self._admin.write("POST", "/api/v1/nodes", node_object(name, pool, address))
        as_node = {"Impersonate-User": f"system:node:{name}", "Impersonate-Group": "system:nodes"}
        self.hubs.append(hub := SimulatedHub(self._admin, name, node["metadata"]["uid"], pool, as_node))
        await self._report(hub)
        for each in range(PODS_ON_NODE):
            pod = _kept_pod(f"{name}-app-{each}", name, {"app": f"app-{each}"})
            await self._admin.write("POST", "/api/v1/namespaces/default/pods", pod)
        if place < COORDINATORS:
            labels = {"app.kubernetes.io/managed-by": "yurthub-manager", POOL: pool}
            pods = f"/api/v1/namespaces/{NAMESPACE}/pods"
            await self._admin.write("POST", pods, _kept_pod(name, name, labels))
            await self._admin.write("PATCH", f"{pods}/{name}/status", {"status": {"hostIP": address}})

    async def live(self) -> None:
        count = len(self.hubs)
        await asyncio.gather(
            at_rate(count / NODE_STATUS_SECONDS, lambda number: self._update_node(self.hubs[number % count])),
            at_rate(count / REFRESH_SECONDS, lambda number: self._report(self.hubs[number % count])),
            at_rate(count * CHANGES_A_DAY / 86400, lambda _: self._report_news(self._random.choice(self.hubs))),
        )

    async def _update_node(self, hub: SimulatedHub) -> None:
        change = {"status": {"conditions": _conditions()}}
        (await self._admin.call("PATCH", f"/api/v1/nodes/{hub.name}/status", change, STRATEGIC_MERGE)).checked()
        self.node_updates += 1

    async def _report_news(self, hub: SimulatedHub) -> None:
        self._degraded ^= {hub.name}
        await self._report(hub)

    async def _report(self, hub: SimulatedHub) -> None:
        self._bytes[hub.name] = self._bytes.get(hub.name, 100_000_000) + _BYTES_PER_REPORT
        problems = ("the offline cache cannot be written: the disk is full",) if hub.name in self._degraded else ()
        role = "leader" if hub.name.endswith("-0") else "follower"
        await hub.report(month_bytes=self._bytes[hub.name], problems=problems, role=role)
        self.reports += 1
