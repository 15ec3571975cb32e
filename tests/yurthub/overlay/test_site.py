"""Who is silent, and whose word goes before the cloud's, on virtual time."""

import random
from unittest.mock import Mock

import msgspec
import pytest

from poolapi.pod_reports import PodReport, PodReportUpdate, PodState
from yurthub.overlay.endpoints import LivePod
from yurthub.overlay.kubelet import Status, live_pod
from yurthub.overlay.neighbours import GRACE_SECONDS, Neighbours
from yurthub.overlay.overlay import Overlay
from yurthub.overlay.policy import LONGEST_HOLD, OverlayPolicy

SAID = PodReport((PodState("uid", "ns", "web", ("10.0.0.1",), True),), cut_off=True)
PRESENT = PodReportUpdate("", ("a", "b"), ("a", "b"), {"b": SAID})
UNSTATED = PodReportUpdate("", ("a", "b"), ("a",), {})
GONE = PodReportUpdate("", ("a",), ("a",), {})


def heard(*timeline, known=(), silent=()):
    neighbours = Neighbours("a", known, silent, 0)
    for at, news in timeline:
        neighbours.take(news, at) if news else neighbours.lose_contact()
    assert list(neighbours.nodes) == ["b"]
    return neighbours


@pytest.mark.parametrize(
    ("timeline", "silent", "report"),
    [
        pytest.param([(0, PRESENT), (7, GONE)], False, SAID, id="a hub may restart"),
        pytest.param([(0, PRESENT), (7, GONE), (9, UNSTATED)], False, SAID, id="and has time to speak again"),
        pytest.param([(0, PRESENT), (GRACE_SECONDS, GONE)], True, SAID, id="a hub has died"),
        pytest.param(
            [(0, PRESENT), (9, GONE), (50, UNSTATED)], False, None, id="a member that states nothing took over"
        ),
        pytest.param([(0, PRESENT), (9, GONE), (10, UNSTATED)], True, SAID, id="its old word is not revived"),
        pytest.param([(0, PRESENT), (9, GONE), (10, PRESENT)], False, SAID, id="it is back"),
        pytest.param([(0, UNSTATED), (99, UNSTATED)], False, None, id="a member that states nothing is not silent"),
        pytest.param([(0, UNSTATED), (9, GONE)], True, None, id="until it dies"),
        pytest.param([(0, PRESENT), (1, None), (99, GONE)], False, SAID, id="a new coordinator knows nobody yet"),
        pytest.param([(0, PRESENT), (1, None), (99, GONE), (108, GONE)], True, SAID, id="but soon does"),
        pytest.param([(0, PRESENT), (9, GONE), (10, None), (99, GONE)], True, SAID, id="and revives nobody"),
    ],
)
def test_silence(timeline, silent, report):
    node = heard(*timeline).nodes["b"]
    assert (node.silent, node.report) == (silent, report)


def test_a_node_of_an_earlier_run_falls_silent_and_is_forgotten_only_once_the_cloud_speaks_for_it():
    neighbours = heard((0, GONE), (9, GONE), known=["a", "b"])
    neighbours.tidy(["b"], 10**6)
    assert neighbours.nodes["b"].silent
    neighbours.tidy([], 10**6 + 1)
    assert neighbours.nodes
    neighbours.tidy([], 10**6 + 601)
    assert not neighbours.nodes


def test_without_a_coordinator_a_statement_lasts_only_through_the_outage_that_it_was_made_in():
    neighbours = heard((0, PRESENT), (1, None))
    neighbours.tidy(["b"], 2)
    assert (neighbours.nodes["b"].report, neighbours.nodes["b"].cut_off) == (SAID, False)
    neighbours.tidy([], 3)
    assert neighbours.nodes["b"].report is None


@pytest.mark.parametrize(("online", "followed", "silent"), [(True, [], False), (False, [], True), (True, ["b"], True)])
def test_without_a_coordinator_a_silence_ends_once_the_cloud_has_had_time_to_judge(online, followed, silent):
    neighbours = heard((0, PRESENT), (9, GONE), (10, None))
    for at in (11, 60):
        neighbours.tidy(followed, at, online=online)
        assert neighbours.nodes["b"].silent
    neighbours.tidy(followed, 200, online=online)
    assert neighbours.nodes["b"].silent == silent


def test_a_pod_that_the_cloud_never_agrees_on_does_not_keep_its_node_cut_off(monkeypatch):
    clock, pod = [0], LivePod("ns", ("10.0.0.1",), True)
    monkeypatch.setattr("yurthub.overlay.overlay.now", lambda: clock[0])
    pods = Mock(by_uid={"uid": pod}, all={"uid": pod}, noted_at={"uid": 0}, kubelet=Mock(silent=False))
    site = Mock(node_name="a", neighbours=Neighbours("a", (), (), 0))
    overlay = Overlay(pods, site, Mock(down=False, healthy=True), lambda _: [], Mock())
    for clock[0], cut_off in ((1, True), (LONGEST_HOLD - 1, True), (3 * LONGEST_HOLD, False)):
        overlay._review()
        site.update_report.assert_called_with(cut_off=cut_off)


def follows(policy, at, *, online=True, caught_up=True, agrees=True, cut_off=()):
    policy.note_link(at, offline=not online, online=online, caught_up=caught_up)
    policy.review(at, ["b"], cut_off, lambda _: agrees)
    return "b" in policy.followed


@pytest.mark.parametrize("seed", range(200))
def test_the_sites_word_holds_through_an_outage_and_its_wake_and_always_ends(seed):
    chance, policy, at = random.Random(seed), OverlayPolicy(), 0
    assert not follows(policy, at, agrees=False)
    for _ in range(chance.randint(1, 4)):
        outage, listing = chance.randint(1, 300), chance.randint(0, 200)
        for step in range(outage + listing + int(min(outage, LONGEST_HOLD)) - 1):
            at += 1
            state = {"online": step >= outage, "caught_up": step >= outage + listing}
            assert follows(policy, at, **state, agrees=chance.random() < 0.5)
    wake = [follows(policy, at + step, agrees=False) for step in range(1, int(2 * LONGEST_HOLD) + 2)]
    assert all(wake[: int(LONGEST_HOLD) - 2])
    assert not wake[-1]


def test_a_node_that_is_cut_off_is_followed_until_this_hubs_own_mirror_agrees():
    policy = OverlayPolicy()
    assert follows(policy, 0, cut_off=["b"])
    assert follows(policy, 1, agrees=False)
    assert not follows(policy, 2)
    assert not follows(policy, 3, agrees=False)


@pytest.mark.parametrize(
    ("ready", "containers", "expected"),
    [({}, "True", True), ({"reason": "ReadinessGatesNotReady"}, "True", False), ({}, "False", False)],
)
def test_the_clouds_mark_on_a_lost_nodes_pod_is_not_taken_for_kubelets_word(ready, containers, expected):
    conditions = [{"type": "Ready", "status": "False"} | ready, {"type": "ContainersReady", "status": containers}]
    assert live_pod("ns", msgspec.convert({"conditions": conditions}, Status)).ready == expected
