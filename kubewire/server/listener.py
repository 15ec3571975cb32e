"""An HTTP listener that answers every failure with a Status and never logs a request's bytes."""

from __future__ import annotations

import asyncio
import errno
import os
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from typing import Any

import msgspec
from aiohttp import HttpVersion11
from aiohttp.http_exceptions import LineTooLong
from multidict import CIMultiDict

from kubewire import limits
from kubewire.api.negotiation import Encoding, negotiate
from kubewire.codec.encoding import encode_status
from kubewire.errors import ApiError, ConfigError, MachineError, bad_request, describe, too_large
from kubewire.runtime import systemd
from kubewire.runtime.logs import log
from kubewire.server import web
from kubewire.server.connection import MeteredConnection
from kubewire.server.tls_port import BACKLOG, TlsPort

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]
Delivery = Callable[[int, CIMultiDict[str], AsyncIterator[bytes]], Awaitable[web.StreamResponse]]
"""Sends a reply, given its status, its headers and its uncompressed body."""
DELIVERY: web.RequestKey[Delivery] = web.RequestKey("delivery")
"""Set on a request whose reply must not be written as it is, such as a watch over a WebSocket."""

TLS_PIECE = 8 * limits.KIB
"""A TLS connection's buffer grows to its largest write, and never shrinks."""
_EVENT_PIECE = 2 * TLS_PIECE  # so that an ordinary event still takes one system call
_DRAIN_SECONDS = 3.0
_IDLE_SECONDS = 120.0  # longer than client-go's 90, so that the client is the one to close


def accept_header(request: web.BaseRequest) -> str:
    return request.headers.get("Accept", "")


def status_reply(error: ApiError, accept: str = "") -> web.Response:
    encoding = negotiate(accept, protobuf=True).encoding or Encoding.JSON
    body = b"".join(encode_status(error, encoding)) + (b"\n" if encoding is Encoding.JSON else b"")
    headers = {"Retry-After": str(error.retry_after)} if error.retry_after else None
    return web.Response(status=error.code, body=body, content_type=encoding.value, headers=headers)


def json_reply(value: Any) -> web.Response:
    return web.Response(body=msgspec.json.encode(value) + b"\n", content_type=Encoding.JSON.value)


def abort(request: web.BaseRequest) -> None:
    """Drops the connection of a reply that has begun, so that the client cannot take the reply for complete."""
    if request.transport:
        request.transport.abort()


async def write_in_pieces(request: web.BaseRequest, reply: web.StreamResponse, data: bytes) -> None:
    """Writes to a streamed reply in a way that keeps its TLS buffer small."""
    for start in range(0, len(data), TLS_PIECE):
        await reply.write(data[start : start + TLS_PIECE])
        if request.protocol.writing_paused:
            await request.writer.drain()


class DirectWriter:
    """Writes straight to a streamed reply's socket with no `await`, between two of aiohttp's own writes."""

    def __init__(self, request: web.BaseRequest) -> None:
        self._protocol, self._transport = request.protocol, request.transport
        self._chunked, self._tls = request.version >= HttpVersion11, request.secure

    @property
    def has_room(self) -> bool:
        transport = self._transport
        return self._chunked and not (transport is None or transport.is_closing() or self._protocol.writing_paused)

    @staticmethod
    def framed(data: bytes) -> bytes:
        """Wraps the data as an HTTP chunk. This is separate from `write`, so that many replies can share the result."""
        return data and b"%x\r\n%b\r\n" % (len(data), data)

    def write(self, framed: bytes) -> None:
        if self._tls and len(framed) > _EVENT_PIECE:
            for start in range(0, len(framed), _EVENT_PIECE):
                self.write(framed[start : start + _EVENT_PIECE])
        elif framed and self._transport:
            self._transport.write(framed)


class Body:
    """A request's body. Reading raises an ApiError once it is longer than `limit`."""

    def __init__(self, request: web.BaseRequest, limit: int | None) -> None:
        self._request, self._limit, self._size = request, limit, 0
        self._client_waits = request.headers.get("Expect", "").lower() == "100-continue"

    async def read(self) -> bytes:
        """Returns the next piece, or empty bytes at the end. Nothing is lost if this is cancelled."""
        if self._client_waits:
            self._client_waits = False
            await self._request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            self._request.writer.output_size = 0  # an interim reply does not rule out a Status later
        try:
            chunk = await self._request.content.readany()
        except web.RequestPayloadError:
            raise bad_request("the request's body is not valid HTTP") from None
        self._size += len(chunk)
        if self._limit is not None and self._size > self._limit:
            raise too_large(self._limit)
        return chunk

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while chunk := await self.read():
            yield chunk

    async def whole(self) -> bytes:
        return b"".join([chunk async for chunk in self])


def _headers_too_large() -> ApiError:
    return ApiError(
        431,
        "RequestEntityTooLarge",
        f"the request's head is too large: the limits are {limits.REQUEST_LINE} bytes for the URL, "
        f"{limits.HEADER_FIELD} for a header, {limits.HEADERS_TOTAL} for all, and {limits.HEADER_COUNT} headers",
    )


class _Connection(MeteredConnection):
    """A connection that answers protocol errors with a Status, and logs none of the request's bytes."""

    def refuse_head(self) -> None:
        body = b"".join(encode_status(_headers_too_large(), Encoding.JSON))
        head = b"HTTP/1.1 431 Request Header Fields Too Large\r\nConnection: close\r\nContent-Type: application/json"
        if self.transport:
            self.transport.write(b"%b\r\nContent-Length: %d\r\n\r\n%b" % (head, len(body), body))
        self.force_close()

    def handle_error(
        self, request: web.BaseRequest, status: int = 500, exc: BaseException | None = None, message: str | None = None
    ) -> web.StreamResponse:
        # aiohttp's own report quotes the offending line, which may hold a token.
        if status != 400:
            log.error("a request failed", exc_info=exc)
            error = ApiError(500, "InternalError", "internal error; the server's log has the cause")
        elif isinstance(exc, LineTooLong) or "too many headers" in (message or "").lower():
            error = _headers_too_large()
        else:
            error = bad_request("the request is not valid HTTP/1.1")
        if request.writer.output_size:
            raise ConnectionError("the reply has begun")
        reply = status_reply(error)
        reply.force_close()
        return reply

    def log_exception(self, *args: Any, **kw: Any) -> None:
        log.warning("a connection failed", error=type(kw.get("exc_info")).__name__)


def _guarded(handler: Handler) -> Handler:
    async def handle(request: web.BaseRequest) -> web.StreamResponse:
        try:
            if sum(len(name) + len(value) for name, value in request.raw_headers) > limits.HEADERS_TOTAL:
                raise _headers_too_large()
            return await handler(request)
        except ApiError as error:
            if request.writer.output_size:
                abort(request)
            return status_reply(error, accept_header(request))
        except ConnectionError:
            abort(request)
            return web.Response(status=499)  # never sent: the client has gone

    return handle


@asynccontextmanager
async def listen(
    handler: Handler,
    host: str,
    port: int,
    *,
    flag: str,
    tls: ssl.SSLContext | None = None,
    on_stop: Callable[[], None] = lambda: None,
) -> AsyncIterator[None]:
    """Serves while the block runs. `on_stop` should end long requests; the rest get a moment to finish.

    If a socket unit holds that address and port, its socket is used, and clients wait in it between runs.
    """
    held = systemd.inherited_listeners(port)
    inherited = held.get("127.0.0.1" if host == "localhost" else host)
    where = {"sock": inherited.dup()} if inherited else {"host": host, "port": port}
    async with AsyncExitStack() as stack:
        try:
            await stack.enter_async_context(_serve(handler, on_stop, ssl=tls, **where))
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else describe(error)
            if held and error.errno == errno.EADDRINUSE:
                cause = f"the socket unit holds that port on {', '.join(held)}; give it this address instead"
            kind = MachineError if error.errno == errno.EADDRNOTAVAIL else ConfigError
            raise kind(f"{flag}: cannot listen on {host} port {port}: {cause}") from None
        yield


def listen_on(handler: Handler, bound: socket.socket) -> AbstractAsyncContextManager[None]:
    """As `listen`, on a socket that the caller has made."""
    return _serve(handler, lambda: None, sock=bound)


@asynccontextmanager
async def _serve(handler: Handler, on_stop: Callable[[], None], **where: Any) -> AsyncIterator[None]:
    loop = asyncio.get_running_loop()
    manager = web.Server(_guarded(handler), handler_cancellation=True)

    def connection() -> _Connection:
        return _Connection(
            manager,
            loop=loop,
            access_log=None,  # type: ignore[arg-type]
            auto_decompress=False,
            keepalive_timeout=_IDLE_SECONDS,
            max_line_size=limits.REQUEST_LINE,
            max_field_size=limits.HEADER_FIELD,
            max_headers=limits.HEADER_COUNT,
        )

    tls = where.pop("ssl", None)
    opening = (
        TlsPort(connection, tls).open(**where) if tls else loop.create_server(connection, backlog=BACKLOG, **where)
    )
    listener = await opening
    try:
        yield
    finally:
        listener.close()
        on_stop()
        manager.pre_shutdown()
        await manager.shutdown(_DRAIN_SECONDS / 2)  # aiohttp waits this long twice
