"""Decides when a Hub is marked offline, and when the mark is taken back. No I/O.

| The Node | The hub's last report | Online's reason |
|---|---|---|
| is not heard by the cloud | any | NodeUnreachable |
| is heard | is overdue, and did not say that the hub was stopped | NotReporting |
| is heard | any other | Returned, if the Hub was ever marked |
"""

from __future__ import annotations

import math

from coordinator.manager.fleet.objects import KnownHub, Mark
from kubewire.client.rest import Object
from kubewire.runtime.clock import rfc3339
from poolapi import fleet
from poolapi.fleet import DEGRADED, HEALTHY, LONGEST_TEXT, OFFLINE, HubStatus

FIELD_MANAGER = "yurthub-manager"
UNREACHABLE, NOT_REPORTING, RETURNED = "NodeUnreachable", "NotReporting", "Returned"
OVERDUE_SECONDS = 2 * fleet.REFRESH_SECONDS
GRACE_SECONDS = 300.0
"""The time that a hub has to report once its node, or the manager's own view of the cluster, has returned."""
_WHY_OFFLINE = {
    UNREACHABLE: "kubelet's Lease is not renewed: the node, its hub or its link is down",
    NOT_REPORTING: f"the hub has not reported for {OVERDUE_SECONDS // 3600} hours, although kubelet reaches the cloud",
}


def is_stopped(status: HubStatus) -> bool:
    running = status.condition(fleet.RUNNING)
    return running is not None and running.status == "False"


def overdue_at(hub: KnownHub, returned_at: float) -> float:
    """Returns when the hub counts as dead unless it reports. `returned_at` is since when it has surely been able to."""
    if hub.status.reported_at is None or is_stopped(hub.status):
        return math.inf
    due = hub.status.reported_at.timestamp() + OVERDUE_SECONDS
    # A mark that is there stands, or each restart of the manager would revive the dead for a while.
    return due if hub.mark.reason == NOT_REPORTING else max(due, returned_at + GRACE_SECONDS)


def wanted_mark(hub: KnownHub, *, heard: bool, overdue: bool) -> Mark:
    """Returns what the Hub should show. It equals `hub.mark` if there is nothing to write."""
    status, shown = hub.status, hub.mark
    if reason := UNREACHABLE if not heard else NOT_REPORTING if overdue else "":
        # That the hub was stopped is the cause, and the better thing to show.
        cause = status.first_problem[:LONGEST_TEXT] if is_stopped(status) else ""
        return Mark(OFFLINE, cause or _WHY_OFFLINE[reason], reason)
    if shown.reason not in _WHY_OFFLINE:
        return shown
    # What the hub has written over the mark stays.
    health = _own_health(status) if shown.health == OFFLINE else shown.health
    problem = status.first_problem[:LONGEST_TEXT] if shown.problem in _WHY_OFFLINE.values() else shown.problem
    return Mark(health, problem, RETURNED)


def _own_health(status: HubStatus) -> str:
    if is_stopped(status):
        return OFFLINE
    return DEGRADED if status.problems else HEALTHY if status.reported_at else ""


def marked(name: str, hub: KnownHub, mark: Mark, now: float) -> Object:
    """Builds what the manager applies. It is refused if the Hub has changed or gone since `hub` was read."""
    online = mark.reason == RETURNED
    still_offline = not online and hub.mark.reason in _WHY_OFFLINE
    condition = {
        "type": fleet.ONLINE,
        "status": str(online),
        "reason": mark.reason,
        "message": _WHY_OFFLINE.get(mark.reason, "the cloud hears the node again"),
        "lastTransitionTime": hub.mark.since if still_offline else rfc3339(now),
    }
    status: Object = {"summary": {"problem": mark.problem}, "conditions": [condition]}
    if mark.health:
        status["health"] = mark.health
    metadata = {"name": name, "uid": hub.uid, "resourceVersion": hub.version}
    return {"apiVersion": fleet.API_VERSION, "kind": "Hub", "metadata": metadata, "status": status}
