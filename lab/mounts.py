"""Provides a large ConfigMap that pods mount, and clients that follow it as kubelet does."""

from __future__ import annotations

import random
from typing import Any

from lab.api import PROTOBUF, Api
from lab.cluster import Cluster
from lab.watchers import Watcher, list_version, watch_from

_LINE = 50


class MountedConfigMap:
    """A ConfigMap of random lines, which compress no better than real data would."""

    def __init__(self, cluster: Cluster, namespace: str, name: str = "prices", size: int = 500_000) -> None:
        self._cluster, self.namespace, self.name = cluster, namespace, name
        self.collection = f"/api/v1/namespaces/{namespace}/configmaps"
        self.selected = f"{self.collection}?fieldSelector=metadata.name%3D{name}"
        self._random = random.Random(name)
        self._lines = [self._line() for _ in range(size // _LINE)]

    def _line(self) -> str:
        return f"{self._random.getrandbits(4 * (_LINE - 1)):0{_LINE - 1}x}\n"

    def _content(self) -> dict[str, Any]:
        return {"metadata": {"name": self.name}, "data": {"list": "".join(self._lines)}}

    async def create(self) -> None:
        await self._cluster.admin.write("POST", self.collection, self._content())

    async def edit(self, lines: int = 1) -> int:
        """Changes so many lines, and returns the new resourceVersion."""
        for place in self._random.sample(range(len(self._lines)), lines):
            self._lines[place] = self._line()
        written = await self._cluster.admin.write("PUT", f"{self.collection}/{self.name}", self._content())
        return int(written["metadata"]["resourceVersion"])

    async def mount_on(self, node: str) -> str:
        """Gives the node a pod that mounts it, which is what lets the node read it. Returns the pod's path."""
        admin, inside = self._cluster.admin, f"/api/v1/namespaces/{self.namespace}"
        await admin.call("POST", f"{inside}/serviceaccounts", {"metadata": {"name": "default"}})
        volume = {"name": "a", "configMap": {"name": self.name}}
        spec = {"nodeName": node, "containers": [{"name": "a", "image": "a"}], "volumes": [volume]}
        await admin.write("POST", f"{inside}/pods", {"metadata": {"name": f"{self.name}-{node}"}, "spec": spec})
        await self.wait_for_access(node, allowed=True)
        return f"{inside}/pods/{self.name}-{node}"

    async def wait_for_access(self, node: str, *, allowed: bool) -> None:
        about = {"verb": "watch", "resource": "configmaps", "namespace": self.namespace, "name": self.name}
        await self._cluster.wait_for_access(f"system:node:{node}", ["system:nodes"], about, allowed)


async def as_kubelet(api: Api, selected: str, accept: str = PROTOBUF) -> Watcher:
    """Lists, and returns the watch that would follow. Enter it with `async with`."""
    version = await list_version(api, selected, accept)
    return Watcher(api, watch_from(selected, version, "&allowWatchBookmarks=true&timeoutSeconds=1800"), accept)
