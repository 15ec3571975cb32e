"""When this hub competes for the pool's lease, keeps it or gives it up. Pure: the caller gives the time.

A leader that loses the cloud hands over as soon as another hub has shown that its own link works.
If none has, the whole site is probably cut off and an election would gain nothing, so the leader
waits out the renew deadline first. That is why a flapping link causes no run of elections.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass

from coordinator.protocol import Fence, Leader

LONG_AGO = float("-inf")


class Action(enum.Enum):
    NOTHING = enum.auto()
    ACQUIRE = enum.auto()
    RENEW = enum.auto()
    RELEASE = enum.auto()
    OFFER = enum.auto()
    """To succeed a leader that has lost the cloud."""


@dataclass(frozen=True, slots=True)
class Step:
    action: Action
    reason: str
    check_link: bool = False
    """The next step waits on a fresh heartbeat."""


@dataclass(frozen=True, slots=True)
class LeaseFacts:
    """What the coordinator says."""

    leader: Leader | None
    leader_offline: bool = False
    has_successor: bool = False
    store: str = ""
    must_list: bool = False
    """The pool reads something that neither the coordinator nor this hub holds."""


@dataclass(frozen=True, slots=True)
class LinkFacts:
    healthy: bool
    confirmed_at: float = LONG_AGO
    """When the last heartbeat that was answered began."""
    failed_at: float = LONG_AGO


class Election:
    def __init__(self, node: str, *, candidate: bool, renew_deadline: float) -> None:
        self._node, self._candidate, self._renew_deadline = node, candidate, renew_deadline
        self.fence: Fence | None = None
        """The last lease that was granted, until it is known to have ended."""
        self.may_reclaim = True
        """Once after a start. Otherwise two hubs with one name would take the lease from each other for ever."""
        self._leads_until = LONG_AGO
        self._offline_since: float | None = None
        """Of the leader, be it this hub or another."""
        self._offered_since: float | None = None
        self._vacant_since, self._store = LONG_AGO, ""

    def leads(self, now: float) -> bool:
        return self.fence is not None and now < self._leads_until

    def step(self, now: float, lease: LeaseFacts, link: LinkFacts) -> Step:
        offline = not link.healthy if self.fence else lease.leader_offline
        if not offline:
            self._offline_since = None
        elif self._offline_since is None:
            self._offline_since = now
        if not lease.has_successor:
            self._offered_since = None
        elif self._offered_since is None:
            self._offered_since = now
        if lease.leader or lease.store != self._store:
            self._vacant_since, self._store = now, lease.store
        if self.fence:
            return self._as_holder(now, link)
        if lease.leader and not (lease.leader.node == self._node and self.may_reclaim):
            return self._as_follower(now, lease.leader, link)
        if not self._candidate:
            return Step(Action.NOTHING, "the pool has no leader, and this hub has --leader-elect=false")
        if not link.healthy:
            return Step(Action.NOTHING, "the pool has no leader, and this hub cannot reach the cloud")
        if lease.must_list and now < self._vacant_since + self._renew_deadline / 2:
            return Step(Action.NOTHING, "the pool has no leader, and another hub may be able to refill it over the LAN")
        return Step(Action.ACQUIRE, "the pool has no leader, and this hub is competing")

    def _as_holder(self, now: float, link: LinkFacts) -> Step:
        if not self.leads(now):
            return Step(Action.RELEASE, "this hub is giving up a lease that it no longer renews")
        if self._offline_since is None:
            return Step(Action.RENEW, "this hub holds the pool's lease")
        # The offer may only mean that the site's link is back, unless ours has failed again since.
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
        # A link that has just failed too is likely to be the same link.
        if not (self._candidate and link.healthy) or now < link.failed_at + self._renew_deadline:
            return Step(Action.NOTHING, holds)
        if link.confirmed_at < self._offline_since:
            return Step(Action.NOTHING, holds, check_link=True)
        return Step(Action.OFFER, f"{holds}, so this hub has offered to take over")

    def granted(self, fence: Fence, asked_at: float) -> None:
        """Also for a renewal. The term counts from the asking, so it ends here before it ends there."""
        self.fence, self.may_reclaim = fence, False
        self._leads_until = asked_at + self._renew_deadline

    def ended(self) -> None:
        self.fence = self._offline_since = None
