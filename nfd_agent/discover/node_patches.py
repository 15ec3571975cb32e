"""Computes the patches that bring a Node to what the rules ask, without touching what another writer set.

There are three patches, because they need different permissions. Each carries the Node's resourceVersion and updates
its own sections of the ownership record.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from nfd_agent.api import ownership
from nfd_agent.api.fields import quoted
from nfd_agent.api.quantities import parse_quantity
from nfd_agent.rules.outputs import Outputs

Changes = dict[str, str | None]
BUILTIN = "builtinLabels"
"""The record's section that names the built-in labels that were taken over from NFD."""


@dataclass(frozen=True, slots=True)
class Node:
    """Holds the parts of a Node that `discover` may change."""

    version: str
    labels: dict[str, str]
    annotations: dict[str, str]
    capacity: dict[str, str]
    taints: list[dict[str, str]]
    uid: str = ""

    @classmethod
    def of(cls, found: dict[str, Any]) -> Node:
        metadata, spec, status = found["metadata"], found.get("spec") or {}, found.get("status") or {}
        held = (metadata.get("labels"), metadata.get("annotations"), status.get("capacity"))
        labels, annotations, capacity = (each or {} for each in held)
        taints = spec.get("taints") or []
        return cls(metadata["resourceVersion"], labels, annotations, capacity, taints, metadata.get("uid", ""))


@dataclass(slots=True)
class Patch:
    """Holds one merge patch, what it changes, and what it leaves to other writers."""

    body: dict[str, Any] = field(default_factory=dict)
    """The merge patch. It is empty if there is nothing to write."""
    changes: dict[str, Changes] = field(default_factory=dict)
    """The changes, by section of the ownership record."""
    conflicts: list[str] = field(default_factory=list)


class _Draft:
    """Builds one Patch, together with the ownership record that goes in it."""

    def __init__(self, node: Node, outputs: Outputs, complete: bool) -> None:
        """Raises ValueError if the record cannot be read."""
        self._node, self._outputs, self._complete = node, outputs, complete
        self.earlier = ownership.read_record(node.annotations)
        self._record, self._patch = dict(self.earlier), Patch()

    def settle(
        self,
        section: str,
        wanted: Mapping[str, str],
        present: Mapping[str, str],
        meaning: Callable[[str], object] = str,
        blank: str | None = None,
    ) -> Changes:
        """Returns the changes to one section. An entry is ours while it has the value that we gave it, or `blank`."""
        owned = {
            key: value
            for key, value in self.earlier.get(section, {}).items()
            if key in present and (present[key] == blank or meaning(present[key]) == meaning(value))
        }
        # After an incomplete evaluation our entries stay as they are: the unreadable input may have set them.
        undecided = {key: owned[key] for key in sorted(self._outputs.undecided_among(owned))}
        wanted = {**undecided, **wanted} if self._complete else {**wanted, **owned}
        changes: Changes = {key: None for key in owned if key not in wanted}
        record = self._record[section] = {}
        for key, value in wanted.items():
            differs = key not in present or meaning(present[key]) != meaning(value)
            if key in owned or key not in present:
                record[key] = value
                if differs:
                    changes[key] = value
            elif differs:
                self._patch.conflicts.append(f"{key} is not set: another writer has it as {quoted(present[key])}")
        if changes:
            self._patch.changes[section] = changes
        return changes

    def forget(self, section: str) -> None:
        self._record.pop(section, None)

    def finish(self, *, metadata: dict[str, Changes] | None = None, **parts: dict[str, Any]) -> Patch:
        record = ownership.write_record(self._record)
        if self._patch.changes or record != ownership.write_record(self.earlier):
            own: dict[str, Any] = {"resourceVersion": self._node.version, **(metadata or {})}
            own["annotations"] = own.get("annotations", {}) | {ownership.ANNOTATION: record}
            self._patch.body = {"metadata": own, **parts}
        return self._patch


def metadata_patch(node: Node, outputs: Outputs, complete: bool) -> Patch:
    draft = _Draft(node, outputs, complete)
    labels = draft.settle("labels", outputs.labels, node.labels)
    annotations = draft.settle("annotations", outputs.annotations, node.annotations)
    return draft.finish(metadata={"labels": labels, "annotations": annotations})


def builtin_labels_forgotten(node: Node, outputs: Outputs, complete: bool) -> Patch:
    """Returns the patch after which the built-in labels that came from NFD are no longer kept."""
    draft = _Draft(node, outputs, complete)
    draft.forget(BUILTIN)
    return draft.finish()


def resources_patch(node: Node, outputs: Outputs, complete: bool) -> Patch:
    """Returns the patch of extended resources, which goes to the `status` subresource."""
    draft = _Draft(node, outputs, complete)
    # kubelet sets every extended resource to 0 when it registers again. That does not make them its own.
    changes = draft.settle("resources", outputs.resources, node.capacity, parse_quantity, blank="0")
    return draft.finish(status={"capacity": changes, "allocatable": changes})


def taints_patch(node: Node, outputs: Outputs, complete: bool) -> Patch:
    draft = _Draft(node, outputs, complete)
    present = {f"{each['key']}:{each['effect']}": each for each in node.taints}
    changes = draft.settle("taints", outputs.taints, {name: each.get("value", "") for name, each in present.items()})
    kept = [each for name, each in present.items() if name not in changes]
    added = [taint_of(name, value) for name, value in changes.items() if value is not None]
    return draft.finish(spec={"taints": kept + added})


def taint_of(name: str, value: str) -> dict[str, str]:
    key, _, effect = name.rpartition(":")
    return {"key": key, "value": value, "effect": effect}
