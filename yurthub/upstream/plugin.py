"""Keeps the credential from a kubeconfig's `exec` plugin fresh."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Iterable

from kubewire.client.exec_plugin import ExecPlugin
from kubewire.errors import ConfigError
from kubewire.runtime.logs import FailureLog
from kubewire.runtime.tasks import Backoff, now
from yurthub.component import Component, Loops
from yurthub.credentials.node import NodeCredential
from yurthub.upstream.client import CloudClient
from yurthub.upstream.link import Link

_SOONEST_SECONDS = 1.0


class PluginRunner(Component):
    """Runs the plugin in the background, so that a hub starts and serves from disk while the plugin has no network."""

    def __init__(self, credential: NodeCredential, cloud: CloudClient, link: Link) -> None:
        self._credential, self._cloud, self._link = credential, cloud, link
        self._problem = ""
        self._failures = FailureLog("the node's credential cannot be renewed")
        self._ran: ExecPlugin | None = None
        self._renew_at = self._ends_at = -math.inf

    async def start(self) -> None:
        """At a hub's first start, a plugin that fails is a mistake in the configuration. Raises ConfigError."""
        if self._plugin and not self._credential.has_run:
            await self._issue()

    def loops(self) -> Loops:
        return {"the credential plugin": self._run}

    def problems(self) -> Iterable[str]:
        return [self._problem]

    @property
    def _plugin(self) -> ExecPlugin | None:
        """A bootstrap file's plugin is needed only until the node has a certificate that works."""
        credential = self._credential
        return None if credential.joins and credential.own and not self._cloud.refused else credential.given.plugin

    async def _run(self) -> None:
        cloud, backoff = self._cloud, Backoff(_SOONEST_SECONDS, 60)
        while True:
            await cloud.changed.until(lambda: self._plugin)
            await cloud.changed.until(
                lambda: cloud.refused or self._plugin != self._ran, min(self._renew_at - now(), 86400)
            )
            if not (self._problem or cloud.refused):
                backoff.reset()
            try:
                await self._issue()
            except ConfigError as error:
                self._failures.note(str(error), goes_on=self._problem)
                self._problem = str(error)
                if now() >= self._ends_at or cloud.refused:  # the hub is then as good as offline
                    self._credential.issued = None
                    cloud.reloader.reload()
            await asyncio.sleep(backoff.delay())

    async def _issue(self) -> None:
        if plugin := self._plugin:
            self._ran = plugin
            issued = self._credential.issued = await plugin.run()
            left = issued.expires - self._cloud.time
            self._problem, self._renew_at, self._ends_at = "", now() + 0.8 * left, now() + left
            self._cloud.reloader.reload()
            self._link.check()
