"""Says whether a node can take a pod, or will again once its site's link is back."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from kubewire.api.durations import parse_duration
from nfd_agent.api.fields import moment

# How yurthub marks a node whose pods it keeps through an outage, and its verdict on an absent one: docs/outages.md.
_POOL = "node-restriction.kubernetes.io/nodepool"
_DURATION, _FOR_EVER = "node.openyurt.io/autonomy-duration", "node.beta.openyurt.io/autonomy"
_VERDICT = "SilentInPool"
_TAINTS = "node.kubernetes.io/"


class Availability(NamedTuple):
    """Says until when a node counts as able to take a pod, and why no longer."""

    until: float = math.inf
    """In seconds since 1970."""
    why_not: str = ""
    back_at: float | None = None
    """When it became ready, if that was after it was created."""


def availability(node: dict[str, Any], pool_seconds: float) -> Availability:
    """`pool_seconds` is how long a pool's node is kept while it is cut off, if it has no annotation."""
    spec, conditions = node.get("spec") or {}, (node.get("status") or {}).get("conditions") or ()
    taints = {(each["key"].removeprefix(_TAINTS), each["effect"]): each for each in spec.get("taints") or ()}
    by_type = {each.get("type"): each for each in conditions}
    ready = by_type.get("Ready", {})
    evicting = {name: each for (name, effect), each in taints.items() if effect == "NoExecute"}
    if node["metadata"].get("deletionTimestamp"):
        return _never("being deleted")
    if spec.get("unschedulable"):
        return _never("cordoned")
    if any(name == "out-of-service" for name, _ in taints):
        return _never("out of service")
    if ready.get("status") == "Unknown":
        return _cut_off(node, moment(ready.get("lastTransitionTime")), by_type.get(_VERDICT), pool_seconds)
    if "unreachable" in evicting:
        return _cut_off(node, moment(evicting["unreachable"].get("timeAdded")), by_type.get(_VERDICT), pool_seconds)
    if ready.get("status") != "True" or "not-ready" in evicting:
        return _never("not ready")
    since, created = moment(ready.get("lastTransitionTime")), moment(node["metadata"].get("creationTimestamp"))
    return Availability(back_at=since if since is not None and created is not None and since > created + 1 else None)


def _never(why: str) -> Availability:
    return Availability(-math.inf, why)


def _cut_off(
    node: dict[str, Any], since: float | None, verdict: dict[str, Any] | None, pool_seconds: float
) -> Availability:
    """The verdict comes later than the absence, or never. So a node of a pool counts until one says otherwise."""
    metadata = node["metadata"]
    if verdict and verdict.get("status") == "True":
        given_at = moment(verdict.get("lastTransitionTime"))
        if since is None or given_at is None or given_at >= since:  # otherwise it is about an earlier absence
            return _never("silent in its pool")
    seconds = _annotated_seconds(metadata.get("annotations") or {})
    if seconds is None:
        seconds = pool_seconds if verdict or _POOL in (metadata.get("labels") or {}) else 0
    if not seconds:
        return _never("unreachable")
    return Availability(math.inf if since is None else since + seconds, "cut off for longer than its pods are kept")


def _annotated_seconds(annotations: dict[str, str]) -> float | None:
    if _DURATION not in annotations:
        return math.inf if annotations.get(_FOR_EVER) == "true" else None
    try:
        return parse_duration(annotations[_DURATION].strip()) or math.inf
    except ValueError:
        return math.inf
