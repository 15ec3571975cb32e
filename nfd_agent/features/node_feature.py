"""Reads a file of NodeFeature objects in place of a machine, and writes a machine as such an object."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kubewire.errors import ConfigError
from nfd_agent.api.fields import mapping, prefix_errors, quoted, sequence, text, text_mapping
from nfd_agent.api.manifests import read_objects
from nfd_agent.api.resources import RULES
from nfd_agent.features.builtin_labels import builtin_labels
from nfd_agent.features.model import Features, Machine

_NODE_LABEL = "nfd.node.kubernetes.io/node-name"


def read_node_feature(path: Path, *, with_builtin_labels: bool = False) -> Machine:
    """Reads one node's NodeFeature objects, and merges them as NFD does. Raises ConfigError."""
    machine, nodes = Machine(), set()
    with prefix_errors(path, ConfigError):
        for found in read_objects(path, "NodeFeature"):
            nodes.add(text_mapping(mapping(found.get("metadata"), "metadata").get("labels"), "labels").get(_NODE_LABEL))
            spec = mapping(found.get("spec"), "spec", ("features", "labels"))
            if not spec:
                raise ValueError("it has neither spec.features nor spec.labels")
            features = mapping(spec.get("features"), "spec.features", ("flags", "attributes", "instances"))
            _merge(features, machine.features)
            machine.labels |= text_mapping(spec.get("labels"), "spec.labels")
    if len(nodes - {None}) > 1:
        raise ConfigError(f"{path}: holds the features of several nodes; it must hold one's")
    if with_builtin_labels:
        machine.labels = builtin_labels(machine.features) | machine.labels
    return machine


def _merge(given: dict[str, Any], features: Features) -> None:
    for name, elements, place in _sets(given, "flags"):
        flags = {text(flag, place) for flag in mapping(elements, place)}
        features.flags[name] = features.flags.get(name, frozenset()) | flags
    for name, elements, place in _sets(given, "attributes"):
        features.attributes.setdefault(name, {}).update(text_mapping(elements, place))
    for name, elements, place in _sets(given, "instances"):
        instances = [mapping(each, f"each of {place}", ("attributes",)) for each in sequence(elements, place)]
        attributes = [text_mapping(each.get("attributes"), place) for each in instances]
        features.instances.setdefault(name, []).extend(attributes)


def _sets(given: dict[str, Any], kind: str) -> Iterator[tuple[str, Any, str]]:
    """Yields each feature's name, its elements, and what to call them in an error message."""
    for name, found in mapping(given.get(kind), f"spec.features.{kind}").items():
        elements = mapping(found, quoted(name), ("elements",)).get("elements")
        yield text(name, "a feature's name"), elements, f"the elements of {quoted(name)}"


def as_node_feature(machine: Machine, node_name: str) -> dict[str, Any]:
    """Returns the machine as a NodeFeature object, which `read_node_feature` can read back."""
    return {
        "apiVersion": RULES.api_version,
        "kind": "NodeFeature",
        "metadata": {"name": node_name, "labels": {_NODE_LABEL: node_name}},
        "spec": {"features": machine.features.as_spec(), "labels": machine.labels},
    }
