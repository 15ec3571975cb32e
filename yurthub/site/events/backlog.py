"""Answers the Events that are written offline, and owns their journal and its delivery until it is empty."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from functools import partial
from pathlib import Path

from kubewire.api.negotiation import Encoding, negotiate
from kubewire.codec.objects import decode_json
from kubewire.errors import ApiError, WireError, bad_request, unavailable
from kubewire.limits import KIB
from kubewire.runtime.database import DiskError
from kubewire.runtime.logs import FailureLog, log
from kubewire.runtime.restarts import Restarter
from kubewire.runtime.tasks import TaskOwner, now
from yurthub.diskcache.cache import DiskCache
from yurthub.diskcache.keys import NODE
from yurthub.diskcache.reader import whole
from yurthub.diskcache.restores import RestoreDetector
from yurthub.request.context import RequestContext
from yurthub.request.replies import PendingReply, offline_warning
from yurthub.site.events.credentials import pod_name_of
from yurthub.site.events.delivery import Delivery
from yurthub.site.events.event import Event, Json, is_recurrence
from yurthub.site.events.journal import Journal, NoRoomError
from yurthub.site.events.tables import Row, key_of
from yurthub.site.events.tally import Loss, Tally
from yurthub.upstream.client import CloudClient
from yurthub.upstream.link import Link

LARGEST_EVENT = 16 * KIB
_DISK_SECONDS = 10.0
_PATCHES = ("application/strategic-merge-patch+json", "application/merge-patch+json")
_WARNING = "the cloud cannot be reached, so the node has stored this Event, and will deliver it later"
_ONLY_RECURRENCES = "the cloud cannot be reached, and the node keeps only the patches by which an Event recurs"
_TOO_LARGE = f"it is larger than {LARGEST_EVENT} bytes"

_Change = Callable[[Event | None], Event]
"""Makes an Event's new state from the one in the journal. Raises ApiError or WireError."""


def _created(new: Event, before: Event | None) -> Event:
    if before and not before.is_same(new):
        details = {"name": new.name, "kind": "events"}
        raise ApiError(409, "AlreadyExists", f'{new.resource.qualified_name} "{new.name}" already exists', details)
    return new if not before or before.progress < new.progress else before


def _patched(patch: Json, name: str, before: Event | None) -> Event:
    if not before:
        # Given 404, a recorder creates the Event, with its count. The patch alone could not be delivered if the Event
        # expired in the cloud meanwhile, as it does after an hour.
        message = f'the cloud cannot be reached, and the node does not have Event "{name}"; create it again'
        raise ApiError(404, "NotFound", message, {"name": name, "kind": "events"})
    if not (after := before.patched(patch)):
        raise unavailable(_ONLY_RECURRENCES)
    return after if before.progress < after.progress else before


class EventBacklog:
    """The Events that wait for the cloud. It calls `on_end` when none is left, and must not be used after that."""

    def __init__(
        self,
        path: Path,
        limit: int,
        tally: Tally,
        cache: DiskCache,
        cloud: CloudClient,
        link: Link,
        restores: RestoreDetector,
        on_end: Callable[[], None],
    ) -> None:
        self._tally, self._store, self._on_end = tally, cache.store, on_end
        self._journal = Journal(path, limit, tally)
        self._delivery = Delivery(self._journal, tally, cache, cloud, link, restores)
        self._writers = 0
        self._refusals = FailureLog("an Event cannot be kept for the cloud")
        self._restarter, self._tasks = Restarter(), TaskOwner()
        self._tasks.spawn(self._restarter.run("the delivery of Events", self._deliver))

    @property
    def waiting(self) -> int:
        return len(self._journal.shares)

    @property
    def reason(self) -> str:
        return self._delivery.reason if self.waiting else ""

    @property
    def problem(self) -> str:
        failure = self._journal.failure
        return f"Events are not being kept for the cloud: {failure}" if failure else self._restarter.problem

    async def open(self) -> None:
        self._writers += 1
        try:
            await self._journal.open()
        finally:
            self._writers -= 1

    async def close(self) -> None:
        await self._tasks.close()
        await self._journal.close()

    async def discard(self) -> bool:
        return await self._journal.discard()

    def notice(self, context: RequestContext) -> None:
        """Called for each request, to learn authors' tokens and to see the node's more urgent writes."""
        info = context.info
        if context.caller.is_node:
            if not info.reads and info.subresource in ("status", "token"):
                self._delivery.pace.node_wrote(now())
        else:
            self._delivery.credentials.heard_from(context.caller)

    def answered(self, context: RequestContext, status: int) -> None:
        """Called for each write that the cloud has answered."""
        info = context.info
        is_lease = info.resource and (info.resource.name, info.namespace) == ("leases", "kube-node-lease")
        if is_lease and context.caller.is_node and status < 300:
            self._delivery.pace.lease_renewed(now())

    async def take(self, context: RequestContext, owner: str) -> PendingReply | None:
        """Answers a POST or a PATCH once the Event is on disk. Returns None if it is not for the journal.

        Raises ApiError.
        """
        if not (encoding := negotiate(context.accept, protobuf=True).encoding):
            return None
        if context.body is None:
            raise self._unkept(owner, _TOO_LARGE)
        self._writers += 1
        try:
            if not (asked := _change_of(context, context.body)):
                return None
            async with asyncio.timeout(_DISK_SECONDS):
                row = await self._keep(context, owner, *asked)
        except WireError as error:
            raise bad_request(str(error)) from None
        except NoRoomError:
            raise self._unkept(owner, "its author has filled its share of --event-journal-size") from None
        except DiskError:
            raise self._unkept(owner, "the node's disk is failing") from None
        except TimeoutError:
            raise unavailable("the node's disk is slow, and the Event may or may not have been kept") from None
        finally:
            self._writers -= 1
        body = row.body if encoding is Encoding.JSON else _event_in(row).encode(encoding)
        reply = whole([body], encoding.value, 202)
        reply.headers["Warning"] = offline_warning(context.request, _WARNING)
        return reply

    async def _keep(self, context: RequestContext, owner: str, name: str, change: _Change) -> Row:
        info, caller = context.info, context.caller
        share = self._delivery.credentials.heard_from(caller)
        assert info.resource
        key = key_of(owner, info.resource, info.namespace, name)

        def row_after(before: Row | None) -> Row:
            event = change(before and _event_in(before))
            if len(body := event.encode(Encoding.JSON)) > LARGEST_EVENT:
                raise self._unkept(owner, _TOO_LARGE)
            source = event.subject if owner == NODE else share.source if share else ""
            return Row(key, owner, source, pod_name_of(caller), event.group, int(self._store.clock), body)

        return await self._journal.update(key, row_after)

    def _unkept(self, owner: str, why: str) -> ApiError:
        self._tally.dropped[Loss.UNKEPT] += 1
        self._refusals.note(why, goes_on=True, author=owner)
        return unavailable(f"the cloud cannot be reached, and the node cannot keep this Event: {why}")

    async def _deliver(self) -> None:
        delivered, dropped = self._tally.delivered, self._tally.dropped.total()
        await self._delivery.run(lambda: not (self._writers or self.waiting or self._journal.is_open))
        delivered, dropped = self._tally.delivered - delivered, self._tally.dropped.total() - dropped
        if delivered or dropped:
            log.info("the journal of Events is empty", delivered=delivered, dropped=dropped)
        self._on_end()
        self._tasks.cancel()  # this very task, which the restarter would otherwise run again
        await asyncio.Future()


def _event_in(row: Row) -> Event:
    return Event.parse(row.api_group, row.body, Encoding.JSON)


def _change_of(context: RequestContext, body: bytes) -> tuple[str, _Change] | None:
    """Returns the name of the Event that a request writes, and what it does to it. Raises WireError."""
    info, request = context.info, context.request
    assert info.resource
    if info.name:
        patch: Json = decode_json(body, Json) if request.content_type in _PATCHES else {}
        return (info.name, partial(_patched, patch, info.name)) if is_recurrence(info.resource.group, patch) else None
    if not (encoding := Encoding.of(request.headers.get("Content-Type") or Encoding.JSON.value)):
        return None
    event = Event.parse(info.resource.group, body, encoding)
    if context.may_have_been_made and not event.name:
        return None  # the cloud would have given it another name, and so would get it twice
    event = event.placed(info.namespace)
    return event.name, partial(_created, event)
