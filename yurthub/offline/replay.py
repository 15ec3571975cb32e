"""Answering a get, list or watch from the store while the cloud cannot be reached."""

from __future__ import annotations

import asyncio
import dataclasses
from collections.abc import AsyncIterator, Iterator
from weakref import WeakValueDictionary

import msgspec
from multidict import CIMultiDict

from kubewire.encoding import Pieces, encode_bookmark, encode_event
from kubewire.errors import expired, not_found
from kubewire.mirror import Mirror
from kubewire.negotiation import Encoding
from kubewire.queries import Page, Query
from kubewire.tasks import Pacer, SingleFlight
from kubewire.watching import batched, watch_seconds
from yurthub.forward import Answer
from yurthub.link import Link
from yurthub.offline import forms
from yurthub.offline.forms import Form, Layout
from yurthub.offline.holdings import Holdings, Read
from yurthub.offline.keys import Key
from yurthub.offline.recording import Document
from yurthub.offline.store import Store
from yurthub.offline.tables import Collection

_WARNING = '299 - "the cloud cannot be reached, so this answer from the node\'s cache may be out of date"'


def _headers(content_type: str) -> CIMultiDict[str]:
    return CIMultiDict({"Content-Type": content_type, "Cache-Control": "no-cache, private", "Warning": _WARNING})


def whole(body: Pieces, content_type: str, status: int = 200, source: object = None) -> Answer:
    """`source` is kept alive while the body is sent."""

    async def chunks(_source: object) -> AsyncIterator[bytes]:
        pacer = Pacer()
        for batch in batched(body):
            yield batch
            await pacer.breathe()

    headers = _headers(content_type)
    headers["Content-Length"] = str(sum(map(len, body)))
    return Answer(status, headers, chunks(source))


def _reply(body: Pieces, encoding: Encoding, source: object = None) -> Answer:
    ending: Pieces = [b"\n"] if encoding is Encoding.JSON and body[-1][-1:] != b"\n" else []
    return whole(body + ending, encoding.value, source=source)


class Replay:
    def __init__(self, store: Store, holdings: Holdings, link: Link) -> None:
        self._store, self._holdings, self._link = store, holdings, link
        self._loaded: WeakValueDictionary[tuple[Key, int], Mirror] = WeakValueDictionary()
        """So that clients which read one list at the same time hold it in memory once."""
        self._loading: SingleFlight[Mirror | None] = SingleFlight()

    async def close(self) -> None:
        await self._loading.close()

    async def answer(self, read: Read) -> Answer | None:
        """None for what was never seen. Raises the 404 of an object that is known not to exist."""
        api = read.api
        if document := self._store.collections.get(read.document_key()):
            return await self._document(document)
        collection = self._holdings.find(read) if api.resource and not api.subresource else None
        if collection is None:
            return None
        if not _reaches(read, collection.version):
            if read.options.continuation:
                raise expired("the list that this token continues is not in the node's cache")
            return None
        self._store.touch(collection)
        if api.verb == "get":
            return await self._object(read, collection)
        form, layout = Form.parse(collection.key.form), msgspec.json.decode(collection.about, type=Layout)
        if api.verb == "watch":
            return await self._watch(read, collection, form, layout)
        if (mirror := await self._mirror(collection, form, layout)) is None:
            return None
        page = _page(read, mirror)
        await asyncio.sleep(0)
        return _reply(forms.join_list(form, layout, page.metadata, page.entries), form.encoding, mirror)

    async def _document(self, collection: Collection) -> Answer | None:
        self._store.touch(collection)
        about, bodies = msgspec.json.decode(collection.about, type=Document), await self._store.read(collection)
        return whole([bodies[""]], about.content_type) if bodies else None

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

    async def _mirror(self, collection: Collection, form: Form, layout: Layout) -> Mirror | None:
        name = (collection.key, collection.version)
        if (mirror := self._loaded.get(name)) is not None:
            return mirror
        return await self._loading.join(name, lambda: self._load(collection, form, layout))

    async def _load(self, collection: Collection, form: Form, layout: Layout) -> Mirror | None:
        if self._store.collections.get(collection.key) is not collection:
            return None  # it has been dropped since it was found
        version, bodies = collection.version, await self._store.read(collection)
        if bodies is None:
            return None
        entries, pacer, mirror = [], Pacer(), Mirror()
        for body in bodies.values():
            entries.append(forms.describe(form, body).entry)
            await pacer.breathe()
        mirror.replace(layout.shape(form, namespaced=any(each.namespace for each in entries)), "", version, entries)
        self._loaded[collection.key, version] = mirror
        return mirror

    async def _watch(self, read: Read, collection: Collection, form: Form, layout: Layout) -> Answer | None:
        """It is quiet until the link is back. Then it ends, and the client resumes from the cloud with no gap."""
        options, encoding = read.options, form.encoding
        events: Iterator[bytes | memoryview] = iter(())
        if options.initial_events:
            marked = options.bookmarks and read.api.flag("sendInitialEvents")
            mirror = None if marked and form.is_table else await self._mirror(collection, form, layout)
            if mirror is None:
                return None
            events = _initial_events(form, layout, _page(read, mirror), marked=bool(marked))
        return Answer(200, _headers(encoding.watch_content_type), self._quietly(events, watch_seconds(options)))

    async def _quietly(self, events: Iterator[bytes | memoryview], seconds: float) -> AsyncIterator[bytes]:
        pacer = Pacer()
        for batch in batched(events):
            yield batch
            await pacer.breathe()
        await self._link.until_confirmed(seconds)


def _initial_events(form: Form, layout: Layout, page: Page, *, marked: bool) -> Iterator[bytes | memoryview]:
    for entry in page.entries:
        yield from encode_event("ADDED", forms.join_object(form, layout, entry), form.encoding)
    if marked:
        shape, version = layout.shape(form, namespaced=True), int(page.metadata["resourceVersion"])
        bookmark = encode_bookmark(shape, version, form.encoding, ends_initial_events=True)
        yield from encode_event("BOOKMARK", bookmark, form.encoding)


def _page(read: Read, mirror: Mirror) -> Page:
    # The apiserver has applied the selectors that only it could.
    fields = tuple(each for each in read.options.fields if each.field in ("metadata.name", "metadata.namespace"))
    page = Query(read.api, dataclasses.replace(read.options, fields=fields), read.accept).page(mirror)
    if read.selectors:
        page.metadata.pop("remainingItemCount", None)
    return page


def _reaches(read: Read, version: int) -> bool:
    """A client that has seen more than we hold keeps what it has. After a 504 it would take our older state."""
    options = read.options
    if not options.version or (read.api.verb == "watch" and not options.initial_events):
        return True
    return options.version == version if options.exact else options.version <= version
