"""Decides which labels the ManagedCluster should carry. The caller passes in the time, and there is no I/O."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from nfd_agent import limits
from nfd_agent.aggregate.census import Census
from nfd_agent.aggregate.label_counts import ValueCount
from nfd_agent.api.derived_labels import SAME_NODE, Derived

State = Literal["lifted", "held", "below-threshold", "foreign", "contested", "over-limit"]
_LONGEST_BACKOFF = 24 * 3600.0
_SHORTEST_MEMORY = 15 * 60.0  # several rounds of Clusternet's agent


@dataclass(frozen=True, slots=True)
class LabelDecision:
    """Says what happens to one label, and why."""

    state: State
    count: ValueCount
    note: str = ""

    @property
    def reason(self) -> str:
        return f"{self.count}; {self.note}" if self.note else str(self.count)


@dataclass(slots=True)
class Plan:
    """Holds the changes to make to the ManagedCluster's labels, and the decision for each label."""

    changes: dict[str, str | None] = field(default_factory=dict)
    """The labels to patch. A value of None removes the label."""
    owned: dict[str, str] = field(default_factory=dict)
    """The labels that the ownership record lists once the changes are made."""
    decisions: dict[str, LabelDecision] = field(default_factory=dict)
    due_at: float | None = None
    """The time at which a delay or a back-off ends, so that a new plan is needed even if nothing changes."""
    ends_held_value: bool = False
    """Whether the plan removes or replaces a value whose removal delay has passed."""

    def due_by(self, time: float) -> None:
        self.due_at = time if self.due_at is None else min(self.due_at, time)


@dataclass(slots=True)
class _Conflict:
    """Records that another writer undid one of our labels, and that we put it back."""

    restored_at: float
    backoff: float
    resume_at: float | None = None


class LabelPlanner:
    """Plans label changes, and remembers removal delays and conflicts with other writers from one plan to the next."""

    def __init__(self, removal_delay: float, backoff: float) -> None:
        self.removal_delay, self._backoff = removal_delay, backoff
        self._held_since: dict[str, tuple[str, float]] = {}
        self._nodes_when_lifted: dict[str, int] = {}
        """How many nodes there were when each label last had enough of them."""
        self._replaced: dict[str, tuple[str, float]] = {}
        """The value that each label had before, and until when its return counts as flapping."""
        self._conflicts: dict[str, _Conflict] = {}
        self._written: dict[str, str] = {}
        """The labels that we last wrote. They tell us what was ours if a writer deletes the ownership record too."""
        self._undone: set[str] = set()

    def restart_delays(self) -> None:
        """Starts every removal delay again. Call it after a gap in watching, when a label may have come back unseen."""
        self._held_since.clear()

    def node_changed(self, counts: Census) -> None:
        """Ends the removal delay of each label that enough nodes have again.

        Call it at every change of a node, so that a label that comes back only between two plans also gets a new delay.
        """
        self._held_since = {key: held for key, held in self._held_since.items() if not _stands(counts, key, held[0])}

    def plan(self, counts: Census, labels: Mapping[str, str], owned: Mapping[str, str], now: float) -> Plan:
        plan = Plan()
        held_since, self._held_since, self._undone = self._held_since, {}, set()
        # Each kind has a limit of its own, so that none crowds out another.
        used = Counter(map(_kind_of, owned))
        for key in sorted({*counts.common_keys(), *owned}, key=_lowest_step_first):
            present = labels.get(key)
            best = counts.best(key, owned.get(key, present))
            if present is not None and present == owned.get(key):
                self._review(plan, key, counts.count_of(key, present), best, held_since.get(key), now)
            elif not best.enough:
                plan.decisions[key] = LabelDecision("below-threshold", best)
            elif key in owned or (present is None and (key in self._written or self._backs_off(key, now))):
                self._restore(plan, key, best, present, now)
            elif present is not None:
                plan.decisions[key] = LabelDecision("foreign", best, f"another writer has set it to {present!r}")
            elif used[kind := _kind_of(key)] >= (limit := limits.DERIVED_LABELS if kind else limits.ENTRIES):
                plan.decisions[key] = LabelDecision(
                    "over-limit", best, f"the limit is {limit} {kind or 'plain'} labels"
                )
            else:
                used[kind] += 1
                _lift(plan, key, best, present)
        self._written = {key: value for key, value in self._written.items() if key in plan.owned}
        self._nodes_when_lifted = {
            key: each.count.nodes if each.state == "lifted" else self._nodes_when_lifted.get(key, 0)
            for key, each in plan.decisions.items()
        }
        self._replaced = {key: each for key, each in self._replaced.items() if now < each[1]}
        self._conflicts = {key: each for key, each in self._conflicts.items() if _lasts(each, now)}
        return plan

    def applied(self, plan: Plan, now: float) -> None:
        """Records that the latest plan is now on the ManagedCluster."""
        self._written = dict(plan.owned)
        for key in self._undone:
            earlier = self._conflicts.get(key)
            doubled = min(earlier.backoff * 2, max(_LONGEST_BACKOFF, self._backoff)) if earlier else self._backoff
            self._conflicts[key] = _Conflict(now, doubled)

    def _backs_off(self, key: str, now: float) -> bool:
        """Returns whether the label is being left to another writer for now.

        The back-off goes on while the nodes lack the label. Otherwise each rolling restart would make it flap.
        """
        conflict = self._conflicts.get(key)
        return bool(conflict and conflict.resume_at is not None and now < conflict.resume_at)

    def _review(
        self, plan: Plan, key: str, own: ValueCount, best: ValueCount, held: tuple[str, float] | None, now: float
    ) -> None:
        """Decides on a label of ours that still has the value that we wrote."""
        if own.enough and not _outvotes(best, own):
            _lift(plan, key, own, own.value)
            return
        if not own.known:
            plan.owned[key], plan.decisions[key] = own.value, LabelDecision("held", own, "it stays until they can")
            return
        # A majority that only comes of other nodes' leaving waits, since those may be back.
        outvoted = _outvotes(best, own) and 2 * best.having > self._nodes_when_lifted.get(key, 0)
        if outvoted and not own.enough and not self._swings_back(key, own.value, best.value, now):
            _lift(plan, key, best, own.value)
            return
        since = held[1] if held and held[0] == own.value else now
        self._held_since[key] = own.value, since  # also when it is due, since the write may fail
        if now < since + self.removal_delay:
            plan.owned[key] = own.value
            plan.decisions[key] = LabelDecision("held", own, "it stays until --removal-delay has passed")
            plan.due_by(since + self.removal_delay)
            return
        plan.ends_held_value = True
        if best.enough:
            _lift(plan, key, best, own.value)
        else:
            plan.changes[key], plan.decisions[key] = None, LabelDecision("below-threshold", best)

    def _swings_back(self, key: str, present: str, wanted: str, now: float) -> bool:
        """Returns whether the nodes want again the value that was only just replaced, as those that flap do."""
        replaced, until = self._replaced.get(key, (present, now))
        swings = replaced == wanted and now < until
        self._replaced[key] = wanted if swings else present, now + 2 * self.removal_delay
        return swings

    def _restore(self, plan: Plan, key: str, best: ValueCount, present: str | None, now: float) -> None:
        """Decides on a label of ours that another writer removed or changed.

        The first time may be a mistake, so the label is put back. A repeat suggests a controller, so we back off.
        """
        conflict = self._conflicts.get(key)
        if conflict and not _lasts(conflict, now):
            del self._conflicts[key]
        elif conflict and present != best.value:
            if conflict.resume_at is None:
                conflict.resume_at = now + conflict.backoff
            if now < conflict.resume_at:
                plan.owned[key] = best.value
                plan.decisions[key] = LabelDecision("contested", best, "another writer keeps undoing it")
                plan.due_by(conflict.resume_at)
                return
        if present != best.value:
            self._undone.add(key)
        _lift(plan, key, best, present, "another writer undid it, and it is put back" if key in self._undone else "")


def _outvotes(best: ValueCount, own: ValueCount) -> bool:
    """Only a majority counts: with a low threshold, one node's restart can put another value ahead."""
    return best.value != own.value and best.enough and 2 * best.having > best.nodes


def _stands(counts: Census, key: str, value: str) -> bool:
    own = counts.count_of(key, value)
    return own.enough and not _outvotes(counts.best(key, value), own)


def _kind_of(key: str) -> str:
    """Empty for a label that is lifted as the nodes have it."""
    if derived := Derived.parse(key):
        return derived.kind
    return "same-node" if key.startswith(SAME_NODE) else ""


def _lowest_step_first(key: str) -> tuple[int, str]:
    return derived.step if (derived := Derived.parse(key)) else 0, key


def _lift(plan: Plan, key: str, count: ValueCount, present: str | None, note: str = "") -> None:
    plan.owned[key], plan.decisions[key] = count.value, LabelDecision("lifted", count, note)
    if count.value != present:
        plan.changes[key] = count.value


def _lasts(conflict: _Conflict, now: float) -> bool:
    """Returns whether to remember the conflict. It is forgotten after a quiet period of at least its back-off."""
    since = conflict.restored_at if conflict.resume_at is None else conflict.resume_at
    return now < since + max(conflict.backoff, _SHORTEST_MEMORY)
