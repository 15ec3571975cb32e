"""Collects what rules ask to have on a node, and applies NFD's restrictions and our limits to it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from kubewire.api.selectors import is_label_key, is_label_value
from nfd_agent import limits
from nfd_agent.api import ownership
from nfd_agent.api.fields import quoted
from nfd_agent.api.quantities import parse_quantity
from nfd_agent.api.resources import FEATURE_NAMESPACE, qualified
from nfd_agent.features.model import Features

_PROFILE_NAMESPACE = "profile.node.kubernetes.io"
_EFFECTS = ("NoSchedule", "PreferNoSchedule", "NoExecute")
_NAME_FORM = "at most 63 letters, digits, '-', '_' and '.', with a letter or digit at each end"
_RECORD_OVERHEAD = 6  # the quotes, colon and comma around an entry


@dataclass(slots=True)
class Outputs:
    """Holds labels, annotations, extended resources and taints for a node."""

    labels: dict[str, str] = field(default_factory=dict)
    annotations: dict[str, str] = field(default_factory=dict)
    resources: dict[str, str] = field(default_factory=dict)
    taints: dict[str, str] = field(default_factory=dict)
    """The taints' values by `key:effect`."""
    undecided: set[str] = field(default_factory=set)
    """The keys, of any of these kinds, that depend on something unknown. A node keeps those that it has.

    One that ends in `*` stands for all that begin so.
    """

    def undecided_among(self, keys: Iterable[str]) -> set[str]:
        prefixes = tuple(each[:-1] for each in self.undecided if each.endswith("*"))
        return {key for key in keys if key in self.undecided or key.startswith(prefixes)}


class OutputCollector:
    """Collects the rules' outputs; a later one wins. It checks them at the end, when `@` values can be looked up."""

    def __init__(self) -> None:
        self._asked: dict[str, dict[str, tuple[str, str]]] = {kind: {} for kind in _CHECKS}

    def add(self, origin: str, outputs: Outputs) -> None:
        named = {"label": outputs.labels, "annotation": outputs.annotations, "extended resource": outputs.resources}
        for kind, entries in named.items():
            self._asked[kind] |= {key: (value, origin) for key, value in qualified(entries).items()}
        self._asked["taint"] |= {key: (value, origin) for key, value in outputs.taints.items()}

    def allowed(self, features: Features) -> tuple[Outputs, list[str]]:
        """Returns the outputs that may be set, and a message for those that may not."""
        kept: dict[str, dict[str, str]] = {kind: {} for kind in _CHECKS}
        problems, size = [], 0
        for kind, check in _CHECKS.items():
            for key, (asked, origin) in self._asked[kind].items():
                try:
                    value = check(key, asked, features)
                except ValueError as error:
                    problems.append(f"{origin}: the {kind} {quoted(key)} is left out: {error}")
                    continue
                needed = len(key) + len(ascii(value)) + _RECORD_OVERHEAD
                if len(kept[kind]) >= limits.ENTRIES or size + needed > limits.RECORD:
                    limit = f"{limits.ENTRIES} of a kind and {limits.RECORD} bytes in all"
                    problems.append(f"{origin}: {kind}s from {quoted(key)} on are left out: the limit is {limit}")
                    break
                kept[kind][key], size = value, size + needed
        return Outputs(kept["label"], kept["annotation"], kept["extended resource"], kept["taint"]), problems


def _within(key: str, *namespaces: str) -> bool:
    own = key.partition("/")[0]
    return any(own == each or own.endswith(f".{each}") for each in namespaces)


def _check_key(key: str, *open_namespaces: str) -> None:
    if not is_label_key(key):
        raise ValueError(f"a key is a lower-case domain, '/', and {_NAME_FORM}")
    if _within(key, "kubernetes.io") and not _within(key, *open_namespaces):
        raise ValueError(f"of kubernetes.io, only {' and '.join(open_namespaces)} may be used")


def _check_value(value: str) -> str:
    if not is_label_value(value):
        raise ValueError(f"its value {quoted(value)} must be {_NAME_FORM}")
    return value


def _looked_up(value: str, features: Features) -> str:
    if not value.startswith("@"):
        return value
    parts = value[1:].split(".", 2)
    if len(parts) < 3:
        raise ValueError(f"{quoted(value)} is not of the form @domain.feature.element")
    found = features.attributes.get(f"{parts[0]}.{parts[1]}", {}).get(parts[2])
    if found is None:
        raise ValueError(f"this machine has no attribute {quoted(value[1:])}")
    return found


def check_label_key(key: str) -> None:
    """Raises ValueError unless both NFD and the apiserver let a node set this label."""
    _check_key(key, FEATURE_NAMESPACE, _PROFILE_NAMESPACE)
    if _within(key, "k8s.io"):
        raise ValueError("a node may not label itself under k8s.io")  # the apiserver would refuse the whole patch


def _label(key: str, value: str, features: Features) -> str:
    check_label_key(key)
    return _check_value(_looked_up(value, features))


def _annotation(key: str, value: str, _: Features) -> str:
    _check_key(key, FEATURE_NAMESPACE)
    if _within(key, ownership.NAMESPACE):
        raise ValueError("that namespace is nfd-agent's own")
    if len(value.encode()) > limits.ANNOTATION_VALUE:
        raise ValueError(f"its value is longer than the limit of {limits.ANNOTATION_VALUE} bytes")
    return value


def _resource(key: str, value: str, features: Features) -> str:
    _check_key(key, FEATURE_NAMESPACE)
    value = _looked_up(value, features)
    amount = parse_quantity(value)
    if amount is None or amount.denominator != 1 or not 0 <= amount < 2**63:
        raise ValueError(f"{quoted(value)} is not a whole quantity such as 4 or 2Gi")
    return value


def _taint(identity: str, value: str, _: Features) -> str:
    key, _colon, effect = identity.rpartition(":")
    if "/" not in key:
        raise ValueError(f"a taint's key needs a namespace, such as {FEATURE_NAMESPACE}/")
    _check_key(key, FEATURE_NAMESPACE)
    if effect not in _EFFECTS:
        raise ValueError(f"its effect must be one of {', '.join(_EFFECTS)}")
    return _check_value(value)


_CHECKS: dict[str, Callable[[str, str, Features], str]] = {
    "label": _label,
    "taint": _taint,
    "extended resource": _resource,
    "annotation": _annotation,
}
