import dataclasses

import pytest

from coordinator.manager import manifests
from coordinator.manager.manifests import Placement
from coordinator.manager.rosters import rosters_to_give
from poolapi.contract import ClusterSettings, CoordinatorPods
from poolapi.etcd_roster import Roster


def pod(name, number, roster=""):
    return Placement(
        False, "the same second", name, "shop", f"https://10.0.0.{number}:10270" * bool(number), name, roster
    )


def given(pods, replicas=3, time=100):
    return [dataclasses.replace(each, roster=text) for each, text in rosters_to_give(pods, replicas, time)]


def test_a_pod_keeps_its_place_and_nothing_is_written_twice():
    (first,) = given([pod("z", 1), pod("pending", 0), pod("has-no-etcd", 2, None)])
    both = given([first, pod("a", 3)], time=50)
    rosters = [Roster.parse(each.roster) for each in both]
    assert [[entry.pod for entry in each.entries] for each in rosters] == [["z", "a"]] * 2
    assert [(each.own, each.serial) for each in rosters] == [("a", 101), ("z", 101)]
    assert given(both) == []


@pytest.mark.parametrize("text", ["{", "[]", '{"serial": 1e99}', '{"serial":1,"voters":1,"entries":[],"format":2}'])
def test_an_annotation_that_a_node_has_spoilt_is_written_again(text):
    assert Roster.parse(given([pod("a", 1, text)])[0].roster).serial == 100


@pytest.mark.parametrize(
    ("configured", "expected"),
    [(0, [(0, 1)] * 5), (1, [(1, 1), (2, 1), (3, 3), (3, 3), (3, 3)]), (5, [(1, 1), (2, 1), (3, 3), (4, 3), (5, 5)])],
)
def test_the_coordinators_and_voters_of_pools_of_one_to_five(configured, expected):
    settings = ClusterSettings("system", site_leases=("a/b",), coordinator=CoordinatorPods(configured))
    counts = [manifests.replicas(size, settings) for size in range(1, 6)]
    assert [(each, Roster.parse(given([pod("a", 1)], each)[0].roster).voters) for each in counts] == expected


@pytest.mark.parametrize("patterns", [(), ("a/b",)])
def test_a_pod_is_found_at_its_coordinators_port_and_has_an_etcd_only_for_site_leases(patterns):
    settings = ClusterSettings("system", site_leases=patterns)
    made = manifests.deployment("shop", 3, {"name": "pool-shop"}, settings)["spec"]["template"]
    made["metadata"] |= {"name": "x", "creationTimestamp": "1"}
    placed = manifests.placement(made | {"status": {"hostIP": "fd00::1"}})
    assert (placed.url, placed.roster) == ("https://[fd00::1]:10270", "" if patterns else None)
