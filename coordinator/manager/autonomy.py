"""Keeps the pods of autonomous nodes from eviction, and releases a dead node's, as `tolerations` and `verdicts` say."""

from __future__ import annotations

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from coordinator.manager import node_conditions
from coordinator.manager.controller import Controller
from coordinator.manager.state import ClusterState, node_facts
from coordinator.manager.tolerations import CANCEL_SECONDS, PodTerms, Step, cancels, decide, eviction_time, patch
from coordinator.manager.verdicts import Inquiry, Member, Reason, Review, Verdict
from kubewire.client.rest import Object
from kubewire.reflector.informer import Collection, Informer
from kubewire.runtime.logs import log
from kubewire.runtime.tasks import Pacer, first_of, now
from poolapi.absences import reports_in
from poolapi.contract import AUTONOMY_DURATION
from poolapi.fleet import HUBS


class Autonomy(Controller):
    """Patches the tolerations of pods on autonomous nodes, so that they are not evicted while the node is cut off.

    It has its own informers, so that the other controllers neither wait for every pod of the cluster nor wake for each.
    """

    name = "autonomy"

    def __init__(self, state: ClusterState, may_act: Callable[[], bool]) -> None:
        super().__init__(state, may_act)
        self._forget()

    def _forget(self) -> None:
        client = self._state.client
        self._nodes = Informer("Nodes' taints", client, lambda: Collection("/api/v1/nodes"), self._member)
        self._pods = Informer("pods", client, lambda: Collection("/api/v1/pods"), self._terms_of)
        self._hubs = Informer("Hubs", client, lambda: Collection(HUBS), reports_in)
        self._nodes.on_item, self._pods.on_item = self._node_changed, self._pod_changed
        self._hubs.on_change = self._evidence_changed
        self._on_node: dict[str, set[str]] = defaultdict(set)
        self._node_of: dict[str, str] = {}
        self._to_visit: set[str] = set()
        """Nodes that may have a pod to change."""
        self._cancelled_at: dict[str, float] = {}
        self._inquiry, self._review = Inquiry(), Review(holds_until=-math.inf)

    def _member(self, node: Object) -> Member:
        settings = self._state.settings
        return node_conditions.member(node, node_facts(node).pool(settings), settings.pool_duration)

    def _terms_of(self, pod: Object) -> PodTerms:
        return PodTerms.of(pod, self._state.settings.namespace)

    @property
    def problems(self) -> list[str]:
        wrong = [
            f"node {name}: {AUTONOMY_DURATION}: {node.terms.problem}; its pods are kept without end"
            for name, node in self._nodes.items.items()
            if node.terms.problem
        ]
        return list(filter(None, [self._nodes.problem, self._pods.problem, self._hubs.problem, *wrong[:10]]))

    @property
    def node_counts(self) -> list[tuple[str, int]]:
        kept = [each.terms for each in self._nodes.items.values() if each.terms.seconds is not None]
        absent = sum(each.absent_since is not None for each in kept)
        return [("present", len(kept) - absent), ("absent", absent)]

    @property
    def verdict_counts(self) -> list[tuple[str, int]]:
        counts = Counter(each.verdict.reason for each in self._nodes.items.values() if each.verdict)
        return [(reason.value, counts[reason]) for reason in Reason]

    async def follow(self) -> None:
        """Runs the informers of Nodes, pods and Hubs while the settings have autonomy turned on.

        While it is off, this controller reads nothing, and leaves pods as they are for whoever takes over.
        """
        state = self._state

        def in_force() -> object:
            return state.settings.autonomy, state.settings.pool_duration, state.settings.trust_open_yurt_label

        while True:
            await state.changed.until(lambda: state.settings.autonomy)
            seen = in_force()
            informers = self._nodes.run(), self._pods.run(), self._hubs.run()
            await first_of(*informers, state.changed.until(lambda: in_force() != seen))  # noqa: B023
            self._forget()

    def _evidence_changed(self) -> None:
        self._review.holds_until = -math.inf
        self._state.note_change()

    def _node_changed(self, name: str, node: Member | None) -> None:
        self._to_visit.add(name)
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
        if (node := self._nodes.items.get(name)) and (node.is_in_question or self._step(key, name) is not Step.NONE):
            self._to_visit.add(name)
            self._state.note_change()

    async def reconcile(self) -> None:
        nodes, pods, pacer = self._nodes, self._pods, Pacer()
        # To act before all is listed would take back the verdicts of the manager that ran before.
        if not (nodes.live and pods.lists and (self._hubs.lists or self._hubs.problem)):
            self.due = time.time() + 1 if self._state.settings.autonomy else math.inf
            return
        self._judge()
        absent = [name for name, each in nodes.items.items() if each.terms.seconds and each.terms.absent_since]
        for name in dict.fromkeys([*absent, *self._to_visit]):  # first those whose pods' time is running
            for key in sorted(self._on_node.get(name, ())):
                self._note_deadlines(key, name)
                if nodes.live and self._is_due(key, name):
                    with self._working_on(f"pod {key}"):
                        await self._change(key, name)
                await pacer.breathe()
            if nodes is not self._nodes or pods is not self._pods:
                return
            if not any(self._step(key, name) is not Step.NONE for key in self._on_node.get(name, ())):
                self._to_visit.discard(name)
        # After the pods, because to keep those is urgent. The write of a verdict starts the round that releases them.
        for name in [name for name, each in nodes.items.items() if each.recorded or each.is_in_question]:
            if nodes.live and nodes is self._nodes:
                with self._working_on(f"Node {name}"):
                    await self._record(name)
        self.due = min(self.due, self._review.holds_until)

    def _pods_on(self, node: str) -> Iterator[PodTerms]:
        return (self._pods.items[key] for key in self._on_node.get(node, ()))

    def _judge(self) -> None:
        self._review = self._inquiry.review(self._nodes.items, self._hubs.items, self._pods_on, time.time())
        self._state.ask(self._review.questions)

    def _judge_if_outdated(self) -> None:
        """A round can be long, and nothing may be released on evidence that has turned meanwhile."""
        if self._review.verdicts and time.time() >= self._review.holds_until:
            self._judge()

    def _decide(self, pod: PodTerms, name: str) -> tuple[Step, tuple[float, ...]]:
        if not (node := self._nodes.items.get(name)):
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
        pod, node, at = self._pods.items.get(key), self._nodes.items.get(name), time.time()
        deadlines = [at + self._pause_left(key)]
        if pod and node and (since := self._review.released_from(name, node, pod)) is not None:
            deadlines += [eviction_time(pod, since) - CANCEL_SECONDS, eviction_time(pod, since)]
        self.due = min([self.due, *(each for each in deadlines if each > at)])

    async def _change(self, key: str, node_name: str) -> None:
        client, pods, (namespace, _, name) = self._state.client, self._pods, key.partition("/")
        path = f"/api/v1/namespaces/{namespace}/pods/{name}"
        pod = await client.call("GET", path)
        self._judge_if_outdated()
        terms, node = self._terms_of(pod), self._nodes.items.get(node_name)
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
        nodes, node, verdict = self._nodes, self._nodes.items.get(name), self._review.verdicts.get(name)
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
