"""Says which nodes are counted, and what is kept of each."""

from __future__ import annotations

import sys
from dataclasses import dataclass

from kubewire.client.rest import Object
from nfd_agent.aggregate.thresholds import Thresholds
from nfd_agent.rules.outputs import FEATURE_NAMESPACE

_CONTROL_PLANE = ("node-role.kubernetes.io/control-plane", "node-role.kubernetes.io/master")
# A worker is counted while it reboots or is tainted for its hardware, so a lone control-plane node must be too.
_HARMLESS_TAINTS = ("node.kubernetes.io/", f"{FEATURE_NAMESPACE}/")


@dataclass(frozen=True, slots=True)
class Node:
    """Holds what `aggregate` needs of a Node's metadata."""

    labels: dict[str, str]
    """The labels that may be lifted."""
    control_plane_version: str = ""
    """A control-plane node's resourceVersion, which is all that metadata shows of a new taint. Empty for a worker."""

    @classmethod
    def of(cls, found: Object, thresholds: Thresholds) -> Node:
        metadata = found["metadata"]
        labels = metadata.get("labels") or {}
        covered = {sys.intern(key): sys.intern(value) for key, value in labels.items() if thresholds.covers(key)}
        return cls(covered, metadata["resourceVersion"] if any(role in labels for role in _CONTROL_PLANE) else "")


def is_schedulable(spec: Object) -> bool:
    return not spec.get("unschedulable") and not any(
        taint["effect"] != "PreferNoSchedule" and not taint["key"].startswith(_HARMLESS_TAINTS)
        for taint in spec.get("taints") or ()
    )
