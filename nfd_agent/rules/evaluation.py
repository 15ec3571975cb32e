"""Runs all rules on one machine's features."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from nfd_agent import limits
from nfd_agent.api.fields import prefix_errors, quoted
from nfd_agent.api.resources import qualified
from nfd_agent.budget import Budget
from nfd_agent.features.model import Features, Machine
from nfd_agent.rules.matching import Match, match_terms
from nfd_agent.rules.model import BACK_REFERENCES, Rule, RuleObject, parse_rule
from nfd_agent.rules.outputs import OutputCollector, Outputs
from nfd_agent.rules.spelling import misspellings
from nfd_agent.rules.unreadable import UnreadableInputs
from nfd_agent.template.execution import render
from nfd_agent.template.tree import Template

_MOST_PROBLEMS = 100
_MOST_MISSPELLINGS = 5
_STEPS_AN_ENTRY = 25  # each entry that a template makes is kept, so this bounds memory too


@dataclass(frozen=True, slots=True)
class RuleResult:
    """Says whether one rule matched, and if not, why. Its field names appear in the status JSON."""

    object: str
    rule: str
    result: Literal["matched", "unmatched", "error"]
    reason: str = ""


@dataclass(slots=True)
class Evaluation:
    """Holds the result of running all rules on one machine."""

    outputs: Outputs = field(default_factory=Outputs)
    variables: dict[str, str] = field(default_factory=dict)
    rule_results: list[RuleResult] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    complete: bool = True
    """False if something that could not be read or run might have given more outputs."""


def evaluate(objects: Iterable[RuleObject], machine: Machine) -> Evaluation:
    run = _Pass(machine)
    for each in sorted(objects, key=lambda found: found.name):
        run.run_object(each)
    return run.finish()


class _Pass:
    """Runs the rules one after another, and passes each one's labels and vars on as back-references."""

    def __init__(self, machine: Machine) -> None:
        self._unreadable, self._unreadable_inputs = machine.unreadable, UnreadableInputs(machine)
        self._features = dataclasses.replace(machine.features, attributes=dict(machine.features.attributes))
        self._earlier = dict(machine.features.attributes.get(BACK_REFERENCES, {}))
        self._collector = OutputCollector()
        self._collector.add("the machine's own labels", Outputs(machine.labels))
        self._result = Evaluation(problems=list(machine.problems), complete=machine.labels_complete)
        self._undecided = set(machine.undecided)
        self._steps_left = limits.PASS_STEPS

    def run_object(self, found: RuleObject) -> None:
        origin = f"{found.origin}: " * bool(found.origin) + f"NodeFeatureRule {quoted(found.name)}"
        try:
            rules = found.rules()
        except ValueError as error:
            self._result.rule_results.append(RuleResult(found.name, "", "error", str(error)))
            self._result.problems.append(f"{origin} is skipped: {error}")
            return
        for number, raw in enumerate(rules, 1):
            if self._steps_left <= 0:
                cause = f"all rules together need more than the limit of {limits.PASS_STEPS} steps"
                self._result.problems.append(f"{origin} is skipped from rule {number} on: {cause}")
                self._result.complete = False
                return
            name = str(raw.get("name") or "") if isinstance(raw, dict) else ""
            self._run_rule(raw, found.name, name, f"{origin}, rule {quoted(name) if name else number}")

    def _run_rule(self, raw: Any, owner: str, name: str, origin: str) -> None:
        budget = Budget(limits.RULE_STEPS)
        try:
            why_not = self._apply(parse_rule(raw, budget), origin, budget)
        except (ValueError, RecursionError) as error:
            cause = str(error) if isinstance(error, ValueError) else "its template is nested too deeply"
            self._result.rule_results.append(RuleResult(owner, name, "error", cause))
            self._result.problems.append(f"{origin} is skipped: {cause}")
        else:
            self._result.rule_results.append(RuleResult(owner, name, "unmatched" if why_not else "matched", why_not))
            # As in NFD, the feature is there once any rule has run, whether or not that matched.
            self._features.attributes[BACK_REFERENCES] = self._earlier
        self._steps_left -= budget.spent

    def _apply(self, rule: Rule, origin: str, budget: Budget) -> str:
        """Runs a rule and collects its outputs. Returns why it did not match, or an empty string if it did."""
        if rule.features & self._unreadable:
            self._result.complete = False
        mistakes = itertools.islice(misspellings(rule, self._features, budget), _MOST_MISSPELLINGS)
        self._result.problems += [f"{origin}: {each}" for each in dict.fromkeys(mistakes)]
        matches, verdict = _match(rule, self._features, self._unreadable_inputs, budget)
        self._unreadable_inputs.rule_ran(rule, matched=not verdict.why_not, undecided=verdict.undecided)
        if verdict.undecided:
            self._undecided |= {*qualified(rule.labels | rule.annotations | rule.resources), *rule.taints}
            if self._result.complete:  # otherwise the cause is a problem already
                self._result.problems.append(f"{origin} cannot be decided: {verdict.why_not}")
        if verdict.why_not:
            return verdict.why_not
        with prefix_errors("labelsTemplate"):
            labels = _expand(rule.labels_template, matches, budget) | rule.labels
        with prefix_errors("varsTemplate"):
            variables = _expand(rule.variables_template, matches, budget) | rule.variables
        self._collector.add(origin, Outputs(labels, rule.annotations, rule.resources, rule.taints))
        self._earlier |= labels | variables
        self._result.variables |= variables
        return ""

    def finish(self) -> Evaluation:
        self._result.outputs, refused = self._collector.allowed(self._features)
        self._result.outputs.undecided = self._undecided
        problems = self._result.problems = self._result.problems + refused
        if len(problems) > _MOST_PROBLEMS:
            problems[_MOST_PROBLEMS:] = [f"and {len(problems) - _MOST_PROBLEMS} more problems"]
        return self._result


def _match(rule: Rule, features: Features, unreadable: UnreadableInputs, budget: Budget) -> tuple[list[Match], Match]:
    """Returns the matches that the rule's templates run on, and one that says whether the rule as a whole matches."""
    tried = []
    for terms in rule.any_of:
        tried.append(match_terms(terms, features, unreadable, budget))
        if not tried[-1].why_not and not (rule.labels_template or rule.variables_template):
            break
    matches = [each for each in tried if not each.why_not]
    undecided = None if matches else next((each for each in tried if each.undecided), None)
    if tried and not (matches or undecided):
        return [], Match(f"nothing in matchAny matches: {'; '.join(each.why_not for each in tried[:5])}")
    if not rule.all_of:
        return matches, undecided or Match()
    match = match_terms(rule.all_of, features, unreadable, budget)
    return [*matches, match], undecided if undecided and not match.why_not else match


def _expand(template: Template | None, matches: Sequence[Match], budget: Budget) -> dict[str, str]:
    entries: dict[str, str] = {}
    if not template:
        return entries
    for match in matches:
        lines = render(template, match.elements, budget).split("\n")
        budget.spend(len(lines))
        for line in filter(None, map(str.strip, lines)):
            budget.spend(_STEPS_AN_ENTRY)
            key, equals, value = line.partition("=")
            if not equals:
                raise ValueError(f"it gave the line {quoted(line)}, which is not key=value")
            entries[key] = value
    return entries
