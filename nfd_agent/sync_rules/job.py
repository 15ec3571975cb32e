"""`nfd-agent sync-rules`: delivers the NodeFeatureRules that the parent's Subscriptions feed to this cluster."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import structlog

from kubewire.client.apiclient import ApiClient
from kubewire.client.rest import Object
from kubewire.errors import ApiError, describe
from kubewire.reflector.informer import Collection, Informer
from nfd_agent.api import ownership
from nfd_agent.api.managed_cluster import ManagedCluster
from nfd_agent.api.resources import RULES, SUBSCRIPTIONS
from nfd_agent.api.subscriptions import Selector, parse_selector, rule_feeds
from nfd_agent.clusters.parent import Parent
from nfd_agent.controller.job import Job, is_stale

log = structlog.get_logger()

Action = Literal["create", "update", "remove", "synced", "kept", "foreign", "missing"]
# Otherwise a child with an older definition would drop a matcher in silence, and the rule would match more.
_STRICT = {"fieldValidation": "Strict"}


@dataclass(frozen=True, slots=True)
class Subscription:
    feeds: frozenset[str] | None
    """The rules among them; None if they cannot be read."""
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
class Decision:
    action: Action
    reason: str


def decide(
    cluster: ManagedCluster,
    subscriptions: Mapping[str, Subscription],
    offered: Mapping[str, Any],
    held: Mapping[str, Object],
) -> dict[str, Decision]:
    """For each rule that is subscribed or ours. `offered` are the parent's specs; `held` the child's whole rules."""
    ours = {name for name, rule in held.items() if _is_ours(rule)}
    decisions = {name: Decision("remove", "no Subscription feeds it to this cluster") for name in ours}
    wanted: dict[str, str] = {}
    for name, subscription in sorted(subscriptions.items()):
        feeds: Iterable[str] = ours if subscription.feeds is None else subscription.feeds
        selection = subscription.selector.select(cluster.labels, cluster.taints) if subscription.selector else None
        if selection and selection.selected:
            wanted |= {rule: name for rule in feeds if rule not in wanted}
        elif not selection or selection.may_stay:
            why = selection.reasons[0] if selection else "it cannot be read"
            decisions |= {rule: Decision("kept", f"Subscription {name}: {why}") for rule in ours.intersection(feeds)}
    for rule, name in wanted.items():
        if rule not in offered:
            reason = f"Subscription {name} feeds it, but the parent has no such rule"
            decisions[rule] = Decision("remove" if rule in ours else "missing", reason)
        elif rule in held and rule not in ours:
            decisions[rule] = Decision("foreign", "this cluster has a rule of that name from another writer")
        else:
            action: Action = "synced" if rule in held else "create"
            if rule in held and held[rule].get("spec") != offered[rule]:
                action = "update"
            decisions[rule] = Decision(action, f"Subscription {name} feeds it")
    return dict(sorted(decisions.items()))


def _is_ours(rule: Object) -> bool:
    """The record names the rule, so a copy that someone saves under another name is theirs."""
    try:
        record = ownership.read_record(rule["metadata"].get("annotations") or {})
    except ValueError:
        return False
    return bool(record.get("rule", {}).get("name") == rule["metadata"]["name"])


class SyncRules(Job):
    def __init__(self, child: ApiClient, parent: Parent) -> None:
        subscriptions, rules = Collection(SUBSCRIPTIONS.path), Collection(RULES.path)
        self._subscriptions = Informer(
            "the parent's Subscriptions", parent.client, lambda: subscriptions, Subscription.of
        )
        self._offered = Informer("the parent's NodeFeatureRules", parent.client, lambda: rules, _spec)
        self._held: Informer[Object] = Informer("the child's NodeFeatureRules", child, lambda: rules, dict)
        views: dict[str, Informer[Any]] = {"parent-clusters": parent.clusters, "parent-rules": self._offered}
        views |= {"parent-subscriptions": self._subscriptions, "rules": self._held}
        super().__init__(views, [child, parent.client])
        self._child, self._parent = child, parent
        self._decisions: dict[str, Decision] = {}

    async def step(self) -> float | None:
        self._decide()
        if self.may_write() and any(each.action == "remove" for each in self._decisions.values()):
            for informer in (self._parent.clusters, self._subscriptions, self._offered):
                await informer.confirm()
            self._decide()  # with whatever a link that had stalled brought before its answer
        # Copies, since the informers go on while we write.
        offered, held = dict(self._offered.items), dict(self._held.items)
        failures = []
        for name, decision in self._decisions.items():
            if decision.action in ("create", "update", "remove"):
                try:
                    await self._act(name, decision, offered.get(name), held.get(name))
                except ApiError as error:
                    failures.append(error if is_stale(error) else _naming(name, error))
        if failures:
            raise failures[0]
        return None

    def _decide(self) -> None:
        if not self.live:
            self._decisions = {}
            return
        try:
            cluster = self._parent.own_cluster()
        except ValueError as error:
            self.problems, self.blocked, self._decisions = [str(error)], True, {}
            return
        self._decisions = decide(cluster, self._subscriptions.items, self._offered.items, self._held.items)
        self.problems, self.blocked = self._problems(), False

    async def _act(self, name: str, decision: Decision, spec: Any, held: Object | None) -> None:
        if not (self.live and self.may_write()):
            return
        path = f"{RULES.path}/{name}"
        if not held:
            self._held.absorb(await self.write(self._child, "POST", RULES.path, _new_rule(name, spec), query=_STRICT))
        elif decision.action == "update":
            self._held.absorb(await self.write(self._child, "PUT", path, held | {"spec": spec}, query=_STRICT))
        elif held["metadata"].get("deletionTimestamp"):
            return  # another writer's finalizer holds it
        else:
            preconditions = {key: held["metadata"][key] for key in ("uid", "resourceVersion")}
            try:
                await self.write(self._child, "DELETE", path, {"preconditions": preconditions})
            except ApiError as error:
                if error.code != 404:
                    raise
        log.info(f"{decision.action}d a rule", rule=name, why=decision.reason)

    def _problems(self) -> list[str]:
        subscriptions = sorted(self._subscriptions.items.items())
        unread = [f"Subscription {name} cannot be read: {each.problem}" for name, each in subscriptions if each.problem]
        failed = {name: each for name, each in self._decisions.items() if each.action in ("foreign", "missing")}
        return unread + [f"the rule {name!r} is not delivered: {each.reason}" for name, each in failed.items()]

    def status(self) -> dict[str, Any]:
        return {
            "rules": {name: {"state": each.action, "reason": each.reason} for name, each in self._decisions.items()}
        }

    def report(self) -> list[Sequence[object]]:
        return [("RULE", "STATE", "WHY"), *((name, each.action, each.reason) for name, each in self._decisions.items())]

    def states(self) -> Counter[str]:
        return Counter(each.action for each in self._decisions.values())


def _spec(rule: Object) -> Any:
    return rule.get("spec") or {}


def _naming(name: str, error: ApiError) -> ApiError:
    return ApiError(error.code, error.reason, f"the rule {name!r}: {describe(error)}")


def _new_rule(name: str, spec: Any) -> Object:
    metadata = {
        "name": name,
        "labels": {"app.kubernetes.io/managed-by": "nfd-agent"},
        "annotations": {ownership.ANNOTATION: ownership.write_record({"rule": {"name": name}})},
    }
    return {"apiVersion": RULES.api_version, "kind": "NodeFeatureRule", "metadata": metadata, "spec": spec}
