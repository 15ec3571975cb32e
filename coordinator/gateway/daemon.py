"""A running gateway: its parts, and a port for health, status and metrics."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any

from coordinator.gateway.fetches import Fetches
from coordinator.gateway.leases import LeaseRenewals
from coordinator.gateway.listener import MOST_CONNECTIONS, Listener, TlsFiles
from coordinator.gateway.reviews import AccessReviews
from coordinator.gateway.tunnels.server import TunnelServer, TunnelSettings
from coordinator.gateway.upstream import Upstreams
from kubewire.client.apiclient import ApiClient
from kubewire.errors import PEER_ERRORS, describe
from kubewire.runtime.logs import log
from kubewire.runtime.metrics import Metric, counter, gauge
from kubewire.runtime.program import EssentialTasks, release
from kubewire.server import web
from kubewire.server.listener import json_reply, listen
from kubewire.server.management import ManagementHandler

_READY_SECONDS = 3.0


@dataclass(frozen=True, slots=True)
class GatewaySettings:
    """The parsed flags of `pool-coordinator gateway`."""

    host: str
    port: int
    files: TlsFiles | None
    """None if the gateway sends no deltas."""
    serve_host: str
    serve_port: int
    history_size: int
    mirror_idle_timeout: float
    review_interval: float
    tunnel: TunnelSettings | None


class _Management(ManagementHandler):
    """Serves the gateway's health, status and metrics."""

    def __init__(
        self, client: ApiClient, upstreams: Upstreams, listener: Listener | None, tunnels: TunnelServer | None
    ) -> None:
        self._client, self._upstreams, self._listener, self._tunnels = client, upstreams, listener, tunnels

    async def why_not_ready(self) -> str:
        try:
            await self._client.call("GET", "/version", seconds=_READY_SECONDS)
        except PEER_ERRORS as error:
            return f"the apiserver does not answer: {describe(error)}"
        return ""

    def status(self) -> web.Response:
        mirrors = self._mirrors()
        problems = [each.files.problem for each in (self._listener, self._tunnels) if each]
        problems += [each["problem"] for each in mirrors]
        about = {"release": release(), "connections": self._listener.users.total() if self._listener else 0}
        about |= {"tunnel": self._tunnels.status()} if self._tunnels else {}
        return json_reply(about | {"problems": list(filter(None, problems)), "mirrors": mirrors})

    def _mirrors(self) -> list[dict[str, Any]]:
        return [
            {
                "resource": str(resource),
                "askedAs": "json" if json_only else "protobuf",
                "live": each.reflector.live,
                "problem": each.problem,
                "objects": len(each.mirror),
                "resourceVersion": str(each.mirror.version) if each.mirror.shape else "",
                "subscriptions": each.readers,
            }
            for (resource, json_only), each in self._upstreams.running.items()
        ]

    def metrics(self) -> Iterator[Metric]:
        if self._listener:
            yield from self._metrics_of_deltas(self._listener)
        if self._tunnels:
            yield from self._tunnels.metrics()

    def _metrics_of_deltas(self, listener: Listener) -> Iterator[Metric]:
        upstreams, mirrors = self._upstreams, self._mirrors()

        def of_mirrors(name: str, text: str, field: str) -> Metric:
            rows = [(each["resource"], each["askedAs"], each[field]) for each in mirrors]
            return gauge(name, text, rows, "resource", "encoding")

        yield gauge("yurthub_gateway_connections", "Hubs' open connections.", listener.users.total())
        yield of_mirrors("yurthub_gateway_subscriptions", "Hubs that read a mirror.", "subscriptions")
        yield of_mirrors("yurthub_gateway_mirror_live", "1 while the apiserver's events reach it.", "live")
        yield of_mirrors("yurthub_gateway_mirror_objects", "Objects in it.", "objects")
        sent = [(*labels, size) for labels, size in upstreams.sent.items()]
        text = "Bytes of the stream, and of the objects that they stood for."
        yield counter("yurthub_gateway_sent_bytes", text, sent, "resource", "form")
        text = "Subscriptions that the gateway refused or ended."
        yield counter("yurthub_gateway_endings", text, upstreams.endings.items(), "code")
        yield gauge("yurthub_gateway_leases", "Nodes whose Lease it renews when asked.", listener.leases.held)
        yield counter("yurthub_gateway_lease_renewals", "Renewals that it has written.", listener.leases.renewals)
        text = "When its serving certificate ends."
        yield gauge("yurthub_gateway_certificate_expiry_timestamp_seconds", text, listener.expires)


@asynccontextmanager
async def run_gateway(client: ApiClient, settings: GatewaySettings, essentials: EssentialTasks) -> AsyncIterator[None]:
    """Runs the gateway while the block runs. Raises ConfigError."""
    async with AsyncExitStack() as stack:
        upstreams = Upstreams(client, settings.history_size, settings.mirror_idle_timeout)
        reviews = AccessReviews(client, settings.review_interval)
        fetches = Fetches(client, reviews)
        leases = LeaseRenewals(client, reviews, MOST_CONNECTIONS // 2)
        listener = Listener(settings.files, upstreams, reviews, fetches, leases) if settings.files else None
        tunnels = TunnelServer(settings.tunnel) if settings.tunnel else None
        for part in (client, upstreams, reviews, fetches, listener, tunnels, essentials):
            if part:
                stack.push_async_callback(part.close)
        if listener:
            await listener.open(settings.host, settings.port)
        if tunnels:
            await tunnels.open(settings.host)
        if settings.serve_port:
            handle = _Management(client, upstreams, listener, tunnels).handle
            await stack.enter_async_context(
                listen(handle, settings.serve_host, settings.serve_port, flag="--serve-port")
            )
        essentials.start(*(each.files.run() for each in (listener, tunnels) if each))
        log.info("the gateway is serving", host=settings.host, port=settings.port, release=release())
        yield
    log.info("the gateway has stopped")
