"""Just enough of an HTTP/2 server for the model of the apiserver. Like Go's, it answers pings whatever else hangs."""

import contextlib
from dataclasses import dataclass

import h2.config
import h2.connection
import h2.events
import h2.exceptions

from kubewire.runtime.tasks import Signal, TaskOwner

_UNCHECKED = dict.fromkeys(
    ("validate_inbound_headers", "validate_outbound_headers", "normalize_outbound_headers"), False
)


@dataclass
class Stream:
    """One request, and the way to answer it."""

    connection: "Connection"
    id: int
    headers: dict
    body: bytes = b""

    def start(self, status, content_type="application/json"):
        head = [(":status", str(status)), ("content-type", content_type), ("audit-id", "1")]
        self.connection.state.send_headers(self.id, head)
        self.connection.flush()

    async def send(self, data, *, end=False):
        connection, state = self.connection, self.connection.state
        while data:
            await connection.heard.until(lambda: state.local_flow_control_window(self.id) > 0)
            size = min(state.local_flow_control_window(self.id), state.max_outbound_frame_size)
            state.send_data(self.id, data[:size])
            connection.flush()
            data = data[size:]
        if end:
            state.end_stream(self.id)
            connection.flush()


class Connection:
    def __init__(self, reader, writer, handle):
        self._reader, self._writer, self._handle = reader, writer, handle
        settings = h2.config.H2Configuration(client_side=False, header_encoding="utf-8", **_UNCHECKED)
        self.state = h2.connection.H2Connection(settings)
        self._arriving, self._running, self._tasks = {}, {}, TaskOwner()
        self.heard = Signal()

    def flush(self):
        if (data := self.state.data_to_send()) and not self._writer.is_closing():
            self._writer.write(data)

    async def serve(self):
        self.state.initiate_connection()
        self.flush()
        try:
            with contextlib.suppress(OSError):
                while data := await self._reader.read(65536):
                    for event in self.state.receive_data(data):
                        self._take(event)
                    self.heard.notify()
                    self.flush()
        finally:
            self._writer.transport.abort()
            await self._tasks.close()

    def _take(self, event):
        if isinstance(event, h2.events.RequestReceived):
            self._arriving[event.stream_id] = Stream(self, event.stream_id, dict(event.headers))
        elif isinstance(event, h2.events.DataReceived):
            self._arriving[event.stream_id].body += event.data
            self.state.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
        elif isinstance(event, h2.events.StreamEnded):
            self._running[event.stream_id] = self._tasks.spawn(self._answer(self._arriving.pop(event.stream_id)))
        elif isinstance(event, h2.events.StreamReset) and event.stream_id in self._running:
            self._running[event.stream_id].cancel()

    async def _answer(self, stream):
        try:
            with contextlib.suppress(h2.exceptions.StreamClosedError):
                await self._handle(stream)
        finally:
            del self._running[stream.id]
