"""Parses and checks a rule. Whatever is wrong with it raises a ValueError that names the field."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from nfd_agent.api.fields import mapping, prefix_errors, quoted, sequence, text, text_mapping
from nfd_agent.budget import Budget
from nfd_agent.rules.expressions import Expression, parse_expression
from nfd_agent.template.parser import parse_template
from nfd_agent.template.tree import Template

BACK_REFERENCES = "rule.matched"
_OUTPUTS = ("labels", "labelsTemplate", "vars", "varsTemplate", "annotations", "taints", "extendedResources")


@dataclass(frozen=True, slots=True)
class RuleObject:
    """Holds a NodeFeatureRule unparsed. Its rules are parsed one by one as they run, so a bad one stops no other."""

    name: str
    spec: Any
    origin: str = ""
    """The file that it came from. Empty if it came from the cluster."""

    @classmethod
    def of(cls, found: dict[str, Any]) -> RuleObject:
        return cls(found["metadata"]["name"], found.get("spec"))

    def rules(self) -> list[Any]:
        spec = mapping(self.spec, "spec", ("rules",))
        if "rules" not in spec:
            raise ValueError("it has no spec.rules")
        return sequence(spec["rules"], "spec.rules")


@dataclass(frozen=True, slots=True)
class Term:
    """Holds one entry of `matchFeatures`: a feature, with its `matchExpressions` and `matchName`."""

    feature: str
    expressions: dict[str, Expression] | None
    name: Expression | None

    @property
    def elements(self) -> list[str]:
        """The elements that it asks for by their exact names."""
        return [*(self.expressions or ()), *(self.name.values if self.name and self.name.op == "In" else ())]


@dataclass(frozen=True, slots=True)
class Rule:
    """Holds one parsed rule: what it matches, and what it sets."""

    all_of: list[Term]
    any_of: list[list[Term]]
    labels: dict[str, str]
    labels_template: Template | None
    variables: dict[str, str]
    variables_template: Template | None
    annotations: dict[str, str]
    resources: dict[str, str]
    taints: dict[str, str]
    """The taints' values by `key:effect`, which is what identifies a taint."""

    @property
    def terms(self) -> list[Term]:
        return [term for terms in (self.all_of, *self.any_of) for term in terms]

    @property
    def references(self) -> list[tuple[str, str]]:
        """The feature and the element of each `@` value."""
        values = [each[1:] for each in (*self.labels.values(), *self.resources.values()) if each.startswith("@")]
        return [(".".join(parts[:2]), parts[2]) for each in values if len(parts := each.split(".", 2)) == 3]

    @property
    def features(self) -> set[str]:
        """The features that the rule matches on, or takes an `@` value from."""
        return {term.feature.lower() for term in self.terms} | {feature for feature, _ in self.references}


def parse_rule(raw: Any, budget: Budget) -> Rule:
    found = mapping(raw, "the rule", ("name", "matchFeatures", "matchAny", *_OUTPUTS))
    if not text(found.get("name"), "name"):
        raise ValueError("it has no name")
    any_of = []
    for place, each in enumerate(sequence(found.get("matchAny"), "matchAny")):
        with prefix_errors(f"matchAny[{place}]"):
            any_of.append(_terms(mapping(each, "it", ("matchFeatures",)).get("matchFeatures"), budget))
    return Rule(
        all_of=_terms(found.get("matchFeatures"), budget),
        any_of=any_of,
        labels=text_mapping(found.get("labels"), "labels"),
        labels_template=_template(found, "labelsTemplate", budget),
        variables=text_mapping(found.get("vars"), "vars"),
        variables_template=_template(found, "varsTemplate", budget),
        annotations=text_mapping(found.get("annotations"), "annotations"),
        resources=text_mapping(found.get("extendedResources"), "extendedResources"),
        taints=dict(map(_taint, sequence(found.get("taints"), "taints"))),
    )


def _terms(raw: Any, budget: Budget) -> list[Term]:
    terms = []
    for place, each in enumerate(sequence(raw, "matchFeatures")):
        budget.spend()
        with prefix_errors(f"matchFeatures[{place}]"):
            terms.append(_term(mapping(each, "it", ("feature", "matchExpressions", "matchName")), budget))
    return terms


def _term(found: dict[str, Any], budget: Budget) -> Term:
    feature = text(found.get("feature"), "feature")
    if "." not in feature or not feature.isprintable():
        raise ValueError(f"feature must be a name such as kernel.config, not {quoted(feature)}")
    expressions, name = None, None
    if found.get("matchExpressions") is not None:
        expressions = {}
        for element, raw in mapping(found["matchExpressions"], "matchExpressions").items():
            with prefix_errors(quoted(element)):
                expressions[text(element, "the name")] = parse_expression(raw, budget)
    if found.get("matchName") is not None:
        with prefix_errors("matchName"):
            name = parse_expression(found["matchName"], budget)
    return Term(feature, expressions, name)


def _template(found: dict[str, Any], field: str, budget: Budget) -> Template | None:
    source = text(found.get(field), field)
    with prefix_errors(field):
        budget.spend(len(source))
        return parse_template(source) if source else None


def _taint(raw: Any) -> tuple[str, str]:
    found = text_mapping(mapping(raw, "a taint", ("key", "value", "effect", "timeAdded")), "a taint")
    return f"{found.get('key', '')}:{found.get('effect', '')}", found.get("value", "")
