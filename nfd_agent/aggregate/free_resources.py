"""Works out how much of an extended resource a pod holds, as kube-scheduler does."""

from __future__ import annotations

import math
import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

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
        return cls(sys.intern(spec["nodeName"]), tuple(sorted(held.items()))) if held else None


def _requests(container: dict[str, Any], resources: Sequence[str]) -> Counter[str]:
    return Counter(amounts((container.get("resources") or {}).get("requests"), resources))


class Claims:
    """Adds up what the pods on each node hold."""

    def __init__(self) -> None:
        self._held: Counter[tuple[str, str]] = Counter()

    def replace(self, old: Claim | None, new: Claim | None) -> None:
        for claim, sign in ((old, -1), (new, 1)):
            if not claim:
                continue
            for resource, amount in claim.held:
                self._held[claim.node, resource] += sign * amount
                if not self._held[claim.node, resource]:
                    del self._held[claim.node, resource]

    def held(self, node: str, resource: str) -> int:
        return self._held[node, resource]
