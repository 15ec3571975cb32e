"""The management port: health, status and metrics."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from aiohttp import web
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import Metric

from kubewire.entries import decode_json
from kubewire.errors import ApiError, WireError, bad_request, forbidden, no_such_path, unavailable
from kubewire.exposition import Exposition, family
from kubewire.program import release
from kubewire.server import Body, json_reply
from yurthub.certificates.keeper import Certificates
from yurthub.config import join_token
from yurthub.gate import Gate
from yurthub.identity import Identifier
from yurthub.share import Share, Surroundings
from yurthub.shares import Shares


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
        parts: Sequence[MayHaveProblem],
    ) -> None:
        self._around, self._shares, self._gate, self._parts = around, shares, gate, parts
        self._exposition = Exposition(self._metrics)
        self._certificates, self._identifier = certificates, Identifier(around.settings.node_users)
        self.started = False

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
        if not self._identifier.is_node_user(request) or "Origin" in request.headers:
            raise forbidden("only a user in --node-users may set the join token; others can write --join-token-file")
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
            "certificates": self._certificates.status(),
            "podsPort": self._certificates.pods_port.status(),
            "cache": self._cache_status(),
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
            "unsaved": cache.store.due,
            "overlaidPods": len(cache.pods.by_uid),
        }

    def _problems(self) -> Iterator[str]:
        membership = self._around.membership
        yield from self._certificates.problems()
        yield from (part.problem for part in self._parts if part.problem)
        if membership and not membership.leader:
            yield membership.reason
        for resource, share in self._shares.running.items():
            publisher = self._shares.publishers.get(resource)
            if problem := share.problem or (publisher and publisher.problem):
                yield f"{resource}: {problem}"

    def _metrics(self) -> Iterator[Metric]:
        around, meters, membership = self._around, self._around.meters, self._around.membership
        shares = self._shares.running.items()
        traffic = around.cloud.traffic
        yield family(
            Counter,
            "yurthub_link_bytes",
            "Body bytes received, as they were on the wire. Only the source 'cloud' crosses the link.",
            ["resource", "source"],
            [(*labels, size) for labels, size in meters.received.items()],
        )
        yield family(
            Counter,
            "yurthub_cloud_connection_bytes",
            "All bytes inside TLS on the connections to the cloud.",
            ["direction"],
            [("received", traffic.received), ("sent", traffic.sent)],
        )
        yield family(
            Counter,
            "yurthub_mirror_served_bytes",
            "Body bytes sent to clients from a mirror.",
            ["resource"],
            [(resource, share.served.bytes_served) for resource, share in shares],
        )
        yield family(
            Counter,
            "yurthub_requests",
            "Requests that have ended. Code 499 is one whose client left first.",
            ["verb", "answered_by", "code"],
            [(*labels, count) for labels, count in meters.requests.items()],
        )
        yield Gauge("yurthub_open_watches", "Clients' open watches.", self._gate.open_watches)
        yield Gauge("yurthub_cloud_healthy", "1 while the cloud answers the node.", around.link.healthy)
        yield Gauge("yurthub_leader", "1 while this hub leads its pool.", bool(membership and membership.fence))
        yield Gauge(
            "yurthub_coordinator_healthy", "1 while the coordinator answers.", bool(membership and membership.view)
        )
        yield family(
            Gauge,
            "yurthub_certificate_expiry_timestamp_seconds",
            "When a certificate in use ends.",
            ["certificate"],
            self._certificates.expiries().items(),
        )
        yield Gauge("yurthub_pods_port_serving", "1 while pods can use it.", self._certificates.pods_port.serving)
        cache = around.cache
        yield Gauge("yurthub_cache_healthy", "1 while the offline cache has no problem.", not cache.problem)
        yield Gauge("yurthub_cache_entries", "Lists, objects and documents in it.", len(cache.store.collections))
        yield Gauge("yurthub_cache_bytes", "Their size, as --cache-max-size counts it.", cache.store.size)
        yield Counter("yurthub_cache_written_bytes", "Objects' bytes written to its file.", cache.store.bytes_written)
        yield Counter("yurthub_cache_evictions", "Entries removed for room or as unused.", cache.upkeep.evicted)
        yield Gauge("yurthub_overlaid_pods", "Pods whose live state is put into endpoints.", len(cache.pods.by_uid))
        objects = [(resource, len(share.served.mirror)) for resource, share in shares]
        yield family(Gauge, "yurthub_mirror_objects", "Objects in a mirror.", ["resource"], objects)
        live = [(resource, share.source, share.live) for resource, share in shares]
        yield family(
            Gauge, "yurthub_mirror_live", "1 while the cloud's events reach a mirror.", ["resource", "source"], live
        )


def _resource_status(share: Share) -> dict[str, Any]:
    mirror = share.served.mirror
    return {
        "source": "disk" if share.from_disk else share.source,
        "reason": share.problem or share.choice.reason,
        "synced": share.proven or share.from_disk,
        "live": share.live,
        "objects": len(mirror),
        "resourceVersion": str(mirror.version) if mirror.shape else "",
        "encoding": mirror.shape.encoding.name.lower() if mirror.shape else None,
        "watchers": share.served.watchers,
    }
