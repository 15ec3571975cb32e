"""What is read from a DaemonSet and from pods, and what a pull asks for."""

import pytest

from coordinator.manager.rollouts import daemon_sets, pull_pods
from coordinator.manager.rollouts.model import Image, Pull
from coordinator.manager.rollouts.pull_pods import PullPod

WORKLOAD = {
    "initContainers": [{"name": "a", "image": "app", "imagePullPolicy": "Always", "command": ["migrate"]}],
    "containers": [
        {"name": "b", "image": "app", "resources": {"limits": {"memory": "1Gi", "vendor.invalid/gpu": "1"}}},
        {"name": "c", "image": "proxy"},
    ],
    "volumes": [{"name": "model", "image": {"reference": "model"}}, {"name": "key", "secret": {"secretName": "key"}}],
    "imagePullSecrets": [{"name": "registry"}],
}
POD = pull_pods.pull_pod("pull", "uid", "till", WORKLOAD, {})
PULLED = {"imageID": "sha256:1", "state": {"terminated": {"reason": "StartError"}}}


def waiting(reason):
    return {"imageID": "", "state": {"waiting": {"reason": reason}}}


def test_a_pull_has_each_image_once_and_nothing_else_of_the_workload():
    spec = POD["spec"]
    assert [(it["image"], it["imagePullPolicy"]) for it in spec["containers"]] == [
        ("app", "Always"),
        ("proxy", "IfNotPresent"),
    ]
    assert (spec["volumes"], spec["imagePullSecrets"]) == (WORKLOAD["volumes"][:1], WORKLOAD["imagePullSecrets"])
    assert [each["name"] for each in spec["containers"][0]["volumeMounts"]] == ["model"]
    larger = pull_pods.attempts(POD, WORKLOAD, has_pull_secrets=True)[-1]["spec"]["containers"]
    assert [each["resources"] for each in larger] == [{"limits": {"memory": "1Gi"}}] * 2


@pytest.mark.parametrize(
    ("status", "pull", "gave_up"),
    [
        ({}, Pull(Image.PULLING), False),
        ({"containerStatuses": [PULLED, waiting("ContainerCreating")]}, Pull(Image.PULLING), False),
        ({"containerStatuses": [PULLED, waiting("ImagePullBackOff")]}, Pull(Image.PULLING, "ImagePullBackOff"), False),
        ({"containerStatuses": [PULLED, waiting("CreateContainerError")]}, Pull(Image.THERE), False),
        ({"phase": "Failed", "containerStatuses": [PULLED] * 2}, Pull(Image.THERE), False),
        ({"phase": "Failed", "reason": "OutOfpods"}, Pull(Image.PULLING, "OutOfpods"), True),
        (
            {"phase": "Failed", "reason": "Evicted", "containerStatuses": [PULLED] * 2},
            Pull(Image.PULLING, "Evicted"),
            True,
        ),
    ],
)
def test_an_image_is_there_only_when_kubelet_has_got_past_every_pull(status, pull, gave_up):
    found = PullPod.of(POD | {"metadata": {"uid": "1", "creationTimestamp": "2027-01-01T00:00:00Z"}, "status": status})
    assert (found.pull, found.gave_up) == (pull, gave_up)


@pytest.mark.parametrize(
    ("restarts", "reason", "state", "fails"),
    [
        (3, "Error", "waiting", True),
        (2, "Error", "waiting", False),
        (9, "Unknown", "waiting", False),
        (9, "Error", "running", False),
    ],
)
def test_neither_a_reboot_nor_a_few_restarts_are_a_failure(restarts, reason, state, fails):
    container = {"name": "app", "restartCount": restarts, "state": {state: {}}}
    assert bool(daemon_sets.crash_in([container | {"lastState": {"terminated": {"reason": reason}}}])) == fails


@pytest.mark.parametrize(("written", "most"), [("0", 10), ("0%", 10), ("1%", 1), ("50%", 48), ("7", 7)])
def test_max_unavailable_is_read_as_openyurt_does(written, most):
    assert daemon_sets.most_at_once(written, 95) == most


@pytest.mark.parametrize("written", ["", "-1", "ten", "1.5%"])
def test_a_wrong_max_unavailable_is_named(written):
    with pytest.raises(ValueError, match=f"max-unavailable is '{written}'"):
        daemon_sets.most_at_once(written, 95)


def test_a_pod_on_a_tainted_node_does_not_hide_one_that_is_missing():
    daemon_set = {"status": {"desiredNumberScheduled": 4, "numberMisscheduled": 1}}
    assert [daemon_sets.lacks_pods(daemon_set, each) for each in (4, 5)] == [True, False]
