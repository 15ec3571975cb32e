"""Decides which of a resource's two mirrors run on this hub: the whole one, and the narrowed one. Pure.

A narrowed mirror runs only while nobody in the pool needs the whole. When that changes, the one that has been serving
goes on until the other is live.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Interest:
    """Who reads one resource, and the state of its mirrors."""

    unfiltered: bool = False
    """A client of this hub reads all of it, without the `servicetopology` filter."""
    filtered: bool = False
    selective: bool = False
    """A client of this hub reads a part of it."""
    leading: bool = False
    pool_wants_whole: bool = False
    pool_wants_narrowed: bool = False
    can_narrow: bool = False
    whole_filled: bool = False
    whole_live: bool = False
    narrowed_filled: bool = False
    narrowed_live: bool = False


@dataclass(frozen=True, slots=True)
class Plan:
    """The mirrors that are to run."""

    runs_whole: bool = False
    runs_narrowed: bool = False
    wants_whole: bool = False
    """Whether this hub asks the pool for the whole. Reading what another member has asked for does not count."""
    prefers_narrowed: bool = False


def plan(facts: Interest) -> Plan:
    wants_whole = facts.unfiltered or (facts.filtered and not facts.can_narrow)
    prefers_narrowed = facts.can_narrow and not (wants_whole or facts.pool_wants_whole)
    has_filtered = facts.filtered or (facts.leading and facts.pool_wants_narrowed)
    if prefers_narrowed:
        hands_over = has_filtered and facts.whole_filled and not facts.narrowed_live
        return Plan(hands_over, has_filtered, wants_whole, prefers_narrowed)
    runs_whole = wants_whole or (facts.pool_wants_whole and (facts.leading or facts.filtered or facts.selective))
    hands_over = has_filtered and runs_whole and facts.narrowed_filled and not facts.whole_live
    return Plan(runs_whole, hands_over, wants_whole, prefers_narrowed)
