"""When this hub competes for the pool's lease, keeps it or gives it up. Pure: the caller gives the time."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from coordinator.protocol import Fence, Leader


class Action(enum.Enum):
    NOTHING = enum.auto()
    ACQUIRE = enum.auto()
    RENEW = enum.auto()
    RELEASE = enum.auto()


@dataclass(frozen=True, slots=True)
class Step:
    action: Action
    reason: str


class Election:
    def __init__(self, node: str, *, candidate: bool, renew_deadline: float) -> None:
        self._node, self._candidate, self._renew_deadline = node, candidate, renew_deadline
        self.fence: Fence | None = None
        """The last lease that was granted, until it is known to have ended."""
        self.may_reclaim = True
        """Once after a start. Otherwise two hubs with one name would take the lease from each other for ever."""
        self._leads_until = float("-inf")

    def leads(self, now: float) -> bool:
        return self.fence is not None and now < self._leads_until

    def step(self, now: float, leader: Leader | None, *, cloud_healthy: bool) -> Step:
        """What to ask of the coordinator, which says that `leader` holds the lease."""
        if self.fence:
            if cloud_healthy and self.leads(now):
                return Step(Action.RENEW, "this hub holds the pool's lease")
            self._leads_until = float("-inf")
            why = "could not renew it in time" if cloud_healthy else "cannot reach the cloud"
            return Step(Action.RELEASE, f"this hub is giving up the lease, because it {why}")
        free = leader is None or (leader.node == self._node and self.may_reclaim)
        if leader and not free:
            return Step(Action.NOTHING, f"{leader.node} holds the pool's lease")
        if not self._candidate:
            return Step(Action.NOTHING, "the pool has no leader, and this hub has --leader-elect=false")
        if not cloud_healthy:
            return Step(Action.NOTHING, "the pool has no leader, and this hub cannot reach the cloud")
        return Step(Action.ACQUIRE, "the pool has no leader, and this hub is competing")

    def granted(self, fence: Fence, asked_at: float) -> None:
        """Also for a renewal. The term counts from the asking, so it ends here before it ends there."""
        self.fence, self.may_reclaim = fence, False
        self._leads_until = asked_at + self._renew_deadline

    def ended(self) -> None:
        self.fence = None
