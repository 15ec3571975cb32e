"""Says which clusters a Subscription selects, by its subscribers' affinities and its tolerations."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from kubewire.api.selectors import LabelRequirement, is_label_key, is_label_value
from kubewire.runtime.flags import suggestion
from nfd_agent.api.fields import mapping, prefix_errors, quoted, sequence, text, text_mapping, texts
from nfd_agent.api.resources import RULES

_OPERATORS: dict[str, Literal["in", "notin", "exists", "absent"]] = {
    "In": "in",
    "NotIn": "notin",
    "Exists": "exists",
    "DoesNotExist": "absent",
}
_SPEC = """
    subscribers clusterTolerations feeds schedulerName schedulingBySubGroup schedulingStrategy dividingScheduling
    priority preemptionPolicy
"""
Affinity = tuple[LabelRequirement, ...]


@dataclass(frozen=True, slots=True)
class Selection:
    """Says whether a Subscription selects one cluster, and if not, why."""

    reasons: tuple[str, ...] = ()
    """Why the cluster is not selected. Empty if it is."""
    may_stay: bool = True
    """Whether the cluster may keep what it was already given. A NoSchedule taint bars only new deliveries."""

    @property
    def selected(self) -> bool:
        return not self.reasons


@dataclass(frozen=True, slots=True)
class Selector:
    """Selects clusters by a Subscription's affinities and tolerations."""

    affinities: tuple[Affinity | None, ...]
    """One for each subscriber. None, for a subscriber with no affinity, selects nothing; an empty one selects all."""
    tolerations: tuple[dict[str, str], ...] = ()
    scheduler: str = "default"
    is_divided: bool = False
    """Whether its replicas are divided. Clusternet then places it again only when it is edited or scaled."""
    by_subgroup: bool = False
    namespaces: tuple[str, ...] = ()
    """Those of its feeds."""

    def select(
        self, labels: Mapping[str, str], taints: Sequence[dict[str, Any]], *, deleting: bool = False
    ) -> Selection:
        failures = [list(_failures(each, labels)) for each in self.affinities]
        if all(failures):
            several = len(failures) > 1
            reasons = [f"subscriber {place}: " * several + ", ".join(each) for place, each in enumerate(failures, 1)]
            return Selection(tuple(reasons) or ("there are no subscribers",), may_stay=False)
        barring = [
            taint
            for taint in taints
            if taint.get("effect") in ("NoSchedule", "NoExecute")
            and not any(_tolerates(each, taint) for each in self.tolerations)
        ]
        reasons = [f"the taint {each.get('key')}:{each['effect']} is not tolerated" for each in barring]
        reasons += ["it is being deleted"] * deleting
        return Selection(tuple(reasons), may_stay=all(each["effect"] == "NoSchedule" for each in barring))


def parse_selector(spec: Any) -> Selector:
    """Parses a Subscription's spec. Raises ValueError."""
    found = mapping(spec, "spec")
    for key in found.keys() - set(_SPEC.split()):
        # Only likely typos are refused, since any other unknown field may come from a later Clusternet.
        if hint := suggestion(key[:100], ("subscribers", "clusterTolerations")):
            raise ValueError(f"spec has an unknown field {quoted(key)}{hint}")
    if "subscribers" not in found:
        raise ValueError("it has no spec.subscribers")
    affinities = []
    for number, each in enumerate(sequence(found["subscribers"], "spec.subscribers"), 1):
        with prefix_errors(f"subscriber {number}"):
            raw = mapping(each, "it", ("clusterAffinity", "weight", "subGroupStrategy")).get("clusterAffinity")
            affinities.append(None if raw is None else _affinity(raw))
    tolerations = sequence(found.get("clusterTolerations"), "spec.clusterTolerations")
    return Selector(
        tuple(affinities),
        tuple(map(_toleration, tolerations)),
        scheduler=text(found.get("schedulerName"), "spec.schedulerName") or "default",
        is_divided=found.get("schedulingStrategy") == "Dividing",
        by_subgroup=text(found.get("schedulingBySubGroup"), "spec.schedulingBySubGroup").lower() == "true",
        namespaces=_namespaces(found.get("feeds")),
    )


def _namespaces(feeds: Any) -> tuple[str, ...]:
    """They serve only for advice, so a wrong feed is passed over. A HelmChart's is not that of its pods."""
    objects = [each for each in feeds if isinstance(each, dict)] if isinstance(feeds, list) else []
    named = [each.get("namespace") for each in objects if each.get("kind") != "HelmChart"]
    return tuple(dict.fromkeys(each for each in named if each and isinstance(each, str)))


def rule_feeds(spec: Any) -> frozenset[str]:
    """Returns the names of the NodeFeatureRules among a Subscription's feeds. Raises ValueError."""
    feeds = [mapping(each, "a feed") for each in sequence(mapping(spec, "spec").get("feeds"), "spec.feeds")]
    return frozenset(
        text(each.get("name"), "a feed's name")
        for each in feeds
        if each.get("kind") == "NodeFeatureRule" and str(each.get("apiVersion")).startswith(f"{RULES.group}/")
    )


def _affinity(raw: Any) -> Affinity:
    found = mapping(raw, "clusterAffinity", ("matchLabels", "matchExpressions"))
    labels = text_mapping(found.get("matchLabels"), "matchLabels")
    requirements = [_requirement(key, "In", [value]) for key, value in labels.items()]
    for each in sequence(found.get("matchExpressions"), "matchExpressions"):
        given = mapping(each, "an expression", ("key", "operator", "values"))
        key, operator = text(given.get("key"), "key"), text(given.get("operator"), "operator")
        requirements.append(_requirement(key, operator, texts(given.get("values"), "values")))
    return tuple(requirements)


def _requirement(key: str, operator: str, values: list[str]) -> LabelRequirement:
    if not is_label_key(key):
        raise ValueError(f"{quoted(key)} is not a label key")
    if operator not in _OPERATORS:
        raise ValueError(f"{quoted(operator)} is not one of the operators {', '.join(_OPERATORS)}")
    if bool(values) != (operator in ("In", "NotIn")):
        raise ValueError(f"{operator} takes no values" if values else f"{operator} needs values")
    for value in values:
        if not is_label_value(value):
            raise ValueError(f"{quoted(value)} is not a label value")
    return LabelRequirement(key, _OPERATORS[operator], frozenset(values))


def _failures(affinity: Affinity | None, labels: Mapping[str, str]) -> Iterator[str]:
    if affinity is None:
        yield "there is no clusterAffinity"
    for each in affinity or ():
        if each.matches(labels):
            continue
        if each.key not in labels:
            yield f"it has no label {each.key}"
        elif each.operator == "in":
            yield f"{each.key} is {labels[each.key]!r}, not {' or '.join(map(repr, sorted(each.values)))}"
        else:
            yield f"{each.key} is {labels[each.key]!r}, which is ruled out"


def _toleration(raw: Any) -> dict[str, str]:
    known = ("key", "operator", "value", "effect", "tolerationSeconds")
    found = text_mapping(mapping(raw, "a toleration", known), "a toleration")
    if found.get("operator", "") not in ("", "Equal", "Exists"):
        raise ValueError(f"a toleration's operator must be Equal or Exists, not {quoted(found['operator'])}")
    return found


def _tolerates(toleration: Mapping[str, str], taint: Mapping[str, Any]) -> bool:
    if any(toleration.get(part) and toleration[part] != taint.get(part) for part in ("key", "effect")):
        return False
    return toleration.get("operator") == "Exists" or toleration.get("value", "") == taint.get("value", "")
