"""Lends this hub's link: the port on which members of the pool get a tunnel to its apiservers or its gateway."""

from __future__ import annotations

import asyncio
import contextlib
import ipaddress
import socket
import ssl
from collections import Counter

from cryptography.hazmat.primitives.serialization import Encoding

from kubewire import limits
from kubewire.client.dial import DIAL_ERRORS, Endpoint, Streams, Traffic, fingerprint, keep_alive, reach
from kubewire.errors import ConfigError, describe
from kubewire.pki.authority import Authority
from kubewire.pki.pem import KeyPair, Pem, key_pem
from kubewire.pki.tls import ReloadableContext, check_expiry, disable_date_check, peer_expiry
from kubewire.runtime import flags
from kubewire.runtime.clock import CLOCK
from kubewire.runtime.logs import log
from kubewire.runtime.tasks import Signal, TaskOwner, first_of, now
from kubewire.server.tls_port import TlsPort
from poolapi.identity import NODE, PoolIdentity
from poolapi.protocol import RelayStatus
from poolapi.tunnel.names import RELAY_TARGET
from yurthub.config import Settings
from yurthub.pool.coordinators import Coordinators
from yurthub.pool.relay.roster import RelayRoster
from yurthub.pool.relay.tunnel import HEAD_BYTES, OPENED, RefusalError, pump, read_request
from yurthub.upstream.client import CloudClient
from yurthub.upstream.link import Link
from yurthub.upstream.published import PublishedSettings
from yurthub.upstream.tunnel_endpoint import tunnel_endpoint

MOST_TUNNELS = limits.tls_connections(2048)
MOST_OF_ONE_NODE = 256  # behind a load balancer that speaks only HTTP/1.1, each watch is a connection
_OPEN_SECONDS = 10.0
_FLUSH_SECONDS = 2.0
_LOOK_SECONDS = 1.0


class RelayServer:
    """Accepts CONNECT tunnels from the pool's members, and carries them to this hub's apiservers or gateway.

    A node's pool certificate is valid only for a client. So the port has a self-signed certificate, whose fingerprint
    is published in the hub's offer.
    """

    def __init__(
        self,
        settings: Settings,
        roster: RelayRoster,
        coordinators: Coordinators,
        cloud: CloudClient,
        link: Link,
        published: PublishedSettings,
        changed: Signal,
    ) -> None:
        self._settings, self._roster, self._coordinators = settings, roster, coordinators
        self._cloud, self._link, self._published, self._changed = cloud, link, published, changed
        own = Authority.create("yurthub relay", life=None)
        self._own = KeyPair(Pem("the relay's certificate", own.pem), Pem("the relay's key", key_pem(own.key)))
        self._fingerprint = fingerprint(own.certificate.public_bytes(Encoding.DER))
        self._tls, self._tasks = ReloadableContext(), TaskOwner()
        disable_date_check(self._tls.front)
        self._server: TlsPort | None = None
        self._host = ""
        """The address that it listens on; empty for every address."""
        self._open: dict[asyncio.Task[None], str] = {}
        self.traffic = Traffic()
        """The neighbours' bytes that have crossed this hub's link."""
        self.problem = ""

    @property
    def tunnels(self) -> Counter[str]:
        return Counter(self._open.values())

    @property
    def address(self) -> str | None:
        return flags.authority(self._host or "*", self._settings.relay_port) if self._server else None

    @property
    def offer(self) -> RelayStatus | None:
        lends = self._server and self._has_own_link
        return RelayStatus(self._host, self._settings.relay_port, self._fingerprint) if lends else None

    @property
    def _has_own_link(self) -> bool:
        return self._link.healthy and not self._link.relayed

    async def run(self) -> None:
        while self._settings.relay_port:
            self._follow_authority()
            await self._follow_address()
            for tunnel, node in self._open.items():
                if node not in self._roster.members or not self._has_own_link:
                    tunnel.cancel()
            had_link = self._has_own_link
            await self._changed.until(lambda: self._has_own_link != had_link, _LOOK_SECONDS)  # noqa: B023
        await asyncio.Future()

    async def close(self) -> None:
        self._stop_listening()
        await self._tasks.close()

    def _stop_listening(self) -> None:
        if self._server:
            self._server.close()
        self._server = None

    def _follow_authority(self) -> None:
        credential = self._coordinators.credential
        if credential and self._tls.use(self._own, [credential.authority]):
            for tunnel in self._open:
                tunnel.cancel()

    async def _follow_address(self) -> None:
        host, port = self._settings.relay_address, self._settings.relay_port
        if host is None:
            if not (self._coordinators.view and (facing := self._coordinators.client.session.local_host)):
                return
            # With the coordinator on this machine, only the others know which of its addresses they reach.
            host = "" if ipaddress.ip_address(facing).is_loopback else facing
        if not self._coordinators.credential or (self._server and host == self._host):
            return
        self._stop_listening()
        try:
            server = TlsPort.of_streams(self._accept, self._tls.front, _OPEN_SECONDS, HEAD_BYTES)
            self._server = await server.open(host=host or None, port=port)
        except OSError as error:
            problem = f"--relay-port: cannot listen on {flags.authority(host or '*', port)}: {describe(error)}"
            if problem != self.problem:
                log.warning("this hub's link is not lent", why=problem)
            self.problem = problem
        else:
            self._host, self.problem = host, ""
            self._changed.notify()

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        def leave(tunnel: asyncio.Task[None]) -> None:
            self._open.pop(tunnel, None)
            writer.transport.abort()

        self._tasks.spawn(self._serve(reader, writer)).add_done_callback(leave)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        tunnel = asyncio.current_task()
        assert tunnel
        with contextlib.suppress(OSError, EOFError):
            try:
                if writer.is_closing():
                    return
                keep_alive(writer)
                self._open[tunnel] = self._admit(writer)
                async with asyncio.timeout(_OPEN_SECONDS):
                    asked = await read_request(reader)
                to_gateway = asked.rpartition(":")[0] == RELAY_TARGET
                await self._carry(
                    (reader, writer), self._gateway() if to_gateway else self._apiserver(asked), to_gateway
                )
            except RefusalError as refusal:
                log.debug("refused a tunnel", why=str(refusal))
                if not writer.is_closing():
                    writer.write(refusal.answer)
            writer.close()
            async with asyncio.timeout(_FLUSH_SECONDS):
                await writer.wait_closed()

    def _admit(self, writer: asyncio.StreamWriter) -> str:
        """Checks that the caller may open a tunnel, and returns its node's name. Raises RefusalError."""
        caller = PoolIdentity.of_peer(writer.get_extra_info("peercert"))
        if not caller or (caller.pool, caller.role) != (self._settings.nodepool_name, NODE):
            raise RefusalError(403, "the certificate is not for a node of this pool")
        try:
            check_expiry(peer_expiry(writer.get_extra_info("ssl_object")), CLOCK.now())
        except ssl.SSLCertVerificationError:
            raise RefusalError(403, "the pool certificate has expired") from None
        if caller.node not in self._roster.members:
            raise RefusalError(403, "the coordinator does not list this node for relaying")
        if not self._has_own_link:
            raise RefusalError(503, "its own link is down")
        if len(self._open) >= MOST_TUNNELS or self.tunnels[caller.node] >= MOST_OF_ONE_NODE:
            raise RefusalError(429, f"over {MOST_OF_ONE_NODE} tunnels for a node or {MOST_TUNNELS} in all")
        return caller.node

    def _apiserver(self, asked: str) -> Endpoint:
        """Returns the apiserver that was asked for if it is one of this hub's, and otherwise the one in use.

        Two nodes may know one apiserver by different addresses.
        """
        session = self._cloud.node_session
        endpoint = next((each for each in session.route.endpoints if each.authority == asked), session.endpoint)
        if endpoint.hop:
            raise RefusalError(503, "its own link is down")
        return endpoint

    def _gateway(self) -> Endpoint:
        """Returns the gateway's port for hubs' tunnels, at the address that the chart publishes."""
        chart = self._published.settings
        if not (chart and chart.tunnel):
            raise RefusalError(403, "it knows of no gateway")
        try:
            return tunnel_endpoint(self._cloud, chart.tunnel, None)
        except ConfigError:
            raise RefusalError(502, "its proxy settings are wrong") from None

    async def _carry(self, near: Streams, endpoint: Endpoint, to_gateway: bool) -> None:
        def sent(size: int) -> None:
            self.traffic.sent += size

        def received(size: int) -> None:
            self.traffic.received += size
            if endpoint == self._cloud.node_session.endpoint:
                # On a thin link, this hub's own heartbeat waits behind these bytes.
                self._cloud.traffic.last_received_at = now()

        try:
            async with asyncio.timeout(_OPEN_SECONDS):
                reader, writer = await reach(endpoint)
        except DIAL_ERRORS as error:
            log.debug("a tunnel did not reach its server", server=str(endpoint), error=describe(error))
            if to_gateway:
                raise RefusalError(502, "it cannot reach the gateway either") from None
            self._link.check()
            raise RefusalError(502, "it cannot reach the apiserver either") from None
        try:
            if to_gateway:  # the neighbour's pings keep it open, at less cost
                writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 0)
            if not near[1].is_closing():
                near[1].write(OPENED)
                await first_of(pump(near[0], writer, sent), pump(reader, near[1], received))
        finally:
            writer.transport.abort()
