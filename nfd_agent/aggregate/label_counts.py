"""Counts the nodes' labels incrementally, so that no update and no query has to visit every node."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction

from nfd_agent.aggregate.thresholds import Thresholds, needed


class _Ranking:
    """Counts strings, and also indexes them by count. However many strings there are, few counts differ."""

    def __init__(self) -> None:
        self.counts: dict[str, int] = {}
        self._by_count: dict[int, set[str]] = {}

    @property
    def highest(self) -> int:
        return max(self._by_count, default=0)

    def put(self, thing: str, count: int) -> None:
        if earlier := self.counts.pop(thing, 0):
            self._by_count[earlier].remove(thing)
            if not self._by_count[earlier]:
                del self._by_count[earlier]
        if count:
            self.counts[thing] = count
            self._by_count.setdefault(count, set()).add(thing)

    def at_least(self, least: int) -> Iterator[str]:
        return (thing for count, things in self._by_count.items() if count >= least for thing in things)


@dataclass(frozen=True, slots=True)
class ValueCount:
    """Says how many of the counted nodes have one value of a label, and how many are needed to lift it."""

    value: str
    having: int
    nodes: int
    needed: int
    wording: str = ""
    """What to say in place of these numbers."""
    known: bool = True

    @property
    def enough(self) -> bool:
        return self.having >= self.needed

    def __str__(self) -> str:
        return self.wording or f"{self.having} of {self.nodes} nodes have it; it needs {self.needed}"


class LabelCounts:
    """Tracks how many nodes have each value of each label."""

    def __init__(self, thresholds: Thresholds) -> None:
        self.thresholds = thresholds
        self._nodes: dict[str, Mapping[str, str]] = {}
        self._values: dict[str, _Ranking] = {}
        self._keys: dict[Fraction, _Ranking] = defaultdict(_Ranking)
        """For each threshold, the label keys that it applies to, ranked by the count of their commonest value."""

    def __len__(self) -> int:
        return len(self._nodes)

    def put(self, node: str, labels: Mapping[str, str] | None) -> None:
        """Sets a node's labels, which the thresholds must all cover. None removes the node."""
        earlier = self._nodes.pop(node, {})
        if labels is not None:
            self._nodes[node] = labels
        for key, value in earlier.items() - (labels or {}).items():
            self._count(key, value, -1)
        for key, value in (labels or {}).items() - earlier.items():
            self._count(key, value, 1)

    def _count(self, key: str, value: str, change: int) -> None:
        values = self._values.get(key) or self._values.setdefault(key, _Ranking())
        values.put(value, values.counts.get(value, 0) + change)
        self._keys[self.thresholds.share(key)].put(key, values.highest)
        if not values.counts:
            del self._values[key]

    def common_keys(self) -> list[str]:
        """Returns the keys of which enough nodes have the same value."""
        return [key for share, keys in self._keys.items() for key in keys.at_least(needed(share, len(self)))]

    def count_of(self, key: str, value: str) -> ValueCount:
        if not self.thresholds.covers(key):
            return ValueCount(value, 0, len(self), 1, "no --labels-aggregate-prefix covers it any more")
        values, least = self._values.get(key), needed(self.thresholds.share(key), len(self))
        return ValueCount(value, values.counts.get(value, 0) if values else 0, len(self), least)

    def best(self, key: str, incumbent: str | None) -> ValueCount:
        """Returns the commonest value. In a tie `incumbent` wins, or else the value that sorts first."""
        values = self._values.get(key)
        if not values or (incumbent is not None and values.counts.get(incumbent) == values.highest):
            return self.count_of(key, incumbent or "")
        return self.count_of(key, min(values.at_least(values.highest)))
