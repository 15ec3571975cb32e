"""Decides whether a read is answered from a mirror or by the cloud. Pure: no I/O and no clock."""

from __future__ import annotations

import enum
from collections.abc import Container
from dataclasses import dataclass

from kubewire.api.negotiation import negotiate
from kubewire.api.request_info import RequestInfo
from kubewire.api.resources import NODES, PROTOBUF_TYPES, Resource, ResourceType
from kubewire.api.selectors import required_value
from kubewire.mirror import Mirror
from kubewire.watchcache.query import Query
from poolapi.topology import SERVICE_LABEL

# Any member of a pool can forge what is pool-scope, so nothing that kubelet runs or mounts comes from it.
_RUN_OR_MOUNTED = frozenset(
    ["pods", "configmaps", "secrets", "persistentvolumes", "persistentvolumeclaims", "volumeattachments.storage.k8s.io"]
)


class Routing(enum.Enum):
    """Where a read should be answered, or what it should wait for first."""

    MIRROR = "mirror"
    PROOF = "the mirror, once it is proved to have every finished write"
    CLOUD = "cloud"
    FILLING = "wait for the mirror's first list"
    LAGGING = "wait a moment for the mirror, and otherwise ask the cloud"


@dataclass(frozen=True, slots=True)
class MirrorState:
    """The state of a mirror, as `route` needs it."""

    mirror: Mirror
    starting: bool = False
    """Whether the mirror has yet to be live, and nothing has failed."""
    proven: bool = False
    """Whether the mirror has been live, and so is not merely an old copy."""
    watching: bool = False
    """Whether the mirror's watch on its source is open, and has caught up."""


def is_pool_scope_read(info: RequestInfo, pool_scope: Container[Resource], *, from_node: bool) -> bool:
    if info.method != "GET" or not info.plain or info.subresource or info.resource not in pool_scope:
        return False
    return not (from_node and info.resource and info.resource.qualified_name in _RUN_OR_MOUNTED)


def is_own_node_read(query: Query, *, from_kubelet: bool) -> bool:
    """For a read by the node: whether it is of its own Node, which no other member of the pool may be able to forge."""
    names_one = query.request.name or required_value(query.options.fields, "metadata.name") is not None
    return query.request.resource == NODES and bool(from_kubelet or names_one)


def is_selective(query: Query) -> bool:
    """Whether the read may be of a small part of the resource, and so is not worth a mirror of all of it.

    Selectors that only exclude, as kube-proxy's do, leave nearly everything. So does the label that all slices have.
    """
    request, options = query.request, query.options
    if request.verb == "get" or request.namespace or request.name or any(each.equal for each in options.fields):
        return True
    return any(
        each.operator not in ("notin", "absent") and (each.operator, each.key) != ("exists", SERVICE_LABEL)
        for each in options.labels
    )


def wants_mirror(query: Query, *, consistent_from_cloud: bool) -> bool:
    """Whether any mirror could answer as the cloud would. If not, none is started and no review is made."""
    resource = query.request.resource
    assert resource
    if not query.options.understood or (consistent_from_cloud and query.options.version is None):
        return False
    presumed = PROTOBUF_TYPES.get(resource) or ResourceType(resource, "", bool(query.request.namespace))
    return negotiate(query.accept, protobuf=resource in PROTOBUF_TYPES).preferred and not query.unsupported(presumed)


def route(query: Query, state: MirrorState) -> Routing:
    """Routes a query that passes `wants_mirror`, from a caller who is allowed to make it."""
    mirror = state.mirror
    if not (state.proven and mirror.shape) or mirror.epoch_over:
        return Routing.FILLING if state.starting and query.request.verb != "get" else Routing.CLOUD
    if query.unsupported(mirror.shape.type) or not query.choice(mirror.shape).preferred:
        return Routing.CLOUD
    if mirror.is_of_earlier_epoch(query.options.version or 0):
        return Routing.MIRROR  # the cloud would not know that this version is from before its restore
    if error := query.out_of_reach(mirror):
        return Routing.LAGGING if error.code == 504 else Routing.CLOUD
    if query.options.version is not None:
        return Routing.MIRROR
    # A proof compares versions, which means nothing until the source has confirmed the mirror's history.
    return Routing.PROOF if state.watching else Routing.LAGGING


def serves_offline(query: Query, mirror: Mirror, *, consistent_from_cloud: bool) -> bool:
    """Whether the mirror may stand in for a cloud that cannot be reached, with a plainer or older answer."""
    if not (mirror.shape and query.options.understood and query.choice(mirror.shape).encoding) or mirror.epoch_over:
        return False
    if query.unsupported(mirror.shape.type) or query.out_of_reach(mirror):
        return False
    return query.options.version is not None or not consistent_from_cloud
