"""The `servicetopology` filter, which keeps a Service's traffic on the node or in the pool.

It removes from an EndpointSlice or an Endpoints object the endpoints that are on other nodes.
"""

from __future__ import annotations

from collections.abc import Container
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from kubewire.api.resources import ENDPOINT_SLICES, ENDPOINTS, Resource
from kubewire.codec.decoding import decode_item
from kubewire.codec.objects import CachedObject
from kubewire.watchcache.transform_cache import Affects
from poolapi.topology import Narrowing, Nodes, narrowed, service_of
from yurthub.filters.interface import Filter, FilterInputs, InputsAndServices, ObjectKind

ANNOTATION = "openyurt.io/topologyKeys"
NODE, POOL = "node", "pool"
TOPOLOGIES = {"kubernetes.io/hostname": NODE, "openyurt.io/nodepool": POOL, "kubernetes.io/zone": POOL}
_MOST_SOUGHT = 8
"""The most node names that are searched for in an object's bytes. Searching for more takes as long as filtering it."""


class _Reach(NamedTuple):
    """The filter's setting for one object: the nodes whose endpoints are kept."""

    nodes: Nodes
    presumed: bool
    """Whether the Service is still unknown. Its slice may just have arrived first, so it is narrowed to this node."""


@lru_cache(maxsize=8)
def _reach(node: str, others: frozenset[str], presumed: bool) -> _Reach:
    return _Reach(Nodes.named(others | {node}), presumed)


class _Owner(msgspec.Struct):
    kind: str = ""


class _Metadata(msgspec.Struct, rename="camel"):
    owner_references: list[_Owner] | None = None


class _Owned(msgspec.Struct):
    metadata: _Metadata


def _made_for_a_service(kind: ObjectKind, entry: CachedObject) -> bool:
    if entry.labels.get("endpoints.kubernetes.io/managed-by"):
        return True
    if b"Service" not in entry.raw:
        return False
    owners = decode_item(entry.raw, kind.encoding, "AnyObject", _Owned).metadata.owner_references
    return any(owner.kind == "Service" for owner in owners or ())


def _changed_services(before: InputsAndServices, after: InputsAndServices) -> set[str] | None:
    """Returns the keys of the Services that were added, removed or changed, or None if that cannot be determined."""
    pairs = [(before.inputs.topologies, after.inputs.topologies)]
    if before.services is not after.services:
        if not (isinstance(before.services, dict) and isinstance(after.services, dict)):
            return None
        pairs.append((before.services, after.services))
    return {key for old, new in pairs if old is not new for key, _ in old.items() ^ new.items()}


def narrowing_for(inputs: FilterInputs) -> Narrowing | None:
    """Returns what the filter would remove on every node of the pool, and so need not cross the link.

    A hub learns its pool's nodes only while some Service has pool topology.
    """
    if POOL not in inputs.topologies.values():
        return None
    return Narrowing.within_limits(inputs.pool_nodes | {inputs.node}, inputs.topologies)


class ServiceTopology(Filter[_Reach]):
    """Shows only this node's or this pool's endpoints, as the Service's `openyurt.io/topologyKeys` annotation says."""

    name = "servicetopology"
    components = ("kube-proxy", "coredns", "nginx-ingress-controller")
    resources = (ENDPOINT_SLICES, ENDPOINTS)

    def depends_on(self, inputs: FilterInputs) -> Any:
        pool_nodes = inputs.pool_nodes if POOL in inputs.topologies.values() else None
        return (inputs.topologies, pool_nodes) if inputs.topologies else None

    def setting(
        self, kind: ObjectKind, entry: CachedObject, inputs: FilterInputs, services: Container[str]
    ) -> _Reach | None:
        service = service_of(kind.resource, entry)
        topology = inputs.topologies.get(service)
        if not topology and service in services:
            return None
        return _reach(inputs.node, inputs.pool_nodes if topology == POOL else frozenset(), not topology)

    def edit(self, kind: ObjectKind, entry: CachedObject, setting: _Reach) -> bytes:
        if setting.presumed and not _made_for_a_service(kind, entry):
            return entry.raw
        return narrowed(*kind, entry.raw, setting.nodes)

    def affected(self, resource: Resource, before: InputsAndServices, after: InputsAndServices) -> Affects | None:
        """Selects the objects of the Services that have changed, and those that name a node which joined or left."""
        services, topologies = _changed_services(before, after), after.inputs.topologies
        if services is None or before.inputs.node != after.inputs.node:
            return self.is_for
        moved = [name.encode() for name in before.inputs.pool_nodes ^ after.inputs.pool_nodes]

        def affects(entry: CachedObject) -> bool:
            if (service := service_of(resource, entry)) in services:
                return True
            if not moved or topologies.get(service) != POOL:
                return False
            return len(moved) > _MOST_SOUGHT or any(name in entry.raw for name in moved)

        return affects if services or moved else None
