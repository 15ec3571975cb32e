"""The tunnel's two TLS ports: one for hubs, which can only be reached, and one for egress proxies, which reach them."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from coordinator.gateway.listener import TlsFiles
from coordinator.gateway.reviews import Peer
from coordinator.gateway.tunnels.hubs import ConnectedHubs
from kubewire import limits
from kubewire.api.resources import is_dns_subdomain
from kubewire.client.dial import Channel, Endpoint, Traffic
from kubewire.errors import blaming
from kubewire.pki.pem import KeyPair, Pem
from kubewire.pki.reloading import Reloader
from kubewire.pki.tls import ReloadableContext
from kubewire.runtime.logs import FailureLog
from kubewire.runtime.metrics import Metric, counter, gauge
from kubewire.runtime.tasks import TaskOwner, first_of
from kubewire.server.tls_port import TlsPort
from poolapi.contract import NODE_PREFIX, NODES_GROUP
from poolapi.tunnel import names
from poolapi.tunnel.connection import TunnelConnection

MOST_HUBS = limits.tls_connections(10_000)
MOST_STREAMS_OF_A_PROXY = 8192
_MOST_BEING_REFUSED = 256
_HANDSHAKE_SECONDS = 30.0

_Serve = Callable[[Peer, Channel], Coroutine[Any, Any, None]]


@dataclass(frozen=True, slots=True)
class TunnelSettings:
    """The gateway's flags for the tunnel."""

    files: TlsFiles
    hub_port: int
    egress_port: int


class TunnelServer:
    """Accepts hubs and egress proxies, each by the name in a certificate of the cluster's CA."""

    def __init__(self, settings: TunnelSettings) -> None:
        """Raises ConfigError."""
        self._settings, self._hubs = settings, ConnectedHubs()
        self._tls, self._tasks = ReloadableContext(), TaskOwner()
        self._ports: list[TlsPort] = []
        self._traffic = Traffic()
        self._proxies = self._being_refused = 0
        self._refusals = FailureLog("refusing a connection to the tunnel")
        self.files = Reloader("certificate of the tunnel", settings.files.read(), settings.files.read, self._use)
        self._use(self.files.value)

    def _use(self, files: tuple[KeyPair, Pem]) -> None:
        own, clients = files
        expires = own.check().not_valid_after_utc.timestamp()
        if self._tls.use(own, [clients]):
            self._tasks.cancel()  # those that are still trusted come back
        self._expires = expires

    async def open(self, host: str) -> None:
        """Starts listening. Raises ConfigError."""
        for flag, port, serve, traffic in (
            ("--tunnel-port", self._settings.hub_port, self._serve_hub, self._traffic),
            ("--tunnel-egress-port", self._settings.egress_port, self._serve_proxy, Traffic()),
        ):
            with blaming(f"{flag}: cannot listen on {host} port {port}", OSError):
                server = TlsPort.of_streams(partial(self._accept, serve, traffic), self._tls.front, _HANDSHAKE_SECONDS)
                self._ports.append(await server.open(host=host, port=port))

    async def close(self) -> None:
        for each in self._ports:
            each.close()
        await self._tasks.close()

    def status(self) -> dict[str, Any]:
        return {"hubs": sorted(self._hubs.connections), "egressProxies": self._proxies, "streams": self._streams}

    @property
    def _streams(self) -> int:
        return sum(len(each.streams) for each in self._hubs.connections.values())

    def metrics(self) -> Iterator[Metric]:
        yield gauge("yurthub_gateway_tunnel_hubs", "Hubs whose tunnel ends here.", len(self._hubs.connections))
        yield gauge("yurthub_gateway_tunnel_streams", "The apiservers' open connections to kubelets.", self._streams)
        text = "Connections that egress proxies asked for, by the answer. 404 is a hub that is not connected here."
        yield counter("yurthub_gateway_tunnel_requests", text, self._hubs.answers.items(), "code")
        text = "All bytes inside TLS on hubs' tunnels."
        yield counter("yurthub_gateway_tunnel_bytes", text, self._traffic.by_direction(), "direction")
        text = "When the tunnel's serving certificate ends."
        yield gauge("yurthub_gateway_tunnel_certificate_expiry_timestamp_seconds", text, self._expires)

    def _accept(
        self, serve: _Serve, traffic: Traffic, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        if writer.is_closing():
            return
        peer = Peer.of(writer.get_extra_info("peercert"))
        channel = Channel(reader, writer, Endpoint(peer.user, 0), traffic)
        self._tasks.spawn(serve(peer, channel)).add_done_callback(lambda _: channel.close())

    async def _serve_hub(self, peer: Peer, channel: Channel) -> None:
        connection = TunnelConnection(channel, names.MOST_STREAMS_OF_A_NODE)
        node = peer.user.removeprefix(NODE_PREFIX)
        if node == peer.user or NODES_GROUP not in peer.groups or not is_dns_subdomain(node):
            await self._refuse(peer, connection, "the certificate is not a node's")
        elif node not in self._hubs.connections and len(self._hubs.connections) >= MOST_HUBS:
            await self._refuse(peer, connection, f"this gateway already has its limit of {MOST_HUBS} hubs")
        else:
            await first_of(self._hubs.hold(node, connection), _until_expired(peer))

    async def _serve_proxy(self, peer: Peer, channel: Channel) -> None:
        connection = TunnelConnection(channel, MOST_STREAMS_OF_A_PROXY, self._hubs.serve)
        if not (peer.user.startswith(names.EGRESS_USER_PREFIX) and names.EGRESS_GROUP in peer.groups):
            await self._refuse(peer, connection, "the certificate is not an egress proxy's")
            return
        self._proxies += 1
        try:
            await first_of(connection.run(), _until_expired(peer))
        finally:
            self._proxies -= 1

    async def _refuse(self, peer: Peer, connection: TunnelConnection, reason: str) -> None:
        self._refusals.note(reason, goes_on=True, user=peer.user)
        if self._being_refused < _MOST_BEING_REFUSED:
            self._being_refused += 1
            try:
                await connection.leave(reason)
            finally:
                self._being_refused -= 1


async def _until_expired(peer: Peer) -> None:
    while (left := peer.expires - time.time()) > 0:
        await asyncio.sleep(min(left + 0.001, 3600))
