"""Remembers the nodes whose state has just changed, since they may change back.

What such a node adds keeps a label that is set, but gives no new one. Otherwise a node that flaps would lift a label in
its first good moment, and the removal delay would then hold that label for as long as the flapping lasts.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple


class Unsettled(NamedTuple):
    """Holds the worst that a node has been since its state began to change."""

    until: float
    """When it will have been unchanged for long enough, in seconds since 1970."""
    was_absent: bool
    was_unavailable: bool
    allocatable: Mapping[str, int]


class Settling:
    """Tracks an `Unsettled` for each node that has come back, has left, or offers more of a resource than before."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self.nodes: dict[str, Unsettled] = {}

    def note(
        self, name: str, time: float, allocatable: Mapping[str, int], *, absent: bool = False, unavailable: bool = False
    ) -> None:
        """Takes what the node was until `time`."""
        if earlier := self.nodes.get(name):
            absent, unavailable = absent or earlier.was_absent, unavailable or earlier.was_unavailable
            allocatable = least(allocatable, earlier.allocatable)
        self.nodes[name] = Unsettled(time + self._seconds, absent, absent or unavailable, allocatable)

    def of(self, name: str, time: float) -> Unsettled | None:
        """Forgets the node if it has settled by `time`."""
        if name in self.nodes and self.nodes[name].until <= time:
            del self.nodes[name]
        return self.nodes.get(name)


def least(one: Mapping[str, int], other: Mapping[str, int]) -> dict[str, int]:
    return {resource: min(amount, other[resource]) for resource, amount in one.items() if resource in other}
