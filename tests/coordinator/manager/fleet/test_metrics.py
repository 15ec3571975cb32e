import pytest
from prometheus_client.parser import text_string_to_metric_families

from coordinator.manager.fleet.metrics import FleetMetrics
from coordinator.manager.fleet.objects import SiteNode
from coordinator.manager.fleet.turns import plan
from coordinator.manager.policy import timestamp
from lab.simulated_hubs import hub_status
from poolapi.fleet import SettingsStatus, as_time

NOW = timestamp("2027-02-02T10:00:00Z")


def node(name, at=NOW, *, heard=True, **changes):
    return SiteNode(name, "shop", heard, hub_status("shop", at, **changes))


def samples(nodes, name):
    metrics = FleetMetrics("2027-02-02", "0.10.0")
    metrics.add_pool("shop", nodes, plan({}, "", None, nodes))
    (family,) = (
        it for it in text_string_to_metric_families(metrics.text().decode()) if it.name == f"yurthub_fleet_{name}"
    )
    return {tuple(text for label, text in it.labels.items() if label != "pool"): it.value for it in family.samples}


def test_counts_of_another_day_or_month_are_zero():
    nodes = [node(name, NOW - days * 86400, month_bytes=100) for days, name in enumerate("abc")]
    assert samples(nodes, "hub_link_bytes") == {
        ("a", "day"): 10,
        ("b", "day"): 0,
        ("c", "day"): 0,
        ("a", "month"): 100,
        ("b", "month"): 100,
        ("c", "month"): 0,
    }
    assert samples(nodes, "pool_saved_bytes") == {("day",): 20, ("month",): 400}


def test_a_hub_that_is_cut_off_is_neither_healthy_nor_leader_before_it_is_marked():
    nodes = [node("a", heard=False, role="leader", release="0.10.0")]
    assert samples(nodes, "hub_online") == samples(nodes, "hub_healthy") == {("a",): 0}
    assert samples(nodes, "hub_info") == {("a", "0.10.0", "", ""): 1}
    assert samples(nodes, "pool_has_leader") == {(): 0}


@pytest.mark.parametrize("text", ['"} 1\nup{a="', "\\", "0.1.0\n", "0.1.0" + "x" * 50, "\u0661.2.3"])
def test_a_nodes_own_words_never_become_a_label(text):
    claims = {"release": text, "role": text, "settings": SettingsStatus(text, text), "certificates": {text: as_time(1)}}
    assert samples([node("a", **claims)], "hub_info") == {("a", "other", "other", "other"): 1}
    assert samples([node("a", **claims)], "hub_certificate_expiry_timestamp_seconds") == {}


def test_releases_are_compared_by_their_numbers():
    nodes = [node(each, release=each) for each in ("0.9.9", "0.10.0", "0.10.0.dev1", "0.11.0", "unknown")]
    assert samples(nodes, "hub_old_release") == {("0.9.9",): 1}
