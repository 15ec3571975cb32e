"""Decides which NodeFeatureRules to create, update, keep or remove in the child. It does no I/O."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from kubewire.client.rest import Object
from nfd_agent.api import ownership
from nfd_agent.api.managed_cluster import ManagedCluster
from nfd_agent.api.subscriptions import Selector, parse_selector, rule_feeds

Action = Literal["create", "update", "remove", "synced", "kept", "foreign", "missing"]


@dataclass(frozen=True, slots=True)
class Subscription:
    """Holds what `sync-rules` needs of a Clusternet Subscription, or why it cannot be read."""

    feeds: frozenset[str] | None
    """The names of the NodeFeatureRules among its feeds. None if the feeds cannot be read."""
    selector: Selector | None = None
    problem: str = ""

    @classmethod
    def of(cls, found: Object) -> Subscription:
        feeds = None
        try:
            feeds = frozenset() if found["metadata"].get("deletionTimestamp") else rule_feeds(found.get("spec"))
            return cls(feeds, parse_selector(found.get("spec")) if feeds else None)
        except ValueError as error:
            return cls(feeds, None, str(error))


@dataclass(frozen=True, slots=True)
class RuleDecision:
    """Says what to do with one NodeFeatureRule, and why."""

    action: Action
    reason: str


def decide(
    cluster: ManagedCluster,
    subscriptions: Mapping[str, Subscription],
    in_parent: Mapping[str, Any],
    in_child: Mapping[str, Object],
) -> dict[str, RuleDecision]:
    """Decides on each rule that is subscribed or ours. `in_parent` holds specs, and `in_child` whole objects."""
    ours = {name for name, rule in in_child.items() if _is_ours(rule)}
    decisions = {name: RuleDecision("remove", "no Subscription feeds it to this cluster") for name in ours}
    wanted: dict[str, str] = {}
    for name, subscription in sorted(subscriptions.items()):
        feeds: Iterable[str] = ours if subscription.feeds is None else subscription.feeds
        selector = subscription.selector
        selection = selector.select(cluster.labels, cluster.taints, deleting=cluster.deleting) if selector else None
        if selection and selection.selected:
            wanted |= {rule: name for rule in feeds if rule not in wanted}
        elif not selection or selection.may_stay:
            why = selection.reasons[0] if selection else "it cannot be read"
            kept = RuleDecision("kept", f"Subscription {name}: {why}")
            decisions |= dict.fromkeys(ours.intersection(feeds), kept)
    for rule, name in wanted.items():
        if rule not in in_parent:
            reason = f"Subscription {name} feeds it, but the parent has no such rule"
            decisions[rule] = RuleDecision("remove" if rule in ours else "missing", reason)
        elif rule in in_child and rule not in ours:
            decisions[rule] = RuleDecision("foreign", "this cluster has a rule of that name from another writer")
        else:
            action: Action = "synced" if rule in in_child else "create"
            if rule in in_child and in_child[rule].get("spec") != in_parent[rule]:
                action = "update"
            decisions[rule] = RuleDecision(action, f"Subscription {name} feeds it")
    return dict(sorted(decisions.items()))


def _is_ours(rule: Object) -> bool:
    """Returns whether we created the rule. The record names it, so a copy saved under another name is not ours."""
    try:
        record = ownership.read_record(rule["metadata"].get("annotations") or {})
    except ValueError:
        return False
    return bool(record.get("rule", {}).get("name") == rule["metadata"]["name"])
