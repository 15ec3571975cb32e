"""Serving a get, list or watch over HTTP from a mirror. The hub and the coordinator share it."""

from __future__ import annotations

import asyncio
import random
import zlib
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import aclosing

from aiohttp import web
from multidict import CIMultiDict

from kubewire import limits
from kubewire.encoding import Pieces, encode_bookmark, encode_event, encode_list, encode_object, encode_status
from kubewire.entries import Entry, Shape, item_bytes, restamped
from kubewire.errors import ApiError, earlier_epoch, expired
from kubewire.lens import Lens
from kubewire.mirror import Mirror
from kubewire.negotiation import Encoding, accepts_gzip
from kubewire.options import ReadOptions
from kubewire.queries import Query
from kubewire.server import abort
from kubewire.tasks import Pacer, Signal, now

_BATCH = 128 * limits.KIB
_GZIP_ABOVE = 128 * limits.KIB
_DEFAULT_WATCH_SECONDS = (1800, 3600)
_LAST_BOOKMARK_LEAD = 2.0
_UNREAD_GRACE = 10.0
_LIST_SECONDS = 60.0


def watch_seconds(options: ReadOptions) -> float:
    return options.timeout or random.uniform(*_DEFAULT_WATCH_SECONDS)


class ServedMirror:
    """A mirror, and the means for its readers to wait on it."""

    def __init__(self, bookmark_interval: float = 60.0) -> None:
        self.changed = Signal()
        self.mirror = Mirror(self.changed.notify)
        self.lens = Lens(self.mirror, self.changed.notify)
        self.bookmark_interval = bookmark_interval
        self.closed = False
        self.watchers = 0
        self.bytes_served = 0

    def close(self) -> None:
        """Ends every watch cleanly, so that its client resumes it."""
        self.closed = True
        self.changed.notify()

    async def serve(self, request: web.BaseRequest, query: Query, warnings: Iterable[str] = ()) -> web.StreamResponse:
        """The mirror must have been filled. Raises an ApiError for a query that it cannot answer."""
        mirror, shape = self.mirror, self.mirror.shape
        assert shape
        if error := query.unsupported(shape.type) or query.out_of_reach(mirror):
            raise error
        encoding = query.choice(shape).encoding
        if encoding is None:
            offer = " or ".join(dict.fromkeys([Encoding.JSON.value, shape.encoding.value]))
            raise ApiError(406, "NotAcceptable", f"only {offer} can be served from here")
        headers = CIMultiDict({"Content-Type": encoding.value, "Cache-Control": "no-cache, private"})
        headers.extend(("Warning", warning) for warning in (*shape.warnings, *warnings))
        reply = web.StreamResponse(headers=headers)

        if query.request.verb == "watch":
            reply.headers["Content-Type"] = encoding.watch_content_type
            watch = _Watch(self, shape, query, encoding)
            self.watchers += 1
            try:
                return await self._send(request, reply, watch.batches(), watch.deadline - now() + _UNREAD_GRACE)
            finally:
                self.watchers -= 1

        if query.request.verb == "get":
            body = encode_object(shape, self.lens.show(query.get(mirror)), encoding)
            body += [b"\n"] if encoding is Encoding.JSON else []
        else:
            page = query.page(mirror)
            items = await _items(shape, self.lens.show_all(page.entries), encoding)
            body = encode_list(shape, page.metadata, items, encoding)
        size = sum(map(len, body))
        compress = size > _GZIP_ABOVE and accepts_gzip(request.headers.get("Accept-Encoding", ""))
        if compress:
            reply.headers.update({"Content-Encoding": "gzip", "Vary": "Accept-Encoding"})
        else:
            reply.content_length = size
        return await self._send(request, reply, _body_batches(body, compress), _LIST_SECONDS)

    async def _send(
        self, request: web.BaseRequest, reply: web.StreamResponse, batches: AsyncIterator[bytes], timeout: float
    ) -> web.StreamResponse:
        try:
            async with asyncio.timeout(timeout), aclosing(batches):  # type: ignore[type-var]
                await reply.prepare(request)
                async for batch in batches:
                    self.bytes_served += len(batch)
                    await reply.write(batch)
        except TimeoutError:
            abort(request)  # the client has stopped reading
        return reply


async def _items(shape: Shape, entries: list[Entry], encoding: Encoding) -> list[bytes]:
    if encoding is shape.encoding:
        return [entry.raw for entry in entries]
    items, pacer = [], Pacer()
    for entry in entries:
        items.append(item_bytes(shape, entry, encoding))
        await pacer.breathe()
    return items


def _batched(pieces: Iterable[bytes | memoryview]) -> Iterator[bytes]:
    batch: Pieces = []
    size = 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece)
        if size >= _BATCH:
            yield b"".join(batch)
            batch, size = [], 0
    if batch:
        yield b"".join(batch)


async def _body_batches(body: Pieces, compress: bool) -> AsyncIterator[bytes]:
    compressor = zlib.compressobj(1, wbits=31) if compress else None
    pacer = Pacer()
    for batch in _batched(body):
        yield compressor.compress(batch) if compressor else batch
        await pacer.breathe()
    if compressor:
        yield compressor.flush()


class _Watch:
    """One watcher. Its start is fixed when it is made, before anything can change the mirror."""

    def __init__(self, served: ServedMirror, shape: Shape, query: Query, encoding: Encoding) -> None:
        mirror, options = served.mirror, query.options
        self._served, self._shape, self._query, self._encoding = served, shape, query, encoding
        self._epoch = mirror.epochs_begun
        self._initial = served.lens.show_all(query.page(mirror).entries) if options.initial_events else []
        self._cursor = mirror.version if options.initial_events else options.version or mirror.version
        self._too_old = self._cursor < mirror.floor
        # The latest version that the client would resume from; a bookmark is worth sending only past it.
        self._told = 0 if options.initial_events else self._cursor
        self._start = self._told
        self._lens_serial = served.lens.serial
        self._to_repeat = set() if options.initial_events else served.lens.unsure_at(self._cursor)
        self.deadline = now() + watch_seconds(options)

    async def batches(self) -> AsyncIterator[bytes]:
        served, mirror, options = self._served, self._served.mirror, self._query.options
        pacer = Pacer()
        for batch in _batched(piece for entry in self._initial for piece in self._frame("ADDED", entry)):
            yield batch
            await pacer.breathe()
        self._initial = []
        if options.initial_events and options.bookmarks:
            yield self._bookmark(ends_initial_events=True)

        last_bookmark = self.deadline - _LAST_BOOKMARK_LEAD
        next_bookmark = now() + served.bookmark_interval
        while not served.closed and now() < self.deadline:
            if error := self._expiry():
                yield b"".join(encode_event("ERROR", encode_status(error, self._encoding), self._encoding))
                return
            if self._cursor < mirror.floor:
                return  # too slow: closing is the only way not to skip an event
            if self._cursor < mirror.version:
                if batch := self._next_events():
                    yield batch
                await pacer.breathe()
            elif self._cursor == mirror.version and (self._to_repeat or self._lens_serial < served.lens.serial):
                if batch := self._lens_events():
                    yield batch
            elif not options.bookmarks:
                await served.changed.wait(self.deadline - now())
            elif now() >= min(next_bookmark, last_bookmark):
                if self._cursor > (self._start if now() >= last_bookmark else self._told):
                    yield self._bookmark()
                next_bookmark = now() + served.bookmark_interval
                last_bookmark = self.deadline if now() >= last_bookmark else last_bookmark
            else:
                await served.changed.wait(min(next_bookmark, last_bookmark) - now())

    def _expiry(self) -> ApiError | None:
        mirror = self._served.mirror
        if mirror.epochs_begun != self._epoch or mirror.is_of_earlier_epoch(self._cursor):
            return earlier_epoch()
        if self._too_old or self._cursor < mirror.listed_at:
            return expired(f"too old resource version: {self._cursor} ({mirror.floor})")
        if mirror.shape and (mirror.shape.type, mirror.shape.encoding) != (self._shape.type, self._shape.encoding):
            return expired("the resource's definition or encoding has changed")
        return None

    def _next_events(self) -> bytes:
        mirror = self._served.mirror
        events = mirror.events_after(self._cursor, _BATCH)
        self._cursor = events[-1].entry.version if events else mirror.version
        pieces: Pieces = []
        for event in events:
            if seen := self._query.view(self._shape, event):
                pieces += self._frame(seen[0], self._served.lens.show(seen[1]))
                self._told = event.entry.version
        return b"".join(pieces)

    def _lens_events(self) -> bytes:
        """Under the mirror's version and never the object's own, since the client resumes from its last event."""
        mirror, lens = self._served.mirror, self._served.lens
        keys = self._to_repeat | lens.changed_since(self._lens_serial)
        self._to_repeat, self._lens_serial = set(), lens.serial
        pieces: Pieces = []
        for entry in filter(None, map(mirror.get, sorted(keys))):
            if self._query.matches(entry):
                pieces += self._frame("MODIFIED", restamped(self._shape, lens.show(entry), mirror.version))
                self._told = mirror.version
        return b"".join(pieces)

    def _frame(self, event_type: str, entry: Entry) -> Pieces:
        return encode_event(event_type, encode_object(self._shape, entry, self._encoding), self._encoding)

    def _bookmark(self, *, ends_initial_events: bool = False) -> bytes:
        self._told = self._cursor
        body = encode_bookmark(self._shape, self._cursor, self._encoding, ends_initial_events=ends_initial_events)
        return b"".join(encode_event("BOOKMARK", body, self._encoding))
