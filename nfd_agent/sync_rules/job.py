"""Watches the parent's Subscriptions and both clusters' NodeFeatureRules, and carries out what `decisions` says."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import structlog

from kubewire.client.apiclient import ApiClient
from kubewire.client.rest import Object
from kubewire.errors import ApiError, describe
from kubewire.reflector.informer import Collection, Informer
from nfd_agent.api import ownership
from nfd_agent.api.resources import RULES, SUBSCRIPTIONS
from nfd_agent.clusters.parent import Parent
from nfd_agent.controller.job import Job, is_stale
from nfd_agent.sync_rules.decisions import RuleDecision, Subscription, decide

log = structlog.get_logger()

# Without this, a child with an older CRD would silently drop a matcher, and the rule would match more nodes.
_STRICT = {"fieldValidation": "Strict"}


class SyncRules(Job):
    """Creates, updates and removes the child's copies of the NodeFeatureRules that it is subscribed to."""

    def __init__(self, child: ApiClient, parent: Parent) -> None:
        subscriptions, rules = Collection(SUBSCRIPTIONS.path), Collection(RULES.path)
        self._subscriptions = Informer(
            "the parent's Subscriptions", parent.client, lambda: subscriptions, Subscription.of
        )
        self._parent_rules = Informer("the parent's NodeFeatureRules", parent.client, lambda: rules, _spec)
        self._rules: Informer[Object] = Informer("the child's NodeFeatureRules", child, lambda: rules, dict)
        informers: dict[str, Informer[Any]] = {"parent-clusters": parent.clusters, "parent-rules": self._parent_rules}
        informers |= {"parent-subscriptions": self._subscriptions, "rules": self._rules}
        super().__init__(informers, [child, parent.client])
        self._child, self._parent = child, parent
        self._decisions: dict[str, RuleDecision] = {}

    async def step(self) -> float | None:
        self._decide()
        if self.may_write() and any(each.action == "remove" for each in self._decisions.values()):
            for informer in (self._parent.clusters, self._subscriptions, self._parent_rules):
                await informer.confirm()
            self._decide()  # a stalled link may have delivered newer events before those answers
        # These are copies, because the informers keep changing during the writes.
        in_parent, in_child = dict(self._parent_rules.items), dict(self._rules.items)
        failures = []
        for name, decision in self._decisions.items():
            if decision.action in ("create", "update", "remove"):
                try:
                    await self._act(name, decision, in_parent.get(name), in_child.get(name))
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
        self._decisions = decide(cluster, self._subscriptions.items, self._parent_rules.items, self._rules.items)
        self.problems, self.blocked = self._problems(), False

    async def _act(self, name: str, decision: RuleDecision, spec: Any, in_child: Object | None) -> None:
        if not (self.live and self.may_write()):
            return
        path = f"{RULES.path}/{name}"
        if not in_child:
            self._rules.absorb(await self.write(self._child, "POST", RULES.path, _new_rule(name, spec), query=_STRICT))
        elif decision.action == "update":
            self._rules.absorb(await self.write(self._child, "PUT", path, in_child | {"spec": spec}, query=_STRICT))
        elif in_child["metadata"].get("deletionTimestamp"):
            return  # another writer's finalizer holds it
        else:
            preconditions = {key: in_child["metadata"][key] for key in ("uid", "resourceVersion")}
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
