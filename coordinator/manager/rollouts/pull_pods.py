"""Builds and reads the pod that brings a workload's images to one node. No I/O.

kubelet pulls a container's image before it finds that the command does not exist. So nothing runs, the image needs no
shell, and the pod ends as Failed. It is kept until its node has changed: kubelet never removes an image that a
container refers to. The chart's admission policy allows the manager this shape of pod, and no other.
"""

from __future__ import annotations

import hashlib
from dataclasses import dataclass

from coordinator.manager.policy import timestamp
from coordinator.manager.rollouts.model import Image, Pull
from kubewire.client.rest import Object
from poolapi.releases import PULL_FOR

COMMAND = ["/dev/null/pull-only"]
"""No image can have this file, since the runtime provides /dev/null."""
_AFTER_THE_PULL = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError")
_UNDER_WAY = ("", "ContainerCreating", "PodInitializing")
_SMALL = {"requests": {"cpu": "0", "memory": "0"}, "limits": {"cpu": "100m", "memory": "32Mi"}}
_SHARED = ("imagePullSecrets", "serviceAccountName", "runtimeClassName", "hostNetwork")
_LONGEST_PROBLEM = 300


def name_for(prefix: str, *identity: str) -> str:
    """The name follows from what the pod is for, so that two managers cannot make two."""
    return f"{prefix[:40].rstrip('.-')}-pull-{hashlib.sha256(' '.join(identity).encode()).hexdigest()[:10]}"


def pull_pod(name: str, rollout: str, node: str, workload: Object, owner: Object) -> Object:
    """`workload` is a PodSpec. The pod has none of its labels, so none of its Services selects it.

    It shares the host's network only if the workload does, which may be the CNI's daemon and in need of mending.
    """
    images: dict[str, str] = {}
    for each in [*workload.get("initContainers", ()), *workload["containers"]]:
        if images.get(each["image"]) != "Always":
            images[each["image"]] = each.get("imagePullPolicy", "IfNotPresent")
    confined = {"allowPrivilegeEscalation": False, "readOnlyRootFilesystem": True, "capabilities": {"drop": ["ALL"]}}
    common = {"command": COMMAND, "resources": _SMALL, "securityContext": confined}
    containers: list[Object] = [
        {"name": f"image-{number}", "image": image, "imagePullPolicy": policy} | common
        for number, (image, policy) in enumerate(images.items())
    ]
    volumes = [each for each in workload.get("volumes", ()) if "image" in each]
    containers[0]["volumeMounts"] = [{"name": each["name"], "mountPath": f"/mnt/{each['name']}"} for each in volumes]
    absent = ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")
    outages = [{"key": each, "operator": "Exists", "effect": "NoExecute"} for each in absent]
    spec = {key: workload[key] for key in _SHARED if key in workload} | {
        "nodeName": node,
        "containers": containers,
        "volumes": volumes,
        "tolerations": [*outages, *workload.get("tolerations", ())],
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "dnsPolicy": "Default",
        "terminationGracePeriodSeconds": 1,
        "securityContext": {"runAsNonRoot": True, "runAsUser": 65532, "seccompProfile": {"type": "RuntimeDefault"}},
    }
    return {"metadata": {"name": name, "labels": {PULL_FOR: rollout}, "ownerReferences": [owner]}, "spec": spec}


def attempts(pod: Object, workload: Object, *, has_pull_secrets: bool) -> list[Object]:
    """Returns the forms of a pull pod, to try in order until admission takes one.

    Only a labelled namespace lets it have the workload's account. A workload with no pull secrets can do without.
    """
    forms = [pod]
    if "serviceAccountName" in workload and not (has_pull_secrets or workload.get("imagePullSecrets")):
        forms.append(pod | {"spec": pod["spec"] | {"serviceAccountName": "default"}})
    return [*forms, *(_with_resources_of(each, workload) for each in forms)]


def _with_resources_of(pod: Object, workload: Object) -> Object:
    """For a namespace whose LimitRange has a minimum, which the workload's own first container meets."""
    own = workload["containers"][0].get("resources") or {}
    plain = ("cpu", "memory", "ephemeral-storage")
    resources = {side: {it: own[side][it] for it in plain if it in own[side]} for side in _SMALL if side in own}
    containers = [each | {"resources": resources} for each in pod["spec"]["containers"]]
    return pod | {"spec": pod["spec"] | {"containers": containers}}


@dataclass(frozen=True, slots=True)
class PullPod:
    """What the manager keeps of such a pod."""

    uid: str
    created: float
    leaving: bool
    pull: Pull
    gave_up: bool
    """Whether it ended without its images, as when kubelet had no room for it. Only a new pod tries again."""

    @classmethod
    def of(cls, pod: Object) -> PullPod:
        metadata, status = pod["metadata"], pod.get("status") or {}
        containers, leaving = status.get("containerStatuses") or (), "deletionTimestamp" in metadata
        about = metadata["uid"], timestamp(metadata["creationTimestamp"]), leaving
        if leaving:
            return cls(*about, Pull(Image.PULLING), False)
        # An evicted pod's containers are removed at once, and their images may be next.
        if sum(map(_has_image, containers)) == len(pod["spec"]["containers"]) and not status.get("reason"):
            return cls(*about, Pull(Image.THERE), False)
        if ended := status.get("phase") in ("Failed", "Succeeded"):
            problem = in_words(status) or "its pod ended early"
        else:
            waits = (_waiting(each) for each in containers if not _has_image(each))
            problem = next((in_words(each) for each in waits if each.get("reason", "") not in _UNDER_WAY), "")
        return cls(*about, Pull(Image.PULLING, problem), ended)


def _waiting(container: Object) -> Object:
    return (container.get("state") or {}).get("waiting") or {}


def _has_image(container: Object) -> bool:
    return bool(container.get("imageID")) or _waiting(container).get("reason") in _AFTER_THE_PULL


def in_words(state: Object) -> str:
    """Joins the reason and the message of a status."""
    return ": ".join(filter(None, [state.get("reason"), state.get("message", "").strip()]))[:_LONGEST_PROBLEM]
