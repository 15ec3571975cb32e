"""Simulates Services with pool topology and a pod on every node, and writes their slices as the controller does."""

from __future__ import annotations

import random
import time
import uuid
from collections.abc import AsyncIterator, Mapping
from ipaddress import IPv4Network
from typing import Any

from bench.shop.workload import ENDPOINTS_IN_SLICE, SEED, SERVICES
from kubewire.runtime.clock import rfc3339
from lab.api import Api
from lab.rollout import slices_in
from lab.topology import ANNOTATION

_SLICES = slices_in("default")
_AS_CONTROLLER = "?fieldManager=kube-controller-manager"
_READY = {"ready": True, "serving": True, "terminating": False}
_STARTING = {"ready": False, "serving": False, "terminating": False}
_TERMINATING = {"ready": False, "serving": False, "terminating": True}
_FIRST_HOST = 20
"""The real pods have the addresses below."""


class Endpoints:
    """A slice holds the pods of many sites, since the controller fills slices with no regard to topology."""

    def __init__(self, admin: Api, pod_ranges: Mapping[str, IPv4Network]) -> None:
        """`pod_ranges` has those of all sites' nodes, by name."""
        self._admin, self._ranges, self._random = admin, pod_ranges, random.Random(SEED)
        self.services = [f"app-{each}" for each in range(SERVICES)]
        self._slices: dict[tuple[str, str], dict[str, Any]] = {}
        self._last_host = dict.fromkeys(pod_ranges, _FIRST_HOST)

    async def create(self, traffic_policy: str) -> None:
        for name in self.services:
            metadata = {"name": name, "annotations": {ANNOTATION: "openyurt.io/nodepool"}}
            spec = {"ports": [{"name": "http", "port": 80}], "internalTrafficPolicy": traffic_policy}
            service = {"metadata": metadata, "spec": spec}
            uid = (await self._admin.write("POST", "/api/v1/namespaces/default/services", service))["metadata"]["uid"]
            nodes = self._random.sample(sorted(self._ranges), len(self._ranges))
            for first in range(0, len(nodes), ENDPOINTS_IN_SLICE):
                await self._create_slice(name, uid, nodes[first : first + ENDPOINTS_IN_SLICE])

    async def _create_slice(self, service: str, uid: str, nodes: list[str]) -> None:
        owner = {"apiVersion": "v1", "kind": "Service", "name": service, "uid": uid}
        metadata = {
            "name": self._generated_name(service),
            "generateName": f"{service}-",
            "labels": {
                "kubernetes.io/service-name": service,
                "endpointslice.kubernetes.io/managed-by": "endpointslice-controller.k8s.io",
            },
            "ownerReferences": [owner | {"controller": True, "blockOwnerDeletion": True}],
        }
        made = {"metadata": metadata, "addressType": "IPv4", "ports": [{"name": "http", "port": 8080}]}
        made["endpoints"] = [self._new_pod(service, each) | {"conditions": _READY} for each in nodes]
        await self._admin.write("POST", _SLICES + _AS_CONTROLLER, _stamped(made))
        self._slices |= {(service, each): made for each in nodes}

    def _generated_name(self, service: str) -> str:
        return f"{service}-{''.join(self._random.choices('bcdfghjklmnpqrstvwxz2456789', k=5))}"

    def _new_pod(self, service: str, node: str) -> dict[str, Any]:
        self._last_host[node] += 1
        uid = str(uuid.UUID(bytes=self._random.randbytes(16), version=4))
        pod = {"kind": "Pod", "namespace": "default", "name": self._generated_name(service), "uid": uid}
        return {"addresses": [str(self._ranges[node][self._last_host[node]])], "nodeName": node, "targetRef": pod}

    def _endpoint(self, service: str, node: str) -> Any:
        return next(each for each in self._slices[service, node]["endpoints"] if each["nodeName"] == node)

    def ready_address(self, service: str, node: str) -> str | None:
        listed = self._slices[service, node]["endpoints"]
        return next((it["addresses"][0] for it in listed if it["nodeName"] == node and it["conditions"]["ready"]), None)

    async def replace_pod(self, service: str, node: str) -> AsyncIterator[None]:
        """Yields after each of four updates: the pod terminates and goes, and a new one starts and becomes ready."""
        held, old, new = self._slices[service, node], self._endpoint(service, node), self._new_pod(service, node)
        others = [each for each in held["endpoints"] if each is not old]
        terminating = [old | {"conditions": _TERMINATING} if each is old else each for each in held["endpoints"]]
        for listed in (terminating, others, *([*others, new | {"conditions": it}] for it in (_STARTING, _READY))):
            held["endpoints"] = listed
            target = f"{_SLICES}/{held['metadata']['name']}{_AS_CONTROLLER}"
            (await self._admin.call("PUT", target, _stamped(held))).checked()
            yield


def _stamped(made: dict[str, Any]) -> dict[str, Any]:
    made["metadata"]["annotations"] = {"endpoints.kubernetes.io/last-change-trigger-time": rfc3339(time.time())}
    return made
