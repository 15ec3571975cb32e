"""Reads a DaemonSet that asks for a rollout by OpenYurt's annotations, and its pods. No I/O."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from coordinator.manager.rollouts import ota_marks
from coordinator.manager.rollouts.model import Pull, Rules, Target
from coordinator.manager.rollouts.pull_pods import in_words
from kubewire.api.durations import parse_duration
from kubewire.client.rest import Object
from poolapi.contract import RolloutSettings

STRATEGY, MAX_UNAVAILABLE = "apps.openyurt.io/update-strategy", "apps.openyurt.io/max-unavailable"
SOAK, DEADLINE = "yurthub.io/soak", "yurthub.io/ready-deadline"
RECORD, STATUS = "yurthub.io/rollout-record", "yurthub.io/rollout"
MOST_CRASHES = 3
_ROLLING, _OTA = "advancedrollingupdate", "ota"
_HASH, _GENERATION = "controller-revision-hash", "pod-template-generation"
_OPERATORS = {
    "In": "{key} in ({values})",
    "NotIn": "{key} notin ({values})",
    "Exists": "{key}",
    "DoesNotExist": "!{key}",
}


def annotations_of(daemon_set: Object) -> dict[str, str]:
    return daemon_set["metadata"].get("annotations") or {}


@dataclass(frozen=True, slots=True)
class KnownDaemonSet:
    """What the informer keeps of a DaemonSet. It only says when to look."""

    concerns_us: bool = False
    asked: tuple[object, ...] = ()
    """Changes with its spec, and with its annotations other than ours."""
    counts: tuple[int, ...] = ()
    is_updated: bool = False

    @classmethod
    def of(cls, daemon_set: Object) -> KnownDaemonSet:
        metadata, status, annotations = (
            daemon_set["metadata"],
            daemon_set.get("status") or {},
            annotations_of(daemon_set),
        )
        if annotations.keys().isdisjoint((STRATEGY, RECORD, STATUS)):
            return _OTHER
        theirs = hash(frozenset(each for each in annotations.items() if each[0] not in (RECORD, STATUS)))
        kinds = ("desiredNumberScheduled", "updatedNumberScheduled", "numberReady", "observedGeneration")
        counts = tuple(status.get(each, 0) for each in kinds)
        asked = metadata["uid"], metadata["generation"], theirs, STATUS in annotations, counts[0]
        return cls(True, asked, counts, counts[0] == counts[1])


_OTHER = KnownDaemonSet()


def rules_of(daemon_set: Object, defaults: RolloutSettings) -> Rules:
    """Raises ValueError."""
    spec, annotations = daemon_set["spec"], annotations_of(daemon_set)
    if (strategy := annotations[STRATEGY].lower()) not in (_ROLLING, _OTA):
        raise ValueError(f"{STRATEGY} is {annotations[STRATEGY][:40]!r}, and must be AdvancedRollingUpdate or OTA")
    if spec["updateStrategy"]["type"] != "OnDelete":
        raise ValueError("spec.updateStrategy.type must be OnDelete; until then Kubernetes replaces the pods itself")

    def seconds(key: str, default: str, least: float) -> float:
        try:
            found = parse_duration(annotations.get(key, default))
        except ValueError:
            found = -1
        if found < least:
            written = annotations.get(key, default)[:40]
            raise ValueError(f"{key} is {written!r}, and must be a duration such as 10m, of at least {least:g}s")
        return found

    grace = spec["template"]["spec"].get("terminationGracePeriodSeconds", 0)
    most = most_at_once(annotations.get(MAX_UNAVAILABLE, "0"), daemon_set["status"]["desiredNumberScheduled"])
    soak, deadline = seconds(SOAK, defaults.soak, 0), seconds(DEADLINE, defaults.ready_deadline, 1)
    return Rules(soak, deadline + grace, most, spec.get("minReadySeconds", 0), on_request=strategy == _OTA)


def most_at_once(written: str, nodes: int) -> int:
    """As in OpenYurt, 0 stands for the default of 10%, and a share is rounded up. Raises ValueError."""
    if not (found := re.fullmatch(r"([0-9]{1,9})(%?)", written)):
        raise ValueError(f"{MAX_UNAVAILABLE} is {written[:40]!r}, and must be a number or a percentage, such as 10%")
    number, is_share = (int(found[1]), bool(found[2])) if int(found[1]) else (10, True)
    return max(1, math.ceil(nodes * number / 100) if is_share else number)


def lacks_pods(daemon_set: Object, nodes_with_one: int) -> bool:
    """A pod stays on a node that has since got a NoSchedule taint, but that node does not count as desired."""
    counts = daemon_set["status"]
    return bool(nodes_with_one - counts["numberMisscheduled"] < counts["desiredNumberScheduled"])


def selector_of(daemon_set: Object) -> str:
    selector = daemon_set["spec"]["selector"]
    terms = [f"{key}={value}" for key, value in (selector.get("matchLabels") or {}).items()]
    for each in selector.get("matchExpressions") or ():
        terms.append(_OPERATORS[each["operator"]].format(key=each["key"], values=",".join(each.get("values") or ())))
    return ",".join(terms)


def controller_of(item: Object) -> str:
    return next((each["uid"] for each in item["metadata"].get("ownerReferences") or () if each.get("controller")), "")


def current_hash(daemon_set: Object, revisions: Iterable[Object]) -> str:
    """Returns the hash of the template, or "" while Kubernetes' controller has yet to see it.

    That controller gives the template's ControllerRevision the highest number, after a rollback too, and only then
    writes observedGeneration.
    """
    own = [each for each in revisions if controller_of(each) == daemon_set["metadata"]["uid"]]
    if not own or daemon_set["status"].get("observedGeneration") != daemon_set["metadata"]["generation"]:
        return ""
    return str((max(own, key=lambda each: each["revision"])["metadata"].get("labels") or {}).get(_HASH, ""))


@dataclass(frozen=True, slots=True)
class DaemonPod:
    """What a rollout needs of one of the DaemonSet's pods."""

    name: str
    uid: str
    owner: str
    node: str
    revision: str
    generation: str
    leaving: bool
    ready: bool
    restarts: int
    crash: str
    detail: str
    marks: ota_marks.Marks
    has_pull_secrets: bool
    """Those of its service account too, which admission has added."""

    @classmethod
    def of(cls, pod: Object) -> DaemonPod:
        metadata, status, labels = pod["metadata"], pod.get("status") or {}, pod["metadata"].get("labels") or {}
        conditions = {each["type"]: each for each in status.get("conditions") or ()}
        containers = [*(status.get("initContainerStatuses") or ()), *(status.get("containerStatuses") or ())]
        # Kubernetes takes Ready from the pods of a node that it does not hear, and kubelet gives it back only later.
        ready = conditions.get("Ready" if pod["spec"].get("readinessGates") else "ContainersReady", {})
        return cls(
            name=metadata["name"],
            uid=metadata["uid"],
            owner=controller_of(pod),
            node=_node_of(pod["spec"]),
            revision=labels.get(_HASH, ""),
            generation=labels.get(_GENERATION, ""),
            leaving="deletionTimestamp" in metadata or status.get("phase") in ("Failed", "Succeeded"),
            ready=ready.get("status") == "True",
            restarts=sum(map(_crashes, containers)),
            crash=crash_in(containers),
            detail=_why_not_ready(containers, conditions.values()),
            marks=ota_marks.marks_in(conditions),
            has_pull_secrets=bool(pod["spec"].get("imagePullSecrets")),
        )

    def is_updated(self, daemon_set: Object, revision: str) -> bool:
        generation = annotations_of(daemon_set).get("deprecated.daemonset.template.generation")
        return self.revision == revision or self.generation == generation


def _node_of(spec: Object) -> str:
    """A pod that is not scheduled yet names its node in its affinity."""
    required = ((spec.get("affinity") or {}).get("nodeAffinity") or {}).get(
        "requiredDuringSchedulingIgnoredDuringExecution", {}
    )
    fields = (each for term in required.get("nodeSelectorTerms", ()) for each in term.get("matchFields") or ())
    return str(spec.get("nodeName") or next((each["values"][0] for each in fields if each["operator"] == "In"), ""))


def _last_end(container: Object) -> Object:
    return (
        (container.get("state") or {}).get("terminated") or (container.get("lastState") or {}).get("terminated") or {}
    )


def _crashes(container: Object) -> int:
    """A reboot is none: it ends a container for the reason Unknown."""
    return 0 if _last_end(container).get("reason") == "Unknown" else int(container.get("restartCount", 0))


def crash_in(containers: Iterable[Object]) -> str:
    """Describes the first container that is down again after MOST_CRASHES restarts."""
    for each in containers:
        if _crashes(each) >= MOST_CRASHES and not each.get("ready") and "running" not in (each.get("state") or {}):
            end = _last_end(each)
            how = f"last with exit code {end.get('exitCode')} ({in_words(end) or 'no reason given'})"
            return f"its container {each['name']} has ended {_crashes(each) + 1} times, {how}"
    return ""


def _why_not_ready(containers: Iterable[Object], conditions: Iterable[Object]) -> str:
    waits = [each["state"]["waiting"] for each in containers if "waiting" in (each.get("state") or {})]
    unmet = [each for each in conditions if each["status"] == "False" and each["type"] in ("PodScheduled", "Ready")]
    return next(filter(None, map(in_words, [*waits, *unmet])), "")


def target(node: str, pods: Sequence[DaemonPod], *, online: bool, updated: bool, pull: Pull) -> Target:
    """`pods` are all that the DaemonSet has on the node. `updated` is about the first."""
    if len(pods) != 1 or pods[0].leaving:
        detail = "its earlier pod has not ended" if pods else "the DaemonSet has made no pod; see its Events"
        return Target(node, online, changing=True, ready=False, detail=detail)
    pod = pods[0]
    failure = pod.crash if updated else ""
    return Target(
        node, online, updated, False, pod.ready, pod.restarts, failure, pod.detail, pull, revision=pod.revision
    )
