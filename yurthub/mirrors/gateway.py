"""Connects the hub to the gateway."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator
from typing import Any

from kubewire.client.dial import LATENESS, Endpoint, Traffic, dial
from kubewire.client.proxies import proxy_from_environment
from kubewire.client.session import Timeouts
from kubewire.errors import ConfigError, LinkError
from kubewire.pki.pem import KeyPair, Pem
from kubewire.pki.tls import client_context
from kubewire.runtime.metrics import Metric, counter
from kubewire.runtime.tasks import Signal, SingleFlight, TaskOwner, first_of
from poolapi.deltastream.client import GatewayConnection
from poolapi.deltastream.protocol import LONGEST_BEAT, NARROWING
from yurthub.component import Component
from yurthub.config import Settings
from yurthub.upstream.client import CloudClient


class GatewayDialer(Component):
    """Dials and shares the hub's one connection to the gateway.

    The connection authenticates as the node, and is kept only while a mirror or kubelet's Lease uses it.
    """

    def __init__(self, url: str, settings: Settings, cloud: CloudClient) -> None:
        """Raises ConfigError."""
        self.endpoint = Endpoint.parse(url)
        self.traffic = Traffic()
        """Counted apart from the cloud's traffic: a gateway that answers is no sign that the apiserver does."""
        self._settings, self._cloud = settings, cloud
        self._connection: GatewayConnection | None = None
        self._dials: SingleFlight[GatewayConnection] = SingleFlight()
        self._tasks = TaskOwner()
        self.changed = Signal()
        self.narrows = True
        """False if the gateway that was last reached is of a release that cannot narrow endpoints."""
        if settings.gateway_ca_file:
            Pem.read(settings.gateway_ca_file).certificates()

    @property
    def connected(self) -> bool:
        return bool(self._connection and not self._connection.failure)

    @property
    def features(self) -> frozenset[str] | None:
        """What the gateway offers, while there is a connection and that has shown it."""
        return self._connection.features if self._connection and self.connected else None

    def status(self) -> dict[str, Any]:
        return {"gateway": {"connected": self.connected, "server": str(self.endpoint)}}

    def metrics(self) -> Iterator[Metric]:
        meters, text = self._cloud.meters, "All bytes inside TLS on the connection to the gateway."
        yield counter("yurthub_delta_connection_bytes", text, self.traffic.by_direction(), "direction")
        text = "Bytes of the objects that were rebuilt from the gateway's stream."
        yield counter("yurthub_delta_rebuilt_bytes", text, meters.rebuilt.items(), "resource")
        yield counter("yurthub_delta_mismatches", "Deltas that did not fit, and were sent whole.", meters.mismatches)

    async def close(self) -> None:
        await self._dials.close()
        await self._tasks.close()

    async def connection(self) -> GatewayConnection:
        """Raises LinkError."""
        if self._connection and self.connected:
            return self._connection
        return await self._dials.join(None, self._dial)

    async def _dial(self) -> GatewayConnection:
        settings, node, plain = self._settings, self._cloud.credential, self.endpoint
        try:
            if self._cloud.hop:
                raise ConfigError("a neighbour relays only to the apiservers")
            if not node.key_pair:
                raise ConfigError("the gateway takes only a client certificate, and this node has a token")
            authority = Pem.read(settings.gateway_ca_file) if settings.gateway_ca_file else node.authority
            context = client_context(authority, node.key_pair)
            proxy = node.proxy or proxy_from_environment(plain.host, plain.port, os.environ)
        except ConfigError as error:
            raise LinkError(str(error), sent=False) from None
        endpoint = dataclasses.replace(plain, proxy=proxy, proxy_authority=node.authority)
        channel = await dial(endpoint, context, self.traffic, Timeouts().dial)
        patience = settings.heartbeat_timeout_seconds * settings.heartbeat_failed_retry
        # The answer to kubelet's renewal then takes a Beat's place, and a silent gateway is given up no later.
        beat = min(settings.heartbeat_interval_seconds + int(min(LATENESS, patience / 2)), LONGEST_BEAT)
        self._connection = GatewayConnection(channel, beat, settings.heartbeat_interval_seconds + patience - beat)
        self._tasks.spawn(first_of(self._connection.run(), self._until_renewed(node.key_pair)))
        self._tasks.spawn(self._learn_features(self._connection))
        return self._connection

    async def _learn_features(self, connection: GatewayConnection) -> None:
        narrows = await connection.offers(NARROWING)
        if connection.features is not None:
            self.narrows = narrows
            self.changed.notify()

    async def _until_renewed(self, used: KeyPair) -> None:
        await self._cloud.changed.until(lambda: self._cloud.credential.key_pair != used)
