"""Decides, label by label, what the ManagedCluster should carry. Time is given to it, and it does no I/O."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from nfd_agent import limits
from nfd_agent.aggregate.tally import Support, Tally

State = Literal["lifted", "held", "below-threshold", "foreign", "contested", "over-limit"]
_LONGEST_BACKOFF = 24 * 3600.0
_SHORTEST_MEMORY = 15 * 60.0  # several rounds of Clusternet's agent


@dataclass(frozen=True, slots=True)
class Decision:
    state: State
    support: Support
    note: str = ""

    @property
    def reason(self) -> str:
        return f"{self.support}; {self.note}" if self.note else str(self.support)


@dataclass(slots=True)
class Plan:
    changes: dict[str, str | None] = field(default_factory=dict)
    """None removes a label."""
    owned: dict[str, str] = field(default_factory=dict)
    """The record, once the changes are made."""
    decisions: dict[str, Decision] = field(default_factory=dict)
    due_at: float | None = None
    """When the plan would differ with nothing else changed."""
    takes_away: bool = False
    """Whether a held value ends."""

    def due_by(self, time: float) -> None:
        self.due_at = time if self.due_at is None else min(self.due_at, time)


@dataclass(slots=True)
class _Dispute:
    """A label that another writer undid, and that we put back."""

    restored_at: float
    backoff: float
    resume_at: float | None = None


class Lifter:
    def __init__(self, removal_delay: float, backoff: float) -> None:
        self._removal_delay, self._backoff = removal_delay, backoff
        self._held_since: dict[str, tuple[str, float]] = {}
        self._disputes: dict[str, _Dispute] = {}
        self._written: dict[str, str] = {}
        """Outlasts a writer that takes our record away with the labels."""
        self._undone: set[str] = set()

    def restart_delays(self) -> None:
        """For when the nodes were out of sight: a label may have been back in the meantime."""
        self._held_since.clear()

    def notice(self, tally: Tally) -> None:
        """Call at each change of a node. A label that is back between two plans starts its delay afresh too."""
        self._held_since = {
            key: held for key, held in self._held_since.items() if not tally.support(key, held[0]).enough
        }

    def plan(self, tally: Tally, labels: Mapping[str, str], owned: Mapping[str, str], now: float) -> Plan:
        plan = Plan()
        held_since, self._held_since, self._undone = self._held_since, {}, set()
        room = limits.ENTRIES - len(owned)
        for key in sorted({*tally.common_keys(), *owned}):
            present = labels.get(key)
            best = tally.best(key, owned.get(key, present))
            if present is not None and present == owned.get(key):
                self._review(plan, key, tally.support(key, present), best, held_since.get(key), now)
            elif not best.enough:
                plan.decisions[key] = Decision("below-threshold", best)
            elif key in owned or (present is None and (key in self._written or self._backs_off(key, now))):
                self._restore(plan, key, best, present, now)
            elif present is not None:
                plan.decisions[key] = Decision("foreign", best, f"another writer has set it to {present!r}")
            elif (room := room - 1) < 0:
                plan.decisions[key] = Decision("over-limit", best, f"the limit is {limits.ENTRIES} labels")
            else:
                _lift(plan, key, best, present)
        self._written = {key: value for key, value in self._written.items() if key in plan.owned}
        self._disputes = {key: each for key, each in self._disputes.items() if _lasts(each, now)}
        return plan

    def applied(self, plan: Plan, now: float) -> None:
        """Call once the last plan is on the ManagedCluster."""
        self._written = dict(plan.owned)
        for key in self._undone:
            earlier = self._disputes.get(key)
            doubled = min(earlier.backoff * 2, max(_LONGEST_BACKOFF, self._backoff)) if earlier else self._backoff
            self._disputes[key] = _Dispute(now, doubled)

    def _backs_off(self, key: str, now: float) -> bool:
        """It goes on while the nodes are without the label, or each rolling restart would make it flap."""
        dispute = self._disputes.get(key)
        return bool(dispute and dispute.resume_at is not None and now < dispute.resume_at)

    def _review(
        self, plan: Plan, key: str, own: Support, best: Support, held: tuple[str, float] | None, now: float
    ) -> None:
        """A label of ours that stands as we left it."""
        # Under a low threshold a runner-up leads whenever the leader's node restarts. A majority is no such accident.
        if best.enough and 2 * best.having > best.nodes:
            _lift(plan, key, best, own.value)
            return
        if own.enough:
            _lift(plan, key, own, own.value)
            return
        since = held[1] if held and held[0] == own.value else now
        self._held_since[key] = own.value, since  # also when it is due, since the write may fail
        if now < since + self._removal_delay:
            plan.owned[key] = own.value
            plan.decisions[key] = Decision("held", own, "it stays until --removal-delay has passed")
            plan.due_by(since + self._removal_delay)
            return
        plan.takes_away = True
        if best.enough:
            _lift(plan, key, best, own.value)
        else:
            plan.changes[key], plan.decisions[key] = None, Decision("below-threshold", best)

    def _restore(self, plan: Plan, key: str, best: Support, present: str | None, now: float) -> None:
        """A label of ours that another writer removed or changed. Once may be a slip; twice is a program."""
        dispute = self._disputes.get(key)
        if dispute and not _lasts(dispute, now):
            del self._disputes[key]
        elif dispute and present != best.value:
            if dispute.resume_at is None:
                dispute.resume_at = now + dispute.backoff
            if now < dispute.resume_at:
                plan.owned[key] = best.value
                plan.decisions[key] = Decision("contested", best, "another writer keeps undoing it")
                plan.due_by(dispute.resume_at)
                return
        if present != best.value:
            self._undone.add(key)
        _lift(plan, key, best, present, "another writer undid it, and it is put back" if key in self._undone else "")


def _lift(plan: Plan, key: str, support: Support, present: str | None, note: str = "") -> None:
    plan.owned[key], plan.decisions[key] = support.value, Decision("lifted", support, note)
    if support.value != present:
        plan.changes[key] = support.value


def _lasts(dispute: _Dispute, now: float) -> bool:
    """It is forgotten once nothing has come of it for as long as its backoff."""
    since = dispute.restored_at if dispute.resume_at is None else dispute.resume_at
    return now < since + max(dispute.backoff, _SHORTEST_MEMORY)
