"""Either end of a tunnel's HTTP/2 connection.

A stream begins with `POST /v1/kubelet`, whose `:authority` is NODE:PORT. Status 200 accepts it, and DATA frames then
carry bytes both ways. Any other status refuses it, with a sentence in the header `reason`.

The two windows have different jobs. The connection's is renewed as bytes arrive, and bounds what is in flight on the
link. A stream's is renewed as its bytes are read, so a reader that stops holds back no stream but its own.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
import re
from collections.abc import Awaitable, Callable, Iterable

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import H2Error, ProtocolError
from h2.settings import SettingCodes, Settings

from kubewire import limits
from kubewire.client.dial import Channel
from kubewire.errors import LinkError
from kubewire.runtime.tasks import Signal, TaskOwner, first_of, now
from poolapi.tunnel.window import SMALLEST, LinkWindow

NOT_HERE, SILENT = 404, 504
"""The statuses for a hub that is not connected to this gateway, and for a peer that has stopped answering."""
REFUSE_SECONDS = 5.0
"""A new stream is refused once a ping has gone unanswered for so long, and nothing else has arrived."""
DEAD_SECONDS = 10.0
"""After so long the connection is closed, with its open streams."""
BUSY_PING_SECONDS = 10.0
ABANDONED_SECONDS = 400.0
STREAM_WINDOW = 1 * limits.MIB
_PATH = b"/v1/kubelet"
_ANSWER_SECONDS = 20.0
_FRAME = 8 * limits.KIB
_MOST_UNSENT_REPLIES = 256 * limits.KIB
_TARGET = re.compile(r"([a-z0-9.-]{1,253}):([0-9]{1,5})")


class RefusedError(Exception):
    """A stream was not opened. The message is one line of ASCII, which kubectl's user will read."""

    def __init__(self, code: int, reason: str) -> None:
        super().__init__(_one_line(reason))
        self.code = code


def _one_line(text: str) -> str:
    return re.sub(r"[^ -~]", "?", text[:500])


def _text(headers: Iterable[tuple[bytes, bytes]], name: bytes) -> str:
    return dict(headers).get(name, b"").decode("ascii", "replace")


class Stream:
    """One connection of the apiserver, as a stream of bytes each way."""

    def __init__(self, connection: TunnelConnection, number: int, node: str, port: int) -> None:
        self._connection, self.number, self.node, self.port = connection, number, node, port
        self.changed = Signal()
        self.received = bytearray()
        self.unacknowledged = 0
        self.ended = self.accepted = False
        self.refusal: RefusedError | None = None
        self.failure = ""

    async def read(self) -> bytes:
        """Returns the next bytes, or none at the end. Raises LinkError, but only after all that arrived before."""
        await self.changed.until(lambda: self.received or self.ended or self.failure)
        if not (self.received or self.ended):
            raise LinkError(self.failure)
        data = bytes(self.received[: 8 * _FRAME])
        del self.received[: len(data)]
        self._connection.acknowledge(self)
        return data

    async def write(self, data: bytes) -> None:
        """Raises LinkError."""
        while data:
            data = data[await self._connection.send_some(self, data) :]

    def write_eof(self) -> None:
        self._connection.end(self)

    async def until_broken(self) -> None:
        await self.changed.until(lambda: self.failure)

    def accept(self) -> None:
        self._connection.answer(self, None)

    def close(self) -> None:
        self._connection.reset(self)


Serve = Callable[[Stream], Awaitable[None]]
"""Handles a stream that the peer has opened: calls its `accept` and uses it, or raises RefusedError."""


class TunnelConnection:
    """Carries streams over one TLS connection, and finds out by pings whether the peer is still there."""

    def __init__(self, channel: Channel, most_streams: int, serve: Serve | None = None) -> None:
        """With `serve` this end accepts streams, and without it this end opens them."""
        self._channel, self._most_streams, self._serve = channel, most_streams, serve
        self.keep_alive = math.inf
        """The silence after which an idle connection is pinged. The end that dialled sets it before `run`."""
        self.streams: dict[int, Stream] = {}
        self.changed = Signal()
        """Notified when a ping is sent or answered, when a stream comes or goes, and at the end."""
        self.failure = ""
        self.peer_left = False
        """Whether the peer has said that it was closing the connection."""
        self.idle_pings = 0
        """How many keep-alive pings have been answered."""
        self._window, self._may_send, self._turns = LinkWindow(), Signal(), asyncio.Lock()
        self._tasks = TaskOwner()
        self._pinged_at, self._awaits_pong, self._is_idle_ping = -math.inf, False, False
        self._received_since_ping = 0
        self._h2 = H2Connection(H2Configuration(client_side=serve is None))
        own = {
            SettingCodes.ENABLE_PUSH: 0,
            SettingCodes.INITIAL_WINDOW_SIZE: STREAM_WINDOW,
            SettingCodes.MAX_CONCURRENT_STREAMS: 2 * most_streams,  # HTTP/2's own refusal would give no reason
        }
        self._h2.local_settings = Settings(client=serve is None, initial_values=own)
        self._h2.initiate_connection()
        self._flush()

    @property
    def quiet_for(self) -> float:
        return now() - self._channel.last_received_at

    @property
    def _unanswered_for(self) -> float:
        """On a slow link the answer to a ping waits behind data, so any byte is a sign of life."""
        return min(now() - self._pinged_at, self.quiet_for) if self._awaits_pong else 0

    @property
    def is_silent(self) -> bool:
        return self._unanswered_for >= REFUSE_SECONDS

    async def run(self) -> None:
        """Runs until the connection has ended. `failure` then says why. If it is cancelled, it tells the peer."""
        try:
            await first_of(self._receive(), self._watch())
        except asyncio.CancelledError:
            await self.leave("it is stopping")
            raise
        except LinkError as error:
            self._fail(str(error).removeprefix(f"{self._channel.endpoint}: "))
        finally:
            self.close("the connection was closed")
            await self._tasks.close()

    def close(self, reason: str) -> None:
        self._fail(reason)
        self._channel.close()

    async def leave(self, reason: str) -> None:
        """Tells the peer why the connection ends, and gives that a moment to arrive. `run` must not be running."""
        if self._channel.open:
            self._fail(reason)
            self._h2.close_connection(additional_data=_one_line(reason).encode())
            self._flush()
            with contextlib.suppress(LinkError, TimeoutError):
                async with asyncio.timeout(1):
                    while await self._channel.read():
                        pass
        self.close(reason)

    def ping(self) -> None:
        """Asks for a sign of life, unless one is already awaited. Without it the connection ends in `DEAD_SECONDS`."""
        if not (self._awaits_pong or self.failure):
            self._is_idle_ping = self.quiet_for >= self.keep_alive
            self._pinged_at, self._awaits_pong, self._received_since_ping = now(), True, 0
            self._h2.ping(bytes(8))
            self._flush()
            self.changed.notify()

    async def confirm(self) -> bool:
        """Returns whether the peer answers a ping."""
        self.ping()
        await self.changed.until(lambda: self.failure or not self._awaits_pong)
        return not self.failure

    async def open(self, node: str, port: int) -> Stream:
        """Returns a stream that the peer has accepted. Raises RefusedError, or LinkError if the connection fails."""
        if self.failure:
            raise LinkError(self.failure)
        if len(self.streams) >= min(self._most_streams, self._h2.remote_settings.max_concurrent_streams):
            raise self._over_limit()
        self.ping()
        stream = Stream(self, self._h2.get_next_available_stream_id(), node, port)
        target = f"{node}:{port}".encode()
        request = [(b":method", b"POST"), (b":scheme", b"https"), (b":authority", target), (b":path", _PATH)]
        self._h2.send_headers(stream.number, request)
        self._add(stream)
        self._flush()
        try:
            await self._until_answered(stream)
        except BaseException:
            stream.close()
            raise
        return stream

    async def _until_answered(self, stream: Stream) -> None:
        deadline = now() + _ANSWER_SECONDS
        while not stream.accepted:
            if stream.refusal:
                raise stream.refusal
            if stream.failure:
                raise LinkError(stream.failure)
            if self.is_silent or now() >= deadline:
                raise RefusedError(SILENT, "it has stopped answering")
            await stream.changed.wait(min(deadline - now(), REFUSE_SECONDS - self._unanswered_for))

    def _over_limit(self) -> RefusedError:
        return RefusedError(429, f"the tunnel already carries its limit of {self._most_streams} connections")

    # What a stream does.

    async def send_some(self, stream: Stream, data: bytes) -> int:
        """Sends one frame, and returns its size. Streams take turns, so a keystroke does not wait for a whole file."""

        def own_window() -> int:
            return self._h2.streams[stream.number].outbound_flow_control_window

        await stream.changed.until(lambda: stream.failure or own_window() > 0)
        async with self._turns:
            await self._channel.drain()
            await self._may_send.until(lambda: stream.failure or self._h2.outbound_flow_control_window > 0)
            if stream.failure:
                raise LinkError(stream.failure)
            if self.quiet_for > 1:
                self.ping()
            size = min(len(data), _FRAME, self._h2.local_flow_control_window(stream.number))
            if size <= 0:  # the peer's settings have shrunk the window meanwhile
                return 0
            self._h2.send_data(stream.number, data[:size])
            self._flush()
            return size

    def acknowledge(self, stream: Stream) -> None:
        consumed = stream.unacknowledged - len(stream.received)
        if consumed >= STREAM_WINDOW // 16 and not (stream.ended or stream.failure):
            stream.unacknowledged -= consumed
            self._h2.increment_flow_control_window(consumed, stream.number)
            self._flush()

    def answer(self, stream: Stream, refusal: RefusedError | None) -> None:
        if not stream.failure:
            refused = [(":status", str(refusal.code)), ("reason", str(refusal))] if refusal else None
            self._h2.send_headers(stream.number, refused or [(":status", "200")], end_stream=bool(refusal))
            self._flush()

    def end(self, stream: Stream) -> None:
        if not stream.failure:
            self._h2.end_stream(stream.number)
            self._flush()

    def reset(self, stream: Stream) -> None:
        if not stream.failure:
            with contextlib.suppress(H2Error):  # both sides have ended it
                self._h2.reset_stream(stream.number, ErrorCodes.CANCEL)
            self._flush()
            self._remove(stream, "the stream was closed")

    # What the peer does.

    async def _receive(self) -> None:
        replies = 0
        while data := await self._channel.read():
            if self.failure:
                return
            try:
                for event in self._h2.receive_data(data):
                    self._handle(event)
            except H2Error as error:  # at once, before a stream can write to what h2 has closed
                self._fail(_one_line(f"it broke the protocol: {error}"))
            if self.failure:
                return
            if self._received_since_ping >= SMALLEST and now() > self._pinged_at + 2:
                self.ping()  # to measure the round trip
            if (lacking := self._window.size - self._h2.inbound_flow_control_window) >= self._window.size // 8:
                self._h2.increment_flow_control_window(lacking)
            # A peer that pings and never reads must not fill the memory. Waiting each time could block both ends.
            if (replies := replies + self._flush()) > _MOST_UNSENT_REPLIES:
                await self._channel.drain()
                replies = 0
            await asyncio.sleep(0)  # a read from a full buffer does not yield

    def _handle(self, event: events.Event) -> None:
        stream = self.streams.get(getattr(event, "stream_id", 0))
        match event:
            case events.DataReceived():
                self._window.note_received(event.flow_controlled_length, now())
                self._received_since_ping += event.flow_controlled_length
                if stream:
                    stream.received += event.data
                    stream.unacknowledged += event.flow_controlled_length
            case events.RequestReceived() if not self._serve:  # h2 takes it for a push
                raise ProtocolError("only the cloud's end may open a stream")
            case events.RequestReceived():
                self._begin(event)
            case events.ResponseReceived() if stream:
                status = _text(event.headers, b":status")
                stream.accepted = status == "200"
                code = int(status) if re.fullmatch("[45][0-9][0-9]", status) else 502
                stream.refusal = None if stream.accepted else RefusedError(code, _text(event.headers, b"reason"))
            case events.StreamEnded() if stream:
                stream.ended = True
            case events.StreamReset() if stream:
                self._remove(stream, "the peer closed the stream")
            case events.PingAckReceived() if self._awaits_pong:
                self._window.note_round_trip(now() - self._pinged_at, now())
                self._awaits_pong, self.idle_pings = False, self.idle_pings + self._is_idle_ping
                self.changed.notify()
            case events.WindowUpdated() if not event.stream_id:
                self._may_send.notify()
            case events.RemoteSettingsChanged():
                for each in self.streams.values():
                    each.changed.notify()
            case events.ConnectionTerminated():
                self.peer_left = True
                self._fail(_one_line((event.additional_data or b"it has left").decode("ascii", "replace")))
        if stream:
            stream.changed.notify()

    def _begin(self, request: events.RequestReceived) -> None:
        target = _TARGET.fullmatch(_text(request.headers, b":authority"))
        stream = Stream(self, request.stream_id, *((target[1], int(target[2])) if target else ("", 0)))
        refusal = self._over_limit() if len(self.streams) >= self._most_streams else None
        if not target or _text(request.headers, b":path") != _PATH.decode():
            refusal = RefusedError(400, "the request is not one that this release knows")
        self._add(stream)
        self._tasks.spawn(self._serve_stream(stream, refusal))

    async def _serve_stream(self, stream: Stream, refusal: RefusedError | None) -> None:
        assert self._serve
        with contextlib.closing(stream):
            try:
                if refusal:
                    raise refusal
                self.ping()  # to measure the round trip before the link is busy
                await self._serve(stream)
            except RefusedError as error:
                self.answer(stream, error)

    async def _watch(self) -> None:
        while not self.failure:
            ping_after = BUSY_PING_SECONDS if self.streams and not self._serve else self.keep_alive
            if self._unanswered_for >= DEAD_SECONDS or self.quiet_for >= ABANDONED_SECONDS:
                raise LinkError("it has stopped answering")
            if self.quiet_for >= ping_after:
                self.ping()
            idle_left = min(ping_after, ABANDONED_SECONDS) - self.quiet_for
            await self.changed.wait(DEAD_SECONDS - self._unanswered_for if self._awaits_pong else idle_left)

    def _add(self, stream: Stream) -> None:
        self.streams[stream.number] = stream
        self.changed.notify()

    def _remove(self, stream: Stream, reason: str) -> None:
        del self.streams[stream.number]
        stream.failure = reason
        for signal in (stream.changed, self._may_send, self.changed):
            signal.notify()

    def _fail(self, reason: str) -> None:
        self.failure = self.failure or reason
        for stream in list(self.streams.values()):
            self._remove(stream, self.failure)
        self.changed.notify()

    def _flush(self) -> int:
        data = self._h2.data_to_send()
        self._channel.write(data)
        return len(data)
