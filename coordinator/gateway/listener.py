"""The gateway's TLS port, whose certificate and CAs are followed as their files change."""

from __future__ import annotations

import asyncio
import contextlib
import socket
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from coordinator.gateway.connection import STUCK_SECONDS, Connection
from coordinator.gateway.fetches import Fetches
from coordinator.gateway.leases import LeaseRenewals
from coordinator.gateway.reviews import AccessReviews, Peer
from coordinator.gateway.upstream import Upstreams
from kubewire import limits
from kubewire.errors import blaming
from kubewire.pki.pem import KeyPair, Pem
from kubewire.pki.reloading import Reloader
from kubewire.pki.tls import ReloadableContext
from kubewire.runtime.logs import log
from kubewire.runtime.tasks import TaskOwner
from kubewire.server.tls_port import TlsPort

MOST_CONNECTIONS = limits.tls_connections(10_000)
MOST_OF_ONE_USER = 32
_HANDSHAKE_SECONDS = 30.0


@dataclass(frozen=True, slots=True)
class TlsFiles:
    """The paths of the gateway's serving certificate, its key, and the CA of the nodes' certificates."""

    certificate: Path
    key: Path
    client_authority: Path

    def read(self) -> tuple[KeyPair, Pem]:
        return KeyPair(Pem.read(self.certificate), Pem.read(self.key)), Pem.read(self.client_authority)


class Listener:
    """Accepts hubs' TLS connections up to the limits, and starts a `Connection` for each."""

    def __init__(
        self, files: TlsFiles, upstreams: Upstreams, reviews: AccessReviews, fetches: Fetches, leases: LeaseRenewals
    ) -> None:
        """Raises ConfigError."""
        self._upstreams, self._reviews, self._fetches, self.leases = upstreams, reviews, fetches, leases
        self._tls, self._tasks = ReloadableContext(), TaskOwner()
        self._server: TlsPort | None = None
        self.users: Counter[str] = Counter()
        """The number of open connections, by user."""
        self._held_by_user: Counter[str] = Counter()
        self.files = Reloader("certificate", files.read(), files.read, self._use)
        self._use(self.files.value)

    def _use(self, files: tuple[KeyPair, Pem]) -> None:
        own, clients = files
        expires = own.check().not_valid_after_utc.timestamp()
        if self._tls.use(own, [clients]):
            self._tasks.cancel()  # hubs that are still trusted come back, and resume
        self.expires = expires

    async def open(self, host: str, port: int) -> None:
        """Starts listening. Raises ConfigError."""
        with blaming(f"--port: cannot listen on {host} port {port}", OSError):
            server = TlsPort.of_streams(self._accept, self._tls.front, _HANDSHAKE_SECONDS)
            self._server = await server.open(host=host, port=port)

    async def close(self) -> None:
        if self._server:
            self._server.close()
        await self._tasks.close()

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        peer = Peer.of(writer.get_extra_info("peercert"))
        if self.users.total() >= MOST_CONNECTIONS or self.users[peer.user] >= MOST_OF_ONE_USER:
            log.warning("refusing a connection over the limit", user=peer.user)
            writer.transport.abort()
            return

        def leave(_: object) -> None:
            self.users -= Counter([peer.user])
            writer.transport.abort()

        # A heartbeat that is never acknowledged then shows that the hub has gone, at no cost to the link.
        with contextlib.suppress(OSError):
            connection = writer.get_extra_info("socket")
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(STUCK_SECONDS * 1000))
        self.users[peer.user] += 1
        serving = Connection(
            reader, writer, peer, self._upstreams, self._reviews, self._held_by_user, self._fetches, self.leases
        )
        self._tasks.spawn(serving.run()).add_done_callback(leave)
