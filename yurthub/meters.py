"""What the hub counts as it works."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from kubewire.resources import Resource

_MOST_SERIES = 500


class Meters:
    def __init__(self) -> None:
        self.received: Counter[tuple[str, str]] = Counter()
        """Body bytes, by resource and source."""
        self.requests: Counter[tuple[str, str, int]] = Counter()
        """By verb, what answered, and status."""

    def receiver(self, resource: Resource | None, source: str) -> Callable[[int], None]:
        """Pass a resource only once a server has confirmed it, or callers could invent labels."""
        key = (str(resource) if resource else "other", source)
        if key not in self.received and len(self.received) >= _MOST_SERIES:
            key = ("other", source)

        def count(size: int) -> None:
            self.received[key] += size

        return count
