"""The election on virtual time, against a model of the coordinator's lease."""

import random

import pytest

from coordinator.protocol import Fence, Leader
from yurthub.election import Action, Election

LEASE, DEADLINE = 15, 10


class Lease:
    def __init__(self):
        self.holder, self.ends, self.count = None, 0, 0

    def leader(self, now):
        return self.holder if now < self.ends else None

    def call(self, now, node, action, fence):
        held = self.leader(now)
        if action is Action.ACQUIRE and not held:
            self.count += 1
            self.holder = Leader(node, self.count)
        elif action is Action.ACQUIRE or held != Leader(node, fence.lease):
            return None
        self.ends = 0 if action is Action.RELEASE else now + LEASE
        return Fence("store", self.holder.lease) if self.ends else None


def hub(node, lease, world, rng):
    """Yields at each moment when time may pass: a pause, a slow request or a slow reply."""
    election = world["elections"][node]
    while True:
        yield
        asked_at = world["now"]
        action = election.step(
            asked_at, lease.leader(asked_at), cloud_healthy=world["calm"] or rng.random() < 0.9
        ).action
        if action is Action.NOTHING:
            continue
        yield
        fence = lease.call(world["now"], node, action, election.fence)
        yield
        if world["calm"] or rng.random() < 0.8:  # or the reply is lost
            election.granted(fence, asked_at) if fence else election.ended()


@pytest.mark.parametrize("seed", range(50))
def test_two_hubs_never_lead_at_once_and_one_leads_when_the_faults_end(seed):
    rng, lease = random.Random(seed), Lease()
    elections = {node: Election(node, candidate=node != "c", renew_deadline=DEADLINE) for node in "abc"}
    world = {"now": 0.0, "calm": False, "elections": elections}
    hubs = [hub(node, lease, world, rng) for node in elections]
    for turn in range(1500):
        world["calm"] = turn > 1200
        world["now"] += 0.2 if world["calm"] else rng.choice([0, 0.1, 0.1, 0.5, 0.5, 2, 12])
        next(hubs[turn % 3] if world["calm"] else rng.choice(hubs))
        leading = [node for node, election in elections.items() if election.leads(world["now"])]
        assert leading in ([], ["a"], ["b"])
    assert leading
    assert lease.count > 5


def test_a_lease_from_before_a_restart_is_reclaimed_once_only():
    election, own = Election("a", candidate=True, renew_deadline=DEADLINE), Leader("a", 1)
    assert election.step(0, own, cloud_healthy=True).action is Action.ACQUIRE
    election.granted(Fence("store", 2), 0)
    election.ended()
    assert election.step(1, own, cloud_healthy=True).action is Action.NOTHING


def test_a_leader_without_the_cloud_stops_leading_before_the_coordinator_answers():
    election = Election("a", candidate=True, renew_deadline=DEADLINE)
    election.granted(Fence("store", 1), 0)
    step = election.step(1, Leader("a", 1), cloud_healthy=False)
    assert (step.action, election.leads(1), "cannot reach the cloud" in step.reason) == (Action.RELEASE, False, True)
