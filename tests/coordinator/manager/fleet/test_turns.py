"""The plan by itself, and under a simulation of hubs and of managers that fail over and have stale caches."""

import random
from dataclasses import dataclass

import pytest

from coordinator.manager.fleet import turns
from coordinator.manager.fleet.objects import SiteNode
from poolapi.fleet import HubStatus, SettingsStatus, as_time
from poolapi.pool_settings import APPLIED, APPLYING, MOST_BYTES, NO_SETTINGS, REFUSED, UNDONE, SettingsRollout

DEBUG, WARNING, BAD = ({"log-level": each} for each in ("debug", "warning", "bad"))
REVISION = SettingsRollout.wanting(DEBUG).revision
SEEDS = range(300)


def node(name, report=None, *, heard=True, role="follower", pool="shop"):
    return SiteNode(name, "shop", heard, HubStatus(pool=pool, role=role, settings=report, reported_at=as_time(1)))


def turn_of(name):
    return SettingsRollout(REVISION, DEBUG, name)


def test_followers_come_first_and_a_turn_is_not_moved_for_the_order():
    nodes = [node("a", role="leader"), node("b"), node("c")]
    assert turns.plan(DEBUG, "", None, nodes).rollout == turn_of("b")
    assert turns.plan(DEBUG, "", turn_of("a"), nodes).rollout == turn_of("a")


def test_only_an_online_hub_that_reports_in_this_pool_gets_a_turn():
    plan = turns.plan(DEBUG, "", None, [node("a", heard=False), node("b", pool="depot"), SiteNode("c", "shop")])
    assert (plan.rollout, plan.reason) == (turn_of(""), turns.WAITING)


def test_a_finished_turn_is_handed_on_with_one_write_and_any_other_is_first_withdrawn():
    done = node("a", SettingsStatus(REVISION, APPLIED))
    assert turns.plan(DEBUG, "", turn_of("a"), [done, node("b")]).rollout == turn_of("b")
    assert turns.plan(DEBUG, "", turn_of("a"), [node("a", heard=False), node("b")]).rollout == turn_of("")
    assert turns.plan(DEBUG, "", turn_of("gone"), [node("b")]).rollout == turn_of("")


def test_settings_that_are_too_large_leave_the_previous_rollout_running():
    large, nodes = {"server-addr": "x" * MOST_BYTES}, [node("a", SettingsStatus(REVISION, APPLIED)), node("b")]
    plan = turns.plan(large, "", turn_of("a"), nodes)
    assert (plan.rollout, plan.reason) == (turn_of("b"), turns.TOO_LARGE)
    assert turns.plan(large, "", None, nodes).rollout is None


@dataclass
class Hub:
    name: str
    running: str = NO_SETTINGS
    outcome: SettingsStatus | None = None
    """What it knows, and `report` what the cloud does."""
    report: SettingsStatus | None = None
    linked: bool = True
    heard: bool = True
    changing: bool = False


class Site:
    """Each hub and each of two managers is a generator that yields between two requests."""

    def __init__(self, seed, reads_afresh=True):
        self.random, self.reads_afresh = random.Random(seed), reads_afresh
        self.hubs = [Hub(name) for name in "abcd"[: self.random.randint(2, 4)]]
        self.wanted, self.retry = {}, ""
        self.versions = [None]
        """Of the key in the ConfigMap."""
        self.snapshots = [self.nodes()]
        self.actors = [*((hub, self.run_hub(hub)) for hub in self.hubs), *((None, self.run_manager()) for _ in "12")]

    def node(self, hub):
        return node(hub.name, hub.report, heard=hub.heard, role="leader" if hub is self.hubs[0] else "follower")

    def nodes(self):
        return [self.node(each) for each in self.hubs]

    def lagging(self, history, most):
        return max(0, len(history) - 1 - self.random.choice([0, 0, self.random.randint(0, most)]))

    def run_manager(self):
        while True:
            version, wanted, nodes = self.lagging(self.versions, 2), (self.wanted, self.retry), []
            for hub in self.hubs:
                nodes.append(self.node(hub))
                yield
            if not self.reads_afresh:
                nodes = self.snapshots[self.lagging(self.snapshots, 60)]
            rollout = turns.plan(*wanted, self.versions[version], nodes).rollout
            if version == len(self.versions) - 1 and rollout != self.versions[-1]:
                self.versions.append(rollout)
            yield

    def run_hub(self, hub):
        while True:
            seen = self.versions[self.lagging(self.versions, 2)]
            yield
            if not (seen and seen.turn == hub.name) or (hub.outcome and hub.outcome.revision == seen.revision):
                continue
            if seen.revision == hub.running:
                hub.outcome = SettingsStatus(seen.revision, APPLIED)
            else:
                hub.report = SettingsStatus(seen.revision, APPLYING)
                yield
                if self.versions[-1] == seen:
                    yield from self.change(hub, seen)
            hub.report = hub.outcome

    def change(self, hub, rollout):
        assert not any(each.changing for each in self.hubs), "two hubs change at once"
        failures = [SettingsStatus(rollout.revision, state) for state in (REFUSED, UNDONE)]
        assert not any(each.report in failures for each in self.hubs), "a failure did not stop the site"
        hub.changing = True
        for _ in range(self.random.randint(1, 8)):
            yield
        hub.changing = False
        if rollout.settings == BAD:
            hub.outcome = self.random.choice(failures)
        else:
            hub.running, hub.outcome = rollout.revision, SettingsStatus(rollout.revision, APPLIED)
        yield

    def step(self):
        hub, actor = self.random.choice(self.actors)
        if not hub or hub.linked:
            next(actor)
        self.snapshots.append(self.nodes())

    def disturb(self):
        hub, luck = self.random.choice(self.hubs), self.random.random()
        if luck < 0.015:
            self.wanted, self.retry = self.random.choice([{}, DEBUG, WARNING, BAD]), self.random.choice(["", "", "1"])
        elif luck < 0.05:
            hub.linked = self.random.random() < 0.6
        elif luck < 0.15:
            hub.heard = hub.linked  # Kubernetes notices late, both ways

    def converge(self, hubs):
        revision = SettingsRollout.wanting(self.wanted, self.retry).revision
        for _ in range(3000):
            self.step()
            if all(each.running == revision for each in hubs):
                plan = turns.plan(self.wanted, self.retry, self.versions[-1], self.nodes())
                is_still = plan.rollout == self.versions[-1] and not (plan.rollout and plan.rollout.turn)
                if is_still and (plan.is_done or hubs != self.hubs):
                    return
        raise AssertionError("the site did not converge")

    def live(self):
        for _ in range(500):
            self.disturb()
            self.step()
        self.wanted, self.retry = self.random.choice([{}, DEBUG]), ""
        for hub in self.hubs:  # one that is offline and has not begun must not hold the others up
            hub.heard = hub.linked = hub.linked or bool(hub.report and hub.report.state == APPLYING)
        self.converge([each for each in self.hubs if each.linked])
        for hub in self.hubs:
            hub.heard = hub.linked = True
        self.converge(self.hubs)


def test_one_hub_changes_at_a_time_a_failure_stops_the_site_and_it_converges():
    for seed in SEEDS:
        print("seed", seed)
        (site := Site(seed)).live()
        assert (site.versions[-1] is None) == (not site.wanted)


def only_online(real):
    return lambda nodes: real([each for each in nodes if each.online])


@pytest.mark.parametrize(
    ("target", "name", "plant", "found"),
    [
        (turns, "_may_yet_begin", lambda real: lambda *_: False, "two hubs"),
        (turns, "_applying", only_online, "two hubs"),
        (
            turns,
            "_failed",
            lambda real: lambda nodes, rev: real([it for it in nodes if it.online], rev),
            "did not stop",
        ),
        (turns, "_may_yet_begin", lambda real: lambda *_: True, "converge"),
        (SiteNode, "online", lambda real: property(lambda _: True), "converge"),
    ],
    ids=[
        "no withdrawal",
        "offline Applying is passed over",
        "offline failure is forgotten",
        "no turn",
        "offline keeps it",
    ],
)
def test_the_simulation_finds_a_planted_bug(monkeypatch, target, name, plant, found):
    monkeypatch.setattr(target, name, plant(getattr(target, name)))
    with pytest.raises(AssertionError, match=found):
        any(Site(seed).live() for seed in SEEDS)


def test_the_simulation_finds_a_manager_that_trusts_its_cache():
    with pytest.raises(AssertionError, match=r"two hubs|did not stop"):
        any(Site(seed, reads_afresh=False).live() for seed in SEEDS)
