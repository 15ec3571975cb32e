import pytest

from coordinator.manager.fleet.objects import SiteNode
from coordinator.manager.fleet.overview import pool_status
from coordinator.manager.fleet.turns import plan
from coordinator.manager.policy import timestamp
from lab.simulated_hubs import hub_status
from poolapi.fleet import REFRESH_SECONDS, SettingsStatus

NOW = timestamp("2027-01-31T20:00:00Z")
GB = 10**9


def node(name, at=NOW, *, heard=True, **changes):
    return SiteNode(name, "shop", heard, hub_status(changes.pop("pool", "shop"), at, **changes))


def status_of(nodes, held=None, now=NOW):
    return pool_status(nodes, plan({}, "", None, nodes), 1, held or {}, now)


def test_the_leader_is_the_latest_claim_of_an_online_hub_of_the_pool():
    nodes = [
        node("earlier", NOW - 9, role="leader"),
        node("later", NOW - 5, role="leader"),
        node("cut-off", role="leader", heard=False),
        node("stopped", role="leader", health="offline"),
        node("stray", role="leader", pool="depot"),
    ]
    assert [status_of(nodes[skipped:])["leader"] for skipped in (0, 2)] == ["later", ""]


def test_problems_are_shown_in_the_order_of_their_urgency():
    faults = {
        "offline: a": node("a", heard=False),
        "in the wrong pool: b (b takes itself to be in no pool)": node("b", pool=""),
        "degraded: c (disk)": node("c", problems=("disk",)),
        "d has undone the settings: why": node("d", settings=SettingsStatus("none", "Undone", "why")),
        "not ready for an outage: e": node("e", offline_ready=False),
        "no report from f: no hub, or one of an earlier release": SiteNode("f", "shop"),
        "": node("g"),
    }
    for skipped, problem in enumerate(faults):
        shown = status_of(list(faults.values())[skipped:])["summary"]["problem"]
        assert shown.partition("; ")[0] == problem


@pytest.mark.parametrize(
    ("more", "later", "is_written"),
    [
        (0, REFRESH_SECONDS, False),
        (GB // 20, REFRESH_SECONDS - 1, False),
        (1, REFRESH_SECONDS, True),
        (GB // 10, 1, True),
    ],
)
def test_bytes_alone_are_written_only_when_they_jump_or_have_waited(more, later, is_written):
    held = status_of([node("a", month_bytes=GB)])
    status = status_of([node("a", month_bytes=GB + more)], held, NOW + later)
    assert (status != held, status["linkBytes"]["thisMonth"]) == (is_written, GB + more * is_written)


def test_other_news_brings_the_bytes_along_and_keeps_the_times_of_other_conditions():
    held = status_of([node("a", month_bytes=GB)])
    status = status_of([node("a", month_bytes=GB + 1, offline_ready=False)], held, NOW + 1)
    assert status["linkBytes"]["thisMonth"] == GB + 1
    assert [each["type"] for each in status["conditions"] if each not in held["conditions"]] == ["OfflineReady"]


def test_a_new_month_starts_at_zero_with_no_report():
    nodes = [node("a", month_bytes=1000)]
    held = status_of(nodes, now=NOW + 4 * 3600 - 1)
    assert status_of(nodes, held, NOW + 4 * 3600)["linkBytes"]["thisMonth"] == 0


def test_what_nodes_claim_cannot_make_a_status_large_or_invalid():
    nodes = [node(f"n{n}", release=f"r{n}", month_bytes=2**62 - 1, problems=("x" * 400,)) for n in range(500)]
    status = status_of(nodes)
    assert len(str(status)) < 3000
    assert status["linkBytes"]["thisMonth"] < 2**63
