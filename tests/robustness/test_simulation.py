import os

import pytest

from tests.robustness.promises import violations
from tests.robustness.simulation import DEADLINE, GRACE, World
from yurthub.mirrors.source_choice import SourceKind

SCHEDULES = int(os.environ.get("YURTHUB_TEST_SCHEDULES", "1000"))
GROUPS = 10


def stormy(seed, **settings):
    world = World(seed, **settings)
    world.run(200, fault_rate=0.06)
    world.settle()
    return world


def steady(seed, **settings):
    world = World(seed, **settings)
    world.run(20)
    world.elections_before, world.lists = world.elections, 0
    world.cloud_readers.clear()
    return world


@pytest.mark.parametrize("group", range(GROUPS))
def test_no_schedule_of_faults_breaks_a_promise_and_the_pool_always_forms_again(group):
    elections = 0
    for seed in range(group, SCHEDULES, GROUPS):
        world = stormy(seed, candidates=["abc", "ab", "a"][seed % 3])
        assert violations(world.history) == [], f"seed {seed}"
        assert [hub for hub in world.hubs if hub.origin is SourceKind.CLOUD] == world.leaders() != [], f"seed {seed}"
        elections += world.elections
    assert elections > 3 * SCHEDULES / GROUPS, "the schedules are too gentle to show anything"


@pytest.mark.parametrize(
    ("planted", "named"), [("gap", "has a gap"), ("duplicate", "a duplicate"), ("fence", "a second writer")]
)
def test_the_simulation_finds_a_planted_fault(planted, named):
    assert any(named in each for seed in range(100) for each in violations(stormy(seed, broken=[planted]).history))


@pytest.mark.parametrize("seed", range(30))
def test_a_flapping_site_link_causes_no_election_and_sends_no_follower_to_the_cloud(seed):
    world = steady(seed)
    (leader,) = world.leaders()
    for _ in range(20):
        world.inflict(down := world.rng.randint(1, DEADLINE - 2), "site link")
        world.run(down + world.rng.randint(3, 12))
    assert (world.elections, world.cloud_readers, world.lists) == (world.elections_before, {leader.name}, 0)


@pytest.mark.parametrize("seed", range(30))
def test_a_leader_whose_own_link_flaps_is_replaced_once(seed):
    world = steady(seed)
    (leader,) = world.leaders()
    for _ in range(20):
        world.inflict(9, "link", leader.name)
        world.run(14)
    assert (world.elections, world.lists) == (world.elections_before + 1, 0)
    assert leader not in world.leaders()


@pytest.mark.parametrize("seed", range(30))
def test_after_a_long_outage_of_the_site_one_hub_lists_for_all(seed):
    world = steady(seed)
    for hub in world.hubs:
        world.inflict(10 * GRACE + world.rng.randint(0, 15), "link", hub.name)
    world.run(10 * GRACE)
    world.run(30)
    world.settle()
    assert (len(world.leaders()), world.lists, violations(world.history)) == (1, 1, [])
