"""The management port: health, status and metrics."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

from kubewire import web
from kubewire.entries import decode_json
from kubewire.errors import ApiError, WireError, bad_request, forbidden, no_such_path, unavailable
from kubewire.program import release
from kubewire.server import Body, json_reply
from yurthub.certificates.keeper import Certificates
from yurthub.config import join_token
from yurthub.gate import Gate
from yurthub.offline.overlay import Overlay
from yurthub.share import Share, Surroundings
from yurthub.shares import Shares

if TYPE_CHECKING:
    from kubewire.exposition import Exposition
    from yurthub.relay.part import Relay


class MayHaveProblem(Protocol):
    @property
    def problem(self) -> str: ...


class Management:
    def __init__(
        self,
        around: Surroundings,
        shares: Shares,
        gate: Gate,
        certificates: Certificates,
        overlay: Overlay,
        relay: Relay | None,
        parts: Sequence[MayHaveProblem],
    ) -> None:
        self._around, self._shares, self._gate, self._parts = around, shares, gate, parts
        self._certificates, self._identifier = certificates, gate.identifier
        self._overlay, self._relay = overlay, relay
        self.started = False

    @cached_property
    def _exposition(self) -> Exposition:
        from kubewire.exposition import Exposition  # 1 MB, and many edge nodes are never scraped
        from yurthub.metrics import Metrics

        metrics = Metrics(self._around, self._shares, self._gate, self._certificates, self._overlay, self._relay)
        return Exposition(metrics.collect)

    @property
    def serving(self) -> bool:
        return self.started and self._around.cloud.joined

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.path == "/v1/token" and request.method in ("POST", "PUT"):
            return await self._take_token(request)
        if request.method not in ("GET", "HEAD"):
            raise ApiError(405, "MethodNotAllowed", "the management port is read-only, but for /v1/token")
        if request.path == "/v1/readyz" and not self.serving:
            raise unavailable(self._certificates.node.problem if self.started else "the proxy is not serving")
        if request.path in ("/v1/healthz", "/v1/readyz"):
            return web.Response(text="OK")
        if request.path == "/v1/status":
            return json_reply(self._status())
        if request.path == "/metrics":
            return self._exposition.reply()
        raise no_such_path()

    async def _take_token(self, request: web.BaseRequest) -> web.Response:
        # A page in a browser on the node could post here too, and browsers always name its origin.
        if not await self._identifier.is_node_user(request) or "Origin" in request.headers:
            raise forbidden(
                "only a user in --node-users may set the join token, and not from a pod; "
                "others can write --join-token-file"
            )
        if not self._certificates.node.active:
            raise ApiError(409, "Conflict", "this hub has its credential from --kubeconfig, and does not join")
        try:
            token = join_token(str(decode_json(await Body(request, 4096).whole(), dict).get("jointoken")).strip())
        except WireError:
            raise bad_request('the body must be JSON such as {"jointoken": "..."}') from None
        except ValueError as error:
            raise bad_request(f"jointoken: {error}") from None
        if problem := self._certificates.node.take_token(token):
            raise ApiError(500, "InternalError", f"the token is in use until the hub restarts: {problem}")
        return web.Response(text="OK")

    def _status(self) -> dict[str, Any]:
        settings, link, membership = self._around.settings, self._around.link, self._around.membership
        session, problems = self._around.cloud.node_session, list(self._problems())
        gateway = self._around.gateway
        return {
            "node": settings.node_name,
            "pool": settings.nodepool_name,
            "role": membership.role if membership else "standalone",
            "reason": membership.reason if membership else "this hub uses no coordinator",
            "leader": membership.leader if membership else None,
            "health": "not serving" if not self.serving else "degraded" if problems else "healthy",
            "problems": problems,
            "release": release(),
            "cloud": {
                "healthy": link.healthy,
                "server": str(session.endpoint),
                "protocol": "HTTP/2" if session.http2_offered else "HTTP/1.1",
            },
            "coordinator": membership and {"healthy": bool(membership.view), "server": membership.coordinators.server},
            "gateway": gateway and {"connected": gateway.connected, "server": str(gateway.endpoint)},
            "relay": self._relay and self._relay.status(),
            "traffic": self._shares.traffic(),
            "certificates": self._certificates.status(),
            "podsPort": self._certificates.pods_port.status(),
            "cache": self._cache_status(),
            "site": self._overlay.status(),
            "filters": self._gate.filtering.status(),
            "poolScope": [str(resource) for resource in self._around.scope.resources],
            "resources": {str(resource): _resource_status(share) for resource, share in self._shares.running.items()},
        }

    def _cache_status(self) -> dict[str, Any]:
        cache = self._around.cache
        cache.upkeep.gather()
        return {
            "entries": len(cache.store.collections),
            "bytes": cache.store.size,
            "limit": self._around.settings.cache_max_size,
            "unsaved": cache.unsaved,
            "overlaidPods": len(cache.pods.by_uid),
        }

    def _problems(self) -> Iterator[str]:
        membership = self._around.membership
        yield from self._certificates.problems()
        yield from (part.problem for part in (*self._parts, self._identifier) if part.problem)
        if membership and not membership.leader:
            yield membership.reason
        for resource, share in self._shares.running.items():
            publisher = self._shares.publishers.get(resource)
            if problem := share.problem or (publisher and publisher.problem):
                yield f"{resource}: {problem}"
        detours = dict.fromkeys(share.gateway_problem for share in self._shares.running.values())
        yield from (f"the gateway is not used: {each}" for each in detours if each)


def _resource_status(share: Share) -> dict[str, Any]:
    mirror = share.served.mirror
    return {
        "source": "disk" if share.from_disk else share.source,
        "reason": share.reason,
        "synced": share.proven or share.from_disk,
        "live": share.live,
        "objects": len(mirror),
        "resourceVersion": str(mirror.version) if mirror.shape else "",
        "encoding": mirror.shape.encoding.name.lower() if mirror.shape else None,
        "watchers": share.served.watchers,
    }
