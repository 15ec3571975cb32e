"""Keeps the pods of autonomous nodes from eviction, and releases a dead node's, as `tolerations` and `verdicts` say."""

from __future__ import annotations

import dataclasses
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from coordinator.manager import node_conditions
from coordinator.manager.controller import Controller
from coordinator.manager.fleet.objects import KnownHub
from coordinator.manager.state import ClusterState, KnownNode
from coordinator.manager.tolerations import CANCEL_SECONDS, PodTerms, Step, cancels, decide, eviction_time, patch
from coordinator.manager.verdicts import Inquiry, Member, Reason, Review, Verdict
from kubewire.client.rest import Object
from kubewire.reflector.informer import Collection, Informer
from kubewire.runtime.logs import log
from kubewire.runtime.tasks import Pacer, first_of, now
from poolapi.absences import Report
from poolapi.contract import AUTONOMY_DURATION


class Autonomy(Controller):
    """Patches the tolerations of pods on autonomous nodes, so that they are not evicted while the node is cut off.

    Its informer of pods is its own, so that the other controllers neither wait for every pod nor wake for each.
    """

    name = "autonomy"

    def __init__(self, state: ClusterState, may_act: Callable[[], bool]) -> None:
        super().__init__(state, may_act)
        self._reports: dict[str, dict[str, Report]] = {}
        """By the Hub that has them."""
        state.nodes.handlers.append(lambda name, old, new: self._node_changed(name, new))
        state.hubs.handlers.append(lambda name, old, new: self._hub_changed(name, new))
        self._start_over()

    def _start_over(self) -> None:
        self._pods = Informer("pods", self._state.client, lambda: Collection("/api/v1/pods"), self._terms_of)
        self._pods.on_item = self._pod_changed
        self._nodes: dict[str, Member] = {}
        """Empty while autonomy is off."""
        self._on_node: dict[str, set[str]] = defaultdict(set)
        self._node_of: dict[str, str] = {}
        self._to_visit: set[str] = set()
        """Nodes that may have a pod to change."""
        self._cancelled_at: dict[str, float] = {}
        self._inquiry, self._review = Inquiry(), Review(holds_until=-math.inf)
        for name, node in self._state.nodes.items.items():
            self._node_changed(name, node)

    def _terms_of(self, pod: Object) -> PodTerms:
        return PodTerms.of(pod, self._state.settings.namespace)

    @property
    def problems(self) -> list[str]:
        wrong = [
            f"node {name}: {AUTONOMY_DURATION}: {node.terms.problem}; its pods are kept without end"
            for name, node in self._nodes.items()
            if node.terms.problem
        ]
        return list(filter(None, [self._pods.problem, *wrong[:10]]))

    @property
    def node_counts(self) -> list[tuple[str, int]]:
        kept = [each.terms for each in self._nodes.values() if each.terms.seconds is not None]
        absent = sum(each.absent_since is not None for each in kept)
        return [("present", len(kept) - absent), ("absent", absent)]

    @property
    def verdict_counts(self) -> list[tuple[str, int]]:
        counts = Counter(each.verdict.reason for each in self._nodes.values() if each.verdict)
        return [(reason.value, counts[reason]) for reason in Reason]

    async def follow(self) -> None:
        """Runs the informer of pods while the settings have autonomy turned on.

        While it is off, this controller reads no pods, and leaves them as they are for whoever takes over.
        """
        state = self._state

        def in_force() -> object:
            return state.settings.autonomy, state.settings.pool_duration, state.settings.trust_open_yurt_label

        while True:
            seen = in_force()
            self._start_over()
            informers = [self._pods.run()] if state.settings.autonomy else []
            await first_of(*informers, state.changed.until(lambda: in_force() != seen))  # noqa: B023

    def _evidence_changed(self) -> None:
        self._review.holds_until = -math.inf
        self._state.note_change()

    def _node_changed(self, name: str, node: KnownNode | None) -> None:
        settings = self._state.settings
        if not settings.autonomy:
            return
        if node:
            pool = node.pool(settings)
            terms = node.member.terms.with_default(settings.pool_duration if pool else "")
            self._nodes[name] = dataclasses.replace(node.member, terms=terms, pool=pool)
        else:
            self._nodes.pop(name, None)
        self._to_visit.add(name)
        self._evidence_changed()

    def _hub_changed(self, name: str, hub: KnownHub | None) -> None:
        before, reports = self._reports.pop(name, {}), hub.absent_nodes if hub else {}
        if reports:
            self._reports[name] = reports
        if reports != before:
            self._evidence_changed()

    def _pod_changed(self, key: str, terms: PodTerms | None) -> None:
        if earlier := self._node_of.pop(key, ""):
            self._on_node[earlier].discard(key)
            if not self._on_node[earlier]:
                del self._on_node[earlier]
        if terms and terms.node:
            self._node_of[key] = terms.node
            self._on_node[terms.node].add(key)
        else:
            self._cancelled_at.pop(key, None)
        name = self._node_of.get(key, earlier)
        # Which pods an absent node has decides whether its pool is asked about it.
        if (node := self._nodes.get(name)) and (node.is_in_question or self._step(key, name) is not Step.NONE):
            self._to_visit.add(name)
            self._state.note_change()

    async def reconcile(self) -> None:
        nodes, hubs, pods, pacer = self._state.nodes, self._state.hubs, self._pods, Pacer()
        # To act before all is listed would take back the verdicts of the manager that ran before.
        if not (nodes.live and pods.lists and (hubs.lists or hubs.problem)):
            self.due = time.time() + 1 if self._state.settings.autonomy else math.inf
            return
        self._judge()
        absent = [name for name, each in self._nodes.items() if each.terms.seconds and each.terms.absent_since]
        for name in dict.fromkeys([*absent, *self._to_visit]):  # first those whose pods' time is running
            for key in sorted(self._on_node.get(name, ())):
                self._note_deadlines(key, name)
                if nodes.live and self._is_due(key, name):
                    with self._working_on(f"pod {key}"):
                        await self._change(key, name)
                await pacer.breathe()
            if pods is not self._pods:
                return
            if not any(self._step(key, name) is not Step.NONE for key in self._on_node.get(name, ())):
                self._to_visit.discard(name)
        # After the pods, because to keep those is urgent. The write of a verdict starts the round that releases them.
        for name in [name for name, each in self._nodes.items() if each.recorded or each.is_in_question]:
            if nodes.live and pods is self._pods:
                with self._working_on(f"Node {name}"):
                    await self._record(name)
        self.due = min(self.due, self._review.holds_until)

    def _pods_on(self, node: str) -> Iterator[PodTerms]:
        return (self._pods.items[key] for key in self._on_node.get(node, ()))

    def _judge(self) -> None:
        self._review = self._inquiry.review(self._nodes, self._reports, self._pods_on, time.time())
        self._state.ask(self._review.questions)

    def _judge_if_outdated(self) -> None:
        """A round can be long, and nothing may be released on evidence that has turned meanwhile."""
        if self._review.verdicts and time.time() >= self._review.holds_until:
            self._judge()

    def _decide(self, pod: PodTerms, name: str) -> tuple[Step, tuple[float, ...]]:
        if not (node := self._nodes.get(name)):
            return Step.NONE, pod.seconds
        return decide(pod, node.terms, time.time(), self._review.released_from(name, node, pod))

    def _step(self, key: str, name: str) -> Step:
        pod = self._pods.items.get(key)
        return self._decide(pod, name)[0] if pod and pod.node else Step.NONE

    def _pause_left(self, key: str) -> float:
        return self._cancelled_at.get(key, -math.inf) + CANCEL_SECONDS - now()

    def _is_due(self, key: str, name: str) -> bool:
        return self._pause_left(key) <= 0 and self._step(key, name) is not Step.NONE

    def _note_deadlines(self, key: str, name: str) -> None:
        """Asks for a round when the pod's next step may fall due."""
        pod, node, at = self._pods.items.get(key), self._nodes.get(name), time.time()
        deadlines = [at + self._pause_left(key)]
        if pod and node and (since := self._review.released_from(name, node, pod)) is not None:
            deadlines += [eviction_time(pod, since) - CANCEL_SECONDS, eviction_time(pod, since)]
        self.due = min([self.due, *(each for each in deadlines if each > at)])

    async def _change(self, key: str, node_name: str) -> None:
        client, pods, (namespace, _, name) = self._state.client, self._pods, key.partition("/")
        path = f"/api/v1/namespaces/{namespace}/pods/{name}"
        pod = await client.call("GET", path)
        self._judge_if_outdated()
        terms, node = self._terms_of(pod), self._nodes.get(node_name)
        if node and terms.node == node_name:
            step, wanted = self._decide(terms, node_name)
            if step is not Step.NONE:
                pod = await client.call("PATCH", path, patch(pod, step, wanted))
                log.info("changed how long a pod outlasts its node's absence", pod=key, seconds=min(wanted))
                if cancels(terms, node.terms, wanted):
                    self._cancelled_at[key] = now()
        pods.absorb(pod)

    async def _record(self, name: str) -> None:
        """Writes the Node's condition and an Event, but only for a new reason: every site's CNI gets each write."""
        self._judge_if_outdated()
        nodes, node, verdict = self._state.nodes, self._nodes.get(name), self._review.verdicts.get(name)
        if node and node.recorded and not node.is_in_question:
            written = await self._patch_status(name, node_conditions.REMOVAL)
            nodes.absorb(written)
            if node.heard:
                await self._announce(written, None, node.pool)
        elif node and node.is_in_question and verdict and not (node.verdict and node.verdict.reason is verdict.reason):
            written = await self._patch_status(name, node_conditions.condition_patch(verdict, node, time.time()))
            nodes.absorb(written)
            await self._announce(written, verdict, node.pool)

    async def _patch_status(self, name: str, change: Object) -> Object:
        path = f"/api/v1/nodes/{name}/status"
        return await self._state.client.call("PATCH", path, change, content_type=node_conditions.STRATEGIC_MERGE)

    async def _announce(self, node: Object, verdict: Verdict | None, pool: str) -> None:
        event = node_conditions.event(node, verdict, pool, time.time())
        log.info("judged an absent node", node=node["metadata"]["name"], reason=event["reason"], why=event["message"])
        await self._state.client.call("POST", node_conditions.EVENTS, event)
