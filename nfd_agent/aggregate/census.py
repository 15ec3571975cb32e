"""Counts a set of nodes for each kind of label: lifted, listed, combined, counted and free. It does no I/O.

A set of nodes is the bits of a number, so that to ask which of them can take a pod is one operation.
"""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Iterable, Iterator

from nfd_agent import limits
from nfd_agent.aggregate.free_resources import Claims
from nfd_agent.aggregate.label_counts import LabelCounts, ValueCount
from nfd_agent.aggregate.nodes import Node
from nfd_agent.aggregate.settings import Settings
from nfd_agent.api.derived_labels import AT_LEAST, FITS, FREE, HAS, TRUE, Derived, steps_up_to, subject_of


class Census:
    """Answers the planner's questions about some nodes. No answer and no update visits every node."""

    def __init__(self, settings: Settings, claims: Claims) -> None:
        self._settings, self._claims = settings, claims
        self.claims_known = True
        self.vendors: Counter[str] = Counter()
        self._nodes: dict[str, Node] = {}
        self._places: dict[str, int] = {}
        self._vacant: list[int] = []
        self._lifted = LabelCounts(settings.thresholds)
        self._having: dict[str, dict[str, int]] = {}
        """The nodes that have each label, by its key and its value."""
        self._available = 0
        self._unavailable: dict[str, int] = {}
        """The other nodes, by the reason."""
        self._kept_until: dict[str, float] = {}
        """The nodes that are cut off, and count for a limited time."""
        self._itemized: set[str] = set()
        """The keys whose values are listed or counted."""
        self._subjects: dict[str, tuple[str, str]] = {}
        self._equipped = dict.fromkeys(settings.resources, 0)
        """The nodes that have any of each resource."""
        self._free: dict[str, Counter[int]] = {each: Counter() for each in settings.resources}
        """For each resource, how many available nodes have each amount of it free."""
        self._free_on: dict[str, dict[str, int]] = {}

    def __len__(self) -> int:
        return len(self._nodes)

    def put(self, name: str, node: Node | None, time: float) -> None:
        """Sets a node, or with None removes it. `time` is the time of day."""
        earlier = self._nodes.pop(name, None)
        if not (earlier or node):
            return
        if not earlier:
            self._places[name] = self._vacant.pop() if self._vacant else len(self._places)
        bit = 1 << self._places[name]
        for key, value in (earlier.labels.items() if earlier else set()) ^ (node.labels.items() if node else set()):
            self._toggle(key, value, bit)
        self.vendors -= Counter(earlier.vendors if earlier else ())
        self._available &= ~bit
        self._unavailable = {why: nodes & ~bit for why, nodes in self._unavailable.items()}
        self._kept_until.pop(name, None)
        for resource, nodes in self._equipped.items():
            self._equipped[resource] = nodes | bit if node and resource in node.allocatable else nodes & ~bit
        if node:
            self._nodes[name] = node
            self._add(name, node, bit, time)
        else:
            self._lifted.put(name, None)
            self._vacant.append(self._places.pop(name))
        self.recount_free(name)

    def _add(self, name: str, node: Node, bit: int, time: float) -> None:
        self.vendors.update(node.vendors)
        (until, why_not), thresholds = node.availability, self._settings.thresholds
        if available := time < until:
            self._available |= bit
            if until < math.inf:
                self._kept_until[name] = until
        else:
            self._unavailable[why_not] = self._unavailable.get(why_not, 0) | bit
        lifted = [key for key in node.labels if thresholds.covers(key) and (available or thresholds.share(key))]
        whole = len(lifted) == len(node.labels)
        self._lifted.put(name, node.labels if whole else {key: node.labels[key] for key in lifted})

    def _toggle(self, key: str, value: str, bit: int) -> None:
        values = self._having.setdefault(key, {})
        is_new = value not in values
        values[value] = values.get(value, 0) ^ bit
        if is_new and (self._settings.is_listed(key) or self._settings.is_counted(key)):
            self._itemized.add(key)
            self._subjects[subject_of(key, value)] = key, value
        if not values[value]:
            del values[value]
            self._subjects.pop(subject_of(key, value), None)
        if not values:
            del self._having[key]
            self._itemized.discard(key)

    def recount_free(self, name: str) -> None:
        """Call it when the claims on that node have changed."""
        for resource, amount in self._free_on.pop(name, {}).items():
            self._free[resource][amount] -= 1
            if not self._free[resource][amount]:
                del self._free[resource][amount]
        if (node := self._nodes.get(name)) and node.allocatable and self._available >> self._places[name] & 1:
            free = {each: max(total - self._claims.held(name, each), 0) for each, total in node.allocatable.items()}
            self._free_on[name] = free
            for resource, amount in free.items():
                self._free[resource][amount] += 1

    def expire(self, time: float) -> float:
        """Stops counting the nodes that have been cut off for too long. Returns when the next one will have been."""
        for name in [name for name, until in self._kept_until.items() if until <= time]:
            self.put(name, self._nodes[name], time)
        return min(self._kept_until.values(), default=math.inf)

    def all_keys(self) -> list[str]:
        """Returns the keys that could be lifted, with too few nodes or not."""
        return [*filter(self._settings.thresholds.covers, self._having), *self._settings.combinations]

    def common_keys(self) -> list[str]:
        """Returns the keys that have enough nodes."""
        candidates = [*self._settings.combinations, *(each.key for each in self._derived())]
        return [*self._lifted.common_keys(), *(key for key in candidates if self.count_of(key, TRUE).enough)]

    def _derived(self) -> Iterator[Derived]:
        for key in self._itemized:
            for value, nodes in self._having[key].items() if not self.has_too_many_values(key) else ():
                subject = subject_of(key, value)
                if self._settings.is_listed(key):
                    yield Derived(HAS, 1, subject)
                if self._settings.is_counted(key):
                    count = (nodes & self._available).bit_count()
                    yield from (Derived(AT_LEAST, step, subject) for step in steps_up_to(count))
        for resource in self._settings.resources if self.claims_known else ():
            for kind in (FREE, FITS):
                yield from (Derived(kind, step, resource) for step in steps_up_to(self._amount(kind, resource)))

    def has_too_many_values(self, key: str) -> bool:
        return key in self._itemized and len(self._having[key]) > limits.LISTED_VALUES

    def keys_with_too_many_values(self) -> list[str]:
        return sorted(filter(self.has_too_many_values, self._itemized))

    def _amount(self, kind: str, resource: str) -> int:
        free = self._free[resource]
        return sum(amount * nodes for amount, nodes in free.items()) if kind == FREE else max(free, default=0)

    def _parse(self, key: str) -> Derived | None:
        """A node's own label that only looks like a derived one is lifted as any other."""
        return None if key in self._having and self._settings.thresholds.covers(key) else Derived.parse(key)

    def best(self, key: str, incumbent: str | None) -> ValueCount:
        """Returns the commonest value. In a tie `incumbent` wins."""
        if key in self._settings.combinations or self._parse(key):
            return self.count_of(key, TRUE)
        value = self._lifted.best(key, incumbent).value
        if incumbent is None and value not in self._having.get(key, (value,)):
            value = min(self._having[key])  # only nodes that do not count have the label
        return self.count_of(key, value)

    def count_of(self, key: str, value: str) -> ValueCount:
        derived = self._parse(key)
        if derived and derived.kind in (FREE, FITS):
            return self._count_free(derived)
        if derived:
            return self._count_derived(derived)
        if key in self._settings.combinations:
            return self._count_available(TRUE, self._nodes_with(key, TRUE), 1)
        if self._settings.thresholds.covers(key) and not self._settings.thresholds.share(key):
            return self._count_available(value, self._nodes_with(key, value), 1)
        return self._lifted.count_of(key, value)

    def _nodes_with(self, key: str, value: str) -> int:
        return self._having.get(key, {}).get(value, 0)

    def _count_derived(self, derived: Derived) -> ValueCount:
        if derived.subject not in self._subjects:
            return ValueCount(TRUE, 0, len(self), derived.step, "no node has it, or no flag asks for it any more")
        key, value = self._subjects[derived.subject]
        if not (self._settings.is_listed(key) if derived.kind == HAS else self._settings.is_counted(key)):
            return ValueCount(TRUE, 0, len(self), derived.step, "no flag asks for it any more")
        if derived.kind == HAS:
            return dataclasses.replace(self.count_of(key, value), value=TRUE)
        return self._count_available(TRUE, self._nodes_with(key, value), derived.step)

    def _count_available(self, value: str, nodes: int, least: int) -> ValueCount:
        count = ValueCount(value, (nodes & self._available).bit_count(), len(self), least)
        others = [
            f"{(nodes & each).bit_count()} {why}" for why, each in sorted(self._unavailable.items()) if nodes & each
        ]
        return dataclasses.replace(count, wording=f"{count}; not counted: {', '.join(others)}") if others else count

    def _count_free(self, derived: Derived) -> ValueCount:
        if derived.subject not in self._free:
            return ValueCount(TRUE, 0, len(self), derived.step, "no --count-free asks for it any more")
        if not self.claims_known:
            return ValueCount(TRUE, 0, len(self), derived.step, "the pods cannot be read", known=False)
        amount, where = self._amount(derived.kind, derived.subject), " on one node" * (derived.kind == FITS)
        return ValueCount(TRUE, amount, len(self), derived.step, f"{amount} free{where}; it needs {derived.step}")

    def nodes_by_label(self, labels: Iterable[tuple[str, str]]) -> dict[str, int]:
        """Returns the available nodes behind each of a ManagedCluster's labels."""
        found = {}
        for key, value in labels:
            derived = self._parse(key)
            if derived and derived.kind in (FREE, FITS):
                nodes = self._equipped.get(derived.subject, 0)
            else:
                nodes = self._nodes_with(*self._subjects.get(derived.subject, ("", "")) if derived else (key, value))
            found[key] = nodes & self._available
        return found
