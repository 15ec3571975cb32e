"""Holds what the operator has asked `aggregate` to lift, list and count."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction

from kubewire.api.selectors import LabelRequirement, is_label_key, parse_labels
from nfd_agent.aggregate.thresholds import Thresholds, parse_prefix
from nfd_agent.api.derived_labels import FREE, SAME_NODE, Derived
from nfd_agent.api.fields import quoted

_SEVERAL_CAN_QUALIFY = Fraction(1, 2)
Combination = tuple[str, tuple[LabelRequirement, ...]]


@dataclass(frozen=True, slots=True)
class Settings:
    """Says which labels a ManagedCluster gets."""

    thresholds: Thresholds
    combinations: Mapping[str, Sequence[LabelRequirement]] = field(default_factory=dict)
    """By the label that is lifted if one node meets all of its requirements."""
    counted: tuple[str, ...] = ()
    """The prefixes of the labels whose nodes are counted."""
    resources: tuple[str, ...] = ()
    """The extended resources whose free amount is counted."""
    pool_seconds: float = 0
    """How long a pool's node counts while it is cut off."""
    settle_seconds: float = 0
    """How long a node must be back before it gives a new label."""

    def is_listed(self, key: str) -> bool:
        """Returns whether each value gets a key of its own, because several can have enough nodes at once."""
        return self.thresholds.covers(key) and self.thresholds.share(key) <= _SEVERAL_CAN_QUALIFY

    def is_counted(self, key: str) -> bool:
        return key.startswith(self.counted)

    @property
    def needs_availability(self) -> bool:
        """Whether any label depends on a node's state. If none does, the nodes' metadata is enough."""
        return bool(self.combinations or self.counted or self.resources or 0 in self.thresholds.shares.values())


def parse_combination(text: str) -> Combination:
    """Parses `NAME:SELECTOR`."""
    name, _, selector = text.partition(":")
    if not selector.strip() or not is_label_key(SAME_NODE + name):
        raise ValueError(
            f"{quoted(text)} is not NAME:SELECTOR, such as fast-gpu:example.com/gpu=true,example.com/sriov"
        )
    return SAME_NODE + name, tuple(parse_labels(selector))


def parse_counted(text: str) -> str:
    if "=" in text:
        raise ValueError(f"give a label's key or its beginning, not {quoted(text)}; each of its values is counted")
    return parse_prefix(text)[0]


def parse_resource(text: str) -> str:
    if "/" not in text or not is_label_key(text) or not is_label_key(Derived(FREE, 2**63, text).key):
        raise ValueError(f"{quoted(text)} is not an extended resource, such as nvidia.com/gpu")
    return text
