"""Decides what a coordinator does about its etcd member: found a cluster, join one, change it, or start again. No I/O.

etcd keeps one cluster consistent. Three rules keep a pool from ever having two that answer:

1. Only the roster's first pod founds a cluster, and only when every pod of the roster has said that it has no member.
2. A pod without its data never starts as the member that it was. It joins as a new one, which needs a quorum.
3. A pod admits only those in its own file of the roster, which it would still have after a restart and a wipe. So among
   the pods that a founder asks, one knows of each member that the founder does not.

So discarding a member is always safe. A mistake in any other rule here costs only time.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass

import msgspec

from poolapi.etcd_roster import Roster, RosterEntry, host_of

LONGEST_DOWN = 360.0
"""How long etcd may stay down before its data is given up. kubelet waits up to 300 s to start a container again."""


class Member(msgspec.Struct, frozen=True):
    """One member in etcd's list."""

    id: int
    peer_url: str
    learner: bool = False

    @property
    def host(self) -> str:
        return host_of(self.peer_url)


class MemberState(msgspec.Struct, frozen=True):
    """What a coordinator says of its own etcd."""

    pod: str
    cluster: str = ""
    """The cluster that it has a member of. Empty if it has none, and no etcd is running."""
    members: tuple[Member, ...] = ()
    """The cluster's members, as far as it knows."""
    started: bool = False
    """Whether its etcd runs, and can no longer start without its data."""
    serving: bool = False
    """Whether a quorum has just answered it. `members` is then current."""

    @property
    def voters(self) -> list[Member]:
        return [each for each in self.members if not each.learner]


class Action(enum.Enum):
    """The next step for one coordinator."""

    READY = enum.auto()
    WAIT = enum.auto()
    FOUND = enum.auto()
    JOIN = enum.auto()
    PROMOTE = enum.auto()
    REMOVE = enum.auto()
    DISCARD = enum.auto()


@dataclass(frozen=True, slots=True)
class Step:
    """An action, with a sentence that says why."""

    action: Action
    reason: str
    through: tuple[RosterEntry, ...] = ()
    """The pods to ask, for JOIN."""
    member: Member | None = None
    """The member to PROMOTE or REMOVE."""


def decide(roster: Roster, own: MemberState, others: Mapping[RosterEntry, MemberState | None], down: float) -> Step:
    """`others` has each other pod of the roster, with its answer if it gave one. etcd has been `down` for so long."""
    entry = roster.entry(own.pod)
    if entry is None:
        return Step(Action.DISCARD if own.cluster else Action.WAIT, "the manager no longer lists this pod")
    if not own.cluster:
        return _without_a_member(roster, entry, others)
    serving = [each for each in others.values() if each and each.serving]
    if any(each.cluster != own.cluster or entry.host not in (it.host for it in each.members) for each in serving):
        return Step(Action.DISCARD, "its etcd is no longer a member of the pool's")
    if down > LONGEST_DOWN:
        return Step(Action.DISCARD, f"its etcd has not run for {LONGEST_DOWN:.0f}s")
    answers = {entry.host: own} | {each.host: state for each, state in others.items() if state}
    if own.serving:
        return _tidy(roster, entry, own, answers)
    if serving:
        is_spare = own.started and entry.host not in (each.host for each in serving[0].voters)
        if is_spare and not _lacks_a_voter(roster, serving[0], answers):
            return Step(Action.READY, "its etcd has no vote, since the pool needs no more")
        return Step(Action.WAIT, "its etcd is catching up" if own.started else "its etcd is not running")
    left = [each for each in own.voters if each.host in answers and answers[each.host].cluster == own.cluster]
    if own.members and all(others.values()) and 2 * len(left) <= len(own.voters):
        return Step(Action.DISCARD, "half of etcd's members have lost their data, so it can have no quorum again")
    return Step(Action.WAIT, f"etcd has no quorum{_naming_the_silent(others)}")


def _without_a_member(roster: Roster, entry: RosterEntry, others: Mapping[RosterEntry, MemberState | None]) -> Step:
    if entry not in roster.wanted:
        return Step(Action.WAIT, "this pod is being deleted")
    if serving := [each for each, state in others.items() if state and state.serving]:
        return Step(Action.JOIN, "the pool has an etcd", through=tuple(serving))
    if not all(state and not state.cluster for state in others.values()):
        return Step(Action.WAIT, f"another pod may have an etcd, which has no quorum{_naming_the_silent(others)}")
    if entry is roster.entries[0]:
        return Step(Action.FOUND, "no pod of the pool has an etcd")
    return Step(Action.WAIT, f"{roster.entries[0].url} is to start etcd")


def _tidy(roster: Roster, entry: RosterEntry, own: MemberState, answers: Mapping[str, MemberState]) -> Step:
    """Brings the members of a cluster that has a quorum in line with the roster, one change at a time."""
    wanted = [each.host for each in roster.wanted]
    has_applicant = any(not answers[host].cluster for host in wanted if host in answers)
    for each in own.members:
        answer = answers.get(each.host)
        if each.host not in (*wanted, entry.host):
            return Step(Action.REMOVE, f"the pod on {each.host} is gone, or has been replaced", member=each)
        if each.learner and not answer and has_applicant:  # etcd takes one learner at a time
            return Step(Action.REMOVE, f"the learner on {each.host} is silent", member=each)
        is_fit = answer and answer.started and answer.cluster == own.cluster
        if each.learner and is_fit and _lacks_a_voter(roster, own, answers):
            return Step(Action.PROMOTE, f"giving a vote to the member on {each.host}", member=each)
    last = max(own.voters, key=lambda each: [*wanted, each.host].index(each.host), default=None)
    if last and last.host == entry.host and len(own.voters) > roster.voters:
        return Step(Action.REMOVE, "the pool needs fewer voters", member=last)
    return Step(Action.READY, f"etcd has a quorum of its {len(own.voters)} voters")


def _lacks_a_voter(roster: Roster, serving: MemberState, answers: Mapping[str, MemberState]) -> bool:
    """Two voters fail when either does, so a lone voter is given a second only when a third is at hand."""
    wanted = {each.host for each in roster.wanted}
    voters = sum(each.host in wanted for each in serving.voters)
    return voters < roster.voters and (voters != 1 or len(wanted & answers.keys()) > 2)


def _naming_the_silent(others: Mapping[RosterEntry, MemberState | None]) -> str:
    silent = [each.host for each, state in others.items() if not state]
    return f"; no answer from {', '.join(silent)}" if silent else ""
