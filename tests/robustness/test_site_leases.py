import asyncio
import os
import random

import msgspec
import pytest

from coordinator.manager import rosters
from coordinator.server.leases import member, table
from coordinator.server.leases.membership import Action, MemberState
from kubewire.runtime.tasks import now
from tests.robustness.model_etcd import Log
from tests.robustness.promises import never_two_holders
from tests.robustness.site_leases import DURATION, World
from tests.support.needs import long_cases
from tests.support.virtual_time import run_on_virtual_time

SCHEDULES = int(os.environ.get("YURTHUB_TEST_LEASE_SCHEDULES", "28"))
GROUPS = 4
SIZES = (3, 1, 3, 2, 3, 5, 6)


async def until(condition, seconds):
    deadline = now() + seconds
    while not condition() and now() < deadline:
        await asyncio.sleep(0.5)
    return bool(condition())


def is_whole(world):
    members = [each.pod.member for each in world.with_pods]
    return len(members) == world.replicas and all(each and each.step.action is Action.READY for each in members)


async def stormy(seed):
    """Returns the world, and whether it had a holder and a whole etcd again once the faults had ended."""
    random.seed(seed)
    async with World(seed, SIZES[seed % len(SIZES)], replicas=3 if seed % 3 else 1) as world:
        await until(lambda: world.holders, 100)
        await world.storm(240)
        world.heal()
        await asyncio.sleep(DURATION)
        recovered = await until(lambda: world.holders and is_whole(world), 500)
    return world, recovered


@pytest.mark.parametrize("group", range(GROUPS))
def test_no_schedule_of_faults_gives_a_lease_two_holders_and_it_always_has_one_again(group):
    terms = stores = 0
    for seed in range(group, SCHEDULES, GROUPS):
        world, recovered = run_on_virtual_time(stormy(seed))
        assert list(never_two_holders(world.history)) == [], f"seed {seed}"
        assert recovered, f"seed {seed}: {[each.pod.member.step.reason for each in world.with_pods]}"
        terms, stores = terms + len(world.history.terms), stores + len(world.clusters)
    assert terms > 2 * SCHEDULES / GROUPS, "the schedules are too gentle to show anything"
    assert stores > 1.3 * SCHEDULES / GROUPS, "too few schedules lose the store"


def a_new_store_grants_at_once(patch):
    write = table.LeaseTable.write
    patch(table.LeaseTable, "write", lambda self, given: write(self, msgspec.structs.replace(given, min_age=0)))


def a_silent_pod_counts_as_empty(patch):
    decide = member.decide

    def hasty(roster, own, others, down):
        return decide(roster, own, {key: each or MemberState(key.pod) for key, each in others.items()}, down)

    patch(member, "decide", hasty)


def the_roster_drops_an_evicted_pod(patch):
    give = rosters.rosters_to_give
    patch(rosters, "rosters_to_give", lambda pods, *rest: give([each for each in pods if not each.leaving], *rest))


def a_pod_admits_on_hearsay(patch):
    admit = member.EtcdMember.admit

    async def trusting(self, application):
        read, self._read_roster = self._read_roster, lambda: msgspec.structs.replace(self._roster, own=self._pod)
        try:
            return await admit(self, application)
        finally:
            self._read_roster = read

    patch(member.EtcdMember, "admit", trusting)


def a_write_does_not_compare(patch):
    holds = Log.holds
    patch(Log, "holds", lambda self, condition: condition.key.startswith(table.LEASES) or holds(self, condition))


@pytest.mark.parametrize(
    "plant",
    [
        a_new_store_grants_at_once,
        *long_cases(
            a_silent_pod_counts_as_empty,
            the_roster_drops_an_evicted_pod,
            a_pod_admits_on_hearsay,
            a_write_does_not_compare,
        ),
    ],
)
def test_the_simulation_finds_a_planted_bug(plant, monkeypatch):
    plant(monkeypatch.setattr)
    assert any(any(never_two_holders(run_on_virtual_time(stormy(seed))[0].history)) for seed in range(200))


@pytest.mark.parametrize("seed", range(6))
def test_with_no_cloud_three_nodes_outlast_the_loss_of_each_in_turn(seed):
    async def story():
        async with World(seed, 3) as world:
            assert await until(lambda: world.holders and is_whole(world), 100)
            for node in world.nodes.values():
                node.linked = False
            for node in world.nodes.values():
                held, terms = world.holders == [node.host], len(world.history.terms)
                await node.power_off()
                await asyncio.sleep(DURATION + 10)
                assert (len(world.holders), len(world.history.terms)) == (1, terms + held)
                if seed % 2:
                    node.pod.etcd.wipe()
                node.power_on()
                assert await until(lambda: is_whole(world), 60)
            assert len(world.clusters) == 1

    run_on_virtual_time(story())


@pytest.mark.parametrize("wiped", [False, True])
def test_a_first_pod_that_boots_alone_with_an_old_roster_founds_no_second_cluster(wiped):
    async def story():
        async with World(0, 3, replicas=1) as world:
            assert await until(lambda: world.holders, 100)
            (first,) = world.with_pods
            old, first.linked, world.replicas = first.pod.roster_file, not wiped, 3
            await until(lambda: is_whole(world) and "3 voters" in first.pod.member.step.reason, 200)
            await first.power_off()
            if wiped:
                first.pod.etcd.wipe()
            first.group, first.linked, first.pod.roster_file = 1, False, old
            first.power_on()
            await asyncio.sleep(120)
            assert (list(never_two_holders(world.history)), len(world.holders)) == ([], 1)

    run_on_virtual_time(story())
