"""Decides whether a watch joins a shared watch, starts one, or is passed on."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING

from kubewire import limits
from kubewire.api.negotiation import Encoding
from kubewire.api.options import parse_options
from kubewire.api.request_info import parse_request
from kubewire.api.resources import BUILT_IN_GROUPS, NODES
from kubewire.client.messages import Request, Response
from kubewire.codec.encoding import error_event
from kubewire.codec.forms import METADATA, Form
from kubewire.errors import PEER_ERRORS, ApiError, LinkError, WireError, expired
from kubewire.runtime.logs import log
from kubewire.runtime.metrics import Metric, gauge
from kubewire.runtime.recent import remember
from kubewire.runtime.tasks import TaskOwner, now
from kubewire.watchcache.cache_watcher import watch_seconds
from yurthub.component import Component
from yurthub.diskcache.cache import DiskCache
from yurthub.diskcache.restores import RestoreDetector
from yurthub.request.caller import NODE
from yurthub.request.context import RequestContext
from yurthub.selections import initial_state, node_status
from yurthub.selections.deferred import DeferredReply, Outcome
from yurthub.selections.expiries import Expiries
from yurthub.selections.initial_state import NoRoomError, State, StateBudget
from yurthub.selections.reader import MetadataReader, Reader
from yurthub.selections.selection import Selection, WatchRequest, watch_headers
from yurthub.selections.shared_watch import SharedWatch, WatchOwner
from yurthub.selections.stored_resources import StoredResources
from yurthub.upstream.client import CloudClient

if TYPE_CHECKING:
    from yurthub.mirrors.gateway import GatewayDialer

MOST_WATCHES = 2000
SHORTEST_SECONDS = 60
"""A watch that resumes for less is passed on. It gets only its last bookmark, and that may be what it is for."""
_NEVER_REACHED = 10**17
_PROBE_SECONDS = 1
_LARGE_STATE, _UNSENT_SECONDS = limits.MIB, 2.0
_PASSED_ON_SECONDS = 600.0
_SLOW_LIST_SECONDS = 30.0  # the apiserver cuts a list off after a minute, and a watch's initial events never
_STALLED_SECONDS = 1.0
_SMALL_OBJECT = 8 * limits.KIB
MOST_HISTORY = 16 * limits.MIB
"""For all watches together."""
_WHOLE = (Form(Encoding.PROTOBUF), Form(Encoding.JSON))
_METADATA = (Form(Encoding.JSON, METADATA), Form(Encoding.JSON))


class SharedWatches(Component):
    """Keeps the shared watches. The apiserver has accepted each client's own watch before that client reads one."""

    def __init__(
        self, cloud: CloudClient, cache: DiskCache, restores: RestoreDetector, gateway: GatewayDialer | None
    ) -> None:
        self._cloud, self._cache, self._restores = cloud, cache, restores
        self._expiries, fetcher = Expiries(MOST_WATCHES), None
        if gateway:
            from yurthub.selections.fetcher import DeltaFetcher  # which loads Zstandard

            fetcher = DeltaFetcher(gateway, cloud.meters)
        self._owner = WatchOwner(TaskOwner(), fetcher, restores.settled, self._grew, self._expiries.note, self._ended)
        self._stored, self._budget = StoredResources(cloud), StateBudget(self._forget_states)
        self._watches: dict[Selection, list[SharedWatch]] = {}
        """Oldest first. A selection has several while its clients are at versions that no one history covers."""
        self._count = self._generation = 0
        self._listing: dict[Selection, WatchRequest] = {}
        self._unlistable_until: dict[int, float] = {}
        """By a selection's hash, as selectors can be long: until when it is not listed, being too large or too slow."""
        self._unreadable_until: dict[int, float] = {}
        """Likewise, until when it is passed on, since it has an event that the hub cannot parse."""
        self._history_bound = 0
        """At least the size of all histories."""
        restores.on_stale_versions.append(self._end_all)
        cloud.for_informers = cloud.as_user(None, self._send_own, [])

    async def close(self) -> None:
        self._end_all()
        await self._owner.tasks.close()
        await self._stored.close()

    def metrics(self) -> Iterator[Metric]:
        yield gauge("yurthub_shared_watches", "Watches at the apiserver that outlive their clients'.", self._count)

    async def open(self, context: RequestContext, outbound: Request) -> Response | None:
        """Returns the reply to a client's watch, or None if `outbound` should be sent as it is. Raises LinkError."""
        if context.caller.impersonation or outbound.body or outbound.upgrades:
            return None
        try:
            options = context.options()
        except ApiError:
            return None
        if not (selection := Selection.of(context.info, options, context.accept)):
            return None
        if selection.resource.group not in BUILT_IN_GROUPS:
            if not (owner := self._cache.tokens.owner(context.caller)):
                return None
            selection = replace(selection, owner=owner)
        await self._cache.settled()  # the client has just listed, and the list's size decides how it is watched
        send = partial(self._cloud.send, context.caller, in_turn=True)
        cached = self._cache.finder(context, selection.forms[0])
        info, deadline = context.info, now() + watch_seconds(options)
        return await self._open(
            WatchRequest(selection, info, options, context.accept, outbound, deadline, send, cached)
        )

    async def report_status(self, context: RequestContext, outbound: Request) -> Response | None:
        """Returns the reply to kubelet's patch of its status, or None if `outbound` should be sent as it is."""
        if not node_status.is_status_report(context):
            return None
        for watch in self._watches.get(Selection(NODES, "", "", f"metadata.name={context.info.name}", _WHOLE), ()):
            if watch.takes_readers and watch.form == _WHOLE[0] and watch.object_size >= node_status.WORTH_A_ROW:
                send = partial(self._cloud.send, context.caller, in_turn=True)
                return await node_status.report(watch, outbound, send)
        return None

    async def _send_own(self, outbound: Request) -> Response:
        """Sends a watch of one of the hub's own informers."""
        info, send = parse_request(outbound.method, outbound.target), partial(self._cloud.send, NODE)
        options, accept = parse_options(info), dict(outbound.headers)[b"accept"].decode()
        if not (selection := Selection.of(info, options, accept)):
            return await send(outbound)
        request = WatchRequest(
            selection, info, options, accept, outbound, now() + options.timeout, send, is_hubs_own=True
        )
        # kubelet watches its Node whole, and the hub needs only the metadata.
        for whole in self._covering(replace(selection, forms=_WHOLE), request) if selection.forms == _METADATA else ():
            if whole.form == _WHOLE[0] and not all(each.request.is_hubs_own for each in whole.readers):
                return await self._join(MetadataReader(whole, request)) or await send(outbound)
        return await self._open(request) or await send(outbound)

    async def _open(self, request: WatchRequest) -> Response | None:
        options, selection = request.options, request.selection
        is_short = 0 < options.timeout < SHORTEST_SECONDS
        if not options.initial_events and (is_short or not self._has_pings):
            return None
        if options.initial_events and selection.name and request.cached_size < _SMALL_OBJECT:
            return None  # a list would save nothing, and kubelet gives a ConfigMap only a second
        if now() < self._unreadable_until.get(hash(selection), 0):
            return None
        if not await self._stored.has(selection.resource):
            return None
        try:
            if options.initial_events:
                return await self._from_state(request)
            watch = next(self._covering(selection, request), None)
            joined = await self._join(Reader(watch, request)) if watch else None
            return joined or await self._start(request, options.version or 0, None, self._generation)
        except (ApiError, WireError) as error:
            log.debug("a watch is passed on", resource=str(selection.resource), why=str(error))
            return None

    def _covering(self, selection: Selection, request: WatchRequest) -> Iterator[SharedWatch]:
        version = request.options.version or 0
        return (
            each for each in self._watches.get(selection, ()) if each.takes_readers and each.history.floor <= version
        )

    async def _join(self, reader: Reader) -> Response | None:
        """Returns the reader if the apiserver allows its client to watch, or else the apiserver's refusal.

        Returns None if the shared watch has ended meanwhile.
        """
        with ExitStack() as unless_returned:
            unless_returned.enter_context(reader)
            reply = await _probe(reader.request)
            if reply.status != 200:
                return reply
            reply.close()
            if reader.watch.ended:
                return None
            reader.allow(reply)
            unless_returned.pop_all()
            return reader

    async def _start(
        self, request: WatchRequest, version: int, state: State | None, generation: int
    ) -> Response | None:
        """Opens a shared watch as this client. `generation` is the one in which the client's version was current."""
        if self._count >= MOST_WATCHES:
            return None
        watch = SharedWatch(self._owner, request, version, bookmarks=self._needs_bookmarks(request, state))
        with ExitStack() as unless_returned:
            reply = unless_returned.enter_context(await watch.open())
            if reply.status != 200 and watch.asks_as_client:
                unless_returned.pop_all()
                return reply
            if state:
                await self._restores.settled()  # the connection may have broken since the list
            if reply.status != 200 or generation != self._generation:
                return None
            watch.start(reply)
            unless_returned.pop_all()
        self._watches.setdefault(request.selection, []).append(watch)
        self._count += 1
        reader = Reader(watch, request, state)
        reader.allow(reply)
        if state and request.options.version == 0:
            watch.keep_state(state)
        if watch.selection.forms == _WHOLE and watch.form == _WHOLE[0]:
            self._retire_own(replace(watch.selection, forms=_METADATA))
        return reader

    async def _from_state(self, request: WatchRequest) -> Response | None:
        """Serves a watch that begins with the objects: from those that are kept, or else from a list."""
        if kept := await self._join_kept_state(request):
            return kept
        if self._is_unlistable(request.selection) or self._count >= MOST_WATCHES:
            return None
        # The first request is a watch, so that a client which may not watch costs no list.
        reply = await initial_state.stream_nothing(request) if request.options.bookmarks else await _probe(request)
        end: bytes | None = None
        if reply.status == 422 and "sendInitialEvents" not in request.info.query:
            reply.close()  # this apiserver streams no lists, and so marks no end of the initial events
            reply, end = await _probe(request), b""
        elif request.options.bookmarks and reply.status not in (401, 429):
            with reply:
                end = await initial_state.end_bookmark(request, await reply.successful())
        if reply.status != 200:
            return reply
        reply.close()
        form = request.selection.form_of(reply)
        opening = self._owner.tasks.spawn(self._list_or_pass_on(request, form, end))
        return DeferredReply(watch_headers(reply, form.encoding), opening, partial(self._is_worth_finishing, request))

    def _is_worth_finishing(self, request: WatchRequest) -> bool:
        """Whether a list that is under way could serve its client's next try."""
        return request.options.version == 0 and self._listing.get(request.selection) is request

    def _is_unlistable(self, selection: Selection) -> bool:
        return now() < self._unlistable_until.get(hash(selection), 0)

    async def _join_kept_state(self, request: WatchRequest) -> Response | None:
        """Only a watch from version 0 may be given a state that was not read for it."""
        for watch in self._watches.get(request.selection, ()) if request.options.version == 0 else ():
            if watch.state and watch.takes_readers and watch.state.serves(request):
                joined = await self._join(Reader(watch, request, watch.state))
                if isinstance(joined, Reader) and watch.state and self._has_pings:
                    watch.keep_state(watch.state)
                return joined
        return None

    async def _list_or_pass_on(self, request: WatchRequest, form: Form, end: bytes | None) -> Outcome:
        began, selection = now(), request.selection
        try:
            if reply := await self._list_in_turn(request, form, end):
                return reply
        except PEER_ERRORS as error:
            log.debug("a watch is passed on", resource=str(selection.resource), why=str(error))
            if isinstance(error, NoRoomError) or now() - began > _SLOW_LIST_SECONDS:
                remember(self._unlistable_until, hash(selection), now() + _PASSED_ON_SECONDS, MOST_WATCHES)
        try:
            return await request.send(request.outbound)
        except LinkError as error:
            return error

    async def _list_in_turn(self, request: WatchRequest, form: Form, end: bytes | None) -> Response | None:
        """Lists a selection for one client at a time, so that the others may find its state kept."""
        selection, budget = request.selection, self._budget

        def is_free() -> bool:
            return selection not in self._listing

        await budget.changed.until(is_free)
        if kept := await self._join_kept_state(request):
            return kept
        # Clients that do not read must not each hold a large state. The apiserver's own stream has back-pressure.
        await budget.changed.until(lambda: budget.unsent[selection] < _LARGE_STATE, _UNSENT_SECONDS)
        await budget.changed.until(is_free)
        if budget.unsent[selection] >= _LARGE_STATE or self._is_unlistable(selection):
            return None
        self._listing[selection] = request
        try:
            generation = self._generation
            state, version = await initial_state.list_state(request, form, end, budget)
            try:
                return await self._start(request, version, state, generation)
            finally:
                state.release()
        finally:
            del self._listing[selection]
            budget.changed.notify()

    @property
    def _has_pings(self) -> bool:
        """HTTP/1.1 has none, so there a watch that is quiet for long could die unnoticed."""
        return self._cloud.node_session.http2_offered

    def _needs_bookmarks(self, request: WatchRequest, state: State | None) -> bool:
        size = state.size if state else request.cached_size
        return request.options.bookmarks and (not self._has_pings or self._expiries.outweigh(request.selection, size))

    def _retire_own(self, selection: Selection) -> None:
        """Has the hub's informer of that selection list again, so that it can join the watch of whole objects."""
        for watch in list(self._watches.get(selection, ())):
            if watch.readers and all(each.request.is_hubs_own for each in watch.readers):
                watch.last_frame = error_event(expired("a client watches the same objects"), Encoding.JSON)
                watch.end()

    def _grew(self, size: int) -> None:
        """Keeps the histories within their bound, at the cost of the readers that have been stalled for longest."""
        self._history_bound += size
        if self._history_bound > MOST_HISTORY:
            self._history_bound = sum(each.history.size for each in self._all())
            for each in sorted(self._all(), key=attrgetter("event_at")):
                if now() - each.event_at > _STALLED_SECONDS and self._history_bound > MOST_HISTORY * 3 // 4:
                    self._history_bound -= each.history.size
                    each.drop_events()

    def _ended(self, watch: SharedWatch) -> None:
        if isinstance(watch.failure, WireError):
            remember(self._unreadable_until, hash(watch.selection), now() + _PASSED_ON_SECONDS, MOST_WATCHES)
        self._watches[watch.selection].remove(watch)
        self._count -= 1
        if not self._watches[watch.selection]:
            del self._watches[watch.selection]

    def _all(self) -> list[SharedWatch]:
        return [watch for watches in self._watches.values() for watch in watches]

    def _forget_states(self) -> None:
        for watch in self._all():
            watch.forget_state()

    def _end_all(self) -> None:
        self._generation += 1
        for watch in self._all():
            watch.end()


async def _probe(request: WatchRequest) -> Response:
    """Has the apiserver authenticate and authorize the client's watch, from a version that brings no events."""
    return await request.watch(_NEVER_REACHED, _PROBE_SECONDS, {})
