"""A running gateway: its parts, and a port for health, status and metrics."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any

import structlog
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import Metric

from coordinator.gateway.connection import Services
from coordinator.gateway.listener import Listener, TlsFiles
from coordinator.gateway.reviews import Reviews
from coordinator.gateway.upstream import Upstreams
from kubewire import web
from kubewire.apiclient import ApiClient
from kubewire.errors import PEER_ERRORS, describe, no_such_path, unavailable
from kubewire.exposition import Exposition, family
from kubewire.program import Essentials, release
from kubewire.server import json_reply, listen

log = structlog.get_logger()

_READY_SECONDS = 3.0


@dataclass(frozen=True, slots=True)
class GatewaySettings:
    host: str
    port: int
    files: TlsFiles
    serve_host: str
    serve_port: int
    history_size: int
    mirror_idle_timeout: float
    review_interval: float


class _Management:
    def __init__(self, client: ApiClient, services: Services, listener: Listener) -> None:
        self._client, self._services, self._listener = client, services, listener
        self._exposition = Exposition(self._metrics)

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.path == "/v1/readyz":
            try:
                async with self._client.within(_READY_SECONDS):
                    await self._client.call("GET", "/version")
            except PEER_ERRORS as error:
                raise unavailable(f"the apiserver does not answer: {describe(error)}") from None
        if request.path in ("/v1/healthz", "/v1/readyz"):
            return web.Response(text="OK")
        if request.path == "/v1/status":
            mirrors = self._mirrors()
            problems = [self._listener.problem, *(each["problem"] for each in mirrors)]
            about = {"release": release(), "connections": self._listener.users.total()}
            return json_reply(about | {"problems": list(filter(None, problems)), "mirrors": mirrors})
        if request.path == "/metrics":
            return self._exposition.reply()
        raise no_such_path()

    def _mirrors(self) -> list[dict[str, Any]]:
        return [
            {
                "resource": str(resource),
                "askedAs": "json" if json_only else "protobuf",
                "live": each.feed.live,
                "problem": each.problem,
                "objects": len(each.mirror),
                "resourceVersion": str(each.mirror.version) if each.mirror.shape else "",
                "subscriptions": each.readers,
            }
            for (resource, json_only), each in self._services.upstreams.running.items()
        ]

    def _metrics(self) -> Iterator[Metric]:
        services, mirrors = self._services, self._mirrors()

        def of_mirrors(name: str, text: str, field: str) -> Metric:
            rows = [(each["resource"], each["askedAs"], each[field]) for each in mirrors]
            return family(Gauge, name, text, ["resource", "encoding"], rows)

        yield Gauge("yurthub_gateway_connections", "Hubs' open connections.", self._listener.users.total())
        yield of_mirrors("yurthub_gateway_subscriptions", "Hubs that read a mirror.", "subscriptions")
        yield of_mirrors("yurthub_gateway_mirror_live", "1 while the apiserver's events reach it.", "live")
        yield of_mirrors("yurthub_gateway_mirror_objects", "Objects in it.", "objects")
        sent = [(*labels, size) for labels, size in services.upstreams.sent.items()]
        text = "Bytes of the stream, and of the objects that they stood for."
        yield family(Counter, "yurthub_gateway_sent_bytes", text, ["resource", "form"], sent)
        text = "Subscriptions that the gateway refused or ended."
        yield family(Counter, "yurthub_gateway_endings", text, ["code"], services.endings.items())
        text = "When its serving certificate ends."
        yield Gauge("yurthub_gateway_certificate_expiry_timestamp_seconds", text, self._listener.expires)


@asynccontextmanager
async def run_gateway(client: ApiClient, settings: GatewaySettings, essentials: Essentials) -> AsyncIterator[None]:
    """Serves while the block runs. Raises ConfigError."""
    async with AsyncExitStack() as stack:
        upstreams = Upstreams(client, settings.history_size, settings.mirror_idle_timeout)
        services = Services(upstreams, Reviews(client, settings.review_interval))
        listener = Listener(settings.files, services)
        for part in (client, upstreams, services.reviews, listener, essentials):
            stack.push_async_callback(part.close)
        await listener.open(settings.host, settings.port)
        if settings.serve_port:
            handle = _Management(client, services, listener).handle
            await stack.enter_async_context(
                listen(handle, settings.serve_host, settings.serve_port, flag="--serve-port")
            )
        essentials.start(listener.follow_files())
        log.info("the gateway is serving", host=settings.host, port=settings.port, release=release())
        yield
    log.info("the gateway has stopped")
