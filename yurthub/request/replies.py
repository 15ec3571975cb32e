"""Sends a reply to a client, whichever back end it comes from."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple, Protocol

from multidict import CIMultiDict

from kubewire import limits
from kubewire.api.negotiation import Encoding
from kubewire.client.messages import Headers
from kubewire.codec.framing import FrameEdges, read_whole
from kubewire.errors import ApiError, LinkError, WireError
from kubewire.server import web
from kubewire.server.listener import DELIVERY, abort

Tap = Callable[[AsyncIterator[bytes]], AsyncIterator[bytes]]
"""Wraps a reply's stream of chunks, to observe the body on its way to the client."""


class Rewriter(Protocol):
    """Changes a reply's body, which is given to it uncompressed."""

    async def whole(self, chunks: AsyncIterator[bytes], encoding: Encoding) -> bytes: ...

    def events(self, chunks: AsyncIterator[bytes], encoding: Encoding) -> AsyncIterator[bytes]: ...


class PendingReply(NamedTuple):
    """A reply whose status and headers have not been sent yet."""

    status: int
    headers: CIMultiDict[str]
    chunks: AsyncIterator[bytes]


async def one_chunk(body: bytes) -> AsyncIterator[bytes]:
    yield body


async def joined(chunks: AsyncIterator[bytes]) -> bytes:
    """Reads a whole body into memory. Raises WireError if it is too large."""
    return await read_whole(chunks, limits.LIST_BODY, "a reply that has to be changed is larger than")


def not_acceptable(what: str) -> ApiError:
    return ApiError(406, "NotAcceptable", f"{what} can be served only as application/json or protobuf")


def lower_case_headers(request: web.BaseRequest) -> Headers:
    return [(name.lower(), value) for name, value in request.raw_headers]


def asks_upgrade(request: web.BaseRequest) -> bool:
    """Whether the request asks for a protocol upgrade that must be passed on to the cloud.

    A watch over a WebSocket does not count, because the hub terminates that itself.
    """
    return DELIVERY not in request and _offers_upgrade(request)


def _offers_upgrade(request: web.BaseRequest) -> bool:
    # h2c is an offer to this hop, which curl and Java make unasked; it is declined by ignoring it.
    protocol = request.headers.get("Upgrade", "h2c").lower()
    return protocol != "h2c" and "upgrade" in ",".join(request.headers.getall("Connection", ())).lower()


class WatchStopper:
    """Ends a proxied watch cleanly, between two events, so that its client resumes it."""

    def __init__(self) -> None:
        self._asked = False
        self._waiting: asyncio.Timeout | None = None

    def ask(self) -> None:
        if self._waiting and not self._asked:
            self._waiting.reschedule(0)
        self._asked = True

    async def chunks(self, chunks: AsyncIterator[bytes], encoding: Encoding) -> AsyncIterator[bytes]:
        edges = FrameEdges(encoding)
        while not (self._asked and edges.between_frames):
            try:
                async with asyncio.timeout(None) as waiting:
                    self._waiting = waiting if edges.between_frames else None
                    chunk = await anext(chunks)
            except (TimeoutError, StopAsyncIteration):
                return
            finally:
                self._waiting = None
            edges.feed(chunk)
            yield chunk


class _SizedReply(web.StreamResponse):
    """A reply with a Content-Length. Its headers are sent with the first chunk, so that the client wakes once."""

    _send_headers_immediately = False


async def deliver(
    request: web.BaseRequest, answer: PendingReply, stopper: WatchStopper | None, rewriter: Rewriter | None
) -> web.StreamResponse:
    """Sends a reply to the client, through the `rewriter` if there is one. Only a watch has a `stopper`."""
    status, headers, chunks = answer
    encoding = Encoding.of(headers.get("Content-Type", ""))
    if stopper and status == 200 and encoding:
        chunks = stopper.chunks(chunks, encoding)
    if rewriter:
        if encoding is None:
            raise not_acceptable("a filtered view")
        headers.popall("Content-Length", None)
        if stopper:
            chunks = rewriter.events(chunks, encoding)
        else:
            body = await rewriter.whole(chunks, encoding)
            headers["Content-Length"], chunks = str(len(body)), one_chunk(body)
    if DELIVERY in request:
        return await request[DELIVERY](status, headers, chunks)
    return await stream(request, PendingReply(status, headers, chunks))


async def stream(request: web.BaseRequest, answer: PendingReply) -> web.StreamResponse:
    status, headers, chunks = answer
    reply = (_SizedReply if "Content-Length" in headers else web.StreamResponse)(status=status, headers=headers)
    if _offers_upgrade(request):
        reply.force_close()  # refused, and the client may already have sent bytes that are not HTTP
    await reply.prepare(request)
    try:
        async for chunk in chunks:
            await reply.write(chunk)
    except (LinkError, WireError):
        abort(request)
    return reply


_TEXT = "the cloud cannot be reached, so this is the node's last answer from it, and may be out of date"
_SHOWN, _STALE = 299, 110


def offline_warning(request: web.BaseRequest, text: str = _TEXT) -> str:
    """Returns the Warning header for an answer that is given offline.

    client-go logs each warning of code 299 and ignores other codes. So only kubectl gets 299: it shows the warning to a
    person, and only once.
    """
    for_a_person = request.headers.get("User-Agent", "").startswith("kubectl")
    return f'{_SHOWN if for_a_person else _STALE} - "{text}"'
