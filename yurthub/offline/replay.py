"""Answering a get, list or watch from the store while the cloud cannot be reached."""

from __future__ import annotations

import dataclasses
from collections.abc import AsyncIterator

import msgspec
from multidict import CIMultiDict

from kubewire.encoding import Pieces, encode_bookmark, encode_event
from kubewire.errors import not_found
from kubewire.mirror import Mirror
from kubewire.negotiation import Encoding
from kubewire.queries import Page, Query
from kubewire.tasks import Pacer
from kubewire.watching import watch_seconds
from yurthub.forward import Answer, one_chunk
from yurthub.link import Link
from yurthub.offline import forms
from yurthub.offline.forms import Form, Layout
from yurthub.offline.holdings import Holdings, Read
from yurthub.offline.recording import Document
from yurthub.offline.store import Store
from yurthub.offline.tables import Collection

_WARNING = '299 - "the cloud cannot be reached, so this answer from the node\'s cache may be out of date"'


def _headers(content_type: str) -> CIMultiDict[str]:
    return CIMultiDict({"Content-Type": content_type, "Cache-Control": "no-cache, private", "Warning": _WARNING})


def whole(body: bytes, content_type: str, status: int = 200) -> Answer:
    headers = _headers(content_type)
    headers["Content-Length"] = str(len(body))
    return Answer(status, headers, one_chunk(body))


def _reply(body: Pieces, encoding: Encoding) -> Answer:
    joined = b"".join(body)
    return whole(joined + (b"\n" if encoding is Encoding.JSON and not joined.endswith(b"\n") else b""), encoding.value)


class Replay:
    def __init__(self, store: Store, holdings: Holdings, link: Link) -> None:
        self._store, self._holdings, self._link = store, holdings, link

    async def answer(self, read: Read) -> Answer | None:
        """None for what was never seen. Raises the 404 of an object that is known not to exist."""
        api = read.api
        if document := self._store.collections.get(read.document_key()):
            return await self._document(document)
        collection = self._holdings.find(read) if api.resource and not api.subresource else None
        if collection is None or not _reaches(read, collection.version):
            return None
        self._store.touch(collection)
        if api.verb == "get":
            return await self._object(read, collection)
        form, layout = Form.parse(collection.key.form), msgspec.json.decode(collection.about, type=Layout)
        if api.verb == "watch":
            return await self._watch(read, collection, form, layout)
        page = await self._page(read, collection, form, layout)
        return _reply(forms.join_list(form, layout, page.metadata, page.entries), form.encoding) if page else None

    async def _document(self, collection: Collection) -> Answer | None:
        self._store.touch(collection)
        about, bodies = msgspec.json.decode(collection.about, type=Document), await self._store.read(collection)
        return whole(bodies[""], about.content_type) if bodies else None

    async def _object(self, read: Read, collection: Collection) -> Answer | None:
        assert read.api.resource
        if read.object_name not in collection.held:
            raise not_found(read.api.resource.group, read.api.resource.name, read.api.name)
        form, layout = Form.parse(collection.key.form), msgspec.json.decode(collection.about, type=Layout)
        bodies = await self._store.read(collection, [read.object_name])
        if bodies is None:
            return None
        return _reply(
            forms.join_object(form, layout, forms.describe(form, bodies[read.object_name]).entry), form.encoding
        )

    async def _page(self, read: Read, collection: Collection, form: Form, layout: Layout) -> Page | None:
        version, bodies = collection.version, await self._store.read(collection)
        if bodies is None:
            return None
        entries, pacer, mirror = [], Pacer(), Mirror()
        for body in bodies.values():
            entries.append(forms.describe(form, body).entry)
            await pacer.breathe()
        mirror.replace(layout.shape(form, namespaced=any(each.namespace for each in entries)), "", version, entries)
        # The apiserver has applied the selectors that only it could.
        fields = tuple(each for each in read.options.fields if each.field in ("metadata.name", "metadata.namespace"))
        page = Query(read.api, dataclasses.replace(read.options, fields=fields), read.accept).page(mirror)
        if read.selectors:
            page.metadata.pop("remainingItemCount", None)
        return page

    async def _watch(self, read: Read, collection: Collection, form: Form, layout: Layout) -> Answer | None:
        """It is quiet until the link is back. Then it ends, and the client resumes from the cloud with no gap."""
        options, encoding = read.options, form.encoding
        events: Pieces = []
        if options.initial_events:
            marked = options.bookmarks and read.api.flag("sendInitialEvents")
            page = None if marked and form.is_table else await self._page(read, collection, form, layout)
            if page is None:
                return None
            for entry in page.entries:
                events += encode_event("ADDED", forms.join_object(form, layout, entry), encoding)
            if marked:
                shape, version = layout.shape(form, namespaced=True), int(page.metadata["resourceVersion"])
                bookmark = encode_bookmark(shape, version, encoding, ends_initial_events=True)
                events += encode_event("BOOKMARK", bookmark, encoding)
        return Answer(200, _headers(encoding.watch_content_type), self._quietly(events, watch_seconds(options)))

    async def _quietly(self, events: Pieces, seconds: float) -> AsyncIterator[bytes]:
        if events:
            yield b"".join(events)
            events.clear()
        await self._link.until_confirmed(seconds)


def _reaches(read: Read, version: int) -> bool:
    """A client that has seen more than we hold keeps what it has. After a 504 it would take our older state."""
    options = read.options
    if not options.version or (read.api.verb == "watch" and not options.initial_events):
        return True
    return options.version == version if options.exact else options.version <= version
