"""Records 404s, which say either that an object does not exist or that the apiserver has no such path."""

from __future__ import annotations

from collections.abc import AsyncIterator

from kubewire.client.messages import Response
from kubewire.codec.decoding import decode_status
from kubewire.errors import PEER_ERRORS, WireError
from kubewire.limits import KIB
from yurthub.diskcache.cache_request import CacheRequest
from yurthub.diskcache.documents import DocumentCache
from yurthub.diskcache.object_store import ObjectStore
from yurthub.diskcache.recording import ReplyRecorder
from yurthub.request import replies
from yurthub.upstream.client import CloudClient

_LARGEST = 64 * KIB
_READYZ_SECONDS = 3.0


class NotFoundRecorder:
    """Stores a 404 as a tombstone if it names an object, and otherwise as a document for its path."""

    def __init__(
        self, object_store: ObjectStore, documents: DocumentCache, recorder: ReplyRecorder, cloud: CloudClient
    ) -> None:
        self._object_store, self._documents, self._recorder, self._cloud = object_store, documents, recorder, cloud

    def tap(self, read: CacheRequest, reply: Response) -> replies.Tap:
        async def passing(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
            body = b""
            async for chunk in chunks:
                if len(body := body + chunk) > _LARGEST:
                    break
            else:
                await self._take(read, reply, body)
            yield body
            async for chunk in chunks:
                yield chunk

        return passing

    async def _take(self, read: CacheRequest, reply: Response, body: bytes) -> None:
        await self._recorder.settled()
        if read.info.resource and read.info.verb == "get" and _names_an_object(reply, body):
            if read.info.subresource:
                self._documents.take_404(read, reply.header("content-type"), body)
            else:
                self._object_store.take_404(read)
                self._documents.forget(read)
                self._documents.forget_404(read)
        elif self._documents.has_404(read) or await self._has_started():
            self._documents.take_404(read, reply.header("content-type"), body)

    async def _has_started(self) -> bool:
        """Whether the apiserver is ready. One that is starting can answer 404 for a path that it is about to serve."""
        try:
            async with self._cloud.within(_READYZ_SECONDS):
                with await self._cloud.get("/readyz", "*/*") as reply:
                    await reply.read()
        except PEER_ERRORS:
            return False
        return True


def _names_an_object(reply: Response, body: bytes) -> bool:
    try:
        return bool((decode_status(body, reply.encoding).details or {}).get("name"))
    except WireError:
        return False
