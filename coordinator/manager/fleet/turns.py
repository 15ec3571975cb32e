"""Decides which settings a pool's ConfigMap publishes, and which one hub may change to them. No I/O.

| The first that holds | The turn | Reason |
|---|---|---|
| A hub has refused or undone this revision | nobody's | Refused, Undone |
| A hub reports Applying, for any revision | its own, or nobody's | RollingOut, or ApplyingOffline |
| An online hub lacks this revision | stays where it is; else a follower's, and the leader's last | RollingOut |
| Another node lacks it | nobody's | WaitingForNodes |
| All have it | nobody's | Applied, or NoSettings |

A hub reports Applying, and then checks that it still has the turn. So a turn that its holder has not finished is first
given to nobody. Any report that is read after that write shows whether the holder began.

The caller must therefore publish a plan only if it read the reports after the ConfigMap, and only over that version of
the ConfigMap.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from coordinator.manager.fleet.objects import SiteNode, names
from poolapi.fleet import SettingsStatus
from poolapi.pool_settings import APPLIED, APPLYING, MOST_BYTES, NO_SETTINGS, REFUSED, UNDONE, SettingsRollout

NONE_WANTED, ROLLING_OUT, WAITING = "NoSettings", "RollingOut", "WaitingForNodes"
APPLYING_OFFLINE, TOO_LARGE = "ApplyingOffline", "TooLarge"
_NEVER_HAD_ANY = SettingsStatus(NO_SETTINGS, APPLIED)


@dataclass(frozen=True, slots=True)
class Plan:
    """What a pool's ConfigMap should hold next, and how far the pool has come."""

    rollout: SettingsRollout | None
    """None for no key."""
    applied: int
    """How many nodes have the rollout's revision."""
    reason: str
    message: str = ""

    @property
    def is_done(self) -> bool:
        return self.reason in (APPLIED, NONE_WANTED)

    @property
    def is_stopped(self) -> bool:
        return self.reason in (REFUSED, UNDONE, APPLYING_OFFLINE, TOO_LARGE)


def plan(settings: Mapping[str, Any], retry: str, published: SettingsRollout | None, nodes: Sequence[SiteNode]) -> Plan:
    """Returns the next step from what is `published` towards `settings`."""
    if (size := len(msgspec.json.encode(settings))) <= MOST_BYTES:
        return _towards(SettingsRollout.wanting(settings, retry), published, nodes)
    why = f"the settings take {size} bytes, and the limit is {MOST_BYTES}; the previous ones stand"
    if published is None:
        return Plan(None, 0, TOO_LARGE, why)
    previous = _towards(published, published, nodes)
    return Plan(previous.rollout, previous.applied, TOO_LARGE, why)


def after_upgrade(planned: Plan, node: str) -> Plan:
    """Returns the plan for a pool in which that node's hub is being upgraded. No hub has the turn meanwhile."""
    if not (planned.rollout and planned.rollout.turn):
        return planned
    waiting = msgspec.structs.replace(planned.rollout, turn="")
    if planned.is_stopped:
        return Plan(waiting, planned.applied, planned.reason, planned.message)
    return Plan(waiting, planned.applied, WAITING, f"waiting for the upgrade of {node}")


def _towards(wanted: SettingsRollout, published: SettingsRollout | None, nodes: Sequence[SiteNode]) -> Plan:
    lacking = [each for each in nodes if not _has(each, wanted.revision)]
    holder = published.turn if published and published.revision == wanted.revision else ""
    turn, reason, message = _choose(wanted.revision, lacking, holder)
    if reason == NONE_WANTED:
        return Plan(None, len(nodes), reason)
    if turn != holder and _may_yet_begin(published, nodes):
        turn = ""
    return Plan(SettingsRollout(wanted.revision, wanted.settings, turn), len(nodes) - len(lacking), reason, message)


def _choose(revision: str, lacking: Sequence[SiteNode], holder: str) -> tuple[str, str, str]:
    """Returns who should have the turn, with a reason and a message."""
    if failed := _failed(lacking, revision):
        report = _report(failed[0])
        return "", report.state, f"{failed[0].name} has {report.state.lower()} the settings: {report.message}"
    applying = _applying(lacking)
    able = [each for each in lacking if each.online and each.status.reported_at and not each.in_wrong_pool]
    if applying:
        # A hub that was cut short between its report and its check needs the turn back, to end what it began.
        again = applying[0].name if len(applying) == 1 and applying[0] in able else ""
        turn = holder if any(each.name == holder for each in applying) else again
        if offline := [each for each in applying if not each.online]:
            why = f"{names(offline)} went offline while applying settings, which may be the cause; the others wait"
            return turn, APPLYING_OFFLINE, why
        return turn, ROLLING_OUT, f"{names(applying)} is applying settings"
    if able:
        first = min(able, key=lambda each: (each.name != holder, each.leads, each.name))
        return first.name, ROLLING_OUT, f"it is the turn of {first.name}"
    if lacking:
        return "", WAITING, f"waiting for {names(lacking)}: offline, not reporting, or in another pool"
    return "", NONE_WANTED if revision == NO_SETTINGS else APPLIED, ""


def _report(node: SiteNode) -> SettingsStatus:
    return node.status.settings or _NEVER_HAD_ANY


def _has(node: SiteNode, revision: str) -> bool:
    return (_report(node).revision, _report(node).state) == (revision, APPLIED)


def _applying(nodes: Sequence[SiteNode]) -> list[SiteNode]:
    return [each for each in nodes if _report(each).state == APPLYING]


def _failed(nodes: Sequence[SiteNode], revision: str) -> list[SiteNode]:
    return [each for each in nodes if _report(each).revision == revision and _report(each).state in (REFUSED, UNDONE)]


def _may_yet_begin(published: SettingsRollout | None, nodes: Sequence[SiteNode]) -> bool:
    """Whether a hub holds a turn that it has not finished."""
    if not (published and published.turn):
        return False
    return not any(each.name == published.turn and _has(each, published.revision) for each in nodes)
