"""The planner on virtual time: single cases, and seeded storms in which each planted bug must be found."""

import os
import random
from dataclasses import dataclass, replace

import pytest

from coordinator.manager.rollouts import model, planner, releases
from coordinator.manager.rollouts.model import Image, Pull, Rules, Site, Target
from coordinator.manager.rollouts.planner import Planner
from coordinator.manager.rollouts.record import Record
from coordinator.manager.rollouts.terms import CANARY, LAST, Terms
from coordinator.manager.rollouts.windows import Window

START, TICK = 1_800_000_000, 20  # 08:00 UTC
RULES = Rules(soak=120, deadline=300, most_at_once=3)
SEEDS = range(int(os.environ.get("YURTHUB_TEST_SCHEDULES", "40")))
NOON = Window.of({"start": "12:00", "end": "13:00", "timeZone": "UTC"})
SOON = Window.of({"start": "08:20", "end": "08:10", "timeZone": "UTC"})


@dataclass
class Node:
    """The version `never` is never ready, `late` crashes after a minute, and `cuts` ends the link."""

    name: str
    site: str
    version: str = "v1"
    online: bool = True
    stopping: bool = False
    age: int = 10_000
    images: frozenset = frozenset()
    pulling: str = ""
    broken_on: tuple = ()

    @property
    def crashes(self):
        return self.age // 60 if self.version == "late" else 0

    @property
    def ready(self):
        is_down = self.version in ("never", *self.broken_on) or (self.crashes and self.age % 60 == 0)
        return not (self.stopping or is_down) and self.age >= TICK

    def target(self, wanted):
        if self.stopping:
            return Target(self.name, self.online, changing=True, ready=False)
        updated = self.version == wanted
        image = Image.THERE if wanted in self.images else Image.PULLING if self.pulling == wanted else Image.ABSENT
        failure = "it crashes" if updated and self.crashes >= 3 and not self.ready else ""
        known = self.name, self.online, updated, False, self.ready, self.crashes, failure
        return Target(*known, pull=Pull(image), revision=self.version)


class World:
    """A fleet, and managers that remember nothing. Each replacement is checked against the promises."""

    def __init__(self, sites, rules=RULES, seed=0):
        """`sites` has each one's size and terms."""
        self.terms = {name: terms for name, (_, terms) in sites.items()}
        self.nodes = {f"{at}{n}": Node(f"{at}{n}", at) for at, (size, _) in sites.items() for n in range(size)}
        self.rules, self.random, self.now = rules, random.Random(seed), START
        self.wanted, self.retry, self.stored, self.checks_record = "v1", "", None, True
        self.replaced, self.began_at, self.first = [], {}, {}
        self.run(1)

    def of_site(self, site):
        return [each for each in self.nodes.values() if each.site == site]

    def set_online(self, site, online):
        for each in self.of_site(site):
            each.online = online

    def decide(self):
        sites = [Site(it, [n.target(self.wanted) for n in self.of_site(it)], self.terms[it]) for it in self.terms]
        before = Record.parse(self.stored) if self.stored else None
        return (self.wanted, self.stored), planner.plan(self.wanted, self.retry, before, sites, self.rules, self.now)

    def commit(self, read, plan):
        if self.checks_record and read != (self.wanted, self.stored):
            return
        self.stored, self.plan = str(plan.record), plan
        for name in plan.pull:
            self.nodes[name].pulling = plan.record.revision
        for name in plan.replace:
            if self.random.random() > 0.1:  # or the manager ends first
                self._replace(self.nodes[name])

    def _replace(self, node):
        if node.stopping:
            return
        others = [each for each in self.of_site(node.site) if each is not node]
        starting = [each for each in others if each.version == self.wanted and each.age < TICK]
        assert not any(each.stopping for each in others), "two nodes of a site at once"
        assert not starting, "two nodes of a site at once"
        assert self.wanted in node.images, "stopped before its image was there"
        assert node.version != self.wanted, "a node was changed twice"
        if node.version not in ("never", "late", "cuts"):
            window = self.terms[node.site].window
            was_caught = not node.ready
            assert was_caught or not window or window.is_open(self.now), "outside its window"
            has_soaked = any(self.now - at >= self.rules.soak for at in self.began_at.get(self.wanted, {}).values())
            if not was_caught:
                assert has_soaked or self.first.setdefault(self.wanted, node) is node, "it spread untested"
        self.began_at.setdefault(self.wanted, {})[node.name] = self.now
        self.replaced.append((node.name, self.wanted))
        node.stopping = True

    def run(self, ticks, *, storm=False):
        for _ in range(ticks):
            self.now += TICK
            for node in self.nodes.values():
                node.age += TICK
                if node.online and node.stopping and self.random.random() < 0.7:
                    node.version, node.stopping, node.age = self.wanted, False, 0
                    node.online = self.wanted != "cuts"
                if node.online and node.pulling and self.random.random() < 0.5:
                    node.images, node.pulling = node.images | {node.pulling}, ""
            late = self.decide() if storm and self.random.random() < 0.2 else None
            if storm:
                self._storm()
            self.commit(*self.decide())
            if late:  # a manager that has lost its Lease, with what it read a moment ago
                self.commit(*late)
        return self.plan.progress.reason.word

    def _storm(self):
        dice, node = self.random.random(), self.random.choice(list(self.nodes.values()))
        if dice < 0.1:
            self.set_online(node.site, not node.online)
        elif dice < 0.2:
            node.online = not node.online
        elif dice < 0.4:
            for each in self.nodes.values():  # in the middle of its turn, or back from that
                each.online ^= each.stopping

    def having(self, version):
        return sorted(each.name for each in self.nodes.values() if each.version == version)


def random_world(seed):
    dice = random.Random(seed)
    waves = dice.choice([[LAST], [CANARY, 1, 2, LAST], [1, 2]])
    terms = [Terms(dice.choice(waves), dice.choice([None, None, SOON])) for _ in range(dice.randint(2, 6))]
    sites = {name: (dice.randint(1, 3), each) for name, each in zip("abcdef", terms, strict=False)}
    return World(sites, replace(RULES, most_at_once=dice.randint(1, 4)), seed)


def stormy(seed, *, checks_record=True):
    world = random_world(seed)
    world.checks_record, world.wanted = checks_record, (bad := world.random.choice(["never", "late", "v2"]))
    world.run(80, storm=True)
    if bad == "never":
        assert len(world.having(bad)) <= 1, "it went beyond a failure"
    if bad == "late":
        assert len({world.nodes[name].site for name in world.having(bad)}) <= 1, "it went beyond a failure"
    world.wanted = "v3"
    world.run(world.random.randint(0, 40), storm=True)
    for site in world.terms:
        world.set_online(site, True)
    record = Record.parse(world.stored)
    later = [it for it, terms in world.terms.items() if terms.wave != CANARY and it != record.canary]
    away = [it for it in later[-1:] if len(later) > 1 and not any(n.name in record.turns for n in world.of_site(it))]
    for site in away:
        world.set_online(site, False)
    world.run(170)
    assert {each.version for each in world.nodes.values() if each.online} == {"v3"}, "it did not converge"
    for site in away:
        world.set_online(site, True)
    assert (world.run(50), len(world.having("v3"))) == (model.COMPLETE, len(world.nodes)), "it did not catch up"


def test_each_promise_holds_through_outages_failovers_and_bad_versions():
    for seed in SEEDS:
        print("seed", seed)
        stormy(seed)


def _holders_online(self, site):
    return [each for each in site.nodes if each.name in self._record.turns and each.online]


def _begins_with_no_image(self, node):
    return node.online and self._is_open(self._site_of[node.name])


def _counts_offline_nodes(self, sites, has_soaked=Planner._has_soaked):
    return all(node.updated for site in sites for node in site.nodes) and has_soaked(self, sites)


@pytest.mark.parametrize(
    ("method", "bug", "found"),
    [
        ("_holders", _holders_online, "two nodes of a site"),
        ("_holders", lambda self, site: [], "two nodes of a site"),
        ("_may_begin", _begins_with_no_image, "before its image"),
        ("_is_open", lambda self, site: True, "outside its window"),
        ("_has_elapsed", lambda self, since, seconds: seconds != RULES.deadline, "untested|beyond a failure"),
        ("_has_soaked", _counts_offline_nodes, "did not converge"),
        ("_carried_over", lambda self, revision, retry, before: Record.new(revision), "two nodes|untested|converge"),
    ],
)
def test_a_planted_bug_is_found(monkeypatch, method, bug, found):
    monkeypatch.setattr(Planner, method, bug)
    with pytest.raises(AssertionError, match=found):
        list(map(stormy, range(200)))


def test_a_write_that_does_not_check_the_record_is_found():
    with pytest.raises(AssertionError, match=r"two nodes|untested|beyond"):
        [stormy(seed, checks_record=False) for seed in range(200)]


def fleet(canary=CANARY, **more):
    return World({"a": (2, Terms()), "b": (2, Terms(1)), "c": (2, Terms(canary))} | more)


def test_waves_go_in_order():
    world = fleet()
    world.wanted = "v2"
    assert world.run(80) == model.COMPLETE
    assert [name[0] for name, _ in world.replaced] == [*"ccbbaa"]


def test_with_no_label_the_canary_is_a_site_that_can_begin():
    world = World({"a": (1, Terms()), "b": (1, Terms(window=NOON)), "c": (1, Terms()), "d": (1, Terms())})
    world.set_online("a", False)
    world.wanted = "never"
    assert (world.run(60), world.having("never")) == (model.STOPPED, ["c0"])


@pytest.mark.parametrize(
    ("terms", "reason"), [(Terms(CANARY), model.FOR_CANARY), (Terms(CANARY, NOON), model.FOR_WINDOW)]
)
def test_nothing_begins_while_the_canary_cannot(terms, reason):
    world = fleet(c=(2, terms))
    world.set_online("c", bool(terms.window))
    world.wanted = "v2"
    assert (world.run(60), world.replaced) == (reason, [])
    assert {each.site for each in world.nodes.values() if each.images} == ({"c"} if terms.window else set())


def test_a_version_that_cuts_its_node_off_goes_no_further():
    world = fleet(canary=LAST)
    world.wanted = "cuts"
    assert (world.run(100), len(world.replaced)) == (model.SILENT, 1)


def test_a_stop_outlasts_the_failed_node_and_holds_for_a_site_that_returns():
    world = fleet()
    world.set_online("a", False)
    world.wanted = "late"
    assert world.run(40) == model.STOPPED
    world.set_online("c", False)
    world.set_online("a", True)
    assert (world.run(60), world.having("late")) == (model.STOPPED, ["c0"])


def test_a_failure_in_a_later_wave_stops_the_rest_and_a_rollback_mends_it_outside_its_window():
    world = fleet()
    world.wanted = "v2"
    while not world.nodes["b0"].stopping:
        world.run(1)
    world.nodes["b0"].stopping, world.nodes["b0"].version, world.nodes["b0"].age = False, "v2", -10_000
    assert (world.run(60), world.having("v2")) == (model.STOPPED, ["b0", "c0", "c1"])
    world.terms["b"], world.wanted = Terms(1, NOON), "v1"
    world.set_online("c", False)
    assert (world.run(20), world.having("v2")) == (model.FOR_CANARY, ["c0", "c1"])


def test_holding_the_failed_site_and_a_retry_let_the_others_go_on():
    world = fleet()
    world.wanted = "v2"
    world.run(1)
    world.nodes["b0"].version, world.nodes["b0"].age = "v2", -10_000
    assert world.run(30) == model.STOPPED
    world.terms["b"] = Terms(None)
    assert world.run(5) == model.STOPPED
    world.retry = "1"
    assert (world.run(80), world.having("v1")) == (model.HELD, ["b1"])


def test_a_site_that_goes_offline_in_its_turn_holds_up_no_other():
    world = fleet()
    world.rules, world.wanted = replace(RULES, most_at_once=1), "v2"
    while not world.nodes["b0"].stopping:
        world.run(1)
    world.nodes["b0"].online = False
    assert (world.run(60), world.having("v1")) == (model.FOR_NODES, ["b0", "b1"])


def test_a_crash_long_after_the_rollout_does_not_keep_a_site_from_catching_up():
    world = fleet()
    world.set_online("a", False)
    world.wanted = "late"
    while Record.parse(world.stored).passed < LAST or world.having("v1") != ["a0", "a1"]:
        for name in world.having("late"):
            world.nodes[name].age = min(world.nodes[name].age, TICK)
        world.run(1)
    world.run(30)
    world.set_online("a", True)
    world.run(20)
    assert world.having("v1") == []


@pytest.mark.parametrize(("canary", "offered"), [(LAST, "abc"), (CANARY, "c")])
def test_on_request_a_version_is_only_offered(canary, offered):
    world = fleet(canary, b=(2, Terms()))
    world.rules, world.wanted = replace(RULES, on_request=True), "v2"
    assert (world.run(30), world.replaced) == (model.FOR_REQUESTS, [])
    assert {name[0] for name in world.plan.offered} == set(offered)
    world.nodes["c0"].stopping = True
    world.run(30)
    assert len(world.plan.offered) == 5


def many(**waves):
    return World(
        {f"{name}{number}-": (1, Terms(wave)) for name, (wave, size) in waves.items() for number in range(size)}
    )


def run_until_soaking(world, wave):
    while not ((soak := Record.parse(world.stored).soak) and soak.wave == wave):
        world.run(1)


def test_a_version_that_cuts_sites_off_after_they_were_ready_goes_no_further_until_a_retry():
    world = many(c=(CANARY, 1), w=(1, 3), z=(LAST, 3))
    world.wanted = "v2"
    for _ in range(100):
        said = world.run(1)
        for node in world.nodes.values():
            node.online &= node.site == "c0-" or node.version != "v2" or node.age < 3 * TICK
    assert (said, [name for name in world.having("v2") if name[0] == "z"]) == (model.SILENT, [])
    world.retry = "1"
    world.run(60)
    assert {"z0-0", "z1-0", "z2-0"} <= set(world.having("v2"))


@pytest.mark.parametrize("during", [CANARY, 1])
def test_an_outage_of_the_cloud_skips_no_wave(during):
    world = many(c=(CANARY, 1), w=(1, 2), x=(2, 1), z=(LAST, 1))
    world.wanted = "v2"
    run_until_soaking(world, during)
    while during == CANARY and Record.parse(world.stored).passed < CANARY:
        world.run(1)
    for online in (False, True):
        for site in world.terms:
            world.set_online(site, online)
        world.run(1)
    assert {name[0] for name in world.plan.offered} <= {"w"}
    assert world.run(80) == model.COMPLETE


def test_sites_that_join_a_rollout_which_one_site_has_completed_go_in_their_waves():
    world = many(s=(LAST, 1), w=(1, 1), x=(2, 1), z=(LAST, 2))
    later, world.terms, world.wanted = world.terms, {"s0-": Terms()}, "v2"
    assert (world.run(40), Record.parse(world.stored).passed) == (model.COMPLETE, LAST)
    world.terms = later
    assert world.run(80) == model.COMPLETE
    first, second, third = (world.began_at["v2"][name] for name in ("w0-0", "x0-0", "z0-0"))
    assert min(second - first, third - second) >= RULES.soak


def test_an_unlabelled_canary_that_goes_offline_after_its_turn_is_replaced():
    world = fleet(LAST, b=(2, Terms()))
    world.wanted = "v2"
    run_until_soaking(world, CANARY)
    world.set_online("a", False)
    assert (world.run(100), world.having("v1")) == (model.COMPLETE, [])


@pytest.mark.parametrize("name", ["c1", "b0", "a1"])
def test_a_node_that_was_broken_before_stops_neither_a_rollout_nor_its_rollback(name):
    world = fleet()
    world.nodes[name].broken_on, world.wanted = ("v1", "v2"), "v2"
    assert (world.run(140), world.having("v1")) == (model.COMPLETE, [])
    world.wanted = "v1"
    assert (world.run(140), world.having("v2")) == (model.COMPLETE, [])


def test_a_canary_whose_nodes_were_all_broken_before_passes_nothing():
    world = fleet(c=(1, Terms(CANARY)))
    world.nodes["c0"].broken_on, world.wanted = ("v1", "v2"), "v2"
    assert (world.run(100), world.having("v2")) == (model.STOPPED, ["c0"])


@pytest.mark.parametrize(("ticks", "wanted", "mended"), [(0, "v3", True), (99, "v1", True), (99, "v3", False)])
def test_a_node_that_breaks_after_its_turn_is_mended_outside_its_window(ticks, wanted, mended):
    world = fleet()
    world.wanted = "v2"
    run_until_soaking(world, 1)
    world.run(ticks)
    world.nodes["b0"].broken_on, world.terms["b"], world.wanted = ("v2",), Terms(1, NOON), wanted
    world.run(60)
    assert (world.nodes["b0"].ready, world.nodes["b1"].version) == (mended, "v2")


def test_the_record_fits_an_annotation_when_the_whole_fleet_is_unready():
    def site(number):
        names = (f"till-{each}.shop-{number}.example.com".rjust(63, "x") for each in range(5))
        return Site(f"shop-{number}", [Target(name, updated=number > 0, ready=not number) for name in names])

    sites, record = list(map(site, range(1000))), None
    for at in range(0, 1000, 200):
        plan = planner.plan("v2", "", record, sites, RULES, START + at)
        record = plan.record
        assert len(str(record)) < 128 * 1024
    assert plan.progress.reason.word == model.STOPPED


def test_only_a_new_annotation_on_a_pool_that_wants_the_release_lifts_its_stop():
    def lifts(pools, group):
        retry, _ = releases.retried({"a": Terms(retry="1"), "b": Terms(), "c": Terms(retry="1")}, [], None)
        stopped = Record(format=1, revision="x", retry=retry)
        terms = {name: Terms(retry=value) for name, value in pools.items()}
        retry, before = releases.retried(terms, [Site(each, []) for each in group], stopped)
        return retry != before.retry

    assert lifts({"a": "2", "c": "1"}, "ab")
    assert lifts({"b": "1"}, "ab")
    assert not any([lifts({"a": "1", "c": "1"}, "bc"), lifts({"a": "1", "c": "2"}, "ab"), lifts({}, "ab")])
