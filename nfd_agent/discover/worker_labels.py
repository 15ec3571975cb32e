"""Adds to a machine the labels that NFD's worker would give it, by its configuration."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from nfd_agent import limits
from nfd_agent.api.resources import qualified
from nfd_agent.budget import Budget
from nfd_agent.features.builtin_labels import builtin_labels, unknown_labels
from nfd_agent.features.model import Machine
from nfd_agent.features.worker_config import WorkerConfig
from nfd_agent.patterns import Pattern
from nfd_agent.rules.evaluation import Evaluation, evaluate
from nfd_agent.rules.model import RuleObject


def configured(machine: Machine, given: WorkerConfig | None, *, with_builtin_labels: bool) -> Machine:
    """Later labels win: the built-in ones, those of the configuration's own rules, and the machine's local ones."""
    config = given or WorkerConfig()
    sources, custom = config.label_sources, Evaluation()
    features = machine.features.only(_is_from(config))
    if config.custom_rules and "custom" in sources:
        bare = dataclasses.replace(machine, features=features, labels={}, problems=[])
        custom = evaluate([RuleObject("sources.custom", {"rules": config.custom_rules}, "--worker-config")], bare)
    pattern = Pattern(config.label_pattern, Budget(limits.PASS_STEPS)) if config.label_pattern else None

    def allowed(labels: dict[str, str]) -> dict[str, str]:
        return {
            key: value
            for key, value in qualified(labels).items()
            if not pattern or key.endswith("*") or pattern.found_in(key.partition("/")[2])
        }

    builtin = allowed(builtin_labels(features, config))
    unknown = allowed(unknown_labels(machine, config)) if given or with_builtin_labels else {}
    own = allowed(custom.outputs.labels | qualified(machine.labels if "local" in sources else {}))
    return dataclasses.replace(
        machine,
        features=features.only(lambda name: not any(_covers(each, name) for each in config.unpublished)),
        labels=(builtin if with_builtin_labels else {}) | own,
        labels_complete=machine.labels_complete and custom.complete,
        undecided=machine.undecided | custom.outputs.undecided | unknown.keys(),
        has_skipped_rules=machine.has_skipped_rules or custom.has_skipped,
        inheritable=builtin if given else machine.inheritable,
        problems=machine.problems + custom.problems,
    )


def _is_from(config: WorkerConfig) -> Callable[[str], bool]:
    disabled = WorkerConfig().feature_sources - config.feature_sources
    return lambda feature: feature.partition(".")[0] not in disabled


def _covers(pattern: str, feature: str) -> bool:
    return feature.startswith(pattern[:-1]) if pattern.endswith("*") else feature == pattern
