"""Builds the output of `nfd-agent match` and `nfd-agent clusters` from the parent's ManagedClusters."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kubewire.api.selectors import LabelRequirement
from kubewire.client.apiclient import ApiClient
from kubewire.client.rest import Object
from kubewire.errors import ConfigError
from kubewire.reflector.informer import Collection, Informer
from kubewire.reflector.metadata import collection_path
from nfd_agent.aggregate.thresholds import DEFAULT_PREFIX
from nfd_agent.api import ownership
from nfd_agent.api.derived_labels import Derived
from nfd_agent.api.fields import mapping, moment, prefix_errors, quoted
from nfd_agent.api.managed_cluster import ManagedCluster
from nfd_agent.api.manifests import name_of, objects_among, read_objects
from nfd_agent.api.quantities import parse_quantity
from nfd_agent.api.resources import FEATURE_NAMESPACE, MANAGED_CLUSTERS
from nfd_agent.api.subscriptions import Selector, parse_selector
from nfd_agent.api.unquoted import read_marked
from nfd_agent.cli import match_warnings
from nfd_agent.controller.runner import list_once

Listed = list[tuple[ManagedCluster, Object]]
"""ManagedClusters, each with its status."""
_HARDWARE_PREFIXES = (DEFAULT_PREFIX, f"{FEATURE_NAMESPACE}/")
_NODE_STATES = ("readyNodes", "notReadyNodes", "unknownNodes", "lostNodes")
_MISSED_REPORTS, _REPORT_SECONDS = 3, 180  # after which Clusternet itself no longer trusts a status
_UNITS = {"d": 86400, "h": 3600, "m": 60}


async def list_clusters(client: ApiClient, namespace: str | None) -> Listed:
    """Lists the ManagedClusters in one namespace or in all, and then closes the client."""
    where = Collection(collection_path(MANAGED_CLUSTERS, namespace or ""))
    clusters = Informer("the parent's ManagedClusters", client, lambda: where, _with_status)
    try:
        await list_once(clusters)
    finally:
        await client.close()
    return [found for _, found in sorted(clusters.items.items())]


def _with_status(found: Object) -> tuple[ManagedCluster, Object]:
    return ManagedCluster.of(found), found.get("status") or {}


def read_subscription(path: Path, name: str | None) -> tuple[str, Selector, list[str]]:
    """Returns the name and the selector of a Subscription in a file, and warnings about it. Raises ConfigError."""
    with prefix_errors(path, ConfigError):
        found = [name_of(each) for each in read_objects(path, "Subscription")]
        chosen = [place for place, each in enumerate(found) if name in (None, each)]
        if len(chosen) != 1:
            raise ValueError(f"choose one of its Subscriptions with --name: {', '.join(map(quoted, found[:10]))}")
        spec = mapping(objects_among(read_marked(path), path, "Subscription")[chosen[0]].get("spec"), "spec")
        selector = parse_selector(spec)
    quoting = match_warnings.about_quoting([spec["subscribers"], spec.get("clusterTolerations")])
    return found[chosen[0]], selector, [*dict.fromkeys(quoting), *match_warnings.about_subscription(selector)]


def match(name: str, selector: Selector, warnings: list[str], clusters: Listed, time: float) -> dict[str, Any]:
    rows, warnings = [], list(warnings)
    for cluster, status in clusters:
        selection = selector.select(cluster.labels, cluster.taints, deleting=cluster.deleting)
        rows.append(_identity(cluster) | {"selected": selection.selected, "reasons": list(selection.reasons)})
        if selection.selected:
            warnings += [f"{cluster}: {each}" for each in match_warnings.about_nodes(selector, cluster)]
            if (heard := _Heard.of(status, time)).is_stale:
                warnings.append(f"{cluster}: it was last heard {heard}, so its labels may be out of date")
    selected = [f"{each['namespace']}/{each['name']}" for each in rows if each["selected"]]
    return {"subscription": name, "selected": selected, "clusters": rows, "warnings": warnings}


def match_table(result: dict[str, Any]) -> list[Sequence[object]]:
    rows = [
        (each["namespace"], each["name"], "yes" if each["selected"] else "no", "; ".join(each["reasons"]))
        for each in result["clusters"]
    ]
    return [("NAMESPACE", "CLUSTER", "SELECTED", "WHY NOT"), *rows]


def hardware(clusters: Listed, selector: Sequence[LabelRequirement], time: float) -> dict[str, Any]:
    rows = []
    for cluster, status in clusters:
        if all(each.matches(cluster.labels) for each in selector):
            nodes, heard = status.get("nodeStatistics") or {}, _Heard.of(status, time)
            counts = {
                "nodes": sum(nodes.get(each, 0) for each in _NODE_STATES) if nodes else None,
                "readyNodes": nodes.get("readyNodes", 0) if nodes and not heard.is_stale else None,
            }
            state = {"secondsSinceHeard": heard.age, "stale": heard.is_stale, "deleting": cluster.deleting}
            reported = {"platform": status.get("platform"), "capacity": status.get("capacity") or {}}
            rows.append(_identity(cluster) | counts | state | reported | {"labels": _features(cluster)})
    return {"clusters": rows}


def hardware_table(result: dict[str, Any]) -> list[Sequence[object]]:
    """Returns one row for each feature. Columns that only Clusternet's agent fills are left out if all are empty."""
    rows: list[Sequence[object]] = [("NAMESPACE", "CLUSTER", "READY", "CPU", "MEMORY", "HEARD", "FEATURES")]
    for each in result["clusters"]:
        ready = "-" if each["nodes"] is None else f"{each['readyNodes']}/{each['nodes']}"
        memory = parse_quantity(str(each["capacity"].get("memory")))
        sizes = (each["capacity"].get("cpu", "-"), "-" if memory is None else f"{float(memory) / 2**30:.1f}Gi")
        heard = "-" if each["secondsSinceHeard"] is None else _ago(each["secondsSinceHeard"])
        features = [f"{key}={value}" for key, value in _highest_steps(each["labels"]).items()] or ["-"]
        name = each["name"] + " (being deleted)" * each["deleting"]
        rows.append((each["namespace"], name, "unknown" if each["stale"] else ready, *sizes, heard, features[0]))
        rows += [("",) * 6 + (feature,) for feature in features[1:]]
    reported = any(row[2:6] not in (("-",) * 4, ("",) * 4) for row in rows[1:])
    return rows if reported else [(*row[:2], row[-1]) for row in rows]


@dataclass(frozen=True, slots=True)
class _Heard:
    """Says how long ago Clusternet's agent last reported, and whether that is too long to go by."""

    age: int | None
    is_stale: bool

    @classmethod
    def of(cls, status: Object, time: float) -> _Heard:
        at, conditions = moment(status.get("lastObservedTime")), status.get("conditions") or ()
        age = None if at is None else max(int(time - at), 0)
        late = (age or 0) > _MISSED_REPORTS * (status.get("heartbeatFrequencySeconds") or _REPORT_SECONDS)
        given_up = any((each.get("type"), each.get("status")) == ("Ready", "Unknown") for each in conditions)
        return cls(age, late or given_up)

    def __str__(self) -> str:
        return "at an unknown time" if self.age is None else _ago(self.age)


def _ago(seconds: int) -> str:
    unit, size = next((pair for pair in _UNITS.items() if seconds >= 2 * pair[1]), ("s", 1))
    return f"{seconds // size}{unit} ago"


def _highest_steps(labels: dict[str, str]) -> dict[str, str]:
    """Leaves out each step of a count that a higher one implies."""
    parsed = {key: Derived.parse(key) for key in labels}
    highest = {(each.kind, each.subject): each for each in sorted(filter(None, parsed.values()))}
    return {key: labels[key] for key, each in parsed.items() if not each or highest[each.kind, each.subject] == each}


def _identity(cluster: ManagedCluster) -> dict[str, Any]:
    return {"namespace": cluster.namespace, "name": cluster.name, "id": cluster.id}


def _features(cluster: ManagedCluster) -> dict[str, str]:
    lifted: dict[str, str] = {}
    with contextlib.suppress(ValueError):  # `aggregate` reports a record that cannot be read
        lifted = ownership.read_record(cluster.annotations).get("labels", {})
    labels = sorted(cluster.labels.items())
    return {key: value for key, value in labels if key in lifted or key.startswith(_HARDWARE_PREFIXES)}
