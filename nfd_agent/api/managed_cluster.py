"""Holds the parts of Clusternet's ManagedCluster that nfd-agent uses."""

from __future__ import annotations

from dataclasses import dataclass, field

from kubewire.client.rest import Object
from nfd_agent.api import node_groups, ownership
from nfd_agent.api.resources import CLUSTER_ID_LABEL

_OURS = (ownership.ANNOTATION, node_groups.ANNOTATION)


@dataclass(frozen=True, slots=True)
class ManagedCluster:
    """Describes a child cluster as it is registered in the parent."""

    namespace: str
    name: str
    id: str = ""
    labels: dict[str, str] = field(default_factory=dict)
    annotations: dict[str, str] = field(default_factory=dict)
    """Only nfd-agent's own are kept."""
    taints: tuple[Object, ...] = ()
    version: str = ""
    deleting: bool = False

    @classmethod
    def of(cls, found: Object) -> ManagedCluster:
        metadata, spec = found["metadata"], found.get("spec") or {}
        labels, annotations = metadata.get("labels") or {}, metadata.get("annotations") or {}
        return cls(
            namespace=metadata.get("namespace", ""),
            name=metadata["name"],
            id=labels.get(CLUSTER_ID_LABEL) or spec.get("clusterId", ""),
            labels=labels,
            annotations={key: value for key, value in annotations.items() if key in _OURS},
            taints=tuple(spec.get("taints") or ()),
            version=metadata["resourceVersion"],
            deleting=bool(metadata.get("deletionTimestamp")),
        )

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"
