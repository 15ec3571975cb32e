"""Runs the pool's coordinator inside a hub."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from contextlib import AsyncExitStack

from coordinator.server.daemon import CoordinatorSettings, run_coordinator
from kubewire.errors import ConfigError, MachineError
from kubewire.runtime.logs import log
from kubewire.runtime.tasks import Backoff, TaskOwner
from poolapi.identity import COORDINATOR, PoolCredential, PoolIdentity
from yurthub.component import Component
from yurthub.config import Settings


class EmbeddedCoordinator(Component):
    """Runs a coordinator in the hub's process, without letting its failures stop the node's proxy."""

    def __init__(self, settings: Settings, *, has_run: bool) -> None:
        """A hub that `has_run` before may start with an expired certificate. Raises ConfigError."""
        folder, pool, address = settings.embed_coordinator_pki_dir, settings.nodepool_name, settings.embed_coordinator
        assert folder
        assert pool
        assert address
        try:
            credential = PoolCredential.load(folder, PoolIdentity(pool, COORDINATOR), may_have_expired=has_run)
        except ConfigError as error:
            raise ConfigError(f"--embed-coordinator-pki-dir: {error}") from None
        self._settings = CoordinatorSettings(
            credential, *address, settings.root_dir / "coordinator", "--embed-coordinator"
        )
        self._running, self._tasks = AsyncExitStack(), TaskOwner()
        self.problem = ""

    async def start(self) -> None:
        """Raises ConfigError for the operator's mistakes. Failures that may be temporary are retried."""
        try:
            await self._running.enter_async_context(run_coordinator(self._settings))
        except MachineError as error:
            self._failed(error)
            self._tasks.spawn(self._keep_trying())

    def problems(self) -> Iterable[str]:
        return [self.problem]

    async def close(self) -> None:
        await self._tasks.close()
        await self._running.aclose()

    async def _keep_trying(self) -> None:
        backoff = Backoff(0.5, 10)
        while self.problem:
            await asyncio.sleep(backoff.delay())
            try:
                await self._running.enter_async_context(run_coordinator(self._settings))
                self.problem = ""
            except ConfigError as error:
                self._failed(error)

    def _failed(self, error: ConfigError) -> None:
        problem = f"the embedded coordinator is not running: {error}"
        if problem != self.problem:
            log.warning("the embedded coordinator is not running", error=str(error))
        self.problem = problem
