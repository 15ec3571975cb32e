"""A model of kube-apiserver and its etcd, in JSON, with the faults that the real ones have.

`tests/cluster` holds the same hub to the real programs. The model exists because they cannot run on virtual time.
"""

import asyncio
import json
import re
from typing import NamedTuple
from urllib.parse import parse_qsl

from kubewire.runtime.tasks import Signal, TaskOwner, now
from tests.robustness.http2_server import Connection

KINDS = {"services": "Service", "configmaps": "ConfigMap", "leases": "Lease"}
_PATH = re.compile(r"/(?:api|apis/([^/]+))/v1(?:/namespaces/([^/]+))?/([a-z]+)(?:/([^/]+))?")
_REVIEWS = {
    "selfsubjectaccessreviews": {"allowed": True},
    "tokenreviews": {"authenticated": True, "user": {"username": "system:serviceaccount:default:app"}},
}
_REQUEST_SECONDS, _CHECK_SECONDS, _BOOKMARK_SECONDS = 60, 2, 60


class Write(NamedTuple):
    version: int
    type: str
    resource: str
    object: dict
    at: float


class RefusalError(Exception):
    def __init__(self, code, reason, message=""):
        self.status = {"kind": "Status", "apiVersion": "v1", "status": "Failure", "code": code, "reason": reason}
        self.status["message"] = message or reason


def _encoded(body):
    return json.dumps(body).encode() + b"\n"


class Apiserver:
    def __init__(self, on_write):
        self._on_write, self._connections, self._changed = on_write, TaskOwner(), Signal()
        self.log, self.version, self.writes = [], 10, 0
        self.compacted = self.floor = self.version
        """The oldest version that etcd has, and the oldest from which the watch cache can replay."""
        self.etcd = "up"
        self.streams_lists = False
        """Whether the feature WatchList is on."""
        self.watch_lag = 0.0
        """Seconds by which the watch cache is behind etcd."""

    def accept(self, reader, writer):
        self._connections.spawn(Connection(reader, writer, self._handle).serve())

    async def restart(self):
        self.floor = self.version
        await self._connections.close()

    async def restore(self, version):
        self.log = [each for each in self.log if each.version <= version]
        self.version, self.compacted = version, min(self.compacted, version)
        await self.restart()

    def set_etcd(self, state):
        self.etcd = state
        self._changed.notify()

    def write(self, resource, namespace, name, *, delete=False, size=0):
        """No two writes have the same content, in any branch of history."""
        self.version, self.writes = self.version + 1, self.writes + 1
        before = self._state(resource, self.version).get((namespace, name))
        metadata = {"name": name, "namespace": namespace, "resourceVersion": str(self.version)}
        metadata["uid"] = before["metadata"]["uid"] if before else f"uid-{self.writes}"
        content = {"metadata": metadata, "spec": {"write": self.writes, "padding": "x" * size}}
        kind = "DELETED" if delete and before else "MODIFIED" if before else "ADDED"
        self.log.append(write := Write(self.version, kind, resource, content, now()))
        self._on_write(write)
        self._changed.notify()
        return content

    def _state(self, resource, version):
        state = {}
        for each in self.log:
            if each.resource == resource and each.version <= version:
                key = (each.object["metadata"]["namespace"], each.object["metadata"]["name"])
                state.pop(key) if each.type == "DELETED" else state.update({key: each.object})
        return state

    @property
    def _cached_version(self):
        late = (each.version - 1 for each in self.log if each.version > self.floor and now() < each.at + self.watch_lag)
        return next(late, self.version) if self.watch_lag else self.version

    async def _need_etcd(self):
        """A frozen etcd answers when it thaws. What was sent to a dead one is lost."""
        dead = self.etcd == "dead"
        if not await self._changed.until(lambda: self.etcd == "up", _REQUEST_SECONDS):
            raise RefusalError(504, "Timeout")
        if dead:
            raise RefusalError(500, "InternalError", "etcdserver: request timed out")

    async def _handle(self, stream):
        path, _, query = stream.headers[":path"].partition("?")
        if path == "/readyz" and self.etcd != "up":
            await asyncio.sleep(_CHECK_SECONDS)
            stream.start(500, "text/plain")
            await stream.send(b"[+]ping ok\n[-]etcd failed: reason withheld\nreadyz check failed\n", end=True)
            return
        try:
            status, body = 200, await self._answer(stream, path, dict(parse_qsl(query)))
        except RefusalError as refusal:
            status, body = refusal.status["code"], refusal.status
        if body is not None:
            stream.start(status)
        await stream.send(b"" if body is None else _encoded(body), end=True)

    async def _answer(self, stream, path, query):
        if path in ("/readyz", "/livez/ping", "/version"):
            return {"gitVersion": "v1.34.0"}
        if review := _REVIEWS.get(path.rpartition("/")[2]):
            return {"status": review}
        if not (parts := _PATH.fullmatch(path)) or parts[3] not in KINDS:
            raise RefusalError(404, "NotFound")
        group, namespace, resource, name = parts.groups()
        kind = {"kind": KINDS[resource], "apiVersion": f"{group}/v1" if group else "v1"}
        if stream.headers[":method"] != "GET":
            await self._need_etcd()
            return kind | self.write(resource, namespace, name)
        wanted = name or query.get("fieldSelector", "").removeprefix("metadata.name=")

        def show(content):
            """None for an object that is not selected."""
            metadata = content["metadata"]
            if "yurthub.io/none" in query.get("labelSelector", ""):
                return None
            if namespace in (None, metadata["namespace"]) and wanted in ("", metadata["name"]):
                return {"metadata": metadata} if "as=Partial" in stream.headers.get("accept", "") else content
            return None

        if "watch" in query:
            return await self._watch(stream, resource, kind, show, query)
        version = await self._version_to_read(query)
        items = list(filter(None, (show(each) for _, each in sorted(self._state(resource, version).items()))))
        if name and not items:
            raise RefusalError(404, "NotFound")
        limit = int(query.get("limit", len(items)))
        metadata = {"resourceVersion": str(version)} | ({"continue": "more"} if len(items) > limit else {})
        listing = {"kind": f"{KINDS[resource]}List", "metadata": metadata, "items": items[:limit]}
        return kind | (items[0] if name else listing)

    async def _version_to_read(self, query):
        asked = query.get("resourceVersion")
        if asked == "0":
            return self._cached_version
        await self._need_etcd()
        if asked and int(asked) > self.version:
            raise RefusalError(504, "Timeout", "Too large resource version")
        if query.get("resourceVersionMatch") != "Exact":
            return self.version
        if int(asked) < self.compacted:
            raise RefusalError(410, "Expired")
        return int(asked)

    async def _watch(self, stream, resource, kind, show, query):
        """One from a version that has not been reached waits in silence, as the real one does."""
        position, ends = int(query.get("resourceVersion", 0)), now() + int(query.get("timeoutSeconds", 3600))
        if "sendInitialEvents" in query and not self.streams_lists:
            raise RefusalError(422, "Invalid")
        stream.start(200)
        if not position:
            position = self._cached_version
            for _, each in sorted(self._state(resource, position).items()):
                if show(each):
                    await stream.send(_encoded({"type": "ADDED", "object": kind | show(each)}))
            if self.streams_lists and "allowWatchBookmarks" in query:
                metadata = {"resourceVersion": str(position), "annotations": {"k8s.io/initial-events-end": "true"}}
                await stream.send(_encoded({"type": "BOOKMARK", "object": kind | {"metadata": metadata}}))
        if position < self.floor:
            expired = RefusalError(410, "Expired", f"too old resource version: {position} ({self.floor})")
            await stream.send(_encoded({"type": "ERROR", "object": expired.status}))
            return
        last_bookmark = ends - 2 if "allowWatchBookmarks" in query and ends - now() > 2.5 else ends
        bookmark = min(now() + _BOOKMARK_SECONDS, last_bookmark) if last_bookmark < ends else ends
        while now() < ends:
            reached = self._cached_version
            for each in list(self.log) if reached > position else ():
                if position < each.version <= reached and each.resource == resource and show(each.object):
                    await stream.send(_encoded({"type": each.type, "object": kind | show(each.object)}))
            if now() >= bookmark:
                bookmark = min(now() + _BOOKMARK_SECONDS, last_bookmark) if now() < last_bookmark else ends
                if reached >= position:
                    content = kind | {"metadata": {"resourceVersion": str(reached)}}
                    await stream.send(_encoded({"type": "BOOKMARK", "object": content}))
            position = max(position, reached)
            if self._cached_version <= position:
                await self._changed.wait(max(0.001, min(bookmark - now(), 0.5 if reached < self.version else 60)))
