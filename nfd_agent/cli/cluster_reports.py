"""Builds the output of `nfd-agent match` and `nfd-agent clusters` from the parent's ManagedClusters."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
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
from nfd_agent.api.fields import prefix_errors, quoted
from nfd_agent.api.managed_cluster import ManagedCluster
from nfd_agent.api.manifests import name_of, read_objects
from nfd_agent.api.quantities import parse_quantity
from nfd_agent.api.resources import MANAGED_CLUSTERS
from nfd_agent.api.subscriptions import Selector, parse_selector
from nfd_agent.controller.runner import list_once
from nfd_agent.rules.outputs import FEATURE_NAMESPACE

Listed = list[tuple[ManagedCluster, Object]]
"""ManagedClusters, each with its status."""
_HARDWARE_PREFIXES = (DEFAULT_PREFIX, f"{FEATURE_NAMESPACE}/")
_NODE_STATES = ("readyNodes", "notReadyNodes", "unknownNodes", "lostNodes")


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


def read_subscription(path: Path, name: str | None) -> tuple[str, Selector]:
    """Returns the name and the selector of a Subscription in a file. Raises ConfigError."""
    with prefix_errors(path, ConfigError):
        found = [(name_of(each), each) for each in read_objects(path, "Subscription")]
        chosen = [pair for pair in found if name in (None, pair[0])]
        if len(chosen) != 1:
            names = ", ".join(quoted(each) for each, _ in found[:10])
            raise ValueError(f"choose one of its Subscriptions with --name: {names}")
        return chosen[0][0], parse_selector(chosen[0][1].get("spec"))


def match(name: str, selector: Selector, clusters: Listed) -> dict[str, Any]:
    rows = []
    for cluster, _ in clusters:
        selection = selector.select(cluster.labels, cluster.taints)
        rows.append(_identity(cluster) | {"selected": selection.selected, "reasons": list(selection.reasons)})
    selected = [f"{each['namespace']}/{each['name']}" for each in rows if each["selected"]]
    return {"subscription": name, "selected": selected, "clusters": rows}


def match_table(result: dict[str, Any]) -> list[Sequence[object]]:
    rows = [
        (each["namespace"], each["name"], "yes" if each["selected"] else "no", "; ".join(each["reasons"]))
        for each in result["clusters"]
    ]
    return [("NAMESPACE", "CLUSTER", "SELECTED", "WHY NOT"), *rows]


def hardware(clusters: Listed, selector: Sequence[LabelRequirement]) -> dict[str, Any]:
    rows = []
    for cluster, status in clusters:
        if all(each.matches(cluster.labels) for each in selector):
            nodes = status.get("nodeStatistics") or {}
            counts = {
                "nodes": sum(nodes.get(each, 0) for each in _NODE_STATES),
                "readyNodes": nodes.get("readyNodes", 0),
            }
            reported = {"platform": status.get("platform"), "capacity": status.get("capacity") or {}}
            known = counts if nodes else dict.fromkeys(counts)
            rows.append(_identity(cluster) | known | reported | {"labels": _features(cluster)})
    return {"clusters": rows}


def hardware_table(result: dict[str, Any]) -> list[Sequence[object]]:
    """Returns one row for each feature. Columns that only Clusternet's agent fills are left out if all are empty."""
    rows: list[Sequence[object]] = [("NAMESPACE", "CLUSTER", "READY", "CPU", "MEMORY", "FEATURES")]
    for each in result["clusters"]:
        ready = "-" if each["nodes"] is None else f"{each['readyNodes']}/{each['nodes']}"
        memory = parse_quantity(str(each["capacity"].get("memory")))
        sizes = (each["capacity"].get("cpu", "-"), "-" if memory is None else f"{float(memory) / 2**30:.1f}Gi")
        features = [f"{key}={value}" for key, value in each["labels"].items()] or ["-"]
        rows.append((each["namespace"], each["name"], ready, *sizes, features[0]))
        rows += [("",) * 5 + (feature,) for feature in features[1:]]
    reported = any(each["nodes"] is not None or each["capacity"] for each in result["clusters"])
    return rows if reported else [(*row[:2], row[-1]) for row in rows]


def _identity(cluster: ManagedCluster) -> dict[str, Any]:
    return {"namespace": cluster.namespace, "name": cluster.name, "id": cluster.id}


def _features(cluster: ManagedCluster) -> dict[str, str]:
    lifted: dict[str, str] = {}
    with contextlib.suppress(ValueError):  # `aggregate` reports a record that cannot be read
        lifted = ownership.read_record(cluster.annotations).get("labels", {})
    labels = sorted(cluster.labels.items())
    return {key: value for key, value in labels if key in lifted or key.startswith(_HARDWARE_PREFIXES)}
