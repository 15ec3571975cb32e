"""Reads the machine at intervals, watches the rules and the Node, and sends the patches from `node_patches`."""

from __future__ import annotations

import asyncio
import dataclasses
from collections import Counter
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from typing import Any

import structlog

from kubewire.api.resources import NODES
from kubewire.client.apiclient import ApiClient
from kubewire.client.rest import Object
from kubewire.errors import PEER_ERRORS, ConfigError
from kubewire.reflector.informer import Collection, Informer
from nfd_agent.api import ownership
from nfd_agent.api.resources import RULES
from nfd_agent.controller.job import Job
from nfd_agent.discover.node_patches import Node, Patch, metadata_patch, resources_patch, taint_of, taints_patch
from nfd_agent.features.model import Machine
from nfd_agent.rules.evaluation import Evaluation, evaluate
from nfd_agent.rules.files import RuleFiles
from nfd_agent.rules.model import RuleObject
from nfd_agent.rules.outputs import Outputs

log = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class Sources:
    """Says where `discover` gets features and rules, and how often it reads them again."""

    read_machine: Callable[[], Machine]
    """Reads the features. It raises ConfigError if there are none to read."""
    files: RuleFiles
    cluster_rules: bool
    interval: float


@dataclass(frozen=True, slots=True)
class Target:
    """Names the Node that `discover` writes, and the clients that it writes with."""

    node_name: str
    client: ApiClient | None
    """None for a dry run without a cluster."""
    taint_client: ApiClient | None = None
    enable_taints: bool = False


class Discover(Job):
    """Keeps a Node's labels, annotations, extended resources and taints in line with the rules."""

    def __init__(self, sources: Sources, target: Target) -> None:
        """Raises ConfigError if the machine cannot be read at all."""
        self._sources, self._target = sources, target
        self.machine = sources.read_machine()
        self._scan_problems: list[str] = []
        self._node: Informer[Node] | None = None
        self._rules: Informer[RuleObject] | None = None
        informers: dict[str, Informer[Any]] = {}
        if target.client:
            own_node = Collection(NODES.path, only_name=target.node_name)
            self._node = informers["nodes"] = Informer("the Node", target.client, lambda: own_node, Node.of)
            if sources.cluster_rules:
                rules = Collection(RULES.path, may_be_undefined=True)
                self._rules = Informer("the NodeFeatureRules", target.client, lambda: rules, _rule_object)
                informers["rules"] = self._rules
        super().__init__(informers, list(filter(None, [target.client, target.taint_client])))
        self._evaluated: tuple[list[RuleObject], Machine] | None = None
        self._evaluation = Evaluation()
        self._changes: dict[str, Any] = {}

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
        inputs = [*(self._rules.items.values() if self._rules else ()), *self._sources.files.objects], self.machine
        if inputs != self._evaluated:
            # In a thread, so that health checks and pings are answered while a costly rule runs.
            self._evaluation, self._evaluated = await asyncio.to_thread(evaluate, *inputs), inputs
        self.problems, self.blocked = [*self._scan_problems, *self._evaluation.problems], False
        if not self._evaluation.complete:
            self.problems.append("nothing is changed or removed until all that the rules need can be read and run")
        if self._node and self.live:
            try:
                await self._publish(self._node)
            except ValueError as error:
                self.problems, self.blocked = [*self.problems, str(error)], True
        return None

    async def _publish(self, informer: Informer[Node]) -> None:
        """Sends the three patches. One that is refused does not hold back the others."""
        target, outputs = self._target, self._evaluation.outputs
        parts: list[tuple[Callable[[Node, Outputs, bool], Patch], ApiClient | None, str]] = [
            (metadata_patch, target.client, ""),
            (resources_patch, target.client, "/status"),
            (taints_patch, target.taint_client, ""),
        ]
        wanted = outputs if target.enable_taints else dataclasses.replace(outputs, taints={})
        self._changes, failures = {}, []
        for make, client, subresource in parts:
            node = informer.items.get(target.node_name)
            if not node:
                raise ValueError(f"the cluster has no Node {target.node_name}; check --node-name")
            patch = make(node, wanted, self._evaluation.complete)
            self.problems += patch.conflicts
            self._changes |= patch.changes
            if patch.changes and not client:
                self.problems.append(
                    f"taints listed in {ownership.ANNOTATION} stay: removing them needs --taint-kubeconfig"
                )
            elif patch.body and client and self.may_write():
                try:
                    path = f"{NODES.path}/{target.node_name}{subresource}"
                    informer.absorb(await self.write(client, "PATCH", path, patch.body))
                    log.info("patched the node", **patch.changes)
                except PEER_ERRORS as error:
                    failures.append(error)
        if failures:
            raise failures[0]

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


def _rule_object(found: Object) -> RuleObject:
    return RuleObject(found["metadata"]["name"], found.get("spec"))
