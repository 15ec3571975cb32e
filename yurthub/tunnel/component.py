"""Turns the tunnel on and off as the chart's settings say."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from kubewire.api.resources import parse_ip
from kubewire.client.dial import Traffic
from kubewire.runtime.metrics import Metric, counter, gauge
from kubewire.runtime.tasks import Signal, first_of
from poolapi.contract import TunnelSettings
from poolapi.tunnel.names import is_in_cloud
from yurthub.component import Component, Loops
from yurthub.config import Settings
from yurthub.identity.component import NodeIdentity
from yurthub.tunnel.annotation import NodeAnnotation
from yurthub.upstream.client import CloudClient
from yurthub.upstream.link import Link
from yurthub.upstream.published import PublishedSettings

if TYPE_CHECKING:
    from yurthub.tunnel.client import TunnelClient


class Tunnel(Component):
    """Runs the tunnel's client while this node should have one. Otherwise it opens no connection and shows nothing."""

    def __init__(
        self, settings: Settings, cloud: CloudClient, link: Link, published: PublishedSettings, identity: NodeIdentity
    ) -> None:
        self._settings, self._cloud, self._link = settings, cloud, link
        self._published, self._node = published, identity.node
        self.traffic = Traffic()
        """Counted apart from the cloud's traffic: a gateway that answers is no sign that the apiserver does."""
        self._changed = Signal(identity.changed, link.changed)
        self._client: TunnelClient | None = None
        self._annotation = NodeAnnotation(settings.node_name, cloud, link, identity.node)
        if settings.enable_tunnel:
            published.need()

    def loops(self) -> Loops:
        return {
            "the tunnel": self._run,
            "the tunnel's annotation": lambda: self._annotation.keep(self._has_tunnel, self._changed),
        }

    @property
    def _opted_out(self) -> bool:
        return self._settings.enable_tunnel is False or self._settings.working_mode == "cloud"

    def _wanted(self) -> TunnelSettings | None:
        chart, labels = self._published.settings, (self._node.only or {}).get("metadata", {}).get("labels") or {}
        return chart.tunnel if chart and not (self._opted_out or is_in_cloud(labels)) else None

    def _has_tunnel(self) -> bool | None:
        """Returns what the Node should say, or None to leave it: a tunnel that is down is still the node's only way."""
        if self._client and self._client.connected:
            return True
        return False if self._opted_out or (self._published.settings and not self._wanted()) else None

    async def _run(self) -> None:
        while True:
            wanted = self._wanted()
            changed = self._changed.until(lambda: self._wanted() != wanted)  # noqa: B023
            if not wanted:
                await changed
                continue
            from yurthub.tunnel.client import TunnelClient

            self._client = TunnelClient(self._settings, wanted, self._cloud, self._link, self.traffic, self._changed)
            try:
                await first_of(self._client.run(), changed)
            finally:
                self._client = None

    def problems(self) -> Iterable[str]:
        """While the link is down, that is the one problem."""
        found = [self._client.problem if self._client else "", self._annotation.problem]
        if self._client and parse_ip(self._settings.node_name):
            found.append("kubectl logs and exec do not use the tunnel of a node whose name is an IP address")
        return found if self._link.healthy else ()

    def status(self) -> dict[str, Any]:
        if not (client := self._client):
            return {}
        found = {"connected": client.connected, "server": client.server, "streams": client.streams}
        return {"tunnel": found | {"keepAliveSeconds": round(client.keep_alive.seconds)}}

    def metrics(self) -> Iterator[Metric]:
        if client := self._client:
            yield gauge("yurthub_tunnel_connected", "1 while the apiserver can reach kubelet.", client.connected)
            yield gauge("yurthub_tunnel_streams", "The apiservers' open connections to kubelet.", client.streams)
            yield counter("yurthub_tunnel_dials", "Attempts to connect to the gateway.", client.dials)
            text = "All bytes inside TLS on the tunnel's connection."
            yield counter("yurthub_tunnel_connection_bytes", text, self.traffic.by_direction(), "direction")
