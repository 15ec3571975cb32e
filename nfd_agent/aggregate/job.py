"""Watches the nodes and the ManagedCluster, and writes what the planner decides."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

import structlog

from kubewire.api.resources import NODES, PODS
from kubewire.client.apiclient import ApiClient
from kubewire.errors import ApiError
from kubewire.reflector.informer import Collection, Informer
from kubewire.reflector.metadata import collection_path
from kubewire.runtime.tasks import now
from nfd_agent import limits
from nfd_agent.aggregate import vendors
from nfd_agent.aggregate.census import Census
from nfd_agent.aggregate.free_resources import Claim, Claims
from nfd_agent.aggregate.nodes import Node, is_schedulable
from nfd_agent.aggregate.planner import LabelDecision, LabelPlanner, Plan
from nfd_agent.aggregate.settings import Settings
from nfd_agent.api import node_groups, ownership
from nfd_agent.api.managed_cluster import ManagedCluster
from nfd_agent.api.resources import MANAGED_CLUSTERS
from nfd_agent.clusters.parent import Parent
from nfd_agent.controller.job import Job

log = structlog.get_logger()

_ADVICE = "if that is Clusternet's agent, run it with --labels-aggregate-prefix=unused.invalid/"


def pods_informer(child: ApiClient, settings: Settings) -> Informer[Claim | None]:
    return Informer("the pods", child, lambda: Collection(PODS.path), lambda pod: Claim.of(pod, settings.resources))


class Aggregate(Job):
    """Keeps the ManagedCluster's labels in line with the labels of the child cluster's nodes.

    It counts the workers. A cluster with no worker has its schedulable control-plane nodes counted instead.
    """

    def __init__(self, child: ApiClient, parent: Parent, settings: Settings, planner: LabelPlanner) -> None:
        where = Collection(NODES.path, metadata_only=not settings.needs_availability)
        self._nodes = Informer("the nodes", child, lambda: where, lambda found: Node.of(found, settings))
        self._nodes.on_item = self._node_changed
        informers: dict[str, Informer[Any]] = {"nodes": self._nodes, "parent-clusters": parent.clusters}
        self._pods = pods_informer(child, settings) if settings.resources else None
        if self._pods:
            self._pods.handlers.append(self._claim_changed)
            informers["pods"] = self._pods
        super().__init__(informers, [child, parent.client])
        self._child, self._parent, self._settings, self._planner = child, parent, settings, planner
        self._claims = Claims()
        self._workers = self._counted = Census(settings, self._claims)
        self._without_workers = Census(settings, self._claims)
        self._control_plane: dict[str, Node] = {}
        self._was_schedulable: dict[str, bool] = {}
        """Each control-plane node, as `_without_workers` last heard of it."""
        self._schedulable: dict[tuple[str, str], bool] = {}
        """Whether each control-plane node is schedulable, by its name and resourceVersion."""
        self._cluster: ManagedCluster | None = None
        self._plan = Plan()
        self._interruptions = 0
        self._groups_differ_since: float | None = -math.inf

    def _node_changed(self, name: str, node: Node | None) -> None:
        self._control_plane.pop(name, None)
        if node and node.control_plane_version:
            self._control_plane[name] = node
        self._workers.put(name, node if node and not node.control_plane_version else None, time.time())
        self._planner.node_changed(self._workers)

    def _claim_changed(self, _: str, old: Claim | None, new: Claim | None) -> None:
        self._claims.replace(old, new)
        for claim in filter(None, (old, new)):
            self._workers.recount_free(claim.node)
            self._without_workers.recount_free(claim.node)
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
        """Pods that cannot be read hold back only the labels that count free resources."""
        return self._nodes.live and self._parent.clusters.live and self.may_write()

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
        counted.claims_known = not self._pods or self._pods.live
        next_expiry = counted.expire(time.time())
        self._plan = self._planner.plan(counted, cluster.labels, owned, now())
        if next_expiry < math.inf:
            self._plan.due_by(now() + next_expiry - time.time())
        self.problems, self.blocked = _problems(self._plan, cluster), False
        self.notes = list(vendors.notes(counted.vendors, [*cluster.labels, *self._plan.owned], self._settings))
        if many := counted.keys_with_too_many_values():
            cause = f"each has more than {limits.LISTED_VALUES}"
            self.notes.append(f"no more values of {', '.join(many[:10])} are listed or counted: {cause}")

    async def _count_control_plane(self) -> Census:
        """Counts the schedulable control-plane nodes.

        The informer may hold only metadata, which does not say whether a node is schedulable. So each of these few
        nodes is read whole when it changes.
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
        states = {name: schedulable for (name, _), schedulable in self._schedulable.items()}
        for name in self._was_schedulable | states:
            node = self._control_plane[name] if states.get(name) else None
            self._without_workers.put(name, node, time.time(), returns=name in self._was_schedulable)
        self._was_schedulable = states
        return self._without_workers

    async def _is_schedulable(self, name: str) -> bool:
        try:
            return is_schedulable((await self._child.call("GET", f"{NODES.path}/{name}")).get("spec") or {})
        except ApiError as error:
            if error.code != 404:
                raise
            return False

    async def _apply(self, plan: Plan, cluster: ManagedCluster) -> None:
        record = ownership.read_record(cluster.annotations)
        groups = node_groups.write_groups(self._counted.nodes_by_label(plan.owned.items()))
        groups_are_due = self._groups_are_due(groups != cluster.annotations.get(node_groups.ANNOTATION), plan)
        if plan.changes or plan.owned != record.get("labels", {}) or groups_are_due:
            annotations = {ownership.ANNOTATION: ownership.write_record(record | {"labels": plan.owned})}
            annotations[node_groups.ANNOTATION] = groups
            # The resourceVersion makes the patch fail if anyone, such as a new leader, has written since our read.
            metadata = {"resourceVersion": cluster.version, "labels": plan.changes, "annotations": annotations}
            path = f"{collection_path(MANAGED_CLUSTERS, cluster.namespace)}/{cluster.name}"
            self._parent.clusters.absorb(await self.write(self._parent.client, "PATCH", path, {"metadata": metadata}))
            self._groups_differ_since = None
            for key, value in plan.changes.items():
                event = "removed a label" if value is None else "lifted a label"
                log.info(event, cluster=str(cluster), label=key, value=value, why=plan.decisions[key].reason)
        self._planner.applied(plan, now())

    def _groups_are_due(self, differ: bool, plan: Plan) -> bool:
        """Unless a label changes too, new groups wait for the removal delay, so that a flapping node costs no write."""
        if not differ:
            self._groups_differ_since = None
            return False
        if self._groups_differ_since is None:
            self._groups_differ_since = now()
        if now() < (due_at := self._groups_differ_since + self._planner.removal_delay):
            plan.due_by(due_at)
        return now() >= due_at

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
            "notes": self.notes,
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
    for note in sorted({each.note for each in plan.decisions.values() if each.state == "over-limit"}):
        problems.append(f"some labels are not lifted: {note}")
    return problems
