"""Counts a set of nodes for each kind of label: lifted, listed, combined, counted and free. It does no I/O.

A set of nodes is the bits of a number, so that to ask which of them can take a pod is one operation.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator

from nfd_agent import limits
from nfd_agent.aggregate.free_resources import Claims, FreeCounts
from nfd_agent.aggregate.label_counts import LabelCounts, ValueCount
from nfd_agent.aggregate.nodes import Node
from nfd_agent.aggregate.settings import Settings
from nfd_agent.aggregate.settling import Settling, least
from nfd_agent.aggregate.thresholds import needed
from nfd_agent.api.derived_labels import AT_LEAST, FITS, FREE, HAS, TRUE, USED_BY, Derived, steps_up_to, subject_of

_UNSETTLED = "back for less than --removal-delay"


class Census:
    """Answers the planner's questions about some nodes. No answer and no update visits every node.

    `count_of` says whether a label may stay. `best` says whether one may be set, and goes by settled nodes alone.
    """

    def __init__(self, settings: Settings, claims: Claims) -> None:
        self._settings, self._claims = settings, claims
        self.claims_known = True
        self.vendors: Counter[str] = Counter()
        self._nodes: dict[str, Node] = {}
        self._places: dict[str, int] = {}
        self._vacant: list[int] = []
        self._settling = Settling(settings.settle_seconds)
        self._lifted = LabelCounts(settings.thresholds)
        """The labels of settled nodes. A node that has just left is still in it, with none."""
        self._having: dict[str, dict[str, int]] = {}
        """The nodes that have each label, by its key and its value."""
        self._available = 0
        self._just_back = 0
        """Those of the available nodes that have not settled."""
        self._unavailable: dict[str, int] = {}
        """The nodes that are not available, by the reason."""
        self._kept_until: dict[str, float] = {}
        """The nodes that are cut off, and count for a limited time."""
        self._itemized: set[str] = set()
        """The keys whose values are listed or counted."""
        self._subjects: dict[str, tuple[str, str]] = {}
        self._equipped = dict.fromkeys(settings.resources, 0)
        """The nodes that have any of each resource."""
        self._free, self._settled_free = FreeCounts(settings.resources), FreeCounts(settings.resources)
        self._used: dict[str, int] = {}
        """The nodes behind each subject of a `used-by` label."""
        self._users_on: dict[str, tuple[str, ...]] = {}

    def __len__(self) -> int:
        return len(self._nodes)

    def put(self, name: str, node: Node | None, time: float, *, returns: bool = False) -> None:
        """Sets a node, or with None removes it. `time` is the time of day. `returns` says that it is not a new node."""
        earlier = self._nodes.pop(name, None)
        if not (earlier or node):
            if not self._settling.of(name, time):
                self._lifted.put(name, None)
            return
        if not earlier:
            self._places[name] = self._vacant.pop() if self._vacant else len(self._places)
        bit = 1 << self._places[name]
        self._note_change(name, earlier, node, time, returns=returns)
        for key, value in (earlier.labels.items() if earlier else set()) ^ (node.labels.items() if node else set()):
            self._toggle(key, value, bit)
        self.vendors -= Counter(earlier.vendors if earlier else ())
        self._available &= ~bit
        self._just_back &= ~bit
        self._unavailable = {why: nodes & ~bit for why, nodes in self._unavailable.items()}
        self._kept_until.pop(name, None)
        for resource, nodes in self._equipped.items():
            self._equipped[resource] = nodes | bit if node and resource in node.allocatable else nodes & ~bit
        if node:
            self._nodes[name] = node
            self._add(name, node, bit, time)
        self.recount_free(name)
        if not node:
            self._lifted.put(name, {} if self._settling.of(name, time) else None)
            self._vacant.append(self._places.pop(name))

    def _note_change(self, name: str, earlier: Node | None, node: Node | None, time: float, *, returns: bool) -> None:
        unsettled = self._settling.of(name, time)
        if not node or (not earlier and (returns or unsettled)):
            self._settling.note(name, time, {}, absent=True)
        elif not earlier:
            if (back_at := node.availability.back_at) is not None:  # it may have flapped before we watched
                self._settling.note(name, min(back_at, time), {}, unavailable=True)
        elif time < node.availability.until and not self._available >> self._places[name] & 1:
            self._settling.note(name, time, {}, unavailable=True)
        elif least(node.allocatable, earlier.allocatable) != node.allocatable:
            self._settling.note(name, time, earlier.allocatable)

    def _add(self, name: str, node: Node, bit: int, time: float) -> None:
        self.vendors.update(node.vendors)
        (until, why_not, _), thresholds = node.availability, self._settings.thresholds
        unsettled = self._settling.of(name, time)
        if counts := time < until:
            self._available |= bit
            if until < math.inf:
                self._kept_until[name] = until
            if unsettled and unsettled.was_unavailable:
                self._just_back, counts = self._just_back | bit, False
        else:
            self._unavailable[why_not] = self._unavailable.get(why_not, 0) | bit
        labels = {} if unsettled and unsettled.was_absent else node.labels
        lifted = [key for key in labels if thresholds.covers(key) and (counts or thresholds.share(key))]
        self._lifted.put(name, labels if len(lifted) == len(labels) else {key: labels[key] for key in lifted})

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
        if name not in self._places or not self._settings.resources:
            return
        node, bit, unsettled = self._nodes.get(name), 1 << self._places[name], self._settling.nodes.get(name)
        allocatable = node.allocatable if node and self._available & bit else {}
        self._free.put(name, free := self._claims.free(name, allocatable))
        settled = self._claims.free(name, least(allocatable, unsettled.allocatable)) if unsettled else free
        self._settled_free.put(name, settled)
        users = self._claims.users(name) if node else ()
        for subject in set(self._users_on.pop(name, ())) ^ set(users):
            self._used[subject] = self._used.get(subject, 0) ^ bit
            if not self._used[subject]:
                del self._used[subject]
        if users:
            self._users_on[name] = users

    def expire(self, time: float) -> float:
        """Recounts the nodes that have settled, or have been cut off for too long. Returns when the next one is due."""
        for name in [name for name, until in self._deadlines() if until <= time]:
            self.put(name, self._nodes.get(name), time)
        return min((until for _, until in self._deadlines()), default=math.inf)

    def _deadlines(self) -> Iterator[tuple[str, float]]:
        yield from self._kept_until.items()
        yield from ((name, each.until) for name, each in self._settling.nodes.items())

    def all_keys(self) -> list[str]:
        """Returns the keys that could be lifted, with too few nodes or not."""
        return [*filter(self._settings.thresholds.covers, self._having), *self._settings.combinations]

    def common_keys(self) -> list[str]:
        """Returns the keys that have enough nodes."""
        candidates = [*self._settings.combinations, *(each.key for each in self._derived())]
        return [*self._lifted.common_keys(), *(key for key in candidates if self.best(key, None).enough)]

    def _derived(self) -> Iterator[Derived]:
        for key in self._itemized:
            for value, nodes in self._having[key].items() if not self.has_too_many_values(key) else ():
                subject = subject_of(key, value)
                if self._settings.is_listed(key):
                    yield Derived(HAS, 1, subject)
                if self._settings.is_counted(key):
                    count = (nodes & self._available).bit_count()
                    yield from (Derived(AT_LEAST, step, subject) for step in steps_up_to(count))
        if self.claims_known:
            yield from (Derived(USED_BY, 1, subject) for subject in self._used)
            for kind, resource in itertools.product((FREE, FITS), self._settings.resources):
                yield from (Derived(kind, step, resource) for step in steps_up_to(self._free.amount(kind, resource)))

    def has_too_many_values(self, key: str) -> bool:
        return key in self._itemized and len(self._having[key]) > limits.LISTED_VALUES

    def keys_with_too_many_values(self) -> list[str]:
        return sorted(filter(self.has_too_many_values, self._itemized))

    def _parse(self, key: str) -> Derived | None:
        """A node's own label that only looks like a derived one is lifted as any other."""
        return None if key in self._having and self._settings.thresholds.covers(key) else Derived.parse(key)

    def best(self, key: str, incumbent: str | None) -> ValueCount:
        """Returns the commonest value among the settled nodes. In a tie `incumbent` wins."""
        if key in self._settings.combinations or self._parse(key):
            return self.count_of(key, TRUE, settled=True)
        value = self._lifted.best(key, incumbent).value
        if incumbent is None and value not in self._having.get(key, (value,)):
            value = min(self._having[key])  # only nodes that do not count have the label
        return self.count_of(key, value, settled=True)

    def count_of(self, key: str, value: str, *, settled: bool = False) -> ValueCount:
        derived, thresholds = self._parse(key), self._settings.thresholds
        if derived and derived.kind in (FREE, FITS, USED_BY):
            return self._count_resource(derived, settled)
        if derived:
            return self._count_derived(derived, settled)
        if key in self._settings.combinations:
            return self._count_available(TRUE, self._nodes_with(key, TRUE), 1, settled)
        if not thresholds.covers(key):
            return self._lifted.count_of(key, value)
        nodes = self._nodes_with(key, value)
        if not (share := thresholds.share(key)):
            return self._count_available(value, nodes, 1, settled)
        present = ValueCount(value, nodes.bit_count(), len(self), needed(share, len(self)))
        if not (settled and present.enough) or (count := self._lifted.count_of(key, value)) == present:
            return present
        return dataclasses.replace(count, wording=f"{count}, until nodes have been gone or back for --removal-delay")

    def _nodes_with(self, key: str, value: str) -> int:
        return self._having.get(key, {}).get(value, 0)

    def _count_derived(self, derived: Derived, settled: bool) -> ValueCount:
        if derived.subject not in self._subjects:
            return ValueCount(TRUE, 0, len(self), derived.step, "no node has it, or no flag asks for it any more")
        key, value = self._subjects[derived.subject]
        if not (self._settings.is_listed(key) if derived.kind == HAS else self._settings.is_counted(key)):
            return ValueCount(TRUE, 0, len(self), derived.step, "no flag asks for it any more")
        if derived.kind == HAS:
            return dataclasses.replace(self.count_of(key, value, settled=settled), value=TRUE)
        return self._count_available(TRUE, self._nodes_with(key, value), derived.step, settled)

    def _count_available(self, value: str, nodes: int, fewest: int, settled: bool) -> ValueCount:
        waiting = self._just_back if settled else 0
        count = ValueCount(value, (nodes & self._available & ~waiting).bit_count(), len(self), fewest)
        left_out = [*sorted(self._unavailable.items()), (_UNSETTLED, waiting)]
        others = [f"{(nodes & each).bit_count()} {why}" for why, each in left_out if nodes & each]
        return dataclasses.replace(count, wording=f"{count}; not counted: {', '.join(others)}") if others else count

    def _count_resource(self, derived: Derived, settled: bool) -> ValueCount:
        if not (self._settings.resources if derived.kind == USED_BY else derived.subject in self._settings.resources):
            return ValueCount(TRUE, 0, len(self), derived.step, "no --count-free asks for it any more")
        if not self.claims_known:
            return ValueCount(TRUE, 0, len(self), derived.step, "the pods cannot be read", known=False)
        if derived.kind == USED_BY:
            return self._count_available(TRUE, self._used.get(derived.subject, 0), 1, settled)
        amount = (self._settled_free if settled else self._free).amount(derived.kind, derived.subject)
        where = " on one node" * (derived.kind == FITS)
        return ValueCount(TRUE, amount, len(self), derived.step, f"{amount} free{where}; it needs {derived.step}")

    def nodes_by_label(self, labels: Iterable[tuple[str, str]]) -> dict[str, int]:
        """Returns the available nodes behind each of a ManagedCluster's labels."""
        found = {}
        for key, value in labels:
            derived = self._parse(key)
            if derived and derived.kind in (FREE, FITS):
                nodes = self._equipped.get(derived.subject, 0)
            elif derived and derived.kind == USED_BY:
                nodes = self._used.get(derived.subject, 0)
            else:
                nodes = self._nodes_with(*self._subjects.get(derived.subject, ("", "")) if derived else (key, value))
            found[key] = nodes & self._available
        return found
