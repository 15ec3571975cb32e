"""Makes unary gRPC calls on a Unix socket. These few calls do not justify grpcio, a large compiled library."""

from __future__ import annotations

import socket
from pathlib import Path
from urllib.parse import unquote

import h2.config
import h2.events
import h2.exceptions

from kubewire import limits
from kubewire.client.http2 import TolerantConnection
from kubewire.errors import MachineError, blaming

NOT_FOUND = "5"
_LARGEST_REPLY = 16 * limits.MIB  # as kubelet allows


class RefusedError(MachineError):
    """The server answered with a gRPC status other than OK, which is in `code`."""

    def __init__(self, message: str, code: str) -> None:
        super().__init__(message)
        self.code = code


def call(address: Path, method: str, message: bytes, timeout: float) -> bytes:
    """Makes one call, and returns the reply's message. Raises MachineError."""
    with (
        blaming(f"the container runtime at {address}", OSError, h2.exceptions.H2Error, raises=MachineError),
        socket.socket(socket.AF_UNIX) as channel,
    ):
        channel.settimeout(timeout)
        channel.connect(str(address))
        headers, body = _exchange(channel, method, message)
    if (code := headers.get("grpc-status", "")) != "0":
        said = unquote(headers.get("grpc-message", "what answers there is not a container runtime"))
        raise RefusedError(f"the container runtime at {address}: {said[:300]}", code)
    if body[:5] != b"\0" + len(body[5:]).to_bytes(4):  # a list that was cut short could still be parsed
        raise MachineError(f"the container runtime at {address}: its reply is not one whole message")
    return body[5:]


def _exchange(channel: socket.socket, method: str, message: bytes) -> tuple[dict[str, str], bytes]:
    connection = TolerantConnection(h2.config.H2Configuration(header_encoding="latin-1"))
    connection.initiate_connection()
    request = {":method": "POST", ":scheme": "http", ":path": method, ":authority": "localhost"}
    connection.send_headers(1, [*request.items(), ("content-type", "application/grpc"), ("te", "trailers")])
    connection.send_data(1, b"\0" + len(message).to_bytes(4) + message, end_stream=True)
    headers: dict[str, str] = {}
    body = bytearray()
    while len(body) <= _LARGEST_REPLY:
        channel.sendall(connection.data_to_send())
        if not (data := channel.recv(64 * limits.KIB)):
            raise ConnectionError("it closed the connection")
        for event in connection.receive_data(data):
            if isinstance(event, h2.events.ResponseReceived | h2.events.TrailersReceived):
                headers |= {str(name): str(value) for name, value in event.headers}
            elif isinstance(event, h2.events.DataReceived):
                body += event.data
                connection.acknowledge_received_data(event.flow_controlled_length, 1)
            elif isinstance(event, h2.events.StreamEnded | h2.events.StreamReset):
                return headers, bytes(body)
    raise ConnectionError("its reply is over 16 MiB")
