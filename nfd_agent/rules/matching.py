"""Matches a rule's terms against a machine's features."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from nfd_agent.api.fields import prefix_errors, quoted
from nfd_agent.budget import Budget
from nfd_agent.features.model import Features
from nfd_agent.rules.expressions import Expression, IncomparableError
from nfd_agent.rules.model import Term
from nfd_agent.rules.unreadable import UnreadableInputs

Element = dict[str, str]
Elements = dict[str, dict[str, list[Element]]]
"""By domain and feature. Templates run on this."""
_PRESENCE = ("Exists", "DoesNotExist")


@dataclass(slots=True)
class Match:
    """Holds the result of matching a list of terms."""

    why_not: str = ""
    """Why a term did not match. Empty if all did."""
    elements: Elements = field(default_factory=dict)
    """The elements that matched."""
    doubt: str = ""
    """What cannot be known, if that might make the terms match, or match more elements."""
    possible: Elements = field(default_factory=dict)
    """The elements that would then match."""

    @property
    def undecided(self) -> bool:
        """Whether the terms might match if all could be known."""
        return bool(self.why_not and self.doubt)


def match_terms(terms: Sequence[Term], features: Features, unreadable: UnreadableInputs, budget: Budget) -> Match:
    """Something unknown leaves the terms undecided only if all the rest match."""
    match = Match()
    for term in terms:
        budget.spend()
        name = term.feature.lower()
        if unreadable.is_unreadable(name):
            match.why_not = match.doubt = match.why_not or f"{name} cannot be read"
            continue
        if name not in features:
            return Match(f"this machine has no feature {quoted(name)}")
        feature, unknown = _Feature(features, name, budget), unreadable.unknown(name)
        found: list[Element] = []
        needed = might = unreadable.needed_by(term)
        with prefix_errors(name):
            if term.expressions is not None:
                known = dict(term.expressions)
                for each in needed:
                    del known[each]
                found, why_not = feature.satisfying(known)
                if why_not:
                    return Match(f"{name}: {why_not}")
            if term.name:
                budget.spend(len(unknown))
                named, more = feature.named(term.name), list(filter(term.name.holds, unknown))
                if not (named or more):
                    return Match(f"{name}: no name satisfies {term.name.wording}")
                found, might, needed = found + named, might + more, needed + ([] if named else more)
        if needed and not match.why_not:
            match.why_not = match.doubt = _cannot_know(name, needed)
        elif might and not match.doubt:
            match.doubt = _cannot_know(name, might)
        guessed = [{"Name": each, "Value": unknown.get(each, "")} for each in might]
        for spelling in {name, term.feature}:
            domain, _, rest = spelling.partition(".")
            match.elements.setdefault(domain, {}).setdefault(rest, []).extend(found)
            match.possible.setdefault(domain, {}).setdefault(rest, []).extend(found + guessed)
    return match


def _cannot_know(feature: str, elements: Sequence[str]) -> str:
    if feature == "cpu.cpuid":
        return f"{feature}: Linux does not show {', '.join(elements[:5])}"
    return f"{feature}: {quoted(elements[0])} depends on something that cannot be read"


class _Feature:
    """Matches against one feature. Its name can stand for flags, attributes and instances at once."""

    def __init__(self, features: Features, name: str, budget: Budget) -> None:
        self._flags, self._attributes = features.flags.get(name), features.attributes.get(name)
        self._instances, self._budget = features.instances.get(name, []), budget

    def satisfying(self, expressions: Mapping[str, Expression]) -> tuple[list[Element], str]:
        """Returns the elements that satisfy the expressions, and the reason if the term does not match."""
        found, why_not = self._elements(expressions)
        self._budget.spend(len(self._instances) * (1 + len(expressions)))
        instances = [dict(each) for each in self._instances if _first_failure(expressions, each) is None]
        return found + instances, "" if instances else why_not

    def _elements(self, expressions: Mapping[str, Expression]) -> tuple[list[Element], str]:
        if self._flags is None and self._attributes is None:
            return [], f"none of its {len(self._instances)} instances satisfies all expressions"
        flags, attributes = self._flags or frozenset(), self._attributes or {}
        self._budget.spend(len(expressions))
        # A flag that is set settles Exists and DoesNotExist, whatever the attributes say.
        asked = {name: each for name, each in expressions.items() if name not in flags or each.op not in _PRESENCE}
        banned = (name for name, each in expressions.items() if name in flags and each.op == "DoesNotExist")
        failed = next(banned, None)
        if failed is None:
            failed = _first_failure(asked, attributes)
        if failed is not None:
            state = quoted(attributes[failed]) if failed in attributes else "a flag" if failed in flags else "missing"
            return [], f"{quoted(failed)} is {state}, which fails {expressions[failed].wording}"
        found = []
        for name, expression in sorted(expressions.items()):
            if self._flags is not None and expression.holds_for_flag(name in flags):
                found.append({"Name": name})
            if self._attributes is not None and expression.holds(attributes.get(name)):
                found.append({"Name": name, "Value": attributes.get(name, "")})
        return found, ""

    def named(self, expression: Expression) -> list[Element]:
        flags, attributes = self._flags or frozenset(), self._attributes or {}
        self._budget.spend(len(flags) + len(attributes) + sum(map(len, self._instances)))
        found = [{"Name": name} for name in flags if expression.holds(name)]
        found += [{"Name": name, "Value": value} for name, value in attributes.items() if expression.holds(name)]
        found.sort(key=lambda element: element["Name"])
        return found + [dict(each) for each in self._instances if any(map(expression.holds, each))]


def _first_failure(expressions: Mapping[str, Expression], values: Mapping[str, str]) -> str | None:
    """Returns the name of the first element that fails its expression, or None.

    A value that a comparison cannot parse raises ValueError, but only if no other expression rules the match out.
    """
    unreadable = None
    for name, expression in expressions.items():
        try:
            if not expression.holds(values.get(name)):
                return name
        except IncomparableError as error:
            unreadable = unreadable or f"{quoted(name)}: {error}"
    if unreadable:
        raise ValueError(unreadable)
    return None
