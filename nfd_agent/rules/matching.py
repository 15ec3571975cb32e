"""Trying a rule's terms on a machine's features."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from nfd_agent.budget import Budget
from nfd_agent.features.model import Features
from nfd_agent.fields import inside, quoted
from nfd_agent.rules.expressions import Expression
from nfd_agent.rules.model import Term

Element = dict[str, str]


@dataclass(slots=True)
class Match:
    why_not: str = ""
    """Empty if all terms matched."""
    elements: dict[str, dict[str, list[Element]]] = field(default_factory=dict)
    """What templates see: by domain and feature, the matches of every term."""


def match_terms(terms: Sequence[Term], features: Features, budget: Budget) -> Match:
    match = Match()
    for term in terms:
        budget.spend()
        name = term.feature.lower()
        if name not in features:
            return Match(f"this machine has no feature {quoted(name)}")
        feature = _Feature(features, name, budget)
        found: list[Element] = []
        with inside(name):
            if term.expressions is not None:
                found, why_not = feature.satisfying(term.expressions)
                if why_not:
                    return Match(f"{name}: {why_not}")
            if term.name:
                named = feature.named(term.name)
                if not named:
                    return Match(f"{name}: no name satisfies {term.name.wording}")
                found += named
        for spelling in {name, term.feature}:
            domain, _, rest = spelling.partition(".")
            match.elements.setdefault(domain, {}).setdefault(rest, []).extend(found)
    return match


class _Feature:
    """One name can stand for flags, attributes and instances at once."""

    def __init__(self, features: Features, name: str, budget: Budget) -> None:
        self._flags, self._attributes = features.flags.get(name), features.attributes.get(name)
        self._instances, self._budget = features.instances.get(name, []), budget

    def satisfying(self, expressions: Mapping[str, Expression]) -> tuple[list[Element], str]:
        """The elements that match, or why there are none."""
        found, why_not = self._elements(expressions)
        instances = [dict(each) for each in self._instances if self._instance_satisfies(each, expressions)]
        return found + instances, "" if instances else why_not

    def _elements(self, expressions: Mapping[str, Expression]) -> tuple[list[Element], str]:
        if self._flags is None and self._attributes is None:
            return [], f"none of its {len(self._instances)} instances satisfies all expressions"
        found = []
        for name, expression in sorted(expressions.items()):
            self._budget.spend()
            value = (self._attributes or {}).get(name)
            is_flag = name in (self._flags or ())
            hits = []
            if self._flags is not None and expression.holds_for_flag(is_flag):
                hits.append({"Name": name})
            with inside(quoted(name)):
                if self._attributes is not None and expression.holds(value):
                    hits.append({"Name": name, "Value": value or ""})
            if not hits or (expression.op == "DoesNotExist" and (is_flag or value is not None)):
                state = quoted(value) if value is not None else "a flag that is set" if is_flag else "missing"
                return [], f"{quoted(name)} is {state}, which fails {expression.wording}"
            found += hits
        return found, ""

    def _instance_satisfies(self, instance: Element, expressions: Mapping[str, Expression]) -> bool:
        self._budget.spend(1 + len(expressions))
        # Comparisons come last, so that a device which the others rule out cannot put the rule in error.
        ordered = sorted(expressions.items(), key=lambda pair: pair[1].op.startswith(("G", "L")))
        return all(expression.holds(instance.get(name)) for name, expression in ordered)

    def named(self, expression: Expression) -> list[Element]:
        flags, attributes = self._flags or frozenset(), self._attributes or {}
        self._budget.spend(len(flags) + len(attributes) + sum(map(len, self._instances)))
        found = [{"Name": name} for name in flags if expression.holds(name)]
        found += [{"Name": name, "Value": value} for name, value in attributes.items() if expression.holds(name)]
        found.sort(key=lambda element: element["Name"])
        return found + [dict(each) for each in self._instances if any(map(expression.holds, each))]
