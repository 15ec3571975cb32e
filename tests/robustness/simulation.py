"""A pool on virtual time.

The election, the choice of source, the leader's choice of write and every mirror are the product's own.
The cloud, the network and the coordinator's transactions are models. A message takes at least one
tick, and one that a paused hub had sent arrives when it wakes: that is how late writes come about.
"""

import random
from dataclasses import replace

from kubewire.codec.objects import CachedObject
from kubewire.mirror import Mirror
from poolapi.protocol import FeedState, Fence, Leader, ResourceHead
from tests.robustness.history import Change, Client, History, Listed, StoreWrite, Watched
from tests.support.mirrors import SHAPE
from yurthub.mirrors.publishing import PublishStep, next_step
from yurthub.mirrors.source_choice import SourceChooser, SourceKind
from yurthub.pool.election import Action, Election, LeaseFacts, LinkFacts
from yurthub.pool.facts import Contact, PoolFacts

TICK, LEASE, DEADLINE, PERIOD, GRACE = 1, 15, 10, 2, 30
EPOCH = "epoch"


def mirror_of(events):
    return Mirror(history_limit=events * 500)


def copy_events(source, target):
    """As a resumed watch does. False if the source's history does not reach back."""
    if not target.shape or target.version < source.floor:
        return False
    for event in source.events_after(target.version):
        target.apply(event.type, event.entry)
    target.advance(source.version)
    return True


def copy_state(source, target):
    target.replace(SHAPE, EPOCH, source.version, list(source.snapshot().entries()))


class Coordinator:
    def __init__(self, world):
        self.world, self.id = world, f"store-{world.now}"
        self.holder, self.ends, self.reports = None, 0, {}
        self.mirror, self.generation = mirror_of(60), 0

    @property
    def leader(self):
        return self.holder if self.world.now < self.ends else None

    @property
    def head(self):
        mirror = self.mirror
        return ResourceHead(str(self.generation), SHAPE, EPOCH, mirror.floor, mirror.version) if mirror.shape else None

    def view(self):
        reports = [each for each in self.reports.values() if self.world.now < each["ends"]]
        leading = next((each for each in reports if self.leader and each["lease"] == self.leader.lease), None)
        offline = bool(leading and not leading["healthy"])
        offered = offline and any(each["succeeds"] == self.leader.lease for each in reports)
        return (
            LeaseFacts(self.leader, offline, offered, self.id),
            leading["feed"] if leading else FeedState.UNLED,
            self.head,
        )

    def holds(self, node, fence):
        return fence.store == self.id and self.leader == Leader(node, fence.lease)

    def lease(self, node, action, fence):
        if action is Action.ACQUIRE and not self.leader:
            self.world.elections += 1
            self.holder = Leader(node, self.world.elections)
        elif action is Action.ACQUIRE or not self.holds(node, fence):
            return None
        self.ends = 0 if action is Action.RELEASE else self.world.now + LEASE
        return Fence(self.id, self.holder.lease) if self.ends else None

    def lose_lifeline(self, node):
        if self.leader and self.leader.node == node:
            self.ends = min(self.ends, self.world.now + 2 * TICK)
            self.world.lost_lifeline.add(self.leader.lease)

    def write(self, node, fence, seen, floor, base, events, through):
        follows = self.head == seen or (
            self.head and seen and (self.head.generation, self.head.version) == (seen.generation, seen.version)
        )
        if not (self.holds(node, fence) or "fence" in self.world.broken) or not follows:
            return
        self.world.history.store_writes.append(StoreWrite(self.id, self.leader and self.leader.lease, fence.lease))
        if base is not None:
            self.generation += 1
            self.mirror.replace(SHAPE, EPOCH, floor, base)
        for event in events[1:] if "gap" in self.world.broken else events:
            self.mirror.apply(event.type, event.entry)
        self.mirror.advance(through)


class Hub:
    def __init__(self, world, name, candidate):
        self.world, self.name, self.candidate = world, name, candidate
        self.client = Client(name)
        world.history.clients.append(self.client)
        self.start()

    def start(self):
        self.election = Election(self.name, candidate=self.candidate, renew_deadline=DEADLINE, gather=PERIOD)
        self.chooser = SourceChooser(grace=GRACE * self.world.rng.uniform(1, 1.2), election_time=3 * PERIOD)
        self.mirror, self.origin, self.watch = mirror_of(60), None, None
        self.link, self.streak, self.next_heartbeat = LinkFacts(healthy=True), 0, 0
        self.in_flight, self.next_round, self.last_news = [], 0, None

    def tick(self):
        world = self.world
        coordinator = None if world.has("coordinator down") or world.has("lan", self.name) else world.coordinator
        for deliver in self.in_flight if coordinator else ():
            deliver(coordinator)
        self.in_flight = []
        online = not (world.has("link", self.name) or world.has("site link"))
        self.heartbeat(online)
        lease, feed, head = coordinator.view() if coordinator else (None, FeedState.UNLED, None)
        fence = self.election.fence
        leading = bool(coordinator and self.election.leads(world.now) and fence.store == coordinator.id)
        facts = PoolFacts(Contact.MADE if coordinator else Contact.LOST, leading, feed, head, self.link.healthy)
        self.origin = self.chooser.choose(world.now, facts, self.mirror).origin
        live = self.read(coordinator, feed, online)
        if coordinator:
            state = self.publish(fence, head) if leading and live else FeedState.STALLED
            self.take_part(lease, state, fence.lease if leading else 0)
        self.serve()

    def heartbeat(self, online):
        now, link = self.world.now, self.link
        if now < self.next_heartbeat and self.origin is not SourceKind.CLOUD:
            return
        self.streak = self.streak + 1 if online != link.healthy else 0
        healthy = online if self.streak >= (2 if online else 3) else link.healthy
        self.link = LinkFacts(healthy, now if online else link.confirmed_at, link.failed_at if online else now)
        self.streak = self.streak if healthy != online else 0
        self.next_heartbeat = now + (10 if healthy == online else 1)

    def read(self, coordinator, feed, online):
        world, mirror = self.world, self.mirror
        if self.origin is SourceKind.CLOUD and online:
            if not mirror.shape and coordinator and coordinator.head:
                copy_state(coordinator.mirror, mirror)
            world.cloud_readers.add(self.name)
            if not copy_events(world.cloud, mirror):
                world.lists += 1
                copy_state(world.cloud, mirror)
            return True
        following = self.origin is SourceKind.COORDINATOR and coordinator and coordinator.head
        if following and not copy_events(coordinator.mirror, mirror) and feed is FeedState.LIVE:
            copy_state(coordinator.mirror, mirror)
        return False

    def publish(self, fence, head):
        mirror, move = self.mirror, next_step(head, self.mirror)
        if move is not PublishStep.WAIT:
            after = mirror.floor if move is PublishStep.REPLACE else head.version
            base = list(mirror.snapshot(after).entries()) if move is PublishStep.REPLACE else None
            write = (self.name, fence, head, after, base, mirror.events_after(after), mirror.version)
            self.in_flight.append(lambda coordinator: coordinator.write(*write))
        return FeedState.STARTING if move is PublishStep.REPLACE else FeedState.LIVE

    def take_part(self, lease, feed, own_lease):
        now, election = self.world.now, self.election
        news = (lease, feed, own_lease, self.link.healthy, lease.leader_offline and self.link)
        if now < self.next_round and news == self.last_news:
            return
        self.next_round, self.last_news = now + PERIOD, news
        empty = not self.mirror.shape
        must_list = empty and any(hub.candidate and hub.mirror.shape for hub in self.world.hubs)
        step = election.step(now, replace(lease, must_list=must_list, empty_handed=empty), self.link)
        if step.check_link:
            self.next_heartbeat = now
        report = {"ends": now + 3 * PERIOD, "lease": own_lease, "healthy": self.link.healthy, "feed": feed}
        report["succeeds"] = lease.leader.lease if step.action is Action.OFFER else 0

        def deliver(coordinator):
            coordinator.reports[self.name] = report
            if step.action in (Action.ACQUIRE, Action.RENEW, Action.RELEASE):
                fence = coordinator.lease(self.name, step.action, election.fence)
                election.granted(fence, now) if fence else election.ended()

        self.in_flight.append(deliver)

    def serve(self):
        """An informer, which lists, watches and resumes."""
        mirror, client = self.mirror, self.client
        if not mirror.shape:
            return
        position = client.position()
        if position is None:
            client.reads.append(
                Listed(mirror.version, {each.key: each.version for each in mirror.snapshot().entries()})
            )
            self.watch = None
            return
        if not self.watch:
            client.reads.append(watch := Watched(position))
            self.watch = watch
        if position < mirror.floor:
            self.watch.error = 410
            return
        for event in mirror.events_after(position):
            self.watch.events.append(Change(event.entry.version, event.type, event.entry.key, event.entry.version))
        if mirror.version > client.position():
            self.watch.events.append(Change(mirror.version, "BOOKMARK"))
        if "duplicate" in self.world.broken:
            self.watch.events += self.watch.events[-1:]


class World:
    def __init__(self, seed, candidates="abc", broken=()):
        """`broken` plants faults in the model, to show that a run would find them."""
        self.rng, self.broken = random.Random(seed), broken
        self.now = self.elections = self.lists = 0
        self.faults, self.cloud_readers, self.lost_lifeline = {}, set(), set()
        self.cloud = mirror_of(40)
        self.cloud.replace(SHAPE, EPOCH, 1, [])
        self.history = History(Listed(1, {}))
        self.coordinator = Coordinator(self)
        self.hubs = [Hub(self, name, name in candidates) for name in "abc"]

    def has(self, *fault):
        return self.now < self.faults.get(fault, 0)

    def inflict(self, seconds, *fault):
        self.faults[fault] = self.now + seconds

    def leaders(self):
        fences = [(hub, hub.election.fence) for hub in self.hubs if hub.election.leads(self.now)]
        return [hub for hub, fence in fences if fence.store == self.coordinator.id]

    def write(self):
        name, version = self.rng.choice("vwxyz"), self.cloud.version + self.rng.randint(1, 3)
        kind = self.rng.choice(["MODIFIED", "MODIFIED", "DELETED"]) if self.cloud.get(name) else "ADDED"
        self.cloud.apply(kind, CachedObject("", name, version, {}, {}, b""))
        self.history.truth.append(Change(version, kind, name, version))

    def random_fault(self):
        hub, seconds = self.rng.choice([*self.hubs, *self.leaders()]), self.rng.choice([1, 3, 8, 14, 25, 50])
        kind = self.rng.choice(
            ["link", "lan", "paused", "killed", "site link", "coordinator down", "wiped", "compacted"]
        )
        if kind == "wiped":
            self.coordinator = Coordinator(self)
        elif kind == "compacted":
            copy_state(self.cloud, self.cloud)
        elif kind in ("site link", "coordinator down"):
            self.inflict(seconds, kind)
        else:
            self.inflict(seconds, "paused" if kind == "killed" else kind, hub.name)
            if kind == "killed":
                hub.start()
            # The process has died, or a proxy has closed the connections of one that cannot come back in time.
            if kind != "link" and self.rng.random() < 0.5:
                self.coordinator.lose_lifeline(hub.name)

    def run(self, seconds, *, fault_rate=0.0, write_rate=0.7):
        for _ in range(seconds // TICK):
            self.now += TICK
            if self.rng.random() < fault_rate:
                self.random_fault()
            if self.rng.random() < write_rate:
                self.write()
            elif self.rng.random() < 0.2:
                self.cloud.advance(self.cloud.version + 1)
            for hub in self.rng.sample(self.hubs, len(self.hubs)):
                if not self.has("paused", hub.name):
                    hub.tick()
            # One that was taken for dead learns of it late, and only the fence stops it.
            believers = [hub for hub in self.leaders() if hub.election.fence.lease not in self.lost_lifeline]
            assert len(believers) <= 1, "two hubs believe that they lead"

    def settle(self):
        self.faults.clear()
        self.run(70)
        self.run(8, write_rate=0)
