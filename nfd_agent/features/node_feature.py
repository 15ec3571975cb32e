"""Reads and merges NodeFeature objects, from a file or a cluster, and writes a machine as such an object."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec

from kubewire.errors import ConfigError
from nfd_agent.api import ownership
from nfd_agent.api.fields import mapping, prefix_errors, quoted, sequence, text, text_mapping
from nfd_agent.api.manifests import name_of, read_objects
from nfd_agent.api.resources import NFD_ANNOTATIONS, NODE_FEATURES, qualified
from nfd_agent.features.model import Features, Machine

Writer = Literal["discover", "worker", "vendor"]
"""The first two describe the whole machine: nfd-agent and NFD's worker. Any other writer adds to that."""
DEFAULT_NAMESPACE = "node-feature-discovery"
NODE_LABEL = f"{NFD_ANNOTATIONS}/node-name"
PUBLISHED_LABEL = f"{ownership.NAMESPACE}/published"
"""Marks an object that `discover` wrote, named after its node. It has no NODE_LABEL, so nothing else acts on it."""
_WORKER_VERSION = f"{NFD_ANNOTATIONS}/worker.version"
_UNKNOWN = f"{ownership.NAMESPACE}/unknown"


class _Unknown(msgspec.Struct, frozen=True, rename="camel"):
    """The annotation that says what `discover` could not find out: a stored format, with `Machine`'s fields."""

    version: int = 1
    unreadable: list[str] = []
    partial: list[str] = []
    hidden: dict[str, list[str]] = {}
    labels_complete: bool = True
    undecided: list[str] = []
    has_skipped_rules: bool = False
    inheritable: dict[str, str] | None = None


@dataclass(frozen=True, slots=True)
class NodeFeature:
    """Holds one NodeFeature object."""

    namespace: str
    name: str
    node: str
    writer: Writer
    content: Machine

    @classmethod
    def parse(cls, found: dict[str, Any]) -> NodeFeature:
        """Raises ValueError."""
        spec = mapping(found.get("spec"), "spec")
        features = _features(mapping(spec.get("features"), "spec.features", ("flags", "attributes", "instances")))
        content = Machine(features, qualified(text_mapping(spec.get("labels"), "spec.labels")))
        if written := _marks(found, "annotations").get(_UNKNOWN):
            _add_unknown(written, content)
        return cls(*_identity(found), content)

    @classmethod
    def of(cls, found: dict[str, Any]) -> NodeFeature:
        """Reads a cluster's object. If it cannot be read, that is its content's problem."""
        try:
            return cls.parse(found)
        except ValueError as error:
            namespace, name, node, writer = _identity(found)
            problem = f"cannot read the NodeFeature {namespace}/{name}: {error}"
            return cls(namespace, name, node, writer, Machine(labels_complete=False, problems=[problem]))


def _identity(found: dict[str, Any]) -> tuple[str, str, str, Writer]:
    namespace = text(mapping(found.get("metadata"), "metadata").get("namespace"), "metadata.namespace")
    return namespace, name_of(found), node_of(found), writer_of(found)


def _marks(found: dict[str, Any], kind: str) -> dict[str, str]:
    return text_mapping(mapping(found.get("metadata"), "metadata").get(kind), kind)


def node_of(found: dict[str, Any]) -> str:
    return name_of(found) if writer_of(found) == "discover" else _marks(found, "labels").get(NODE_LABEL, "")


def writer_of(found: dict[str, Any]) -> Writer:
    if PUBLISHED_LABEL in _marks(found, "labels"):
        return "discover"
    return "worker" if _WORKER_VERSION in _marks(found, "annotations") else "vendor"


def merged(first: Machine, objects: Iterable[NodeFeature], nfd_namespace: str) -> Machine:
    """Adds the objects in NFD's order, in which a later one wins: NFD's own namespace first, and then by name."""
    machine = Machine()
    features = machine.features
    ordered = sorted(objects, key=lambda each: (each.namespace != nfd_namespace, each.name, each.namespace))
    for part in (first, *(each.content for each in ordered)):
        for name, flags in part.features.flags.items():
            features.flags[name] = features.flags.get(name, frozenset()) | flags
        for name, attributes in part.features.attributes.items():
            features.attributes.setdefault(name, {}).update(attributes)
        for name, instances in part.features.instances.items():
            features.instances.setdefault(name, []).extend(instances)
        machine.labels |= qualified(part.labels)
        machine.labels_complete &= part.labels_complete
        machine.undecided |= part.undecided
        machine.has_skipped_rules |= part.has_skipped_rules
        machine.inheritable = part.inheritable if machine.inheritable is None else machine.inheritable
        machine.unreadable |= part.unreadable
        machine.partial |= part.partial
        machine.hidden |= part.hidden
        machine.problems += part.problems
    return machine


def read_node_feature(path: Path, nfd_namespace: str = DEFAULT_NAMESPACE) -> Machine:
    """Reads and merges one node's NodeFeature objects. Raises ConfigError."""
    objects = []
    with prefix_errors(path, ConfigError):
        for found in read_objects(path, "NodeFeature"):
            if not mapping(found.get("spec"), "spec", ("features", "labels")):
                raise ValueError("it has neither spec.features nor spec.labels")
            objects.append(NodeFeature.parse(found))
    if len({each.node for each in objects} - {""}) > 1:
        raise ConfigError(f"{path}: holds the features of several nodes; it must hold one's")
    return merged(Machine(), objects, nfd_namespace)


def _features(given: dict[str, Any]) -> Features:
    features = Features()
    for name, elements, place in _sets(given, "flags"):
        features.flags[name] = frozenset(text(flag, place) for flag in mapping(elements, place))
    for name, elements, place in _sets(given, "attributes"):
        features.attributes[name] = text_mapping(elements, place)
    for name, elements, place in _sets(given, "instances"):
        instances = [mapping(each, f"each of {place}", ("attributes",)) for each in sequence(elements, place)]
        features.instances[name] = [text_mapping(each.get("attributes"), place) for each in instances]
    return features


def _sets(given: dict[str, Any], kind: str) -> Iterator[tuple[str, Any, str]]:
    """Yields each feature's name, its elements, and what to call them in an error message."""
    for name, found in mapping(given.get(kind), f"spec.features.{kind}").items():
        elements = mapping(found, quoted(name), ("elements",)).get("elements")
        yield text(name, "a feature's name"), elements, f"the elements of {quoted(name)}"


def _add_unknown(written: str, machine: Machine) -> None:
    try:
        unknown = msgspec.json.decode(written, type=_Unknown)
    except (msgspec.DecodeError, RecursionError):
        raise ValueError(f"its annotation {_UNKNOWN} is damaged") from None
    if unknown.version != _Unknown().version:
        raise ValueError(f"its annotation {_UNKNOWN} has version {unknown.version}, from another release of nfd-agent")
    machine.unreadable, machine.partial = set(unknown.unreadable), set(unknown.partial)
    machine.hidden = {feature: frozenset(elements) for feature, elements in unknown.hidden.items()}
    machine.labels_complete, machine.undecided = unknown.labels_complete, set(unknown.undecided)
    machine.has_skipped_rules, machine.inheritable = unknown.has_skipped_rules, unknown.inheritable


def as_node_feature(machine: Machine, node_name: str) -> dict[str, Any]:
    """Returns the machine as a NodeFeature object, which `read_node_feature` can read back."""
    hidden = {feature: sorted(elements) for feature, elements in machine.hidden.items()}
    unknown = _Unknown(
        unreadable=sorted(machine.unreadable),
        partial=sorted(machine.partial),
        hidden=hidden,
        labels_complete=machine.labels_complete,
        undecided=sorted(machine.undecided),
        has_skipped_rules=machine.has_skipped_rules,
        inheritable=machine.inheritable,
    )
    annotations = {_UNKNOWN: msgspec.json.encode(unknown).decode()}
    return {
        "apiVersion": NODE_FEATURES.api_version,
        "kind": "NodeFeature",
        "metadata": {"name": node_name, "labels": {NODE_LABEL: node_name}, "annotations": annotations},
        "spec": {"features": machine.features.as_spec(), "labels": machine.labels},
    }
