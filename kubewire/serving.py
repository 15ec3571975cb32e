"""Serving a get, list or watch over HTTP from a mirror. The hub and the coordinator share it."""

from __future__ import annotations

import asyncio
import zlib
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import aclosing

from aiohttp import web
from multidict import CIMultiDict

from kubewire import limits
from kubewire.encoding import Pieces, encode_list, encode_object
from kubewire.entries import Entry, Shape, item_bytes
from kubewire.errors import ApiError, not_found
from kubewire.lens import Lens, View
from kubewire.mirror import Mirror
from kubewire.negotiation import Encoding, accepts_gzip
from kubewire.queries import Query
from kubewire.server import abort
from kubewire.tasks import Pacer, Signal, now
from kubewire.watching import Watch, batched

_GZIP_ABOVE = 128 * limits.KIB
_UNREAD_GRACE = 10.0
_LIST_SECONDS = 60.0


class ServedMirror:
    """A mirror, and the means for its readers to wait on it."""

    def __init__(self, bookmark_interval: float = 60.0) -> None:
        self.changed = Signal()
        self.mirror = Mirror(self.changed.notify)
        self.lens = Lens(self.mirror, self.changed.notify)
        self.view = View(self.lens)
        """For the readers that have no other."""
        self.is_live: Callable[[], bool] = lambda: False
        self.bookmark_interval = bookmark_interval
        self.closed = False
        self.watchers = 0
        self.bytes_served = 0

    def close(self) -> None:
        """Ends every watch cleanly, so that its client resumes it."""
        self.closed = True
        self.changed.notify()

    async def serve(
        self,
        request: web.BaseRequest,
        query: Query,
        warnings: Iterable[str] = (),
        view: Callable[[], View] | None = None,
    ) -> web.StreamResponse:
        """The mirror must have been filled. Raises an ApiError for a query that it cannot answer."""
        mirror, shape, view = self.mirror, self.mirror.shape, view or (lambda: self.view)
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
            watch = Watch(self, shape, query, encoding, view)
            self.watchers += 1
            try:
                return await self._send(request, reply, watch.batches(), watch.deadline - now() + _UNREAD_GRACE)
            finally:
                self.watchers -= 1

        if query.request.verb == "get":
            if (entry := view().show(query.get(mirror))) is None:
                raise not_found(shape.type.resource.group, shape.type.resource.name, query.request.name)
            body = encode_object(shape, entry, encoding)
            body += [b"\n"] if encoding is Encoding.JSON else []
        else:
            page = query.page(mirror)
            if view().may_hide:
                page.metadata.pop("remainingItemCount", None)
            items = await _items(shape, view().show_all(page.entries), encoding)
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


async def _body_batches(body: Pieces, compress: bool) -> AsyncIterator[bytes]:
    compressor = zlib.compressobj(1, wbits=31) if compress else None
    pacer = Pacer()
    for batch in batched(body):
        yield compressor.compress(batch) if compressor else batch
        await pacer.breathe()
    if compressor:
        yield compressor.flush()
