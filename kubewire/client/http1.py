"""One HTTP/1.1 connection: a request at a time, or a tunnel after an upgrade."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterable, Callable

import h11

from kubewire import limits
from kubewire.client.dial import Channel
from kubewire.client.messages import Request, Response
from kubewire.errors import ApiError, LinkError, bad_request
from kubewire.runtime.tasks import TaskOwner


class Http1Connection:
    """A client's HTTP/1.1 connection, which carries one request at a time."""

    def __init__(self, channel: Channel, tasks: TaskOwner, on_free: Callable[[Http1Connection], None]) -> None:
        """`on_free` is called after each exchange, whether or not the connection is still open."""
        self.channel = channel
        self._tasks, self._on_free = tasks, on_free
        self._state = h11.Connection(h11.CLIENT, max_incomplete_event_size=limits.MIB)
        self._upload: asyncio.Task[None] | None = None
        self._upload_error: ApiError | ConnectionError | None = None

    async def send(self, request: Request) -> Response:
        try:
            head = self._head(request)
            if isinstance(request.body, bytes):
                # In one write, so that the server wakes once.
                self.channel.write(head + self._encoded(h11.Data(request.body)) + self._encoded(h11.EndOfMessage()))
            else:
                self.channel.write(head)
                # Upload while reading the reply, because a server may answer before it has read everything.
                self._upload = self._tasks.spawn(self._send_body(request.body))
            while True:
                event = await self.next_event()
                if isinstance(event, h11.Response | h11.InformationalResponse):
                    if event.status_code == 101:
                        return Tunnel(self, event, self._state.trailing_data[0])
                    if event.status_code >= 200:
                        return _Response(self, event)
        except BaseException:
            self.finish()
            raise

    def _head(self, request: Request) -> bytes:
        endpoint = self.channel.endpoint
        headers = [(b"host", endpoint.authority.encode()), *request.framed_headers()]
        if not isinstance(request.body, bytes) and all(name != b"content-length" for name, _ in headers):
            headers.append((b"transfer-encoding", b"chunked"))
        try:
            return self._encoded(
                h11.Request(method=request.method, target=endpoint.path_prefix + request.target, headers=headers)
            )
        except h11.LocalProtocolError:
            raise bad_request("the request's URL or a header is not valid HTTP") from None  # h11 quotes it

    def _encoded(self, event: h11.Event) -> bytes:
        return self._state.send(event) or b""

    async def _send_body(self, body: AsyncIterable[bytes]) -> None:
        try:
            # The reading side reports a failure of the link, or the server's early answer.
            with contextlib.suppress(LinkError, h11.LocalProtocolError):
                async for chunk in body:
                    self.channel.write(self._encoded(h11.Data(chunk)))
                    await self.channel.drain()
                self.channel.write(self._encoded(h11.EndOfMessage()))
        except (ApiError, ConnectionError) as error:
            self._upload_error = error
            self.channel.close()

    async def next_event(self) -> object:
        try:
            while (event := self._state.next_event()) is h11.NEED_DATA:
                self._state.receive_data(await self.channel.read())
        except (h11.RemoteProtocolError, LinkError) as error:
            if self._upload_error:
                raise self._upload_error from None
            if isinstance(error, LinkError):
                raise
            cause = "the reply is not valid HTTP" if self.channel.open else "the connection was closed"
            raise self.channel.failure(cause) from None
        if event is h11.PAUSED or isinstance(event, h11.ConnectionClosed):
            raise self.channel.failure("the connection was closed")
        return event

    def finish(self) -> None:
        if self._upload:
            self._upload.cancel()
            self._upload = None
        if self._state.our_state is h11.DONE and self._state.their_state is h11.DONE:
            self._state.start_next_cycle()
        else:
            self.channel.close()
        self._on_free(self)


class _Response(Response):
    def __init__(self, connection: Http1Connection, head: h11.Response | h11.InformationalResponse) -> None:
        super().__init__(head.status_code, list(head.headers))
        self._connection = connection
        self._closed = False

    async def _read(self) -> bytes:
        while not self._closed:
            event = await self._connection.next_event()
            if not isinstance(event, h11.Data):
                self.close()
            elif event.data:
                return bytes(event.data)
        return b""

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._connection.finish()


class Tunnel(_Response):
    """The connection after a 101 Switching Protocols. `chunks` yields the server's bytes, and `write` sends ours."""

    def __init__(
        self, connection: Http1Connection, head: h11.Response | h11.InformationalResponse, early: bytes
    ) -> None:
        super().__init__(connection, head)
        self._early = bytes(early)

    async def _read(self) -> bytes:
        early, self._early = self._early, b""
        return early or await self._connection.channel.read()

    async def write(self, data: bytes) -> None:
        self._connection.channel.write(data)
        await self._connection.channel.drain()
