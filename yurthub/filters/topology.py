"""The `servicetopology` filter, which keeps a Service's traffic on the node or in the pool.

It removes from an EndpointSlice or an Endpoints object the endpoints that are on other nodes. That is done for
thousands of objects at a time, so nothing but the nodes' names is brought into Python.
"""

from __future__ import annotations

from collections.abc import Container
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from kubewire.api.negotiation import Encoding
from kubewire.api.resources import ENDPOINT_SLICES, ENDPOINTS, Resource
from kubewire.codec import protobuf
from kubewire.codec.decoding import decode_item
from kubewire.codec.objects import CachedObject, decode_json, key_of
from kubewire.watchcache.transform_cache import Affects
from yurthub.filters.interface import Filter, FilterInputs, InputsAndServices, ObjectKind

ANNOTATION = "openyurt.io/topologyKeys"
NODE, POOL = "node", "pool"
TOPOLOGIES = {"kubernetes.io/hostname": NODE, "openyurt.io/nodepool": POOL, "kubernetes.io/zone": POOL}
_MOST_SOUGHT = 8
"""The most node names that are searched for in an object's bytes. Searching for more takes as long as filtering it."""
_Members = dict[str, Raw]
_LISTS = ("addresses", "notReadyAddresses")


class Nodes(NamedTuple):
    """A set of node names, as text for JSON and as bytes for protobuf."""

    names: frozenset[str]
    encoded: frozenset[bytes]

    @classmethod
    def named(cls, names: frozenset[str]) -> Nodes:
        return cls(names - {""}, frozenset(name.encode() for name in names if name))


class _Placed(msgspec.Struct, rename="camel"):
    """The nodeName of one endpoint or address."""

    node_name: str | None = None


_PLACES, _PARTS, _SUBSETS = list[_Placed] | None, list[Raw], list[_Members] | None


def narrowed(kind: ObjectKind, raw: bytes, nodes: Nodes) -> bytes:
    """Returns the object with only the endpoints on `nodes`; `raw` itself if it has no others. Raises WireError.

    An emptied slice is still sent, or its reader would keep the endpoints that it had.
    """
    is_slice = kind.resource == ENDPOINT_SLICES
    if kind.encoding is Encoding.JSON:
        members: _Members = decode_json(raw, _Members)
        changed = _narrow_json(members, "endpoints", nodes) if is_slice else _narrow_json_subsets(members, nodes)
        return msgspec.json.encode(members) if changed else raw
    parsed = protobuf.parse("EndpointSlice" if is_slice else "Endpoints", raw)
    changed = _narrow(parsed.endpoints, nodes) if is_slice else _narrow_subsets(parsed.subsets, nodes)
    return parsed.SerializeToString() if changed else raw


def _narrow(listed: Any, nodes: Nodes) -> bool:
    near = nodes.encoded
    far = [place for place, each in enumerate(listed) if each.nodeName not in near]
    for place in reversed(far):
        del listed[place]
    return bool(far)


def _narrow_subsets(subsets: Any, nodes: Nodes) -> bool:
    changed = sum(_narrow(getattr(subset, name), nodes) for subset in subsets for name in _LISTS)
    for place in reversed(range(len(subsets))) if changed else ():
        if not (subsets[place].addresses or subsets[place].notReadyAddresses):
            del subsets[place]
    return bool(changed)


def _narrow_json(holder: _Members, name: str, nodes: Nodes) -> bool:
    near = [each.node_name in nodes.names for each in decode_json(holder.get(name, b"null"), _PLACES) or ()]
    if all(near):
        return False
    kept = [each for each, stays in zip(decode_json(holder[name], _PARTS), near, strict=True) if stays]
    holder[name] = Raw(msgspec.json.encode(kept))
    return True


def _narrow_json_subsets(members: _Members, nodes: Nodes) -> bool:
    subsets: list[_Members] = decode_json(members.get("subsets", b"null"), _SUBSETS) or []
    if not sum(_narrow_json(subset, name, nodes) for subset in subsets for name in _LISTS):
        return False
    kept = [each for each in subsets if any(decode_json(each.get(name, b"null"), _PLACES) for name in _LISTS)]
    members["subsets"] = Raw(msgspec.json.encode(kept))
    return True


class _Reach(NamedTuple):
    """The filter's setting for one object: the nodes whose endpoints are kept."""

    nodes: Nodes
    presumed: bool
    """Whether the Service is still unknown. Its slice may just have arrived first, so it is narrowed to this node."""


@lru_cache(maxsize=8)
def _reach(node: str, others: frozenset[str], presumed: bool) -> _Reach:
    return _Reach(Nodes.named(others | {node}), presumed)


def service_of(resource: Resource, entry: CachedObject) -> str:
    name = entry.labels.get("kubernetes.io/service-name", "") if resource == ENDPOINT_SLICES else entry.name
    return key_of(entry.namespace, name)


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
        return narrowed(kind, entry.raw, setting.nodes)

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
