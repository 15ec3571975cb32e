"""A few objects that filters depend on, kept up to date as the node."""

from __future__ import annotations

from contextlib import aclosing

import structlog

from kubewire.errors import PEER_ERRORS, ApiError
from kubewire.tasks import Backoff, Signal, now
from yurthub.cloud import Cloud
from yurthub.link import Link
from yurthub.objects import Detail, Selection

log = structlog.get_logger()

_LONGEST_PAUSE = 300.0
_DOUBT_SECONDS = 15.0  # an apiserver that is starting forbids what RBAC allows


class Watched(Selection):
    """It tries for ever. Its `objects` are None again once they are refused."""

    def __init__(self, path: str, selectors: dict[str, str], detail: Detail) -> None:
        super().__init__(path, selectors, detail)
        self.tried = False
        self.refusal: ApiError | None = None
        self.revision = 0
        self._refused_at = 0.0

    async def run(self, cloud: Cloud, link: Link, link_changed: Signal, changed: Signal) -> None:
        backoff = Backoff(0.5, _LONGEST_PAUSE)
        while True:
            began, recoveries = now(), link.recoveries
            try:
                if not self.version:
                    await self.list(cloud)
                    self.refusal = None
                    self._changed(changed)
                async with aclosing(self.changes(cloud)) as changes:
                    async for _ in changes:
                        self._changed(changed)
            except PEER_ERRORS as error:
                log.debug("an input of the filters cannot be read", path=self.path, error=str(error))
                self.version = ""  # the cluster may have been restored meanwhile
                if isinstance(error, ApiError) and error.code in (403, 404):
                    self.refusal, self._refused_at = error, self._refused_at if self.refusal else now()
                    self.objects = None if now() - self._refused_at > _DOUBT_SECONDS else self.objects
                self._changed(changed)
            if now() - began > 60 or await link_changed.until(lambda: link.recoveries != recoveries, backoff.delay()):  # noqa: B023
                backoff.reset()
            await link_changed.until(lambda: not link.down)

    def _changed(self, changed: Signal) -> None:
        self.tried, self.revision = True, self.revision + 1
        changed.notify()
