"""What `aggregate` decides, on virtual time."""

import itertools
from collections import Counter
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nfd_agent import limits
from nfd_agent.aggregate.census import Census
from nfd_agent.aggregate.free_resources import Claims
from nfd_agent.aggregate.label_counts import LabelCounts
from nfd_agent.aggregate.nodes import Node
from nfd_agent.aggregate.planner import LabelPlanner
from nfd_agent.aggregate.settings import Settings
from nfd_agent.aggregate.thresholds import Thresholds, parse_share
from nfd_agent.api.derived_labels import Derived

SHARES = {"most/": Fraction(4, 5), "most/all-": Fraction(1), "any/": Fraction(0)}
DELAY, BACKOFF = 30, 3600


class Site:
    def __init__(self, **nodes):
        self.counts, self.planner = Census(Settings(Thresholds(SHARES)), Claims()), LabelPlanner(DELAY, BACKOFF)
        self.labels, self.owned, self.now = {}, {}, 0
        for name, labels in nodes.items():
            self.put(name, labels)

    def put(self, node, labels):
        self.counts.put(node, None if labels is None else Node(labels), 0)
        self.planner.node_changed(self.counts)

    def step(self, after=0):
        self.now += after
        self.plan = self.planner.plan(self.counts, self.labels, self.owned, self.now)
        self.labels = {key: value for key, value in (self.labels | self.plan.changes).items() if value is not None}
        self.owned = self.plan.owned
        self.planner.applied(self.plan, self.now)
        return {key: value for key, value in self.labels.items() if not Derived.parse(key)}


@pytest.mark.parametrize(
    ("share", "having", "nodes"), [("0.8", 4, 5), ("0.7", 7, 10), (".55", 55, 100), ("any", 1, 99), ("1", 9, 9)]
)
def test_the_threshold_is_met_exactly(share, having, nodes):
    counts = LabelCounts(Thresholds({"a": parse_share(share)}))
    for number in range(nodes):
        counts.put(str(number), {"a": "1"} if number < having else {})
    assert counts.common_keys() == ["a"]
    counts.put("0", {})
    assert counts.common_keys() == []


def test_only_prefixed_labels_are_kept_and_never_the_clusters_identity():
    labels = {"c.example/a": "1", "kubernetes.io/os": "linux", "clusters.clusternet.io/cluster-id": "another"}
    node = Node.of({"metadata": {"labels": labels}}, Settings(Thresholds({"c": Fraction(0)})))
    assert node.labels == {"c.example/a": "1"}


def test_a_removal_waits_for_the_whole_delay_without_a_break():
    site = Site(a={"most/gpu": "t4"})
    site.step()
    site.put("a", {})
    assert (site.step(), site.plan.due_at) == ({"most/gpu": "t4"}, DELAY)
    site.put("a", {"most/gpu": "t4"})  # between two plans
    site.put("a", {})
    assert site.step(DELAY)
    site.planner.restart_delays()
    assert site.step(DELAY)
    assert site.step(DELAY - 1)
    assert (site.step(1), site.owned, site.plan.due_at) == ({}, {}, None)


def test_a_majority_changes_a_value_at_once_and_a_runner_up_waits():
    site = Site(a={"most/os": "1", "any/fpga": "a"}, b={"most/os": "1", "any/fpga": "b"})
    assert site.step() == {"most/os": "1", "any/fpga": "a"}
    site.put("a", {"most/os": "2"})
    site.put("b", {"most/os": "2", "any/fpga": "b"})
    assert site.step() == {"most/os": "2", "any/fpga": "a"}
    assert site.step(DELAY) == {"most/os": "2", "any/fpga": "b"}
    site.put("a", {"most/os": "2", "any/fpga": "a"})
    assert site.step(DELAY)["any/fpga"] == "b"


def test_another_writers_label_is_neither_changed_nor_adopted():
    site = Site(a={"most/same": "1", "most/other": "1"})
    theirs = site.labels = {"most/same": "1", "most/other": "2"}
    assert (site.step(), site.owned) == (theirs, {})
    site.put("a", None)
    site.step()
    assert site.step(DELAY) == theirs


@pytest.mark.parametrize("undo", ["remove", "change", "remove with the record"])
def test_a_writer_that_undoes_a_label_every_three_minutes_is_fought_ever_more_rarely(undo):
    site = Site(a={"most/gpu": "t4"})
    site.step()
    repairs = []
    while site.now < 24 * 3600:
        site.labels = {"most/gpu": "theirs"} if undo == "change" else {}
        site.owned = {} if "record" in undo else site.owned
        if site.step(180) == {"most/gpu": "t4"}:
            repairs.append(site.now)
    assert repairs[0] == 180
    assert [(later - earlier - 180) / BACKOFF for earlier, later in itertools.pairwise(repairs)] == [1, 2, 4, 8]


def test_a_rolling_restart_does_not_end_the_backoff():
    site = Site(a={"most/gpu": "t4"})
    for _ in range(3):
        site.labels = {}
        site.step(180)
    site.put("a", {})
    site.step(DELAY)
    site.put("a", {"most/gpu": "t4"})
    assert (site.step(DELAY), site.plan.decisions["most/gpu"].state) == ({}, "contested")
    assert site.step(BACKOFF) == {"most/gpu": "t4"}


def test_a_slip_now_and_then_is_always_repaired():
    site = Site(a={"most/gpu": "t4"})
    for _ in range(3):
        site.labels = {}
        assert site.step(BACKOFF) == {"most/gpu": "t4"}


def test_a_label_whose_prefix_was_dropped_goes_and_says_why():
    site = Site(a={})
    site.labels = site.owned = {"former/gpu": "t4"}
    site.step()
    assert site.step(DELAY) == {}
    assert site.plan.decisions["former/gpu"].reason == "no --labels-aggregate-prefix covers it any more"


def test_the_number_of_labels_is_bounded():
    site = Site(a={f"any/{number}": "1" for number in range(limits.ENTRIES + 5)})
    assert len(site.step()) == len(site.step()) == limits.ENTRIES
    assert len(site.labels) == limits.ENTRIES + limits.DERIVED_LABELS


KEYS = ["most/a", "most/all-b", "any/c"]
node_labels = st.none() | st.dictionaries(st.sampled_from(KEYS), st.sampled_from(["", "x", "y"]))
histories = st.lists(st.tuples(st.sampled_from("abcde"), node_labels, st.sampled_from([0, 1, 20, 40])), max_size=25)


def qualifying(nodes):
    """The same question, asked slowly."""
    counts = Counter(pair for labels in nodes.values() for pair in labels.items())
    shares = dict(zip(KEYS, SHARES.values(), strict=True))
    return {pair: count for pair, count in counts.items() if count >= shares[pair[0]] * len(nodes)}


@given(histories)
def test_whatever_the_nodes_do_labels_follow_them_and_never_go_early(history):
    site, nodes, short_since = Site(), {}, {}
    for node, labels, pause in history:
        site.now += pause
        site.put(node, labels)
        nodes = {name: each for name, each in (nodes | {node: labels}).items() if each is not None}
        before, enough = {key: site.labels[key] for key in KEYS if key in site.labels}, qualifying(nodes)
        short_since = {pair: short_since.get(pair, site.now) for pair in before.items() if pair not in enough}
        after = site.step()
        assert {key for key, _ in enough} <= after.keys()
        assert after.items() - before.items() <= enough.keys()
        for key, value in before.items() - after.items():
            outvoted = 2 * enough.get((key, after.get(key)), 0) > len(nodes)
            assert outvoted or site.now - short_since[key, value] >= DELAY
    assert site.step(DELAY).items() <= qualifying(nodes).keys()
    site.step(DELAY)
    assert (site.plan.changes, site.owned) == ({}, site.labels)
