"""Watches the nodes and the ManagedCluster, and writes what the planner decides."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import structlog

from kubewire.api.resources import NODES
from kubewire.client.apiclient import ApiClient
from kubewire.errors import ApiError
from kubewire.reflector.informer import Collection, Informer
from kubewire.reflector.metadata import collection_path
from kubewire.runtime.tasks import now
from nfd_agent import limits
from nfd_agent.aggregate.label_counts import LabelCounts
from nfd_agent.aggregate.nodes import Node, is_schedulable
from nfd_agent.aggregate.planner import LabelDecision, LabelPlanner, Plan
from nfd_agent.aggregate.thresholds import Thresholds
from nfd_agent.api import ownership
from nfd_agent.api.managed_cluster import ManagedCluster
from nfd_agent.api.resources import MANAGED_CLUSTERS
from nfd_agent.clusters.parent import Parent
from nfd_agent.controller.job import Job

log = structlog.get_logger()

_ADVICE = "if that is Clusternet's agent, run it with --labels-aggregate-prefix=unused.invalid/"


class Aggregate(Job):
    """Keeps the ManagedCluster's labels in line with the labels of the child cluster's nodes.

    It counts the workers. A cluster with no worker has its schedulable control-plane nodes counted instead.
    """

    def __init__(self, child: ApiClient, parent: Parent, thresholds: Thresholds, planner: LabelPlanner) -> None:
        where = Collection(NODES.path, metadata_only=True)
        self._nodes = Informer("the nodes", child, lambda: where, lambda found: Node.of(found, thresholds))
        self._nodes.on_item = self._node_changed
        super().__init__({"nodes": self._nodes, "parent-clusters": parent.clusters}, [child, parent.client])
        self._child, self._parent, self._planner = child, parent, planner
        self._workers = self._counted = LabelCounts(thresholds)
        self._control_plane: dict[str, Node] = {}
        self._schedulable: dict[tuple[str, str], bool] = {}
        """Whether each control-plane node is schedulable, by its name and resourceVersion."""
        self._cluster: ManagedCluster | None = None
        self._plan = Plan()
        self._interruptions = 0

    def _node_changed(self, name: str, node: Node | None) -> None:
        self._control_plane.pop(name, None)
        if node and node.control_plane_version:
            self._control_plane[name] = node
        self._workers.put(name, node.labels if node and not node.control_plane_version else None)
        self._planner.node_changed(self._workers)

    async def step(self) -> float | None:
        await self._decide()
        if self._plan.ends_held_value and self._can_write:
            await self._nodes.confirm()
            await self._decide()  # a stalled link may have delivered newer events before that answer
        if self._cluster and self._can_write:
            await self._apply(self._plan, self._cluster)
        due_at = self._plan.due_at
        return max(due_at - now(), 0) if due_at is not None and self._nodes.live else None

    @property
    def _can_write(self) -> bool:
        return self.live and self.may_write()

    async def _decide(self) -> None:
        """Makes a plan. While the parent is unreachable it uses the last state seen, so removal delays keep running."""
        counted = self._workers if len(self._workers) or not self._nodes.live else await self._count_control_plane()
        if self._interruptions != self._nodes.interruptions:
            self._interruptions = self._nodes.interruptions
            self._planner.restart_delays()
        if not self._nodes.live or not self._parent.clusters.lists:
            return
        try:
            cluster = self._parent.own_cluster()
            owned = ownership.read_record(cluster.annotations).get("labels", {})
        except ValueError as error:
            self._planner.restart_delays()
            self.problems, self.blocked, self._cluster, self._plan = [str(error)], True, None, Plan()
            return
        self._counted, self._cluster = counted, cluster
        self._plan = self._planner.plan(counted, cluster.labels, owned, now())
        self.problems, self.blocked = _problems(self._plan, cluster), False

    async def _count_control_plane(self) -> LabelCounts:
        """Counts the schedulable control-plane nodes.

        The informer holds only metadata, which does not say whether a node is schedulable. So each of these few nodes
        is read whole when it changes.
        """
        while True:
            versions = [(name, node.control_plane_version) for name, node in self._control_plane.items()]
            unread = [each for each in versions if each not in self._schedulable]
            if not unread:
                break
            self._schedulable[unread[0]] = await self._is_schedulable(unread[0][0])
        self._schedulable = {each: self._schedulable[each] for each in versions}
        if len(self._workers):
            return self._workers  # a worker joined during the reads
        counts = LabelCounts(self._workers.thresholds)
        for (name, _), schedulable in self._schedulable.items():
            if schedulable:
                counts.put(name, self._control_plane[name].labels)
        return counts

    async def _is_schedulable(self, name: str) -> bool:
        try:
            return is_schedulable((await self._child.call("GET", f"{NODES.path}/{name}")).get("spec") or {})
        except ApiError as error:
            if error.code != 404:
                raise
            return False

    async def _apply(self, plan: Plan, cluster: ManagedCluster) -> None:
        record = ownership.read_record(cluster.annotations)
        if plan.changes or plan.owned != record.get("labels", {}):
            annotations = {ownership.ANNOTATION: ownership.write_record(record | {"labels": plan.owned})}
            # The resourceVersion makes the patch fail if anyone, such as a new leader, has written since our read.
            metadata = {"resourceVersion": cluster.version, "labels": plan.changes, "annotations": annotations}
            path = f"{collection_path(MANAGED_CLUSTERS, cluster.namespace)}/{cluster.name}"
            self._parent.clusters.absorb(await self.write(self._parent.client, "PATCH", path, {"metadata": metadata}))
            for key, value in plan.changes.items():
                event = "removed a label" if value is None else "lifted a label"
                log.info(event, cluster=str(cluster), label=key, value=value, why=plan.decisions[key].reason)
        self._planner.applied(plan, now())

    @property
    def unfinished(self) -> bool:
        return any(each.state == "held" for each in self._plan.decisions.values())

    def _decisions(self) -> dict[str, LabelDecision]:
        """Returns the plan's decisions, plus the labels that too few nodes have, which a plan skips."""
        keys = self._counted.all_keys() if self._cluster else []
        rare = {key: LabelDecision("below-threshold", self._counted.best(key, None)) for key in keys}
        return dict(sorted((rare | self._plan.decisions).items()))

    def status(self) -> dict[str, Any]:
        decisions = {
            key: {
                "state": each.state,
                "value": each.count.value,
                "having": each.count.having,
                "needed": each.count.needed,
                "reason": each.reason,
            }
            for key, each in self._decisions().items()
        }
        return {
            "cluster": str(self._cluster) if self._cluster else None,
            "nodes": len(self._counted),
            "counting": "workers" if self._counted is self._workers else "schedulable control-plane nodes",
            "labels": {key: each["value"] for key, each in decisions.items() if each["state"] in ("lifted", "held")},
            "changes": self._plan.changes,
            "decisions": decisions,
        }

    def report(self) -> list[Sequence[object]]:
        rows = [(f"{key}={each.count.value}", each.state, each.reason) for key, each in self._decisions().items()]
        return [("LABEL", "STATE", "WHY"), *rows]

    def states(self) -> Counter[str]:
        return Counter(each.state for each in self._decisions().values())


def _problems(plan: Plan, cluster: ManagedCluster) -> list[str]:
    problems = []
    if contested := [key for key, each in plan.decisions.items() if each.state == "contested"]:
        problems.append(f"backing off: another writer keeps undoing {', '.join(contested[:10])}; {_ADVICE}")
    for key, each in plan.decisions.items():
        if each.state == "foreign" and each.count.value != cluster.labels[key]:
            problems.append(f"{key} is not lifted: {each.note}")
    if any(each.state == "over-limit" for each in plan.decisions.values()):
        problems.append(f"some labels are not lifted: the limit is {limits.ENTRIES}")
    return problems
