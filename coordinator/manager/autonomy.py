"""Keeps the pods of autonomous nodes from eviction, as `tolerations` decides."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable

from coordinator.manager.controller import Controller
from coordinator.manager.state import ClusterState, node_facts
from coordinator.manager.tolerations import NodeTerms, PodTerms, Step, decide, patch
from kubewire.client.rest import Object
from kubewire.reflector.informer import Collection, Informer
from kubewire.runtime.logs import log
from kubewire.runtime.tasks import Pacer, first_of, now
from poolapi.contract import AUTONOMY_DURATION

_CANCEL_SECONDS = 5.0  # for the taint-eviction controller to see one change before the next hides it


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
        self._nodes = Informer("Nodes' taints", client, lambda: Collection("/api/v1/nodes"), self._terms_of)
        self._pods = Informer("pods", client, lambda: Collection("/api/v1/pods"), PodTerms.of)
        self._nodes.on_item, self._pods.on_item = self._node_changed, self._pod_changed
        self._on_node: dict[str, set[str]] = defaultdict(set)
        self._node_of: dict[str, str] = {}
        self._to_visit: set[str] = set()
        """Nodes that may have a pod to change."""
        self._cancelled_at: dict[str, float] = {}

    def _terms_of(self, node: Object) -> NodeTerms:
        settings = self._state.settings
        return NodeTerms.of(node, settings.pool_duration if node_facts(node).pool(settings) else "")

    @property
    def problems(self) -> list[str]:
        wrong = [
            f"node {name}: {AUTONOMY_DURATION}: {terms.problem}; its pods are kept without end"
            for name, terms in self._nodes.items.items()
            if terms.problem
        ]
        return list(filter(None, [self._nodes.problem, self._pods.problem, *wrong[:10]]))

    @property
    def node_counts(self) -> list[tuple[str, int]]:
        kept = [each for each in self._nodes.items.values() if each.seconds is not None]
        absent = sum(each.absent_since is not None for each in kept)
        return [("present", len(kept) - absent), ("absent", absent)]

    async def follow(self) -> None:
        """Runs the Node and pod informers while the settings have autonomy turned on.

        While it is off, this controller reads nothing, and leaves pods as they are for whoever takes over.
        """
        state = self._state

        def in_force() -> object:
            return state.settings.autonomy, state.settings.pool_duration, state.settings.trust_open_yurt_label

        while True:
            await state.changed.until(lambda: state.settings.autonomy)
            seen = in_force()
            await first_of(self._nodes.run(), self._pods.run(), state.changed.until(lambda: in_force() != seen))  # noqa: B023
            self._forget()

    def _node_changed(self, name: str, terms: NodeTerms | None) -> None:
        self._to_visit.add(name)
        self._state.note_change()

    def _pod_changed(self, key: str, terms: PodTerms | None) -> None:
        if earlier := self._node_of.pop(key, ""):
            self._on_node[earlier].discard(key)
            if not self._on_node[earlier]:
                del self._on_node[earlier]
        if not (terms and terms.node):
            self._cancelled_at.pop(key, None)
            return
        self._node_of[key] = terms.node
        self._on_node[terms.node].add(key)
        node = self._nodes.items.get(terms.node)
        if node and decide(terms, node, time.time())[0] is not Step.NONE:
            self._node_changed(terms.node, node)

    async def reconcile(self) -> None:
        nodes, pods, pacer = self._nodes, self._pods, Pacer()
        absent = [name for name, each in nodes.items.items() if each.seconds and each.absent_since is not None]
        for name in dict.fromkeys([*absent, *self._to_visit]):  # first those whose pods' time is running
            for key in sorted(self._on_node.get(name, ())):
                if nodes.live and self._is_due(key, nodes.items.get(name)):
                    with self._working_on(f"pod {key}"):
                        await self._change(key, name)
                await pacer.breathe()
            if nodes is not self._nodes or pods is not self._pods:
                return
            if not any(self._step(key, nodes.items.get(name)) is not Step.NONE for key in self._on_node.get(name, ())):
                self._to_visit.discard(name)

    def _step(self, key: str, node: NodeTerms | None) -> Step:
        pod = self._pods.items.get(key)
        return decide(pod, node, time.time())[0] if pod and node else Step.NONE

    def _is_due(self, key: str, node: NodeTerms | None) -> bool:
        settled = now() >= self._cancelled_at.get(key, -_CANCEL_SECONDS) + _CANCEL_SECONDS
        return settled and self._step(key, node) is not Step.NONE

    async def _change(self, key: str, node_name: str) -> None:
        client, (namespace, _, name) = self._state.client, key.partition("/")
        path = f"/api/v1/namespaces/{namespace}/pods/{name}"
        pod = await client.call("GET", path)
        terms, node = PodTerms.of(pod), self._nodes.items.get(node_name)
        if node and terms.node == node_name:
            step, wanted = decide(terms, node, time.time())
            if step is not Step.NONE:
                pod = await client.call("PATCH", path, patch(pod, step, wanted))
                log.info("changed how long a pod outlasts its node's absence", pod=key, seconds=min(wanted))
            if step is Step.CANCEL:
                self._cancelled_at[key] = now()
        self._pods.absorb(pod)
