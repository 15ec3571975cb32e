"""Finds the names in a rule that no machine has, such as `kernel.verison`. Such a rule would silently never match.

A vendor's NodeFeature object may add any name. So a name that this machine has is right, and a feature outside NFD's
own domains is wrong only if it is nearly one of NFD's.
"""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterator

from nfd_agent.api.fields import quoted
from nfd_agent.budget import Budget
from nfd_agent.features import cpu_flags, vocabulary
from nfd_agent.features.model import Features
from nfd_agent.rules.model import BACK_REFERENCES, Rule

_FEATURES = vocabulary.FEATURES | {BACK_REFERENCES}
_DOMAINS = frozenset(each.partition(".")[0] for each in _FEATURES)
_STEPS_A_NAME = 4


def misspellings(rule: Rule, features: Features, budget: Budget) -> Iterator[str]:
    named = [(term.feature.lower(), term.elements) for term in rule.terms]
    for feature, elements in (*named, *((feature, [element]) for feature, element in rule.references)):
        if feature not in _FEATURES:
            if feature not in features and _is_meant_as_nfds(feature, budget):
                yield f"there is no feature {quoted(feature)}; the nearest is {_nearest(feature, _FEATURES, budget)}"
            continue
        for element in elements:
            right = "" if features.has(feature, element) else _right_element(feature, element, budget)
            if right not in ("", element):
                yield f"{feature} has no element {quoted(element)}; the nearest is {right}"


def _is_meant_as_nfds(feature: str, budget: Budget) -> bool:
    domain = feature.partition(".")[0]
    return any(sorted(domain[:20]) == sorted(each) for each in _DOMAINS) or bool(
        _nearest(domain, _DOMAINS, budget, 0.8)
    )


def _right_element(feature: str, element: str, budget: Budget) -> str:
    """Returns the name that was probably meant. It is empty, or the element itself, if that may be right."""
    if feature in vocabulary.ELEMENTS:
        return _nearest(element, vocabulary.ELEMENTS[feature], budget)
    if feature == "cpu.cpuid" and element not in cpu_flags.NAMES:
        # Other architectures have flags that are not listed.
        return cpu_flags.X86.get(element.lower()) or _nearest(element, cpu_flags.NAMES, budget, 0.85)
    if feature == "kernel.config":
        return element[:100].removeprefix("CONFIG_") if element.startswith("CONFIG_") else ""
    if feature == "kernel.loadedmodule" and "-" in element:
        return element[:100].replace("-", "_")  # as /proc/modules writes them
    return ""


def _nearest(name: str, known: Collection[str], budget: Budget, alike: float = 0) -> str:
    if name in known:
        return name
    budget.spend(_STEPS_A_NAME * len(known))
    spellings = {each.lower(): each for each in known}
    close = difflib.get_close_matches(name[:100].lower(), sorted(spellings), 1, alike)
    return spellings[close[0]] if close else ""
