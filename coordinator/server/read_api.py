"""The coordinator's Kubernetes-style API: discovery, get, list and watch."""

from __future__ import annotations

from typing import Any

from coordinator.server.replica import Replica
from coordinator.server.writer import FencedWriter
from kubewire import limits
from kubewire.api.options import parse_options
from kubewire.api.request_info import RequestInfo
from kubewire.api.resources import PROTOBUF_TYPES, ResourceType
from kubewire.errors import ApiError, expired, no_such_path, too_many_requests, unavailable, version_ahead
from kubewire.runtime.program import release
from kubewire.server import web
from kubewire.server.listener import accept_header, json_reply
from kubewire.watchcache.cacher import Cacher
from kubewire.watchcache.query import Query
from poolapi.protocol import EPOCH_HEADER, FINGERPRINT_HEADER, NARROWING_HEADER, FeedState, copy_name

MOST_WATCHES = limits.tls_connections(20_000)
_START_SECONDS = 10.0
_CATCH_UP_SECONDS = 3.0  # as long as the apiserver waits for a version ahead of its cache
_STALE = '299 - "no leader is feeding this resource from the cloud, so it may be out of date"'


class ReadApi:
    """Answers Kubernetes reads from the replica's mirrors, for follower hubs and for direct clients such as kubectl."""

    def __init__(self, replica: Replica, writer: FencedWriter) -> None:
        self._replica, self._writer = replica, writer

    async def handle(self, request: web.BaseRequest, info: RequestInfo) -> web.StreamResponse:
        if info.method != "GET":
            raise ApiError(405, "MethodNotAllowed", "the coordinator is read-only; send writes to the apiserver")
        if info.resource is None:
            return json_reply(self._discovery(info.path.rstrip("/")))
        query = Query(info, parse_options(info), accept_header(request))
        epoch = request.headers.get(EPOCH_HEADER)
        resource = copy_name(info.resource, "" if epoch is None else request.headers.get(NARROWING_HEADER, ""))
        if epoch is None:
            await self._ask_leader_for(resource)

        copy = self._replica.copies.get(resource)
        if copy is None:
            raise self._why_missing(info)
        cacher = copy.cacher
        if info.verb == "watch" and sum(each.cacher.watchers for each in self._replica.copies.values()) >= MOST_WATCHES:
            raise too_many_requests(f"the coordinator has reached its limit of {MOST_WATCHES} open watches")
        if (error := query.out_of_reach(cacher.mirror)) and error.code == 504:
            await cacher.changed.until(lambda: not query.out_of_reach(cacher.mirror), _CATCH_UP_SECONDS)
        if epoch is not None and epoch != cacher.mirror.epoch:
            raise expired("the pool is in another epoch")
        if (fingerprint := request.headers.get(FINGERPRINT_HEADER)) and query.options.version:
            await _require_same_state(cacher, query.options.version, fingerprint)
        # Only direct clients are warned. Hubs learn of a stale copy from the view, and would pass a warning on to their
        # own clients.
        stale = epoch is None and self._feed(resource) is not FeedState.LIVE
        return await cacher.serve(request, query, [_STALE] if stale else [])

    def _feed(self, resource: str) -> FeedState:
        return self._replica.view().feed(resource)

    async def _ask_leader_for(self, resource: str) -> None:
        if resource in self._replica.view().feeds:
            await self._writer.demand(resource)
            await self._replica.view_changed.until(
                lambda: self._feed(resource) is not FeedState.STARTING, _START_SECONDS
            )

    def _why_missing(self, info: RequestInfo) -> ApiError:
        state = self._feed(str(info.resource))
        if state is FeedState.STARTING:
            return too_many_requests(f"the leader is still reading {info.resource} from the cloud")
        if state is FeedState.DECLINED or (state is FeedState.UNLED and info.resource not in PROTOBUF_TYPES):
            return no_such_path()
        return unavailable(f"the coordinator has no copy of {info.resource}, and no leader is feeding it")

    def _discovery(self, path: str) -> dict[str, Any]:
        held = (copy.head.shape.type for copy in self._replica.copies.values())
        types = (PROTOBUF_TYPES | {each.resource: each for each in held}).values()
        groups: dict[str, set[str]] = {}
        for each in types:
            groups.setdefault(each.resource.group, set()).add(each.resource.version)
        if path == "/version":
            major, minor = release().split(".")[:2]
            return {"major": major, "minor": minor, "gitVersion": f"v{release()}"}
        if path == "/api":
            return {"kind": "APIVersions", "versions": sorted(groups[""])}
        if path == "/apis":
            described = [_group(name, versions) for name, versions in sorted(groups.items()) if name]
            return {"kind": "APIGroupList", "apiVersion": "v1", "groups": described}
        if (name := path.removeprefix("/apis/")) and name in groups:
            return {"kind": "APIGroup", "apiVersion": "v1", **_group(name, groups[name])}
        if here := [each for each in types if each.resource.discovery_path == path]:
            return {
                "kind": "APIResourceList",
                "apiVersion": "v1",
                "groupVersion": here[0].resource.api_version,
                "resources": [_resource(each) for each in here],
            }
        raise no_such_path()


async def _require_same_state(cacher: Cacher, version: int, fingerprint: str) -> None:
    """Raises an ApiError if the mirror's fingerprint at `version` is not the hub's.

    The epoch alone is not enough: after a restore, a hub that slept through it and a leader that never knew the old
    state can share an epoch.
    """
    mirror = cacher.mirror

    def same() -> bool:
        return mirror.fingerprint(version).hex() == fingerprint

    # A hub that comes from the cloud can be ahead: by an event on its way here, or by a mere bookmark.
    if not await cacher.changed.until(lambda: version <= mirror.version or same(), _CATCH_UP_SECONDS):
        raise version_ahead(version, mirror.version)
    if version >= mirror.floor and not same():
        raise expired(f"the pool's objects at version {version} are not the hub's")


def _group(name: str, versions: set[str]) -> dict[str, Any]:
    described = [{"groupVersion": f"{name}/{version}", "version": version} for version in sorted(versions)]
    return {"name": name, "versions": described, "preferredVersion": described[0]}


def _resource(resource_type: ResourceType) -> dict[str, Any]:
    return {
        "name": resource_type.resource.name,
        "singularName": resource_type.kind.lower(),
        "namespaced": resource_type.namespaced,
        "kind": resource_type.kind,
        "verbs": ["get", "list", "watch"],
        "shortNames": resource_type.short_names,
    }
