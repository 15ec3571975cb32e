"""The server's end of one tunnel: an HTTP CONNECT, then TLS bytes that it cannot read."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Callable

from kubewire import limits
from kubewire.client.dial import READ_SIZE

HEAD_BYTES = 4 * limits.KIB
OPENED = b"HTTP/1.1 200 OK\r\n\r\n"
_CONNECT = re.compile(rb"CONNECT ([!-~]+) HTTP/1\.[01]\r\n")


class RefusalError(Exception):
    """A tunnel is refused. The reason goes into the status line, of which the client shows 60 characters."""

    def __init__(self, code: int, reason: str) -> None:
        super().__init__(reason)
        self.answer = f"HTTP/1.1 {code} {reason}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n".encode()


async def read_request(reader: asyncio.StreamReader) -> str:
    """Reads the CONNECT request, and returns its HOST:PORT. Raises RefusalError, OSError or EOFError."""
    try:
        head = await reader.readuntil(b"\r\n\r\n")
    except asyncio.LimitOverrunError:
        raise RefusalError(431, f"the request is over {HEAD_BYTES} bytes") from None
    if not (found := _CONNECT.match(head)):
        raise RefusalError(405, "this port takes only CONNECT")
    return found[1].decode()


async def pump(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, count: Callable[[int], None]) -> None:
    """Copies bytes in one direction, reading no faster than the other side accepts them."""
    while (data := await reader.read(READ_SIZE)) and not writer.is_closing():
        count(len(data))
        writer.write(data)
        await writer.drain()
