"""Single steps of the election. tests/robustness/test_simulation.py runs it under faults."""

from poolapi.protocol import Fence, Leader
from yurthub.pool.election import Action, Election, LeaseFacts, LinkFacts

DEADLINE = 10
HEALTHY, DOWN = LinkFacts(healthy=True), LinkFacts(healthy=False, failed_at=0)
OWN = LeaseFacts(Leader("a", 1), store="store")


def election_of_a(*, leading=False, candidate=True):
    election = Election("a", candidate=candidate, renew_deadline=DEADLINE)
    if leading:
        election.granted(Fence("store", 1), 0)
    return election


def test_only_a_candidate_that_reaches_the_cloud_competes():
    cases = [(True, HEALTHY), (True, DOWN), (False, HEALTHY)]
    actions = [election_of_a(candidate=candidate).step(0, LeaseFacts(None), link).action for candidate, link in cases]
    assert actions == [Action.ACQUIRE, Action.NOTHING, Action.NOTHING]


def test_a_lease_from_before_a_restart_is_given_up_once_only():
    election = election_of_a()
    assert (election.step(0, OWN, HEALTHY).action, election.leads(0)) == (Action.RELEASE, False)
    election.ended()
    assert election.step(1, OWN, HEALTHY).action is Action.NOTHING


def test_a_hub_that_returns_to_a_store_gives_up_the_lease_that_it_left_there():
    election = election_of_a(leading=True)
    election.step(1, LeaseFacts(None, store="standby"), HEALTHY)
    election.granted(Fence("standby", 7), 1)
    assert (election.step(2, OWN, HEALTHY).action, election.fence) == (Action.RELEASE, Fence("store", 1))


def test_a_hub_with_no_mirror_waits_for_the_others_to_find_a_new_coordinator():
    election, new = (
        Election("a", candidate=True, renew_deadline=DEADLINE, gather=2),
        LeaseFacts(None, store="new", empty_handed=True),
    )
    assert [election.step(now, new, HEALTHY).action for now in (100, 101, 102)] == [
        Action.NOTHING,
        Action.NOTHING,
        Action.ACQUIRE,
    ]


def test_a_term_ends_by_the_hubs_own_clock():
    election = election_of_a(leading=True)
    assert (election.leads(DEADLINE - 0.1), election.leads(DEADLINE)) == (True, False)
    assert election.step(DEADLINE, OWN, HEALTHY).action is Action.RELEASE


def test_a_leader_without_the_cloud_steps_down_at_the_deadline_even_with_no_successor():
    election = election_of_a(leading=True)
    assert election.step(1, OWN, DOWN).action is Action.RENEW
    election.granted(Fence("store", 1), 9)
    step = election.step(1 + DEADLINE, OWN, DOWN)
    assert (step.action, election.leads(1 + DEADLINE), "cannot reach the cloud" in step.reason) == (
        Action.RELEASE,
        False,
        True,
    )


def test_a_leader_hands_over_once_its_link_has_failed_after_anothers_worked():
    election, offered = (
        election_of_a(leading=True),
        LeaseFacts(OWN.leader, leader_offline=True, has_successor=True, store="store"),
    )
    step = election.step(1, offered, DOWN)
    assert (step.action, step.check_link) == (Action.RENEW, True)
    assert election.step(2, offered, LinkFacts(healthy=False, failed_at=2)).action is Action.RELEASE


def test_a_follower_offers_only_a_link_that_it_has_just_tried_and_that_has_been_steady():
    election, offline = election_of_a(), LeaseFacts(Leader("b", 1), leader_offline=True)
    assert election.step(20, offline, LinkFacts(True, confirmed_at=19)).check_link
    assert election.step(21, offline, LinkFacts(True, confirmed_at=21, failed_at=15)).action is Action.NOTHING
    assert election.step(21, offline, LinkFacts(True, confirmed_at=21)).action is Action.OFFER


def test_a_hub_that_would_have_to_list_lets_the_others_go_first():
    election, rebuilt = election_of_a(), LeaseFacts(None, store="rebuilt", must_list=True)
    assert [election.step(now, rebuilt, HEALTHY).action for now in (100, 104, 105)] == [
        Action.NOTHING,
        Action.NOTHING,
        Action.ACQUIRE,
    ]
