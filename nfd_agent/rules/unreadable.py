"""Keeps rules from matching on features that could not be read, directly or through an earlier rule's result.

Otherwise "taint the node unless an earlier rule found its GPU" would evict the pods of a node whose bus is unreadable.
"""

from __future__ import annotations

from nfd_agent.api.fields import quoted
from nfd_agent.features.model import Machine
from nfd_agent.rules.model import BACK_REFERENCES, Rule, Term


class UnreadableInputs:
    """Tracks which features and back-references are unknown during one evaluation of the rules."""

    def __init__(self, machine: Machine) -> None:
        self._unreadable = machine.unreadable
        self._hidden = {
            feature: frozenset(each for each in elements if not machine.features.has(feature, each))
            for feature, elements in machine.hidden.items()
        }
        self._partial = set(machine.partial)
        """Features that may have more elements than they show."""
        self._outputs: set[str] = set()
        """The labels and vars that an earlier rule might have set."""

    def hidden(self, feature: str) -> frozenset[str]:
        """Returns the elements that Linux does not show, and that no NodeFeature object has told of."""
        return self._hidden.get(feature, frozenset())

    def why_undecidable(self, term: Term) -> str:
        """Returns why the term cannot be decided, or an empty string if it can."""
        feature = term.feature.lower()
        if feature in self._unreadable:
            return f"{feature} cannot be read"
        for name, expression in (term.expressions or {}).items():
            may_be_there = feature in self._partial and expression.op == "DoesNotExist"
            if may_be_there or (feature == BACK_REFERENCES and name in self._outputs):
                return f"{feature}: {quoted(name)} depends on something that cannot be read"
        return ""

    def rule_ran(self, rule: Rule, *, matched: bool, undecided: bool) -> None:
        """Marks the rule's results as unknown if it depends on anything unknown. Call it after each rule."""
        incomplete = rule.features & (self._unreadable | self._partial)
        if undecided or incomplete or any(map(self.why_undecidable, rule.terms)):
            if rule.labels_template or rule.variables_template:
                self._partial.add(BACK_REFERENCES)
            if not matched:
                self._outputs |= {*rule.labels, *rule.variables}
