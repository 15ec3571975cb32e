"""Reads a hub's upgrade from its Hub and its site's claim, and builds the pod that hands a bundle over. No I/O.

A release is known by its image's digest, and never by its number: two builds may have the same.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from coordinator.manager.fleet.objects import SiteNode
from coordinator.manager.manifests import ACCOUNT
from coordinator.manager.rollouts.daemon_sets import crash_in
from coordinator.manager.rollouts.model import Pull, Site, Target
from coordinator.manager.rollouts.pull_pods import in_words
from coordinator.manager.rollouts.record import Record
from coordinator.manager.rollouts.terms import Terms
from kubewire.client.rest import Object
from poolapi import releases
from poolapi.contract import ClusterSettings
from poolapi.fleet import HEALTHY, UpgradeStatus
from poolapi.releases import Claim

HAND_OVER = "yurthub.io/hand-over"
"""The label of the pods that hand a bundle over."""
LEAST_DEADLINE = 1200.0
"""The time that an install and its rollback may take."""


def wanted_by(terms: Terms, settings: ClusterSettings) -> str:
    return terms.release or settings.rollouts.release


def digest(image: str) -> str:
    return image.rpartition("@sha256:")[2]


def short(image: str) -> str:
    return digest(image)[:12]


def retry_of(terms: Terms) -> str:
    """The annotation may be any text, and the hub reports this back."""
    return terms.retry and _mark(terms.retry)


def retried(pools: Mapping[str, Terms], group: Iterable[Site], before: Record | None) -> tuple[str, Record | None]:
    """Returns the planner's `retry` and record. They differ only if a Pool of the group has a new annotation.

    The annotations of all Pools are recorded, so that one which joins or leaves the group lifts no stop.
    """
    marks = {name: _mark(f"{name} {terms.retry}") for name, terms in pools.items() if terms.retry}
    retry, asked = " ".join(sorted(marks.values())), {marks[each.name] for each in group if each.name in marks}
    return retry, replace(before, retry=retry) if before and asked <= {*before.retry.split()} else before


def _mark(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:10]


def last_upgrade(node: SiteNode) -> UpgradeStatus | None:
    return node.status.installation.upgrade if node.status.installation else None


def runs(node: SiteNode, image: str) -> bool:
    installation = node.status.installation
    return installation is not None and digest(installation.image) == digest(image)


def is_installing(node: SiteNode) -> bool:
    return (upgrade := last_upgrade(node)) is not None and upgrade.state == releases.INSTALLING


def has_begun(node: SiteNode, claim: Claim) -> bool:
    return (upgrade := last_upgrade(node)) is not None and upgrade.attempt == claim.attempt


def failure_of(node: SiteNode, image: str, terms: Terms) -> str:
    upgrade = last_upgrade(node)
    if not upgrade or (digest(upgrade.image), upgrade.retry) != (digest(image), retry_of(terms)) or runs(node, image):
        return ""
    words = {releases.ROLLED_BACK: "the release was rolled back", releases.REFUSED: "the release was refused"}
    return f"{words[upgrade.state]}: {upgrade.message}" if upgrade.state in words else ""


@dataclass(frozen=True, slots=True)
class HandOverPod:
    """What the manager keeps of such a pod."""

    uid: str
    leaving: bool
    failure: str
    detail: str

    @classmethod
    def of(cls, pod: Object) -> HandOverPod:
        status = pod.get("status") or {}
        containers = status.get("containerStatuses") or ()
        failure = (in_words(status) or "it ended") if status.get("phase") == "Failed" else crash_in(containers)
        detail = "its pod has not handed the bundle over"
        if status.get("phase") == "Succeeded":
            detail = "the node has the bundle, and has not begun; see `systemctl status yurthub-upgrade.path` there"
        failure = failure and f"the pod that hands the bundle over has failed: {failure}"
        return cls(pod["metadata"]["uid"], "deletionTimestamp" in pod["metadata"], failure, detail)


def target(
    node: SiteNode, image: str, terms: Terms, claim: Claim | None, pod: HandOverPod | None, pull: Pull
) -> Target:
    """`claim` is this node's own, if it has the site's. `pod` is that claim's."""
    status = node.status
    assert status.installation
    if is_installing(node):
        return Target(node.name, node.heard, changing=True, ready=False, detail="it is still installing")
    if claim and not has_begun(node, claim):
        failure = pod.failure if pod and digest(claim.image) == digest(image) else ""
        detail = pod.detail if pod else pull.problem
        return Target(node.name, node.heard, changing=True, ready=False, failure=failure, detail=detail)
    return Target(
        node.name,
        online=node.online,
        updated=runs(node, image),
        ready=status.health == HEALTHY or not runs(node, image),  # a degraded hub is no better a node to begin with
        restarts=int(status.installation.started_at.timestamp()),
        failure=failure_of(node, image, terms),
        detail=status.first_problem,
        pull=pull,
        goes_last=node.leads or status.health != HEALTHY,
        degraded=status.health != HEALTHY,
    )


def workload(image: str, settings: ClusterSettings) -> Object:
    """The PodSpec that both of a release's pods start from. It needs no CNI."""
    return {
        "containers": [{"name": "hand-over", "image": image, "imagePullPolicy": "IfNotPresent"}],
        "imagePullSecrets": settings.coordinator.pod.get("imagePullSecrets") or [],
        "serviceAccountName": ACCOUNT,
        "hostNetwork": True,
        "tolerations": [{"operator": "Exists"}],
    }


def hand_over_name(claim: Claim) -> str:
    return f"yurthub-upgrade-{claim.attempt}"


def hand_over_pod(claim: Claim, settings: ClusterSettings, owner: Object) -> Object:
    """It only copies files. What it leaves in that folder, systemd runs as root."""
    spec = workload(claim.image, settings)
    container = spec["containers"][0] | {
        "command": ["/hand-over", "/host"],
        "env": [{"name": "REQUEST", "value": msgspec.json.encode(claim).decode()}],
        "volumeMounts": [{"name": "host", "mountPath": "/host"}],
        "resources": {"requests": {"cpu": "0", "memory": "0"}, "limits": {"cpu": "1", "memory": "256Mi"}},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "runAsUser": 0,
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
            "seLinuxOptions": {"type": "spc_t"},
        },
    }
    spec |= {
        "nodeName": claim.node,
        "containers": [container],
        "volumes": [{"name": "host", "hostPath": {"path": str(releases.FOLDER), "type": "DirectoryOrCreate"}}],
        "restartPolicy": "OnFailure",
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "dnsPolicy": "Default",
        "terminationGracePeriodSeconds": 1,
    }
    metadata = {"name": hand_over_name(claim), "labels": {HAND_OVER: "true"}, "ownerReferences": [owner]}
    return {"metadata": metadata, "spec": spec}
