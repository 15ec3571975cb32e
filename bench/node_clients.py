"""Simulates the clients on a node: kubelet, and add-ons that use a pod's token. They send what the real ones do."""

from __future__ import annotations

import asyncio
import itertools
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from kubewire.api.negotiation import Encoding
from kubewire.codec.decoding import object_stamp, split_event
from kubewire.runtime.clock import rfc3339
from kubewire.runtime.tasks import TaskOwner
from lab.api import JSON, PROTOBUF, Api, Reply
from lab.cluster import Cluster
from lab.many_sites import NODES, add_node, heartbeat
from lab.processes import eventually
from lab.simulated_fleet import at_rate, for_each
from lab.simulated_hubs import STRATEGIC_MERGE
from lab.watchers import frames, version_of_list, watch_from, with_query

DEFAULT = "/api/v1/namespaces/default"
SERVICES = "/api/v1/services"
_LEASES = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases"
_LEASE_SECONDS, _WATCH_SECONDS = 10, 450
_PATIENCE = 300


def named(collection: str, name: str) -> str:
    return f"{collection}?fieldSelector=metadata.name%3D{name}"


async def allow_add_ons(cluster: Cluster) -> None:
    """Lets nodes and pods read what kube-proxy, CoreDNS and flannel do."""
    resources = "nodes,services,namespaces,endpointslices.discovery.k8s.io"
    for command in (
        "create serviceaccount default",
        f"create clusterrole add-ons --verb=get,list,watch --resource={resources}",
        "create clusterrolebinding add-ons --clusterrole=add-ons --group=system:nodes --group=system:serviceaccounts",
    ):
        (await cluster.kubectl(*command.split())).checked()


@dataclass
class Informer:
    """How far one list and watch has come."""

    version: str
    events: int = 0
    task: asyncio.Task[None] = field(init=False)


class Client:
    """One program's requests and informers."""

    def __init__(self, api: Api, program: str, accept: str = PROTOBUF) -> None:
        self._api, self._accept, self._tasks = api, accept, TaskOwner()
        self._headers = {"User-Agent": f"{program}/v1.34.3 (linux/amd64) kubernetes/df11db1", "Accept": accept}
        self.informers: dict[str, Informer] = {}

    async def close(self) -> None:
        await self._tasks.close()

    async def call(self, method: str, target: str, body: Any = None, headers: Mapping[str, str] | None = None) -> Reply:
        return await self._api.call(method, target, body, self._headers | dict(headers or {}))

    async def list(self, path: str) -> Reply:
        """Lists until that succeeds. A proxy may refuse while its cache fills, and so may the node authorizer."""

        async def listed() -> Reply | None:
            reply = await self.call("GET", with_query(path, "limit=500&resourceVersion=0"))
            return reply if reply.status == 200 else None

        reply: Reply = await eventually(listed, f"a list of {path}", _PATIENCE, longest_pause=1)
        return reply

    async def follow(self, path: str) -> None:
        """Lists, and returns once the watch is open."""
        self.informers[path] = Informer(version_of_list(await self.list(path)))
        await self._start_watch(path)

    async def use_token(self, token: str) -> None:
        """Takes a new token, and renews each watch with it."""
        self._headers["Authorization"] = f"Bearer {token}"
        for path, informer in self.informers.items():
            informer.task.cancel()
            await self._start_watch(path)

    def check(self) -> None:
        """Raises if a watch has failed, since a proxy that has stopped working would look cheap."""
        if failed := [path for path, each in self.informers.items() if each.task.done()]:
            raise RuntimeError(f"the watch of {failed[0]} has failed")

    async def _start_watch(self, path: str) -> None:
        opened = asyncio.Event()
        self.informers[path].task = self._tasks.spawn(self._watch(path, self.informers[path], opened))
        await asyncio.wait_for(opened.wait(), _PATIENCE)

    async def _watch(self, path: str, informer: Informer, opened: asyncio.Event) -> None:
        encoding = Encoding.JSON if self._accept == JSON else Encoding.PROTOBUF
        while True:
            target = watch_from(path, informer.version, f"&allowWatchBookmarks=true&timeoutSeconds={_WATCH_SECONDS}")
            async with await self._api.open("GET", target, headers=self._headers) as response:
                response.raise_for_status()
                opened.set()
                async for frame in frames(response):
                    kind, body = split_event(frame, encoding)
                    informer.version = str(object_stamp(body, encoding).version)
                    informer.events += kind != "BOOKMARK"


class Kubelet(Client):
    """Follows what kubelet does, renews the node's Lease, and on request reports a status or asks for a token."""

    def __init__(self, api: Api, node: str) -> None:
        super().__init__(api, "kubelet")
        self.node, self.own_node = node, named(NODES, node)
        self.own_pods = f"/api/v1/pods?fieldSelector=spec.nodeName%3D{node}"
        self._uids: dict[str, str] = {}
        self._lease_version, self._restarts = "", itertools.count()

    async def register(self, admin: Api, pods: Mapping[str, list[dict[str, Any]]]) -> None:
        """Creates the Node, its Lease, and pods with the given names and volumes."""
        await add_node(admin, self.node, self.node.rpartition("-")[0])
        await admin.call("POST", _LEASES, self._lease())  # which a proxy may have made

        async def create(name: str) -> None:
            mounts = [{"name": each["name"], "mountPath": f"/etc/{each['name']}"} for each in pods[name]]
            container = {"name": "app", "image": "registry.example.com/shop/app:1.2.3", "volumeMounts": mounts}
            spec = {"nodeName": self.node, "containers": [container], "volumes": pods[name]}
            made = await admin.write("POST", f"{DEFAULT}/pods", {"metadata": {"name": self._pod(name)}, "spec": spec})
            self._uids[name] = made["metadata"]["uid"]

        await for_each(pods, create)

    async def start(self) -> None:
        classes = ("/apis/storage.k8s.io/v1/csidrivers", "/apis/node.k8s.io/v1/runtimeclasses")
        for path in (self.own_node, self.own_pods, f"{SERVICES}?fieldSelector=spec.clusterIP%21%3DNone", *classes):
            await self.follow(path)
        self._note_lease(await self.call("GET", f"{_LEASES}/{self.node}"))
        self._renewing = self._tasks.spawn(at_rate(1 / _LEASE_SECONDS, self._renew))

    def check(self) -> None:
        super().check()
        if self._renewing.done():
            raise RuntimeError("a renewal of the Lease has failed")

    async def report(self) -> None:
        """Reports the status of a Node on which nothing has changed."""
        (await self.call("PATCH", f"{NODES}/{self.node}/status", heartbeat(time.time()), STRATEGIC_MERGE)).checked()

    async def report_pod(self, name: str) -> None:
        """Reports that the pod's container has started again."""
        target, running = f"{DEFAULT}/pods/{self._pod(name)}", {"running": {"startedAt": rfc3339(time.time())}}
        container = {"name": "app", "ready": True, "restartCount": next(self._restarts), "state": running}
        change = {"status": {"phase": "Running", "containerStatuses": [container]}}
        (await self.call("GET", target)).checked()
        (await self.call("PATCH", f"{target}/status", change, STRATEGIC_MERGE)).checked()

    async def token_for(self, name: str) -> str:
        pod = {"kind": "Pod", "apiVersion": "v1", "name": self._pod(name), "uid": self._uids[name]}
        asked = {"apiVersion": "authentication.k8s.io/v1", "kind": "TokenRequest"}
        body = asked | {"spec": {"expirationSeconds": 3607, "boundObjectRef": pod}}
        reply = await self.call("POST", f"{DEFAULT}/serviceaccounts/default/token", body, {"Accept": JSON})
        return str(reply.checked().json["status"]["token"])

    def _pod(self, name: str) -> str:
        return f"{name}-{self.node}"

    def _lease(self) -> dict[str, Any]:
        at = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        metadata = {"name": self.node, "namespace": "kube-node-lease", "resourceVersion": self._lease_version}
        spec = {"holderIdentity": self.node, "leaseDurationSeconds": 40, "renewTime": at}
        return {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata, "spec": spec}

    def _note_lease(self, reply: Reply) -> None:
        if reply.status == 200:
            encoding = Encoding.PROTOBUF if reply.body.startswith(b"k8s") else Encoding.JSON
            self._lease_version = str(object_stamp(reply.body, encoding).version)

    async def _renew(self, _number: int) -> None:
        self._note_lease((await self.call("PUT", f"{_LEASES}/{self.node}?timeout=10s", self._lease())).checked())
