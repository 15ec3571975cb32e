import math

import pytest

from coordinator.manager.fleet import marks
from coordinator.manager.fleet.marks import GRACE_SECONDS, NOT_REPORTING, OVERDUE_SECONDS, RETURNED, UNREACHABLE
from coordinator.manager.fleet.objects import KnownHub, Mark
from lab.simulated_hubs import hub_status, stopped_status
from poolapi.fleet import FailedCheck, SettingsStatus, hub_object

NOW = 1_800_000_000


def hub_with(status):
    hub = hub_object("a", "node-uid", status)
    hub["metadata"] |= {"uid": "hub-uid", "resourceVersion": "7"}
    return hub


def settle(hub, *, heard=True, overdue=False, now=NOW):
    """Writes the wanted mark into the Hub, and checks that no further write would follow."""
    known = KnownHub.of(hub)
    mark = marks.wanted_mark(known, heard=heard, overdue=overdue)
    if mark != known.mark:
        status, written = hub["status"], marks.marked("a", known, mark, now)["status"]
        kept = [each for each in status.get("conditions", ()) if each["type"] != "Online"]
        status.pop("health", None)
        status |= written | {"conditions": kept + written["conditions"]}
    known = KnownHub.of(hub)
    assert marks.wanted_mark(known, heard=heard, overdue=overdue) == known.mark
    return known.mark


@pytest.mark.parametrize(
    ("status", "health", "problem"),
    [
        (hub_status("shop"), "healthy", ""),
        (hub_status("shop", problems=("disk", "more")), "degraded", "disk"),
        (hub_status("shop", failed_checks=(FailedCheck("c", "pods"),)), "healthy", "not ready for an outage: pods"),
        (
            hub_status("shop", settings=SettingsStatus("r", "Undone", "x")),
            "healthy",
            "the pool's settings were undone: x",
        ),
        (stopped_status("shop"), "offline", "the hub was stopped"),
        ({"absentNodes": []}, "", ""),
    ],
)
def test_a_mark_that_is_taken_back_leaves_what_the_hub_reported(status, health, problem):
    hub = hub_with(status)
    assert settle(hub).reason == ""
    mark = settle(hub, heard=False)
    assert (mark.health, mark.reason) == ("offline", UNREACHABLE)
    assert settle(hub) == Mark(health, problem, RETURNED)


def test_what_the_hub_wrote_over_the_mark_stays_when_the_node_returns():
    settle(hub := hub_with(hub_status("shop")), heard=False)
    hub["status"] |= {"health": "starting", "summary": {"problem": "its own words"}}
    assert settle(hub) == Mark("starting", "its own words", RETURNED)


def test_a_report_that_cannot_be_read_is_marked_once_and_comes_back_degraded():
    hub = hub_with({"reportedAt": "0000-01-01T00:00:00Z"})
    settle(hub, heard=False)
    assert KnownHub.of(hub).status.health == "offline"
    mark = settle(hub)
    assert (mark.health, "cannot be read" in mark.problem) == ("degraded", True)


def test_the_time_of_a_mark_stays_while_only_its_reason_changes():
    since = settle(hub := hub_with(hub_status("shop")), overdue=True).since
    assert settle(hub, heard=False, now=NOW + 60).since == since
    assert settle(hub, now=NOW + 120).since > since


def test_a_hub_has_time_to_report_after_a_return_unless_it_is_marked_already():
    hub, late = hub_with(hub_status("shop", NOW)), NOW + 10 * OVERDUE_SECONDS
    assert marks.overdue_at(KnownHub.of(hub), NOW) == NOW + OVERDUE_SECONDS
    assert marks.overdue_at(KnownHub.of(hub), late) == late + GRACE_SECONDS
    assert settle(hub, overdue=True).reason == NOT_REPORTING
    assert marks.overdue_at(KnownHub.of(hub), late) == NOW + OVERDUE_SECONDS


@pytest.mark.parametrize("status", [stopped_status("shop", NOW), {"absentNodes": []}])
def test_a_hub_that_is_not_expected_to_report_is_never_overdue(status):
    assert marks.overdue_at(KnownHub.of(hub_with(status)), NOW) == math.inf
