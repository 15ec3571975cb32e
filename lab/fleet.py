"""Sets up a Clusternet parent and its children, and runs nfd-agent's processes between them."""

from __future__ import annotations

import sys
import time
import uuid
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kubewire.api.resources import NODES, Resource
from kubewire.reflector.metadata import collection_path
from kubewire.runtime.clock import rfc3339
from lab.api import Api
from lab.cluster import Cluster
from lab.processes import Daemon, Outcome, eventually, free_port, run
from nfd_agent.api.resources import CLUSTER_ID_LABEL, MANAGED_CLUSTERS, NODE_FEATURES, RULES, SUBSCRIPTIONS

NFD_AGENT = Path(sys.executable).parent / "nfd-agent"
_DEFINITIONS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
_KINDS = {
    RULES: ("NodeFeatureRule", "Cluster"),
    NODE_FEATURES: ("NodeFeature", "Namespaced"),
    MANAGED_CLUSTERS: ("ManagedCluster", "Namespaced"),
    SUBSCRIPTIONS: ("Subscription", "Namespaced"),
}


def definitions() -> Iterator[dict[str, Any]]:
    """Yields CRDs that accept any content for NFD's and Clusternet's resources."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    for resource, (kind, scope) in _KINDS.items():
        version = {"name": resource.version, "served": True, "storage": True, "schema": schema}
        names = {"plural": resource.name, "kind": kind}
        spec = {"group": resource.group, "scope": scope, "names": names, "versions": [version]}
        about = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
        yield about | {"metadata": {"name": resource.qualified_name}, "spec": spec}


async def define_kinds(cluster: Cluster) -> None:
    """Creates the `definitions`. Existing CRDs are kept."""
    for each in definitions():
        reply = await cluster.admin.call("POST", _DEFINITIONS, each)
        if reply.status != 409:
            reply.checked()

    async def served() -> bool:
        return all([(await cluster.admin.get(f"{each.path}?resourceVersion=0")).status == 200 for each in _KINDS])

    await eventually(served, "the custom resources to be served")


def custom_object(resource: Resource, name: str, spec: Mapping[str, Any], **metadata: Any) -> dict[str, Any]:
    kind, _ = _KINDS[resource]
    return {"apiVersion": resource.api_version, "kind": kind, "metadata": {"name": name, **metadata}, "spec": spec}


def subscription(name: str, match_labels: Mapping[str, str], *rules: str) -> dict[str, Any]:
    feeds = [{"apiVersion": RULES.api_version, "kind": "NodeFeatureRule", "name": rule} for rule in rules]
    spec = {"subscribers": [{"clusterAffinity": {"matchLabels": match_labels}}], "feeds": feeds}
    return custom_object(SUBSCRIPTIONS, name, spec)


async def add_node(cluster: Cluster, name: str, labels: Mapping[str, str], **spec: Any) -> None:
    """Adds a Node that is ready. No controller runs, so it keeps the taint that the apiserver gives a new one."""
    node = {"metadata": {"name": name, "labels": labels}, "spec": spec, "status": readiness("True")}
    await cluster.admin.write("POST", NODES.path, node)


def readiness(status: str, *more: Mapping[str, str]) -> dict[str, Any]:
    """Returns a Node's status with that Ready condition, and any other conditions, all as of now."""
    conditions = ({"type": "Ready", "status": status}, *more)
    return {"conditions": [{"lastTransitionTime": rfc3339(time.time()), **each} for each in conditions]}


async def relabel(cluster: Cluster, path: str, labels: Mapping[str, str | None]) -> None:
    await cluster.admin.write("PATCH", path, {"metadata": {"labels": labels}})


def node_kubeconfig(cluster: Cluster, node: str) -> Path:
    return cluster.kubeconfig(
        cluster.folder / f"node-{node}.kubeconfig", cluster.url, cluster.node_identity(node).embedded()
    )


@dataclass(frozen=True)
class Member:
    """Stands for a child's ManagedCluster in the parent. Its name is also its namespace and its cluster id."""

    parent: Cluster
    name: str

    @property
    def path(self) -> str:
        return f"{collection_path(MANAGED_CLUSTERS, self.name)}/{self.name}"

    def flags(self, child_kubeconfig: Path, parent_kubeconfig: Path) -> list[object]:
        parent = ["--parent-kubeconfig", parent_kubeconfig, "--cluster-id", self.name, "--namespace", self.name]
        return ["--kubeconfig", child_kubeconfig, *parent]

    async def create(self) -> None:
        """Creates the ManagedCluster in its namespace, which must exist. Clusternet's CRD needs a UUID in the spec."""
        spec = {"clusterId": str(uuid.uuid4()), "syncMode": "Pull"}
        body = custom_object(MANAGED_CLUSTERS, self.name, spec, labels={CLUSTER_ID_LABEL: self.name})
        await self.parent.admin.write("POST", collection_path(MANAGED_CLUSTERS, self.name), body)

    async def labels(self) -> dict[str, str]:
        """Returns the ManagedCluster's labels, except the one for its id."""
        labels = (await self.parent.admin.read(self.path))["metadata"]["labels"]
        return {key: value for key, value in labels.items() if key != CLUSTER_ID_LABEL}

    async def wait_for(self, labels: Mapping[str, str]) -> None:
        async def reached() -> bool:
            return await self.labels() == labels

        await eventually(reached, f"the labels of {self.name} to be {labels}")


class Agent:
    """Runs an nfd-agent daemon, and reads its management port."""

    def __init__(self, log: Path, *arguments: object) -> None:
        port = free_port()
        self.api = Api(f"http://127.0.0.1:{port}")
        self.process = Daemon(
            log, NFD_AGENT, *arguments, f"--serve-port={port}", ready=lambda: self.api.get("/v1/healthz")
        )

    async def status(self) -> dict[str, Any]:
        return dict(await self.api.read("/v1/status"))


class Agents:
    """Starts nfd-agent daemons, and kills them all when `agents_in` ends."""

    def __init__(self, folder: Path, stack: AsyncExitStack) -> None:
        self._folder, self._stack = folder, stack
        self.started: list[Agent] = []

    async def start(self, command: str, *arguments: object) -> Agent:
        agent = Agent(self._folder / f"{command}-{len(self.started)}.log", command, *arguments)
        self.started.append(agent)
        self._stack.push_async_callback(agent.api.close)
        self._stack.push_async_callback(agent.process.kill)
        await agent.process.start()
        return agent


@asynccontextmanager
async def agents_in(folder: Path) -> AsyncIterator[Agents]:
    async with AsyncExitStack() as stack:
        yield Agents(folder, stack)


async def nfd_agent(*arguments: object) -> Outcome:
    return await run(NFD_AGENT, *arguments)
