"""The hub's component for Events. While there is no journal it holds no file, thread or task."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from kubewire.api.resources import Resource
from kubewire.limits import KIB
from kubewire.runtime.metrics import Metric, counter, gauge
from kubewire.runtime.recent import remember
from yurthub.component import Component
from yurthub.config import Settings
from yurthub.diskcache.cache import DiskCache
from yurthub.diskcache.origin import EVENT_JOURNAL
from yurthub.diskcache.restores import RestoreDetector
from yurthub.diskcache.writes.handlers import WriteHandler
from yurthub.request.context import RequestContext
from yurthub.request.replies import PendingReply
from yurthub.site.events.tally import Loss, Tally
from yurthub.upstream.client import CloudClient
from yurthub.upstream.link import Link

if TYPE_CHECKING:
    from yurthub.site.events.backlog import EventBacklog

_RESOURCES = (Resource("", "v1", "events"), Resource("events.k8s.io", "v1", "events"))
_LARGEST_BODY = 64 * KIB
_MOST_FORBIDDEN = 256
FORBIDDEN_SECONDS = 600
"""How long, with the link up, a 403 counts. An apiserver that is starting forbids what it will soon allow."""


def _write_of(owner: str, context: RequestContext) -> tuple[str, ...]:
    return owner, context.info.verb, str(context.info.resource), context.info.namespace[:63]


class OfflineEvents(WriteHandler, Component):
    """Hands the Events that are written offline to a backlog, which exists only while it has work."""

    def __init__(
        self, settings: Settings, cache: DiskCache, cloud: CloudClient, link: Link, restores: RestoreDetector
    ) -> None:
        self._cache, self._cloud, self._link, self._restores = cache, cloud, link, restores
        self._path = settings.disk_cache_path / EVENT_JOURNAL
        self._limit = 0 if settings.working_mode == "cloud" else settings.event_journal_size
        self._tally = Tally()
        self._backlog: EventBacklog | None = None
        self._forbidden: dict[tuple[str, ...], float] = {}
        """The writes that the cloud has forbidden, each with the time on `CacheStore.clock` until which that counts."""
        cache.purger.on_rebuilt = cache.maintenance.discard_events = self._discard

    async def start(self) -> None:
        if os.path.exists(self._path):
            await self._begun().open()

    async def close(self) -> None:
        if self._backlog:
            await self._backlog.close()

    def status(self) -> dict[str, Any]:
        dropped = {loss.value: self._tally.dropped[loss] for loss in Loss}
        counts = {"waiting": self._waiting, "delivered": self._tally.delivered, "dropped": dropped}
        return {"events": counts | {"reason": self._backlog.reason if self._backlog else ""}}

    def problems(self) -> Iterable[str]:
        return [self._backlog.problem] if self._backlog else []

    def metrics(self) -> Iterator[Metric]:
        tally = self._tally
        yield gauge("yurthub_events_waiting", "Events in the journal, which have yet to be delivered.", self._waiting)
        yield counter("yurthub_events_delivered", "Events that the journal has delivered.", tally.delivered)
        rows = [(loss.value, tally.dropped[loss]) for loss in Loss]
        yield counter("yurthub_events_dropped", "Events written offline that will not reach the cloud.", rows, "reason")

    def notice(self, context: RequestContext) -> None:
        if self._backlog:
            self._backlog.notice(context)

    def reads_body(self, context: RequestContext) -> bool:
        """Also true online, since the link may fail under the request."""
        return self._is_for_journal(context) and (context.request.content_length or 0) <= _LARGEST_BODY

    async def record(self, context: RequestContext, status: int) -> None:
        if self._backlog:
            self._backlog.answered(context, status)
        if not self._is_for_journal(context):
            return
        if status < 300 and (owner := await self._cache.tokens.confirm(context.caller)):  # it may make no other request
            self._forbidden.pop(_write_of(owner, context), None)
        elif status == 403 and (owner := self._cache.tokens.owner(context.caller)):
            until = self._cache.store.clock + FORBIDDEN_SECONDS
            remember(self._forbidden, _write_of(owner, context), until, _MOST_FORBIDDEN)

    async def replay(self, context: RequestContext) -> PendingReply | None:
        """Raises ApiError."""
        caller = context.caller
        # An impersonated author could be posed as again only with the impersonator's rights.
        if not self._is_for_journal(context) or caller.impersonation or not (caller.is_node or caller.authorization):
            return None
        owner = self._cache.tokens.owner(caller)
        if not owner or self._cache.store.clock < self._forbidden.get(_write_of(owner, context), 0):
            return None
        return await self._begun().take(context, owner)

    @property
    def _waiting(self) -> int:
        return self._backlog.waiting if self._backlog else 0

    def _is_for_journal(self, context: RequestContext) -> bool:
        info = context.info
        if info.method != ("PATCH" if info.name else "POST") or info.resource not in _RESOURCES:
            return False
        return bool(self._limit and info.plain and info.namespace and not (info.subresource or "dryRun" in info.query))

    def _begun(self) -> EventBacklog:
        if not self._backlog:
            from yurthub.site.events.backlog import EventBacklog

            self._backlog = EventBacklog(
                self._path, self._limit, self._tally, self._cache, self._cloud, self._link, self._restores, self._ended
            )
        return self._backlog

    def _ended(self) -> None:
        self._backlog = None

    async def _discard(self) -> bool:
        return await self._backlog.discard() if self._backlog else True
