"""`servicetopology`: a Service's traffic stays on the node, or in the pool."""

from __future__ import annotations

import sys
from collections.abc import Container
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import msgspec

from kubewire import protobuf
from kubewire.editing import Json
from kubewire.entries import Entry, decode_json, key_of
from kubewire.negotiation import Encoding
from kubewire.resources import ENDPOINT_SLICES, ENDPOINTS, PROTOBUF_TYPES, Resource
from yurthub.filters.interface import Filter, Inputs, Kind

ANNOTATION = "openyurt.io/topologyKeys"
NODE, POOL = "node", "pool"
TOPOLOGIES = {"kubernetes.io/hostname": NODE, "openyurt.io/nodepool": POOL, "kubernetes.io/zone": POOL}


class _Reach(NamedTuple):
    nodes: frozenset[str]
    """Only those that the object names, so that it is not filtered again when another node joins the pool."""
    presumed: bool
    """The Service has not been seen, and its slice may just have come first."""


class _Placed(msgspec.Struct, rename="camel"):
    node_name: str | None = None


class _Subset(msgspec.Struct, rename="camel"):
    addresses: list[_Placed] | None = None
    not_ready_addresses: list[_Placed] | None = None


class _Holder(msgspec.Struct):
    endpoints: list[_Placed] | None = None
    subsets: list[_Subset] | None = None


def _nodes_of(kind: Kind, entry: Entry) -> frozenset[str]:
    """With an empty name if some endpoint is on no node."""
    if kind.encoding is Encoding.JSON:
        found: _Holder = decode_json(entry.raw, _Holder)
        lists = [
            found.endpoints,
            *(it for each in found.subsets or () for it in (each.addresses, each.not_ready_addresses)),
        ]
        return frozenset(sys.intern(each.node_name or "") for listed in lists for each in listed or ())
    parsed = protobuf.parse(PROTOBUF_TYPES[kind.resource].kind, entry.raw)
    if kind.resource == ENDPOINT_SLICES:
        placed = parsed.endpoints
    else:
        placed = [each for subset in parsed.subsets for each in (*subset.addresses, *subset.notReadyAddresses)]
    return frozenset(sys.intern(protobuf.text(each.nodeName)) for each in placed)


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

    def __init__(self) -> None:
        self._nodes: WeakKeyDictionary[Entry, frozenset[str]] = WeakKeyDictionary()

    def depends_on(self, inputs: Inputs) -> Any:
        pool_nodes = inputs.pool_nodes if POOL in inputs.topologies.values() else None
        return (inputs.topologies, pool_nodes) if inputs.topologies else None

    def setting(self, kind: Kind, entry: Entry, inputs: Inputs, services: Container[str]) -> _Reach | None:
        service = service_of(kind.resource, entry)
        topology = inputs.topologies.get(service)
        if not topology and service in services:
            return None
        if (named := self._nodes.get(entry)) is None:
            named = self._nodes[entry] = _nodes_of(kind, entry)
        near = (named & {inputs.node}) | (named & inputs.pool_nodes if topology == POOL else frozenset())
        return None if near == named else _Reach(near, presumed=not topology)

    def apply(self, body: Json, setting: _Reach) -> bool:
        if setting.presumed and not _made_for_a_service(body["metadata"]):
            return True

        def narrow(holder: Json, field: str) -> None:
            if listed := holder.get(field):
                holder[field] = [each for each in listed if each.get("nodeName") in setting.nodes]

        # An emptied slice is still sent, or its reader would keep the endpoints that it had.
        narrow(body, "endpoints")
        if subsets := body.get("subsets"):
            for subset in subsets:
                narrow(subset, "addresses")
                narrow(subset, "notReadyAddresses")
            body["subsets"] = [each for each in subsets if each.get("addresses") or each.get("notReadyAddresses")]
        return True
