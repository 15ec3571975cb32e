"""Passing a request to the cloud and its reply back, streamed both ways with back-pressure."""

from __future__ import annotations

import asyncio
import io
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple, Protocol

from multidict import CIMultiDict

from kubewire import limits, web
from kubewire.client.http1 import Tunnel
from kubewire.client.messages import Headers, Replayable, Request, Response
from kubewire.errors import ApiError, LinkError, WireError, bad_request, too_large
from kubewire.framing import FrameEdges
from kubewire.negotiation import Encoding, accepts_gzip
from kubewire.requests import ApiRequest
from kubewire.server import DELIVERY, Body, abort
from kubewire.tasks import first_of

_HOP_BY_HOP = frozenset(
    [
        b"connection",
        b"expect",
        b"host",
        b"http2-settings",
        b"keep-alive",
        b"proxy-authenticate",
        b"proxy-authorization",
        b"proxy-connection",
        b"te",
        b"trailer",
        b"transfer-encoding",
        b"upgrade",
    ]
)
_HELD_BODY = 64 * limits.KIB

Tap = Callable[[AsyncIterator[bytes]], AsyncIterator[bytes]]
"""Sees a reply's body on its way to the client."""


class Rewriter(Protocol):
    """Changes a reply's body, which is given to it uncompressed."""

    async def whole(self, chunks: AsyncIterator[bytes], encoding: Encoding) -> bytes: ...

    def events(self, chunks: AsyncIterator[bytes], encoding: Encoding) -> AsyncIterator[bytes]: ...


class Answer(NamedTuple):
    """A reply that has not begun."""

    status: int
    headers: CIMultiDict[str]
    chunks: AsyncIterator[bytes]


async def one_chunk(body: bytes) -> AsyncIterator[bytes]:
    yield body


async def joined(chunks: AsyncIterator[bytes]) -> bytes:
    """Raises WireError for a body that is too large to be held."""
    body = io.BytesIO()  # which, unlike a join, needs no second copy
    async for chunk in chunks:
        if body.tell() + len(chunk) > limits.LIST_BODY:
            raise WireError(f"a reply that has to be changed is larger than {limits.LIST_BODY} bytes")
        body.write(chunk)
    return body.getvalue()


def not_acceptable(what: str) -> ApiError:
    return ApiError(406, "NotAcceptable", f"{what} can be served only as application/json or protobuf")


def lower_case_headers(request: web.BaseRequest) -> Headers:
    return [(name.lower(), value) for name, value in request.raw_headers]


def _end_to_end(headers: Headers) -> Headers:
    # Headers that Connection names are kept: dropping a credential would change who the caller is.
    return [each for each in headers if each[0] not in _HOP_BY_HOP]


def asks_upgrade(request: web.BaseRequest) -> bool:
    """Whether it is for the cloud to grant one. The hub itself grants the WebSocket of a watch."""
    return DELIVERY not in request and _offers_upgrade(request)


def _offers_upgrade(request: web.BaseRequest) -> bool:
    # h2c is an offer to this hop, which curl and Java make unasked; it is declined by ignoring it.
    protocol = request.headers.get("Upgrade", "h2c").lower()
    return protocol != "h2c" and "upgrade" in ",".join(request.headers.getall("Connection", ())).lower()


def _adds_gzip(request: web.BaseRequest, api: ApiRequest) -> bool:
    """A list crosses the link compressed even for a client that did not ask for that."""
    return api.method == "GET" and api.verb == "list" and not accepts_gzip(request.headers.get("Accept-Encoding", ""))


def passes_gzip(request: web.BaseRequest, api: ApiRequest, reply: Response) -> bool:
    """Whether the client gets the body compressed. The hub has to see where a watch's events end."""
    has_to_be_read = api.verb == "watch" or DELIVERY in request
    return reply.header("content-encoding") == "gzip" and not (_adds_gzip(request, api) or has_to_be_read)


async def outbound(request: web.BaseRequest, api: ApiRequest, headers: Headers, body: bytes | None) -> Request:
    """The request as the cloud will get it, with `body` if that has been read. Raises an ApiError if it cannot be."""
    if not request.raw_path.startswith("/") or not request.raw_path.isascii():
        raise bad_request("the request's target must be a path in ASCII, with other characters percent-encoded")
    headers = _end_to_end(headers)
    if asks_upgrade(request):
        headers += [(b"connection", b"Upgrade"), (b"upgrade", request.headers["Upgrade"].encode(errors="replace"))]
    elif _adds_gzip(request, api):
        headers = [*(each for each in headers if each[0] != b"accept-encoding"), (b"accept-encoding", b"gzip")]

    # What goes on to a pod or a node is not the apiserver's to limit.
    limit = None if api.subresource == "proxy" else limits.REQUEST_BODY
    size = request.content_length
    if size and limit and size > limit:
        raise too_large(limit)
    incoming = Body(request, limit)
    if body is None and request.body_exists and (size is None or size > _HELD_BODY):
        return Request(api.method, request.raw_path, headers, Replayable(incoming.read) if limit else incoming)
    if body is None:
        body = await incoming.whole() if request.body_exists else b""
    return Request(api.method, request.raw_path, [each for each in headers if each[0] != b"content-length"], body)


def _reply_headers(reply: Response, *, decoded: bool) -> CIMultiDict[str]:
    dropped = (b"content-encoding", b"content-length") if decoded else ()
    return CIMultiDict(
        (name.decode().title(), value.decode(errors="replace"))
        for name, value in _end_to_end(reply.headers)
        if name not in dropped
    )


def whole_answer(reply: Response, body: bytes) -> Answer:
    """For a reply that has been read already."""
    headers = _reply_headers(reply, decoded=True)
    headers["Content-Length"] = str(len(body))
    return Answer(reply.status, headers, one_chunk(body))


class Recall:
    """Ends a passed-on watch cleanly, between two events, so that its client resumes it."""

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


def passing_answer(reply: Response, tap: Tap | None, *, gzipped: bool) -> Answer:
    decoded = reply.header("content-encoding") == "gzip" and not gzipped
    chunks = reply.plain_chunks() if decoded else reply.chunks()
    return Answer(reply.status, _reply_headers(reply, decoded=decoded), tap(chunks) if tap else chunks)


class _SizedReply(web.StreamResponse):
    """Its head leaves with the first piece of its body, so that the client wakes once."""

    _send_headers_immediately = False


async def deliver(
    request: web.BaseRequest, answer: Answer, recall: Recall | None, rewriter: Rewriter | None
) -> web.StreamResponse:
    """Only a watch has a `recall`."""
    status, headers, chunks = answer
    encoding = Encoding.of(headers.get("Content-Type", ""))
    if recall and status == 200 and encoding:
        chunks = recall.chunks(chunks, encoding)
    if rewriter:
        if encoding is None:
            raise not_acceptable("a filtered view")
        headers.popall("Content-Length", None)
        if recall:
            chunks = rewriter.events(chunks, encoding)
        else:
            body = await rewriter.whole(chunks, encoding)
            headers["Content-Length"], chunks = str(len(body)), one_chunk(body)
    if DELIVERY in request:
        return await request[DELIVERY](status, headers, chunks)
    return await stream(request, Answer(status, headers, chunks))


async def stream(request: web.BaseRequest, answer: Answer) -> web.StreamResponse:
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


async def join(request: web.BaseRequest, tunnel: Tunnel) -> web.StreamResponse:
    """After a 101, for WebSocket and SPDY alike, the connection is taken from aiohttp and carries bytes."""
    transport = request.transport
    if transport is None:
        raise ConnectionResetError
    reader = asyncio.StreamReader(limit=_HELD_BODY)
    protocol = asyncio.StreamReaderProtocol(reader)
    transport.set_protocol(protocol)
    protocol.connection_made(transport)
    writer = asyncio.StreamWriter(transport, protocol, reader, asyncio.get_running_loop())

    async def upward() -> None:
        while data := await reader.read(_HELD_BODY):
            await tunnel.write(data)

    async def downward(chunks: AsyncIterator[bytes]) -> None:
        async for chunk in chunks:
            writer.write(chunk)
            await writer.drain()

    try:
        lines = [b"HTTP/1.1 101 Switching Protocols", *(b"%b: %b" % each for each in tunnel.headers), b"", b""]
        writer.write(b"\r\n".join(lines))
        await first_of(upward(), downward(tunnel.chunks()))
    except (LinkError, OSError):
        transport.abort()
    finally:
        transport.close()
        # aiohttp no longer hears from the transport, and would keep the connection on its books for ever.
        asyncio.get_running_loop().call_soon(request.protocol.connection_lost, None)
    return web.Response(status=101)  # never sent
