import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coordinator.manager.tolerations import RECORD, TAINTS, NodeTerms, PodTerms, Step, decide, patch
from poolapi.contract import AUTONOMY_DURATION, AUTONOMY_FOR_EVER

INF = math.inf


def make_pod(tolerations, annotations=None):
    metadata = {"resourceVersion": "1", "annotations": annotations or {}}
    return {"metadata": metadata, "spec": {"nodeName": "a", "tolerations": tolerations}}


def usual(seconds=300):
    return [{"key": each, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": seconds} for each in TAINTS]


def settled(pod, node, now=0, released_from=None):
    """With the steps taken. Each patch is checked as the apiserver would."""
    steps = []
    while (decision := decide(PodTerms.of(pod), node, now, released_from))[0] is not Step.NONE:
        change = patch(pod, *decision)
        before, after = (
            [each | {"tolerationSeconds": 0} for each in one["spec"]["tolerations"]] for one in (pod, change)
        )
        assert all(each in after for each in before)
        assert all(
            each["effect"] == "NoExecute" for each in change["spec"]["tolerations"] if "tolerationSeconds" in each
        )
        record = change["metadata"]["annotations"][RECORD]
        pod = make_pod(change["spec"]["tolerations"], record and {RECORD: record})
        steps.append(decision[0])
        assert len(steps) < 3
    return pod, steps


@pytest.mark.parametrize(
    ("annotations", "seconds", "wrong"),
    [
        ({}, None, False),
        ({AUTONOMY_DURATION: " 1h30m\n"}, 5400, False),
        ({AUTONOMY_DURATION: "0"}, INF, False),
        ({AUTONOMY_FOR_EVER: "true"}, INF, False),
        ({AUTONOMY_FOR_EVER: "false"}, None, False),
        ({AUTONOMY_FOR_EVER: "true", AUTONOMY_DURATION: "1s"}, 1, False),
        *(({AUTONOMY_DURATION: text}, INF, True) for text in ("3d", "-1h", "", "3600", "9" * 5000 + "h")),
    ],
)
def test_a_nodes_annotation(annotations, seconds, wrong):
    terms = NodeTerms.of({"metadata": {"annotations": annotations}})
    assert (terms.seconds, bool(terms.problem), len(terms.problem) < 100) == (seconds, wrong, True)
    assert NodeTerms.of({"metadata": {"annotations": annotations}}, "72h").annotated == (seconds is not None)


def test_an_outage_from_before_its_start_to_after_its_end():
    pod, seen = make_pod(usual()), []
    for since, now in ((None, 0), (10, 11), (10, 3609), (10, 3610), (None, 3611)):
        pod, _ = settled(pod, NodeTerms(3600, since), now)
        seen.append(PodTerms.of(pod).seconds[0])
    assert seen == [3600, INF, INF, 0, 3600]
    assert settled(pod, NodeTerms()) == (make_pod(usual()), [Step.UNDO])
    assert settled(pod, NodeTerms(None, 10)) == (make_pod(usual()), [Step.CANCEL, Step.UNDO])


def test_a_released_pod_has_its_own_tolerations_until_the_manager_ends_its_time():
    node = NodeTerms(3600, 10)
    kept, _ = settled(make_pod(usual()), NodeTerms(3600))
    held, _ = settled(kept, node, 11)
    assert settled(kept, node, 20, released_from=0) == (make_pod(usual()), [Step.CANCEL, Step.UNDO])
    assert settled(held, node, 20, released_from=0) == (make_pod(usual()), [Step.UNDO])
    pod, seen = held, []
    for now in (294, 295, 299, 300):
        pod, _ = settled(pod, node, now, released_from=0)
        seen.append(PodTerms.of(pod).seconds[1])
    assert seen == [300, INF, INF, 0]
    assert settled(make_pod(usual()), node, 400, released_from=0)[1] == [Step.CANCEL, Step.EVICT]
    for released in (make_pod(usual()), pod):
        assert settled(released, node, 301)[0] == held
        assert settled(released, NodeTerms(3600), 301)[0] == kept


def test_a_pod_that_is_newer_than_the_release_gets_all_of_its_time():
    pod = make_pod(usual())
    pod["metadata"]["creationTimestamp"] = "1970-01-01T00:16:40Z"
    assert settled(pod, NodeTerms(3600, 10), 1290, released_from=0)[1] == []
    assert settled(pod, NodeTerms(3600, 10), 1300, released_from=0)[1] == [Step.CANCEL, Step.EVICT]


@pytest.mark.parametrize(
    ("namespace", "by", "ours"),
    [
        ("yurthub-system", "yurthub-manager", True),
        ("default", "yurthub-manager", False),
        ("yurthub-system", "Helm", False),
    ],
)
def test_a_pod_is_ours_by_its_namespace_and_label(namespace, by, ours):
    pod = {"metadata": {"namespace": namespace, "labels": {"app.kubernetes.io/managed-by": by}}, "spec": {}}
    assert PodTerms.of(pod, "yurthub-system").ours == ours


def test_pods_that_need_nothing_are_not_written():
    for tolerations in (usual(7200), [{"operator": "Exists"}]):
        assert settled(make_pod(tolerations), NodeTerms(3600, 10), 20)[1] == []
        assert settled(make_pod(tolerations), NodeTerms(3600, 10), 3000, released_from=0)[1] == []
    assert settled(make_pod(usual()), NodeTerms(3600, 10), 4000)[1] == []


@pytest.mark.parametrize("record", ["", "[]", '{"seconds":{"x":"y"}}', "[" * 100_000])
def test_a_record_that_cannot_be_read_is_removed_and_shortens_nothing(record):
    assert settled(make_pod(usual(900), {RECORD: record}), NodeTerms())[0] == make_pod(usual(900))


_TOLERATION = st.fixed_dictionaries(
    {"operator": st.just("Exists"), "effect": st.just("NoExecute")},
    optional={
        "key": st.sampled_from([*TAINTS, "other"]),
        "tolerationSeconds": st.sampled_from([-1, 0, 300, 2**63 - 1]),
    },
) | st.sampled_from([{"operator": "Exists"}, {"key": TAINTS[0], "value": "x"}, {"key": TAINTS[1]}])
_NODE = st.builds(NodeTerms, st.sampled_from([None, 0.5, 60, 3600, INF]), st.sampled_from([None, 0, 3000]))


@settings(derandomize=True, deadline=None)
@given(st.lists(_TOLERATION, max_size=4), st.lists(_NODE, max_size=6))
def test_whatever_happens_a_pod_is_kept_for_its_time_and_ends_as_patient_as_it_began(tolerations, nodes):
    pod = make_pod(tolerations)
    own = PodTerms.of(pod).seconds
    for node in nodes:
        pod, _ = settled(pod, node, 3030)
        if node.seconds and (node.absent_since is None or node.absent_since + node.seconds > 3030):
            assert all(has >= max(mine, node.seconds) for has, mine in zip(PodTerms.of(pod).seconds, own, strict=True))
    pod, _ = settled(pod, NodeTerms())
    assert PodTerms.of(pod) == PodTerms("a", own, None)
    others = [
        [each for each in one if each.get("key") not in TAINTS] for one in (tolerations, pod["spec"]["tolerations"])
    ]
    assert others[0] == others[1]
    assert len(pod["spec"]["tolerations"]) <= len(tolerations) + 2


@settings(derandomize=True, deadline=None)
@given(st.lists(_TOLERATION, max_size=4), st.lists(st.tuples(st.integers(0, 120), st.booleans()), max_size=8))
def test_however_the_evidence_turns_a_pod_goes_no_sooner_than_its_own_time_and_only_while_released(tolerations, turns):
    pod, now = make_pod(tolerations), 10
    own = PodTerms.of(pod).seconds
    for seconds, released in turns:
        now += seconds
        pod, _ = settled(pod, NodeTerms(3600, 10), now, 0 if released else None)
        has = PodTerms.of(pod).seconds[1]
        if released and own[1] < 3600:
            assert has == 0 if now >= own[1] else has in (own[1], INF)
        else:
            assert has >= 3600
    assert PodTerms.of(settled(pod, NodeTerms())[0]) == PodTerms("a", own, None)
