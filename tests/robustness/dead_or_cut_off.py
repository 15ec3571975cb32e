"""A pool, the manager and Kubernetes' evictions on virtual time.

What a hub says of a node and when it writes that, the manager's questions and verdicts, and each step with a pod's
tolerations are the product's own. Power, the LAN, the links, the coordinators and Kubernetes' controllers are models.
"""

import itertools
import math
import random
from dataclasses import dataclass, replace

from coordinator.manager.tolerations import CANCEL_SECONDS, NodeTerms, PodTerms, Step, cancels, decide
from coordinator.manager.verdicts import Inquiry, Member, Recorded
from poolapi.absences import Questions
from poolapi.pod_reports import PodReport, PodReportUpdate
from tests.robustness.history import History, Listed, Release, Site
from yurthub.witness.hearing import Hearing
from yurthub.witness.reports import Reports

TICK, POOL, POOL_DURATION = 2, "shop", 72 * 3600
LAPSE, LEASE, GRACE, LONGEST_BOOT = 6, 40, 50, 480
START = 1_800_000_000
"""The cloud's clock. A history's times are seconds after it."""
_REPORTS = {silent: PodReport(kubelet_silent=silent) for silent in (False, True)}
_NO_QUESTIONS = Questions()
FAULTS = {
    "site link": 2,
    "link": 4,
    "slow link": 2,
    "partition": 3,
    "cable": 2,
    "power": 3,
    "unseen return": 1,
    "site power": 1,
    "hub": 3,
    "kubelet": 1,
    "coordinator": 2,
    "manager": 1,
    "clock": 1,
}


@dataclass
class Pod:
    terms: PodTerms
    evicted_at: float = math.inf
    """When Kubernetes has scheduled that for."""
    cancelled_at: float = -math.inf


class Coordinator:
    def __init__(self, node, down_until):
        self.node, self.down_until, self.polls = node, down_until, {}


class Node:
    """Each `_until` is the time at which a fault ends."""

    def __init__(self, name):
        self.name, self.hearing = name, None
        self.dead_until = self.booting_until = self.kubelet_until = self.hub_until = -1
        self.link_until = self.slow_until = self.kubelet_boots_at = -1
        self.runs = self.kubelet_runs = self.linked = self.healthy = True
        self.link_noticed_at = self.renewed_at = self.kubelet_seen_at = self.searching_until = 0
        self.wall_error, self.coordinator, self.coordinators, self.write = 0, None, [], None
        self.taint_at = math.inf


class World:
    def __init__(self, seed, *, size=None, coordinators=None, broken=()):
        self.rng = rng = random.Random(seed)
        self.now, self.broken = 0, broken
        self.nodes = {name: Node(name) for name in "abcde"[: size or rng.randint(2, 5)]}
        self.site = Site(tuple(self.nodes))
        self.history = History(Listed(0, {}), sites=[self.site])
        self.parted_until = {frozenset(pair): -1 for pair in itertools.combinations(self.nodes, 2)}
        self._cut, self._slow_at = set(), -1
        # The cloud.
        self.members = {
            name: Member(NodeTerms(POOL_DURATION), POOL, True, ("192.0.2.1",), 10250) for name in self.nodes
        }
        self.hubs, self.questions, self.pods = {}, _NO_QUESTIONS, {name: {} for name in self.nodes}
        self.inquiry, self.manager_until, self._settled = Inquiry(), -1, False
        self.own = rng.choice([0, 10, 30, 60, 300])
        self.replicas, self.coordinators = coordinators or rng.choice([1, 2, 2]), []
        self.writes, self.evictions = 0, []

    # Faults

    def inflict(self, seconds, fault, name=None):
        rng, now, site = self.rng, self.now, self.site
        node, until = self.nodes[name or rng.choice(site.nodes)], now + seconds
        match fault:
            case "site link":
                for each in self.nodes.values():
                    each.link_until = max(each.link_until, until + rng.choice([0, 0, 20, 90]))
            case "link":
                node.link_until = max(node.link_until, until)
            case "slow link":
                for each in self.nodes.values() if rng.random() < 0.5 else [node]:
                    each.slow_until = max(each.slow_until, until)
            case "partition":
                side = set(rng.sample(site.nodes, rng.randint(1, len(site.nodes) - 1)))
                self._part([pair for pair in self.parted_until if len(pair & side) == 1], until)
                # Often the uplink is on one side.
                for each in sorted(side) if rng.random() < 0.6 else ():
                    self.nodes[each].link_until = max(self.nodes[each].link_until, until)
            case "cable":
                self._part([pair for pair in self.parted_until if node.name in pair and rng.random() < 0.6], until)
                node.link_until = max(node.link_until, until + rng.choice([0, 200]))
            case "power":
                node.dead_until = max(node.dead_until, until)
                node.link_until = max(node.link_until, until + rng.choice([0, 200]))
            case (
                "unseen return"
            ):  # the node is back on the LAN just as its neighbours' links begin to hold reports back
                node.dead_until = max(node.dead_until, now + 80)
                node.link_until, self._slow_at = max(node.link_until, now + 400), now + 78
            case "site power":
                for each in self.nodes.values():
                    boot = rng.choice([20, 30, 60, rng.randint(60, LONGEST_BOOT)])
                    # kubelet may wait for the network or for the time, long after the hub has started.
                    each.kubelet_boots_at = now + min(seconds, 120) + boot
                    each.booting_until = each.kubelet_boots_at - rng.choice([0, 4, boot - 16])
            case "hub":
                node.hub_until, node.hearing = max(node.hub_until, until), None
            case "kubelet":
                node.kubelet_until = max(node.kubelet_until, until)
            case "coordinator":
                for each in self.coordinators:
                    if rng.random() < 0.7:
                        each.down_until, each.polls = until, {}
            case "manager":
                self.manager_until, self.inquiry = max(self.manager_until, until), Inquiry()
            case "clock":
                node.wall_error = rng.choice([-START, -300, 120, 300, 30 * 86400])

    def _part(self, pairs, until):
        for pair in pairs:
            self.parted_until[pair] = max(self.parted_until[pair], until)

    def mend(self):
        for node in self.nodes.values():
            node.dead_until = node.booting_until = node.kubelet_until = node.hub_until = -1
            node.link_until = node.slow_until = node.kubelet_boots_at = -1
        for each in self.coordinators:
            each.down_until = -1
        self.parted_until, self.manager_until, self._slow_at = dict.fromkeys(self.parted_until, -1), -1, -1

    def run(self, seconds, fault_rate=0, until=lambda: False):
        """`fault_rate` is in faults a second."""
        end = self.now + seconds
        while self.now < end and not until():
            if self.rng.random() < fault_rate * TICK:
                (fault,) = self.rng.choices(list(FAULTS), list(FAULTS.values()))
                self.inflict(self.rng.choice([4, 15, 40, 90, 200, 400]), fault)
            self.now += TICK
            self._physics()
            for node in self.nodes.values():
                self._hub(node)
            self._kubernetes()
            if self.now >= self.manager_until:
                self._manager()

    # What really happens

    def _note(self, spans):
        if spans and spans[-1][1] == self.now - TICK:
            spans[-1] = (spans[-1][0], self.now)
        else:
            spans.append((self.now, self.now))

    def _physics(self):
        now, site = self.now, self.site
        for name, node in self.nodes.items():
            if now == self._slow_at:
                node.slow_until = max(node.slow_until, now + 300)
            node.runs = now >= node.dead_until and now >= node.booting_until
            node.kubelet_runs = node.runs and now >= max(node.kubelet_until, node.kubelet_boots_at)
            if now < max(node.dead_until, node.kubelet_until, min(node.hub_until, node.kubelet_boots_at)):
                self._note(site.down[name])
            if not node.kubelet_runs or now < max(node.hub_until, node.link_until, node.slow_until):
                self._note(site.offline[name])
        self._cut = {pair for pair, until in self.parted_until.items() if now < until}
        for pair in self._cut:
            self._note(site.apart[pair])
        if now < self.manager_until:
            self._note(site.unmanaged)

    def _reaches(self, node, other):
        return other.runs and not (self._cut and frozenset((node.name, other.name)) in self._cut)

    # A hub

    def _hub(self, node):
        now, rng = self.now, self.rng
        if not node.runs or now < node.hub_until:
            node.hearing, node.healthy = None, False
            return
        if node.hearing is None:
            node.hearing = Hearing()
            node.reports = Reports(node.name, node.hearing)
            # Its monotonic clock begins anywhere, and runs a little fast or slow.
            node.origin, node.rate = rng.uniform(-now, 1e6), rng.uniform(0.99, 1.01)
            node.coordinator, node.write, node.linked, node.kubelet_seen_at = None, None, None, now
        clock = node.origin + now * node.rate
        if (linked := now >= node.link_until) != node.linked:
            node.linked, node.link_noticed_at = linked, now + rng.randint(0, 14)
        if now >= node.link_noticed_at:
            node.healthy = linked
        if node.kubelet_runs:
            node.kubelet_seen_at = now
            if linked and node.healthy and now - node.renewed_at >= 10:
                node.renewed_at = now
        self._poll(node, clock)
        if node.healthy:
            node.hearing.note_cloud(clock)
            if linked and now >= node.slow_until:
                node.coordinators = list(self.coordinators)
                if self.questions is not _NO_QUESTIONS or node.reports.asked:
                    node.reports.ask(self.questions)
        if node.write or (node.healthy and not node.reports.idle):
            self._answer(node, clock)

    def _poll(self, node, clock):
        now = self.now
        usable = (each for each in node.coordinators if now >= each.down_until and self._reaches(node, each.node))
        best = next(usable, None)
        if node.coordinator and best is not node.coordinator:
            node.coordinator, node.searching_until = None, now + self.rng.randint(0, 8)
            node.hearing.note_pool(None, clock)
        if best and now >= node.searching_until:
            node.coordinator = best
            best.polls[node.name] = now, _REPORTS[now - node.kubelet_seen_at > LEASE]
            statements = {name: report for name, (at, report) in best.polls.items() if now - at < LAPSE}
            names = tuple(statements)
            node.hearing.note_pool(PodReportUpdate("", names, names, statements), clock)

    def _answer(self, node, clock):
        """As the hub's loop, which waits for each write before it probes again."""
        now = self.now
        if not node.write:
            for question in node.reports.asked:
                if node.hearing.needs_probe(question.node, clock):
                    other = self.nodes[question.node]
                    accepted = self._reaches(node, other) and other.kubelet_runs and "no probe" not in self.broken
                    node.hearing.note_probe(question.node, accepted=accepted, began=clock - TICK, now=clock)
            error = node.wall_error if "reports are dated by the node's clock" in self.broken else -self.rng.random()
            if (reports := node.reports.begin_write(clock, START + now + error)) is None:
                return
            node.write = now + (self.rng.choice([4, 20, 50, 200]) if now < node.slow_until else 0), reports
        arrives, reports = node.write
        if not node.linked:
            node.write = None
        elif now >= arrives or now >= node.slow_until:
            self.hubs[node.name], node.write = {each.node: each for each in reports}, None
            node.reports.written()
            self.writes += 1

    # The cloud

    def _kubernetes(self):
        now = self.now
        for name, node in self.nodes.items():
            member, pods = self.members[name], self.pods[name]
            if member.heard != (heard := now - node.renewed_at <= GRACE):
                node.taint_at = math.inf if heard else now + self.rng.choice([0, 4, 10])
                member = replace(member, heard=heard, terms=NodeTerms(POOL_DURATION))
                self.members[name], self._settled = member, False
            if now >= node.taint_at and member.terms.absent_since is None:
                member = self.members[name] = replace(member, terms=NodeTerms(POOL_DURATION, START + now))
            # A pod is bound only while the manager runs, which patches it at once. Until then nothing keeps it.
            if heard and now - node.renewed_at < 10 and now >= self.manager_until:
                self._place_pods(node, pods)
            for kind, pod in list(pods.items()):
                self._schedule_eviction(pod, member)
                if now >= pod.evicted_at:
                    del pods[kind]
                    self.site.releases.append(Release(name, now, by_kubernetes=True))
                    self.evictions.append((name, kind, now))
                    self.coordinators = [it for it in self.coordinators if kind == "app" or it.node is not node]

    def _place_pods(self, node, pods):
        if "app" not in pods:
            pods["app"], self._settled = Pod(PodTerms(node.name, (self.own,) * 2, None, START + self.now)), False
        if "coordinator" not in pods and len(self.coordinators) < self.replicas:
            terms = PodTerms(node.name, (max(self.own, 30),) * 2, None, START + self.now, ours=True)
            pods["coordinator"], self._settled = Pod(terms), False
            self.coordinators.append(Coordinator(node, self.now + 10))

    def _schedule_eviction(self, pod, member):
        """New seconds never move an eviction. Only a toleration without end cancels it."""
        seconds = pod.terms.seconds[1]
        if member.terms.absent_since is None or seconds == math.inf:
            pod.evicted_at = math.inf
        elif pod.evicted_at == math.inf:
            pod.evicted_at = self.now + seconds

    def _manager(self):
        if self._settled:
            return
        now = START + self.now
        review = self.inquiry.review(self.members, self.hubs, self._pods_on, now)
        self.questions = review.questions.get(POOL, _NO_QUESTIONS)
        for name, member in self.members.items():
            verdict = review.verdicts.get(name)
            if member.recorded and not member.is_in_question:
                member = self.members[name] = replace(member, recorded=None)
            elif verdict and not (member.verdict and member.verdict.reason is verdict.reason):
                member = self.members[name] = replace(member, recorded=Recorded(verdict.reason, now))
            for pod in self.pods[name].values():
                if now >= pod.cancelled_at + CANCEL_SECONDS:
                    self._patch(pod, member, review.released_from(name, member, pod.terms), now)
        # Only to save time: while the cloud hears every node and all pods are patched, a round changes nothing.
        self._settled = all(each.heard for each in self.members.values()) and all(
            pod.terms.seconds[1] == POOL_DURATION for pods in self.pods.values() for pod in pods.values()
        )

    def _pods_on(self, name):
        return (each.terms for each in self.pods[name].values())

    def _patch(self, pod, member, released_from, now):
        terms = pod.terms
        step, wanted = decide(terms, member.terms, now, released_from)
        if step is Step.NONE:
            return
        if cancels(terms, member.terms, wanted):
            pod.cancelled_at = now
        pod.terms = replace(terms, seconds=wanted, own=None if step is Step.UNDO else terms.own or terms.seconds)
        self._schedule_eviction(pod, member)
        if wanted[1] < POOL_DURATION:
            self.site.releases.append(Release(terms.node, self.now))
