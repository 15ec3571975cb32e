"""Finds the reasons why a Subscription may not do what its author expects, though it selects clusters."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import Any

from nfd_agent.api import node_groups
from nfd_agent.api.derived_labels import FITS, FREE, HAS, USED_BY, Derived, steps, steps_up_to, subject_of
from nfd_agent.api.fields import quoted
from nfd_agent.api.managed_cluster import ManagedCluster
from nfd_agent.api.subscriptions import Affinity, Selector
from nfd_agent.api.unquoted import with_quotes


def about_subscription(selector: Selector) -> Iterator[str]:
    if selector.scheduler != "default":
        yield f"it names the scheduler {quoted(selector.scheduler)}, which may choose otherwise than the default one"
    if selector.by_subgroup:
        yield "with schedulingBySubGroup, the scheduler takes only each subscriber's minClusters of these clusters"
    for key in dict.fromkeys(each.key for affinity in selector.affinities for each in affinity or ()):
        derived = Derived.parse(key)
        if derived and (below := steps_up_to(derived.step)[-1]) != derived.step:
            above = next(each for each in steps() if each > derived.step)
            yield f"no cluster gets {key}: the nearest steps are {below} and {above}"
        if derived and derived.kind in (FREE, FITS) and not _stays(selector, derived.subject):
            namespace = selector.namespaces[0] if len(selector.namespaces) == 1 else "NAMESPACE"
            stay = Derived(USED_BY, 1, subject_of(derived.subject, namespace)).key
            when = "when it is next edited or scaled" if selector.is_divided else "again and again"
            remedy = f"add a subscriber that selects on {stay} instead"
            yield f"its own pods can use up {key}, and Clusternet would then remove them {when}; {remedy}"


def _stays(selector: Selector, resource: str) -> bool:
    """Returns whether a subscriber selects the clusters where its pods hold the resource, with none of it free."""
    for affinity in filter(None, selector.affinities):
        needs = list(filter(None, (Derived.parse(each.key) for each in _needs(affinity))))
        needs_free = any(each.kind in (FREE, FITS) and each.subject == resource for each in needs)
        used = (each.subject for each in needs if each.kind == USED_BY)
        if not needs_free and any(_is_own(each, resource, selector.namespaces) for each in used):
            return True
    return False


def _is_own(subject: str, resource: str, namespaces: Sequence[str]) -> bool:
    if not namespaces:
        return subject.startswith(f"{resource}--")
    return any(
        subject == subject_of(resource, each) or subject.startswith(f"{resource}--{each}.") for each in namespaces
    )


def about_quoting(marked: Any) -> Iterator[str]:
    """Takes a Subscription's subscribers or tolerations from `read_marked`."""
    for name, value in marked.items() if isinstance(marked, dict) else enumerate(marked or ()):
        if name in ("weight", "subGroupStrategy", "tolerationSeconds"):
            continue
        if quotes := with_quotes(value):
            yield f"a cluster would refuse a value that is not text; write {quotes}"
        elif isinstance(value, dict | list):
            yield from about_quoting(value)


def about_nodes(selector: Selector, cluster: ManagedCluster) -> Iterator[str]:
    """Warns if each subscriber that selects the cluster needs labels that no single node has."""
    matching = [each for each in selector.affinities if each is not None and _matches(each, cluster.labels)]
    groups = node_groups.read_groups(cluster.annotations)
    if groups is None:
        if all(len(_needs(each)) > 1 for each in matching):
            yield "it is not known whether a single node has all that is needed"
    elif all(apart := [_apart(_needs(each), groups) for each in matching]):
        remedy = "if one pod needs them, lift them with `aggregate --same-node`, and select on that label"
        yield f"no single node has {' and '.join(apart[0])}; {remedy}"


def _matches(affinity: Affinity, labels: Mapping[str, str]) -> bool:
    return all(each.matches(labels) for each in affinity)


def _needs(affinity: Affinity) -> Affinity:
    return tuple(each for each in affinity if each.operator in ("in", "exists"))


def _apart(needs: Affinity, groups: Mapping[str, int]) -> list[str]:
    """Returns needed keys that no group of nodes has together, and none that plays no part in that."""
    having: dict[str, int] = {}
    for each in (need for need in needs if need.key in groups):
        # A node with another of the values that are accepted would do as well.
        if each.operator == "in":
            others = [groups.get(Derived(HAS, 1, subject_of(each.key, value)).key, 0) for value in each.values]
        else:
            subject = Derived(HAS, 1, each.key).key
            others = [bits for key, bits in groups.items() if key.partition("--")[0] == subject]
        having[each.key] = reduce(operator.or_, others, groups[each.key])
    if _common(having):
        return []
    for key in list(having):
        if not _common(fewer := {other: bits for other, bits in having.items() if other != key}):
            having = fewer
    return list(having)


def _common(having: Mapping[str, int]) -> int:
    return reduce(operator.and_, having.values(), -1)
