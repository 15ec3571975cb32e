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


def settled(pod, node, now=0):
    """With the steps taken. Each patch is checked as the apiserver would."""
    steps = []
    while (decision := decide(PodTerms.of(pod), node, now))[0] is not Step.NONE:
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


def test_an_outage_from_before_its_start_to_after_its_end():
    pod, seen = make_pod(usual()), []
    for since, now in ((None, 0), (10, 11), (10, 3609), (10, 3610), (None, 3611)):
        pod, _ = settled(pod, NodeTerms(3600, since), now)
        seen.append(PodTerms.of(pod).seconds[0])
    assert seen == [3600, INF, INF, 0, 3600]
    assert settled(pod, NodeTerms()) == (make_pod(usual()), [Step.UNDO])
    assert settled(pod, NodeTerms(None, 10)) == (make_pod(usual()), [Step.CANCEL, Step.UNDO])


def test_pods_that_need_nothing_are_not_written():
    for tolerations in (usual(7200), [{"operator": "Exists"}]):
        assert settled(make_pod(tolerations), NodeTerms(3600, 10), 20)[1] == []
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
