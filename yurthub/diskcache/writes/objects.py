"""Records the replies to writes, so that a caller that is served offline still reads its own writes.

kubelet gets a 404 for its CSINode, creates it, and never reads it again. Given that 404 after a boot, it would exit.
"""

from __future__ import annotations

import contextlib
from dataclasses import replace
from functools import partial

import msgspec

from kubewire.api.negotiation import Encoding
from kubewire.api.options import ReadOptions
from kubewire.api.request_info import RequestInfo
from kubewire.api.resources import PODS
from kubewire.codec import forms
from kubewire.codec.decoding import decode_item, decode_object, object_stamp, open_envelope
from kubewire.codec.objects import decode_json
from kubewire.errors import WireError
from kubewire.runtime.tasks import Pacer
from yurthub.diskcache.cache import DiskCache
from yurthub.diskcache.cache_request import OBJECT_SUBRESOURCES, CacheRequest
from yurthub.diskcache.store import StoredObject
from yurthub.diskcache.writes.handlers import TakeBody, WriteHandler
from yurthub.request.context import RequestContext


class _DeleteOptions(msgspec.Struct, rename="camel"):
    dry_run: list[str] | None = None


class _Metadata(msgspec.Struct, rename="camel"):
    deletion_timestamp: str | None = None
    deletion_grace_period_seconds: int | None = None
    finalizers: list[str] | None = None


class _Object(msgspec.Struct):
    kind: str = ""
    metadata: _Metadata = msgspec.field(default_factory=_Metadata)


def is_dry_run(info: RequestInfo, body: bytes | None, content_type: str) -> bool:
    """Whether the write is a dry run. A delete that has a body takes its options from the body alone."""
    if info.method != "DELETE" or not body:
        return bool(info.query.get("dryRun"))
    with contextlib.suppress(WireError):
        if encoding := Encoding.of(content_type or Encoding.JSON.value):
            return bool(decode_object(body, encoding, "DeleteOptions", _DeleteOptions).dry_run)
    return b"dryRun" in body


def _is_gone(item: bytes, form: forms.Form, *, deleted: bool) -> bool:
    """Whether the object in a write's reply has left the cluster. Finalizers and a grace period keep it there."""
    metadata = decode_item(item, form.encoding, "AnyObject", _Object).metadata
    if metadata.deletion_timestamp is None:
        return deleted and not metadata.finalizers
    return not metadata.finalizers and metadata.deletion_grace_period_seconds == 0


class ObjectWrites(WriteHandler):
    """Records the objects that creates, updates, patches and deletes return. Offline they are all refused."""

    def __init__(self, cache: DiskCache) -> None:
        self._cache = cache
        self._object_store = cache.object_store
        self._documents = cache.documents
        self._mirrors = cache.mirrors

    def reads_body(self, context: RequestContext) -> bool:
        """True for a delete, whose body can make it a dry run."""
        info = context.info
        return info.method == "DELETE" and info.resource is not None and not info.subresource

    async def record(self, context: RequestContext, status: int) -> TakeBody | None:
        if status >= 300 or not (written := await self._written(context)):
            return None
        await self._cache.settled()
        return partial(self._take_deletions if context.info.verb == "deletecollection" else self._take, written)

    async def _written(self, context: RequestContext) -> CacheRequest | None:
        """Returns the write as a `CacheRequest`, or None if it cannot change an answer cached for its caller."""
        cache, info, resource = self._cache, context.info, context.info.resource
        if resource is None or cache.excludes(resource) or info.subresource not in (*OBJECT_SUBRESOURCES, "scale"):
            return None
        if is_dry_run(info, context.body, context.request.headers.get("Content-Type", "")):
            return None
        owner = cache.tokens.owner(context.caller)
        if not (resource in self._mirrors or self._object_store.has_any(owner or "", str(resource))):
            return None
        owner = owner or await cache.tokens.confirm(context.caller)
        return cache.read_of(owner, context, ReadOptions()) if owner else None

    async def _take(self, write: CacheRequest, body: bytes, encoding: Encoding) -> None:
        """Records the reply to a write of one object. Raises WireError."""
        info = write.info
        if info.subresource == "scale":
            self._object_store.outdate(write.of_object(info.name), object_stamp(body, encoding).version, None, None)
            if self._documents.subresources_of(write):
                self._documents.take(replace(write, info=replace(info, query={})), encoding.value, body)
            return
        kind = open_envelope(body).kind if encoding is Encoding.PROTOBUF else decode_json(body, _Object).kind
        if kind == "Status":
            if info.verb == "delete":
                self._deleted(write.of_object(info.name), _deleted_uid(body, encoding), 0)
            return
        contents = forms.split_object(body, encoding, info)
        if len(contents.items) != 1:
            raise WireError("it is not one object")
        form, found = contents.form, forms.describe(contents.form, contents.items[0])
        read = write.of_object(found.entry.name, found.entry.namespace)
        if form.is_table and info.verb == "delete":
            # A row does not say whether the object has gone.
            self._object_store.forget_object(read)
            self._object_store.outdate(read, found.entry.version, None, found.entry.labels)
        elif not form.is_table and _is_gone(found.entry.raw, form, deleted=info.verb == "delete"):
            self._deleted(read, found.uid, found.entry.version)
        elif self._is_read(read):
            self._documents.forget_404(read)
            item = StoredObject(found.entry.version, found.uid, found.entry.raw)
            if not self._object_store.only_renews(read, form, item):  # or each renewal would be a write to the disk
                self._object_store.outdate(read, item.version, form, found.entry.labels)
            self._object_store.take_object(read, form, contents.layout, item, written=True)

    async def _take_deletions(self, write: CacheRequest, body: bytes, encoding: Encoding) -> None:
        """Records the reply to a deletecollection, which lists the objects as they were before it."""
        contents, pacer = forms.split_list(body, encoding, write.info), Pacer()
        # Pods stay for a while after a delete, and neither their reply nor a Table shows whether an object has gone.
        if contents.form.is_table or write.info.resource == PODS:
            return
        for item in contents.items:
            if _is_gone(item, contents.form, deleted=True):
                found = forms.describe(contents.form, item)
                self._deleted(write.of_object(found.entry.name, found.entry.namespace), found.uid, found.entry.version)
            await pacer.breathe()

    def _is_read(self, read: CacheRequest) -> bool:
        assert read.info.resource
        mirrored = read.info.resource in self._mirrors
        return mirrored or self._object_store.is_read(read) or bool(self._documents.subresources_of(read))

    def _deleted(self, read: CacheRequest, uid: str, version: int) -> None:
        assert read.info.resource
        if self._is_read(read):
            version = max(version, self._mirrors.version_of(read.info.resource, read.object_name))
            self._object_store.take_deletion(read, uid, version)


class _Details(msgspec.Struct):
    uid: str = ""


class _Status(msgspec.Struct):
    details: _Details = msgspec.field(default_factory=_Details)


def _deleted_uid(status: bytes, encoding: Encoding) -> str:
    return decode_object(status, encoding, "Status", _Status).details.uid
