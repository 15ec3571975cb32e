"""Decides where one mirror reads from. Pure: the caller gives the time."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from kubewire.mirror import Mirror
from poolapi.protocol import FeedState
from yurthub.pool.facts import Contact, PoolFacts

NEVER = float("inf")
_LIST_SECONDS = 600.0  # a thin link is slow, and a second list would only halve its speed


class SourceKind(enum.Enum):
    """The sources of a mirror. Reading through the gateway counts as CLOUD."""

    CLOUD = "cloud"
    COORDINATOR = "coordinator"


@dataclass(frozen=True, slots=True)
class SourceChoice:
    """The source that was chosen, with the reason that `yurthub status` shows."""

    origin: SourceKind | None
    """The source, or None to wait for the pool, which is cheaper than a list of the hub's own."""
    reason: str
    review_at: float = NEVER
    """When to choose again, even if no fact has changed."""


class SourceChooser:
    """The state machine that picks one mirror's source: the coordinator if a leader feeds it, or else the cloud.

    When the feed stops, a follower waits for a new leader before it goes to the cloud.
    """

    def __init__(self, *, grace: float, election_time: float) -> None:
        """Give each hub a slightly different `grace`, so that a pool does not go to the cloud all at once."""
        self._grace, self._election_time = grace, election_time
        self._origin: SourceKind | None = None
        self._unfed_since: float | None = None
        self._cloud_was_healthy = True

    def choose(self, now: float, pool: PoolFacts, mirror: Mirror) -> SourceChoice:
        # When the site's link returns, the leader needs time as much as it did when the link fell.
        link_returned = pool.cloud_healthy and not self._cloud_was_healthy
        self._cloud_was_healthy = pool.cloud_healthy
        if pool.feed is FeedState.LIVE:
            self._unfed_since = None
        elif self._unfed_since is None or link_returned:
            self._unfed_since, self._origin = now, None if link_returned else self._origin
        choice = self._choose(now, pool, mirror)
        self._origin = choice.origin
        return choice

    def _choose(self, now: float, pool: PoolFacts, mirror: Mirror) -> SourceChoice:
        if pool.contact is Contact.OFF:
            return SourceChoice(SourceKind.CLOUD, "this hub uses no coordinator")
        if pool.contact is Contact.PENDING:
            return SourceChoice(None, "the coordinator has not answered yet")
        if pool.contact is Contact.LOST:
            return SourceChoice(SourceKind.CLOUD, "the coordinator cannot be used")
        if pool.leading:
            return SourceChoice(SourceKind.CLOUD, "this hub leads the pool")
        if pool.feed is FeedState.DECLINED:
            return SourceChoice(SourceKind.CLOUD, "the leader does not share this resource")
        if self._unfed_since is None:
            head = pool.head
            ours_is_older = head and mirror.continues(head.epoch) and mirror.version < head.floor
            cloud_resumes = pool.cloud_healthy and not pool.cloud_expired
            if self._origin is SourceKind.CLOUD and ours_is_older and cloud_resumes:
                return SourceChoice(SourceKind.CLOUD, "the pool's history does not reach back to this mirror yet")
            return SourceChoice(SourceKind.COORDINATOR, "the leader feeds the pool")
        return self._while_unfed(now, self._unfed_since, pool, mirror)

    def _while_unfed(self, now: float, since: float, pool: PoolFacts, mirror: Mirror) -> SourceChoice:
        starting = pool.feed is FeedState.STARTING
        why = "the leader is still reading it from the cloud" if starting else "no leader is feeding the pool"
        # Also for a hub that was reading from the cloud: when the link returns, only the leader should list.
        if mirror.shape and not pool.cloud_healthy:
            return SourceChoice(SourceKind.COORDINATOR, f"{why}, and the cloud cannot be reached")
        if self._origin is SourceKind.CLOUD:
            return SourceChoice(SourceKind.CLOUD, why)
        if mirror.shape and not pool.from_disk:
            origin, patience = SourceKind.COORDINATOR, max(self._grace, _LIST_SECONDS if starting else 0)
        else:
            # Clients are waiting, and there is nothing to serve them meanwhile.
            origin, patience = (None, _LIST_SECONDS if starting else min(self._grace, self._election_time))
        if now < since + patience:
            return SourceChoice(origin, f"{why}; waiting before going to the cloud", since + patience)
        return SourceChoice(SourceKind.CLOUD, why)
