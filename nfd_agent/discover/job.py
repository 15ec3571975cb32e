"""Reads the machine at intervals, watches the rules and the Node, and sends the patches from `node_patches`."""

from __future__ import annotations

import asyncio
import dataclasses
from collections import Counter
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import structlog

from kubewire.api.resources import NODES
from kubewire.api.selectors import is_label_value
from kubewire.client.apiclient import ApiClient
from kubewire.errors import PEER_ERRORS, ConfigError, describe
from kubewire.reflector.informer import Collection, Informer
from nfd_agent.api import ownership
from nfd_agent.api.resources import NODE_FEATURES, RULES
from nfd_agent.controller.job import Job
from nfd_agent.discover import node_patches, takeover
from nfd_agent.discover.nfd_presence import NfdPresence
from nfd_agent.discover.node_patches import Node, Patch, taint_of
from nfd_agent.discover.publishing import Publisher
from nfd_agent.features.model import Machine
from nfd_agent.features.node_feature import DEFAULT_NAMESPACE, NODE_LABEL, NodeFeature, merged
from nfd_agent.rules.evaluation import Evaluation, evaluate
from nfd_agent.rules.files import RuleFiles
from nfd_agent.rules.model import RuleObject
from nfd_agent.rules.outputs import Outputs

log = structlog.get_logger()

_SCANS_A_CHECK_FOR_NFD = 6
_MOST_NAMES = 5
_FORBIDDEN = "the node may not list NodeFeatures, so it cannot tell whether NFD still runs or what they give"


@dataclass(frozen=True, slots=True)
class Sources:
    """Says where `discover` gets features and rules, and how often it reads them again."""

    read_machine: Callable[[], Machine]
    """Reads the features. It raises ConfigError if there are none to read."""
    files: RuleFiles
    cluster_rules: bool
    interval: float
    cluster_features: bool = False
    nfd_namespace: str = DEFAULT_NAMESPACE


@dataclass(frozen=True, slots=True)
class Target:
    """Names the Node that `discover` writes, and the clients that it writes with."""

    node_name: str
    client: ApiClient | None
    """None for a dry run without a cluster."""
    taint_client: ApiClient | None = None
    enable_taints: bool = False
    features_namespace: str = ""
    """Where to publish the node's features. Empty for nowhere."""
    prune: bool = False
    """Whether the run only removes what is ours, and so takes over nothing."""


class Discover(Job):
    """Keeps a Node's labels, annotations, extended resources and taints in line with the rules."""

    def __init__(self, sources: Sources, target: Target) -> None:
        """Raises ConfigError if the machine cannot be read at all."""
        self._sources, self._target = sources, target
        self.machine = sources.read_machine()
        self._scan_problems: list[str] = []
        self._node: Informer[Node] | None = None
        self._rules: Informer[RuleObject] | None = None
        self._features: Informer[NodeFeature] | None = None
        self._publisher: Publisher | None = None
        informers: dict[str, Informer[Any]] = {}
        if target.client:
            self._nfd = NfdPresence(target.client, target.node_name, _SCANS_A_CHECK_FOR_NFD * sources.interval)
            own_node = Collection(NODES.path, only_name=target.node_name)
            self._node = informers["nodes"] = Informer("the Node", target.client, lambda: own_node, Node.of)
            if sources.cluster_rules:
                rules = Collection(RULES.path, may_be_undefined=True)
                self._rules = Informer("the NodeFeatureRules", target.client, lambda: rules, RuleObject.of)
                informers["rules"] = self._rules
            if sources.cluster_features and is_label_value(target.node_name):  # no object can name a longer one
                own = Collection(NODE_FEATURES.path, may_be_undefined=True, labels=f"{NODE_LABEL}={target.node_name}")
                self._features = Informer("the NodeFeatures", target.client, lambda: own, NodeFeature.of)
                informers["features"] = self._features
            if target.features_namespace:
                write = partial(self.write, target.client)
                self._publisher = Publisher(write, target.features_namespace, target.node_name)
        super().__init__(informers, list(filter(None, [target.client, target.taint_client])))
        self._evaluated: tuple[list[RuleObject], Machine] | None = None
        self._evaluation = Evaluation()
        self._changes: dict[str, Any] = {}
        self._taken: set[takeover.Entry] = set()

    def background(self) -> list[Coroutine[Any, Any, None]]:
        return [self._rescan()]

    async def _rescan(self) -> None:
        while True:
            await asyncio.sleep(self._sources.interval)
            self.machine, self._scan_problems = await asyncio.to_thread(self._scan)
            self.wake()

    def _scan(self) -> tuple[Machine, list[str]]:
        problems = self._sources.files.reload()
        try:
            return self._sources.read_machine(), problems
        except ConfigError as error:
            return self.machine, [*problems, f"{error}; the earlier features stay in use"]

    async def step(self) -> float | None:
        if not self.live:
            return None
        # What NFD's worker found is left out: it is either what we find too, or out of date.
        objects = self._features.items.values() if self._features else ()
        vendors = [each for each in objects if each.writer == "vendor"]
        machine = merged(self.machine, vendors, self._sources.nfd_namespace) if vendors else self.machine
        inputs = [*(self._rules.items.values() if self._rules else ()), *self._sources.files.objects], machine
        if inputs != self._evaluated:
            # In a thread, so that health checks and pings are answered while a costly rule runs.
            self._evaluation, self._evaluated = await asyncio.to_thread(evaluate, *inputs), inputs
        self.problems, self.blocked = [*self._scan_problems, *self._evaluation.problems], False
        if not self._evaluation.complete:
            self.problems.append("nothing is changed or removed until all that the rules need can be read and run")
        if self._node and self.live:
            try:
                await self._update_node(self._node, machine)
            except ValueError as error:
                self.problems, self.blocked = [*self.problems, str(error)], True
        return None

    async def _update_node(self, informer: Informer[Node], machine: Machine) -> None:
        """Sends the patches. One that is refused does not hold back the others."""
        target, outputs = self._target, self._evaluation.outputs
        node = informer.items.get(target.node_name)
        if not node:
            raise ValueError(f"the cluster has no Node {target.node_name}; check --node-name")
        parts: list[tuple[Callable[[Node, Outputs, bool], Patch], ApiClient | None, str]] = [
            (node_patches.metadata_patch, target.client, ""),
            (node_patches.resources_patch, target.client, "/status"),
            (node_patches.taints_patch, target.taint_client, ""),
        ]
        if target.prune:
            parts.append((node_patches.builtin_labels_forgotten, target.client, ""))
        else:
            node = await self._take_over(informer, node, machine)
            outputs = takeover.with_inherited_labels(outputs, node, machine)
        wanted = outputs if target.enable_taints else dataclasses.replace(outputs, taints={})
        self._changes, failures = {}, []
        for make, client, subresource in parts:
            patch = make(node, wanted, self._evaluation.complete)
            self.problems += patch.conflicts
            self._changes |= patch.changes
            if patch.changes and not client:
                self.problems.append(
                    f"taints listed in {ownership.ANNOTATION} stay: removing them needs --taint-kubeconfig"
                )
            elif patch.body and client and self.may_write():
                try:
                    node = await self._patch(informer, client, subresource, patch)
                    log.info("patched the node", **patch.changes)
                except PEER_ERRORS as error:
                    failures.append(error)
        if self._publisher and self.may_write():
            await self._publish_features(self._publisher, node)
        if failures:
            raise failures[0]

    async def _patch(self, informer: Informer[Node], client: ApiClient, subresource: str, patch: Patch) -> Node:
        written = await self.write(client, "PATCH", f"{NODES.path}/{self._target.node_name}{subresource}", patch.body)
        informer.absorb(written)
        return Node.of(written)

    async def _publish_features(self, publisher: Publisher, node: Node) -> None:
        """A failure is tried again after the next scan. It must not slow down the Node's own patches."""
        try:
            await publisher.publish(self.machine, node.uid)
        except PEER_ERRORS as error:
            self.problems.append(f"cannot publish the features in {self._target.features_namespace}: {describe(error)}")

    async def _take_over(self, informer: Informer[Node], node: Node, machine: Machine) -> Node:
        """Takes over what NFD has set, unless NFD still runs. Returns the Node as it is then, or would be."""
        entries = set(takeover.nfds_entries(node))
        if not (self._target.client and entries):
            return node
        if reason := await self._why_left_to_nfd(entries):
            self.problems.append(f"what NFD has set on this node is left to it: {reason}")
            return node
        if doubt := self._what_may_give_more():
            known = takeover.explained(node, self._evaluation, machine)
            if left := sorted(key for _, key in entries - known):
                names = ", ".join(left[:_MOST_NAMES]) + " and more" * (len(left) > _MOST_NAMES)
                self.problems.append(f"what NFD has set and no rule explains is left as it is ({names}): {doubt}")
            entries = known
        if not entries:
            return node
        patch, taken_over = takeover.take_over(node, entries)
        if not self.may_write():
            return taken_over
        node = await self._patch(informer, self._target.client, "", patch)
        self._taken |= entries
        log.info("took over what NFD has left on the node")
        return node

    async def _why_left_to_nfd(self, entries: set[takeover.Entry]) -> str:
        try:
            sign = await self._nfd.sign()
        except PEER_ERRORS as error:
            return f"cannot tell whether NFD still runs: {describe(error)}"
        if sign:
            self._taken.clear()
            return f"NFD still runs here, as {sign} shows. Remove NFD and that object, or stop `discover`"
        if self._nfd.may_be_restarting:
            return f"its pod has only just gone, and {_FORBIDDEN}"
        again = entries & self._taken
        return "NFD still runs, since it has set them again. Remove it, and restart `discover`" if again else ""

    def _what_may_give_more(self) -> str:
        """Returns why NFD may have had rules or features that we lack. Empty if we have all."""
        if self._nfd.is_forbidden:
            return _FORBIDDEN
        if self._nfd.has_vendors_objects and not self._features:
            return "it may come from the node's NodeFeature objects, which only --cluster-features reads"
        return "it may come from a rule that is skipped" if self._evaluation.has_skipped else ""

    def status(self) -> dict[str, Any]:
        outputs = self._evaluation.outputs
        return {
            "node": self._target.node_name,
            "labels": dict(sorted(outputs.labels.items())),
            "annotations": dict(sorted(outputs.annotations.items())),
            "extendedResources": dict(sorted(outputs.resources.items())),
            "taints": [taint_of(*each) for each in sorted(outputs.taints.items())],
            "taintsEnabled": self._target.enable_taints,
            "vars": dict(sorted(self._evaluation.variables.items())),
            "rules": [dataclasses.asdict(each) for each in self._evaluation.rule_results],
            "changes": self._changes,
        }

    def report(self) -> list[Sequence[object]]:
        outputs = self._evaluation.outputs
        kinds = {
            "label": outputs.labels,
            "annotation": outputs.annotations,
            "resource": outputs.resources,
            "taint" if self._target.enable_taints else "taint (off)": outputs.taints,
        }
        rows = [(kind, key, value) for kind, entries in kinds.items() for key, value in sorted(entries.items())]
        for section, changes in self._changes.items():
            gone = sorted(key for key, value in changes.items() if value is None)
            rows += [(section.removesuffix("s"), key, "(removed)") for key in gone]
        for each in self._evaluation.rule_results:
            rows.append(("rule", f"{each.object}/{each.rule}", f"{each.result}: {each.reason}".removesuffix(": ")))
        return [("KIND", "NAME", "VALUE"), *rows]

    def states(self) -> Counter[str]:
        return Counter(each.result for each in self._evaluation.rule_results)
