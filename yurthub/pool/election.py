"""Decides when this hub competes for the pool's lease, keeps it or gives it up. Pure: the caller gives the time.

A leader that loses the cloud hands over as soon as another hub has shown that its own link works. If none has, the
whole site is probably cut off and an election would gain nothing, so the leader waits out the renew deadline first.
That is why a flapping link does not cause repeated elections.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass

from poolapi.protocol import Fence, Leader

LONG_AGO = float("-inf")


class Action(enum.Enum):
    """What the hub should do about the lease in this round."""

    NOTHING = enum.auto()
    ACQUIRE = enum.auto()
    RENEW = enum.auto()
    RELEASE = enum.auto()
    OFFER = enum.auto()
    """Offer to take over from a leader that has lost the cloud."""


@dataclass(frozen=True, slots=True)
class Step:
    """The election's decision for one round, with the reason that `yurthub status` shows."""

    action: Action
    reason: str
    check_link: bool = False
    """Whether to send a heartbeat soon, because the next decision depends on its result."""


@dataclass(frozen=True, slots=True)
class LeaseFacts:
    """The election's input about the pool, derived from the coordinator's view."""

    leader: Leader | None
    leader_offline: bool = False
    has_successor: bool = False
    store: str = ""
    must_list: bool = False
    """Whether another hub probably has a mirror that this hub, as leader, would have to list from the cloud."""
    empty_handed: bool = False
    """Whether this hub has no mirror and no current copy in the pool to resume from, as just after a start."""


@dataclass(frozen=True, slots=True)
class LinkFacts:
    """The election's input about this hub's link to the cloud."""

    healthy: bool
    confirmed_at: float = LONG_AGO
    """When the last heartbeat that was answered began."""
    failed_at: float = LONG_AGO


def _since(began: float | None, holds: object, now: float) -> float | None:
    """Returns when a condition began to hold without a break, or None if it does not hold."""
    return (now if began is None else began) if holds else None


class Election:
    """The state machine of the leader election, as one hub runs it. `Membership` carries out its steps."""

    def __init__(self, node: str, *, candidate: bool, renew_deadline: float, gather: float = 0) -> None:
        """`gather` is how long the other hubs take to find a coordinator that has come up."""
        self._gather = gather
        self._node, self._candidate, self._renew_deadline = node, candidate, renew_deadline
        self.fence: Fence | None = None
        """The last lease that was granted, until it is known to have ended."""
        self._may_reclaim = True
        """Whether a lease in this node's name may be adopted, which is allowed once after joining a store.

        Otherwise two hubs with one name would take the lease from each other for ever.
        """
        self._leads_until = LONG_AGO
        self._offline_since: float | None = None
        """Since when the leader, be it this hub or another, has been without the cloud."""
        self._offered_since: float | None = None
        self._vacant_since: float | None = None
        self._store, self._joined_at = "", LONG_AGO

    def leads(self, now: float) -> bool:
        return self.fence is not None and now < self._leads_until

    def step(self, now: float, lease: LeaseFacts, link: LinkFacts) -> Step:
        if lease.store != self._store:
            self._store, self._joined_at, self._vacant_since, self._may_reclaim = lease.store, now, None, True
        self._offline_since = _since(self._offline_since, not link.healthy if self.fence else lease.leader_offline, now)
        self._offered_since = _since(self._offered_since, lease.has_successor, now)
        self._vacant_since = _since(self._vacant_since, not lease.leader, now)
        if self.fence and self.fence.store != lease.store:
            self.ended()
        if not self.fence and lease.leader and lease.leader.node == self._node and self._may_reclaim:
            # The lease is from before this hub restarted or left. Releasing it spares the pool the wait for its expiry.
            self.fence, self._may_reclaim = Fence(lease.store, lease.leader.lease), False
        if self.fence:
            return self._as_holder(now, link)
        if lease.leader:
            return self._as_follower(now, lease.leader, link)
        if not self._candidate:
            return Step(Action.NOTHING, "the pool has no leader, and this hub has --leader-elect=false")
        if not link.healthy:
            return Step(Action.NOTHING, "the pool has no leader, and this hub cannot reach the cloud")
        gathering = lease.empty_handed and now < self._joined_at + self._gather
        if gathering or (lease.must_list and now - (self._vacant_since or 0) < self._renew_deadline / 2):
            return Step(Action.NOTHING, "the pool has no leader, and this hub lets any that holds more go first")
        return Step(Action.ACQUIRE, "the pool has no leader, and this hub is competing")

    def _as_holder(self, now: float, link: LinkFacts) -> Step:
        if not self.leads(now):
            return Step(Action.RELEASE, "this hub is giving up a lease that it no longer renews")
        if self._offline_since is None:
            return Step(Action.RENEW, "this hub holds the pool's lease")
        # A follower's offer may only mean that the site's shared link is back, unless ours has failed again since.
        offered = self._offered_since
        if (offered is None or link.failed_at < offered) and now < self._offline_since + self._renew_deadline:
            why = "this hub holds the pool's lease but cannot reach the cloud, and is waiting for a hub that can"
            return Step(Action.RENEW, why, check_link=offered is not None)
        self._leads_until = LONG_AGO
        return Step(Action.RELEASE, "this hub is giving up the lease, because it cannot reach the cloud")

    def _as_follower(self, now: float, leader: Leader, link: LinkFacts) -> Step:
        holds = f"{leader.node} holds the pool's lease"
        if self._offline_since is None:
            return Step(Action.NOTHING, holds)
        holds += " but cannot reach the cloud"
        # If this hub's link has just failed too, it is probably the same link as the leader's.
        if not (self._candidate and link.healthy) or now < link.failed_at + self._renew_deadline:
            return Step(Action.NOTHING, holds)
        if link.confirmed_at < self._offline_since:
            return Step(Action.NOTHING, holds, check_link=True)
        return Step(Action.OFFER, f"{holds}, so this hub has offered to take over")

    def granted(self, fence: Fence, asked_at: float) -> None:
        """Records that the lease was acquired or renewed.

        The term counts from when the request was sent, so it ends on this hub before it ends at the coordinator.
        """
        self.fence, self._may_reclaim = fence, False
        self._leads_until = asked_at + self._renew_deadline

    def ended(self) -> None:
        self.fence = self._offline_since = None
        self._leads_until = LONG_AGO
