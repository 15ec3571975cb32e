"""Works out what new rules would change: on each node, on the ManagedCluster, and for each Subscription. No I/O.

Each is decided twice, with the present rules and with the new ones, and only the difference is shown. So what the
preview cannot see, such as a node's own rule files, is not blamed on the new rules.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from kubewire.client.rest import Object
from nfd_agent.aggregate.census import Census
from nfd_agent.aggregate.nodes import Node, is_schedulable
from nfd_agent.aggregate.planner import LabelPlanner
from nfd_agent.aggregate.settings import Settings
from nfd_agent.api import ownership
from nfd_agent.api.managed_cluster import ManagedCluster
from nfd_agent.api.subscriptions import parse_selector
from nfd_agent.discover import node_patches, takeover
from nfd_agent.discover.node_patches import Changes
from nfd_agent.features.model import Machine
from nfd_agent.features.node_feature import merged
from nfd_agent.preview.snapshot import Snapshot
from nfd_agent.rules.evaluation import evaluate
from nfd_agent.rules.model import RuleObject

_PATCHES = (node_patches.metadata_patch, node_patches.resources_patch, node_patches.taints_patch)
_MOST_NAMES = 5
_UNWRITABLE = "nothing would change"


@dataclass(frozen=True, slots=True)
class Move:
    """Says that a Subscription would begin or cease to select the cluster. Its field names appear in the JSON."""

    subscription: str
    change: Literal["arrives", "leaves"]
    reason: str


@dataclass(slots=True)
class Effects:
    """Holds what would change. In each set of changes, None removes the key."""

    nodes: dict[str, dict[str, Changes]] = field(default_factory=dict)
    """By node, and then by the kind of entry."""
    unchanged: list[str] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)
    """The nodes whose features the cluster does not have."""
    cluster_labels: Changes = field(default_factory=dict)
    moves: list[Move] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def effects_of(
    proposed: Sequence[RuleObject], snapshot: Snapshot, settings: Settings, nfd_namespace: str, time: float
) -> Effects:
    """A proposed object replaces the cluster's of the same name. `time` is the time of day."""
    effects, rules = Effects(), snapshot.rules | {each.name: each for each in proposed}
    nodes_by_problem: dict[str, list[str]] = defaultdict(list)
    for name, found in sorted(snapshot.nodes.items()):
        if not (machine := _machine(snapshot, name, nfd_namespace)):
            effects.unknown.append(name)
            continue
        before, known_problems = _changes(found, machine, snapshot.rules.values())
        after, problems = _changes(found, machine, rules.values())
        for problem in problems:
            if problem not in known_problems or problem in machine.problems or problem.startswith(_UNWRITABLE):
                nodes_by_problem[problem].append(name)
        differences = {
            section: {
                key: value for key, value in changes.items() if (key, value) not in before.get(section, {}).items()
            }
            for section, changes in after.items()
        }
        if any(differences.values()):
            effects.nodes[name] = {section: each for section, each in differences.items() if each}
        else:
            effects.unchanged.append(name)
    effects.problems = [f"on {_some(names)}: {problem}" for problem, names in nodes_by_problem.items()]
    if effects.unknown:
        remedy = "run `discover` with --publish-features, which is the chart's discover.publishFeatures"
        effects.problems.append(f"the features of {_some(effects.unknown)} are not known, so more may change; {remedy}")
    if snapshot.cluster:
        _add_cluster(effects, snapshot.cluster, snapshot, settings, time)
    return effects


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_MOST_NAMES]) + f" and {len(names) - _MOST_NAMES} more" * (len(names) > _MOST_NAMES)


def _machine(snapshot: Snapshot, node: str, nfd_namespace: str) -> Machine | None:
    objects = snapshot.features_of(node)
    vendors = [each for each in objects if each.writer == "vendor"]
    own = [each for each in objects if each.writer == "discover"] or [
        each for each in objects if each.writer == "worker"
    ]
    return merged(merged(Machine(), own, nfd_namespace), vendors, nfd_namespace) if own else None


def _changes(found: Object, machine: Machine, rules: Iterable[RuleObject]) -> tuple[dict[str, Changes], list[str]]:
    """NFD changes its own entries as `discover` would once it had taken them over."""
    evaluation = evaluate(rules, machine)
    try:
        node = node_patches.Node.of(found)
        _, node = takeover.take_over(
            node, takeover.explained(node, evaluation, machine) if evaluation.has_skipped else None
        )
        outputs = takeover.with_inherited_labels(evaluation.outputs, node, machine)
        patches = [make(node, outputs, evaluation.complete) for make in _PATCHES]
    except ValueError as error:
        return {}, [f"{_UNWRITABLE}: {error}"]
    changes = {section: each for patch in patches for section, each in patch.changes.items()}
    held = [] if evaluation.complete else [f"{_UNWRITABLE} or go until all that the rules need can be read and run"]
    return changes, [*evaluation.problems, *held, *(each for patch in patches for each in patch.conflicts)]


def _applied(entries: Mapping[str, str] | None, changes: Changes) -> dict[str, str]:
    return {key: value for key, value in {**(entries or {}), **changes}.items() if value is not None}


def _add_cluster(
    effects: Effects, cluster: ManagedCluster, snapshot: Snapshot, settings: Settings, time: float
) -> None:
    try:
        owned = ownership.read_record(cluster.annotations).get("labels", {})
    except ValueError as error:
        effects.problems.append(f"the ManagedCluster {cluster} would not change: {error}")
        return
    before, after = (
        LabelPlanner(0, 0).plan(_census(snapshot, settings, changes, time), cluster.labels, owned, 0).changes
        for changes in ({}, effects.nodes)
    )
    if before:
        advice = "give the flags that `aggregate` has, or wait for it"
        effects.problems.append(
            f"with these flags {_some(list(before))} would change under the present rules; {advice}"
        )
    effects.cluster_labels = dict(sorted(after.items() - before.items(), key=lambda pair: pair[0]))
    effects.moves = list(_moves(cluster, _applied(cluster.labels, effects.cluster_labels), snapshot, effects.problems))


def _census(snapshot: Snapshot, settings: Settings, changes: Mapping[str, dict[str, Changes]], time: float) -> Census:
    workers, control_plane = Census(settings, snapshot.claims), Census(settings, snapshot.claims)
    for name, found in snapshot.nodes.items():
        metadata, status, own = found["metadata"], found.get("status") or {}, changes.get(name, {})
        metadata = metadata | {"labels": _applied(metadata.get("labels"), own.get("labels", {}))}
        status = status | {"allocatable": _applied(status.get("allocatable"), own.get("resources", {}))}
        node = Node.of(found | {"metadata": metadata, "status": status}, settings)
        if not node.control_plane_version:
            workers.put(name, node, time)
        elif is_schedulable(found.get("spec") or {}):
            control_plane.put(name, node, time)
    return workers if len(workers) else control_plane


def _moves(cluster: ManagedCluster, labels: dict[str, str], snapshot: Snapshot, problems: list[str]) -> Iterator[Move]:
    for name, found in sorted(snapshot.subscriptions.items()):
        if found["metadata"].get("deletionTimestamp"):
            continue
        try:
            selector = parse_selector(found.get("spec"))
        except ValueError as error:
            problems.append(f"Subscription {name} cannot be read: {error}")
            continue
        was, will = (
            selector.select(each, cluster.taints, deleting=cluster.deleting) for each in (cluster.labels, labels)
        )
        if was.selected != will.selected:
            reason = "; ".join(will.reasons) or f"until now {'; '.join(was.reasons)}"
            late = "; it is Dividing, so once placed it moves only when it is edited or scaled" * selector.is_divided
            yield Move(name, "arrives" if will.selected else "leaves", reason + late)
