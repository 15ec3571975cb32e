"""Opening a TLS connection to a server, directly or through a proxy."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import hashlib
import os
import socket
import ssl
import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from urllib.parse import urlsplit

from kubewire import limits
from kubewire.client.proxies import Proxy
from kubewire.errors import LinkError, describe
from kubewire.pki.pem import Pem
from kubewire.pki.tls import check_expiry, client_context, disable_date_check, peer_expiry
from kubewire.runtime import flags
from kubewire.runtime.clock import CLOCK
from kubewire.runtime.tasks import now

READ_SIZE = 128 * limits.KIB
LATENESS = 1.0
"""kubelet renews its Lease up to 0.4 s late. A ping that was sent on time would always come just before it."""
DIAL_ERRORS = (OSError, ValueError, EOFError, asyncio.LimitOverrunError)
_KEEPALIVE = {socket.TCP_KEEPIDLE: 60, socket.TCP_KEEPINTVL: 10, socket.TCP_KEEPCNT: 3}
_TCP_INFO = struct.Struct("=120xQQII")
"""In Linux's `struct tcp_info`: bytes acknowledged and received, and segments sent and received."""
_PACKET_HEADERS = {socket.AF_INET: 52, socket.AF_INET6: 72}  # IP, and TCP with timestamps


Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


@dataclass(frozen=True, slots=True, eq=False)
class Hop:
    """A CONNECT proxy that requires a client certificate, and whose own certificate is pinned by its fingerprint.

    A hub uses one to reach the cloud through a neighbour's relay port.
    """

    name: str
    host: str
    port: int
    fingerprint: str
    make_context: Callable[[], ssl.SSLContext]


def fingerprint(der: bytes) -> str:
    return hashlib.sha256(der).hexdigest()


@dataclass(frozen=True, slots=True)
class Endpoint:
    """One server's address, and the proxy or hop through which it is reached."""

    host: str
    port: int
    path_prefix: str = ""
    server_name: str = ""
    proxy: Proxy | None = None
    proxy_authority: Pem | None = None
    """A CA to trust for an https:// proxy, in addition to the machine's own CAs."""
    hop: Hop | None = None
    """If set, it is used instead of `proxy`."""

    @classmethod
    def parse(cls, url: str) -> Endpoint:
        parts = urlsplit(url)
        return cls(parts.hostname or "", parts.port or 443, parts.path.rstrip("/"))

    @property
    def authority(self) -> str:
        return flags.authority(self.host, self.port)

    def __str__(self) -> str:
        return f"https://{self.authority}{self.path_prefix}"


@dataclass(slots=True)
class Traffic:
    """Counts the bytes inside TLS, over all the connections that share this object."""

    received: int = 0
    sent: int = 0
    last_received_at: float = float("-inf")
    vouched_at: float = float("-inf")
    """When a periodic request last succeeded. Until the next is due, it vouches for all these connections."""
    on_wire: int = 0
    """The IP bytes that carried them, both ways: with TLS, headers and acknowledgements, but no data sent again."""

    def vouched_until(self, interval: float) -> float:
        return self.vouched_at + interval + LATENESS

    def by_direction(self) -> list[tuple[str, int]]:
        return [("received", self.received), ("sent", self.sent)]


class Channel:
    """An open TLS connection that counts its bytes and reports every failure as a LinkError."""

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, endpoint: Endpoint, traffic: Traffic
    ) -> None:
        self._reader, self._writer, self._traffic = reader, writer, traffic
        self.endpoint = endpoint
        self.last_received_at = now()
        self.received = 0
        self.tls: ssl.SSLObject = writer.get_extra_info("ssl_object")
        self.local_host: str = (writer.get_extra_info("sockname") or [""])[0]
        self._closed_because = ""
        self._on_wire, self._measured_at = 0, now()
        self._measure()

    def _count(self, size: int) -> None:
        self._on_wire += size
        self._traffic.on_wire += size

    def _measure(self) -> None:
        """Adds the overhead so far. The socket is gone once the peer has closed it, so this cannot wait for the end."""
        if not self._writer.is_closing() and (connection := self._writer.get_extra_info("socket")):
            with contextlib.suppress(OSError, ValueError, struct.error):
                info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
                acknowledged, received, *packets = _TCP_INFO.unpack(info)
                total = acknowledged + received + sum(packets) * _PACKET_HEADERS[connection.family]
                self._count(max(total - self._on_wire, 0))

    @property
    def open(self) -> bool:
        return not (self._closed_because or self._writer.is_closing() or self._reader.at_eof())

    @property
    def traffic(self) -> Traffic:
        return self._traffic

    def failure(self, cause: str) -> LinkError:
        return LinkError(f"{self.endpoint}: {self._closed_because or cause}")

    async def read(self) -> bytes:
        """Returns the next bytes, or empty bytes once the peer has closed the connection."""
        try:
            data = await self._reader.read(READ_SIZE)
        except OSError as error:
            raise self.failure(_cause(error)) from None
        if data:
            self.received += len(data)
            self._traffic.received += len(data)
            self._traffic.last_received_at = self.last_received_at = now()
            self._count(len(data))
            if self.last_received_at - self._measured_at >= 1:
                self._measured_at = self.last_received_at
                self._measure()
        elif self._closed_because:
            raise self.failure("")
        return data

    def write(self, data: bytes) -> None:
        """A write to a closed connection is dropped; the next `read` or `drain` reports it."""
        if data and not self._closed_because and not self._writer.is_closing():
            self._traffic.sent += len(data)
            self._count(len(data))
            self._writer.write(data)

    async def drain(self) -> None:
        if self._closed_because or self._writer.is_closing():
            raise self.failure("the connection was closed")
        try:
            await self._writer.drain()
        except OSError as error:
            raise self.failure(_cause(error)) from None

    def close(self, reason: str = "the connection was closed") -> None:
        self._closed_because = self._closed_because or reason
        self._measure()
        self._writer.transport.abort()  # an orderly close would wait on a link that may be dead


def _cause(error: BaseException) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted: {error.verify_message}"
    if isinstance(error, ConnectionError):
        return os.strerror(error.errno) if error.errno else "the connection was closed"
    return describe(error)


async def dial(
    endpoint: Endpoint,
    context: ssl.SSLContext,
    traffic: Traffic,
    timeout: float,
    check_peer: Callable[[ssl.SSLObject], None] | None = None,
    *,
    tcp_keepalive: bool = True,
) -> Channel:
    """Connects to the endpoint and completes the TLS handshake. Raises LinkError.

    `check_peer` raises ValueError to refuse a server that the context trusts.
    """
    writer = None
    try:
        async with asyncio.timeout(timeout):
            reader, writer = await reach(endpoint, tcp_keepalive=tcp_keepalive)
            await writer.start_tls(disable_date_check(context), server_hostname=endpoint.server_name or endpoint.host)
        channel = Channel(reader, writer, endpoint, traffic)
        check_expiry(peer_expiry(channel.tls), CLOCK.now())
        if check_peer:
            check_peer(channel.tls)
    except BaseException as error:
        if writer:
            writer.transport.abort()
        if not isinstance(error, DIAL_ERRORS):
            raise
        through = f" through the proxy {endpoint.proxy}" if endpoint.proxy else ""
        through = f" through {endpoint.hop.name}" if endpoint.hop else through
        # A hop chooses the server, so a strange certificate behind it is no sign that the cluster's CA has changed.
        untrusted = isinstance(error, ssl.SSLCertVerificationError) and not endpoint.hop
        raise LinkError(f"{endpoint}{through}: {_cause(error)}", sent=False, untrusted=untrusted) from None
    return channel


async def reach(endpoint: Endpoint, *, tcp_keepalive: bool = True) -> Streams:
    """Opens a stream to the server, through any proxy or hop, but starts no TLS with it. Raises one of DIAL_ERRORS."""
    reader, writer = await _connect(endpoint)
    try:
        if tcp_keepalive:
            keep_alive(writer)
        first_hop = writer.get_extra_info("ssl_object")
        if endpoint.hop:
            if fingerprint(first_hop.getpeercert(binary_form=True) or b"") != endpoint.hop.fingerprint:
                raise ValueError("its certificate is not the one that it announced")
            await _tunnel(reader, writer, endpoint, None)
        elif endpoint.proxy and endpoint.proxy.scheme in ("http", "https"):
            if first_hop:
                check_expiry(peer_expiry(first_hop), CLOCK.now())
            await _tunnel(reader, writer, endpoint, endpoint.proxy)
    except BaseException:
        writer.transport.abort()
        raise
    return reader, writer


def keep_alive(writer: asyncio.StreamWriter) -> None:
    """Turns on TCP keepalive. Raises OSError."""
    if (connection := writer.get_extra_info("socket")) is None:
        raise ConnectionError
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _KEEPALIVE.items():
        connection.setsockopt(socket.IPPROTO_TCP, option, value)


@lru_cache(maxsize=2)
def _proxy_context(authority: Pem | None) -> ssl.SSLContext:
    context = client_context(authority, None)
    context.load_default_certs()
    return disable_date_check(context)


async def _connect(endpoint: Endpoint) -> Streams:
    if hop := endpoint.hop:
        return await asyncio.open_connection(hop.host, hop.port, ssl=hop.make_context(), limit=READ_SIZE)
    proxy = endpoint.proxy
    if not proxy:
        return await asyncio.open_connection(endpoint.host, endpoint.port, limit=READ_SIZE)
    if proxy.scheme in ("http", "https"):
        context = _proxy_context(endpoint.proxy_authority) if proxy.scheme == "https" else None
        return await asyncio.open_connection(proxy.host, proxy.port, ssl=context, limit=READ_SIZE)

    import python_socks  # few sites need it
    from python_socks.async_.asyncio import Proxy as Socks

    socks = Socks(
        python_socks.ProxyType.SOCKS5, proxy.host, proxy.port, proxy.user or None, proxy.password or None, rdns=True
    )
    try:
        connected = await socks.connect(endpoint.host, endpoint.port)
    except python_socks.ProxyError as error:
        raise ValueError(str(error)) from None
    return await asyncio.open_connection(sock=connected, limit=READ_SIZE)


async def _tunnel(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, endpoint: Endpoint, proxy: Proxy | None
) -> None:
    lines = [f"CONNECT {endpoint.authority} HTTP/1.1", f"Host: {endpoint.authority}"]
    if proxy and (proxy.user or proxy.password):
        secret = base64.b64encode(f"{proxy.user}:{proxy.password}".encode()).decode()
        lines.append(f"Proxy-Authorization: Basic {secret}")
    writer.write("\r\n".join([*lines, "", ""]).encode())
    try:
        status = (await reader.readuntil(b"\r\n\r\n")).partition(b"\r\n")[0].partition(b" ")[2]
    except asyncio.IncompleteReadError:
        raise ValueError("it closed the connection without an answer") from None
    if not status.startswith(b"2"):
        raise ValueError(f"it answered {status[:60].decode(errors='replace')}")
