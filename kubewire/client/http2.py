"""One HTTP/2 connection, carrying many requests at once."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterable, Callable
from dataclasses import dataclass
from typing import Any

import h2.config
import h2.connection
import h2.errors
import h2.events
import h2.exceptions
import h2.settings

from kubewire import limits
from kubewire.client.dial import Channel
from kubewire.client.header_table import HeaderEncoder
from kubewire.client.keep_alive import KeepAlive
from kubewire.client.messages import Request, Response
from kubewire.errors import ApiError, LinkError, bad_request
from kubewire.runtime.tasks import Signal, TaskOwner, first_of, now

_STREAM_WINDOW = 512 * limits.KIB
_SMALLEST_WINDOW = 64 * limits.KIB
_LARGEST_WINDOW = 4 * limits.MIB
_UNUSED_SECONDS = 600.0
_LAST_STREAM_ID = 2**31 - 3
_FRAME_HEAD = 9  # bytes: three of length, one of type, and five more
_GOAWAY, _LAST_STANDARD_FRAME = 7, 9


class TolerantConnection(h2.connection.H2Connection):
    """A client's connection that ignores extension frames. h2 fails on some, such as a load balancer's ORIGIN."""

    _partial_frame = b""

    def receive_data(self, data: Any) -> list[h2.events.Event]:
        data = self._partial_frame + data
        events: list[h2.events.Event] = []
        passed = position = 0
        while position + _FRAME_HEAD <= len(data):
            end = position + _FRAME_HEAD + int.from_bytes(data[position : position + 3])
            if end > len(data):
                break
            kind = data[position + 3]
            if kind >= _GOAWAY and (own := self.intercept(kind, data[position + _FRAME_HEAD : end])) is not None:
                events += super().receive_data(data[passed:position]) + own
                passed = end
            position = end
        self._partial_frame = data[position:]
        return events + super().receive_data(data[passed:position])

    def intercept(self, kind: int, payload: bytes) -> list[h2.events.Event] | None:
        """Returns the events for a frame that h2 must not see, or None to pass the frame on to h2.

        It is called only for the frame types from GOAWAY up.
        """
        return [] if kind > _LAST_STANDARD_FRAME else None


@dataclass
class _GoingAway(h2.events.Event):
    """A GOAWAY frame: the server will finish the streams up to `last_stream_id`, and take no more."""

    last_stream_id: int


class _DrainingConnection(TolerantConnection):
    """Lets open streams finish after GOAWAY, which h2 treats as the end of the connection.

    The apiserver sends GOAWAY after every 401. One pod's bad token must not end the others' watches.
    """

    def intercept(self, kind: int, payload: bytes) -> list[h2.events.Event] | None:
        if kind == _GOAWAY and len(payload) >= 8:  # h2 refuses a shorter one
            return [_GoingAway(int.from_bytes(payload[:4]) & 0x7FFFFFFF)]
        return super().intercept(kind, payload)


class ReceiveWindow:
    """Sizes a flow-control window, so that the server has about a second of the link's recent rate in flight.

    On a slow link a larger window is only a longer queue in front of a PING or a Lease renewal.
    """

    def __init__(self, at: float, smallest: int = _SMALLEST_WINDOW) -> None:
        self.size = self._smallest = smallest
        self._since = at
        self._received = 0

    def record(self, received: int, at: float) -> None:
        self._received += received
        elapsed = at - self._since
        if elapsed >= 1 or (elapsed >= 0.25 and self._received >= 2 * self.size):
            self.size = max(self._smallest, min(_LARGEST_WINDOW, int(self._received / elapsed)))
            self._since, self._received = at, 0


class _Stream(Response):
    """One HTTP/2 stream, which the caller sees as the response to its request."""

    def __init__(self, connection: Http2Connection, stream_id: int) -> None:
        super().__init__(0, [])
        self.id = stream_id
        self.changed = Signal()
        self.received: list[bytes] = []
        self.unacknowledged = 0
        self.ended = False
        self.error: Exception | None = None
        self.upload: asyncio.Task[None] | None = None
        self._connection = connection

    @property
    def retiring(self) -> bool:
        return not self._connection.usable

    def fail(self, error: Exception) -> None:
        # A reset after a whole reply only says that the rest of the request is not wanted.
        if not self.ended and not self.error:
            self.error = error
        self.changed.notify()

    async def _read(self) -> bytes:
        while not self.received:
            if self.error:
                raise self.error
            if self.ended:
                return b""
            await self.changed.wait()
        data = b"".join(self.received)
        self.received.clear()
        # The window is renewed only as the caller reads, so a reader that stops holds back no stream but its own.
        if self.unacknowledged >= _STREAM_WINDOW // 4:
            self._connection.acknowledge(self)
        return data

    def close(self) -> None:
        if self.upload:
            self.upload.cancel()
        self._connection.release(self)


class Http2Connection:
    """A client's HTTP/2 connection. It multiplexes requests, and sends PINGs to detect a dead link."""

    def __init__(
        self,
        channel: Channel,
        tasks: TaskOwner,
        *,
        ping_interval: float,
        ping_patience: float,
        when_vouched: KeepAlive,
        on_close: Callable[[Http2Connection], None],
    ) -> None:
        self.channel = channel
        self._tasks, self._on_close = tasks, on_close
        self._ping_interval, self._ping_patience = ping_interval, ping_patience
        self._when_vouched, self._lost_after = when_vouched, 0.0
        self._longest_quiet = 0.0
        """The longest silence that the connection has survived."""
        self._asked = False
        """Whether a request has been sent since the last bytes arrived."""
        self._streams: dict[int, _Stream] = {}
        self._window = ReceiveWindow(now())
        self._heard = Signal()
        self._pings_sent = self._pings_answered = 0
        self._greeted = self._retired = False
        self._failure: LinkError | None = None
        self._last_used = now()
        self._state = _DrainingConnection(h2.config.H2Configuration(client_side=True, header_encoding=None))
        self._state.encoder = HeaderEncoder()
        self._state.initiate_connection()
        codes = h2.settings.SettingCodes
        self._state.update_settings({codes.ENABLE_PUSH: 0, codes.INITIAL_WINDOW_SIZE: _STREAM_WINDOW})
        self._flush()
        tasks.spawn(self._run())

    async def greeted(self, timeout: float) -> None:
        """Waits for the server's SETTINGS, which say how many streams it allows.

        Raises LinkError if they do not come, unless the connection was retired meanwhile.
        """
        await self._heard.until(lambda: self._greeted or self._failure, timeout)
        if not (self._greeted or self._retired):
            self.channel.close("it did not answer in HTTP/2")
            raise LinkError(str(self._failure or self.channel.failure("")), sent=False)

    @property
    def usable(self) -> bool:
        return self._greeted and not self._retired and self.channel.open

    @property
    def has_room(self) -> bool:
        return self.usable and len(self._streams) < self._state.remote_settings.max_concurrent_streams

    @property
    def paused(self) -> bool:
        """Whether the server allows no streams at all, as HTTP/2 lets it do for a short time."""
        return self.usable and not self._state.remote_settings.max_concurrent_streams

    async def resumed(self, timeout: float) -> bool:
        """Waits until the server allows streams again or the connection ends. Returns False on timeout."""
        return await self._heard.until(lambda: not self.paused, timeout)

    def retire(self) -> None:
        """Stops taking new requests, and closes the connection after the last open one."""
        self._retired = True
        if not self._streams:
            self.channel.close()

    async def send(self, request: Request) -> Response:
        endpoint = self.channel.endpoint
        stream = _Stream(self, self._state.get_next_available_stream_id())
        headers = [
            (b":method", request.method.encode()),
            (b":scheme", b"https"),
            (b":authority", endpoint.authority.encode()),
            (b":path", (endpoint.path_prefix + request.target).encode()),
            *request.framed_headers(),
        ]
        try:
            self._state.send_headers(stream.id, headers, end_stream=not request.body)
        except h2.exceptions.ProtocolError:
            self.retire()  # the table of header compression may now be ahead of the server's
            raise bad_request("a header of the request cannot be sent over HTTP/2") from None
        self._streams[stream.id], self._asked = stream, True
        self._retired = self._retired or stream.id >= _LAST_STREAM_ID
        try:
            if request.body:
                stream.upload = self._tasks.spawn(self._upload(stream, request.body))
            if not request.body or not isinstance(request.body, bytes):
                self._flush()  # otherwise the head leaves in one TLS record with the body
            await stream.changed.until(lambda: stream.status or stream.error)
            if stream.error and not stream.status:
                raise stream.error
        except BaseException:
            stream.close()
            raise
        return stream

    async def _upload(self, stream: _Stream, body: bytes | AsyncIterable[bytes]) -> None:
        try:
            # The reading side reports a reset stream or a failed link.
            with contextlib.suppress(h2.exceptions.ProtocolError, LinkError):
                if isinstance(body, bytes):
                    await self._send_data(stream, body)
                else:
                    async for chunk in body:
                        await self._send_data(stream, chunk)
                        self._flush()
                        await self.channel.drain()
                self._state.end_stream(stream.id)
                self._flush()
        except (ApiError, ConnectionError) as error:
            stream.fail(error)

    async def _send_data(self, stream: _Stream, data: bytes) -> None:
        position = 0
        while position < len(data):
            room = min(self._state.local_flow_control_window(stream.id), self._state.max_outbound_frame_size)
            if room > 0:
                self._state.send_data(stream.id, data[position : position + room])
                position += room
            elif self._failure:
                raise self._failure
            else:
                self._flush()
                await self._heard.wait()

    def acknowledge(self, stream: _Stream) -> None:
        if not (stream.ended or stream.error):
            with contextlib.suppress(h2.exceptions.StreamClosedError, KeyError):
                self._state.increment_flow_control_window(stream.unacknowledged, stream.id)
            stream.unacknowledged = 0
            self._flush()

    def release(self, stream: _Stream) -> None:
        if not self._streams.pop(stream.id, None):
            return
        self._last_used = now()
        if stream.upload or not stream.ended:
            with contextlib.suppress(h2.exceptions.ProtocolError):  # if both sides had finished already
                self._state.reset_stream(stream.id, h2.errors.ErrorCodes.CANCEL)
            self._flush()
        if self._retired:
            self.retire()

    async def ping(self, timeout: float) -> bool:
        """Sends a PING, and returns whether any bytes arrived in time.

        On a slow link the PING's own answer waits behind other data.
        """
        before = self.channel.received
        if not self._failure:
            self._state.ping(b"\0" * 8)
            self._flush()
        await self._heard.until(lambda: self._failure or self.channel.received > before, timeout)
        return self.channel.received > before

    async def round_trip(self) -> bool:
        """Sends a PING and waits for its own answer, which follows all that the server had sent before.

        Returns False if the connection fails.
        """
        if not self._failure:
            number = self._pings_sent = self._pings_sent + 1
            self._state.ping(number.to_bytes(8))
            self._flush()
            await self._heard.until(lambda: self._failure or self._pings_answered >= number)
        return not self._failure

    def _flush(self) -> None:
        self.channel.write(self._state.data_to_send())

    async def _run(self) -> None:
        failure = self.channel.failure("the connection was closed")
        try:
            await first_of(self._receive(), self._keep_alive())
        except LinkError as error:
            failure = error
        except h2.exceptions.ProtocolError as error:
            failure = self.channel.failure(f"it broke the HTTP/2 protocol ({type(error).__name__})")
        finally:
            self._note_end()
            self._failure = failure
            self.channel.close()
            for stream in self._streams.values():
                stream.fail(failure)
            self._heard.notify()
            self._on_close(self)

    async def _keep_alive(self) -> None:
        """Pings a quiet connection, and returns once it has been unused for too long.

        The pings also keep proxies and NATs from dropping a connection whose watches are quiet.
        """
        while self._streams or now() - self._last_used < _UNUSED_SECONDS:
            if (left := self._ping_due() - now()) > 0:
                await asyncio.sleep(left + 0.001)
                continue
            self._lost_after = self._spared_for()
            if not await self.ping(self._ping_patience):
                raise self.channel.failure(f"no answer to a PING in {self._ping_patience:g}s")
            self._lost_after = 0

    def _ping_due(self) -> float:
        """A connection that only waits for events is pinged less often while other traffic vouches for the link."""
        heard_at, vouched_until = self.channel.last_received_at, self.channel.traffic.vouched_until(self._ping_interval)
        is_awaited = self._asked or not all(each.status for each in self._streams.values())
        spared_until = heard_at if is_awaited else min(vouched_until, heard_at + self._when_vouched.seconds)
        return max(heard_at + self._ping_interval, spared_until)

    def _spared_for(self) -> float:
        """Returns how long the connection has been quiet, or 0 unless the link is known to work."""
        is_vouched = now() < self.channel.traffic.vouched_until(self._ping_interval)
        return now() - self.channel.last_received_at if is_vouched else 0

    def _note_end(self) -> None:
        """A server closes a connection that is retired or has no streams. Any other loss may be the path's."""
        lost_after = (self._lost_after or self._spared_for()) if self._streams and not self._retired else 0
        lost_after = lost_after if lost_after > self._longest_quiet else 0  # else the silence was not the cause
        survived_idling = self._longest_quiet >= self._when_vouched.seconds
        self._when_vouched.note_end(now(), lost_after=lost_after, survived_idling=survived_idling)

    async def _receive(self) -> None:
        heard_at = self.channel.last_received_at
        while data := await self.channel.read():
            self._longest_quiet = max(self._longest_quiet, self.channel.last_received_at - heard_at)
            self._asked, heard_at = False, self.channel.last_received_at
            for event in self._state.receive_data(data):
                self._handle(event)
            self._window.record(len(data), now())
            missing = self._window.size - self._state.inbound_flow_control_window
            if missing >= self._window.size // 2:
                self._state.increment_flow_control_window(missing)
            self._flush()
            self._heard.notify()

    def _handle(self, event: h2.events.Event) -> None:
        if isinstance(event, h2.events.RemoteSettingsChanged):
            self._greeted = True
        elif isinstance(event, h2.events.PingAckReceived):
            self._pings_answered = max(self._pings_answered, int.from_bytes(event.ping_data))
        elif isinstance(event, _GoingAway):
            for unseen in self._streams.values():
                if unseen.id > event.last_stream_id:
                    unseen.fail(LinkError(f"{self.channel.endpoint}: it is closing the connection", sent=False))
            self.retire()
        elif stream := self._streams.get(getattr(event, "stream_id", 0)):
            if isinstance(event, h2.events.DataReceived):
                stream.unacknowledged += event.flow_controlled_length
                if event.data:
                    stream.received.append(event.data)
            elif isinstance(event, h2.events.ResponseReceived):
                stream.status = int(dict(event.headers)[b":status"])
                stream.headers = [(name, value) for name, value in event.headers if not name.startswith(b":")]
            elif isinstance(event, h2.events.StreamEnded):
                stream.ended = True
            elif isinstance(event, h2.events.StreamReset):
                refused = event.error_code == h2.errors.ErrorCodes.REFUSED_STREAM
                stream.fail(LinkError(f"{self.channel.endpoint}: it reset the request", sent=not refused))
            stream.changed.notify()
