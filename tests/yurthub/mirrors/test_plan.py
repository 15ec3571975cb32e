"""Which mirrors run, and for how long after their last reader."""

from dataclasses import fields, replace
from itertools import product

import pytest

from tests.support.mirrors import entry, filled, query
from yurthub.mirrors.demand import Demand
from yurthub.mirrors.plan import Interest, plan
from yurthub.mirrors.routing import is_own_node_read, is_selective

ALL = [Interest(*each) for each in product((False, True), repeat=len(fields(Interest)))]


def test_each_reader_has_a_mirror_and_only_an_unfiltered_one_keeps_the_whole_on_the_link():
    for facts in ALL:
        made = plan(facts)
        assert made.runs_whole or not facts.unfiltered, facts
        assert made.runs_whole or made.runs_narrowed or not facts.filtered, facts
        assert made.runs_whole or not (facts.leading and facts.pool_wants_whole), facts
        assert not made.wants_whole or facts.unfiltered or not facts.can_narrow, facts


def test_a_selective_reader_changes_nothing_unless_the_pool_has_the_whole_anyway():
    for facts in ALL:
        with_it, without = (plan(replace(facts, selective=each)) for each in (True, False))
        assert with_it.wants_whole == without.wants_whole
        assert with_it == without or facts.pool_wants_whole, facts


def test_two_mirrors_run_only_until_the_new_one_is_live():
    for facts in ALL:
        made = plan(facts)
        if made.runs_whole and made.runs_narrowed:
            assert not (facts.narrowed_live if made.prefers_narrowed else facts.whole_live), facts


@pytest.mark.parametrize(
    ("target", "selective"),
    [
        ("/api/v1/endpoints?", False),
        (
            "/api/v1/endpoints?labelSelector=!service.kubernetes.io/headless,!service.kubernetes.io/service-proxy-name",
            False,
        ),
        ("/api/v1/services?fieldSelector=spec.clusterIP!%3DNone&labelSelector=tier!%3Dcloud", False),
        ("/api/v1/endpoints?labelSelector=kubernetes.io/service-name", False),
        ("/api/v1/namespaces/shop/endpoints?", True),
        ("/api/v1/endpoints?fieldSelector=metadata.namespace%3Dshop", True),
        ("/api/v1/endpoints?labelSelector=app%3Dweb,!other", True),
        ("/api/v1/endpoints?labelSelector=app", True),
        ("/api/v1/services?fieldSelector=spec.type%3DLoadBalancer", True),
        ("/api/v1/nodes?fieldSelector=metadata.name%3Dtill-1&watch=1", True),
        ("/api/v1/nodes/till-1?", True),
    ],
)
def test_selective_reads(target, selective):
    path, _, text = target.partition("?")
    assert is_selective(query(text, path=path)) == selective


@pytest.mark.parametrize(
    ("target", "from_kubelet", "own"),
    [
        ("/api/v1/nodes/till-1?", False, True),
        ("/api/v1/nodes?fieldSelector=metadata.name%3D%3Dtill-1&watch=1", False, True),
        ("/api/v1/watch/nodes/till-1?", False, True),
        ("/api/v1/nodes?", True, True),
        ("/api/v1/nodes?", False, False),
        ("/api/v1/namespaces/default/services/kubernetes?", True, False),
    ],
)
def test_reads_of_the_nodes_own_node(target, from_kubelet, own):
    path, _, text = target.partition("?")
    assert is_own_node_read(query(text, path=path), from_kubelet=from_kubelet) == own


def test_a_mirror_outlasts_its_reader_until_that_has_cost_as_much_as_a_list():
    mirror, demand = filled(10, [entry(str(each), 1, padding=10_000) for each in range(400)]), Demand(0, 0, 10)

    def after_events(count, at):
        for _ in range(count):
            mirror.apply("MODIFIED", entry("0", mirror.version + 1, padding=10_000))
        return demand.lasts(at, 1800, [mirror])

    assert [after_events(0, 1800), after_events(30, 1799), after_events(20, 10)] == [False, True, True]
    assert replace(demand, open=1).lasts(5000, 1800, [mirror])
    assert not after_events(0, 31)
