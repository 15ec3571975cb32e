import math
import os

import pytest

from coordinator.manager import verdicts
from poolapi.absences import Finding
from tests.robustness.dead_or_cut_off import LONGEST_BOOT, World
from tests.robustness.promises import violations
from tests.support.needs import long_cases
from yurthub.witness import hearing

SCHEDULES = int(os.environ.get("YURTHUB_TEST_SCHEDULES", "1000"))
GROUPS = 10
START_SECONDS = 10
"""What is left for the replacement to start in, of the minute that is allowed beyond a pod's toleration."""


def steady(seed, **settings):
    world = World(seed, **settings)
    world.run(40)
    return world


def stormy(seed, **settings):
    world = steady(seed, **settings)
    world.run(700, fault_rate=0.015)
    return world


def eviction(world, node, kind, since):
    """Runs until that pod is evicted, and returns how long after `since` that was."""

    def found():
        return [at for *pod, at in world.evictions if pod == [node, kind] and at >= since]

    world.run(1500, until=found)
    return min(found(), default=math.inf) - since


def kill_one(world, *, in_an_outage):
    """Returns a node that has lost power for good, and since when the cloud could have learnt of that."""
    name = world.rng.choice(world.site.nodes)
    if in_an_outage:
        world.inflict(math.inf, "site link")
        world.run(world.rng.randint(0, 80))
    world.inflict(math.inf, "power", name)
    if in_an_outage:
        world.run(world.rng.randint(0, 120))
        for each in world.nodes.values():
            each.link_until = -1
    return name, world.now


def lateness(world, *, in_an_outage):
    """Ends all faults, lets a node die, and yields each of its pods that is not evicted in time."""
    world.mend()
    world.run(80)
    name, since = kill_one(world, in_an_outage=in_an_outage)
    own = {kind: max((pod.terms.own or pod.terms.seconds)[1], 30) for kind, pod in world.pods[name].items()}
    allowed = {kind: seconds + 60 - START_SECONDS for kind, seconds in own.items()}
    if "coordinator" in own and world.replicas == 1:
        # Hubs with neither a coordinator nor the cloud cannot rule out a power cut. Other pods wait for a coordinator.
        allowed["coordinator"] += hearing.BOOT_SECONDS if in_an_outage else 0
        allowed["app"] += allowed["coordinator"]
    for kind, seconds in allowed.items():
        if (took := eviction(world, name, kind, since)) > seconds:
            yield f"the {kind} of a dead node was evicted after {took} s, not within {seconds} s"


def faults(world, seed):
    return [*lateness(world, in_an_outage=seed % 3 == 0), *violations(world.history)]


@pytest.mark.parametrize("group", range(GROUPS))
def test_no_schedule_of_faults_releases_a_live_node_and_after_each_a_dead_one_is_released_in_time(group):
    released = kept = 0
    for seed in range(group, SCHEDULES, GROUPS):
        world = stormy(seed)
        released += bool(world.site.releases)
        kept += any(each.finding is Finding.HEARD for hub in world.hubs.values() for each in hub.values())
        assert faults(world, seed) == [], f"seed {seed}"
    assert min(released, kept) > SCHEDULES / GROUPS / 10, "the schedules are too gentle to show anything"


def deaf_to_objections(answers, *more, judge=verdicts._judge, **named):
    return judge({name: each for name, each in answers.items() if each.finding is not Finding.HEARD}, *more, **named)


LIVE, LATE = "no_live_node_is_released", "of a dead node was evicted after"
RARE = "reports never go stale"
PLANTED = {
    "no time to boot": (LIVE, (hearing, "BOOT_SECONDS", 0)),
    "a hub's start is taken for its kubelet's": (LIVE, (hearing, "VOUCHING_SECONDS", -1)),
    RARE: (LIVE, (verdicts, "FRESH_SECONDS", 1e9)),
    "one report is enough": (LIVE, (verdicts, "quorum", lambda size: 1)),
    "a node that hears it is outvoted": (LIVE, (verdicts, "_judge", deaf_to_objections)),
    "no probe": (LIVE, None),
    "nothing is released": (LATE, (verdicts.Review, "released_from", lambda *_: None)),
    "tolerations run from the verdict": (LATE, (verdicts, "BACKDATE_SECONDS", 0)),
    "reports are dated by the node's clock": (LATE, None),
}


@pytest.mark.parametrize("planted", [*(each for each in PLANTED if each != RARE), *long_cases(RARE)])
def test_the_simulation_finds_a_planted_fault(planted, monkeypatch):
    named, change = PLANTED[planted]
    if change:
        monkeypatch.setattr(*change)
    assert any(named in each for seed in range(1000) for each in faults(stormy(seed, broken=[planted]), seed))


@pytest.mark.parametrize("seed", range(20))
def test_nobody_is_released_for_being_last_after_a_power_cut_but_a_node_that_stays_off_is(seed):
    world = steady(seed, size=5, coordinators=2)
    world.inflict(120, "site power")
    world.inflict(math.inf, "power", "e")
    world.nodes["c"].kubelet_boots_at = world.nodes["d"].booting_until = world.now + 120 + LONGEST_BOOT
    world.run(120 + LONGEST_BOOT)
    assert world.site.releases == []
    assert eviction(world, "e", "app", world.now) < math.inf
    assert {each.node for each in world.site.releases} == {"e"}


@pytest.mark.parametrize("seed", range(20))
def test_hubs_write_nothing_while_all_is_well_nor_once_a_dead_nodes_pods_are_gone(seed):
    world = steady(seed, coordinators=2)
    world.run(600)
    assert world.writes == 0
    name, since = kill_one(world, in_an_outage=False)
    world.run(1000, until=lambda: not world.pods[name])
    world.run(10)
    writes = world.writes
    assert 0 < writes <= (len(world.nodes) - 1) * (3 + (world.now - since) / 15)
    world.run(1200)
    assert world.writes == writes
