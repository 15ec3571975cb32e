"""How long a pod on an autonomous node tolerates that node's absence. No I/O.

Three facts of Kubernetes shape this. A pod's tolerations can be added to and their seconds changed, but none can be
removed. For each taint, the first that matches counts. And an eviction that is scheduled is not moved by new seconds:
only a toleration without end cancels it. So during an outage pods tolerate without end, and the manager keeps the time.

A pod on a dead node is *released*: it gets its own tolerations back. Kubernetes counts them from that patch, which is
later than it would have begun. So the manager keeps that time too: at its end it cancels the eviction, and sets 0.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

import msgspec

from coordinator.manager.manifests import MANAGED
from coordinator.manager.policy import timestamp
from kubewire.api.durations import parse_duration
from kubewire.client.rest import Object
from poolapi.contract import AUTONOMY_DURATION, AUTONOMY_FOR_EVER

RECORD = "yurthub.io/own-tolerations"
TAINTS = ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")
CANCEL_SECONDS = 5.0
"""The time for the taint-eviction controller to see a toleration without end, before the next change hides it."""
_UNREACHABLE = 1
_EFFECT, _SECONDS = "NoExecute", "tolerationSeconds"
_MANAGED_BY, _, _MANAGER = MANAGED.partition("=")


class _Record(msgspec.Struct, frozen=True):
    """The JSON of a pod's annotation: its tolerationSeconds by taint, from before the manager changed them."""

    seconds: dict[str, int]
    format: int = 1


@dataclass(frozen=True, slots=True)
class NodeTerms:
    """What autonomy needs to know of a Node: how long its pods are to be kept, and since when it has been absent."""

    seconds: float | None = None
    """How long the node's pods are kept: None if it is not autonomous, and infinite for no limit."""
    absent_since: float | None = None
    problem: str = ""
    annotated: bool = False
    """Whether `seconds` are the node's own. Its pods then stay with it even when it is dead."""

    @classmethod
    def of(cls, node: Object, default: str = "") -> NodeTerms:
        """`default` is the duration for a node that has no annotation. Empty if its pods are not to be kept."""
        annotations, taints = node["metadata"].get("annotations") or {}, (node.get("spec") or {}).get("taints") or ()
        added = [each.get("timeAdded") for each in taints if each["key"] in TAINTS and each["effect"] == _EFFECT]
        since = min(map(timestamp, filter(None, added)), default=None)
        if AUTONOMY_DURATION not in annotations and annotations.get(AUTONOMY_FOR_EVER) == "true":
            return cls(math.inf, since, annotated=True)
        if (written := annotations.get(AUTONOMY_DURATION)) is None:
            return cls(None, since).with_default(default)
        try:
            return cls(parse_duration(written.strip()) or math.inf, since, annotated=True)
        except ValueError:
            # Whoever wrote "3d" did not want the pods gone after five minutes.
            return cls(math.inf, since, f"{written[:40]!r} is not a duration such as 72h", annotated=True)

    def with_default(self, default: str) -> NodeTerms:
        """Gives a node that has no annotation this duration. Empty if its pods are not to be kept."""
        if self.annotated or not default:
            return self
        return NodeTerms(parse_duration(default) or math.inf, self.absent_since)


@dataclass(frozen=True, slots=True)
class PodTerms:
    """What autonomy needs to know of a pod: its node, and how long it tolerates that node's absence."""

    node: str
    seconds: tuple[float, ...]
    """The pod's present tolerationSeconds for each of TAINTS; infinite for no limit."""
    own: tuple[float, ...] | None
    """The same before the manager changed them; None if it has not."""
    created: float = 0
    ours: bool = False
    """Whether the manager runs it, as it does a coordinator."""

    @classmethod
    def of(cls, pod: Object, own_namespace: str = "") -> PodTerms:
        metadata, spec = pod["metadata"], pod["spec"]
        seconds = tuple(_seconds(spec.get("tolerations") or (), taint) for taint in TAINTS)
        own = None
        if (text := (metadata.get("annotations") or {}).get(RECORD)) is not None:
            try:
                recorded = msgspec.json.decode(text, type=_Record).seconds
            except (msgspec.DecodeError, RecursionError):
                recorded = {}
            own = tuple(_bounded(recorded.get(taint, now)) for taint, now in zip(TAINTS, seconds, strict=True))
        created = timestamp(metadata["creationTimestamp"]) if metadata.get("creationTimestamp") else 0
        ours = (metadata.get("namespace"), (metadata.get("labels") or {}).get(_MANAGED_BY)) == (own_namespace, _MANAGER)
        return cls("" if "deletionTimestamp" in metadata else spec.get("nodeName", ""), seconds, own, created, ours)


class Step(Enum):
    """What to do to a pod's tolerations: nothing, set them for autonomy, cancel an eviction, or restore them."""

    NONE = auto()
    KEEP = auto()
    CANCEL = auto()
    """The pod is to go sooner than the eviction that is scheduled for it."""
    UNDO = auto()
    EVICT = auto()
    """A released pod's own toleration has run out."""


def can_be_released(pod: PodTerms, node: NodeTerms, now: float) -> bool:
    """Whether autonomy keeps the pod on this unreachable node for longer than its own toleration would."""
    if node.seconds is None or node.absent_since is None or now >= node.absent_since + node.seconds:
        return False
    return (pod.own or pod.seconds)[_UNREACHABLE] < node.seconds


def eviction_time(pod: PodTerms, released_from: float) -> float:
    """A pod that is newer than the release gets its whole time, or a controller could make and lose pods in a loop."""
    return max(released_from, pod.created) + (pod.own or pod.seconds)[_UNREACHABLE]


def cancels(pod: PodTerms, node: NodeTerms, wanted: Sequence[float]) -> bool:
    """Whether these seconds cancel an eviction. The pod must then be left alone for CANCEL_SECONDS."""
    pairs = zip(pod.seconds, wanted, strict=True)
    return node.absent_since is not None and any(has < seconds == math.inf for has, seconds in pairs)


def _release(pod: PodTerms, due: float, now: float) -> tuple[Step, tuple[float, ...]]:
    own, has = pod.own or pod.seconds, pod.seconds[_UNREACHABLE]
    cancel = Step.CANCEL, (math.inf,) * len(TAINTS)
    if now < due - CANCEL_SECONDS:
        if own[_UNREACHABLE] < has < math.inf:
            return cancel
        return Step.NONE if pod.own is None else Step.UNDO, own
    if 0 < has < math.inf:
        return cancel
    if has == math.inf and now >= due:
        return Step.EVICT, (*own[:_UNREACHABLE], 0)
    return Step.NONE, pod.seconds


def decide(
    pod: PodTerms, node: NodeTerms, now: float, released_from: float | None = None
) -> tuple[Step, tuple[float, ...]]:
    """Returns the next step for a pod, and the tolerationSeconds that it should have for each of TAINTS.

    `released_from` is the time from which its own toleration runs, if its node has been found dead.
    """
    if released_from is not None and can_be_released(pod, node, now):
        return _release(pod, eviction_time(pod, released_from), now)
    own = pod.own or pod.seconds
    if node.seconds is None:
        if pod.own is None:
            return Step.NONE, own
        pairs = zip(pod.seconds, own, strict=True)
        if node.absent_since is not None and any(mine < has < math.inf for has, mine in pairs):
            return Step.CANCEL, (math.inf,) * len(TAINTS)
        return Step.UNDO, own
    wanted = tuple(max(each, node.seconds) for each in own)
    if node.absent_since is not None:
        if now >= node.absent_since + node.seconds and pod.own is None:
            return Step.NONE, own
        # Where the pod's own toleration is the longer, it stays, and Kubernetes times the eviction.
        held = math.inf if now < node.absent_since + node.seconds else 0
        wanted = tuple(each if each >= node.seconds else held for each in own)
    wanted = tuple(each if each == math.inf else math.ceil(each) for each in wanted)
    return Step.NONE if wanted == pod.seconds else Step.KEEP, wanted


def patch(pod: Object, step: Step, wanted: Sequence[float]) -> Object:
    """Builds the merge patch for a step. It applies only to this resourceVersion of the pod."""
    terms, tolerations = PodTerms.of(pod), [dict(each) for each in pod["spec"].get("tolerations") or ()]
    for taint, has, seconds in zip(TAINTS, terms.seconds, wanted, strict=True):
        if seconds == has:
            continue
        first = _first_match(tolerations, taint)
        # A wildcard toleration stays as it is: a longer one would also hold the pod against an administrator's taints.
        if first is None or not first.get("key") or not first.get("effect"):
            tolerations.insert(0, first := {"key": taint, "operator": "Exists", "effect": _EFFECT})
        first.pop(_SECONDS, None)
        if seconds != math.inf:
            first[_SECONDS] = int(seconds)
    own = {taint: int(each) for taint, each in zip(TAINTS, terms.own or terms.seconds, strict=True) if each != math.inf}
    record = None if step is Step.UNDO else msgspec.json.encode(_Record(own)).decode()
    metadata = {"resourceVersion": pod["metadata"]["resourceVersion"], "annotations": {RECORD: record}}
    return {"metadata": metadata, "spec": {"tolerations": tolerations}}


def _first_match(tolerations: Sequence[Object], taint: str) -> Object | None:
    for each in tolerations:
        fits = (each.get("key") or taint, each.get("effect") or _EFFECT) == (taint, _EFFECT)
        if fits and (each.get("operator") == "Exists" or not each.get("value")):
            return each
    return None


def _seconds(tolerations: Sequence[Object], taint: str) -> float:
    """Returns how long the tolerations allow the taint. Having no toleration is the same as one of 0 seconds."""
    first = _first_match(tolerations, taint)
    return 0 if first is None else _bounded(first.get(_SECONDS, math.inf))


def _bounded(seconds: float) -> float:
    return seconds if seconds == math.inf else min(max(0, seconds), 2**63 - 1)
