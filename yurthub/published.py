"""Following what the chart and the manager publish for hubs."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import aclosing

from coordinator import contract
from coordinator.contract import ClusterSettings
from kubewire.errors import PEER_ERRORS, ApiError, describe
from kubewire.tasks import Backoff, Signal
from yurthub.cloud import Cloud
from yurthub.link import Link
from yurthub.objects import Object, call, states

NO_CHART = "the cluster does not have the yurthub chart"


class Published:
    def __init__(self, cloud: Cloud, link: Link, changed: Signal) -> None:
        self._cloud, self._link, self._changed = cloud, link, changed
        self.settings: ClusterSettings | None = None
        self.service_names: frozenset[str] | None = None
        """Those of the `kubernetes` Service that the pods' port may have. None until the cloud has said."""
        self.problem = "the cloud has not answered yet"
        """Why there are no settings."""

    @property
    def namespace(self) -> str:
        return self.settings.namespace if self.settings else ""

    async def follow(self) -> None:
        await self.follow_config_map(contract.SETTINGS_NAMESPACE, contract.SETTINGS_NAME, self._take, self._failed)

    async def follow_config_map(
        self, namespace: str, name: str, take: Callable[[Object | None], Awaitable[None]], failed: Callable[[str], None]
    ) -> None:
        """One that the node may not read counts as absent."""
        backoff = Backoff(0.5, 300)
        while True:
            await self._changed.until(lambda: self._link.healthy)
            try:
                async with aclosing(states(self._cloud, contract.config_maps(namespace), name)) as changes:
                    async for found in changes:
                        await take(found)
                        self._changed.notify()
                        backoff.reset()
            except PEER_ERRORS as error:
                if isinstance(error, ApiError) and error.code == 403:
                    await take(None)
                else:
                    failed(describe(error))
                self._changed.notify()
            await self._changed.until(lambda: not self._link.healthy, backoff.delay())

    async def _take(self, found: Object | None) -> None:
        settings = ClusterSettings.of(found) if found else None
        if settings and settings.kubernetes_service_names:
            self.service_names = settings.service_names(await call(self._cloud, contract.KUBERNETES_SERVICE))
        elif settings or self.service_names is None:  # an apiserver that is starting forbids what RBAC allows
            self.service_names = frozenset()
        self.settings, self.problem = settings or self.settings, "" if settings else NO_CHART

    def _failed(self, problem: str) -> None:
        self.problem = problem
