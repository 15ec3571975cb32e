"""Works out how much of an extended resource a pod holds, as kube-scheduler does, and how much is left."""

from __future__ import annotations

import math
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from nfd_agent.api.derived_labels import APPLICATION_LABEL, FREE, subject_of
from nfd_agent.api.quantities import parse_quantity

_LARGEST = 2**63 - 1


def amounts(quantities: dict[str, Any] | None, resources: Sequence[str]) -> dict[str, int]:
    """Returns those of the resources of which there is any."""
    given = {name: parse_quantity(str(quantities[name])) for name in resources if quantities and name in quantities}
    return {name: min(math.ceil(each), _LARGEST) for name, each in given.items() if each and each > 0}


class Claim(NamedTuple):
    """Says what one pod holds on its node."""

    node: str
    held: tuple[tuple[str, int], ...]
    user: str
    """Its namespace, followed by its application if it names one."""

    @classmethod
    def of(cls, pod: dict[str, Any], resources: Sequence[str]) -> Claim | None:
        """Returns None for a pod that holds none of the resources, as most do, so that nothing is kept of it."""
        spec = pod.get("spec") or {}
        if not spec.get("nodeName") or (pod.get("status") or {}).get("phase") in ("Succeeded", "Failed"):
            return None
        running: Counter[str] = Counter()
        peak: Counter[str] = Counter()
        for container in spec.get("initContainers") or ():
            if container.get("restartPolicy") == "Always":  # a sidecar, which goes on beside all that follow
                running += _requests(container, resources)
            else:
                peak |= running + _requests(container, resources)
        for container in spec.get("containers") or ():
            running += _requests(container, resources)
        held = (running | peak) + Counter(amounts(spec.get("overhead"), resources))
        if not held:
            return None
        namespace, labels = pod["metadata"]["namespace"], pod["metadata"].get("labels") or {}
        user = f"{namespace}.{labels[APPLICATION_LABEL]}" if labels.get(APPLICATION_LABEL) else namespace
        return cls(sys.intern(spec["nodeName"]), tuple(sorted(held.items())), sys.intern(user))


def _requests(container: dict[str, Any], resources: Sequence[str]) -> Counter[str]:
    return Counter(amounts((container.get("resources") or {}).get("requests"), resources))


class Claims:
    """Adds up what the pods on each node hold."""

    def __init__(self) -> None:
        self._held: dict[str, Counter[tuple[str, str]]] = {}
        """By node, and then by resource and user."""

    def replace(self, old: Claim | None, new: Claim | None) -> None:
        for claim, sign in ((old, -1), (new, 1)):
            if not claim:
                continue
            on_node = self._held.setdefault(claim.node, Counter())
            on_node += Counter({(resource, claim.user): sign * amount for resource, amount in claim.held})
            if not on_node:
                del self._held[claim.node]

    def free(self, node: str, allocatable: Mapping[str, int]) -> dict[str, int]:
        left = dict(allocatable)
        for (resource, _), amount in self._held.get(node, Counter()).items():
            if resource in left:
                left[resource] = max(left[resource] - amount, 0)
        return left

    def users(self, node: str) -> tuple[str, ...]:
        """Returns the subjects of the node's `used-by` labels."""
        return tuple(sys.intern(subject_of(*each)) for each in self._held.get(node, ()))


class FreeCounts:
    """Counts, for each resource, how many nodes have each amount of it free."""

    def __init__(self, resources: Sequence[str]) -> None:
        self._nodes: dict[str, Counter[int]] = {each: Counter() for each in resources}
        self._free_on: dict[str, Mapping[str, int]] = {}

    def put(self, node: str, free: Mapping[str, int]) -> None:
        for resource, amount in self._free_on.pop(node, {}).items():
            self._nodes[resource][amount] -= 1
            if not self._nodes[resource][amount]:
                del self._nodes[resource][amount]
        for resource, amount in free.items():
            self._nodes[resource][amount] += 1
            self._free_on[node] = free

    def amount(self, kind: str, resource: str) -> int:
        """Returns all that is free, or for `fits` the most on one node."""
        free = self._nodes[resource]
        return sum(amount * nodes for amount, nodes in free.items()) if kind == FREE else max(free, default=0)
