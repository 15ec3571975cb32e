"""What the manager keeps of a Hub and of a Pool, and a node as the fleet's decisions see it. No I/O."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from coordinator.manager.rollouts.terms import NO_TERMS, WAVE, Terms
from kubewire.client.rest import Object
from poolapi.absences import Report, reports_in
from poolapi.fleet import OFFLINE, ONLINE, HubStatus, LinkBytes
from poolapi.pool_settings import RETRY

LEADER = "leader"
NO_REPORT = HubStatus()
_NO_BYTES = LinkBytes("", 0, 0, 0, 0)
_MOST_NAMES = 3


@dataclass(frozen=True, slots=True)
class Mark:
    """The fields of a Hub that the manager writes."""

    health: str = ""
    problem: str = ""
    reason: str = ""
    """That of the condition Online. Empty if the Hub was never marked."""
    since: str = field(default="", compare=False)


@dataclass(frozen=True, slots=True)
class KnownHub:
    """What the manager keeps of a Hub."""

    uid: str
    version: str
    owners: tuple[str, ...]
    """The UIDs of the Nodes that own it."""
    status: HubStatus
    mark: Mark
    absent_nodes: dict[str, Report]

    @classmethod
    def of(cls, hub: Object) -> KnownHub:
        metadata, raw, status = hub["metadata"], hub.get("status") or {}, HubStatus.of(hub)
        # The mark is read by itself, since it must also hold on a report that cannot be read.
        online: Object = next((each for each in raw.get("conditions") or () if each.get("type") == ONLINE), {})
        problem = (raw.get("summary") or {}).get("problem", "")
        mark = Mark(raw.get("health", ""), problem, online.get("reason", ""), online.get("lastTransitionTime", ""))
        if mark.health == OFFLINE != status.health:
            status = msgspec.structs.replace(status, health=OFFLINE)
        owners = tuple(each["uid"] for each in metadata.get("ownerReferences") or () if each["kind"] == "Node")
        return cls(metadata["uid"], metadata["resourceVersion"], owners, status, mark, reports_in(hub))

    def belongs_to(self, node_uid: str) -> bool:
        """Whether it is this Node's, and not that of an earlier Node with the same name."""
        return not self.owners or node_uid in self.owners


@dataclass(frozen=True, slots=True)
class KnownPool:
    """What the manager keeps of a Pool."""

    uid: str
    version: str
    generation: int
    has_spec: bool
    """Whether an operator has given it a spec or a wave."""
    settings: dict[str, Any]
    retry: str
    status: Object
    terms: Terms = NO_TERMS

    @classmethod
    def of(cls, pool: Object) -> KnownPool:
        metadata, spec = pool["metadata"], pool.get("spec") or {}
        stamp = metadata["uid"], metadata["resourceVersion"], metadata.get("generation", 0)
        retry = (metadata.get("annotations") or {}).get(RETRY, "")
        has_spec = bool(spec) or WAVE in (metadata.get("labels") or {})
        return cls(*stamp, has_spec, spec.get("settings") or {}, retry, pool.get("status") or {}, Terms.of(pool))


@dataclass(frozen=True, slots=True)
class ReleaseOverview:
    """Where a pool stands with the release that it wants."""

    image: str
    installed: int
    reason: str
    message: str
    is_done: bool
    is_problem: bool


@dataclass(frozen=True, slots=True)
class SiteNode:
    """A Node together with its hub's last report, which is the node's own claim."""

    name: str
    pool: str
    """By the Node's label."""
    heard: bool = True
    """Whether the cloud hears its kubelet."""
    status: HubStatus = NO_REPORT

    @property
    def online(self) -> bool:
        return self.heard and self.status.health != OFFLINE

    @property
    def reports(self) -> bool:
        """False if it has no Hub, or a hub of a release that does not report. A report that cannot be read counts."""
        return bool(self.status.reported_at or self.status.problems)

    @property
    def in_wrong_pool(self) -> bool:
        return self.status.reported_at is not None and self.status.pool != self.pool

    @property
    def leads(self) -> bool:
        return self.status.role == LEADER and self.online and not self.in_wrong_pool

    def link_bytes(self, day: str) -> LinkBytes:
        """Returns the counts for this day, given as YYYY-MM-DD. Those of another day or month are zero."""
        counted = self.status.link_bytes
        if not counted or counted.day[:7] != day[:7]:
            return _NO_BYTES
        return counted if counted.day == day else LinkBytes(day, 0, counted.this_month, 0, counted.saved_this_month)


def names(nodes: Sequence[SiteNode]) -> str:
    more = f" and {len(nodes) - _MOST_NAMES} more" if len(nodes) > _MOST_NAMES else ""
    return ", ".join(each.name for each in nodes[:_MOST_NAMES]) + more
