"""Runs all rules on one machine's features."""

from __future__ import annotations

import contextlib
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
from nfd_agent.rules.matching import Elements, Match, match_terms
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
    has_skipped: bool = False
    """Whether a rule could not be run. NFD may be able to run it."""
    named: set[str] = field(default_factory=set)
    """The keys, of any kind, that the rules spell out, whether or not they match, and that no skipped rule does."""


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
        self._named_by_skipped: set[str] = set()
        self._result.has_skipped = machine.has_skipped_rules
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
            self._named_by_skipped |= _spelt_out(raw)
        else:
            self._result.rule_results.append(RuleResult(owner, name, "unmatched" if why_not else "matched", why_not))
            # As in NFD, the feature is there once any rule has run, whether or not that matched.
            self._features.attributes[BACK_REFERENCES] = self._earlier
            self._result.named |= _spelt_out(raw)
        self._steps_left -= budget.spent

    def _apply(self, rule: Rule, origin: str, budget: Budget) -> str:
        """Runs a rule and collects its outputs. Returns why it did not match, or an empty string if it did."""
        if rule.features & self._unreadable:
            self._result.complete = False
        mistakes = itertools.islice(misspellings(rule, self._features, budget), _MOST_MISSPELLINGS)
        self._result.problems += [f"{origin}: {each}" for each in dict.fromkeys(mistakes)]
        matches, verdict = _match(rule, self._features, self._unreadable_inputs, budget)
        labels: dict[str, str] = {}
        variables: dict[str, str] = {}
        if not verdict.why_not:
            certain = [each.elements for each in matches if not each.why_not]
            with prefix_errors("labelsTemplate"):
                labels = _expand(rule.labels_template, certain, budget) | rule.labels
            with prefix_errors("varsTemplate"):
                variables = _expand(rule.variables_template, certain, budget) | rule.variables
            self._collector.add(origin, Outputs(labels, rule.annotations, rule.resources, rule.taints))
            self._earlier |= labels | variables
            self._result.variables |= variables
        doubt = verdict.doubt if verdict.why_not else next((each.doubt for each in matches if each.doubt), "")
        possible = self._possible_outputs(rule, matches, budget) if doubt else {}
        refers_to_unknown = any(name in self._unreadable_inputs.unknown(feature) for feature, name in rule.references)
        if verdict.undecided or (refers_to_unknown and not verdict.why_not):
            self._undecided |= {*qualified(rule.labels | rule.annotations | rule.resources), *rule.taints}
        if (verdict.undecided or possible) and self._result.complete:  # otherwise the cause is a problem already
            self._result.problems.append(f"{origin} cannot be decided{' in full' * (not verdict.why_not)}: {doubt}")
        self._unreadable_inputs.rule_ran(rule, labels | variables, possible, matched=not verdict.why_not)
        return verdict.why_not

    def _possible_outputs(self, rule: Rule, matches: Sequence[Match], budget: Budget) -> dict[str, str]:
        """Returns the labels and vars that would differ if all that is unknown matched. Those labels are undecided."""
        labels, variables, possible = rule.labels, rule.variables, [each.possible for each in matches]
        with contextlib.suppress(ValueError):  # the rule would then set nothing
            labels = _expand(rule.labels_template, possible, budget) | labels
            variables = _expand(rule.variables_template, possible, budget) | variables
        self._undecided |= qualified(labels).keys()
        return {key: value for key, value in (labels | variables).items() if self._earlier.get(key) != value}

    def finish(self) -> Evaluation:
        self._result.outputs, refused = self._collector.allowed(self._features)
        self._result.outputs.undecided = self._undecided
        self._result.has_skipped |= any(each.result == "error" for each in self._result.rule_results)
        self._result.named -= self._named_by_skipped
        problems = self._result.problems = self._result.problems + refused
        if len(problems) > _MOST_PROBLEMS:
            problems[_MOST_PROBLEMS:] = [f"and {len(problems) - _MOST_PROBLEMS} more problems"]
        return self._result


def _spelt_out(raw: Any) -> set[str]:
    """Returns the keys that a rule sets without a template, as far as they can be read from one that may be wrong."""
    found = raw if isinstance(raw, dict) else {}
    sections = (found.get(name) for name in ("labels", "annotations", "extendedResources"))
    keys = qualified({str(key): "" for each in sections if isinstance(each, dict) for key in each})
    taints = found["taints"] if isinstance(found.get("taints"), list) else []
    return {*keys, *(f"{each.get('key')}:{each.get('effect')}" for each in taints if isinstance(each, dict))}


def _match(rule: Rule, features: Features, unreadable: UnreadableInputs, budget: Budget) -> tuple[list[Match], Match]:
    """Returns the matches that the rule's templates run on, or might, and one that stands for the whole rule."""
    tried = []
    for terms in rule.any_of:
        tried.append(match_terms(terms, features, unreadable, budget))
        if not tried[-1].why_not and not (rule.labels_template or rule.variables_template):
            break
    matches = [each for each in tried if each.undecided or not each.why_not]
    undecided = matches[0] if matches and all(each.undecided for each in matches) else None
    if tried and not matches:
        return [], Match(f"nothing in matchAny matches: {'; '.join(each.why_not for each in tried[:5])}")
    if not rule.all_of:
        return matches, undecided or Match()
    match = match_terms(rule.all_of, features, unreadable, budget)
    return [*matches, match], undecided if undecided and not match.why_not else match


def _expand(template: Template | None, matches: Sequence[Elements], budget: Budget) -> dict[str, str]:
    entries: dict[str, str] = {}
    if not template:
        return entries
    for elements in matches:
        lines = render(template, elements, budget).split("\n")
        budget.spend(len(lines))
        for line in filter(None, map(str.strip, lines)):
            budget.spend(_STEPS_AN_ENTRY)
            key, equals, value = line.partition("=")
            if not equals:
                raise ValueError(f"it gave the line {quoted(line)}, which is not key=value")
            entries[key] = value
    return entries
