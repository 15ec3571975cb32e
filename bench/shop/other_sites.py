"""Simulates the Nodes of the other sites. Each is written by the same field managers as a real one."""

from __future__ import annotations

import random
import time
import uuid
from ipaddress import IPv4Network
from typing import Any

from bench.shop.workload import NODES_IN_SITE, OTHER_NODES, SEED
from kubewire.runtime.clock import rfc3339
from lab.api import Api
from lab.kubeadm.network import IPV4
from lab.kubeadm.settings import POD_RANGES
from lab.simulated_fleet import for_each, node_object
from lab.simulated_hubs import STRATEGIC_MERGE

NODES = "/api/v1/nodes"
POD_RANGE_BITS = 26
_FLANNEL = "flannel.alpha.coreos.com"
_NO_DAEMON_SETS = "other"
"""As the operating system, which no DaemonSet selects. Their pods here would cost time, and never reach the site."""
_CONDITIONS = {
    "MemoryPressure": ("False", "KubeletHasSufficientMemory", "kubelet has sufficient memory available"),
    "DiskPressure": ("False", "KubeletHasNoDiskPressure", "kubelet has no disk pressure"),
    "PIDPressure": ("False", "KubeletHasSufficientPID", "kubelet has sufficient PID available"),
    "Ready": ("True", "KubeletReady", "kubelet is posting ready status"),
}


def _condition(kind: str, status: str, reason: str, message: str) -> dict[str, str]:
    times = dict.fromkeys(("lastHeartbeatTime", "lastTransitionTime"), rfc3339(time.time() - 86400))
    return {"type": kind, "status": status, "reason": reason, "message": message} | times


class OtherSites:
    """Creates the Nodes, and writes their kubelets' reports."""

    def __init__(self, admin: Api) -> None:
        self._admin, self._random = admin, random.Random(SEED)
        self.names = [f"shop-{1 + each // NODES_IN_SITE:03}-till-{each % NODES_IN_SITE}" for each in range(OTHER_NODES)]
        # From the end, since the controller manager gives the real nodes theirs from the start.
        ranges = list(IPv4Network(POD_RANGES[IPV4]).subnets(new_prefix=POD_RANGE_BITS))[-OTHER_NODES:]
        self.pod_ranges = dict(zip(self.names, ranges, strict=True))

    async def create(self) -> None:
        await for_each(self.names, self._create)

    async def _create(self, name: str) -> None:
        pool, _, place = name.partition("-till-")
        address, own = f"10.1.{int(pool[-3:])}.{10 + int(place)}", random.Random(f"{SEED} {name}")
        node = node_object(name, pool, address)
        labels, annotations, status = node["metadata"]["labels"], node["metadata"]["annotations"], node["status"]
        labels |= dict.fromkeys(("kubernetes.io/os", "beta.kubernetes.io/os"), _NO_DAEMON_SETS)
        flannel = {key: annotations.pop(key) for key in list(annotations) if key.startswith(_FLANNEL)}
        flannel |= {f"{_FLANNEL}/backend-type": "vxlan", f"{_FLANNEL}/kube-subnet-manager": "true"}
        node["spec"] = {"podCIDR": str(self.pod_ranges[name]), "podCIDRs": [str(self.pod_ranges[name])]}
        status["conditions"] = [_condition(kind, *rest) for kind, rest in _CONDITIONS.items()]
        status["nodeInfo"] |= {each: str(uuid.UUID(bytes=own.randbytes(16))) for each in ("systemUUID", "bootID")}
        status["nodeInfo"] |= {"containerRuntimeVersion": "containerd://1.6.20", "operatingSystem": "linux"}
        await self._admin.write("POST", f"{NODES}?fieldManager=kubelet", node)
        up = _condition("NetworkUnavailable", "False", "FlannelIsUp", "Flannel is running on this node")
        announced = {"metadata": {"annotations": flannel | _backend_data(_mac(own))}, "status": {"conditions": [up]}}
        await self._patch(name, "flanneld", announced)
        await self.report(name, time.time() - own.uniform(290, 310))

    async def _patch(self, name: str, manager: str, change: dict[str, Any]) -> None:
        target = f"{NODES}/{name}/status?fieldManager={manager}"
        (await self._admin.call("PATCH", target, change, STRATEGIC_MERGE)).checked()

    def sample(self, count: int) -> list[str]:
        return self._random.sample(self.names, count)

    async def report(self, name: str, at: float) -> None:
        """Writes what kubelet does when nothing has changed: the time of each of its conditions."""
        conditions = [{"type": kind, "lastHeartbeatTime": rfc3339(at)} for kind in _CONDITIONS]
        await self._patch(name, "kubelet", {"status": {"conditions": conditions}})

    async def change_mac(self, name: str) -> str:
        """Announces a new address of the node's VXLAN device, which every flannel must then learn."""
        mac = _mac(self._random)
        await self._patch(name, "flanneld", {"metadata": {"annotations": _backend_data(mac)}})
        return mac


def _mac(source: random.Random) -> str:
    return f"6e:{source.randbytes(5).hex(':')}"


def _backend_data(mac: str) -> dict[str, str]:
    return {f"{_FLANNEL}/backend-data": f'{{"VNI":1,"VtepMAC":"{mac}"}}'}
