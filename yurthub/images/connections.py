"""Makes HTTP/1.1 requests to registries, and holds each download to its share of the link."""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import ipaddress
import socket
import ssl
import struct
import sys
import termios
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import urlsplit

from kubewire.api.resources import parse_ip
from kubewire.client.dial import DIAL_ERRORS, READ_SIZE, Channel, Endpoint, Streams, Traffic, reach
from kubewire.client.http1 import Http1Connection
from kubewire.client.messages import Headers, Request, Response, make_headers
from kubewire.client.proxies import Proxy, proxy_from_environment
from kubewire.errors import ConfigError, LinkError, WireError, blaming, describe
from kubewire.pki.tls import check_expiry, disable_date_check, peer_expiry
from kubewire.runtime import flags
from kubewire.runtime.clock import CLOCK
from kubewire.runtime.files import stamp
from kubewire.runtime.recent import remember
from kubewire.runtime.tasks import TaskOwner, now
from yurthub.images import window
from yurthub.images.files import in_thread
from yurthub.images.hosts import Tls, is_loopback
from yurthub.images.names import Credential

_PORTS = {"http": 80, "https": 443}
_CONNECT_SECONDS, _CONNECT_SECONDS_OFFLINE = 10.0, 3.0
_NEXT_ADDRESS_SECONDS = 0.3
_ANSWER_SECONDS, _ANSWER_SECONDS_REUSED = 15.0, 4.0
_STALL_SECONDS = 15.0
_IDLE_SECONDS, _MOST_IDLE = 15.0, 8
_ROUND_TRIP_SECONDS = 600.0
_PROBES = {socket.TCP_KEEPIDLE: 2, socket.TCP_KEEPINTVL: 2, socket.TCP_KEEPCNT: 10}
"""A download sends nothing by itself. A probe finds out at once that a router has forgotten the connection."""
_TCP_INFO = struct.Struct("=84xI40xQ12xI")
"""In Linux's `struct tcp_info`: the largest segment, the bytes received, and the shortest round trip in µs."""


class Origin(NamedTuple):
    """A URL's scheme, host and port. Only these are ever logged, since a signed URL is a credential."""

    scheme: str
    host: str
    port: int

    @classmethod
    def of(cls, url: str) -> Origin:
        """Raises WireError."""
        with contextlib.suppress(ValueError, KeyError):
            if "@" not in (parts := urlsplit(url)).netloc:
                default = _PORTS[parts.scheme]
                return cls(parts.scheme, flags.host((parts.hostname or "").removesuffix(".")), parts.port or default)
        raise WireError("the registry has named something that is not an http:// or https:// URL")

    @property
    def authority(self) -> str:
        return flags.authority(self.host, self.port).removesuffix(f":{_PORTS[self.scheme]}")

    def __str__(self) -> str:
        return f"{self.scheme}://{self.authority}"


@dataclass(frozen=True, slots=True)
class _Named(Endpoint):
    """An endpoint whose Host header leaves out the default port, as a URL's signature expects."""

    scheme: str = "https"

    @property
    def authority(self) -> str:
        return Origin(self.scheme, self.host, self.port).authority

    def __str__(self) -> str:
        return f"{self.scheme}://{self.authority}"


class Way(NamedTuple):
    """How to reach an origin. Connections are reused only for the same way."""

    origin: Origin
    tls: Tls
    chosen_by: str
    """The host that the operator has configured, which may have named this one."""
    scaled: bool


def may_connect(address: str, way: Way) -> bool:
    """A registry may not send the hub to this machine's own ports, or to a cloud's metadata service."""
    found = ipaddress.ip_address(address.partition("%")[0])
    found = (isinstance(found, ipaddress.IPv6Address) and found.ipv4_mapped) or found
    if way.origin.host == way.chosen_by or (found.is_loopback and is_loopback(way.chosen_by)):
        return True
    return not (found.is_loopback or found.is_link_local or found.is_unspecified or found.is_multicast)


@lru_cache(maxsize=4)
def _context(tls: Tls, _stamps: object) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    if tls.verify:
        context.load_default_certs()
    else:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    for path in tls.authorities:
        with blaming(path, OSError):
            context.load_verify_locations(path)
    for certificate, key in tls.clients[:1]:
        with blaming(certificate, OSError):
            context.load_cert_chain(certificate, key, password=b"")
    return disable_date_check(context)


def _current_context(tls: Tls) -> ssl.SSLContext:
    return _context(tls, tuple(map(stamp, (*tls.authorities, *(path for pair in tls.clients for path in pair)))))


class Connection(Http1Connection):
    """A connection to a registry, its token service, or where it redirects to."""

    way: Way
    socket: socket.socket

    @property
    def unread(self) -> int:
        """The bytes that wait in the kernel. They have crossed the link, and closing would discard them."""
        return int.from_bytes(fcntl.ioctl(self.socket, termios.FIONREAD, bytes(4)), sys.byteorder)


class Connections:
    """Dials, directly or through containerd's proxy, and keeps a few idle connections for a moment."""

    def __init__(self, environment: Mapping[str, str], traffic: Traffic, is_cut_off: Callable[[], bool]) -> None:
        self._environment, self._traffic, self._is_cut_off = environment, traffic, is_cut_off
        self._tasks = TaskOwner()
        self._idle: list[Connection] = []
        self._round_trips: dict[Origin, tuple[float, float]] = {}
        """The shortest round trip, and when it was seen. A connection made during a download would see a longer one."""
        self.is_fast = False
        """Whether the last download had use for a scaled window. Others open with a small one, and so send no burst."""

    def close_idle(self, older_than: float = _IDLE_SECONDS) -> None:
        for each in list(self._idle):
            if not each.channel.open or now() - each.channel.last_received_at >= older_than:
                self._idle.remove(each)
                each.channel.close()

    async def send(self, way: Way, method: str, url: str, headers: Headers) -> tuple[Response, Connection]:
        """Raises ConfigError or one of PEER_ERRORS. A LinkError that was not `sent` means no connection."""
        parts, proxy = urlsplit(url), self._proxy(way.origin)
        target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        if proxy and _forwards(proxy, way.origin):
            target, login = f"{way.origin}{target}", Credential(proxy.user.encode(), proxy.password.encode())
            headers = headers + make_headers({"proxy-authorization": login.authorization} if proxy.user else {})
        request = Request(method, target, headers)
        self.close_idle()
        if connection := next((each for each in self._idle if each.way == way), None):
            self._idle.remove(connection)
            with contextlib.suppress(LinkError, TimeoutError):
                async with asyncio.timeout(_ANSWER_SECONDS_REUSED):
                    return await connection.send(request), connection
            self.close_idle(0)  # the others are as old
        connection = await self._dial(way, proxy)
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                return await connection.send(request), connection
        except TimeoutError:
            raise LinkError(f"{way.origin}: no answer within {_ANSWER_SECONDS:g}s") from None

    async def pace(self, connection: Connection, on_fast: Callable[[], None]) -> None:
        """Sizes the receive window until it is cancelled. Closes a connection that has stalled."""
        size = window.UNSCALED if connection.way.scaled else window.FIRST
        is_local, heard_at, wide_periods = is_loopback(connection.way.origin.host), now(), 0
        with contextlib.suppress(OSError, ValueError, struct.error):
            connection.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option, value in _PROBES.items():
                connection.socket.setsockopt(socket.IPPROTO_TCP, option, value)
            while connection.channel.open:
                segment, before, round_trip = self._measure(connection)
                if not is_local:  # set each time, since the kernel's own tuning overwrites it
                    connection.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_WINDOW_CLAMP, size)
                began, consumed = now(), connection.channel.received
                await asyncio.sleep(window.period(round_trip))
                if not connection.channel.open:
                    return
                received = self._measure(connection)[1] - before
                if received or consumed != connection.channel.received:
                    heard_at = now()
                elif now() - heard_at > _STALL_SECONDS:
                    connection.channel.close(f"nothing has arrived for {_STALL_SECONDS:g}s")
                size = window.next_window(size, received, now() - began, round_trip, segment)
                wide_periods = wide_periods + 1 if size > window.UNSCALED else 0
                self.is_fast = wide_periods > 2 or (connection.way.scaled and size > window.UNSCALED)
                if not connection.way.scaled:
                    size = min(size, window.UNSCALED)
                    if self.is_fast and connection.unread <= window.FIRST:
                        on_fast()

    def _measure(self, connection: Connection) -> tuple[int, int, float]:
        info = connection.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        segment, received, microseconds = _TCP_INFO.unpack(info)
        seen = min(microseconds / 1e6, 2.0), now()
        known = self._round_trips.get(connection.way.origin, seen)
        known = seen if now() - known[1] > _ROUND_TRIP_SECONDS else min(known, seen)
        return segment, received, remember(self._round_trips, connection.way.origin, known, 64)[0]

    def _proxy(self, origin: Origin) -> Proxy | None:
        variables = dict(self._environment)
        if origin.scheme == "http":
            variables |= {
                "HTTPS_PROXY": variables.get("HTTP_PROXY", ""),
                "https_proxy": variables.get("http_proxy", ""),
            }
        return proxy_from_environment(origin.host, origin.port, variables)

    async def _dial(self, way: Way, proxy: Proxy | None) -> Connection:
        origin, writer, is_connected = way.origin, None, False
        context = await in_thread(_current_context, way.tls) if origin.scheme == "https" else None
        try:
            async with asyncio.timeout(_CONNECT_SECONDS_OFFLINE if self._is_cut_off() else _CONNECT_SECONDS):
                reader, writer = await (_through(proxy, way) if proxy else _directly(way))
            is_connected = True
            if context:
                async with asyncio.timeout(_ANSWER_SECONDS):
                    await writer.start_tls(context, server_hostname=origin.host)
                check_expiry(peer_expiry(writer.get_extra_info("ssl_object")), CLOCK.now())
        except BaseException as error:
            if writer:
                writer.transport.abort()
            if isinstance(error, ssl.SSLCertVerificationError):
                raise WireError(f"{origin}: its certificate is not trusted: {error.verify_message}") from None
            if isinstance(error, DIAL_ERRORS):
                through = f" through the proxy {proxy}" if proxy else ""
                raise LinkError(f"{origin}{through}: {describe(error)}", sent=is_connected) from None
            raise
        channel = Channel(reader, writer, _Named(origin.host, origin.port, scheme=origin.scheme), self._traffic)
        connection = Connection(channel, self._tasks, self._freed)
        connection.way = way._replace(scaled=True) if proxy or is_loopback(origin.host) else way
        connection.socket = writer.get_extra_info("socket")
        return connection

    def way(self, url: str, tls: Tls, chosen_by: str) -> Way:
        """Raises ConfigError or WireError."""
        origin = Origin.of(url)
        return Way(origin, tls, chosen_by, bool(self.is_fast or self._proxy(origin) or is_loopback(origin.host)))

    def _freed(self, connection: Http1Connection) -> None:
        if connection.channel.open and len(self._idle) < _MOST_IDLE and isinstance(connection, Connection):
            self._idle.append(connection)
        else:
            connection.channel.close()


def _forwards(proxy: Proxy, origin: Origin) -> bool:
    """Whether the proxy is given the request itself. Most allow a tunnel only to port 443."""
    return origin.scheme == "http" and proxy.scheme in _PORTS


def _refusal(way: Way) -> WireError:
    return WireError(f"{way.chosen_by} has named {way.origin}, whose address is loopback, link-local or multicast")


async def _through(proxy: Proxy, way: Way) -> Streams:
    if parse_ip(way.origin.host) and not may_connect(way.origin.host, way):
        raise _refusal(way)
    if not _forwards(proxy, way.origin):
        return await reach(Endpoint(way.origin.host, way.origin.port, proxy=proxy))
    if proxy.scheme == "https":
        raise ConfigError("the hub does not reach a plain-HTTP registry through an https:// proxy")
    return await reach(Endpoint(proxy.host, proxy.port))


async def _directly(way: Way) -> Streams:
    """Connects to the very addresses that were checked. Each gets a head start on the next, as in RFC 8305."""
    loop = asyncio.get_running_loop()
    found = await loop.getaddrinfo(way.origin.host, way.origin.port, type=socket.SOCK_STREAM)
    if not all(may_connect(str(each[4][0]), way) for each in found):
        raise _refusal(way)
    families = [[each for each in found if each[0] == family][:3] for family in dict.fromkeys(it[0] for it in found)]
    ordered = [each[at] for at in range(3) for each in families if at < len(each)]
    connected: list[socket.socket] = []
    failures: list[OSError] = []

    async def attempt(at: int) -> None:
        await asyncio.sleep(at * _NEXT_ADDRESS_SECONDS)
        try:
            with contextlib.ExitStack() as unless_connected:
                opened = unless_connected.enter_context(socket.socket(ordered[at][0], proto=socket.IPPROTO_TCP))
                opened.setblocking(False)
                if not way.scaled:
                    opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_WINDOW_CLAMP, window.FIRST)
                await loop.sock_connect(opened, ordered[at][4])
                unless_connected.pop_all()
        except OSError as error:
            failures.append(error)
        else:
            connected.append(opened)
            for each in attempts:
                each.cancel()

    try:
        async with asyncio.TaskGroup() as group:
            attempts = [group.create_task(attempt(at)) for at in range(len(ordered))]
        if not connected:
            raise failures[0]
        return await asyncio.open_connection(sock=connected.pop(), limit=READ_SIZE)
    finally:
        for each in connected:
            each.close()
