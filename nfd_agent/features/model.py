"""Holds a machine's features, which have names such as `kernel.config`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


@dataclass(slots=True)
class Features:
    """Holds NFD's three kinds of feature: flags, attributes and instances."""

    flags: dict[str, frozenset[str]] = field(default_factory=dict)
    attributes: dict[str, dict[str, str]] = field(default_factory=dict)
    instances: dict[str, list[dict[str, str]]] = field(default_factory=dict)

    def __contains__(self, name: str) -> bool:
        return name in self.flags or name in self.attributes or name in self.instances

    def has(self, feature: str, element: str) -> bool:
        holders = (self.flags.get(feature, ()), self.attributes.get(feature, ()), *self.instances.get(feature, ()))
        return any(element in each for each in holders)

    def only(self, wanted: Callable[[str], bool]) -> Features:
        return Features(
            {name: each for name, each in self.flags.items() if wanted(name)},
            {name: each for name, each in self.attributes.items() if wanted(name)},
            {name: each for name, each in self.instances.items() if wanted(name)},
        )

    def as_spec(self) -> dict[str, Any]:
        """Returns the features in the form of a NodeFeature's `spec.features`."""
        return {
            "flags": {name: {"elements": {flag: {} for flag in sorted(each)}} for name, each in self.flags.items()},
            "attributes": {name: {"elements": each} for name, each in self.attributes.items()},
            "instances": {
                name: {"elements": [{"attributes": instance} for instance in each]}
                for name, each in self.instances.items()
            },
        }


@dataclass(slots=True)
class Machine:
    """Holds the result of reading one machine: its features, and what could not be read."""

    features: Features = field(default_factory=Features)
    labels: dict[str, str] = field(default_factory=dict)
    """The labels that are set without a rule."""
    labels_complete: bool = True
    undecided: set[str] = field(default_factory=set)
    """Labels that it might have without a rule, if all could be known. One that ends in `*` is a prefix."""
    has_skipped_rules: bool = False
    """Whether one of the worker configuration's own rules could not be run."""
    inheritable: dict[str, str] | None = None
    """The built-in labels that the worker's configuration allows. None if there is no configuration."""
    unreadable: set[str] = field(default_factory=set)
    """Features that the machine may have, but that could not be read."""
    partial: set[str] = field(default_factory=set)
    """Features of which only a part could be read."""
    hidden: dict[str, frozenset[str]] = field(default_factory=dict)
    """By feature, the elements that Linux does not show. The machine may have them or not."""
    problems: list[str] = field(default_factory=list)
