"""Keeps a stored list up to date from the events of a proxied watch."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import NamedTuple, Self
from urllib.parse import quote, urlencode

from kubewire import limits
from kubewire.client.messages import Response
from kubewire.codec import forms
from kubewire.codec.decoding import split_event
from kubewire.codec.framing import Framer, framed
from kubewire.codec.objects import parse_version
from kubewire.errors import PEER_ERRORS, ApiError, LinkError, WireError
from kubewire.runtime.logs import log
from kubewire.runtime.tasks import Backoff, Signal, TaskOwner, now
from kubewire.watchcache.cache_watcher import watch_seconds
from yurthub.diskcache.backlog import Backlog
from yurthub.diskcache.cache_request import CacheRequest
from yurthub.diskcache.keys import NODE
from yurthub.diskcache.object_store import ObjectStore
from yurthub.diskcache.recording import ReplyRecorder, items_of
from yurthub.diskcache.store import CacheStore, StoredObject
from yurthub.upstream.link import Link

_BEFORE_LISTING = 1.0  # many watches end at once, and the caller's own list may still be on its way in
_NODES_LISTS_AT_ONCE = 4
_SAVED_AT_ONCE = limits.MIB
_OTHERS_BACKLOG = 12 * limits.MIB
_BURST = 64 * limits.KIB

Ask = Callable[[str, str], Awaitable[Response]]
"""Sends a GET as the watch's own caller: takes a target and an Accept header, and returns a successful reply."""


class WatchRecorder:
    """The state that all `RecordedWatch`es share, which bounds their memory and their concurrent lists."""

    def __init__(self, store: CacheStore, object_store: ObjectStore, recorder: ReplyRecorder, link: Link) -> None:
        self.store, self.object_store, self.recorder, self.link = store, object_store, recorder, link
        self.tasks = TaskOwner()
        self.backlog = Backlog()
        """The budget for the unstored events of watches that are blocked on a slow client."""
        self.others_backlog = Backlog(_OTHERS_BACKLOG)
        """The budget for the unstored events of all watches but the node's, whether blocked or not.

        A socket buffers megabytes before it shows that its client is not reading.
        """
        self.nodes_lists, self.others_lists = asyncio.Semaphore(_NODES_LISTS_AT_ONCE), asyncio.Semaphore()
        """Limits on concurrent lists. Each list is held whole in memory for a moment, so other callers take turns."""


@dataclass(frozen=True, slots=True)
class _Event:
    """One watch event as a change to the stored list. A bookmark has only a resourceVersion."""

    version: int
    change: dict[str, StoredObject | None]


class InitialEvents(NamedTuple):
    """The objects of a watch's first events, where the hub has made those from a list."""

    layout: forms.Layout
    version: int
    objects: list[forms.Described]


FindInitialEvents = Callable[[], Awaitable[InitialEvents | None]]


class RecordedWatch:
    """Applies one proxied watch's events to its stored list.

    If that list is missing, or older than the watch's start, the hub lists as the caller. A client lists once and then
    watches for months, so nothing else would ever refill a cache that was lost.
    """

    def __init__(
        self,
        watches: WatchRecorder,
        read: CacheRequest,
        form: forms.Form,
        ask: Ask,
        find_known: FindInitialEvents | None = None,
    ) -> None:
        self._watches, self._read, self._form, self._ask = watches, read, form, ask
        self._key = read.list_key(form)
        self._lost = watches.store.lost(self._key)
        options = read.options
        self._from = None if options.initial_events else options.version or None
        """The resourceVersion after which every event is in `_waiting` or still to come. None while that is unknown."""
        self._waiting: list[_Event] = []
        self._waiting_size = self._received = 0
        marked = options.initial_events and options.bookmarks and read.info.flag("sendInitialEvents")
        self._initial: dict[str, StoredObject] | None = {} if marked and not form.is_table else None
        """The initial events of a streaming list, collected until the bookmark that ends them."""
        self._deadline = now() + watch_seconds(options)
        self._streams_state = self._initial is not None
        """Whether the client has yet to get the bookmark that ends its initial events."""
        self._find_known = find_known
        self._known: InitialEvents | None = None
        """The initial events if they need not be collected, until `_known_left` more of them have passed."""
        self._known_left = 0
        self._following = self._overflowed = self._listing = self._stalled = False
        self._resumed = Signal()

    def __enter__(self) -> Self:
        self._following = True
        self._watches.store.watched[self._key] += 1
        self._filling = self._watches.tasks.spawn(self._fill_when_needed())
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def _stop(self) -> None:
        store = self._watches.store
        if self._following:
            self._following = False
            self._filling.cancel()
            self._forget_events()
            store.watched[self._key] -= 1
            if not store.watched[self._key]:
                del store.watched[self._key]
            if collection := store.collections.get(self._key):
                store.touch(collection)

    async def tap(self, chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        """Records the events as they pass. It yields only whole events, so the watch can outlast a link failure."""
        framer, backlog = Framer(self._form.encoding), self._watches.backlog
        try:
            await self._learn_known()
            async for chunk in chunks:
                self._received += len(chunk)
                if whole := self._take_frames(framer.feed(chunk)):
                    del chunk
                    # Other tasks see this state only if writing to the client has to wait.
                    self._stalled = True
                    backlog.hold(self._forget_events, self._waiting_size)
                    if self._read.owner != NODE:
                        self._watches.others_backlog.hold(self._forget_events, self._waiting_size)
                    yield whole
                    backlog.release(self._forget_events)
                    self._stalled, whole = False, b""
                    self._resumed.notify()
        except LinkError:
            if self._streams_state or (self._read.options.initial_events and self._from is None):
                raise  # the client may have only a part of the state
            self._filling.cancel()
            await self._watches.link.until_confirmed(self._deadline - now())

    def _take_frames(self, frames: list[bytes]) -> bytes:
        """Records the events, and returns them framed again for the client."""
        for frame in frames:
            self._take(frame)
        return b"".join(framed(frame, self._form.encoding) for frame in frames)

    def _forget_events(self) -> None:
        """Frees the events that have not reached the store. The hub lists instead, once the client is reading."""
        self._watches.backlog.release(self._forget_events)
        self._watches.others_backlog.release(self._forget_events)
        self._initial, self._from, self._overflowed = None, None, True
        self._waiting, self._waiting_size = [], 0
        self._lost.notify()

    def _take(self, frame: bytes) -> None:
        try:
            if self._known_left:
                self._known_left -= 1
                self._take_known()
            elif self._following:
                self._take_event(*split_event(frame, self._form.encoding))
        except (WireError, ApiError) as error:
            log.debug("a watch is no longer followed", resource=self._read.resource, error=str(error))
            self._stop()

    async def _learn_known(self) -> None:
        if self._find_known and (known := await self._find_known()):
            self._initial, self._known, self._known_left = None, known, len(known.objects)
        self._find_known = None
        self._take_known()
        self._lost.notify()

    def _take_known(self) -> None:
        """Stores the known initial events once they have all passed. A client that does not read costs no disk."""
        if (known := self._known) and not self._known_left:
            items = {
                each.entry.key: StoredObject(each.entry.version, each.uid, each.entry.raw) for each in known.objects
            }
            if sum(len(item.body) for item in items.values()) > self._watches.recorder.largest:
                self._watches.store.refuse(self._key)
            else:
                self._watches.object_store.take_list(self._key, known.layout, known.version, items)
            self._known, self._from = None, known.version
            self._lost.notify()

    def _take_event(self, event_type: str, body: bytes) -> None:
        contents = forms.split_object(body, self._form.encoding, self._read.info)
        if contents.form != self._form:
            raise WireError("its events are not in the form that was asked for")
        if event_type == "BOOKMARK" and contents.version:  # a Table's bookmark has no usable row
            self._queue(_Event(parse_version(contents.version), {}), 0)
            return
        if len(contents.items) != 1:
            raise WireError("an event has no object of its own")
        found = forms.describe(self._form, contents.items[0])
        entry = found.entry
        item = StoredObject(entry.version, found.uid, entry.raw)
        if event_type == "BOOKMARK" and found.ends_initial_events:
            self._streams_state = False
        if self._initial is None:
            change = {} if event_type == "BOOKMARK" else {entry.key: None if event_type == "DELETED" else item}
            self._queue(_Event(entry.version, change), len(body))
        elif event_type == "ADDED":
            self._initial[entry.key] = item
            self._waiting_size += len(body)
            if self._waiting_size > self._watches.recorder.largest:
                self._watches.store.refuse(self._key)
                raise WireError("its state is too large")
        elif found.ends_initial_events:
            self._watches.object_store.take_list(self._key, contents.layout, entry.version, self._initial)
            self._initial, self._from, self._waiting_size = None, entry.version, 0
            self._lost.notify()
        elif event_type != "BOOKMARK":
            raise WireError("an event came before the end of its state")

    def _queue(self, event: _Event, size: int) -> None:
        if self._from is None and not self._listing:
            return  # the list that is still to be asked for will be newer
        self._waiting.append(event)
        self._waiting_size += size
        if not self._catch_up() and (self._waiting_size > limits.HISTORY or self._key in self._watches.store.refused):
            self._forget_events()

    def _catch_up(self) -> bool:
        """Applies the waiting events to the stored list. Returns False if that list is missing or too old for them."""
        collection = self._watches.store.collections.get(self._key)
        if collection is None or self._from is None or collection.version < self._from:
            return False
        for event in self._waiting:
            if event.version > collection.version:
                self._watches.object_store.take_event(collection, event.version, event.change)
            self._from = max(self._from, event.version)
        self._waiting, self._waiting_size = [], 0
        self._watches.others_backlog.release(self._forget_events)
        return True

    def _needs_list(self) -> bool:
        has_begun = self._initial is None and not (self._known or self._find_known)
        return has_begun and self._key not in self._watches.store.refused and not self._catch_up()

    async def _fill_when_needed(self) -> None:
        backoff, watches = Backoff(_BEFORE_LISTING, 600), self._watches
        turn = watches.nodes_lists if self._read.owner == NODE else watches.others_lists
        while True:
            await self._lost.until(self._needs_list)
            await self._pause(backoff.delay())
            await self._watches.recorder.settled()
            try:
                async with turn:
                    if self._needs_list() and not self._stalled and await self._fill() > _SAVED_AT_ONCE:
                        await asyncio.shield(watches.tasks.spawn(watches.store.save()))  # which frees its memory
            except PEER_ERRORS as error:
                log.debug("a watched list is not kept for use offline", resource=self._read.resource, error=str(error))
                if isinstance(error, WireError):
                    self._watches.store.refuse(self._key)
                elif isinstance(error, ApiError) and error.code in (401, 403, 404, 405):
                    return
            finally:
                self._listing = False

    async def _pause(self, seconds: float) -> None:
        """Sleeps for `seconds`, and then for as long as the client is not reading.

        It also waits out a burst of initial events, which has yet to show whether the client is reading.
        """
        while True:
            before = self._received
            await asyncio.sleep(seconds)
            await self._resumed.until(lambda: not self._stalled)
            may_be_initial = self._read.options.initial_events and self._received < self._watches.recorder.largest
            if not may_be_initial or self._received - before < _BURST:
                return
            seconds = _BEFORE_LISTING

    async def _fill(self) -> int:
        """Lists as the watch's caller, and stores the result. Returns the size of the stored list in bytes."""
        read, self._overflowed, self._listing = self._read, False, True
        query = {name: value for name, value in read.info.query.items() if name.endswith(("Selector", "includeObject"))}
        query |= dict(read.options.unknown)
        if read.info.name:  # a watch by the old path
            query["fieldSelector"] = f"metadata.name={read.info.name}"
        scope = f"/namespaces/{quote(read.info.namespace, safe='')}" if read.info.namespace else ""
        resource = read.info.resource
        assert resource
        # With no resourceVersion, the list is at least as new as every event that the watch has delivered so far.
        target = f"{resource.discovery_path}{scope}/{resource.name}?{urlencode(query)}".removesuffix("?")
        with await self._ask(target, self._form.list_accept) as reply:
            contents = forms.split_list(await reply.read(self._watches.recorder.largest), reply.encoding, read.info)
        if contents.form != self._form or contents.continuation:
            raise WireError("its list is not in the form of its events")
        items, version = await items_of(contents), parse_version(contents.version)
        if self._overflowed or not self._needs_list():
            return 0
        self._watches.object_store.take_list(self._key, contents.layout, version, items)
        self._from = self._from or version
        if not self._catch_up():
            self._stop()  # the watch is from before a restore, and waits for a version that may never come
        return sum(len(item.body) for item in items.values())
