"""Sums up a pool's nodes as the status of its Pool. The chart's CRD has the same fields. No I/O."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from coordinator.manager.fleet.objects import SiteNode, names
from coordinator.manager.fleet.turns import NONE_WANTED, Plan
from coordinator.manager.policy import timestamp
from kubewire.client.rest import Object
from kubewire.runtime.clock import rfc3339
from poolapi import fleet
from poolapi.fleet import in_words

HEALTHY = "Healthy"
_LONGEST_MESSAGE = 1024
_MOST_RELEASES = 5
_MOST_BYTES = 2**63 - 1
_NOTABLE_SHARE, _NOTABLE_BYTES = 0.1, 10_000_000


class _Condition(NamedTuple):
    status: str
    reason: str
    message: str = ""

    @property
    def problem(self) -> str:
        return self.message if self.status == "False" else ""


def pool_status(nodes: Sequence[SiteNode], plan: Plan, generation: int, held: Object, now: float) -> Object:
    """Returns the status that the Pool should have. It equals `held` unless there is news worth a write."""
    status, counted = _status(nodes, plan, generation, held, now), _link_bytes(nodes, now)
    before = held.get("linkBytes")
    if before and not _is_notable(before, counted, now) and _with_bytes(status, before) == held:
        return held
    return _with_bytes(status, counted)


def _status(nodes: Sequence[SiteNode], plan: Plan, generation: int, held: Object, now: float) -> Object:
    online, healthy, ready = _online(nodes), _healthy(nodes), _offline_ready(nodes)
    settings = _Condition(str(plan.is_done), plan.reason, plan.message)
    conditions = {fleet.ONLINE: online, HEALTHY: healthy, fleet.OFFLINE_READY: ready, fleet.SETTINGS_APPLIED: settings}
    stopped = plan.message if plan.is_stopped else ""
    # A node that does not report comes last: during an upgrade it would hide every other problem.
    unwell = "" if healthy.reason == "NotReporting" else healthy.problem
    problems = online.problem, unwell, stopped, ready.problem, healthy.problem
    releases = sorted({each.status.release for each in nodes} - {""})[:_MOST_RELEASES]
    summary = {
        "release": ",".join(releases),
        "settings": "none" if plan.reason == NONE_WANTED else f"{plan.applied}/{len(nodes)} {plan.reason}",
        "problem": next(filter(None, problems), "")[: fleet.LONGEST_TEXT],
    }
    status: Object = {
        "observedGeneration": generation,
        "nodes": len(nodes),
        "nodesOnline": sum(each.online for each in nodes),
        "nodesOfflineReady": sum(bool(each.status.offline_ready) for each in nodes),
        "leader": leader(nodes),
        "releases": releases,
        "summary": summary,
        "conditions": [_dated(kind, each, held, now) for kind, each in conditions.items()],
    }
    if plan.rollout:
        status["settings"] = {"revision": plan.rollout.revision, "nodesApplied": plan.applied}
    return status


def leader(nodes: Sequence[SiteNode]) -> str:
    """Of two hubs that claim to lead, the later report counts: the other has yet to report that it lost."""
    claims = [(each.status.reported_at, each.name) for each in nodes if each.leads and each.status.reported_at]
    return max(claims)[1] if claims else ""


def _online(nodes: Sequence[SiteNode]) -> _Condition:
    offline = [each for each in nodes if not each.online]
    if not nodes:
        return _Condition("False", "NoNodes", "no Node has this pool's label")
    if not offline:
        return _Condition("True", "AllOnline")
    # The Hub's own text is left out while its Node is not heard, so that marking the Hub changes nothing here.
    why = offline[0].status.summary.problem or offline[0].status.first_problem if offline[0].heard else ""
    whose = f"{offline[0].name}: " if len(offline) > 1 else ""
    cause = f" ({whose}{why})" if why else ""
    if len(offline) == len(nodes):
        return _Condition("False", "SiteOffline", f"the whole site is offline{cause}")
    return _Condition("False", "NodesOffline", f"offline: {names(offline)}{cause}")


def _healthy(nodes: Sequence[SiteNode]) -> _Condition:
    """What is wrong with the nodes that are online. The message names each kind of fault, and the reason the first."""
    online, faults = [each for each in nodes if each.online], {}
    if strays := [each for each in online if each.in_wrong_pool]:
        claim = f"pool {strays[0].status.pool}" if strays[0].status.pool else "no pool"
        faults["WrongPool"] = f"in the wrong pool: {names(strays)} ({strays[0].name} takes itself to be in {claim})"
    if degraded := [each for each in online if each.reports and each.status.health != fleet.HEALTHY]:
        faults["Degraded"] = f"degraded: {names(degraded)} ({degraded[0].status.first_problem or 'no reason given'})"
    if silent := [each for each in online if not each.reports]:
        faults["NotReporting"] = f"no report from {names(silent)}: no hub, or one of an earlier release"
    if faults:
        return _Condition("False", next(iter(faults)), "; ".join(faults.values()))
    return _Condition("True", "AllHealthy") if online else _Condition("Unknown", "NoneOnline")


def _offline_ready(nodes: Sequence[SiteNode]) -> _Condition:
    if failing := [each for each in nodes if each.status.offline_ready is False]:
        why = next((f" ({each.message})" for each in failing[0].status.failed_checks), "")
        return _Condition("False", "ChecksFailed", f"not ready for an outage: {names(failing)}{why}")
    if unknown := [each for each in nodes if each.status.offline_ready is None]:
        return _Condition("Unknown", "NotChecked", f"no verdict from {names(unknown)}")
    return _Condition("True", "ChecksPassed") if nodes else _Condition("Unknown", "NoNodes")


def _dated(kind: str, condition: _Condition, held: Object, now: float) -> Object:
    same = (it for it in held.get("conditions") or () if (it["type"], it["status"]) == (kind, condition.status))
    return {
        "type": kind,
        "status": condition.status,
        "reason": condition.reason,
        "message": condition.message[:_LONGEST_MESSAGE],
        "lastTransitionTime": next((each["lastTransitionTime"] for each in same), rfc3339(now)),
    }


def _link_bytes(nodes: Sequence[SiteNode], now: float) -> Object:
    at = rfc3339(now)
    counts = [each.link_bytes(at[:10]) for each in nodes]
    return {
        "thisMonth": min(sum(each.this_month for each in counts), _MOST_BYTES),
        "savedThisMonth": min(sum(each.saved_this_month for each in counts), _MOST_BYTES),
        "countedAt": at,
    }


def _is_notable(before: Object, counted: Object, now: float) -> bool:
    """Whether new counts are worth a write of their own. Every report of every hub changes them a little."""
    change = max(abs(counted[each] - before[each]) for each in ("thisMonth", "savedThisMonth"))
    if not change:
        return False
    if before["countedAt"][:7] != counted["countedAt"][:7]:
        return True
    jump = abs(counted["thisMonth"] - before["thisMonth"]) >= max(_NOTABLE_BYTES, _NOTABLE_SHARE * before["thisMonth"])
    return jump or now - timestamp(before["countedAt"]) >= fleet.REFRESH_SECONDS


def _with_bytes(status: Object, counts: Object) -> Object:
    words = {"linkThisMonth": in_words(counts["thisMonth"]), "savedThisMonth": in_words(counts["savedThisMonth"])}
    return status | {"linkBytes": counts, "summary": status["summary"] | words}
