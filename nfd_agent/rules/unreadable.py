"""Keeps rules from matching on features that could not be read, directly or through an earlier rule's result.

Otherwise "taint the node unless an earlier rule found its GPU" would evict the pods of a node whose bus is unreadable.
"""

from __future__ import annotations

from collections.abc import Mapping

from nfd_agent.features.model import Machine
from nfd_agent.rules.model import BACK_REFERENCES, Rule, Term


class UnreadableInputs:
    """Tracks which features and back-references are unknown during one evaluation of the rules."""

    def __init__(self, machine: Machine) -> None:
        self._unreadable = machine.unreadable
        self._unknown = {
            feature: {each: "" for each in sorted(elements) if not machine.features.has(feature, each)}
            for feature, elements in machine.hidden.items()
        }
        self._outputs = self._unknown[BACK_REFERENCES] = {}
        """The labels and vars that an earlier rule might have set."""
        self._partial = set(machine.partial)
        """Features that may have more elements than they show, of which not even the names are known."""

    def is_unreadable(self, feature: str) -> bool:
        return feature in self._unreadable

    def unknown(self, feature: str) -> Mapping[str, str]:
        """Returns the elements that the feature may have or not, each with the value that it would have."""
        return self._unknown.get(feature, {})

    def needed_by(self, term: Term) -> list[str]:
        """Returns the elements on which the term's expressions cannot be decided."""
        feature = term.feature.lower()
        return [
            name
            for name, expression in (term.expressions or {}).items()
            if name in self.unknown(feature) or (feature in self._partial and expression.op == "DoesNotExist")
        ]

    def rule_ran(self, rule: Rule, certain: Mapping[str, str], possible: Mapping[str, str], *, matched: bool) -> None:
        """Takes the labels and vars that the rule has set, and the others that it might have. Call it after each."""
        for name in certain:
            self._outputs.pop(name, None)
        self._outputs |= possible
        # What such a feature holds cannot be tried out, so nothing says what the rule might have set.
        if rule.features & (self._unreadable | self._partial):
            if rule.labels_template or rule.variables_template:
                self._partial.add(BACK_REFERENCES)
            if not matched:
                self._outputs |= rule.labels | rule.variables
