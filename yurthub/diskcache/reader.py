"""Answers a get, list or watch from the store while the cloud cannot be reached.

The objects that a list or a watch selects are read a few at a time.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import msgspec
from multidict import CIMultiDict

from kubewire.api.negotiation import Encoding
from kubewire.api.paging import Continuation
from kubewire.api.selectors import required_value
from kubewire.codec import conversion, forms
from kubewire.codec.encoding import BATCH, Pieces, encode_bookmark, encode_event, grouped
from kubewire.codec.objects import CachedObject, key_of
from kubewire.errors import WireError, expired, not_found
from kubewire.limits import MIB
from kubewire.runtime.logs import log
from kubewire.runtime.tasks import Pacer, paced
from kubewire.watchcache.cache_watcher import batched, watch_seconds
from yurthub.diskcache import fields
from yurthub.diskcache.cache_request import CacheRequest
from yurthub.diskcache.documents import NOT_FOUND, DocumentCache, content_type_of
from yurthub.diskcache.keys import term
from yurthub.diskcache.object_index import Found
from yurthub.diskcache.object_store import ObjectStore
from yurthub.diskcache.store import CacheStore
from yurthub.diskcache.tables import Collection
from yurthub.request.replies import PendingReply
from yurthub.upstream.link import Link

_HELD_PER_LIST = MIB
_IN_METADATA = ("metadata.name", "metadata.namespace")


class SelectedObjects:
    """The objects of a stored list that one read selects, updated with its owner's newer writes and gets."""

    def __init__(self, store: CacheStore, read: CacheRequest, found: Found, newer: dict[str, Collection]) -> None:
        self._store, self._read, self._listed, self.form = store, read, found.collection, found.form
        layout = msgspec.json.decode(self._listed.about, type=forms.Layout)
        self._kind, self.layout = layout.kind, conversion.layout_as(layout, self.form)
        namespace, name = read.info.namespace, required_value(read.options.fields, "metadata.name")
        sources = dict.fromkeys(self._listed.held, self._listed) | newer
        self._members = {
            key: (source, source.held[key])
            for key, source in sources.items()
            if key in source.held
            and (not namespace or key.startswith(f"{namespace}/"))
            and name in (None, key.rpartition("/")[2])
        }
        self.keys = sorted(self._members)
        self.version = self._listed.version
        """The resourceVersion to report. It is the list's own, since other objects' later events are unknown."""
        if name and self.keys == [key_of(namespace, name)]:
            self.version = max(self.version, self._members[self.keys[0]][1].version)

    async def entries(self, keys: Sequence[str]) -> AsyncIterator[CachedObject]:
        """Yields the objects that match the selectors, in the reply's form.

        Raises WireError if one has changed meanwhile or cannot be read.
        """
        pacer = Pacer()
        for source, names in self._batches(keys):
            current = self._store.collections.get(source.key) is source
            unchanged = current and all(source.held.get(name) == self._members[name][1] for name in names)
            if not unchanged or (bodies := await self._store.read(source, names)) is None:
                raise WireError("an entry of the cache changed while it was being sent, or cannot be read")
            form = forms.Form.parse(source.key.form)
            for name in names:
                entry = forms.describe(form, bodies.pop(name)).entry
                if self._matches(entry, form, source):
                    raw = conversion.convert(entry.raw, form, self.form, self._kind)
                    yield entry if raw is entry.raw else forms.describe(self.form, raw).entry
            await pacer.breathe()

    def _batches(self, keys: Sequence[str]) -> Iterator[tuple[Collection, list[str]]]:
        batch, names, size = self._listed, list[str](), 0
        for key in keys:
            source, held = self._members[key]
            if names and (source is not batch or size >= BATCH):
                yield batch, names
                names, size = [], 0
            batch, size = source, size + held.size
            names.append(key)
        if names:
            yield batch, names

    def _matches(self, entry: CachedObject, form: forms.Form, source: Collection) -> bool:
        options, listed, values = self._read.options, self._listed, None
        for each in options.fields:
            if each.field in _IN_METADATA:
                value = entry.field(each.field)
            elif source is listed and term(each) in listed.key.selectors:
                continue  # the apiserver has applied it
            elif each.field in fields.paths(listed.key.resource, form):
                value = (values := values or fields.values(listed.key.resource, form, entry.raw))[each.field]
            elif entry.key in listed.held and term(each) in listed.key.selectors:
                continue  # only the apiserver can evaluate it, and it matched when listed
            else:
                return False
            if (value == each.value) != each.equal:
                return False
        if entry.key not in listed.held and any(each.startswith("selector ") for each in listed.key.selectors):
            return False
        return all(label.matches(entry.labels) for label in options.labels)


@dataclass(frozen=True, slots=True)
class _OnDisk:
    """A placeholder for a list item that is read from disk again when the client is ready for it."""

    key: str
    size: int

    def __len__(self) -> int:
        return self.size


def _headers(content_type: str, body: Pieces | None = None) -> CIMultiDict[str]:
    headers = CIMultiDict({"Cache-Control": "no-cache, private"})
    if content_type:
        headers["Content-Type"] = content_type
    if body is not None:
        headers["Content-Length"] = str(sum(map(len, body)))
    return headers


def whole(body: Pieces, content_type: str, status: int = 200) -> PendingReply:
    return PendingReply(status, _headers(content_type, body), paced(batched(body)))


def _ended(body: Pieces, encoding: Encoding) -> Pieces:
    return [*body, b"\n"] if encoding is Encoding.JSON and body[-1][-1:] != b"\n" else body


class CacheReader:
    """Builds the reply to a read from the cached lists, objects and documents."""

    def __init__(self, store: CacheStore, object_store: ObjectStore, documents: DocumentCache, link: Link) -> None:
        self._store, self._object_store, self._documents, self._link = store, object_store, documents, link

    async def answer(self, read: CacheRequest, clients_accept: str) -> PendingReply | None:
        """Returns the cached answer, or None if there is none. Raises a 404 for an object known not to exist."""
        info, documents = read.info, self._documents
        document = documents.exact(read)
        try:
            if not document and info.resource and not info.subresource and (found := self._object_store.find(read)):
                return await (self._object(read, found) if info.verb == "get" else self._objects(read, found))
            document = document or documents.acceptable(read, read.accept) or documents.acceptable(read, clients_accept)
            if document and info.subresource and (found := self._newer_object(read, document)):
                return await self._object(read, found)
        except WireError as error:
            log.debug("an entry of the offline cache cannot answer", resource=read.resource, error=str(error))
            return None
        return await self._document(document) if document else None

    def _newer_object(self, read: CacheRequest, subresource: Collection) -> Found | None:
        """Returns the cached object if it supersedes the cached reply for one of its subresources.

        The reply for `status` is the object itself, and no subresource outlives its object.
        """
        found = self._object_store.find(read.of_object(read.info.name))
        if found is None or subresource.key.form == NOT_FOUND:
            return None
        held = found.collection.held.get(read.object_name)
        if held is None:
            return found if found.collection.version >= subresource.version else None
        return found if read.info.subresource == "status" and held.version > subresource.version else None

    async def _document(self, document: Collection) -> PendingReply | None:
        self._store.touch(document)
        bodies, status = await self._store.read(document), 404 if document.key.form == NOT_FOUND else 200
        return whole([bodies[""]], content_type_of(document), status) if bodies else None

    async def _object(self, read: CacheRequest, found: Found) -> PendingReply | None:
        (collection, form), name = found, read.object_name
        assert read.info.resource
        if not _reaches(read, collection.version):
            return None
        self._store.touch(collection)
        if name not in collection.held:
            raise not_found(read.info.resource.group, read.info.resource.name, read.info.name)
        layout = msgspec.json.decode(collection.about, type=forms.Layout)
        if (bodies := await self._store.read(collection, [name])) is None:
            return None
        item = conversion.convert(bodies[name], forms.Form.parse(collection.key.form), form, layout.kind)
        body = forms.join_object(form, conversion.layout_as(layout, form), forms.describe(form, item).entry)
        return whole(_ended(body, form.encoding), form.encoding.value)

    async def _objects(self, read: CacheRequest, found: Found) -> PendingReply | None:
        options = read.options
        historic = options.exact and not options.continuation
        newer = {} if historic else self._object_store.newer_than(found.collection, found.form)
        selection = SelectedObjects(self._store, read, found, newer)
        if not _reaches(read, selection.version):
            if options.continuation:
                raise expired("the list that this token continues is not in the node's cache")
            return None
        self._store.touch(found.collection)
        return self._watch(read, selection) if read.info.verb == "watch" else await _list(read, selection)

    def _watch(self, read: CacheRequest, selection: SelectedObjects) -> PendingReply | None:
        """Serves a watch that sends any initial events, and then stays quiet until the link is back.

        It then ends, and the client resumes from the cloud with no gap.
        """
        options, form, layout = read.options, selection.form, selection.layout
        marked = options.initial_events and options.bookmarks and read.info.flag("sendInitialEvents")
        if marked and form.is_table:
            return None

        async def events(state: SelectedObjects) -> AsyncIterator[bytes]:
            async for entry in state.entries(state.keys if options.initial_events else []):
                yield b"".join(encode_event("ADDED", forms.join_object(form, layout, entry), form.encoding))
            if marked:
                shape = layout.shape(form, namespaced=True)
                bookmark = encode_bookmark(shape, state.version, form.encoding, ends_initial_events=True)
                yield b"".join(encode_event("BOOKMARK", bookmark, form.encoding))
            del state  # the watch can stay open for an hour
            await self._link.until_confirmed(watch_seconds(options))

        return PendingReply(200, _headers(form.encoding.watch_content_type), events(selection))


async def _list(read: CacheRequest, selection: SelectedObjects) -> PendingReply:
    """Serves a list, or one page of it.

    A large one is read twice, first for its size and then as it is sent, so that a slow client holds little memory.
    """
    options, form, namespace = read.options, selection.form, read.info.namespace
    start = key_of(namespace, options.continuation.start) if options.continuation else ""
    keys = selection.keys[bisect_left(selection.keys, start) :]
    metadata: dict[str, Any] = {"resourceVersion": str(selection.version)}
    items: list[bytes | _OnDisk] = []
    size = 0
    async for entry in selection.entries(keys):
        size += len(entry.raw)
        items.append(entry.raw if size <= _HELD_PER_LIST else _OnDisk(entry.key, len(entry.raw)))
        if len(items) == options.limit and entry.key != keys[-1]:
            last = entry.name if namespace else entry.key
            metadata["continue"] = Continuation(selection.version, last + "\0").encode()
            if not (options.labels or options.fields):
                metadata["remainingItemCount"] = len(keys) - len(items)
            break
    body = _ended(forms.join_items(form, selection.layout, metadata, cast(list[bytes], items)), form.encoding)

    async def chunks() -> AsyncIterator[bytes]:
        later = selection.entries([each.key for each in items if isinstance(each, _OnDisk)])
        for group in grouped(body):
            pieces = cast(list[bytes | _OnDisk], group)
            yield b"".join([(await anext(later)).raw if isinstance(each, _OnDisk) else each for each in pieces])

    return PendingReply(200, _headers(form.encoding.value, body), chunks())


def _reaches(read: CacheRequest, version: int) -> bool:
    """Whether an entry at `version` satisfies the resourceVersion that the read asks for.

    If not, the read gets no answer, and a client that has seen more than the cache keeps what it has. After a 504 it
    would list again, and take the cache's older state.
    """
    options = read.options
    if not options.version or (read.info.verb == "watch" and not options.initial_events):
        return True
    return options.version == version if options.exact else options.version <= version
