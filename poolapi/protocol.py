"""What hubs and the coordinator say to each other. docs/architecture.md describes the routes.

Readers ignore fields that they do not know, so a field with a default can be added within a version. Any
other change raises NEWEST. OLDEST follows a release later at the soonest, so that adjacent releases share a pool.
"""

from __future__ import annotations

import enum
import re
from typing import Annotated

import msgspec

from kubewire.api.resources import Resource
from kubewire.codec.objects import Shape
from kubewire.errors import ApiError, WireError, bad_request

PREFIX = "/pool/v1"
OLDEST, NEWEST = 1, 2
WITH_NARROWING = 2
"""The first version in which the coordinator holds narrowed copies, and all members know not to take them for whole."""
VERSIONS_HEADER = "pool-protocol"
"""On each of a hub's requests: the versions that it speaks, as OLDEST-NEWEST."""
TIME_HEADER = "pool-time"
"""On a hub's requests: a time, in seconds since 1970, that it knows from the cloud to have been reached."""
EPOCH_HEADER = "pool-epoch"
"""On a hub's list or watch: the epoch that it expects. The coordinator answers 410 if its own differs."""

FINGERPRINT_HEADER = "pool-fingerprint"
"""On a hub's read: in hex, the fingerprint of its state at the read's version. A mismatch is answered with 410."""
NARROWING_HEADER = "pool-narrowing"
"""On a hub's read of a narrowed copy: the narrowing's id. No other read is answered from such a copy."""
LONGEST_WAIT = 30.0
MOST_RESOURCES = 256
BATCH_EVENTS = 48  # with the old records that an append deletes, this fits etcd's 128 operations a transaction

Seconds = Annotated[float, msgspec.Meta(gt=0, le=86400)]
Names = Annotated[tuple[str, ...], msgspec.Meta(max_length=MOST_RESOURCES)]
Version = Annotated[int, msgspec.Meta(ge=0, lt=10**18)]


def copy_name(resource: Resource, narrowing: str = "") -> str:
    """Returns the name that reports and views have for a resource's copy: GROUP/VERSION/RESOURCE[:NARROWING]."""
    return f"{resource}:{narrowing}" if narrowing else str(resource)


def check_versions(offered: str | None) -> None:
    """Raises ApiError unless the caller and this coordinator have a version in common."""
    if offered is None:  # kubectl, or a probe
        return
    found = re.fullmatch(r"([0-9]{1,6})-([0-9]{1,6})", offered)
    if not found:
        raise bad_request(f"the header {VERSIONS_HEADER} must be two versions, such as 1-2")
    if int(found[1]) > NEWEST or int(found[2]) < OLDEST:
        older = "coordinator" if int(found[1]) > NEWEST else "hub"
        spoken = f"the hub speaks versions {offered} of the pool's protocol, and the coordinator {OLDEST}-{NEWEST}"
        raise ApiError(406, "NotAcceptable", f"{spoken}; upgrade the {older}")


class FeedState(enum.Enum):
    """Whether the leader is keeping the coordinator's copy of one resource up to date."""

    LIVE = "live"
    """The leader's watch on the cloud is open, and its events reach the coordinator."""
    STARTING = "starting"
    STALLED = "stalled"
    DECLINED = "declined"
    """The leader does not share this resource, or its node may not read it."""
    UNLED = "unled"
    """There is no leader, or it has fallen silent."""


class Fence(msgspec.Struct, frozen=True):
    """A fencing token: it names one term of leadership, and each of the leader's writes carries it.

    It includes the store's id. A rebuilt store has another id, so no term outlives it.
    """

    store: str
    lease: Annotated[int, msgspec.Meta(gt=0, le=2**63 - 1)]


class Leader(msgspec.Struct, frozen=True):
    """The node that leads the pool, and the id of the lease that it holds in the coordinator's store."""

    node: str
    lease: int


class LeaseRequest(msgspec.Struct, frozen=True):
    """A hub's request to become the leader, with how long the lease lasts unless it is renewed."""

    seconds: Seconds


class RelayStatus(msgspec.Struct, frozen=True, omit_defaults=True):
    """A member's part in relaying, where hubs reach the cloud through a neighbour. With a port, it offers its link."""

    host: Annotated[str, msgspec.Meta(max_length=45)] = ""
    """An IP address; empty for the coordinator's own machine."""
    port: Annotated[int, msgspec.Meta(ge=0, le=65535)] = 0
    fingerprint: Annotated[str, msgspec.Meta(max_length=64)] = ""
    """SHA-256 of the certificate on that port."""
    via: Annotated[str, msgspec.Meta(max_length=253)] = ""
    """The neighbour whose link this member uses."""


class ImagePort(msgspec.Struct, frozen=True):
    """Where a member serves images to its neighbours."""

    host: Annotated[str, msgspec.Meta(max_length=45)]
    """An IP address; empty for the coordinator's own machine."""
    port: Annotated[int, msgspec.Meta(ge=1, le=65535)]
    fingerprint: Annotated[str, msgspec.Meta(max_length=64)]
    """SHA-256 of the certificate on that port."""


class MemberReport(msgspec.Struct, frozen=True):
    """A hub's heartbeat to the coordinator: which resources it wants and holds, and whether it reaches the cloud."""

    seconds: Seconds
    """How long the member counts as present without another report."""
    wants: Names = ()
    cloud_healthy: bool = False
    lease: int = 0
    """The leader's lease. Only the leader sets this, `offers` and `feeds`."""
    offers: Names = ()
    feeds: dict[str, FeedState] = {}
    succeeds: int = 0
    """Set by a hub that is ready to take over from a leader that has lost the cloud, to that leader's lease."""
    candidate: bool = False
    held: dict[str, str] = {}
    """By resource, the epoch of each of the member's filled mirrors."""
    release: Annotated[str, msgspec.Meta(max_length=64)] = ""
    protocol: int = 1
    """The newest protocol version that the member speaks."""
    relay: RelayStatus | None = None
    image_port: ImagePort | None = None
    awaits: dict[str, Version] = {}
    """By resource, a version that a read is waiting for, and that the gateway may be holding back from the leader."""


class ResourceHead(msgspec.Struct, frozen=True):
    """Describes the coordinator's copy of one resource: its type, its epoch and the versions in its history."""

    generation: str
    """A random id that changes whenever the whole copy is replaced."""
    shape: Shape
    epoch: str
    floor: int
    version: int
    writer: int = 0
    """The lease under which the copy was last written."""


class PoolView(msgspec.Struct, frozen=True):
    """The state of the pool that hubs follow: who leads, what is wanted, and where each resource's copy stands."""

    tag: str
    """A hash for long polling. It changes with everything but the heads' versions and floors."""
    store: str
    leader: Leader | None
    wanted: tuple[str, ...]
    heads: dict[str, ResourceHead]
    feeds: dict[str, FeedState]
    """The state of each resource that the leader offers."""
    leader_heard: bool
    leader_offline: bool = False
    has_successor: bool = False
    held_epochs: dict[str, list[str]] = {}
    """By resource, the epochs that the members' mirrors are in."""
    candidates_hold: tuple[str, ...] = ()
    """The resources of which some member that could lead has a mirror."""
    protocol: int = 1
    """The newest version that the coordinator and all its members speak. A leader writes nothing newer."""
    relays: dict[str, RelayStatus] | None = None
    """By node. None in a brief view, which says that they have not changed."""
    has_linked_candidate: bool = True
    """Whether some member that could lead reaches the cloud by a link of its own, and not through a relay."""
    image_ports: dict[str, ImagePort] | None = None
    """By node. None in a brief view."""
    awaited: dict[str, int] = {}
    """By resource, the highest version that a member awaits."""
    streams: bool = False
    """Whether this coordinator has the routes under /streams. With one that has not, a hub polls."""

    def brief(self) -> PoolView:
        return msgspec.structs.replace(self, relays=None, image_ports=None)

    def following(self, earlier: PoolView) -> PoolView:
        """Returns this view, with what a brief one leaves out copied from the view before it."""
        if self.relays is not None or self.image_ports is not None:
            return self
        return msgspec.structs.replace(self, relays=earlier.relays, image_ports=earlier.image_ports)

    def feed(self, resource: str) -> FeedState:
        return self.feeds.get(resource, FeedState.DECLINED) if self.leader_heard else FeedState.UNLED


class WriteHeader(msgspec.Struct, frozen=True):
    """The first frame of the leader's write to a resource. Records follow it, then an empty frame."""

    fence: Fence
    generation: str
    """The generation that is being added to, or replaced; empty if there is none yet."""
    after: Version
    """For an append, the head's present version. For a replacement, the version of its snapshot."""
    through: Version
    shape: Shape
    epoch: str


SNAPSHOT = "SNAPSHOT"
_RECORD_TYPES = {each[0].encode(): each for each in (SNAPSHOT, "ADDED", "MODIFIED", "DELETED")}


def encode_record(record_type: str, raw: bytes) -> bytes:
    return record_type[0].encode() + raw


def decode_record(record: bytes) -> tuple[str, bytes]:
    if record[:1] not in _RECORD_TYPES:
        raise WireError("a record is of no known type")
    return _RECORD_TYPES[record[:1]], record[1:]


def frame(content: bytes) -> bytes:
    return len(content).to_bytes(4) + content


class MemberStatus(msgspec.Struct, rename="camel"):
    """One hub's entry in `PoolStatus`."""

    node: str
    role: str
    cloud_healthy: bool
    wants: tuple[str, ...]
    release: str = ""


class ResourceStatus(msgspec.Struct, rename="camel"):
    """One resource's entry in `PoolStatus`."""

    state: FeedState
    objects: int
    resource_version: str
    seconds_since_change: float
    watchers: int


class PoolStatus(msgspec.Struct):
    """The report that `pool-coordinator status` shows."""

    pool: str
    store: str
    leader: str | None
    members: list[MemberStatus]
    resources: dict[str, ResourceStatus]
    protocol: int = 1
