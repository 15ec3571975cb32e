"""Builds the output of `nfd-agent preview`."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from nfd_agent.api.managed_cluster import ManagedCluster
from nfd_agent.discover.node_patches import Changes
from nfd_agent.preview.effects import Effects


def as_json(effects: Effects, cluster: ManagedCluster | None) -> dict[str, Any]:
    return {
        "nodes": effects.nodes,
        "unchangedNodes": effects.unchanged,
        "unknownNodes": effects.unknown,
        "cluster": str(cluster) if cluster else None,
        "clusterLabels": effects.cluster_labels,
        "subscriptions": [dataclasses.asdict(each) for each in effects.moves],
        "problems": effects.problems,
    }


def table(result: dict[str, Any]) -> list[Sequence[object]]:
    rows: list[Sequence[object]] = [("KIND", "NAME", "CHANGE")]
    for node, sections in result["nodes"].items():
        rows += [("node", node, each) for section, changes in sections.items() for each in _described(section, changes)]
    for names, what in ((result["unchangedNodes"], "none"), (result["unknownNodes"], "not known")):
        rows += [("node", names[0] if len(names) == 1 else f"({len(names)} nodes)", what)] if names else []
    if result["cluster"]:
        changes = list(_described("labels", result["clusterLabels"])) or ["none"]
        rows += [("cluster", result["cluster"], each) for each in changes]
    moves = result["subscriptions"]
    return rows + [("subscription", each["subscription"], f"{each['change']}: {each['reason']}") for each in moves]


def _described(section: str, changes: Changes) -> Iterator[str]:
    kind = "" if section == "labels" else f"the {section.removesuffix('s')} "
    for key, value in sorted(changes.items()):
        yield f"loses {kind}{key}" if value is None else f"gains {kind}{key}={value}"
