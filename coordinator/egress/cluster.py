"""What the egress proxy watches. It keeps the last that it saw, and works without any of it."""

from __future__ import annotations

from collections.abc import Coroutine
from typing import Any

from coordinator.egress.routes import NodeRecord
from kubewire.api.resources import NODES
from kubewire.client.apiclient import ApiClient
from kubewire.client.rest import Object
from kubewire.reflector.informer import Collection, Informer
from kubewire.runtime.tasks import Signal, first_of
from poolapi import contract
from poolapi.tunnel.names import EGRESS_PORT_NAME, EGRESS_SERVICE

Address = tuple[str, int]


def _gateways_in(endpoint_slice: Object) -> frozenset[Address]:
    """Also those that are not ready: a gateway that is stopping or starting may have hubs."""
    ports = [each["port"] for each in endpoint_slice.get("ports") or () if each.get("name") == EGRESS_PORT_NAME]
    hosts = [each["addresses"][0] for each in endpoint_slice.get("endpoints") or ()]
    return frozenset((host, port) for host in hosts for port in ports)


class ClusterView:
    """Watches the Nodes, the chart's settings, and the gateways' endpoints while the tunnel is on."""

    def __init__(self, client: ApiClient) -> None:
        self._client, self.changed = client, Signal()
        self.nodes = Informer("Nodes", client, lambda: Collection(NODES.path), NodeRecord.of)
        settings = Collection(contract.config_maps(contract.SETTINGS_NAMESPACE), contract.SETTINGS_NAME)
        self._settings = Informer("the chart's settings", client, lambda: settings, contract.ClusterSettings.of)
        self._slices: Informer[frozenset[Address]] | None = None
        self.nodes.on_change = self._settings.on_change = self.changed.notify

    @property
    def _chart(self) -> contract.ClusterSettings | None:
        return next(iter(self._settings.items.values()), None)

    @property
    def tunnel(self) -> contract.TunnelSettings | None:
        return self._chart.tunnel if self._chart else None

    @property
    def tunnel_is_on(self) -> bool:
        """True also while that is unknown, so that a site's private address is not dialled in the cloud."""
        return bool(self.tunnel or not self._settings.lists)

    @property
    def gateways(self) -> frozenset[Address]:
        return frozenset[Address]().union(*self._slices.items.values()) if self._slices else frozenset()

    @property
    def has_read_all(self) -> bool:
        return bool(self.nodes.lists and (not self.tunnel_is_on or (self._slices and self._slices.lists)))

    def problems(self) -> list[str]:
        return [each.problem for each in (self.nodes, self._settings, self._slices) if each and each.problem]

    def loops(self) -> list[Coroutine[Any, Any, None]]:
        return [self.nodes.run(), self._settings.run(), self._follow_gateways()]

    async def _follow_gateways(self) -> None:
        def namespace() -> str:
            return self._chart.namespace if self._chart and self._chart.tunnel else ""

        while True:
            await self.changed.until(namespace)
            watched = namespace()
            path = f"/apis/discovery.k8s.io/v1/namespaces/{watched}/endpointslices"
            where = Collection(path, labels=f"kubernetes.io/service-name={EGRESS_SERVICE}")
            self._slices = Informer("the gateways' EndpointSlices", self._client, lambda: where, _gateways_in)  # noqa: B023
            self._slices.on_change = self.changed.notify
            await first_of(self._slices.run(), self.changed.until(lambda: namespace() != watched))  # noqa: B023
            self._slices = None
            self.changed.notify()
