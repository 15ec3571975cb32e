"""The rules that the simulation in tests/robustness reaches seldom or never."""

import itertools

from coordinator.server.leases.membership import LONGEST_DOWN, Action, Member, MemberState, decide
from poolapi.etcd_roster import Roster, RosterEntry

A, B, C = ENTRIES = tuple(RosterEntry(pod, f"https://10.0.0.{number}:1") for number, pod in enumerate("abc", 1))
ROSTER = Roster(1, 3, ENTRIES)


def members(voters, learners=()):
    return tuple(Member(ord(each.pod), f"https://{each.host}:2", each in learners) for each in (*voters, *learners))


def test_only_the_first_pod_founds_a_cluster_and_only_when_all_have_said_that_they_have_none():
    kinds = ("silent", "", "old")
    founders = [
        (own, answers)
        for own in ENTRIES
        for answers in itertools.product(kinds, repeat=2)
        for others in [zip((each for each in ENTRIES if each is not own), answers, strict=True)]
        for states in [{each: None if kind == "silent" else MemberState(each.pod, kind) for each, kind in others}]
        if decide(ROSTER, MemberState(own.pod), states, 0).action is Action.FOUND
    ]
    assert founders == [(A, ("", ""))]


def test_a_pod_that_is_no_longer_listed_gives_up_its_member():
    own = MemberState("deleted", "x", members([A]), started=True, serving=True)
    assert decide(ROSTER, own, dict.fromkeys(ENTRIES), 0).action is Action.DISCARD


def test_a_member_whose_etcd_cannot_start_is_given_up_only_after_kubelets_longest_pause():
    own, others = MemberState("a", "x"), dict.fromkeys([B, C])
    assert [decide(ROSTER, own, others, down).action for down in (300, LONGEST_DOWN + 1)] == [
        Action.WAIT,
        Action.DISCARD,
    ]


def test_a_lone_voter_is_given_a_second_only_when_a_third_answers():
    listed = members([A], [B])
    own, learner = MemberState("a", "x", listed, True, True), MemberState("b", "x", listed, True)
    assert decide(ROSTER, own, {B: learner, C: None}, 0).action is Action.READY
    assert decide(ROSTER, own, {B: learner, C: MemberState("c")}, 0).action is Action.PROMOTE


def test_a_silent_learner_makes_way_for_a_pod_that_is_waiting():
    own = MemberState("a", "x", members([A], [B]), True, True)
    assert decide(ROSTER, own, {B: None, C: None}, 0).action is Action.READY
    assert decide(ROSTER, own, {B: None, C: MemberState("c")}, 0).member.host == B.host


def test_an_evicted_pod_keeps_its_vote_until_another_can_have_it():
    evicted, own = RosterEntry(C.pod, C.url, leaving=True), MemberState("a", "x", members(ENTRIES), True, True)
    assert decide(Roster(2, 3, (A, B, evicted)), own, {B: None, evicted: None}, 0).action is Action.READY
    spare = RosterEntry("d", "https://[fd00::4]:1")
    step = decide(Roster(3, 3, (A, B, evicted, spare)), own, dict.fromkeys([B, evicted, spare]), 0)
    assert (step.action, step.member.host, spare.host) == (Action.REMOVE, C.host, "fd00::4")
