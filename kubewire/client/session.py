"""Connections to interchangeable servers under one TLS identity."""

from __future__ import annotations

import asyncio
import ssl
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

from kubewire.client.dial import Channel, Endpoint, Hop, Traffic, dial
from kubewire.client.http1 import Http1Connection
from kubewire.client.http2 import Http2Connection
from kubewire.client.keep_alive import KeepAlive
from kubewire.client.messages import Request, Response
from kubewire.errors import LinkError
from kubewire.runtime.tasks import SingleFlight, TaskOwner, now

_IDLE_HTTP1 = 8
_IDLE_HTTP1_SECONDS = 60.0
_ATTEMPTS = 3
_LONGEST_QUIET = 55.0
"""The longest without a PING while other traffic vouches for the link. Many balancers allow a minute of silence."""


@dataclass(frozen=True, slots=True)
class Route:
    """The servers that a session may connect to, and the TLS identity that it uses."""

    endpoints: Sequence[Endpoint]
    make_context: Callable[[], ssl.SSLContext]
    http2: bool = True
    check_peer: Callable[[ssl.SSLObject], None] | None = None


@dataclass(frozen=True, slots=True)
class Timeouts:
    """A session's limits in seconds: for one dial, for the silence before a PING, and for the PING's answer."""

    dial: float = 10.0
    ping_interval: float = 10.0
    ping: float = 6.0


def _speaks_http2(channel: Channel) -> bool:
    return channel.tls.selected_alpn_protocol() == "h2"


class Session:
    """A pool of connections with failover, roughly Go's `http.Transport`.

    It stays with the server that last answered, and tries the others in order when that one does not.
    """

    def __init__(self, route: Route, timeouts: Timeouts, traffic: Traffic | None = None) -> None:
        self._timeouts = timeouts
        self._traffic = traffic or Traffic()
        self._when_vouched = KeepAlive(_LONGEST_QUIET, timeouts.ping_interval)
        self._tasks = TaskOwner()
        self._dials: SingleFlight[Http2Connection | None] = SingleFlight()
        self._http2: list[Http2Connection] = []
        self._http1: set[Http1Connection] = set()
        self._idle: list[Http1Connection] = []
        self._dialling: set[asyncio.Timeout] = set()
        self.on_interrupted: Callable[[], None] = lambda: None
        """Called when the last HTTP/2 connection has closed. Whatever answers next may be another process."""
        self.local_host = ""
        """This machine's address on the latest connection."""
        self.endpoint = route.endpoints[0]
        self.reroute(route)

    def reroute(self, route: Route) -> None:
        """Sends new requests by another route. Those under way finish on the connections that they have."""

        @cache
        def context(*protocols: str) -> ssl.SSLContext:
            made = route.make_context()
            made.set_alpn_protocols(protocols)
            return made

        self.route, self._context = route, context
        self._reusable: set[Http1Connection] = set()
        # A new certificate is no reason to go back to a server that had stopped answering.
        in_use = str(self.endpoint), self.endpoint.hop
        self.endpoint = next((each for each in route.endpoints if (str(each), each.hop) == in_use), route.endpoints[0])
        self.http2_offered = route.http2
        for connection in list(self._http2):
            connection.retire()
        while self._dialling:
            self._dialling.pop().reschedule(0)  # the old route may be one that never answers
        self._drop_idle()

    async def send(self, request: Request) -> Response:
        """Sends a request, and retries only where that cannot repeat its effect. Raises LinkError."""
        for attempts_left in reversed(range(_ATTEMPTS)):
            connection = await self._connection(request)
            try:
                return await connection.send(request)
            except LinkError as error:
                self._drop_idle()  # the idle connections are as old as the one that failed
                if not (attempts_left and request.may_repeat(error)):
                    raise
        raise AssertionError("unreachable")

    async def open(self, request: Request) -> Response:
        """Like `send`, but a failure that the server reports is raised as an ApiError."""
        return await (await self.send(request)).successful()

    @property
    def connected(self) -> bool:
        """Whether a request could be sent without dialling."""
        return any(each.has_room for each in self._http2) or any(each.channel.open for each in self._idle)

    @property
    def dial_seconds(self) -> float:
        """The longest that finding a server can take."""
        return self._timeouts.dial * len(self.route.endpoints)

    async def ping(self, timeout: float) -> bool | None:
        """Pings an HTTP/2 connection, and returns whether anything arrived in time.

        None if there is no such connection.
        """
        connection = next((each for each in self._http2 if each.usable), None)
        return await connection.ping(timeout) if connection else None

    async def round_trip(self) -> bool:
        """Pings the connection that a request would take, and waits for the answer. False if that is not HTTP/2."""
        connection = next((each for each in self._http2 if each.has_room), None)
        return bool(connection and await connection.round_trip())

    def disconnect(self, reason: str, then: Endpoint | None = None) -> None:
        """Fails every request under way, and goes on with the given server or the next."""
        for channel in self._channels():
            channel.close(reason)
        self._drop_idle()
        endpoints = self.route.endpoints
        following = endpoints[(endpoints.index(self.endpoint) + 1) % len(endpoints)]
        self.endpoint = then if then and then in endpoints else following

    def leave(self, hop: Hop, reason: str) -> None:
        """Closes the connections that still go through a hop of an earlier route, which fails their requests."""
        for channel in self._channels():
            if channel.endpoint.hop is hop:
                channel.close(reason)

    def _channels(self) -> list[Channel]:
        return [each.channel for each in self._http2] + [each.channel for each in self._http1]

    async def close(self) -> None:
        await self._dials.close()
        self.disconnect("the client was closed")
        await self._tasks.close()

    async def _connection(self, request: Request) -> Http1Connection | Http2Connection:
        wasted = 0
        may_share = not (request.upgrades or request.needs_http1)
        while self.http2_offered and may_share:
            if shared := next((each for each in self._http2 if each.has_room), None):
                return shared
            # Dialling goes on while connections fill up, but not while they die as fast as they are made.
            if wasted >= _ATTEMPTS:
                raise LinkError(f"{self.endpoint}: it keeps closing new connections", sent=False)
            added = await self._dials.join(None, self._add_connection)
            wasted = 0 if added and added.usable else wasted + 1
        while self._idle:
            connection = self._idle.pop()
            if connection.channel.open and now() - connection.channel.last_received_at < _IDLE_HTTP1_SECONDS:
                return connection
            self._drop(connection)
        # The server that had no HTTP/2 may have been a balancer's stand-in for one that was down.
        channel = await self._dial(offer_http2=self.route.http2 and may_share)
        return await self._adopt_http2(channel) if _speaks_http2(channel) else self._adopt(channel)

    async def _add_connection(self) -> Http2Connection | None:
        """Dials another HTTP/2 connection, or waits for one on which the server allows no streams for the moment.

        A server that has paused one connection would pause the next too.
        """
        connection = next((each for each in self._http2 if each.paused), None) or await self._dial_http2()
        if connection and not await connection.resumed(self._timeouts.dial):
            connection.retire()
            endpoint, endpoints = connection.channel.endpoint, self.route.endpoints
            if endpoint == self.endpoint:
                self.endpoint = endpoints[(endpoints.index(endpoint) + 1) % len(endpoints)]
            raise LinkError(f"{endpoint}: it allows no requests (HTTP/2's limit of streams is 0)", sent=False)
        return connection

    async def _dial_http2(self) -> Http2Connection | None:
        """Dials and offers HTTP/2. Returns None if the server speaks only HTTP/1.1."""
        channel = await self._dial(offer_http2=True)
        if _speaks_http2(channel):
            return await self._adopt_http2(channel)
        self.http2_offered = False
        self._idle.append(self._adopt(channel))
        return None

    async def _adopt_http2(self, channel: Channel) -> Http2Connection:
        timeouts, self.http2_offered = self._timeouts, True
        connection = Http2Connection(
            channel,
            self._tasks,
            ping_interval=timeouts.ping_interval,
            ping_patience=timeouts.ping,
            when_vouched=self._when_vouched,
            on_close=self._closed,
        )
        self._http2.append(connection)
        await connection.greeted(timeouts.dial)
        return connection

    def _closed(self, connection: Http2Connection) -> None:
        self._http2.remove(connection)
        if not any(each.usable for each in self._http2):
            self.on_interrupted()

    async def _dial(self, *, offer_http2: bool) -> Channel:
        failures = []
        route = self.route
        first = route.endpoints.index(self.endpoint)
        context = self._context("h2", "http/1.1") if offer_http2 else self._context("http/1.1")
        for endpoint in (*route.endpoints[first:], *route.endpoints[:first]):
            try:
                async with asyncio.timeout(None) as until_rerouted:
                    self._dialling.add(until_rerouted)
                    channel = await dial(endpoint, context, self._traffic, self._timeouts.dial, route.check_peer)
            except LinkError as error:
                failures.append(error)
            except TimeoutError:
                pass
            else:
                if route is self.route:
                    self.endpoint, self.local_host = endpoint, channel.local_host
                    return channel
                channel.close()
            finally:
                self._dialling.discard(until_rerouted)
            if route is not self.route or until_rerouted.expired():
                return await self._dial(offer_http2=offer_http2)
        self.http2_offered = self.route.http2  # whatever answers next may be another server
        raise LinkError("; ".join(map(str, failures)), sent=False, untrusted=any(each.untrusted for each in failures))

    def _adopt(self, channel: Channel) -> Http1Connection:
        connection = Http1Connection(channel, self._tasks, self._freed)
        self._http1.add(connection)
        self._reusable.add(connection)
        return connection

    def _freed(self, connection: Http1Connection) -> None:
        if connection.channel.open and connection in self._reusable and len(self._idle) < _IDLE_HTTP1:
            self._idle.append(connection)
        else:
            self._drop(connection)

    def _drop(self, connection: Http1Connection) -> None:
        connection.channel.close()
        self._http1.discard(connection)
        self._reusable.discard(connection)

    def _drop_idle(self) -> None:
        while self._idle:
            self._drop(self._idle.pop())
