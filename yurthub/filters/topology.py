"""`servicetopology`: a Service's traffic stays on the node, or in the pool."""

from __future__ import annotations

from collections.abc import Container
from typing import Any, NamedTuple

from kubewire.editing import Json
from kubewire.entries import Entry, key_of
from kubewire.resources import ENDPOINT_SLICES, ENDPOINTS, Resource
from yurthub.filters.interface import Filter, Inputs

ANNOTATION = "openyurt.io/topologyKeys"
NODE, POOL = "node", "pool"
TOPOLOGIES = {"kubernetes.io/hostname": NODE, "openyurt.io/nodepool": POOL, "kubernetes.io/zone": POOL}


class _Reach(NamedTuple):
    node: str
    others: frozenset[str] = frozenset()
    presumed: bool = False
    """The Service has not been seen, and its slice may just have come first."""


def service_of(resource: Resource, entry: Entry) -> str:
    name = entry.labels.get("kubernetes.io/service-name", "") if resource == ENDPOINT_SLICES else entry.name
    return key_of(entry.namespace, name)


def _made_for_a_service(metadata: Json) -> bool:
    managed = (metadata.get("labels") or {}).get("endpoints.kubernetes.io/managed-by")
    return bool(managed) or any(owner.get("kind") == "Service" for owner in metadata.get("ownerReferences") or ())


class ServiceTopology(Filter[_Reach]):
    name = "servicetopology"
    components = ("kube-proxy", "coredns", "nginx-ingress-controller")
    resources = (ENDPOINT_SLICES, ENDPOINTS)

    def depends_on(self, inputs: Inputs) -> Any:
        pool_nodes = inputs.pool_nodes if POOL in inputs.topologies.values() else None
        return (inputs.topologies, pool_nodes) if inputs.topologies else None

    def setting(self, resource: Resource, entry: Entry, inputs: Inputs, services: Container[str]) -> _Reach | None:
        service = service_of(resource, entry)
        if topology := inputs.topologies.get(service):
            return _Reach(inputs.node, inputs.pool_nodes) if topology == POOL else _Reach(inputs.node)
        return None if service in services else _Reach(inputs.node, presumed=True)

    def apply(self, body: Json, setting: _Reach) -> bool:
        if setting.presumed and not _made_for_a_service(body["metadata"]):
            return True

        def narrow(holder: Json, field: str) -> None:
            if listed := holder.get(field):
                holder[field] = [
                    each for each in listed if (n := each.get("nodeName")) == setting.node or n in setting.others
                ]

        # An emptied slice is still sent, or its reader would keep the endpoints that it had.
        narrow(body, "endpoints")
        if subsets := body.get("subsets"):
            for subset in subsets:
                narrow(subset, "addresses")
                narrow(subset, "notReadyAddresses")
            body["subsets"] = [each for each in subsets if each.get("addresses") or each.get("notReadyAddresses")]
        return True
