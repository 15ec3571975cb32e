"""Keeps the hub's connection to the gateway, and joins each stream on it to this node's kubelet."""

from __future__ import annotations

import asyncio
import random

from kubewire.client.dial import Traffic, dial
from kubewire.client.keep_alive import KeepAlive
from kubewire.client.session import Timeouts
from kubewire.errors import ConfigError, LinkError
from kubewire.pki.pem import Pem
from kubewire.pki.tls import client_context
from kubewire.runtime import flags
from kubewire.runtime.logs import FailureLog, log
from kubewire.runtime.tasks import Backoff, Signal, first_of, now
from poolapi.contract import TunnelSettings
from poolapi.tunnel.connection import RefusedError, Stream, TunnelConnection
from poolapi.tunnel.names import MOST_STREAMS_OF_A_NODE
from poolapi.tunnel.splice import splice, why_not_connected
from yurthub.config import Settings
from yurthub.tunnel.kubelet import KubeletEnd
from yurthub.upstream.client import CloudClient
from yurthub.upstream.link import Link
from yurthub.upstream.tunnel_endpoint import tunnel_endpoint

_KUBELET_SECONDS = 3.0
_STEADY_SECONDS = 15.0
_SHORTEST_CEILING, _LONGEST_CEILING = 5.0, 600.0
USUAL_QUIET, SHORTEST_QUIET = 150.0, 20.0
"""Common NATs, load balancers and proxies drop an idle connection after three minutes or more."""


class TunnelClient:
    """Connects as the node whenever the link is healthy, by the same route as the hub's other connections."""

    def __init__(
        self,
        settings: Settings,
        tunnel: TunnelSettings,
        cloud: CloudClient,
        link: Link,
        traffic: Traffic,
        changed: Signal,
    ) -> None:
        """`changed` follows the link, and is notified here when the tunnel has connected."""
        self._settings, self._tunnel, self._cloud, self._link = settings, tunnel, cloud, link
        self._traffic, self._changed = traffic, changed
        self._connection: TunnelConnection | None = None
        self._failures = FailureLog("the tunnel is down")
        self.keep_alive = KeepAlive(USUAL_QUIET, SHORTEST_QUIET)
        self.server = self._failure = ""
        self.dials = self._failed_attempts = 0

    @property
    def connected(self) -> bool:
        return bool(self._connection and not self._connection.failure)

    @property
    def streams(self) -> int:
        return len(self._connection.streams) if self._connection else 0

    @property
    def problem(self) -> str:
        """One failed attempt is no problem yet: it may have met a gateway that was stopping."""
        lasts = self._failed_attempts > 1
        return f"the tunnel is down, so kubectl logs and exec do not reach this node: {self._failure}" if lasts else ""

    def _route(self) -> object:
        """Returns a value that changes when another attempt may well succeed."""
        return self._link.healthy, self._link.beats_after_failure, self._cloud.hop, self._cloud.credential.key_pair

    async def run(self) -> None:
        backoff, failing_since = Backoff(0.5, _SHORTEST_CEILING), now()
        while True:
            if not self._link.healthy:
                await self._changed.until(lambda: self._link.healthy)
                self._failed_attempts, failing_since = 0, now()
            began, route = now(), self._route()
            try:
                await self._connect_and_serve()
            except (ConfigError, LinkError) as error:
                self._failures.note(str(error), goes_on=self._failed_attempts)
                self._failure, self._failed_attempts = str(error), self._failed_attempts + 1
            else:
                if now() > began + _STEADY_SECONDS:
                    backoff.reset()
                    failing_since = now()
                    await asyncio.sleep(random.uniform(0, 1))  # all of a gateway's hubs lose it at once
                    continue
            # Most failures are short. A firewall that drops every attempt must not cost the link much.
            backoff.ceiling = max(_SHORTEST_CEILING, min(_LONGEST_CEILING, (now() - failing_since) / 8))
            await self._changed.until(lambda: self._route() != route, backoff.delay())  # noqa: B023

    async def _connect_and_serve(self) -> None:
        """Returns when a connection that worked has ended. Raises ConfigError or LinkError if none did."""
        if not (key_pair := self._cloud.credential.key_pair):
            raise ConfigError("the gateway takes only a client certificate, and this node has a token")
        context = client_context(Pem("the tunnel's CA in the chart's settings", self._tunnel.ca.encode()), key_pair)
        endpoint = tunnel_endpoint(self._cloud, self._tunnel, self._cloud.hop)
        self.server, self.dials = endpoint.authority, self.dials + 1
        # TCP's probes would cost the link more than the tunnel's pings do, and a proxy does not count them as activity.
        channel = await dial(endpoint, context, self._traffic, Timeouts().dial, tcp_keepalive=False)
        connection = TunnelConnection(channel, MOST_STREAMS_OF_A_NODE, self._serve)
        connection.keep_alive = self.keep_alive.seconds
        changed = Signal(self._changed, connection.changed)
        left_by_choice = False

        def is_obsolete() -> bool:
            renewed = self._cloud.credential.key_pair != key_pair and not connection.streams
            return self._link.down or self._cloud.hop is not endpoint.hop or renewed

        async def follow_link() -> None:
            nonlocal left_by_choice
            if not await connection.confirm():
                return
            log.info("the tunnel is connected", server=self.server)
            self._connection, self._failed_attempts = connection, 0
            self._changed.notify()
            while not is_obsolete():
                beats = self._link.beats_after_failure
                await changed.until(lambda: is_obsolete() or self._link.beats_after_failure != beats)  # noqa: B023
                connection.ping()  # the gateway may have given up during a short outage
            left_by_choice = True

        try:
            await first_of(connection.run(), follow_link())
            if not self._connection:
                raise LinkError(f"{endpoint}: {connection.failure}")
        finally:
            self._connection = None
        explained = left_by_choice or connection.peer_left or self._link.failed_at > channel.last_received_at
        lost_after = 0 if explained else connection.quiet_for
        self.keep_alive.note_end(now(), lost_after=lost_after, survived_idling=connection.idle_pings > 0)
        log.info(
            "the tunnel's connection has ended", why="the route has changed" if left_by_choice else connection.failure
        )

    async def _serve(self, stream: Stream) -> None:
        """What the gateway asks for can only get it refused. It never chooses what is dialled."""
        host, port = self._settings.kubelet_address
        if stream.port != port:
            raise RefusedError(403, f"its tunnel leads only to kubelet's port, which its hub takes to be {port}")
        try:
            kubelet = await KubeletEnd.connect(flags.reachable(host), port, _KUBELET_SECONDS)
        except OSError as error:
            where = flags.authority(host, port)
            raise RefusedError(502, f"its hub cannot reach kubelet at {where}: {why_not_connected(error)}") from None
        stream.accept()
        await splice(stream, kubelet)
