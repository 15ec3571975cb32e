"""Caches the replies that are kept in one piece: discovery, OpenAPI, health, subresources and an unknown path's 404."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from urllib.parse import unquote

import msgspec

from kubewire.api.negotiation import Clause, Encoding, clauses
from kubewire.codec.decoding import object_stamp
from kubewire.errors import WireError
from yurthub.diskcache import health
from yurthub.diskcache.cache_request import CacheRequest
from yurthub.diskcache.keys import Key, Kind
from yurthub.diskcache.store import CacheStore, StoredObject
from yurthub.diskcache.tables import Collection

NOT_FOUND = "(not found)"
"""The `Key.form` of a cached 404. For any other document, that field is the Accept header that it answered."""


class Document(msgspec.Struct, omit_defaults=True):
    """The metadata that is stored beside a document's body. It is part of the stored format."""

    content_type: str


def content_type_of(document: Collection) -> str:
    return msgspec.json.decode(document.about, type=Document).content_type


def canonical_path(path: str) -> str:
    path = unquote(path)
    return path if path.startswith("/openapi/") else path.rstrip("/")


def _significant(resource: str, path: str, query: Iterable[str]) -> tuple[str, ...]:
    """Returns the NAME=VALUE query pairs that can change the reply. An aggregated API may have its own parameters."""
    if not resource:
        kept = health.PARAMETERS if health.is_health_path(path) else ("hash=",)
        return tuple(each for each in query if each.startswith(kept))
    ignored = ("timeout=", "pretty=")
    return tuple(sorted(each for each in query if not each.startswith(ignored) and each != "resourceVersion=0"))


def _key(read: CacheRequest, form: str) -> Key:
    resource = read.resource if read.info.resource else ""
    path = canonical_path(read.info.path)
    query = _significant(resource, path, map("=".join, read.info.query.items())) if form != NOT_FOUND else ()
    return Key(Kind.DOCUMENT, read.owner, resource, "", path, query, form)


def _representation(key: Key, content_type: str) -> Clause | None:
    """Returns the media type by which a document can also answer other Accept headers.

    Returns None if only the same Accept header is sure to get it: a Table's Content-Type does not say that it is one.
    """
    return None if key.resource and "as=" in key.form else clauses(content_type)[0]


class DocumentCache:
    """Stores and finds documents, which are replies that are cached whole and not split into objects."""

    def __init__(self, store: CacheStore) -> None:
        self._store = store

    def take(self, read: CacheRequest, content_type: str, body: bytes) -> None:
        """Stores a reply, and also updates the copies that were stored for other spellings of the same request."""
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
                # A resource's document, such as metrics, may be polled and differ each time, so its write can wait.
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
        """Drops the cached 404s that a successful reply disproves.

        Those are the 404s of the path itself, of other paths of its resource, and of its object's subresources.
        """
        key, own = _key(read, NOT_FOUND), self.subresources_of(read) if read.info.resource and read.info.name else []
        for each in list(self._store.group(Kind.DOCUMENT, key.owner, key.resource)):
            of_resource = key.resource and not each.key.name.endswith(("/status", "/scale"))
            if each.key.form == NOT_FOUND and (each.key == key or each in own or of_resource):
                self._store.drop(each.key)

    def forget(self, read: CacheRequest) -> None:
        key = _key(read, read.accept)
        # A health check is allowed or forbidden by its path, whatever its query.
        for each in self._at(key) if health.is_health_path(key.name) else self._same_request(key):
            self._store.drop(each.key)

    def subresources_of(self, read: CacheRequest) -> list[Collection]:
        """Returns the cached status and scale documents of the object."""
        info = read.info
        assert info.resource
        scope = f"/namespaces/{info.namespace}" if info.namespace else ""
        prefix = f"{info.resource.discovery_path}{scope}/{info.resource.name}/{info.name}/"
        group = self._store.group(Kind.DOCUMENT, read.owner, read.resource)
        return [each for each in group if canonical_path(each.key.name).startswith(prefix)]

    def exact(self, read: CacheRequest) -> Collection | None:
        """Returns the path's cached 404, or else the reply that was cached for the same Accept header."""
        same = (each for each in self._same_request(_key(read, read.accept)) if each.key.form == read.accept)
        return self._store.collections.get(_key(read, NOT_FOUND)) or next(same, None)

    def acceptable(self, read: CacheRequest, accept: str) -> Collection | None:
        """Returns the cached reply that best matches `accept`, whichever Accept header it was stored for."""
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
            if each.key.form != NOT_FOUND and _significant(key.resource, key.name, each.key.selectors) == key.selectors
        ]
