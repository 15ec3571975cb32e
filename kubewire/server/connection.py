"""An HTTP connection that reports its buffered bytes to the memory budget while its client is slow or idle."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from typing import Any, cast

from aiohttp.streams import EMPTY_PAYLOAD, StreamReader

from kubewire import limits
from kubewire.server import web
from kubewire.server.memory_budget import CLIENT_MEMORY

_ORDINARY_REQUEST = 16 * limits.KIB
_LARGEST_HEAD = limits.REQUEST_LINE + limits.HEADERS_TOTAL + limits.KIB
_UNFINISHED_REQUEST = 32 * limits.KIB  # the request's tasks, and its stream to the apiserver
_UNREAD = 8 * limits.KIB  # beyond the socket's own 64; the loop would keep 512 KiB, in a buffer that never shrinks
_STALLED_REPLY = 512 * limits.KIB  # a batch, the pieces of its list, and a compressor


class MeteredConnection(web.RequestHandler, ABC):
    """An aiohttp connection that is charged to the memory budget, which may close it.

    It is charged nothing while it answers a request of ordinary size to a client that keeps reading, so the budget
    never closes a healthy watch.
    """

    _own_size = limits.CONNECTION
    _received = _head = _stalled = 0
    _answering: web.BaseRequest | None = None
    _dismissed = _answered = _endless_body = False
    ended_without_error = False
    """Whether the connection has been closed, as opposed to being open, reset, timed out or dismissed."""
    _socket: asyncio.Transport | None = None
    """aiohttp forgets its `transport` on closing it, but that stays open until the client has read the rest."""
    _body: StreamReader = EMPTY_PAYLOAD
    """The body of the latest request. It can still be arriving after the reply."""
    _earlier: int | None = None
    """How much of `_received` came before the next request, once that has begun to arrive."""

    @abstractmethod
    def refuse_head(self) -> None:
        """Called when a request's line and headers are already too large, although they have not ended."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._socket = self.transport
        if self._socket and transport.get_extra_info("sslcontext"):
            self._own_size = limits.TLS_CONNECTION
            self._socket.set_write_buffer_limits(_UNREAD)
        self._account()

    def connection_lost(self, exc: BaseException | None) -> None:
        CLIENT_MEMORY.release(self.dismiss)
        self._socket, self.ended_without_error = None, exc is None and not self._dismissed
        super().connection_lost(exc)

    def expect_endless_body(self) -> None:
        """Stops charging for the unfinished body, while that stays small. The handler must limit such requests."""
        self._endless_body = True
        self._account()

    def data_received(self, data: bytes) -> None:
        if data and self._earlier is None and not self._messages and self._body.is_eof():
            self._earlier = self._received
        super().data_received(data)
        self._received += len(data)
        if self._waiter and not self._waiter.done():  # aiohttp still waits for a whole head
            self._head += len(data)
            if self._head > _LARGEST_HEAD:
                self.refuse_head()
        self._account()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._stalled = _STALLED_REPLY + (self.transport.get_write_buffer_size() if self.transport else 0)
        self._account()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stalled = 0
        self._account()

    async def _handle_request(self, request: web.BaseRequest, *rest: Any) -> Any:
        self._received -= self._earlier or 0
        self._answering, self._body, self._head, self._earlier = request, request.content, 0, None
        CLIENT_MEMORY.release(self.dismiss)  # each request starts as the budget's newest client
        self._account()
        try:
            return await super()._handle_request(request, *rest)
        finally:
            self._answering, self._answered, self._endless_body = None, True, False
            if not self._messages:
                self._received, self._earlier = 0, None
            self._account()

    def _account(self) -> None:
        if self._dismissed or not self.transport:
            return
        request, size = self._answering, self._own_size + self._stalled
        if request is not None:
            if (
                not self._stalled
                and self._received <= _ORDINARY_REQUEST
                and (self._endless_body or request.content.is_eof())
            ):
                CLIENT_MEMORY.release(self.dismiss)
                return
            size += _UNFINISHED_REQUEST
        # Bytes beyond `kept` are streamed or discarded. The rest are held twice: as they came, and as they are used.
        kept = _LARGEST_HEAD + (limits.WATCH_EVENT if request is not None or self._messages else 0)
        resting = self._answered and request is None and not (self._received or self._stalled)
        CLIENT_MEMORY.hold(self.dismiss, size + 2 * min(self._received, kept), resting=resting)

    def dismiss(self) -> None:
        """Hangs up with no Status: a reply may have begun, or a write may have been passed on."""
        self._dismissed = True
        if self._socket:
            self._socket.abort()


def connection_of(request: web.BaseRequest) -> MeteredConnection:
    return cast(MeteredConnection, request.protocol)
