"""Records the replies to gets and lists as they stream to their callers."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field

from kubewire.client.messages import Response
from kubewire.codec import forms
from kubewire.codec.framing import gunzip
from kubewire.codec.objects import parse_version
from kubewire.errors import WireError
from kubewire.limits import MIB
from kubewire.runtime.logs import log
from kubewire.runtime.tasks import Pacer, TaskOwner, now
from yurthub.diskcache.cache_request import CacheRequest
from yurthub.diskcache.documents import DocumentCache
from yurthub.diskcache.keys import NODE, Key
from yurthub.diskcache.object_store import ObjectStore
from yurthub.diskcache.store import CacheStore, StoredObject

LARGEST_REPLY = 64 * MIB
_PAGING_SECONDS = 300.0  # after that the apiserver has usually compacted the version away
_MOST_PAGED = 64


@dataclass(slots=True)
class _Pages:
    """A list whose last page has not come yet."""

    first: forms.Contents
    items: dict[str, StoredObject] = field(default_factory=dict)
    size: int = 0
    at: float = 0


async def items_of(contents: forms.Contents) -> dict[str, StoredObject]:
    items, pacer = {}, Pacer()
    await asyncio.sleep(0)  # splitting a large list is one long step, and so is storing it
    for body in contents.items:
        found = forms.describe(contents.form, body)
        items[found.entry.key] = StoredObject(found.entry.version, found.uid, body)
        await pacer.breathe()
    await asyncio.sleep(0)
    return items


class ReplyRecorder:
    """Copies a reply's body as it passes, joins the pages of a list, and stores the result in the background."""

    def __init__(self, store: CacheStore, object_store: ObjectStore, documents: DocumentCache, size_limit: int) -> None:
        self._store, self._object_store, self._documents = store, object_store, documents
        self.largest = min(LARGEST_REPLY, size_limit)
        self._paged: dict[tuple[Key, str], _Pages] = {}
        self._turn = asyncio.Lock()  # a list's pages must be taken in the order in which they came
        self._tasks = TaskOwner()
        self._in_flight = 0
        """The bytes of all replies that have not reached the store yet."""
        self.pending = 0
        """How many replies have reached their client but not yet the store."""

    async def close(self) -> None:
        await self.settled()
        await self._tasks.close()

    async def settled(self) -> None:
        """Waits until every reply that a client has had is in the store."""
        await asyncio.sleep(0)
        async with self._turn:
            pass

    def tap(
        self, read: CacheRequest, reply: Response, *, gzipped: bool
    ) -> Callable[[AsyncIterator[bytes]], AsyncIterator[bytes]]:
        async def passing(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
            kept: list[bytes] | None = []
            size = held = 0
            last = b""
            try:
                # Stay one chunk behind: a client that has the last chunk may disconnect, which cancels its request.
                async for chunk in chunks:
                    if last:
                        yield last
                    size, last = size + len(chunk), chunk
                    crowded = self._in_flight > LARGEST_REPLY and read.owner != NODE
                    if kept is None or size > self.largest or crowded:
                        kept, self._in_flight, held = None, self._in_flight - held, 0
                    else:
                        kept.append(chunk)
                        self._in_flight, held = self._in_flight + len(chunk), held + len(chunk)
                self.pending += 1
                self._tasks.spawn(self._take(read, reply, kept, gzipped, held))
                held = 0
                yield last
            finally:
                self._in_flight -= held

        return passing

    async def _take(
        self, read: CacheRequest, reply: Response, chunks: list[bytes] | None, gzipped: bool, held: int
    ) -> None:
        async with self._turn:
            try:
                body = await _joined(chunks, self.largest, gzipped) if chunks is not None else None
                if body is None:
                    self._too_large(read)
                elif not (
                    read.info.resource and not read.info.subresource and await self._take_apart(read, reply, body)
                ):
                    self._documents.take(read, reply.header("content-type"), body)
            except WireError as error:
                log.debug("a reply is not kept for use offline", resource=read.resource, error=str(error))
            finally:
                self._in_flight -= held
                self.pending -= 1

    async def _take_apart(self, read: CacheRequest, reply: Response, body: bytes) -> bool:
        """Splits a reply into objects and stores them. Returns False if it has no resourceVersions or is unreadable."""
        try:
            if read.info.verb == "list":
                await self._take_page(read, forms.split_list(body, reply.encoding, read.info), len(body))
            else:
                self._take_object(read, forms.split_object(body, reply.encoding, read.info))
        except WireError:
            return False
        return True

    def _take_object(self, read: CacheRequest, contents: forms.Contents) -> None:
        found = [forms.describe(contents.form, body) for body in contents.items]
        if [each.entry.key for each in found] != [read.object_name]:
            raise WireError("it is not the object that was asked for")
        item = StoredObject(found[0].entry.version, found[0].uid, found[0].entry.raw)
        self._object_store.take_object(read, contents.form, contents.layout, item)

    async def _take_page(self, read: CacheRequest, page: forms.Contents, size: int) -> None:
        key, version, token = read.list_key(page.form), parse_version(page.version), read.info.query.get("continue")
        pages = self._paged.pop((key, token), None) if token else _Pages(page)
        if pages is None or pages.first.version != page.version:
            return  # the first page was missed, or the pages are from different resourceVersions
        pages.items |= await items_of(page)
        pages.size, pages.at = pages.size + size, now()
        if pages.size > self.largest:
            self._store.refuse(key)
        elif page.continuation:
            self._paged[key, page.continuation] = pages
            self.forget_abandoned()
        else:
            self._object_store.take_list(key, pages.first.layout, version, pages.items)

    def forget_abandoned(self) -> None:
        while self._paged:
            name, oldest = next(iter(self._paged.items()))
            crowded = len(self._paged) > _MOST_PAGED or sum(each.size for each in self._paged.values()) > self.largest
            if not crowded and now() - oldest.at < _PAGING_SECONDS:
                return
            del self._paged[name]

    def _too_large(self, read: CacheRequest) -> None:
        """Drops the cached answer to a read whose reply is too large, so that no older copy stands in for it."""
        log.warning("the offline cache has no room for a reply", resource=read.resource, limit=self.largest)
        self._documents.forget(read)
        for form in read.forms if read.info.resource else ():
            self._store.refuse(read.list_key(form) if read.info.verb == "list" else read.object_key(form))


async def _joined(chunks: list[bytes], limit: int, gzipped: bool) -> bytes | None:
    """Joins the chunks, and decompresses them if `gzipped`. Returns None if the body is larger than `limit`."""
    if len(chunks) == 1 and not gzipped:
        return chunks[0] if len(chunks[0]) <= limit else None

    async def given() -> AsyncIterator[bytes]:
        for chunk in chunks:
            yield chunk

    pieces, size, pacer = [], 0, Pacer()
    async for piece in gunzip(given()) if gzipped else given():
        size += len(piece)
        if size > limit:
            return None
        pieces.append(piece)
        await pacer.breathe()
    body = b"".join(pieces)
    await pacer.breathe()
    return body
