"""Says which nodes are counted, and what is kept of each."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from nfd_agent.aggregate.availability import Availability, availability
from nfd_agent.aggregate.free_resources import amounts
from nfd_agent.aggregate.settings import Settings
from nfd_agent.aggregate.vendors import vendor_prefix
from nfd_agent.api.derived_labels import SAME_NODE, TRUE
from nfd_agent.api.resources import FEATURE_NAMESPACE

_CONTROL_PLANE = ("node-role.kubernetes.io/control-plane", "node-role.kubernetes.io/master")
# A worker is counted while it reboots or is tainted for its hardware, so a lone control-plane node must be too.
_HARMLESS_TAINTS = ("node.kubernetes.io/", f"{FEATURE_NAMESPACE}/")


@dataclass(frozen=True, slots=True)
class Node:
    """Holds what `aggregate` needs of a Node."""

    labels: dict[str, str]
    """The labels that may be lifted or counted, with one for each combination that the node meets."""
    control_plane_version: str = ""
    """A control-plane node's resourceVersion, which is all that metadata shows of a new taint. Empty for a worker."""
    availability: Availability = Availability()  # noqa: RUF009 - a tuple
    allocatable: dict[str, int] = field(default_factory=dict)
    vendors: frozenset[str] = frozenset()

    @classmethod
    def of(cls, found: dict[str, Any], settings: Settings) -> Node:
        """`found` may be the metadata alone, unless the settings need availability."""
        metadata, covers, counted = found["metadata"], settings.thresholds.covers, settings.counted
        labels = metadata.get("labels") or {}
        kept = {
            sys.intern(key): sys.intern(value)
            for key, value in labels.items()
            if covers(key) or (key.startswith(counted) and not key.startswith(SAME_NODE))
        }
        for key, requirements in settings.combinations.items():
            if all(each.matches(labels) for each in requirements):
                kept[key] = TRUE
        return cls(
            kept,
            metadata["resourceVersion"] if any(role in labels for role in _CONTROL_PLANE) else "",
            availability(found, settings.pool_seconds) if settings.needs_availability else Availability(),
            amounts((found.get("status") or {}).get("allocatable"), settings.resources),
            _shared(frozenset(filter(None, map(vendor_prefix, labels)))),
        )


@lru_cache(maxsize=64)
def _shared(prefixes: frozenset[str]) -> frozenset[str]:
    return prefixes


def is_schedulable(spec: dict[str, Any]) -> bool:
    return not spec.get("unschedulable") and not any(
        taint["effect"] != "PreferNoSchedule" and not taint["key"].startswith(_HARMLESS_TAINTS)
        for taint in spec.get("taints") or ()
    )
