"""Serving a get, list or watch over HTTP from a mirror. The hub and the coordinator share it."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import aclosing

from multidict import CIMultiDict

from kubewire import limits
from kubewire.api.negotiation import Encoding, accepts_gzip
from kubewire.codec.encoding import encode_object
from kubewire.errors import ApiError, not_found
from kubewire.mirror import Mirror
from kubewire.runtime.tasks import Signal, now, paced
from kubewire.server import web
from kubewire.server.listener import DELIVERY, DirectWriter, abort, write_in_pieces
from kubewire.watchcache.cache_watcher import CacheWatcher
from kubewire.watchcache.fanout import Fanout
from kubewire.watchcache.lists import ListBody, ListCache
from kubewire.watchcache.query import Query
from kubewire.watchcache.views import SharedTransform, TransformedView

_GZIP_ABOVE = 128 * limits.KIB
_UNREAD_GRACE = 10.0
_LIST_SECONDS = 60.0


class Cacher:
    """Owns one mirror and serves gets, lists and watches from it, like the apiserver's `Cacher`.

    It does not fill the mirror: its owner does.
    """

    def __init__(
        self, bookmark_interval: float = 60.0, *, local_readers: bool = False, history_limit: int = limits.HISTORY
    ) -> None:
        """With `local_readers`, lists are not compressed: on one machine that takes longer than sending them."""
        self.fanout = Fanout()
        self.changed = Signal(on_notify=self.fanout.notify)
        self.mirror = Mirror(self._mirror_changed, history_limit)
        self._lists, self._local_readers = ListCache(self.mirror), local_readers
        self.transform = SharedTransform(self.mirror, self.changed.notify)
        self.view = TransformedView(self.transform)
        """The default view, for readers that are given no other."""
        self.is_live: Callable[[], bool] = lambda: False
        self.bookmark_interval = bookmark_interval
        self.closed = False
        self.watchers = 0
        self.bytes_served = 0

    def _mirror_changed(self) -> None:
        self._lists.forget()
        self.changed.notify()

    def close(self) -> None:
        """Ends every watch cleanly, so that its client resumes it."""
        self.closed = True
        self.changed.notify()

    async def serve(
        self,
        request: web.BaseRequest,
        query: Query,
        warnings: Iterable[str] = (),
        view: Callable[[], TransformedView] | None = None,
    ) -> web.StreamResponse:
        """Answers a get, list or watch. The mirror must have been filled. Raises an ApiError if it cannot answer."""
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
            watch = CacheWatcher(
                self, shape, query, encoding, view, None if DELIVERY in request else DirectWriter(request)
            )
            self.watchers += 1
            try:
                return await self._send(request, reply, watch.batches(), watch.deadline - now() + _UNREAD_GRACE)
            finally:
                self.watchers -= 1

        if query.request.verb == "get":
            if (entry := view().show(query.get(mirror))) is None:
                raise not_found(shape.type.resource.group, shape.type.resource.name, query.request.name)
            body = ListBody(encode_object(shape, entry, encoding) + ([b"\n"] if encoding is Encoding.JSON else []))
        else:
            body = await self._lists.body(shape, query, view(), encoding)
        takes_gzip = DELIVERY not in request and accepts_gzip(request.headers.get("Accept-Encoding", ""))
        if body.size > _GZIP_ABOVE and takes_gzip:
            reply.headers.update({"Content-Encoding": "gzip", "Vary": "Accept-Encoding"})
            batches = body.stored() if self._local_readers else body.deflated()
        else:
            reply.content_length, batches = body.size, body.plain()
        return await self._send(request, reply, paced(batches), _LIST_SECONDS)

    async def _send(
        self, request: web.BaseRequest, reply: web.StreamResponse, batches: AsyncIterator[bytes], timeout: float
    ) -> web.StreamResponse:
        try:
            async with asyncio.timeout(timeout), aclosing(batches):  # type: ignore[type-var]
                if DELIVERY in request:
                    return await request[DELIVERY](200, reply.headers, self._counted(batches))
                await reply.prepare(request)
                async for batch in batches:
                    self.bytes_served += len(batch)
                    await (reply.write(batch) if self._local_readers else write_in_pieces(request, reply, batch))
        except TimeoutError:
            abort(request)  # the client has stopped reading
        return reply

    async def _counted(self, batches: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        async for batch in batches:
            self.bytes_served += len(batch)
            yield batch
