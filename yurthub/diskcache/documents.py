"""Replies that are kept in one piece: discovery, OpenAPI, subresources, and the 404 of a path that does not exist."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from urllib.parse import unquote

import msgspec

from kubewire.api.negotiation import Clause, Encoding, clauses
from kubewire.codec.decoding import object_stamp
from kubewire.errors import WireError
from yurthub.diskcache.cache_request import CacheRequest
from yurthub.diskcache.keys import Key, Kind
from yurthub.diskcache.store import CacheStore, StoredObject
from yurthub.diskcache.tables import Collection

NOT_FOUND = "(not found)"
"""The form in the key of a 404. Any other document has there the Accept header that it answered."""


class Document(msgspec.Struct, omit_defaults=True):
    """What a document has besides its body. It is part of the stored format."""

    content_type: str


def content_type_of(document: Collection) -> str:
    return msgspec.json.decode(document.about, type=Document).content_type


def canonical_path(path: str) -> str:
    path = unquote(path)
    return path if path.startswith("/openapi/") else path.rstrip("/")


def _significant(resource: str, query: Iterable[str]) -> tuple[str, ...]:
    """Of NAME=VALUE pairs, those that can change the reply. An aggregated API may have parameters of its own."""
    if not resource:
        return tuple(each for each in query if each.startswith("hash="))
    ignored = ("timeout=", "pretty=")
    return tuple(sorted(each for each in query if not each.startswith(ignored) and each != "resourceVersion=0"))


def _key(read: CacheRequest, form: str) -> Key:
    resource = read.resource if read.info.resource else ""
    query = _significant(resource, map("=".join, read.info.query.items())) if form != NOT_FOUND else ()
    return Key(Kind.DOCUMENT, read.owner, resource, "", canonical_path(read.info.path), query, form)


def _representation(key: Key, content_type: str) -> Clause | None:
    """None if only the same Accept header is sure to get it: a Table's Content-Type does not say that it is one."""
    return None if key.resource and "as=" in key.form else clauses(content_type)[0]


class DocumentCache:
    def __init__(self, store: CacheStore) -> None:
        self._store = store

    def take(self, read: CacheRequest, content_type: str, body: bytes) -> None:
        """It also renews the copies that were kept for other spellings of the request."""
        if read.options.limit or read.options.continuation:
            return
        key = _key(read, read.accept)
        representation, version = _representation(key, content_type), 0
        if read.info.subresource and (encoding := Encoding.of(content_type)):
            with contextlib.suppress(WireError):
                version = object_stamp(body, encoding).version
        alike = [
            each.key
            for each in self._same_request(key)
            if representation and representation == _representation(each.key, content_type_of(each))
        ]
        about = msgspec.json.encode(Document(content_type))
        for each in dict.fromkeys([key, *alike]):
            earlier = self._store.collections.get(each)
            if not (earlier and earlier.version > version > 0):
                # One of a resource, such as metrics, can be polled and differ each time.
                due = not (earlier and key.resource and read.info.reads)
                self._store.replace(each, about, version, {"": StoredObject(0, "", body)}, due=due)

    def has_404(self, read: CacheRequest) -> bool:
        return _key(read, NOT_FOUND) in self._store.collections

    def take_404(self, read: CacheRequest, content_type: str, body: bytes) -> None:
        key = _key(read, NOT_FOUND)
        for each in self._at(key):
            if each.key != key:
                self._store.drop(each.key)
        if key in self._store.collections:
            self._store.touch(self._store.collections[key])
        else:
            self._store.replace(key, msgspec.json.encode(Document(content_type)), 0, {"": StoredObject(0, "", body)})

    def forget_404(self, read: CacheRequest) -> None:
        """The path has been served, and so have the others of its resource, or the subresources of its object."""
        key, own = _key(read, NOT_FOUND), self.subresources_of(read) if read.info.resource and read.info.name else []
        for each in list(self._store.group(Kind.DOCUMENT, key.owner, key.resource)):
            of_resource = key.resource and not each.key.name.endswith(("/status", "/scale"))
            if each.key.form == NOT_FOUND and (each.key == key or each in own or of_resource):
                self._store.drop(each.key)

    def forget(self, read: CacheRequest) -> None:
        for each in self._same_request(_key(read, read.accept)):
            self._store.drop(each.key)

    def subresources_of(self, read: CacheRequest) -> list[Collection]:
        """The kept status and scale of that object."""
        info = read.info
        assert info.resource
        scope = f"/namespaces/{info.namespace}" if info.namespace else ""
        prefix = f"{info.resource.discovery_path}{scope}/{info.resource.name}/{info.name}/"
        group = self._store.group(Kind.DOCUMENT, read.owner, read.resource)
        return [each for each in group if canonical_path(each.key.name).startswith(prefix)]

    def exact(self, read: CacheRequest) -> Collection | None:
        """The path's 404, or the reply to the same Accept header."""
        same = (each for each in self._same_request(_key(read, read.accept)) if each.key.form == read.accept)
        return self._store.collections.get(_key(read, NOT_FOUND)) or next(same, None)

    def acceptable(self, read: CacheRequest, accept: str) -> Collection | None:
        """The reply to another Accept header that this client likes best."""
        found = self._same_request(_key(read, read.accept))
        for clause in clauses(accept):
            wanted = Clause(clause.encoding.value if clause.encoding else clause.media_type, clause.parameters)
            for each in found:
                if each.key.form == accept or _representation(each.key, content_type_of(each)) == wanted:
                    return each
        return None

    def _at(self, key: Key) -> list[Collection]:
        # A cache of an earlier release has each path and query as its client spelt them.
        group = self._store.group(Kind.DOCUMENT, key.owner, key.resource)
        return [each for each in group if canonical_path(each.key.name) == key.name]

    def _same_request(self, key: Key) -> list[Collection]:
        return [
            each
            for each in self._at(key)
            if each.key.form != NOT_FOUND and _significant(key.resource, each.key.selectors) == key.selectors
        ]
