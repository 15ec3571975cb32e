"""Adds to a machine the labels that NFD's worker would give it, by its configuration."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from nfd_agent import limits
from nfd_agent.api.resources import FEATURE_NAMESPACE, qualified
from nfd_agent.budget import Budget
from nfd_agent.features.builtin_labels import builtin_labels
from nfd_agent.features.model import Machine
from nfd_agent.features.worker_config import WorkerConfig
from nfd_agent.patterns import Pattern
from nfd_agent.rules.evaluation import Evaluation, evaluate
from nfd_agent.rules.model import RuleObject


def configured(machine: Machine, config: WorkerConfig, *, with_builtin_labels: bool) -> Machine:
    """Later labels win: the built-in ones, those of the configuration's own rules, and the machine's local ones."""
    sources, custom = config.label_sources, Evaluation()
    features = machine.features.only(_is_from(config))
    if config.custom_rules and "custom" in sources:
        bare = dataclasses.replace(machine, features=features, labels={}, problems=[])
        custom = evaluate([RuleObject("sources.custom", {"rules": config.custom_rules}, "--worker-config")], bare)
    labels = qualified(builtin_labels(features, config) if with_builtin_labels else {}) | custom.outputs.labels
    labels |= qualified(machine.labels if "local" in sources else {})
    pattern = Pattern(config.label_pattern, Budget(limits.PASS_STEPS)) if config.label_pattern else None
    return dataclasses.replace(
        machine,
        features=features.only(lambda name: not any(_covers(each, name) for each in config.unpublished)),
        labels={key: each for key, each in labels.items() if not pattern or pattern.found_in(key.partition("/")[2])},
        labels_complete=machine.labels_complete
        and custom.complete
        and not (with_builtin_labels and machine.unreadable),
        undecided=custom.outputs.undecided,
        problems=machine.problems + custom.problems,
    )


def hidden_labels(machine: Machine) -> set[str]:
    """Returns the built-in labels that only NFD, which asks the CPU itself, can decide on."""
    return {f"{FEATURE_NAMESPACE}/cpu-cpuid.{flag}" for flag in machine.hidden.get("cpu.cpuid", ())}


def _is_from(config: WorkerConfig) -> Callable[[str], bool]:
    disabled = WorkerConfig().feature_sources - config.feature_sources
    return lambda feature: feature.partition(".")[0] not in disabled


def _covers(pattern: str, feature: str) -> bool:
    return feature.startswith(pattern[:-1]) if pattern.endswith("*") else feature == pattern
