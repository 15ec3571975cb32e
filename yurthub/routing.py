"""Whether a read is answered from a mirror or by the cloud. Pure: no I/O and no clock."""

from __future__ import annotations

import enum
from collections.abc import Container
from dataclasses import dataclass

from kubewire.mirror import Mirror
from kubewire.negotiation import negotiate
from kubewire.queries import Query
from kubewire.requests import ApiRequest
from kubewire.resources import PROTOBUF_TYPES, Resource, ResourceType

# Any member of a pool can forge what is pool-scope, so nothing that kubelet runs or mounts comes from it.
_RUN_OR_MOUNTED = frozenset(
    ["pods", "configmaps", "secrets", "persistentvolumes", "persistentvolumeclaims", "volumeattachments.storage.k8s.io"]
)

EVENT_SECONDS = 0.25
"""About how long after a write's reply its event can be expected."""


class Way(enum.Enum):
    MIRROR = "mirror"
    CLOUD = "cloud"
    FILLING = "wait for the mirror's first list"
    LAGGING = "wait a moment for the mirror, and otherwise ask the cloud"


@dataclass(frozen=True, slots=True)
class Decision:
    way: Way
    reason: str


@dataclass(frozen=True, slots=True)
class MirrorState:
    mirror: Mirror
    starting: bool = False
    """It has yet to be live, and nothing has failed."""
    proven: bool = False
    """It has been live, so it is not merely an old copy."""
    live: bool = False
    """The whole chain from the cloud to this mirror is delivering."""
    last_write: int | None = 0
    """The version of this hub's last write to the resource; None while that is unknown."""
    since_last_write: float = 0


def is_pool_scope_read(api: ApiRequest, pool_scope: Container[Resource], *, from_node: bool) -> bool:
    if api.method != "GET" or not api.plain or api.subresource or api.resource not in pool_scope:
        return False
    return not (from_node and api.resource and api.resource.qualified_name in _RUN_OR_MOUNTED)


def wants_mirror(query: Query, *, consistent_from_cloud: bool) -> bool:
    """Whether any mirror could answer as the cloud would. If not, none is started and no review is made."""
    resource = query.request.resource
    assert resource
    if not query.options.understood or (consistent_from_cloud and query.options.version is None):
        return False
    presumed = PROTOBUF_TYPES.get(resource) or ResourceType(resource, "", bool(query.request.namespace))
    return negotiate(query.accept, protobuf=resource in PROTOBUF_TYPES).preferred and not query.unsupported(presumed)


def route(query: Query, state: MirrorState) -> Decision:
    """For a query that `wants_mirror`, from a caller who is allowed to make it."""
    mirror = state.mirror
    if not (state.proven and mirror.shape):
        if state.starting and query.request.verb != "get":
            return Decision(Way.FILLING, "the mirror is being filled")
        return Decision(Way.CLOUD, "there is no mirror")
    if query.unsupported(mirror.shape.type) or not query.choice(mirror.shape).preferred:
        return Decision(Way.CLOUD, "the mirror cannot answer this exactly")
    if mirror.is_of_earlier_epoch(query.options.version or 0):
        return Decision(Way.MIRROR, "the cloud would not know that this version is from before its restore")
    if error := query.out_of_reach(mirror):
        return Decision(Way.LAGGING if error.code == 504 else Way.CLOUD, "the mirror does not hold that version")
    if query.options.version is None:
        if not state.live:
            return Decision(Way.LAGGING, "the mirror is not known to be up to date")
        if state.last_write is None or state.last_write > mirror.version:
            # That version may be another resource's, which no event of this one will ever bring.
            way = Way.LAGGING if state.since_last_write < EVENT_SECONDS else Way.CLOUD
            return Decision(way, "the mirror may not have this hub's last write")
    return Decision(Way.MIRROR, "the mirror can answer exactly")


def serves_offline(query: Query, state: MirrorState, *, consistent_from_cloud: bool) -> bool:
    """Whether the mirror may stand in for a cloud that cannot be reached, with a plainer or older answer."""
    mirror = state.mirror
    if not (mirror.shape and query.options.understood and query.choice(mirror.shape).encoding):
        return False
    if query.unsupported(mirror.shape.type) or query.out_of_reach(mirror):
        return False
    has_own_writes = state.last_write is not None and state.last_write <= mirror.version
    return query.options.version is not None or (has_own_writes and not consistent_from_cloud)
