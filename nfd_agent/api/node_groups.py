"""Reads and writes the annotation that says which of a ManagedCluster's labels are found together on one node.

It is a stored format. Nodes with the same lifted labels form a group, and version 1 gives for each label the groups
that have it, as the bits of a hexadecimal number. A label that every group has is left out, so a cluster of like nodes
has no annotation.
"""

from __future__ import annotations

import json
from collections.abc import Mapping

from kubewire.limits import KIB
from nfd_agent.api import ownership

ANNOTATION = f"{ownership.NAMESPACE}/node-groups"
_VERSION = 1
_MOST_GROUPS, _LARGEST = 256, 32 * KIB
_TOO_MANY = json.dumps({"version": _VERSION, "labels": None}, separators=(",", ":"))


def write_groups(nodes_by_label: Mapping[str, int]) -> str | None:
    """Takes each label's nodes as the bits of a number. Returns the annotation's value, or None if none is needed."""
    sets = sorted(set(nodes_by_label.values()) - {0})
    everywhere = -1
    for nodes in sets:
        everywhere &= nodes
    if everywhere:
        return None
    groups = {0: -1}  # for each choice among `sets`, as bits, the nodes that are in just those
    for place, nodes in enumerate(sets):
        halves = [((choice | 1 << place, group & nodes), (choice, group & ~nodes)) for choice, group in groups.items()]
        groups = {choice: group for pair in halves for choice, group in pair if group}
        if len(groups) > _MOST_GROUPS:
            return _TOO_MANY
    # A group adds nothing if another has all of its labels and more.
    fullest = [groups[each] for each in groups if not any(each & other == each != other for other in groups)]
    labels = sorted((key, nodes) for key, nodes in nodes_by_label.items() if nodes)
    fullest.sort(key=lambda group: [not group & nodes for _, nodes in labels])  # so that no node's place shows
    bits = {key: sum(1 << place for place, group in enumerate(fullest) if group & nodes) for key, nodes in labels}
    partial = {key: f"{each:x}" for key, each in bits.items() if each.bit_count() < len(fullest)}
    encoded = json.dumps({"version": _VERSION, "labels": partial}, separators=(",", ":"))
    return encoded if len(encoded) <= _LARGEST else _TOO_MANY


def read_groups(annotations: Mapping[str, str]) -> dict[str, int] | None:
    """Returns the groups of each label that not all have. None if that is not known."""
    if ANNOTATION not in annotations:
        return {}
    try:
        found = json.loads(annotations[ANNOTATION])
        return {key: int(each, 16) for key, each in found["labels"].items()} if found["version"] == _VERSION else None
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return None
