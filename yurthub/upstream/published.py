"""Watches the ConfigMaps that the chart and the manager publish for hubs."""

from __future__ import annotations

from collections.abc import Awaitable, Callable

from kubewire.client.rest import Object
from kubewire.errors import ApiError, describe
from kubewire.reflector.informer import Collection
from kubewire.runtime.tasks import Signal
from poolapi import contract
from yurthub.component import Component, Loops
from yurthub.upstream.client import CloudClient
from yurthub.upstream.informers import NodeInformer
from yurthub.upstream.link import Link

NO_CHART = "the cluster does not have the yurthub chart"


class PublishedSettings(Component):
    """Holds the cluster-wide settings from the chart's ConfigMap, and keeps them up to date once they are needed."""

    def __init__(self, cloud: CloudClient, link: Link) -> None:
        self._cloud, self._link = cloud, link
        self.changed = Signal()
        """Notified after each update or failure of a ConfigMap that is followed."""
        self.settings: contract.ClusterSettings | None = None
        self.service_names: frozenset[str] | None = None
        """The `kubernetes` Service's names that the serving certificate may have. None until the cloud has answered."""
        self.problem = "the cloud has not answered yet"
        """Why there are no settings."""
        self.needed = False

    @property
    def namespace(self) -> str:
        return self.settings.namespace if self.settings else ""

    @property
    def answered(self) -> bool:
        """Whether the cloud has given the settings, or has said that there are none."""
        return self.service_names is not None

    def need(self) -> None:
        if not self.needed:
            self.needed = True
            self.changed.notify()

    def loops(self) -> Loops:
        return {"the watch of the chart's settings": self._follow}

    async def _follow(self) -> None:
        await self.changed.until(lambda: self.needed)
        await self.follow_config_map(contract.SETTINGS_NAMESPACE, contract.SETTINGS_NAME, self._take, self._failed)

    async def follow_config_map(
        self, namespace: str, name: str, take: Callable[[Object | None], Awaitable[None]], failed: Callable[[str], None]
    ) -> None:
        """Watches one ConfigMap, and passes each state to `take`. One that the node may not read counts as absent."""
        informer = NodeInformer(self._cloud, Collection(contract.config_maps(namespace), name))

        async def changed() -> None:
            error = informer.error
            if error is None or (isinstance(error, ApiError) and error.code == 403):
                await take(None if error else informer.only)
            else:
                failed(describe(error))
            self.changed.notify()

        await informer.run_on(self._link, lambda: self._link.healthy, changed, steady_seconds=1)

    async def _take(self, found: Object | None) -> None:
        settings = contract.ClusterSettings.of(found) if found else None
        if settings and settings.kubernetes_service_names:
            self.service_names = settings.service_names(await self._cloud.call("GET", contract.KUBERNETES_SERVICE))
        elif settings or self.service_names is None:  # an apiserver that is starting forbids what RBAC allows
            self.service_names = frozenset()
        self.settings, self.problem = settings or self.settings, "" if settings else NO_CHART

    def _failed(self, problem: str) -> None:
        self.problem = problem
