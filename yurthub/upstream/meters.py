"""Counts the body bytes that the hub receives, by resource and source."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from kubewire.api.resources import Resource

_MOST_SERIES = 500


class LinkMeters:
    """The byte counters behind the traffic metrics and `yurthub status`."""

    def __init__(self) -> None:
        self.received: Counter[tuple[str, str]] = Counter()
        """Body bytes, by resource and source."""
        self.rebuilt: Counter[str] = Counter()
        """By resource, the size of the objects that were rebuilt from the gateway's deltas."""
        self.mismatches = 0

    def link_bytes(self, resource: Resource) -> int:
        return sum(self.received[str(resource), source] for source in ("cloud", "gateway"))

    def receiver(self, resource: Resource | None, source: str) -> Callable[[int], None]:
        """Returns a callback that counts received bytes under that resource and source.

        Pass a resource only once a server has confirmed that it exists, or callers could invent metric labels.
        """
        key = (str(resource) if resource else "other", source)
        if key not in self.received and len(self.received) >= _MOST_SERIES:
            key = ("other", source)

        def count(size: int) -> None:
            self.received[key] += size

        return count
