import math
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coordinator.manager import node_conditions
from coordinator.manager.tolerations import TAINTS, NodeTerms, PodTerms
from coordinator.manager.verdicts import ANSWER_SECONDS, Inquiry, Member, Reason, Recorded, Verdict
from kubewire.runtime.clock import rfc3339
from poolapi.absences import FRESH_SECONDS, MOST_QUESTIONS, Finding, Report
from poolapi.fleet import as_time

SINCE, NOW, HOURS = 1_800_000_000, 1_800_000_100, 72 * 3600
PRESENT = Member(NodeTerms(HOURS), "shop")
ABSENT = Member(NodeTerms(HOURS, SINCE), "shop", False, ("192.0.2.1",), 10250)
ANNOTATED = replace(ABSENT, terms=NodeTerms(HOURS, SINCE, annotated=True))
POD = PodTerms("x", (math.inf, math.inf), (300, 300))
OURS, FOR_EVER = replace(POD, ours=True), PodTerms("x", (math.inf, math.inf), None)
LETTERS = {"s": Finding.SILENT, "n": Finding.SILENT_WITHOUT_COORDINATOR, "h": Finding.HEARD, "w": Finding.AWAITED}


def report(finding, at=NOW, since=SINCE, heard=None):
    return {"x": Report("x", as_time(since), finding, as_time(at), heard and as_time(heard))}


def pool(others, subject=ABSENT):
    """Node `x`, and one more for each letter: its finding, `-` for none, or `_` if the cloud does not hear it."""
    unheard = replace(PRESENT, heard=False)
    nodes = {"x": subject} | {f"n{at}": unheard if each == "_" else PRESENT for at, each in enumerate(others)}
    return nodes, {f"n{at}": report(LETTERS[each]) for at, each in enumerate(others) if each in LETTERS}


def review(nodes, reports, pods=(POD,), now=NOW, asked_for=ANSWER_SECONDS):
    inquiry = Inquiry()
    inquiry.review(nodes, {}, lambda _: pods, now - asked_for)
    return inquiry.review(nodes, reports, lambda _: pods, now)


@pytest.mark.parametrize(
    ("others", "reason"),
    [
        ("", Reason.POOL_UNREACHABLE),
        ("_", Reason.POOL_UNREACHABLE),
        ("s_", Reason.POOL_UNREACHABLE),
        ("ss__", Reason.POOL_UNREACHABLE),
        ("s", Reason.SILENT),
        ("ss", Reason.SILENT),
        ("ss_", Reason.SILENT),
        ("ssw", Reason.SILENT),
        ("sss-", Reason.SILENT),
        ("s-", Reason.TOO_FEW),
        ("sw", Reason.TOO_FEW),
        ("ss--", Reason.TOO_FEW),
        ("h-", Reason.HEARD),
        ("sssh", Reason.DIVIDED),
        ("nnh", Reason.DIVIDED),
        ("nn", Reason.NO_COORDINATOR),
        ("sn", Reason.NO_COORDINATOR),
    ],
)
def test_what_the_reports_amount_to(others, reason):
    found = review(*pool(others))
    assert found.verdicts["x"].reason is reason
    assert bool(found.questions) == (reason is not Reason.POOL_UNREACHABLE)


@pytest.mark.parametrize(
    ("author", "made"),
    [
        (replace(PRESENT, pool="depot"), report(Finding.SILENT)),
        (replace(PRESENT, pool=""), report(Finding.SILENT)),
        (replace(PRESENT, heard=False), report(Finding.SILENT)),
        (None, report(Finding.SILENT)),
        (PRESENT, report(Finding.SILENT, at=NOW - FRESH_SECONDS)),
        (PRESENT, report(Finding.SILENT, at=NOW + 60)),
        (PRESENT, report(Finding.SILENT, since=SINCE - 1)),
    ],
    ids=["another pool", "no pool", "not heard", "deleted", "old", "from the future", "an earlier absence"],
)
def test_a_report_that_does_not_count(author, made):
    nodes, reports = pool("s-")
    verdict = review(nodes | ({"other": author} if author else {}), reports | {"other": made, "x": made}).verdicts["x"]
    assert (verdict.reason, verdict.silent_to) == (Reason.TOO_FEW, ("n0",))
    sound = review(nodes | {"other": PRESENT}, reports | {"other": report(Finding.SILENT)})
    assert sound.verdicts["x"].reason is Reason.SILENT


def test_an_objection_stands_however_old_and_silence_ends_with_its_oldest_report():
    nodes, reports = pool("sss")
    assert review(nodes, reports | {"n2": report(Finding.HEARD, at=SINCE)}).verdicts["x"].reason is Reason.DIVIDED
    assert review(nodes, reports | {"n2": report(Finding.SILENT, at=NOW - 30)}).holds_until == NOW + FRESH_SECONDS - 30


def test_a_verdict_waits_a_moment_for_the_last_answer_but_not_again_under_a_new_manager():
    waiting = review(*pool("ss-"), asked_for=1)
    assert (waiting.verdicts, waiting.holds_until) == ({}, NOW - 1 + ANSWER_SECONDS)
    assert review(*pool("sss"), asked_for=0).verdicts["x"].reason is Reason.SILENT
    judged = replace(ABSENT, recorded=Recorded(Reason.SILENT, SINCE + 5))
    assert review(*pool("ss-", judged), asked_for=0).verdicts["x"].reason is Reason.SILENT


@pytest.mark.parametrize(
    ("others", "subject", "released"),
    [
        ("ss", ABSENT, [POD, OURS]),
        ("ss", ANNOTATED, [OURS]),
        ("nn", ABSENT, [OURS]),
        ("nn", ANNOTATED, [OURS]),
        ("sh", ABSENT, []),
        ("s-", ABSENT, []),
    ],
)
def test_which_pods_a_verdict_releases_once_it_is_recorded(others, subject, released):
    found = review(*pool(others, subject), pods=(POD, OURS))

    def pods_released(recorded):
        node = replace(subject, recorded=recorded)
        return [each for each in (POD, OURS) if found.released_from("x", node, each) is not None]

    reason = found.verdicts["x"].reason
    assert pods_released(Recorded(reason, NOW)) == released
    for recorded in (None, Recorded(reason, SINCE - 1), Recorded(Reason.HEARD, NOW), Recorded(None, NOW)):
        assert pods_released(recorded) == []


@pytest.mark.parametrize(("heard", "start"), [(NOW - 55, NOW - 15), (NOW - 3600, NOW - 30), (None, NOW - 30)])
def test_a_toleration_runs_from_when_kubernetes_could_have_noticed_but_not_from_long_before_the_verdict(heard, start):
    nodes, _ = pool("ss", node := replace(ABSENT, recorded=Recorded(Reason.SILENT, NOW)))
    reports = {"n0": report(Finding.SILENT, heard=heard), "n1": report(Finding.SILENT, heard=heard and heard - 9)}
    assert review(nodes, reports).released_from("x", node, POD) == start


@pytest.mark.parametrize(
    ("subject", "recorded", "pods", "asked_for", "is_asked"),
    [
        (ABSENT, None, [], 60, True),
        (ABSENT, Reason.HEARD, [FOR_EVER], 1000, False),
        (ABSENT, Reason.HEARD, [POD], 1000, True),
        (ABSENT, Reason.SILENT, [POD], 1000, True),
        (ABSENT, Reason.SILENT, [FOR_EVER], 0, False),
        (ANNOTATED, Reason.ANNOTATED, [POD], 0, False),
        (ANNOTATED, Reason.ANNOTATED, [OURS], 0, True),
        (replace(ABSENT, terms=NodeTerms(math.inf, SINCE)), Reason.SILENT, [POD], 0, True),
        (replace(ABSENT, terms=NodeTerms(60, SINCE)), Reason.HEARD, [replace(POD, own=(5, 5))], 1000, False),
        (replace(ABSENT, terms=NodeTerms(None, SINCE)), None, [OURS], 0, False),
        (replace(ABSENT, heard=True), None, [POD], 0, False),
        (replace(ABSENT, addresses=()), None, [POD], 0, False),
    ],
)
def test_a_pool_is_asked_only_while_the_answer_can_matter(subject, recorded, pods, asked_for, is_asked):
    node = replace(subject, recorded=recorded and Recorded(recorded, SINCE))
    assert bool(review(*pool("--", node), pods, asked_for=asked_for).questions) == is_asked


def test_the_message_says_on_whose_word_and_who_still_waits():
    assert node_conditions.message(review(*pool("sww-")).verdicts["x"], "shop") == (
        "Silent on the LAN to n0 (1 of 5 nodes in pool shop), and 3 are needed. "
        "It may be booting, according to n1, n2. Its pods are kept."
    )


def test_a_long_dead_nodes_verdict_outlasts_an_outage_of_its_site():
    assert review(*pool("__", replace(ABSENT, recorded=Recorded(Reason.SILENT, SINCE))), pods=[]).verdicts == {}


def test_a_pool_is_asked_no_more_than_a_hub_accepts():
    nodes = {f"{kind}{at}": node for at in range(MOST_QUESTIONS + 9) for kind, node in (("x", ABSENT), ("n", PRESENT))}
    assert len(review(nodes, {}).questions["shop"].nodes) == MOST_QUESTIONS


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.text("snhw-_", max_size=9), st.booleans())
def test_whatever_is_reported_a_pod_goes_only_on_the_word_of_half_of_the_pool_with_none_against(others, ours):
    nodes, reports = pool(others)
    found = review(nodes, reports)
    node = replace(ABSENT, recorded=Recorded(found.verdicts["x"].reason, NOW))
    words = others.count("s") + ours * others.count("n")
    released = found.released_from("x", node, OURS if ours else POD) is not None
    assert released == ("h" not in others and 2 * words >= len(nodes))


def make_node(ready="Unknown", addresses=(), port=10250, conditions=()):
    taint = {"key": TAINTS[1], "effect": "NoExecute", "timeAdded": rfc3339(SINCE)}
    status = {
        "conditions": [{"type": "Ready", "status": ready}, *conditions],
        "addresses": [{"type": kind, "address": each} for kind, each in addresses],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": port}},
    }
    return node_conditions.member({"metadata": {}, "spec": {"taints": [taint]}, "status": status}, "shop", "72h")


def test_what_is_read_from_a_node():
    inside = [("Hostname", "till"), ("ExternalIP", "192.0.2.9"), ("InternalIP", "169.254.0.9")]
    assert make_node(addresses=[*inside, ("InternalIP", "192.0.2.1")]) == ABSENT
    assert make_node(addresses=inside).addresses == ("192.0.2.9",)
    assert review(*pool("ss", make_node(addresses=inside, port=70000))).verdicts["x"].reason is Reason.NO_ADDRESS
    assert [make_node(each).is_in_question for each in ("True", "False", "Unknown")] == [False, False, True]
    odd = {"type": node_conditions.CONDITION, "reason": "Other", "lastTransitionTime": "0000-01-01T00:00:00Z"}
    assert make_node(conditions=[odd]).recorded == Recorded(None, 0)


@pytest.mark.parametrize("reason", Reason)
def test_a_condition_is_read_back_as_the_verdict_also_with_a_clock_that_is_behind_and_stays_short(reason):
    names = tuple(f"till-{each}" for each in range(500))
    patch = node_conditions.condition_patch(Verdict(reason, 1001, 1000, names, names), ABSENT, SINCE - 5)
    (condition,) = patch["status"]["conditions"]
    assert make_node(conditions=[condition]).verdict == Recorded(reason, SINCE)
    assert (condition["status"] == "True", len(condition["message"]) < 400) == (reason.is_silent, True)
